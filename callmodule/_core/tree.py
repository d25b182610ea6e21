"""The nesting of a model's arguments and results: tuples, lists, dicts and JAX's custom nodes."""

import collections
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from callmodule.errors import ArgumentError, listed


class Tree(NamedTuple):
    kind: str
    """leaf, none, tuple, list, dict, ordered_dict, namedtuple, custom for a class that only its author knows, or
    ignored for an argument of unknown type that the function does not use."""
    children: tuple["Tree", ...] = ()
    keys: tuple[str, ...] = ()
    """The children's names, for the kinds that have them."""
    class_name: str = ""
    possible_fields: tuple[str, ...] = ()
    """Strings that a custom node stores. They are its fields if it is a namedtuple, which the export does not show."""

    def paths(self) -> Iterator[tuple[str, ...]]:
        """The way to each leaf, in flat order."""
        if self.kind == "leaf":
            yield ()
        for label, child in self._labelled():
            for path in child.paths():
                yield (label, *path)

    def flatten(self, value: Any, place: str, leaves: list[Any]) -> None:
        """Append the leaves of `value`, which `place` names in errors."""
        if self.kind == "leaf":
            leaves.append(value)
        elif self.kind == "none":
            if value is not None:
                raise ArgumentError(f"{place} was None in the export, but is a {type(value).__name__} here")
        elif self.kind != "ignored":
            for (label, child), item in zip(self._labelled(), self._items(value, place), strict=True):
                child.flatten(item, f"{place}[{label!r}]" if self.keys else f"{place}[{label}]", leaves)

    def build(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "leaf":
            return next(leaves)
        if self.kind in ("none", "ignored"):
            return None
        items = [child.build(leaves) for child in self.children]
        if self.kind == "namedtuple":
            return _namedtuple(self.class_name, self.keys)(*items)
        if self.kind in ("dict", "ordered_dict"):
            return (dict if self.kind == "dict" else collections.OrderedDict)(zip(self.keys, items, strict=True))
        return items if self.kind == "list" else tuple(items)

    def without(self, dropped: Iterator[bool], keep_nones: bool, is_root: bool = False) -> "Tree | None":
        """The tree without the leaves that `dropped` marks. A node that loses all its leaves goes too.

        With `keep_nones`, such a node stays if it holds a None or an empty node.
        """
        if self.kind == "leaf":
            return None if next(dropped) else self
        children = [child.without(dropped, keep_nones) for child in self.children]
        kept = [index for index, child in enumerate(children) if child is not None]
        is_emptied = (
            not (keep_nones or is_root)
            and self.has_leaves()
            and not any(child and child.has_leaves() for child in children)
        )
        if is_emptied or (children and not kept):
            return None
        keys = tuple(self.keys[index] for index in kept) if self.keys else ()
        return self._replace(children=tuple(child for child in children if child is not None), keys=keys)

    def has_leaves(self) -> bool:
        return next(self.paths(), None) is not None

    def _labelled(self) -> Iterator[tuple[str, "Tree"]]:
        return zip(self.keys or map(str, range(len(self.children))), self.children, strict=True)

    def _items(self, value: Any, place: str) -> Sequence[Any]:
        is_dict = self.kind in ("dict", "ordered_dict")
        if isinstance(value, Mapping) and (is_dict or self.keys):
            if value.keys() != set(self.keys):
                raise ArgumentError(f"{place} must have the keys: {listed(self.keys)}; it has: {listed(value)}")
            return [value[key] for key in self.keys]
        if self.kind == "namedtuple" and all(key in getattr(value, "_fields", ()) for key in self.keys):
            return [getattr(value, key) for key in self.keys]
        if self.kind in ("custom", "namedtuple"):
            self._refuse_other_order(getattr(value, "_fields", ()), place)
            value = self._registered_children(value, place)
        if is_dict or not isinstance(value, tuple | list):
            expected = f"dict with the keys: {listed(self.keys)}" if is_dict else f"tuple of {len(self.children)} items"
            raise ArgumentError(f"{place} must be a {expected}; it is a {type(value).__name__}")
        if len(value) != len(self.children):
            raise ArgumentError(f"{place} must have {len(self.children)} items, but has {len(value)}")
        return value

    def _registered_children(self, value: Any, place: str) -> Any:
        """The children of a custom node. Only a process that already uses jax can know their order."""
        # jax would take a dict's values in the order of its keys, which need not be the node's.
        if "jax" not in sys.modules or type(value) in (
            tuple,
            list,
            dict,
            collections.OrderedDict,
            collections.defaultdict,
        ):
            return value
        children, tree = sys.modules["jax"].tree_util.tree_flatten(value, is_leaf=lambda node: node is not value)
        if len(children) == 1 and children[0] is value:
            return value
        static, stored = tree.node_data()[1], self.keys or self.possible_fields
        # Such strings may say which child is which.
        if stored and isinstance(static, tuple | list) and set(map(type, static)) == {str} and tuple(static) != stored:
            raise ArgumentError(f"{place} has the static data {listed(static)}, but the export has {listed(stored)}")
        return children

    def _refuse_other_order(self, fields: Sequence[str], place: str) -> None:
        """A namedtuple that is taken by position must not have a field where the export may have another."""
        stored = self.keys or self.possible_fields
        if any(field in stored and field not in stored[at : at + 1] for at, field in enumerate(fields)):
            raise ArgumentError(
                f"{place} has the fields {listed(fields)}, but the export lists {listed(stored)}; "
                "pass a plain tuple in the order of the export"
            )


LEAF = Tree("leaf")


def flat_tuple(count: int) -> Tree:
    return Tree("tuple", (LEAF,) * count)


def call_tree(args: Tree, kwargs: Tree | None = None) -> Tree:
    """The tree of a whole call: the pair of positional and keyword arguments."""
    return Tree("tuple", (args, kwargs or Tree("dict")))


@functools.lru_cache(maxsize=256)
def _namedtuple(class_name: str, fields: tuple[str, ...]) -> Any:
    made: Any = collections.namedtuple("Node", fields, rename=True)  # type: ignore[misc]
    made.__name__ = made.__qualname__ = class_name.rpartition(".")[2].replace("\0", "") or "Node"
    return made
