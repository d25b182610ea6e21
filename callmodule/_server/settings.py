"""What an operator can set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelSettings:
    """The command's options, and on top of them the model's own file."""

    load: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of `callmodule.load`."""
    weights: tuple[Path, ...] = ()
    devices: Sequence[str | None] = (None,)
    buckets: Mapping[str, Sequence[int] | str] = field(default_factory=dict)
    warmup: Sequence[Mapping[str, int]] = ()
    state: Mapping[str, str] = field(default_factory=dict)
    """For an input, the output that is fed back to it in a sequence."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For an output, the name of each of its classes."""
    files: tuple[Path, ...] = ()
    """Those that the settings were read from."""
    own: frozenset[str] = frozenset()
    """The settings that come from the model's file. A name in any other may be meant for another model."""
    timeout: float | None = None
    load_timeout: float = 600
    max_batch: int = 64
    max_body: int = 64 << 20
    max_result: int = 256 << 20
    max_queue: int = 256
    max_compiles: int = 120
    """In any minute."""
    max_sequences: int = 64
    sequence_timeout: float = 60
    slots: int | None = None
    context: int | None = None


@dataclass(frozen=True)
class Settings:
    model: ModelSettings = field(default_factory=ModelSettings)
    paths: Mapping[str, Path] = field(default_factory=dict)
    repository: Path | None = None
    weights: Mapping[str, tuple[Path, ...]] = field(default_factory=dict)
    """The weights that are for one model alone, by its name."""
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    token: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    poll: float = 2.0
    """Seconds between looks at the folders."""
    log_format: str = "text"
    log_requests: bool = False
