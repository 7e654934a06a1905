"""The compiler's representation: a graph of pure scalar operations with no order of its own.

A node is an integer. Equal nodes are shared as they are made, and arguments precede their users.
Types are NumPy's short codes: "f8", "i4", "b1". Besides arithmetic there are:

    const                       a literal
    operand, rows               an argument's buffer: shared by the batch, or this block's rows
    table, pack(x...)           a buffer of literals, or of nodes
    matmul(buffer, index...)    the buffer that is the product of two views, plus maybe a third
    cholesky(a)                 the buffer that is the upper factor of another
    substitute(factor, b)       the buffer that solves one triangle of such a factor
    load(buffer, index)         one element, at `index` plus a fixed offset
    index, carry                a loop's counter, and a value that it carries
    loop, final(loop, carry)    a loop, and a carried value after it
    stack(loop, x...)           a buffer of the nodes (or of one buffer) from every iteration
    branch(condition)           a point that runs either side only if some lane takes it
    choice(branch, yes, no)     a value from that branch
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kinegrad.compiler.program import NotCompilableError

MAX_NODES = 2_000_000
MAX_BUFFER = 1 << 26  # elements; with every lane counted, indices still fit in 32 bits
BOOL, INDEX = "b1", "i4"
ROWS = 1  # the bit of the loop over blocks of the batch
_DTYPES = {"b1", "f4", "f8", *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8))}


def code_of(dtype: Any) -> str:
    code = dtype.str[1:] if isinstance(dtype, np.dtype) else None
    if code not in _DTYPES:
        raise NotCompilableError(f"it uses the dtype {dtype}")
    return str(code)


@dataclass(eq=False)
class Loop:
    """Runs `count` times or, if that is None, while its first carried value holds in any lane."""

    bit: int
    count: int | None
    index: int = -1
    initial: dict[int, int] = field(default_factory=dict)
    following: dict[int, int] = field(default_factory=dict)

    @property
    def going(self) -> int:
        return next(iter(self.initial))


class Graph:
    def __init__(self) -> None:
        self.op: list[str] = []
        self.dtype: list[str] = []
        self.args: list[tuple[int, ...]] = []
        self.attr: list[Any] = []
        self.loops: list[int] = []  # bits of the loops whose iterations each node depends on
        self.value: dict[int, Any] = {}  # constants
        self.size: dict[int, int] = {}  # buffers
        self._shared: dict[tuple[Any, ...], int] = {}
        self._last_bit = ROWS

    def node(self, op: str, dtype: str, args: tuple[int, ...], attr: Any = None) -> int:
        key = (op, dtype, args, attr)
        i = self._shared.get(key)
        if i is None:
            loops = 0
            for arg in args:
                loops |= self.loops[arg]
            i = self._shared[key] = self.fresh(op, dtype, args, attr, loops)
        return i

    def fresh(self, op: str, dtype: str, args: tuple[int, ...], attr: Any, loops: int) -> int:
        """A node that is never shared."""
        i = len(self.op)
        if i > MAX_NODES:
            raise NotCompilableError(f"it unrolls to more than {MAX_NODES:,} operations")
        self.op.append(op)
        self.dtype.append(dtype)
        self.args.append(args)
        self.attr.append(attr)
        self.loops.append(loops)
        return i

    def const(self, x: Any, dtype: str) -> int:
        i = self._shared.get((dtype, x))
        if i is None:
            value = np.array(x).astype(dtype).item() + (False if dtype == BOOL else 0)
            value = bool(value) if dtype == BOOL else value  # adding zero turned -0.0 into 0.0
            i = self.node("const", dtype, (), value if value == value else "nan")
            self.value[i] = value
            self._shared[dtype, x] = i
        return i

    def unread(self, dtype: str) -> int:
        """A zero that nothing will look at, so that a branch need not write it."""
        i = self.node("const", dtype, (), "unread")
        self.value[i] = self.value[self.const(0, dtype)]
        return i

    def buffer(self, op: str, dtype: str, args: tuple[int, ...], attr: Any, size: int) -> int:
        if size > MAX_BUFFER:
            raise NotCompilableError(f"one of its arrays has more than {MAX_BUFFER:,} elements")
        i = self.node(op, dtype, args, attr)
        self.size[i] = size
        return i

    def operand(self, position: int, dtype: str, size: int, batched: bool) -> int:
        i = self.buffer("rows" if batched else "operand", dtype, (), position, size)
        self.loops[i] = ROWS if batched else 0
        return i

    def table(self, values: np.ndarray, dtype: str) -> int:
        return self.buffer("table", dtype, (), values.astype(dtype).tobytes(), values.size)

    def pack(self, items: Sequence[int], dtype: str) -> int:
        if all(i in self.value for i in items):
            return self.table(np.array([self.value[i] for i in items], dtype), dtype)
        if self.is_fixed_load(items[0]):
            source = self.args[items[0]]
            if self.size[source[0]] == len(items) and all(
                self.op[i] == "load" and self.args[i] == source and self.attr[i] == k
                for k, i in enumerate(items)
            ):
                return source[0]
        return self.buffer("pack", dtype, tuple(items), None, len(items))

    def load(self, buffer: int, index: int, offset: int) -> int:
        dtype = self.dtype[buffer]
        if index in self.value:
            index, offset = self.const(0, INDEX), offset + self.value[index]
            if self.op[buffer] == "pack":
                return self.args[buffer][int(offset)]
            if self.op[buffer] == "table":
                return self.const(np.frombuffer(self.attr[buffer], dtype)[offset].item(), dtype)
        return self.node("load", dtype, (buffer, index), offset)

    def is_fixed_load(self, i: int) -> bool:
        return self.op[i] == "load" and self.args[i][1] in self.value

    def open_loop(self, count: int | None) -> Loop:
        self._last_bit <<= 1
        loop = Loop(self._last_bit, count)
        loop.index = self.fresh("index", INDEX, (), loop, loop.bit)
        return loop

    def carry(self, loop: Loop, initial: int) -> int:
        i = self.fresh("carry", self.dtype[initial], (), loop, loop.bit)
        loop.initial[i] = initial
        return i

    def close_loop(self, loop: Loop, following: Sequence[int], stacked: Sequence[int]) -> int:
        """The loop's node. `stacked` lists every node that will be passed to `stack`."""
        for carry, i in zip(loop.initial, following, strict=True):
            if i != carry and self.op[i] == "carry" and self.attr[i] is loop:
                i = self.node("copy", self.dtype[i], (i,))  # a swap must not read what it wrote
            loop.following[carry] = i
        loops = 0
        for i in (*loop.initial.values(), *following, *stacked):
            loops |= self.loops[i]
        return self.fresh("loop", BOOL, (), loop, loops & ~loop.bit)

    def final(self, unit: int, carry: int) -> int:
        loop = self.attr[unit]
        if loop.following[carry] == carry:
            return int(loop.initial[carry])
        return self.fresh("final", self.dtype[carry], (unit, carry), None, self.loops[unit])

    def stack(self, unit: int, buffer: int) -> int:
        """One buffer that holds what `buffer` held in each iteration."""
        items = self.args[buffer] if self.op[buffer] == "pack" else (buffer,)
        size = self.attr[unit].count * self.size[buffer]
        i = self.buffer("stack", self.dtype[buffer], (unit, *items), None, size)
        self.loops[i] = self.loops[unit]
        return i

    def branch(self, condition: int, yes: Sequence[int], no: Sequence[int]) -> list[int]:
        pairs = list(zip(yes, no, strict=True))
        loops = self.loops[condition]
        for a, b in pairs:
            loops |= self.loops[a] | self.loops[b] if a != b else 0
        unit = self.fresh("branch", BOOL, (condition,), None, loops)
        return [a if a == b else self.node("choice", self.dtype[a], (unit, a, b)) for a, b in pairs]
