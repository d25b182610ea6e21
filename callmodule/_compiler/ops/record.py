"""All that padding and merging need to know of an op."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from callmodule import _ir as ir
from callmodule._compiler.ops.batch import Rule
from callmodule._compiler.ops.bucket import Bucket
from callmodule._compiler.ops.site import Axes, Site


class Op(NamedTuple):
    """No field has a default, since a forgotten mask would be a wrong answer."""

    names: Collection[str]
    axes: Callable[[Site], Axes | list[Axes]]
    """The axes of all its results, or a list with those of each. It tells the site what the operands' shapes must
    satisfy, and which sizes cannot be masked. Rows are independent only along an axis that is a `Link`."""
    mask: Callable[[Bucket, Site], ir.Value | Sequence[ir.Value] | None]
    """The values that replace the op in a padded module, or None if it has changed the op in place.

    Along each axis of each value the real elements come first. The rest may hold anything, NaN and wild indices
    included. The operands have the room for their shapes, and the results may have more room than they need."""
    map: Rule
    """The values that replace the static op once some of its operands have rows, on a new first axis."""
