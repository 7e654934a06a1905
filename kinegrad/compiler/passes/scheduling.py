"""Instruction scheduling: order each region's nodes, and cut them into short segments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kinegrad.compiler.ir.graph import GIVEN_BUFFERS, Graph
from kinegrad.compiler.ir.statements import (
    IfStatement,
    Instruction,
    LoopStatement,
    Opcode,
    Segment,
    Statement,
)
from kinegrad.compiler.passes.buffer_sharing import share_buffers
from kinegrad.compiler.passes.code_motion import PROJECTIONS, Placement, Region
from kinegrad.compiler.passes.copy_elimination import dynamic_trip_count, write_in_place

# Each segment becomes a function, and short functions keep LLVM's time linear in the size of the
# graph. Neither longer nor shorter ones make kernels faster.
MAX_SEGMENT_LENGTH = 400
_NOT_ONE_INSTRUCTION = GIVEN_BUFFERS | {"loop", "branch", "load"}  # these may be several, or none
_WHILE_TRIP_COUNT = 2  # assumed, in estimates of cost


class Schedule(NamedTuple):
    prologue: list[Statement]  # uniform code, hoisted out of the loop over blocks of rows
    per_block: list[Statement]
    varying: set[int]  # the nodes that may differ between lanes
    shared: dict[int, int]  # for a buffer in the memory of an earlier one, the first that was there
    calls: dict[int, set[int]]  # for each `invoke` node, the starts of the fields that are used


def schedule(g: Graph, results: Sequence[int], batched: bool) -> Schedule:
    placement = Placement(g, results, batched)
    scheduler = _Scheduler(g, placement)
    exports = [Instruction(Opcode.EXPORT, None, (i,), k) for k, i in enumerate(results)]
    per_block = scheduler.region(placement.per_block, exports)
    hoisted = placement.per_block.live_in[::-1]
    prologue = scheduler.region(placement.prologue, [], hoisted) if batched else []
    shared = share_buffers(g, prologue, per_block, placement.varying) if g.overwritten else {}
    calls: dict[int, set[int]] = {}
    for i in (i for i in g.size if g.op[i] == "field" and i in placement.live):
        calls.setdefault(g.args[i][0], set()).add(g.attr[i])
    return Schedule(prologue, per_block, placement.varying, shared, calls)


def estimate_cost(g: Graph, statements: Sequence[Statement], of_calls: Mapping[int, int]) -> int:
    """A rough count of the instructions that these statements execute, callees included."""
    total = 0
    for s in statements:
        if isinstance(s, Segment):
            buffers = [x.target for x in s.instructions if x.target in g.size]
            total += len(s.instructions)
            total += sum(of_calls.get(i) or _looped_cost(g, i) for i in buffers if i)
        else:
            trip_count = (s.count or _WHILE_TRIP_COUNT) if isinstance(s, LoopStatement) else 1
            total += trip_count * estimate_cost(g, s.body, of_calls)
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


class _Scheduler:
    """Depth-first postorder: each value is made just before its use, for low register pressure."""

    def __init__(self, g: Graph, placement: Placement) -> None:
        self.g, self.placement = g, placement
        self.visited: set[int] = set()

    def region(
        self,
        region: Region,
        instructions: Sequence[Instruction],
        roots: Sequence[int] = (),
        deferred: int = 0,
    ) -> list[Statement]:
        """Schedule `roots`, and then each of `instructions` after the nodes that it reads.

        The last `deferred` instructions go at the very end, since they overwrite carried values.
        """
        items: list[Instruction | Statement] = []
        for root in roots:
            self._visit(region, root, items)
        for k, instruction in enumerate(instructions):
            for source in instruction.sources:
                self._visit(region, source, items)
            items += [instruction] if k < len(instructions) - deferred else []
        return _cut_into_segments([*items, *instructions[len(instructions) - deferred :]])

    def _visit(self, region: Region, root: int, items: list[Instruction | Statement]) -> None:
        """Append to `items` the nodes of this region that `root` needs, and then `root`."""
        g, placement, visited = self.g, self.placement, self.visited
        op, args, region_of, runs_after = g.op, g.args, placement.region_of, placement.runs_after
        # The stack holds nodes to visit, `~node` once its inputs are done, and ready instructions.
        stack: list[Any] = [root]
        while stack:
            i = stack.pop()
            if type(i) is not int:
                items.append(i)
                continue
            if i < 0:
                items += self._emit_node(~i)
                continue
            i = args[i][0] if op[i] in PROJECTIONS else i
            if i in visited or region_of.get(i) is not region:
                continue
            visited.add(i)
            if op[i] == "pack":
                undefined = g.undefined(g.dtype[i])
                for k, item in reversed(list(enumerate(args[i]))):
                    if item != undefined:
                        stack += (Instruction(Opcode.STORE, i, (item,), (k, 0)), item)
                items.append(Instruction(Opcode.RESERVE, i))
            elif op[i] in _NOT_ONE_INSTRUCTION or i in runs_after:
                stack.append(~i)
                stack += sorted(self._inputs(i), reverse=True)
            else:
                stack.append(Instruction(Opcode.COMPUTE, i, args[i]))
                stack += sorted(args[i], reverse=True)

    def _inputs(self, i: int) -> Sequence[int]:
        g, placement = self.g, self.placement
        inputs = [*g.args[i], *placement.runs_after.get(i, ())]
        inputs += [n for body in placement.bodies.get(i, ()) for n in body.live_in]
        if g.op[i] == "loop":
            inputs += [g.attr[i].initial[c] for c in placement.carries(i)]
        return inputs

    def _emit_node(self, i: int) -> Iterator[Instruction | Statement]:
        op = self.g.op[i]
        if op == "loop":
            yield from self._loop(i)
        elif op == "branch":
            yield from self._branch(i)
        elif op not in GIVEN_BUFFERS and not self.g.is_fixed_load(i):
            yield Instruction(Opcode.COMPUTE, i, self.g.args[i])

    def _loop(self, loop_node: int) -> Iterator[Instruction | Statement]:
        g, loop = self.g, self.g.attr[loop_node]
        carries, stores = self.placement.carries(loop_node), []
        for result in reversed(self.placement.projections[loop_node]):
            if g.op[result] == "stack":
                yield Instruction(Opcode.RESERVE, result)
                stride = g.size[result] // loop.count
                for k, item in enumerate(g.args[result][1:]):
                    stores.append(
                        Instruction(Opcode.STORE, result, (item, loop.index), (k, stride))
                    )
        yield from (Instruction(Opcode.MOVE, c, (loop.initial[c],)) for c in carries)
        moves = [
            Instruction(Opcode.MOVE, c, (loop.next_values[c],))
            for c in carries
            if loop.next_values[c] != c
        ]
        body = self.region(self.placement.bodies[loop_node][0], stores + moves, deferred=len(moves))
        body = write_in_place(g, self.placement, loop_node, body)
        if loop.count is None:
            yield LoopStatement(loop.condition, None, body, loop_node)
        else:
            limit = dynamic_trip_count(g, self.placement, loop_node)
            yield LoopStatement(loop.index, loop.count, body, loop_node, limit)

    def _branch(self, branch: int) -> Iterator[Instruction | Statement]:
        g, projections = self.g, self.placement.projections[branch][::-1]
        (condition,), (yes, no) = g.args[branch], self.placement.bodies[branch]
        moves: dict[bool, list[Instruction]] = {True: [], False: []}
        # The side that runs second must blend. One that only passes values on is often all that
        # runs, so it goes first.
        second = no not in self.placement.working
        for i in projections:
            values = {True: g.args[i][1], False: g.args[i][2]}
            if (unchanged := g.attr[i]) is not None:
                # An updated buffer is right in all lanes, so it simply replaces the unchanged one.
                side = unchanged == 1
                keep = Instruction(Opcode.MOVE, i, (values[side],))
                yield IfStatement(condition, side, [Segment([keep])])
                moves[not side].append(Instruction(Opcode.MOVE, i, (values[not side],)))
            elif values[False] == g.undefined(g.dtype[i]):
                moves[True].append(Instruction(Opcode.MOVE, i, (values[True],)))
            else:
                moves[not second].append(Instruction(Opcode.MOVE, i, (values[not second],)))
                blend = Opcode.BLEND if condition in self.placement.varying else Opcode.MOVE
                moves[second].append(Instruction(blend, i, (values[second], condition), second))
        for side in (not second, second):
            if moves[side]:
                yield IfStatement(condition, side, self.region(yes if side else no, moves[side]))


def _cut_into_segments(items: Sequence[Instruction | Statement]) -> list[Statement]:
    statements: list[Statement] = []
    for kind, group in itertools.groupby(items, type):
        run: list[Any] = [*group]
        if kind is Instruction:
            starts = range(0, len(run), MAX_SEGMENT_LENGTH)
            run = [Segment(run[k : k + MAX_SEGMENT_LENGTH]) for k in starts]
        statements += run
    return statements
