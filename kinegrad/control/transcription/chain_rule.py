"""The Jacobian of several steps under one control, as a product of those of single steps.

That costs less than pushing tangents through all the steps. A Jacobian here is [A B] transposed.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import resident, unread
from kinegrad.dynamics import stepping
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.stepping import Motion
from kinegrad.dynamics.system import System
from kinegrad.numerics import loops


def linearize_steps(sys: System, state: State, steps: int, coarse: Array) -> tuple[Motion, Array]:
    """The motion after this many steps under `state.ctrl`, and its Jacobian.

    coarse: whether to take the last step's Jacobian for that of every step. The last serves best,
        because a servo that saturates does so early, and would seem to have no effect at all.
    """
    first = jnp.where(coarse, np.int32(steps - 1), np.int32(0))

    def skip(_: Array, motion: Motion) -> Motion:
        return stepping.step_kernel(sys, dataclasses.replace(state, **motion))[0]

    def differentiate(k: Array, carry: tuple[Motion, Array]) -> tuple[Motion, Array]:
        motion, jacobian = stepping.linearize_kernel(sys, dataclasses.replace(state, **carry[0]))
        jacobian = resident(jacobian)
        return motion, jax.lax.cond(k == first, lambda: jacobian, lambda: _then(carry[1], jacobian))

    n = 2 * sys.nv + sys.na
    nothing = resident(unread(jax.ShapeDtypeStruct((n + sys.nu, n), state.qvel.dtype)))
    motion = loops.for_range(0, first, skip, stepping.motion_of(state))
    motion, jacobian = loops.for_range(first, steps, differentiate, (motion, nothing))
    return motion, jax.lax.cond(coarse, lambda: _power(jacobian, steps), lambda: jacobian)


def _then(earlier: Array, later: Array) -> Array:
    n = later.shape[1]
    return resident(earlier @ later[:n] + jnp.pad(later[n:], ((n, 0), (0, 0))))


def _power(jacobian: Array, steps: int) -> Array:
    """That of this many equal steps, by repeated squaring."""

    def square(power: Array, is_odd: Any) -> Any:
        power = _then(power, power)
        return jax.lax.cond(is_odd, lambda: _then(power, jacobian), lambda: power), None

    bits = np.array([digit == "1" for digit in f"{steps:b}"[1:]])
    power: Array = jax.lax.scan(square, jacobian, bits)[0]
    return power
