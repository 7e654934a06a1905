"""Inverse dynamics, by the recursive Newton-Euler algorithm (RNEA; Featherstone 2008, section 5.3).

All vectors are in world axes, so the forward and backward recursions are plain sums over ancestors
and over subtrees. They are written as products with the constant masks of `Topology`.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.bodies import Bodies, joint_forces
from kinegrad.dynamics.smooth.kinematics import at_point, body_twists, spatial_accelerations
from kinegrad.numerics.arrays import halves, jit
from kinegrad.numerics.linalg import matvec
from kinegrad.numerics.rotations import cross


def newton_euler(
    model: Model, bodies: Bodies, qvel: Array, qacc: Array, external: Array, gravity: Array
) -> tuple[Array, Array]:
    """The force and the torque (nbody, 3) that each body needs at its centre of mass."""
    s, (kin, inertia) = model.structure, bodies
    omega, velocity = at_point(body_twists(s, kin, qvel), kin.com)
    alpha, acceleration = at_point(spatial_accelerations(s, kin, qvel, qacc), kin.com)
    force = model.body_mass[:, None] * (acceleration + cross(omega, velocity) - gravity)
    torque = matvec(inertia, alpha) + cross(omega, matvec(inertia, omega))
    external_force, external_torque = halves(external)
    return force - external_force, torque - external_torque


def _rigid_body_forces(model: Model, bodies: Bodies, *motion_and_loads: Array) -> Array:
    """`rnea` without the armature of joints and tendons."""
    return joint_forces(model, bodies.kin, *newton_euler(model, bodies, *motion_and_loads))


@jit
def rnea(
    model: Model, bodies: Bodies, qvel: Array, qacc: Array, external: Array, gravity: Array
) -> Array:
    """The joint forces (nv,) that produce `qacc`, armature included.

    external: (nbody, 6), forces on the bodies, laid out as `xfrc_applied`.
    """
    force = _rigid_body_forces(model, bodies, qvel, qacc, external, gravity)
    if tendons.has_spatial(model.structure):
        force += tendons.armature_bias(model, bodies.kin, qvel)
    return force + tendons.armature(model, bodies.kin) @ qacc


@jit
def bias_velocity_jacobian(model: Model, bodies: Bodies, qvel: Array) -> Array:
    """(nv, nv): the derivative of the Coriolis and centripetal forces with respect to `qvel`."""
    zeros = jnp.zeros_like(qvel), jnp.zeros((model.structure.nbody, 6)), jnp.zeros(3)
    jacobian: Array = jax.jacfwd(_rigid_body_forces, 2)(model, bodies, qvel, *zeros)
    return jacobian


def mass_times(model: Model, bodies: Bodies, qacc: Array) -> Array:
    """M @ qacc in O(n), by RNEA at rest and without gravity. It differentiates faster than M."""
    no_external = jnp.zeros((model.structure.nbody, 6))
    return rnea(model, bodies, jnp.zeros_like(qacc), qacc, no_external, jnp.zeros(3))
