"""`Transition`, which an environment passes to its functions, and `EnvState`, which it returns."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad import checks
from kinegrad.dynamics import holding
from kinegrad.dynamics.holding import Forces
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.envs.delays import PendingActions

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Transition:
    """One step of an environment. At a reset both states are the first, and the action is zero.

    previous, state: before and after. `state.ctrl` is the control of the last physics step.
    action (action_size,): as it was given. task: from `reset`, or the last `update`.
    key: a random key for this step, as for noise on an observation.
    evaluated: the state at which `forces` acted. That is the start of the last physics step or,
        under RK4, its last stage. After `mj_step`, MuJoCo's `xpos` and the like belong to it.
        Its `xfrc_applied` includes any random push.
    dt: the step's length [s], as `env.dt`.
    """

    previous: State
    state: State
    action: Array
    task: Any
    key: Array
    evaluated: State
    dt: float = field(metadata={"static": True})
    _contacts: tuple[System, Array] | None = field(default=None, repr=False)

    @property
    def forces(self) -> Forces:
        """The forces of the last physics step, or zeros at a reset. Unused ones cost nothing."""
        if self._contacts is None:
            zero_qfrc = jnp.zeros_like(self.state.qvel)
            return Forces(zero_qfrc, zero_qfrc, jnp.zeros_like(self.state.xfrc_applied))
        return holding.forces(self._contacts[0], self.evaluated, self._contacts[1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class EnvState:
    """An environment after a reset or a step. An immutable pytree.

    reward, terminated, truncated, diverged (): of the step that led here. An episode is terminated
        by the task's rule or by diverging, and otherwise truncated by its length.
    obs (observation_size,), state, task, steps (): after an automatic reset, of the new episode.
    final_obs (observation_size,): the observation that the step led to, before any reset.
    parameters: the fields of the system that were drawn for this episode.
    key (2,): the seed of this episode.
    critic_obs, final_critic_obs (critic_observation_size,): what `critic_observe` gives beside
        `obs` and `final_obs`, or None without it.
    pending: the actions that an `action_delay` holds back, or None without one.
    """

    obs: Array
    reward: Array
    terminated: Array
    truncated: Array
    diverged: Array
    final_obs: Array
    state: State
    task: Any
    steps: Array
    parameters: dict[str, Array]
    key: Array
    critic_obs: Any = None
    final_critic_obs: Any = None
    pending: PendingActions | None = None

    @property
    def done(self) -> Array:
        """(): whether the episode has ended, for either reason."""
        return self.terminated | self.truncated

    def replace(self, **changes: Any) -> EnvState:
        """A copy with these fields changed."""
        for name in changes.keys() - vars(self).keys():
            raise checks.unknown_name("field", name, vars(self))
        return dataclasses.replace(self, **changes)


def with_outcome(start: EnvState, ended: EnvState) -> EnvState:
    """The `start` of a new episode, with the reward and flags of the step that `ended` the last."""
    outcome = ("reward", "terminated", "truncated", "diverged", "final_obs", "final_critic_obs")
    return start.replace(**{name: getattr(ended, name) for name in outcome})


def batched_where(condition: Array, if_true: T, if_false: T) -> T:
    """`jnp.where` on each leaf of two pytrees, with `condition` along their leading axes."""

    def where(a: Array, b: Array) -> Array:
        trailing = (1,) * (a.ndim - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), a, b)

    selected: T = jax.tree.map(where, if_true, if_false)
    return selected
