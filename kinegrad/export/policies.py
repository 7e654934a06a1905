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


def interface(policy: Policy) -> LibraryInterface:
    """It remembers its last good action, which is at first the middle of the bounds."""
    read = len(policy.normalizer.mean)

    def act(last: Array, obs: Array) -> tuple[Any, ...]:
        action = as_doubles(in_present_precision(policy)(obs))
        is_valid = jnp.isfinite(obs[:read]).all() & jnp.isfinite(action).all()
        action = jnp.where(is_valid, action, last)
        return action, action, jnp.where(is_valid, 0, Health.BAD_MEASUREMENT.value).astype("i4")

    last = Channel(np.asarray(policy.bounds, float).mean(0))
    return LibraryInterface({"act": CFunction(act, [policy.observation_size], [last])})
