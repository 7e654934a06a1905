"""Moving along, and measuring, the manifold of states.

A tangent vector is (position change (nv,), velocity change (nv,), activation change (na,)), with
rotations in the axes of the child body, as in `mj_integratePos` and `mjd_transitionFD`.
"""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import assemble, cat, map_if_many, rows


def quaternions(s: Structure, qpos: Array) -> Array:
    """The quaternions of the ball joints, and then those of the free joints, at unit length."""
    return rotations.normalised(rows(qpos, s.topology.quat_qpos))


def _rotate(quat: Array, rotation_vector: Array) -> Array:
    return rotations.multiply(rotations.normalised(quat), rotations.exp(rotation_vector))


def _rotation_between(quat: Array, reference: Array) -> Array:
    return rotations.difference(rotations.normalised(quat), rotations.normalised(reference))


def move_position(s: Structure, qpos: Array, tangent: Array) -> Array:
    """`qpos`, displaced by `tangent` (nv,), as by `mj_integratePos` over one second."""
    t = s.topology
    if not len(t.quat_joint):
        return qpos + tangent
    rotated = map_if_many(_rotate, rows(qpos, t.quat_qpos), rows(tangent, t.quat_dof))
    flat = rows(qpos, t.flat_qpos) + rows(tangent, t.flat_dof)
    return assemble(s.nq, 0.0, (t.flat_qpos, flat), (t.quat_qpos, rotated))


def position_difference(s: Structure, qpos: Array, reference: Array) -> Array:
    """(nv,): the displacement from `reference` to `qpos`, as by `mj_differentiatePos`."""
    t = s.topology
    if not len(t.quat_joint):
        return qpos - reference
    rotvecs = map_if_many(_rotation_between, rows(qpos, t.quat_qpos), rows(reference, t.quat_qpos))
    return assemble(
        s.nv, 0.0, (t.flat_dof, rows(qpos - reference, t.flat_qpos)), (t.quat_dof, rotvecs)
    )


def move(s: Structure, state: State, tangent: Array) -> State:
    """The state that lies a tangent vector away from `state`."""
    position, velocity, activation = jnp.split(tangent, (s.nv, 2 * s.nv))
    qpos = move_position(s, state.qpos, position)
    return dataclasses.replace(
        state, qpos=qpos, qvel=state.qvel + velocity, act=state.act + activation
    )


def difference(s: Structure, state: State, reference: State) -> Array:
    """The tangent vector from `reference` to `state`."""
    position = position_difference(s, state.qpos, reference.qpos)
    return cat(position, state.qvel - reference.qvel, state.act - reference.act)
