"""The Jacobian of forward dynamics, by the implicit function theorem.

In the symbols of `forward.py` and `derivatives.py`, with the accelerations fixed on the right,

    H d(qacc) = d(f + c - M qacc),
    (M + h D) d(qacc_damped) = M d(qacc) + d(M (qacc - qacc_damped) - h D qacc_damped).

Rigid bodies and contacts have derivatives of their own. All other forces are differentiated
automatically, so a new one needs no code here. Both matrices are inverted once, and applied to all
columns by dense products.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint.rows import constraint_rows
from kinegrad.dynamics.forward import Accelerations, applied_forces, configuration_of
from kinegrad.dynamics.jacobians.contacts import contact_jacobians
from kinegrad.dynamics.jacobians.inverse_dynamics import (
    InverseDynamicsJacobians,
    inverse_dynamics_jacobians,
)
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.smooth import implicit_damping, tendons
from kinegrad.dynamics.smooth.bodies import joint_forces, place_bodies
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, halves, jit, take
from kinegrad.numerics.linalg import outer, pack_lower, unpack_lower


def _other_forces(
    model: Model, state: State, qacc: Array, qacc_damped: Array
) -> tuple[Array, Array]:
    """What both equations differentiate on the right, without rigid bodies and contacts."""
    configuration = configuration_of(state)
    bodies = place_bodies(model, configuration)
    force, drag, damping = applied_forces(model, state, bodies)
    force += joint_forces(model, bodies.kin, *halves(drag))
    force += constraint_rows(model, configuration, state.qvel, state.eq_active).joint_force(qacc)
    if tendons.has_spatial(model.structure):
        force -= tendons.armature_bias(model, bodies.kin, state.qvel)
    armature = tendons.armature(model, bodies.kin)
    return force - armature @ qacc, armature @ (qacc - qacc_damped) - damping @ qacc_damped


def _right_hand_sides(
    model: Model, state: State, solution: Accelerations, rigid: InverseDynamicsJacobians
) -> tuple[Array, Array]:
    """(inputs, nv) for each equation, without the term M d(qacc)."""
    s = model.structure

    def forces(qpos: Array, qvel: Array, act: Array, ctrl: Array) -> tuple[Array, Array]:
        moved = dataclasses.replace(state, qpos=qpos, qvel=qvel, act=act, ctrl=ctrl)
        return _other_forces(model, moved, *solution[:2])

    @jit
    def push(d_qpos: Array, d_qvel: Array, d_inputs: Array) -> Any:
        primals = state.qpos, state.qvel, state.act, state.ctrl
        return jax.jvp(forces, primals, (d_qpos, d_qvel, *jnp.split(d_inputs, [s.na])))[1]

    no_qpos, no_qvel, no_inputs = jnp.zeros(s.nq), jnp.zeros(s.nv), jnp.zeros(s.na + s.nu)

    def of_position(k: Array) -> Any:
        def moved(tangent: Array) -> Array:
            return manifold.move_position(s, state.qpos, tangent)

        d_qpos = jax.jvp(moved, (no_qvel,), (take(jnp.eye(s.nv), k),))[1]
        force, damped = push(d_qpos, no_qvel, no_inputs)
        return force - take(rigid.position, k), damped + take(rigid.mass_rate, k)

    def of_velocity(k: Array) -> Any:
        force, damped = push(no_qpos, take(jnp.eye(s.nv), k), no_inputs)
        return force - take(rigid.velocity, k), damped

    def of_input(k: Array) -> Any:
        return push(no_qpos, no_qvel, take(jnp.eye(s.na + s.nu), k))

    # Each kind of input has a branch of its own, which skips the terms that do not depend on it.
    counts = s.nv, s.nv, s.na + s.nu
    branches = [of_position, of_velocity, of_input][: np.count_nonzero(counts)]
    kinds = np.repeat(np.arange(3, dtype=np.int32), counts)
    indices = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
    sides: tuple[Array, Array]
    sides = loops.map_rows(lambda kind, k: jax.lax.switch(kind, branches, k), kinds, indices)
    return sides


def _spd_inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, by the sweep operator (Goodnight 1979).

    Each sweep also moves its row and column to the end, so that one short loop serves every pivot.
    """

    def sweep(packed: Array, _: None) -> tuple[Array, None]:
        a = unpack_lower(packed)
        inverse = jnp.where(a[0, 0] > 0, 1 / a[0, 0], jnp.nan)
        scaled = a[1:, 0] * inverse
        rest = jnp.pad(a[1:, 1:] - outer(scaled, a[1:, 0]), ((0, 0), (0, 1)))
        return pack_lower(jnp.concatenate([rest, cat(scaled, -inverse[None])[None]])), None

    return -unpack_lower(jax.lax.scan(sweep, pack_lower(matrix), length=len(matrix))[0])


def acceleration_jacobian(model: Model, state: State, solution: Accelerations) -> Array:
    """(2 nv + na + nu, nv): the derivative of `qacc_damped` along each tangent and each control."""
    s, (qacc, qacc_damped, keys) = model.structure, solution
    state = dataclasses.replace(state, qpos=manifold.move_position(s, state.qpos, jnp.zeros(s.nv)))
    bodies = place_bodies(model, configuration_of(state))
    contacts = contact_jacobians(model, bodies.kin, state.qvel, qacc, keys) if len(keys) else None
    rigid = inverse_dynamics_jacobians(model, bodies, state, qacc, qacc - qacc_damped, contacts)
    d_force, d_damped_force = _right_hand_sides(model, state, solution, rigid)

    constraints = constraint_rows(model, configuration_of(state), state.qvel, state.eq_active)
    hessian = rigid.acceleration + tendons.armature(model, bodies.kin) + constraints.hessian(qacc)
    inverse = _spd_inverse(hessian)
    if implicit_damping.is_explicit(s):
        return d_force @ inverse
    mass = jnp.where(s.topology.same_branch, rigid.mass, 0.0)
    damped_mass = mass + applied_forces(model, state, bodies).damping
    responses = loops.map_rows(lambda b: implicit_damping.solve(s, damped_mass, b), jnp.eye(s.nv))
    return (d_force @ (inverse @ rigid.mass) + d_damped_force) @ responses
