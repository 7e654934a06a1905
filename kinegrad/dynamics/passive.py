"""Springs, dampers and gravity compensation."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics import manifold
from kinegrad.dynamics.arrays import assemble, columns, dot, rows
from kinegrad.dynamics.kinematics import Kinematics
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.rigid_body import joint_forces
from kinegrad.dynamics.topology import span


def spring_force(model: Model, qpos: Array) -> Array:
    s, t = model.structure, model.structure.topology
    stretch = manifold.position_difference(s, qpos, model.qpos_spring)
    size = stretch
    if len(t.quat_joint):  # a spring on three dofs is stiffened by the length of its stretch
        triples = [t.quat_dof, span(s.jnt_dofadr[t.free], 3)]
        lengths = [(dofs, _length(rows(stretch, dofs)).repeat(3)) for dofs in triples]
        scalar = s.jnt_dofadr[t.scalar]
        size = assemble(s.nv, 0.0, (scalar, rows(stretch, scalar)), *lengths)
    square, cube = columns(rows(model.jnt_stiffnesspoly, s.dof_jntid))
    return -stretch * (rows(model.jnt_stiffness, s.dof_jntid) + size * (square + size * cube))


def _length(v: Array) -> Array:
    size_sq = dot(v, v)
    nonzero = size_sq > 0
    return jnp.where(nonzero, jnp.sqrt(jnp.where(nonzero, size_sq, 1.0)), 0.0)


def damper_force(model: Model, qvel: Array) -> Array:
    square, cube = columns(model.dof_dampingpoly)
    return -qvel * (model.dof_damping + square * jnp.abs(qvel) + cube * qvel * qvel)


def damper_slope(model: Model, qvel: Array) -> Array:
    """(nv,): minus the derivative of `damper_force`."""
    square, cube = columns(model.dof_dampingpoly)
    return model.dof_damping + 2 * square * jnp.abs(qvel) + 3 * cube * qvel * qvel


def gravity_compensation(model: Model, kin: Kinematics) -> Array:
    lift = (model.body_mass * model.body_gravcomp)[:, None] * -model.gravity
    return joint_forces(model, kin, lift, 0.0)
