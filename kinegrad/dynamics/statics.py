"""What the controls can do at one state: hold its pose, move it, or saturate."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics import actuators, footing, passive, rigid_body
from kinegrad.dynamics.arrays import clamp, dot, rows, tree_solve
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.kinematics import kinematics
from kinegrad.dynamics.parameters import Model, Parameters, pinned_model
from kinegrad.dynamics.state import State
from kinegrad.dynamics.structure import Activation, Structure
from kinegrad.dynamics.transmissions import period, transmissions

_FORCE_MARGIN = 1e-4  # of a force range, so that rounding cannot tip an actuator into saturation
_FREE_SHARE = 0.5  # of a servo's force that is taken to accelerate it, and not to bear a load


@library_kernel
def hold_and_response(sys: Parameters, state: State, duration: Array) -> tuple[Array, Array]:
    """Two arrays (nu,), for the pose of `state` at rest.

    The first is the control, within its limits, under which no actuator starts to move, with the
    ground bearing what they cannot. The second is about how far [m, rad] one more unit of each
    control moves the joints in `duration` seconds.
    """
    s, model, configuration = sys.structure, pinned_model(sys), configuration_of(state)
    bodies, rest = rigid_body.place_bodies(model, configuration), jnp.zeros(s.nv)
    mass = rigid_body.mass_matrix(model, bodies)
    length, moment = transmissions(model, configuration, bodies.kin)
    moment = jnp.where(actuators.switched_on(s)[:, None], moment, 0.0)
    gain, bias = actuators.affine_law(model)
    strength = gain[:, 0] + gain[:, 1] * length
    integrates = s.actuator_dyntype == Activation.INTEGRATOR

    load = rigid_body.newton_euler(model, bodies, rest, rest, state.xfrc_applied, model.gravity)
    load -= passive.spring_force(model, state.qpos) + state.qfrc_applied
    load -= passive.tendon_forces(model, configuration, rest)[0]
    load -= passive.gravity_compensation(model, bodies.kin)
    if footing.may_lean(s):
        load -= footing.contact_load(sys, configuration, mass, moment, load)
    mobility = tree_solve(mass, moment.T)
    coupling = moment @ mobility
    own = jnp.diagonal(coupling)
    ridge = jnp.where(own > 0, 1e3 * np.finfo(own.dtype).eps * own, 1.0)  # for redundant actuators
    force = tree_solve(coupling + jnp.diag(ridge), load @ mobility)
    hold = (force - bias[:, 0] - bias[:, 1] * length) / jnp.where(strength == 0, 1.0, strength)
    hold = jnp.where(integrates | (strength == 0) | ~jnp.isfinite(hold), 0.0, hold)

    of_servos = jnp.abs(bias[:, 1]) + jnp.abs(bias[:, 2]) / duration
    of_joints = (
        jnp.abs(rows(model.jnt_stiffness, s.dof_jntid)) + jnp.abs(model.dof_damping) / duration
    )
    impedance = mass / duration**2 + jnp.diag(of_joints) + (moment.T * of_servos) @ moment
    # In a long chain a lone motor whips its light neighbours about, far more than it moves its own
    # load. So take the mean of the travel with all other joints free, and with them locked.
    free = jnp.linalg.norm(tree_solve(impedance, moment.T), axis=0)
    resistance = dot(moment @ impedance, moment)
    locked = dot(moment, moment) ** 1.5 / jnp.where(resistance > 0, resistance, 1.0)
    travel = jnp.sqrt(free * locked) * jnp.abs(strength)
    travel *= jnp.where(integrates, duration, 1)
    return clamp(hold, *actuators.control_bounds(model)), travel


def _force_limited(s: Structure) -> tuple[np.ndarray, np.ndarray]:
    """Which actuators' controls meet a force limit at once: their own, and that of their joint."""
    direct = (s.actuator_dyntype == Activation.NONE) & actuators.switched_on(s)
    limited = (s.jnt_actfrclimited & ~s.jnt_actgravcomp)[s.dof_jntid] & (s.drives.sum(1) == 1)
    limited &= np.isin(s.dof_jntid, s.topology.scalar)
    return direct & s.actuator_forcelimited, direct & s.drives[limited].any(0)


def can_saturate(s: Structure) -> bool:
    return bool(np.any(_force_limited(s)))


def effective_bounds(model: Model, state: State, held: Any) -> tuple[Array, Array]:
    """The lowest and highest control (nu,) that are within range and still have an effect.

    A control that saturates its force has no slope, so a planner that strayed there would never
    come back. A servo's force falls as it moves, so one that is `held` for some more seconds may
    start beyond its limit, by about as much as it will fall.
    """
    s, bounds = model.structure, actuators.control_bounds(model)
    if not can_saturate(s):
        return bounds
    configuration = configuration_of(state)
    length, moment = transmissions(model, configuration, kinematics(model, configuration))
    velocity = moment @ state.qvel
    terms = jnp.stack([jnp.ones(s.nu), length, velocity], 1)
    gain_law, bias_law = actuators.affine_law(model)
    gain, bias = dot(gain_law, terms), dot(bias_law, terms)
    turn, (_, of_length, of_velocity) = period(model), bias_law.T
    drift = of_length * velocity * held
    mobility = moment**2 @ model.dof_invweight0
    fall = _FREE_SHARE * mobility * held * jnp.maximum(-of_velocity - of_length * held / 2, 0.0)

    own, by_joint = _force_limited(s)
    joint_range = rows(model.jnt_actfrcrange, np.where(by_joint, s.actuator_trnid[:, 0], 0))
    limits = (
        (own, 1.0, model.actuator_forcerange),
        (by_joint, model.actuator_gear[:, 0], joint_range),
    )
    for limited, gear, ranges in limits:
        if not limited.any():
            continue
        least, most = ranges.T
        slope = gear * gain
        applies = limited & (slope != 0) & (True if turn is None else turn == 0)
        margin, per_force = _FORCE_MARGIN * (most - least), 1 / jnp.where(applies, slope, 1.0)
        least = least + jnp.minimum(least * fall, 0.0) - jnp.maximum(gear * drift, 0.0)
        most = most + jnp.maximum(most * fall, 0.0) - jnp.minimum(gear * drift, 0.0)
        ends = [(force - gear * bias) * per_force for force in (least + margin, most - margin)]
        low, high = (clamp(pick(*ends), *bounds) for pick in (jnp.minimum, jnp.maximum))
        applies &= jnp.isfinite(low + high)
        bounds = jnp.where(applies, low, bounds[0]), jnp.where(applies, high, bounds[1])
    return bounds
