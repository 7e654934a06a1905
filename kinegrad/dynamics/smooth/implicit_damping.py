"""The matrix D that an integrator treats implicitly, and solves with M + h D.

D is minus the derivative of the smooth forces with respect to velocity. As in MuJoCo (chapter
Computation, section Numerical integration), each integrator takes a different part of it:

    rk4           none
    euler         joint damping, unless the flag `eulerdamp` is disabled
    implicitfast  also actuators, tendons, the fluid, and gyroscopic forces on lone free bodies
    implicit      also all Coriolis and centripetal forces
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.simple_bodies import stored_entries
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.bodies import Bodies
from kinegrad.dynamics.smooth.mass_matrix import composite_inertias
from kinegrad.dynamics.smooth.rnea import bias_velocity_jacobian
from kinegrad.numerics.arrays import assemble, cat, halves, rows
from kinegrad.numerics.linalg import matmul, matvec, spd_solve, unsymmetric_solve
from kinegrad.numerics.rotations import cross


def is_explicit(s: Structure) -> bool:
    """Whether the integrator takes D to be zero."""
    return s.integrator == "rk4" or (s.integrator == "euler" and not s.enabled(Disable.EULERDAMP))


def damping_matrix(
    model: Model, bodies: Bodies, qvel: Array, joint_damping: Array, other_damping: Array
) -> Array:
    """D (nv, nv), from the joints' damping (nv,), and that of actuators, tendons and the fluid."""
    s = model.structure
    damping = jnp.zeros((s.nv, s.nv)) if is_explicit(s) else jnp.diag(joint_damping)
    if s.integrator == "implicit":
        coriolis = bias_velocity_jacobian(model, bodies, qvel)
        damping += jnp.where(s.topology.same_branch, other_damping + coriolis, 0.0)
    elif s.integrator == "implicitfast":
        in_free_block = np.isin(np.arange(s.nv**2), _free_body_blocks(s)).reshape(s.nv, s.nv)
        damping += stored_entries(model, other_damping, in_free_block)
        damping += _gyroscopic_damping(model, bodies, qvel)
    return damping


def _free_body_blocks(s: Structure) -> np.ndarray:
    """Flat indices (n, 6, 6) of the block of each lone free body in an (nv, nv) matrix."""
    dofs = s.topology.lone_free_dofs
    blocks: np.ndarray = dofs[:, :, None] * s.nv + dofs[:, None, :]
    return blocks


def _gyroscopic_damping(model: Model, bodies: Bodies, qvel: Array) -> Any:
    """(nv, nv): `bias_velocity_jacobian` for the lone free bodies only, in closed form."""
    s, dofs = model.structure, model.structure.topology.lone_free_dofs
    if not len(dofs):
        return 0.0
    # Moments are about the joint. That is the origin, but Jacobians move it from a fixed origin.
    about_joint = bodies.kin._replace(com=bodies.kin.com - rows(bodies.kin.pos, s.topology.carrier))
    composites = composite_inertias(model, bodies._replace(kin=about_joint))
    _, moment, inertia = (rows(x, dofs[:, 0])[:, None] for x in composites)
    d_omega = halves(rows(bodies.kin.axes, dofs[:, 3:]))[0]  # [body, rotational dof, world axis]
    omega = matvec(d_omega.mT, rows(qvel, dofs[:, 3:]))[:, None]
    d_force = cross(d_omega, cross(omega, moment)) + cross(omega, cross(d_omega, moment))
    d_torque = cross(d_omega, matvec(inertia, omega)) + cross(omega, matvec(inertia, d_omega))
    blocks = cat(jnp.zeros((len(dofs), 6, 3)), cat(d_force, matmul(d_torque, d_omega.mT)).mT)
    return assemble(s.nv**2, 0.0, (_free_body_blocks(s), blocks)).reshape(s.nv, s.nv)


def solve(s: Structure, matrix: Array, force: Array) -> Array:
    """Solve with `matrix` = M + h D.

    Under `implicit` it is unsymmetric. Under `implicitfast` only lone free bodies' blocks are.
    """
    if s.integrator == "implicit":
        return unsymmetric_solve(matrix, force)
    dofs = s.topology.lone_free_dofs
    if s.integrator != "implicitfast" or not len(dofs):
        return spd_solve(matrix, force)
    blocks, b = rows(matrix.ravel(), _free_body_blocks(s)), rows(force, dofs)
    for k in range(6):  # Gauss-Jordan elimination. The mass dominates, so it needs no pivoting.
        ratio = jnp.where(np.arange(6) == k, 0.0, blocks[:, :, k] * (1 / blocks[:, k, k, None]))
        blocks, b = blocks - ratio[..., None] * blocks[:, None, k], b - ratio * b[:, k, None]
    others = np.setdiff1d(np.arange(s.nv), dofs)
    of_others = spd_solve(rows(rows(matrix, others).T, others), rows(force, others))
    return assemble(s.nv, 0.0, (dofs, b / jnp.diagonal(blocks, 0, 1, 2)), (others, of_others))
