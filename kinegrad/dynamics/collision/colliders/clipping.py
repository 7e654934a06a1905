"""Contact manifolds by polygon clipping: the vertices of the overlap of two faces.

The faces are projected along the normal of one of them, the *reference face*. The other is the
*incident face*. Rays from a point inside the reference face through its vertices cut the plane into
sectors, in each of which only one of its edges matters. One walk round the incident face, from
sector to sector, therefore finds the overlap in time linear in the two faces' sizes. Farthest-point
sampling then keeps a fixed number of its vertices.

Each point is a vertex of one face over the other face, or the crossing of two edges. A *feature
code* and one corner of each face therefore identify it, and with those fixed it is a smooth
function of the poses and sizes. Everything here is in the frame of the first shape.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import unread
from kinegrad.dynamics.collision.shapes import faces, support
from kinegrad.dynamics.collision.shapes.faces import Face, Polygon
from kinegrad.dynamics.collision.shapes.geometry import FAR, normalize_or, tangent_basis
from kinegrad.dynamics.collision.shapes.support import ShapePair
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import clamp, jit, pick, put, take
from kinegrad.numerics.linalg import dot, matvec
from kinegrad.numerics.rotations import cross

# Feature codes. In the first three, the first face is the reference. Adding `OF_SECOND` to one of
# them makes the second face the reference.
INCIDENT_VERTEX, REFERENCE_VERTEX, CROSSING, OF_SECOND = range(4)
EDGES = 6  # a crossing whose normal is perpendicular to both edges
_MIN_COSINE = 0.1  # below this, a face is seen so nearly edge on that it has no interior
# These weights of two vertices move the rays' origin off every line of symmetry.
_OFF_CENTRE = np.array([0.0437, 0.0291]) * np.sqrt([2, 3])


class ContactManifold(NamedTuple):
    distance: Array  # (k,), `FAR` for a point that is missing
    features: Array  # (k, 3): the feature code, and a corner of each face
    pos: Array  # (k, 3)
    normal: Array  # (3,)


class _Overlap(NamedTuple):
    """A list of the overlap's vertices that touch."""

    total: Array
    points: Array  # (n, 3): two coordinates in the reference face, and the gap between the faces
    features: Array  # (n, 3): the code, and a vertex of the reference and of the incident face

    def appended(self, wanted: Array, point: Array, *feature: Any) -> _Overlap:
        features = put(self.features, self.total, jnp.stack([*map(jnp.int32, feature)]))
        return _Overlap(self.total + wanted, put(self.points, self.total, point), features)


class _Walk(NamedTuple):
    sector: Array
    inside: Array  # whether the walk is inside the reference face
    # For each reference vertex, whether the walk has passed beyond it an odd number of times.
    enclosed: Array
    overlap: _Overlap


@jit
def _turn(a: Array, b: Array) -> Array:
    """The cross product of two vectors' first two components."""
    return a[0] * b[1] - a[1] * b[0]


def _walk_edge(
    corners: Array,
    sides: Array,
    ends: tuple[Array, Array],
    index: Array,
    cutoff: Array,
    walk: _Walk,
) -> _Walk:
    """Follow one edge of the incident face through the sectors. Index -1 records nothing."""
    (start, end), anticlockwise = ends, _turn(*ends) >= 0
    edge = end - start

    def step(carry: tuple[Array, _Walk]) -> tuple[Array, _Walk]:
        steps, (sector, was_inside, enclosed, overlap) = carry
        behind, ahead = jax.lax.dynamic_slice_in_dim(
            corners, sector, 2, allow_negative_indices=False
        )
        ray, side = jnp.where(anticlockwise, ahead, behind), ahead - behind
        leaves = (_turn(ray, end) > 0) == anticlockwise
        inside_at_ray = (_turn(edge, ray - start) > 0) != anticlockwise
        inside = jnp.where(leaves, inside_at_ray, _turn(side, end - behind) >= 0)

        def with_crossing() -> _Overlap:
            point = start + edge * clamp(_turn(side, behind - start) / _turn(side, edge), 0.0, 1.0)
            point -= behind * np.array([0, 0, 1])
            return overlap.appended(point[2] < cutoff, point, CROSSING, sector, index)

        overlap = jax.lax.cond(
            (inside != was_inside) & (index >= 0), with_crossing, lambda: overlap
        )
        following = jnp.where(sector + 1 < sides, sector + 1, 0)
        passed = jnp.where(anticlockwise, following, sector)
        flips = (leaves & ~inside & (index >= 0)).astype(jnp.int32)
        enclosed = put(enclosed, passed, take(enclosed, passed) ^ flips)
        entered = jnp.where(anticlockwise, following, jnp.where(sector > 0, sector, sides) - 1)
        walk = _Walk(jnp.where(leaves, entered, sector), inside, enclosed, overlap)
        return jnp.where(leaves, steps, sides) + 1, walk

    return jax.lax.while_loop(lambda carry: carry[0] <= sides, step, (jnp.int32(0), walk))[1]


def _overlap(
    s: Structure, reference: Polygon, incident: Polygon, cutoff: Array
) -> tuple[_Overlap, Array]:
    """The vertices whose gap is below `cutoff`, and the origin of their coordinates.

    The reference face's normal is along z.
    """
    room, dtype, zero = 2 * faces.max_sides(s) + 2, cutoff.dtype, jnp.int32(0)
    vectors, flags = jax.ShapeDtypeStruct((room, 3), dtype), np.zeros(room, np.int32)
    first, second, third = (faces.vertex(s, reference, reference.sides * k // 3) for k in range(3))
    centre = (first + second + third) / 3
    centre += _OFF_CENTRE @ (jnp.stack([first, second]) - centre)
    origin = jnp.append(centre[:2], first[2])

    def store(k: Array, arrays: tuple[Array, Array]) -> tuple[Array, Array]:
        return put(arrays[0], k, faces.vertex(s, reference, k) - origin), put(arrays[1], k, zero)

    corners, enclosed = jax.lax.fori_loop(
        zero, reference.sides + 1, store, unread((vectors, flags))
    )
    # The incident face shrinks a little, so that where edges coincide it lies inside.
    shrink = 1 - 4 * np.finfo(dtype).eps ** 0.75 * np.array([1, 1, 0])

    def visit(k: Array, carry: tuple[Array, _Walk]) -> tuple[Array, _Walk]:
        end = shrink * (faces.vertex(s, incident, k) - origin)
        walk = _walk_edge(corners, reference.sides, (carry[0], end), k - 1, cutoff, carry[1])
        wanted = walk.inside & (end[2] < cutoff) & (k > 0)
        index = jnp.where(k < incident.sides, k, 0)
        overlap = walk.overlap.appended(wanted, end, INCIDENT_VERTEX, 0, index)
        return end, walk._replace(overlap=overlap)

    empty = _Overlap(zero, *unread((vectors, np.zeros((room, 3), np.int32))))
    start = (corners[0] + corners[1]) / 4, _Walk(zero, jnp.array(True), enclosed, empty)
    anchor, walk = jax.lax.fori_loop(zero, incident.sides + 1, visit, start)

    def add_corner(k: Array, overlap: _Overlap) -> _Overlap:
        def with_corner() -> _Overlap:
            corner = take(corners, k)
            gap = dot(incident.normal, anchor - corner) * (1 / incident.normal[2])
            return overlap.appended(gap < cutoff, corner.at[2].set(gap), REFERENCE_VERTEX, k, 0)

        longer: _Overlap = jax.lax.cond(take(walk.enclosed, k) > 0, with_corner, lambda: overlap)
        return longer

    candidates = jnp.where(-incident.normal[2] > _MIN_COSINE, reference.sides, 0)
    overlap: _Overlap = jax.lax.fori_loop(zero, candidates, add_corner, walk.overlap)
    return overlap, origin


def _spread_out(overlap: _Overlap, max_points: int, size: Array) -> Array:
    """(max_points,): the deepest vertex, then each time the one farthest from those so far, or -1.

    A later vertex must beat an earlier one by a little, so that rounding does not break ties.
    """
    eps = np.finfo(size.dtype).eps

    def choose(carry: Any) -> Any:
        _, count, chosen, latest, spacings = carry
        tie = eps**0.75 * jnp.where(count == 0, size, size * size)

        def visit(k: Array, carry: Any) -> Any:
            point, earlier = take(overlap.points, k), take(carry[1], k)
            spacing_sq = dot(point[:2] - latest, point[:2] - latest)
            spacing_sq = jnp.where((count > 1) & (earlier < spacing_sq), earlier, spacing_sq)
            score = jnp.where(count == 0, -point[2], spacing_sq)
            best = pick(score > carry[0][1], (k, score + tie), carry[0])
            return best, put(carry[1], k, spacing_sq)

        none = jnp.int32(-1), jnp.where(count == 0, -FAR, 64 * eps**0.9 * size * size)
        (best, _), spacings = jax.lax.fori_loop(
            jnp.int32(0), overlap.total, visit, (none, spacings)
        )
        chosen = jnp.where(np.arange(max_points) == count, best, chosen)
        goes_on = (best >= 0) & (count + 1 < jnp.minimum(overlap.total, max_points))
        return goes_on, count + 1, chosen, take(overlap.points, best)[:2], spacings

    spacings = unread(jax.ShapeDtypeStruct((len(overlap.points),), size.dtype))
    start = (
        overlap.total > 0,
        jnp.int32(0),
        jnp.full(max_points, -1, jnp.int32),
        jnp.zeros(2),
        spacings,
    )
    chosen: Array = jax.lax.while_loop(lambda carry: carry[0], choose, start)[2]
    return chosen


def _reference_normal(pair: ShapePair, two_faces: tuple[Face, Face], of_second: Array) -> Array:
    """From the first shape to the second."""
    return jnp.where(of_second, -matvec(pair.rot, two_faces[1].normal), two_faces[0].normal)


def clip_faces(
    s: Structure,
    pair: ShapePair,
    two_faces: tuple[Face, Face],
    of_second: Array,
    margin: Array,
    max_points: int,
) -> ContactManifold:
    """Up to `max_points` vertices of the overlap that are within `margin`, the deepest first."""
    normal = _reference_normal(pair, two_faces, of_second)
    both = faces.polygons(pair, two_faces, normal)
    reference, incident = pick(of_second, both[::-1], both)
    frame = jnp.concatenate([tangent_basis(reference.normal), reference.normal[None]])
    radii = pair.first.radius + pair.second.radius
    reference, incident = (polygon.moved(frame, jnp.zeros(3)) for polygon in (reference, incident))
    overlap, origin = _overlap(s, reference, incident, margin + radii)
    size = jnp.minimum(support.extent(s, pair.first), support.extent(s, pair.second))
    chosen = _spread_out(overlap, max_points, size)

    points, found = (jnp.stack([take(x, k) for k in chosen]) for x in overlap[1:])
    corners = jnp.where(of_second, found[:, :0:-1], found[:, 1:])
    corners += jnp.stack([face.first for face in two_faces])
    features = jnp.column_stack([found[:, 0] + jnp.int32(OF_SECOND) * of_second, corners])
    distance = points[:, 2] - radii
    height = jnp.where(of_second, pair.second.radius, pair.first.radius) + distance / 2
    pos = (origin + points.at[:, 2].set(height)) @ frame
    return ContactManifold(jnp.where(chosen >= 0, distance, FAR), features, pos, normal)


def _crossing(
    reference: tuple[Array, Array], incident: tuple[Array, Array], normal: Array
) -> Array:
    """How far along the incident edge it crosses the reference edge, from 0 to 1.

    Each edge is its start and the vector to its end. If they are nearly parallel, the result is
    kept to the stretch that they share.
    """
    (corner, side), (start, edge) = reference, incident
    across = cross(side, normal)
    rate = dot(across, edge)
    along = dot(across, corner - start) / jnp.where(rate != 0, rate, 1.0)
    from_corner, speed, end = dot(side, start - corner), dot(side, edge), dot(side, side)
    place, is_parallel = from_corner + along * speed, speed * speed > 1e4 * rate * rate
    excess = place - clamp(place, -1e-6 * end, (1 + 1e-6) * end)
    along -= jnp.where(is_parallel, excess / jnp.where(is_parallel, speed, 1.0), 0.0)
    return clamp(along, -1e-6, 1 + 1e-6)


def rebuild_point(
    s: Structure, pair: ShapePair, feature: Array, has_edges: bool = False
) -> tuple[Array, Array, Array]:
    """Rebuild one point from its feature, differentiably: its distance, position and normal.

    has_edges: whether the feature's code may be `EDGES`.
    """
    code, corners = feature[0], feature[1:3]
    of_second, on_edges = (code >= OF_SECOND) & (code != EDGES), has_edges and code == EDGES
    code = jnp.where(on_edges, CROSSING, jnp.where(of_second, code - OF_SECOND, code))
    two_faces = (
        faces.of_corner(s, pair.first, corners[0]),
        faces.of_corner(s, pair.second, corners[1]),
    )
    normal, placed = _reference_normal(pair, two_faces, of_second), []
    for polygon, corner in zip(faces.polygons(pair, two_faces, normal), corners, strict=True):
        start, end = (faces.vertex(s, polygon, corner - polygon.first + k) for k in (0, 1))
        placed.append((start, end - start, polygon.normal))
    if has_edges:
        common = normalize_or(cross(placed[0][1], placed[1][1]), 0.0)
        normal = jnp.where(on_edges, jnp.where(dot(common, pair.pos) < 0, -common, common), normal)

    # `point` is on the incident core, and `gap` is along the normal from the first to the second.
    (corner, side, _), (start, edge, facing) = pick(of_second, placed[::-1], placed)
    along = jnp.where(code == CROSSING, _crossing((corner, side), (start, edge), normal), 0.0)
    on_corner = code == REFERENCE_VERTEX
    rise = dot(facing, start - corner) / jnp.where(on_corner, dot(facing, normal), 1.0)
    point = jnp.where(on_corner, corner + rise * normal, start + along * edge)
    gap = jnp.where(of_second, -1.0, 1.0) * dot(normal, point - corner)
    distance = gap - pair.first.radius - pair.second.radius
    to_middle = jnp.where(of_second, 0.0, -gap) + pair.first.radius + distance / 2
    return distance, point + to_middle * normal, normal
