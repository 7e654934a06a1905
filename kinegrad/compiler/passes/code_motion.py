"""Global code motion (Click 1995): choose the loop or branch in which each node runs.

This does loop-invariant code motion, and sinks work into the only branch that needs it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain

from kinegrad.compiler.ir.graph import BATCH_LOOP_BIT, Graph
from kinegrad.compiler.passes.analysis import data_inputs, live_nodes, varying_nodes

# These operations each give one result of the loop or branch that is their first argument.
PROJECTIONS = ("final", "stack", "choice")


@dataclass(eq=False)
class Region:
    """The body of a loop, one side of a branch, or the whole kernel."""

    parent: Region | None = None
    owner: int = -1  # the loop or branch that owns it
    bit: int = 0  # the loop's bit, or 0 if this is not a loop
    live_in: list[int] = field(default_factory=list)  # nodes of the parent that it reads

    def __post_init__(self) -> None:
        self.depth: int = self.parent.depth + 1 if self.parent else 0
        # The regions that lead to this one, and the loops' bodies among them, innermost first.
        self.path: list[Region] = [*(self.parent.path if self.parent else ()), self]
        self.loops = [region for region in reversed(self.path) if region.bit]


def _lowest_common_ancestor(a: Region, b: Region) -> Region:
    while a is not b:
        a, b = (a, b) if a.depth >= b.depth else (b, a)
        assert a.parent is not None
        a = a.parent
    return a


def _owner_within(outer: Region, region: Region, i: int) -> int:
    """The node of `outer` that is `i`, or holds it. `i` lies in `region`."""
    return i if region is outer else region.path[outer.depth + 1].owner


class Placement:
    """Each node runs outside as many loops, and inside as many branches, as it can.

    Nodes are visited users first. Each starts in the lowest common ancestor of its uses, and is
    then hoisted out of every loop in which it is invariant.
    """

    def __init__(self, g: Graph, roots: Sequence[int], batched: bool) -> None:
        self.g = g
        live = live_nodes(g, roots)
        self.varying = varying_nodes(g, live)
        self.prologue = Region()  # runs before a thread's first block of rows
        self.per_block = Region(self.prologue, bit=BATCH_LOOP_BIT) if batched else self.prologue
        self.region_of: dict[int, Region] = {}
        self.bodies: dict[int, list[Region]] = {}
        self.projections: dict[int, list[int]] = defaultdict(list)
        self.live = set(live)
        self.use_counts = Counter(chain.from_iterable(g.args[i] or data_inputs(g, i) for i in live))
        self._uses: dict[int, dict[Region, None]] = defaultdict(dict)
        # For a node that may overwrite a buffer, or holds one that does: its earlier readers.
        self.runs_after: dict[int, list[int]] = defaultdict(list)
        self._overwriter: dict[int, int] = {}
        self._record_uses(roots, self.per_block)
        for i in reversed(live):
            if g.op[i] in PROJECTIONS:
                self.projections[g.args[i][0]].append(i)
                self._uses[g.args[i][0]].update(self._uses[i])
            elif g.op[i] not in ("const", "carry", "index"):
                self._place(i)
        self.working = set(self.region_of.values())  # the regions in which something is computed

    def carries(self, loop_node: int) -> list[int]:
        """The live carried values of a loop."""
        return [i for i in self.g.attr[loop_node].initial if i in self.live]

    def _record_uses(self, nodes: Sequence[int], region: Region) -> None:
        for i in nodes:
            self._uses[i][region] = None

    def _place(self, i: int) -> None:
        g, uses = self.g, self._uses[i]
        best = reduce(_lowest_common_ancestor, uses)
        for body in best.loops:
            if body.bit & g.loop_mask[i]:
                break
            best = body.parent or body
        if g.overwritten and (g.op[i] == "loop" or not g.overwritten.isdisjoint(g.args[i])):
            best = self._order_before_writes(i, best)
        self.region_of[i] = best
        for region in uses:
            if region is not best:
                region.path[best.depth + 1].live_in.append(i)

        for source in g.args[i]:
            self._uses[source][best] = None
        if g.op[i] == "loop":
            loop = g.attr[i]
            body = Region(best, i, loop.bit)
            self.bodies[i] = [body]
            self._record_uses([loop.initial[c] for c in self.carries(i)], best)
            self._record_uses([loop.next_values[c] for c in self.carries(i)], body)
            for result in self.projections[i]:
                self._record_uses(g.args[result][1:] if g.op[result] == "stack" else (), body)
        elif g.op[i] == "branch":
            self.bodies[i] = [Region(best, i), Region(best, i)]
            for side, body in enumerate(self.bodies[i], 1):
                self._record_uses([g.args[result][side] for result in self.projections[i]], body)

    def _order_before_writes(self, i: int, region: Region) -> Region:
        """Respect anti-dependences: read a buffer before it is updated, so that it needs no copy.

        Returns the region for `i`, which is an outer one if its branch would run after the update.
        """
        g = self.g
        is_loop = g.op[i] == "loop"
        sources = [g.attr[i].initial[c] for c in self.carries(i)] if is_loop else g.args[i]
        for buffer in g.overwritten.intersection(sources):
            if (writer := self._overwriter.get(buffer)) is None:
                if is_loop or g.op[i] == "update":
                    self._overwriter[buffer] = i
                continue
            common = _lowest_common_ancestor(region, self.region_of[writer])
            reader = _owner_within(common, region, i)
            writer = _owner_within(common, self.region_of[writer], writer)
            inner = region.path[common.depth + 1 :]
            if reader > writer and not any(r.bit & g.loop_mask[i] for r in inner):
                region, reader = common, i
            if 0 <= reader < writer:  # the loop over blocks of rows has no node, and runs last
                self.runs_after[writer].append(reader)
        return region
