"""The *key* of a contact point: a short row of integers from which derivatives rebuild it.

A key is the point's feature, as its collider defines that, with the number of the geom pair packed
into the first entry, above the feature's code. That entry is -1 in an empty slot. Filled slots come
first.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import unread
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import put, take
from kinegrad.numerics.jax_shims import is_parallel, while_loop

_CODE_BITS = 3
_FEW_SLOTS = 16


def is_filled(keys: Array) -> Array:
    return keys[..., 0] >= 0


def _reads_all(slots: int) -> bool:
    return is_parallel() or slots <= _FEW_SLOTS


def blank(slots: int, width: int) -> Array:
    """Slots to be filled in order. A native kernel does not clear them, so `end` must follow."""
    empty = jnp.full((slots, width), -1, jnp.int32)
    return empty if _reads_all(slots) else unread(empty)


def end(keys: Array, filled: Array) -> Array:
    """Mark the first empty slot, after which `count` is right. Later ones may hold anything."""
    return keys.at[filled, 0].set(-1, mode="drop", wrap_negative_indices=False)


def cleared(keys: Array) -> Array:
    """Keys that have an `end`, with all their empty slots marked."""
    if _reads_all(len(keys)):
        return keys
    empty = jnp.full_like(keys, -1)
    return loops.for_range(0, count(keys), lambda k, out: put(out, k, take(keys, k)), empty)


def count(keys: Array) -> Array:
    """The number of filled slots. A native kernel reads no further than the first empty one."""
    if _reads_all(len(keys)):
        return jnp.sum(is_filled(keys), dtype=jnp.int32)
    filled: Array = while_loop(
        lambda n: (n < len(keys)) & is_filled(take(keys, n)), lambda n: n + 1, jnp.int32(0)
    )
    return filled


def join(pair: Array, features: Array, width: int) -> Array:
    """The keys (n, width) of these features of the geom pair with this number."""
    joined = features.astype(jnp.int32) + (pair << _CODE_BITS) * (np.arange(features.shape[1]) == 0)
    return jnp.pad(joined, ((0, 0), (0, width - features.shape[1])), constant_values=-1)


def split(key: Array) -> tuple[Array, Array]:
    """The number of the geom pair, and the feature."""
    return key[0] >> _CODE_BITS, key.at[0].set(key[0] & ((1 << _CODE_BITS) - 1))
