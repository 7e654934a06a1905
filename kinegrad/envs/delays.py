"""Action delay: each action reaches the actuators some time after it was chosen."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.errors import ArgumentError


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PendingActions:
    """The actions that are still on their way. Checkpoints store the fields under these names.

    actions (k, action_size): the latest, newest first. count (): how many of those rows were sent.
    delay (): this episode's, in steps of the environment.
    """

    actions: Array
    count: Array
    delay: Array


@dataclass(frozen=True)
class ActionDelay:
    """The shortest and the longest delay, in steps of the environment."""

    shortest: float
    longest: float

    def start(self, key: Array, action_size: int) -> PendingActions:
        delay = jax.random.uniform(key, (), float, self.shortest, self.longest)
        return PendingActions(
            jnp.zeros((math.ceil(self.longest), action_size)), jnp.int32(0), delay
        )


def action_delay(value: Any, dt: float, episode_length: int) -> ActionDelay | None:
    """From the argument of `Env`, which is in seconds. None if there is no delay."""
    seconds = np.asarray(checks.as_array("action_delay", 0 if value is None else value), float)
    if seconds.shape not in ((), (2,)) or not 0 <= seconds.flat[0] <= seconds.flat[-1] < np.inf:
        raise ArgumentError(
            "action_delay must be a time in seconds, or a shortest and a longest one, such as "
            f"(0.0, 0.02), not {value!r:.60}."
        )
    shortest, longest = np.round(np.broadcast_to(seconds, 2) / dt, 6).tolist()
    if longest >= episode_length:
        raise ArgumentError(
            f"action_delay is {seconds.flat[-1]:g} s, so no action would arrive within an episode "
            f"of {episode_length * dt:g} s. Give it in seconds."
        )
    return ActionDelay(shortest, longest) if longest else None


def send(
    pending: PendingActions,
    action: Array,
    to_ctrl: Callable[[Array], Array],
    held: Array,
    substeps: int,
) -> tuple[Array, PendingActions]:
    """The controls (substeps, nu) of the step in which `action` is chosen, and what then pends.

    One action arrives in each step and takes over from the one before it. The physics step in which
    it arrives gets the mean of their controls over its length.
    held (nu,): the control that applies until the episode's first action arrives.
    """
    actions, capacity = jnp.vstack([action, pending.actions]), len(pending.actions)
    whole_steps = jnp.floor(pending.delay)

    def ctrl_of(age: Array) -> Array:
        ctrl = to_ctrl(actions[jnp.minimum(age, capacity)])
        return jnp.where(age <= pending.count, ctrl, held)

    age = whole_steps.astype(jnp.int32)
    arriving, leaving = ctrl_of(age), ctrl_of(age + 1)
    arrival = substeps * (pending.delay - whole_steps)
    share = jnp.clip(np.arange(1, substeps + 1) - arrival, 0, 1)[:, None]
    later = PendingActions(actions[:-1], jnp.minimum(pending.count + 1, capacity), pending.delay)
    return share * arriving + (1 - share) * leaving, later
