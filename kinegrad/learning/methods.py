"""The training methods, SHAC and BPTT, and their hyperparameters.

An option that is None takes its value from the task's `training`, or else from the defaults.
A setting that is still None then adapts during the run.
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
from kinegrad.envs import Env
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


def _optimizer(name: str, value: Any) -> str:
    if value not in (known := ("soap", "adam")):
        raise checks.unknown_name(name, value, known)
    return str(value)


_WINDOW = 0.32  # [s]
_WINDOW_STEPS = (8, 16, 32)
_FEW_ACTIONS = 8  # a narrower network serves this many

# Each option's default, and its check. `_task_sizes` gives the defaults of the sizes.
_OPTIONS: dict[str, tuple[Any, Any]] = {
    "num_envs": (None, checks.positive_integer),
    "horizon": (None, checks.positive_integer),
    "discount": (None, _fraction),
    "learning_rate": (3e-3, positive_float),
    "cooldown": (0.5, _fraction),
    "optimizer": ("soap", _optimizer),
    "hidden": (None, _widths),
    "inputs": (None, checks.positive_integer),
    "normalize": (True, lambda _, value: bool(value)),
    "noise": (0.8, non_negative_float),
    "short_episodes": (None, _fraction),
    "entropy": (0.1, non_negative_float),
    "adjoint_clip": (1.5, _clip_limit),
    "gradient_clip": (1.0, _clip_limit),
    "softening": (False, _softening),
    "self_collisions": (True, lambda _, value: bool(value)),
    "trace": (None, _fraction),
    "likelihood_ratio": (None, non_negative_float),
    "critic_hidden": ((128, 128), _widths),
    "critic_learning_rate": (3e-3, positive_float),
    "critic_steps": (2, checks.positive_integer),
}
# With no critic, nothing stands in for what is clipped or for what follows a short episode.
_WITHOUT_CRITIC = {"num_envs": 64, "discount": 0.99, "adjoint_clip": 3.0, "short_episodes": 0.25}
Settings = dict[str, Any]  # a value for every option of one method


def _task_sizes(env: Env, horizon: int | None) -> Settings:
    """The default sizes. horizon: the one that was chosen, if any."""
    horizon = horizon or min(_WINDOW_STEPS, key=lambda n: abs(math.log(n * env.dt / _WINDOW)))
    return {
        "horizon": horizon,
        "num_envs": 64 if horizon < _WINDOW_STEPS[-1] else 32,
        "hidden": (64, 64) if env.action_size <= _FEW_ACTIONS else (128, 128),
    }


@dataclass(frozen=True, kw_only=True)
class Method:
    """The options of both methods. docs/training.md has their defaults, which follow the task.

    num_envs, horizon: each update follows this many environments for this many steps.
    discount: the discount factor of each step. By default, it grows during the warm-up.
    learning_rate, cooldown: the actor's rate, and the last share of `steps` over which it falls
        linearly to zero.
    optimizer: "soap", which is Adam in the eigenbasis of each layer's gradients, or "adam".
    hidden: the widths of the default network's layers.
    inputs: how many leading entries of each result of `observe` the networks read. By default, all.
    normalize: whether observations are scaled by their running mean and standard deviation.
    noise: the standard deviation of the exploration noise, which is added before tanh. It falls to
        a quarter with the learning rate, and a learned one stays below that.
    short_episodes: the share of environments that restart after a twentieth of an episode, or
        one window. By default, episodes are short at first and grow during the warm-up.
    entropy: if above 0, the noise is learned, with a bonus of this weight on the actions' entropy.
        The weight is relative to the typical gradient of an action, and falls with the noise.
    adjoint_clip: at each step backwards, the norm of an environment's adjoint is clipped to this
        multiple of the geometric mean over the environments. False turns it off.
    gradient_clip: the same, for each environment's gradient with respect to the actor's weights.
    softening: the contact model for derivatives only, or False. A system's own takes precedence.
    self_collisions: False trains with no contacts within a robot, which can be many times quicker.
    """

    num_envs: int | None = None
    horizon: int | None = None
    discount: float | None = None
    learning_rate: float | None = None
    cooldown: float | None = None
    optimizer: str | None = None
    hidden: tuple[int, ...] | None = None
    inputs: int | None = None
    normalize: bool | None = None
    noise: float | None = None
    short_episodes: float | None = None
    entropy: float | None = None
    adjoint_clip: float | None = None
    gradient_clip: float | None = None
    softening: Softening | bool | None = None
    self_collisions: bool | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            vars(self)[name] = value if value is None else _OPTIONS[name][1](name, value)

    def settings(self, env: Env, resumed: Mapping[str, Any] | None = None) -> Settings:
        """A value for every option of this method: its own, or the task's, or the default.

        resumed: those of a run that an earlier version began, when tasks had other defaults too.
        """
        for name in env.training.keys() - {"steps", *_OPTIONS}:
            raise checks.unknown_name("training option", name, ("steps", *_OPTIONS))
        task = SHAC(**{name: x for name, x in env.training.items() if name != "steps"})
        layers = vars(task), vars(SHAC(**resumed or {})), vars(self)
        chosen = {name: x for layer in layers for name, x in layer.items() if x is not None}
        defaults = {name: default for name, (default, _) in _OPTIONS.items()}
        defaults |= _task_sizes(env, chosen.get("horizon"))
        values = defaults | ({} if isinstance(self, SHAC) else _WITHOUT_CRITIC) | chosen
        return {name: values[name] for name in vars(self)}


@dataclass(frozen=True, kw_only=True)
class BPTT(Method):
    """Plain APG: the gradient of the rewards in a window, by backpropagation through time.

    It sees nothing beyond the window, so its `horizon` ignores the task's. It has the options
    of `SHAC`, except `trace`, `likelihood_ratio` and those of the critic.
    """

    horizon: int | None = 64


@dataclass(frozen=True, kw_only=True)
class SHAC(Method):
    """Short-horizon actor-critic (Xu et al., 2022): a critic values what lies beyond the window.

    trace: λ of the actor's λ-return, which is the share of an adjoint that comes through the
        physics at each step. The critic's gradient gives the rest, and stands in for whatever
        `adjoint_clip` removes. At 1, as in the paper, only the end of a window uses the critic.
        By default, it adapts to how well the gradient predicts what the exploration noise does.
    likelihood_ratio: the weight of the gradient of that name, which needs no slope in the reward.
        By default, it adapts likewise.
    critic_hidden, critic_learning_rate: the widths of the critic's layers, and its learning rate.
    critic_steps: minibatch steps of the critic in each update.
    """

    trace: float | None = None
    likelihood_ratio: float | None = None
    critic_hidden: tuple[int, ...] | None = None
    critic_learning_rate: float | None = None
    critic_steps: int | None = None


SHAC.__doc__ = f"{SHAC.__doc__}\n    {Method.__doc__}"
