"""Narrow phase: run the collider of a geom pair that is known only at run time.

A model's code holds each collider that it needs once, as a branch of a `switch`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.colliders.interface import Collider
from kinegrad.dynamics.collision.colliders.table import COLLIDERS
from kinegrad.dynamics.collision.shapes.geometry import FAR, ContactPoints, PlacedGeom
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics.arrays import jit, take
from kinegrad.numerics.linalg import matmul, matvec


@functools.lru_cache(64)
def colliders_of(s: Structure) -> tuple[Sequence[Collider], np.ndarray]:
    """The colliders that a model needs, and for each geom pair the index of its own among them."""
    first, second = s.geom_type[s.contact_pairs[:, :2]].T
    codes, code_of_pair = np.unique(first * len(GeomType) + second, return_inverse=True)
    geom_types = np.column_stack(np.divmod(codes, len(GeomType)))
    entries = [COLLIDERS[first, second] for first, second in geom_types.tolist()]
    distinct = list(dict.fromkeys(entries))
    indices = np.array([distinct.index(entry) for entry in entries], np.int32)
    colliders = [entry.for_model(s, geom_types[indices == k]) for k, entry in enumerate(distinct)]
    return tuple(colliders), indices[code_of_pair]


def feature_shape(colliders: Sequence[Collider]) -> tuple[int, int]:
    """(points, key width): the shape that holds the features of a pair of any of these."""
    return max(c.max_points for c in colliders), max(c.key_width for c in colliders)


def place_geom(model: Model, kin: Kinematics, geom: Array) -> PlacedGeom:
    body = take(model.structure.geom_bodyid, geom)
    rot = take(kin.rot, body)
    pos = take(kin.origin + kin.pos, body) + matvec(rot, take(model.geom_pos, geom))
    rot = matmul(rot, take(model.geom_rot, geom))
    return PlacedGeom(pos, rot, take(model.geom_size, geom), geom)


def candidates(
    s: Structure,
    colliders: Sequence[Collider],
    index: Array,
    a: PlacedGeom,
    b: PlacedGeom,
    margin: Array,
) -> tuple[Array, Array]:
    """The distances and features from `colliders[index]`, padded to their `feature_shape`."""
    max_points, key_width = feature_shape(colliders)

    def padded(collider: Collider) -> tuple[Array, Array]:
        distances, features = collider.candidates(s, a, b, margin)
        padding = (0, max_points - len(distances)), (0, key_width - features.shape[1])
        return jnp.pad(distances, padding[0], constant_values=FAR), jnp.pad(features, padding)

    branches = [functools.partial(padded, collider) for collider in colliders]
    points: tuple[Array, Array] = jax.lax.switch(index, branches)
    return points


@functools.lru_cache(64)
def rebuilders(s: Structure) -> Sequence[Callable[[PlacedGeom, PlacedGeom, Array], ContactPoints]]:
    """The `rebuild` of each of `colliders_of(s)`, traced once for a step and its derivatives."""
    return tuple(jit(functools.partial(collider.rebuild, s)) for collider in colliders_of(s)[0])


def rebuild(
    model: Model, kin: Kinematics, pair: Array, geoms: tuple[Array, Array], feature: Array
) -> ContactPoints:
    """One point of the pair with this number and these geoms, differentiably."""
    placed = (place_geom(model, kin, geom) for geom in geoms)
    return rebuild_placed(model.structure, pair, feature, *placed)


def rebuild_placed(s: Structure, pair: Array, feature: Array, *geoms: PlacedGeom) -> ContactPoints:
    """`rebuild`, from the pair's two geoms in their places."""
    collider = take(colliders_of(s)[1], pair)
    point: ContactPoints = jax.lax.switch(collider, rebuilders(s), *geoms, feature)
    return point
