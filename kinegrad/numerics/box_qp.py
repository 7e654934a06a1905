"""Box-constrained quadratic programs, by the primal active-set method.

This is algorithm 16.3 of Nocedal and Wright (2006), specialised to bounds, except that it releases
every bound whose multiplier has the wrong sign at once. iLQR traces it with JAX, and system
identification runs it in NumPy, where each new size of problem needs no compilation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array

from kinegrad.numerics.arrays import clamp
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.linalg import dense_spd_solve

_JITTER = 1e-13  # added to a unit diagonal, so that a singular Hessian can be factored


class _ArrayBackend(NamedTuple):
    """The operations that differ between JAX and NumPy."""

    xp: Any
    clamp: Callable[..., Any]
    while_loop: Callable[..., Any]


def solve_free(hessian: Array, free: Array, b: Array) -> Array:
    """Solve H x = b for the free rows of x, with the others held at zero."""
    matrix = jnp.where(free[:, None] & free, hessian, np.eye(len(free)))
    x: Array = dense_spd_solve(matrix, jnp.where(free, b.T, 0.0).T)
    return x


def box_qp(hessian: Array, gradient: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The x in [low, high] that minimises x.H.x / 2 + g.x, and which of its entries are free.

    The bounds must admit zero. If the Hessian is not positive definite, x holds a NaN.
    """
    backend, solve = _ArrayBackend(jnp, clamp, while_loop), functools.partial(solve_free, hessian)
    return _active_set_method(backend, solve, hessian, gradient, low, high)


def numpy_box_qp(
    hessian: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The x of `box_qp`, in NumPy, for a Hessian that may be badly scaled and nearly singular.

    SciPy's `lsq_linear` would need a square root of the Hessian, and stops early on such a one.
    """
    scale = np.diag(hessian) ** -0.5
    equilibrated = hessian * np.outer(scale, scale) + _JITTER * np.eye(len(scale))

    def solve(free: np.ndarray, b: np.ndarray) -> np.ndarray:
        x = np.zeros_like(b)
        if free.any():
            factor = scipy.linalg.lu_factor(equilibrated[np.ix_(free, free)], check_finite=False)
            x[free] = scale[free] * scipy.linalg.lu_solve(factor, (scale * b)[free])
        return x

    low, high = np.minimum(low, 0.0), np.maximum(high, 0.0)  # rounding may have excluded zero
    backend = _ArrayBackend(np, np.clip, _python_while_loop)
    return np.asarray(_active_set_method(backend, solve, hessian, gradient, low, high)[0])


def _python_while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any
) -> Any:
    while condition(carry):
        carry = body(carry)
    return carry


def _active_set_method(
    backend: _ArrayBackend,
    solve: Callable[[Any, Any], Any],
    hessian: Any,
    gradient: Any,
    low: Any,
    high: Any,
) -> tuple[Any, Any]:
    """The minimiser and its free entries. `solve(free, b)` is `solve_free` for this Hessian."""
    xp = backend.xp

    def is_binding(x: Any) -> Any:
        """Whether each entry is on a bound whose Lagrange multiplier is not negative."""
        gradient_at_x = gradient + hessian @ x
        return ((x <= low) & (gradient_at_x >= 0)) | ((x >= high) & (gradient_at_x <= 0))

    def iterate(carry: Any) -> Any:
        x, free, _, iteration = carry
        step = -solve(free, gradient + hessian @ x)
        bound = xp.where(step < 0, low, high)
        max_lengths = xp.where(step != 0, (bound - x) / xp.where(step != 0, step, 1.0), xp.inf)
        length = max_lengths.min(initial=1.0)
        blocking = max_lengths <= length
        x = xp.where(blocking, bound, backend.clamp(x + length * step, low, high))
        released = (length == 1) & ~free & ~is_binding(x)
        return x, (free & ~blocking) | released, (length < 1) | released.any(), iteration + 1

    def should_continue(carry: Any) -> Any:
        _, _, active_set_changed, iteration = carry
        return active_set_changed & (iteration < 4 * len(gradient) + 8)

    zero = xp.zeros_like(gradient)
    start = zero, ~is_binding(zero), True, xp.int32(0)
    x, free, _, _ = backend.while_loop(should_continue, iterate, start)
    return x, free
