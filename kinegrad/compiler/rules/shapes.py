"""Primitives that only move elements. Each is a map from the result's indices to the source's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from kinegrad.compiler import arrays
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Ids, Index, Lazy, Shape
from kinegrad.compiler.graph import code_of
from kinegrad.compiler.program import Equation
from kinegrad.compiler.scalarize import lowers

IndexMap = Callable[[Sequence[Index]], Sequence[Index]]


def remap(g: Algebra, x: Array, shape: Shape, source: IndexMap) -> Array:
    return arrays.view(g, shape, lambda index: arrays.take(g, x, source(index)), x)


def transpose(g: Algebra, x: Array, order: Sequence[int]) -> Array:
    if not isinstance(x, Lazy):
        return x.transpose(order)
    if list(order) == sorted(order):
        return x
    shape = tuple(x.shape[k] for k in order)
    return remap(g, x, shape, lambda index: [index[k] for k in np.argsort(order)])


def reshape(g: Algebra, x: Array, shape: Shape) -> Array:
    if not isinstance(x, Lazy):
        return x.reshape(shape)
    if x.buffer is not None:
        return arrays.in_memory(g, x.buffer, shape)

    def source(index: Sequence[Index]) -> list[Index]:
        if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
            kept = (i for n, i in zip(shape, index, strict=True) if n != 1)
            return [0 if n == 1 else next(kept) for n in x.shape]
        rest, found = arrays.ravel(index, shape), []
        for k in range(len(x.shape)):
            stride = math.prod(x.shape[k + 1 :])
            found.append(rest // stride)
            rest = rest + found[-1] * -stride
        return found

    return remap(g, x, shape, source)


def window(g: Algebra, x: Array, starts: Sequence[Index], shape: Shape) -> Array:
    return remap(g, x, shape, lambda index: [s + i for s, i in zip(starts, index, strict=True)])


def overlay(
    g: Algebra, base: Callable[[], Ids], x: Array, index: Sequence[Index], valid: Ids | int
) -> Ids:
    """`x` at `index` where that is in range and `valid`, and `base()` elsewhere."""
    if x.size == 0:
        return base()
    for n, i in zip(x.shape, index, strict=True):
        valid = arrays.each(g.both, valid, arrays.within(g, i, n - 1))
    if np.all(valid == g.false):
        return base()
    clipped = [arrays.clip(g, i, n - 1) for n, i in zip(x.shape, index, strict=True)]
    return arrays.each(g.select, valid, arrays.take(g, x, clipped), base())


def concatenate(g: Algebra, parts: Sequence[Array], axis: int, shape: Shape) -> Array:
    if not arrays.needs_loop(*parts):
        return np.concatenate([arrays.dense(g, x) for x in parts], axis)

    def at(index: Sequence[Index]) -> Ids:
        result, start = None, 0
        for x in parts:
            own = [i + -start if k == axis else i for k, i in enumerate(index)]
            if result is not None:
                result = overlay(g, result.view, x, own, g.true)
            elif x.size:
                own[axis] = arrays.clip(g, own[axis], x.shape[axis] - 1)
                result = arrays.take(g, x, own)
            start += x.shape[axis]
        assert result is not None
        return result

    return Lazy(shape, at)


@lowers("transpose")
def _transpose(g: Algebra, eqn: Equation, x: Array) -> Array:
    return transpose(g, x, eqn.params["permutation"])


@lowers("reshape", "squeeze")
def _reshape(g: Algebra, eqn: Equation, x: Array) -> Array:
    if eqn.name == "reshape" and eqn.params["dimensions"] is not None:
        x = transpose(g, x, eqn.params["dimensions"])
    return reshape(g, x, eqn.out_types[0].shape)


@lowers("broadcast_in_dim")
def _broadcast(g: Algebra, eqn: Equation, x: Array) -> Array:
    shape, kept = eqn.out_types[0].shape, eqn.params["broadcast_dimensions"]
    x = transpose(g, x, np.argsort(kept).tolist())
    sizes = dict(zip(sorted(kept), x.shape, strict=True))
    x = reshape(g, x, tuple(sizes.get(k, 1) for k in range(len(shape))))
    if x.shape == shape:
        return x
    if not arrays.is_long(x):
        return np.broadcast_to(arrays.dense(g, x), shape)
    return remap(
        g, x, shape, lambda index: [0 if n == 1 else i for n, i in zip(x.shape, index, strict=True)]
    )


@lowers("tile")
def _tile(g: Algebra, eqn: Equation, x: Array) -> Array:
    def source(index: Sequence[Index]) -> list[Index]:
        return [i + (i // n) * -n for n, i in zip(x.shape, index, strict=True)]

    return remap(g, x, eqn.out_types[0].shape, source)


@lowers("rev")
def _reverse(g: Algebra, eqn: Equation, x: Array) -> Array:
    def source(index: Sequence[Index]) -> list[Index]:
        flipped = eqn.params["dimensions"]
        return [i * -1 + (x.shape[k] - 1) if k in flipped else i for k, i in enumerate(index)]

    return remap(g, x, x.shape, source)


@lowers("slice")
def _slice(g: Algebra, eqn: Equation, x: Array) -> Array:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or [1] * len(x.shape)
    if not isinstance(x, Lazy):
        return x[tuple(map(slice, starts, eqn.params["limit_indices"], strides))]

    def source(index: Sequence[Index]) -> list[Index]:
        return [i * step + start for i, start, step in zip(index, starts, strides, strict=True)]

    return remap(g, x, eqn.out_types[0].shape, source)


@lowers("split", "unstack")
def _split(g: Algebra, eqn: Equation, x: Array) -> list[Array]:
    axis = eqn.params["axis"]
    sizes = eqn.params.get("sizes", [1] * x.shape[axis])
    parts = []
    for end, size, declared in zip(itertools.accumulate(sizes), sizes, eqn.out_types, strict=True):
        starts = [int(end - size) if k == axis else 0 for k in range(len(x.shape))]
        part = window(g, x, starts, (*x.shape[:axis], int(size), *x.shape[axis + 1 :]))
        parts.append(reshape(g, part, declared.shape))
    return parts


@lowers("concatenate")
def _concatenate(g: Algebra, eqn: Equation, *parts: Array) -> Array:
    return concatenate(g, parts, eqn.params["dimension"], eqn.out_types[0].shape)


@lowers("stack")
def _stack(g: Algebra, eqn: Equation, *parts: Array) -> Array:
    axis = eqn.params["axis"]
    widened = [reshape(g, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return concatenate(g, widened, axis, eqn.out_types[0].shape)


@lowers("pad")
def _pad(g: Algebra, eqn: Equation, x: Array, value: Array) -> Array:
    def at(index: Sequence[Index]) -> Ids:
        own, valid = [], np.array(g.true)
        for i, (low, _, gap) in zip(index, eqn.params["padding_config"], strict=True):
            own.append((i + -low) // (gap + 1) if gap else i + -low)
            if gap:
                on_grid = arrays.within(g, i + -low + own[-1] * -(gap + 1), 0)
                valid = arrays.each(g.both, valid, on_grid)
        return overlay(g, arrays.dense(g, value).view, x, own, valid)

    return arrays.view(g, eqn.out_types[0].shape, at, x)


@lowers("iota")
def _iota(g: Algebra, eqn: Equation) -> Array:
    shape, axis = eqn.out_types[0].shape, eqn.params["dimension"]
    dtype = code_of(eqn.out_types[0].dtype)

    def at(index: Sequence[Index]) -> Ids:
        return arrays.each(lambda i: g.convert(i, dtype), arrays.index_nodes(g, index[axis]))

    counter = Lazy(shape, at)
    return counter if shape[axis] > arrays.LONG else arrays.dense(g, counter)


@lowers("empty", "empty2")
def _empty(g: Algebra, eqn: Equation) -> Array:
    return np.broadcast_to(g.const(0, code_of(eqn.out_types[0].dtype)), eqn.out_types[0].shape)
