"""Arrays of graph nodes.

A small array is a NumPy array of node ids, so its zeros and constants are visible. A long one,
such as a trajectory, is `Lazy`: a function from indices to nodes, which loops read piece by piece.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.graph import BOOL, INDEX, code_of
from kinegrad.compiler.program import NotCompilableError

LONG = 1024  # lazy arrays with more elements than this are handled by loops
MAX_UNROLLED = 1 << 17
_LOOP_BODY = 32  # elements that one iteration of such a loop handles

Ids = np.ndarray
Shape = tuple[int, ...]


def collapse(x: Ids) -> Ids:
    """Undo broadcasting, so that repeated elements are handled once."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.strides)]


def each(f: Callable[..., int], *arrays: Any) -> Ids:
    """Apply `f` to the elements of arrays that broadcast together."""
    given = [np.asarray(x) for x in arrays]
    shape = given[0].shape
    if any(x.shape != shape or 0 in x.strides for x in given):
        shape = np.broadcast_shapes(*(x.shape for x in given))
        given = list(np.broadcast_arrays(*map(collapse, given)))
    flat = map(f, *(x.ravel().tolist() for x in given))
    result = np.fromiter(flat, np.int64, given[0].size).reshape(given[0].shape)
    return result if result.shape == shape else np.broadcast_to(result, shape)


class Dynamic:
    """Indices known only at run time: `ids` plus a fixed `offset`. They mix with NumPy integers."""

    __array_ufunc__ = None

    def __init__(self, g: Algebra, ids: Any, offset: Any = 0) -> None:
        self.g, self.ids, self.offset = g, np.asarray(ids), np.asarray(offset)

    def __add__(self, other: Index) -> Dynamic:
        if isinstance(other, Dynamic):
            ids = each(self.g.add, self.ids, other.ids)
            return Dynamic(self.g, ids, self.offset + other.offset)
        return Dynamic(self.g, self.ids, self.offset + other)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Dynamic:
        ids = each(self.g.mul, self.ids, self.g.const(factor, INDEX))
        return Dynamic(self.g, ids, self.offset * factor)

    def __floordiv__(self, divisor: int) -> Dynamic:
        ids = each(self.g.div, index_nodes(self.g, self), self.g.const(divisor, INDEX))
        return Dynamic(self.g, ids)


Index = Any  # an int, a NumPy array of them, or Dynamic


def index_nodes(g: Algebra, index: Index) -> Ids:
    if isinstance(index, Dynamic):
        return each(g.add, index.ids, index_nodes(g, index.offset))
    return each(lambda x: g.const(x, INDEX), index)


def as_index(g: Algebra, ids: Ids) -> Index:
    """Integer nodes as indices. Huge ones are cut down, to values that are still out of range."""
    if all(i in g.value for i in ids.ravel().tolist()):
        return each(lambda i: max(min(g.value[i], 1 << 30), -(1 << 30)), ids)

    def narrow(i: int) -> int:
        if g.op[i] != "index" and int(g.dtype[i][1]) >= 4 and not _surely_within(g, i, 1 << 30):
            i = g.minimum(i, g.like(i, 1 << 30))
            i = g.maximum(i, g.like(i, -(1 << 30))) if g.dtype[i][0] == "i" else i
        return g.convert(i, INDEX)

    return Dynamic(g, each(narrow, ids))


def clip(g: Algebra, index: Index, highest: int) -> Index:
    if not isinstance(index, Dynamic):
        return np.clip(index, 0, highest)
    if highest == 0:
        return np.zeros(np.broadcast_shapes(index.ids.shape, index.offset.shape), int)
    low, high = g.const(0, INDEX), g.const(highest, INDEX)

    def clipped(i: int) -> int:
        return i if _surely_within(g, i, highest) else g.minimum(g.maximum(i, low), high)

    return Dynamic(g, each(clipped, index_nodes(g, index)))


def _surely_within(g: Algebra, i: int, highest: int) -> bool:
    """Whether an index comes from a table of constants that are all in range."""
    if g.op[i] != "load" or g.op[g.args[i][0]] != "table":
        return False
    values = np.frombuffer(g.attr[g.args[i][0]], g.dtype[i])
    return bool(values.min() >= 0 and values.max() <= highest)


def within(g: Algebra, index: Index, highest: int) -> Ids:
    """Nodes that say whether `0 <= index <= highest`."""
    if not isinstance(index, Dynamic):
        return np.where((index >= 0) & (index <= highest), g.true, g.false)
    low, high = g.const(0, INDEX), g.const(highest, INDEX)
    return each(
        lambda i: g.both(g.apply("le", low, i), g.apply("le", i, high)), index_nodes(g, index)
    )


def ravel(index: Sequence[Index], shape: Shape) -> Index:
    flat: Index = 0
    for k, i in enumerate(index):
        flat = flat + i * math.prod(shape[k + 1 :])
    return flat


def positions(shape: Shape) -> list[Index]:
    return list(np.indices(shape, sparse=True))


@dataclass(frozen=True)
class Lazy:
    shape: Shape
    at: Callable[[Sequence[Index]], Ids]  # indices must be in range
    buffer: int | None = None  # the node that holds this array in row-major order, if any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Array = Ids | Lazy


def is_long(x: Array) -> bool:
    return isinstance(x, Lazy) and x.size > LONG


def in_memory(g: Algebra, buffer: int, shape: Shape) -> Lazy:
    def at(index: Sequence[Index]) -> Ids:
        flat = ravel(index, shape)
        if isinstance(flat, Dynamic):
            return each(g.load, buffer, flat.ids, flat.offset)
        return each(g.load, buffer, g.const(0, INDEX), flat)

    return Lazy(shape, at, buffer)


def constant(g: Algebra, values: Any) -> Array:
    if values.dtype == np.dtype([("float0", "V")]):  # the tangent of an integer
        return np.full(values.shape, g.false)
    dtype = code_of(values.dtype)
    if values.size > (LONG if values.ndim == 1 and dtype != BOOL else MAX_UNROLLED):
        return in_memory(g, g.table(values, dtype), values.shape)
    if values.ndim == 0:
        return np.array(g.const(values.item(), dtype))
    distinct, places = np.unique(values, return_inverse=True)
    return each(lambda x: g.const(x, dtype), distinct)[places].reshape(values.shape)


def take(g: Algebra, x: Array, index: Sequence[Index]) -> Ids:
    """The elements of `x` at indices that broadcast together and are in range."""
    if isinstance(x, Lazy):
        return x.at(index)
    moving = tuple(k for k, i in enumerate(index) if isinstance(i, Dynamic))
    if not moving:
        return np.asarray(x[tuple(index)])
    if x.ndim == 1 and all(i == g.const(k, INDEX) for k, i in enumerate(x.tolist())):
        return index_nodes(g, index[0])  # an `arange`
    x = collapse(x)
    index = [0 if length == 1 else i for length, i in zip(x.shape, index, strict=True)]
    fixed = tuple(0 if k in moving else i for k, i in enumerate(index))
    # An element that is the same wherever the run-time indices point keeps its structure.
    steady = (x.min(moving, keepdims=True) == x.max(moving, keepdims=True))[fixed]
    if np.all(steady):
        return np.asarray(x[fixed])
    buffer = g.pack(x.ravel().tolist(), g.dtype[x.flat[0]])
    return np.where(steady, x[fixed], in_memory(g, buffer, x.shape).at(index))


def dense(g: Algebra, x: Array) -> Ids:
    if not isinstance(x, Lazy):
        return x
    if x.size > MAX_UNROLLED:
        raise NotCompilableError(f"it needs all {x.size:,} elements of an array at once")
    if x.size == 0:
        return np.zeros(x.shape, np.int64)
    ids = np.asarray(x.at(positions(x.shape)))
    return ids if ids.shape == x.shape else np.broadcast_to(ids, x.shape)


def view(g: Algebra, shape: Shape, at: Callable[[Sequence[Index]], Ids], *sources: Array) -> Array:
    """The array whose elements `at` picks from `sources`: lazy if that saves unrolling."""
    result = Lazy(shape, at)
    return result if result.size > LONG and needs_loop(*sources) else dense(g, result)


def needs_loop(*arrays: Array) -> bool:
    """Whether some array is long, and none has a large structure that a loop would lose."""
    return any(map(is_long, arrays)) and all(
        isinstance(x, Lazy) or collapse(x).size <= LONG for x in arrays
    )


def row(g: Algebra, x: Array, i: Index) -> Array:
    """`x[i]`."""
    return view(g, x.shape[1:], lambda index: take(g, x, [i, *index]), x)


def buffer_of(g: Algebra, x: Array, dtype: str) -> int:
    """A buffer that holds `x`, which is not empty. A long array is written by a loop."""
    if isinstance(x, Lazy):
        if x.buffer is not None:
            return x.buffer
        unroll = x.size <= _LOOP_BODY
    else:
        unroll = x.size <= _LOOP_BODY or collapse(x).shape[0] == x.shape[0]
    if unroll:
        return g.pack(dense(g, x).ravel().tolist(), dtype)
    loop = g.open_loop(x.shape[0])
    piece = buffer_of(g, row(g, x, Dynamic(g, loop.index)), dtype)
    return g.stack(g.close_loop(loop, [], [piece]), piece)


def tabulate(g: Algebra, shape: Shape, dtype: str, at: Callable[[Sequence[Index]], Ids]) -> Lazy:
    """Compute every element once, in a loop."""
    return in_memory(g, buffer_of(g, Lazy(shape, at), dtype), shape)
