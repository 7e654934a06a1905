"""Lay a program's buffers out in one arena, like variables in registers.

The two ends of a copy share their memory unless they interfere (coalescing; Chaitin 1982), which
updates arrays in place and lets steps write straight to carried values and to results. Then a
linear scan over live intervals (Poletto and Sarkar 1999) reuses the memory of dead buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kinegrad.compiler.passes.allocation import ALIGNMENT
from kinegrad.compiler.programs.liveness import Liveness, mask_of
from kinegrad.compiler.programs.steps import (
    BranchStep,
    LoopStep,
    MapStep,
    Step,
    all_steps,
    buffers_read,
    buffers_written,
)
from kinegrad.compiler.programs.views import Buffer

_WORD = 8  # bytes


class ArenaLayout:
    """`offsets` [bytes] places each buffer that is its own `home`, unless it lies elsewhere."""

    def __init__(self, buffers: Sequence[Buffer], liveness: Liveness) -> None:
        self._buffers, self._liveness = buffers, liveness
        self._merged: dict[Buffer, Buffer] = {}
        self._coalesce()
        self._intervals: dict[Buffer, list[int]] = {}
        self._measure(liveness.steps, 0)
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self._place()

    def home(self, buffer: Buffer) -> Buffer:
        """The buffer whose memory this one uses."""
        while buffer in self._merged:
            buffer = self._merged[buffer]
        return buffer

    def is_needless(self, step: MapStep) -> bool:
        return step.is_move and self.home(step.sources[0].buffer) is self.home(step.target.buffer)

    def _coalesce(self) -> None:
        """A buffer interferes with all that is read or live when it is written, but for a move."""
        interferes: dict[Buffer, int] = defaultdict(int)
        for step in all_steps(self._liveness.steps):
            written = buffers_written(step)
            others = self._liveness.after[step] | mask_of([*written, *buffers_read(step)])
            if isinstance(step, MapStep) and step.is_move:
                others &= ~mask_of(buffers_read(step))
            for buffer in written:
                interferes[buffer] |= others
        members = {buffer: 1 << buffer.number for buffer in interferes}
        for _, move in sorted(_moves(self._liveness.steps, 0), key=lambda item: -item[0]):
            a, b = self.home(move.sources[0].buffer), self.home(move.target.buffer)
            a, b = (b, a) if a.port is not None else (a, b)
            if a is b or a.port is not None or a.is_read_only or b.is_read_only:
                continue
            if not (interferes[a] & members[b] or interferes[b] & members[a]):
                self._merged[a] = b
                interferes[b] |= interferes[a]
                members[b] |= members[a]

    def _measure(self, steps: Sequence[Step], position: int) -> int:
        """Number the steps from `position`, and extend the intervals of the buffers they touch."""
        for step in steps:
            start = position = position + 1
            touched = [*buffers_read(step), *buffers_written(step)]
            if isinstance(step, LoopStep | BranchStep):
                for block in step.blocks:
                    position = self._measure(block, position)
            if isinstance(step, LoopStep):
                bits = f"{self._liveness.around[step]:b}"[::-1]
                touched += [self._buffers[k] for k, bit in enumerate(bits) if bit == "1"]
            for buffer in touched:
                interval = self._intervals.setdefault(self.home(buffer), [start, position])
                interval[:] = min(interval[0], start), position
        return position

    def _place(self) -> None:
        events = [
            (position, ends, buffer.number)
            for buffer, interval in self._intervals.items()
            if buffer.port is None and not buffer.is_read_only
            for ends, position in enumerate(interval)
        ]
        free: dict[int, list[int]] = defaultdict(list)
        for _, ends, number in sorted(events):
            buffer = self._buffers[number]
            size = buffer.size * buffer.width
            size = _WORD if size <= _WORD else size + -size % ALIGNMENT
            if ends:
                free[size].append(self.offsets[buffer])
                continue
            if not free[size]:
                start, self.size = self.size, self.size + max(size, ALIGNMENT)
                free[size] = [*range(start, self.size, size)]
            self.offsets[buffer] = free[size].pop()


def _moves(steps: Sequence[Step], depth: int) -> Iterator[tuple[int, MapStep]]:
    """The copies of whole buffers, each with the number of loops around it."""
    for step in steps:
        if isinstance(step, LoopStep | BranchStep):
            for block in step.blocks:
                yield from _moves(block, depth + isinstance(step, LoopStep))
        elif isinstance(step, MapStep) and step.is_move:
            yield depth, step
