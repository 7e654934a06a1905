"""The point of a convex set nearest to the origin, by GJK (Gilbert, Johnson and Keerthi 1988).

The set is known by its support function alone. The *gap* along a unit normal is the least height of
any of its points. Every gap is a lower bound on the distance, and the nearest point of a simplex of
support points is an upper bound. A tetrahedron gives up a vertex as in Wolfe's algorithm for the
nearest point of a polytope, so each iteration has only one triangle to solve.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.shapes.geometry import normalize_or, tangent_basis
from kinegrad.numerics.arrays import clamp, jit, pick, rows
from kinegrad.numerics.linalg import dot
from kinegrad.numerics.rotations import cross

_MAX_ITERATIONS = 100

# From a unit normal to (rows, 3): the lowest point along it, then rows that are only carried along.
Support = Callable[[Array], Array]


class Tolerance(NamedTuple):
    absolute: Array  # a little more than the rounding of a gap
    relative: Any  # to the gap
    resolution: Any = 0.0  # of the shapes themselves

    def at(self, gap: Array) -> Array:
        total: Array = self.absolute + self.resolution + self.relative * jnp.abs(gap)
        return total


class Estimate(NamedTuple):
    """The best normal so far, and the simplex that bounds how much better another could be."""

    normal: Array
    gap: Array
    upper_bound: Array  # on the gap along any normal
    vertices: Array  # (3, rows, 3): results of the support function, which may repeat
    weights: Array  # (3,): barycentric, of the point nearest to the origin

    def improved(self, normal: Array, gap: Array, tolerance: Tolerance) -> Estimate:
        """With this normal, unless it is worse. A tie goes to the later, more accurate one."""
        best = pick(gap < self.gap - tolerance.absolute, self[:2], (normal, gap))
        return Estimate(*best, *self[2:])


def _vertex_to_drop(old: Estimate, new: Array, normal: Array) -> tuple[Array, Array]:
    """The old vertex opposite the face by which the way to the origin leaves the tetrahedron.

    The way starts at the old triangle's nearest point. Also returns whether it never leaves.
    """
    edges = old.vertices[:, 0] - new
    areas = cross(rows(edges, [1, 2, 0]), rows(edges, [2, 0, 1]))
    outside = jnp.where(dot(areas.sum(0), normal) < 0, -1.0, 1.0) * dot(areas, new)
    urgency = outside / (old.weights + np.finfo(new.dtype).eps)
    return urgency.argmax().astype(jnp.int32), (outside <= 0).all()


@jit
def nearest_on_triangle(old: Array, new: Array) -> tuple[Array, Array, Array]:
    """The point of a triangle that is nearest to the origin, given that `new` has a share in it.

    Returns that point, whether the `old` vertices (2, 3) change places, and then their weights
    (2,). If only one of them counts, it comes second.
    """
    edges = old - new
    edge_sq = dot(edges, edges)
    along = clamp(-dot(edges, new) / jnp.where(edge_sq > 0, edge_sq, 1.0), 0.0, 1.0)
    on_edges = new + along[:, None] * edges
    swap = jnp.less(*dot(on_edges, on_edges))
    on_edge, share = pick(swap, (on_edges[0], along[0]), (on_edges[1], along[1]))

    area = cross(*edges)
    area_sq, swept = dot(area, area), cross(area, new)
    interior = area_sq > (64 * np.finfo(new.dtype).eps) ** 2 * edge_sq.prod()
    inverse = 1 / jnp.where(interior, area_sq, 1.0)
    weights = dot(edges[::-1], swept) * np.array([-1, 1]) * inverse
    # The projection onto the plane has a more accurate direction than the barycentric sum, but
    # for a sliver it can be far off.
    projection = area * (dot(area, new) * inverse)
    discrepancy = new + weights @ edges - projection
    interior &= (weights >= 0).all() & (weights.sum() <= 1)
    interior &= dot(discrepancy, discrepancy) <= 1e-4 * dot(projection, projection)
    point, weights = pick(interior, (projection, weights), (on_edge, share * np.array([0, 1])))
    return point, swap & ~interior, weights


_Carry = tuple[Array, Array, Array, Estimate]  # whether to go on, the iteration, the next normal


def nearest_point(
    support: Support, width: int, normal: Array, tolerance: Tolerance, cutoff: Array
) -> Estimate:
    """Run GJK from a first `normal`, until it converges or the gap reaches `cutoff`.

    If the set holds the origin, the gap stays negative and the simplex can start `epa`.

    width: the number of rows that `support` returns.
    """

    def iterate(carry: _Carry) -> _Carry:
        _, iteration, normal, old = carry
        vertex = support(normal)
        gap = dot(normal, vertex[0])

        def advance() -> tuple[Array, ...]:
            dropped, encloses = jax.lax.cond(
                old.weights[0] > 0,
                lambda: _vertex_to_drop(old, vertex[0], normal),
                lambda: (jnp.int32(0), jnp.array(False)),
            )
            keeps_middle = (dropped == np.array([0, 2]))[:, None, None]
            kept = jnp.where(keeps_middle, old.vertices[1], old.vertices[::2])
            kept = jnp.where(iteration == 0, vertex, kept)
            point, swap, weights = nearest_on_triangle(kept[:, 0], vertex[0])
            distance = jnp.sqrt(dot(point, point))
            progresses = (distance < old.upper_bound) & (old.upper_bound > tolerance.absolute / 2)
            touches = distance <= tolerance.absolute / 2
            vertices = jnp.concatenate([jnp.where(swap, kept[::-1], kept), vertex[None]])
            weights = jnp.append(weights, 1 - weights.sum())
            # A segment through the origin is widened to a triangle, which EPA can start from.
            towards = jax.lax.cond(
                touches,
                lambda: tangent_basis(normalize_or(vertices[1, 0] - vertex[0], 0.0))[0],
                lambda: point * (1 / distance),
            )
            goes_on = progresses & ~encloses & ~(touches & (weights[0] > 0))
            return goes_on, towards, distance, vertices, weights

        done = (old.upper_bound - gap <= tolerance.at(gap)) | (gap >= cutoff)
        goes_on, next_normal, *simplex = jax.lax.cond(
            done | (iteration == _MAX_ITERATIONS),
            lambda: (jnp.array(False), normal, *old[2:]),
            advance,
        )
        best = old.improved(normal, gap, tolerance)
        return goes_on, iteration + 1, next_normal, Estimate(*best[:2], *simplex)

    infinity = jnp.full((), jnp.inf, normal.dtype)
    unknown = Estimate(normal, -infinity, infinity, jnp.zeros((3, width, 3)), jnp.zeros(3))
    start = jnp.array(True), jnp.int32(0), normal, unknown
    return jax.lax.while_loop(lambda carry: carry[0], iterate, start)[3]
