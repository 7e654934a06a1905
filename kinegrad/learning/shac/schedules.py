"""What changes over a run by plan: it warms up, holds its learning rate, and then cools down."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.envs import Env

_FINAL_DECAY = 0.25  # of the noise, the entropy bonus and the critic's learning rate
_LOOKAHEAD = 2.0  # [s] that 1 / (1 - discount) steps span after the warm-up
_FEWEST_STEPS, _MOST_STEPS = 100, 250  # of that lookahead


class Phases(NamedTuple):
    """Counts of updates. A compiled update takes them as data, so a run can change its plan."""

    warm: Any  # the warm-up is over
    cooling: Any  # the learning rate starts to fall
    end: Any

    def warmth(self, updates: Array) -> Array:
        """The share of the warm-up that is done."""
        return jnp.minimum(updates / jnp.maximum(self.warm, 1), 1).astype(jnp.float32)

    def remaining(self, updates: Array) -> Array:
        """The factor on the actor's learning rate, which falls linearly from 1 to 0."""
        share = (self.end - updates) / jnp.maximum(self.end - self.cooling, 1)
        return jnp.clip(share, 0, 1).astype(jnp.float32)

    def decay(self, updates: Array) -> Array:
        """A factor that falls with `remaining`, to a quarter."""
        return _FINAL_DECAY + (1 - _FINAL_DECAY) * self.remaining(updates)


def discount(env: Env, warmth: Array) -> Array:
    """It starts at 0.99, which the critic learns quickly, and grows where steps are brief.

    It looks no further than half an episode. Beyond that a value rests mostly on the critic's own
    guesses at the episodes' ends, and the actor would climb those.
    """
    growth = float(np.clip(_LOOKAHEAD / env.dt, _FEWEST_STEPS, _MOST_STEPS)) / _FEWEST_STEPS
    return 1 - 1 / jnp.minimum(_FEWEST_STEPS * growth**warmth, max(env.episode_length / 2, 10))
