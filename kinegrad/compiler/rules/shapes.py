"""Rules for primitives that only move elements. Each maps a result's indices to its source's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, Ids, Index, LazyArray, Shape
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import dtype_code
from kinegrad.compiler.rules.scalarize import lowers

IndexMap = Callable[[Sequence[Index]], Sequence[Index]]

_MANY_ROWS = 8  # a loop over this many is shorter than their unrolled code


def remap(g: GraphBuilder, x: Array, shape: Shape, source: IndexMap) -> Array:
    view = arrays.selection if len(x.shape) == 1 else arrays.view
    return view(g, shape, lambda index: arrays.take(g, x, source(index)), x)


def transpose(g: GraphBuilder, x: Array, order: Sequence[int]) -> Array:
    if not isinstance(x, LazyArray):
        return x.transpose(order)
    if list(order) == sorted(order):
        return x
    shape = tuple(x.shape[k] for k in order)
    return remap(g, x, shape, lambda index: [index[k] for k in np.argsort(order)])


def reshape(g: GraphBuilder, x: Array, shape: Shape) -> Array:
    if not isinstance(x, LazyArray):
        return x.reshape(shape)
    if x.buffer is not None:
        return arrays.in_memory(g, x.buffer, shape)

    def source(index: Sequence[Index]) -> list[Index]:
        if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
            nontrivial = (i for n, i in zip(shape, index, strict=True) if n != 1)
            return [0 if n == 1 else next(nontrivial) for n in x.shape]
        if len(x.shape) == 1:
            return [arrays.ravel(index, shape)]
        remainder, unraveled = arrays.ravel(index, shape), []
        for k in range(len(x.shape)):
            stride = math.prod(x.shape[k + 1 :])
            unraveled.append(remainder // stride)
            remainder = remainder + unraveled[-1] * -stride
        return unraveled

    return remap(g, x, shape, source)


def window(g: GraphBuilder, x: Array, starts: Sequence[Index], shape: Shape) -> Array:
    return remap(g, x, shape, lambda index: [s + i for s, i in zip(starts, index, strict=True)])


def overlay(
    g: GraphBuilder, base: Callable[[], Ids], x: Array, index: Sequence[Index], valid: Ids | int
) -> Ids:
    """`x` at `index` where that is in range and `valid`, and `base()` elsewhere."""
    if x.size == 0:
        return base()
    for n, i in zip(x.shape, index, strict=True):
        valid = arrays.map_nodes(g.and_, valid, arrays.is_in_bounds(g, i, n - 1))
    if np.all(valid == g.false):
        return base()
    clipped = [arrays.clip(g, i, n - 1) for n, i in zip(x.shape, index, strict=True)]
    return arrays.map_nodes(g.select, valid, arrays.take(g, x, clipped), base())


def _prepends_row(parts: Sequence[Array], axis: int) -> bool:
    """Whether this puts one row before many that are in memory, as a trajectory's first state."""
    if axis or len(parts) != 2 or not isinstance(rest := parts[1], LazyArray):
        return False
    return parts[0].shape[0] == 1 and rest.buffer is not None and rest.shape[0] >= _MANY_ROWS


def concatenate(g: GraphBuilder, parts: Sequence[Array], axis: int, shape: Shape) -> Array:
    if not (arrays.needs_loop(*parts) or _prepends_row(parts, axis)):
        return np.concatenate([arrays.unroll(g, x) for x in parts], axis)

    def at(index: Sequence[Index]) -> Ids:
        result, start = None, 0
        for x in parts:
            source_index = [i + -start if k == axis else i for k, i in enumerate(index)]
            if result is not None:
                result = overlay(g, result.view, x, source_index, g.true)
            elif x.size:
                source_index[axis] = arrays.clip(g, source_index[axis], x.shape[axis] - 1)
                result = arrays.take(g, x, source_index)
            start += x.shape[axis]
        assert result is not None
        return result

    return LazyArray(shape, at)


@lowers("transpose")
def _transpose(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    return transpose(g, x, eqn.params["permutation"])


@lowers("reshape", "squeeze")
def _reshape(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    if eqn.name == "reshape" and eqn.params["dimensions"] is not None:
        x = transpose(g, x, eqn.params["dimensions"])
    return reshape(g, x, eqn.out_types[0].shape)


@lowers("broadcast_in_dim")
def _broadcast(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    shape, operand_axes = eqn.out_types[0].shape, eqn.params["broadcast_dimensions"]
    x = transpose(g, x, sorted(range(len(operand_axes)), key=operand_axes.__getitem__))
    sizes = dict(zip(sorted(operand_axes), x.shape, strict=True))
    x = reshape(g, x, tuple(sizes.get(k, 1) for k in range(len(shape))))
    if x.shape == shape:
        return x
    if not arrays.is_long(x):
        return np.broadcast_to(arrays.unroll(g, x), shape)
    return remap(g, x, shape, lambda index: arrays.broadcast_index(index, x.shape))


@lowers("tile")
def _tile(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    def source(index: Sequence[Index]) -> list[Index]:
        return [i + (i // n) * -n for n, i in zip(x.shape, index, strict=True)]

    return remap(g, x, eqn.out_types[0].shape, source)


@lowers("rev")
def _reverse(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    def source(index: Sequence[Index]) -> list[Index]:
        flipped = eqn.params["dimensions"]
        return [i * -1 + (x.shape[k] - 1) if k in flipped else i for k, i in enumerate(index)]

    return remap(g, x, x.shape, source)


@lowers("slice")
def _slice(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or [1] * len(x.shape)
    if not isinstance(x, LazyArray):
        return x[tuple(map(slice, starts, eqn.params["limit_indices"], strides))]

    def source(index: Sequence[Index]) -> list[Index]:
        return [i * step + start for i, start, step in zip(index, starts, strides, strict=True)]

    return remap(g, x, eqn.out_types[0].shape, source)


@lowers("split", "unstack")
def _split(g: GraphBuilder, eqn: Equation, x: Array) -> list[Array]:
    axis = eqn.params["axis"]
    sizes = eqn.params.get("sizes", [1] * x.shape[axis])
    parts: list[Array] = []
    for end, size, declared in zip(itertools.accumulate(sizes), sizes, eqn.out_types, strict=True):
        if not isinstance(x, LazyArray):
            parts.append(
                x[(slice(None),) * axis + (slice(end - size, end),)].copy().reshape(declared.shape)
            )
            continue
        starts = [int(end - size) if k == axis else 0 for k in range(len(x.shape))]
        part = window(g, x, starts, (*x.shape[:axis], int(size), *x.shape[axis + 1 :]))
        parts.append(reshape(g, part, declared.shape))
    return parts


@lowers("concatenate")
def _concatenate(g: GraphBuilder, eqn: Equation, *parts: Array) -> Array:
    return concatenate(g, parts, eqn.params["dimension"], eqn.out_types[0].shape)


@lowers("stack")
def _stack(g: GraphBuilder, eqn: Equation, *parts: Array) -> Array:
    axis = eqn.params["axis"]
    widened = [reshape(g, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return concatenate(g, widened, axis, eqn.out_types[0].shape)


@lowers("pad")
def _pad(g: GraphBuilder, eqn: Equation, x: Array, value: Array) -> Array:
    def at(index: Sequence[Index]) -> Ids:
        source_index, valid = [], np.array(g.true)
        for i, (low, _, interior) in zip(index, eqn.params["padding_config"], strict=True):
            source_index.append((i + -low) // (interior + 1) if interior else i + -low)
            if interior:
                on_element = arrays.is_in_bounds(
                    g, i + -low + source_index[-1] * -(interior + 1), 0
                )
                valid = arrays.map_nodes(g.and_, valid, on_element)
        return overlay(g, arrays.unroll(g, value).view, x, source_index, valid)

    return arrays.view(g, eqn.out_types[0].shape, at, x)


@lowers("iota")
def _iota(g: GraphBuilder, eqn: Equation) -> Array:
    shape, axis = eqn.out_types[0].shape, eqn.params["dimension"]
    dtype = dtype_code(eqn.out_types[0].dtype)

    def at(index: Sequence[Index]) -> Ids:
        return arrays.map_nodes(lambda i: g.convert(i, dtype), arrays.index_nodes(g, index[axis]))

    counter = LazyArray(shape, at)
    return counter if shape[axis] > arrays.LONG else arrays.unroll(g, counter)


@lowers("empty", "empty2")
def _empty(g: GraphBuilder, eqn: Equation) -> Array:
    return np.broadcast_to(g.const(0, dtype_code(eqn.out_types[0].dtype)), eqn.out_types[0].shape)
