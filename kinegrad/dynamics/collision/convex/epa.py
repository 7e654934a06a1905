"""The depth of the origin in a convex set, by the expanding polytope algorithm (EPA).

A polytope of support points grows inside the set (van den Bergen 2001). Its face nearest to the
origin bounds the gap from above, and the support point beyond that face bounds it from below. Until
the two agree, that point joins the polytope and replaces the faces that it sees.

The polytope starts as the two sides of GJK's last triangle. Faces are only ever appended, and their
normals point inwards. Half-edge `4 * face + k` runs from the face's vertex k to the next.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import unread
from kinegrad.dynamics.collision.convex.gjk import Estimate, Support, Tolerance
from kinegrad.dynamics.collision.shapes.geometry import FAR, normalize_or, tangent_basis
from kinegrad.numerics.arrays import jit, pick, put, rows, take
from kinegrad.numerics.linalg import dot
from kinegrad.numerics.rotations import cross

MAX_VERTICES = 64
_MAX_FACES = 6 * MAX_VERTICES  # with the deleted ones. A vertex adds 4 or 5 on average
_MAX_WALK = 8
_DELETED, _SLIVER = -np.inf, -FAR  # in place of a gap, so that neither is ever the nearest face
_SEED_TAILS = np.array([[0, 1, 2, 0], [0, 2, 1, 0]], np.int32)
_SEED_TWINS = np.array([[6, 5, 4, 0], [2, 1, 0, 0]], np.int32)


class _Faces(NamedTuple):
    total: Array
    normals: Array  # (faces, 3)
    gaps: Array  # (faces,): the height of the face's plane along its normal
    tails: Array  # (4 faces,): the vertex at which each half-edge starts
    twins: Array  # (4 faces,): the half-edge that runs the other way

    def appended(self, normal: Array, gap: Array, tails: Array, twins: Array) -> _Faces:
        return _Faces(
            self.total + 1,
            put(self.normals, self.total, normal),
            put(self.gaps, self.total, gap),
            _put_run(self.tails, 4 * self.total, tails),
            _put_run(self.twins, 4 * self.total, twins),
        )


def _put_run(x: Array, start: Array, values: Array) -> Array:
    return jax.lax.dynamic_update_slice(x, values, [start], allow_negative_indices=False)


@jit
def _normal_of(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The unit normal of a triangle, and whether it is so thin that it has none."""
    first, second = a - c, b - c
    area = cross(first, second)
    area_sq, scale = dot(area, area), dot(first, first) * dot(second, second)
    is_sliver = area_sq <= (16 * np.finfo(a.dtype).eps) ** 2 * scale
    return area * jax.lax.rsqrt(jnp.where(is_sliver, 1.0, area_sq)), is_sliver


def _seed(triangle: Array) -> tuple[Array, _Faces]:
    """The vertices and the faces of a polytope that is one triangle, or even a segment."""
    a, b, c = triangle[:, 0]
    normal, is_sliver = _normal_of(a, b, c)
    normal = jnp.where(is_sliver, tangent_basis(normalize_or(b - c, 0.0))[0], normal)

    def add(k: Array, polytope: tuple[Array, _Faces]) -> tuple[Array, _Faces]:
        inward = jnp.where(k == 0, normal, -normal)
        links = take(_SEED_TAILS, k), take(_SEED_TWINS, k)
        faces = polytope[1]._replace(total=k).appended(inward, dot(inward, c), *links)
        return put(polytope[0], k, take(triangle, k)), faces

    links = np.zeros(4 * _MAX_FACES, np.int32)
    vertices, *arrays = unread(
        (
            jax.ShapeDtypeStruct((MAX_VERTICES + 1, *triangle.shape[1:]), c.dtype),
            jax.ShapeDtypeStruct((_MAX_FACES, 3), c.dtype),
            jax.ShapeDtypeStruct((_MAX_FACES,), c.dtype),
            links,
            links,
        )
    )
    empty = vertices, _Faces(jnp.int32(0), *arrays)
    vertices, faces = jax.lax.fori_loop(jnp.int32(0), jnp.int32(3), add, empty)
    return vertices, faces._replace(total=jnp.int32(2))


def _next(edge: Array) -> Array:
    return jnp.where(edge & 3 == 2, edge - 2, edge + 1)


def _expanded(
    faces: _Faces, vertices: Array, seen: Array, number: Array, apex: Array, slack: Array
) -> _Faces:
    """Delete the faces that vertex `number` sees, starting from one, and join it to their horizon.

    A depth-first search meets the horizon's edges in order, so each new face lies beside the last.
    Faces whose plane holds the vertex count as seen, which prevents slivers.
    """

    def cross_edge(carry: tuple[Array, Array, _Faces]) -> tuple[Array, Array, _Faces]:
        top, stack, faces = carry
        edge = take(stack, top)
        twin = take(faces.twins, edge)
        normal, gap = take(faces.normals, twin >> 2), take(faces.gaps, twin >> 2)
        visible = (dot(normal, apex) < gap + slack) | (gap == _SLIVER)
        faces = faces._replace(gaps=put(faces.gaps, twin >> 2, jnp.where(visible, _DELETED, gap)))

        def join() -> _Faces:
            ends = take(faces.tails, edge), take(faces.tails, twin)
            tail, head = (take(vertices, end)[0] for end in ends)
            normal, is_sliver = _normal_of(tail, head, apex)
            own = 4 * faces.total
            joined = faces.appended(
                normal,
                jnp.where(is_sliver, _SLIVER, dot(normal, apex)),
                jnp.stack([*ends, number]),
                jnp.stack([twin, own + 6, own - 3]),
            )
            return joined._replace(twins=put(joined.twins, twin, own))

        stack = _put_run(stack, top, jnp.stack([_next(_next(twin)), _next(twin)]))
        faces = jax.lax.cond(visible | (gap == _DELETED), lambda: faces, join)
        return jnp.where(visible, top + 1, top - 1), stack, faces

    def is_open(carry: tuple[Array, Array, _Faces]) -> Array:
        return (carry[0] >= 0) & (carry[2].total < _MAX_FACES)

    def push(k: Array, stack: Array) -> Array:
        return put(stack, k, jnp.where(k == 0, 4 * seen, take(faces.twins, 4 * seen)))

    empty = unread(np.zeros(2 * MAX_VERTICES, np.int32))
    stack = jax.lax.fori_loop(jnp.int32(0), jnp.int32(2), push, empty)
    grown = jax.lax.while_loop(is_open, cross_edge, (jnp.int32(1), stack, faces))[2]
    first, last = 4 * faces.total + 2, 4 * grown.total - 3
    return grown._replace(twins=put(put(grown.twins, first, last), last, first))


def _nearest_face(faces: _Faces) -> Array:
    def visit(face: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        gap = take(faces.gaps, face)
        return pick(gap > best[1], (face, gap), best)

    start = jnp.int32(0), jnp.full((), _DELETED, faces.gaps.dtype)
    face: Array = jax.lax.fori_loop(jnp.int32(0), faces.total, visit, start)[0]
    return face


def _locate(faces: _Faces, vertices: Array, nearest: Array, tie: Array) -> tuple[Array, Array]:
    """The vertices of the face that the origin projects into, and its barycentric weights there.

    That is the `nearest` face, or one in the same plane, which a short walk finds.
    """

    def corners(face: Array) -> Array:
        return jnp.stack([take(vertices, take(faces.tails, 4 * face + k)) for k in range(3)])

    def step(carry: Any) -> Any:
        steps, face, *_ = carry
        points = corners(face)[:, 0]
        areas = dot(cross(points, rows(points, [1, 2, 0])), take(faces.normals, face))
        beyond = take(faces.twins, 4 * face + areas.argmin().astype(jnp.int32)) >> 2
        moves = (areas < 0).any() & (take(faces.gaps, beyond) > take(faces.gaps, nearest) - tie)
        return jnp.where(moves, steps + 1, _MAX_WALK), beyond, face, areas

    start = jnp.int32(0), nearest, nearest, jnp.zeros(3)
    *_, face, areas = jax.lax.while_loop(lambda carry: carry[0] < _MAX_WALK, step, start)
    areas = jnp.where(areas > 0, areas, 0.0) + np.finfo(areas.dtype).tiny ** 0.5
    return corners(face), rows(areas, [1, 2, 0]) / areas.sum()


def nearest_boundary(support: Support, start: Estimate, tolerance: Tolerance) -> Estimate:
    """Go on from GJK's result for a set that holds the origin. The gap is minus the depth."""

    def iterate(carry: Any) -> Any:
        _, number, vertices, faces, _, best = carry
        face = _nearest_face(faces)
        normal, upper_bound = take(faces.normals, face), take(faces.gaps, face)
        vertex = support(normal)
        gap = dot(normal, vertex[0])
        best = start._replace(normal=best[0], gap=best[1]).improved(normal, gap, tolerance)
        has_room = (number < MAX_VERTICES) & (faces.total < _MAX_FACES - MAX_VERTICES)
        goes_on = (upper_bound - gap > tolerance.at(gap)) & has_room
        vertices = put(vertices, number, vertex)
        faces = jax.lax.cond(
            goes_on,
            lambda: _expanded(faces, vertices, face, number, vertex[0], tolerance.absolute / 8),
            lambda: faces,
        )
        return goes_on, number + 1, vertices, faces, face, best[:2]

    first = jnp.array(True), jnp.int32(3), *_seed(start.vertices), jnp.int32(0), start[:2]
    *_, vertices, faces, face, best = jax.lax.while_loop(lambda carry: carry[0], iterate, first)
    simplex = _locate(faces, vertices, face, tolerance.absolute)
    return Estimate(best[0], best[1], take(faces.gaps, face), *simplex)
