"""A program's rules for dynamic slices, gathers and scatters, which shift a view at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Shape
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, INDEX
from kinegrad.compiler.programs.builder import StepBuilder, builds
from kinegrad.compiler.programs.steps import MapStep, ScalarFunction
from kinegrad.compiler.programs.views import ArrayView
from kinegrad.compiler.rules.indexing import SCATTER_COMBINERS

Starts = Mapping[int, ArrayView]  # for some axes of an array, where each window starts


def _as_index(g: GraphBuilder, start: int) -> int:
    return int(arrays.index_nodes(g, arrays.as_index(g, np.array(start))))


def _add_offset(g: GraphBuilder, offset: int, start: int, highest: int, stride: int) -> int:
    clamped = g.minimum(g.maximum(_as_index(g, start), g.const(0, INDEX)), highest)
    return g.add(offset, g.mul(clamped, stride))


def _and_in_bounds(g: GraphBuilder, others: int, start: int, highest: int) -> int:
    i = _as_index(g, start)
    return g.and_(others, g.and_(g.apply("le", g.const(0, INDEX), i), g.apply("le", i, highest)))


def _shifted(
    b: StepBuilder, x: ArrayView, sizes: Sequence[int], starts: Starts, first: ArrayView
) -> ArrayView:
    """`first`, a view of the window of these `sizes` at the origin of `x`, moved to the `starts`.

    Those have its shape, and are clamped so that the window stays inside `x`.
    """
    shift, skip = None, 0
    for axis, start in starts.items():
        highest, stride = x.shape[axis] - sizes[axis], x.strides[axis]
        if not highest or not stride:
            continue
        if not any(start.strides) and (known := start.constant()) is not None:
            skip += min(max(known, 0), highest) * stride
            continue
        args = shift or b.scalar(0, INDEX), start, b.scalar(highest, INDEX), b.scalar(stride, INDEX)
        shift = b.map(ScalarFunction(_add_offset), INDEX, first.shape, *args)
    return first._replace(offset=first.offset + skip, shift=shift)


def _in_bounds(
    b: StepBuilder, x: ArrayView, sizes: Sequence[int], starts: Starts, shape: Shape
) -> ArrayView:
    result = b.scalar(True, BOOL).broadcast(shape)
    for axis, start in starts.items():
        highest = b.scalar(x.shape[axis] - sizes[axis], INDEX)
        result = b.map(ScalarFunction(_and_in_bounds), BOOL, shape, result, start, highest)
    return result


def window_at(b: StepBuilder, x: ArrayView, shape: Shape, starts: Starts) -> ArrayView:
    """The window of `x` at scalar `starts`, as the source or the target of a step."""
    starts = {axis: start.broadcast(shape) for axis, start in starts.items()}
    return _shifted(b, x, shape, starts, x.with_axes(shape, x.strides))


def fetched(b: StepBuilder, x: ArrayView) -> ArrayView:
    """The same elements, with no shift."""
    return b.contiguous(x) if x.shift else x


@builds("dynamic_slice")
def _dynamic_slice(b: StepBuilder, eqn: Equation, x: ArrayView, *starts: ArrayView) -> ArrayView:
    return fetched(b, window_at(b, x, eqn.out_types[0].shape, dict(enumerate(starts))))


@builds("dynamic_update_slice")
def _dynamic_update_slice(
    b: StepBuilder, eqn: Equation, x: ArrayView, new: ArrayView, *starts: ArrayView
) -> ArrayView:
    if not new.size:
        return x
    result = b.copy(x)
    b.write(window_at(b, result, new.shape, dict(enumerate(starts))), new)
    return result


def _windows(
    x: ArrayView,
    indices: ArrayView,
    shape: Shape,
    sliced: Mapping[int, int],
    indexed: Sequence[int],
    batching: Mapping[int, int],
) -> tuple[ArrayView, Starts]:
    """The windows of a gather or a scatter as if all started at zero, and their true starts.

    shape: that of all windows together. sliced: for each axis of `x` that they span, theirs.
    indexed: the axis of `x` for each column of `indices`.
    batching: for each axis of `x` that goes with one of `indices`, that one.
    """
    batch_axes = [k for k in range(len(shape)) if k not in sliced.values()]
    strides = [0] * len(shape)
    for axis, k in (*sliced.items(), *((axis, batch_axes[k]) for axis, k in batching.items())):
        strides[k] = x.strides[axis]
    last = len(batch_axes)
    columns = [indices.along(last, k, 1).without(last) for k in range(len(indexed))]
    starts = [column.spread(shape, batch_axes) for column in columns]
    return x.with_axes(shape, strides), dict(zip(indexed, starts, strict=True))


@builds("gather")
def _gather(b: StepBuilder, eqn: Equation, x: ArrayView, indices: ArrayView) -> ArrayView:
    dims, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    if not x.size:
        raise NotCompilableError("it gathers from an empty array")
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    spanned = (k for k in range(x.ndim) if k not in dropped)
    sliced, shape = dict(zip(spanned, dims.offset_dims, strict=True)), eqn.out_types[0].shape
    batching = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    first, starts = _windows(x, indices, shape, sliced, dims.start_index_map, batching)
    result = fetched(b, _shifted(b, x, sizes, starts, first))
    if eqn.params["mode"].name != "FILL_OR_DROP":
        return result
    in_bounds, fill = _in_bounds(b, x, sizes, starts, shape), eqn.params["fill_value"]
    select = ScalarFunction(GraphBuilder.select)
    return b.map(select, x.dtype, shape, in_bounds, result, b.scalar(fill, x.dtype))


def _scattered(g: GraphBuilder, name: str, old: int, new: int, is_written: int) -> int:
    return g.select(is_written, SCATTER_COMBINERS[name](g, old, new), old)


@builds(*SCATTER_COMBINERS)
def _scatter(
    b: StepBuilder, eqn: Equation, x: ArrayView, indices: ArrayView, updates: ArrayView
) -> ArrayView:
    if eqn.name == "scatter" and eqn.params["update_jaxpr"] is not None:
        raise NotCompilableError("there is no rule for `.at[...].apply`")
    if x.dtype == BOOL and eqn.name in ("scatter-add", "scatter-sub"):
        raise NotCompilableError("it adds booleans")
    if not updates.size:
        return x
    dims, shape, result = eqn.params["dimension_numbers"], updates.shape, b.copy(x)
    dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    spanned = (k for k in range(x.ndim) if k not in dropped)
    sliced = dict(zip(spanned, dims.update_window_dims, strict=True))
    sizes = [shape[sliced[k]] if k in sliced else 1 for k in range(x.ndim)]
    batching = zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
    indexed = dims.scatter_dims_to_operand_dims
    first, starts = _windows(result, indices, shape, sliced, indexed, dict(batching))
    target = _shifted(b, result, sizes, starts, first)
    is_clipped = eqn.params["mode"].name == "CLIP"
    is_written = _in_bounds(b, x, sizes, {} if is_clipped else starts, shape)
    function = ScalarFunction(_scattered, (eqn.name,))
    b.steps.append(MapStep(function, target, [target, updates, is_written]))
    return result
