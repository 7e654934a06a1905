"""The scalar intermediate representation: an unordered graph of pure operations in SSA form.

It is a "sea of nodes" (Click and Paleczny 1995), but with structured loops and branches. A node is
an integer, and is numbered after its arguments. Common subexpressions are eliminated as nodes are
made, by value numbering (Aho et al. 2006, section 6.1.2).

Types are NumPy's short codes: "f8", "i4", "b1". Besides arithmetic, the operations are:

    const                       a literal
    operand, rows               an argument's buffer: shared by the batch, or this block's rows
    argument                    the same in a shared callee, which reads it where its caller has it
    frame(buffer...)            a shared callee's memory, after its work on these arguments alone
    invoke(frame, buffer...)    the results of a call, in one record
    field(record)               the buffer of one of those results
    wanted                      in a shared callee, whether its caller uses a result
    table, pack(x...)           a buffer of literals, or of nodes
    fill                        a buffer of one repeated literal
    update(buffer, index,       a buffer that equals another, except at `index` plus fixed offsets
           condition, x...)     in the lanes where `condition` holds
    matmul(buffer, index...)    the buffer that is the product of two views, plus maybe a third
    cholesky(a)                 the buffer that is the upper factor of another
    substitute(factor, b)       the buffer that solves one triangle of such a factor
    load(buffer, index)         one element, at `index` plus a fixed offset
    index, carry                a loop's induction variable, and a loop-carried value (a phi)
    loop, final(loop, carry)    a loop, and a carried value after it
    stack(loop, x...)           a buffer of the nodes (or of one buffer) from every iteration
    branch(condition)           a point that runs either side only if some lane takes it
    choice(branch, yes, no)     a result of that branch (a phi)

`carry`, `final`, `choice` and `copy` serve buffers too. No buffer ever changes in the graph: an
`update` is a new one, which `passes/buffer_sharing.py` later puts in the memory of the old.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kinegrad.compiler.errors import NotCompilableError

MAX_NODES = 2_000_000
MAX_BUFFER = 1 << 26  # elements; with every lane counted, indices still fit in 32 bits
BOOL, INDEX = "b1", "i4"
BATCH_LOOP_BIT = 1  # in a loop mask, the outermost loop, which is over blocks of rows
# A `cholesky` buffer pads its rows to a multiple of this, so that even one lane can use SIMD.
CHOLESKY_ROW_MULTIPLE = 8
_FIELD_ALIGNMENT = 16  # words
# Buffers that no instruction makes, since they lie in the code or belong to another node.
GIVEN_BUFFERS = frozenset({"operand", "argument", "table", "fill", "field"})
_INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
_CODES = {np.dtype(code): code for code in ("b1", "f4", "f8", *_INTEGERS)}


def dtype_code(dtype: Any) -> str:
    """NumPy's short code for a dtype. Raises `NotCompilableError` if kernels lack that dtype."""
    if (code := _CODES.get(dtype)) is None:
        raise NotCompilableError(f"it uses the dtype {dtype}")
    return code


@dataclass(eq=False)
class Loop:
    """Runs `count` times or, if that is None, while its first carried value holds in any lane."""

    bit: int  # stands for this loop in a node's loop mask
    count: int | None
    index: int = -1  # the induction variable
    # For each `carry` node, its value in the first iteration and in the next one.
    initial: dict[int, int] = field(default_factory=dict)
    next_values: dict[int, int] = field(default_factory=dict)

    @property
    def condition(self) -> int:
        return next(iter(self.initial))


class Graph:
    """The nodes, as parallel lists of operation, dtype, arguments and static attribute."""

    def __init__(self) -> None:
        self.op: list[str] = []
        self.dtype: list[str] = []
        self.args: list[tuple[int, ...]] = []
        self.attr: list[Any] = []
        self.loop_mask: list[int] = []  # one bit for each loop in which the node is not invariant
        self.value: dict[int, Any] = {}  # of each constant node
        self.size: dict[int, int] = {}  # elements of each buffer node
        self.overwritten: set[int] = set()  # the buffers whose memory another may take over
        self._value_numbers: dict[tuple[Any, ...], int] = {}
        self._last_bit = BATCH_LOOP_BIT

    def node(self, op: str, dtype: str, args: tuple[int, ...], attr: Any = None) -> int:
        """The node for this operation, which is an existing one if an equal one has been made."""
        key = (op, dtype, args, attr)
        i = self._value_numbers.get(key)
        if i is None:
            loop_mask, loop_masks = 0, self.loop_mask
            for arg in args:
                loop_mask |= loop_masks[arg]
            i = self._value_numbers[key] = self.new_node(op, dtype, args, attr, loop_mask)
        return i

    def new_node(
        self, op: str, dtype: str, args: tuple[int, ...], attr: Any, loop_mask: int
    ) -> int:
        """Append a node, bypassing value numbering."""
        i = len(self.op)
        if i > MAX_NODES:
            raise NotCompilableError(f"it unrolls to more than {MAX_NODES:,} operations")
        self.op.append(op)
        self.dtype.append(dtype)
        self.args.append(args)
        self.attr.append(attr)
        self.loop_mask.append(loop_mask)
        return i

    def const(self, x: Any, dtype: str) -> int:
        i = self._value_numbers.get((dtype, x))
        if i is None:
            value = np.array(x).astype(dtype).item() + (False if dtype == BOOL else 0)
            value = bool(value) if dtype == BOOL else value  # adding zero turned -0.0 into 0.0
            i = self.node("const", dtype, (), value if value == value else "nan")
            self.value[i] = value
            self._value_numbers[dtype, x] = i
        return i

    def undefined(self, dtype: str) -> int:
        """An undefined value. It folds as zero, but a branch need not write it."""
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
        self.loop_mask[i] = BATCH_LOOP_BIT if batched else 0
        return i

    def argument(self, position: int, dtype: str, size: int, varying: bool, per_call: bool) -> int:
        i = self.buffer("argument", dtype, (), (position, varying), size)
        self.loop_mask[i] = BATCH_LOOP_BIT if per_call else 0
        return i

    def invoke(
        self,
        call: Any,
        views: Sequence[tuple[int, int]],
        invariant: int,
        results: Sequence[tuple[str, int]],
    ) -> list[int]:
        """Call a shared kernel on `views`, which are buffers with offsets, and give its results.

        A frame's size is set once its callee is compiled. A record is counted in 4-byte words.
        """
        (buffers, offsets), starts = zip(*views, strict=True), [0]
        for dtype, size in results:
            words = size * (2 if dtype[1] == "8" else 1)
            starts.append(starts[-1] + words + -words % _FIELD_ALIGNMENT)
        frame = self.buffer("frame", INDEX, buffers[:invariant], (call, offsets), 0)
        attr = (call, offsets, (*starts[:-1],))
        record = self.buffer("invoke", INDEX, (frame, *buffers), attr, starts[-1])
        return [
            self.buffer("field", dtype, (record,), start, size)
            for (dtype, size), start in zip(results, starts, strict=False)
        ]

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

    def is_fixed_load(self, i: int) -> bool:
        """Whether `i` is a load that each of its users can do for itself."""
        if self.op[i] != "load":
            return False
        buffer, index = self.args[i]
        return index in self.value and buffer not in self.overwritten

    def fill(self, constant: int, size: int) -> int:
        return self.buffer("fill", self.dtype[constant], (), (constant, size), size)

    def update(
        self, buffer: int, index: int, window: Mapping[int, int], condition: int, adds: bool
    ) -> int:
        """`window` gives the node for each offset. If it `adds`, the old element is kept too."""
        self.overwritten.add(buffer)
        args, attr = (buffer, index, condition, *window.values()), ((*window,), adds)
        return self._version_of(buffer, self.node("update", self.dtype[buffer], args, attr))

    def predecessor(self, buffer: int) -> int | None:
        """The buffer whose memory this one may take over."""
        match self.op[buffer]:
            case "update":
                return self.args[buffer][0]
            case "final":
                loop_node, carry = self.args[buffer]
                return int(self.attr[loop_node].initial[carry])
            case "choice" if self.attr[buffer] is not None:
                return self.args[buffer][int(self.attr[buffer])]
        return None

    def is_update_of(self, buffer: int, source: int, since: int) -> bool:
        """Whether nothing but updates, all numbered from `since` on, lead from `source` to it."""
        while buffer != source:
            predecessor = self.predecessor(buffer)
            if predecessor is None or buffer < since:
                return False
            if self.op[buffer] == "final":
                loop_node, carry = self.args[buffer]
                if not self.is_update_of(self.attr[loop_node].next_values[carry], carry, carry):
                    return False
            buffer = predecessor
        return True

    def open_loop(self, count: int | None) -> Loop:
        self._last_bit <<= 1
        loop = Loop(self._last_bit, count)
        loop.index = self.new_node("index", INDEX, (), loop, loop.bit)
        return loop

    def carry(self, loop: Loop, initial: int) -> int:
        i = self.new_node("carry", self.dtype[initial], (), loop, loop.bit)
        loop.initial[i] = initial
        if initial in self.size:
            self.overwritten.add(initial)
        return self._version_of(initial, i)

    def close_loop(self, loop: Loop, next_values: Sequence[int], stacked: Sequence[int]) -> int:
        """Make the loop's node. `stacked` lists every node that will be passed to `stack`."""
        for carry, i in zip(loop.initial, next_values, strict=True):
            origin = i
            while origin in self.size and (predecessor := self.predecessor(origin)) is not None:
                origin = predecessor
            if origin != carry and self.op[origin] == "carry" and self.attr[origin] is loop:
                i = self._version_of(i, self.node("copy", self.dtype[i], (i,)))  # the swap problem
            loop.next_values[carry] = i
        loop_mask = 0
        for i in (*loop.initial.values(), *next_values, *stacked):
            loop_mask |= self.loop_mask[i]
        return self.new_node("loop", BOOL, (), loop, loop_mask & ~loop.bit)

    def final(self, loop_node: int, carry: int) -> int:
        """The value of `carry` after the loop."""
        loop = self.attr[loop_node]
        if loop.next_values[carry] == carry:
            return int(loop.initial[carry])
        loop_mask = self.loop_mask[loop_node]
        i = self.new_node("final", self.dtype[carry], (loop_node, carry), None, loop_mask)
        return self._version_of(carry, i)

    def _version_of(self, other: int, i: int) -> int:
        """If `other` is a buffer, make `i` one of the same size, which may share its memory."""
        if other in self.size:
            self.size[i] = self.size[other]
            self.overwritten.add(i)
        return i

    def stack(self, loop_node: int, buffer: int) -> int:
        """One buffer that holds what `buffer` held in each iteration."""
        items = self.args[buffer] if self.op[buffer] == "pack" else (buffer,)
        size = self.attr[loop_node].count * self.size[buffer]
        i = self.buffer("stack", self.dtype[buffer], (loop_node, *items), None, size)
        self.loop_mask[i] = self.loop_mask[loop_node]
        return i

    def branch(
        self, condition: int, yes: Sequence[int], no: Sequence[int], since: int = MAX_NODES
    ) -> list[int]:
        """Nodes that equal `yes` where `condition` holds, and `no` elsewhere.

        since: updates from this node on write only in the lanes that take their side. If one side
            is such an update of the other, the choice's attribute is the position of that other.
        """
        pairs = list(zip(yes, no, strict=True))
        loop_mask = self.loop_mask[condition]
        for a, b in pairs:
            loop_mask |= self.loop_mask[a] | self.loop_mask[b] if a != b else 0
        branch = self.new_node("branch", BOOL, (condition,), None, loop_mask)

        def choice(a: int, b: int) -> int:
            unchanged = None
            if a in self.size and self.is_update_of(a, b, since):
                unchanged = 2
            elif a in self.size and self.is_update_of(b, a, since):
                unchanged = 1
            i = self.node("choice", self.dtype[a], (branch, a, b), unchanged)
            return self._version_of(a, i)

        return [a if a == b else choice(a, b) for a, b in pairs]
