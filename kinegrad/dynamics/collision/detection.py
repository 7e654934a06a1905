"""Find the points that touch, and pack their keys into a fixed number of slots.

The broad phase lists the geom pairs that may touch. The narrow phase goes through those lists, and
writes the key of each point that touches to the next free slot. Nothing is done for the other
pairs or for the empty slots, and the size of the code depends on the number of neither.

Each SIMD lane works on its own k-th pair. Every collider that searches has its own list, so the
lanes run it together. XLA takes as many pairs at once as there are slots.

Detection is never differentiated, because derivatives rebuild each point from its key.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.collision import broad_phase, capacity, keys, narrow_phase
from kinegrad.dynamics.collision.broad_phase import Bounds, WorkLists
from kinegrad.dynamics.collision.colliders.interface import ClosedForm
from kinegrad.dynamics.collision.contact_parameters import contact_margin
from kinegrad.dynamics.collision.pairs import mujoco_ranks
from kinegrad.dynamics.collision.shapes.geometry import PlacedGeom
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import put, take


class _KeyedPoints(NamedTuple):
    keys: Array  # (n, key width)
    clearances: Array | None  # (n,): the distance less the margin, negative where a point touches


_Slots = tuple[_KeyedPoints, Array]  # their contents, and the number of points that were offered


def detect(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """The keys (slots, key width) of the points that touch, and whether some found no slot."""
    found, overflow = fill_slots(model, kin)
    return keys.cleared(found), overflow


def has_gap(s: Structure) -> np.ndarray:
    """For each pair: whether MuJoCo lists contacts of it that are too far apart to exert force."""
    first, second, _, explicit = s.contact_pairs.T
    of_geoms, of_pairs = s.geom_gap[first] + s.geom_gap[second], np.r_[s.pair_gap, 0][explicit]
    return np.asarray(np.where(explicit < 0, of_geoms, of_pairs) > 0)


def within_gaps(model: Model, kin: Kinematics, pairs: np.ndarray) -> tuple[Model, Array, Array]:
    """Detect the contacts of some pairs, with those in their gaps.

    Returns a model of these pairs alone, keys for that model, and 1, or NaN after an overflow.
    """
    s = dataclasses.replace(model.structure, contact_pairs=model.structure.contact_pairs[pairs])
    margins = {
        "geom_margin": model.geom_margin + s.geom_gap,
        "pair_margin": model.pair_margin + s.pair_gap,
    }
    model = dataclasses.replace(model, structure=s, **margins)
    found, overflow = _detect(*lax.stop_gradient((model, kin)))
    return model, found, capacity.nan_if_overflow(s, overflow, jnp.ones(()))


def in_mujoco_order(s: Structure, found: Array) -> Array:
    """The keys, sorted by their pairs as MuJoCo's contacts are."""
    table = mujoco_ranks(s)
    ranks = loops.map_rows(
        lambda key: jnp.where(keys.is_filled(key), take(table, keys.split(key)[0]), len(table)),
        found,
    )

    def move(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first = lax.argmin(carry[1], 0, jnp.int32)
        return put(carry[0], k, take(found, first)), put(carry[1], first, jnp.int32(len(table)))

    return loops.for_range(0, keys.count(found), move, (found, ranks))[0]


_detect = library_kernel(detect)


def fill_slots(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """`detect`, but the slots after the first empty one may hold anything."""
    s, volumes = model.structure, broad_phase.bounds(model, kin)
    colliders, collider_of_pair = narrow_phase.colliders_of(s)
    size, (_, key_width) = capacity.slot_count(s), narrow_phase.feature_shape(colliders)
    # The colliders in closed form share one work list, and each of the others has its own.
    lists = np.array([-1 if isinstance(c, ClosedForm) else k for k, c in enumerate(colliders)])
    may_drop = s.drops_contacts and capacity.can_overflow(s)
    empty = keys.blank(size, key_width), jnp.zeros(size) if may_drop else None
    slots = _KeyedPoints(*empty), jnp.int32(0)

    on_plane = s.geom_type[s.contact_pairs[:, 0]] == GeomType.PLANE
    for pairs in map(np.flatnonzero, (on_plane, ~on_plane)):
        if len(pairs):
            work = broad_phase.near_pairs(model, kin, volumes, pairs, lists[collider_of_pair])
            collide = _pair_collider(model, kin, volumes, pairs, key_width)
            slots = _collide_all(collide, work, slots)
    return keys.end(slots[0].keys, slots[1]), slots[1] > size


def _pair_collider(
    model: Model, kin: Kinematics, volumes: Bounds, pairs: np.ndarray, key_width: int
) -> Callable[[Array], _KeyedPoints]:
    """A function from the number of one of `pairs` to its candidate points."""
    s, groups = model.structure, volumes.groups
    all_colliders, collider_of_pair = narrow_phase.colliders_of(s)
    used, indices = np.unique(collider_of_pair[pairs], return_inverse=True)
    colliders = [all_colliders[k] for k in used]
    first, second, _, explicit = s.contact_pairs[pairs].T

    def entry(values: np.ndarray, pair: Array) -> Array:
        """A pair's entry in a table of `pairs`. It is a constant if they all have the same."""
        table = np.full(pairs.max() + 1, values[0], np.int32)
        table[pairs] = values
        return take(table, pair) if np.ptp(values) else jnp.int32(values[0])

    def place(geoms: np.ndarray, pair: Array) -> PlacedGeom:
        placed = narrow_phase.place_geom(model, kin, entry(geoms, pair))
        if geoms[0] in groups.planes:
            return placed
        return placed._replace(rot=take(volumes.rot, entry(groups.row[geoms], pair)))

    def collide(pair: Array) -> _KeyedPoints:
        a, b, index = place(first, pair), place(second, pair), entry(indices, pair)
        margin = contact_margin(model, a.geom, b.geom, entry(explicit, pair))
        distances, features = narrow_phase.candidates(s, colliders, index, a, b, margin)
        return _KeyedPoints(keys.join(pair, features, key_width), distances - margin)

    return collide


def _collide_all(
    collide: Callable[[Array], _KeyedPoints], work: WorkLists, slots: _Slots
) -> _Slots:
    if loops.is_parallel():
        width = min(len(work.pairs), len(slots[0].keys))
        batches = jnp.pad(work.pairs, (0, -len(work.pairs) % width)).reshape(-1, width)

        def collide_batch(k: Array, slots: _Slots) -> _Slots:
            remaining = work.ends[0] - k * width
            points = loops.each(remaining, collide, take(batches, k), otherwise=loops.zeros)
            return _store(slots, jax.tree.map(lambda x: lax.collapse(x, 0, 2), points))

        return loops.for_range(0, (work.ends[0] + width - 1) // width, collide_batch, slots)

    def collide_list(slots: _Slots, span: Any) -> tuple[_Slots, None]:
        def collide_pair(k: Array, slots: _Slots) -> _Slots:
            return _store(slots, collide(take(work.pairs, span[0] + k)))

        return loops.for_range(0, span[1] - span[0], collide_pair, slots), None

    return lax.scan(collide_list, slots, (work.starts, work.ends))[0]


def _store(slots: _Slots, points: _KeyedPoints) -> _Slots:
    """Put the points that touch in the next free slots."""
    (contents, before), clearances = slots, points.clearances
    assert clearances is not None
    touching = clearances < 0
    if contents.clearances is None:
        return loops.append(contents, before, points._replace(clearances=None), touching)

    def keep_deepest(number: Array, contents: Any) -> Any:
        """Let a point that found no slot replace the shallowest one, if it is deeper."""
        index = jnp.sum(before + jnp.cumsum(touching, dtype=jnp.int32) <= number, dtype=jnp.int32)
        shallowest = lax.argmax(contents.clearances, 0, jnp.int32)
        is_deeper = take(clearances, index) < take(contents.clearances, shallowest)

        def replace(old: Array, new: Array) -> Array:
            kept = jnp.where(is_deeper, take(new, index), take(old, shallowest))
            return old.at[shallowest].set(kept)

        return jax.tree.map(replace, contents, points)

    contents, after = loops.append(contents, before, points, touching)
    first_left = jnp.maximum(before, len(contents.keys))
    return lax.fori_loop(first_left, after, keep_deepest, contents), after
