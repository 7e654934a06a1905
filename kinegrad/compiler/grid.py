"""Lay a grid of batch axes out on SIMD lanes and loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Grid = tuple[int, ...]
Axes = tuple[tuple[bool, ...], ...]


class Layout(NamedTuple):
    """The grid as a kernel sees it. Its first axis, if any, goes across lanes and threads."""

    groups: list[list[int]]  # the original axes that make up each new one
    grid: Grid
    axes: Axes

    def arrange(self, x: Any, has: Sequence[bool]) -> Any:
        """An argument with the original axes `has`, in this layout."""
        own = [k for k, h in enumerate(has) if h]
        groups = [[own.index(k) for k in group] for group in self.groups if has[group[0]]]
        order = [k for group in groups for k in group]
        order += [k for k in range(x.ndim) if k not in order]
        sizes = [math.prod(x.shape[k] for k in group) for group in groups]
        return x.transpose(order).reshape(*sizes, *x.shape[len(own) :])

    def restore(self, y: Any, grid: Grid) -> Any:
        """A result in this layout, on the original `grid`."""
        order = [k for group in self.groups for k in group]
        order += [k for k in range(len(grid)) if k not in order]
        y = y.reshape(*(grid[k] for k in order), *y.shape[len(self.grid) :])
        return y.transpose(*map(order.index, range(len(grid))), *range(len(grid), y.ndim))


def lay_out(grid: Grid, axes: Axes, sizes: Sequence[int], lanes: int) -> Layout:
    """Merge axes that the same arguments have, and order them. `sizes` are those of one row.

    An axis that reaches more arguments goes further out, so that whatever is constant along the
    inner axes (the primal, for a batch of tangents) is computed outside their loops.
    """
    merged: dict[tuple[bool, ...], list[int]] = {}
    for k, length in enumerate(grid):
        if length > 1:
            merged.setdefault(tuple(has[k] for has in axes), []).append(k)
    lengths = {users: math.prod(grid[k] for k in group) for users, group in merged.items()}

    def reach(users: tuple[bool, ...]) -> int:
        return sum(size for size, used in zip(sizes, users, strict=True) if used)

    order = sorted(merged, key=reach, reverse=True)
    if order:
        across = max(order, key=lambda users: min(lengths[users], lanes))
        order = [across, *(users for users in order if users != across)]
    return Layout(
        [merged[users] for users in order],
        tuple(lengths[users] for users in order),
        tuple(tuple(users[i] for users in order) for i in range(len(axes))),
    )
