"""The contact manifold of two convex shapes, from the normal that `separation` has found.

If a face of either shape lies flat against that normal, the manifold is the clipped overlap of two
faces. Otherwise it is the single point between the witness points.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.colliders import clipping
from kinegrad.dynamics.collision.colliders.clipping import ContactManifold
from kinegrad.dynamics.collision.convex import witness_points
from kinegrad.dynamics.collision.convex.separation import Separation
from kinegrad.dynamics.collision.shapes import faces, support
from kinegrad.dynamics.collision.shapes.geometry import FAR
from kinegrad.dynamics.collision.shapes.support import ShapePair
from kinegrad.dynamics.model.enums import Disable, GeomType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.linalg import dot, matvec

MAX_POINTS = 4
KEY_WIDTH = 1 + witness_points.WIDTH
_SINGLE = 7  # the feature code of the point that `witness_points` rebuilds
_STRICTLY_CONVEX = (GeomType.SPHERE, GeomType.ELLIPSOID)


def points_needed(s: Structure, geom_types: np.ndarray) -> int:
    """The most points that pairs of these types (n, 2) need. A round geom touches at only one."""
    has_flat_pair = (~np.isin(geom_types, _STRICTLY_CONVEX)).all(1).any()
    return MAX_POINTS if has_flat_pair and s.enabled(Disable.MULTICCD) else 1


def empty(max_points: int) -> ContactManifold:
    features = jnp.zeros((max_points, KEY_WIDTH), jnp.int32)
    return ContactManifold(
        jnp.full(max_points, FAR, float), features, jnp.zeros((max_points, 3)), jnp.zeros(3)
    )


def from_separation(
    s: Structure,
    pair: ShapePair,
    separation: Separation,
    margin: Array,
    max_points: int,
    force_first_face: Array | None = None,
) -> ContactManifold:
    """As in MuJoCo, the second shape's face is the reference face if it is nearly aligned.

    With `force_first_face`, the first shape's face is the reference whatever the separation's
    normal is, and the result is always the clipped overlap.
    """
    normal, distance = separation.normal, separation.gap - pair.first.radius - pair.second.radius
    vertices = support.vertex_numbers(s, pair, normal)

    def single_point() -> ContactManifold:
        feature = jnp.append(
            jnp.int32(_SINGLE), witness_points.identify(s, pair, separation, vertices)
        )
        pos = separation.witness + (pair.first.radius + distance / 2) * normal
        distances, features, positions = (
            jnp.concatenate([first[None], rest[1:]])
            for first, rest in zip((distance, feature, pos), empty(max_points)[:3], strict=True)
        )
        return ContactManifold(distances, features, positions, normal)

    if max_points == 1 and force_first_face is None:
        return single_point()
    forced = jnp.array(False) if force_first_face is None else force_first_face
    two_faces = (
        faces.support_face(s, pair.first, normal, vertices[0]),
        faces.support_face(s, pair.second, -normal @ pair.rot, vertices[1]),
    )
    of_second = (-dot(normal, matvec(pair.rot, two_faces[1].normal)) > faces.ALIGNED) & ~forced

    def clipped() -> ContactManifold:
        manifold = clipping.clip_faces(s, pair, two_faces, of_second, margin, max_points)
        return manifold._replace(features=jnp.pad(manifold.features, ((0, 0), (0, KEY_WIDTH - 3))))

    face_contact = of_second | (dot(normal, two_faces[0].normal) > faces.ALIGNED) | forced
    manifold = jax.lax.cond(face_contact, clipped, lambda: empty(max_points))
    # Clipping can miss the deepest point, as where a cylinder's rim overhangs its polygon.
    deep_enough = manifold.distance[0] - margin < (distance - margin) / 2
    selected: ContactManifold = jax.lax.cond(deep_enough | forced, lambda: manifold, single_point)
    return selected


def rebuild_point(s: Structure, pair: ShapePair, feature: Array) -> tuple[Array, Array, Array]:
    """The distance, the position and the normal of either kind of point, differentiably."""
    point: tuple[Array, Array, Array] = jax.lax.cond(
        feature[0] == _SINGLE,
        lambda: witness_points.rebuild_point(s, pair, feature[1:]),
        lambda: clipping.rebuild_point(s, pair, feature),
    )
    return point
