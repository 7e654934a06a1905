"""An `Env` as Gymnasium's `Env` and `VectorEnv`. Everything that they return is NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from kinegrad import checks
from kinegrad.dynamics.collision import capacity
from kinegrad.envs.catalogue import as_env
from kinegrad.envs.environment import Env
from kinegrad.envs.records import EnvState, batched_where, with_outcome
from kinegrad.errors import ArgumentError
from kinegrad.pickling import Picklable

_GENERATOR_BYTES = 500  # a lower bound on the size of a NumPy random generator


def _spaces(env: Env) -> tuple[Box, Box]:
    dtype: Any = jax.dtypes.canonicalize_dtype(np.float64)
    low, high = (bound.astype(np.float32) for bound in env.action_bounds)
    return Box(-np.inf, np.inf, (env.observation_size,), dtype), Box(low, high)


def _episode_seed(generator: np.random.Generator) -> np.ndarray:
    return generator.integers(2**32, size=2, dtype=np.uint32)


def _require_reset(s: EnvState | None) -> EnvState:
    if s is None:
        raise gymnasium.error.ResetNeeded("Call reset before step.")
    return s


def _for_critic(s: EnvState) -> dict[str, Any]:
    return {} if s.critic_obs is None else {"critic_obs": np.array(s.critic_obs)}


class GymnasiumEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An `Env`, or a named task, as one of Gymnasium's. It never resets by itself.

    Observations are (observation_size,) in JAX's precision, and actions are (action_size,).
    `info["diverged"]` tells if a step was not finite, and `info["critic_obs"]` is what any
    `critic_observe` gives. `env_state` holds the current `EnvState`.
    """

    def __init__(self, env: Env | str) -> None:
        self.env = as_env(env).replace(auto_reset=False)
        self.observation_space, self.action_space = _spaces(self.env)
        self.env_state: EnvState | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The first observation (observation_size,), and `info`."""
        super().reset(seed=seed)
        s = self.env_state = self.env.reset(_episode_seed(self.np_random))
        return np.array(s.obs), _for_critic(s)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """From `action` (action_size,): observation, reward, terminated, truncated and `info`."""
        s = self.env_state = self.env.step(_require_reset(self.env_state), action)
        info = {"diverged": bool(s.diverged)} | _for_critic(s)
        return np.array(s.obs), float(s.reward), bool(s.terminated), bool(s.truncated), info


class GymnasiumVectorEnv(Picklable, VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` copies of an `Env` or a named task, stepped together across SIMD lanes.

    Its episodes and its `info` are those of a `SyncVectorEnv` of `GymnasiumEnv`s.
    Observations are (num_envs, observation_size), and actions (num_envs, action_size). Rewards,
    flags and `info["diverged"]` are (num_envs,). `env_state` holds the current `EnvState`.
    autoreset_mode: Gymnasium's. Under `SAME_STEP`, `info["final_obs"]` and `info["final_info"]`
        belong to the episodes that ended.
    """

    def __init__(
        self,
        env: Env | str,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        try:
            self._mode = AutoresetMode(autoreset_mode)
        except ValueError:
            known = [mode.value for mode in AutoresetMode]
            raise checks.unknown_name("autoreset_mode", autoreset_mode, known) from None
        self.metadata = {"autoreset_mode": self._mode}
        self.num_envs = count = checks.positive_integer("num_envs", num_envs)
        env = as_env(env)
        checks.check_fits("num_envs", count, 2 * env.state_bytes + _GENERATOR_BYTES)
        self.env = env.replace(auto_reset=False)
        self.single_observation_space, self.single_action_space = _spaces(self.env)
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.env_state: EnvState | None = None
        # Each environment's generator and its seed, made on first use.
        self._generators: dict[int, tuple[np.random.Generator, int]] = {}

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Each environment's generator."""
        return tuple(self._generator(k)[0] for k in range(self.num_envs))

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's generator."""
        return tuple(self._generator(k)[1] for k in range(self.num_envs))

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """seed: an integer n, which stands for n, n + 1, ..., or a list of seeds and Nones.

        `options["reset_mask"]` (num_envs,) picks the environments to seed and reset.
        """
        mask = self._reset_mask((options or {}).get("reset_mask"))
        s = None if mask.all() else _require_reset(self.env_state)
        seeds = enumerate(self._seed_per_env(seed))
        self._generators |= {k: seeding.np_random(n) for k, n in seeds if mask[k] and n is not None}
        self.env_state = s = self._reset(s, mask, self._episode_seeds(mask))
        return np.array(s.obs), _info(_for_critic(s), mask)

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """As `GymnasiumEnv.step`, with a leading axis of `num_envs` on every array."""
        actions = checks.as_floats("actions", actions)
        checks.check_shape("actions", actions, (self.num_envs, self.env.action_size), "this batch")
        s, restarted = _require_reset(self.env_state), np.zeros(self.num_envs, bool)
        if self._mode == AutoresetMode.NEXT_STEP:
            restarted = np.asarray(s.terminated) | np.asarray(s.truncated)
        s = self._step(s, actions)
        if restarted.any():
            s = self._reset(s, restarted, self._episode_seeds(restarted))
        capacity.check_overflow(self.env.sys.structure, s.state)
        terminated, truncated, diverged = map(np.array, (s.terminated, s.truncated, s.diverged))

        final: dict[str, Any] = {}
        if self._mode == AutoresetMode.SAME_STEP and (restarted := terminated | truncated).any():
            final = _final_info(np.array(s.obs), {"diverged": diverged} | _for_critic(s), restarted)
            s = with_outcome(self._reset(s, restarted, self._episode_seeds(restarted)), s)
        info = _info({"diverged": diverged}, ~restarted) | final
        self.env_state, info = s, info | _info(_for_critic(s), np.ones(self.num_envs, bool))
        return np.array(s.obs), np.array(s.reward, float), terminated, truncated, info

    @functools.cached_property
    def _step(self) -> Callable[..., EnvState]:
        return jax.jit(jax.vmap(self.env.step))

    @functools.cached_property
    def _reset(self) -> Callable[..., EnvState]:
        def reset(s: EnvState | None, mask: Any, seeds: Any) -> EnvState:
            fresh = jax.vmap(self.env.reset)(seeds)
            return fresh if s is None else batched_where(mask, fresh, s)

        return jax.jit(reset)

    def _generator(self, k: int) -> tuple[np.random.Generator, int]:
        if k not in self._generators:
            self._generators[k] = seeding.np_random()
        return self._generators[k]

    def _episode_seeds(self, mask: np.ndarray) -> np.ndarray:
        seeds = np.zeros((self.num_envs, 2), np.uint32)
        for k in np.flatnonzero(mask).tolist():
            seeds[k] = _episode_seed(self._generator(k)[0])
        return seeds

    def _seed_per_env(self, seed: Any) -> list[int | None]:
        if not np.ndim(seed):
            seed = [
                None if seed is None else operator.index(seed) + k for k in range(self.num_envs)
            ]
        if len(seed) != self.num_envs:
            raise ArgumentError(f"There are {len(seed)} seeds for {self.num_envs} environments.")
        return [None if n is None else operator.index(n) for n in seed]

    def _reset_mask(self, value: Any) -> np.ndarray:
        if value is None:
            return np.ones(self.num_envs, bool)
        mask = np.asarray(checks.as_array("reset_mask", value))
        checks.check_shape("reset_mask", mask, (self.num_envs,), "this batch")
        if mask.dtype != bool:
            raise ArgumentError(f"reset_mask must hold booleans, not {mask.dtype}.")
        return mask


def _info(entries: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    """Gymnasium's vector form of an `info` with these entries, for the environments in `mask`."""
    info = {}
    for name, value in entries.items() if mask.any() else ():
        info[name], info[f"_{name}"] = np.zeros_like(value), mask.copy()
        info[name][mask] = value[mask]
    return info


def _final_info(obs: np.ndarray, entries: dict[str, Any], done: np.ndarray) -> dict[str, Any]:
    final_obs = np.full(len(obs), None)
    for k in np.flatnonzero(done):
        final_obs[k] = obs[k]
    return {
        "final_obs": final_obs,
        "_final_obs": done.copy(),
        "final_info": _info(entries, done),
        "_final_info": done.copy(),
    }
