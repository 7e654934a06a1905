"""Argument packing: a pytree's small arrays, joined into one buffer for each dtype.

A system, its costs and a plan hold over a hundred arrays. Passing them through `jit` one by one
takes far longer than an iteration on a small robot.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container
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

    @functools.cached_property
    def places(self) -> list[tuple[int, int, slice | None, tuple[int, ...], Any]]:
        """For each leaf: its index, its buffer, its part of that if shared, its shape and dtype."""
        places = {}
        for buffer, group in enumerate(self.groups):
            end = 0
            for k in group:
                start, end = end, end + math.prod(self.specs[k][0])
                places[k] = k, buffer, slice(start, end) if len(group) > 1 else None, *self.specs[k]
        return [places[k] for k in range(len(self.specs))]

    @functools.cached_property
    def joined(self) -> list[tuple[int, Any] | None]:
        """The size and dtype of each buffer that several leaves share."""
        sizes = [sum(math.prod(self.specs[k][0]) for k in group) for group in self.groups]
        pairs = zip(sizes, self.groups, strict=True)
        return [(size, self.specs[ks[0]][1]) if len(ks) > 1 else None for size, ks in pairs]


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

    def on_host(self) -> T:
        """The pytree, as NumPy views of the buffers. It compiles nothing."""
        buffers = [*map(np.asarray, self.buffers)]
        leaves = (
            buffers[k][part].reshape(shape) if part else buffers[k]
            for _, k, part, shape, _ in self.layout.places
        )
        pytree: T = self.layout.tree.unflatten(leaves)
        return pytree

    def refilled(self, pytree: T, scalars: Container[int] = ()) -> Bundle[T] | None:
        """`pytree` in this layout, or None if it does not fit. Its buffers stay on the host.

        scalars: the places of the leaves that may be scalars, which are then broadcast.
        """
        (leaves, tree), layout = jax.tree.flatten(pytree), self.layout
        if tree != layout.tree:
            return None
        buffers: list[Any] = [size and np.empty(*size) for size in layout.joined]
        for leaf, (index, k, part, shape, dtype) in zip(leaves, layout.places, strict=True):
            array = np.asarray(leaf) if part else _as_array(leaf)
            if array.shape != shape and (array.shape or index not in scalars):
                return None
            if array.dtype != dtype and _canonical(array.dtype) != dtype:
                return None
            if part:
                buffers[k][part] = array.ravel()
            elif isinstance(array, jax.Array) and array.shape == shape:
                buffers[k] = array
            else:
                buffers[k] = np.full(shape, array, dtype)
        return Bundle(layout, tuple(buffers))

    @functools.cached_property
    def contents(self) -> T:
        """The pytree, outside any trace."""
        pytree: T = _open(self)
        return pytree


def _as_array(x: Any) -> Any:
    return x if type(x) is np.ndarray or isinstance(x, jax.Array) else np.asarray(x)


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


@stored_jit
def _open(packed: Bundle[Any]) -> Any:
    return packed.open()


def bundle(pytree: T, max_size: int | None = _MAX_JOINED_SIZE) -> Bundle[T]:
    """Pack `pytree`, while tracing or on the host. Python numbers take JAX's default types.

    max_size: an array with more elements keeps a buffer to itself. None joins all of them.
    """
    leaves, tree = jax.tree.flatten(pytree)
    arrays = [*map(_as_array, leaves)]
    layout = _layout(tree, tuple((x.shape, _canonical(x.dtype)) for x in arrays), max_size)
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
