"""The witness points of any two convex shapes, named by integers and rebuilt differentiably.

The normal from `separation` shows the feature (a vertex, an edge, a face or a curved surface) by
which each shape touches. `identify` writes these down in a row of `WIDTH` integers:

    0, 1   the *anchor* of each shape: its support vertex, or the middle of an edge or a face
    2      up to two edges, of either shape, along which the points slide, in 16 bits each
    3, 4   the normal to 30 bits, on the octahedron |x| + |y| + |z| = 1
    5      where features are parallel, a shift from the anchors into their overlap, in 2 x 16 bits

From that row, `rebuild_point` needs one Newton step and no search. Everything is in the frame of
the first shape.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.convex.normal_equations import (
    Features,
    angle_tolerance,
    completed,
    edge_coordinates,
    not_parallel,
    refined,
)
from kinegrad.dynamics.collision.convex.separation import Separation
from kinegrad.dynamics.collision.shapes import hulls, support
from kinegrad.dynamics.collision.shapes.geometry import normalize_or, tangent_basis
from kinegrad.dynamics.collision.shapes.support import ConvexShape, ShapePair
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import clamp, pick, take
from kinegrad.numerics.linalg import dot, length, matvec
from kinegrad.numerics.rotations import cross

WIDTH = 6
# A primitive's anchor has two bits for each unit coordinate plus one, then a bit for a cylinder's
# cap.
_COORDINATE_SHIFTS, _ON_CAP = np.array([0, 2, 4], np.int32), 64
_OF_FIRST, _OF_SECOND = 1, 2  # the low two bits of an edge. The others hold its index at the anchor
_NORMAL_SCALE, _SHIFT_SCALE = 2.0**29, 2.0**13
_RADIAL = np.arange(3) < 2


def _pack_halves(halves: Array) -> Array:
    return (halves[0] & 0xFFFF) | (halves[1] << 16)


def _unpack_halves(packed: Array) -> Array:
    return jnp.stack([packed << 16, packed]) >> 16


def _pack_normal(normal: Array) -> Array:
    x_and_y = jnp.rint(normal[:2] * (_NORMAL_SCALE / jnp.abs(normal).sum())).astype(jnp.int32)
    return 2 * x_and_y + (normal[2] < 0)


def _unpack_normal(packed: Array) -> Array:
    x_and_y = (packed >> 1).astype(float) / _NORMAL_SCALE
    z = 1 - jnp.abs(x_and_y).sum()
    normal = jnp.append(x_and_y, jnp.where(packed[0] & 1 == 1, -z, z))
    return normal * jax.lax.rsqrt(dot(normal, normal))


def _shift_unit(s: Structure, pair: ShapePair) -> Array:
    return (support.extent(s, pair.first) + support.extent(s, pair.second)) / _SHIFT_SCALE


def _anchor_point(s: Structure, shape: ConvexShape, anchor: Array) -> Array:
    """(3,), on the shape's flat part and in its own frame."""
    if shape.prism is not None:
        return support.prism_vertex(shape.prism, anchor)
    point = shape.box_half * (((anchor >> _COORDINATE_SHIFTS) & 3) - 1)
    if shape.is_hull is None:
        return point
    return jnp.where(shape.is_hull, hulls.vertex(s, anchor), point)


def _straight_directions(
    s: Structure, shape: ConvexShape, outward: Array, vertex: Array
) -> tuple[Array, Array, Array]:
    """Three straight directions (3, 3) at a support vertex, their indices, and their cosines.

    A cosine with `outward` near zero means that the contact point can slide in that direction.
    """
    indices = jnp.arange(3, dtype=jnp.int32)
    if shape.prism is not None:
        directions = normalize_or(support.prism_edges(shape.prism, vertex), 0.0)
        return directions, indices, jnp.abs(dot(directions, outward))
    cosines = jnp.where(shape.box_half > 0, jnp.abs(outward), 1.0)
    if shape.semi_axes is not None:
        is_disc = (shape.semi_axes > 0) & (shape.semi_axes[2] == 0)
        cosines = jnp.where(is_disc, length(outward[:2]), cosines)
    of_primitive = jnp.eye(3), indices, cosines
    if shape.is_hull is None:
        return of_primitive

    def visit_edge(best: Any, index: Array, edge: Array) -> Any:
        """Keep the flattest edge, and the flattest that is not parallel to that."""
        edge = normalize_or(edge, outward)
        new, distinct = (edge, index, jnp.abs(dot(edge, outward))), not_parallel(edge, best[0][0])
        first, loser = pick(new[2] < best[0][2], (new, best[0]), (best[0], new))
        return first, pick(distinct & (loser[2] < best[1][2]), loser, best[1])

    none = outward, jnp.int32(0), jnp.ones(())
    flattest = hulls.fold_edges(s, vertex, visit_edge, (none, none))
    directions, indices, cosines = (
        jnp.where(shape.is_hull, jnp.stack(of_hull), otherwise)
        for *of_hull, otherwise in zip(*flattest, none, of_primitive, strict=True)
    )
    return directions, indices, cosines


def _is_polytope(shape: ConvexShape) -> Any:
    """Whether the shape is a hull or a prism, whose anchor is the number of a vertex."""
    return shape.prism is not None if shape.is_hull is None else shape.is_hull


def _half_sizes(shape: ConvexShape) -> Array:
    return shape.box_half if shape.semi_axes is None else shape.box_half + shape.semi_axes


def _holds(shape: ConvexShape, in_plane: Array, point: Array) -> Array:
    """Whether a point lies within the edge or the face of a primitive that has these axes."""
    reach = jnp.abs(point)
    if shape.semi_axes is not None:
        reach = jnp.where(shape.semi_axes > 0, length(point[:2]), reach)
    within = reach <= _half_sizes(shape) * (1 + angle_tolerance(point))
    return (within | ~in_plane).all() & jnp.logical_not(_is_polytope(shape))


def _slide(edges: Array, on_first: Array, normal: Array, vector: Array) -> Array:
    """The way (3,) along its own edges by which the first point comes to face the second."""
    return jnp.where(on_first, edge_coordinates(edges, normal, vector), 0.0) @ edges


def identify(
    s: Structure, pair: ShapePair, separation: Separation, vertices: tuple[Array, Array]
) -> Array:
    """(WIDTH,): the features that touch, given the `support.vertex_numbers` along the normal.

    Parallel features touch all over. The point is then the middle of the smaller one if that lies
    in the larger, and otherwise the search's own.
    """
    normal, shapes = separation.normal, pair[:2]
    outward = jnp.stack([normal, -normal @ pair.rot])
    sides = [_straight_directions(s, shapes[k], outward[k], vertices[k]) for k in range(2)]
    directions, indices, cosines = (jnp.stack(x) for x in zip(*sides, strict=True))
    directions = jnp.concatenate([directions[0], directions[1] @ pair.rot.T])
    rounding = 1e-8 + 64 * np.finfo(normal.dtype).eps
    in_plane = cosines < rounding
    spans = [
        jnp.where(_is_polytope(shape), jnp.inf, dot(_half_sizes(shape), axes))
        for shape, axes in zip(shapes, in_plane, strict=True)
    ]
    is_larger = (spans[0] >= spans[1]) == np.array([[True], [False]])

    # Take the two straight directions that are most nearly perpendicular to the normal. The point
    # slides along them only if they are perpendicular within the tolerance.
    ranks = jnp.where(in_plane, jnp.where(is_larger, 0.0, rounding), cosines).ravel()
    best = ranks.argmin().astype(jnp.int32)
    # The normal would have to turn further for the second, the more nearly it lies along the first.
    products = cross(directions, take(directions, best))
    turns = jnp.where(in_plane.ravel(), ranks, ranks * jax.lax.rsqrt(dot(products, products)))
    others = jnp.where(not_parallel(directions, take(directions, best)), turns, 1.0)
    chosen = jnp.stack([best, others.argmin().astype(jnp.int32)])
    slides = jnp.stack([ranks.min(), others.min()]) < angle_tolerance(normal)
    used = ((chosen[:, None] == np.arange(6)) & slides[:, None]).any(0).reshape(2, 3)
    codes = 4 * indices + np.array([[_OF_FIRST], [_OF_SECOND]], np.int32)
    edge_codes = jnp.where(slides, jnp.stack([take(codes.ravel(), k) for k in chosen]), 0)

    is_round = [x.semi_axes is not None and x.semi_axes[0] > 0 for x in shapes]
    on_cap = jnp.stack(is_round) & (in_plane | used)[:, :2].any(1)
    # A hull's faces are flat only to single precision.
    is_polytope = jnp.stack([*map(_is_polytope, shapes)])[:, None]
    in_plane |= is_polytope & (cosines < angle_tolerance(normal))
    in_plane |= on_cap[:, None] & _RADIAL
    coordinates = jnp.where(in_plane, 1, jnp.where(outward < 0, jnp.int32(0), 2))
    of_primitives = (coordinates << _COORDINATE_SHIFTS).sum(1, jnp.int32)
    of_primitives += jnp.int32(_ON_CAP) * on_cap
    anchors = [jnp.where(_is_polytope(shapes[k]), vertices[k], of_primitives[k]) for k in range(2)]
    packed_normal = _pack_normal(normal)

    def shift_into_overlap() -> Array:
        first, second = (_anchor_point(s, shapes[k], anchors[k]) for k in range(2))
        edges = completed(jnp.stack([take(directions, k) for k in chosen]), slides, normal)
        vector = pair.pos + matvec(pair.rot, second) - first
        point = first + _slide(edges, slides & (chosen < 3), normal, vector)
        fits = _holds(pair.first, in_plane[0] | used[0], point)
        fits &= _holds(pair.second, in_plane[1] | used[1], (point - pair.pos) @ pair.rot)
        # On a cylinder's side, only the place along the axis is free.
        is_fixed = fits | (is_round[0] & ~on_cap[0] & _RADIAL)
        shift = jnp.where(is_fixed, 0.0, separation.witness - point)
        steps = matvec(tangent_basis(_unpack_normal(packed_normal)), shift) / _shift_unit(s, pair)
        return _pack_halves(jnp.rint(clamp(steps, -32767, 32767)).astype(jnp.int32))

    shift = jax.lax.cond((in_plane & ~used).any(), shift_into_overlap, lambda: jnp.int32(0))
    return jnp.stack([*anchors, _pack_halves(edge_codes), *packed_normal, shift])


def _edge(s: Structure, pair: ShapePair, anchors: Array, code: Array) -> Array:
    """The unit direction (3,) of the edge with this code."""
    of_second, index = code & 3 == _OF_SECOND, (code & 0xFFFF) >> 2
    direction = jnp.where(np.arange(3) == index, jnp.ones(()), 0.0)
    if pair.first.prism is not None:
        of_prism = take(support.prism_edges(pair.first.prism, anchors[0]), index)
        direction = jnp.where(of_second, direction, normalize_or(of_prism, 0.0))
    if pair.first.is_hull is not None or pair.second.is_hull is not None:
        first, second = (shape.is_hull is not None and shape.is_hull for shape in pair[:2])
        of_hull = hulls.edge(s, jnp.where(of_second, anchors[1], anchors[0]), index)
        is_hull = jnp.where(of_second, second, first)
        direction = jnp.where(is_hull, normalize_or(of_hull, 0.0), direction)
    return jnp.where(of_second, matvec(pair.rot, direction), direction)


def _without_caps(shape: ConvexShape, anchor: Array) -> ConvexShape:
    """A cylinder that touches with its cap is flat there."""
    if shape.semi_axes is None:
        return shape
    return shape._replace(semi_axes=jnp.where(anchor & _ON_CAP == 0, shape.semi_axes, 0.0))


def rebuild_point(s: Structure, pair: ShapePair, row: Array) -> tuple[Array, Array, Array]:
    """The distance, the position and the normal, differentiably, from the result of `identify`."""
    anchors, codes, start = row[:2], _unpack_halves(row[2]), _unpack_normal(row[3:5])
    first, second = (_anchor_point(s, pair[:2][k], anchors[k]) for k in range(2))
    unit, rot = jax.lax.stop_gradient((_shift_unit(s, pair), pair.rot))
    shift = (unit * _unpack_halves(row[5])) @ tangent_basis(start)
    first, second = first + shift, second + shift @ rot

    slides = codes & 3 > 0
    edges = completed(jnp.stack([_edge(s, pair, anchors, code) for code in codes]), slides, start)
    shapes = _without_caps(pair.first, anchors[0]), _without_caps(pair.second, anchors[1])
    curved = ShapePair(*shapes, pair.pos, pair.rot)
    offset = pair.pos + matvec(pair.rot, second) - first
    features = Features(offset, edges, slides, support.ellipsoids(curved))
    normal = refined(features, start)

    vector = features.gap_vector(normal)
    witness = first + _slide(edges, codes & 3 == _OF_FIRST, normal, vector)
    if pair.first.semi_axes is not None:
        witness += support.ellipsoid_support(features.ellipsoids[0], normal)
    distance = dot(normal, vector) - pair.first.radius - pair.second.radius
    return distance, witness + (pair.first.radius + distance / 2) * normal, normal
