"""Turn the equations of a `Program` into steps, by a table of rules.

Each result gets a new buffer, and nothing but a loop's carried values is ever overwritten. So equal
steps are made once, and `arena.py` is left to remove the copies that this causes.
"""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from kinegrad.compiler.cpu.machine import Target
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import ArrayType, Equation, Program
from kinegrad.compiler.ir.arrays import Shape
from kinegrad.compiler.ir.graph import BOOL, dtype_code
from kinegrad.compiler.passes.allocation import stored_dtype
from kinegrad.compiler.programs.steps import IDENTITY, DeclareStep, MapStep, ScalarFunction, Step
from kinegrad.compiler.programs.views import ArrayView, Buffer

T = TypeVar("T")
# A rule takes the builder, the equation and its arguments, and returns a view or a list of them.
Rule = TypeVar("Rule", bound=Callable[..., Any])
STEP_RULES: dict[str, Callable[..., Any]] = {}
MAX_BYTES = 1 << 30  # of an array, and of the arena, so that offsets fit in 32 bits


def builds(*names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for the primitives with these names."""

    def register(rule: Rule) -> Rule:
        STEP_RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def code_of(dtype: Any) -> str:
    """`dtype_code`, where the tangent of an integer counts as false."""
    return BOOL if getattr(dtype, "kind", None) == "V" else dtype_code(dtype)


class StepBuilder:
    """Appends steps to the block that is open."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self._known: ChainMap[Any, Any] = ChainMap()  # results, by scope
        self._constants: dict[tuple[str, bytes], Buffer] = {}

    def prefer_xla(self, reason: str) -> None:
        """Refuse what XLA does better, unless this is for a library, which has no XLA."""
        if not self.target.library:
            raise NotCompilableError(reason)

    def add_program(self, program: Program, args: Sequence[ArrayView]) -> list[ArrayView]:
        values = {var: self.constant(x) for var, x in program.constants.items()}
        values.update(zip(program.inputs, args, strict=True))
        for eqn in program.equations:
            if eqn.name not in STEP_RULES:
                raise NotCompilableError(f"there is no rule for the primitive '{eqn.name}'")
            if all(0 in t.shape for t in eqn.out_types):
                result = [*map(self.zeros, eqn.out_types)]
            else:
                result = STEP_RULES[eqn.name](self, eqn, *map(values.__getitem__, eqn.inputs))
            results = result if isinstance(result, list) else [result]
            for var, x, declared in zip(eqn.outputs, results, eqn.out_types, strict=True):
                assert x.shape == declared.shape, f"{eqn.name} gave the wrong shape"
                assert x.dtype == code_of(declared.dtype), f"{eqn.name} gave the wrong dtype"
                values[var] = x
        return [values[var] for var in program.outputs]

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Step]]:
        """Collect the steps of a loop or a branch. Later steps cannot reuse their results."""
        outer = self.steps, self._known
        self.steps, self._known = [], self._known.new_child()
        yield self.steps
        self.steps, self._known = outer

    def once(self, key: Any, make: Callable[[], T]) -> T:
        """Common-subexpression elimination: `make()`, unless it has been done under this key."""
        known: T | None = self._known.get(key)
        if known is None:
            known = self._known[key] = make()
        return known

    def _buffer(self, stored: str, size: int) -> Buffer:
        if size * int(stored[1]) > MAX_BYTES:
            raise NotCompilableError(f"one of its arrays has more than {MAX_BYTES:,} bytes")
        self.buffers.append(Buffer(len(self.buffers), stored, size))
        return self.buffers[-1]

    def new(self, dtype: str, shape: Shape) -> ArrayView:
        return ArrayView.of(self._buffer(stored_dtype(dtype), math.prod(shape)), dtype, shape)

    def new_like(self, array_type: ArrayType) -> ArrayView:
        return self.new(code_of(array_type.dtype), array_type.shape)

    def port(self, array_type: ArrayType, is_argument: bool) -> ArrayView:
        """An argument or a result of the program, whose elements have their own width."""
        dtype, shape = dtype_code(array_type.dtype), array_type.shape
        buffer = self._buffer("u1" if dtype == BOOL else dtype, math.prod(shape))
        buffer.is_read_only = is_argument
        return ArrayView.of(buffer, dtype, shape)

    def declare(self, array_type: ArrayType) -> ArrayView:
        """A new array, which is to be written piece by piece."""
        result = self.new_like(array_type)
        self.steps.append(DeclareStep(result.buffer))
        return result

    def constant(self, values: Any) -> ArrayView:
        dtype = code_of(values.dtype)
        values = np.zeros(values.shape, bool) if values.dtype.kind == "V" else values
        key = stored_dtype(dtype), values.astype(stored_dtype(dtype)).tobytes()
        if key not in self._constants:
            buffer = self._constants[key] = self._buffer(key[0], values.size)
            buffer.contents, buffer.is_read_only = key[1], True
        return ArrayView.of(self._constants[key], dtype, values.shape)

    def scalar(self, value: Any, dtype: str) -> ArrayView:
        return self.constant(np.array(value).astype(dtype))

    def zeros(self, array_type: ArrayType) -> ArrayView:
        return self.scalar(0, code_of(array_type.dtype)).broadcast(array_type.shape)

    def write(self, target: ArrayView, source: ArrayView) -> None:
        if target.size:
            self.steps.append(MapStep(IDENTITY, target, [source]))

    def copy(self, x: ArrayView) -> ArrayView:
        """`x` in a buffer of its own, which may be overwritten."""
        result = self.new(x.dtype, x.shape)
        self.write(result, x)
        return result

    def contiguous(self, x: ArrayView) -> ArrayView:
        """`x` as a kernel reads it."""
        if x.is_contiguous and x.buffer.stored == stored_dtype(x.dtype):
            return x
        return self.once(x, lambda: self.copy(x))

    def reshape(self, x: ArrayView, shape: Shape) -> ArrayView:
        return (x if x.can_reshape(shape) else self.contiguous(x)).reshape(*shape)

    def map(
        self, function: ScalarFunction, dtype: str, shape: Shape, *args: ArrayView
    ) -> ArrayView:
        """Apply a function to arrays that broadcast to `shape`, once for all repeated elements."""
        sources = [x.broadcast(shape) for x in args]
        distinct = [n if any(x.strides[k] for x in sources) else 1 for k, n in enumerate(shape)]
        if tuple(distinct) != shape:
            sources = [x.with_axes(distinct, x.strides) for x in sources]
        return self.reduce(function, None, dtype, (), sources).broadcast(shape)

    def reduce(
        self,
        function: ScalarFunction,
        reduction: str | None,
        dtype: str,
        axes: Sequence[int],
        sources: Sequence[ArrayView],
    ) -> ArrayView:
        """Combine a function's values along `axes`. The sources have one shape, and elements."""

        def make() -> ArrayView:
            shape = sources[0].shape
            kept = [k for k in range(len(shape)) if k not in axes]
            result = self.new(dtype, tuple([shape[k] for k in kept]))
            self.steps.append(MapStep(function, result.spread(shape, kept), sources, reduction))
            return result

        return self.once((function, reduction, dtype, (*axes,), *sources), make)


def result_dtype(eqn: Equation) -> str:
    return code_of(eqn.out_types[0].dtype)
