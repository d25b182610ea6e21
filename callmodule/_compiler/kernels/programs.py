"""Compiling a formula to the steps that a kernel runs on each tile of its result."""

import math
from typing import NamedTuple

import numpy as np

from callmodule._compiler.kernels import views
from callmodule._compiler.kernels.formulas import Formula, Node, is_number, nodes_in
from callmodule._compiler.kernels.views import Unfit, View

# _kernels/source/program.h and normalization.h list the same.
OPCODES = (
    *("load", "save", "add", "subtract", "subtract_from", "multiply", "divide", "divide_into", "maximum", "minimum"),
    *("at_least", "at_most", "and", "or", "xor", "LT", "LE", "GT", "GE", "EQ"),
    *("square", "rectify", "sqrt", "exponential", "log", "tanh", "erf", "erfc"),
)
_HEAD = ("subtract", "multiply", "multiply", "add", "add", "rectify", "at_least", "at_most")
_RESIDUAL = 4
_ENDINGS = ("keep", "sum", "sum and store", "max")
_MOST_INPUTS, _MOST_CONSTANTS, _MOST_TEMPORARIES = 16, 48, 16

_SWAPPED = {"subtract": "subtract_from", "divide": "divide_into", "LT": "GT", "GT": "LT", "LE": "GE", "GE": "LE"}


class Program(NamedTuple):
    inputs: list[View]
    attributes: dict[str, list[int]]


def compiled(formula: Formula, root: Node) -> Program:
    """An anchor is what the tile holds at the start. A formula with reductions has none."""
    primitives: dict[Node, Node] = {}
    for node in nodes_in(root):
        operands = [primitives[each] for each in node.operands]
        primitives[node] = _primitive(formula, node.name, *operands) if operands else node
    return _Writer(primitives[root]).program()


def _primitive(formula: Formula, name: str, *operands: Node) -> Node:
    """The same value, from ops that have an opcode."""
    node, number, a, b = formula.node, formula.number, operands[0], operands[-1]

    def lowered(name: str, *operands: Node) -> Node:
        return _primitive(formula, name, *operands)

    match name:
        case "negate":
            return node("xor", a, number(-0.0))
        case "abs":
            return node("xor", node("or", a, number(-0.0)), number(-0.0))
        case "not":
            return node("xor", a, node("true"))
        case "convert":
            return node("and", a, number(1))
        case "rsqrt":
            return node("divide", number(1), node("sqrt", a))
        case "logistic":
            return node("divide", number(1), node("add", node("exponential", lowered("negate", a)), number(1)))
        case "any":
            return node("GT", node("max", lowered("convert", a)), number(0))
        case "all":
            return lowered("not", lowered("any", lowered("not", a)))
        case "NE":
            return lowered("not", node("EQ", a, b))
        case "cube":
            return node("multiply", node("square", a), a)
        case "multiply" if b.number is not None and a.name == "xor" and is_number(a.operands[1], -0.0):
            return node("multiply", a.operands[0], number(-b.number))
        case "multiply" if a is b:
            return node("square", a)
        case "clamp":
            return lowered("minimum", lowered("maximum", operands[1], a), b)
        case "select" if is_number(b, 0):
            return node("and", operands[1], a)
        case "select":
            return node("xor", node("and", node("xor", operands[1], b), a), b)
        case "maximum" | "minimum":
            x, bound = (a, b) if a.number is None else (b, a)
            if name == "maximum" and is_number(bound, 0):
                return node("rectify", x, bound)
            if bound.number and not math.isnan(bound.number):
                return node("at_least" if name == "maximum" else "at_most", x, bound)
    return node(name, *operands)


class _Writer:
    """The tile holds one value. Each value is saved as it is made, and the saves that nothing reads are dropped."""

    def __init__(self, root: Node) -> None:
        every = nodes_in(root)
        self._root = root
        self._inputs = [node for node in every if node.name == "input"]
        self._constants = [node for node in every if node.name in ("number", "true")]
        if len(self._inputs) >= _MOST_INPUTS or len(self._constants) > _MOST_CONSTANTS:
            raise Unfit("its arithmetic has too many operands")
        self._statistics = _statistics(every)
        # A kernel with stages has its own result as a last input.
        first_constant = len(self._inputs) + bool(self._statistics)
        self._slots = {node: at for at, node in [*enumerate(self._inputs), *enumerate(self._constants, first_constant)]}
        self._first_temporary = first_constant + len(self._constants)
        self._free = list(range(self._first_temporary, self._first_temporary + _MOST_TEMPORARIES))[::-1]
        self._anchor = next((node for node in every if node.name == "anchor"), None)
        self._users: dict[Node, list[Node]] = {node: [] for node in every}
        for node in every:
            for operand in set(node.operands):
                self._users[operand].append(node)
        self._steps: list[int] = []

    def program(self) -> Program:
        stages = []
        for node in self._statistics:
            ending = node.name if node.name in _ENDINGS else "keep"
            self._write_stage(node if ending == "keep" else node.operands[0])
            self._slots[node] = self._temporary()
            if (
                ending == "sum"
                and node.operands[0].name == "exponential"
                and len(self._inputs) not in self._slots.values()
            ):
                ending, self._slots[node.operands[0]] = "sum and store", len(self._inputs)
            stages += [len(self._steps) // 2, _ENDINGS.index(ending), self._slots[node] - self._first_temporary]
        head, self._anchor = self._head(self._anchor) if self._anchor else ([-1] * len(_HEAD), None)
        self._write_stage(self._root)
        bits = [-1 if node.number is None else np.float32(node.number).view(np.uint32) for node in self._constants]
        attributes = {"head": head, "steps": self._steps, "constants": list(map(int, bits)), "stages": stages}
        inputs = [node.view for node in self._inputs if node.view]
        return Program(inputs, {name: numbers for name, numbers in attributes.items() if numbers})

    def _head(self, held: Node) -> tuple[list[int], Node]:
        """The slots of the steps that `Head` takes, and the value that the tile holds after them."""
        slots = [-1] * len(_HEAD)
        for at, name in enumerate(_HEAD):
            if len(users := self._users[held]) != 1 or users[0].name != name:
                continue
            first, second = users[0].operands
            other = second if first is held else first
            is_by_column = other.view is None or views.is_repeated(other.view.axes[-2])
            if other in self._slots and (first is held or name != "subtract") and (is_by_column or at == _RESIDUAL):
                slots[at], held = self._slots[other], users[0]
        return slots, held

    def _temporary(self) -> int:
        if not self._free:
            raise Unfit("its arithmetic has too many values at once")
        return self._free.pop()

    def _write_stage(self, root: Node) -> None:
        steps = _ordered(root, {*self._slots}, self._anchor)
        last_reads = {node: at for at, (opcode, node) in enumerate(steps) if opcode != "save"}
        own: dict[Node | None, int] = {}
        for at, (opcode, node) in enumerate(steps):
            if opcode == "save" and node not in last_reads:
                continue
            if opcode == "save":
                own[node] = self._temporary()
            # A step without a slot names a temporary, which costs nothing to find.
            slot = self._first_temporary if node is None else own[node] if node in own else self._slots[node]
            self._steps += [OPCODES.index(opcode), slot]
            if node in own and last_reads[node] == at:
                self._free.append(own.pop(node))


def _statistics(every: list[Node]) -> list[Node]:
    """The reductions, and what is computed from them once for a whole row. Each comes after those that it needs."""
    if not any(node.name in _ENDINGS for node in every):
        return []
    uniform: set[Node] = set()
    for node in every:
        is_uniform = views.is_repeated(node.view.axes[-1]) if node.view else uniform.issuperset(node.operands)
        if is_uniform or node.name in _ENDINGS:
            uniform.add(node)
    used = {operand for node in every if node not in uniform or node.name in _ENDINGS for operand in node.operands}
    return [node for node in every if node.name in _ENDINGS or (node in uniform and node in used and node.operands)]


def _ordered(root: Node, saved: set[Node], held: Node | None) -> list[tuple[str, Node | None]]:
    steps: list[tuple[str, Node | None]] = [("save", held)] if held else []
    saved.update([held] if held else [])

    def bring(node: Node) -> None:
        nonlocal held
        if node in saved:
            steps.extend([("load", node)] * (node is not held))
        else:
            first, second = node.operands[0], node.operands[-1]
            if first not in saved and second not in saved:
                bring(second)
            is_swapped = second is not first and (second not in saved or (second is held and first in saved))
            is_swapped &= node.name not in ("at_least", "at_most", "rectify")
            bring(second if is_swapped else first)
            slot = None if len(node.operands) == 1 else first if is_swapped else second
            steps.append((_SWAPPED.get(node.name, node.name) if is_swapped else node.name, slot))
            steps.append(("save", node))
            saved.add(node)
        held = node

    bring(root)
    return steps
