"""The callable: a program on a device."""

import copy
import itertools
import operator
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from callmodule import dims, signature
from callmodule._xla.client import aligned_copies
from callmodule.errors import ArgumentError, listed
from callmodule.program import Program
from callmodule.runtime.arguments import conform
from callmodule.runtime.arrays import Argument, Resident
from callmodule.runtime.engine import Engine, Stats
from callmodule.runtime.executable import Executable
from callmodule.signature import Shapes, Spec
from callmodule.tree import LEAF, Tree, call_tree, flat_tuple

if TYPE_CHECKING:
    from callmodule.buckets import Buckets


class Model:
    """A loaded model. Get one from `callmodule.load`. It is safe to call from many threads."""

    def __init__(self, engine: Engine, may_compile: bool = True, buckets: "Buckets | None" = None) -> None:
        self._engine = engine
        self._memory = engine.memory
        self._buckets = buckets
        self._signature = engine.description.signature
        self._may_compile = may_compile
        self._bound: dict[int, Resident] = {}
        self._on_device = False
        self._donated: tuple[int, ...] = ()
        self._gradient: Model | None = None
        self._index()

    def _index(self) -> None:
        """Work out once what every call would."""
        count = len(self._signature.inputs)
        self._free = [position for position in range(count) if position not in self._bound]
        self._inputs = tuple(self._signature.inputs[position] for position in self._free)
        self._template: list[Any] = [self._bound.get(position) for position in range(count)]
        is_bound = (position in self._bound for position in range(count))
        args, kwargs = (tree.without(is_bound) for tree in self._signature.in_tree.children)
        self._in_tree = call_tree(args or Tree("tuple"), kwargs)
        self._is_flat = self._in_tree == call_tree(flat_tuple(len(self._free)))
        self._returns_leaf = self._signature.out_tree == LEAF
        # Arguments of these types were checked before. The engine decides how long an executable lives.
        self._ready: dict[Any, weakref.ref[Executable]] = {}

    def _variant(self, **changes: Any) -> "Model":
        variant = copy.copy(self)
        vars(variant).update(changes, _gradient=None)
        variant._index()
        return variant

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The flat inputs, in `call_flat`'s order."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self._signature.outputs

    @property
    def devices(self) -> tuple[Any, ...]:
        return self._engine.devices.all

    @property
    def stats(self) -> Stats:
        """A snapshot of the counters, which models made by `bind` and `on_device` share with their parent."""
        return self._engine.stats

    def __repr__(self) -> str:
        return f"Model(({listed(self.inputs)}) -> ({listed(self.outputs)}) on {self._engine.devices.platform})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model with the structure that its function was exported with."""
        results = self._run(args if self._is_flat and not kwargs else self._flatten(args, kwargs))
        return results[0] if self._returns_leaf else self._signature.out_tree.build(iter(results))

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        leaves: list[Any] = []
        positional, named = self._in_tree.children
        if named.children == (LEAF,) and not positional.children and len(args) == 1 and not kwargs:
            return list(args)  # A sole input needs no name, as with TensorFlow's signatures.
        positional.flatten(args, "args", leaves)
        named.flatten(kwargs, "kwargs", leaves)
        return leaves

    def call_flat(self, *leaves: Any) -> tuple[Any, ...]:
        """Call the model with one array for each of `inputs`. The result has one for each of `outputs`."""
        return self._run(leaves)

    def _run(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        try:
            reference = self._ready[tuple([(type(leaf), leaf.shape, leaf.dtype) for leaf in leaves])]
        except (KeyError, AttributeError, TypeError):
            pass
        else:
            if (executable := reference()) is not None:
                self._memory.touch(executable)
                return executable.run(self._with_bound(leaves) if self._bound else leaves, self._on_device)
        conformed = self._conform(leaves)
        if any(map(operator.is_not, conformed, leaves)):
            return self._run(conformed)
        return self._call_checked(conformed)

    def _conform(self, leaves: Sequence[Any]) -> list[Any]:
        if len(leaves) != len(self._inputs):
            raise ArgumentError(
                f"the model takes {len(self._inputs)} arguments ({listed(self._inputs)}), got {len(leaves)}"
            )
        return list(map(conform, leaves, self._inputs))

    def _call_checked(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        arguments = self._with_bound(leaves)
        request = self._engine.request(arguments, self._donated)
        if self._buckets is not None and all(type(leaf) is np.ndarray for leaf in leaves):
            plan = self._buckets.plan(request)
            if plan.padded != request or self._engine.memory.peek(request) is None:
                return self._buckets.call(plan, arguments, self._may_compile)
        with self._engine.using(request, self._may_compile) as executable:
            if not self._engine.size_inputs:
                self._remember(leaves, executable)
            return executable.run(arguments, self._on_device)

    def _remember(self, leaves: Sequence[Any], executable: Executable) -> None:
        ready, key = self._ready, tuple([(type(leaf), leaf.shape, leaf.dtype) for leaf in leaves])
        ready[key] = weakref.ref(executable, lambda _: ready.pop(key, None))

    def _with_bound(self, leaves: Sequence[Any]) -> list[Argument]:
        arguments = self._template.copy()
        for position, leaf in zip(self._free, leaves, strict=True):
            arguments[position] = leaf
        return arguments

    def _known_sizes(self) -> dict[str, int]:
        """The dimension variables that the bound inputs fix."""
        specs = [self._signature.inputs[position] for position in self._bound]
        return signature.solve(specs, [array.shape for array in self._bound.values()])

    def _size_ranges(self, sizes: Mapping[str, int]) -> dict[int, tuple[float, float]]:
        """In made-up inputs, one that decides shapes takes the size of the unnamed dimensions."""
        size = sizes.get(dims.UNKNOWN, 2)
        return {
            index: (size, size) for index, position in enumerate(self._free) if position in self._engine.size_inputs
        }

    def warmup(self, *shapes: Shapes, **sizes: int | Iterable[int]) -> None:
        """Compile now, in parallel, for each of `shapes` and for every combination of `sizes`.

        `warmup(b=[1, 8], s=128)`, `warmup({"b": 1, "s": 16})` and `warmup([(1, 16), (1, 16)])` all work.
        A dimension with buckets that is left out takes each of them.
        """
        choices = {name: values if isinstance(values, Iterable) else [values] for name, values in sizes.items()}
        if self._buckets is not None and not shapes:
            choices = {**self._buckets.warmup_sizes(), **choices}
        combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
        if self._buckets is not None:
            combinations = self._buckets.allowed(combinations, given=sizes.keys())
        wanted = [*shapes, *combinations] if sizes or not shapes else shapes
        examples = [signature.complete(self._signature.inputs, self._bound, entry) for entry in wanted]
        requests = [self._engine.request(arguments, self._donated) for arguments in examples]
        if self._buckets is None:
            self._engine.compile_all(requests, pin=not self._may_compile)
        else:
            self._buckets.warm_up(requests, examples, pin=not self._may_compile)

    def bind(self, values: Mapping[Any, Any]) -> "Model":
        """A model with these inputs, by name or flat index, fixed and kept on the device."""
        given = signature.by_position(self._inputs, values)
        copies = aligned_copies([np.asarray(conform(value, self._inputs[at])) for at, value in given.items()])
        added = {self._free[at]: Resident(array, self._engine.devices) for at, array in zip(given, copies, strict=True)}
        bound = self._bound | added
        donated = tuple(position for position in self._donated if position not in bound)
        return self._variant(_bound=bound, _donated=donated, _buckets=self._buckets and self._buckets.around(bound))

    def on_device(self, *, donate: Iterable[str | int] = ()) -> "Model":
        """A model whose results are `DeviceArray`s, which later calls take without a transfer.

        XLA may reuse the memory of the inputs in `donate`. That uses up a `DeviceArray`, but never a NumPy array.
        """
        indices = signature.find(self._inputs, [donate] if isinstance(donate, str | int) else donate)
        return self._variant(_on_device=True, _donated=tuple(sorted(self._free[i] for i in indices)), _buckets=None)

    def vjp(self) -> "Model":
        """The exported gradient. It takes all the flat inputs and then a cotangent for each output."""
        if self._gradient is None:
            engine = Engine(self._engine.artifact.gradient(), self._engine.devices, self._engine.max_executables)
            self._gradient = Model(engine, self._may_compile)._variant(_bound=self._bound, _on_device=self._on_device)
        return self._gradient

    def specialize(
        self,
        shapes: Shapes | None = None,
        /,
        *,
        platform: str | None = None,
        freeze: Mapping[Any, Any] | None = None,
        split_weights: bool = False,
        format: str = "artifact",
        **sizes: int,
    ) -> Program:
        """A static module for one platform, which needs no such device. Bound inputs become constants."""
        from callmodule import static

        frozen = {at: np.asarray(array) for at, array in self._bound.items()}
        frozen |= {self._free[at]: value for at, value in signature.by_position(self._inputs, freeze or {}).items()}
        platform = platform or self._engine.devices.platform
        program = self._engine.artifact.program()
        wanted = sizes if shapes is None else self._with_keywords(shapes, sizes)
        return static.specialize(program, wanted, platform, frozen, split_weights, format)

    def _with_keywords(self, shapes: Shapes, sizes: Mapping[str, int]) -> Shapes:
        """Keywords give the sizes that a dict leaves out. Any other is ignored, with a warning."""
        names = signature.variables(self._inputs)
        added = {}
        if isinstance(shapes, Mapping):
            added = {name: size for name, size in sizes.items() if name in names and name not in shapes}
            shapes = {**shapes, **added}
        if ignored := [f"{name}={size!r}" for name, size in sizes.items() if name not in added]:
            warnings.warn(
                f"specialize ignores {listed(ignored)}, since its first argument gives the shapes. Give each size "
                f"once. The dimensions are: {listed(names)}; the options are: platform, freeze, split_weights, format",
                stacklevel=3,
            )
        return shapes
