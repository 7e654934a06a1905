"""The collider for any two convex geoms: GJK and EPA find the normal, and clipping the manifold."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.colliders import manifolds
from kinegrad.dynamics.collision.colliders.interface import Collider, to_world
from kinegrad.dynamics.collision.convex import witness_points
from kinegrad.dynamics.collision.convex.separation import separate
from kinegrad.dynamics.collision.shapes import hulls
from kinegrad.dynamics.collision.shapes.geometry import ContactPoints, PlacedGeom
from kinegrad.dynamics.collision.shapes.support import (
    PairTypes,
    hull_resolution,
    pair_types,
    shape_pair,
)
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import take


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvexConvex(Collider):
    max_points: int = manifolds.MAX_POINTS
    same_as_mujoco: bool = False
    types: PairTypes = (frozenset(), frozenset())
    key_width: ClassVar[int] = manifolds.KEY_WIDTH

    def for_model(self, s: Structure, geom_types: np.ndarray) -> Collider:
        max_points = manifolds.points_needed(s, geom_types)
        return replace(self, max_points=max_points, types=pair_types(geom_types))

    def candidates(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        if GeomType.SPHERE not in self.types[0] or GeomType.MESH not in self.types[1]:
            return self._search(s, a, b, margin)

        def is_clear() -> Array:
            """A sphere just beside a flat side would take GJK several iterations."""
            return hulls.clearance(s, b.geom, (a.pos - b.pos) @ b.rot) > margin + a.size[0]

        applies = take(s.geom_type, a.geom) == GeomType.SPHERE.value
        applies &= take(s.geom_type, b.geom) == GeomType.MESH.value
        points: tuple[Array, Array] = jax.lax.cond(
            jax.lax.cond(applies, is_clear, lambda: applies),
            lambda: manifolds.empty(self.max_points)[:2],
            lambda: self._search(s, a, b, margin),
        )
        return points

    def _search(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        pair = shape_pair(s, a, b, self.types)
        cutoff = margin + pair.first.radius + pair.second.radius
        # A hull's faces are flat only to single precision, which a patch need not resolve.
        resolution = sum(hull_resolution(s, shape) for shape in pair[:2]) * (self.max_points > 1)
        separation = separate(s, pair, cutoff, resolution)
        points: tuple[Array, Array] = jax.lax.cond(
            separation.gap < cutoff,
            lambda: manifolds.from_separation(s, pair, separation, margin, self.max_points)[:2],
            lambda: manifolds.empty(self.max_points)[:2],
        )
        return points

    def rebuild(self, s: Structure, a: PlacedGeom, b: PlacedGeom, feature: Array) -> ContactPoints:
        pair = shape_pair(s, a, b, self.types)
        if self.max_points == 1:
            return to_world(a, jnp.zeros(3), *witness_points.rebuild_point(s, pair, feature[1:]))
        return to_world(a, jnp.zeros(3), *manifolds.rebuild_point(s, pair, feature))
