"""What the row analysis knows of one value, as it follows one dimension variable."""

from typing import NamedTuple, TypeAlias

from callmodule._compiler.analysis.folding import Elements
from callmodule._core.sizes import Size

ROWS = "#rows"
"""The name of the variable that is followed."""


class Free(NamedTuple):
    """Neither its shape nor its values depend on the rows or on their number."""

    is_free: bool = True


class Rows(NamedTuple):
    """Along `axis` it has one run of elements for each row. The runs are equally long, and each depends on its own row.

    No other axis depends on the number of rows, and no value depends on that number or on the row's position.
    """

    axis: int
    size: Size


class Sizes(NamedTuple):
    """A few integers that do not depend on what the rows hold, but may depend on their number."""

    elements: Elements


class Mixed(NamedTuple):
    """Anything else. `why` names the first op at which the proof failed."""

    why: str


Fact: TypeAlias = Free | Rows | Sizes | Mixed


class Unproven(Exception):
    """An op's results cannot be shown to keep the rows apart."""


def counts_rows(size: Size) -> bool:
    return ROWS in size.variables


def is_free(fact: Fact) -> bool:
    return isinstance(fact, Free) or (isinstance(fact, Sizes) and not any(map(counts_rows, fact.elements)))


def require(condition: object, why: str = "mixes rows") -> None:
    if not condition:
        raise Unproven(why)
