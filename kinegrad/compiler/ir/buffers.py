"""Build the nodes that stand for memory: buffers, loads from them, and updates of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.ir.graph import BATCH_LOOP_BIT, INDEX, Graph

MAX_BUFFER = 1 << 26  # elements; with every lane counted, indices still fit in 32 bits
# Elements. A field then starts on a cache line, and holds the whole tiles that an export reads.
_FIELD_MULTIPLE = 16


class BufferBuilder(Graph):
    """A graph with one method for each kind of buffer. A load from a known one folds away."""

    def buffer(self, op: str, dtype: str, args: tuple[int, ...], attr: Any, size: int) -> int:
        if size > MAX_BUFFER:
            raise NotCompilableError(f"one of its arrays has more than {MAX_BUFFER:,} elements")
        i = self.node(op, dtype, args, attr)
        self.size[i] = size
        return i

    def operand(self, position: int, dtype: str, size: int, batched: bool) -> int:
        i = self.buffer("rows" if batched else "operand", dtype, (), position, size)
        self.loop_mask[i] = BATCH_LOOP_BIT if batched else 0
        return i

    def argument(self, position: int, dtype: str, size: int, varying: bool, per_call: bool) -> int:
        i = self.buffer("argument", dtype, (), (position, varying), size)
        self.loop_mask[i] = BATCH_LOOP_BIT if per_call else 0
        return i

    def table(self, values: np.ndarray, dtype: str) -> int:
        return self.buffer("table", dtype, (), values.astype(dtype).tobytes(), values.size)

    def pack(self, items: Sequence[int], dtype: str) -> int:
        """A buffer of these nodes. If they are the loads of a whole buffer, it is that buffer."""
        if all(i in self.value for i in items):
            return self.table(np.array([self.value[i] for i in items], dtype), dtype)
        if self.op[items[0]] == "load" and self.args[items[0]][1] in self.value:
            source = self.args[items[0]]
            if self.size[source[0]] == len(items) and all(
                self.op[i] == "load" and self.args[i] == source and self.attr[i] == k
                for k, i in enumerate(items)
            ):
                return source[0]
        return self.buffer("pack", dtype, tuple(items), None, len(items))

    def load(self, buffer: int, index: int, offset: int) -> int:
        dtype = self.dtype[buffer]
        if self.op[buffer] == "fill":
            return int(self.attr[buffer][0])
        if index in self.value:
            index, offset = self.const(0, INDEX), offset + self.value[index]
            if self.op[buffer] == "pack":
                return self.args[buffer][int(offset)]
            if self.op[buffer] == "table":
                return self.const(np.frombuffer(self.attr[buffer], dtype)[offset].item(), dtype)
        return self.node("load", dtype, (buffer, index), offset)

    def fill(self, constant: int, size: int) -> int:
        return self.buffer("fill", self.dtype[constant], (), (constant, size), size)

    def update(
        self, buffer: int, index: int, window: Mapping[int, int], condition: int, adds: bool
    ) -> int:
        """`window` gives the node for each offset. If it `adds`, the old element is kept too."""
        self.overwritten.add(buffer)
        args, attr = (buffer, index, condition, *window.values()), ((*window,), adds)
        return self._version_of(buffer, self.node("update", self.dtype[buffer], args, attr))

    def invoke(
        self,
        call: Any,
        views: Sequence[tuple[int, int]],
        invariant: int,
        results: Sequence[tuple[str, int]],
    ) -> list[int]:
        """Call a shared kernel on `views`, which are buffers with offsets, and give its results.

        invariant: how many of the leading views the frame reads. results: each dtype and size.

        A frame's size is set once its callee is compiled. A record is counted in 4-byte words.
        """
        buffers, offsets = (tuple(view[k] for view in views) for k in (0, 1))
        starts = [0]
        for dtype, size in results:
            padded = size + -size % _FIELD_MULTIPLE
            starts.append(starts[-1] + padded * (2 if dtype[1] == "8" else 1))
        frame = self.buffer("frame", INDEX, buffers[:invariant], (call, offsets), 0)
        attr = (call, offsets, (*starts[:-1],))
        record = self.buffer("invoke", INDEX, (frame, *buffers), attr, starts[-1])
        return [
            self.buffer("field", dtype, (record,), start, size)
            for (dtype, size), start in zip(results, starts, strict=False)
        ]

    def _version_of(self, other: int, i: int) -> int:
        """If `other` is a buffer, make `i` one of the same size, which may share its memory."""
        if other in self.size:
            self.size[i] = self.size[other]
            self.overwritten.add(i)
        return i
