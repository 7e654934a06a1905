"""Looped products, which read their factors, and what they are added to, where those lie."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kinegrad.compiler import arrays
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Lazy
from kinegrad.compiler.graph import INDEX, Graph

_LARGEST_VIEW = 1 << 14  # elements. Recognising a view makes a node for each.


class View(NamedTuple):
    """Element (i, j) of a matrix lies at `start + offset + i * row + j * column` in `buffer`."""

    buffer: int
    start: int  # a node
    offset: int
    row: int
    column: int


def _same_in_all_lanes(g: Algebra, index: int) -> bool:
    if g.op[index] in ("add", "sub", "mul", "neg"):
        return all(_same_in_all_lanes(g, i) for i in g.args[index])
    return g.op[index] in ("const", "index")


def view_of(g: Algebra, x: Array) -> View | None:
    """Where a matrix lies, if it is a slice or a transpose of something in memory."""
    if isinstance(x, Lazy) and x.buffer is not None:
        return View(x.buffer, g.const(0, INDEX), 0, x.shape[1], 1)
    if not 0 < x.size <= _LARGEST_VIEW:
        return None
    first = int(arrays.take(g, x, [0, 0]))
    if g.op[first] != "load" or not _same_in_all_lanes(g, g.args[first][1]):
        return None
    items = arrays.dense(g, x).ravel().tolist()
    if any(g.op[i] != "load" or g.args[i] != g.args[first] for i in items):
        return None
    places = np.reshape([g.attr[i] for i in items], x.shape) - g.attr[first]
    row = int(places[1, 0]) if x.shape[0] > 1 else 0
    column = int(places[0, 1]) if x.shape[1] > 1 else 1
    if not np.array_equal(places, np.tensordot((row, column), np.indices(x.shape), 1)):
        return None
    return View(g.args[first][0], g.args[first][1], int(g.attr[first]), row, column)


def _node(g: Algebra, sizes: tuple[int, int, int], views: list[View]) -> int:
    args = tuple(i for view in views for i in view[:2])
    attr = (sizes, tuple(view[2:] for view in views))
    return g.buffer("matmul", g.dtype[args[0]], args, attr, sizes[0] * sizes[2])


def views_of(g: Graph, product: int) -> list[View]:
    """The two factors of a `matmul` node, and then what it is added to, if anything."""
    args, places = g.args[product], g.attr[product][1]
    return [View(args[2 * k], args[2 * k + 1], *place) for k, place in enumerate(places)]


def looped(g: Algebra, a: Array, b: Array, dtype: str) -> Lazy:
    """`a @ b`. The rows of `b` are loaded as vectors, so it is copied unless they are whole."""

    def copied(x: Array) -> View:
        return View(arrays.buffer_of(g, x, dtype), g.const(0, INDEX), 0, x.shape[1], 1)

    (m, k), n = a.shape, b.shape[1]
    left, right = view_of(g, a) or copied(a), view_of(g, b)
    right = right if right and right.column == 1 else copied(b)
    return arrays.in_memory(g, _node(g, (m, k, n), [left, right]), (m, n))


def accumulated(g: Algebra, x: Array, y: Array) -> Lazy | None:
    """`x + y` as one node, if one is a looped product and the other lies in memory in rows."""
    for found, other in ((y, x), (x, y)):
        product = found.buffer if isinstance(found, Lazy) else None
        if product is None or g.op[product] != "matmul":
            continue
        sizes, views = g.attr[product][0], views_of(g, product)
        if len(views) > 2 or not found.shape == other.shape == sizes[::2]:
            continue
        added = view_of(g, other)
        if added is None or added.column != 1:
            continue
        # A product must not be drawn into a loop that it could run outside of.
        if not (g.loops[added.buffer] | g.loops[added.start]) & ~g.loops[product]:
            return arrays.in_memory(g, _node(g, sizes, [*views, added]), found.shape)
    return None
