"""One update of SHAC (Xu et al. 2022), as a pure function of each device's environments."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.envs import Env
from kinegrad.learning.collectives import global_sum
from kinegrad.learning.methods import Settings
from kinegrad.learning.policy.networks import Network
from kinegrad.learning.policy.normalizer import RunningNormalizer
from kinegrad.learning.shac import actor, actor_loss, adam, critic, episodes
from kinegrad.learning.shac.actor_loss import Outcome
from kinegrad.learning.shac.adam import AdamState
from kinegrad.learning.shac.critic import Critic
from kinegrad.learning.shac.episodes import EnvBatch
from kinegrad.learning.shac.policy_gradient import policy_gradient
from kinegrad.learning.shac.rollout import ShortRollout, critic_input, short_horizon_rollout

T = TypeVar("T")
_FINAL_DECAY = 0.25  # of the noise, the entropy bonus and the critic's learning rate
_MIN_NORMALIZER_RATE = 0.002  # the least weight of one window in the observations' moments


class ActorCritic(NamedTuple):
    """The part of the training state that is replicated on all devices.

    Checkpoints store the fields under these names.
    """

    actor: AdamState
    critic: Critic | None  # None for BPTT
    normalizer: RunningNormalizer  # of the critic's inputs, which start with the actor's
    updates: Array  # so far


class UpdateStats(NamedTuple):
    """What one update adds to the metrics. The first five are sums over all environments."""

    episodes: Any
    episode_return: Any
    episode_length: Any
    reward: Any
    overflowed: Any  # steps with too many contacts
    gradient_norm: Any
    critic_error: Any
    dropped: Any


@dataclass(frozen=True, eq=False)
class Trainer:
    """What stays fixed in a run, with the pure functions that start and update its state."""

    env: Env
    settings: Settings
    network: Network  # the actor's
    total_updates: int

    @property
    def has_critic(self) -> bool:
        return "critic_hidden" in self.settings

    def for_actor(self, tree: T) -> T:
        """The actor's part of arrays whose last axis is that of a `critic_input`."""
        cut: T = jax.tree.map(lambda x: x[..., : self.env.observation_size], tree)
        return cut

    def init(self, key: Array) -> tuple[ActorCritic, EnvBatch]:
        actor_key, critic_key, reset_key, noise_key = jax.random.split(key, 4)
        batch = episodes.init(self.env, self.settings, reset_key, noise_key)
        example = jnp.zeros(critic_input(batch.envs).shape[1], "f4")
        agent = ActorCritic(
            actor.init(self.network, actor_key, self.for_actor(example), self.env.action_size),
            critic.init(self.settings, critic_key, example) if self.has_critic else None,
            RunningNormalizer.identity(len(example)),
            jnp.int32(0),
        )
        return agent, batch

    def update(self, agent: ActorCritic, batch: EnvBatch) -> tuple[ActorCritic, EnvBatch, Array]:
        """The state after one window, and its `UpdateStats` as one array."""
        settings, params = self.settings, agent.actor.params
        remaining, decay = self._schedules(agent.updates)

        noise = actor.exploration_noise(settings, params, batch.keys, agent.updates, decay)
        loss_gradients, (end, rollout) = self._differentiate_rollout(agent, batch, noise)
        inputs = agent.normalizer.normalize(rollout.obs)
        gradient, gradient_norm, dropped = policy_gradient(
            settings,
            self.network,
            params,
            self.for_actor(inputs),
            rollout,
            noise,
            loss_gradients,
            decay,
        )
        next_actor = adam.step(agent.actor, gradient, remaining * settings["learning_rate"])
        next_critic, critic_error = self._fit_critic(agent, inputs, rollout, decay)
        normalizer = self._update_normalizer(agent, rollout, remaining)
        batch, ended = episodes.record(self.env, batch, end, rollout)

        sums = global_sum((*ended, rollout.reward, rollout.overflowed))
        stats = UpdateStats._make([*sums, gradient_norm, critic_error, dropped])
        agent = ActorCritic(next_actor, next_critic, normalizer, agent.updates + 1)
        return agent, batch, jnp.array(stats)

    def _schedules(self, updates: Array) -> tuple[Array, Array]:
        """Two factors that fall linearly from 1 over the run: to 0, and to `_FINAL_DECAY`."""
        remaining = jnp.maximum(1 - updates / self.total_updates, 0).astype(jnp.float32)
        return remaining, _FINAL_DECAY + (1 - _FINAL_DECAY) * remaining

    def _differentiate_rollout(
        self, agent: ActorCritic, batch: EnvBatch, noise: Array
    ) -> tuple[Array, Outcome]:
        """Roll out one window, and backpropagate the actor's loss to its actions."""

        def act(obs: Array) -> Array:
            inputs = self.for_actor(agent.normalizer).normalize(obs)
            return actor.mean_actions(self.network, agent.actor.params["network"], inputs)

        def value(obs: Array) -> Array:
            if agent.critic is None:
                return jnp.zeros(obs.shape[:-1], jnp.float32)
            return critic.value(self.settings, agent.critic, agent.normalizer.normalize(obs))

        restart = episodes.restart_states(self.env, batch)
        roll_out = functools.partial(
            short_horizon_rollout, self.env, self.settings, act, value, batch.envs, restart
        )
        return actor_loss.action_gradients(roll_out, noise)

    def _fit_critic(
        self, agent: ActorCritic, inputs: Array, rollout: ShortRollout, decay: Array
    ) -> tuple[Critic | None, Array]:
        if agent.critic is None:
            return None, jnp.array(jnp.nan)
        return critic.fit(self.settings, agent.critic, inputs, rollout, agent.updates, decay)

    def _update_normalizer(
        self, agent: ActorCritic, rollout: ShortRollout, remaining: Array
    ) -> RunningNormalizer:
        if not self.settings["normalize"]:
            return agent.normalizer
        # A rate above 1/n soon forgets what the untrained policy saw. It falls to zero with the
        # learning rate, so that the inputs stop shifting while the actor can still adapt to them.
        rate = remaining * jnp.maximum(3 / (agent.updates + 4), _MIN_NORMALIZER_RATE)
        return agent.normalizer.update(rollout.obs, rate)
