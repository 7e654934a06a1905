"""The command that a robot follows, and the clock that its feet swing to."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.costs.references import target_at

_RAMP = 0.05  # of a swing


class Command(NamedTuple):
    """Each is an array or a reference trajectory."""

    velocity: Any  # (2,) [m/s]: forward and to the left
    turn: Any  # () [rad/s]: to the left

    def at(self, time: Array) -> tuple[Array, Array]:
        velocity = target_at(self.velocity, time)
        if not jnp.ndim(velocity):  # a reference for the forward speed alone
            velocity = velocity * np.array([1.0, 0.0])
        return velocity, target_at(self.turn, time)


class Gait(NamedTuple):
    phases: Any  # (n,): when each foot lifts off, as a share of the cycle that starts at time 0
    frequency: Any  # () [Hz]
    duty: Any  # (): the share of a cycle for which a foot stands
    lift: Any  # () [m]

    def progress(self, time: Array) -> tuple[Array, Array]:
        """(n,) each: the share of its swing, and then of its stance, that each foot has done."""
        cycles = self.frequency * time - self.phases
        phase, swing = cycles - jnp.floor(cycles), 1 - self.duty
        return jnp.minimum(phase / swing, 1.0), jnp.maximum(phase - swing, 0.0) / self.duty

    def rise(self, time: Array) -> Array:
        """(n,) [m]: each foot's height. It swings along half a sine."""
        swing, _ = self.progress(time)
        rise: Array = self.lift * jnp.where(swing < 1, jnp.sin(np.pi * swing), 0.0)
        return rise

    def relief(self, time: Array) -> Array:
        """(n,): 0 for a foot that stands and 1 for one that swings, with short ramps between."""
        swing, _ = self.progress(time)
        return jnp.minimum(jnp.minimum(swing, 1 - swing) / _RAMP, 1.0)

    def lead(self, time: Array) -> Array:
        """(n,) [s]: how far each foot is ahead of its place under the body, per unit of speed.

        A foot lands as far ahead as it lifts off behind (Raibert 1986, "Legged Robots That
        Balance"), and leaves and meets the ground at rest.
        """
        swing, stance = self.progress(time)
        travelled = swing * (1 - self.duty) + stance * self.duty
        lead: Array = (swing**2 * (3 - 2 * swing) - travelled - self.duty / 2) / self.frequency
        return lead
