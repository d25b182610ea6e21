"""Telling a namedtuple in a `jax.export` file from another custom node.

The file has a JSON list of strings for a namedtuple's fields, and another class may store its static data so too.
The module decides: JAX names each argument and result by its path, as in `cache[0].keys`.
"""

import re
from collections.abc import Sequence

from callmodule import _ir as ir
from callmodule._core.tree import Tree
from callmodule._ir.diagnostics import unescaped

_STEP = re.compile(r"""\.\w+|\[(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\]]*)\]""")


def has_candidates(tree: Tree) -> bool:
    return bool(tree.possible_fields) or any(map(has_candidates, tree.children))


def with_namedtuples(module: ir.Module, in_tree: Tree, out_tree: Tree, kept: Sequence[int]) -> tuple[Tree, Tree]:
    """The trees, in which a node is a namedtuple if the module calls its children by its possible fields."""
    function = ir.functions(module).get("_wrapped_jax_export_main") or ir.main(module)
    arguments = [_quoted(value.location) for value in ir.body(function).arguments]
    results = [_quoted(found.get("jax.result_info")) for found in ir.boundary_attributes(function, "res")]
    # Sizes, the platform index and tokens come first.
    by_input = dict(zip(kept[::-1], arguments[::-1], strict=False))
    by_output = dict(zip(range(len(list(out_tree.paths())))[::-1], results[::-1], strict=False))
    return _decided(in_tree, by_input, 0), _decided(out_tree, by_output, 0)


def _quoted(name: object) -> str:
    """The text in a location or an attribute, if it has any."""
    found = re.search(r'"([^"]*)"', str(name))
    return unescaped(found[1]).decode(errors="replace") if found else ""


def _decided(tree: Tree, names: dict[int, str], start: int) -> Tree:
    """`names` lacks the inputs that the function does not use, whose order cannot matter."""
    children, is_confirmed = [], bool(tree.possible_fields)
    for index, child in enumerate(tree.children):
        children.append(_decided(child, names, start))
        for path in child.paths():
            if is_confirmed and start in names:
                steps = _STEP.findall(names[start])[::-1]
                is_confirmed = steps[len(path) : len(path) + 1] == [f".{tree.possible_fields[index]}"]
            start += 1
    if is_confirmed:
        return Tree("namedtuple", tuple(children), tree.possible_fields, tree.class_name)
    return tree._replace(children=tuple(children))
