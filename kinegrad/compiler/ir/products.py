"""`matmul` nodes: dense products that stay loops, and read their operands in place."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, LazyArray
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import INDEX, Graph

_MAX_VIEW_SIZE = 1 << 14  # elements, since recognising a view makes a node for each


class StridedView(NamedTuple):
    """A matrix in `buffer`.

    Element (i, j) is at `start + offset + i * row_stride + j * column_stride`.
    """

    buffer: int
    start: int  # a node
    offset: int
    row_stride: int
    column_stride: int


def _row_major(g: GraphBuilder, buffer: int, columns: int) -> StridedView:
    return StridedView(buffer, g.const(0, INDEX), 0, columns, 1)


def _is_uniform(g: GraphBuilder, index: int) -> bool:
    if g.op[index] in ("add", "sub", "mul", "neg"):
        return all(_is_uniform(g, i) for i in g.args[index])
    if g.op[index] == "load":
        return g.op[g.args[index][0]] == "table" and _is_uniform(g, g.args[index][1])
    return g.op[index] in ("const", "index")


def view_of(g: GraphBuilder, x: Array) -> StridedView | None:
    """A strided view of a matrix, if it is a slice or a transpose of a buffer."""
    if isinstance(x, LazyArray) and x.buffer is not None:
        return _row_major(g, x.buffer, x.shape[1])
    if not 0 < x.size <= _MAX_VIEW_SIZE:
        return None
    first = int(arrays.take(g, x, [0, 0]))
    if g.op[first] != "load" or not _is_uniform(g, g.args[first][1]):
        return None
    items = arrays.unroll(g, x).ravel().tolist()
    if any(g.op[i] != "load" or g.args[i] != g.args[first] for i in items):
        return None
    offsets = np.reshape([g.attr[i] for i in items], x.shape) - g.attr[first]
    row_stride = int(offsets[1, 0]) if x.shape[0] > 1 else 0
    column_stride = int(offsets[0, 1]) if x.shape[1] > 1 else 1
    if not np.array_equal(
        offsets, np.tensordot((row_stride, column_stride), np.indices(x.shape), 1)
    ):
        return None
    return StridedView(
        g.args[first][0], g.args[first][1], int(g.attr[first]), row_stride, column_stride
    )


def _node(g: GraphBuilder, sizes: tuple[int, int, int], views: list[StridedView]) -> int:
    args = tuple(i for view in views for i in view[:2])
    attr = (sizes, tuple(view[2:] for view in views))
    return g.buffer("matmul", g.dtype[args[0]], args, attr, sizes[0] * sizes[2])


def views_of(g: Graph, product: int) -> list[StridedView]:
    """The two factors of a `matmul` node, and then its addend, if it has one."""
    args, layouts = g.args[product], g.attr[product][1]
    return [StridedView(args[2 * k], args[2 * k + 1], *layout) for k, layout in enumerate(layouts)]


def looped_product(g: GraphBuilder, a: Array, b: Array, dtype: str) -> LazyArray:
    """`a @ b`. Rows of `b` are loaded as vectors, so it is copied unless they are contiguous."""

    def copied(x: Array) -> StridedView:
        return _row_major(g, arrays.buffer_of(g, x, dtype), x.shape[1])

    (m, k), n = a.shape, b.shape[1]
    left, right = view_of(g, a) or copied(a), view_of(g, b)
    right = right if right and right.column_stride == 1 else copied(b)
    return arrays.in_memory(g, _node(g, (m, k, n), [left, right]), (m, n))


def fuse_addition(g: GraphBuilder, x: Array, y: Array) -> LazyArray | None:
    """`x + y` as one node, if one is a `matmul` and the other has contiguous rows in memory."""
    for candidate, other in ((y, x), (x, y)):
        product = candidate.buffer if isinstance(candidate, LazyArray) else None
        if product is None or g.op[product] != "matmul":
            continue
        sizes, views = g.attr[product][0], views_of(g, product)
        if len(views) > 2 or not candidate.shape == other.shape == sizes[::2]:
            continue
        addend = view_of(g, other)
        if addend is None or addend.column_stride != 1:
            continue
        # Fusing must not pull a loop-invariant product into the addend's loop.
        if not (g.loop_mask[addend.buffer] | g.loop_mask[addend.start]) & ~g.loop_mask[product]:
            return arrays.in_memory(g, _node(g, sizes, [*views, addend]), candidate.shape)
    return None
