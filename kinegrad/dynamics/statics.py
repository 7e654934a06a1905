"""What the controls can do at one pose: hold it, or move it."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics import actuators, footing, passive, rigid_body
from kinegrad.dynamics.arrays import clamp, dot, rows, tree_solve
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.parameters import Parameters, pinned_model
from kinegrad.dynamics.state import State
from kinegrad.dynamics.structure import Activation
from kinegrad.dynamics.transmissions import transmissions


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
