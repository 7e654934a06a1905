"""Two boxes, by the separating-axis test (SAT; Gottschalk, Lin and Manocha 1996).

Of the 6 face normals and the 9 cross products of edges, the axis of least penetration is the
normal. As in MuJoCo, a face axis gives the clipped overlap of two faces, and an edge axis one
point. The points have the features of `clipping`, which rebuilds them.

Each side of the overlap lies on one of the 8 edges of the two faces, so the 8 candidates are the
points at which those edges enter it. That needs no loop.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.colliders import clipping
from kinegrad.dynamics.collision.colliders.interface import Collider, to_world
from kinegrad.dynamics.collision.shapes import hull_tables
from kinegrad.dynamics.collision.shapes.geometry import FAR, ContactPoints, PlacedGeom
from kinegrad.dynamics.collision.shapes.hull_tables import SQUARE
from kinegrad.dynamics.collision.shapes.support import ShapePair, shape_pair
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import jit, pick, rows, take
from kinegrad.numerics.linalg import dot, length, matvec
from kinegrad.numerics.rotations import cross

# If the cosine between the best edge axis and the best face axis exceeds `_SIMILAR_AXES`, the edge
# axis wins only if it is shallower by the fraction `_FACE_BIAS` of the depth.
_SIMILAR_AXES, _FACE_BIAS = 0.99, 0.05
_TYPES = frozenset([GeomType.BOX]), frozenset([GeomType.BOX])
_INDICES = np.arange(4, dtype=np.int32)
_NEXT = np.roll(_INDICES, -1)
# For the edge from each corner of `SQUARE` to the next: its outward normal, and its clockwise
# direction.
_OUTWARD, _CLOCKWISE = (SQUARE + SQUARE[_NEXT]) // 2, (SQUARE - SQUARE[_NEXT]) // 2


@functools.cache
def _edge_corners() -> np.ndarray:
    """At 8 * axis + octant: a corner whose edge runs along that axis, and touches that octant."""
    starts = hull_tables.primitives()["vert"][:24]
    ends = np.roll(starts.reshape(6, 4, 3), -1, 1).reshape(24, 3)
    table, axes = np.zeros(24, np.int32), np.abs(ends - starts).argmax(1)
    for vertices in (starts, ends):
        table[8 * axes + (vertices > 0) @ [1, 2, 4]] = np.arange(24)
    return table


def _edge(axis: Array, outward: Array) -> Array:
    """A corner that names the edge along `axis` which lies furthest along `outward`."""
    octant = jnp.sum(jnp.where(outward > 0, np.array([1, 2, 4], np.int32), 0), dtype=jnp.int32)
    return take(_edge_corners(), 8 * axis + octant)


def _gaps(pair: ShapePair, axes: Array, in_second: Array) -> Array:
    """The gap along each axis, which is given in the frames of both boxes."""
    radii = matvec(jnp.abs(axes), pair.first.box_half)
    return jnp.abs(dot(axes, pair.pos)) - radii - matvec(jnp.abs(in_second), pair.second.box_half)


def _best_axis(pair: ShapePair, axes: Array, gaps: Array, tie: Array) -> tuple[Array, Array, Array]:
    """The gap, the axis towards the second box, and the index of the first with the largest gap."""
    best = gaps[0], jnp.int32(0)
    for k, gap in enumerate(gaps[1:], 1):
        best = pick(gap > best[0] + tie, (gap, jnp.int32(k)), best)
    axis = take(axes, best[1])
    return best[0], jnp.where(dot(axis, pair.pos) < 0, -axis, axis), best[1]


@jit
def _in_face_axes(x: Array, face: Array) -> Array:
    """The rows of `x` (3, k), in axes in which a box's face is `SQUARE` and its normal is z."""
    rolled = jnp.where(face < 2, rows(x, [1, 2, 0]), jnp.where(face < 4, rows(x, [2, 0, 1]), x))
    return jnp.where((face & 1 == 0) & (np.arange(3) > 0)[:, None], -rolled, rolled)


def _face_towards(direction: Array) -> Array:
    axis = jnp.abs(direction).argmax().astype(jnp.int32)
    return 2 * axis + (take(direction, axis) > 0)


def _extreme(values: Array, wanted: Array, start: float, sign: int) -> tuple[Array, Array]:
    """Over the first axis: the largest `sign * values` that is wanted and beats `start`, and where.

    Where none does, the result is `start` and -1.
    """
    best = jnp.full(4, start, values.dtype), jnp.full(4, -1, jnp.int32)
    for k, (row, flags) in enumerate(zip(values, wanted, strict=True)):
        best = pick(flags & (sign * row > sign * best[0]), (row, jnp.int32(k)), best)
    return best


def _overlap(vertices: Array, lengths: Array, half: Array, slack: Array) -> tuple[Array, ...]:
    """Clip a clockwise quadrilateral (4, 2), with edges of these lengths, to a rectangle.

    Returns 8 points, the length of the overlap's side that starts at each, and their features: the
    code, and the index of a corner of the rectangle and of the quadrilateral. The rectangle grows
    by `slack`, so that where edges coincide the quadrilateral lies inside.
    """
    offsets, reach = np.abs(_OUTWARD) @ (half + slack), np.abs(_CLOCKWISE) @ (half + slack)
    heights = _OUTWARD @ vertices.T - offsets[:, None]  # by side, then by vertex
    outside, ends_outside = heights > 0, heights[:, _NEXT] > 0
    enters, leaves = outside & ~ends_outside, ~outside & ends_outside
    edges = rows(vertices, _NEXT) - vertices
    along = -heights / (_OUTWARD @ edges.T)

    (first, side), last = _extreme(along, enters, 0.0, 1), _extreme(along, leaves, 1.0, -1)[0]
    kept = jnp.where((outside & ends_outside).any(0), 0.0, (last - first) * lengths)
    code = jnp.where(side < 0, jnp.int32(clipping.INCIDENT_VERTEX), clipping.CROSSING)
    of_edges: tuple[Any, ...] = vertices + first[:, None] * edges, kept, code, side & 3, _INDICES

    places = (_CLOCKWISE @ vertices.T + along * (_CLOCKWISE @ edges.T)).T
    edge = jnp.where(leaves, _INDICES, 0).sum(1, jnp.int32)
    start, end = (jnp.where(flags.T, places, 0.0).sum(0) for flags in (leaves, enters))
    crosses, start = start > -reach, jnp.where(start > -reach, start, -reach)
    kept = jnp.where(end < reach, end, reach) - start
    code = jnp.where(crosses, jnp.int32(clipping.CROSSING), clipping.REFERENCE_VERTEX)
    points = _OUTWARD * offsets[:, None] + _CLOCKWISE * start[:, None]
    of_sides = points, kept, code, jnp.where(crosses, _INDICES, _NEXT), edge & 3
    return tuple(jnp.concatenate(both) for both in zip(of_edges, of_sides, strict=True))


def _face_points(pair: ShapePair, axis: Array) -> tuple[Array, Array]:
    """The distances and features when the reference face is normal to one of the 6 face axes."""
    of_second, sizes = axis >= 3, (pair.first.box_half, pair.second.box_half)
    pos, rot = pick(of_second, (-pair.pos @ pair.rot, pair.rot.T), (pair.pos, pair.rot))
    own_half, other_half = pick(of_second, sizes[::-1], sizes)
    axis = jnp.where(of_second, axis - 3, axis)
    reference = 2 * axis + (take(pos, axis) >= 0)
    placed = _in_face_axes(jnp.column_stack([rot, pos]), reference)
    incident = _face_towards(-placed[2, :3])
    axes = _in_face_axes(placed[:, :3].T, incident)
    own_half = _in_face_axes(own_half[:, None], reference | 1)[:, 0]
    other_half = _in_face_axes(other_half[:, None], incident | 1)

    centre = placed[:, 3] + other_half[2] * axes[2]
    vertices = centre[:2] + SQUARE @ (other_half[:2] * axes[:2, :2])
    eps, lengths = np.finfo(pos.dtype).eps, 2 * rows(other_half[:, 0], [0, 1, 0, 1])
    slack = eps**0.75 * (own_half + other_half[:, 0]).sum()
    points, kept, code, *corners = _overlap(vertices, lengths, own_half[:2], slack)

    gaps = centre[2] - own_half[2] - dot(points - centre[:2], axes[2, :2] / axes[2, 2])
    distinct = kept > np.sqrt(eps) * jnp.minimum(own_half[0], other_half[0, 0])
    corners = [4 * reference + corners[0], 4 * incident + corners[1]]
    code += jnp.int32(clipping.OF_SECOND) * of_second
    features = jnp.column_stack([code, *pick(of_second, corners[::-1], corners)])
    return jnp.where(distinct, gaps, FAR), features


def _points(pair: ShapePair, margin: Array) -> tuple[Array, Array]:
    eps, identity = np.finfo(pair.pos.dtype).eps, jnp.eye(3)
    tie = 16 * eps * (pair.first.box_half + pair.second.box_half).sum()
    axes = jnp.concatenate([identity, pair.rot.T])
    gaps = _gaps(pair, axes, jnp.concatenate([pair.rot, identity]))
    gap, normal, axis = _best_axis(pair, axes, gaps, tie)

    axes = cross(identity[:, None], pair.rot.T).reshape(9, 3)
    sine_sq = dot(axes, axes)
    in_second = jnp.where(np.tile(np.eye(3, dtype=bool), (3, 1)), 0.0, axes @ pair.rot)
    gaps = _gaps(pair, axes, in_second) / jnp.sqrt(sine_sq)
    gaps = jnp.where(sine_sq > eps**0.75, gaps, -jnp.inf)
    edge_gap, edge_axis, edges = _best_axis(pair, axes, gaps, tie)
    similar = dot(normal, edge_axis) > _SIMILAR_AXES * jnp.sqrt(dot(edge_axis, edge_axis))
    bias = jnp.where(similar, _FACE_BIAS * jnp.abs(gap), 0.0)

    def on_edges() -> tuple[Array, Array]:
        first = jax.lax.div(edges, jnp.int32(3))
        corners = _edge(first, edge_axis), _edge(edges - 3 * first, -edge_axis @ pair.rot)
        feature = jnp.stack([jnp.int32(clipping.EDGES), *corners])
        # The edges' lines can be within the margin while the boxes are not. MuJoCo then has a
        # contact too, unless the bounding spheres rule it out.
        radii = length(pair.first.box_half) + length(pair.second.box_half)
        touches = (gap < margin) & (length(pair.pos) < radii + margin)
        distances = jnp.where((np.arange(8) == 0) & touches, edge_gap, FAR)
        return distances, jnp.pad(feature[None], ((0, 7), (0, 0)))

    face_contact = (edge_gap <= gap + bias + tie) & (gap < margin) & (edge_gap < margin)
    points: tuple[Array, Array] = jax.lax.cond(
        face_contact, lambda: _face_points(pair, axis), on_edges
    )
    return points


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxBox(Collider):
    max_points: int = 8
    same_as_mujoco: bool = False

    def candidates(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        return _points(shape_pair(s, a, b, _TYPES), margin)

    def rebuild(self, s: Structure, a: PlacedGeom, b: PlacedGeom, feature: Array) -> ContactPoints:
        point = clipping.rebuild_point(s, shape_pair(s, a, b, _TYPES), feature, has_edges=True)
        return to_world(a, jnp.zeros(3), *point)
