"""Showing text from a model safely."""


def printable(text: str, keep: str = "") -> str:
    """`text` with control characters spelled out, so that a name from a model cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)
