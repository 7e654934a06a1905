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
import functools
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
    carried_axes,
    inverse_dynamics_jacobians,
)
from kinegrad.dynamics.jacobians.spatial import cross_motion
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import fluid, implicit_damping, tendons
from kinegrad.dynamics.smooth.bodies import Bodies, joint_forces, place_bodies
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, halves, jit, take
from kinegrad.numerics.linalg import matmul, outer, pack_lower, unpack_lower
from kinegrad.numerics.rotations import skew


def _smooth_forces(model: Model, state: State, bodies: Bodies) -> tuple[Array, Array]:
    """The smooth force that rigid bodies leave out, without the armature times qacc, and h D."""
    s, kin = model.structure, bodies.kin
    if fluid.is_absent(s):
        force, damping = applied_forces(model, state, bodies, jnp.zeros((s.nv, s.nv)))
    else:
        drag, fluid_damping = fluid.drag(model, kin, state.qvel)
        force, damping = applied_forces(model, state, bodies, fluid_damping)
        force += joint_forces(model, kin, *halves(drag))
    if tendons.has_spatial(s):
        force -= tendons.armature_bias(model, kin, state.qvel)
    return force, damping


def _displaced(s: Structure, bodies: Bodies, dof: Array) -> Bodies:
    """The tangent of `bodies` along one dof, with their origins held fixed."""
    kin, twist = bodies.kin, take(bodies.kin.axes, dof)
    moved = take(s.topology.moves.T > 0, dof)[:, None]
    of_bodies = jnp.where(moved, twist, 0.0)
    turn = skew(halves(of_bodies)[0])
    d_pos, d_com = at_point(of_bodies, jnp.stack([kin.pos, kin.com]))[1]
    d_axes = jnp.where(take(carried_axes(s), dof)[:, None], cross_motion(twist, kin.axes), 0.0)
    d_kin = Kinematics(jnp.zeros_like(kin.origin), d_pos, matmul(turn, kin.rot), d_com, d_axes)
    half = matmul(turn, bodies.inertia)
    return Bodies(d_kin, half + half.mT)


def _right_hand_sides(
    model: Model,
    state: State,
    bodies: Bodies,
    solution: Accelerations,
    rigid: InverseDynamicsJacobians,
) -> tuple[Array, Array]:
    """(inputs, nv) for each equation, without the term M d(qacc)."""
    s, (qacc, qacc_damped, _) = model.structure, solution

    def other_forces(bodies: Bodies, qpos: Array, qvel: Array, inputs: Array) -> Any:
        act, ctrl = jnp.split(inputs, [s.na])
        moved = dataclasses.replace(state, qpos=qpos, qvel=qvel, act=act, ctrl=ctrl)
        force, damping = _smooth_forces(model, moved, bodies)
        constraints = constraint_rows(model, configuration_of(moved), qvel, state.eq_active)
        armature = tendons.armature(model, bodies.kin)
        force += constraints.joint_force(qacc) - armature @ qacc
        return force, armature @ (qacc - qacc_damped) - damping @ qacc_damped

    primals = bodies, state.qpos, state.qvel, cat(state.act, state.ctrl)
    no_bodies, no_qpos, no_qvel, no_inputs = loops.zeros(primals)

    @jit
    def push(*tangents: Any) -> Any:
        return jax.jvp(other_forces, primals, tangents)[1]

    def of_position(k: Array) -> Any:
        move = functools.partial(manifold.move_position, s, state.qpos)
        d_qpos = jax.jvp(move, (no_qvel,), (take(jnp.eye(s.nv), k),))[1]
        force, damped = push(_displaced(s, bodies, k), d_qpos, no_qvel, no_inputs)
        return force - take(rigid.position, k), damped + take(rigid.mass_rate, k)

    def of_velocity(k: Array) -> Any:
        force, damped = push(no_bodies, no_qpos, take(jnp.eye(s.nv), k), no_inputs)
        return force - take(rigid.velocity, k), damped

    def of_input(k: Array) -> Any:
        return push(no_bodies, no_qpos, no_qvel, take(jnp.eye(s.na + s.nu), k))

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
    d_force, d_damped_force = _right_hand_sides(model, state, bodies, solution, rigid)

    constraints = constraint_rows(model, configuration_of(state), state.qvel, state.eq_active)
    hessian = rigid.acceleration + tendons.armature(model, bodies.kin) + constraints.hessian(qacc)
    inverse = _spd_inverse(hessian)
    if implicit_damping.is_explicit(s):
        return d_force @ inverse
    mass = jnp.where(s.topology.same_branch, rigid.mass, 0.0)
    damped_mass = mass + _smooth_forces(model, state, bodies)[1]
    responses = loops.map_rows(lambda b: implicit_damping.solve(s, damped_mass, b), jnp.eye(s.nv))
    return (d_force @ (inverse @ rigid.mass) + d_damped_force) @ responses
