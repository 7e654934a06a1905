"""The goal, the cost and the spacing of knots that `mpc.plan` uses by default."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.control.costs import governor, standing
from kinegrad.control.costs.arguments import non_negative_scalar
from kinegrad.control.costs.library import frames, states
from kinegrad.control.costs.terms import Cost, Sum, least_squares
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries.statics import hold_and_response
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import cat, clamp, rows

# With a knot at each of MuJoCo's usual 2 ms steps, 50 knots are too short to balance a robot.
_KNOT_SPACING = 0.01  # s

# Weights, relative to 1 for position. Velocities and controls are converted to the distance that
# they cause in one time scale, so the same weights suit grams and tonnes, and motors and servos.
_VELOCITY_WEIGHT = 1e-2
_EFFORT_WEIGHT = 5e-4
_FINAL_WEIGHT = 100  # times the horizon
_MAX_TIME_SCALE = 1.0  # s
# Hitting a limit makes the dynamics jump, which stalls a line search, so plans keep clear of them.
_LIMIT_WEIGHT = 1e4
_LIMIT_MARGIN = 0.1  # of a joint's range
_NEAR = 0.25  # rad
# For reaching a point: its weight [1/m^2], and that of the posture, which only resolves redundancy.
_REACH_WEIGHT, _POSTURE_WEIGHT = 10.0, 1e-3


class GoalWeights(NamedTuple):
    """Factors on the parts of the default cost."""

    position: Any = 1.0
    velocity: Any = 1.0
    effort: Any = 1.0
    limits: Any = 1.0
    final: Any = 1.0


def as_goal_weights(weights: Any) -> GoalWeights:
    given = weights._asdict() if isinstance(weights, GoalWeights) else weights
    checks.check_type("weights", given, Mapping, 'a dictionary, such as {"effort": 2}')
    for name in given.keys() - GoalWeights._fields:
        raise checks.unknown_name("weight of the default cost", name, GoalWeights._fields)
    factors = GoalWeights(**given)._asdict().items()
    return GoalWeights(*(non_negative_scalar(f"weights[{k!r}]", x, "a factor") for k, x in factors))


def default_goal(sys: System) -> State:
    """The keyframe called "goal", else the first keyframe, else `qpos0`; at rest."""
    check_system(sys)
    names = sys.names("keyframe")
    first = 0 if names else None
    return sys.state("goal" if "goal" in names else first, qvel=np.zeros(sys.nv))


def default_substeps(sys: System) -> int:
    return math.ceil(_KNOT_SPACING / sys.structure.timestep * (1 - 1e-9))


def _limited_joints(s: Structure) -> np.ndarray:
    """The hinges and slides whose limits are enabled."""
    scalar = s.topology.scalar
    limited: np.ndarray = scalar[
        s.jnt_limited[scalar] & s.enabled(Disable.CONSTRAINT | Disable.LIMIT)
    ]
    return limited


def _limit_violation(sys: System, state: State, ctrl: Array, bounds: tuple[Array, Array]) -> Array:
    position = rows(state.qpos, sys.jnt_qposadr[_limited_joints(sys.structure)])
    return position - clamp(position, *bounds)


def _limit_costs(sys: System, start: State, goal: State) -> Cost:
    """A joint may stay in the margin as deep as its goal, or as its start if that is far away."""
    if not len(joints := _limited_joints(sys.structure)):
        return Sum(())
    (low, high), position = rows(sys.jnt_range, joints).T, rows(goal.qpos, sys.jnt_qposadr[joints])
    margin = jnp.nan_to_num(_LIMIT_MARGIN * (high - low), posinf=0.0)
    offset = rows(start.qpos, sys.jnt_qposadr[joints]) - position
    remoteness = clamp((jnp.abs(offset) - _NEAR) / (governor.SERVO_LEAD - _NEAR), 0.0, 1.0)
    outer = clamp(position + remoteness * offset, low, high)
    bounds = (
        jnp.minimum(low + margin, jnp.minimum(position, outer)),
        jnp.maximum(high - margin, jnp.maximum(position, outer)),
    )
    return least_squares("limits", _LIMIT_WEIGHT, _limit_violation, bounds)


def _weights(
    sys: System, goal: State, position: float, time_scale: float
) -> tuple[Any, Any, Array]:
    """Those of the state (2 nv + na,) and of the controls (nu,), and the holding control (nu,)."""
    holding_control, response = hold_and_response(sys, goal, jnp.asarray(time_scale, float))
    of_state = np.repeat([position, _VELOCITY_WEIGHT * time_scale**2, 0], [sys.nv, sys.nv, sys.na])
    return of_state, _EFFORT_WEIGHT * response**2, holding_control


def goal_costs(
    sys: System,
    start: State,
    goal: State,
    horizon: int,
    dt: float,
    max_speed: Array | None,
    factors: GoalWeights,
) -> tuple[Cost, Cost]:
    """The running and the final cost of a plan from `start` to reach `goal` and stay there."""
    time_scale, s = min(horizon * dt, _MAX_TIME_SCALE), sys.structure
    weights, effort, hold = _weights(sys, goal, 1.0, time_scale)
    goal = governor.within_reach(sys, start, goal, horizon * dt)
    final_factors: Any = _FINAL_WEIGHT
    balance: Cost = Sum(())
    if standing.standing_bases(s):
        dofs, final, more, balance = standing.standing_weights(sys, goal, _FINAL_WEIGHT)
        weights, effort = weights * cat(dofs, dofs, jnp.zeros(s.na)), effort + more
        final_factors = cat(final, final, jnp.zeros(s.na))
    blocks = jnp.full(s.nv, factors.position), jnp.full(s.nv, factors.velocity), jnp.ones(s.na)
    weights = weights * cat(*blocks)
    tilt: Cost = Sum(())
    if len(governor.flying_bases(s)):
        distance, tilt = governor.flight_costs(
            sys, start, goal, weights, hold, horizon, dt, time_scale, max_speed
        )
    else:
        distance = least_squares("state", weights, states.state_error, goal)
    running = distance + states.effort(factors.effort * effort, reference=hold)
    running += factors.limits * _limit_costs(sys, start, goal) + tilt
    at_end = dataclasses.replace(distance, weight=final_factors * distance.weight)
    return running, factors.final * horizon * (at_end + balance)


def reach_costs(
    sys: System, posture: State, frame: str, target: Any, horizon: int, dt: float
) -> tuple[Cost, Cost]:
    """The running and the final cost of bringing a site or body to rest at `target`."""
    time_scale = min(horizon * dt, _MAX_TIME_SCALE)
    weights, effort, hold = _weights(sys, posture, _POSTURE_WEIGHT, time_scale)
    distance, reach = states.state(posture, weights), frames.reach(frame, target, _REACH_WEIGHT)
    running = distance + states.effort(effort, reference=hold)
    running += _limit_costs(sys, posture, posture) + reach
    return running, _FINAL_WEIGHT * horizon * (distance + reach)
