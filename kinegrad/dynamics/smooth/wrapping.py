"""The shortest path between two sites, round a sphere or an infinite cylinder or through one.

The problem is planar: a sphere's plane holds both sites and the centre, and a cylinder's is normal
to its axis. A side site picks the way round, or, if it is inside the geom, makes the tendon pass
through it. Points of the plane are complex numbers, held as (n, 2).
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import WrapType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics.arrays import by_group, cat, pick, rows
from kinegrad.numerics.linalg import dot, length, matmul, matvec
from kinegrad.numerics.rotations import cross, normalised

# Of Newton's method. The differentiated ones give exact derivatives up to the third order.
_SEARCH_STEPS, _DIFFERENTIATED_STEPS = 4, 2


class Wraps(NamedTuple):
    """Where each tendon meets its geom and leaves it, from the origin of the geom's body.

    If it passes freely, both points are the middle of the straight line, so that the lines on
    either side of them have the right lengths and moments in any case.
    """

    meets: Array  # (n, 3)
    leaves: Array
    arc: Array  # (n,): the length between them


class _PlanarWraps(NamedTuple):
    touches: Array
    meets: Array
    leaves: Array
    arc: Array
    before: Array  # the lengths of the straight lines
    after: Array


def _cross(a: Array, b: Array) -> Array:
    return a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]


def _times(a: Array, real: Array, imaginary: Array) -> Array:
    x, y = a[:, 0], a[:, 1]
    return jnp.stack([x * real - y * imaginary, x * imaginary + y * real], 1)


def _round(a: Array, b: Array, side: Array, radius: Array) -> _PlanarWraps:
    """Along the circle, the same way round as the lines from `a` to `side` to `b` go."""
    direct, to_side, from_side = _cross(a, b), _cross(a, side), _cross(side, b)
    turn = jnp.where(jnp.where(to_side * from_side > 0, to_side, direct) > 0, 1.0, -1.0)
    outside = (dot(a, a) > radius**2) & (dot(b, b) > radius**2)

    def tangent(p: Array, turn: Array) -> tuple[Array, Array]:
        squared = jnp.where(outside, dot(p, p), 2 * radius**2)
        line, scale = jnp.sqrt(squared - radius**2), radius / squared
        return _times(p, radius * scale, turn * line * scale), line

    (meets, before), (leaves, after) = tangent(a, turn), tangent(b, -turn)
    sine, cosine = turn * _cross(meets, leaves), jnp.where(outside, dot(meets, leaves), 1.0)
    touches = outside & ((sine > 0) | (turn * direct < 0))
    angle = jnp.arctan2(sine, cosine)
    arc = radius * jnp.where(angle < 0, angle + 2 * np.pi, angle)
    return _PlanarWraps(touches, meets, leaves, arc, before, after)


def _towards_reflection(a: Array, b: Array, radius: Array, normal: Array) -> Array:
    """Newton's step for the circle's normal, at which the angles of incidence are equal."""
    (ax, ay), (bx, by) = ((dot(p, normal) - radius, _cross(normal, p)) for p in (a, b))
    error = jnp.arctan2(ay, ax) + jnp.arctan2(by, bx)
    slope = 2 + radius * (ax / (ax * ax + ay * ay) + bx / (bx * bx + by * by))
    return normalised(_times(normal, jnp.ones_like(error), error / jnp.maximum(slope, 1.0)))


def _through(a: Array, b: Array, radius: Array) -> _PlanarWraps:
    """By way of the one point of the circle that gives the shortest path (Alhazen's problem)."""
    chord = b - a
    crosses = (dot(a, chord) < 0) & (dot(b, chord) > 0)
    crosses &= _cross(a, b) ** 2 <= radius**2 * dot(chord, chord)
    touches = (dot(a, a) > radius**2) & (dot(b, b) > radius**2) & ~crosses
    a, b = (jnp.where(touches[:, None], p, 2 * radius[:, None]) for p in (a, b))
    fixed = jax.lax.stop_gradient((a, b, radius))
    far_a, far_b = length(fixed[0])[:, None], length(fixed[1])[:, None]
    heights = 1 - fixed[2][:, None] / far_a, 1 - fixed[2][:, None] / far_b
    normal = normalised(fixed[0] * (heights[1] / far_a) + fixed[1] * (heights[0] / far_b))
    for given in [fixed] * _SEARCH_STEPS + [(a, b, radius)] * _DIFFERENTIATED_STEPS:
        normal = _towards_reflection(*given, normal)
    point = radius[:, None] * normal
    return _PlanarWraps(touches, point, point, 0 * radius, length(a - point), length(b - point))


def _great_circle(a: Array, b: Array) -> Array:
    """(n, 2, 3): axes of the plane through the centre. If that is not unique, it is MuJoCo's."""
    first, normal = normalised(a), cross(a, b)
    in_line = dot(normal, normal) < 1e-30
    x, y, z = jnp.abs(first).T
    largest = jnp.where((y > x) & (y > z), 1, jnp.where((z > x) & (z > y), 2, 0))
    other = 1.0 * (largest[:, None] != np.arange(3))
    normal = jnp.where(in_line[:, None], cross(first, other), normal)
    return jnp.stack([first, normalised(cross(normal, first))], 1)


def _of_one_kind(
    model: Model,
    kin: Kinematics,
    sites: Array,
    entries: np.ndarray,
    is_sphere: bool,
    may_enter: bool,
) -> Wraps:
    s = model.structure
    geoms, side_ids = s.wrap_objid[entries], s.wrap_sideid[entries]
    bodies, radius = s.geom_bodyid[geoms], rows(model.geom_size, geoms)[:, 0]
    centre = rows(kin.pos, bodies) + matvec(rows(kin.rot, bodies), rows(model.geom_pos, geoms))

    def from_centre(ids: np.ndarray) -> Array:
        origins = rows(kin.origin, s.site_bodyid[ids]) - rows(kin.origin, bodies)
        return rows(sites, ids) - centre + origins

    a, b = from_centre(s.wrap_objid[entries - 1]), from_centre(s.wrap_objid[entries + 1])
    side = jnp.where(
        side_ids[:, None] >= 0, jax.lax.stop_gradient(from_centre(side_ids.clip(0))), 0
    )
    axes = (
        _great_circle(a, b)
        if is_sphere
        else matmul(rows(kin.rot, bodies), rows(model.geom_rot, geoms)).mT
    )
    ends = matvec(axes[:, :2], a), matvec(axes[:, :2], b)
    planar, enters = _round(*ends, matvec(axes[:, :2], side), radius), dot(side, side) < radius**2
    enters &= side_ids >= 0
    if may_enter:
        through = _through(*ends, radius)
        planar = _PlanarWraps(
            *(jnp.where(enters, x.T, y.T).T for x, y in zip(through, planar, strict=True))
        )
    touches, meets, leaves, arc, before, after = planar
    if not is_sphere:  # unrolled, the path is straight, so it climbs the axis at a constant slope
        start, end = dot(axes[:, 2], a), dot(axes[:, 2], b)
        slope = (end - start) / (before + arc + after)
        meets, leaves = (
            cat(meets, (start + slope * before)[:, None]),
            cat(leaves, (end - slope * after)[:, None]),
        )
        arc *= jnp.sqrt(1 + slope * slope)
    points = pick(
        touches[:, None], (matvec(axes.mT, meets), matvec(axes.mT, leaves)), ((a + b) / 2,) * 2
    )
    if not may_enter:  # a side site has been moved into its geom since the model was loaded
        centre = jnp.where(enters[:, None], jnp.nan, centre)
    return Wraps(centre + points[0], centre + points[1], jnp.where(touches, arc, 0.0))


def wraps(model: Model, kin: Kinematics, sites: Array, entries: np.ndarray) -> Wraps:
    """For these entries of the paths. `sites` (nsite, 3) are from their bodies' origins."""
    s = model.structure

    def evaluate(kind: int, k: np.ndarray) -> Wraps:
        return _of_one_kind(model, kin, sites, entries[k], kind >= 2, kind % 2 == 1)

    kinds = 2 * (s.wrap_type[entries] == WrapType.SPHERE) + s.wrap_may_enter[entries]
    return by_group(kinds, evaluate, Wraps(jnp.zeros(3), jnp.zeros(3), jnp.zeros(())))
