"""Put placed nodes in order, as short straight segments between loops and branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kinegrad.compiler.graph import Graph
from kinegrad.compiler.in_place import idle_from, write_in_place
from kinegrad.compiler.placement import MEMBERS, Placement, Region
from kinegrad.compiler.steps import Repeat, Segment, Statement, Step, When

SEGMENT_STEPS = 400  # short functions keep LLVM's time linear in the size of the graph


class Schedule(NamedTuple):
    once: list[Statement]
    per_block: list[Statement]
    varying: set[int]


def schedule(g: Graph, results: Sequence[int], batched: bool) -> Schedule:
    placement = Placement(g, results, batched)
    orderer = _Orderer(g, placement)
    exports = [Step("export", None, (i,), k) for k, i in enumerate(results)]
    per_block = orderer.region(placement.per_block, exports)
    once = orderer.region(placement.once, [], placement.per_block.needs[::-1]) if batched else []
    return Schedule(once, per_block, placement.varying)


def cost(g: Graph, statements: Sequence[Statement]) -> int:
    """A rough count of the instructions run."""
    total = 0
    for s in statements:
        if isinstance(s, Segment):
            total += len(s.steps) + sum(_looped_cost(g, t) for _, t, _, _ in s.steps if t)
        else:
            total += cost(g, s.body) * ((s.count or 2) if isinstance(s, Repeat) else 1)
    return total


def _looped_cost(g: Graph, node: int) -> int:
    """The multiplications of a node that is emitted as loops of its own."""
    match g.op[node], g.attr[node]:
        case "matmul", ((m, k, n), *_):
            return int(m * k * n)
        case "cholesky", (n, _):
            return int(n**3 // 6)
        case "substitute", (n, *_):
            return int(n**2 // 2)
    return 0


class _Orderer:
    """Depth first, so that each value is made just before its use and few are live at once."""

    def __init__(self, g: Graph, placement: Placement) -> None:
        self.g, self.placement = g, placement
        self.done: set[int] = set()

    def region(
        self, region: Region, steps: Sequence[Step], roots: Sequence[int] = (), late: int = 0
    ) -> list[Statement]:
        """Each of `steps` after what it reads. The last `late` of them wait for all the rest."""
        items: list[Step | Statement] = []
        for root in roots:
            items += self._visit(region, root)
        for k, step in enumerate(steps):
            for source in step.sources:
                items += self._visit(region, source)
            items += [step] if k < len(steps) - late else []
        return _cut([*items, *steps[len(steps) - late :]])

    def _visit(self, region: Region, root: int) -> Iterator[Step | Statement]:
        g, home = self.g, self.placement.home
        pending: list[int | list[Any]] = [root]
        while pending:
            i = pending.pop()
            if isinstance(i, list):
                yield from i
                continue
            if i < 0:
                yield from self._finish(~i)
                continue
            i = g.args[i][0] if g.op[i] in MEMBERS else i
            if i in self.done or home.get(i) is not region:
                continue
            self.done.add(i)
            if g.op[i] == "pack":
                for k, item in reversed(list(enumerate(g.args[i]))):
                    pending += [[Step("store", i, (item,), (k, 0))], item]
                yield Step("reserve", i)
            else:
                pending += [~i, *sorted(self._inputs(i), reverse=True)]

    def _inputs(self, i: int) -> Sequence[int]:
        g, placement = self.g, self.placement
        if i not in placement.bodies:
            return g.args[i]
        inputs = [*g.args[i], *(n for body in placement.bodies[i] for n in body.needs)]
        if g.op[i] == "loop":
            inputs += [g.attr[i].initial[c] for c in placement.carries(i)]
        return inputs

    def _finish(self, i: int) -> Iterator[Step | Statement]:
        op = self.g.op[i]
        if op == "loop":
            yield from self._loop(i)
        elif op == "branch":
            yield from self._branch(i)
        elif op not in ("operand", "table") and not self.g.is_fixed_load(i):
            yield Step("compute", i, self.g.args[i])

    def _loop(self, unit: int) -> Iterator[Step | Statement]:
        g, loop = self.g, self.g.attr[unit]
        carries, stores = self.placement.carries(unit), []
        for member in reversed(self.placement.members[unit]):
            if g.op[member] == "stack":
                yield Step("reserve", member)
                stride = g.size[member] // loop.count
                for k, item in enumerate(g.args[member][1:]):
                    stores.append(Step("store", member, (item, loop.index), (k, stride)))
        yield from (Step("move", c, (loop.initial[c],)) for c in carries)
        moves = [Step("move", c, (loop.following[c],)) for c in carries if loop.following[c] != c]
        body = self.region(self.placement.bodies[unit][0], stores + moves, late=len(moves))
        body = write_in_place(g, self.placement, unit, body)
        if loop.count is None:
            yield Repeat(loop.going, None, body)
        else:
            yield Repeat(loop.index, loop.count, body, idle_from(g, self.placement, unit))

    def _branch(self, unit: int) -> Iterator[Step | Statement]:
        g, members = self.g, self.placement.members[unit][::-1]
        (condition,), (yes, no) = g.args[unit], self.placement.bodies[unit]
        kind = "blend" if condition in self.placement.varying else "move"
        taken = [Step("move", i, (g.args[i][1],)) for i in members]
        read = [i for i in members if g.args[i][2] != g.unread(g.dtype[i])]
        skipped = [Step(kind, i, (g.args[i][2], condition)) for i in read]
        yield When(condition, True, self.region(yes, taken))
        if skipped:
            yield When(condition, False, self.region(no, skipped))


def _cut(items: Sequence[Step | Statement]) -> list[Statement]:
    statements: list[Statement] = []
    for item in items:
        last = statements[-1] if statements else None
        if not isinstance(item, Step):
            statements.append(item)
        elif isinstance(last, Segment) and len(last.steps) < SEGMENT_STEPS:
            last.steps.append(item)
        else:
            statements.append(Segment([item]))
    return statements
