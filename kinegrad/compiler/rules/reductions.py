"""Primitives that combine the elements along an axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kinegrad.compiler import arrays, scalarize
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Dynamic, Ids, Index
from kinegrad.compiler.graph import BOOL, code_of
from kinegrad.compiler.program import Equation, NotCompilableError
from kinegrad.compiler.rules.elementwise import SCALAR_RULES
from kinegrad.compiler.rules.shapes import transpose
from kinegrad.compiler.scalarize import lowers

_LONGEST_SORT = 64
_COMBINERS = {"sum": "add", "prod": "mul", **{op: op for op in ("max", "min", "and", "or", "xor")}}


def _neutral(kind: str, dtype: str) -> Any:
    if kind not in ("max", "min"):
        return {"prod": 1, "and": -1}.get(kind, 0)
    if dtype[0] in "fb":
        limits: Any = (False, True) if dtype == BOOL else (-np.inf, np.inf)
    else:
        limits = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[kind == "min"]


def _fold(
    g: Algebra,
    combine: Callable[[int, int], int],
    total: Ids,
    lengths: Sequence[int],
    at: Callable[[list[Index]], Ids],
) -> Ids:
    """Combine `total` with `at(index)` for every index below `lengths`, in loops."""
    if not lengths:
        return arrays.each(combine, total, at([]))
    loop = g.open_loop(lengths[0])
    carried = arrays.each(lambda i: g.carry(loop, i), total.copy())
    counter = Dynamic(g, loop.index)
    following = _fold(g, combine, carried, lengths[1:], lambda rest: at([counter, *rest]))
    unit = g.close_loop(loop, following.ravel().tolist(), [])
    return arrays.each(lambda i: g.final(unit, i), carried)


@lowers(*(f"reduce_{kind}" for kind in _COMBINERS))
def _reduce(g: Algebra, eqn: Equation, x: Array) -> Array:
    kind, axes = eqn.name.removeprefix("reduce_"), eqn.params["axes"]
    shape, dtype = eqn.out_types[0].shape, code_of(eqn.out_types[0].dtype)
    combine = functools.partial(SCALAR_RULES[_COMBINERS[kind]], g)
    neutral = g.const(_neutral(kind, dtype), dtype)
    if x.size == 0:
        return np.full(shape, neutral)
    x = transpose(g, x, [*(k for k in range(len(x.shape)) if k not in axes), *axes])
    if not arrays.is_long(x):
        rows = arrays.dense(g, x).reshape(math.prod(shape), -1).tolist()
        return np.reshape([functools.reduce(combine, row) for row in rows], shape)

    def at(index: Sequence[Index]) -> Ids:
        nodes = [arrays.index_nodes(g, i) for i in index]
        start = np.full(np.broadcast_shapes(*(i.shape for i in nodes)), neutral)
        lengths = x.shape[len(shape) :]
        return _fold(g, combine, start, lengths, lambda rest: arrays.take(g, x, [*index, *rest]))

    return arrays.tabulate(g, shape, dtype, at)


@lowers("cumsum", "cumprod", "cummax", "cummin")
def _cumulate(g: Algebra, eqn: Equation, x: Array) -> Array:
    combine = functools.partial(SCALAR_RULES[_COMBINERS[eqn.name.removeprefix("cum")]], g)
    result = arrays.dense(g, x).copy()
    lines = np.moveaxis(result, eqn.params["axis"], 0)[:: -1 if eqn.params["reverse"] else 1]
    for k in range(1, len(lines)):
        lines[k] = arrays.each(combine, lines[k - 1], lines[k])
    return result


@lowers("argmax", "argmin")
def _argument(g: Algebra, eqn: Equation, x: Array) -> Array:
    """The first NaN if there is one, and otherwise the first of the extreme values."""
    dtype = code_of(eqn.out_types[0].dtype)
    beats = SCALAR_RULES["gt" if eqn.name == "argmax" else "lt"]

    def search(*line: int) -> int:
        best, place = line[0], g.const(0, dtype)
        for k, i in enumerate(line[1:], 1):
            first_nan = g.both(g.apply("ne", i, i), g.apply("eq", best, best))
            wins = g.either(beats(g, i, best), first_nan)
            best, place = g.select(wins, i, best), g.select(wins, g.const(k, dtype), place)
        return place

    return arrays.each(search, *np.moveaxis(arrays.dense(g, x), eqn.params["axes"][0], 0))


def _precedes(g: Algebra, left: Sequence[Ids], right: Sequence[Ids]) -> Ids:
    """Strict order of tuples of keys, with NaN last."""

    def less(a: int, b: int) -> int:
        before_nan = g.both(g.apply("eq", a, a), g.apply("ne", b, b))
        return g.either(SCALAR_RULES["lt"](g, a, b), before_nan)

    result = np.array(g.false)
    for a, b in zip(reversed(left), reversed(right), strict=True):
        tied = arrays.each(lambda x, y: g.invert(less(y, x)), a, b)
        result = arrays.each(g.either, arrays.each(less, a, b), arrays.each(g.both, tied, result))
    return result


@lowers("sort")
def _sort(g: Algebra, eqn: Equation, *operands: Array) -> list[Array]:
    """Odd-even transposition sort, which is stable and has no branches."""
    results = [arrays.dense(g, x).copy() for x in operands]
    lines = [np.moveaxis(x, eqn.params["dimension"], 0) for x in results]
    length, keys = len(lines[0]), lines[: eqn.params["num_keys"]]
    if length > _LONGEST_SORT:
        raise NotCompilableError(f"it sorts more than {_LONGEST_SORT} elements")
    for sweep in range(length):
        low, high = slice(sweep % 2, length - 1, 2), slice(sweep % 2 + 1, length, 2)
        swap = _precedes(g, [x[high] for x in keys], [x[low] for x in keys])
        for x in lines:
            x[low], x[high] = (
                arrays.each(g.select, swap, x[high], x[low]),
                arrays.each(g.select, swap, x[low], x[high]),
            )
    return list(results)


@lowers("reduce")
def _general_reduce(g: Algebra, eqn: Equation, *args: Array) -> list[Array]:
    axes, count = eqn.params["dimensions"], len(eqn.out_types)
    operands = [np.moveaxis(arrays.dense(g, x), axes, range(-len(axes), 0)) for x in args[:count]]
    results = [np.empty(t.shape, np.int64) for t in eqn.out_types]
    for place in np.ndindex(results[0].shape):
        totals = list(args[count:])
        for items in zip(*(x[place].ravel() for x in operands), strict=True):
            totals = scalarize.run(g, eqn.params["jaxpr"], [*totals, *map(np.asarray, items)])
        for result, total in zip(results, totals, strict=True):
            result[place] = arrays.dense(g, total)
    return list(results)
