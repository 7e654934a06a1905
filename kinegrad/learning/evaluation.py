"""Score a policy on whole episodes, without noise or shaping."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.checks import check_seed
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.model.state import State
from kinegrad.envs import Env, EnvState
from kinegrad.envs.records import batched_where
from kinegrad.errors import ArgumentError
from kinegrad.learning import sizes
from kinegrad.learning.policy.policies import Policy
from kinegrad.numerics.precision import full_precision

_SCORING_STREAM = 2**20  # keeps training's own episodes apart from those of `evaluate`


class Evaluation(NamedTuple):
    """The result of `evaluate`.

    returns, lengths (episodes,): each episode's summed reward, without shaping, and its steps.
    states: the lengths[0] + 1 states of the first episode, from its start.
    """

    returns: np.ndarray
    lengths: np.ndarray
    states: State


def evaluate(
    env: Env, policy: Callable[[Array], Any], episodes: int = 10, *, seed: int = 0
) -> Evaluation:
    """Run `policy` for whole episodes of `env`, without noise.

    policy: any JAX function from an observation (observation_size,) to an action (action_size,).
    """
    checks.check_type("env", env, Env, "envs.create(name) or envs.Env(...)")
    if not callable(policy):
        raise ArgumentError("policy must be a function, such as run.policy or load_policy(path).")
    if isinstance(policy, Policy):
        has, needs = ((x.observation_size, x.action_size) for x in (policy, env))
        if has != needs:
            raise ArgumentError(
                f"The policy has {has[0]} observations and {has[1]} actions, but this environment "
                f"has {needs[0]} and {needs[1]}."
            )
        if policy.history != env.history:
            raise ArgumentError(
                f"The policy has history={policy.history}, but this environment has {env.history}."
            )
    sizes.check_evaluation(env, episodes := checks.positive_integer("episodes", episodes))
    keys = jax.random.split(jax.random.key(check_seed("seed", seed)), episodes)
    env = copy.copy(env)  # a copy reads again the values that its functions capture
    run = jax.jit(functools.partial(_run_episodes, env, policy))
    rewards, active, states, final_states = jax.device_get(run(keys))
    capacity.check_overflow(env.sys.structure, final_states)
    lengths = active.sum(0)
    return Evaluation(rewards.sum(0, float), lengths, states[: lengths[0] + 1])


def scorer(env: Env, episodes: int, seed: int) -> Callable[[Policy], float]:
    """A function that gives a policy's mean return, always on the same episodes.

    It compiles once for all the policies of one network.
    """
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), _SCORING_STREAM), episodes)

    @jax.jit
    def run(policy: Policy) -> tuple[Array, State]:
        rewards, _, _, final_states = _run_episodes(env, policy, keys)
        return rewards, final_states

    def score(policy: Policy) -> float:
        rewards, final_states = jax.device_get(run(policy))
        capacity.check_overflow(env.sys.structure, final_states)
        return float(rewards.sum(0, float).mean())

    return score


@full_precision
def _run_episodes(
    env: Env, policy: Callable[[Array], Any], keys: Array
) -> tuple[Array, Array, State, State]:
    """Run one episode for each key. An episode that has ended stays at its last state.

    Returns the rewards and whether each step is part of its episode, both (steps, episodes), all
    states of the first episode, and the last state of every episode.
    """

    def advance(s: EnvState) -> EnvState:
        action = checks.as_floats("The policy's action", policy(s.obs), (env.action_size,))
        return env.advance(s, action)[0]

    def step(s: EnvState, _: None) -> Any:
        after = batched_where(s.done, s, jax.vmap(advance)(s))
        return after, (jnp.where(s.done, 0.0, after.reward), ~s.done, after.state[0])

    start = jax.vmap(env.reset)(keys)
    end, (rewards, active, later_states) = jax.lax.scan(step, start, length=env.episode_length)
    states = jax.tree.map(lambda *x: jnp.concatenate(x), start.state[:1], later_states)
    return rewards, active, states, end.state
