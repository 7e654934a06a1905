"""What the narrow phase asks of a collider, and the simplest kind of collider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.shapes.geometry import ContactPoints, PlacedGeom
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.linalg import matvec

_MAX_CLOSED_FORM = 7


@dataclass(frozen=True, eq=False, kw_only=True)
class Collider(ABC):
    """The contact points of two geoms `a` and `b`, of which `a` has the lower type.

    A point's *feature* is a row of `key_width` integers that identifies it within its pair. The
    first is a code from 0 to 7.
    """

    max_points: int  # of one pair
    same_as_mujoco: bool = True  # whether the points are MuJoCo's own in every pose
    key_width: ClassVar[int] = 3

    def for_model(self, s: Structure, geom_types: np.ndarray) -> Collider:
        """This collider, sized for a model in which it serves pairs of these types (n, 2)."""
        return self

    @abstractmethod
    def candidates(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        """The distances (max_points,) and the features (max_points, key_width) of the points.

        A distance of `margin` or more need only show that the point does not touch. This is never
        differentiated, so it may search.
        """

    @abstractmethod
    def rebuild(self, s: Structure, a: PlacedGeom, b: PlacedGeom, feature: Array) -> ContactPoints:
        """The one point with this feature, without the leading axis, differentiably."""


@dataclass(frozen=True, eq=False)
class ClosedForm(Collider):
    """A collider from a differentiable function that always returns `max_points` points.

    A point's feature is its index among those. One that is absent has the distance `FAR`.
    """

    points: Callable[[PlacedGeom, PlacedGeom], ContactPoints]
    key_width: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if not 1 <= self.max_points <= _MAX_CLOSED_FORM:
            raise ValueError(
                f"A closed form has 1 to {_MAX_CLOSED_FORM} points, not {self.max_points}."
            )

    def candidates(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        distances = self.points(a, b).distance
        if distances.shape != (self.max_points,):
            raise ValueError(
                f"The collider returned distances of shape {distances.shape}, but its max_points "
                f"needs ({self.max_points},)."
            )
        return distances, jnp.arange(self.max_points, dtype=np.int32)[:, None]

    def rebuild(self, s: Structure, a: PlacedGeom, b: PlacedGeom, feature: Array) -> ContactPoints:
        return select_point(self.points(a, b), feature[0])


def select_point(points: ContactPoints, index: Array) -> ContactPoints:
    """`points[index]` as a masked sum, which needs no indexing at run time."""
    count = len(points.distance)
    selected = (np.arange(count) == index) | (count == 1)
    distance, pos, normal = (jnp.where(selected, x.T, 0.0).sum(-1) for x in points[:3])
    return ContactPoints(distance, pos, normal, points.tangent)


def to_world(
    geom: PlacedGeom, origin: Array, distance: Array, pos: Array, normal: Array
) -> ContactPoints:
    """A point that is given in the axes of `geom`, relative to `origin` in that geom's frame."""
    pos = geom.pos + matvec(geom.rot, origin + pos)
    return ContactPoints(distance, pos, matvec(geom.rot, normal), jnp.zeros(3))
