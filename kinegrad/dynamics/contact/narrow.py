"""One interface to the three kinds of collider: closed forms, a hull on a plane, and the rest."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import dot, matvec
from kinegrad.dynamics.contact import convex, hulls, solids
from kinegrad.dynamics.contact.colliders import COLLIDERS, FAR, Points, Shape, on_plane
from kinegrad.dynamics.contact.keys import CONVEX, MOST_POINTS, RESTING_HULL
from kinegrad.dynamics.contact.separation import separate
from kinegrad.dynamics.structure import Structure

Kind = tuple[int, int]


def distances(s: Structure, kind: Kind, a: Shape, b: Shape, margin: Array) -> tuple[Array, Array]:
    """(4,) each: the distance and the feature of each point. One over `margin` may be too small."""
    features = jnp.arange(MOST_POINTS, dtype=np.int32)
    if kind == CONVEX:
        couple = solids.couple(s, a, b)
        radii = couple.first.radius + couple.second.radius
        found = (separate(s, couple, margin + radii, thorough=False).gap - radii)[None]
    elif kind == RESTING_HULL:
        up = a.axis @ b.rot
        features = hulls.resting_vertices(s, b.geom, -up)
        heights = jnp.stack([dot(hulls.vertex(s, number), up) for number in features])
        counts = (features >= 0) & ((heights <= 0) | (np.arange(MOST_POINTS) == 0))
        found = jnp.where(counts, heights + dot(b.pos - a.pos, a.axis), FAR)
    else:
        found = COLLIDERS[kind][0](a, b).distance
    return jnp.pad(found, (0, MOST_POINTS - len(found)), constant_values=FAR), features


def point(
    s: Structure, kind: Kind, a: Shape, b: Shape, feature: Array, touch: convex.Features | None
) -> Points:
    """One differentiable point, without the leading axis. Only `CONVEX` reads `touch`."""
    if kind == CONVEX:
        assert touch is not None
        distance, pos, normal = convex.point(s, solids.couple(s, a, b), touch)
        return Points(distance, a.pos + matvec(a.rot, pos), matvec(a.rot, normal), jnp.zeros(3))
    if kind == RESTING_HULL:
        found = on_plane(a, (b.pos + matvec(b.rot, hulls.vertex(s, feature)))[None])
    else:
        found = COLLIDERS[kind][0](a, b)
    wanted = (np.arange(len(found.distance)) == feature) | (len(found.distance) == 1)
    distance, pos, normal = (jnp.where(wanted, x.T, 0.0).sum(-1) for x in found[:3])
    return Points(distance, pos, normal, found.tangent)
