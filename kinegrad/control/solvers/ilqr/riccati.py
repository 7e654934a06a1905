"""The Riccati recursion: iLQR's backward pass, with control limits (Tassa, Mansard and Todorov
2014) and gaps (Mastalli et al. 2020).

As in those papers, v is the value function, and q is the action-value function.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import library_kernel, resident
from kinegrad.compiler.executables import with_head_start
from kinegrad.control.solvers.ilqr.lq_model import ControlBounds, LinearDynamics, QuadraticCost
from kinegrad.numerics import loops
from kinegrad.numerics.box_qp import box_qp, solve_free

# Above these sizes, XLA's threaded products and LAPACK's factors serve better than a kernel's.
_MAX_STATES, _MAX_CONTROLS = 120, 48
_MAX_UNROLLED = 16  # rows of a matrix. A larger one is handled in a loop, which compiles sooner.


def backward_pass(
    dynamics: LinearDynamics,
    running: QuadraticCost,
    final: QuadraticCost,
    bounds: ControlBounds,
    regularization: Array,
) -> tuple[Array, Array, Array, Array]:
    """The feed-forward terms (T, m), the gains (T, m, n), the decrease in cost that is expected
    from them, and the increase that is expected from closing the gaps.

    The decrease is NaN if a regularised q_uu is not positive definite. If any gain is not finite,
    nor is the increase.
    """
    args = dynamics, running, final, bounds, regularization
    if len(final.gradient) > _MAX_STATES or bounds.low.shape[1] > _MAX_CONTROLS:
        return _riccati(*args, in_loops=False)
    return with_head_start(lambda: _riccati_kernel(*args))


@library_kernel
def _riccati_kernel(*args: Any) -> tuple[Array, Array, Array, Array]:
    return _riccati(*args, in_loops=not loops.is_parallel())


def _riccati(
    dynamics: LinearDynamics,
    running: QuadraticCost,
    final: QuadraticCost,
    bounds: ControlBounds,
    regularization: Array,
    *,
    in_loops: bool,
) -> tuple[Array, Array, Array, Array]:
    n = len(final.gradient)

    def knot(carry: Any, inputs: Any) -> Any:
        """Products with a `resident` factor use SIMD, however small they are."""
        (v_x, v_xx, expected_decrease, gap_cost), ((f, gap), cost, box) = carry, inputs
        v_xx_gap = resident(gap) @ v_xx
        gap_cost += gap @ (v_x + v_xx_gap / 2)
        q_x, q_u = jnp.split(cost.gradient + resident(v_x + v_xx_gap) @ f, [n])
        v_xx_f = v_xx @ f
        q_xx = cost.hessian[:n, :n] + f[:, :n].T @ v_xx_f[:, :n]
        q_uz = cost.hessian[n:] + f[:, n:].T @ v_xx_f  # z stands for the state and the control
        q_ux, q_uu = jnp.split(q_uz, [n], 1)

        k, gain = _control_law(q_u, q_ux, _regularize(q_uu, q_u, regularization), box)

        q_xu_k, q_uu_k = jnp.split(resident(k) @ q_uz, [n])
        v_x = q_x + resident(q_uu_k + q_u) @ gain + q_xu_k
        expected_decrease -= k @ (q_u + q_uu_k / 2)
        # v_xx = q_xx + K' q_uu K + K' q_ux + q_ux' K is the symmetric part of this. The open loop
        # would amplify any asymmetry that rounding left.
        v_xx = _symmetric_part(q_xx + gain.T @ (2 * q_ux + resident(q_uu) @ gain), v_xx, in_loops)
        return (v_x, v_xx, expected_decrease, gap_cost), (k, gain)

    at_end = (*final, jnp.zeros_like(regularization), jnp.zeros_like(regularization))
    (v_x, v_xx, expected_decrease, gap_cost), (feedforward, gains) = lax.scan(
        knot, at_end, ((dynamics.jacobian, dynamics.gaps), running, bounds), reverse=True
    )
    gap = dynamics.initial_gap
    return feedforward, gains, expected_decrease, gap_cost + gap @ (v_x + gap @ v_xx / 2)


def _symmetric_part(matrix: Array, storage: Array, in_loops: bool) -> Array:
    """A loop writes it over `storage`, which a kernel then keeps in memory."""
    if not in_loops or len(matrix) <= _MAX_UNROLLED:
        return (matrix + matrix.T) / 2
    numbers = np.arange(len(matrix), dtype=np.int32)

    def write_row(result: Array, i: Any) -> Any:
        row, column = (
            lax.dynamic_index_in_dim(matrix, i, axis, False, allow_negative_indices=False)
            for axis in (0, 1)
        )
        return result.at[i].set((row + column) / 2, wrap_negative_indices=False), None

    result: Array = lax.scan(write_row, storage, numbers)[0]
    return result


def _regularize(q_uu: Array, q_u: Array, mu: Array) -> Array:
    """Marquardt's scaling by the diagonal makes the step independent of the controls' units.

    Where the diagonal is zero, scaling by the gradient keeps it independent of the cost's unit.
    """
    diagonal = jnp.abs(jnp.diagonal(q_uu))
    return q_uu + jnp.diag(jnp.where(diagonal > 0, mu * diagonal, mu * jnp.abs(q_u) + (q_u == 0)))


def _control_law(q_u: Array, q_ux: Array, q_uu: Array, box: ControlBounds) -> tuple[Array, Array]:
    """The feed-forward term (m,) and the gain (m, n) that minimise q within one knot's bounds."""
    k, free = box_qp(q_uu, q_u, box.low, box.high)
    minus_inverse = resident(solve_free(q_uu, free, -jnp.eye(len(free))).T)
    if box.jacobians is None:
        return k, minus_inverse @ q_ux
    # A control that is clamped to a bound moves with that bound.
    on_low = (k - box.low < box.high - k)[:, None]
    clamped_gain = jnp.where(free[:, None], 0.0, jnp.where(on_low, *box.jacobians))
    return k, clamped_gain + minus_inverse @ (q_ux + q_uu @ clamped_gain)


@library_kernel
def control_changes(dynamics: LinearDynamics, feedforward: Array, gains: Array) -> Array:
    """(T, m): those of a full step under the linear dynamics, with no limits."""

    def knot(dx: Array, inputs: Any) -> Any:
        f, gap, k, gain = inputs
        du = k + gain @ dx
        return f @ jnp.concatenate([dx, du]) + gap, du

    inputs = (dynamics.jacobian, dynamics.gaps, feedforward, gains)
    changes: Array = lax.scan(knot, dynamics.initial_gap, inputs)[1]
    return changes
