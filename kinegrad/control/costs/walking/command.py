"""The command that a walking robot follows."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.costs.references import target_at


class Command(NamedTuple):
    """Each is an array or a reference trajectory."""

    velocity: Any  # (2,) [m/s]: forward and to the left
    turn: Any  # () [rad/s]: to the left

    def at(self, time: Array) -> tuple[Array, Array]:
        velocity = target_at(self.velocity, time)
        if not jnp.ndim(velocity):  # a reference for the forward speed alone
            velocity = velocity * np.array([1.0, 0.0])
        return velocity, target_at(self.turn, time)
