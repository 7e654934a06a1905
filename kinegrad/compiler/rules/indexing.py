"""Reading and writing at indices, which may differ from lane to lane."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from kinegrad.compiler import arrays
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Dynamic, Ids, Index, Shape
from kinegrad.compiler.graph import code_of
from kinegrad.compiler.program import Equation, NotCompilableError
from kinegrad.compiler.rules.shapes import overlay, window
from kinegrad.compiler.scalarize import lowers

_BRANCHED_WINDOW = 6  # elements from which skipping a write is cheaper than masking it
_COMBINE: dict[str, Callable[[Algebra, int, int], int]] = {
    "scatter": lambda g, old, new: new,
    "scatter-add": Algebra.add,
    "scatter-sub": Algebra.sub,
    "scatter-mul": Algebra.mul,
    "scatter-min": Algebra.minimum,
    "scatter-max": Algebra.maximum,
}


def _clamped(g: Algebra, starts: Sequence[Array], whole: Shape, part: Shape) -> list[Index]:
    return [
        arrays.clip(g, arrays.as_index(g, arrays.dense(g, start)), n - size)
        for start, n, size in zip(starts, whole, part, strict=True)
    ]


@lowers("dynamic_slice")
def _dynamic_slice(g: Algebra, eqn: Equation, x: Array, *starts: Array) -> Array:
    shape = eqn.out_types[0].shape
    return window(g, x, _clamped(g, starts, x.shape, shape), shape)


@lowers("dynamic_update_slice")
def _dynamic_update_slice(g: Algebra, eqn: Equation, x: Array, new: Array, *starts: Array) -> Array:
    corner = _clamped(g, starts, x.shape, new.shape)

    def at(index: Sequence[Index]) -> Ids:
        own = [start * -1 + i for start, i in zip(corner, index, strict=True)]
        return overlay(g, lambda: arrays.take(g, x, index), new, own, g.true)

    return arrays.view(g, x.shape, at, x, new)


def _window_corners(
    g: Algebra,
    indices: Array,
    batch: Sequence[Index],
    targets: Sequence[int],
    paired: Sequence[tuple[int, int]],
    room: Sequence[int],
) -> tuple[list[Index], Ids]:
    """Where the windows at `batch` start, clamped to `room`, and whether they fitted unclamped."""
    corner: list[Index] = [0] * len(room)
    fits = np.array(g.true)
    for k, axis in enumerate(targets):
        start = arrays.as_index(g, arrays.take(g, indices, [*batch, k]))
        fits = arrays.each(g.both, fits, arrays.within(g, start, room[axis]))
        corner[axis] = arrays.clip(g, start, room[axis])
    for axis, batch_axis in paired:
        corner[axis] = batch[batch_axis]
    return corner, fits


@lowers("gather")
def _gather(g: Algebra, eqn: Equation, x: Array, indices: Array) -> Array:
    dims = eqn.params["dimension_numbers"]
    room = [n - size for n, size in zip(x.shape, eqn.params["slice_sizes"], strict=True)]
    paired = list(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    sliced = [k for k in range(len(x.shape)) if k not in dropped]

    def at(index: Sequence[Index]) -> Ids:
        batch = [i for k, i in enumerate(index) if k not in dims.offset_dims]
        place, fits = _window_corners(g, indices, batch, dims.start_index_map, paired, room)
        for axis, k in zip(sliced, dims.offset_dims, strict=True):
            place[axis] = place[axis] + index[k]
        found = arrays.take(g, x, place)
        if eqn.params["mode"].name != "FILL_OR_DROP":
            return found
        filler = g.const(eqn.params["fill_value"], code_of(eqn.out_types[0].dtype))
        return arrays.each(g.select, fits, found, filler)

    return arrays.view(g, eqn.out_types[0].shape, at, x, indices)


@lowers(*_COMBINE)
def _scatter(g: Algebra, eqn: Equation, x: Array, indices: Array, updates: Array) -> Array:
    """A run-time index becomes one select, or one branch, per place that it could name."""
    if eqn.name == "scatter" and eqn.params["update_jaxpr"] is not None:
        raise NotCompilableError("there is no rule for `.at[...].apply`")
    if updates.size == 0:
        return x
    dims, combine = eqn.params["dimension_numbers"], _COMBINE[eqn.name]
    dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    kept = (k for k in range(len(x.shape)) if k not in dropped)
    sliced = dict(zip(kept, dims.update_window_dims, strict=True))
    room = [n - (updates.shape[sliced[k]] if k in sliced else 1) for k, n in enumerate(x.shape)]
    paired = list(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))

    index = arrays.positions(updates.shape)
    batch = [i for k, i in enumerate(index) if k not in dims.update_window_dims]
    targets = dims.scatter_dims_to_operand_dims
    corner, fits = _window_corners(g, indices, batch, targets, paired, room)
    if eqn.params["mode"].name == "CLIP":
        fits = np.array(g.true)

    result, values = arrays.dense(g, x).copy(), arrays.dense(g, updates)
    moving = [k for k, start in enumerate(corner) if isinstance(start, Dynamic)]
    for tried in itertools.product(*(range(room[k] + 1) for k in moving)):
        hit, place = fits, list(corner)
        for k, start in zip(moving, tried, strict=True):
            hit = arrays.each(g.both, hit, arrays.within(g, corner[k] + -start, 0))
            place[k] = start
        place = [
            start + index[sliced[k]] if k in sliced else start for k, start in enumerate(place)
        ]
        columns = np.broadcast_arrays(arrays.ravel(place, x.shape), hit, values)
        if np.size(hit) == 1 and values.size >= _BRANCHED_WINDOW and not batch and moving:
            places, before = columns[0].ravel(), result.flat[columns[0].ravel()].tolist()
            after = [combine(g, *x) for x in zip(before, values.ravel().tolist(), strict=True)]
            result.flat[places] = g.branch(hit.item(), after, before)
            continue
        for at, valid, new in zip(*(c.ravel().tolist() for c in columns), strict=True):
            old = int(result.flat[at])
            result.flat[at] = g.select(valid, combine(g, old, new), old)
    return result
