"""The height of the ground under the feet, on planes, boxes and height fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.colliders.height_field import HeightGrid
from kinegrad.dynamics.legged.legs import Legs
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import cat, clamp, rows
from kinegrad.numerics.linalg import dot


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Terrain:
    geoms: tuple[int, ...] = field(metadata={"static": True})
    faces: Any  # (k, 3, 3): as `PosedSystem.top_face`
    level: Any  # (): the height where there is no face

    @staticmethod
    def of(legs: Legs) -> Terrain:
        faces = np.reshape([*legs.surfaces.values()], (-1, 3, 3))
        return Terrain(tuple(legs.surfaces), faces, legs.ground)

    def heights(self, s: Structure, points: Array, ceiling: Array, margin: Any = 0.0) -> Array:
        """(n,): the highest surface below `ceiling`, at each of the level `points` (n, 2).

        margin [m]: how far each surface is taken to reach beyond its edges.
        """
        if not self.geoms:
            return jnp.full(len(points), self.level)
        affine = cat(jnp.ones((len(points), 1)), points)
        height, u, v = (dot(self.faces[:, k, None], affine) for k in range(3))  # (k, n) each
        reach = 1 + margin * jnp.sqrt(jax.lax.stop_gradient(self.faces[:, 1:, 1:] ** 2).sum(-1))
        inside = (jnp.abs(u) <= reach[:, :1]) & (jnp.abs(v) <= reach[:, 1:])
        layers = []
        is_field = s.geom_type[list(self.geoms)] == GeomType.HFIELD
        for k in np.flatnonzero(is_field):
            grid = HeightGrid(s, jnp.int32(self.geoms[k]))
            local = clamp(jnp.stack([u[k], v[k]], 1), -1.0, 1.0) * grid.half
            layers.append(height[k] + jnp.stack([grid.height(point) for point in local]))
        flat, order = np.flatnonzero(~is_field), np.argsort(is_field, kind="stable")
        height = jnp.vstack([rows(height, flat), *layers])
        highest = jnp.where(rows(inside, order) & (height < ceiling), height, -jnp.inf).max(0)
        return jnp.where(highest > -jnp.inf, highest, self.level)
