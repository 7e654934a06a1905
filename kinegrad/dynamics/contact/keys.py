"""Every point that a pair could make has a number, its *key*: the pair, and a feature within it.

A slot holds a key, or -1. Filled slots come first. The feature is a vertex of a hull that rests on
a plane, and otherwise the point's place among those of its collider.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.contact.colliders import COLLIDERS, Geom
from kinegrad.dynamics.structure import Structure

MOST_POINTS = 4  # of one pair
RESTING_HULL, CONVEX = (int(Geom.PLANE), int(Geom.MESH)), (-1, -1)


def kind_of(first: int, second: int) -> tuple[int, int]:
    """For two types of geom, in order."""
    types = first, second
    return types if types in COLLIDERS or types == RESTING_HULL else CONVEX


def kinds(s: Structure) -> tuple[list[tuple[int, int]], np.ndarray]:
    """The kinds of collider that a model needs, and each pair's place in that list."""
    own = [kind_of(*types) for types in s.geom_type[s.contact_pairs[:, :2]].tolist()]
    found = sorted(set(own))
    return found, np.array([found.index(kind) for kind in own], np.int32)


def slot_count(s: Structure) -> int:
    found, places = kinds(s)
    points = [COLLIDERS[k][1] if k in COLLIDERS else 1 if k == CONVEX else 4 for k in found]
    return min(int(np.array(points, int)[places].sum()), s.max_contacts)


def _feature_bits(s: Structure) -> int:
    features = len(s.hulls["edgeadr"]) - 1 if RESTING_HULL in kinds(s)[0] else MOST_POINTS
    return (features - 1).bit_length()


def all_fit(s: Structure) -> bool:
    return len(s.contact_pairs) << _feature_bits(s) <= 1 << 31


def key_of(s: Structure, pair: Array, feature: Any) -> Array:
    return jnp.asarray((pair << _feature_bits(s)) + feature, jnp.int32)


def split(s: Structure, key: Array) -> tuple[Array, Array]:
    return key >> _feature_bits(s), key & ((1 << _feature_bits(s)) - 1)
