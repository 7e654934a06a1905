"""Fluid drag, by MuJoCo's inertia-box model (MuJoCo's manual, chapter Fluid forces).

A body that has a geom with the ellipsoid model gets that instead.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import ellipsoid_fluid
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point, body_twists
from kinegrad.dynamics.smooth.mass_matrix import com_to_joint_space
from kinegrad.numerics.arrays import cat, halves, jit
from kinegrad.numerics.linalg import matmul, matvec

_MIN_VALUE = 1e-15  # MuJoCo's mjMINVAL


def is_absent(s: Structure) -> bool:
    """Whether the drag is pinned at zero. It still has derivatives in the fluid's parameters."""
    return all(name in s.pins and s.pins[name] == 0 for name in ("density", "viscosity"))


def _drag_coefficients(model: Model) -> tuple[Array, Array]:
    """The viscous and the quadratic drag of the box that has each body's mass and inertia.

    Each is (nbody, 6): about the box's three axes, and then along them.
    """
    s = model.structure
    is_box = ~np.isin(np.arange(s.nbody), s.geom_bodyid[s.geom_ellipsoid])
    has_mass = ((model.body_mass >= _MIN_VALUE) & is_box)[:, None]
    second_moments = model.body_inertia @ (1 - 2 * np.eye(3))  # Iyy + Izz - Ixx, and so on
    mass = jnp.where(has_mass, model.body_mass[:, None], 1.0)
    half_size = jnp.sqrt(1.5 * jnp.maximum(second_moments, _MIN_VALUE) / mass)
    first, second = jnp.roll(half_size, 1, 1), jnp.roll(half_size, 2, 1)  # across each axis
    radius = half_size @ np.full((3, 3), 1 / 3)  # of the sphere that stands in for the box
    viscous = model.viscosity * np.pi * cat(8 * radius**3, 6 * radius)  # Stokes' law
    quadratic = model.density * cat(half_size * (first**4 + second**4) / 2, 2 * first * second)
    return jnp.where(has_mass, viscous, 0.0), jnp.where(has_mass, quadratic, 0.0)


@jit
def drag(model: Model, kin: Kinematics, qvel: Array) -> tuple[Array, Array]:
    """The drag (nbody, 6), laid out as `xfrc_applied`, and its damping matrix (nv, nv)."""
    axes = matmul(kin.rot, model.body_irot)
    omega, velocity = at_point(body_twists(model.structure, kin, qvel), kin.com)
    relative = cat(matvec(axes.mT, omega), matvec(axes.mT, velocity - model.wind))  # in box axes
    viscous, quadratic = _drag_coefficients(model)
    torque, force = halves(-relative * (viscous + quadratic * jnp.abs(relative)))
    diagonals = halves(viscous + 2 * quadratic * jnp.abs(relative))
    angular, linear = (matmul(axes * diagonal[:, None], axes.mT) for diagonal in diagonals)
    damping = com_to_joint_space(model.structure, kin, angular, linear)
    wrenches = cat(matvec(axes, force), matvec(axes, torque))
    if not model.structure.geom_ellipsoid.any():
        return wrenches, damping
    more = ellipsoid_fluid.drag(model, kin, qvel)
    return wrenches + more[0], damping + more[1]
