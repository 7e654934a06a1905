"""C passes doubles and clocks need them, while the rest runs in the precision that Python does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from kinegrad.numerics.precision import full_precision


def in_present_precision(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for a trace with x64 on, which then traces it as it would be traced now."""
    x64 = jax.config.read("jax_enable_x64")

    def rounded(x: Any) -> Any:
        return x.astype(jnp.float32) if not x64 and x.dtype == jnp.float64 else x

    def call(*args: Any) -> Any:
        args = jax.tree.map(rounded, args)
        with jax.enable_x64(x64):
            return full_precision(fn)(*args)

    return call


def as_doubles(x: Any) -> jax.Array:
    return jnp.ravel(x).astype(jnp.float64)
