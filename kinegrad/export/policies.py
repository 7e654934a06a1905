"""A `Policy` as a C function."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.libraries.interface import CFunction, Channel, LibraryInterface
from kinegrad.control.mpc.closed_loop.health import Health
from kinegrad.export.precision import as_doubles, in_present_precision
from kinegrad.learning.policy.policies import Policy
from kinegrad.numerics.arrays import pick


def interface(policy: Policy) -> LibraryInterface:
    """It remembers its history, and its last good action, at first the middle of the bounds."""

    def act(last: tuple[Array, Array], obs: Array) -> tuple[Any, ...]:
        action, memory = map(as_doubles, in_present_precision(policy.step)(last[1], obs))
        is_valid = jnp.isfinite(obs[: policy.inputs]).all() & jnp.isfinite(action).all()
        last = pick(is_valid, (action, memory), last)
        return last, last[0], jnp.where(is_valid, 0, Health.BAD_MEASUREMENT.value).astype("i4")

    last = Channel((np.asarray(policy.bounds, float).mean(0), policy.init().astype(float)))
    return LibraryInterface({"act": CFunction(act, [policy.frame_size], [last])})
