"""Small array helpers that trace quickly. Indices are NumPy arrays, known when tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import kernel
from kinegrad.numerics.precision import full_precision

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_MAX_UNROLLED_ROWS = 28


def jit(fn: F) -> F:
    """`jax.jit` at full precision. Inside a kernel, its use is that `fn` is traced only once."""
    return cast(F, jax.jit(full_precision(fn)))


def rows(x: Array, index: Any) -> Array:
    """`x[index]` for a constant index, as a single equation of the jaxpr."""
    index = np.asarray(index, np.int32)
    if index.size == 0:
        return jnp.zeros(index.shape + x.shape[1:], x.dtype)
    if index.ndim == 1 and np.all(np.diff(index) == 1):
        is_whole = len(index) == len(x)
        return x if is_whole else lax.slice_in_dim(x, int(index[0]), int(index[-1]) + 1)
    dims = lax.GatherDimensionNumbers(tuple(range(index.ndim, index.ndim + x.ndim - 1)), (0,), (0,))
    return lax.gather(x, index[..., None], dims, (1, *x.shape[1:]), mode="promise_in_bounds")


def take(x: Any, index: Array) -> Array:
    """`x[index]` for an index that is known only at run time. One out of range is clamped."""
    x = jnp.asarray(x)  # `dynamic_index_in_dim` is a `jit`, which is slow to trace for each shape
    starts: Any = [index, *[np.zeros((), jnp.result_type(index))] * (x.ndim - 1)]
    row = lax.dynamic_slice(x, starts, (1, *x.shape[1:]), allow_negative_indices=False)
    return lax.squeeze(row, (0,))


def put(x: Array, index: Array, row: Array) -> Array:
    """`x.at[index].set(row)` for such an index. A loop that carries `x` updates it in place."""
    updated: Array = lax.dynamic_update_index_in_dim(x, row, index, 0, allow_negative_indices=False)
    return updated


def add_at(x: Array, index: Array, row: Array) -> Array:
    return put(x, index, take(x, index) + row)


def map_leading(fn: Callable[..., T], *args: Any) -> T:
    """`jax.vmap(fn)(*args)`, as a loop in a native kernel. Its derivatives are loops too."""
    return jax.vmap(kernel(fn))(*args)


def map_if_many(fn: Callable[..., T], *args: Array) -> T:
    """`fn(*args)`, for a function that broadcasts over leading axes. Many rows become a loop."""
    return map_leading(fn, *args) if len(args[0]) > _MAX_UNROLLED_ROWS else fn(*args)


def pick(condition: Any, if_true: T, if_false: T) -> T:
    """`jnp.where`, for each leaf of two pytrees."""
    selected: T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return selected


def assemble(count: int, default: Any, *parts: tuple[np.ndarray, Array]) -> Array:
    """An array of `count` rows, from `parts` that are each (row indices, rows).

    Every other row is `default`. This is a scatter written as a gather, which kernels fold away.
    """
    filler = jnp.asarray(default, float)[None]
    nonempty = [
        (np.ravel(index), x.reshape(np.size(index), *filler.shape[1:]))
        for index, x in parts
        if np.size(index)
    ]
    indices = np.concatenate([np.zeros(0, int), *(index for index, _ in nonempty)])
    source = np.full(count, len(indices))
    source[indices] = np.arange(len(indices))
    return rows(jnp.concatenate([*(x for _, x in nonempty), filler]), source)


def by_group(kinds: np.ndarray, evaluate: Callable[[int, np.ndarray], T], row_like: Any) -> T:
    """One row for each entry of `kinds` (n,), from one call `evaluate(kind, indices)` per kind.

    row_like: a pytree with the shapes of one row, which also give those of an empty result.
    """
    groups = {kind: np.flatnonzero(kinds == kind) for kind in np.unique(kinds).tolist()}
    results = [evaluate(kind, indices) for kind, indices in groups.items()]

    def merge(row: Any, *parts: Array) -> Array:
        return assemble(len(kinds), row, *zip(groups.values(), parts, strict=True))

    merged: T = results[0] if len(results) == 1 else jax.tree.map(merge, row_like, *results)
    return merged


def columns(x: Array) -> tuple[Array, ...]:
    """The slices of `x` along its last axis."""
    return jnp.unstack(x, axis=-1)


def cat(*parts: Any) -> Array:
    """Concatenate along the last axis."""
    return jnp.concatenate(parts, -1)


def halves(x: Array) -> list[Array]:
    """The two three-vectors of a six-vector."""
    return list(lax.split(x, (3, 3), x.ndim - 1))


def clamp(x: Array, low: Any, high: Any) -> Array:
    """`jnp.clip`, but with the derivative 1 on the bounds, where optimal controls often lie."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def clamp_where(limited: np.ndarray, x: Array, ranges: Array) -> Array:
    """Clamp the entries of `x` (n,) that are `limited` to their `ranges` (n, 2)."""
    return jnp.where(limited, clamp(x, *ranges.T), x) if limited.any() else x
