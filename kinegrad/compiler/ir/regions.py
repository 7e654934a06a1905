"""Build structured loops and branches, with the phis that carry values and buffers across them."""

from __future__ import annotations

from collections.abc import Sequence

from kinegrad.compiler.ir.buffers import BufferBuilder
from kinegrad.compiler.ir.graph import BATCH_LOOP_BIT, BOOL, INDEX, MAX_NODES, Loop


class RegionBuilder(BufferBuilder):
    """A loop is opened, given its carried values and closed. A branch joins two finished sides."""

    def __init__(self) -> None:
        super().__init__()
        self._last_bit = BATCH_LOOP_BIT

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
                # The swap problem: another carried value's move would overwrite it first.
                i = self._version_of(i, self.node("copy", self.dtype[i], (i,)))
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
