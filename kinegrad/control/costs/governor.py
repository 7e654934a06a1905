"""A reference governor: it puts a goal within reach in place of a distant one.

A quadratic cost pulls harder the further its goal is, until a quadrotor flips or a biped dives. So
each plan is given a goal that is at most a set lead ahead of where the base can calmly be. A goal
within that lead is left as it is.

A base's *offset* (4,) is its displacement [m] in the world, and then its turn [rad] about the
vertical. Limits (3,) on offsets and their rates are for level travel, height and heading.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler import kernel
from kinegrad.control.costs.references import ReferenceTrajectory
from kinegrad.control.costs.terms import Cost, LeastSquaresTerm, least_squares
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import BiasType, TrnType
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.model.topology import span
from kinegrad.dynamics.smooth.actuation.actuators import control_bounds
from kinegrad.dynamics.system import System
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import assemble, cat, clamp
from kinegrad.numerics.linalg import length, outer

# In flight. Level and vertical accelerations are shares of gravity, so the first is about the tilt.
_ACCELERATION, _TURN_ACCELERATION = np.array([0.4, 0.25]), 3.0  # the last in rad/s^2
_LIFT = 3  # times as much may be used upward, as for a payload that the model lacks
_THRUST_SHARE = 0.8  # of what hovering leaves, which those accelerations may use
_BRAKING = np.array([0.45, 0.7, 0.45])  # of them; the rest is for wind, and the time to tilt
_CRUISE_TIMES = np.array([0.75, 0.8, 0.5])  # s: the top speeds, over the accelerations
_LIMIT_SHARE = 0.9  # of a speed limit, so that its constraint is seldom active
_LANDING_TIME = 0.1  # s: the time constant of the last approach
_NEAR = np.array([0.1, 0.15, 0.06])  # of the accelerations times the square of the time scale
_MAX_TILT, _TILT_WEIGHT = 0.55, 1e5  # rad
# Factors on the way, or a multirotor would trade height for tilt, and wobble in order to turn.
_ALTITUDE_WEIGHT, _HEADING_WEIGHT, _SPIN_WEIGHT = 30, 0.02, 10
# On the ground, the lead in each half second of a plan: shares of the robot's size, and [rad].
_STRIDE, _STRIDE_TURN, _STRIDE_TIME = 0.5, 0.5, 0.5
SERVO_LEAD = 0.3  # rad, which the default cost closes at up to about 5 rad/s
_MIN_SIZE = 1e-3  # m, for a robot whose bodies all share one origin


def flying_bases(s: Structure) -> np.ndarray:
    """The free joints that thrusters move: actuators on a site, or on the joint itself."""
    free = s.topology.free
    thrusters = (s.actuator_trntype == TrnType.SITE) & (s.actuator_trnid[:, 1] < 0)
    roots = s.body_rootid[s.site_bodyid[s.actuator_trnid[thrusters, 0]]]
    flies = np.isin(s.jnt_bodyid[free], roots) | s.dof_actuators[s.jnt_dofadr[free]].any(1)
    bases: np.ndarray = free[flies]
    return bases


def grounded_bases(s: Structure) -> np.ndarray:
    """The other free joints with a driven joint below them. The rest are of loose objects."""
    free, driven = s.topology.free, s.body_rootid[s.dof_bodyid[s.dof_actuators.any(1)]]
    return np.setdiff1d(free[np.isin(s.jnt_bodyid[free], driven)], flying_bases(s))


def size(sys: System, base: int) -> Array:
    """[m]: the length of the longest chain of bodies from a free joint."""
    s, root = sys.structure, sys.structure.jnt_bodyid[base]
    limbs = s.topology.body_ancestors[s.body_rootid == root] * (np.arange(s.nbody) != root)
    return jnp.maximum(jnp.max(limbs @ length(sys.body_pos)), _MIN_SIZE)


def upward(sys: System) -> Array:
    return rotations.normalised(-sys.gravity)


def _pose(s: Structure, qpos: Array, joint: int) -> tuple[Array, Array]:
    first = s.jnt_qposadr[joint]
    return qpos[first : first + 3], rotations.normalised(qpos[first + 3 : first + 7])


def _up_in_base(sys: System, qpos: Array, joint: int) -> Array:
    return upward(sys) @ rotations.to_matrix(_pose(sys.structure, qpos, joint)[1])


def _offset(sys: System, qpos: Array, goal: Array, joint: int) -> Array:
    """The heading is the twist of a swing-twist decomposition, so a tilt does not change it."""
    (place, quat), (goal_place, goal_quat) = (_pose(sys.structure, x, joint) for x in (qpos, goal))
    turn = rotations.multiply(quat, rotations.conjugate(goal_quat))
    twist = rotations.normalised(cat(turn[:1], (turn[1:] @ upward(sys)) * upward(sys)))
    return cat(place - goal_place, (rotations.log(twist) @ upward(sys))[None])


def _moved(sys: System, qpos: Array, joint: int, offset: Array) -> Array:
    (place, quat), first = _pose(sys.structure, qpos, joint), sys.structure.jnt_qposadr[joint]
    quat = rotations.multiply(rotations.exp(offset[3] * upward(sys)), quat)
    return cat(qpos[:first], place + offset[:3], quat, qpos[first + 7 :])


def _sizes(offset: Array, up: Array) -> Array:
    height = offset[:3] @ up
    return jnp.stack([length(offset[:3] - height * up), jnp.abs(height), jnp.abs(offset[3])])


def _scaling(factors: Array, up: Array) -> Array:
    """(4, 4): the matrix that multiplies level travel, height and heading by these factors."""
    (level, vertical, turn), up = factors, jnp.pad(up, (0, 1))
    diagonal = jnp.diag(jnp.stack([level, level, level, turn]))
    return jnp.add(diagonal, (vertical - level) * outer(up, up))


def _limited(offset: Array, limits: Array, up: Array) -> Array:
    sizes = _sizes(offset, up)
    beyond = sizes > limits
    return offset @ _scaling(jnp.where(beyond, limits / jnp.where(beyond, sizes, 1.0), 1.0), up)


@kernel
def _within_strides(sys: System, qpos: Array, goal: Array, strides: Array) -> Array:
    s, up = sys.structure, upward(sys)
    for joint in grounded_bases(s):
        stride = strides * _STRIDE * size(sys, joint)
        offset = _offset(sys, qpos, goal, joint)
        height = offset[:3] @ up
        vertical = jnp.maximum(stride, height)  # a goal below is fallen to, however far it is
        lead = jnp.stack([stride, vertical, strides * _STRIDE_TURN])
        goal = _moved(sys, goal, joint, offset - _limited(offset, lead, up))
    return goal


def within_reach(sys: System, start: State, goal: State, duration: float) -> State:
    """`goal`, with each base that stands on the ground brought near to its place at `start`."""
    if not len(grounded_bases(sys.structure)):
        return goal
    strides = jnp.asarray(max(1.0, duration / _STRIDE_TIME))
    return dataclasses.replace(goal, qpos=_within_strides(sys, start.qpos, goal.qpos, strides))


def within_lead(s: Structure, start: State, goal: State) -> State:
    """`goal`, with each hinge that a servo drives brought near to its angle at `start`.

    Only a controller uses it, since one plan should reach its goal. A motor may be too weak to
    follow such a lead, and need a swing. A standing robot needs its whole pose for balance.
    """
    is_servo = (s.actuator_biastype == BiasType.AFFINE) & (s.actuator_trntype == TrnType.JOINT)
    joints = np.intersect1d(s.actuator_trnid[is_servo, 0], s.topology.scalar[s.topology.is_hinge])
    floats = np.isin(s.body_rootid[s.jnt_bodyid[joints]], s.jnt_bodyid[s.topology.free])
    if not (is_led := np.isin(np.arange(s.nq), s.jnt_qposadr[joints[~floats]])).any():
        return goal
    led = clamp(goal.qpos, start.qpos - SERVO_LEAD, start.qpos + SERVO_LEAD)
    return dataclasses.replace(goal, qpos=jnp.where(is_led, led, goal.qpos))


def _accelerations(sys: System, hover: Array) -> Array:
    """(3,): these use a share of the thrust that hovering under the controls `hover` leaves."""
    s, (low, high) = sys.structure, control_bounds(sys)
    limit = jnp.where(hover > 0, high, low)
    counts = (s.actuator_trntype == TrnType.SITE) & (hover != 0) & jnp.isfinite(limit)
    load = jnp.max(jnp.where(counts, hover / jnp.where(counts & (limit != 0), limit, 1.0), 0.0))
    spare = 1 / clamp(load, 0.1, 0.9) - 1  # of the weight
    shares = jnp.minimum(_ACCELERATION, _THRUST_SHARE * spare)
    return cat(shares * length(sys.gravity), jnp.full(1, _TURN_ACCELERATION))


@kernel
def _flight_path(
    sys: System,
    qpos: Array,
    qvel: Array,
    goal: Array,
    hover: Array,
    steps: Array,
    time_scale: Array,
    max_speed: Array | None,
) -> tuple[Array, Array]:
    """The offsets to aim for and their rates (knots, bases, 2, 4), and how remote each goal is.

    Each base is led by a point mass that starts as it does, speeds up, cruises and brakes. The
    path fades into the goal itself as the remoteness (bases,) falls from 1 to 0.
    """
    s, up, acceleration = sys.structure, upward(sys), _accelerations(sys, hover)
    near = _NEAR * acceleration * time_scale**2 + 1e-12

    def advance(joint: int, point: tuple[Array, Array], dt: Array) -> Any:
        offset, rate = point
        stoppable = jnp.sqrt(2 * _BRAKING * acceleration * _sizes(offset, up) + 1e-12)
        speeds = jnp.minimum(stoppable, _CRUISE_TIMES * acceleration)
        wanted = _limited(-offset / jnp.maximum(_LANDING_TIME, 4 * dt), speeds, up)
        if max_speed is not None:
            limit = _LIMIT_SHARE * max_speed[s.jnt_dofadr[joint] :][:3]
            wanted = cat(wanted[:3] / jnp.maximum(jnp.abs(wanted[:3] / limit).max(), 1), wanted[3:])
        lift = jnp.where((wanted - rate)[:3] @ up > 0, np.array([1, _LIFT, 1]), 1)
        later_rate = rate + _limited(wanted - rate, lift * acceleration * dt, up)
        return (offset + dt * (rate + later_rate) / 2, later_rate), jnp.stack(point)

    paths, remoteness = [], []
    for joint in flying_bases(s):
        velocity, spin = qvel[s.jnt_dofadr[joint] :][:6].reshape(2, 3)
        turning = spin @ _up_in_base(sys, qpos, joint)
        offset, rate = _offset(sys, qpos, goal, joint), cat(velocity, turning[None])
        path = jax.lax.scan(functools.partial(advance, joint), (offset, rate), steps)[1]
        distance = _sizes(offset, up) + _sizes(rate, up) ** 2 / (2 * acceleration + 1e-12)
        remote = jnp.where(length(sys.gravity) > 0, clamp(distance / near - 1, 0.0, 1.0), 0.0)
        paths.append(path @ _scaling(remote, up))
        remoteness.append(remote.max())
    return jnp.stack(paths, 1), jnp.stack(remoteness)


def _flight_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    s, (goal, path) = sys.structure, params
    qpos, qvel = goal.qpos, goal.qvel
    for joint, (offset, rate) in zip(flying_bases(s), path(state.time), strict=True):
        qpos, first = _moved(sys, qpos, joint, offset), s.jnt_dofadr[joint]
        spin = rate[3] * _up_in_base(sys, goal.qpos, joint)
        qvel += jnp.pad(cat(rate[:3], spin), (first, s.nv - first - 6))
    return manifold.difference(s, state, dataclasses.replace(goal, qpos=qpos, qvel=qvel))


def _tilt_cosines(sys: System, qpos: Array, goal: Array) -> Array:
    """(bases,): of the angle from the vertical of the axis that is vertical at the goal."""
    bases = flying_bases(sys.structure)
    return jnp.stack([_up_in_base(sys, qpos, j) @ _up_in_base(sys, goal, j) for j in bases])


def _excess_tilt(sys: System, state: State, ctrl: Array, params: tuple[Array, Array]) -> Array:
    start, goal = params
    least = jnp.minimum(np.cos(_MAX_TILT), _tilt_cosines(sys, start, goal))
    return jnp.maximum(least - _tilt_cosines(sys, state.qpos, goal), 0.0)


def flight_costs(
    sys: System,
    start: State,
    goal: State,
    weights: Any,
    hover: Array,
    horizon: int,
    dt: float,
    time_scale: float,
    max_speed: Array | None,
) -> tuple[LeastSquaresTerm, Cost]:
    """The distance from a path to `goal`, and a penalty on tilting far, for a model that flies.

    weights (2 nv + na,): those of the distance. hover (nu,): the controls that hold the goal.
    max_speed (nv,): limits for the path to stay within, if any.
    """
    s, steps = sys.structure, jnp.full(horizon + 1, dt)
    offsets, remoteness = _flight_path(
        sys, start.qpos, start.qvel, goal.qpos, hover, steps, jnp.asarray(time_scale), max_speed
    )
    path = ReferenceTrajectory(start.time + dt * np.arange(horizon + 1), offsets, None)
    places = span(s.jnt_dofadr[flying_bases(s)], 3)
    vertical = jnp.stack([_up_in_base(sys, goal.qpos, joint) for joint in flying_bases(s)]) ** 2
    changes = (
        (places, (_ALTITUDE_WEIGHT - 1) * upward(sys) ** 2),
        (places + 3, (_HEADING_WEIGHT - 1) * vertical),
        (places + 3 + s.nv, (_SPIN_WEIGHT - 1) * (1 - vertical)),
    )
    parts = ((dofs, remoteness[:, None] * change) for dofs, change in changes)
    weights = weights * (1 + assemble(len(weights), 0.0, *parts))
    return (
        least_squares("state", weights, _flight_error, (goal, path)),
        least_squares("tilt", _TILT_WEIGHT, _excess_tilt, (start.qpos, goal.qpos)),
    )
