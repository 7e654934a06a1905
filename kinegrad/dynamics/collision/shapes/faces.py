"""The faces of convex shapes, as polygons for clipping. A face may be a segment or a point.

A cylinder's caps are polygons of 16 corners, and its side is the segment that faces the other
shape. The only face of a height field's prism is its top, whose corners are 0, 1 and 2.
`hull_tables` defines corners.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.shapes import hull_tables, hulls, support
from kinegrad.dynamics.collision.shapes.geometry import normalize_or
from kinegrad.dynamics.collision.shapes.hull_tables import CAPS, POINT, SEGMENT, Outlines
from kinegrad.dynamics.collision.shapes.support import ConvexShape, ShapePair
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import jit, take
from kinegrad.numerics.linalg import matmul, matvec

# As in MuJoCo, a face lies flat if its normal is within 5 degrees of the contact's: this cosine.
ALIGNED = 0.996


class Face(NamedTuple):
    first: Array  # its first corner
    sides: Array  # its number of corners
    normal: Array  # in the shape's frame, or zero if this is no polygon


class Polygon(NamedTuple):
    """A face in place: an affine image of the vertices at its corners in the tables."""

    first: Array
    sides: Array
    normal: Array
    matrix: Array
    shift: Array

    def moved(self, rot: Array, pos: Array) -> Polygon:
        placed = matvec(rot, self.normal), matmul(rot, self.matrix), pos + matvec(rot, self.shift)
        return Polygon(self.first, self.sides, *placed)


@functools.lru_cache(16)
def _outlines(s: Structure) -> Outlines:
    return hull_tables.convex_outlines(s.hulls)


def max_sides(s: Structure) -> int:
    return int(np.diff(_outlines(s).address).max())


def _face_by_number(s: Structure, shape: ConvexShape, number: Array) -> Face:
    if shape.prism is not None:
        return Face(jnp.int32(0), jnp.int32(3), support.prism_normal(shape.prism))
    (first, end), normal = hulls.span(_outlines(s).address, number), hulls.face_normal(s, number)
    return Face(first, end - first, normal if shape.is_hull is None else normalize_or(normal, 0.0))


def support_face(s: Structure, shape: ConvexShape, outward: Array, vertex: Array) -> Face:
    """Of the faces at the support `vertex`, the one most aligned with the unit `outward`."""
    number = jnp.where(shape.box_half[2] > 0, jnp.int32(SEGMENT), POINT)
    if shape.semi_axes is not None:
        on_cap = (number == SEGMENT) & (shape.semi_axes[0] > 0) & (jnp.abs(outward[2]) > ALIGNED)
        number = jnp.where(on_cap, CAPS + (outward[2] > 0).astype(jnp.int32), number)
    of_box = (outward[:, None] * np.array([-1, 1])).argmax().astype(jnp.int32)
    number = jnp.where(shape.box_half[0] > 0, of_box, number)
    if shape.is_hull is not None:
        number = jnp.where(shape.is_hull, hulls.aligned_face(s, vertex, outward), number)
    return _face_by_number(s, shape, number)


def of_corner(s: Structure, shape: ConvexShape, corner: Array) -> Face:
    return _face_by_number(s, shape, take(_outlines(s).owner, corner))


def _polygon(shape: ConvexShape, face: Face, outward: Array) -> Polygon:
    if shape.prism is not None:
        from_corners = np.linalg.inv(hull_tables.primitives()["vert"][:3].T)
        return Polygon(*face, shape.prism[:3].T @ from_corners, jnp.zeros(3))
    scale, shift = shape.box_half, jnp.zeros(3)
    if shape.is_hull is not None:
        scale = jnp.where(shape.is_hull, 1.0, scale)
    if shape.semi_axes is not None:
        # A cylinder's disc is part of the polygon on a cap, and elsewhere moves the segment.
        on_cap, curved = face.sides > 2, jnp.eye(3) * shape.semi_axes
        scale += jnp.where(on_cap, shape.semi_axes, 0.0)
        shift = jnp.where(on_cap, 0.0, support.ellipsoid_support(curved, outward))
    return Polygon(*face, jnp.eye(3) * scale, shift)


def polygons(pair: ShapePair, two: tuple[Face, Face], normal: Array) -> tuple[Polygon, Polygon]:
    """A face of each core, in the frame of the first, as they meet along `normal`."""
    second = _polygon(pair.second, two[1], -normal @ pair.rot)
    return _polygon(pair.first, two[0], normal), second.moved(pair.rot, pair.pos)


@jit
def vertex(s: Structure, polygon: Polygon, index: Array) -> Array:
    """(3,): a polygon's vertex, counted from its first, which also follows its last."""
    corner = polygon.first + jnp.where(index < polygon.sides, index, 0)
    number = take(_outlines(s).vertex, corner)
    return polygon.shift + matvec(polygon.matrix, hulls.vertex(s, number))
