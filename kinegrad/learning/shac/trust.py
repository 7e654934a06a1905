"""How far to trust the physics' gradient, and the likelihood-ratio gradient that makes up for it.

The exploration noise n of one step changes the return by g·n to first order, where g is the
action's gradient. The advantage A is what really came of all the noise, with the critic's error.
Their ratio

    explained = rms(g·n) / rms(A)

is measured in every update. When it is large, the gradient promises more than happens, as it does
through chaotic contacts, and the trace is shortened. When it is small, the return moves for reasons
that have no slope, such as a flat reward or a termination. Then the trace is lengthened, and the
likelihood-ratio gradient A n / sigma² (Williams 1992) is mixed in, which needs no slope. It fades
out where the critic foresees the returns almost exactly, since then nothing is left to explain.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kinegrad.learning.collectives import global_mean

_TARGET = 0.3  # of `explained`
_FIRST_SPAN = 0.15  # [s]. A trace of lambda has a span of -1 / log(lambda) steps.
_LONGEST_SPAN = 0.6  # of a window
_RATE = 0.02  # the most by which the span's logarithm changes in an update
_MAX_WEIGHT = 0.4  # of the likelihood-ratio gradient, where the physics explains nothing
_LEAST_SIZE = 0.6  # of that gradient beside the physics', since a critic's slope can be wrong
_SMALL_ERROR = 0.02  # the critic's, relative to the returns' variance, below which that fades


class Advantages(NamedTuple):
    values: Array  # (steps, environments): the returns less the critic's values, with a mean of 0
    return_variance: Array  # over all states

    @property
    def variance(self) -> Array:
        return global_mean(self.values**2)


def _bounded(log_span: Array, longest: ArrayLike) -> Array:
    return jnp.maximum(jnp.minimum(log_span, jnp.log(longest)), 0).astype(jnp.float32)


def first_log_span(dt: float, horizon: int) -> Array:
    return _bounded(jnp.log(_FIRST_SPAN / dt), _LONGEST_SPAN * horizon)


def trace(log_span: Array) -> Array:
    return jnp.exp(-jnp.exp(-log_span))


def explained(action_gradients: Array, std: Array, advantages: Advantages) -> Array:
    """The ratio above, or its target where there is no noise or no advantage to measure it by."""
    predicted = global_mean(jnp.sum((action_gradients * std) ** 2, -1))
    ratio = jnp.sqrt(predicted / advantages.variance)
    return jnp.where(jnp.isfinite(ratio) & jnp.any(std > 0), ratio, _TARGET)


def next_log_span(log_span: Array, explained: Array, rewards: Array) -> Array:
    """rewards (steps, environments): one that equals the last is on a flat part.

    There the physics has no slope to carry back, and a long trace would only hold off the critic's.
    """
    sloped = global_mean(rewards[1:] != rewards[:-1]) if len(rewards) > 1 else 1.0
    change = _RATE * jnp.clip(jnp.log(_TARGET / explained), -1, 1)
    return _bounded(log_span + change, _LONGEST_SPAN * len(rewards) * sloped)


def likelihood_ratio_weight(explained: Array, advantages: Advantages, actions: int) -> Array:
    share = jnp.minimum(explained / _TARGET, 1)
    least = _LEAST_SIZE * share * _TARGET / math.sqrt(actions)
    surprise = jnp.sqrt(advantages.variance / (_SMALL_ERROR * advantages.return_variance))
    return jnp.fmin(surprise, 1) * jnp.maximum(_MAX_WEIGHT * (1 - share) ** 1.5, least)


def likelihood_ratio_gradients(advantages: Array, noise: Array, std: Array) -> tuple[Array, Array]:
    """The loss's gradients in the mean of each action and in its log sigma, shaped like `noise`."""
    precision, loss = jnp.where(std > 0, std**-2, 0), -advantages[..., None]
    return loss * noise * precision, loss * (noise**2 - std**2) * precision
