"""Support functions of convex shapes, and of the Minkowski difference of two.

The support function gives the point of a shape that lies furthest along a direction. Every convex
geom is written as the Minkowski sum of a box, a convex hull, an ellipsoid and a ball, any of which
may be flat or a point. A cylinder, for example, is a segment along z plus a disc. The box and the
hull are the shape's *flat part*, and the sum without the ball is its *core*. A piece of a height
field is an upright triangular prism instead.

A part that no geom of the given types has is None, so that a model's code leaves it out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.shapes import hulls
from kinegrad.dynamics.collision.shapes.geometry import PlacedGeom, normalize_or
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import halves, jit, rows, take
from kinegrad.numerics.linalg import dot, matmul, matvec
from kinegrad.numerics.rotations import cross

PairTypes = tuple[frozenset[int], frozenset[int]]  # the types that each geom of a pair may have
_AXIAL = np.arange(3) == 2


class ConvexShape(NamedTuple):
    geom: Array
    box_half: Array  # (3,): the half sizes of the box
    radius: Array  # of the ball
    inset: Array  # a radius by which an ellipsoid can shrink all round and stay convex
    semi_axes: Array | None  # (3,): of the ellipsoid
    is_hull: Array | None
    prism: Array | None = None  # (4, 3): the vertices of its top, then (0, 0, z) of its base


class ShapePair(NamedTuple):
    """Two convex shapes. Poses, directions and differences are in the frame of the first."""

    first: ConvexShape
    second: ConvexShape
    pos: Array  # of the second shape
    rot: Array


def pair_types(geom_types: np.ndarray) -> PairTypes:
    """From the types (n, 2) of some pairs of geoms."""
    first, second = (frozenset(np.unique(column).tolist()) for column in geom_types.T)
    return first, second


def convex_shape(s: Structure, geom: Array, size: Array, types: frozenset[int]) -> ConvexShape:
    """The shape of a geom that has one of these types."""

    def is_one_of(*wanted: GeomType) -> Any:
        if types.isdisjoint(wanted) or types.issubset(wanted):
            return np.bool_(types.issubset(wanted))
        return take(np.isin(s.geom_type, wanted).astype(np.int32), geom) > 0

    box_half = jnp.where(is_one_of(GeomType.CAPSULE, GeomType.CYLINDER) & _AXIAL, size[1], 0.0)
    box_half = jnp.where(is_one_of(GeomType.BOX), size, box_half)
    radius = jnp.where(is_one_of(GeomType.SPHERE, GeomType.CAPSULE), size[0], 0.0)
    inset, semi_axes = jnp.zeros(()), None
    if GeomType.CYLINDER in types:
        semi_axes = jnp.where(is_one_of(GeomType.CYLINDER) & ~_AXIAL, size[0], 0.0)
    if GeomType.ELLIPSOID in types:
        is_ellipsoid = is_one_of(GeomType.ELLIPSOID)
        semi_axes = jnp.where(is_ellipsoid, size, 0.0 if semi_axes is None else semi_axes)
        # By Blaschke's rolling theorem, a ball of the least radius of curvature rolls inside it.
        inset = jnp.where(is_ellipsoid, 0.9 * size.min() ** 2 / size.max(), 0.0)
    is_hull = jnp.asarray(is_one_of(GeomType.MESH)) if GeomType.MESH in types else None
    return ConvexShape(geom, box_half, radius, inset, semi_axes, is_hull)


def shape_pair(s: Structure, a: PlacedGeom, b: PlacedGeom, types: PairTypes) -> ShapePair:
    first = convex_shape(s, a.geom, a.size, types[0])
    second = convex_shape(s, b.geom, b.size, types[1])
    return ShapePair(first, second, (b.pos - a.pos) @ a.rot, matmul(a.rot.T, b.rot))


def core_box(s: Structure, shape: ConvexShape) -> tuple[Array, Array]:
    """The centre (3,) and the half sizes (3,) of the core's bounding box."""
    half = shape.box_half if shape.semi_axes is None else shape.box_half + shape.semi_axes
    if shape.is_hull is None:
        return jnp.zeros(3), half
    centre, of_hull = halves(take(s.hulls["box"], shape.geom).astype(float))
    return centre, half + of_hull


@jit
def extent(s: Structure, shape: ConvexShape) -> Array:
    """() [m]: roughly how far the shape reaches from its origin, as a scale for tolerances."""
    if shape.prism is not None:
        return jnp.abs(shape.prism).max()
    reach: Array = core_box(s, shape._replace(is_hull=None))[1].max() + shape.radius
    if shape.is_hull is None:
        return reach
    return jnp.add(reach, take(np.abs(s.hulls["box"]).max(1), shape.geom))


def hull_resolution(s: Structure, shape: ConvexShape) -> Any:
    """() [m]: the rounding error of a hull's vertices, which MuJoCo stores in single precision."""
    if shape.is_hull is None:
        return 0.0
    return take(np.finfo(np.float32).eps * np.abs(s.hulls["box"]).sum(1), shape.geom).astype(float)


@jit
def prism_normal(prism: Array) -> Array:
    """(3,): of a prism's top."""
    return normalize_or(cross(prism[1] - prism[0], prism[2] - prism[0]), 0.0)


def _prism_triangle(prism: Array, of_base: Array) -> Array:
    return jnp.where(_AXIAL & of_base, prism[3], prism[:3])


def _prism_support(prism: Array, direction: Array) -> Array:
    """The number of a prism's support vertex: 0 to 2 on its top, and 4 to 6 on its base."""
    heights = dot(_prism_triangle(prism, direction[2] < 0), direction)
    number: Array = heights.argmax().astype(jnp.int32) + jnp.int32(4) * (direction[2] < 0)
    return number


def starting_from(triangle: Array, first: Array) -> Array:
    """The vertices (3, 3) in the same cyclic order, from the one with this index modulo 4."""
    rolled = jnp.where(first & 1 == 1, rows(triangle, [1, 2, 0]), triangle)
    return jnp.where(first & 2 == 2, rows(triangle, [2, 0, 1]), rolled)


def _rolled_triangle(prism: Array, number: Array) -> Array:
    return starting_from(_prism_triangle(prism, number >= 4), number)


def prism_vertex(prism: Array, number: Array) -> Array:
    return _rolled_triangle(prism, number)[0]


def prism_edges(prism: Array, number: Array) -> Array:
    """(3, 3): the directions of the edges at a vertex."""
    triangle = _rolled_triangle(prism, number)
    return jnp.concatenate([triangle[1:] - triangle[0], jnp.eye(3)[2:]])


def ellipsoids(pair: ShapePair) -> tuple[Array, ...]:
    """The curved parts that the shapes have, each as the linear map (3, 3) from the unit ball."""
    placed = zip(pair[:2], (jnp.eye(3), pair.rot), strict=True)
    return tuple(rot * shape.semi_axes for shape, rot in placed if shape.semi_axes is not None)


@jit
def _on_unit_ball(ellipsoid: Array, direction: Array) -> tuple[Array, Array]:
    """The point that the support point is the image of, and the reciprocal of its height."""
    stretched = direction @ ellipsoid
    norm_sq = dot(stretched, stretched)
    nonzero = norm_sq > np.finfo(norm_sq.dtype).eps ** 2 * jnp.sum(ellipsoid * ellipsoid)
    inverse = jnp.where(nonzero, jax.lax.rsqrt(jnp.where(nonzero, norm_sq, 1.0)), 0.0)
    return stretched * inverse, inverse


def ellipsoid_support(ellipsoid: Array, direction: Array) -> Array:
    """The support point (3,) of one of the `ellipsoids` along `direction`."""
    return matvec(ellipsoid, _on_unit_ball(ellipsoid, direction)[0])


def support_derivative(ellipsoid: Array, direction: Array, tangents: Array) -> Array:
    """(k, 3): how an ellipsoid's support point moves as `direction` moves along each tangent."""
    (point, inverse), stretched = _on_unit_ball(ellipsoid, direction), tangents @ ellipsoid
    return ((stretched - dot(stretched, point)[:, None] * point) * inverse) @ ellipsoid.T


def _vertex_number(s: Structure, shape: ConvexShape, direction: Array) -> Array:
    if shape.prism is not None:
        return _prism_support(shape.prism, direction)
    return jnp.int32(0) if shape.is_hull is None else hulls.support_vertex(s, shape.geom, direction)


def vertex_numbers(s: Structure, pair: ShapePair, normal: Array) -> tuple[Array, Array]:
    """The numbers of the vertices by which hulls and prisms face each other along `normal`."""
    return _vertex_number(s, pair.first, normal), _vertex_number(s, pair.second, -normal @ pair.rot)


def _flat_support(s: Structure, shape: ConvexShape, direction: Array) -> Array:
    if shape.prism is not None:
        return prism_vertex(shape.prism, _prism_support(shape.prism, direction))
    of_box = jnp.where(direction < 0, -shape.box_half, shape.box_half)
    if shape.is_hull is None:
        return of_box

    def of_hull() -> Array:
        return hulls.vertex(s, hulls.support_vertex(s, shape.geom, direction))

    point: Array = jax.lax.cond(shape.is_hull, of_hull, lambda: of_box)
    return point


@jit
def minkowski_support(s: Structure, pair: ShapePair, normal: Array) -> Array:
    """The support point along `-normal` of the Minkowski difference, second core minus first.

    That point is the first row of the result. The second is the first core's support point along
    `normal`. If the pair has `ellipsoids`, a third is the support point of the flat parts alone.
    """
    first = _flat_support(s, pair.first, normal)
    flat = pair.pos + matvec(pair.rot, _flat_support(s, pair.second, -normal @ pair.rot)) - first
    curved = [ellipsoid_support(ellipsoid, normal) for ellipsoid in ellipsoids(pair)]
    if not curved:
        return jnp.stack([flat, first])
    first = first if pair.first.semi_axes is None else first + curved[0]
    return jnp.stack([flat - sum(curved), first, flat])
