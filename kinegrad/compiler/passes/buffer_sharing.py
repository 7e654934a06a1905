"""Updates in place: a buffer takes over the memory of the one it is made from, if that is dead.

This is copy coalescing on the finished schedule, so it is right whatever the order. Where the old
buffer is read again later, the new one gets memory of its own, and code generation copies it.
"""

from __future__ import annotations

from collections.abc import Sequence

from kinegrad.compiler.ir.graph import GIVEN_BUFFERS, Graph
from kinegrad.compiler.ir.statements import (
    Instruction,
    LoopStatement,
    Opcode,
    Segment,
    Statement,
    edit_instructions,
)


class _LastReads:
    """The position after which each buffer is dead, and the instructions that make buffers."""

    def __init__(self, g: Graph) -> None:
        self.g, self.position = g, 0
        self.last: dict[int, int] = {}
        self.writes: list[tuple[int, Instruction]] = []
        # Where each buffer is first written. The results of a loop are under the loop's node.
        self._defined: dict[int, int] = {}
        # For each enclosing loop, its start and the older buffers that every iteration reads.
        self._open_loops: list[tuple[int, list[int]]] = []

    def _read(self, buffer: int) -> None:
        g = self.g
        self.last[buffer] = self.position
        defined = self._defined.get(g.args[buffer][0] if g.op[buffer] == "final" else buffer, 0)
        for start, reread in self._open_loops:
            if start > defined:
                reread.append(buffer)
                break

    def walk(self, statements: Sequence[Statement]) -> None:
        size = self.g.size
        for s in statements:
            if isinstance(s, Segment):
                for instruction in s.instructions:
                    self.position += 1
                    for source in instruction.sources:
                        if source in size:
                            self._read(source)
                    if instruction.target in size:
                        self._defined.setdefault(instruction.target, self.position)
                        self.writes.append((self.position, instruction))
            elif isinstance(s, LoopStatement):
                next_values = self.g.attr[s.node].next_values
                self.loop(s.body, [c for c in next_values if c in size])
                self._defined[s.node] = self.position
                self.last |= {c: self.position for c, i in next_values.items() if c == i}
            else:
                self.walk(s.body)

    def loop(self, body: Sequence[Statement], carried: Sequence[int] = ()) -> None:
        self.position += 1
        self._defined |= dict.fromkeys(carried, self.position)  # anew in each iteration
        self._open_loops.append((self.position, []))
        self.walk(body)
        self.position += 1
        self.last |= dict.fromkeys(self._open_loops.pop()[1], self.position)


def share_buffers(
    g: Graph, prologue: list[Statement], per_block: list[Statement], varying: set[int]
) -> dict[int, int]:
    """For each buffer that lies in the memory of an earlier one, the first that lay there.

    Removes from the statements the copies that this makes needless.
    """
    reads = _LastReads(g)
    shared: dict[int, int] = {}
    reads.walk(prologue)
    reads.loop(per_block)

    def home(buffer: int) -> int:
        buffer = g.args[buffer][1] if g.op[buffer] == "final" else buffer
        return shared.get(buffer, buffer)

    for position, (_, target, sources, _) in reads.writes:
        assert target is not None
        if g.op[target] == "carry":
            inherits = sources[0] == g.attr[target].initial[target]
        elif g.op[target] == "choice":
            unchanged = g.predecessor(target)
            inherits = unchanged not in (None, sources[0]) and home(unchanged) == home(sources[0])
        else:
            inherits = g.op[target] == "update"
        if not inherits or g.op[source := sources[0]] in GIVEN_BUFFERS:
            continue
        if reads.last[source] <= position and (source in varying) == (target in varying):
            shared[target] = home(source)

    def is_needless(x: Instruction) -> bool:
        return (
            x.opcode is Opcode.MOVE and x.target in g.size and home(x.target) == home(x.sources[0])
        )

    for statements in (prologue, per_block):
        edit_instructions(statements, lambda x: None if is_needless(x) else x)
    return shared
