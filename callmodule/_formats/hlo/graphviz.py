"""A module as a Graphviz graph: a cluster for each computation, and dashed edges for calls."""

from collections.abc import Sequence

from callmodule._core.escaping import printable
from callmodule._formats.hlo import schema
from callmodule._formats.protos import Message


def render(name: str, computations: Sequence[Message], entry_id: int) -> str:
    roots = {computation.id: _node(computation, computation.root_id) for computation in computations}
    lines, calls = [f"digraph {_quoted(name)} {{", '  node [shape=box, fontname="monospace"];'], []
    for index, computation in enumerate(computations):
        title = f"ENTRY {computation.name}" if computation.id == entry_id else computation.name
        lines += [f"  subgraph cluster_{index} {{", f"    label={_quoted(title)};"]
        for instruction in computation.instructions:
            node = _node(computation, instruction.id)
            label = _quoted(instruction.name, f"{instruction.opcode} {schema.shape_text(instruction.shape)[:80]}")
            lines.append(f"    {node} [label={label}{', penwidth=2' if node == roots[computation.id] else ''}];")
            lines += [f"    {_node(computation, operand)} -> {node};" for operand in instruction.operand_ids]
            calls += [f"  {roots[called]} -> {node} [style=dashed];" for called in instruction.called_ids]
        lines.append("  }")
    return "\n".join([*lines, *calls, "}", ""])


def _node(computation: Message, instruction_id: int) -> str:
    return f'"{computation.id}.{schema.local_id(instruction_id)}"'


def _quoted(*lines: str) -> str:
    escaped = [printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines]
    return '"' + "\\n".join(escaped) + '"'
