"""Liveness analysis, and allocation of scratch memory to the values that outlive their segment.

Slots are assigned by a linear scan over live intervals (Poletto and Sarkar 1999), with a free list
for each size and no limit on their number. Shorter offsets into scratch memory make no kernel
faster, so slots are not ordered by use.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kinegrad.compiler.ir.graph import GIVEN_BUFFERS, Graph
from kinegrad.compiler.ir.statements import LoopStatement, Opcode, Segment, Statement
from kinegrad.compiler.passes.scheduling import Schedule

ALIGNMENT = 64  # bytes, which is a cache line
_MIN_SLOT_BYTES = 8


class ScratchLayout(NamedTuple):
    offsets: dict[int, int]  # bytes, for each node
    size: int  # bytes


def stored_dtype(dtype: str) -> str:
    """A buffer's dtype. Booleans and short integers take 32 bits, so only two widths exist."""
    return dtype if dtype[1] in "48" else "i4"


def _storage_node(g: Graph, i: int) -> int | None:
    """The node whose scratch memory is read for `i`, if there is one."""
    if g.is_fixed_load(i):
        i = g.args[i][0]
    if g.op[i] in ("final", "field"):
        return g.args[i][-1]
    return None if g.op[i] == "const" or g.op[i] in GIVEN_BUFFERS else i


class _LiveIntervals:
    """The first and last segment in which each value is live.

    This also verifies the schedule: each value must be written before it is read.
    """

    def __init__(self, g: Graph, shared: dict[int, int]) -> None:
        self.g, self.shared, self.position = g, shared, 0
        self.first: dict[int, int] = {}
        self.last: dict[int, int] = {}
        # For each enclosing loop, its start and the values that are live throughout it.
        self.open_loops: list[tuple[int, set[int]]] = []

    def read(self, node: int) -> None:
        if (i := _storage_node(self.g, node)) is None:
            return
        i = self.shared.get(i, i)
        assert i in self.first, f"node {i} ({self.g.op[i]}) is read before it is written"
        self.last[i] = self.position
        for start, live_through in self.open_loops:
            if start > self.first[i]:
                live_through.add(i)
                break

    def write(self, i: int) -> None:
        self.first.setdefault(self.shared.get(i, i), self.position)
        self.read(i)

    def walk(self, statements: Sequence[Statement]) -> None:
        for s in statements:
            self.position += 1
            if isinstance(s, Segment):
                local: set[int] = set()  # values that this segment computes, and may alone use
                for opcode, target, sources, _ in s.instructions:
                    for source in sources:
                        if source not in local:
                            self.read(source)
                    if opcode is Opcode.COMPUTE and target not in self.g.size:
                        assert target is not None
                        self.first[target] = self.last[target] = self.position
                        local.add(target)
                    elif target is not None:
                        self.write(target)
            elif isinstance(s, LoopStatement):
                if s.count is not None:
                    self.write(s.control)
                self.loop(s.body, s.control)
            else:
                self.read(s.control)
                self.walk(s.body)

    def loop(self, body: Sequence[Statement], *controls: int) -> None:
        self.position += 1
        self.open_loops.append((self.position, set()))
        for control in controls:
            self.read(control)
        self.walk(body)
        self.position += 1
        self.last.update(dict.fromkeys(self.open_loops.pop()[1], self.position))


def allocate(g: Graph, schedule: Schedule, lanes: int) -> ScratchLayout:
    intervals = _LiveIntervals(g, schedule.shared)
    intervals.walk(schedule.prologue)
    intervals.loop(schedule.per_block)

    def slot_bytes(i: int) -> int:
        element_bytes = int(stored_dtype(g.dtype[i])[1]) * (lanes if i in schedule.varying else 1)
        if i in g.size:  # gathers and scatters of rows touch whole tiles of lanes x lanes
            count = -(-g.size[i] // lanes) * lanes
            return -(-count * element_bytes // ALIGNMENT) * ALIGNMENT
        return max(element_bytes, _MIN_SLOT_BYTES)

    events = []
    for i, first in intervals.first.items():
        if i in g.size or intervals.last[i] > first:
            events += [(first, False, i), (intervals.last[i], True, i)]
    free: dict[int, list[int]] = defaultdict(list)
    offsets: dict[int, int] = {}
    high_water = 0
    for _, ends, i in sorted(events):
        size = slot_bytes(i)
        if ends:
            free[size].append(offsets[i])
            continue
        if not free[size]:
            chunk = max(size, ALIGNMENT)
            free[size] = list(range(high_water, high_water + chunk, size))[::-1]
            high_water += chunk
        offsets[i] = free[size].pop()
    offsets |= {i: offsets[home] for i, home in schedule.shared.items()}
    return ScratchLayout(offsets, high_water)
