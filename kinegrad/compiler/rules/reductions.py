"""Rules for reductions, cumulative operations and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, DynamicIndex, Ids, Index
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, dtype_code
from kinegrad.compiler.rules.elementwise import SCALAR_RULES
from kinegrad.compiler.rules.scalarize import lowers, scalarize
from kinegrad.compiler.rules.shapes import transpose

_MAX_SORT_LENGTH = 64
COMBINERS = {"sum": "add", "prod": "mul", **{op: op for op in ("max", "min", "and", "or", "xor")}}


def identity_element(kind: str, dtype: str) -> Any:
    """The identity element of a reduction."""
    if kind not in ("max", "min"):
        return {"prod": 1, "and": -1}.get(kind, 0)
    if dtype[0] in "fb":
        limits: Any = (False, True) if dtype == BOOL else (-np.inf, np.inf)
    else:
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[kind == "min"]


def _fold(
    g: GraphBuilder,
    combine: Callable[[int, int], int],
    total: Ids,
    lengths: Sequence[int],
    at: Callable[[list[Index]], Ids],
) -> Ids:
    """Combine `total` with `at(index)` for every index below `lengths`, in loops."""
    if not lengths:
        return arrays.map_nodes(combine, total, at([]))
    loop = g.open_loop(lengths[0])
    carried = arrays.map_nodes(lambda i: g.carry(loop, i), total.copy())
    counter = DynamicIndex(g, loop.index)
    next_values = _fold(g, combine, carried, lengths[1:], lambda inner: at([counter, *inner]))
    loop_node = g.close_loop(loop, next_values.ravel().tolist(), [])
    return arrays.map_nodes(lambda i: g.final(loop_node, i), carried)


@lowers(*(f"reduce_{kind}" for kind in COMBINERS))
def _reduce(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    kind, axes = eqn.name.removeprefix("reduce_"), eqn.params["axes"]
    shape, dtype = eqn.out_types[0].shape, dtype_code(eqn.out_types[0].dtype)
    combine = functools.partial(SCALAR_RULES[COMBINERS[kind]], g)
    identity = g.const(identity_element(kind, dtype), dtype)
    if x.size == 0:
        return np.full(shape, identity)
    x = transpose(g, x, [*(k for k in range(len(x.shape)) if k not in axes), *axes])
    if not arrays.is_long(x):
        rows = arrays.unroll(g, x).reshape(math.prod(shape), -1).tolist()
        return np.reshape([functools.reduce(combine, row) for row in rows], shape)

    def at(index: Sequence[Index]) -> Ids:
        nodes = [arrays.index_nodes(g, i) for i in index]
        start = np.full(np.broadcast_shapes(*(i.shape for i in nodes)), identity)
        lengths = x.shape[len(shape) :]
        return _fold(g, combine, start, lengths, lambda inner: arrays.take(g, x, [*index, *inner]))

    return arrays.materialize(g, shape, dtype, at)


@lowers("cumsum", "cumprod", "cummax", "cummin")
def _cumulative(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    combine = functools.partial(SCALAR_RULES[COMBINERS[eqn.name.removeprefix("cum")]], g)
    result = arrays.unroll(g, x).copy()
    lines = np.moveaxis(result, eqn.params["axis"], 0)[:: -1 if eqn.params["reverse"] else 1]
    for k in range(1, len(lines)):
        lines[k] = arrays.map_nodes(combine, lines[k - 1], lines[k])
    return result


@lowers("argmax", "argmin")
def _argmax_or_argmin(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    """The first NaN if there is one, and otherwise the first of the extreme values."""
    dtype = dtype_code(eqn.out_types[0].dtype)
    is_better = SCALAR_RULES["gt" if eqn.name == "argmax" else "lt"]

    def search(*line: int) -> int:
        best, best_index = line[0], g.const(0, dtype)
        for k, i in enumerate(line[1:], 1):
            first_nan = g.and_(g.apply("ne", i, i), g.apply("eq", best, best))
            improves = g.or_(is_better(g, i, best), first_nan)
            best = g.select(improves, i, best)
            best_index = g.select(improves, g.const(k, dtype), best_index)
        return best_index

    return arrays.map_nodes(search, *np.moveaxis(arrays.unroll(g, x), eqn.params["axes"][0], 0))


def _precedes(g: GraphBuilder, left: Sequence[Ids], right: Sequence[Ids]) -> Ids:
    """Strict lexicographic order of tuples of keys, with NaN last."""

    def less(a: int, b: int) -> int:
        before_nan = g.and_(g.apply("eq", a, a), g.apply("ne", b, b))
        return g.or_(SCALAR_RULES["lt"](g, a, b), before_nan)

    result = np.array(g.false)
    for a, b in zip(reversed(left), reversed(right), strict=True):
        tied = arrays.map_nodes(lambda x, y: g.not_(less(y, x)), a, b)
        result = arrays.map_nodes(
            g.or_, arrays.map_nodes(less, a, b), arrays.map_nodes(g.and_, tied, result)
        )
    return result


@lowers("sort")
def _sort(g: GraphBuilder, eqn: Equation, *operands: Array) -> list[Array]:
    """Odd-even transposition sort, which is stable and has no branches."""
    results = [arrays.unroll(g, x).copy() for x in operands]
    lines = [np.moveaxis(x, eqn.params["dimension"], 0) for x in results]
    length, keys = len(lines[0]), lines[: eqn.params["num_keys"]]
    if length > _MAX_SORT_LENGTH:
        raise NotCompilableError(f"it sorts more than {_MAX_SORT_LENGTH} elements")
    for sweep in range(length):
        low, high = slice(sweep % 2, length - 1, 2), slice(sweep % 2 + 1, length, 2)
        swap = _precedes(g, [x[high] for x in keys], [x[low] for x in keys])
        for x in lines:
            x[low], x[high] = (
                arrays.map_nodes(g.select, swap, x[high], x[low]),
                arrays.map_nodes(g.select, swap, x[low], x[high]),
            )
    return list(results)


@lowers("reduce")
def _general_reduce(g: GraphBuilder, eqn: Equation, *args: Array) -> list[Array]:
    axes, count = eqn.params["dimensions"], len(eqn.out_types)
    operands = [np.moveaxis(arrays.unroll(g, x), axes, range(-len(axes), 0)) for x in args[:count]]
    results = [np.empty(t.shape, np.int64) for t in eqn.out_types]
    for index in np.ndindex(results[0].shape):
        totals = list(args[count:])
        for items in zip(*(x[index].ravel() for x in operands), strict=True):
            totals = scalarize(g, eqn.params["jaxpr"], [*totals, *map(np.asarray, items)])
        for result, total in zip(results, totals, strict=True):
            result[index] = arrays.unroll(g, total)
    return list(results)
