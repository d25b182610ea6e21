"""MLIR's `expected-error` comments, and checking diagnostics against them."""

import re
from typing import NamedTuple

_COMMENT = re.compile(
    r"//.*?\bexpected-(error|remark|warning|note)(-re)?\s*(?:@\s*([+-][0-9]+|above|below|unknown))?\s*\{\{(.*)\}\}"
)


class Diagnostic(NamedTuple):
    severity: str
    line: int | None
    message: str


def unmet(text: str, produced: list[Diagnostic]) -> list[Diagnostic]:
    """An error for each expectation that was not met and each error that was not expected.

    Remarks are chatty, so one that nothing expects is no error.
    """
    lines, left, problems = text.split("\n"), list(produced), []
    comments = {number: found for number, line in enumerate(lines, 1) if (found := _COMMENT.search(line))}
    for number, (severity, is_regex, where, message) in ((n, found.groups()) for n, found in comments.items()):
        line: int | None = number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        elif where:
            line = None if where == "unknown" else number + int(where)
        # With -re, only what stands in a further pair of double braces is a pattern.
        parts = re.split(r"\{\{(.*?)\}\}", message) if is_regex else [message]
        try:
            pattern = re.compile("".join(f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts)))
        except re.error as error:
            problems.append(Diagnostic("error", number, f"invalid regex: {error}"))
            continue
        met = [
            found
            for found in left
            if (found.severity, found.line) == (severity, line) and pattern.search(found.message)
        ]
        if met:
            left.remove(met[0])
        else:
            problems.append(Diagnostic("error", number, f'expected {severity} "{message}" was not produced'))
    return problems + [
        found._replace(message=f"unexpected error: {found.message}") for found in left if found.severity == "error"
    ]
