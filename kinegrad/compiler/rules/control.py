"""Calls, loops and branches. They stay control flow, so code size ignores horizon and batch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kinegrad.compiler import arrays
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Dynamic, Ids, Index
from kinegrad.compiler.branches import add_inside
from kinegrad.compiler.graph import BOOL, Loop, code_of
from kinegrad.compiler.grid import Axes, Grid
from kinegrad.compiler.program import UNREAD, Equation, NotCompilableError, Program
from kinegrad.compiler.rules.elementwise import mapped
from kinegrad.compiler.rules.shapes import reshape
from kinegrad.compiler.scalarize import lowers, run

MAX_CARRIED = 20_000


@lowers("call", "custom_call")
def _call(g: Algebra, eqn: Equation, *args: Array) -> list[Array]:
    chosen = eqn.params.get("operands", range(len(args)))
    return run(g, eqn.params["body"], [args[k] for k in chosen])


def _flatten(g: Algebra, values: Sequence[Array]) -> list[int]:
    return [i for x in values for i in arrays.dense(g, x).ravel().tolist()]


def _unflatten(ids: Sequence[int], like: Sequence[Array]) -> list[Array]:
    rest = iter(ids)
    return [np.fromiter(rest, np.int64, x.size).reshape(x.shape) for x in like]


def _carry(g: Algebra, loop: Loop, initial: Sequence[Array]) -> list[Array]:
    if sum(x.size for x in initial) > MAX_CARRIED:
        raise NotCompilableError(f"a loop carries more than {MAX_CARRIED:,} values")
    return _unflatten([g.carry(loop, i) for i in _flatten(g, initial)], initial)


def _finals(g: Algebra, unit: int, carried: Sequence[Array]) -> list[Array]:
    return _unflatten([g.final(unit, i) for i in _flatten(g, carried)], carried)


def _counted_loop(
    g: Algebra,
    count: int,
    initial: Sequence[Array],
    body: Callable[[Index, list[Array]], list[Array]],
    dtypes: Sequence[str],
) -> list[Array]:
    """`body(i, carried)` gives the next carried values, then rows to stack, of these dtypes."""
    if count == 1:
        results = body(0, list(initial))
        rows = results[len(initial) :]
        return results[: len(initial)] + [reshape(g, y, (1, *y.shape)) for y in rows]
    loop = g.open_loop(count)
    carried = _carry(g, loop, initial)
    results = body(Dynamic(g, loop.index), carried)
    following, rows = _flatten(g, results[: len(initial)]), results[len(initial) :]
    following = add_inside(g, [*loop.initial], following)
    pieces = {k: arrays.buffer_of(g, y, dtypes[k]) for k, y in enumerate(rows) if y.size}
    unit = g.close_loop(loop, following, list(pieces.values()))
    return _finals(g, unit, carried) + [
        arrays.in_memory(g, g.stack(unit, pieces[k]), (count, *y.shape))
        if y.size
        else np.zeros((count, *y.shape), np.int64)
        for k, y in enumerate(rows)
    ]


def map_rows(
    g: Algebra, count: int, body: Callable[[Index], list[Array]], dtypes: Sequence[str]
) -> list[Array]:
    return _counted_loop(g, count, [], lambda i, _: body(i), dtypes)


def run_on_grid(g: Algebra, row: Any, grid: Grid, axes: Axes, args: Sequence[Array]) -> list[Array]:
    """A row in one loop per grid axis. The scheduler hoists what an axis does not reach."""
    if not grid:
        return run(g, row.program, args)
    if math.prod(grid) == 0:
        return [np.zeros(grid + s.shape, np.int64) for s in row.outputs]

    def body(i: Index) -> list[Array]:
        own = [arrays.row(g, x, i) if has[0] else x for x, has in zip(args, axes, strict=True)]
        return run_on_grid(g, row, grid[1:], tuple(has[1:] for has in axes), own)

    return map_rows(g, grid[0], body, [code_of(s.dtype) for s in row.outputs])


@lowers("kernel")
def _kernel(g: Algebra, eqn: Equation, *args: Array) -> list[Array]:
    """Loops are never shared as nodes are, so equal calls share their whole result."""
    row, grid, axes = eqn.params["row"], eqn.params["grid"], eqn.params["axes"]
    given = (x.buffer or x if isinstance(x, arrays.Lazy) else x.tobytes() for x in args)
    key = (row.key or row, grid, axes, g.enabled, *given)
    if key not in g.calls:
        g.calls[key] = run_on_grid(g, row, grid, axes, args)
    return list(g.calls[key])


@lowers("name")
def _name(g: Algebra, eqn: Equation, x: Array) -> Array:
    if eqn.params["name"] != UNREAD or eqn.out_types[0].dtype.kind not in "fi":
        return x
    return np.full(x.shape, g.unread(code_of(eqn.out_types[0].dtype)))


@lowers("scan")
def _scan(g: Algebra, eqn: Equation, *args: Array) -> list[Array]:
    p = eqn.params
    length, first_x = p["length"], p["num_consts"] + p["num_carry"]
    consts, initial, xs = args[: p["num_consts"]], args[p["num_consts"] : first_x], args[first_x:]
    row_types = eqn.out_types[len(initial) :]
    if length == 0:
        return [*initial, *(np.zeros(t.shape, np.int64) for t in row_types)]

    def place(i: Index) -> Index:
        return i * -1 + (length - 1) if p["reverse"] else i

    def body(i: Index, carried: list[Array]) -> list[Array]:
        return run(g, p["body"], [*consts, *carried, *(arrays.row(g, x, place(i)) for x in xs)])

    def in_order(y: Array) -> Array:
        if not p["reverse"] or y.size == 0:
            return y
        return arrays.Lazy(y.shape, lambda index: arrays.take(g, y, [place(index[0]), *index[1:]]))

    results = _counted_loop(g, length, initial, body, [code_of(t.dtype) for t in row_types])
    return results[: len(initial)] + [in_order(y) for y in results[len(initial) :]]


@contextlib.contextmanager
def _only_where(g: Algebra, condition: int) -> Iterator[None]:
    """Lanes that do not need this code run it too, but must not keep its loops going."""
    before = g.enabled
    g.enabled = g.both(before, condition)
    yield
    g.enabled = before


def _is_counter(g: Algebra, initial: Array) -> bool:
    return not initial.shape and type(g.value.get(int(arrays.dense(g, initial)))) is int


@lowers("while")
def _while(g: Algebra, eqn: Equation, *args: Array) -> list[Array]:
    """Lanes that have finished keep their values while the others go on."""
    p = eqn.params
    first_carried = p["cond_nconsts"] + p["body_nconsts"]
    consts, initial = args[p["cond_nconsts"] : first_carried], args[first_carried:]

    def test(values: Sequence[Array]) -> Ids:
        (going,) = run(g, p["cond_jaxpr"], [*args[: p["cond_nconsts"]], *values])
        return arrays.each(g.both, arrays.dense(g, going), g.enabled)

    def anywhere(going: Ids) -> int:
        result = g.false
        for i in going.ravel().tolist():
            result = g.either(result, i)
        return result

    start = test(initial)  # under vmap, one flag for each of the leading rows of every value
    if anywhere(start) == g.false:
        return list(initial)
    loop = g.open_loop(None)
    running = g.carry(loop, anywhere(start))
    flags, *carried = _carry(g, loop, [start, *initial])
    going = arrays.dense(g, flags) if start.ndim else np.array(running)
    # The body reads a counter that goes on in every lane, so that it can stay one scalar.
    counters = {k: _carry(g, loop, [x])[0] for k, x in enumerate(initial) if _is_counter(g, x)}
    with _only_where(g, running):
        seen = [counters.get(k, x) for k, x in enumerate(carried)]
        stepped = run(g, p["body_jaxpr"], [*consts, *seen])
        still = arrays.each(g.both, going, test(stepped))
    kept = [
        arrays.each(
            g.select,
            going.reshape(going.shape + (1,) * (len(old.shape) - going.ndim)),
            arrays.dense(g, new),
            old,
        )
        for new, old in zip(stepped, carried, strict=True)
    ]
    unit = g.close_loop(
        loop, [anywhere(still), *_flatten(g, [still, *kept, *(stepped[k] for k in counters)])], []
    )
    return _finals(g, unit, carried)


@lowers("cond")
def _cond(g: Algebra, eqn: Equation, which: Array, *args: Array) -> list[Array]:
    index = int(arrays.dense(g, which))
    dtypes = [BOOL if t.dtype.kind == "V" else code_of(t.dtype) for t in eqn.out_types]

    def choose(branches: Sequence[Program], first: int) -> list[Array]:
        if len(branches) == 1:
            return run(g, branches[0], args)
        later = g.nonzero(g.sub(index, g.like(index, first)))
        if later in g.value:
            return choose(branches[1:], first + 1) if g.value[later] else choose(branches[:1], 0)
        with _only_where(g, later):
            yes = choose(branches[1:], first + 1)
        with _only_where(g, g.invert(later)):
            no = choose(branches[:1], 0)
        return _merge(g, later, yes, no, dtypes)

    return choose(eqn.params["branches"], 0)


def _merge(
    g: Algebra, condition: int, yes: list[Array], no: list[Array], dtypes: Sequence[str]
) -> list[Array]:
    """Long results are computed on both sides and selected; the others are skipped if they can."""
    short = [k for k in range(len(yes)) if not arrays.needs_loop(yes[k], no[k])]
    sides = [[side[k] for k in short] for side in (yes, no)]
    chosen = g.branch(condition, _flatten(g, sides[0]), _flatten(g, sides[1]))
    merged = dict(zip(short, _unflatten(chosen, sides[0]), strict=True))
    return [
        merged[k] if k in merged else mapped(g, g.select, dtype, np.array(condition), yes[k], no[k])
        for k, dtype in enumerate(dtypes)
    ]


@lowers("platform_index")
def _platform_index(g: Algebra, eqn: Equation) -> Array:
    platforms = eqn.params["platforms"]
    chosen = next(k for k, names in enumerate(platforms) if names is None or "cpu" in names)
    return np.array(g.const(chosen, "i4"))
