"""Forward dynamics, as MuJoCo's `mj_forward`: from a state to its accelerations.

With M the mass matrix, f the smooth force less the bias, c the constraint force, h the time step
and D the damping that the integrator treats implicitly, two accelerations solve

    M qacc = f + c(qacc)        and        (M + h D) qacc_damped = f + c(qacc).

The first is MuJoCo's `qacc`. The integrator advances the velocity by the second. Their derivatives
are in `derivatives.py`. If the model asks for it, `after_noslip` then corrects both.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.collision import capacity, detection
from kinegrad.dynamics.collision.keys import cleared, is_filled
from kinegrad.dynamics.constraint import adhesion, contact_response, impacts, newton, noslip
from kinegrad.dynamics.constraint.rows import constraint_rows
from kinegrad.dynamics.islands import motion
from kinegrad.dynamics.model import mechanisms
from kinegrad.dynamics.model.enums import Disable, TrnType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.smooth import fluid, implicit_damping, passive
from kinegrad.dynamics.smooth.actuation.actuators import Actuation, actuation
from kinegrad.dynamics.smooth.actuation.transmissions import Transmissions, transmissions
from kinegrad.dynamics.smooth.bodies import Bodies, place_bodies
from kinegrad.dynamics.smooth.kinematics import Configuration, Kinematics, body_twists
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.dynamics.smooth.rnea import rnea
from kinegrad.numerics.arrays import assemble, jit
from kinegrad.numerics.linalg import spd_solve

# qacc, qacc_damped, and the keys of the contacts. A library kernel can return only plain tuples.
Accelerations = tuple[Array, Array, Array]
# When no constraint is active, a model up to this size skips Newton's method and solves with M. A
# larger one gets the same result from Newton's first step, and so compiles one factorisation less.
_MAX_DOFS_OF_A_SECOND_FACTOR = 12


class SmoothDynamics(NamedTuple):
    """The terms of the equations of motion that involve no constraint, at an acceleration `a`."""

    bodies: Bodies
    force_residual: Array  # (nv,): f - M a
    damping: Array  # (nv, nv): h D


class FinalAccelerations(NamedTuple):
    qacc: Array
    qacc_damped: Array
    contact_changes: Array | None  # (slots, 6): what a noslip pass has added to each force


def configuration_of(state: State) -> Configuration:
    return Configuration(state.qpos, state.mocap_pos, state.mocap_quat)


def all_transmissions(model: Model, state: State, kin: Kinematics) -> Transmissions:
    """Those of `smooth/`, and the moment arms that contacts give to adhesion."""
    s, (length, moment) = model.structure, transmissions(model, configuration_of(state), kin)
    if len(ids := np.flatnonzero(s.actuator_trntype == TrnType.BODY)):
        moment += assemble(s.nu, np.zeros(s.nv), (ids, adhesion.moments(model, kin, ids)))
    return Transmissions(length, moment)


def actuator_forces(model: Model, state: State, kin: Kinematics) -> tuple[Actuation, Array]:
    """The actuators' forces, and the gravity compensation (nv,) that counts as a passive force."""
    s, compensation = model.structure, passive.gravity_compensation(model, kin)
    by_actuator = s.jnt_actgravcomp[s.dof_jntid]
    transmitted = all_transmissions(model, state, kin)
    actuated = actuation(model, state, transmitted, jnp.where(by_actuator, compensation, 0.0))
    return actuated, jnp.where(by_actuator, 0.0, compensation)


@jit
def applied_forces(
    model: Model, state: State, bodies: Bodies, fluid_damping: Array
) -> tuple[Array, Array]:
    """The smooth force (nv,) without gravity, inertia, drag and `xfrc_applied`, and all of h D."""
    configuration, qvel = configuration_of(state), state.qvel
    actuated, compensation = actuator_forces(model, state, bodies.kin)
    force = actuated.joint_force + compensation + state.qfrc_applied
    damper_force, joint_damping = passive.joint_dampers(model, qvel)
    tendon_force, tendon_damping = passive.tendon_forces(model, configuration, bodies.kin, qvel)
    force += passive.spring_force(model, state.qpos) + damper_force + tendon_force

    other_damping = actuated.damping + tendon_damping + fluid_damping
    damping = implicit_damping.damping_matrix(model, bodies, qvel, joint_damping, other_damping)
    return force, model.structure.substep * damping


@jit
def smooth_dynamics(model: Model, state: State, qacc: Array) -> SmoothDynamics:
    """Sum the actuator, applied, passive and inertial forces at the acceleration `qacc`."""
    bodies = place_bodies(model, configuration_of(state))
    drag, fluid_damping = fluid.drag(model, bodies.kin, state.qvel)
    force, damping = applied_forces(model, state, bodies, fluid_damping)
    force -= rnea(model, bodies, state.qvel, qacc, state.xfrc_applied + drag, model.gravity)
    return SmoothDynamics(bodies, force, damping)


def _nan_if_invalid(model: Model, state: State, force: Array) -> Array:
    """Spoil `force` if the model or the state holds a traced value that would have been refused."""
    s = model.structure
    # Kinematics is NaN already, but the forces of a model with only slides may not depend on it.
    force = jnp.where(model.pins_intact, force, jnp.nan)
    if s.must_stay_inactive.any():
        force = jnp.where(jnp.any(state.eq_active & s.must_stay_inactive), jnp.nan, force)
    return force


def _split_accelerations(model: Model, state: State) -> tuple[Accelerations, Array]:
    """`accelerations` of a scene of many mechanisms."""
    validity = _nan_if_invalid(model, state, jnp.ones(()))
    if len(model.structure.contact_pairs):
        return motion.accelerations(smooth_dynamics, model, state, validity)
    qacc, damped = mechanisms.map_dofs(lambda *own: accelerations(*own)[0][:2], model, state)
    return (validity * qacc, validity * damped, jnp.zeros((0, 1), jnp.int32)), jnp.array(False)


def accelerations(model: Model, state: State) -> tuple[Accelerations, Array]:
    """The converged accelerations, and whether contacts overflowed. This is not differentiable."""
    s = model.structure
    if mechanisms.is_split(s):
        return _split_accelerations(model, state)
    bodies, force, damping = smooth_dynamics(model, state, jnp.zeros_like(state.qvel))
    force = _nan_if_invalid(model, state, force)
    mass = crba(model, bodies)
    constraints = constraint_rows(model, configuration_of(state), state.qvel, state.eq_active)

    keys, overflow = jnp.zeros((0, 1), jnp.int32), jnp.array(False)
    if len(s.contact_pairs):
        far_sighted = impacts.looking_ahead(
            model, bodies.kin, body_twists(s, bodies.kin, state.qvel)
        )
        keys, overflow = detection.fill_slots(far_sighted, bodies.kin)

    engaged = constraints.any_active() | jnp.any(is_filled(keys[:1]))

    def constrained() -> tuple[Array, Array]:
        contacts = (
            contact_response.solver_contacts(model, bodies.kin, state.qvel, keys)
            if len(keys)
            else None
        )
        usable = jnp.isfinite(state.qacc_warmstart) & s.enabled(Disable.WARMSTART) & engaged
        guess = jnp.where(usable, state.qacc_warmstart, 0.0)
        return newton.solve(s, bodies.kin, mass, force, constraints, contacts, guess)

    if s.nv > _MAX_DOFS_OF_A_SECOND_FACTOR:
        qacc, total_force = constrained()
    else:
        qacc, total_force = jax.lax.cond(
            engaged, constrained, lambda: (spd_solve(mass, force), force)
        )
    qacc_damped = qacc
    if not implicit_damping.is_explicit(s):
        qacc_damped = jax.lax.cond(  # a kernel settles this while compiling, if D is pinned at zero
            jnp.any(damping != 0),
            lambda: implicit_damping.solve(s, mass + damping, total_force),
            lambda: qacc,
        )
    qacc, qacc_damped = (capacity.nan_if_overflow(s, overflow, x) for x in (qacc, qacc_damped))
    keys = cleared(keys)
    if len(keys) and noslip.is_used(s):
        keys = detection.in_mujoco_order(s, keys)
    return (qacc, qacc_damped, keys), overflow


def after_noslip(model: Model, state: State, solution: Accelerations) -> FinalAccelerations:
    """An explicit and differentiable function of the `solution` of the soft problem."""
    if not noslip.is_used(model.structure):
        return FinalAccelerations(*solution[:2], None)
    return FinalAccelerations(*_after_noslip(model, state, solution))


@library_kernel
def _after_noslip(
    model: Model, state: State, solution: Accelerations
) -> tuple[Array, Array, Array]:
    s, (soft, soft_damped, keys) = model.structure, solution
    bodies, _, damping = smooth_dynamics(model, state, jnp.zeros_like(soft))
    mass = crba(model, bodies)
    rows = constraint_rows(model, configuration_of(state), state.qvel, state.eq_active)
    qacc, changes = noslip.solve(model, bodies.kin, mass, rows, state.qvel, soft, keys)
    if implicit_damping.is_explicit(s):
        return qacc, qacc, changes
    more = implicit_damping.solve(s, mass + damping, mass @ (qacc - soft))
    return qacc, soft_damped + more, changes


@library_kernel
def solution_at(model: Model, state: State) -> Accelerations:
    """`accelerations` as a kernel of its own."""
    return accelerations(model, state)[0]
