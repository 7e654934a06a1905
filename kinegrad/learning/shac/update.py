"""One update of SHAC (Xu et al. 2022), as a pure function of each device's environments."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.envs import Env
from kinegrad.learning.adam import AdamState
from kinegrad.learning.collectives import global_mean, global_sum
from kinegrad.learning.methods import Settings
from kinegrad.learning.policy.networks import Network
from kinegrad.learning.policy.normalizer import RunningNormalizer
from kinegrad.learning.shac import actor, actor_loss, critic, episodes, schedules, trust
from kinegrad.learning.shac.actor_loss import Outcome
from kinegrad.learning.shac.critic import Critic
from kinegrad.learning.shac.critic_loss import td_lambda_targets
from kinegrad.learning.shac.episodes import EnvBatch
from kinegrad.learning.shac.policy_gradient import ActionSamples, policy_gradient
from kinegrad.learning.shac.rollout import ShortRollout, critic_input, short_horizon_rollout
from kinegrad.learning.shac.schedules import Phases

T = TypeVar("T")
_MIN_NORMALIZER_RATE = 0.002  # the least weight of one window in the observations' moments


class ActorCritic(NamedTuple):
    """The part of the training state that is replicated on all devices.

    Checkpoints store the fields under these names.
    """

    actor: AdamState
    critic: Critic | None  # None for BPTT
    normalizer: RunningNormalizer  # of the critic's inputs, which start with the actor's
    updates: Array  # so far
    log_span: Array | None  # of the trace, if it adapts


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
    discount: Any
    trace: Any
    noise: Any
    likelihood_ratio: Any


@dataclass(frozen=True, eq=False)
class Trainer:
    """What stays fixed in a run, with the pure functions that start and update its state."""

    env: Env
    settings: Settings
    network: Network  # the actor's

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
        settings, env = self.settings, self.env
        adapts = settings.get("trace", 1.0) is None
        agent = ActorCritic(
            actor.init(settings, self.network, actor_key, self.for_actor(example), env.action_size),
            critic.init(settings, critic_key, example) if self.has_critic else None,
            RunningNormalizer.identity(len(example)),
            jnp.int32(0),
            trust.first_log_span(env.dt, settings["horizon"]) if adapts else None,
        )
        return agent, batch

    def update(
        self, agent: ActorCritic, batch: EnvBatch, phases: Phases
    ) -> tuple[ActorCritic, EnvBatch, Array]:
        """The state after one window, and its `UpdateStats` as one array."""
        params, updates, horizon = agent.actor.params, agent.updates, self.settings["horizon"]
        remaining, decay = phases.remaining(updates), phases.decay(updates)
        settings = self._present_settings(agent, phases)
        if settings["short_episodes"] is None:
            batch = episodes.grow(self.env, horizon, batch, phases.warmth(updates))

        std = actor.noise_std(settings, params, decay)
        noise = actor.exploration_noise(horizon, std, batch.keys, updates)
        gradients, (end, rollout) = self._differentiate_rollout(settings, agent, batch, noise)
        inputs = agent.normalizer.normalize(rollout.obs)
        next_critic, critic_error, advantages = None, jnp.array(jnp.nan), None
        if agent.critic is not None:
            targets = td_lambda_targets(rollout, settings["discount"], self.env.dt)
            errors = targets - critic.value(settings, agent.critic, inputs)
            next_critic = critic.fit(settings, agent.critic, inputs, targets, updates, decay)
            critic_error = global_mean(errors[0] ** 2) / next_critic.targets.std**2
            advantages = trust.Advantages(
                errors - global_mean(errors), next_critic.targets.variance
            )
        samples = ActionSamples(
            self.for_actor(inputs), rollout.raw_action, noise, std, gradients, advantages
        )
        found = policy_gradient(settings, self.network, params, samples, decay)
        if (log_span := agent.log_span) is not None:
            log_span = trust.next_log_span(log_span, found.explained, rollout.shaped_reward)
        agent = ActorCritic(
            actor.step(settings, agent.actor, found.gradient, remaining, decay),
            next_critic,
            self._update_normalizer(agent, rollout, remaining),
            updates + 1,
            log_span,
        )
        batch, ended = episodes.record(self.env, batch, end, rollout)

        sums = global_sum((*ended, rollout.reward, rollout.overflowed))
        measured = found.typical_norm, critic_error, found.dropped
        chosen = settings["discount"], settings["trace"], std.mean(), found.likelihood_ratio
        return agent, batch, jnp.array(UpdateStats._make([*sums, *measured, *chosen]))

    def _present_settings(self, agent: ActorCritic, phases: Phases) -> Settings:
        """The settings, with this update's discount and trace where they adapt."""
        settings = {"trace": 1.0} | self.settings
        if settings["discount"] is None:
            settings["discount"] = schedules.discount(self.env, phases.warmth(agent.updates))
        if agent.log_span is not None:
            settings["trace"] = trust.trace(agent.log_span)
        return settings

    def _differentiate_rollout(
        self, settings: Settings, agent: ActorCritic, batch: EnvBatch, noise: Array
    ) -> tuple[Array, Outcome]:
        """Roll out one window, and backpropagate the actor's loss to its actions."""

        def act(obs: Array) -> Array:
            inputs = self.for_actor(agent.normalizer).normalize(obs)
            return actor.mean_actions(self.network, agent.actor.params["network"], inputs)

        def value(obs: Array) -> Array:
            if agent.critic is None:
                return jnp.zeros(obs.shape[:-1], jnp.float32)
            return critic.value(settings, agent.critic, agent.normalizer.normalize(obs))

        restart = episodes.restart_states(self.env, batch)
        roll_out = functools.partial(
            short_horizon_rollout, self.env, settings, act, value, batch.envs, restart
        )
        return actor_loss.action_gradients(roll_out, noise)

    def _update_normalizer(
        self, agent: ActorCritic, rollout: ShortRollout, remaining: Array
    ) -> RunningNormalizer:
        if not self.settings["normalize"]:
            return agent.normalizer
        # A rate above 1/n soon forgets what the untrained policy saw. It falls to zero with the
        # learning rate, so that the inputs stop shifting while the actor can still adapt to them.
        rate = remaining * jnp.maximum(3 / (agent.updates + 4), _MIN_NORMALIZER_RATE)
        return agent.normalizer.update(rollout.obs, rate)
