"""A plan as the setpoints and feed-forward torques of motor drivers, one for each actuator."""

from __future__ import annotations

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.control.mpc.plan_result import AgedPlan, held_knots, locate, sample
from kinegrad.control.solvers.problem import Status
from kinegrad.dynamics.forward import actuator_forces, configuration_of
from kinegrad.dynamics.model.enums import TrnType
from kinegrad.dynamics.model.parameters import pinned_model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.actuation.transmissions import transmissions
from kinegrad.dynamics.smooth.kinematics import kinematics
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import rows


def _on_scalar_joint(s: Structure) -> np.ndarray:
    return np.asarray(s.dof_actuators[np.isin(s.dof_jntid, s.topology.scalar)].any(0))


@functools.lru_cache(32)
def has_drives(s: Structure) -> bool:
    """Whether any actuator drives a hinge, a slide or a tendon."""
    return bool(np.any(_on_scalar_joint(s) | (s.actuator_trntype == TrnType.TENDON)))


def planned(sys: System, plan: AgedPlan, hold: Array, turns: Array) -> Array:
    """(3, nu): positions and velocities at the plan's age, and the mean forces for `hold` [s].

    turns: (nq,), the whole turns that the plan's angles have more than the encoders' readings.
    """
    position = locate(plan, plan.age)
    target = sample(plan, position)[0]
    moves = (position < len(plan.controls)) & (plan.status != Status.NON_FINITE)
    target = dataclasses.replace(
        target, qpos=target.qpos - 2 * np.pi * turns, qvel=jnp.where(moves, target.qvel, 0.0)
    )
    mean = _mean_state(plan, held_knots(plan, position, hold), target)
    return _in_drive_coordinates(sys, target, mean)


def _mean_state(plan: AgedPlan, shares: Array, like: State) -> State:
    """The mean of the states at which the steps in these knots evaluate the actuators.

    A stiff servo's force jumps at each knot and has decayed a few steps later, so its value at any
    one time says little. It is affine in the state, so this state gives its mean.
    """
    s, states = plan.structure, plan.states
    qpos, qvel, act = (shares @ x[:-1] for x in (states.qpos, states.qvel, states.act))
    travel, speedup, rise = (
        shares @ jnp.diff(x, axis=0) for x in (states.qpos, states.qvel, states.act)
    )
    middle = 0.5 if s.integrator == "rk4" else 0.5 - 0.5 / plan.substeps
    # A step moves a joint at its new velocity, which only Euler's method does not give the servo.
    lag = (s.integrator == "euler") / plan.substeps
    flat_qpos, flat_dof = s.topology.flat_qpos, s.topology.flat_dof
    speed = rows(travel, flat_qpos) / plan.dt - lag * rows(speedup, flat_dof)
    return dataclasses.replace(
        like,
        qpos=qpos + middle * travel,
        qvel=(qvel + middle * speedup).at[flat_dof].set(speed),
        act=act + middle * rise,
        ctrl=shares @ plan.controls,
    )


@library_kernel
def _in_drive_coordinates(sys: System, target: State, mean: State) -> Array:
    s, model = sys.structure, pinned_model(sys)
    at_target, at_mean = configuration_of(target), configuration_of(mean)
    length, moment = transmissions(model, at_target, kinematics(model, at_target))
    on_joint = _on_scalar_joint(s)
    is_geared = on_joint | (s.actuator_trntype == TrnType.TENDON)
    gear = jnp.where(is_geared, model.actuator_gear[:, 0], 1.0)
    divisor, joints = jnp.where(gear == 0, 1.0, gear), on_joint * s.actuator_trnid[:, 0]
    dofs = s.jnt_dofadr[joints]
    position = jnp.where(on_joint, rows(target.qpos, s.jnt_qposadr[joints]), length / divisor)
    velocity = jnp.where(on_joint, rows(target.qvel, dofs), moment @ target.qvel / divisor)

    # A joint's limit on force, and the gravity compensation that it routes through its actuators,
    # are shared among those.
    kin = kinematics(model, at_mean)
    joint_force, _, force = actuator_forces(model, mean, kin)[0]
    of_joints = joint_force - force @ transmissions(model, at_mean, kin).moment
    share = on_joint / np.maximum(s.dof_actuators.sum(1)[dofs], 1)
    return jnp.stack([position, velocity, gear * force + share * rows(of_joints, dofs)])
