"""MuJoCo's Hill-type muscle (chapter Modeling, section Muscles). Its tendon is inelastic.

The force is -F0 (FL(L) FV(V) act + FP(L)), where the length L and the velocity V of the fibres are
in units of their optimal length. Each function takes n muscles' rows of the parameters.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.numerics.arrays import clamp, columns

_TINY = 1e-15  # mjMINVAL


def _inverse(x: Array) -> Array:
    return 1 / jnp.where(x > _TINY, x, _TINY)


def _scaled(prm: Array, lengthrange: Array, acc0: Array, length: Array) -> tuple[Array, ...]:
    """The peak force F0, one over the optimal length, and L."""
    shortest, longest, force, scale = columns(prm[:, :4])
    per_length = _inverse((lengthrange[:, 1] - lengthrange[:, 0]) * _inverse(longest - shortest))
    peak = jnp.where(force < 0, scale * _inverse(acc0), force)
    return peak, per_length, shortest + (length - lengthrange[:, 0]) * per_length


def _force_length(fibre: Array, low: Array, high: Array) -> Array:
    """A bump of four parabolas, from 0 at `low` to 1 at the optimal length and to 0 at `high`."""
    x = clamp(
        jnp.where(fibre <= 1, (1 - fibre) * _inverse(1 - low), (fibre - 1) * _inverse(high - 1)),
        0,
        1,
    )
    return jnp.where(x < 0.5, 1 - 2 * x * x, 2 * (1 - x) ** 2)


def _force_velocity(speed: Array, plateau: Array) -> Array:
    """From 0 at the greatest speed of shortening, through 1 at rest, up to the `plateau`."""
    shortening = clamp(speed + 1, 0, jnp.inf) ** 2
    lengthening = plateau - clamp(plateau - 1 - speed, 0, jnp.inf) ** 2 * _inverse(plateau - 1)
    return jnp.where(speed <= 0, shortening, lengthening)


def gain(prm: Array, lengthrange: Array, acc0: Array, length: Array, velocity: Array) -> Array:
    """(n,): the active force at full activation."""
    peak, per_length, fibre = _scaled(prm, lengthrange, acc0, length)
    low, high, max_speed, _, plateau = columns(prm[:, 4:9])
    speed = velocity * (per_length * _inverse(max_speed))
    return -peak * _force_length(fibre, low, high) * _force_velocity(speed, plateau)


def bias(prm: Array, lengthrange: Array, acc0: Array, length: Array) -> Array:
    """(n,): the passive force, which is a parabola beyond the optimal length, and then a line."""
    peak, _, fibre = _scaled(prm, lengthrange, acc0, length)
    x = clamp((fibre - 1) * 2 * _inverse(prm[:, 5] - 1), 0, jnp.inf)
    return -peak * prm[:, 7] * jnp.where(x <= 1, x * x / 2, x - 0.5)


def activation_rate(dynprm: Array, ctrl: Array, act: Array) -> Array:
    """(n,): a first-order lag, which rises faster than it falls (Millard et al. 2013).

    Where the control equals the activation there is a kink. Each derivative there is that for an
    increase, so a muscle at zero has the derivatives from inside its range. So has one at 1.
    """
    ctrl, slowing, width = clamp(ctrl, 0, 1), 0.5 + 1.5 * clamp(act, 0, 1), dynprm[:, 2]
    rise, fall, excess = dynprm[:, 0] * slowing, dynprm[:, 1] / slowing, ctrl - act
    is_smooth = width >= _TINY
    x = clamp(excess / jnp.where(is_smooth, width, 1.0) + 0.5, 0, 1)
    rising = jnp.where(is_smooth, x**3 * (x * (6 * x - 15) + 10), 1.0 * (excess > 0))
    level = jax.lax.stop_gradient(act)
    of_ctrl, of_act = jnp.where(level < 1, rise, fall), jnp.where(level < 1, fall, rise)
    at_kink = (ctrl - level) * _inverse(of_ctrl) - (act - level) * _inverse(of_act)
    return jnp.where(
        ~is_smooth & (excess == 0), at_kink, excess * _inverse(fall + rising * (rise - fall))
    )
