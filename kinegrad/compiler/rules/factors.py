"""Factorisations and triangular solves. Structural zeros cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kinegrad.compiler import arrays
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Ids, Index
from kinegrad.compiler.cholesky import ROW_MULTIPLE
from kinegrad.compiler.graph import code_of
from kinegrad.compiler.program import Equation, NotCompilableError
from kinegrad.compiler.scalarize import lowers

_LOOPED_FACTOR = 8_000  # multiplications, which a dense matrix of 37 rows has
_LARGEST_FACTOR = 128  # rows. Filling a larger dense matrix takes minutes to compile.
Matrix = list[list[int]]


def _each_matrix(g: Algebra, f: Callable[..., list[Matrix]], *operands: Array) -> list[Ids]:
    batch = operands[0].shape[:-2]
    flat = [arrays.dense(g, x).reshape(-1, *x.shape[-2:]).tolist() for x in operands]
    results = [np.array(x) for x in zip(*map(f, *flat), strict=True)]
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def _reciprocal(g: Algebra, x: int) -> int:
    return g.div(g.like(x, 1), x)


def _substitute(g: Algebra, t: Matrix, lower: bool, columns: Matrix, unit_diagonal: bool) -> Matrix:
    """Solves in place."""
    order = list(range(len(t)))[:: 1 if lower else -1]
    for place, i in enumerate(order):
        known = [j for j in order[:place] if g.value.get(t[i][j]) != 0]
        for x in columns:
            for j in known:
                x[i] = g.sub(x[i], g.mul(t[i][j], x[j]))
            x[i] = x[i] if unit_diagonal else g.mul(x[i], _reciprocal(g, t[i][i]))
    return columns


class _Rootless(NamedTuple):
    """A Cholesky factor as L D L^T. A solve with both of its triangles needs no square root."""

    unit: Matrix  # L, below its diagonal
    inverses: list[int]  # of D
    roots: list[int]  # of those inverses
    halfway: dict[tuple[int, ...], list[int]]  # results of `forward`, before the roots

    def forward(self, g: Algebra, columns: Matrix) -> Matrix:
        solved = _substitute(g, self.unit, True, columns, unit_diagonal=True)
        scaled = [list(map(g.mul, x, self.roots)) for x in solved]
        self.halfway.update(zip(map(tuple, scaled), solved, strict=True))
        return scaled

    def backward(self, g: Algebra, columns: Matrix) -> Matrix:
        def scaled(x: list[int]) -> list[int]:
            before = self.halfway.get(tuple(x))
            return list(map(g.mul, before, self.inverses) if before else map(g.mul, x, self.roots))

        upper = np.transpose(self.unit).tolist()
        return _substitute(g, upper, False, list(map(scaled, columns)), unit_diagonal=True)


def _factor_in_loops(g: Algebra, a: Ids, zero: int) -> Ids:
    n, dtype = len(a), g.dtype[zero]
    if n > _LARGEST_FACTOR:
        raise NotCompilableError(f"it factors a dense {n} x {n} matrix, which suits XLA")
    upper = np.pad(a.T, ((0, 0), (0, -n % ROW_MULTIPLE)))
    meant = np.triu(np.ones(upper.shape, bool)) & (np.arange(upper.shape[1]) < n)
    given = g.pack(np.where(meant, upper, zero).ravel().tolist(), dtype)
    return _upper(g, g.buffer("cholesky", dtype, (given,), upper.shape, upper.size)).T


def _upper(g: Algebra, factor: int) -> Ids:
    """The triangle that a `cholesky` buffer holds."""
    shape, zero = g.attr[factor], g.const(0, g.dtype[factor])
    rows = arrays.dense(g, arrays.in_memory(g, factor, shape))[:, : shape[0]]
    return np.where(np.tri(len(rows), dtype=bool).T, rows, zero)


def _substitute_in_loops(g: Algebra, t: Matrix, lower: bool, columns: Matrix) -> Matrix | None:
    """The solutions, if `t` was factored in loops."""
    factor = g.args[t[0][0]][0] if g.op[t[0][0]] == "load" else t[0][0]
    if g.op[factor] != "cholesky" or not np.array_equal(
        _upper(g, factor), np.transpose(t) if lower else t
    ):
        return None
    dtype, sizes, n = g.dtype[factor], (*g.attr[factor], not lower), len(t)
    found = (g.buffer("substitute", dtype, (factor, g.pack(b, dtype)), sizes, n) for b in columns)
    return [arrays.dense(g, arrays.in_memory(g, x, (n,))).tolist() for x in found]


@lowers("cholesky")
def _cholesky(g: Algebra, eqn: Equation, x: Array) -> Array:
    """Eliminates as L D L^T, which keeps square roots off the longest chain of dependencies.

    A pivot that is not positive gives NaN in its own column, where XLA gives it everywhere.
    """
    zero = g.const(0, code_of(eqn.out_types[0].dtype))

    def factor(a: Matrix) -> list[Matrix]:
        filled = np.count_nonzero(np.tril(np.array(a) != zero, -1), axis=0)
        if np.sum(filled**2) / 2 > max(_LOOPED_FACTOR, len(a) ** 3 / 40):
            return [_factor_in_loops(g, np.array(a), zero).tolist()]
        low, unit = ([[zero] * len(a) for _ in a] for _ in range(2))
        inverses, nan = [], g.like(zero, np.nan)
        for j in range(len(a)):
            positive = g.apply("lt", zero, a[j][j])
            below = [i for i in range(j + 1, len(a)) if a[i][j] != zero]
            low[j][j] = g.apply("sqrt", g.select(positive, a[j][j], nan))
            inverses.append(g.select(positive, _reciprocal(g, a[j][j]), nan))
            for place, i in enumerate(below):
                low[i][j] = g.mul(a[i][j], _reciprocal(g, low[j][j]))
                unit[i][j] = g.mul(a[i][j], _reciprocal(g, a[j][j]))
                for k in below[: place + 1]:
                    a[i][k] = g.sub(a[i][k], g.mul(unit[i][j], a[k][j]))
        roots = [_reciprocal(g, row[j]) for j, row in enumerate(low)]
        g.factors[tuple(map(tuple, low))] = _Rootless(unit, inverses, roots, {})
        return [low]

    return _each_matrix(g, factor, x)[0]


@lowers("triangular_solve")
def _triangular_solve(g: Algebra, eqn: Equation, a: Array, b: Array) -> Array:
    p = eqn.params
    a, b, lower = arrays.dense(g, a), arrays.dense(g, b), p["lower"]
    if p["transpose_a"] == p["left_side"]:
        a, lower = a.swapaxes(-1, -2), not lower

    def substitute(t: Matrix, columns: Matrix) -> list[Matrix]:
        if p["unit_diagonal"]:
            return [_substitute(g, t, lower, columns, unit_diagonal=True)]
        if rootless := g.factors.get(tuple(map(tuple, t) if lower else zip(*t, strict=True))):
            return [rootless.forward(g, columns) if lower else rootless.backward(g, columns)]
        looped = _substitute_in_loops(g, t, lower, columns)
        return [looped or _substitute(g, t, lower, columns, unit_diagonal=False)]

    if p["left_side"]:
        return _each_matrix(g, substitute, a, b.swapaxes(-1, -2))[0].swapaxes(-1, -2)
    return _each_matrix(g, substitute, a, b)[0]


@lowers("lu")
def _lu(g: Algebra, eqn: Equation, x: Array) -> list[Array]:
    """Partial pivoting, with each swap of rows written as selects."""

    def swap_if(condition: int, first: list[int], second: list[int]) -> None:
        for k, (a, b) in enumerate(zip(first, second, strict=True)):
            first[k], second[k] = g.select(condition, b, a), g.select(condition, a, b)

    def factor(a: Matrix) -> list[list[Index]]:
        width, pivots = len(a[0]), []
        rows = [[*row, g.const(i, "i4")] for i, row in enumerate(a)]
        for j in range(min(len(a), width)):
            largest, pivot = g.apply("fabs", rows[j][j]), g.const(j, "i4")
            for i in range(j + 1, len(a)):
                size = g.apply("fabs", rows[i][j])
                wins = g.apply("lt", largest, size)
                largest = g.select(wins, size, largest)
                pivot = g.select(wins, g.like(pivot, i), pivot)
            for i in range(j + 1, len(a)):
                swap_if(g.apply("eq", pivot, g.like(pivot, i)), rows[j], rows[i])
            pivots.append(pivot)
            for row in rows[j + 1 :]:
                row[j] = g.select(g.nonzero(largest), g.div(row[j], rows[j][j]), row[j])
                for k in range(j + 1, width):
                    row[k] = g.sub(row[k], g.mul(row[j], rows[j][k]))
        return [[row[:-1] for row in rows], pivots, [row[-1] for row in rows]]

    return list(_each_matrix(g, factor, x))
