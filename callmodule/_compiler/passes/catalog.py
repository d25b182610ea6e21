"""The passes by name, for `callmodule opt` and for the pass reference."""

import dataclasses
import importlib
import json
import pkgutil
import re
import shlex
from collections.abc import Mapping
from typing import Any, get_args, get_origin, get_type_hints

from callmodule._compiler import passes
from callmodule._compiler.passes import Native, Pass, name_of
from callmodule._compiler.passes.layouts.stored import Unmark
from callmodule._xla import mlir
from callmodule.errors import CallModuleError, listed

for _file in pkgutil.walk_packages(passes.__path__, f"{passes.__name__}."):
    importlib.import_module(_file.name)
PASSES = {name_of(kind): kind for kind in sorted(Pass.__subclasses__(), key=name_of) if kind not in (Native, Unmark)}
"""In alphabetical order. `pipeline.py` has the order in which the runtime applies them."""


def options_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name.replace("_", "-"): field for field in dataclasses.fields(kind)}


def create(name: str, options: str) -> Pass:
    """One of our passes, or one of MLIR's or StableHLO's. `options` is `name=value` pairs, separated by spaces."""
    if name not in PASSES:
        return _native(name, options)
    fields, hints, values = options_of(PASSES[name]), get_type_hints(PASSES[name]), {}
    try:
        for key, _, text in (word.partition("=") for word in shlex.split(options)):
            if key not in fields:
                raise CallModuleError(f"--{name} has no option {key!r}; it has: {listed(fields)}")
            values[fields[key].name] = _value(text, hints[fields[key].name])
        return PASSES[name](**values)
    except (ValueError, TypeError, KeyError) as error:
        raise CallModuleError(f"bad options for --{name}: {error}") from None


def _value(text: str, kind: Any) -> Any:
    items = [item for item in re.split(r",(?![^\[]*\])", text) if item]
    if get_origin(kind) is Mapping:
        key_kind, value_kind = get_args(kind)
        pairs = (item.partition(":") for item in items)
        return {key_kind(key): int(value) if value_kind is int else json.loads(value) for key, _, value in pairs}
    if get_origin(kind) is tuple:
        return tuple(_value(item, get_args(kind)[0]) for item in items)
    if kind is bool:
        return {"": True, "true": True, "1": True, "false": False, "0": False}[text.lower()]
    return int(text) if kind is int or (kind is not str and re.fullmatch(r"-?[0-9]+", text)) else text


def _native(name: str, options: str) -> Native:
    text = f"{name}{{{options}}}" if options else name
    with mlir.context():
        # Most of StableHLO's passes run on functions, and MLIR does not nest them by itself.
        for pipeline in (text, f"func.func({text})"):
            try:
                mlir.pass_manager(pipeline)
                return Native(pipeline)
            except ValueError as error:
                is_unknown = isinstance(error, mlir.UnknownPass)
    if is_unknown:
        raise CallModuleError(f"there is no pass {name!r}, here or in this jaxlib; --list-passes shows ours")
    raise CallModuleError(f"bad options for --{name}: {options}")
