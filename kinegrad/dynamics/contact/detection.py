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

from kinegrad.dynamics.arrays import cat, dot, halves, length, matmul, matvec, rows, take
from kinegrad.dynamics.contact import keys, narrow, solids
from kinegrad.dynamics.contact.colliders import FAR, Geom, Shape
from kinegrad.dynamics.contact.mixing import margin_of
from kinegrad.dynamics.kinematics import Kinematics
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.structure import Structure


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

    _, straight, curved, radius, _ = solids.solid(s, jnp.asarray(geoms, np.int32), size)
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
    """Into the next slot or, once all are full, in place of a shallower point.

    A key without corners leaves those in the slot as they are.
    """
    count, held, clearances = found

    def shallowest() -> Array:
        place = clearances.argmax().astype(jnp.int32)
        return jnp.where(clearance < take(clearances, place), place, -1)

    place = jax.lax.cond(count < len(held), lambda: count, shallowest)
    here = np.arange(len(held), dtype=np.int32) == place
    held = cat(jnp.where(here[:, None], key, held[:, : len(key)]), held[:, len(key) :])
    return _Found(count + 1, held, jnp.where(here, clearance, clearances))


def _groups(s: Structure) -> list[np.ndarray]:
    """The pairs of each loop. Those of one loop have the same bounds, and results of like size."""
    kinds, places = keys.kinds(s)
    general = np.array([isinstance(kind, keys.General) for kind in kinds])[places]
    types = s.geom_type[s.contact_pairs[:, 0]]
    label = np.where(types <= Geom.HFIELD, types, 2 + general)
    return [np.flatnonzero(label == k).astype(np.int32) for k in np.unique(label)]


def _candidates(s: Structure, kinds: list[keys.Kind], which: Array, *args: Any) -> Any:
    most, width = max(keys.most_points(s, kind) for kind in kinds), keys.width(kinds)

    def padded(kind: keys.Kind) -> tuple[Array, Array]:
        distances, features = narrow.candidates(s, kind, *args)
        more = (0, most - len(distances)), (0, width - features.shape[1])
        return jnp.pad(distances, more[0], constant_values=FAR), jnp.pad(features, more)

    return jax.lax.switch(which, [functools.partial(padded, kind) for kind in kinds])


def _add(found: _Found, pair: Array, clearances: Array, features: Array) -> _Found:
    def add(found: _Found, point: tuple[Array, Array]) -> tuple[_Found, None]:
        clearance, feature = point
        key = feature.at[0].set(keys.first_entry(pair, feature[0]))
        return _only_if(clearance < 0, lambda f: _insert(f, key, clearance), found), None

    def add_all(found: _Found) -> _Found:
        return jax.lax.scan(add, found, (clearances, features))[0]

    return _only_if(jnp.any(clearances < 0), add_all, found)


def _search(
    model: Model, placed: tuple[Shape, _Bounds], pairs: np.ndarray, found: _Found
) -> _Found:
    s = model.structure
    # A table of their own keeps what the rare closer look reads out of the loop's common path.
    spheres = cat(placed[1].centre, placed[1].radius[:, None])
    every_kind, kind_of_pair = keys.kinds(s)
    used, which = np.unique(kind_of_pair[pairs], return_inverse=True)
    first, second, _, explicit = s.contact_pairs[pairs].T
    geoms, flat = np.unique(s.contact_pairs[:, :2]), s.geom_type[first[0]] == Geom.PLANE
    places = [np.searchsorted(geoms, x).astype(np.int32) for x in (first, second)]

    def visit(found: _Found, inputs: Any) -> tuple[_Found, None]:
        pair, kind, margin, *ends = inputs
        (a, box_a), (b, box_b) = (
            jax.tree.map(functools.partial(take, index=end), placed) for end in ends
        )
        near, far = (take(spheres, end) for end in ends)
        apart, reach = far[:3] - near[:3], margin + near[3] + far[3]

        def collide(found: _Found) -> _Found:
            distances, features = _candidates(s, [every_kind[k] for k in used], kind, a, b, margin)
            return _add(found, pair, distances - margin, features)

        def look_closer(found: _Found) -> _Found:
            return _only_if(_boxes_meet(a, b, box_a, box_b, margin), collide, found)

        if flat:
            return _only_if(dot(apart, a.axis) < reach, collide, found), None
        return _only_if(dot(apart, apart) < reach * reach, look_closer, found), None

    margins = jax.lax.map(lambda pair: margin_of(model, *pair), (first, second, explicit))
    return jax.lax.scan(visit, found, (pairs, which.astype(np.int32), margins, *places))[0]


def detect(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """The keys (slots, width) of the points that touch, and whether shallower ones were dropped."""
    s, placed = model.structure, _placed(model, kin)
    slots, width = keys.slot_count(s), keys.width(keys.kinds(s)[0])
    found = _Found(jnp.int32(0), jnp.full((slots, width), -1, jnp.int32), jnp.zeros(slots))
    for pairs in _groups(s):
        found = _search(model, placed, pairs, found)
    return found.keys, found.total > slots
