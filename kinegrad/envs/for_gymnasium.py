"""An `Env` as Gymnasium's `Env` and `VectorEnv`. Everything that they return is NumPy."""

from __future__ import annotations

from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from kinegrad import checks
from kinegrad.envs.catalogue import as_env
from kinegrad.envs.environment import Env
from kinegrad.envs.records import EnvState, choose
from kinegrad.errors import ArgumentError


def _spaces(env: Env) -> tuple[Box, Box]:
    dtype: Any = jax.dtypes.canonicalize_dtype(np.float64)
    low, high = (bound.astype(np.float32) for bound in env.action_bounds)
    return Box(-np.inf, np.inf, (env.observation_size,), dtype), Box(low, high)


def _seeds(generator: np.random.Generator, *batch: int) -> np.ndarray:
    return generator.integers(2**32, size=(*batch, 2), dtype=np.uint32)


def _started(s: EnvState | None) -> EnvState:
    if s is None:
        raise gymnasium.error.ResetNeeded("Call reset before step.")
    return s


class GymnasiumEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """An `Env`, or a named task, as one of Gymnasium's. It never resets by itself.

    Observations are (observation_size,) in JAX's precision, and actions are (action_size,).
    `info["diverged"]` tells if a step was not finite. `env_state` holds the present `EnvState`.
    """

    def __init__(self, env: Env | str) -> None:
        self.env = as_env(env).replace(auto_reset=False)
        self.observation_space, self.action_space = _spaces(self.env)
        self.env_state: EnvState | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The first observation (observation_size,), and an empty `info`."""
        super().reset(seed=seed)
        s = self.env_state = self.env.reset(_seeds(self.np_random))
        return np.array(s.obs), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """From `action` (action_size,): observation, reward, terminated, truncated and `info`."""
        s = self.env_state = self.env.step(_started(self.env_state), action)
        info = {"diverged": bool(s.diverged)}
        return np.array(s.obs), float(s.reward), bool(s.terminated), bool(s.truncated), info


class GymnasiumVectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` copies of an `Env` or a named task, stepped together across SIMD lanes.

    Observations are (num_envs, observation_size), and actions (num_envs, action_size). Rewards,
    flags and `info["diverged"]` are (num_envs,). `env_state` holds the present `EnvState`.
    autoreset_mode: Gymnasium's. Under `SAME_STEP`, `info["final_obs"]` holds the last observations.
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
        self.env = as_env(env).replace(auto_reset=self._mode == AutoresetMode.SAME_STEP)
        self.num_envs = checks.positive_integer("num_envs", num_envs)
        self.single_observation_space, self.single_action_space = _spaces(self.env)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.env_state: EnvState | None = None
        self._reset, self._step = jax.jit(jax.vmap(self.env.reset)), jax.jit(self._stepped)

    def _stepped(self, s: EnvState, actions: Any) -> EnvState:
        after = jax.vmap(self.env.step)(s, actions)
        if self._mode == AutoresetMode.NEXT_STEP:
            return choose(s.done, jax.vmap(self.env.restart)(s), after)
        return after

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """seed: one, or a list of one for each environment. `options["reset_mask"]` picks some."""
        listed = isinstance(seed, list | tuple)
        if listed and len(seed) != self.num_envs:
            raise ArgumentError(f"There are {len(seed)} seeds for {self.num_envs} environments.")
        super().reset(seed=seed[0] if listed else seed)
        seeds = _seeds(self.np_random, self.num_envs)
        for k, own in enumerate(seed if listed else ()):
            if own is not None:
                seeds[k] = _seeds(np.random.default_rng(own))
        s: EnvState = self._reset(seeds)
        if (mask := (options or {}).get("reset_mask")) is not None:
            mask = checks.as_array("reset_mask", mask)
            checks.check_shape("reset_mask", mask, (self.num_envs,), "this batch")
            s = choose(mask, s, _started(self.env_state))
        self.env_state = s
        return np.array(s.obs), {}

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """As `GymnasiumEnv.step`, with a leading axis of `num_envs` on every array."""
        actions = checks.as_floats("actions", actions)
        checks.check_shape("actions", actions, (self.num_envs, self.env.action_size), "this batch")
        s = self.env_state = self._step(_started(self.env_state), actions)
        terminated, truncated = np.array(s.terminated), np.array(s.truncated)
        info = {"diverged": np.array(s.diverged), "_diverged": np.ones(self.num_envs, bool)}
        if self._mode == AutoresetMode.SAME_STEP and (done := terminated | truncated).any():
            info |= {"final_obs": np.full(self.num_envs, None), "_final_obs": done}
            final_obs = np.array(s.final_obs)
            for k in np.flatnonzero(done):
                info["final_obs"][k] = final_obs[k]
        return np.array(s.obs), np.array(s.reward, float), terminated, truncated, info
