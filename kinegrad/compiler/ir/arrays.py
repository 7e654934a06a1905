"""Arrays of graph nodes, which are the values that the scalarisation rules work on.

A small array is unrolled: it is a NumPy array of node ids, so its zeros and constants are visible.
A long one, such as a trajectory, is a `LazyArray`: a function from indices to nodes, which loops
read piece by piece.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, INDEX, dtype_code
from kinegrad.compiler.memo import memo

LONG = 1024  # lazy arrays with more elements than this are handled by loops
_MAX_EAGER_SELECTION = 64  # elements
_FEW_CONSTANTS = 32  # elements, which are not worth a search for repeats
MAX_UNROLLED = 1 << 17  # elements
_ELEMENTS_PER_ITERATION = 32  # elements that one iteration of such a loop handles
_MAX_INDEX = 1 << 30  # indices saturate here, beyond any buffer but within 32 bits
_FLOAT0 = np.dtype([("float0", "V")])

Ids = np.ndarray
Shape = tuple[int, ...]


def empty(shape: Shape) -> Ids:
    """An array with no elements. One length in `shape` must be zero."""
    return np.zeros(shape, np.int64)


def unbroadcast(x: Ids) -> Ids:
    """Undo broadcasting, so that repeated elements are handled once."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.strides)]


def map_nodes(f: Callable[..., int], *arrays: Any) -> Ids:
    """Apply `f` to the elements of arrays that broadcast together."""
    operands, shape = [*map(np.asarray, arrays)], ()
    for x in operands:
        if x.ndim:
            if (shape and x.shape != shape) or 0 in x.strides:
                return _map_broadcast(f, operands)
            shape = x.shape
    if not shape:
        return np.array(f(*[x.item() for x in operands]), np.int64)
    flat = [x.ravel().tolist() if x.ndim else itertools.repeat(x.item()) for x in operands]
    return np.fromiter(map(f, *flat), np.int64, math.prod(shape)).reshape(shape)


def _map_broadcast(f: Callable[..., int], operands: list[Ids]) -> Ids:
    shape, distinct = np.broadcast(*operands).shape, [*map(unbroadcast, operands)]
    result = np.empty(np.broadcast(*distinct).shape, np.int64)
    flat = [np.full(result.shape, x, x.dtype).ravel().tolist() for x in distinct]
    result.flat[:] = [*map(f, *flat)]
    return result if result.shape == shape else np.broadcast_to(result, shape)


class DynamicIndex:
    """Indices known only at run time: `ids` plus a fixed `offset`. They mix with NumPy integers."""

    __array_ufunc__ = None

    def __init__(self, g: GraphBuilder, ids: Any, offset: Any = 0) -> None:
        self.g, self.ids, self.offset = g, np.asarray(ids), np.asarray(offset)

    def __add__(self, other: Index) -> DynamicIndex:
        if isinstance(other, DynamicIndex):
            ids = map_nodes(self.g.add, self.ids, other.ids)
            return DynamicIndex(self.g, ids, self.offset + other.offset)
        return DynamicIndex(self.g, self.ids, self.offset + other)

    __radd__ = __add__

    def __mul__(self, factor: int) -> DynamicIndex:
        ids = map_nodes(self.g.mul, self.ids, self.g.const(factor, INDEX))
        return DynamicIndex(self.g, ids, self.offset * factor)

    def __floordiv__(self, divisor: int) -> DynamicIndex:
        ids = map_nodes(self.g.div, index_nodes(self.g, self), self.g.const(divisor, INDEX))
        return DynamicIndex(self.g, ids)


Index = Any  # an int, a NumPy array of them, or a `DynamicIndex`


def index_nodes(g: GraphBuilder, index: Index) -> Ids:
    if isinstance(index, DynamicIndex):
        return map_nodes(g.add, index.ids, index_nodes(g, index.offset))
    return map_nodes(lambda x: g.const(x, INDEX), index)


def as_index(g: GraphBuilder, ids: Ids) -> Index:
    """Integer nodes as indices. Huge ones saturate, at values that are still out of bounds."""
    if all(i in g.value for i in ids.ravel().tolist()):
        return map_nodes(lambda i: max(min(g.value[i], _MAX_INDEX), -_MAX_INDEX), ids)

    def narrow(i: int) -> int:
        if int(g.dtype[i][1]) < 4 or max(map(abs, _interval(g, i))) <= _MAX_INDEX:
            return g.convert(i, INDEX)
        saturated = g.minimum(i, g.const_like(i, _MAX_INDEX))
        if g.dtype[i][0] == "i":
            saturated = g.maximum(saturated, g.const_like(i, -_MAX_INDEX))
        if g.dtype[i] == INDEX:
            g.unsaturated[saturated] = i
        return g.convert(saturated, INDEX)

    return DynamicIndex(g, map_nodes(narrow, ids))


def clip(g: GraphBuilder, index: Index, highest: int) -> Index:
    if not isinstance(index, DynamicIndex):
        return np.clip(index, 0, highest)
    if highest == 0:
        return np.zeros(np.broadcast_shapes(index.ids.shape, index.offset.shape), int)

    def clipped(i: int) -> int:
        i = g.unsaturated.get(i, i)
        low, high = _interval(g, i)
        i = g.maximum(i, g.const(0, INDEX)) if low < 0 else i
        return g.minimum(i, g.const(highest, INDEX)) if high > highest else i

    return DynamicIndex(g, map_nodes(clipped, index_nodes(g, index)))


def _interval(g: GraphBuilder, i: int) -> tuple[float, float]:
    """Bounds on an integer that counts a loop or comes from a table of constants."""
    if g.op[i] == "index" and g.attr[i].count is not None:
        return 0, g.attr[i].count - 1
    if g.op[i] == "load" and g.op[g.args[i][0]] == "table":
        values = np.frombuffer(g.attr[g.args[i][0]], g.dtype[i])
        return int(values.min()), int(values.max())
    return -math.inf, math.inf


def is_in_bounds(g: GraphBuilder, index: Index, highest: int) -> Ids:
    """Nodes that say whether `0 <= index <= highest`."""
    if not isinstance(index, DynamicIndex):
        return np.where((index >= 0) & (index <= highest), g.true, g.false)

    def is_within(i: int) -> int:
        i = g.unsaturated.get(i, i)
        low, high = _interval(g, i)
        above = g.apply("le", g.const(0, INDEX), i) if low < 0 else g.true
        return g.and_(
            above, g.apply("le", i, g.const(highest, INDEX)) if high > highest else g.true
        )

    return map_nodes(is_within, index_nodes(g, index))


def ravel(index: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of a multi-index."""
    flat: Index = 0
    for k, i in enumerate(index):
        flat = flat + i * math.prod(shape[k + 1 :])
    return flat


def broadcast_index(index: Sequence[Index], shape: Shape) -> list[Index]:
    """The index into an array of `shape`, given an index into its broadcast. Scalars give []."""
    return [0 if n == 1 else i for n, i in zip(shape, index, strict=False)]


def all_indices(shape: Shape) -> list[Index]:
    return list(_index_grids(tuple(shape)))


@functools.lru_cache(256)
def _index_grids(shape: Shape) -> tuple[np.ndarray, ...]:
    return np.indices(shape, sparse=True)


@dataclass(frozen=True)
class LazyArray:
    """An array whose nodes are made on demand, by `at(index)`."""

    shape: Shape
    at: Callable[[Sequence[Index]], Ids]  # indices must be in range
    buffer: int | None = None  # the node that holds this array in row-major order, if any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @memo
    def elements(self) -> Ids:
        ids = np.asarray(self.at(all_indices(self.shape)))
        return ids if ids.shape == self.shape else np.broadcast_to(ids, self.shape)


class ResidentArray(LazyArray):
    """A whole buffer that the source has asked not to unroll."""


Array = Ids | LazyArray


def is_long(x: Array) -> bool:
    return isinstance(x, LazyArray) and x.size > LONG


def in_memory(g: GraphBuilder, buffer: int, shape: Shape) -> LazyArray:
    def at(index: Sequence[Index]) -> Ids:
        flat = ravel(index, shape)
        if isinstance(flat, DynamicIndex):
            return map_nodes(g.load, buffer, flat.ids, flat.offset)
        return map_nodes(g.load, buffer, g.const(0, INDEX), flat)

    return LazyArray(shape, at, buffer)


def constant(g: GraphBuilder, values: Any) -> Array:
    if values.dtype == _FLOAT0:  # the tangent of an integer
        return np.full(values.shape, g.false)
    dtype = dtype_code(values.dtype)
    if values.size > (LONG if values.ndim == 1 and dtype != BOOL else MAX_UNROLLED):
        return in_memory(g, g.table(values, dtype), values.shape)
    if values.ndim == 0:
        return np.array(g.const(values.item(), dtype))
    if 0 < values.size <= _FEW_CONSTANTS:
        return np.array([g.const(x, dtype) for x in values.ravel().tolist()]).reshape(values.shape)
    distinct, inverse = np.unique(values, return_inverse=True)
    return map_nodes(lambda x: g.const(x, dtype), distinct)[inverse].reshape(values.shape)


def take(g: GraphBuilder, x: Array, index: Sequence[Index]) -> Ids:
    """The elements of `x` at indices that broadcast together and are in range."""
    if isinstance(x, LazyArray):
        return x.at(index)
    dynamic_axes = tuple(k for k, i in enumerate(index) if isinstance(i, DynamicIndex))
    if not dynamic_axes:
        return np.asarray(x[tuple(index)])
    if x.ndim == 1 and all(i == g.const(k, INDEX) for k, i in enumerate(x.tolist())):
        return index_nodes(g, index[0])  # an `arange`
    x = unbroadcast(x)
    index = broadcast_index(index, x.shape)
    static_index = tuple(0 if k in dynamic_axes else i for k, i in enumerate(index))
    # An element that is the same node for all run-time indices needs no load, so zeros stay known.
    lowest, highest = x.min(dynamic_axes, keepdims=True), x.max(dynamic_axes, keepdims=True)
    invariant = (lowest == highest)[static_index]
    if np.all(invariant):
        return np.asarray(x[static_index])
    buffer = g.pack(x.ravel().tolist(), g.dtype[x.flat[0]])
    return np.where(invariant, x[static_index], in_memory(g, buffer, x.shape).at(index))


def unroll(g: GraphBuilder, x: Array) -> Ids:
    """Make a node for every element of `x`."""
    if not isinstance(x, LazyArray):
        return x
    if x.size > MAX_UNROLLED:
        raise NotCompilableError(f"it needs all {x.size:,} elements of an array at once")
    return x.elements if x.size else empty(x.shape)


def view(
    g: GraphBuilder, shape: Shape, at: Callable[[Sequence[Index]], Ids], *sources: Array
) -> Array:
    """The array whose elements `at` reads from `sources`. It is lazy if they need a loop."""
    result = LazyArray(shape, at)
    return result if result.size > LONG and needs_loop(*sources) else unroll(g, result)


def selection(
    g: GraphBuilder, shape: Shape, at: Callable[[Sequence[Index]], Ids], *sources: Array
) -> Array:
    """A `view` that computes nothing. A loop reads it from the first source's memory, uncopied."""
    if isinstance(sources[0], LazyArray) and math.prod(shape) > _MAX_EAGER_SELECTION:
        return LazyArray(shape, at)
    return view(g, shape, at, *sources)


def needs_loop(*arrays: Array) -> bool:
    """Whether some array is long, and no large one is unrolled: a loop would hide its zeros."""
    return any(map(is_long, arrays)) and all(
        isinstance(x, LazyArray) or unbroadcast(x).size <= LONG for x in arrays
    )


def row(g: GraphBuilder, x: Array, i: Index) -> Array:
    """`x[i]`."""
    return view(g, x.shape[1:], lambda index: take(g, x, [i, *index]), x)


def buffer_of(g: GraphBuilder, x: Array, dtype: str) -> int:
    """A buffer that holds `x`, which is not empty. A long array is written by a loop."""
    if isinstance(x, LazyArray):
        if x.buffer is not None:
            return x.buffer
        should_unroll = x.size <= _ELEMENTS_PER_ITERATION
    else:
        should_unroll = x.size <= _ELEMENTS_PER_ITERATION or unbroadcast(x).shape[0] == x.shape[0]
    if should_unroll:
        return g.pack(unroll(g, x).ravel().tolist(), dtype)
    loop = g.open_loop(x.shape[0])
    row_buffer = buffer_of(g, row(g, x, DynamicIndex(g, loop.index)), dtype)
    return g.stack(g.close_loop(loop, [], [row_buffer]), row_buffer)


def writable_buffer(g: GraphBuilder, x: Array, dtype: str) -> int:
    """`buffer_of`, for a buffer that is only copied or updated, so that a constant needs none."""
    if isinstance(x, LazyArray) or x.flat[0] not in g.value or np.ptp(unbroadcast(x)):
        return buffer_of(g, x, dtype)
    return g.fill(int(x.flat[0]), x.size)


def is_writable(g: GraphBuilder, x: Array) -> bool:
    """Whether `x` is a whole buffer that a loop carries, or that has been updated."""
    if not isinstance(x, LazyArray) or x.buffer is None:
        return False
    return g.op[x.buffer] in ("carry", "final", "choice", "update")


def write(
    g: GraphBuilder, buffer: int, offsets: Index, values: Ids, condition: int, adds: bool = False
) -> int:
    """`buffer` with `values` put at, or added to, these `offsets`, which share any run-time part.

    Only active lanes write, so that a branch or a loop need not restore the others afterwards.
    """
    condition, index = g.and_(condition, g.active_mask), g.const(0, INDEX)
    if condition == g.false:
        return buffer
    if isinstance(offsets, DynamicIndex):
        index, offsets = int(offsets.ids.flat[0]), offsets.offset
    fixed = np.broadcast_to(offsets, values.shape).ravel().tolist()
    window = zip(fixed, values.ravel().tolist(), strict=True)
    changes = {offset: i for offset, i in window if not adds or g.value.get(i) != 0}
    return g.update(buffer, index, changes, condition, adds)


def materialize(
    g: GraphBuilder, shape: Shape, dtype: str, at: Callable[[Sequence[Index]], Ids]
) -> LazyArray:
    """Compute every element once, in a loop, and keep the result in a buffer."""
    return in_memory(g, buffer_of(g, LazyArray(shape, at), dtype), shape)
