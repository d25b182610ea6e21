"""A model's own settings, in the file `callmodule.toml` in its folder or beside it."""

import dataclasses
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from callmodule._core.sampling import MOST_SLOTS
from callmodule._server.settings import ModelSettings
from callmodule.errors import CallModuleError, FileError, listed

NAME = "callmodule.toml"
_FORMAT = 1
_Rule: TypeAlias = tuple[Callable[[Any], bool], str]


def _is_text(value: Any) -> bool:
    return type(value) is str and bool(value)


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is list and all(map(is_item, value))


def _table_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is dict and all(is_item(item) for _, item in _dotted(value))


def _dotted(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads a name such as `cache.keys` as a table inside a table."""
    for key, value in table.items():
        if type(value) is dict:
            yield from ((f"{key}.{inner}", item) for inner, item in _dotted(value))
        else:
            yield key, value


_TEXTS: _Rule = (lambda value: _is_text(value) or (value and _list_of(_is_text)(value)), "a string or a list of them")
_POSITIVE: _Rule = (lambda value: _is_size(value) and value > 0, "a whole number, 1 or more")
_SECONDS: _Rule = (lambda value: type(value) in (int, float) and 0 < value <= 1e9, "a number of seconds above 0")
_LOADING: dict[str, _Rule] = {
    "signature": (_is_text, "a string"),
    "precision": (_is_text, "a string"),
    "strict_numerics": (lambda value: type(value) is bool, "true or false"),
    "platforms": _TEXTS,
    # A dotted name must be quoted here, since a table inside the table would lose the order.
    "inputs": (
        lambda value: type(value) is dict and all(type(shape) in (str, list) for shape in value.values()),
        'a table such as {ids = "b, s", "cache.keys" = "b, n, 64"}',
    ),
}
_RULES: dict[str, _Rule] = _LOADING | {
    "format": (lambda value: value == _FORMAT, f"{_FORMAT}; a later format needs a later callmodule"),
    "weights": _TEXTS,
    "devices": _TEXTS,
    "warmup": (_list_of(_table_of(_is_size)), "a list of sizes, such as [{b = 1, s = 16}]"),
    "buckets": (_table_of(lambda v: v == "auto" or _list_of(_is_size)(v)), 'a table of lists of sizes, or of "auto"'),
    "padding": (_table_of(lambda value: type(value) in (int, float, bool)), "a table of numbers"),
    "state": (_table_of(_is_text), 'a table such as {INPUT = "OUTPUT"}'),
    "labels": (_table_of(_is_text), 'a table such as {OUTPUT = "labels.txt"}'),
    "limits": (lambda value: type(value) is dict, "a table"),
}
_LIMITS: dict[str, _Rule] = {
    **dict.fromkeys(("timeout", "load_timeout", "sequence_timeout"), _SECONDS),
    **dict.fromkeys(("max_batch", "max_body", "max_result", "max_queue", "max_sequences"), _POSITIVE),
    "max_compiles": (_is_size, "a whole number, 0 or more"),
    "slots": (lambda value: _is_size(value) and 0 < value <= MOST_SLOTS, f"a whole number from 1 to {MOST_SLOTS}"),
    "context": (lambda value: _is_size(value) and value > 1, "a whole number, 2 or more"),
}


def read(folder: Path, version: Path, base: ModelSettings) -> ModelSettings:
    """`base` with the file's settings. Other files are looked for in the version's folder, and then in the model's."""
    path = folder / NAME
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return base
    except (OSError, ValueError, RecursionError) as error:
        raise CallModuleError(f"cannot read {path}, which must be TOML in UTF-8: {error}") from None
    _check(path, table, _RULES, "setting")
    _check(path, changes := table.get("limits", {}), _LIMITS, "limit")
    changes["load"] = {**base.load, **{name: table[name] for name in _LOADING if name in table}}
    changes |= {name: dict(_dotted(table[name])) for name in ("buckets", "state") if name in table}
    changes |= {name: _items(table[name]) for name in ("warmup", "devices") if name in table}

    def located(name: str) -> Path:
        return version / name if (version / name).exists() else folder / name

    if "weights" in table:
        changes["weights"] = tuple(map(located, _items(table["weights"])))
    labels = {output: located(name) for output, name in _dotted(table.get("labels", {}))}
    changes["labels"] = {output: _lines(file) for output, file in labels.items()}
    return dataclasses.replace(base, own=frozenset(table), files=(path, *labels.values()), **changes)


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").rstrip().split("\n")]
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}, which must have a label on each line, in UTF-8: {error}") from None


def _items(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)


def _check(path: Path, table: Mapping[str, Any], rules: Mapping[str, _Rule], noun: str) -> None:
    for name, value in table.items():
        if name not in rules:
            raise CallModuleError(f"{path}: there is no {noun} {name!r}; there are: {listed(sorted(rules), 20)}")
        is_valid, wanted = rules[name]
        if not is_valid(value):
            raise CallModuleError(f"{path}: {name} must be {wanted}, not {value!r:.80}")
