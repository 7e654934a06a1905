"""Find the points that touch, and pack their keys into a fixed number of slots.

Each pair passes a test of bounding spheres, then one of bounding boxes, then its collider.
Detection is never differentiated: derivatives rebuild each point from its key.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import dot, halves, length, matmul, matvec, rows, take
from kinegrad.dynamics.contact import keys, narrow, solids
from kinegrad.dynamics.contact.colliders import Geom, Shape
from kinegrad.dynamics.contact.mixing import margin_of
from kinegrad.dynamics.kinematics import Kinematics
from kinegrad.dynamics.parameters import Model


class _Bounds(NamedTuple):
    """A box in each geom's own axes, and a sphere with the same centre."""

    centre: Array  # in the world
    half: Array
    radius: Array


class _Found(NamedTuple):
    total: Array
    keys: Array
    clearances: Array


def _placed(model: Model, kin: Kinematics) -> tuple[Shape, _Bounds]:
    """The geoms that can collide, in order."""
    s = model.structure
    geoms = np.unique(s.contact_pairs[:, :2])
    bodies, size = s.geom_bodyid[geoms], rows(model.geom_size, geoms)
    above = rows(kin.rot, bodies)
    pos = rows(kin.origin + kin.pos, bodies) + matvec(above, rows(model.geom_pos, geoms))
    rot = matmul(above, rows(model.geom_rot, geoms))

    _, straight, curved, radius = solids.solid(s, jnp.asarray(geoms, np.int32), size)
    middle, half = halves(jnp.asarray(s.hulls["box"][geoms]))
    straight += half
    is_round = s.geom_type[geoms] == Geom.ELLIPSOID
    reach = jnp.where(is_round, curved.max(1), length(straight + curved * np.array([1, 0, 0])))
    bounds = _Bounds(pos + matvec(rot, middle), straight + curved + radius[:, None], reach + radius)
    return Shape(pos, rot, size, jnp.asarray(geoms, np.int32)), bounds


def _boxes_meet(a: Shape, b: Shape, first: _Bounds, second: _Bounds, margin: Array) -> Array:
    """Whether no face of either box separates them."""
    spread, apart = jnp.abs(matmul(a.rot.T, b.rot)), second.centre - first.centre
    past_first = jnp.abs(apart @ a.rot) - first.half - matvec(spread, second.half)
    past_second = jnp.abs(apart @ b.rot) - second.half - matvec(spread.T, first.half)
    return jnp.all(past_first < margin) & jnp.all(past_second < margin)


def _only_if(condition: Array, change: Any, found: _Found) -> _Found:
    changed: _Found = jax.lax.cond(condition, change, lambda same: same, found)
    return changed


def _insert(found: _Found, key: Array, clearance: Array) -> _Found:
    """Into the next slot or, once all are full, in place of a shallower point."""
    count, held, clearances = found

    def shallowest() -> Array:
        place = clearances.argmax().astype(jnp.int32)
        return jnp.where(clearance < take(clearances, place), place, -1)

    place = jax.lax.cond(count < len(held), lambda: count, shallowest)
    here = np.arange(len(held), dtype=np.int32) == place
    return _Found(count + 1, jnp.where(here, key, held), jnp.where(here, clearance, clearances))


def detect(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """The keys (slots,) of the points that touch, and whether shallower ones had to be dropped."""
    s, (shapes, bounds) = model.structure, _placed(model, kin)
    kinds, kind_of_pair = keys.kinds(s)
    slots, (first, second, _, explicit) = keys.slot_count(s), s.contact_pairs.T
    places = [np.searchsorted(np.unique([first, second]), x).astype("i4") for x in (first, second)]

    def spacing(pair: Any) -> tuple[Array, Array]:
        margin = margin_of(model, *pair[:3])
        return margin, margin + take(bounds.radius, pair[3]) + take(bounds.radius, pair[4])

    def visit(found: _Found, inputs: Any) -> tuple[_Found, None]:
        pair, kind, flat, (margin, reach), *ends = inputs
        (a, box_a), (b, box_b) = (
            jax.tree.map(functools.partial(take, index=end), (shapes, bounds)) for end in ends
        )
        apart = box_b.centre - box_a.centre

        def collide(found: _Found) -> _Found:
            colliders = [functools.partial(narrow.distances, s, kind) for kind in kinds]
            distances, features = jax.lax.switch(kind, colliders, a, b, margin)

            def add(found: _Found, point: tuple[Array, Array]) -> tuple[_Found, None]:
                key, clearance = keys.key_of(s, pair, point[1]), point[0] - margin
                return _only_if(clearance < 0, lambda f: _insert(f, key, clearance), found), None

            def add_all(found: _Found) -> _Found:
                return jax.lax.scan(add, found, (distances, features))[0]

            return _only_if(jnp.any(distances < margin), add_all, found)

        def look_closer(found: _Found) -> _Found:
            meet = jax.lax.cond(flat, lambda: True, lambda: _boxes_meet(a, b, box_a, box_b, margin))
            return _only_if(meet, collide, found)

        near = jax.lax.cond(
            flat, lambda: dot(apart, a.axis) < reach, lambda: dot(apart, apart) < reach * reach
        )
        return _only_if(near, look_closer, found), None

    spacings = jax.lax.map(spacing, (first, second, explicit, *places))
    pairs = (np.arange(len(first), dtype=np.int32), kind_of_pair, s.geom_type[first] == Geom.PLANE)
    empty = _Found(jnp.int32(0), jnp.full(slots, -1, jnp.int32), jnp.zeros(slots))
    found = jax.lax.scan(visit, empty, (*pairs, spacings, *places))[0]
    return found.keys, found.total > slots
