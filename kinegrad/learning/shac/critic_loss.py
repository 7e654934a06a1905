"""The critic's loss in SHAC (Xu et al. 2022): regression on TD(λ) targets.

The target of each step is its λ-return within the window (Sutton and Barto 2018, chapter 12),

    G_t = r_t + gamma [ lambda G_{t+1} + (1 - lambda) V(s_{t+1}) ],

and G_t = r_t + gamma V(s_{t+1}) at the last step of a window or of an episode. The loss is

    L = mean Huber( v(s_t) - (G_t - mu) / sigma ),

where v is the network's output, mu and sigma are the targets' running mean and standard deviation,
and V = mu + sigma v. The paper has a squared error, does not normalise the targets, and takes V
from a target network. There is none here: V is the critic as it was before this update.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kinegrad.learning.policy.networks import Network
from kinegrad.learning.shac.rollout import ShortRollout

_SPAN = 0.2  # [s] that 1 / (1 - lambda) steps cover
_SPAN_STEPS = (10, 20)  # the fewest and the most


def critic_loss(params: Any, network: Network, inputs: Array, normalized_targets: Array) -> Array:
    """L, for normalised observations (..., inputs) and their targets (...)."""
    predictions = network.apply(params, inputs.reshape(-1, inputs.shape[-1]))
    return jnp.mean(optax.huber_loss(predictions[:, 0], normalized_targets.ravel()))


def td_lambda_targets(rollout: ShortRollout, discount: Any, dt: float) -> Array:
    """G (steps, environments), from the shaped rewards. dt [s]: between actions.

    Its lambda is not the actor's, which is the option `trace`.
    """
    trace = 1 - 1 / float(np.clip(_SPAN / dt, *_SPAN_STEPS))

    def step_back(next_return: Array, inputs: Any) -> tuple[Array, Array]:
        reward, done, next_value = inputs
        mixture = trace * next_return + (1 - trace) * next_value
        target = reward + discount * jnp.where(done, next_value, mixture)
        return target, target

    values = rollout.next_value
    steps = (rollout.shaped_reward.astype(values.dtype), rollout.done, values)
    return jax.lax.scan(step_back, values[-1], steps, reverse=True)[1]
