"""The training methods, SHAC and BPTT, and their hyperparameters.

An option that is None takes its value from the task's `training`, or else from `_OPTIONS`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kinegrad import checks
from kinegrad.checks import non_negative_float, positive_float
from kinegrad.dynamics.model.softening import Softening
from kinegrad.errors import ArgumentError


def _fraction(name: str, value: Any) -> float:
    if not 0 <= checks.as_floats(name, value, ()) <= 1:
        raise ArgumentError(f"{name} must lie between 0 and 1, not {value!r}.")
    return float(value)


def _clip_limit(name: str, value: Any) -> float:
    return math.inf if value is False or value == math.inf else positive_float(name, value)


def _widths(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise ArgumentError(f"{name} must list the layers' widths, such as (64, 64).")
    return tuple(checks.positive_integer(f"Each width in {name}", width) for width in value)


def _softening(name: str, value: Any) -> Any:
    if value is False:
        return False
    checks.check_type(name, value, Softening, "kinegrad.Softening(...), or False")
    return dataclasses.replace(value, derivatives_only=True)


# Each option's default, and its check.
_OPTIONS: dict[str, tuple[Any, Any]] = {
    "num_envs": (64, checks.positive_integer),
    "horizon": (16, checks.positive_integer),
    "discount": (0.99, _fraction),
    "learning_rate": (2e-3, positive_float),
    "hidden": ((64, 64), _widths),
    "inputs": (None, checks.positive_integer),
    "normalize": (True, lambda _, value: bool(value)),
    "noise": (0.4, non_negative_float),
    "short_episodes": (0.25, _fraction),
    "entropy": (0.0, non_negative_float),
    "adjoint_clip": (3.0, _clip_limit),
    "gradient_clip": (1.0, _clip_limit),
    "softening": (False, _softening),
    "trace": (0.9, _fraction),
    "critic_hidden": ((128, 128), _widths),
    "critic_learning_rate": (1e-3, positive_float),
    "critic_steps": (8, checks.positive_integer),
}
Settings = dict[str, Any]  # a value for every option of one method


@dataclass(frozen=True, kw_only=True)
class Method:
    """The options of both methods. docs/training.md has their defaults.

    num_envs, horizon: each update follows this many environments for this many steps.
    discount: the discount factor of each step.
    learning_rate: the actor's, for Adam. It falls linearly to zero over the run.
    hidden: the widths of the default network's layers.
    inputs: how many leading entries of each result of `observe` the networks read. By default, all.
    normalize: whether observations are scaled by their running mean and standard deviation.
    noise: the standard deviation of the exploration noise, which is added before tanh. It falls to
        a quarter over the run.
    short_episodes: the share of environments that restart after a twentieth of an episode, or
        one window. Once a policy survives, it would otherwise rarely meet the start again.
    entropy: if above 0, the noise is learned, with a bonus of this weight on the actions' entropy.
        The weight is relative to the typical gradient of an action, and falls with the noise.
    adjoint_clip: at each step backwards, the norm of an environment's adjoint is clipped to this
        multiple of the geometric mean over the environments. False turns it off.
    gradient_clip: the same, for each environment's gradient with respect to the actor's weights.
    softening: the contact model for derivatives only, or False. A system's own takes precedence.
    """

    num_envs: int | None = None
    horizon: int | None = None
    discount: float | None = None
    learning_rate: float | None = None
    hidden: tuple[int, ...] | None = None
    inputs: int | None = None
    normalize: bool | None = None
    noise: float | None = None
    short_episodes: float | None = None
    entropy: float | None = None
    adjoint_clip: float | None = None
    gradient_clip: float | None = None
    softening: Softening | bool | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            vars(self)[name] = value if value is None else _OPTIONS[name][1](name, value)

    def settings(self, task_defaults: Mapping[str, Any]) -> Settings:
        """A value for every option of this method: its own, or the task's, or the default."""
        for name in task_defaults.keys() - {"steps", *_OPTIONS}:
            raise checks.unknown_name("training option", name, ("steps", *_OPTIONS))
        task = vars(SHAC(**{name: x for name, x in task_defaults.items() if name != "steps"}))
        return {
            name: next((x for x in (value, task[name]) if x is not None), _OPTIONS[name][0])
            for name, value in vars(self).items()
        }


@dataclass(frozen=True, kw_only=True)
class BPTT(Method):
    """Plain APG: the gradient of the rewards in a window, by backpropagation through time.

    It sees nothing beyond the window, so its `horizon` ignores the task's. It has the options
    of `SHAC`, except `trace` and those of the critic.
    """

    horizon: int | None = 64


@dataclass(frozen=True, kw_only=True)
class SHAC(Method):
    """Short-horizon actor-critic (Xu et al., 2022): a critic values what lies beyond the window.

    trace: λ of the actor's λ-return, which is the share of an adjoint that comes through the
        physics at each step. The critic's gradient gives the rest, and stands in for whatever
        `adjoint_clip` removes. At 1, as in the paper, only the end of a window uses the critic.
    critic_hidden, critic_learning_rate: the widths of the critic's layers, and its rate for Adam.
    critic_steps: minibatch steps of the critic in each update.
    """

    trace: float | None = None
    critic_hidden: tuple[int, ...] | None = None
    critic_learning_rate: float | None = None
    critic_steps: int | None = None


SHAC.__doc__ = f"{SHAC.__doc__}\n    {Method.__doc__}"
