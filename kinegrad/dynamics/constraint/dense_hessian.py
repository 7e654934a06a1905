"""Add J' W J to a dense matrix in place, for a Jacobian J whose zeros are known only at run time.

A contact between two bodies involves only the dofs between them. A loop visits the *panels* of a
few rows that hold those dofs, so the size of the code hardly depends on the number of dofs.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import resident
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import rows
from kinegrad.numerics.linalg import matvec

_PANEL_ROWS = 4  # about one finger


def _panels(nv: int) -> tuple[np.ndarray, np.ndarray]:
    """(panels, rows): the dof of each row, and whether it is new. The last panel may overlap."""
    height = min(_PANEL_ROWS, nv)
    starts = np.arange(0, nv, height, dtype=np.int32)[:, None]
    dofs = np.minimum(starts, nv - height) + np.arange(height, dtype=np.int32)
    return dofs, dofs >= starts


def panel_flags(involved: Array) -> Array:
    """(panels,): an integer that is nonzero for each panel with one of the `involved` dofs."""
    dofs, is_new = _panels(len(involved))
    return (rows(involved, dofs) & is_new).any(1).astype(jnp.int32)


def _window(x: Array, start: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)


def _add_window(x: Array, start: Array, addend: Array) -> Array:
    total = _window(x, start, len(addend)) + addend
    return lax.dynamic_update_slice_in_dim(x, total, start, 0, allow_negative_indices=False)


def accumulate(
    totals: tuple[Array, Array], jacobian: Array, flags: Array, weight: Array, force: Array
) -> tuple[Array, Array]:
    """Add J' `weight` J to a matrix and J' `force` to a vector, given J's `panel_flags`."""
    weighted = resident(weight) @ jacobian
    if loops.is_parallel():
        return totals[0] + jacobian.T @ weighted, totals[1] + force @ jacobian
    dofs, is_new = _panels(len(totals[1]))

    def add(totals: tuple[Array, Array], start: Array, is_new: Array) -> tuple[Array, Array]:
        left = jnp.where(is_new[:, None], _window(jacobian.T, start, len(is_new)), 0.0)
        matrix = _add_window(totals[0], start, resident(left) @ weighted)
        return matrix, _add_window(totals[1], start, matvec(left, force))

    def visit(totals: tuple[Array, Array], panel: Any) -> tuple[Any, None]:
        return lax.cond(panel[0] != 0, lambda: add(totals, *panel[1:]), lambda: totals), None

    panels = flags, dofs[:, 0], is_new
    added: tuple[Array, Array] = lax.scan(visit, jax.tree.map(resident, totals), panels)[0]
    return added
