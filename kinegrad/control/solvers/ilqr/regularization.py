"""Levenberg-Marquardt regularisation of iLQR's backward pass (Tassa, Erez and Todorov 2012).

The pass is repeated with a larger mu until every q_uu is positive definite. Between iterations, mu
follows the length of the step that the line search took. Unlike the paper's, it is added to q_uu in
proportion to the diagonal, and it moves by fixed factors of ten.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kinegrad.control.solvers.ilqr.lq_model import ControlBounds, LinearDynamics, QuadraticCost
from kinegrad.control.solvers.ilqr.riccati import backward_pass, control_changes
from kinegrad.numerics.jax_shims import while_loop

_MIN = 2e-6  # no power of ten, because a mu of exactly 1 would cancel a negative diagonal
MILD = 2e-2  # the most that is kept when the problem changes
STUCK = 0.1  # a real-time iteration gets above this only when several steps in a row are poor
HEAVY = 10.0  # more than an indefinite Hessian usually needs
MAX = 1e8  # above it, the solver has stalled
_LONG_STEP, _SHORT_STEP = 0.25, 0.03  # mu falls after a long step, and rises after a short one
_CLAMPING_STEP = 0.01  # a control that meets its bound within a step this long counts as on it
_MAX_CLAMPING_ROUNDS = 4


class BackwardPass(NamedTuple):
    feedforward: Array  # (T, m)
    gains: Array  # (T, m, n)
    expected_decrease: Array  # of the cost, from a full step; NaN if no mu was large enough
    gap_cost: Array  # the increase of the cost that is expected from closing the gaps
    regularization: Array  # the mu that it took
    clamps: Array  # whether the feed-forward term puts any control on a bound


class _BackwardAttempt(NamedTuple):
    result: BackwardPass
    next_mu: Array
    bounds: ControlBounds
    clamping_rounds: Array
    unclamped_decrease: Array
    repeat: Array


def _increase(mu: Array) -> Array:
    return jnp.maximum(10 * mu, _MIN)


def adapt(mu: Array, step_length: Array) -> Array:
    """The next iteration's mu, once the line search has taken a step of this length."""
    lower = jnp.where(mu > 2 * _MIN, mu / 10, 0.0)
    higher = jnp.where(step_length > 0, _increase(mu), _increase(_increase(mu)))
    return jnp.where(
        step_length >= _LONG_STEP, lower, jnp.where(step_length > _SHORT_STEP, mu, higher)
    )


def regularized_backward_pass(
    dynamics: LinearDynamics,
    running: QuadraticCost,
    final: QuadraticCost,
    bounds: ControlBounds,
    mu: Array,
    clamp: bool,
) -> BackwardPass:
    """The backward pass with the least regularisation, from `mu` upwards, that it needs.

    If `clamp`, controls that the feedback would push through a bound are held on it, and the pass
    is repeated. The box QP chooses the free controls at the nominal states. Feedback can still
    push one through its bound at any step length, and the clipped step need not descend. That is
    common with the large gains of a stiff penalty.
    """

    def attempt(carry: _BackwardAttempt) -> _BackwardAttempt:
        mu, bounds, rounds = carry.next_mu, carry.bounds, carry.clamping_rounds
        feedforward, *rest = backward_pass(dynamics, running, final, bounds, mu)
        clamps = jnp.any((feedforward <= bounds.low) | (feedforward >= bounds.high))
        result = BackwardPass._make((feedforward, *rest, mu, clamps))
        definite = jnp.isfinite(result.expected_decrease) & jnp.isfinite(result.gains[0]).all()
        can_increase = mu < MAX / 10
        if not clamp:
            repeat = ~definite & can_increase
            return carry._replace(result=result, next_mu=_increase(mu), repeat=repeat)

        bounds, clamped_any = _clamp_blocked_controls(dynamics, result, bounds)
        repeat = jnp.where(definite, clamped_any & (rounds < _MAX_CLAMPING_ROUNDS), can_increase)
        # Clamping may hide a decrease that is possible, so the first prediction is the one kept.
        decrease = jnp.where(rounds > 0, carry.unclamped_decrease, result.expected_decrease)
        result = result._replace(expected_decrease=jnp.where(definite, decrease, jnp.nan))
        next_mu = jnp.where(definite, mu, _increase(mu))
        return _BackwardAttempt(result, next_mu, bounds, rounds + definite, decrease, repeat)

    unknown, feedforward = jnp.full_like(mu, jnp.nan), jnp.zeros_like(bounds.low)
    gains = jnp.zeros((*feedforward.shape, len(final.gradient)), feedforward.dtype)
    placeholder = BackwardPass(feedforward, gains, unknown, unknown, mu, jnp.array(False))
    start = _BackwardAttempt(placeholder, mu, bounds, jnp.int32(0), unknown, jnp.array(True))
    result: BackwardPass = while_loop(lambda carry: carry.repeat, attempt, start).result
    return result


def _clamp_blocked_controls(
    dynamics: LinearDynamics, result: BackwardPass, bounds: ControlBounds
) -> tuple[ControlBounds, Array]:
    """Bounds that hold each control that even a short step would clip, and whether one would be."""
    change = _CLAMPING_STEP * control_changes(dynamics, result.feedforward, result.gains)
    blocked = ((change < bounds.low) | (change > bounds.high)) & (bounds.low < bounds.high)
    low, high = (jnp.where(blocked, 0.0, bound) for bound in (bounds.low, bounds.high))
    return bounds._replace(low=low, high=high), blocked.any()
