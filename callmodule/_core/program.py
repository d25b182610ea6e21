"""A model as data, at each stage on its way from a file to an executable. It knows no device."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from callmodule._core import named_inputs
from callmodule._core.convention import Convention, known_checks
from callmodule._core.signature import ArrayType, Shape, Signature, Spec
from callmodule._core.sizes import Constraint, Size
from callmodule._core.weights import Weight
from callmodule.errors import CallModuleError


class Format(StrEnum):
    """What a model was read from. The values are for reports."""

    JAX_EXPORT = "jax.export"
    SAVED_MODEL = "SavedModel"
    TORCH_XLA = "torch_xla"
    TORCH_EXPORT = "torch.export"
    STABLEHLO_TEXT = "StableHLO text"
    STABLEHLO_BYTECODE = "StableHLO bytecode"
    STABLEHLO_ARTIFACT = "StableHLO portable artifact"
    HLO_TEXT = "HLO (text)"
    HLO_MODULE_PROTO = "HLO (HloModuleProto)"
    HLO_PROTO = "HLO (HloProto)"
    HLO_SNAPSHOT = "HLO (HloSnapshot)"


HLO_FORMATS = (Format.HLO_TEXT, Format.HLO_MODULE_PROTO, Format.HLO_PROTO, Format.HLO_SNAPSHOT)


class Origin(NamedTuple):
    """Where a model came from."""

    format: Format
    producer: str = ""
    producer_version: str = ""
    stablehlo_version: str = ""

    @property
    def made_by(self) -> str:
        return f"{self.producer} {self.producer_version}".strip()


class Description(NamedTuple):
    """All that a reader finds besides the module. It is small, so a restart reads it from the cache."""

    convention: Convention
    signature: Signature
    origin: Origin
    device_count: int = 1
    unchecked_functions: tuple[str, ...] = ()
    """Functions whose shape assertions are not enforced, though the convention enforces those of the others."""
    entry: str = ""
    """The function to run, if that is not `main`."""
    checks: tuple[str, ...] = ()
    """The messages of its checks on data. With any, main has one more result: the index of one that failed."""
    left_out: tuple[str, ...] = ()
    """The names of the results that were strings."""

    def without(self, positions: Collection[int]) -> "Description":
        return self._replace(signature=self.signature.without(positions)) if positions else self


class Export(NamedTuple):
    """What a reader gives: StableHLO with a `main`, as its producer wrote it."""

    module: bytes
    description: Description
    parsed: list[Any] | None = None
    """Holds the module if the reader had to parse it, until its first user takes it."""
    constants: tuple[Weight, ...] = ()
    """The values of the module's placeholders."""
    baked: Mapping[int, Weight] = {}
    """The flat inputs that become weights of the program."""


class ReadOptions(NamedTuple):
    """What the caller says about an artifact. None leaves it to the artifact."""

    platforms: tuple[str, ...] | None = None
    version: int | None = None
    dim_args_spec: tuple[str | int, ...] | None = None
    disabled_checks: tuple[str, ...] = ()
    has_token_input_output: bool | None = None
    signature: str | None = None
    gradient_order: int = 0
    """0 for the function, 1 for its VJP, and so on."""
    inputs: named_inputs.NamedInputs | None = None

    def named(self, description: Description) -> Description:
        """With the names of `inputs`, which are for the function and not for its gradients."""
        if self.inputs is None or self.gradient_order:
            return description
        return description._replace(signature=named_inputs.applied(self.inputs, description.signature))

    def applied_to(self, convention: Convention) -> Convention:
        """An artifact's own convention, which these must agree with."""
        convention.check()
        for name in ("platforms", "version", "dim_args_spec"):
            given, actual = getattr(self, name), getattr(convention, name)
            if given and given != actual:
                raise CallModuleError(f"{name} was given as {given}, but the artifact says {actual}; leave it out")
        return convention._replace(disabled_checks=known_checks([*convention.disabled_checks, *self.disabled_checks]))


PRECISIONS = ("bfloat16", "int8", "int4")


class Tuning(NamedTuple):
    """What the caller allows the compiler to do for speed. It applies on one CPU."""

    precision: str | None = None
    """One of PRECISIONS, for the products with weights."""
    strict_numerics: bool = False
    """Whether XLA's own kernels run the module as it was written."""
    keeps_sources: bool = False
    """Whether the compiled ops say which source line they came from, for a profile."""


class Parameter(NamedTuple):
    """The role of one of main's arguments."""

    role: Literal["input", "weight", "sizes", "row"]
    position: int
    """Among the signature's flat inputs, or among the lifted weights. The true sizes follow the last flat input.

    A stack has one `row` for each of its calls in place of an input that is state."""


class Prepared(NamedTuple):
    """A program for one platform, still polymorphic, and without its weights."""

    module: bytes
    """Its `main` lists the role of each of its parameters."""
    with_locations: bytes
    """The same module with its exporter's locations, for messages. No executable is made from it."""
    assertions: bytes
    """The same module with only the shape assertions left. Empty if it has none."""
    kernels: tuple[str, ...]
    constraints: tuple[str, ...]
    size_inputs: tuple[int, ...]
    """The flat inputs whose values decide shapes."""
    uses_shardy: bool
    is_tuned: bool = False
    """Whether it is tuned for one CPU."""
    has_kernels: bool = False
    """Whether its executables may call our own CPU kernels."""
    lowered_products: int = 0
    """How many products are computed in a lower precision."""
    has_bounds: bool = False
    """Whether some sizes depend on data, up to a bound."""
    checks: tuple[str, ...] = ()
    """As in its description."""
    has_control_flow: bool = True
    """Whether the time of a call may depend on its values."""


class SizeValue(NamedTuple):
    """The value of an input that decides shapes."""

    position: int
    elements: tuple[int, ...]


class Request(NamedTuple):
    """What an executable is compiled for. Positions count all the flat inputs."""

    shapes: tuple[Shape, ...]
    size_values: tuple[SizeValue, ...] = ()
    donated: tuple[int, ...] = ()
    masked: tuple[str, ...] = ()
    """The variables that may have any value up to the one in `shapes`. A call gives their true sizes in this order."""
    stacked: int = 0
    """If not 0, the executable runs so many calls at once. Each argument and result has a leading axis for them."""
    state: tuple[tuple[int, int], ...] = ()
    """Each input that is state, with the result that is its next value. A stack has an array of it for each call."""
    skipped: tuple[int, ...] = ()
    """The results that are not computed."""


class Interface(NamedTuple):
    """What a static `main` takes and gives."""

    parameters: tuple[Parameter, ...]
    arguments: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    bounded: tuple[int, ...] = ()
    """The results that may be smaller than their types. The last results are their true shapes."""
    checks: tuple[str, ...] = ()
    """As in its description. Their result comes before those shapes."""


class Masking(NamedTuple):
    """Which variables can be padded and masked, and which have independent rows."""

    inputs: tuple[Spec, ...]
    """With a variable for every size. Unnamed sizes that must be equal share one."""
    obstacles: Mapping[str, str]
    """For each variable that cannot be masked, the op that prevents it."""
    mixing: Mapping[str, str]
    """For each variable whose rows are not known to be independent, the op that prevents it."""
    conditions: tuple[Constraint, ...] = ()
    """For sizes at which these hold, the module is valid and its assertions hold. Other sizes are never padded."""
    results: tuple[tuple[Size, ...], ...] | None = None
    """The shapes of the results. None if the module's shapes cannot be followed."""
    has_kernels: bool = False
    """Whether a kernel works on a batch. Padded rows could make it fail, even if they are independent."""


class Cluster(NamedTuple):
    """The processes that run one sharded model together. Each makes the same calls, with the same arguments."""

    coordinator: str
    """`host:port`, where process 0 listens."""
    process_count: int
    process_id: int
    timeout: int = 30
    """The seconds to wait for the others: to join, and before one that has gone silent counts as dead."""
