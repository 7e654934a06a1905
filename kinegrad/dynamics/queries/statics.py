"""Inverse statics: the controls that hold a pose, and how far a unit of each moves it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model.enums import DynType
from kinegrad.dynamics.model.parameters import Model, Parameters, pinned_model
from kinegrad.dynamics.model.state import State, field_shapes, standardised
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries import floating_base, force_limits, reactions
from kinegrad.dynamics.smooth import passive
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.smooth.actuation.transmissions import transmissions
from kinegrad.dynamics.smooth.bodies import Bodies, place_bodies
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.dynamics.smooth.rnea import rnea
from kinegrad.numerics.arrays import clamp, rows
from kinegrad.numerics.linalg import dense_spd_solve, dot

_POSE_FIELDS = ("qpos", "mocap_pos", "mocap_quat", "qfrc_applied", "xfrc_applied", "eq_active")
_EQUALITY_STIFFNESS = 2.5e4  # [1/s^2]: per unit of inertia, under the default solref and solimp
_SETTLING_TIME = 1.0  # s: a passive spring that settles far sooner than this bears its whole load
_ACTIVE_SET_ITERATIONS = 4  # each hands the load of saturated actuators to the others


class _StaticPose(NamedTuple):
    """A model at rest in one pose."""

    bodies: Bodies
    mass: Array  # (nv, nv)
    equality_stiffness: Array | None  # (nv, nv), or None for a model without equalities
    moment: Array  # (nu, nv), zero for a disabled actuator
    actuator: actuators.ForceLinearization


def holding_control(sys: Parameters, state: State) -> Array:
    """(nu,): the first result of `hold_and_response`."""
    return hold_and_response(sys, state, jnp.ones(()))[0]


def hold_and_response(sys: Parameters, state: State, duration: Array) -> tuple[Array, Array]:
    """Two arrays (nu,), for the pose of `state` at rest.

    The first is the control, within its limits, under which no actuator starts to move, with
    equalities, limits and the ground bearing what they cannot. The second is about how far [m, rad]
    one more unit of each control moves the joints in `duration` seconds.
    """
    pose = {name: getattr(state, name) for name in _POSE_FIELDS}
    return _statics(sys, pose, duration)


@library_kernel
def _statics(sys: Parameters, fields: dict[str, Array], duration: Array) -> tuple[Array, Array]:
    s = sys.structure
    zeros: dict[str, Any] = {name: np.zeros(shape) for name, shape in field_shapes(s).items()}
    state = standardised(State(**(zeros | fields)))
    configuration = configuration_of(state)
    # Every step checks the pins, and the check would be a quarter of this kernel's code.
    model = dataclasses.replace(pinned_model(sys), pins_intact=jnp.array(True))
    bodies = place_bodies(model, configuration)
    mass = crba(model, bodies)
    length, moment = transmissions(model, configuration, bodies.kin)
    pose = _StaticPose(
        bodies,
        mass,
        reactions.equality_stiffness(model, state, mass),
        jnp.where(actuators.is_enabled(s)[:, None], moment, 0.0),
        actuators.linearize_force(model, length, jnp.zeros(s.nu)),
    )
    return _holding_control(model, state, pose), _response(model, pose, duration)


def _static_load(model: Model, state: State, bodies: Bodies) -> Array:
    """(nv,): the joint forces that would balance gravity, springs and applied forces."""
    zero = jnp.zeros(model.structure.nv)
    load = rnea(model, bodies, zero, zero, state.xfrc_applied, model.gravity)
    load -= passive.spring_force(model, state.qpos) + state.qfrc_applied
    load -= passive.tendon_forces(model, configuration_of(state), bodies.kin, zero)[0]
    return load - passive.gravity_compensation(model, bodies.kin)


def _holding_control(model: Model, state: State, pose: _StaticPose) -> Array:
    """Solve (J M^-1 J') force = J M^-1 load, where J is `pose.moment`, and invert the gain."""
    s, (bodies, mass, equality_stiffness, moment, (gain, bias, _, _)) = model.structure, pose
    if equality_stiffness is not None:  # a penalty locks the equalities
        mass += reactions.penalty_ratio(mass) * equality_stiffness
    if floating_base.may_need_support(s):  # a leg's passive springs pass its load on to the motors
        springs = jnp.abs(rows(model.jnt_stiffness, s.dof_jntid))
        mass += jnp.diag(jnp.where(s.dof_actuators.any(1), 0.0, springs * _SETTLING_TIME**2))
    load = _static_load(model, state, bodies)
    load -= reactions.unilateral_load(model, state, bodies.kin, mass, moment, load)

    acceleration_per_force = dense_spd_solve(mass, moment.T)
    inverse_inertia = moment @ acceleration_per_force
    diagonal = jnp.diagonal(inverse_inertia)
    # Redundant actuators would make the matrix singular.
    regularization = jnp.where(diagonal > 0, 1e3 * np.finfo(diagonal.dtype).eps * diagonal, 1.0)
    inverse_inertia += jnp.diag(regularization)
    force = dense_spd_solve(inverse_inertia, load @ acceleration_per_force)

    is_direct = (s.actuator_dyntype != DynType.INTEGRATOR) & (gain != 0)
    if equality_stiffness is not None or _may_be_redundant(s):
        force = _redistribute(inverse_inertia, force, *_force_bounds(model, state, pose, is_direct))
    ctrl = (force - bias) / jnp.where(gain == 0, 1.0, gain)
    ctrl = jnp.where(is_direct & jnp.isfinite(ctrl), ctrl, 0.0)
    return clamp(ctrl, *actuators.control_bounds(model))


def _force_bounds(
    model: Model, state: State, pose: _StaticPose, is_direct: Array
) -> tuple[Array, Array]:
    """The lowest and highest force (nu,) at rest, of the actuators whose control sets it."""
    gain, bias, _, _ = pose.actuator
    at_rest = dataclasses.replace(state, qvel=jnp.zeros(model.structure.nv))
    bounds = jnp.stack(force_limits.effective_bounds(model, at_rest, jnp.zeros(())))
    limited = jnp.isfinite(bounds)
    forces = jnp.where(limited, bias + gain * jnp.where(limited, bounds, 0.0), bounds)
    forces = jnp.where(limited | (gain > 0), forces, -forces)
    return jnp.where(is_direct, forces.min(0), -jnp.inf), jnp.where(
        is_direct, forces.max(0), jnp.inf
    )


def _response(model: Model, pose: _StaticPose, duration: Array) -> Array:
    """(nu,): the joints' displacement per unit of control, against their mechanical impedance."""
    s, (_, mass, equality_stiffness, moment, actuator) = model.structure, pose
    of_servos = jnp.abs(actuator.bias_per_length) + jnp.abs(actuator.bias_per_velocity) / duration
    of_joints = (
        jnp.abs(rows(model.jnt_stiffness, s.dof_jntid)) + jnp.abs(model.dof_damping) / duration
    )
    impedance = mass / duration**2 + jnp.diag(of_joints) + (moment.T * of_servos) @ moment
    direction = moment  # in which each actuator moves its own joints, and those coupled to them
    if equality_stiffness is not None:
        diagonal = jnp.diagonal(impedance)
        of_equalities = (_EQUALITY_STIFFNESS + 10 / duration**2) * equality_stiffness
        direction = dense_spd_solve(jnp.diag(diagonal) + of_equalities, (diagonal * moment).T).T
        impedance += of_equalities
    # In a long chain, one motor moves its light neighbours far more than its own load. So take the
    # geometric mean of the displacement with all other joints free, and with them locked.
    free = jnp.linalg.norm(dense_spd_solve(impedance, moment.T), axis=0)
    resistance = dot(direction @ impedance, direction)
    locked = jnp.sqrt(dot(direction, direction)) * jnp.abs(dot(moment, direction))
    locked /= jnp.where(resistance > 0, resistance, 1.0)
    displacement = jnp.sqrt(free * locked) * jnp.abs(actuator.gain)
    return displacement * jnp.where(s.actuator_dyntype == DynType.INTEGRATOR, duration, 1)


def _may_be_redundant(s: Structure) -> bool:
    """False if each actuator has a joint to itself."""
    return not s.dof_actuators.any(0).all() or bool((s.dof_actuators.sum(1) > 1).any())


def _redistribute(inverse_inertia: Array, force: Array, low: Array, high: Array) -> Array:
    """Forces (nu,) within the bounds that cause the same acceleration as `force`, by an active set.

    If it finds none, it returns `force`. A cable cannot push, so its antagonist bears the whole
    load, and a weak motor's partner bears what that motor cannot.
    """

    def fix_saturated(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        candidate, free = carry
        free &= (low <= candidate) & (candidate <= high)
        change = jnp.where(free, 0.0, clamp(candidate, low, high) - force)
        matrix = jnp.where(free[:, None] & free, inverse_inertia, np.eye(len(free)))
        change -= dense_spd_solve(matrix, jnp.where(free, inverse_inertia @ change, 0.0))
        return (jnp.where(free, force + change, clamp(candidate, low, high)), free), None

    def residual_sq(candidate: Array) -> Array:
        change = clamp(candidate, low, high) - force
        return change @ inverse_inertia @ change

    def redistribute() -> Array:
        (result, _), _ = jax.lax.scan(
            fix_saturated, (force, low <= high), length=_ACTIVE_SET_ITERATIONS
        )
        return jnp.where(residual_sq(result) < 1e-2 * residual_sq(force), result, force)

    feasible: Array = jax.lax.cond(
        jnp.any((force < low) | (force > high)), redistribute, lambda: force
    )
    return feasible
