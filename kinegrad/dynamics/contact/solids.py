"""Every convex shape in one form, with its support function.

A solid is the sum of a box, an ellipsoid, a hull and a ball, any of which may be flat or a point.
All but the ball is its *core*. A cylinder, for one, is a line along z plus a disc.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import dot, matmul, matvec, take
from kinegrad.dynamics.contact import hulls
from kinegrad.dynamics.contact.colliders import Geom, Shape
from kinegrad.dynamics.structure import Structure


class Solid(NamedTuple):
    geom: Array
    straight: Array  # (3,): the half sizes of the box
    curved: Array  # (3,): the radii of the ellipsoid
    radius: Array


class Couple(NamedTuple):
    """Two solids. Directions and differences are given in the frame of the first."""

    first: Solid
    second: Solid
    pos: Array  # of the second
    rot: Array


def solid(s: Structure, geom: Array, size: Array) -> Solid:
    """For one geom, or for an array of them."""
    kind = jnp.asarray(s.geom_type).at[geom].get(mode="clip", wrap_negative_indices=False)

    def of(*kinds: Geom) -> Array:
        return jnp.stack([kind == k.value for k in kinds], -1).any(-1, keepdims=True)

    axial = np.arange(3) == 2
    straight = jnp.where(of(Geom.CAPSULE, Geom.CYLINDER) & axial, size[..., 1:2], 0.0)
    curved = jnp.where(of(Geom.CYLINDER) & ~axial, size[..., :1], 0.0)
    return Solid(
        geom,
        jnp.where(of(Geom.BOX), size, straight),
        jnp.where(of(Geom.ELLIPSOID), size, curved),
        jnp.where(of(Geom.SPHERE, Geom.CAPSULE), size[..., :1], 0.0)[..., 0],
    )


def couple(s: Structure, a: Shape, b: Shape) -> Couple:
    first, second = (solid(s, shape.geom, shape.size) for shape in (a, b))
    return Couple(first, second, (b.pos - a.pos) @ a.rot, matmul(a.rot.T, b.rot))


def has_hulls(s: Structure) -> bool:
    return len(s.hulls["vert"]) > 0


def is_hull(s: Structure, solid: Solid) -> Array:
    return take(s.hulls["of_geom"], solid.geom) >= 0


def bulge(radii: Array, direction: Array) -> Array:
    """The point of an ellipsoid that lies furthest along `direction`."""
    stretched = radii * direction
    size_sq = dot(stretched, stretched)
    usable = size_sq > np.finfo(size_sq.dtype).eps ** 2 * dot(radii, radii)
    return radii * stretched * jnp.where(usable, jax.lax.rsqrt(jnp.where(usable, size_sq, 1.0)), 0)


def support(s: Structure, solid: Solid, direction: Array) -> Array:
    """The point of the core that lies furthest along a unit `direction`, in its own frame."""
    point = jnp.where(direction < 0, -solid.straight, solid.straight)
    point += bulge(solid.curved, direction)
    if not has_hulls(s):
        return point
    of_hull = hulls.vertex(s, hulls.furthest(s, solid.geom, direction))
    return jnp.where(is_hull(s, solid), of_hull, point)


def facing(s: Structure, couple: Couple, normal: Array) -> tuple[Array, Array]:
    """The point of the first core that faces along `normal`, and the way to that of the second."""
    a, b = support(s, couple.first, normal), support(s, couple.second, -normal @ couple.rot)
    return a, couple.pos + matvec(couple.rot, b) - a


def extent(s: Structure, solid: Solid) -> Array:
    """About how far the solid reaches from its origin."""
    reach = solid.straight.max() + solid.curved.max() + solid.radius
    return reach + take(np.abs(s.hulls["box"]).max(1), solid.geom)
