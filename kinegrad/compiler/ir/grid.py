"""Map a grid of batch axes onto SIMD lanes and loops, by coalescing and reordering its axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Grid = tuple[int, ...]  # the length of each batch axis
Axes = tuple[tuple[bool, ...], ...]  # `axes[i][k]` is whether argument i has batch axis k


class GridLayout(NamedTuple):
    """The grid as a kernel sees it. Its first axis, if any, goes across lanes and threads."""

    groups: list[list[int]]  # the original axes that make up each new one
    grid: Grid
    axes: Axes

    def order(self, has: Sequence[bool], rank: int) -> list[int]:
        """The new order of an argument's axes. `has` says which of the original axes it has."""
        present = [k for k, h in enumerate(has) if h]
        order = [present.index(k) for group in self.groups for k in group if has[k]]
        return order + [k for k in range(rank) if k not in order]

    def arrange(self, x: Any, has: Sequence[bool]) -> Any:
        """Bring an argument into this layout."""
        if not any(has):
            return x
        sizes = [n for n, group in zip(self.grid, self.groups, strict=True) if has[group[0]]]
        return x.transpose(self.order(has, x.ndim)).reshape(*sizes, *x.shape[sum(has) :])

    def restore(self, y: Any, grid: Grid) -> Any:
        """Bring a result from this layout back to the original `grid`."""
        if not grid:
            return y
        order = [k for group in self.groups for k in group]
        order += [k for k in range(len(grid)) if k not in order]
        y = y.reshape(*(grid[k] for k in order), *y.shape[len(self.grid) :])
        return y.transpose(*map(order.index, range(len(grid))), *range(len(grid), y.ndim))


def lay_out(grid: Grid, axes: Axes, sizes: Sequence[int], lanes: int) -> GridLayout:
    """Coalesce the axes that the same arguments have, and order them.

    `sizes` gives the elements in one row of each argument. An axis along which more data varies
    goes further out. Whatever is invariant along the inner axes (the primal, for a batch of
    tangents) is then computed outside their loops.
    """
    merged: dict[tuple[bool, ...], list[int]] = {}
    for k, length in enumerate(grid):
        if length > 1:
            merged.setdefault(tuple(has[k] for has in axes), []).append(k)
    lengths = {users: math.prod(grid[k] for k in group) for users, group in merged.items()}

    def varying_elements(users: tuple[bool, ...]) -> int:
        return sum(size for size, used in zip(sizes, users, strict=True) if used)

    order = sorted(merged, key=varying_elements, reverse=True)
    if order:
        simd_axis = max(order, key=lambda users: min(lengths[users], lanes))
        order = [simd_axis, *(users for users in order if users != simd_axis)]
    return GridLayout(
        [merged[users] for users in order],
        tuple(lengths[users] for users in order),
        tuple(tuple(users[i] for users in order) for i in range(len(axes))),
    )
