"""Buffers, and strided views of them as in NumPy, which slice and broadcast without copying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kinegrad.compiler.ir.arrays import Shape


@dataclass(eq=False)
class Buffer:
    """Memory for `size` elements. It lies in the arena, unless it has a `port` or `contents`."""

    number: int
    stored: str  # the dtype of an element in memory, which may be wider than its value's
    size: int
    port: int | None = None  # its place among the program's arguments and results
    contents: bytes | None = None  # of a constant
    is_read_only: bool = False

    @property
    def width(self) -> int:
        return int(self.stored[1])


class ArrayView(NamedTuple):
    """An array whose element at index i is that of `buffer` at `offset + i @ strides + shift[i]`.

    Only the operands of a step have a `shift`: an array of offsets that are known at run time.
    """

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    shift: ArrayView | None = None

    @staticmethod
    def of(buffer: Buffer, dtype: str, shape: Shape) -> ArrayView:
        """All of a buffer, in row-major order."""
        return ArrayView(buffer, dtype, shape, _row_major(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        return self.shift is None and all(n == 1 or a == b for n, a, b in pairs)

    @property
    def is_whole(self) -> bool:
        return self.size == self.buffer.size and self.is_contiguous

    def constant(self) -> int | None:
        """The value of an integer scalar, if it is known at compile time."""
        data, width = self.buffer.contents, self.buffer.width
        if data is None:
            return None
        element = data[self.offset * width : (self.offset + 1) * width]
        return int.from_bytes(element, "little", signed=self.buffer.stored[0] == "i")

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> ArrayView:
        return ArrayView(self.buffer, self.dtype, (*shape,), (*strides,), self.offset + skip)

    def transpose(self, *order: int) -> ArrayView:
        return self.with_axes([self.shape[k] for k in order], [self.strides[k] for k in order])

    def spread(self, shape: Shape, axes: Sequence[int]) -> ArrayView:
        """Broadcast to `shape`, of which this array's own axes become `axes`."""
        strides = [0] * len(shape)
        for axis, n, stride in zip(axes, self.shape, self.strides, strict=True):
            strides[axis] = stride if n > 1 else 0
        return self.with_axes(shape, strides)

    def broadcast(self, shape: Shape) -> ArrayView:
        """Broadcast a scalar, or an array that has the rank of `shape`."""
        return self if self.shape == shape else self.spread(shape, range(len(self.shape)))

    def window(
        self, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None
    ) -> ArrayView:
        skip = sum(int(start) * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = [a * b for a, b in zip(self.strides, steps or [1] * len(shape), strict=True)]
        return self.with_axes(shape, strides, skip)

    def along(self, axis: int, start: int, count: int) -> ArrayView:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self.with_axes(shape, self.strides, start * self.strides[axis])

    def without(self, axis: int) -> ArrayView:
        """The first slice along an axis."""
        return self.transpose(*(k for k in range(len(self.shape)) if k != axis))

    def can_reshape(self, shape: Shape) -> bool:
        """Whether `reshape` needs no copy."""
        same_axes = [n for n in shape if n != 1] == [n for n in self.shape if n != 1]
        return same_axes or self.is_contiguous

    def reshape(self, *shape: int) -> ArrayView:
        if self.is_contiguous:
            return self.with_axes(shape, _row_major(shape))
        assert self.can_reshape(shape)
        strides = (stride for n, stride in zip(self.shape, self.strides, strict=True) if n != 1)
        return self.with_axes(shape, [0 if n == 1 else next(strides) for n in shape])


def _row_major(shape: Shape) -> tuple[int, ...]:
    return tuple([math.prod(shape[k + 1 :]) for k in range(len(shape))])
