"""Matrix products. Structural zeros cost nothing, so sparsity falls out of masks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kinegrad.compiler import arrays, products
from kinegrad.compiler.algebra import Algebra
from kinegrad.compiler.arrays import Array, Ids, Lazy
from kinegrad.compiler.graph import BOOL, code_of
from kinegrad.compiler.program import Equation, NotCompilableError
from kinegrad.compiler.rules.control import map_rows
from kinegrad.compiler.rules.elementwise import mapped
from kinegrad.compiler.rules.shapes import reshape, transpose
from kinegrad.compiler.scalarize import lowers

_LOOPED_PRODUCT = 500  # multiplications from which a dense product is a loop
_LOOPED_WITH_VECTOR = 4000  # there, copying the matrix to memory costs as much as the product
_LARGEST_PRODUCT = 1 << 22  # beyond this XLA's blocked and threaded products win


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
