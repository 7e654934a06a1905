"""`kernel` as one JAX primitive: a row, mapped over a grid of batch axes.

`axes[i][k]` says whether argument i has grid axis k. Grid axes lead, and results have them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kinegrad.compiler import jax_internals, lowering
from kinegrad.compiler.grid import Axes, Grid
from kinegrad.compiler.jax_internals import Spec
from kinegrad.compiler.rows import Flags, Row, fill, pick, spread


def bind(args: Sequence[Any], row: Row, grid: Grid, axes: Axes) -> list[Any]:
    return _KERNEL.bind(args, row=row, grid=grid, axes=axes)


def _bind_some(args: Sequence[Any], used: Flags, row: Row, grid: Grid, axes: Axes) -> list[Any]:
    """The used results, with None for the others."""
    if not any(used):
        return [None] * len(used)
    row, needed = row.pruned(used)
    return spread(bind(pick(args, needed), row, grid, tuple(pick(axes, needed))), used)


def _everywhere(count: int, grid: Grid) -> Axes:
    return ((True,) * len(grid),) * count


def _jvp(
    args: Sequence[Any], tangents: Sequence[Any], *, row: Row, grid: Grid, axes: Axes
) -> tuple[list[Any], list[Any]]:
    if row.whole:  # the rule needs the results that were pruned away
        whole, used = row.whole
        outs, douts = _jvp(args, tangents, row=whole, grid=grid, axes=axes)
        return pick(outs, used), pick(douts, used)
    outs = bind(args, row, grid, axes)
    moving = tuple(t is not None for t in tangents)
    if not any(moving):
        return outs, [None] * len(outs)
    tangent = row.tangent(moving)
    primal = [*args, *outs] if row.rule else list(args)
    reached = tangent.reached([False] * len(primal) + [True] * sum(moving))
    live = tuple(
        r and jnp.issubdtype(y.dtype, jnp.inexact) for r, y in zip(reached, outs, strict=True)
    )
    axes = (*axes, *_everywhere(len(primal) - len(args), grid), *pick(axes, moving))
    return outs, _bind_some(primal + pick(tangents, moving), live, tangent, grid, axes)


def _transpose(
    cotangents: Sequence[Any], args: Sequence[Any], *, row: Row, grid: Grid, axes: Axes
) -> list[Any]:
    linear, known = tuple(x is None for x in args), [x is not None for x in args]
    given = tuple(c is not None for c in cotangents)
    if not any(given):
        return [None] * len(args)
    transposed = row.transposed(linear, given)
    outs = _bind_some(
        pick(args, known) + pick(cotangents, given),
        transposed.reached([False] * sum(known) + [True] * sum(given)),
        transposed,
        grid,
        (*pick(axes, known), *_everywhere(sum(given), grid)),
    )
    sums = [
        y if y is None or all(has) else y.sum([k for k, h in enumerate(has) if not h])
        for y, has in zip(outs, pick(axes, linear), strict=True)
    ]
    return spread(sums, linear)


def _batch(
    size: int, args: Sequence[Any], dims: Sequence[int | None], *, row: Row, grid: Grid, axes: Axes
) -> tuple[list[Any], list[int | None]]:
    """Results that no batched argument reaches stay unbatched, as they do in plain JAX."""
    mapped = [d is not None for d in dims]
    args = [jnp.moveaxis(x, d, 0) if d else x for x, d in zip(args, dims, strict=True)]
    wide = row.reached(mapped)
    wider = tuple((m, *has) for m, has in zip(mapped, axes, strict=True))
    batched = _bind_some(args, wide, row, (size, *grid), wider)
    others = _bind_some(args, tuple(not w for w in wide), row, grid, axes)
    return fill(batched, others), [0 if w else None for w in wide]


def _prune(used: Flags, *, row: Row, grid: Grid, axes: Axes) -> tuple[Flags, dict[str, Any]]:
    """XLA cannot look inside a custom call, so unused results must go here."""
    row, needed = row.pruned(used)
    return needed, {"row": row, "grid": grid, "axes": tuple(pick(axes, needed))}


def _specs(*, row: Row, grid: Grid, axes: Axes) -> list[Spec]:
    return [Spec(grid + s.shape, s.dtype, weak_type=s.weak_type) for s in row.outputs]


@functools.lru_cache(1024)
def _jitted(row: Row, grid: Grid, axes: Axes) -> Callable[..., list[Any]]:
    return jax.jit(lambda *args: bind(args, row, grid, axes))


def _impl(args: Sequence[Any], *, row: Row, grid: Grid, axes: Axes) -> list[Any]:
    with jax.disable_jit(False):
        return _jitted(row, grid, axes)(*args)


_KERNEL = jax_internals.Primitive(
    "kernel",
    impl=_impl,
    specs=_specs,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    prune=_prune,
    xla=lowering.on_xla,
    cpu=lowering.on_cpu,
)
