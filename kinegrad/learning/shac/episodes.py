"""The batch of training environments: where their episodes start, and what each has returned."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.envs import Env, EnvState
from kinegrad.learning.collectives import AXIS
from kinegrad.learning.methods import Settings
from kinegrad.learning.shac.rollout import ShortRollout

_SHORT_EPISODE_DIVISOR = 20  # a short episode has a twentieth of the steps, or one window
_WHOLE_EVERY = 8  # while episodes grow, one environment in so many runs whole ones


class EnvBatch(NamedTuple):
    """The part of the training state that is sharded among the devices.

    Each field has a leading axis of environments. Checkpoints store the fields under these names.
    """

    envs: EnvState
    keys: Array  # for the exploration noise
    earned: Array  # the return of the present episode so far
    lengths: Array  # its steps so far
    skipped: Array  # the step count at which each episode starts: above 0 for short episodes


def init(env: Env, settings: Settings, reset_key: Array, noise_key: Array) -> EnvBatch:
    count, horizon = settings["num_envs"], settings["horizon"]
    # The first episodes are cut short by whole windows, so that they do not all end together.
    stagger = np.arange(count) * env.episode_length // count
    stagger -= stagger % horizon
    # The environments with short episodes are spread evenly through the batch.
    if (share := settings["short_episodes"]) is None:
        skipped = _growing(env, horizon, jnp.arange(count), jnp.float32(0))
    else:
        is_short = np.diff(np.floor(np.arange(count + 1) * share)) > 0
        skipped = jnp.int32(is_short * (env.episode_length - _short_length(env, horizon)))

    envs = jax.vmap(env.reset)(jax.random.split(reset_key, count))
    envs = envs.replace(steps=jnp.maximum(jnp.int32(stagger), skipped))
    keys = jax.random.key_data(jax.random.split(noise_key, count))
    return EnvBatch(envs, keys, jnp.zeros(count), jnp.zeros_like(skipped), skipped)


def grow(env: Env, horizon: int, batch: EnvBatch, warmth: Array) -> EnvBatch:
    """Lengthen the next episodes to the share of the warm-up that is done.

    An untrained robot soon lies on its back, and whole episodes would teach it mostly that.
    """
    count = len(batch.skipped)
    index = jax.lax.axis_index(AXIS) * count + jnp.arange(count)
    return batch._replace(skipped=_growing(env, horizon, index, warmth))


def _short_length(env: Env, horizon: int) -> int:
    return min(max(env.episode_length // _SHORT_EPISODE_DIVISOR, horizon), env.episode_length)


def _growing(env: Env, horizon: int, index: Array, warmth: Array) -> Array:
    """The steps that these environments skip. They differ, so that episodes do not end together."""
    place = index % _WHOLE_EVERY
    length = warmth * env.episode_length * (1 - 0.5 * place / _WHOLE_EVERY)
    skipped = env.episode_length - jnp.maximum(jnp.int32(length), _short_length(env, horizon))
    return jnp.where((place > 0) & (warmth < 1), skipped, 0).astype(jnp.int32)


def restart_states(env: Env, batch: EnvBatch) -> EnvState:
    """The state to which each environment goes if its episode ends in the next window.

    A reset at every step would cost more than the physics of some tasks. So there is one for each
    window, and an environment whose episode ends twice within it starts from that state twice.
    """
    return jax.vmap(env.restart)(batch.envs).replace(steps=batch.skipped)


def record(
    env: Env, batch: EnvBatch, end: EnvState, rollout: ShortRollout
) -> tuple[EnvBatch, tuple[Array, Array, Array]]:
    """The batch at the `end` of a rollout, and the complete episodes that ended in it.

    Those are three arrays (steps, environments): whether one ended, its return and its length.
    An episode that staggering cut short does not count, and neither does any short episode.
    """

    def accumulate(totals: tuple[Array, Array], step: ShortRollout) -> Any:
        returns, lengths = totals[0] + step.reward, totals[1] + 1
        complete = step.done & (step.terminated | (lengths == env.episode_length))
        complete &= batch.skipped == 0
        ended = complete, jnp.where(complete, returns, 0.0), jnp.where(complete, lengths, 0)
        return (jnp.where(step.done, 0.0, returns), jnp.where(step.done, 0, lengths)), ended

    (returns, lengths), ended = jax.lax.scan(accumulate, (batch.earned, batch.lengths), rollout)
    return batch._replace(envs=end, earned=returns, lengths=lengths), ended
