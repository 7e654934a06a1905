"""Fluid forces by MuJoCo's ellipsoid model (its manual, chapter Fluid forces).

They are those of added mass, Magnus and Kutta lift, and quadratic and viscous drag.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point, body_twists, point_jacobians
from kinegrad.numerics.arrays import cat, halves, map_leading, rows
from kinegrad.numerics.linalg import dot, length, matmul, matvec
from kinegrad.numerics.rotations import cross

_MIN_MASS, _TINY = 1e-15, 1e-18
# From a geom's size to the semi-axes of its ellipsoid, where they differ.
_SEMI_AXES: dict[int, list[list[int]]] = {
    GeomType.SPHERE: [[1, 0, 0], [1, 0, 0], [1, 0, 0]],
    GeomType.CAPSULE: [[1, 0, 0], [1, 0, 0], [1, 1, 0]],
    GeomType.CYLINDER: [[1, 0, 0], [1, 0, 0], [0, 1, 0]],
}


# The upper half of the 15-point Gauss-Kronrod rule on [-1, 1], with which MuJoCo integrates.
_NODES = (
    *(0.0, 0.207784955007898, 0.405845151377397, 0.586087235467691),
    *(0.741531185599394, 0.864864423359769, 0.949107912342759, 0.991455371120813),
)
_WEIGHTS = (
    *(0.209482141084728, 0.204432940075298, 0.190350578064785, 0.169004726639267),
    *(0.140653259715525, 0.104790010322250, 0.063092092629979, 0.022935322010529),
)


def _semi_axes(model: Model, geoms: np.ndarray) -> Array:
    shapes = [_SEMI_AXES.get(kind, np.eye(3)) for kind in model.structure.geom_type[geoms]]
    return matvec(jnp.asarray(np.array(shapes), float), rows(model.geom_size, geoms))


def _added_inertia(axes: Array) -> Array:
    """(6,): the added masses and moments of inertia per unit of density (Tuckerman 1925)."""
    x, weights = (np.r_[_NODES, np.negative(_NODES[1:])] + 1) / 2, np.r_[_WEIGHTS, _WEIGHTS[1:]] / 2
    squares, scale = axes**2, (axes**2 * axes.prod()) ** 0.4
    stretch = 1 + (x**3 / (1 - x) ** 2)[:, None, None] * scale[:, None] / squares
    integrand = jax.lax.rsqrt(stretch.prod(2)) / jnp.diagonal(stretch, 0, 1, 2)
    kappa = scale / squares * ((weights * x**2 * (3 - x) / (1 - x) ** 3) @ integrand)
    (a, b), gap = (
        (jnp.roll(squares, k) for k in (-1, -2)),
        jnp.roll(kappa, -1) - jnp.roll(kappa, -2),
    )
    moments = (a - b) ** 2 * jnp.abs(gap) / jnp.maximum(jnp.abs(2 * (a - b) + (a + b) * gap), 1e-14)
    return 4 / 3 * np.pi * axes.prod() * cat(kappa / jnp.maximum(2 - kappa, 1e-14), moments / 5)


def with_added_inertia(model: Model) -> Array:
    """`geom_fluid` as `mj_setConst` leaves it, with its last six columns made from the sizes."""
    if not len(geoms := np.flatnonzero(model.structure.geom_ellipsoid)):
        return model.geom_fluid
    return model.geom_fluid.at[geoms, 6:].set(map_leading(_added_inertia, _semi_axes(model, geoms)))


def _wrench(twist: Array, axes: Array, fluid: Array, density: Array, viscosity: Array) -> Array:
    """The torque and the force (6,) on one ellipsoid, from its twist relative to the fluid."""
    (omega, velocity), (blunt, slender, angular, kutta, magnus) = halves(twist), fluid[:5]
    momentum, spin = fluid[5:8] * velocity, fluid[8:] * omega
    force = cross(momentum, omega) + magnus * 4 / 3 * np.pi * axes.prod() * cross(omega, velocity)
    torque = cross(momentum, velocity) + cross(spin, omega)

    longest, others = axes.max(), (jnp.roll(axes, 1), jnp.roll(axes, 2))
    middle, speed = axes.sum() - longest - axes.min(), length(velocity)
    normal = (others[0] * others[1] / (longest * middle)) ** 2 * velocity
    along = dot(normal, velocity)
    area = np.pi * longest * middle * length(normal) * jax.lax.rsqrt(jnp.maximum(along, _TINY))
    incidence = along / jnp.maximum(speed * dot(normal, normal), _TINY)
    force += kutta * incidence * area * cross(cross(normal, velocity), velocity)
    force -= speed * (blunt * area + slender * (np.pi * longest * middle - area)) * velocity
    moments = axes * jnp.maximum(*others) ** 4
    resistance = 8 / 15 * np.pi * (angular * moments + slender * (middle * longest**4 - moments))
    torque -= length(resistance * omega) * omega

    diameter = 2 / 3 * axes.sum()
    stokes = np.pi * cat(diameter**3 * omega, 3 * diameter * velocity)
    return density * cat(torque, force) - viscosity * stokes


def drag(model: Model, kin: Kinematics, qvel: Array) -> tuple[Array, Array]:
    """As `fluid.drag`, for the geoms that have this model."""
    s = model.structure
    geoms = np.flatnonzero(s.geom_ellipsoid)
    bodies, body_rot = s.geom_bodyid[geoms], rows(kin.rot, s.geom_bodyid[geoms])
    centre = rows(kin.pos, bodies) + matvec(body_rot, rows(model.geom_pos, geoms))
    rot = matmul(body_rot, rows(model.geom_rot, geoms))
    omega, velocity = at_point(rows(body_twists(s, kin, qvel), bodies), centre)
    twists = cat(matvec(rot.mT, omega), matvec(rot.mT, velocity - model.wind))
    fluid = jnp.where(
        rows(model.body_mass, bodies)[:, None] >= _MIN_MASS, rows(model.geom_fluid, geoms), 0
    )
    given = twists, _semi_axes(model, geoms), fluid[:, 1:], model.density, model.viscosity
    local, rates = (
        jax.vmap(f, (0, 0, 0, None, None))(*given) for f in (_wrench, jax.jacfwd(_wrench))
    )
    # The first coefficient scales the force. MuJoCo's derivative takes it only as a switch.
    local, rates = fluid[:, :1] * local, jnp.where(fluid[:, :1, None] != 0, rates, 0.0)

    torque, force = (matvec(rot, part) for part in halves(local))
    torque += cross(centre - rows(kin.com, bodies), force)
    jacobian = cat(*(matmul(x, rot) for x in point_jacobians(s, kin, bodies, centre)))
    if s.integrator == "implicitfast":  # only a lone free body keeps the unsymmetric part
        is_lone = s.topology.moves[bodies][:, s.topology.lone_free_dofs[:, 0]].any(1)
        rates = jnp.where(is_lone[:, None, None], rates, (rates + rates.mT) / 2)
    damping = -matmul(matmul(jacobian, rates), jacobian.mT).sum(0)
    return jnp.matmul(np.eye(s.nbody)[:, bodies], cat(force, torque)), damping
