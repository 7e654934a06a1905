"""Resolves the whole turns between an encoder's reading and the estimate.

A reading within a turn of zero may come from an encoder that wraps, so it is moved to the turn of
the estimate. A reading further out comes from a multi-turn encoder, so the estimate is moved.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.estimators import signals
from kinegrad.estimators.filtering.beliefs import Belief
from kinegrad.estimators.filtering.state_space import StateSpaceModel
from kinegrad.estimators.signals import TURN

# [rad]: an entry with more noise is not unwrapped, since its noise reaches the next turn.
_MAX_NOISE = 0.5
# [rad]: if the first reading is further than this from the estimate on every turn, the estimate
# says nothing about turns.
_MAX_FIRST_ERROR = 1.0
# The prior log odds that a reading is on the right turn. They matter when the estimate is vague.
_LOG_ODDS = 3.0
# [rad]: how far a joint may be past its range, since limits are soft.
_LIMIT_SLACK, _FIRST_LIMIT_SLACK = 0.5, 0.05


class TurnCorrection(NamedTuple):
    wraps: Array  # (outputs,): puts the measurement on the turn of the corrected estimate
    change: Array  # (size,): the whole turns that are added to the estimate's hinges
    shift: Array  # (outputs,): what that change adds to a measurement
    readings: Array  # (outputs,): the latest raw reading of each angle


def resolve(model: StateSpaceModel, belief: Belief, y: Array, noise: Any) -> TurnCorrection:
    """The turns to add to the measurement `y` and to the estimate, so that they agree.

    noise (outputs,): the measurement's variances. The locals are in radians of the hinge.
    """
    s, angles = model.s, model.angles
    joints = signals.hinges(s)
    q, dofs = belief.state.qpos[s.jnt_qposadr[joints]], s.jnt_dofadr[joints]
    scale = jnp.abs(angles.jacobian).max(1)
    is_angle = (jnp.sqrt(noise) < _MAX_NOISE * scale) & jnp.isfinite(y)
    scale = jnp.where(scale > 0, scale, 1.0)
    signs, noise = angles.jacobian / scale[:, None], noise / scale**2
    # An entry that is a sum of several hinges' angles cannot tell which of them turned.
    single_hinge = jnp.where(jnp.abs(signs).sum(1, keepdims=True) < 1.5, signs, 0.0)

    reading, last = y / scale, belief._angle_readings / scale
    innovation = reading - signs @ q - (angles.offsets + model.biases(belief.parameters)) / scale
    variance = jnp.sum(signs @ belief.covariance[np.ix_(dofs, dofs)] * signs, 1) + noise
    is_first, std = jnp.isnan(last), jnp.sqrt(variance)
    slack = jnp.where(is_first, _FIRST_LIMIT_SLACK, _LIMIT_SLACK) + 3 * jnp.sqrt(noise)
    fewest, most = _turns_within_range(model, single_hinge, q, innovation, slack)
    turns = jnp.clip(jnp.round(innovation / TURN), fewest, most)
    wrapped_error = jnp.abs(innovation - TURN * turns)

    is_multi_turn, was_multi_turn = (
        jnp.abs(x) > TURN + 0.1 + 5 * jnp.sqrt(noise) for x in (reading, last)
    )
    plausible = innovation**2 - wrapped_error**2 < 2 * _LOG_ODDS * variance
    estimate_is_lost = is_first & (wrapped_error > jnp.maximum(_MAX_FIRST_ERROR, 3 * std))
    keeps_reading = (
        is_multi_turn
        | was_multi_turn
        | (plausible | estimate_is_lost) & (fewest <= 0) & (most >= 0)
    )
    # An outlier must not move the estimate by whole turns, so a reading must both continue the last
    # one and agree with the estimate modulo a turn.
    confirmed = is_multi_turn & (jnp.abs(reading - last) < np.pi) & (wrapped_error < 5 * std + 0.05)
    moves_estimate = is_angle & keeps_reading & ~plausible & (is_first | confirmed)

    votes = jnp.where(moves_estimate, turns, 0.0) @ single_hinge
    change = TURN * jnp.round(votes / jnp.maximum(moves_estimate @ jnp.abs(single_hinge), 1.0))
    shift = angles.jacobian @ change
    return TurnCorrection(
        wraps=jnp.where(is_angle & ~keeps_reading, shift - TURN * scale * turns, 0.0),
        change=jnp.zeros(model.size).at[dofs].set(change),
        shift=shift,
        readings=jnp.where(is_angle, y, belief._angle_readings),
    )


def _turns_within_range(
    model: StateSpaceModel, single_hinge: Array, q: Array, innovation: Array, slack: Array
) -> tuple[Any, Any]:
    """The fewest and most turns to subtract from each reading, to keep its joint in range.

    Both are zero if no number of turns would.
    """
    joints = signals.hinges(model.s)
    limited = jnp.abs(single_hinge) @ signals.limited(model.s)[joints] > 0
    ends = single_hinge @ (jnp.clip(model.sys.jnt_range[joints], -1e9, 1e9) - q[:, None])
    fewest = jnp.where(limited, jnp.ceil((innovation - ends.max(1) - slack) / TURN), -jnp.inf)
    most = jnp.where(limited, jnp.floor((innovation - ends.min(1) + slack) / TURN), jnp.inf)
    return jnp.where(fewest <= most, fewest, 0.0), jnp.where(fewest <= most, most, 0.0)
