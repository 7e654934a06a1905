"""A delay that is only roughly known: a filtered Smith predictor, with an estimate of the delay.

A control that arrives early or late moves the plant by its change times that error in time. A plain
predictor takes this for a disturbance, and high gains answer it with a larger change. So the part
of each innovation that timing could explain is let through slowly, while the delay follows the
plant's by normalised least mean squares. Neither does anything while the model predicts the plant.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.control.mpc.closed_loop import latency
from kinegrad.control.mpc.closed_loop.latency import SentControls
from kinegrad.control.transcription.user_dynamics import Dynamics
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.stepping import Motion, motion_of
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import cat

# These times are multiples of the declared latency.
_PROBE = 0.25  # the change in the delay whose effect is simulated
_SHORTEST, _LONGEST = _PROBE, latency.MEMORY - _PROBE  # estimates of the delay
_TIMING_ERROR = 0.75  # the most that the filter allows for
_FILTER_TIME = 0.7  # above the usual error, so that the loop's gain through that is below 1
_ADAPTATION_TIME = 2.5  # of the estimate
_FORGETTING_TIME = 100.0  # in which an estimate with no evidence returns to the declared latency
_LONGEST_INTERVAL = 4.0  # between two measurements that are compared

_LEAST_SPEED = 1e-4  # [m/s, rad/s]: smaller effects of timing are lost in rounding
_TINY = 1e-18  # under a square root, whose slope at zero is infinite
_MEASURED = ("qpos", "qvel", "act")


class DelayEstimate(NamedTuple):
    delay: Array  # () [s]
    measured: Motion  # the last measurement, or NaN
    held_back: Array  # (2 nv + na,): the tangent from that to the filtered state
    allowance: Array  # (): the largest norm of that which timing could explain


def declared(s: Structure, state: State, delay: float) -> DelayEstimate:
    unknown = {name: jnp.full_like(x, jnp.nan) for name, x in motion_of(state, _MEASURED).items()}
    return DelayEstimate(
        jnp.asarray(delay, float), unknown, jnp.zeros(2 * s.nv + s.na), jnp.zeros(())
    )


def _metric(sys: System, time_scale: float) -> Array:
    """(2 nv + na,): weights for a tangent's mean square speed, which counts dofs by inertia."""
    inverse = sys.dof_invweight0
    inertia = 1 / jnp.where(inverse > 0, inverse, 1.0)
    inertia /= inertia.sum()
    return cat(inertia / time_scale**2, inertia, jnp.zeros(sys.na))


def update(
    sys: System,
    dynamics: Dynamics | None,
    last: DelayEstimate,
    sent: SentControls,
    state: State,
    elapsed: Array,
    declared_delay: float,
) -> DelayEstimate:
    """The estimate after a measurement, which is NaN if it is invalid."""
    s, interval = sys.structure, elapsed / declared_delay
    comparable = (interval < _LONGEST_INTERVAL) & jnp.isfinite(last.measured["qvel"]).all()
    before = dataclasses.replace(state, **last.measured, time=state.time - elapsed)

    def miss(trial: tuple[Array, Array]) -> Array:
        """The tangent from the measurement to its prediction."""
        shift, offset = trial
        start = manifold.move(s, before, offset * last.held_back)
        delay, duration = last.delay + shift * declared_delay, jnp.where(comparable, elapsed, 0.0)
        end = latency.under_sent(sys, dynamics, start, sent, delay, duration)
        return manifold.difference(s, end, state)

    trials = jnp.array([-_PROBE, 0, _PROBE, 0]), jnp.array([0.0, 0, 0, 1])
    if_earlier, nominal, if_later, filtered = jax.lax.map(miss, trials)
    effects, metric = jnp.stack([if_earlier, if_later]) - nominal, _metric(sys, declared_delay)
    squares = effects**2 @ metric

    # The innovation's own size in the divisor keeps pushes and impacts from moving the estimate.
    correlation = (metric * nominal) @ (effects[0] - effects[1])
    error = _PROBE * correlation / (squares.sum() + nominal**2 @ metric + _LEAST_SPEED**2)
    usable = comparable & jnp.isfinite(error) & jnp.isfinite(filtered).all()
    delay = last.delay / declared_delay
    delay -= jnp.where(usable, jnp.expm1(-interval / _ADAPTATION_TIME) * error, 0.0)
    delay += jnp.expm1(-interval / _FORGETTING_TIME) * (delay - 1)

    kept = jnp.exp(-interval / _FILTER_TIME)
    allowance = kept * (last.allowance + _TIMING_ERROR / _PROBE * jnp.sqrt(squares.max() + _TINY))
    size = jnp.sqrt(filtered**2 @ metric + _TINY)
    held_back = jnp.minimum(kept, allowance / size) * filtered
    held_back = jnp.where(elapsed > 0, held_back, last.held_back)
    return DelayEstimate(
        delay=declared_delay * jnp.clip(delay, _SHORTEST, _LONGEST),
        measured=motion_of(state, _MEASURED),
        held_back=jnp.where(usable, held_back, 0.0),
        allowance=jnp.where(usable, allowance, 0.0),
    )


def on_arrival(
    sys: System,
    dynamics: Dynamics | None,
    estimate: DelayEstimate,
    sent: SentControls,
    state: State,
    elapsed: Array,
) -> State:
    """The state once every control that was sent before this measurement has arrived."""
    filtered = manifold.move(sys.structure, state, estimate.held_back)
    now = sent._replace(ages=sent.ages + elapsed)
    return latency.under_sent(sys, dynamics, filtered, now, estimate.delay, estimate.delay)
