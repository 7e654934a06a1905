"""What a schedule is made of: steps, and the segments, loops and branches that hold them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Step(NamedTuple):
    """One of:

    compute    `target` is its own node's operation
    reserve    `target` is a buffer that later steps fill
    move       `target = sources[0]`
    blend      `target = sources[0]`, in the lanes where `sources[1]` is false
    update     `target = sources[0]`, in the lanes where `sources[1:]` equal `detail`
    store      `sources[0]`, a value or a buffer, goes to `target` at the offset `detail[0]`,
               plus `detail[1]` times `sources[1]` if there is one
    export     the buffer `sources[0]` is result number `detail`
    """

    kind: str
    target: int | None
    sources: tuple[int, ...] = ()
    detail: Any = None


@dataclass(eq=False)
class Segment:
    steps: list[Step]


@dataclass(eq=False)
class Repeat:
    """`count` times with `control` as the counter, or else while `control` holds in any lane.

    A counted loop ends early once its counter has reached `limit` in every lane.
    """

    control: int
    count: int | None
    body: list[Statement]
    limit: int | None = None


@dataclass(eq=False)
class When:
    """Runs if `control == wanted` in any lane."""

    control: int
    wanted: bool
    body: list[Statement]


Statement = Segment | Repeat | When


def all_steps(statements: Sequence[Statement]) -> Iterator[Step]:
    for s in statements:
        yield from s.steps if isinstance(s, Segment) else all_steps(s.body)
