"""Products and factorisations. Structural zeros cost nothing, so sparsity falls out of masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from kinegrad.compiler import arrays, products
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Ids, Index, Lazy
from kinegrad.compiler.cholesky import ROW_MULTIPLE
from kinegrad.compiler.graph import BOOL, code_of
from kinegrad.compiler.program import Equation, NotCompilableError
from kinegrad.compiler.rules.control import map_rows
from kinegrad.compiler.rules.elementwise import mapped
from kinegrad.compiler.rules.shapes import reshape, transpose
from kinegrad.compiler.scalarize import lowers

_LOOPED_PRODUCT = 500  # multiplications from which a dense product is a loop
_LOOPED_WITH_VECTOR = 4000  # there, copying the matrix to memory costs as much as the product
_LARGEST_PRODUCT = 1 << 22  # beyond this XLA's blocked and threaded products win
_LOOPED_FACTOR = 8_000  # multiplications, which a dense matrix of 37 rows has
_LARGEST_FACTOR = 128  # rows. Filling a larger dense matrix takes minutes to compile.
Matrix = list[list[int]]


def _as_matrices(g: Algebra, x: Array, batch: Sequence[int], summed: Sequence[int]) -> Array:
    """`x` with the shape (batch, free, summed)."""
    free = [k for k in range(len(x.shape)) if k not in (*batch, *summed)]
    sizes = tuple(math.prod(x.shape[k] for k in group) for group in (batch, free, summed))
    return reshape(g, transpose(g, x, [*batch, *free, *summed]), sizes)


@lowers("dot_general")
def _dot(g: Algebra, eqn: Equation, *operands: Array) -> Array:
    shape, dtype = eqn.out_types[0].shape, code_of(eqn.out_types[0].dtype)
    if dtype == BOOL:
        raise NotCompilableError("it multiplies matrices of booleans")
    if any(t.dtype != eqn.out_types[0].dtype for t in eqn.in_types):
        operands = tuple(mapped(g, lambda i: g.convert(i, dtype), dtype, x) for x in operands)
    summed, batch = eqn.params["dimension_numbers"]
    a, b = (_as_matrices(g, *given) for given in zip(operands, batch, summed, strict=True))
    if a.shape[0] > 1 and arrays.needs_loop(a, b):
        (result,) = map_rows(
            g,
            a.shape[0],
            lambda i: [_product(g, arrays.row(g, a, i), arrays.row(g, b, i), dtype)],
            [dtype],
        )
    else:
        pairs = [(arrays.row(g, a, i), arrays.row(g, b, i)) for i in range(a.shape[0])]
        parts = [_product(g, x, y, dtype) for x, y in pairs]
        result = parts[0] if len(parts) == 1 else np.stack([arrays.dense(g, x) for x in parts])
    return reshape(g, result, shape)


def _product(g: Algebra, a: Array, b: Array, dtype: str) -> Array:
    """`a @ b.T`."""
    (m, k), n = a.shape, b.shape[0]
    zero = g.const(0, dtype)
    filled = [1.0 if isinstance(x, Lazy) else np.mean(x != zero) if k else 0.0 for x in (a, b)]
    if m * k * n * filled[0] * filled[1] > _LARGEST_PRODUCT:
        raise NotCompilableError(f"it has a dense {m} x {k} x {n} product, which suits XLA")
    masks = [_mask(g, x, dtype) for x in (a, b)]
    if masks[0] is not None:
        return _masked_sums(g, masks[0], arrays.dense(g, b), dtype)
    if masks[1] is not None:
        return _masked_sums(g, masks[1], arrays.dense(g, a), dtype).T
    of_vector = min(m, n) == 1 and not isinstance(a, Lazy) and not isinstance(b, Lazy)
    looped = m * k * n >= (_LOOPED_WITH_VECTOR if of_vector else _LOOPED_PRODUCT)
    if dtype[0] == "f" and looped and filled[0] * filled[1] > 0.4:
        return products.looped(g, a, transpose(g, b, (1, 0)), dtype)
    rows = [[(j, x) for j, x in enumerate(row) if x != zero] for row in arrays.dense(g, a).tolist()]
    columns = arrays.dense(g, b).tolist()
    sums = [
        g.total([g.mul(x, column[j]) for j, x in row if column[j] != zero], dtype)
        for row in rows
        for column in columns
    ]
    return np.reshape(sums, (m, n))


def _mask(g: Algebra, x: Array, dtype: str) -> np.ndarray | None:
    """Where `x` is one, if it holds nothing but zeros and ones."""
    if isinstance(x, Lazy):
        return None
    ones = x == g.const(1, dtype)
    return ones if np.all(ones | (x == g.const(0, dtype))) else None


def _masked_sums(g: Algebra, mask: np.ndarray, x: Ids, dtype: str) -> Ids:
    """`mask @ x.T`. A row reuses the sums of rows that it contains, so a tree costs O(n)."""
    sets = [sum(1 << j for j in np.flatnonzero(row).tolist()) for row in mask]
    sums: dict[int, Ids] = {}
    for wanted in sorted(set(sets), key=int.bit_count):
        rest, terms = wanted, []
        for known in reversed(sums):
            if known and known & rest == known:
                terms.append(sums[known])
                rest ^= known
        terms += [x[:, j] for j in range(rest.bit_length()) if rest >> j & 1]
        start = np.full(len(x), g.const(0, dtype))
        sums[wanted] = arrays.each(lambda *items: g.total(items, dtype), start, *terms)
    return np.stack([sums[wanted] for wanted in sets])


def _each_matrix(g: Algebra, f: Callable[..., list[Matrix]], *operands: Array) -> list[Ids]:
    batch = operands[0].shape[:-2]
    flat = [arrays.dense(g, x).reshape(-1, *x.shape[-2:]).tolist() for x in operands]
    results = [np.array(x) for x in zip(*map(f, *flat), strict=True)]
    return [x.reshape(*batch, *x.shape[1:]) for x in results]


def _reciprocal(g: Algebra, x: int) -> int:
    return g.div(g.like(x, 1), x)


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
        low = [[zero] * len(a) for _ in a]
        for j in range(len(a)):
            pivot = g.select(g.apply("lt", zero, a[j][j]), a[j][j], g.like(zero, np.nan))
            below = [i for i in range(j + 1, len(a)) if a[i][j] != zero]
            low[j][j] = g.apply("sqrt", pivot)
            for place, i in enumerate(below):
                low[i][j] = g.mul(a[i][j], _reciprocal(g, low[j][j]))
                ratio = g.mul(a[i][j], _reciprocal(g, a[j][j]))
                for k in below[: place + 1]:
                    a[i][k] = g.sub(a[i][k], g.mul(ratio, a[k][j]))
        return [low]

    return _each_matrix(g, factor, x)[0]


@lowers("triangular_solve")
def _triangular_solve(g: Algebra, eqn: Equation, a: Array, b: Array) -> Array:
    p, zero = eqn.params, g.const(0, code_of(eqn.out_types[0].dtype))
    a, b, lower = arrays.dense(g, a), arrays.dense(g, b), p["lower"]
    if p["transpose_a"] == p["left_side"]:
        a, lower = a.swapaxes(-1, -2), not lower

    def substitute(t: Matrix, columns: Matrix) -> list[Matrix]:
        if not p["unit_diagonal"] and (looped := _substitute_in_loops(g, t, lower, columns)):
            return [looped]
        order = list(range(len(t)))[:: 1 if lower else -1]
        for place, i in enumerate(order):
            known = [j for j in order[:place] if t[i][j] != zero]
            for x in columns:
                for j in known:
                    x[i] = g.sub(x[i], g.mul(t[i][j], x[j]))
                x[i] = x[i] if p["unit_diagonal"] else g.mul(x[i], _reciprocal(g, t[i][i]))
        return [columns]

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
