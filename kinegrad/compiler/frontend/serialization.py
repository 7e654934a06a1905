"""Serialise XLA executables, and read the constants that they embed."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable


def hoisted_constants(lowered: Any) -> list[np.ndarray]:
    """The large constants that JAX 0.12 keeps out of a module's text, and in its executable."""

    def to_numpy(x: Any) -> np.ndarray:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(x) if is_key else x)

    return [to_numpy(x) for x in lowered._lowering.const_args]


def dump_executable(compiled: Any) -> bytes:
    return bytes(serialize_executable.serialize(compiled)[0])


def load_executable(stored: bytes, in_tree: Any, out_tree: Any, device: Any) -> Any:
    """The compiled function again, from the bytes that `dump_executable` gave."""
    return serialize_executable.deserialize_and_load(
        stored, in_tree, out_tree, execution_devices=[device]
    )


@functools.cache
def load_lapack() -> None:
    """JAX looks up LAPACK's routines when it first lowers a call to one, and crashes without."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))
