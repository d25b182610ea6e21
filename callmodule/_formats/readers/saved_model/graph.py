"""Following a SavedModel's graph from its outputs, through its function calls, and emitting StableHLO on the way."""

import graphlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from callmodule import _ir as ir
from callmodule._core import limits
from callmodule._formats.protos import Message
from callmodule._formats.readers.saved_model import schema, tf_ops
from callmodule._formats.readers.saved_model.checkpoint import Checkpoint
from callmodule._formats.readers.saved_model.modules import Modules
from callmodule.errors import CallModuleError, listed

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_KNOWN = {*_CALLS, *tf_ops.IDENTITIES, *tf_ops.SUPPORTED, "XlaCallModule", "ReadVariableOp", "AssignVariableOp"}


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
        self.changed: dict[ir.Value, str] = {}
        """The first value of each variable that the function changes, and the node that does it."""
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
        return tf_ops.translate(self._nodes[constant], []) if constant else _Variable(object_id)

    def _call(self, name: str, arguments: list[Any], depth: int) -> list[Any]:
        if depth > limits.GRAPH_DEPTH:
            raise CallModuleError(f"TensorFlow functions are recursive, or nested deeper than {limits.GRAPH_DEPTH}")
        function = self._functions[name]
        known = {parameter.name: [value] for parameter, value in zip(function.op.inputs, arguments, strict=True)}
        returns = schema.as_dict(function.returns)
        edges = [returns[output.name] for output in function.op.outputs]
        edges += [f"^{entry.value}" for entry in function.control_returns]
        return self._evaluate({node.name: node for node in function.nodes}, known, edges, depth + 1)

    def _evaluate(
        self, nodes: dict[str, Message], known: dict[str, list[Any]], edges: Sequence[str], depth: int
    ) -> list[Any]:
        """Control edges are followed too, so that an op which only has an effect is never skipped."""
        needed: dict[str, list[str]] = {}
        pending = [_source(edge) for edge in edges]
        while pending:
            name = pending.pop()
            if name not in needed and name not in known:
                needed[name] = [_source(edge) for edge in nodes[name].inputs]
                pending += needed[name]
        self._budget -= len(needed) + 1
        if self._budget < 0:
            raise CallModuleError(f"the function runs more TensorFlow nodes than the limit of {limits.GRAPH_NODES}")
        if unknown := sorted({nodes[name].op for name in needed} - _KNOWN - self._functions.keys()):
            raise CallModuleError(
                f"the function runs TensorFlow ops that need TensorFlow: {listed(unknown)}. "
                "Move that work into the JAX function, or out of the SavedModel"
            )
        for name in graphlib.TopologicalSorter(needed).static_order():
            if name not in known:
                known[name] = self._run(nodes[name], _values(nodes[name].inputs, known), depth)
        return _values(edges, known)

    def _run(self, node: Message, operands: list[Any], depth: int) -> list[Any]:
        if node.op in tf_ops.IDENTITIES:
            return operands
        if node.op in _CALLS or node.op in self._functions:
            return self._call(schema.attribute(node, "f").func.name or node.op, operands, depth)
        if node.op == "XlaCallModule":
            return self._modules.call(node, operands)
        if node.op == "ReadVariableOp":
            return [self._read(operands[0])]
        if node.op != "AssignVariableOp":
            return [tf_ops.translate(node, operands)]
        if operands[1] != (old := self._read(operands[0])):
            self.changed[old] = node.name
        return []

    def _read(self, variable: _Variable) -> ir.Value:
        if variable.object_id not in self._variables:
            self._variables[variable.object_id] = ir.constant(self._checkpoint.variable(variable.object_id))
        return self._variables[variable.object_id]


def _source(edge: str) -> str:
    return edge.removeprefix("^").partition(":")[0]


def _values(edges: Iterable[str], known: dict[str, list[Any]]) -> list[Any]:
    """An edge is `node`, `node:1`, or in a function `node:output:1`. The ops here have one output or one list."""
    return [known[_source(e)][int(e.rpartition(":")[2]) if ":" in e else 0] for e in edges if not e.startswith("^")]
