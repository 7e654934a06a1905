"""Rules for Cholesky and LU factorisation and for triangular solves.

These are the outer-product forms (Golub and Van Loan 2013, chapters 3 and 4), unrolled so that
structural zeros cost nothing. A large dense Cholesky factorisation stays a loop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.arrays import Array, Ids, Index
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import CHOLESKY_ROW_MULTIPLE, dtype_code
from kinegrad.compiler.rules.scalarize import lowers

_MIN_LOOPED_COST = 8_000  # multiplications, as for a dense matrix of 37 rows
_SPARSE_COST_DIVISOR = 40  # a factor that costs under n^3 / this is sparse, and stays unrolled
_MAX_LOOPED_ROWS = 128  # rows. Filling a larger dense matrix takes minutes to compile.
Matrix = list[list[int]]


def _each_matrix(g: GraphBuilder, f: Callable[..., list[Matrix]], *operands: Array) -> list[Ids]:
    batch = operands[0].shape[:-2]
    flat = [arrays.unroll(g, x).reshape(-1, *x.shape[-2:]).tolist() for x in operands]
    results = [np.array(x) for x in zip(*map(f, *flat), strict=True)]
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def _reciprocal(g: GraphBuilder, x: int) -> int:
    return g.div(g.const_like(x, 1), x)


def _substitute(
    g: GraphBuilder, t: Matrix, lower: bool, columns: Matrix, unit_diagonal: bool
) -> Matrix:
    """Forward substitution if `lower`, and else back substitution. Overwrites `columns`."""
    order = list(range(len(t)))[:: 1 if lower else -1]
    for position, i in enumerate(order):
        solved_rows = [j for j in order[:position] if g.value.get(t[i][j]) != 0]
        for x in columns:
            for j in solved_rows:
                x[i] = g.sub(x[i], g.mul(t[i][j], x[j]))
            x[i] = x[i] if unit_diagonal else g.mul(x[i], _reciprocal(g, t[i][i]))
    return columns


class _LDLFactor(NamedTuple):
    """A Cholesky factor as L D L^T. A solve with both of its triangles needs no square root."""

    unit_lower: Matrix  # L, below its diagonal
    inverse_pivots: list[int]  # of the diagonal of D
    inverse_roots: list[int]  # their square roots
    unscaled: dict[tuple[int, ...], list[int]]  # L^-1 b, keyed by the result of `forward` for b

    def forward(self, g: GraphBuilder, columns: Matrix) -> Matrix:
        solved = _substitute(g, self.unit_lower, True, columns, unit_diagonal=True)
        scaled = [list(map(g.mul, x, self.inverse_roots)) for x in solved]
        self.unscaled.update(zip(map(tuple, scaled), solved, strict=True))
        return scaled

    def backward(self, g: GraphBuilder, columns: Matrix) -> Matrix:
        def scaled(x: list[int]) -> list[int]:
            unscaled = self.unscaled.get(tuple(x))
            return list(
                map(g.mul, unscaled, self.inverse_pivots)
                if unscaled
                else map(g.mul, x, self.inverse_roots)
            )

        upper = np.transpose(self.unit_lower).tolist()
        return _substitute(g, upper, False, list(map(scaled, columns)), unit_diagonal=True)


def _factor_in_loops(g: GraphBuilder, a: Array, zero: int) -> Ids:
    n, dtype = a.shape[0], g.dtype[zero]
    if n > _MAX_LOOPED_ROWS:
        raise NotCompilableError(f"it factors a dense {n} x {n} matrix, which suits XLA")
    if not isinstance(a, arrays.LazyArray):
        a = np.where(np.tri(n, dtype=bool), a, g.undefined(dtype))
    lower, shape = arrays.buffer_of(g, a, dtype), (n, n + -n % CHOLESKY_ROW_MULTIPLE)
    return _upper(g, g.buffer("cholesky", dtype, (lower,), shape, n * shape[1])).T


def _upper(g: GraphBuilder, factor: int) -> Ids:
    """The triangle that a `cholesky` buffer holds."""
    shape, zero = g.attr[factor], g.const(0, g.dtype[factor])
    rows = arrays.unroll(g, arrays.in_memory(g, factor, shape))[:, : shape[0]]
    return np.where(np.tri(len(rows), dtype=bool).T, rows, zero)


def _substitute_in_loops(g: GraphBuilder, t: Matrix, lower: bool, columns: Matrix) -> Matrix | None:
    """The solutions, if `t` comes from a `cholesky` node, and else None."""
    factor = g.args[t[0][0]][0] if g.op[t[0][0]] == "load" else t[0][0]
    if g.op[factor] != "cholesky" or not np.array_equal(
        _upper(g, factor), np.transpose(t) if lower else t
    ):
        return None
    dtype, sizes, n = g.dtype[factor], (*g.attr[factor], not lower), len(t)
    solutions = (
        g.buffer("substitute", dtype, (factor, g.pack(b, dtype)), sizes, n) for b in columns
    )
    return [arrays.unroll(g, arrays.in_memory(g, x, (n,))).tolist() for x in solutions]


@lowers("cholesky")
def _cholesky(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    """Factor as L D L^T, which keeps square roots off the critical path.

    A pivot that is not positive gives NaN in its own column, where XLA gives it everywhere.
    """
    zero = g.const(0, dtype_code(eqn.out_types[0].dtype))
    if isinstance(x, arrays.ResidentArray) and len(x.shape) == 2 and x.shape[0] > 1:
        return _factor_in_loops(g, x, zero)

    def factor(a: Matrix) -> list[Matrix]:
        column_counts = np.count_nonzero(np.tril(np.array(a) != zero, -1), axis=0)
        if np.sum(column_counts**2) / 2 > max(_MIN_LOOPED_COST, len(a) ** 3 / _SPARSE_COST_DIVISOR):
            return [_factor_in_loops(g, np.array(a), zero).tolist()]
        factor_entries, unit_lower = ([[zero] * len(a) for _ in a] for _ in range(2))
        inverse_pivots, nan = [], g.const_like(zero, np.nan)
        for j in range(len(a)):
            positive = g.apply("lt", zero, a[j][j])
            below = [i for i in range(j + 1, len(a)) if a[i][j] != zero]
            factor_entries[j][j] = g.apply("sqrt", g.select(positive, a[j][j], nan))
            inverse_pivots.append(g.select(positive, _reciprocal(g, a[j][j]), nan))
            for position, i in enumerate(below):
                factor_entries[i][j] = g.mul(a[i][j], _reciprocal(g, factor_entries[j][j]))
                unit_lower[i][j] = g.mul(a[i][j], _reciprocal(g, a[j][j]))
                for k in below[: position + 1]:
                    a[i][k] = g.sub(a[i][k], g.mul(unit_lower[i][j], a[k][j]))
        inverse_roots = [_reciprocal(g, row[j]) for j, row in enumerate(factor_entries)]
        g.factors[tuple(map(tuple, factor_entries))] = _LDLFactor(
            unit_lower, inverse_pivots, inverse_roots, {}
        )
        return [factor_entries]

    return _each_matrix(g, factor, x)[0]


@lowers("triangular_solve")
def _triangular_solve(g: GraphBuilder, eqn: Equation, a: Array, b: Array) -> Array:
    p = eqn.params
    a, b, lower = arrays.unroll(g, a), arrays.unroll(g, b), p["lower"]
    if p["transpose_a"] == p["left_side"]:
        a, lower = a.swapaxes(-1, -2), not lower

    def substitute(t: Matrix, columns: Matrix) -> list[Matrix]:
        if p["unit_diagonal"]:
            return [_substitute(g, t, lower, columns, unit_diagonal=True)]
        if ldl := g.factors.get(tuple(map(tuple, t) if lower else zip(*t, strict=True))):
            return [ldl.forward(g, columns) if lower else ldl.backward(g, columns)]
        looped = _substitute_in_loops(g, t, lower, columns)
        return [looped or _substitute(g, t, lower, columns, unit_diagonal=False)]

    if p["left_side"]:
        return _each_matrix(g, substitute, a, b.swapaxes(-1, -2))[0].swapaxes(-1, -2)
    return _each_matrix(g, substitute, a, b)[0]


@lowers("lu")
def _lu(g: GraphBuilder, eqn: Equation, x: Array) -> list[Array]:
    """Gaussian elimination with partial pivoting. Each swap of rows is written as selects."""

    def swap_if(condition: int, first: list[int], second: list[int]) -> None:
        for k, (a, b) in enumerate(zip(first, second, strict=True)):
            first[k], second[k] = g.select(condition, b, a), g.select(condition, a, b)

    def factor(a: Matrix) -> list[list[Index]]:
        width, pivots = len(a[0]), []
        rows = [[*row, g.const(i, "i4")] for i, row in enumerate(a)]
        for j in range(min(len(a), width)):
            largest, pivot = g.apply("fabs", rows[j][j]), g.const(j, "i4")
            for i in range(j + 1, len(a)):
                magnitude = g.apply("fabs", rows[i][j])
                is_larger = g.apply("lt", largest, magnitude)
                largest = g.select(is_larger, magnitude, largest)
                pivot = g.select(is_larger, g.const_like(pivot, i), pivot)
            for i in range(j + 1, len(a)):
                swap_if(g.apply("eq", pivot, g.const_like(pivot, i)), rows[j], rows[i])
            pivots.append(pivot)
            for row in rows[j + 1 :]:
                row[j] = g.select(g.nonzero(largest), g.div(row[j], rows[j][j]), row[j])
                for k in range(j + 1, width):
                    row[k] = g.sub(row[k], g.mul(row[j], rows[j][k]))
        return [[row[:-1] for row in rows], pivots, [row[-1] for row in rows]]

    return list(_each_matrix(g, factor, x))
