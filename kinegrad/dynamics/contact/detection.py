"""Find the points that touch, and pack them into a fixed number of slots.

Every candidate point of every enabled pair has a number, its *key*. A slot holds a key, or -1.
Filled slots come first. Detection is never differentiated: derivatives rebuild each point from
its key.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import dot, length, matmul, matvec, rows, take
from kinegrad.dynamics.contact.colliders import COLLIDERS, FAR, Collider, Geom, Shape
from kinegrad.dynamics.kinematics import Kinematics
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.structure import Structure

_BISECTIONS = 60


class Group(NamedTuple):
    """Consecutive pairs that share a collider."""

    pairs: np.ndarray
    collider: Collider
    points: int
    on_plane: bool


def groups(s: Structure) -> list[Group]:
    types = list(map(tuple, s.geom_type[s.contact_pairs[:, :2]]))
    return [
        Group(np.array(list(pairs)), *COLLIDERS[kinds], kinds[0] == Geom.PLANE)
        for kinds, pairs in itertools.groupby(range(len(types)), types.__getitem__)
    ]


def candidates(s: Structure) -> np.ndarray:
    """(keys, 3): the group, the pair and the point within that pair of each key."""
    found = [
        (g, *key)
        for g, group in enumerate(groups(s))
        for key in itertools.product(group.pairs, range(group.points))
    ]
    return np.array(found, np.int32).reshape(-1, 3)


def slot_count(s: Structure) -> int:
    return min(len(candidates(s)), s.max_contacts)


def shape_of(model: Model, kin: Kinematics, geom: Array) -> Shape:
    body = take(model.structure.geom_bodyid, geom)
    rot = take(kin.rot, body)
    pos = take(kin.origin + kin.pos, body) + matvec(rot, take(model.geom_pos, geom))
    return Shape(pos, matmul(rot, take(model.geom_rot, geom)), take(model.geom_size, geom))


def margin_of(model: Model, first: Array, second: Array, explicit: Array) -> Array:
    margin = take(model.geom_margin, first) + take(model.geom_margin, second)
    if not len(model.pair_margin):
        return margin
    return jnp.where(explicit < 0, margin, take(model.pair_margin, explicit))


def _bounding_spheres(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    s, size = model.structure, model.geom_size
    kind, used = s.geom_type, np.isin(np.arange(s.ngeom), s.contact_pairs[:, :2])
    radii = {
        Geom.SPHERE: size[:, 0],
        Geom.CAPSULE: size[:, 0] + size[:, 1],
        Geom.ELLIPSOID: size.max(1),
        Geom.CYLINDER: length(size[:, :2]),
        Geom.BOX: length(size),
    }
    radius = sum((jnp.where(used & (kind == k), r, 0.0) for k, r in radii.items()), jnp.zeros(()))
    centre = rows(kin.origin + kin.pos, s.geom_bodyid) + matvec(
        rows(kin.rot, s.geom_bodyid), model.geom_pos
    )
    return jnp.where(used[:, None], centre, 0.0), radius


def _clearances(model: Model, kin: Kinematics, spheres: Any, group: Group) -> tuple[Array, Array]:
    """How many points of a group touch, and each one's distance less its margin."""

    def visit(count: Array, pair: Array) -> tuple[Array, Array]:
        first, second, _, explicit = pair
        margin = margin_of(model, first, second, explicit)
        (centre_a, radius_a), (centre_b, radius_b) = (
            [take(x, g) for x in spheres] for g in (first, second)
        )
        apart, reach = centre_b - centre_a, radius_a + radius_b + margin
        if group.on_plane:
            near = dot(apart, shape_of(model, kin, first).axis) < reach
        else:
            near = dot(apart, apart) < reach * reach

        def narrow() -> tuple[Array, Array]:
            shapes = shape_of(model, kin, first), shape_of(model, kin, second)
            clearance = group.collider(*shapes).distance - margin
            return count + jnp.sum(clearance < 0, dtype=jnp.int32), clearance

        found: tuple[Array, Array] = jax.lax.cond(
            near, narrow, lambda: (count, jnp.full(group.points, FAR, float))
        )
        return found

    count, clearances = jax.lax.scan(
        visit, jnp.int32(0), model.structure.contact_pairs[group.pairs]
    )
    return count, clearances


def _cutoff(clearances: list[Array], slots: int) -> Array:
    """The lowest clearance below which there are enough points to fill the slots."""

    def count_below(level: Array) -> Any:
        def add(total: Array, row: Array) -> tuple[Array, None]:
            return total + jnp.sum(row < level, dtype=jnp.int32), None

        return functools.reduce(
            lambda total, x: jax.lax.scan(add, total, x)[0], clearances, jnp.int32(0)
        )

    def halve(_: Any, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = -jnp.sqrt(low * high)  # depths span many orders of magnitude
        enough = count_below(middle) >= slots
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    level: Array = jax.lax.fori_loop(
        0, _BISECTIONS, halve, (jnp.full((), -1e6, float), jnp.full((), -1e-18, float))
    )[1]
    return level


def detect(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """The keys (slots,) of the points that touch, and whether shallower ones had to be dropped."""
    s, spheres = model.structure, _bounding_spheres(model, kin)
    slots, everything = slot_count(s), groups(s)
    counts, clearances = zip(
        *(_clearances(model, kin, spheres, g) for g in everything), strict=True
    )
    overflow = jnp.stack(counts).sum() > slots
    level = jnp.zeros(())
    if slots < len(candidates(s)):
        level = jax.lax.cond(overflow, lambda: _cutoff(list(clearances), slots), lambda: level)

    def rank(total: Array, row: Array) -> tuple[Array, Array]:
        running = total + jnp.cumsum(row < level, dtype=jnp.int32)
        return running[-1], running

    totals, ranks = [jnp.int32(0)], []
    for clearance in clearances:
        total, running = jax.lax.scan(rank, totals[-1], clearance)
        totals.append(total)
        ranks.append(running.ravel())

    def key_of(_: None, slot: Array) -> tuple[None, Array]:
        def search() -> Array:
            return sum((_count_at_most(running, slot) for running in ranks), jnp.int32(0))

        return None, jax.lax.cond(slot < totals[-1], search, lambda: jnp.int32(-1))

    return jax.lax.scan(key_of, None, jnp.arange(slots, dtype=np.int32))[1], overflow


def _count_at_most(ascending: Array, value: Array) -> Array:
    """By bisection."""
    count = jnp.zeros((), jnp.int32)
    for bit in reversed(range(len(ascending).bit_length())):
        more = count + (1 << bit)
        count = jnp.where(
            (more <= len(ascending)) & (take(ascending, more - 1) <= value), more, count
        )
    return count
