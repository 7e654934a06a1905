"""Linear algebra on small matrices, in forms that trace quickly and keep structural zeros."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import resident
from kinegrad.numerics.arrays import cat, jit, rows

_MAX_UNROLLED_ROWS = 12  # of a dense matrix
_MAX_LOOPED_ROWS = 128  # a kernel can factor a larger matrix only by using its zeros
_MAX_MASK_SIZE = 1 << 17  # a kernel does not see the zeros of a larger constant


@jit
def dot(a: Any, b: Any) -> Array:
    return jnp.sum(a * b, -1)


def length(v: Array) -> Array:
    """The Euclidean norm along the last axis, with the derivative 0 at zero."""
    norm_sq = dot(v, v)
    nonzero = norm_sq > 0
    return jnp.where(nonzero, jnp.sqrt(jnp.where(nonzero, norm_sq, 1.0)), 0.0)


@jit
def matvec(a: Array, v: Array) -> Array:
    return jnp.sum(a * v[..., None, :], -1)


@jit
def matmul(a: Array, b: Array) -> Array:
    """The product of stacks of small matrices, as a sum of products, which XLA fuses."""
    return jnp.sum(a[..., None] * b[..., None, :, :], -2)


@jit
def outer(a: Array, b: Array) -> Array:
    return a[..., :, None] * b[..., None, :]


def masked_sums(mask: np.ndarray, x: Array) -> Array:
    """`mask @ x`, for a constant matrix of zeros and ones. A huge sparse one becomes a gather."""
    if mask.size <= _MAX_MASK_SIZE or (width := int(mask.sum(1).max())) > mask.shape[1] // 8:
        return jnp.matmul(mask, x)
    row, column = np.nonzero(mask)
    terms = np.full((len(mask), max(width, 1)), len(x))
    terms[row, np.arange(len(row)) - np.searchsorted(row, row)] = column
    return rows(jnp.concatenate([x, jnp.zeros_like(x[:1])]), terms).sum(1)


def symmetric(a: Array) -> Array:
    """The symmetric matrix with the lower triangle of `a`, so the upper one is never computed."""
    return jnp.where(np.tri(a.shape[-1], dtype=bool), a, a.mT)


def pack_lower(a: Array) -> Array:
    """The lower triangle of a matrix, row by row."""
    return rows(a.ravel(), np.flatnonzero(np.tri(len(a))))


def unpack_lower(x: Array) -> Array:
    """The symmetric matrices whose lower triangles lie along the last axis."""
    size = math.isqrt(2 * x.shape[-1])
    indices = np.cumsum(np.tri(size, dtype=int)).reshape(size, size) - 1
    return rows(x.T, np.where(np.tri(size), indices, indices.T)).T


@jit
def spd_solve(matrix: Array, b: Array) -> Array:
    """Solve a symmetric positive definite system, by a Cholesky factorisation in reverse order.

    That is the LTL factorisation (Featherstone 2008, section 6.5). It eliminates the leaves of a
    kinematic tree first, so the factor of a mass matrix has no fill-in.
    """
    if b.size == 0:
        return b
    return _cholesky_solve(matrix[::-1, ::-1], b[::-1])[::-1]


@jit
def dense_spd_solve(matrix: Array, b: Array) -> Array:
    """`spd_solve` for a matrix without zeros, which a kernel factors in loops if it is not tiny.

    It reads only the lower triangle, but its derivative reads the whole tangent.
    """
    if len(matrix) > _MAX_LOOPED_ROWS:
        return spd_solve(symmetric(matrix), b)
    return _cholesky_solve(resident(matrix) if len(matrix) > _MAX_UNROLLED_ROWS else matrix, b)


def _cholesky_solve(matrix: Array, b: Array) -> Array:
    factor, x = lax.linalg.cholesky(matrix, symmetrize_input=False), b.reshape(len(b), -1)
    for transposed in (False, True):
        x = lax.linalg.triangular_solve(
            factor, x, left_side=True, lower=True, transpose_a=transposed
        )
    return x.reshape(b.shape)


@jit
def unsymmetric_solve(matrix: Array, b: Array) -> Array:
    """Solve by Gaussian elimination, in reverse order as `spd_solve` does.

    There is no pivoting, so the diagonal must dominate enough.
    """
    augmented, pivot_rows = cat(b[:, None], matrix), []
    while len(augmented):
        pivot_rows.append(augmented[-1, :-1] * (1 / augmented[-1, -1]))
        augmented = augmented[:-1, :-1] - augmented[:-1, -1:] * pivot_rows[-1]
    x = b[:0]
    for row in reversed(pivot_rows):
        x = jnp.append(x, row[0] - dot(row[1:], x))
    return x
