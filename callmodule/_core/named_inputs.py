"""The option `inputs`: the names and symbolic shapes that a caller gives to a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from callmodule._core import dims, signature
from callmodule._core.dims import Dim
from callmodule._core.signature import Signature, Spec
from callmodule.errors import CallModuleError, listed

NamedInputs: TypeAlias = tuple[tuple[str, tuple[Dim, ...]], ...]


def parse(option: object) -> NamedInputs:
    """A shape is text, or a sequence of sizes as `Spec.shape` has them."""
    if not isinstance(option, Mapping) or not all(isinstance(name, str) for name in option):
        raise CallModuleError(f'inputs must be a dict such as {{"ids": "b, s"}}, not {option!r:.80}')
    found = []
    for name, shape in option.items():
        if isinstance(shape, tuple | list):
            shape = ",".join(dims.UNKNOWN if size is None else str(size) for size in shape)
        if not isinstance(shape, str):
            raise CallModuleError(f'inputs: the shape of {name} must be text such as "b, s", not {shape!r:.60}')
        found.append((name, signature.parse_shape(shape)))
    return tuple(found)


def applied(given: NamedInputs, model: Signature) -> Signature:
    """An input that has a name of its own keeps it. If its shape is fixed too, `given` may leave it out."""
    specs, shapes = list(model.inputs), dict(given)
    positional = specs[: len(list(model.in_tree.children[0].paths()))]
    unnamed = {spec.name for spec in positional if re.fullmatch(r"arg\d+(\.\d+)*", spec.name)}
    meant = [at for at, spec in enumerate(specs) if spec.name in unnamed or spec.name in shapes or not spec.is_static]
    if len(meant) != len(given):
        raise CallModuleError(f"inputs names {len(given)}, but the model takes {len(specs)}: {listed(specs)}")
    for at, (name, shape) in zip(meant, given, strict=True):
        if name != specs[at].name and specs[at].name not in unnamed:
            raise CallModuleError(f"inputs has {name!r} for the input {specs[at]}; keep its name, and the order")
        if name != specs[at].name and not re.fullmatch(r"[^\W\d][\w./-]*", name):
            raise CallModuleError(f"inputs: {name!r} cannot name an input; start with a letter, and use no spaces")
        specs[at] = Spec(name, _narrowed(specs[at], name, shape), specs[at].dtype)
    if new := set(signature.variables(specs)).difference(signature.variables(model.inputs)):
        _require_solvable(specs, new)
    return model._replace(inputs=tuple(specs), is_named=True, has_named_sizes=bool(new))


def _narrowed(spec: Spec, name: str, shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    """Only a size that the model leaves unknown can change. A caller's `?` stands for whatever the model has."""
    own = (dims.UNKNOWN,) * len(shape) if spec.shape is None else spec.shape
    conflict = f"inputs gives {name} the shape [{','.join(map(str, shape))}], but the model has {spec}"
    if len(own) != len(shape):
        raise CallModuleError(f"{conflict}, which has another rank")
    pairs = list(zip(own, shape, strict=True))
    for axis, pair in enumerate(pairs):
        if dims.UNKNOWN not in pair and dims.parse(str(pair[0])) != dims.parse(str(pair[1])):
            raise CallModuleError(f"{conflict}, where the size of axis {axis} is already {own[axis]}")
    return tuple(new if old == dims.UNKNOWN else old for old, new in pairs)


def _require_solvable(specs: Sequence[Spec], variables: set[str]) -> None:
    """Calls could not be checked against a variable whose value their shapes do not tell."""
    values = {name: 101 + 2 * index for index, name in enumerate(signature.variables(specs))}
    sizes = [str(dim) for spec in specs for dim in spec.shape or () if dims.variables(dim)]
    solved = dims.solve([dims.Equation(size, size, dims.evaluate(size, values)) for size in sizes])
    if unsolved := sorted(variables - solved.keys()):
        raise CallModuleError(f"inputs: no size tells the value of {listed(unsolved)}; give each an axis of its own")
