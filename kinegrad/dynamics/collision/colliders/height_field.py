"""Convex shapes on a height field, which as in MuJoCo is a grid of triangular prisms.

Each prism under the shape collides with it through `separation` and `manifolds`. A normal that
belongs to an internal edge or wall is replaced by that of the prism's top, and duplicate points are
merged.

Prism `2 * cell + k` is the lower right one of its cell for k = 0, and the upper left one for k = 1.
The first corner in a contact's key is `8 * prism` plus the corner or the vertex of that prism.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import unread
from kinegrad.dynamics.collision.colliders import manifolds
from kinegrad.dynamics.collision.colliders.interface import Collider, to_world
from kinegrad.dynamics.collision.convex.gjk import nearest_on_triangle
from kinegrad.dynamics.collision.convex.separation import Separation, separate
from kinegrad.dynamics.collision.shapes import support
from kinegrad.dynamics.collision.shapes.geometry import FAR, ContactPoints, PlacedGeom, normalize_or
from kinegrad.dynamics.collision.shapes.support import PairTypes, ShapePair
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import pick, put, take
from kinegrad.numerics.linalg import dot, length, matvec
from kinegrad.numerics.rotations import cross

T = TypeVar("T")
# The column and the row of each top vertex of a cell's two prisms, from the cell's first node.
_NODE_OFFSETS = np.array([[[0, 0], [1, 0], [1, 1]], [[0, 0], [1, 1], [0, 1]]], np.int32)
_CORNER_BITS = 3  # the low bits of a key's first corner, below the prism's number
# Two points are merged if they are within this fraction of the shape's size, and the cosine between
# their normals exceeds this.
_SAME_PLACE, _SAME_NORMAL = 1e-3, 0.99


class HeightGrid:
    """The grid of one geom, in its own frame."""

    def __init__(self, s: Structure, geom: Array) -> None:
        asset, self.data = take(s.geom_dataid, geom), s.hfield_data
        self.start = take(s.hfield_adr, asset)
        self.cells = jnp.stack([take(s.hfield_ncol, asset), take(s.hfield_nrow, asset)]) - 1
        size = take(jnp.array(s.hfield_size.tolist()), asset)
        self.half, self.top, self.floor = size[:2], size[2], -size[3]
        self.spacing = 2 * self.half / self.cells

    def cell_of(self, point: Array) -> Array:
        """(2,): the column and the row of the cell nearest to a point (2,)."""
        cell_index = jnp.floor((point + self.half) / self.spacing).astype(jnp.int32)
        return jnp.clip(cell_index, 0, self.cells - 1)

    def corners(self, prism: Array) -> Array:
        """(3, 3): the vertices of a prism's top."""
        cell = prism >> 1
        row = jax.lax.div(cell, self.cells[0])
        steps = jnp.where(prism & 1, _NODE_OFFSETS[1], _NODE_OFFSETS[0])
        nodes = jnp.stack([cell - row * self.cells[0], row]) + steps
        addresses = self.start + nodes[:, 1] * (self.cells[0] + 1) + nodes[:, 0]
        heights = jnp.stack([take(self.data, address) for address in addresses]).astype(float)
        return jnp.column_stack([nodes * self.spacing - self.half, self.top * heights])

    def height(self, point: Array) -> Array:
        """The height of the surface over a point (2,) within the field."""
        cell = self.cell_of(point)
        x, y = (point + self.half) / self.spacing - cell
        a, b, c = self.corners(2 * (cell[1] * self.cells[0] + cell[0]) + (y > x))[:, 2]
        return jnp.where(y > x, a + y * (c - a) + x * (b - c), a + x * (b - a) + y * (c - b))

    def fold(self, low: Array, high: Array, visit: Callable[[T, Array], T], start: T) -> T:
        """Apply `visit(total, prism)` to each prism of the cells under a rectangle."""
        first, last = self.cell_of(low[:2]), self.cell_of(high[:2])

        def visit_row(row: Array, total: T) -> T:
            begin, end = (2 * (row * self.cells[0] + column) for column in (first[0], last[0] + 1))
            row_total: T = jax.lax.fori_loop(begin, end, lambda prism, x: visit(x, prism), total)
            return row_total

        total: T = jax.lax.fori_loop(first[1], last[1] + 1, visit_row, start)
        return total


def prism_pair(s: Structure, field_pair: ShapePair, prism: Array) -> tuple[ShapePair, Array]:
    """`field_pair` with one prism as its first shape, and the centre (3,) of that prism's top.

    The new pair's frame is the field's, translated to that centre.
    """
    field = HeightGrid(s, field_pair.first.geom)
    corners = field.corners(prism)
    centre = corners.mean(0)
    vertices = jnp.concatenate(
        [corners - centre, (field.floor - centre[None]) * np.array([0, 0, 1])]
    )
    first = field_pair.first._replace(prism=vertices)
    return field_pair._replace(first=first, pos=field_pair.pos - centre), centre


def _may_touch(s: Structure, pair: ShapePair, cutoff: Array) -> Array:
    """Separating-axis test on the normals of the prism's top and of the shape's bounding box."""
    prism, (middle, half) = pair.first.prism, support.core_box(s, pair.second)
    assert prism is not None
    top, centre = support.prism_normal(prism), pair.pos + matvec(pair.rot, middle)
    above = dot(top, centre) - dot(jnp.abs(top @ pair.rot), half) >= cutoff
    corners = jnp.concatenate([prism[:3], prism[:3].at[:, 2].set(prism[3, 2])])
    local, reach = (corners - centre) @ pair.rot, half + cutoff
    return ~above & ((local < reach).any(0) & (local > -reach).any(0)).all()


def bounds(s: Structure, field_pair: ShapePair) -> tuple[Array, Array]:
    """The lowest and highest corner (3,) of the second shape's bounding box in the field's axes."""
    _, shape, pos, rot = field_pair
    middle, half = support.core_box(s, shape._replace(semi_axes=None))
    reach = matvec(jnp.abs(rot), half) + shape.radius
    if shape.semi_axes is not None:
        reach += length(rot * shape.semi_axes)
    centre = pos + matvec(rot, middle)
    return centre - reach, centre + reach


def _to_point(pair: ShapePair) -> tuple[Separation, Array, Array]:
    """The separation of a prism's top and a sphere's centre, in closed form.

    Also returns whether that is the separation of the whole prism, and whether it is within the
    top.
    """
    assert pair.first.prism is not None
    top, vectors = support.prism_normal(pair.first.prism), pair.pos - pair.first.prism[:3]
    # The vertex with the largest barycentric weight always has a share in the nearest point.
    areas = dot(cross(jnp.roll(vectors, -1, 0), jnp.roll(vectors, 1, 0)), top)
    vectors = support.starting_from(vectors, areas.argmax().astype(jnp.int32))
    offset = nearest_on_triangle(vectors[1:], vectors[0])[0]
    gap, least = length(offset), np.finfo(top.dtype).eps ** (1 / 3) * pair.second.radius
    is_above = (dot(offset, top) > least) & (offset[2] > least)
    return Separation(offset / gap, gap, pair.pos - offset), is_above, (areas > -(least**2)).all()


def _is_exposed(field: HeightGrid, separation: Separation, pair: ShapePair, centre: Array) -> Array:
    """Whether a prism's normal belongs to the field's outer surface, and not to an internal edge.

    It does if the terrain falls away below the contact plane, a small step to the side that the
    normal tilts to.
    """
    assert pair.first.prism is not None
    top, pos = support.prism_normal(pair.first.prism), pair.pos
    normal, eps = separation.normal, np.finfo(pos.dtype).eps
    upward = normal[2] > np.sqrt(eps)
    tilt = jnp.where(upward, normal - dot(normal, top) * top, normal)[:2]
    witness = separation.witness + centre
    step = 1e-2 * field.spacing.min()
    probe = witness[:2] + step * normalize_or(tilt, 0.0)
    rise = jnp.where(upward, field.height(probe) - field.height(witness[:2]), 0.0)
    falls_away = dot(normal, jnp.append(probe - witness[:2], rise)) < -(eps ** (1 / 3)) * step
    # A shape beside or under the field must not be thrown on top of it.
    beside = (jnp.abs(pos + centre)[:2] > field.half).any() & (dot(top, pos) < 0)
    at_rim = (jnp.abs(probe) > field.half).any() & (length(tilt) > eps ** (1 / 3))
    exposed: Array = falls_away | at_rim | beside | ((pos + centre)[2] < field.floor)
    return exposed


class _PointList(NamedTuple):
    """The points of a pair so far. The last row is spare."""

    total: Array
    points: Array  # (k + 1, 7): the position, the normal and the distance
    features: Array  # (k + 1, key width)


def _least_useful(points: Array, margin: Array) -> Array:
    """The index of the point that is most crowded for its depth."""

    def visit(k: Array, worst: tuple[Array, Array]) -> tuple[Array, Array]:
        point = take(points, k)

        def add_neighbour(other: Array, crowding: Array) -> Array:
            offset = take(points, other)[:3] - point[:3]
            return crowding + jnp.where(dot(offset, offset) > 0, 1 / dot(offset, offset), 0.0)

        score = jax.lax.fori_loop(first, end, add_neighbour, jnp.zeros(())) / (margin - point[6])
        return pick(score > worst[1], (k, score), worst)

    first, end = jnp.int32(0), jnp.int32(len(points))
    index: Array = jax.lax.fori_loop(first, end, visit, (first, jnp.zeros(())))[0]
    return index


def _add_point(
    found: _PointList, point: Array, feature: Array, merge_distance: Array, margin: Array
) -> _PointList:
    """Add a point, unless a neighbouring prism has already found it on their shared edge.

    When the list is full, the least useful point is dropped.
    """
    points, room = put(found.points, found.total, point), len(found.points) - 1

    def compare(k: Array, is_new: Array) -> Array:
        other = take(points, k)
        near = dot(other[:3] - point[:3], other[:3] - point[:3]) < merge_distance**2
        return is_new & ~(near & (dot(other[3:6], point[3:6]) > _SAME_NORMAL))

    is_new = jax.lax.fori_loop(jnp.int32(0), found.total, compare, jnp.array(True))
    is_full = found.total == room
    row = jax.lax.cond(is_new & is_full, lambda: _least_useful(points, margin), lambda: found.total)
    total = found.total + (is_new & ~is_full)
    return _PointList(total, put(points, row, point), put(found.features, row, feature))


def _collide(
    s: Structure, field_pair: ShapePair, margin: Array, collider: HeightFieldConvex
) -> tuple[Array, Array]:
    """The distances and the features of the second shape's points on the height field."""
    field, (low, high) = HeightGrid(s, field_pair.first.geom), bounds(s, field_pair)
    per_prism, max_points = collider.points_per_prism, collider.max_points
    has_spheres = GeomType.SPHERE in collider.types[1]
    cutoff = margin + field_pair.second.radius
    is_sphere = take(s.geom_type, field_pair.second.geom) == GeomType.SPHERE.value
    merge_distance = _SAME_PLACE * support.extent(s, field_pair.second)

    def visit(found: _PointList, prism: Array) -> _PointList:
        pair, centre = prism_pair(s, field_pair, prism)

        def add_manifold(separation: Separation, exposed: Array) -> _PointList:
            manifold = manifolds.from_separation(s, pair, separation, margin, per_prism, ~exposed)

            def add(k: Array, found: _PointList) -> _PointList:
                distance, feature, pos = (take(x, k) for x in manifold[:3])
                point = jnp.concatenate([pos + centre, manifold.normal, distance[None]])
                feature = feature.at[1].add(prism << _CORNER_BITS)
                return _add_point(found, point, feature, merge_distance, margin)

            count = jnp.sum(manifold.distance < margin, dtype=jnp.int32)
            extended: _PointList = jax.lax.fori_loop(jnp.int32(0), count, add, found)
            return extended

        def search() -> tuple[Separation, Array]:
            apart = Separation(jnp.zeros(3), cutoff, jnp.zeros(3))
            near = _may_touch(s, pair, cutoff)
            separation = jax.lax.cond(near, lambda: separate(s, pair, cutoff), lambda: apart)
            return separation, jnp.array(True)

        def search_unless_sphere() -> Any:
            separation, is_right, over_top = jax.lax.cond(is_sphere, _to_point, unsolved, pair)
            return jax.lax.cond(is_right, lambda: (separation, over_top), search)

        def unsolved(pair: ShapePair) -> Any:
            return Separation(pair.pos, cutoff, pair.pos), jnp.array(False), jnp.array(False)

        def test() -> Any:
            separation, over_top = search_unless_sphere() if has_spheres else search()
            touches = separation.gap < cutoff
            exposed = jax.lax.cond(
                touches, lambda: _is_exposed(field, separation, pair, centre), lambda: touches
            )
            adds = exposed | (touches & over_top)
            return jax.lax.cond(adds, add_manifold, lambda *_: found, separation, exposed)

        reaches_up = (field.corners(prism)[:, 2] > low[2] - margin).any()
        updated: _PointList = jax.lax.cond(reaches_up, test, lambda: found)
        return updated

    rows = jax.ShapeDtypeStruct((max_points + 1, 7), margin.dtype)
    features = np.zeros((max_points + 1, manifolds.KEY_WIDTH), np.int32)
    found = _PointList(jnp.int32(0), *unread((rows, features)))
    found = field.fold(low - margin, high + margin, visit, found)
    distances = jnp.where(np.arange(max_points) < found.total, found.points[:-1, 6], FAR)
    return distances, found.features[:-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class HeightFieldConvex(Collider):
    max_points: int = 24
    same_as_mujoco: bool = False
    points_per_prism: int = manifolds.MAX_POINTS
    types: PairTypes = (frozenset(), frozenset())
    key_width: ClassVar[int] = manifolds.KEY_WIDTH

    def for_model(self, s: Structure, geom_types: np.ndarray) -> Collider:
        per_prism = manifolds.points_needed(s, geom_types)
        return replace(self, points_per_prism=per_prism, types=support.pair_types(geom_types))

    def candidates(
        self, s: Structure, a: PlacedGeom, b: PlacedGeom, margin: Array
    ) -> tuple[Array, Array]:
        field_pair = support.shape_pair(s, a, b, self.types)
        return _collide(s, field_pair, margin, self)

    def rebuild(self, s: Structure, a: PlacedGeom, b: PlacedGeom, feature: Array) -> ContactPoints:
        field_pair = support.shape_pair(s, a, b, self.types)
        pair, centre = prism_pair(s, field_pair, feature[1] >> _CORNER_BITS)
        feature = feature.at[1].set(feature[1] & ((1 << _CORNER_BITS) - 1))
        return to_world(a, centre, *manifolds.rebuild_point(s, pair, feature))
