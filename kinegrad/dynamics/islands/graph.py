"""The islands of the contact graph, and an order of their blocks that keeps the factor sparse.

A breadth-first search ranks the blocks, one island after another. Eliminating them from the last
rank to the first is the reverse Cuthill-McKee order, without its sorting by degree. A stack of
boxes then has no fill-in, and nor has a tray that carries many.

A *pair* is a run of consecutive slots with the same two bodies.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kinegrad.compiler.api import unread
from kinegrad.dynamics.islands.blocks import BlockLayout
from kinegrad.numerics.arrays import put, take
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.loops import for_range

_NONE = -1
_MIN_LENGTH = 40  # lists are padded to this, since a kernel updates only long arrays in place


class IslandSpan(NamedTuple):
    """The ranks and the pairs of one island, or of consecutive ones."""

    start: Array
    end: Array
    first_pair: Array
    end_pair: Array


class Islands(NamedTuple):
    number: Array
    starts: Array  # [island]: its first rank and its first pair. One more row ends the last island
    rank: Array  # [block]
    order: Array  # [rank]: the block
    reach: Array  # [rank]: one more than the highest rank that it is coupled to
    offset: Array  # [rank]: the sum of `reach - rank - 1` over the lower ranks
    pairs: Array  # (n, 2): each one's first slot, and one more than its last

    def span(self, first: Any, end: Any) -> IslandSpan:
        (start, first_pair), (stop, end_pair) = take(self.starts, first), take(self.starts, end)
        return IslandSpan(start, stop, first_pair, end_pair)


def _list(length: int, *row: int, fill: int = 0) -> Array:
    return jnp.full((max(length, _MIN_LENGTH), *row), fill, jnp.int32)


def _adjacency(layout: BlockLayout, bodies: Array, filled: Array) -> tuple[Array, Array]:
    """A linked list of edges for each head. Edge `2 * slot + side` is of the pair at that slot.

    Returns each head's first edge, and for each edge the next, the other head and the pair's end.
    """

    def visit(k: Array, carry: Any) -> Any:
        slot = filled - 1 - k
        own = take(bodies, slot)

        def link() -> Any:
            first_edge, edges, end = carry
            heads = [take(layout.body_head, body) for body in own]
            for side in (0, 1):
                entry = jnp.stack([take(first_edge, heads[side]), heads[1 - side], end])
                edges = put(edges, 2 * slot + side, entry)
                first_edge = put(first_edge, heads[side], 2 * slot + side)
            return first_edge, edges, slot

        return lax.cond((slot == 0) | jnp.any(take(bodies, slot - 1) != own), link, lambda: carry)

    start = _list(layout.fixed + 1, fill=_NONE), unread(_list(2 * len(bodies), 3)), filled
    first_edge, edges, _ = for_range(0, filled, visit, start)
    return first_edge, edges


class _Queue(NamedTuple):
    rank: Array
    order: Array
    length: Array

    def with_mechanism(self, layout: BlockLayout, head: Array, is_new: Array) -> _Queue:
        def push(k: Array, queue: _Queue) -> _Queue:
            rank, order, length = queue
            return _Queue(put(rank, head + k, length), put(order, length, head + k), length + 1)

        return for_range(0, jnp.where(is_new, take(layout.length, head), 0), push, self)


def find_islands(layout: BlockLayout, bodies: Array, filled: Array) -> Islands:
    """bodies: (slots, 2), of the contacts. The second of each must be one that moves."""
    (first_edge, edges), fixed = _adjacency(layout, bodies, filled), layout.fixed

    def follow_edge(is_head: Array, carry: Any) -> Any:
        edge, queue, reach, pairs, listed = carry
        next_edge, other, end = take(edges, edge)
        queue = queue.with_mechanism(layout, other, take(queue.rank, other) == _NONE)
        other_end = take(queue.rank, other) + take(layout.length, other)
        reach = jnp.where(other == fixed, reach, jnp.maximum(reach, other_end))
        is_listed = is_head & (edge & 1 == 1)  # so that each pair is listed once
        entry = jnp.stack([edge >> 1, end])
        pairs = put(pairs, listed, entry)
        return next_edge, queue, reach, pairs, listed + is_listed

    def visit(rank: Array, carry: Any) -> Any:
        number, starts, queue, reaches, offsets, pairs, listed, root = carry
        is_new = rank == queue.length
        root = while_loop(lambda k: is_new & (take(queue.rank, k) != _NONE), lambda k: k + 1, root)
        queue = queue.with_mechanism(layout, root, is_new)
        number += is_new

        block = take(queue.order, rank)
        head = take(layout.head, block)
        own_end = rank + head - block + take(layout.length, head)
        _, queue, reach, pairs, listed = while_loop(
            lambda carry: carry[0] != _NONE,
            lambda carry: follow_edge(block == head, carry),
            (take(first_edge, head), queue, own_end, pairs, listed),
        )
        starts = put(starts, number, jnp.stack([rank + 1, listed]))
        offsets = put(offsets, rank + 1, take(offsets, rank) + reach - rank - 1)
        return number, starts, queue, put(reaches, rank, reach), offsets, pairs, listed, root

    zero, ranks = jnp.int32(0), _list(fixed + 1)
    queue = _Queue(_list(fixed + 1, fill=_NONE).at[fixed].set(fixed), ranks + fixed, zero)
    pairs = unread(_list(len(bodies) + 1, 2))
    start = zero, _list(fixed + 1, 2), queue, ranks, ranks, pairs, zero, zero
    number, starts, queue, reaches, offsets, pairs, _, _ = for_range(0, fixed, visit, start)
    return Islands(number, starts, queue.rank, queue.order, reaches, offsets, pairs)
