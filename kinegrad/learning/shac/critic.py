"""The critic: a value network, and the minibatch steps that fit it to `critic_loss.py`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.learning import adam
from kinegrad.learning.adam import AdamState
from kinegrad.learning.collectives import AXIS
from kinegrad.learning.methods import Settings
from kinegrad.learning.policy.networks import MLP
from kinegrad.learning.policy.normalizer import RunningNormalizer
from kinegrad.learning.shac.critic_loss import critic_loss

_MAX_MINIBATCHES = 4  # in one pass over the window
_MIN_NORMALIZER_RATE = 0.02  # the least weight of one window in the targets' moments


class Critic(NamedTuple):
    """Checkpoints store the fields under these names."""

    weights: AdamState
    targets: RunningNormalizer  # the network predicts targets that this has normalised


def _network(settings: Settings) -> MLP:
    return MLP(settings["critic_hidden"], 1)


def init(settings: Settings, key: Array, example_input: Array) -> Critic:
    params = _network(settings).init(key, example_input)
    return Critic(adam.init(params, settings["optimizer"]), RunningNormalizer.identity())


def value(settings: Settings, critic: Critic, inputs: Array) -> Array:
    """V (...), in units of the reward, for normalised observations (..., inputs)."""
    normalized: Any = _network(settings).apply(critic.weights.params, inputs)
    return jnp.asarray(critic.targets.mean + critic.targets.std * normalized[..., 0])


def fit(
    settings: Settings,
    critic: Critic,
    inputs: Array,
    targets: Array,
    updates: Array,
    decay: Array,
) -> Critic:
    """The critic after `critic_steps` steps of Adam.

    inputs, targets: the rollout's observations, normalised, and their `td_lambda_targets`.
    updates: so far. decay: of the learning rate.
    """
    rate = jnp.maximum(1 / (updates + 1), _MIN_NORMALIZER_RATE)
    normalizer = critic.targets.update(targets, rate)
    most = min(_MAX_MINIBATCHES, settings["critic_steps"])
    count = next(n for n in range(most, 0, -1) if len(inputs) % n == 0)
    # A minibatch holds one step in `count` of all environments, whatever the number of devices.
    data = [x.reshape(-1, count, *x.shape[1:]) for x in (inputs, normalizer.normalize(targets))]

    def step(k: Array, weights: AdamState) -> AdamState:
        minibatch = (x[:, k % count] for x in data)
        gradient = jax.grad(critic_loss)(weights.params, _network(settings), *minibatch)
        learning_rate = decay * settings["critic_learning_rate"]
        return adam.step(weights, jax.lax.pmean(gradient, AXIS), learning_rate)

    weights = jax.lax.fori_loop(0, settings["critic_steps"], step, critic.weights)
    return Critic(weights, normalizer)
