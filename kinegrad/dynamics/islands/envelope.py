"""Cholesky factorisation of a matrix of 6 x 6 blocks in envelope (skyline) storage, in place.

Block row p holds the columns from p up to its `reach`. Rows are eliminated from the last to the
first, so all fill-in lies within that envelope. The factor is a block upper triangle U, with
H = U U'. There is room for a dense matrix, but only the part in use is ever touched.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import unread
from kinegrad.dynamics.islands.blocks import WIDTH
from kinegrad.dynamics.islands.graph import Islands, IslandSpan
from kinegrad.numerics.arrays import add_at, put, take
from kinegrad.numerics.linalg import dot, matmul, matvec, pack_lower, unpack_lower
from kinegrad.numerics.loops import for_range


class Envelope(NamedTuple):
    diagonal: Array  # [rank]: a packed lower triangle. That of a factor is the block's inverse
    blocks: Array  # [position]: those above the diagonal


def allocate(size: int) -> Envelope:
    """Room for any matrix of this many block rows."""
    shapes = (size, WIDTH * (WIDTH + 1) // 2), (size * (size - 1) // 2, WIDTH, WIDTH)
    return Envelope(*(unread(jax.ShapeDtypeStruct(x, jnp.result_type(float))) for x in shapes))


def position(islands: Islands, row: Array, column: Array) -> Array:
    """Where a block above the diagonal lies in `Envelope.blocks`."""
    return take(islands.offset, row) - row - 1 + column


def clear(islands: Islands, span: IslandSpan, matrix: Envelope) -> Envelope:
    """Zero the blocks above the diagonal."""
    first, end = take(islands.offset, span.start), take(islands.offset, span.end)
    blocks = for_range(first, end, lambda k, x: put(x, k, jnp.zeros((WIDTH, WIDTH))), matrix.blocks)
    return Envelope(matrix.diagonal, blocks)


def _inverse_pivot(factor: Envelope, row: Array) -> Array:
    return jnp.where(np.tri(WIDTH, dtype=bool), unpack_lower(take(factor.diagonal, row)), 0.0)


def factorize(islands: Islands, span: IslandSpan, matrix: Envelope) -> Envelope:
    """The bordering method, which completes one row of the factor at a time."""

    def factor_row(k: Array, matrix: Envelope) -> Envelope:
        row = span.end - 1 - k
        reach = take(islands.reach, row)

        def factor_block(k: Array, carry: Any) -> Any:
            (blocks, pivot), column = carry, reach - 1 - k

            def eliminate(later: Array, block: Array) -> Array:
                own, other = (take(blocks, position(islands, x, later)) for x in (row, column))
                return block - matmul(own, other.T)

            at = position(islands, row, column)
            shared_reach = jnp.minimum(reach, take(islands.reach, column))
            block = for_range(column + 1, shared_reach, eliminate, take(blocks, at))
            block = matmul(block, _inverse_pivot(matrix, column).T)
            return put(blocks, at, block), pivot - pack_lower(matmul(block, block.T))

        start = matrix.blocks, take(matrix.diagonal, row)
        blocks, pivot = for_range(0, reach - 1 - row, factor_block, start)
        lower = lax.linalg.cholesky(unpack_lower(pivot), symmetrize_input=False)
        inverse = lax.linalg.triangular_solve(lower, jnp.eye(WIDTH), left_side=True, lower=True)
        return Envelope(put(matrix.diagonal, row, pack_lower(inverse)), blocks)

    return for_range(0, span.end - span.start, factor_row, matrix)


def solve(islands: Islands, span: IslandSpan, factor: Envelope, b: Array) -> tuple[Array, Array]:
    """Overwrite the span's rows of `b` (ranks, 6) with x = H^-1 b. Also returns b' x."""

    def block_at(row: Array, column: Array) -> Array:
        return take(factor.blocks, position(islands, row, column))

    def substitute(k: Array, carry: Any) -> Any:
        (y, norm_sq), row = carry, span.end - 1 - k

        def subtract(column: Array, rest: Array) -> Array:
            return rest - matvec(block_at(row, column), take(y, column))

        rest = for_range(row + 1, take(islands.reach, row), subtract, take(y, row))
        solved = matvec(_inverse_pivot(factor, row), rest)
        return put(y, row, solved), norm_sq + dot(solved, solved)

    def substitute_transposed(row: Array, x: Array) -> Array:
        solved = matvec(_inverse_pivot(factor, row).T, take(x, row))

        def subtract(column: Array, x: Array) -> Array:
            return add_at(x, column, -matvec(block_at(row, column).T, solved))

        return for_range(row + 1, take(islands.reach, row), subtract, put(x, row, solved))

    y, norm_sq = for_range(0, span.end - span.start, substitute, (b, jnp.zeros((), b.dtype)))
    return for_range(span.start, span.end, substitute_transposed, y), norm_sq
