"""Seeded JAX programs over two or three symbolic sizes, to compare a padded model with JAX.

A step is a function `(x, keys, axis)`. `x` is a float array of rank 3 with values near 1, and `keys` has its shape and
holds exact integers below 1000. Orders, indices and conditions come from `keys`, so that rounding cannot change them.
A step returns the next `x`, or a tuple of that and further results. It must not branch on a shape, because it is traced
with both symbolic and concrete ones.
"""

import dataclasses
import json
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax

from . import arithmetic, control, movement, windows

STEPS = {
    "attention": arithmetic.ATTENTION,
    "reductions": arithmetic.REDUCTIONS,
    "cumulative": arithmetic.CUMULATIVE,
    "sorts": arithmetic.SORTS,
    "convolutions": windows.CONVOLUTIONS,
    "pooling": windows.POOLING,
    "slices": movement.SLICES,
    "concatenation": movement.CONCATENATION,
    "reshapes": movement.RESHAPES,
    "indexing": movement.INDEXING,
    "loops": control.LOOPS,
    "random": arithmetic.RANDOM,
    "lapack": arithmetic.LAPACK,
}
LAYOUTS = (("b", "s", "4"), ("b", "s", "t"), ("s", "3", "b"), ("2", "b", "s"))
LARGEST_MINIMUM = 5
# When every variable is NOMINAL_SIZE, no step may leave more than this. It keeps programs quick and sums accurate.
NOMINAL_SIZE, LONGEST_AXIS, MOST_ELEMENTS = 16, 600, 20_000
# What JAX raises for a symbolic shape that it cannot handle.
CANNOT_EXPORT = (jax.errors.InconclusiveDimensionOperation, IndexError, NotImplementedError, TypeError, ValueError)


@dataclasses.dataclass(frozen=True)
class Link:
    """A step's place in a program."""

    family: str
    name: str
    axis: int
    takes_ids: bool  # Whether `x` still has the shape of the integer input, which then serves as the keys.


@dataclasses.dataclass(frozen=True)
class Program:
    layout: tuple[str, ...]  # The axes of both inputs.
    minimums: dict[str, int]  # The smallest size that each variable may have.
    links: tuple[Link, ...] = ()

    @property
    def variables(self):
        return tuple(self.minimums)

    @property
    def shapes(self):
        shape = ", ".join(self.layout)
        return shape, (shape, "int32")

    @property
    def constraints(self):
        return tuple(f"{variable} >= {least}" for variable, least in self.minimums.items() if least > 1)

    @property
    def steps(self):
        return tuple(f"{link.family}/{link.name} along {link.axis}" for link in self.links)

    def arguments(self, sizes):
        shape = [sizes[axis] if axis in self.minimums else int(axis) for axis in self.layout]
        generator = np.random.default_rng(shape)
        return [
            generator.uniform(-2, 2, shape).astype(np.float32),
            generator.integers(1000, size=shape, dtype=np.int32),
        ]

    @property
    def function(self):
        """It returns the results of every step, and then the final `x`."""

        def function(x, ids):
            results = []
            for link in self.links:
                keys = ids if link.takes_ids else _scrambled(x.shape, ids[0, 0, 0])
                values = jax.tree.leaves(STEPS[link.family][link.name](x, keys, link.axis))
                results += values
                x = 2 * jax.nn.soft_sign(values[0].astype(jnp.float32)) - 0.5
            return *results, x

        return function


def generate(seed):
    """A program of 3 to 5 steps. Each step's family is drawn evenly."""
    draw = random.Random(seed)
    program, shape = _start(draw.choice(LAYOUTS))
    for _ in range(draw.randint(3, 5)):
        extended, attempts = None, 0
        while extended is None:
            if attempts % 8 == 0:
                family = draw.choice(list(STEPS))
            attempts += 1
            (axis,) = draw.choices(range(3), [1 if size.isdigit() else 8 for size in shape])
            extended = _extend(program, shape, family, draw.choice(list(STEPS[family])), axis)
        program, shape = extended
    return program


def recorded(path):
    """Programs that `generate` once gave, each with the variables that may stay exact. Drawing one is slow."""
    for entry in map(json.loads, path.read_text().splitlines()):
        links = tuple(Link(*link) for link in entry["links"])
        yield Program(tuple(entry["layout"]), entry["minimums"], links), entry["stay_exact"]


def single(family, name):
    """One step, along `s` of inputs of shape [b, s, 4]."""
    extended = _extend(*_start(LAYOUTS[0]), family, name, axis=1)
    assert extended, f"JAX cannot export {family}/{name}"
    return extended[0]


def _start(layout):
    return Program(layout, dict.fromkeys(_variables_in(" ".join(layout)), 1)), layout


def _variables_in(text):
    return sorted(set(re.findall(r"\b[a-z]\b", text)))


def _scrambled(shape, seed):
    """Keys of any shape."""
    first, second, third = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    mixed = (seed + 389 * first + 617 * second + 251 * third) % 1009
    return (mixed * mixed + mixed) % 997


def _extend(program, shape, family, name, axis):
    """The program with one more step and the shape that it leaves, or None. Minimums rise only if the step needs it."""
    links = (*program.links, Link(family, name, axis, takes_ids=shape == program.layout))
    variables = _variables_in(shape[axis])
    for least in range(1, LARGEST_MINIMUM + 1 if variables else 2):
        raised = {variable: max(least, program.minimums[variable]) for variable in variables}
        candidate = Program(program.layout, program.minimums | raised, links)
        if final := _final_shape(candidate):
            return (candidate, final) if _is_small(candidate) else None
    return None


def _final_shape(program):
    """The sizes of the last `x` as text, or None if JAX cannot export the program or that `x` might be empty."""
    shape = export.symbolic_shape(program.shapes[0], constraints=program.constraints)
    specs = jax.ShapeDtypeStruct(shape, jnp.float32), jax.ShapeDtypeStruct(shape, jnp.int32)
    try:
        final = export.export(jax.jit(program.function), platforms=["cpu"])(*specs).out_avals[-1].shape
        return tuple(map(str, final)) if all(size >= 1 for size in final) else None
    except CANNOT_EXPORT:
        return None


def _is_small(program):
    final = jax.eval_shape(program.function, *program.arguments(dict.fromkeys(program.variables, NOMINAL_SIZE)))[-1]
    return max(final.shape) <= LONGEST_AXIS and final.size <= MOST_ELEMENTS
