"""The scheduled form of a graph: instructions, in segments, loops and conditionals."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Opcode(enum.Enum):
    COMPUTE = enum.auto()  # evaluate the node `target`
    RESERVE = enum.auto()  # start the life of the buffer `target`, which later stores fill
    MOVE = enum.auto()  # `target = sources[0]`
    BLEND = enum.auto()  # the same, in the lanes where `sources[1]` equals `immediate`
    UPDATE = enum.auto()  # the same, in the lanes where `sources[1:]` equal `immediate`
    # Write `sources[0]`, a value or a buffer, into the buffer `target`. `immediate` is an offset
    # and a stride, which multiplies the index `sources[1]` if there is one.
    STORE = enum.auto()
    EXPORT = enum.auto()  # copy the buffer `sources[0]` out, as result number `immediate`


class Instruction(NamedTuple):
    """One operation of a schedule. `target` and `sources` are nodes of the graph."""

    opcode: Opcode
    target: int | None
    sources: tuple[int, ...] = ()
    immediate: Any = None


@dataclass(eq=False)
class Segment:
    """Straight-line code, whose values can stay in registers."""

    instructions: list[Instruction]


@dataclass(eq=False)
class LoopStatement:
    """Runs `count` times with `control` as the counter, or else while `control` holds in any lane.

    A counted loop ends early once its counter has reached `limit` in every lane.
    """

    control: int
    count: int | None
    body: list[Statement]
    node: int  # the loop in the graph
    limit: int | None = None


@dataclass(eq=False)
class IfStatement:
    """Runs if `control == polarity` in any lane."""

    control: int
    polarity: bool
    body: list[Statement]


Statement = Segment | LoopStatement | IfStatement


def all_instructions(statements: Sequence[Statement]) -> list[Instruction]:
    instructions = []
    for s in statements:
        instructions += s.instructions if isinstance(s, Segment) else all_instructions(s.body)
    return instructions


def edit_instructions(
    statements: list[Statement], edit: Callable[[Instruction], Instruction | None]
) -> None:
    """Replace or delete each instruction, and drop the segments and branches left empty."""
    remaining = []
    for s in statements:
        if isinstance(s, Segment):
            s.instructions = [*filter(None, map(edit, s.instructions))]
        else:
            edit_instructions(s.body, edit)
        if isinstance(s, LoopStatement) or (s.instructions if isinstance(s, Segment) else s.body):
            remaining.append(s)
    statements[:] = remaining
