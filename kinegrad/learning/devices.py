"""Data parallelism: shard the environments among devices, which may belong to several processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kinegrad.errors import ArgumentError
from kinegrad.learning.collectives import AXIS
from kinegrad.numerics.jax_shims import process_allgather
from kinegrad.numerics.precision import full_precision

_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec(AXIS)


class DeviceMesh:
    """Places and updates a pair of pytrees: one replicated, and one sharded by environment."""

    def __init__(self, devices: Sequence[Any] | None, num_envs: int) -> None:
        if devices is None:
            devices = jax.devices()
            while jax.process_count() == 1 and num_envs % len(devices):
                devices = devices[:-1]
        elif not isinstance(devices, list | tuple) or not all(
            hasattr(d, "platform") for d in devices
        ):
            raise ArgumentError("devices must be a list, such as jax.devices().")
        if not devices or num_envs % len(devices):
            raise ArgumentError(
                f"{num_envs} environments do not divide among {len(devices)} devices."
            )
        self._mesh = Mesh(np.array(devices), (AXIS,))
        self._gather = jax.jit(lambda x: x, out_shardings=NamedSharding(self._mesh, _REPLICATED))

    def compile(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """`update(replicated, sharded, argument)` gives the next pair, and a replicated result."""
        mapped = jax.shard_map(
            update,
            mesh=self._mesh,
            in_specs=(_REPLICATED, _SHARDED, _REPLICATED),
            out_specs=(_REPLICATED, _SHARDED, _REPLICATED),
            check_vma=False,
        )
        return jax.jit(full_precision(mapped))

    def put(self, pair: Any) -> tuple[Any, ...]:
        """Place the pair on the devices. Every process must give the same unsharded arrays."""

        def place(tree: Any, spec: PartitionSpec) -> Any:
            sharding = NamedSharding(self._mesh, spec)
            return jax.tree.map(
                lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
            )

        return tuple(map(place, jax.device_get(pair), (_REPLICATED, _SHARDED)))

    def get(self, tree: Any) -> Any:
        """Gather `tree` into unsharded NumPy arrays. Every process must call this."""
        if not self._mesh.is_multi_process:
            return jax.device_get(tree)
        return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), self._gather(tree))

    def check_agreement(self, updates: int) -> None:
        """Raise unless every process starts from the same number of updates."""
        if self._mesh.is_multi_process:
            counts = process_allgather(np.int32(updates))
            if np.any(counts != updates):
                raise ArgumentError("The processes see different checkpoints. Share one folder.")

    def of_primary(self, value: float) -> float:
        """The first process's `value`, so that all decide alike whatever their rounding."""
        if self._mesh.is_multi_process:
            return float(process_allgather(np.float32(value))[0])
        return value

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that writes and prints."""
        return bool(self._mesh.devices.flat[0].process_index == jax.process_index())
