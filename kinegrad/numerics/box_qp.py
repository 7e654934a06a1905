"""Box-constrained quadratic programs, by the primal active-set method.

This is algorithm 16.3 of Nocedal and Wright (2006), specialised to bounds, except that it releases
every bound whose multiplier has the wrong sign at once. iLQR traces it with JAX, and system
identification runs it in NumPy, where each new size of problem needs no compilation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax

from kinegrad.numerics.arrays import clamp
from kinegrad.numerics.jax_shims import while_loop

_JITTER = 1e-13  # added to a unit diagonal, so that a singular Hessian can be factored


class _ArrayBackend(NamedTuple):
    """The operations that differ between JAX and NumPy."""

    xp: Any
    clamp: Callable[..., Any]
    while_loop: Callable[..., Any]


def box_qp(hessian: Array, gradient: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """The x in [low, high] that minimises x.H.x / 2 + g.x, which of its entries are free, and the
    lower Cholesky factor of the Hessian with the identity's rows and columns for the others.

    The bounds must admit zero. If the Hessian is not positive definite, x holds a NaN.
    """

    def solve(free: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
        matrix = jnp.where(free[:, None] & free, hessian, np.eye(len(free)))
        factor, x = lax.linalg.cholesky(matrix, symmetrize_input=False), jnp.where(free, b, 0.0)
        for transposed in (False, True):
            x = lax.linalg.triangular_solve(
                factor, x, left_side=True, lower=True, transpose_a=transposed
            )
        return x, (free, factor)

    backend = _ArrayBackend(jnp, clamp, while_loop)
    unsolved = jnp.zeros(len(gradient), bool), jnp.zeros_like(hessian)
    x, (free, factor) = _active_set_method(backend, solve, unsolved, hessian, gradient, low, high)
    return x, free, factor


def numpy_box_qp(
    hessian: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The x of `box_qp`, in NumPy, for a Hessian that may be badly scaled and nearly singular.

    SciPy's `lsq_linear` would need a square root of the Hessian, and stops early on such a one.
    """
    scale = np.diag(hessian) ** -0.5
    equilibrated = hessian * np.outer(scale, scale) + _JITTER * np.eye(len(scale))

    def solve(free: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, None]:
        x = np.zeros_like(b)
        if free.any():
            factor = scipy.linalg.lu_factor(equilibrated[np.ix_(free, free)], check_finite=False)
            x[free] = scale[free] * scipy.linalg.lu_solve(factor, (scale * b)[free])
        return x, None

    low, high = np.minimum(low, 0.0), np.maximum(high, 0.0)  # rounding may have excluded zero
    backend = _ArrayBackend(np, np.clip, _python_while_loop)
    return np.asarray(_active_set_method(backend, solve, None, hessian, gradient, low, high)[0])


def _python_while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any
) -> Any:
    while condition(carry):
        carry = body(carry)
    return carry


def _active_set_method(
    backend: _ArrayBackend,
    solve: Callable[[Any, Any], tuple[Any, Any]],
    unsolved: Any,
    hessian: Any,
    gradient: Any,
    low: Any,
    high: Any,
) -> tuple[Any, Any]:
    """The minimiser, and the by-product of the last solve, which is shaped like `unsolved`.

    `solve(free, b)` solves H x = b for the free rows of x, with the others held at zero. It returns
    x and any by-product.
    """
    xp = backend.xp

    def is_binding(x: Any) -> Any:
        """Whether each entry is on a bound whose Lagrange multiplier is not negative."""
        gradient_at_x = gradient + hessian @ x
        return ((x <= low) & (gradient_at_x >= 0)) | ((x >= high) & (gradient_at_x <= 0))

    def iterate(carry: Any) -> Any:
        x, free, _, iteration, _ = carry
        step, by_product = solve(free, -(gradient + hessian @ x))
        bound = xp.where(step < 0, low, high)
        max_lengths = xp.where(step != 0, (bound - x) / xp.where(step != 0, step, 1.0), xp.inf)
        length = max_lengths.min(initial=1.0)
        blocking = max_lengths <= length
        x = xp.where(blocking, bound, backend.clamp(x + length * step, low, high))
        released = (length == 1) & ~free & ~is_binding(x)
        changed = (length < 1) | released.any()
        return x, (free & ~blocking) | released, changed, iteration + 1, by_product

    def should_continue(carry: Any) -> Any:
        _, _, active_set_changed, iteration, _ = carry
        return active_set_changed & (iteration < 4 * len(gradient) + 8)

    zero = xp.zeros_like(gradient)
    start = zero, ~is_binding(zero), True, xp.int32(0), unsolved
    x, *_, by_product = backend.while_loop(should_continue, iterate, start)
    return x, by_product
