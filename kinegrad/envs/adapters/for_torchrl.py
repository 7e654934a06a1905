"""An `Env` as a TorchRL environment, through which gradients flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from kinegrad.envs.adapters import for_torch
from kinegrad.envs.catalogue import as_env
from kinegrad.envs.environment import Env
from kinegrad.envs.records import EnvState, batched_where

_DONE_KEYS = ("done", "terminated", "truncated")
_batched_where = for_torch.to_torch(batched_where)


class TorchRLEnv(EnvBase):  # type: ignore[misc]
    """An `Env`, or a named task, in a batch of any shape. Observations and rewards are float32.

    "observation" is (*batch_size, observation_size) and "action" is (*batch_size, action_size).
    With `critic_observe`, "critic_observation" is (*batch_size, critic_observation_size).
    "reward", "done", "terminated" and "truncated" are (*batch_size, 1).
    An environment whose "_step" is False stays as it is, with a reward of 0.
    The graph lasts until a reset of the whole batch, or until `detach`.
    """

    def __init__(self, env: Env | str, batch_size: int | Sequence[int] = ()) -> None:
        env = as_env(env)
        batch = for_torch.batch_shape("batch_size", batch_size, env)
        super().__init__(device=for_torch.device(), batch_size=torch.Size(batch))
        self.torch_env = torch_env = for_torch.TorchEnv(env.replace(auto_reset=False))
        low, high = (torch.tensor(x, dtype=torch.float32) for x in torch_env.env.action_bounds)
        flag = Categorical(2, (*batch, 1), dtype=torch.bool)
        observations = {"observation": Unbounded((*batch, env.observation_size))}
        if env.config.critic_observe:
            observations["critic_observation"] = Unbounded((*batch, env.critic_observation_size))
        self.observation_spec = Composite(observations, shape=batch)
        self.action_spec = Bounded(low, high, low.shape).expand(*batch, torch_env.action_size)
        self.reward_spec = Unbounded((*batch, 1))
        self.done_spec = Composite({name: flag.clone() for name in _DONE_KEYS}, shape=batch)
        self._seeds = np.random.default_rng()
        self._env_state: EnvState | None = None

    def detach(self) -> None:
        """Cut the autograd graph here, and continue the same episodes."""
        self._env_state = jax.tree.map(torch.Tensor.detach, self._env_state)

    def __getstate__(self) -> dict[str, Any]:
        """A copy continues the same episodes, and is not part of the autograd graph."""
        # As NumPy arrays, because PyTorch cannot unpickle a tensor of uint32.
        arrays = jax.tree.map(lambda x: x.numpy(force=True), self._env_state)
        return {**super().__getstate__(), "_env_state": arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._env_state = jax.tree.map(
            lambda x: torch.tensor(x, device=self.device), self._env_state
        )

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = np.random.default_rng(seed)

    def _commit(self, s: Any, **extra: Any) -> Any:
        """Make `s` the current state, and return it as a `TensorDict`."""
        self._env_state = s
        flags = {name: getattr(s, name).unsqueeze(-1).clone() for name in _DONE_KEYS}
        entries = {"observation": s.obs.to(torch.float32, copy=True), **flags, **extra}
        if s.critic_obs is not None:
            entries["critic_observation"] = s.critic_obs.to(torch.float32, copy=True)
        return TensorDict(entries, self.batch_size, self.device)

    def _reset(self, tensordict: Any = None, **_: Any) -> Any:
        s = self.torch_env.reset(int(self._seeds.integers(2**63)), tuple(self.batch_size))
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is not None and self._env_state is not None and not mask.all():
            s = _batched_where(mask.reshape(self.batch_size), s, self._env_state)
        return self._commit(s)

    def _step(self, tensordict: Any) -> Any:
        if self._env_state is None:
            raise RuntimeError("Call reset before step.")
        action, mask = tensordict["action"], tensordict.get("_step", None)
        if mask is None:
            s: Any = self.torch_env.step(self._env_state, action)
            reward = s.reward
        else:
            mask = mask.reshape(self.batch_size)
            # The action of a skipped step may be NaN, which would spread to the gradient.
            action = torch.where(mask.unsqueeze(-1), action, 0.0)
            s = _batched_where(mask, self.torch_env._step(self._env_state, action), self._env_state)
            for_torch.check_overflow(self.torch_env.env, s)
            reward = torch.where(mask, s.reward, 0.0)
        return self._commit(s, reward=reward.to(torch.float32, copy=True).unsqueeze(-1))
