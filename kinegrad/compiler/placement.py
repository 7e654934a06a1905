"""Decide what is live, what differs between lanes, and in which loop or branch each node runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kinegrad.compiler.graph import ROWS, Graph

MEMBERS = ("final", "stack", "choice")  # results of a loop or branch, which is their first argument


def _reads(g: Graph, i: int) -> Sequence[int]:
    """The nodes whose values flow into `i`."""
    if g.op[i] == "carry":
        return (g.attr[i].initial[i], g.attr[i].following[i])
    if g.op[i] == "loop" and g.attr[i].count is None:
        return (g.attr[i].going,)
    return g.args[i]


def live_nodes(g: Graph, roots: Sequence[int]) -> list[int]:
    live, pending = set(roots), list(roots)
    while pending:
        for i in _reads(g, pending.pop()):
            if i not in live:
                live.add(i)
                pending.append(i)
    return sorted(live)


def varying_nodes(g: Graph, live: Sequence[int]) -> set[int]:
    """The nodes that differ between lanes. All others are computed once, as scalars."""
    users = defaultdict(list)
    for i in live:
        for source in _reads(g, i) if g.op[i] != "loop" else ():
            users[source].append(i)
    pending = [i for i in live if g.op[i] == "rows"]
    varying = set(pending)
    while pending:
        for i in users[pending.pop()]:
            if i not in varying:
                varying.add(i)
                pending.append(i)
    return varying


@dataclass(eq=False)
class Region:
    """The body of a loop, one side of a branch, or the whole kernel."""

    parent: Region | None = None
    unit: int = -1  # the loop or branch that owns it
    bit: int = 0  # set for a loop
    needs: list[int] = field(default_factory=list)  # nodes of the parent that it reads

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0

    def outwards(self) -> Iterator[Region]:
        region: Region | None = self
        while region:
            yield region
            region = region.parent


def _enclosing(a: Region, b: Region) -> Region:
    while a is not b:
        a, b = (a, b) if a.depth >= b.depth else (b, a)
        assert a.parent is not None
        a = a.parent
    return a


class Placement:
    """Each node runs outside as many loops, and inside as many branches, as it can.

    This is global code motion (Click, 1995): visit users first, start from the region that
    encloses them all, and leave every loop that the node does not depend on.
    """

    def __init__(self, g: Graph, roots: Sequence[int], batched: bool) -> None:
        self.g = g
        live = live_nodes(g, roots)
        self.varying = varying_nodes(g, live)
        self.once = Region()
        self.per_block = Region(self.once, bit=ROWS) if batched else self.once
        self.home: dict[int, Region] = {}
        self.bodies: dict[int, list[Region]] = {}
        self.members: dict[int, list[int]] = defaultdict(list)
        self.live = set(live)
        self.readers = Counter(source for i in live for source in _reads(g, i))
        self._uses: dict[int, dict[Region, None]] = defaultdict(dict)
        self._use(roots, self.per_block)
        for i in reversed(live):
            if g.op[i] in MEMBERS:
                self.members[g.args[i][0]].append(i)
                self._uses[g.args[i][0]].update(self._uses[i])
            elif g.op[i] not in ("const", "carry", "index"):
                self._place(i)

    def carries(self, unit: int) -> list[int]:
        return [i for i in self.g.attr[unit].initial if i in self.live]

    def _use(self, nodes: Sequence[int], region: Region) -> None:
        for i in nodes:
            self._uses[i][region] = None

    def _place(self, i: int) -> None:
        g, uses = self.g, list(self._uses[i])
        home = uses[0]
        for region in uses[1:]:
            home = _enclosing(home, region)
        for region in home.outwards():
            if region.bit & g.loops[i]:
                break
            if region.bit and region.parent:
                home = region.parent
        self.home[i] = home
        for region in uses:
            if region is not home:
                next(r for r in region.outwards() if r.parent is home).needs.append(i)

        self._use(g.args[i], home)
        if g.op[i] == "loop":
            loop = g.attr[i]
            body = Region(home, i, loop.bit)
            self.bodies[i] = [body]
            self._use([loop.initial[c] for c in self.carries(i)], home)
            self._use([loop.following[c] for c in self.carries(i)], body)
            for member in self.members[i]:
                self._use(g.args[member][1:] if g.op[member] == "stack" else (), body)
        elif g.op[i] == "branch":
            self.bodies[i] = [Region(home, i), Region(home, i)]
            for side, body in enumerate(self.bodies[i], 1):
                self._use([g.args[member][side] for member in self.members[i]], body)
