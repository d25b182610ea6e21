"""The pytest plugin. pytest imports it in every project that has callmodule installed, so it imports little itself."""

import functools
import re
from collections.abc import Callable
from typing import Any

import pytest

from callmodule.testing import _recording


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("callmodule")
    group.addoption("--callmodule-record", action="store_true", help="write the recorded results that are missing")
    group.addoption("--callmodule-update", action="store_true", help="write all recorded results again")


def pytest_configure(config: pytest.Config) -> None:
    config.add_cleanup(functools.partial(setattr, _recording, "mode", _recording.mode))
    _recording.mode = (
        "update" if config.option.callmodule_update else "record" if config.option.callmodule_record else ""
    )


@pytest.fixture
def check_export(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`callmodule.testing.check_export`. With no reference, it uses results recorded in `recorded/` beside the test."""
    from callmodule import testing

    calls: list[None] = []

    def check(export: Any, reference: Callable[..., Any] | None = None, **options: Any) -> Any:
        __tracebackhide__ = True
        if reference is None and "recorded" not in options:
            # Other characters become their code, so that two tests never share a file.
            test = request.node.nodeid.partition("::")[2].replace("::", ".")
            name = re.sub(r"[^A-Za-z0-9_.\-\[\]]", lambda found: f"%{ord(found[0]):02X}", test)
            suffix = f"+{len(calls)}" if calls else ""
            options["recorded"] = request.path.parent / "recorded" / request.path.stem / f"{name}{suffix}.npz"
            calls.append(None)
        return testing.check_export(export, reference, **options)

    return check
