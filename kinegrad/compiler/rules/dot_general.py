"""The rule for `dot_general`. Structural zeros cost nothing, so constant masks give sparsity."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays, products
from kinegrad.compiler.ir.arrays import Array, Ids, LazyArray
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, dtype_code
from kinegrad.compiler.rules.control_flow import map_rows
from kinegrad.compiler.rules.elementwise import map_elementwise
from kinegrad.compiler.rules.scalarize import lowers
from kinegrad.compiler.rules.shapes import reshape, transpose

_MIN_LOOPED_COST = 500  # multiplications from which a dense product stays a loop
# The same for a matrix times a vector, where copying the matrix costs as much as the product.
_MIN_LOOPED_MATVEC_COST = 4000
_MIN_LOOPED_DENSITY = 0.4  # the share of multiplications that have no structural zero
_MAX_COST = 1 << 22  # beyond this XLA's blocked and threaded products are faster


def _as_matrices(
    g: GraphBuilder, x: Array, batch: Sequence[int], contracted: Sequence[int]
) -> Array:
    """`x` with the shape (batch, free, contracted)."""
    free = [k for k in range(len(x.shape)) if k not in (*batch, *contracted)]
    sizes = tuple(math.prod(x.shape[k] for k in group) for group in (batch, free, contracted))
    return reshape(g, transpose(g, x, [*batch, *free, *contracted]), sizes)


@lowers("dot_general")
def _dot(g: GraphBuilder, eqn: Equation, *operands: Array) -> Array:
    shape, dtype = eqn.out_types[0].shape, dtype_code(eqn.out_types[0].dtype)
    if dtype == BOOL:
        raise NotCompilableError("it multiplies matrices of booleans")
    if any(t.dtype != eqn.out_types[0].dtype for t in eqn.in_types):
        operands = tuple(
            map_elementwise(g, lambda i: g.convert(i, dtype), dtype, x) for x in operands
        )
    contracted, batch = eqn.params["dimension_numbers"]
    a, b = (_as_matrices(g, *operand) for operand in zip(operands, batch, contracted, strict=True))
    is_resident = any(isinstance(x, arrays.ResidentArray) for x in operands)
    if is_resident and a.shape[0] == 1 and dtype[0] == "f" and a.size and b.size:
        right = transpose(g, arrays.row(g, b, 0), (1, 0))
        result: Array = products.looped_product(g, arrays.row(g, a, 0), right, dtype)
    elif a.shape[0] > 1 and arrays.needs_loop(a, b):
        (result,) = map_rows(
            g,
            a.shape[0],
            lambda i: [_product(g, arrays.row(g, a, i), arrays.row(g, b, i), dtype)],
            [dtype],
        )
    else:
        pairs = [(arrays.row(g, a, i), arrays.row(g, b, i)) for i in range(a.shape[0])]
        parts = [_product(g, x, y, dtype) for x, y in pairs]
        result = parts[0] if len(parts) == 1 else np.stack([arrays.unroll(g, x) for x in parts])
    return reshape(g, result, shape)


def _product(g: GraphBuilder, a: Array, b: Array, dtype: str) -> Array:
    """`a @ b.T`: as sums if one factor is a mask, as a loop if both are dense, or else unrolled."""
    (m, k), n = a.shape, b.shape[0]
    zero = g.const(0, dtype)
    density = [
        1.0 if isinstance(x, LazyArray) else np.mean(x != zero) if k else 0.0 for x in (a, b)
    ]
    if m * k * n * density[0] * density[1] > _MAX_COST:
        raise NotCompilableError(f"it has a dense {m} x {k} x {n} product, which suits XLA")
    masks = [_mask(g, x, dtype) for x in (a, b)]
    if masks[0] is not None:
        return _masked_sums(g, masks[0], arrays.unroll(g, b), dtype)
    if masks[1] is not None:
        return _masked_sums(g, masks[1], arrays.unroll(g, a), dtype).T
    is_matvec = min(m, n) == 1 and not isinstance(a, LazyArray) and not isinstance(b, LazyArray)
    looped = m * k * n >= (_MIN_LOOPED_MATVEC_COST if is_matvec else _MIN_LOOPED_COST)
    if dtype[0] == "f" and looped and density[0] * density[1] > _MIN_LOOPED_DENSITY:
        return products.looped_product(g, a, transpose(g, b, (1, 0)), dtype)
    rows = [
        [(j, x) for j, x in enumerate(row) if x != zero] for row in arrays.unroll(g, a).tolist()
    ]
    columns = arrays.unroll(g, b).tolist()
    sums = [
        g.sum([g.mul(x, column[j]) for j, x in row if column[j] != zero], dtype)
        for row in rows
        for column in columns
    ]
    return np.reshape(sums, (m, n))


def _mask(g: GraphBuilder, x: Array, dtype: str) -> np.ndarray | None:
    """Where `x` is one, if it holds nothing but zeros and ones."""
    if isinstance(x, LazyArray):
        return None
    ones = x == g.const(1, dtype)
    return ones if np.all(ones | (x == g.const(0, dtype))) else None


def _masked_sums(g: GraphBuilder, mask: np.ndarray, x: Ids, dtype: str) -> Ids:
    """`mask @ x.T`. A row reuses the sums of rows that are its subsets, so a tree costs O(n)."""
    subsets = [sum(1 << j for j in np.flatnonzero(row).tolist()) for row in mask]
    sums: dict[int, Ids] = {}
    for subset in sorted(set(subsets), key=int.bit_count):
        remaining, terms = subset, []
        for smaller in reversed(sums):
            if smaller and smaller & remaining == smaller:
                terms.append(sums[smaller])
                remaining ^= smaller
        terms += [x[:, j] for j in range(remaining.bit_length()) if remaining >> j & 1]
        start = np.full(len(x), g.const(0, dtype))
        sums[subset] = arrays.map_nodes(lambda *items: g.sum(items, dtype), start, *terms)
    return np.stack([sums[subset] for subset in subsets])
