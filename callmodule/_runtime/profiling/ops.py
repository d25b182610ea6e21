"""What the ops of a compiled program are, from its optimized HLO text."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple
from urllib.parse import unquote

_COMPUTATION = re.compile(r"(?:ENTRY )?%([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.-]+) = (.+?) ([\w-]+)\(([^)]*)\)(.*)")
_NAME = re.compile(r"%([\w.-]+)")
_CONTROL_FLOW = ("while", "conditional", "call")
_FREE = ("parameter", "constant", "bitcast", "broadcast", "reshape", "tuple", "get-tuple-element")
_HEAVY = ("dot", "convolution", "reduce", "reduce-window", "gather", "scatter", "sort")
"""A fusion that holds one of these is put down to it."""
_SHOWN = 5


class Op(NamedTuple):
    label: str
    """Its result's type, and what it computes."""
    source: str = ""
    computation: str = ""
    callers: tuple[str, ...] = ()
    """The loops, conditionals and calls that run its computation."""
    waits_for: frozenset[str] = frozenset()
    has_steps: bool = False
    """Whether one run gives several events. A sort first copies its operands."""


class _Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: list[str]
    callees: list[str]
    source: str


def describe(text: str, ran: Collection[str]) -> dict[str, Op]:
    """An entry for each name in `ran`. The other instructions only pass values on, or are inside fusions."""
    computations = _parse(text)
    callers: dict[str, tuple[str, ...]] = {}
    for one in (one for body in computations.values() for one in body if one.opcode in _CONTROL_FLOW):
        callers |= {callee: (*callers.get(callee, ()), one.name) for callee in one.callees}
    ops = {name: Op(name) for name in ran}
    for computation, body in computations.items():
        makers: dict[str, frozenset[str]] = {}
        for one in body:
            waits_for = frozenset[str]().union(*(makers.get(operand, ()) for operand in one.operands))
            makers[one.name] = frozenset([one.name]) if one.name in ran else waits_for
            if one.name in ran:
                parts = sorted(_parts(one, computations), key=_rank)
                heavy = [part for part in parts if part.opcode in _HEAVY]
                source = next((part.source for part in [*heavy, one, *parts] if part.source), "")
                around, has_steps = callers.get(computation, ()), one.opcode == "sort"
                ops[one.name] = Op(_label(one, parts), source, computation, around, waits_for, has_steps)
    return ops


def _parse(text: str) -> dict[str, list[_Instruction]]:
    computations: dict[str, list[_Instruction]] = {}
    body: list[_Instruction] = []
    for line in text.splitlines():
        if found := _COMPUTATION.match(line):
            body = computations[found[1]] = []
        elif found := _INSTRUCTION.match(line):
            name, type_, opcode, operands, rest = found.groups()
            attributes, _, metadata = rest.partition("metadata={")
            # `ir.name_sources` wrote these. XLA puts the names of the ops around one in front of its own.
            sources = re.findall(r"<([\w.~%-]+)>", metadata)
            source = unquote(sources[-1]) if sources else ""
            if target := re.search(r'custom_call_target="([\w.$-]+)"', attributes):
                opcode = target[1]
            body.append(_Instruction(name, type_, opcode, _NAME.findall(operands), _NAME.findall(attributes), source))
    return computations


def _parts(one: _Instruction, computations: dict[str, list[_Instruction]]) -> Iterator[_Instruction]:
    if one.opcode == "fusion":
        for inner in (inner for callee in one.callees for inner in computations.get(callee, ())):
            yield from _parts(inner, computations)
    else:
        yield one


def _rank(part: _Instruction) -> int:
    return _HEAVY.index(part.opcode) if part.opcode in _HEAVY else len(_HEAVY)


def _label(one: _Instruction, parts: list[_Instruction]) -> str:
    costly = Counter(part.opcode for part in parts if part.opcode not in _FREE)
    counts = costly or Counter({parts[-1].opcode if parts else one.opcode: 1})
    names = [opcode if count == 1 else f"{opcode}*{count}" for opcode, count in counts.items()]
    types = re.findall(r"\w+\[[^]]*\]", one.type)
    shown = types[0] if len(types) == 1 else f"({', '.join(types[:2])}{', ...' * (len(types) > 2)})"
    return " ".join([shown, *names[:_SHOWN]]) + " ..." * (len(names) > _SHOWN)
