"""Rules for calls, loops and branches.

Calls are inlined, unless the callee is shared. Loops and branches stay control flow, so the size of
the code does not depend on the horizon or the batch. Where lanes diverge, they are masked, as in
whole-function vectorisation (Karrenberg and Hack 2011).
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import RESIDENT, UNREAD, ArrayType, Equation, Program
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, DynamicIndex, Ids, Index, Shape
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, Loop, dtype_code
from kinegrad.compiler.ir.grid import Axes, Grid
from kinegrad.compiler.rules.branch_fusion import sink_accumulations
from kinegrad.compiler.rules.scalarize import lowers, scalarize
from kinegrad.compiler.rules.shapes import reshape
from kinegrad.compiler.rules.shared_calls import run_row
from kinegrad.compiler.rules.written_inputs import written_inputs

MAX_CARRIED = 20_000
_MAX_SELECTED = 8  # elements up to which a select for each is as cheap as a write to memory


@lowers("call", "custom_call")
def _call(g: GraphBuilder, eqn: Equation, *args: Array) -> list[Array]:
    operands = eqn.params.get("operands", range(len(args)))
    return scalarize(g, eqn.params["body"], [args[k] for k in operands])


class _Layout(NamedTuple):
    """How an array crosses the edge of a loop or a branch: as one buffer, or as its elements."""

    shape: Shape
    buffer_dtype: str | None = None


def _carried_layouts(
    initial: Sequence[Array], types: Sequence[ArrayType], body: Program, first_input: int
) -> list[_Layout]:
    """A carried array is kept in memory if it is long, or if `body` writes to it at run time."""
    written = written_inputs(body)
    return [
        _Layout(x.shape, _dtype(t))
        if x.size > (_MAX_SELECTED if k in written else arrays.LONG)
        or isinstance(x, arrays.ResidentArray)
        else _Layout(x.shape)
        for k, (x, t) in enumerate(zip(initial, types, strict=False), first_input)
    ]


def _dtype(array_type: ArrayType) -> str:
    return BOOL if array_type.dtype.kind == "V" else dtype_code(array_type.dtype)


def _flatten(g: GraphBuilder, values: Sequence[Array], layouts: Sequence[_Layout]) -> list[int]:
    ids: list[int] = []
    for x, (_, dtype) in zip(values, layouts, strict=True):
        if dtype:
            ids.append(arrays.writable_buffer(g, x, dtype))
        else:
            ids += arrays.unroll(g, x).ravel().tolist()
    return ids


def _unflatten(g: GraphBuilder, ids: Sequence[int], layouts: Sequence[_Layout]) -> list[Array]:
    remaining = iter(ids)
    return [
        arrays.in_memory(g, next(remaining), shape)
        if dtype
        else np.fromiter(remaining, np.int64, math.prod(shape)).reshape(shape)
        for shape, dtype in layouts
    ]


def _carry(g: GraphBuilder, loop: Loop, initial: Sequence[int]) -> list[int]:
    if len(initial) > MAX_CARRIED:
        raise NotCompilableError(f"a loop carries more than {MAX_CARRIED:,} values")
    return [g.carry(loop, i) for i in initial]


def _stacked(g: GraphBuilder, buffer: int, count: int, row: Array) -> Array:
    """The rows that a loop has stored. An element that is a constant in all of them stays one."""
    stored = arrays.in_memory(g, buffer, (count, *row.shape))
    if isinstance(row, arrays.LazyArray) or not row.ndim:
        return stored
    is_constant = arrays.map_nodes(g.value.__contains__, row).astype(bool)

    def at(index: Sequence[Index]) -> Ids:
        within = tuple(index[1:])
        if any(isinstance(i, DynamicIndex) for i in within):
            return stored.at(index)
        return np.where(is_constant[within], row[within], stored.at(index))

    return arrays.LazyArray(stored.shape, at, buffer) if is_constant.any() else stored


def _counted_loop(
    g: GraphBuilder,
    count: int,
    initial: Sequence[Array],
    layouts: Sequence[_Layout],
    body: Callable[[Index, list[Array]], list[Array]],
    dtypes: Sequence[str],
) -> list[Array]:
    """`body(i, carried)` gives the next carried values, and then rows of `dtypes` to stack."""
    if count == 1:
        results = body(0, list(initial))
        rows = results[len(initial) :]
        return results[: len(initial)] + [reshape(g, y, (1, *y.shape)) for y in rows]
    first_values = _flatten(g, initial, layouts)
    loop = g.open_loop(count)
    carries = _carry(g, loop, first_values)
    results = body(DynamicIndex(g, loop.index), _unflatten(g, carries, layouts))
    next_values, rows = _flatten(g, results[: len(initial)], layouts), results[len(initial) :]
    next_values = sink_accumulations(g, carries, next_values)
    row_buffers = {k: arrays.buffer_of(g, y, dtypes[k]) for k, y in enumerate(rows) if y.size}
    loop_node = g.close_loop(loop, next_values, list(row_buffers.values()))
    return _unflatten(g, [g.final(loop_node, i) for i in carries], layouts) + [
        _stacked(g, g.stack(loop_node, row_buffers[k]), count, y)
        if y.size
        else arrays.empty((count, *y.shape))
        for k, y in enumerate(rows)
    ]


def map_rows(
    g: GraphBuilder, count: int, body: Callable[[Index], list[Array]], dtypes: Sequence[str]
) -> list[Array]:
    return _counted_loop(g, count, [], [], lambda i, _: body(i), dtypes)


def run_on_grid(
    g: GraphBuilder, row: Any, grid: Grid, axes: Axes, args: Sequence[Array]
) -> list[Array]:
    """Lower a row function in one loop per grid axis. Code motion later hoists the invariants."""
    if not grid:
        return run_row(g, row, args)
    if math.prod(grid) == 0:
        return [arrays.empty(grid + s.shape) for s in row.outputs]

    def body(i: Index) -> list[Array]:
        slices = [arrays.row(g, x, i) if has[0] else x for x, has in zip(args, axes, strict=True)]
        return run_on_grid(g, row, grid[1:], tuple(has[1:] for has in axes), slices)

    return map_rows(g, grid[0], body, [dtype_code(s.dtype) for s in row.outputs])


@lowers("kernel")
def _kernel(g: GraphBuilder, eqn: Equation, *args: Array) -> list[Array]:
    """Lower a nested kernel. Value numbering skips loops, so equal calls are memoised here."""
    row, grid, axes = eqn.params["row"], eqn.params["grid"], eqn.params["axes"]
    arg_keys = (x.buffer or x if isinstance(x, arrays.LazyArray) else x.tobytes() for x in args)
    key = (row.key or row, grid, axes, g.active_mask, *arg_keys)
    if key not in g.calls:
        g.calls[key] = run_on_grid(g, row, grid, axes, args)
    return list(g.calls[key])


@lowers("name")
def _name(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    if eqn.params["name"] == RESIDENT:
        buffer = arrays.buffer_of(g, x, _dtype(eqn.out_types[0]))
        return arrays.ResidentArray(x.shape, arrays.in_memory(g, buffer, x.shape).at, buffer)
    if eqn.params["name"] != UNREAD or eqn.out_types[0].dtype.kind not in "fi":
        return x
    return np.broadcast_to(g.undefined(dtype_code(eqn.out_types[0].dtype)), x.shape)


@lowers("scan")
def _scan(g: GraphBuilder, eqn: Equation, *args: Array) -> list[Array]:
    p = eqn.params
    length, first_x = p["length"], p["num_consts"] + p["num_carry"]
    consts, initial, xs = args[: p["num_consts"]], args[p["num_consts"] : first_x], args[first_x:]
    row_types = eqn.out_types[len(initial) :]
    if length == 0:
        return [*initial, *(arrays.empty(t.shape) for t in row_types)]

    def position(i: Index) -> Index:
        return i * -1 + (length - 1) if p["reverse"] else i

    def body(i: Index, carried: list[Array]) -> list[Array]:
        return scalarize(
            g, p["body"], [*consts, *carried, *(arrays.row(g, x, position(i)) for x in xs)]
        )

    def in_order(y: Array) -> Array:
        if not p["reverse"] or y.size == 0:
            return y
        return arrays.LazyArray(
            y.shape, lambda index: arrays.take(g, y, [position(index[0]), *index[1:]])
        )

    layouts = _carried_layouts(initial, eqn.out_types, p["body"], len(consts))
    dtypes = [dtype_code(t.dtype) for t in row_types]
    results = _counted_loop(g, length, initial, layouts, body, dtypes)
    return results[: len(initial)] + [in_order(y) for y in results[len(initial) :]]


@contextlib.contextmanager
def _masked_by(g: GraphBuilder, condition: int) -> Iterator[None]:
    """Narrow the active mask. Inactive lanes run the code too, but must not prolong its loops."""
    outer_mask = g.active_mask
    g.active_mask = g.and_(outer_mask, condition)
    yield
    g.active_mask = outer_mask


def _is_counter(g: GraphBuilder, initial: Array) -> bool:
    return not initial.shape and type(g.value.get(int(arrays.unroll(g, initial)))) is int


@lowers("while")
def _while(g: GraphBuilder, eqn: Equation, *args: Array) -> list[Array]:
    """Loop until no lane is active, so a block of rows takes as long as its slowest lane.

    Lanes that have finished keep their values while the others go on.
    """
    p = eqn.params
    first_carried = p["cond_nconsts"] + p["body_nconsts"]
    consts, initial = args[p["cond_nconsts"] : first_carried], args[first_carried:]

    def predicate(values: Sequence[Array]) -> Ids:
        (active,) = scalarize(g, p["cond_jaxpr"], [*args[: p["cond_nconsts"]], *values])
        return arrays.map_nodes(g.and_, arrays.unroll(g, active), g.active_mask)

    def any_of(active: Ids) -> int:
        result = g.false
        for i in active.ravel().tolist():
            result = g.or_(result, i)
        return result

    # Under vmap, this has one flag for each of the leading rows of every value.
    initially_active = predicate(initial)
    if any_of(initially_active) == g.false:
        return list(initial)
    layouts = _carried_layouts(initial, eqn.out_types, p["body_jaxpr"], len(consts))
    if initially_active.ndim:
        layouts = [_Layout(x.shape) for x in initial]
    first_values = _flatten(g, initial, layouts)
    loop = g.open_loop(None)
    any_active = g.carry(loop, any_of(initially_active))
    flags = np.reshape(_carry(g, loop, initially_active.ravel().tolist()), initially_active.shape)
    active = flags if initially_active.ndim else np.array(any_active)
    carries = _carry(g, loop, first_values)
    carried = _unflatten(g, carries, layouts)
    # The body reads an unmasked copy of each counter, which can therefore stay uniform.
    counters = {
        k: np.array(g.carry(loop, int(arrays.unroll(g, x))))
        for k, x in enumerate(initial)
        if _is_counter(g, x)
    }
    with _masked_by(g, any_active):
        body_args = [counters.get(k, x) for k, x in enumerate(carried)]
        updated = scalarize(g, p["body_jaxpr"], [*consts, *body_args])
        next_active = arrays.map_nodes(g.and_, active, predicate(updated))

    def masked(new: Array, old: Array, layout: _Layout) -> list[int]:
        if layout.buffer_dtype:
            after, before = _flatten(g, [new, old], [layout] * 2)
            is_masked = g.is_update_of(after, before, before)
            return [after] if is_masked else g.branch(any_active, [after], [before])
        condition = active.reshape(active.shape + (1,) * (len(old.shape) - active.ndim))
        selected = arrays.map_nodes(g.select, condition, arrays.unroll(g, new), old)
        return _flatten(g, [selected], [layout])

    next_values = [any_of(next_active), *next_active.ravel().tolist()]
    for new, old, layout in zip(updated, carried, layouts, strict=True):
        next_values += masked(new, old, layout)
    next_values += [int(arrays.unroll(g, updated[k])) for k in counters]
    loop_node = g.close_loop(loop, next_values, [])
    return _unflatten(g, [g.final(loop_node, i) for i in carries], layouts)


@lowers("cond")
def _cond(g: GraphBuilder, eqn: Equation, selector: Array, *args: Array) -> list[Array]:
    index = int(arrays.unroll(g, selector))
    dtypes = [*map(_dtype, eqn.out_types)]

    def choose(branches: Sequence[Program], first: int) -> list[Array]:
        if len(branches) == 1:
            return scalarize(g, branches[0], args)
        is_later = g.nonzero(g.sub(index, g.const_like(index, first)))
        if is_later in g.value:
            return choose(branches[1:], first + 1) if g.value[is_later] else choose(branches[:1], 0)
        since = len(g.op)
        with _masked_by(g, is_later):
            yes = choose(branches[1:], first + 1)
        with _masked_by(g, g.not_(is_later)):
            no = choose(branches[:1], 0)
        return _merge(g, is_later, yes, no, dtypes, since)

    return choose(eqn.params["branches"], 0)


def _merge(
    g: GraphBuilder,
    condition: int,
    yes: list[Array],
    no: list[Array],
    dtypes: Sequence[str],
    since: int,
) -> list[Array]:
    """Join two sides. An array stays in memory if it is long, or is being updated there."""
    differing = [k for k in range(len(yes)) if yes[k] is not no[k]]
    layouts = [
        _Layout(yes[k].shape, dtypes[k])
        if arrays.needs_loop(yes[k], no[k])
        or any(isinstance(side[k], arrays.ResidentArray) for side in (yes, no))
        or (arrays.is_writable(g, yes[k]) and arrays.is_writable(g, no[k]))
        else _Layout(yes[k].shape)
        for k in differing
    ]
    sides = [_flatten(g, [side[k] for k in differing], layouts) for side in (yes, no)]
    chosen = _unflatten(g, g.branch(condition, sides[0], sides[1], since), layouts)
    merged = dict(zip(differing, chosen, strict=True))
    return [merged.get(k, x) for k, x in enumerate(yes)]


@lowers("platform_index")
def _platform_index(g: GraphBuilder, eqn: Equation) -> Array:
    platforms = eqn.params["platforms"]
    chosen = next(k for k, names in enumerate(platforms) if names is None or "cpu" in names)
    return np.array(g.const(chosen, "i4"))
