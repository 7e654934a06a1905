"""The terms that bipeds and quadrupeds share. Their weights are for residuals in SI units."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.costs.terms import LeastSquaresTerm, Term, as_pytree
from kinegrad.control.costs.walking.command import Command
from kinegrad.control.costs.walking.terrain import Terrain
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.legged.gaits import Gait
from kinegrad.dynamics.legged.legs import Legs
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import DynType
from kinegrad.dynamics.model.parameters import pinned_model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.smooth import kinematics
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.smooth.actuation.transmissions import transmissions
from kinegrad.dynamics.smooth.bodies import subtree_mean
from kinegrad.dynamics.smooth.kinematics import Configuration
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import assemble, cat, jit, rows
from kinegrad.numerics.linalg import matmul, matvec

_STANDING_SPEED = 0.01  # in leg lengths per `Legs.time_scale`. Steps fade out below it.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Markers:
    """The part of `Legs` that says where on the robot to measure."""

    parents: tuple[int, ...] = field(metadata={"static": True})
    base: int = field(metadata={"static": True})
    feet: tuple[int, ...] = field(metadata={"static": True})
    axes: Any
    points: Any

    @staticmethod
    def of(legs: Legs) -> Markers:
        return Markers(legs.parents, legs.base, legs.feet, legs.axes, legs.points)


class BodyMotion(NamedTuple):
    """In the world, for n feet. What a term does not use costs nothing."""

    position: Array  # (3,): of the base's origin
    axes: Array  # (3, 3): the base's forward, left and up, as columns
    heading: Array  # (2, 2): level forward and left, as columns. `xy @ heading` is in that frame.
    velocity: Array  # (3,)
    spin: Array  # (3,)
    com: Array  # (3,): of the robot
    com_velocity: Array  # (3,)
    feet: Array  # (n, 3)
    foot_rot: Array  # (n, 3, 3): world from body
    foot_velocity: Array  # (n, 3)
    foot_spin: Array  # (n, 3)
    foot_jacobians: Array  # (n, nv, 3): the transposed Jacobians of `feet`


def measure(sys: System, state: State, markers: Markers) -> BodyMotion:
    if tuple(sys.structure.body_parentid[: len(markers.parents)]) != markers.parents:
        raise ArgumentError(
            "This walking cost was built for a model with other bodies. Call costs.walking again "
            "with the system that is planned for."
        )
    motion: BodyMotion = _measure(sys, configuration_of(state), state.qvel, markers)
    return motion


@jit
def _measure(sys: System, configuration: Configuration, qvel: Array, at: Markers) -> BodyMotion:
    model = pinned_model(sys)
    kin = kinematics.kinematics(model, configuration)
    twists = kinematics.body_twists(sys.structure, kin, qvel)
    axes = matmul(kin.rot[at.base], at.axes)
    # This is the yaw of a swing-twist decomposition, which is singular only upside down.
    cos, sin = axes[0, 0] + axes[1, 1], axes[1, 0] - axes[0, 1]
    heading = jnp.array([[cos, -sin], [sin, cos]]) * jax.lax.rsqrt(cos**2 + sin**2 + 1e-12)
    spin, velocity = kinematics.at_point(twists[at.base], kin.pos[at.base])
    foot_rot = rows(kin.rot, at.feet)
    points = rows(kin.pos, at.feet) + matvec(foot_rot, at.points)
    foot_spin, foot_velocity = kinematics.at_point(rows(twists, at.feet), points)
    return BodyMotion(
        kin.origin[at.base] + kin.pos[at.base],
        axes,
        heading,
        velocity,
        spin,
        subtree_mean(model, at.base, kin.origin + kin.com),
        subtree_mean(model, at.base, kinematics.at_point(twists, kin.com)[1]),
        rows(kin.origin, at.feet) + points,
        foot_rot,
        foot_velocity,
        foot_spin,
        kinematics.point_jacobians(sys.structure, kin, np.array(at.feet), points)[1],
    )


def ground_under_feet(sys: System, now: BodyMotion, terrain: Terrain) -> Array:
    """(n,) [m]: its z in the world."""
    return terrain.heights(sys.structure, now.feet[:, :2], now.position[2])


def term(name: str, weight: Any, fn: Any, *params: Any) -> Term:
    """The term with the residuals `fn(sys, state, ctrl, params)`, for values known to be valid."""
    dtype = jnp.result_type(float)
    weight, params = jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else np.asarray(x, dtype), (weight, params)
    )
    return LeastSquaresTerm(name, weight, as_pytree(fn), params)


def foot_speeds(command: Command, stance: Array, time: Array) -> Array:
    """(n, 2) [m/s]: the commanded velocity of the body above each foot, in the heading frame."""
    linear, turn = command.at(time)
    return linear + turn * jnp.stack([-stance[:, 1], stance[:, 0]], 1)


def _velocity_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    markers, command = params
    now = measure(sys, state, markers)
    return jnp.append(now.velocity[:2] @ now.heading - command.at(state.time)[0], now.velocity[2])


def velocity(legs: Legs, command: Command, weight: Any) -> Term:
    """(3,): the base's velocity in the heading frame, less the command."""
    return term("velocity", weight, _velocity_error, Markers.of(legs), command)


def _turn_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    markers, command = params
    now = measure(sys, state, markers)
    return jnp.append(now.spin[:2] @ now.heading, now.spin[2] - command.at(state.time)[1])


def turn(legs: Legs, command: Command, weight: Any) -> Term:
    """(3,): the base's angular velocity in the heading frame, less the command."""
    return term("turn", weight, _turn_error, Markers.of(legs), command)


def _height_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    markers, terrain, target = params
    now = measure(sys, state, markers)
    error: Array = now.position[2] - ground_under_feet(sys, now, terrain).mean() - target
    return error


def height(legs: Legs, weight: Any) -> Term:
    """(): the base's height over the ground under its feet, less that of the pose."""
    return term("height", weight, _height_error, Markers.of(legs), Terrain.of(legs), legs.height)


def _tilt(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    return measure(sys, state, *params).axes[2, 1::-1]


def upright(legs: Legs, weight: Any) -> Term:
    """(2,): the sines of the base's roll and pitch from the pose."""
    return term("upright", weight, _tilt, Markers.of(legs))


def _standing_speed(legs: Legs, rests: bool) -> float:
    return rests * _STANDING_SPEED * legs.length / legs.time_scale


def _stepping(command: Command, stance: Array, standing_speed: Array, time: Array) -> Array:
    """1 if the robot is to step, and 0 if it is to stand."""
    speed_sq = jnp.mean(jnp.sum(foot_speeds(command, stance, time) ** 2, 1))
    return jnp.where(speed_sq < standing_speed**2, speed_sq / (standing_speed**2 + 1e-12), 1.0)


def _clearance_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    markers, command, gait, stance, terrain, standing_speed = params
    rise = _stepping(command, stance, standing_speed, state.time) * gait.rise(state.time)
    now = measure(sys, state, markers)
    # A foot must rise before it meets a step, but not beside what is too tall to step on.
    ceiling = (now.position[2] + now.feet[:, 2].mean()) / 2
    ground = terrain.heights(sys.structure, now.feet[:, :2], ceiling, gait.lift)
    clearance = now.feet[:, 2] - stance[:, 2] - ground
    # A foot that stands may sink into soft ground.
    return jnp.where(rise > 0, clearance - rise, jnp.maximum(clearance, 0.0))


def foot_clearance(legs: Legs, command: Command, gait: Gait, weight: Any, *, rests: bool) -> Term:
    """(n,): each foot's height over the ground, less the gait's.

    rests: whether the feet stay down under a zero command.
    """
    standing_speed = _standing_speed(legs, rests)
    params = Markers.of(legs), command, gait, legs.stance, Terrain.of(legs), standing_speed
    return term("gait", weight, _clearance_error, *params)


def _placement_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    markers, command, gait, stance = params
    now = measure(sys, state, markers)
    ahead = gait.lead(state.time)[:, None] * foot_speeds(command, stance, state.time)
    error: Array = (now.feet - now.position)[:, :2] @ now.heading - stance[:, :2] - ahead
    return error


def foot_placement(legs: Legs, command: Command, gait: Gait, weight: Any) -> Term:
    """(n, 2): each foot's x and y in the heading frame, less those of steady walking."""
    return term("placement", weight, _placement_error, Markers.of(legs), command, gait, legs.stance)


@jax.tree_util.register_static
class Dofs(tuple[int, ...]):
    """Indices in `qvel` that reach a term as constants."""


def _posture_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    dofs, pose = params
    return rows(manifold.position_difference(sys.structure, state.qpos, pose), list(dofs))


def posture(legs: Legs, weight: np.ndarray) -> Term:
    """The robot's joints, less the pose. weight: (nv,), of which `legs.joint_dofs` are read."""
    dofs = Dofs(legs.joint_dofs)
    return term("posture", weight[list(dofs)], _posture_error, dofs, legs.qpos)


def _joint_speeds(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    return rows(state.qvel, list(params[0]))


def joint_velocity(legs: Legs, weight: np.ndarray) -> Term:
    """The speeds of the robot's joints. weight: as for `posture`."""
    dofs = Dofs(legs.joint_dofs)
    return term("joint_velocity", weight[list(dofs)], _joint_speeds, dofs)


@jit
def demanded_force(sys: System, state: State, ctrl: Array, duration: Array) -> Array:
    """(nu,): the force that each control asks for, before any limit or filter.

    An integrator's is the force that it reaches after `duration` seconds.
    """
    s, model, configuration = sys.structure, pinned_model(sys), configuration_of(state)
    length, moment = transmissions(
        model, configuration, kinematics.kinematics(model, configuration)
    )
    gain, bias, _, _ = actuators.linearize_force(model, length, matvec(moment, state.qvel))
    if len(ids := np.flatnonzero(s.actuator_dyntype == DynType.INTEGRATOR)):
        reached = rows(state.act, s.actuator_actadr[ids]) + duration * rows(ctrl, ids)
        others = np.setdiff1d(np.arange(s.nu), ids)
        ctrl = assemble(s.nu, 0.0, (ids, reached), (others, rows(ctrl, others)))
    return gain * ctrl + bias


def _effort_error(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    drives, markers, command, gait, stance, slowest, weight = params
    (dofs, gear, in_the_air, drag, duration), time = drives, state.time
    swinging = _stepping(command, stance, slowest, time) * gait.relief(time)
    forces = weight * (1 - swinging) / jnp.maximum(jnp.sum(1 - swinging), 1.0)
    advance, climb = (
        jax.jvp(f, (time,), (jnp.ones_like(time),))[1] for f in (gait.lead, gait.rise)
    )
    speeds = cat(advance[:, None] * foot_speeds(command, stance, time), (swinging * climb)[:, None])
    support = forces @ measure(sys, state, markers).foot_jacobians[..., 2]
    load = in_the_air + jnp.sum(drag * speeds, (1, 2)) - rows(jnp.append(support, 0.0), list(dofs))
    error: Array = gear * demanded_force(sys, state, ctrl, duration) - load
    return error


def effort(legs: Legs, command: Command, gait: Gait, weight: np.ndarray, *, rests: bool) -> Term:
    """(nu,): each actuator's torque, less what the gait needs against gravity and damping.

    On hard ground a loaded foot hardly moves, so the gradient of its height cannot show the planner
    how to lift it. This term takes the load off it.
    weight: (nv,). An actuator that is not on a hinge or a slide gets the legs' mean.
    """
    on_joint, dofs = legs.actuator_dofs >= 0, legs.actuator_dofs
    weights = np.where(on_joint, weight[dofs], weight[np.concatenate(legs.dofs)].mean())
    driven = Dofs(np.where(on_joint, dofs, len(weight)).tolist())
    sharing = (dofs == dofs[:, None]).sum(1) ** on_joint  # actuators on one joint share its load
    loads = legs.weight[dofs] * on_joint, legs.drag[dofs] * on_joint[:, None, None]
    drives = driven, legs.gear * sharing, *loads, legs.time_scale / 4
    steps = command, gait, legs.stance, _standing_speed(legs, rests), legs.mass * legs.gravity
    return term("effort", weights / sharing**2, _effort_error, drives, Markers.of(legs), *steps)
