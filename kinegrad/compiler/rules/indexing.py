"""Rules for dynamic slices, gathers and scatters, whose indices may differ between lanes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, DynamicIndex, Ids, Index, Shape
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import dtype_code
from kinegrad.compiler.rules.scalarize import lowers
from kinegrad.compiler.rules.shapes import overlay, window

_MIN_BRANCHED_WINDOW = 6  # elements from which skipping a write is cheaper than masking it
_MAX_SELECTS = 1024  # beyond this, a scatter at run-time indices goes through memory
_MAX_UNROLLED_WINDOWS = 4
# Beyond this, a scatter at constant indices goes through memory too, if its updates lie there.
_MANY_WINDOWS = 48
SCATTER_COMBINERS: dict[str, Callable[[GraphBuilder, int, int], int]] = {
    "scatter": lambda g, old, new: new,
    "scatter-add": GraphBuilder.add,
    "scatter-sub": GraphBuilder.sub,
    "scatter-mul": GraphBuilder.mul,
    "scatter-min": GraphBuilder.minimum,
    "scatter-max": GraphBuilder.maximum,
}


def _clamped_starts(
    g: GraphBuilder, starts: Sequence[Array], operand_shape: Shape, window_shape: Shape
) -> list[Index]:
    return [
        arrays.clip(g, arrays.as_index(g, arrays.unroll(g, start)), n - size)
        for start, n, size in zip(starts, operand_shape, window_shape, strict=True)
    ]


@lowers("dynamic_slice")
def _dynamic_slice(g: GraphBuilder, eqn: Equation, x: Array, *starts: Array) -> Array:
    shape = eqn.out_types[0].shape
    return window(g, x, _clamped_starts(g, starts, x.shape, shape), shape)


@lowers("dynamic_update_slice")
def _dynamic_update_slice(
    g: GraphBuilder, eqn: Equation, x: Array, new: Array, *starts: Array
) -> Array:
    window_start = _clamped_starts(g, starts, x.shape, new.shape)
    if new.size and not arrays.is_long(new) and arrays.is_writable(g, x):
        buffer = arrays.buffer_of(g, x, dtype_code(eqn.out_types[0].dtype))
        index = [s + i for s, i in zip(window_start, arrays.all_indices(new.shape), strict=True)]
        offsets, values = arrays.ravel(index, x.shape), arrays.unroll(g, new)
        return arrays.in_memory(g, arrays.write(g, buffer, offsets, values, g.true), x.shape)

    def at(index: Sequence[Index]) -> Ids:
        update_index = [start * -1 + i for start, i in zip(window_start, index, strict=True)]
        return overlay(g, lambda: arrays.take(g, x, index), new, update_index, g.true)

    return arrays.view(g, x.shape, at, x, new)


def _window_starts(
    g: GraphBuilder,
    indices: Array,
    batch: Sequence[Index],
    indexed_axes: Sequence[int],
    batching_dims: Sequence[tuple[int, int]],
    max_start: Sequence[int],
) -> tuple[list[Index], Ids]:
    """The start of each window at `batch`, clamped to `max_start`, and whether it was in bounds."""
    window_start: list[Index] = [0] * len(max_start)
    in_bounds = np.array(g.true)
    for k, axis in enumerate(indexed_axes):
        start = arrays.as_index(g, arrays.take(g, indices, [*batch, k]))
        in_bounds = arrays.map_nodes(
            g.and_, in_bounds, arrays.is_in_bounds(g, start, max_start[axis])
        )
        window_start[axis] = arrays.clip(g, start, max_start[axis])
    for axis, batch_axis in batching_dims:
        window_start[axis] = batch[batch_axis]
    return window_start, in_bounds


@lowers("gather")
def _gather(g: GraphBuilder, eqn: Equation, x: Array, indices: Array) -> Array:
    dims = eqn.params["dimension_numbers"]
    max_start = [n - size for n, size in zip(x.shape, eqn.params["slice_sizes"], strict=True)]
    batching_dims = list(
        zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    )
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    sliced = [k for k in range(len(x.shape)) if k not in dropped]

    def at(index: Sequence[Index]) -> Ids:
        batch = [i for k, i in enumerate(index) if k not in dims.offset_dims]
        operand_index, in_bounds = _window_starts(
            g, indices, batch, dims.start_index_map, batching_dims, max_start
        )
        for axis, k in zip(sliced, dims.offset_dims, strict=True):
            operand_index[axis] = operand_index[axis] + index[k]
        gathered = arrays.take(g, x, operand_index)
        if eqn.params["mode"].name != "FILL_OR_DROP":
            return gathered
        fill_value = g.const(eqn.params["fill_value"], dtype_code(eqn.out_types[0].dtype))
        return arrays.map_nodes(g.select, in_bounds, gathered, fill_value)

    return arrays.selection(g, eqn.out_types[0].shape, at, x, indices)


@lowers(*SCATTER_COMBINERS)
def _scatter(g: GraphBuilder, eqn: Equation, x: Array, indices: Array, updates: Array) -> Array:
    if eqn.name == "scatter" and eqn.params["update_jaxpr"] is not None:
        raise NotCompilableError("there is no rule for `.at[...].apply`")
    if updates.size == 0:
        return x
    window_dims = eqn.params["dimension_numbers"].update_window_dims
    windows = math.prod(n for k, n in enumerate(updates.shape) if k not in window_dims)
    if isinstance(indices, arrays.LazyArray) or not g.value.keys() >= set(indices.flat):
        in_memory = x.size * windows > _MAX_SELECTS
    else:
        is_many = isinstance(updates, arrays.LazyArray) and windows > _MANY_WINDOWS
        in_memory = is_many or arrays.needs_loop(x, updates)
    if in_memory or arrays.is_writable(g, x):
        return _scatter_in_memory(g, eqn, x, indices, updates)
    return _scatter_unrolled(g, eqn, x, indices, updates)


def _scatter_windows(
    g: GraphBuilder, eqn: Equation, indices: Array, index: Sequence[Index]
) -> tuple[list[Index], list[Index], list[int], Ids]:
    """Where the updates at `index` go.

    Returns for each axis the window's start, the position within it and the largest start, and then
    whether the window is written.
    """
    dims = eqn.params["dimension_numbers"]
    shape, _, updates_shape = (t.shape for t in eqn.in_types)
    dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    window_axes = (k for k in range(len(shape)) if k not in dropped)
    sliced = dict(zip(window_axes, dims.update_window_dims, strict=True))
    max_start = [n - (updates_shape[sliced[k]] if k in sliced else 1) for k, n in enumerate(shape)]
    batching_dims = list(
        zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
    )
    batch = [i for k, i in enumerate(index) if k not in dims.update_window_dims]
    window_start, in_bounds = _window_starts(
        g, indices, batch, dims.scatter_dims_to_operand_dims, batching_dims, max_start
    )
    within = [index[sliced[k]] if k in sliced else 0 for k in range(len(shape))]
    is_clipped = eqn.params["mode"].name == "CLIP"
    return window_start, within, max_start, np.array(g.true) if is_clipped else in_bounds


def _scatter_in_memory(
    g: GraphBuilder, eqn: Equation, x: Array, indices: Array, updates: Array
) -> Array:
    """Update one window after another, in a loop if there are many."""
    window_dims, combine = (
        eqn.params["dimension_numbers"].update_window_dims,
        SCATTER_COMBINERS[eqn.name],
    )
    batch_axes = [k for k in range(len(updates.shape)) if k not in window_dims]
    window_index = arrays.all_indices(tuple(updates.shape[k] for k in window_dims))

    def write_window(buffer: int, position: dict[int, Index]) -> int:
        index = [position[k] for k in sorted(position)]
        starts, within, _, in_bounds = _scatter_windows(g, eqn, indices, index)
        target = [start + i for start, i in zip(starts, within, strict=True)]
        old, new = arrays.in_memory(g, buffer, x.shape).at(target), arrays.take(g, updates, index)
        adds = eqn.name == "scatter-add" and g.dtype[buffer][0] == "f"
        operation = (lambda _, addend: addend) if adds else functools.partial(combine, g)
        offsets, values = arrays.ravel(target, x.shape), arrays.map_nodes(operation, old, new)
        return arrays.write(g, buffer, offsets, values, in_bounds.item(), adds)

    def write_all(buffer: int, position: dict[int, Index], axes: list[int]) -> int:
        if not axes:
            return write_window(buffer, position)
        if (count := updates.shape[axes[0]]) <= _MAX_UNROLLED_WINDOWS:
            for i in range(count):
                buffer = write_all(buffer, position | {axes[0]: i}, axes[1:])
            return buffer
        loop = g.open_loop(count)
        carry, counter = g.carry(loop, buffer), DynamicIndex(g, loop.index)
        updated = write_all(carry, position | {axes[0]: counter}, axes[1:])
        return g.final(g.close_loop(loop, [updated], []), carry)

    start = arrays.writable_buffer(g, x, dtype_code(eqn.out_types[0].dtype))
    position = dict(zip(window_dims, window_index, strict=True))
    return arrays.in_memory(g, write_all(start, position, batch_axes), x.shape)


def _scatter_unrolled(
    g: GraphBuilder, eqn: Equation, x: Array, indices: Array, updates: Array
) -> Array:
    """A run-time index becomes one select, or one branch, for each value that it could take."""
    index, combine = arrays.all_indices(updates.shape), SCATTER_COMBINERS[eqn.name]
    window_start, within, max_start, in_bounds = _scatter_windows(g, eqn, indices, index)
    is_one_window = len(index) == len(eqn.params["dimension_numbers"].update_window_dims)
    result, values = arrays.unroll(g, x).copy(), arrays.unroll(g, updates)
    dynamic_axes = [k for k, start in enumerate(window_start) if isinstance(start, DynamicIndex)]
    for candidate in itertools.product(*(range(max_start[k] + 1) for k in dynamic_axes)):
        matches, operand_index = in_bounds, list(window_start)
        for k, start in zip(dynamic_axes, candidate, strict=True):
            matches = arrays.map_nodes(
                g.and_, matches, arrays.is_in_bounds(g, window_start[k] + -start, 0)
            )
            operand_index[k] = start
        operand_index = [start + i for start, i in zip(operand_index, within, strict=True)]
        columns = np.broadcast_arrays(arrays.ravel(operand_index, x.shape), matches, values)
        if is_one_window and dynamic_axes and values.size >= _MIN_BRANCHED_WINDOW:
            offsets, before = columns[0].ravel(), result.flat[columns[0].ravel()].tolist()
            after = [combine(g, *x) for x in zip(before, values.ravel().tolist(), strict=True)]
            result.flat[offsets] = g.branch(matches.item(), after, before)
            continue
        for offset, valid, new in zip(*(c.ravel().tolist() for c in columns), strict=True):
            old = int(result.flat[offset])
            result.flat[offset] = g.select(valid, combine(g, old, new), old)
    return result
