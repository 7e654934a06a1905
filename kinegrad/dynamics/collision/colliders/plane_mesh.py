"""A mesh on a plane, as in MuJoCo: its hull's lowest vertex, and up to three more of that face."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.colliders.interface import (
    Collider,
    select_point,
)
from kinegrad.dynamics.collision.colliders.primitives import on_plane
from kinegrad.dynamics.collision.shapes import hulls
from kinegrad.dynamics.collision.shapes.geometry import FAR, ContactPoints, PlacedGeom
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.linalg import dot, matvec


@dataclass(frozen=True, eq=False, kw_only=True)
class PlaneMesh(Collider):
    """A point's feature is (0, the number of its vertex, 0)."""

    max_points: int = 4

    def candidates(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        up, height = a.axis @ b.rot, dot(b.pos - a.pos, a.axis)
        lowest = hulls.support_vertex(s, b.geom, -up)
        distance = height + dot(hulls.vertex(s, lowest), up)

        def others() -> tuple[Array, Array]:
            """Apart from the lowest, only vertices below the mesh's origin count."""
            vertices = hulls.resting_vertices(s, lowest, -up)
            heights = dot(jnp.stack([hulls.vertex(s, number) for number in vertices]), up)
            return jnp.where((vertices >= 0) & (heights <= 0), height + heights, FAR), vertices

        none = jnp.full(3, FAR, float), jnp.zeros(3, jnp.int32)
        distances, vertices = jax.lax.cond(distance < margin, others, lambda: none)
        features = jnp.append(lowest, vertices)[:, None] * np.array([0, 1, 0], np.int32)
        return jnp.append(distance, distances), features

    def rebuild(self, s: Structure, a: PlacedGeom, b: PlacedGeom, feature: Array) -> ContactPoints:
        vertex = b.pos + matvec(b.rot, hulls.vertex(s, feature[1]))
        return select_point(on_plane(a, vertex[None]), feature[0])
