"""The cost that `mpc.plan` uses when it is given none."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control import cost_library
from kinegrad.control.terms import Cost
from kinegrad.dynamics.arrays import clamp, rows
from kinegrad.dynamics.state import State
from kinegrad.dynamics.statics import hold_and_response
from kinegrad.dynamics.structure import Disable, Structure
from kinegrad.dynamics.system import System

# Weights, beside 1 for position. Speeds and controls count by the distance that they cover in one
# time scale, so the same numbers serve for grams and tonnes, and for motors and servos.
_VELOCITY = 1e-2
_EFFORT = 2e-4
_FINAL = 100  # times the horizon
_LONGEST_TIME_SCALE = 1.0  # s
# Hitting a limit makes the dynamics jump, which stalls a line search, so plans keep clear of them.
_LIMITS = 1e4
_CLEARANCE = 0.1  # of a joint's range


def _limited(s: Structure) -> np.ndarray:
    scalar = s.topology.scalar
    limited: np.ndarray = scalar[
        s.jnt_limited[scalar] & s.enabled(Disable.CONSTRAINT | Disable.LIMIT)
    ]
    return limited


def _beyond(sys: System, state: State, ctrl: Array, bounds: tuple[Array, Array]) -> Array:
    position = rows(state.qpos, sys.jnt_qposadr[_limited(sys.structure)])
    return position - clamp(position, *bounds)


def goal_costs(sys: System, goal: State, horizon: int, dt: float) -> tuple[Cost, Cost]:
    """The running and the final cost of reaching `goal` and staying there."""
    scale = min(horizon * dt, _LONGEST_TIME_SCALE)
    hold, response = hold_and_response(sys, goal, jnp.asarray(scale, float))
    distance = cost_library.state(goal, velocity=_VELOCITY * scale**2, activation=0.0)
    running = distance + cost_library.effort(_EFFORT * response**2, reference=hold)

    if len(joints := _limited(sys.structure)):
        (low, high), aim = rows(sys.jnt_range, joints).T, rows(goal.qpos, sys.jnt_qposadr[joints])
        clearance = jnp.nan_to_num(_CLEARANCE * (high - low), posinf=0.0)
        bounds = jnp.minimum(low + clearance, aim), jnp.maximum(high - clearance, aim)
        running += cost_library.residual(_beyond, bounds, weight=_LIMITS)
    return running, _FINAL * horizon * distance
