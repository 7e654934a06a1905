"""The actor: a Gaussian policy whose mean is a network of the normalised observation.

Its parameters are a dictionary. "network" holds the network's, and "noise" (actions,) holds the
logarithm of a learned factor on the standard deviation. Checkpoints store them under these keys.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.learning import adam
from kinegrad.learning.adam import AdamState
from kinegrad.learning.methods import Settings
from kinegrad.learning.policy.networks import Network


def init(
    settings: Settings, network: Network, key: Array, example_input: Array, action_size: int
) -> AdamState:
    log_std = jnp.zeros(action_size, "f4")
    params = {"network": network.init(key, example_input), "noise": log_std}
    return adam.init(params, settings["optimizer"])


def mean_actions(network: Network, network_params: Any, inputs: Array) -> Array:
    """The raw actions without noise, for a batch of normalised observations."""
    return jnp.asarray(jax.vmap(network.apply, (None, 0))(network_params, inputs), jnp.float32)


def noise_std(settings: Settings, params: Any, decay: Array) -> Array:
    """(actions,). It is learned if there is an entropy bonus, and otherwise falls by `decay`."""
    std: Array = settings["noise"] * jnp.exp(params["noise"])
    return std * (1.0 if settings["entropy"] else decay)


def exploration_noise(horizon: int, std: Array, keys: Array, updates: Array) -> Array:
    """(steps, environments, actions), for the window after this many `updates`.

    Each environment draws from its own entry of `keys`, so the number of devices does not matter.
    """

    def sample(key: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key), updates)
        return jax.random.normal(key, (horizon, len(std)), "f4")

    noise: Array = jax.vmap(sample, out_axes=1)(keys) * std
    return noise


def step(
    settings: Settings, state: AdamState, gradient: Any, remaining: Array, decay: Array
) -> AdamState:
    """One step of the optimiser. A learned noise stays under `decay` times the first."""
    state = adam.step(state, gradient, remaining * settings["learning_rate"])
    if not settings["entropy"]:
        return state
    log_std = jnp.minimum(state.params["noise"], jnp.log(decay))
    return state._replace(params=state.params | {"noise": log_std})
