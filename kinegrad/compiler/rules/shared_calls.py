"""Calls to a shared kernel, whose machine code is made once for all the kernels that use it.

The callee is specialised on the constants in its invariant arguments, such as a model's pinned
zeros, so it folds them as inlined code would. Its work on those arguments alone goes in a `frame`
node, which code motion hoists out of the caller's loops. An `invoke` node does the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kinegrad.compiler.frontend.row_function import RowFunction, coalesce, compress, expand
from kinegrad.compiler.hashing import content_hash
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, LazyArray
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BATCH_LOOP_BIT, BOOL, INDEX, dtype_code
from kinegrad.compiler.memo import memo
from kinegrad.compiler.rules.scalarize import scalarize

_MAX_JOINED = 256  # elements of a vector that travels in one buffer with the others of its dtype


class _Passed(NamedTuple):
    """Where the callee finds one argument."""

    position: int | None  # among the buffers, or None if it needs none
    offset: int = 0
    constants: tuple[tuple[int, float], ...] = ()  # flat indices, and the values there


@dataclass(frozen=True, eq=False)
class SharedCall:
    """All that the callee's graph depends on, apart from which buffers differ between lanes."""

    row: RowFunction
    arguments: tuple[_Passed, ...]
    mask: _Passed  # the active lanes
    buffers: tuple[tuple[str, int], ...]  # the dtype and size of each
    invariant: int  # the number of leading buffers that the frame reads

    @memo
    def digest(self) -> str:
        return content_hash(self.row.digest, repr((self.arguments, self.mask, self.buffers)))

    def callee(self, varying: Sequence[bool]) -> tuple[GraphBuilder, list[int]]:
        """The callee's graph, and the buffers of its results that are not empty."""
        g = GraphBuilder()
        buffers = [
            g.argument(k, dtype, size, varying[k], k >= self.invariant)
            for k, (dtype, size) in enumerate(self.buffers)
        ]

        def receive(passed: _Passed, shape: tuple[int, ...], dtype: str) -> Array:
            size, (position, offset, constants) = int(np.prod(shape)), passed
            if position is None:
                ids = np.full(size, g.undefined(dtype))
            elif not constants and g.size[buffers[position]] == size:
                return arrays.in_memory(g, buffers[position], shape)
            else:
                zero, indices = g.const(0, INDEX), offset + np.arange(size)
                ids = arrays.map_nodes(g.load, buffers[position], zero, indices)
            for k, value in constants:
                ids[k] = g.const(value, dtype)
            return ids.reshape(shape)

        g.active_mask = int(arrays.unroll(g, receive(self.mask, (), BOOL)))
        args = [
            receive(passed, spec.shape, dtype_code(spec.dtype))
            for passed, spec in zip(self.arguments, self.row.inputs, strict=True)
        ]
        results = zip(scalarize(g, self.row.program, args), self.row.outputs, strict=True)
        buffers = [arrays.buffer_of(g, y, dtype_code(s.dtype)) for y, s in results if s.size]
        return g, [_if_wanted(g, k, y) if g.op[y] == "final" else y for k, y in enumerate(buffers)]


def _if_wanted(g: GraphBuilder, position: int, result: int) -> int:
    """Put a result in a branch, so that callers which do not use it skip the work for it."""
    wanted = g.new_node("wanted", BOOL, (), position, BATCH_LOOP_BIT)
    return g.branch(wanted, [result], [g.fill(g.undefined(g.dtype[result]), g.size[result])])[0]


def run_row(g: GraphBuilder, row: RowFunction, args: Sequence[Array]) -> list[Array]:
    """Call a row function if it is shared, and otherwise inline it."""
    whole, used, needed = row.pruned_from or (row, [True] * len(row.outputs), [True] * len(args))
    if whole.invariant_inputs is not None:
        reads = whole.pruned((True,) * len(used))[1]
        # Results that need at most half of the arguments do little but pass them on: inline those.
        if 2 * sum(compress(needed, reads)) > sum(reads):
            zeros = [np.full(s.shape, g.const(0, dtype_code(s.dtype))) for s in whole.inputs]
            given = coalesce(expand(args, needed), zeros)
            read = expand(compress(given, reads), reads)
            return compress(_call(g, whole, read, whole.invariant_inputs), used)
    return scalarize(g, row.program, args)


def _call(
    g: GraphBuilder, row: RowFunction, args: Sequence[Array | None], invariant: int
) -> list[Array]:
    views: list[tuple[int, int]] = []  # a buffer, and an offset into it
    buffers: list[tuple[str, int]] = []
    passed = [_Passed(None)] * len(args) + [_Passed(None, constants=((0, True),))]
    joined: dict[str, list[tuple[int, list[int]]]] = {}

    def add(view: tuple[int, int], size: int) -> int:
        views.append(view)
        buffers.append((g.dtype[view[0]], size))
        return len(views) - 1

    present = [(k, x) for k, x in enumerate(args) if x is not None and x.size]
    for k, x in (item for item in present if item[0] < invariant):
        view, constants = _split_constants(g, x, dtype_code(row.inputs[k].dtype))
        passed[k] = _Passed(add(view, x.size) if view else None, 0, constants)
    frame_views = len(views)

    # A callee is specialised on which buffers vary between lanes. Small arguments share a buffer,
    # so that callers which differ only in which of those vary can share the callee.
    for k, x in (item for item in present if item[0] >= invariant):
        dtype = dtype_code(row.inputs[k].dtype)
        if len(x.shape) > 1 or x.size > _MAX_JOINED:
            passed[k] = _Passed(add((arrays.buffer_of(g, x, dtype), 0), x.size))
        else:
            joined.setdefault(dtype, []).append((k, arrays.unroll(g, x).ravel().tolist()))
    if g.active_mask != g.true:
        joined.setdefault(BOOL, []).append((len(args), [g.active_mask]))
    for dtype, parts in joined.items():
        items: list[int] = []
        for k, ids in parts:
            passed[k] = _Passed(len(views), len(items))
            items += ids
        add((g.pack(items, dtype), 0), len(items))

    call = SharedCall(row, tuple(passed[:-1]), passed[-1], tuple(buffers), frame_views)
    types = [(dtype_code(s.dtype), s.size) for s in row.outputs if s.size]
    fields = iter(g.invoke(call, views, frame_views, types))
    return [
        arrays.in_memory(g, next(fields), s.shape) if s.size else arrays.empty(s.shape)
        for s in row.outputs
    ]


def _split_constants(
    g: GraphBuilder, x: Array, dtype: str
) -> tuple[tuple[int, int] | None, tuple[tuple[int, float], ...]]:
    """A view that holds the elements of `x` that are not constant, and those that are."""
    if isinstance(x, LazyArray) and (x.buffer is not None or arrays.is_long(x)):
        return (arrays.buffer_of(g, x, dtype), 0), ()
    ids = arrays.unroll(g, x).ravel().tolist()
    constants = tuple((k, g.value[i]) for k, i in enumerate(ids) if i in g.value)
    sources = {
        (g.args[i][0], g.attr[i] - k) if g.is_fixed_load(i) else None
        for k, i in enumerate(ids)
        if i not in g.value
    }
    if not sources:
        return None, constants
    if len(sources) == 1 and (view := sources.pop()) and view[1] >= 0:
        return view, constants
    return (g.pack([g.undefined(dtype) if i in g.value else i for i in ids], dtype), 0), constants
