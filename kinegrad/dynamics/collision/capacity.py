"""The number of contact slots, and what happens when more points than that touch.

When the capacity overflows, every result is NaN. Only a user who sets `max_contacts`, to no more
than its default, gets a motion that keeps the deepest contacts and drops the others.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision import narrow_phase
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.errors import ContactOverflowError
from kinegrad.numerics.jax_shims import is_tracer

OVERFLOWED = Flag.CONTACT_OVERFLOW.value | Flag.DIVERGED.value  # an overflow made a state NaN
_SPARE_SLOTS = 32
_MIN_SLOTS_PER_TREE = 8  # a sphere in a dense pile has 6 contacts of its own
_MAX_STATIC_SLOTS = 128  # a robot is near only a few of the fixed geoms of a large scene


def _max_points_per_pair(s: Structure) -> np.ndarray:
    colliders, collider_of_pair = narrow_phase.colliders_of(s)
    max_points = np.array([collider.max_points for collider in colliders], int)
    per_pair: np.ndarray = max_points[collider_of_pair]
    return per_pair


def default_max_contacts(s: Structure) -> int:
    """Enough slots for every geom to rest on another, and for each tree to lean on two more."""
    per_geom = np.zeros(s.ngeom, int)  # the most points that each geom makes with one other
    np.maximum.at(per_geom, s.contact_pairs[:, :2], _max_points_per_pair(s)[:, None])
    movable = s.topology.carrier[s.geom_bodyid] > 0
    static = per_geom[~movable & (s.geom_type > GeomType.HFIELD)].sum()
    per_tree = np.zeros(s.nbody, int)
    np.maximum.at(per_tree, s.body_rootid[s.geom_bodyid[movable]], per_geom[movable])
    between_trees = np.maximum(2 * per_tree[per_tree > 0], _MIN_SLOTS_PER_TREE).sum()
    return int(
        per_geom[movable].sum() + between_trees + min(static, _MAX_STATIC_SLOTS) + _SPARE_SLOTS
    )


def slot_count(s: Structure) -> int:
    return min(int(_max_points_per_pair(s).sum()), s.max_contacts)


def can_overflow(s: Structure) -> bool:
    """Whether the geoms can make more points than there are slots."""
    return int(_max_points_per_pair(s).sum()) > s.max_contacts


@functools.lru_cache(64)
def overflow_is_fatal(s: Structure) -> bool:
    """Whether this system's contacts can overflow, and that would make its results NaN."""
    return len(s.contact_pairs) > 0 and not s.drops_contacts and can_overflow(s)


def nan_if_overflow(s: Structure, overflow: Array, x: Array) -> Array:
    """`x`, or NaN after a fatal overflow. Multiplying makes the derivative NaN too."""
    if not overflow_is_fatal(s):
        return x
    return x * jnp.where(overflow, jnp.nan, 1.0)


def propagate_overflow(s: Structure, qacc: Array, x: Array) -> Array:
    """`x`, or NaN if an overflow has made `qacc` NaN.

    Without this, the friction cones would turn a NaN acceleration into a force of zero.
    """
    return nan_if_overflow(s, jnp.isnan(qacc[:1]).any(), x)


def overflow_message(s: Structure) -> str:
    return (
        f"More than {s.max_contacts} points touch at once, which is all that this system has room "
        f"for. Raise the capacity with sys.replace(max_contacts={2 * s.max_contacts}), or look for "
        "geoms that overlap by mistake."
    )


def check_overflow(s: Structure, state: State) -> None:
    """Raise if a state, or any state of a batch, has overflowed. A traced state just stays NaN."""
    flags: Any = state.flags
    if not overflow_is_fatal(s) or is_tracer(flags) or not np.count_nonzero(np.asarray(flags)):
        return
    if np.any(np.asarray(flags) & OVERFLOWED == OVERFLOWED):
        raise ContactOverflowError(overflow_message(s))
