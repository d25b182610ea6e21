"""Following a SavedModel's graph from its outputs, through its function calls, and emitting StableHLO on the way."""

import graphlib
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from callmodule import _ir as ir
from callmodule._core import limits
from callmodule._formats.protos import Message
from callmodule._formats.readers.saved_model import schema, state, tf_ops
from callmodule._formats.readers.saved_model.checkpoint import Checkpoint
from callmodule._formats.readers.saved_model.modules import Modules
from callmodule._ir import array_ops as ops
from callmodule._ir import sized
from callmodule.errors import CallModuleError, listed

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_KNOWN = {
    *_CALLS,
    *tf_ops.IDENTITIES,
    *tf_ops.LOWERINGS,
    "XlaCallModule",
    "ReadVariableOp",
    "AssignVariableOp",
    "Assert",
}
_KNOWN |= {"PlaceholderWithDefault", "VarHandleOp"}


class _Variable(NamedTuple):
    object_id: int


class Graph:
    def __init__(self, meta_graph: Message, checkpoint: Checkpoint, modules: Modules) -> None:
        self.concrete = schema.as_dict(meta_graph.objects.functions)
        self._objects = meta_graph.objects.nodes
        self._nodes = {node.name: node for node in meta_graph.graph.nodes}
        self._functions = {function.op.name: function for function in meta_graph.graph.library.functions}
        self._checkpoint, self._modules = checkpoint, modules
        self._variables: dict[int, ir.Value] = {}
        self.changes = state.Changes()
        self._budget = limits.GRAPH_NODES

    def run_signature(self, feeds: dict[str, ir.Value], edges: Sequence[str]) -> list[ir.Value]:
        """The values of `edges` in the main graph, with `feeds` for its placeholders."""
        known: dict[str, list[Any]] = {_source(edge): [value] for edge, value in feeds.items()}
        # A variable's own name may be another's key in the checkpoint. Only the objects that a call binds are sure.
        for node in self._nodes.values():
            callee = schema.attribute(node, "f").func.name if node.op in _CALLS else ""
            bound = self.concrete[callee].bound_inputs if callee in self.concrete else ()
            sources = [_source(edge) for edge in node.inputs if not edge.startswith("^")]
            for name, object_id in zip(sources[::-1], bound[::-1], strict=False):
                if self._nodes[name].op == "VarHandleOp":
                    known[name] = [_Variable(object_id)]
        return self._evaluate(self._nodes, known, edges, 0)

    def run_function(self, name: str, arguments: list[ir.Value]) -> list[ir.Value]:
        """The results of a saved function, which also takes the variables and constants that it captured."""
        captured = [self._captured(object_id) for object_id in self.concrete[name].bound_inputs]
        return self._call(name, arguments + captured, 0)

    def _captured(self, object_id: int) -> Any:
        constant = self._objects[object_id].constant.name
        return tf_ops.translate(self._nodes[constant], [])[0] if constant else _Variable(object_id)

    def _call(self, name: str, arguments: list[Any], depth: int) -> list[Any]:
        if depth > limits.GRAPH_DEPTH:
            raise CallModuleError(f"TensorFlow functions are recursive, or nested deeper than {limits.GRAPH_DEPTH}")
        function = self._functions[name]
        known = {parameter.name: [value] for parameter, value in zip(function.op.inputs, arguments, strict=True)}
        return self._evaluate({node.name: node for node in function.nodes}, known, _results(function), depth + 1)

    def _evaluate(
        self, nodes: dict[str, Message], known: dict[str, list[Any]], edges: Sequence[str], depth: int
    ) -> list[Any]:
        """Control edges are followed too, so that an op which only has an effect is never skipped."""
        needed = _needed(nodes, known, edges)
        self._budget -= len(needed) + 1
        if self._budget < 0:
            raise CallModuleError(f"the function runs more TensorFlow nodes than the limit of {limits.GRAPH_NODES}")
        for name in graphlib.TopologicalSorter(needed).static_order():
            if name not in known:
                known[name] = self._run(nodes[name], self._values(_inputs(nodes[name]), nodes, known), nodes, depth)
        return self._values(edges, nodes, known)

    def _values(self, edges: Iterable[str], nodes: dict[str, Message], known: dict[str, list[Any]]) -> list[Any]:
        """An edge is `node`, `node:1`, or in a function `node:output:1`."""
        found = []
        for name, *rest in (edge.split(":") for edge in edges if not edge.startswith("^")):
            first = self._first_result(nodes[name].op, rest[0]) if len(rest) > 1 and name in nodes else 0
            found.append(known[name][first + int(rest[-1]) if rest else 0])
        return found

    def _first_result(self, op: str, output: str) -> int:
        """Only TopKV2, and a function that is used as an op, have several named outputs."""
        if op in self._functions:
            return [each.name for each in self._functions[op].op.outputs].index(output)
        return int(output == "indices")

    def refuse_unknown_ops(self, fed: Iterable[str], edges: Sequence[str], function: str | None = None) -> None:
        """Name all that `edges` of the main graph need, or that a function does, with everything that those call."""
        nodes = [self._nodes[name] for name in _needed(self._nodes, set(map(_source, fed)), edges)]
        called, pending = set[str](), [name for node in nodes for name in _callees(node)] + [function or ""]
        while pending:
            if (name := pending.pop()) in self._functions and name not in called:
                called.add(name)
                inner = {node.name: node for node in self._functions[name].nodes}
                parameters = {parameter.name for parameter in self._functions[name].op.inputs}
                used = [inner[each] for each in _needed(inner, parameters, _results(self._functions[name]))]
                nodes += used
                pending += [callee for node in used for callee in _callees(node)]
        if unknown := sorted({node.op for node in nodes} - _KNOWN - self._functions.keys()):
            raise CallModuleError(
                f"the function runs TensorFlow ops that need TensorFlow: {listed(unknown, most=200)}. "
                "Move that work into the JAX function, or out of the SavedModel"
            )

    def _run(self, node: Message, operands: list[Any], nodes: dict[str, Message], depth: int) -> list[Any]:
        if node.op in (*tf_ops.IDENTITIES, "PlaceholderWithDefault"):
            return operands
        if node.op in _CALLS or node.op in self._functions:
            return self._call(schema.attribute(node, "f").func.name or node.op, operands, depth)
        if node.op == "XlaCallModule":
            return self._modules.call(node, operands, lambda name, given: self._call(name, given, depth))
        if node.op == "VarHandleOp":
            raise CallModuleError(
                f"the variable {node.name} is used outside any function, so its value cannot be found"
            )
        if node.op == "Assert":
            _assert(node, operands[0], nodes)
            self.changes.note_assertion(operands[0])
            return []
        if node.op.startswith(("ReadVariableOp", "ResourceGather")):
            operands = [self._read(operands[0]), *operands[1:]]
        if node.op == "ReadVariableOp":
            return operands
        if node.op == "AssignVariableOp":
            self._assign(node, *operands)
            return []
        results = tf_ops.translate(node, operands)
        self.changes.note_op(operands, results)
        return results

    def _assign(self, node: Message, variable: _Variable | ir.Value, value: ir.Value) -> None:
        if value != (old := self._read(variable)):
            if not isinstance(variable, _Variable):  # Inside a module, nothing shows which variable it is.
                raise state.refusal(node.name)
            self.changes.note_change(old, node.name)

    def _read(self, variable: _Variable | ir.Value) -> ir.Value:
        if not isinstance(variable, _Variable):  # A module passes a function the value.
            return variable
        if variable.object_id not in self._variables:
            self._variables[variable.object_id] = ir.constant(self._checkpoint.variable(variable.object_id))
        return self._variables[variable.object_id]


def _source(edge: str) -> str:
    return edge.removeprefix("^").partition(":")[0]


def _results(function: Message) -> list[str]:
    returns = schema.as_dict(function.returns)
    return [returns[output.name] for output in function.op.outputs] + [f"^{e.value}" for e in function.control_returns]


def _callees(node: Message) -> list[str]:
    listed_ = schema.attribute(node, "function_list").list.functions
    return [schema.attribute(node, "f").func.name or node.op, *(function.name for function in listed_)]


def _inputs(node: Message) -> list[str]:
    """An assertion's other operands are only for its message."""
    return [edge for at, edge in enumerate(node.inputs) if node.op != "Assert" or not at or edge.startswith("^")]


def _needed(nodes: dict[str, Message], known: Container[str], edges: Sequence[str]) -> dict[str, list[str]]:
    needed: dict[str, list[str]] = {}
    pending = [_source(edge) for edge in edges]
    while pending:
        name = pending.pop()
        if name not in needed and name not in known:
            needed[name] = [_source(edge) for edge in _inputs(nodes[name])]
            pending += needed[name]
    return needed


def _assert(node: Message, truth: ir.Value, nodes: dict[str, Message]) -> None:
    if not sized.is_of_sizes(truth):
        raise CallModuleError(
            f"the TensorFlow op Assert ({node.name}) checks an array's data, and a call cannot fail on that"
        )
    parts = [nodes[name] for name in map(_source, node.inputs[1:]) if name in nodes]
    words = [text.decode(errors="replace") for part in parts for text in schema.attribute(part, "value").tensor.strings]
    sized.require(ops.reshape(truth, []), " ".join([f"TensorFlow's assertion {node.name} failed:", *words[:2]]))
