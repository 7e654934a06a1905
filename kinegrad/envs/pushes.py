"""Random pushes: forces on one body that come without warning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError


@dataclass(frozen=True)
class Pushes:
    """One push at a random time in each `interval`, in a random level direction.

    speed [m/s]: a push's impulse is drawn between zero and this times the mass of the body and of
        all that it carries.
    interval, duration [s]: each is rounded to whole steps of the environment.
    body: by default the robot's floating base, or else the last body that a joint of it moves.
    """

    speed: float
    interval: float = 3.0
    duration: float = 0.1
    body: str | int | None = None

    def __post_init__(self) -> None:
        vars(self)["speed"] = checks.non_negative_float("The speed of pushes", self.speed)
        for name in ("interval", "duration"):
            vars(self)[name] = checks.positive_float(f"The {name} of pushes", getattr(self, name))
        if self.duration > self.interval:
            raise ArgumentError(
                f"A push of {self.duration:g} s does not fit in an interval of {self.interval:g} s."
            )


@dataclass(frozen=True)
class PushSchedule:
    """`Pushes` for one environment. The interval and the duration are in its steps."""

    acceleration: float  # [m/s²], the largest
    interval: int
    duration: int
    body: int

    def force(self, sys: System, key: Array, step: Array) -> Array:
        """(nbody, 6), as `xfrc_applied`, in this step of the episode that `key` belongs to."""
        index, phase = jnp.divmod(step, self.interval)
        start, size, turns = jax.random.uniform(jax.random.fold_in(key, index), (3,))
        elapsed = phase - jnp.floor(start * (self.interval - self.duration + 1))
        mass = sys.body_mass @ sys.structure.topology.body_ancestors[:, self.body].astype(float)
        force = (elapsed >= 0) * (elapsed < self.duration) * size * mass * self.acceleration
        direction = jnp.stack([jnp.cos(2 * np.pi * turns), jnp.sin(2 * np.pi * turns)])
        return jnp.zeros((sys.nbody, 6)).at[self.body, :2].set(force * direction)


def push_schedule(value: Any, s: Structure, dt: float, episode_length: int) -> PushSchedule | None:
    """From the argument of `Env`: None, a speed or `Pushes`. None if nothing pushes."""
    pushes = value if isinstance(value, Pushes) else Pushes(0 if value is None else value)
    if not pushes.speed:
        return None
    body = _default_body(s) if pushes.body is None else s.index("body", pushes.body)
    if not s.topology.carrier[body]:
        raise ArgumentError(f"The body {pushes.body!r} cannot be pushed, since no joint moves it.")
    # An episode that is shorter than the interval still gets its push.
    interval = min(max(round(pushes.interval / dt), 1), episode_length)
    duration = min(max(round(pushes.duration / dt), 1), interval)
    return PushSchedule(pushes.speed / (duration * dt), interval, duration, int(body))


def _default_body(s: Structure) -> int:
    """The robot is the mechanism with the most actuated dofs."""
    root = np.bincount(s.body_rootid[s.dof_bodyid], s.dof_actuators.any(1)).argmax()
    is_own = s.body_rootid[s.jnt_bodyid] == root
    floating = s.jnt_bodyid[is_own & floating_joints(s)]
    return int(floating[0] if len(floating) else s.jnt_bodyid[is_own][-1])
