"""The backward pass of iLQR, with control limits (Tassa, Mansard and Todorov, 2014)."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.control.box_qp import box_qp, solve_free
from kinegrad.control.problem import Linear, Quadratic, Room
from kinegrad.dynamics.arrays import symmetric

_LARGEST_KERNEL = (
    80  # states and controls; above this the products dominate, and XLA compiles sooner
)


def _backward(
    dynamics: Linear, running: Quadratic, final: Quadratic, room: Room, damping: Array
) -> tuple[Array, Array, Array, Array]:
    n = len(final.gradient)

    def knot(carry: Any, inputs: Any) -> Any:
        (slope, curvature, saving, drift), ((f, gap), cost, (low, high, slopes)) = carry, inputs
        bend = curvature @ gap
        drift += gap @ (slope + bend / 2)
        carried = f @ jnp.column_stack([curvature, slope + bend])
        q, qq = cost.gradient + carried[:, n], cost.hessian + f @ carried[:, :n].T
        q_x, q_u, q_xx, q_ux, q_uu = q[:n], q[n:], qq[:n, :n], qq[n:, :n], qq[n:, n:]

        # Damping in proportion to the diagonal makes the step independent of the controls' units.
        diagonal = jnp.abs(jnp.diagonal(q_uu))
        unit = jnp.where(diagonal > 0, damping * diagonal, damping + (q_u == 0))
        damped = q_uu + jnp.diag(unit)
        step, free = box_qp(damped, q_u, low, high)
        riding = jnp.zeros_like(q_ux)  # a control on a limit moves with that limit
        if slopes is not None:
            on_low = (step - low < high - step)[:, None]
            riding = jnp.where(free[:, None], 0.0, jnp.where(on_low, slopes[0], slopes[1]))
        gain = riding - solve_free(damped, free, jnp.eye(len(free))) @ (q_ux + damped @ riding)

        pushed = q_uu @ step
        slope = q_x + (pushed + q_u) @ gain + step @ q_ux
        half = gain.T @ (q_uu @ gain / 2 + q_ux)
        saving -= step @ (q_u + pushed / 2)
        return (slope, symmetric(q_xx + half + half.T), saving, drift), (step, gain)

    start = (*final, jnp.zeros_like(damping), jnp.zeros_like(damping))
    (slope, curvature, saving, drift), (steps, gains) = jax.lax.scan(
        knot, start, (dynamics[:2], running, room), reverse=True
    )
    return steps, gains, saving, drift + dynamics.offset @ (slope + curvature @ dynamics.offset / 2)


_backward_kernel = library_kernel(_backward)


@library_kernel
def control_changes(dynamics: Linear, steps: Array, gains: Array) -> Array:
    """(T, m): those of a full step under the linear dynamics, with no limits."""

    def knot(x: Array, inputs: Any) -> Any:
        f, gap, step, gain = inputs
        u = step + gain @ x
        return jnp.concatenate([x, u]) @ f + gap, u

    changes: Array = jax.lax.scan(knot, dynamics.offset, (*dynamics[:2], steps, gains))[1]
    return changes


def backward_pass(
    dynamics: Linear, running: Quadratic, final: Quadratic, room: Room, damping: Array
) -> tuple[Array, Array, Array, Array]:
    """Feed-forward steps (T, m), gains (T, m, n), the fall in cost that they predict, and the
    rise in cost that closing the gaps predicts.

    The fall is NaN if a control Hessian, after damping, is not positive definite.
    """
    run = _backward_kernel if dynamics.jacobian.shape[1] <= _LARGEST_KERNEL else _backward
    return run(dynamics, running, final, room, damping)
