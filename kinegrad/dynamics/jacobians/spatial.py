"""Spatial vector algebra (Featherstone 2008, chapter 2). Vectors are [angular, linear]."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.smooth.kinematics import at_point
from kinegrad.numerics.arrays import cat, halves, jit
from kinegrad.numerics.rotations import cross, skew


@jit
def cross_motion(twist: Array, motion: Array) -> Array:
    """The rate of a motion vector that is fixed in a body with this twist."""
    (omega, velocity), (angular, linear) = halves(twist), halves(motion)
    return cat(cross(omega, angular), cross(omega, linear) + cross(velocity, angular))


@jit
def cross_force(twist: Array, wrench: Array) -> Array:
    """The rate of a wrench that is fixed in a body with this twist."""
    (omega, velocity), (torque, force) = halves(twist), halves(wrench)
    return cat(cross(omega, torque) + cross(velocity, force), cross(omega, force))


@jit
def shifted(twist: Array, offset: Array) -> Array:
    """The same twist, about the point at `offset` from the present one."""
    return cat(*at_point(twist, offset))


@jit
def spatial_inertia(mass: Array, moment: Array, inertia: Array) -> Array:
    """(6, 6), from the first moment of mass and the rotational inertia about one point."""
    coupling = skew(moment)
    return jnp.concatenate([cat(inertia, coupling), cat(-coupling, mass * jnp.eye(3))])
