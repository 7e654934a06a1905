"""Branches and loops that skip empty slots, and that reverse mode can differentiate.

In a native kernel, a loop over the first `count` rows is a `scan` of a `cond` over all rows, as
reverse mode cannot differentiate a `while_loop`. The compiler still ends such a loop at `count`.

On a GPU every trip of a loop is dear, and work is cheap. So where `is_parallel()`, the same
functions handle all rows at once. Each row is then a kernel, which is differentiated before it is
vectorised, so that whatever an empty row computes stays out of the derivatives too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import kernel, unread
from kinegrad.numerics.arrays import put, take
from kinegrad.numerics.jax_shims import is_parallel

__all__ = [
    "append",
    "each",
    "fold",
    "for_range",
    "is_parallel",
    "map_rows",
    "only_if",
    "revise",
    "which",
    "zeros",
]

T = TypeVar("T")


def zeros(like: T) -> T:
    filled: T = jax.tree.map(jnp.zeros_like, like)
    return filled


def _row_numbers(rows: Any) -> np.ndarray:
    return np.arange(len(jax.tree.leaves(rows)[0]), dtype=np.int32)


def for_range(first: Any, end: Any, body: Callable[[Array, T], T], start: T) -> T:
    """`lax.fori_loop` with an int32 counter, for work that is sequential and not differentiated."""
    first, end = (np.int32(x) if isinstance(x, int) else x for x in (first, end))
    result: T = jax.lax.fori_loop(first, end, body, start)
    return result


def only_if(condition: Array, compute: Callable[..., T], *args: Any, otherwise: Any = unread) -> T:
    """`compute(*args)` if `condition` holds.

    If not, the result is `otherwise` applied to its shapes: by default, arrays that must not be
    read.
    """
    compute = jax.jit(compute)
    result: T = jax.lax.cond(
        condition, lambda: compute(*args), lambda: otherwise(jax.eval_shape(compute, *args))
    )
    return result


def map_rows(compute: Callable[..., T], *rows: Any) -> T:
    """Map `compute` over all rows."""
    if is_parallel():
        return jax.vmap(kernel(compute))(*rows)
    results: T = jax.lax.map(lambda row: compute(*row), rows)
    return results


def each(count: Array, compute: Callable[..., T], *rows: Any, otherwise: Any = unread) -> T:
    """Map `compute` over the first `count` rows. The others get `otherwise`, as in `only_if`."""

    def visit(number: Array, *row: Any) -> T:
        return only_if(number < count, compute, *row, otherwise=otherwise)

    return map_rows(visit, _row_numbers(rows), *rows)


def fold(count: Array, add: Callable[..., T], start: T, *rows: Any) -> T:
    """Fold `add(total, *row)` over the first `count` rows.

    `add` must only add to each array of `total` something that does not depend on `total`, by a
    logical or if the array is boolean.
    """
    if is_parallel():
        terms = each(count, lambda *row: add(zeros(start), *row), *rows, otherwise=zeros)
        total: T = jax.tree.map(_add_rows, start, terms)
        return total

    @jax.checkpoint  # so that reverse mode recomputes a slot, and stores nothing for it
    def visit(total: T, x: Any) -> tuple[T, None]:
        return jax.lax.cond(x[0] < count, lambda: add(total, *x[1]), lambda: total), None

    return jax.lax.scan(visit, start, (_row_numbers(rows), rows))[0]


def _add_rows(start: Array, terms: Array) -> Array:
    return start | terms.any(0) if terms.dtype == bool else start + terms.sum(0, terms.dtype)


def append(lists: T, length: Array, items: T, keep: Array) -> tuple[T, Array]:
    """Stream compaction: write the `items` to `keep` after the first `length` rows of `lists`.

    Returns the lists and their new length, which also counts the items that found no room.
    """

    def write(position: Array, array: Array, item: Array) -> Array:
        return array.at[position].set(item, mode="drop", wrap_negative_indices=False)

    if is_parallel():
        lengths = length + jnp.cumsum(keep, dtype=length.dtype)
        positions = jnp.where(keep, lengths - 1, len(jax.tree.leaves(lists)[0]))
        return jax.tree.map(functools.partial(write, positions), lists, items), lengths[-1]

    def visit(carry: tuple[T, Array], x: Any) -> tuple[tuple[T, Array], None]:
        (lists, length), (item, is_kept) = carry, x

        def push() -> tuple[T, Array]:
            return jax.tree.map(functools.partial(write, length), lists, item), length + 1

        return jax.lax.cond(is_kept, push, lambda: carry), None

    return jax.lax.scan(visit, (lists, length), (items, keep))[0]


def _row(rows: T, number: Array) -> T:
    row: T = jax.tree.map(lambda x: take(x, number), rows)
    return row


def revise(
    count: Array, compute: Callable[..., tuple[Array, Array]], table: Array, *rows: Any
) -> tuple[Array, Array]:
    """Replace each of the first `count` rows of `table`, in place. This is not differentiable.

    `compute(old, *row)` gives the new row and a flag. The second result is whether any flag is set.
    """
    if is_parallel():
        table, flags = each(count, compute, table, *rows, otherwise=zeros)
        return table, flags.any()

    def visit(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        new, flag = compute(*_row((carry[0], *rows), number))
        return put(carry[0], number, new), carry[1] | flag

    revised: tuple[Array, Array] = jax.lax.fori_loop(np.int32(0), count, visit, (table, False))
    return revised


def which(count: Array, flags: Array) -> tuple[Array, Array]:
    """A list of the places of the nonzero `flags` among the first `count`, and its length."""
    numbers = _row_numbers(flags)
    start = unread(numbers), jnp.int32(0)
    if is_parallel():
        return append(*start, jnp.asarray(numbers), (flags != 0) & (numbers < count))

    def visit(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        places, length = carry
        places = places.at[length].set(number, mode="drop", wrap_negative_indices=False)
        return places, length + (take(flags, number) != 0)

    found: tuple[Array, Array] = jax.lax.fori_loop(np.int32(0), count, visit, start)
    return found
