"""Liveness analysis on structured steps, which also removes the dead ones.

It is a backward data-flow analysis (Aho et al. 2006, section 9.2.5) in which only a live step keeps
its operands alive, so a carried value that nothing reads after its loop goes too. A set of buffers
is a bit mask of their numbers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kinegrad.compiler.programs.steps import (
    BranchStep,
    LoopStep,
    Step,
    all_steps,
    buffers_read,
    buffers_written,
    replaces_all,
)
from kinegrad.compiler.programs.views import Buffer


def mask_of(buffers: Iterable[Buffer]) -> int:
    mask = 0
    for buffer in buffers:
        mask |= 1 << buffer.number
    return mask


class Liveness:
    """`steps` are those that the `results` need. The blocks in them are pruned in place."""

    def __init__(self, steps: Sequence[Step], results: Iterable[Buffer]) -> None:
        self.after: dict[Step, int] = {}  # what is live after each live step
        self.around: dict[Step, int] = {}  # and from one trip of each loop to the next
        self._masks = {step: self._effects(step) for step in all_steps(steps)}
        self.at_start = self._through(steps, mask_of(results))
        self.steps = self._pruned(steps)

    @staticmethod
    def _effects(step: Step) -> tuple[int, int, int]:
        """What a step reads, what it or a step in it writes, and what it leaves nothing of."""
        written = mask_of(x for inner in all_steps([step]) for x in buffers_written(inner))
        return mask_of(buffers_read(step)), written, written if replaces_all(step) else 0

    def _through(self, steps: Sequence[Step], live: int) -> int:
        """What is live before these steps. The sets only grow from one visit to the next."""
        for step in reversed(steps):
            read, written, replaced = self._masks[step]
            if not written & live:
                continue
            self.after[step] = live
            if isinstance(step, LoopStep):
                live = self._through_loop(step, live | read)
            elif isinstance(step, BranchStep):
                for before in [self._through(block, live) for block in step.blocks]:
                    read |= before
                live = read
            else:
                live = live & ~replaced | read
        return live

    def _through_loop(self, loop: LoopStep, at_exit: int) -> int:
        head, body = loop.blocks
        while True:
            known = self.around.get(loop, 0)
            self.around[loop] = self._through(head, at_exit | self._through(body, known))
            if self.around[loop] == known:
                return known

    def _pruned(self, steps: Sequence[Step]) -> list[Step]:
        kept = [step for step in steps if step in self.after]
        for step in kept:
            if isinstance(step, LoopStep | BranchStep):
                step.blocks = [*map(self._pruned, step.blocks)]
        return kept
