"""A program's rules for arithmetic and for shapes. Most of the latter only make another view."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import ArrayType, Equation
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, dtype_code
from kinegrad.compiler.programs.builder import StepBuilder, builds, result_dtype
from kinegrad.compiler.programs.steps import IDENTITY, ScalarFunction
from kinegrad.compiler.programs.views import ArrayView
from kinegrad.compiler.rules.elementwise import SCALAR_RULES
from kinegrad.compiler.rules.reductions import COMBINERS, identity_element
from kinegrad.compiler.rules.scalarize import RULES

_SCALAR_PARAMS = ("y", "rounding_method", "exponent_bits", "mantissa_bits")
_MAX_PRODUCT_COST = 1 << 18  # multiplications, beyond which XLA's blocked products are worth it


def _on_scalars(g: GraphBuilder, name: str, params: Any, dtype: Any, *elements: int) -> int:
    """An elementwise primitive, by the rule that kernels have for it."""
    types = tuple(ArrayType((), np.dtype(g.dtype[i])) for i in elements)
    eqn = Equation(name, dict(params), (), (), types, (ArrayType((), dtype),))
    return int(RULES[name](g, eqn, *map(np.array, elements)))


@builds(*SCALAR_RULES, "integer_pow", "round", "reduce_precision")
def _elementwise(b: StepBuilder, eqn: Equation, *args: ArrayView) -> ArrayView:
    params = tuple((name, eqn.params[name]) for name in _SCALAR_PARAMS if name in eqn.params)
    shape, dtype = eqn.out_types[0].shape, result_dtype(eqn)
    function = ScalarFunction(_on_scalars, (eqn.name, params, np.dtype(dtype)))
    return b.map(function, dtype, shape, *args)


@builds("convert_element_type", "bitcast_convert_type")
def _convert(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    if x.shape != eqn.out_types[0].shape:
        raise NotCompilableError("it casts bits between types of different sizes")
    return x if x.dtype == result_dtype(eqn) else _elementwise(b, eqn, x)


@builds("stop_gradient", "copy", "copy_p", "optimization_barrier", "pvary", "reshard", "name")
def _unchanged(b: StepBuilder, eqn: Equation, *args: ArrayView) -> list[ArrayView]:
    return list(args)


@builds(*(f"reduce_{kind}" for kind in COMBINERS))
def _reduce(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    kind = eqn.name.removeprefix("reduce_")
    if not x.size:
        return b.scalar(identity_element(kind, x.dtype), x.dtype).broadcast(eqn.out_types[0].shape)
    return b.reduce(IDENTITY, kind, x.dtype, eqn.params["axes"], [x])


def _index_if_best(g: GraphBuilder, x: int, best: int, index: int) -> int:
    is_best = g.or_(g.apply("eq", x, best), g.apply("ne", x, x))
    return g.select(is_best, index, g.const_like(index, np.iinfo(g.dtype[index]).max))


@builds("argmax", "argmin")
def _argmax_or_argmin(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    """The first NaN if there is one, and otherwise the first of the extreme values."""
    (axis,), dtype = eqn.params["axes"], result_dtype(eqn)
    best = b.reduce(IDENTITY, eqn.name.removeprefix("arg"), x.dtype, [axis], [x])
    best = best.spread(x.shape, [k for k in range(x.ndim) if k != axis])
    index = b.constant(np.arange(x.shape[axis], dtype=dtype)).spread(x.shape, [axis])
    return b.reduce(ScalarFunction(_index_if_best), "min", dtype, [axis], [x, best, index])


def _product(g: GraphBuilder, dtype: str, x: int, y: int) -> int:
    x, y = g.convert(x, dtype), g.convert(y, dtype)
    return g.and_(x, y) if dtype == BOOL else g.mul(x, y)


@builds("dot_general")
def _dot(b: StepBuilder, eqn: Equation, *operands: ArrayView) -> ArrayView:
    (contracted, batch), dtype = eqn.params["dimension_numbers"], result_dtype(eqn)
    if not operands[0].size:
        return b.zeros(eqn.out_types[0])
    shape = (*eqn.out_types[0].shape, *(operands[0].shape[k] for k in contracted[0]))
    if math.prod(shape) > max(_MAX_PRODUCT_COST, *(x.size for x in operands)):
        b.prefer_xla("it has a large dense product")
    summed, position, sources = range(len(eqn.out_types[0].shape), len(shape)), len(batch[0]), []
    for x, inner, outer in zip(operands, contracted, batch, strict=True):
        free = [k for k in range(x.ndim) if k not in (*inner, *outer)]
        axes = [*range(len(outer)), *range(position, position + len(free)), *summed]
        sources.append(x.transpose(*outer, *free, *inner).spread(shape, axes))
        position += len(free)
    reduction = "or" if dtype == BOOL else "sum"
    return b.reduce(ScalarFunction(_product, (dtype,)), reduction, dtype, summed, sources)


@builds("transpose")
def _transpose(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    return x.transpose(*eqn.params["permutation"])


@builds("reshape", "squeeze")
def _reshape(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    if eqn.name == "reshape" and eqn.params["dimensions"] is not None:
        x = x.transpose(*eqn.params["dimensions"])
    return b.reshape(x, eqn.out_types[0].shape)


@builds("broadcast_in_dim")
def _broadcast(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    return x.spread(eqn.out_types[0].shape, eqn.params["broadcast_dimensions"])


@builds("tile")
def _tile(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    shape = eqn.out_types[0].shape
    pairs = tuple(m for total, n in zip(shape, x.shape, strict=True) for m in (total // n, n))
    return b.reshape(x.spread(pairs, range(1, len(pairs), 2)), shape)


@builds("rev")
def _reverse(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    flips = [k in eqn.params["dimensions"] for k in range(x.ndim)]
    starts = [n - 1 if flip else 0 for n, flip in zip(x.shape, flips, strict=True)]
    return x.window(starts, x.shape, [-1 if flip else 1 for flip in flips])


@builds("slice")
def _slice(b: StepBuilder, eqn: Equation, x: ArrayView) -> ArrayView:
    return x.window(eqn.params["start_indices"], eqn.out_types[0].shape, eqn.params["strides"])


@builds("split", "unstack")
def _split(b: StepBuilder, eqn: Equation, x: ArrayView) -> list[ArrayView]:
    axis = eqn.params["axis"]
    if eqn.name == "unstack":
        return [x.along(axis, k, 1).without(axis) for k in range(x.shape[axis])]
    sizes = [*map(int, eqn.params["sizes"])]
    ends = itertools.accumulate(sizes)
    return [x.along(axis, end - size, size) for end, size in zip(ends, sizes, strict=True)]


@builds("concatenate", "stack")
def _concatenate(b: StepBuilder, eqn: Equation, *parts: ArrayView) -> ArrayView:
    axis = eqn.params["axis" if eqn.name == "stack" else "dimension"]
    if eqn.name == "stack":
        parts = tuple(x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts)
    parts = tuple(x for x in parts if x.size)

    def join() -> ArrayView:
        result, start = b.declare(eqn.out_types[0]), 0
        for x in parts:
            b.write(result.along(axis, start, x.shape[axis]), x)
            start += x.shape[axis]
        return result

    return parts[0] if len(parts) == 1 else b.once((axis, *parts), join)


@builds("pad")
def _pad(b: StepBuilder, eqn: Equation, x: ArrayView, value: ArrayView) -> ArrayView:
    """A negative amount cuts elements off."""
    result = b.copy(value.broadcast(eqn.out_types[0].shape))
    config = [(int(low), int(gap) + 1) for low, _, gap in eqn.params["padding_config"]]
    skipped, starts, counts = [], [], []
    for (low, step), n, total in zip(config, x.shape, result.shape, strict=True):
        skipped.append(max(0, -(low // step)))
        starts.append(low + skipped[-1] * step)
        counts.append(max(0, min(n - skipped[-1], -((starts[-1] - total) // step))))
    steps = [step for _, step in config]
    b.write(result.window(starts, (*counts,), steps), x.window(skipped, (*counts,)))
    return result


@builds("iota")
def _iota(b: StepBuilder, eqn: Equation) -> ArrayView:
    (shape, dtype), axis = eqn.out_types[0], eqn.params["dimension"]
    return b.constant(np.arange(shape[axis]).astype(dtype_code(dtype))).spread(shape, [axis])


@builds("empty", "empty2")
def _empty(b: StepBuilder, eqn: Equation) -> ArrayView:
    return b.zeros(eqn.out_types[0])
