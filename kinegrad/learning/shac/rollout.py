"""The short-horizon rollout of SHAC: one differentiable window of steps in every environment."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics import overflow
from kinegrad.envs import Env, EnvState
from kinegrad.envs.records import batched_where
from kinegrad.learning.methods import Settings
from kinegrad.learning.policy.policies import squash
from kinegrad.learning.shac.adjoints import mix_adjoints

# The fields of a `State` through which an action affects later steps.
_DYNAMIC_FIELDS = ("qpos", "qvel", "act", "ctrl", "qacc_warmstart")


class ShortRollout(NamedTuple):
    """The steps of one window. Each field has the leading axes (steps, environments)."""

    obs: Array  # the `critic_input` before the step. It starts with what the actor saw.
    raw_action: Array  # with its noise, before tanh
    reward: Array
    shaped_reward: Array
    terminated: Array
    done: Array
    next_obs: Array  # before any reset
    overflowed: Array  # whether the step had more contacts than the model has slots
    next_value: Array  # the critic's value of `next_obs`, or zero after a termination


def critic_input(s: EnvState) -> Array:
    """(environments, inputs): the observation, and then what only the critic sees.

    That includes the pending actions, or it could not value one that has yet to arrive.
    """
    pending = s.pending and (s.pending.actions, s.pending.delay)
    parts = jax.tree.leaves((s.obs, s.critic_obs, pending))
    return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def short_horizon_rollout(
    env: Env,
    settings: Settings,
    actor: Callable[[Array], Array],
    critic: Callable[[Array], Array],
    start: EnvState,
    restart: EnvState,
    noise: Array,
) -> tuple[EnvState, ShortRollout]:
    """The environments at the end of the window, and its steps.

    Its reverse-mode derivative is not the plain one: see `adjoints.py`.
    actor, critic: give raw actions for a batch of observations, and values for a `critic_input`.
    restart: the state to which each environment goes when its episode ends.
    noise (steps, environments, actions): is added to the raw actions.
    """
    # The trace is 0 at the end of the window and of an episode: only the critic sees beyond those.
    traces = settings["trace"] * (np.arange(len(noise))[::-1] > 0)
    task_changes = env.config.update is not None

    def step(s: EnvState, inputs: tuple[Array, Array]) -> tuple[EnvState, Any]:
        step_noise, trace = inputs
        raw_action = actor(s.obs) + step_noise
        action = squash(raw_action.astype(s.obs.dtype), *env.action_bounds)
        after, shaped_reward = jax.vmap(env.advance)(s, action)
        trace = jnp.where(after.done, 0.0, trace)
        after, next_obs = _with_mixed_adjoints(settings, after, trace, task_changes)
        row = {
            "obs": critic_input(s),
            "raw_action": raw_action,
            "reward": after.reward,
            "shaped_reward": shaped_reward,
            "terminated": after.terminated,
            "done": after.done,
            "next_obs": next_obs,
            "overflowed": overflow.has_overflowed(env.sys.structure, after.state),
        }
        carry = batched_where(after.done, restart, after)
        # No later step reads these fields, so they carry constants, which need no adjoints.
        unread = ("final_obs", "final_critic_obs", "reward")
        return carry.replace(**{name: getattr(restart, name) for name in unread}), row

    end, rows = jax.lax.scan(step, start, (noise, traces))
    next_value = jnp.where(rows["terminated"], 0.0, critic(rows["next_obs"]))
    return end, ShortRollout(**rows, next_value=next_value)


def _with_mixed_adjoints(
    settings: Settings, s: EnvState, trace: Array, task_changes: bool
) -> tuple[EnvState, Array]:
    """`s` for the next step and its `critic_input`, both through `mix_adjoints`."""

    def if_differentiable(x: Array) -> Array | None:
        return x if task_changes and jnp.issubdtype(x.dtype, jnp.floating) else None

    fields = {name: getattr(s.state, name) for name in _DYNAMIC_FIELDS}
    state = fields, jax.tree.map(if_differentiable, s.task)
    seen = s.obs, s.critic_obs, s.pending and s.pending.actions
    (seen, (fields, task_floats)), for_critic = mix_adjoints(
        settings["discount"], settings["adjoint_clip"], seen, state, trace
    )

    def seeing(obs: Array, critic_obs: Any, actions: Any) -> EnvState:
        pending = s.pending and dataclasses.replace(s.pending, actions=actions)
        return s.replace(obs=obs, critic_obs=critic_obs, pending=pending)

    task = jax.tree.map(lambda old, new: old if new is None else new, s.task, task_floats)
    after = seeing(*seen).replace(state=dataclasses.replace(s.state, **fields), task=task)
    return after, critic_input(seeing(*for_critic))
