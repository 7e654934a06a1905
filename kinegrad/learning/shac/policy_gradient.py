"""From the gradient of the actor's loss in each action to its gradient in the actor's parameters.

Each environment's gradient through the physics is computed separately, so that it can be clipped,
or dropped if it is not finite, before the sum. The paper clips only the sum. The terms that it
lacks are added unclipped: the likelihood-ratio gradient, an entropy bonus, and a barrier.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.learning.collectives import geometric_mean, global_sum
from kinegrad.learning.methods import Settings
from kinegrad.learning.policy.networks import Network
from kinegrad.learning.shac import actor, trust
from kinegrad.learning.shac.clipping import clip_factors, per_env_norms

# Beyond this raw action tanh has so little slope that the actor would not find its way back.
_BARRIER = 2.0
_BARRIER_STIFFNESS = 0.5  # in typical gradients of an action


class ActionSamples(NamedTuple):
    """The actions of one window. Its arrays, but for `std`, have the axes (steps, environments)."""

    inputs: Array  # the actor's, normalised
    raw_actions: Array  # u, with the noise
    noise: Array
    std: Array  # (actions,): of the noise
    gradients: Array  # ∂L/∂u, through the physics and the critic
    advantages: trust.Advantages | None  # if there is a critic


class PolicyGradient(NamedTuple):
    gradient: Any  # with the structure of the actor's parameters, in units of its typical size
    typical_norm: Array  # the geometric mean of the environments' norms, before clipping
    dropped: Array  # the number of environments whose gradient was not finite
    explained: Array  # as `trust.py` defines it
    likelihood_ratio: Array  # the weight of that gradient


def policy_gradient(
    settings: Settings, network: Network, params: Any, samples: ActionSamples, decay: Array
) -> PolicyGradient:
    """Σ_env Σ_t (∂u_t/∂θ)ᵀ ∂L/∂u_t for the parameters θ, over the environments of all devices.

    decay (): scales the entropy bonus.
    """

    def backpropagate(inputs: Array, cotangents: Array) -> Any:
        _, vjp = jax.vjp(lambda x: actor.mean_actions(network, x, inputs), params["network"])
        return vjp(cotangents)[0]

    norms = per_env_norms(jax.vmap(backpropagate, 1)(samples.inputs, samples.gradients))
    finite, factors = jnp.isfinite(norms), clip_factors(norms, settings["gradient_clip"])
    physics = jnp.where(finite[:, None], factors[:, None] * samples.gradients, 0)
    for_mean, for_log_std = physics, physics * samples.noise

    explained = weight = jnp.float32(0)
    if samples.advantages is not None:
        explained = trust.explained(physics, samples.std, samples.advantages)
        if (weight := settings["likelihood_ratio"]) is None:
            weight = trust.likelihood_ratio_weight(explained, samples.advantages, len(samples.std))
        scores = trust.likelihood_ratio_gradients(
            samples.advantages.values, samples.noise, samples.std
        )
        for_mean, for_log_std = for_mean + weight * scores[0], for_log_std + weight * scores[1]

    # H = Σ [log sigma + log(1 - tanh² u)] + constant estimates the entropy of a Gaussian that tanh
    # squashes, as in soft actor-critic (Haarnoja et al. 2018). The loss gets -temperature H.
    temperature = settings["entropy"] * decay * _typical_entry(physics)
    bonus = 2 * temperature * jnp.tanh(samples.raw_actions)
    for_log_std += bonus * samples.noise - temperature
    mean = samples.raw_actions - samples.noise
    excess = mean - jnp.clip(mean, -_BARRIER, _BARRIER)
    for_mean += bonus + _BARRIER_STIFFNESS * _typical_entry(for_mean) * excess

    flat = (x.reshape(-1, x.shape[-1]) for x in (samples.inputs, for_mean))
    is_learned = settings["entropy"] > 0
    local = {"network": backpropagate(*flat), "noise": is_learned * for_log_std.sum((0, 1))}
    # Dividing by the typical size keeps one update's large gradient from inflating Adam's second
    # moment, which would stall many later updates.
    typical_norm = geometric_mean(norms)
    size = typical_norm * (_typical_entry(for_mean) / _typical_entry(physics))
    gradient = jax.tree.map(lambda x: (x / size).astype(x.dtype), global_sum(local, ()))
    return PolicyGradient(gradient, typical_norm, global_sum(~finite), explained, weight)


def _typical_entry(gradients: Array) -> Array:
    """The typical size of an entry of (steps, environments, actions)."""
    norm = geometric_mean(per_env_norms(gradients.swapaxes(0, 1)))
    return jnp.asarray(norm / gradients[:, 0].size ** 0.5)
