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

This module holds the nodes. `buffers.py`, `regions.py` and `builder.py` make them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kinegrad.compiler.errors import NotCompilableError

MAX_NODES = 2_000_000
BOOL, INDEX = "b1", "i4"
BATCH_LOOP_BIT = 1  # in a loop mask, the outermost loop, which is over blocks of rows
# A `cholesky` buffer pads its rows to a multiple of this, so that even one lane can use SIMD.
CHOLESKY_ROW_MULTIPLE = 8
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

    def is_fixed_load(self, i: int) -> bool:
        """Whether `i` is a load that each of its users can do for itself."""
        if self.op[i] != "load":
            return False
        buffer, index = self.args[i]
        return index in self.value and buffer not in self.overwritten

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
