"""Delay compensation: predicting where the plant will be when a control reaches it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kinegrad.control.transcription.user_dynamics import Dynamics
from kinegrad.dynamics import stepping
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.numerics.jax_shims import while_loop

MEMORY = 2.25  # declared latencies for which controls are remembered, as they may come late
_CAPACITY = 64  # controls in that time; any more are merged
_SLACK = 1e-3  # of a time step, so that rounding adds no step


class SentControls(NamedTuple):
    """The last controls returned, oldest first. The oldest is taken to have always acted."""

    ctrls: Array  # (n, nu)
    ages: Array  # (n,) [s], at the last measurement


def nothing_sent(ctrl: Array, latency: float) -> SentControls:
    count = _CAPACITY if latency else 1
    return SentControls(jnp.tile(ctrl, (count, 1)), jnp.full(count, MEMORY * latency, ctrl.dtype))


def with_control(sent: SentControls, ctrl: Array, elapsed: Array, latency: float) -> SentControls:
    """With `ctrl` added. It replaces the newest control if that was sent only just before."""
    if not latency:
        return SentControls(ctrl[None], sent.ages)
    ages = sent.ages + elapsed
    crowded = ages[-1] < MEMORY * latency / (_CAPACITY - 2)
    earlier = jnp.where(crowded, sent.ctrls[:-1], sent.ctrls[1:])
    return SentControls(
        jnp.concatenate([earlier, ctrl[None]]), jnp.where(crowded, ages, jnp.append(ages[1:], 0.0))
    )


def under_sent(
    sys: System,
    dynamics: Dynamics | None,
    state: State,
    sent: SentControls,
    delay: Array,
    duration: Array,
) -> State:
    """The state after `duration` [s], if each control acts once it is `delay` [s] old."""
    arrivals = (delay - sent.ages).at[0].set(-math.inf)
    ends = jnp.append(arrivals[1:], math.inf)

    def mean_control(_: State, start: Array) -> Array:
        end = jnp.minimum(start + sys.timestep, duration)
        overlaps = jnp.clip(ends, start, end) - jnp.clip(arrivals, start, end)
        return overlaps @ sent.ctrls / overlaps.sum()

    return under_feedback(sys, dynamics, state, mean_control, duration)[0]


def under_feedback(
    sys: System,
    dynamics: Dynamics | None,
    state: State,
    control: Callable[[State, Array], Array],
    duration: Array,
) -> tuple[State, Array]:
    """The state after `duration` [s] under `control(state, seconds since the start)`.

    Also the mean of that control, or NaN if the duration is zero.
    """
    s, steps = sys.structure, duration / sys.timestep

    def advance(carry: tuple[Array, State, Array]) -> tuple[Array, State, Array]:
        done, before, total = carry
        ctrl = control(before, done * sys.timestep)
        if dynamics is None:
            after = dataclasses.replace(before, ctrl=ctrl)
            after = dataclasses.replace(after, **stepping.step_kernel(sys, after)[0])
        else:
            after = dynamics(sys, before, ctrl)
        overshoot = jnp.maximum(done + 1 - steps, 0.0)  # the last step may be part of one
        after = manifold.move(s, after, overshoot * manifold.difference(s, before, after))
        return done + 1, after, total + (1 - overshoot) * ctrl

    start = (jnp.zeros_like(steps), state, jnp.zeros(s.nu))
    done, end, total = while_loop(lambda carry: carry[0] < steps - _SLACK, advance, start)
    return dataclasses.replace(end, time=state.time + duration), total / jnp.minimum(done, steps)
