"""Reading HLO text: old spellings, and the faults that XLA's parser would miss or abort on."""

import re

from callmodule._ir import nesting
from callmodule._xla import hlo
from callmodule.errors import CallModuleError

_COMPARISONS = {
    "equal-to": "EQ",
    "not-equal-to": "NE",
    "less-than": "LT",
    "less-than-or-equal-to": "LE",
    "greater-than": "GT",
    "greater-than-or-equal-to": "GE",
}
_STRINGS_AND_COMMENTS = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_DEFINITION = re.compile(r"(?<![\w.\-])%?([A-Za-z_][\w.\-]*)\s+=\s*(?:([a-z]\w*)\[|\()")


def looks_like_hlo(data: bytes) -> bool:
    start = rb"(\xef\xbb\xbf)?(?:\s|//[^\n]*+|/\*.*?\*/)*+"
    return bool(
        re.match(
            start + rb"(HloModule\b|ENTRY\b|%?[\w.\-]+\s*(\([^{]*)?\{\s*(ROOT\s+)?%?[\w.\-]+ = [a-z(]\w*+[\[)])",
            data,
            re.DOTALL,
        )
    )


def parse(text: str) -> bytes:
    """The serialized proto of a module."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    # Blanks keep every position, so that a match in `code` is a place in `text`.
    code = _STRINGS_AND_COMMENTS.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)
    nesting.check_text(code.encode())
    for check in (_check_entry, _check_constants, _check_parameters, _check_comparisons):
        check(code)
    old = list(re.finditer(rf"(?<=[\]}}\s])({'|'.join(_COMPARISONS)})\(([^()]*)\)", code))
    for found in reversed(old):
        text = f"{text[: found.start()]}compare({found[2]}), direction={_COMPARISONS[found[1]]}{text[found.end() :]}"
    return hlo.parse(text)


def _fault(code: str, position: int, why: str) -> CallModuleError:
    names = [found[1] for found in _DEFINITION.finditer(code, 0, position)]
    line = code.count("\n", 0, position) + 1
    return CallModuleError(f"line {line}, instruction {names[-1] if names else '?'}: {why}")


def _check_entry(code: str) -> None:
    if not re.search(r"\bENTRY\b", code):
        raise _fault(
            code,
            len(code.rstrip()),
            "the text ends here with no ENTRY computation, so it is probably truncated. "
            "Copy the whole dump, or write ENTRY before the computation to run",
        )


def _check_constants(code: str) -> None:
    if found := re.search(r"\.\.\.", re.sub(r"\.\.\.(?!\s*[,})])", "   ", code)):
        raise _fault(
            code,
            found.start(),
            "its values were elided ({...}) when the module was printed, and XLA would run it with garbage. "
            "Print it with print_large_constants=True, dump with --xla_dump_large_constants, or use the proto",
        )


def _check_parameters(code: str) -> None:
    scopes: list[list[tuple[int, int]]] = [[]]
    for found in re.finditer(r"[{}]|(?<![\w.\-%])parameter\(\s*(-?[0-9]{1,30})\s*\)", code):
        if found[1]:
            scopes[-1].append((int(found[1]), found.start()))
        elif found[0] == "{":
            scopes.append([])
        elif len(scopes) > 1:
            for expected, (number, position) in enumerate(sorted(scopes.pop())):
                if number != expected:
                    why = f"it is parameter {number}, but the next number is {expected}"
                    raise _fault(code, position, f"{why}. Number each computation's parameters from 0 with no gap")


def _check_comparisons(code: str) -> None:
    element_types: dict[str, str | None] = {}
    seen = 0
    for found in re.finditer(r"(?<![\w.\-%])compare\(((?:[^()]|\([^()]*\))*+)\)[^\n]*?\btype=(\w+)", code):
        element_types |= {entry[1]: entry[2] for entry in _DEFINITION.finditer(code, seen, found.start())}
        seen = found.start()
        operand = re.match(r"\s*(?:([a-z]\w*)\[|%?([\w.\-]+))", found[1])
        element = operand and (operand[1] or element_types.get(operand[2]))
        if element and (why := comparison_fault(element, found[2].upper())):
            raise _fault(code, found.start(), why)


def comparison_fault(element_type: str, comparison_type: str) -> str:
    """Empty if the two agree."""
    allowed = {"s": ["SIGNED"], "u": ["UNSIGNED"], "p": ["UNSIGNED"], "c": ["FLOAT"]}
    fitting = allowed.get(element_type[0], ["FLOAT", "TOTALORDER"])
    if comparison_type in fitting:
        return ""
    return (
        f"type={comparison_type} contradicts its {element_type} operands. "
        f"Use type={fitting[0]}, or bitcast-convert the operands first"
    )
