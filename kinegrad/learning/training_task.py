"""The task as training sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kinegrad.dynamics.holding import Forces
from kinegrad.dynamics.system import System, without_self_collisions
from kinegrad.envs import Env, Transition, validation
from kinegrad.learning.methods import Settings


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _WithFixedForces(Transition):
    """What `observe` reads in training.

    A contact's force reacts to an action so sharply that its slope would drown the gradient.
    """

    @property
    def forces(self) -> Forces:
        fixed: Forces = jax.lax.stop_gradient(super().forces)
        return fixed


def training_env(env: Env, settings: Settings, inputs: int) -> Env:
    """`env` with the method's contacts, and with only the first `inputs` of what it observes."""

    def observe(sys: System, transition: Transition) -> list[Any]:
        """Cut before the parts are joined, so that those left out are never computed."""
        parts = validation.observation_parts(
            env.config.observe(sys, _WithFixedForces(**vars(transition)))
        )
        starts = np.cumsum([0, *map(len, parts)])
        return [x[: inputs - at] for x, at in zip(parts, starts, strict=False) if at < inputs]

    sys = env.sys if settings["self_collisions"] else without_self_collisions(env.sys)
    if settings["softening"] and sys.softening is None and len(sys.structure.contact_pairs):
        sys = sys.replace(softening=settings["softening"])
    noise = None if env.observation_noise is None else env.observation_noise[:inputs]
    return env.replace(sys=sys, observe=observe, observation_noise=noise)
