"""Newton's method for the constrained acceleration. Nothing here is ever differentiated.

The acceleration minimises a convex, piecewise quadratic cost, whose gradient is
`mass @ qacc - force - rows.joint_force(qacc)`.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import tree_solve
from kinegrad.dynamics.constraints import Rows

# Both limits are guards against rounding. Solves end long before them.
_MOST_ITERATIONS = 200
_MOST_TRIALS = 60
_SLOPE_LEFT = 1e-3


def solve(mass: Array, force: Array, rows: Rows, guess: Array) -> Array:
    rounding = 4 * np.finfo(guess.dtype).eps

    def iterate(carry: Any) -> Any:
        qacc, _, count = carry
        pull, momentum = rows.pull(qacc), mass @ qacc
        gradient = momentum - force - rows.joint_force(qacc)
        direction = -tree_solve(mass + rows.hessian(qacc), gradient)
        change = -rows.weight * (rows.jacobian @ direction)

        # If no row crosses a bound the cost is quadratic all the way, and the full step is exact.
        after = pull + change
        crosses = ((pull < rows.low) != (after < rows.low)) | (
            (pull > rows.high) != (after > rows.high)
        )
        slope = direction @ gradient
        unfinished = jnp.any(crosses & (rows.low < rows.high))
        unfinished &= -slope > rounding**2 * (qacc @ momentum)
        length = _line_search(
            rows, pull, direction, slope, direction @ mass @ direction, unfinished
        )
        return qacc + length * direction, unfinished, count + 1

    def going(carry: Any) -> Any:
        return carry[1] & (carry[2] < _MOST_ITERATIONS)

    qacc: Array = jax.lax.while_loop(going, iterate, (guess, True, jnp.int32(0)))[0]
    return qacc


def _line_search(
    rows: Rows, pull: Array, direction: Array, start_slope: Array, inertia: Array, needed: Array
) -> Array:
    """The step length at which the cost stops falling, by Newton's method inside a bracket."""
    rate, start_force = rows.jacobian @ direction, rows.bounded(pull)

    def trial(carry: Any) -> Any:
        length, low, high, _, count = carry
        moved = pull - length * rows.weight * rate
        slope = start_slope + length * inertia - rate @ (rows.bounded(moved) - start_force)
        low, high = jnp.where(slope < 0, length, low), jnp.where(slope < 0, high, length)
        better = length - slope / (inertia + rate @ (rows.stiffness(moved) * rate))
        better = jnp.where((low < better) & (better < high), better, (low + high) / 2)
        more = jnp.abs(slope) > -_SLOPE_LEFT * start_slope
        more &= jnp.isfinite(better) & (count < _MOST_TRIALS)
        return jnp.where(more, better, length), low, high, more, count + 1

    one = jnp.ones_like(inertia)
    start = (one, 0 * one, jnp.inf * one, needed, jnp.int32(0))
    length: Array = jax.lax.while_loop(lambda carry: carry[3], trial, start)[0]
    return length
