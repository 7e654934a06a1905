"""The clock that a robot's feet swing to."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.legged.biped_stance import BipedStance
from kinegrad.dynamics.legged.legs import Legs

_RAMP = 0.05  # of a swing
# When the front left, front right, hind left and hind right foot lift off; the duty factor; and the
# frequency. A bound is quick, since the body pitches while only one end stands.
_GAITS = {
    "trot": ((0.0, 0.5, 0.5, 0.0), 0.5, 0.38),
    "walk": ((0.25, 0.75, 0.0, 0.5), 0.7, 0.38),
    "pace": ((0.0, 0.5, 0.0, 0.5), 0.6, 0.38),
    "bound": ((0.0, 0.0, 0.5, 0.5), 0.5, 0.57),
}
_QUADRUPED_LIFT = 0.2  # of a leg's length
_BIPED_LIFT = 0.06  # of the height of the centre of mass
_BIPED_DUTY = 0.6
_STEP_TIME = 1.15  # an error of the capture point grows by the exponential of this in each step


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


def natural_gait(legs: Legs, name: str | None = None) -> Gait:
    """The gait of this name, at the pace that suits the size of these `standing_legs`."""
    if isinstance(legs, BipedStance):
        if name not in (None, "walk"):
            raise checks.unknown_name("gait on two legs", name, ["walk"])
        frequency = 0.5 / (_STEP_TIME * legs.pendulum_time)
        return Gait(0.5 * (legs.side > 0), frequency, _BIPED_DUTY, _BIPED_LIFT * legs.com[2])
    if name is not None and name not in _GAITS:
        raise checks.unknown_name("gait on four legs", name, _GAITS)
    phases, duty, frequency = _GAITS[name or "trot"]
    corners, lift = 2 * (legs.end < 0) + (legs.side < 0), _QUADRUPED_LIFT * legs.length
    return Gait(np.array(phases)[corners], frequency / legs.time_scale, duty, lift)
