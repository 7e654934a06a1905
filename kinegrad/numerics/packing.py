"""Argument packing: a pytree's small arrays, joined into one buffer for each dtype.

A system, its costs and a plan hold over a hundred arrays. Passing them through `jit` one by one
takes far longer than an iteration on a small robot.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kinegrad.compiler.executables import stored_jit
from kinegrad.numerics.jax_shims import is_tracer

T = TypeVar("T")
_Spec = tuple[tuple[int, ...], Any]  # shape and dtype

_MAX_JOINED_SIZE = 2048  # elements; copying a larger array costs as much as passing it


@dataclass(frozen=True, eq=False)
class _BundleLayout:
    """Where each leaf lies. Equal layouts are one object, so `jit` compares them by identity."""

    tree: Any
    specs: tuple[_Spec, ...]
    groups: tuple[tuple[int, ...], ...]  # the leaves in each buffer
    max_size: int | None

    def __reduce__(self) -> Any:
        return _layout, (self.tree, self.specs, self.max_size)


@functools.lru_cache(1024)
def _layout(tree: Any, specs: tuple[_Spec, ...], max_size: int | None) -> _BundleLayout:
    groups: dict[Any, list[int]] = {}
    for k, (shape, dtype) in enumerate(specs):
        is_small = max_size is None or math.prod(shape) <= max_size
        is_joined = is_small and isinstance(dtype, np.dtype)  # a random key has no NumPy dtype
        groups.setdefault(dtype.name if is_joined else k, []).append(k)
    return _BundleLayout(tree, specs, tuple(map(tuple, groups.values())), max_size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Bundle(Generic[T]):
    """A pytree of type T, packed into a few buffers by `bundle`."""

    layout: _BundleLayout = field(metadata={"static": True})
    buffers: tuple[Any, ...]

    def open(self) -> T:
        """The pytree. Call this while tracing, where it costs next to nothing."""
        specs, leaves = self.layout.specs, dict[int, Any]()
        for group, buffer in zip(self.layout.groups, self.buffers, strict=True):
            sizes = [math.prod(specs[k][0]) for k in group]
            pieces = jax.lax.split(buffer, sizes) if len(group) > 1 else [buffer]
            leaves |= {k: x.reshape(specs[k][0]) for k, x in zip(group, pieces, strict=True)}
        pytree: T = self.layout.tree.unflatten(leaves[k] for k in range(len(specs)))
        return pytree

    def leaf(self, index: int) -> jax.Array:
        """One leaf, by its place among those of the pytree. Call this while tracing."""
        specs, groups = self.layout.specs, self.layout.groups
        group, buffer = next(g for g in zip(groups, self.buffers, strict=True) if index in g[0])
        start, shape = sum(math.prod(specs[k][0]) for k in group if k < index), specs[index][0]
        return jax.lax.slice_in_dim(buffer.ravel(), start, start + math.prod(shape)).reshape(shape)

    @functools.cached_property
    def contents(self) -> T:
        """The pytree, outside any trace."""
        pytree: T = _open(self, optimize=False)
        return pytree


@stored_jit
def _open(packed: Bundle[Any]) -> Any:
    return packed.open()


def bundle(pytree: T, max_size: int | None = _MAX_JOINED_SIZE) -> Bundle[T]:
    """Pack `pytree`, while tracing or on the host. Python numbers take JAX's default types.

    max_size: an array with more elements keeps a buffer to itself. None joins all of them.
    """
    leaves, tree = jax.tree.flatten(pytree)
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in leaves]
    canonical = functools.partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    layout = _layout(tree, tuple((x.shape, canonical(x.dtype)) for x in arrays), max_size)
    traced = any(map(is_tracer, arrays))

    def join(group: tuple[int, ...]) -> Any:
        dtype = layout.specs[group[0]][1]
        if len(group) == 1:
            leaf = arrays[group[0]]
            return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf.astype(dtype))
        if traced:
            return jnp.concatenate([jnp.ravel(arrays[k]) for k in group], dtype=dtype)
        return jax.device_put(np.concatenate([np.asarray(arrays[k], dtype).ravel() for k in group]))

    return Bundle(layout, tuple(map(join, layout.groups)))
