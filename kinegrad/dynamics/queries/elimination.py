"""Gaussian elimination as one short loop, for dense systems that are solved only now and then.

`linalg.spd_solve` runs several times faster, but its code grows with the cube of the size.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, jit, take
from kinegrad.numerics.linalg import spd_solve

# Rows. Below these the unrolled code is as short, and above them the model runs on XLA.
_LOOPED_SIZES = range(7, 129)


def compact_spd_solve(matrix: Array, b: Array) -> Array:
    """Solve a symmetric positive definite system, for `b` (n,) or (n, k)."""
    if loops.is_parallel() or len(b) not in _LOOPED_SIZES or not b.size:
        return spd_solve(matrix, b)
    x: Array = lax.custom_linear_solve(
        lambda x: matrix @ x, b, lambda _, b: _eliminate(matrix, b), symmetric=True
    )
    return x


@jit
def _eliminate(matrix: Array, b: Array) -> Array:
    """Clear the entries below the diagonal, and then those above it, by subtracting rows."""
    n = len(b)
    before, after = (index.astype(np.int32) for index in np.triu_indices(n, 1))
    pivots, targets = np.r_[before, n - 1 - before], np.r_[after, n - 1 - after]

    def entry(rows: Array, i: Array, j: Array) -> Array:
        return lax.dynamic_slice(rows, (i, j), (1, 1), allow_negative_indices=False)[0]

    def clear(rows: Array, indices: tuple[Array, Array]) -> Any:
        j, i = indices
        row = take(rows, i) - entry(rows, i, j) / entry(rows, j, j) * take(rows, j)
        rows = lax.dynamic_update_slice(rows, row[None], (i, 0 * j), allow_negative_indices=False)
        # A small pivot would magnify what rounding leaves of this entry.
        zero = jnp.zeros((1, 1), rows.dtype)
        return lax.dynamic_update_slice(rows, zero, (i, j), allow_negative_indices=False), None

    rows = lax.scan(clear, cat(matrix, b.reshape(n, -1)), (pivots, targets))[0]
    x = lax.map(lambda i: take(rows, i)[n:] / entry(rows, i, i), np.arange(n, dtype=np.int32))
    solution: Array = x.reshape(b.shape)
    return solution
