"""The intermediate representation of a program: steps on buffers, in loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.ir.grid import GridLayout
from kinegrad.compiler.programs.views import ArrayView, Buffer


class ScalarFunction(NamedTuple):
    """`rule(g, *params, *elements)` adds it to a graph. Equal ones share their machine code."""

    rule: Callable[..., int]
    params: tuple[Any, ...] = ()


IDENTITY = ScalarFunction(lambda g, x: x)


@dataclass(eq=False)
class MapStep:
    """`target[i] = function(*sources[i])` for each index i of the shape that they all have.

    With a `reduction`, such as "sum", it combines the values along the axes where the target's
    stride is zero. The target may be the first source, but shares no memory with another.
    """

    function: ScalarFunction
    target: ArrayView
    sources: Sequence[ArrayView]
    reduction: str | None = None

    @property
    def is_move(self) -> bool:
        """Whether it would do nothing if its source and its target were one buffer."""
        if self.function is not IDENTITY or self.reduction:
            return False
        (source,), target = self.sources, self.target
        return source.is_whole and target.is_whole and source.buffer.stored == target.buffer.stored


@dataclass(eq=False)
class LaunchStep:
    """A kernel's call. Its operands are contiguous, and its results are whole buffers."""

    row: RowFunction
    layout: GridLayout
    lanes: int
    operands: Sequence[ArrayView]
    results: Sequence[ArrayView]


@dataclass(eq=False)
class DeclareStep:
    """Begins the life of a buffer that later steps write piece by piece."""

    buffer: Buffer


@dataclass(eq=False)
class LoopStep:
    """Runs its first block, and ends unless `control` holds. Then runs its second, and repeats."""

    control: ArrayView
    blocks: list[list[Step]]


@dataclass(eq=False)
class BranchStep:
    """Runs the block with the number in `control`, or the last if there is none."""

    control: ArrayView
    blocks: list[list[Step]]


Step = MapStep | LaunchStep | DeclareStep | LoopStep | BranchStep


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, LoopStep | BranchStep):
            for block in step.blocks:
                yield from all_steps(block)


def buffers_read(step: Step) -> list[Buffer]:
    """Those that the step itself reads, apart from any blocks in it."""
    if isinstance(step, MapStep):
        shifts = [x.shift for x in (step.target, *step.sources) if x.shift]
        return [x.buffer for x in (*step.sources, *shifts)]
    if isinstance(step, LaunchStep):
        return [x.buffer for x in step.operands]
    return [] if isinstance(step, DeclareStep) else [step.control.buffer]


def buffers_written(step: Step) -> list[Buffer]:
    if isinstance(step, MapStep):
        return [step.target.buffer]
    if isinstance(step, LaunchStep):
        return [y.buffer for y in step.results]
    return [step.buffer] if isinstance(step, DeclareStep) else []


def replaces_all(step: Step) -> bool:
    """Whether nothing is left of what the written buffers held before."""
    return not isinstance(step, MapStep) or step.reduction is not None or step.target.is_whole
