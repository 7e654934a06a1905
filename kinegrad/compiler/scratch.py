"""Give a place in scratch memory to each value that outlives its segment, and reuse the places."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kinegrad.compiler.graph import Graph
from kinegrad.compiler.schedule import Schedule
from kinegrad.compiler.steps import Repeat, Segment, Statement

ALIGNMENT = 64


class Scratch(NamedTuple):
    offsets: dict[int, int]
    size: int


def stored_dtype(dtype: str) -> str:
    """Buffers hold booleans and short integers in 32 bits, so lanes move in two sizes only."""
    return dtype if dtype[1] in "48" else "i4"


def holder(g: Graph, i: int) -> int | None:
    """The node whose scratch memory is read for `i`, if there is one."""
    if g.op[i] == "final":
        return g.args[i][1]
    if g.is_fixed_load(i):
        i = g.args[i][0]
    return None if g.op[i] in ("const", "operand", "table") else i


class _Lifetimes:
    """The first and last segment in which each value is needed. This also verifies the schedule."""

    def __init__(self, g: Graph) -> None:
        self.g, self.now = g, 0
        self.first: dict[int, int] = {}
        self.last: dict[int, int] = {}
        self.loops: list[tuple[int, set[int]]] = []  # start, and what must outlast the loop

    def read(self, node: int) -> None:
        if (i := holder(self.g, node)) is None:
            return
        assert i in self.first, f"node {i} ({self.g.op[i]}) is read before it is written"
        self.last[i] = self.now
        for start, outlasting in self.loops:
            if start > self.first[i]:
                outlasting.add(i)
                break

    def write(self, i: int) -> None:
        self.first.setdefault(i, self.now)
        self.read(i)

    def walk(self, statements: Sequence[Statement]) -> None:
        for s in statements:
            self.now += 1
            if isinstance(s, Segment):
                for step in s.steps:
                    for source in step.sources:
                        self.read(source)
                    if step.target is not None:
                        self.write(step.target)
            elif isinstance(s, Repeat):
                if s.count is not None:
                    self.write(s.control)
                self.loop(s.body, s.control)
            else:
                self.read(s.control)
                self.walk(s.body)

    def loop(self, body: Sequence[Statement], *controls: int) -> None:
        self.now += 1
        self.loops.append((self.now, set()))
        for control in controls:
            self.read(control)
        self.walk(body)
        self.now += 1
        self.last.update(dict.fromkeys(self.loops.pop()[1], self.now))


def allocate(g: Graph, schedule: Schedule, lanes: int) -> Scratch:
    lifetimes = _Lifetimes(g)
    lifetimes.walk(schedule.once)
    lifetimes.loop(schedule.per_block)

    def bytes_of(i: int) -> int:
        one = int(stored_dtype(g.dtype[i])[1]) * (lanes if i in schedule.varying else 1)
        if i in g.size:  # moving rows in and out touches whole squares of lanes
            count = -(-g.size[i] // lanes) * lanes
            return -(-count * one // ALIGNMENT) * ALIGNMENT
        return max(one, 8)

    events = []
    for i, first in lifetimes.first.items():
        if i in g.size or lifetimes.last[i] > first:
            events += [(first, False, i), (lifetimes.last[i], True, i)]
    free: dict[int, list[int]] = defaultdict(list)
    offsets: dict[int, int] = {}
    top = 0
    for _, ends, i in sorted(events):
        size = bytes_of(i)
        if ends:
            free[size].append(offsets[i])
            continue
        if not free[size]:
            line = max(size, ALIGNMENT)
            free[size] = list(range(top, top + line, size))[::-1]
            top += line
        offsets[i] = free[size].pop()
    return Scratch(offsets, top)
