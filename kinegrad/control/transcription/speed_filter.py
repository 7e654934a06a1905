"""A predictive safety filter that keeps joints within their speed limits at every physics step.

It simulates a control for as long as that will be held. If a joint gets too fast, it corrects the
control by a Gauss-Newton step within the bounds, and simulates again. The step's model has no
contacts, so it corrects a joint that bears on something too little, and the secant method then
scales that joint's corrections up. A control that is safe is never changed.

On a joint whose force lags its control, it limits what `speed_response.ActivationLag` foresees.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.constraints.speed_limits import driven_dofs, lagging_dofs
from kinegrad.control.transcription.speed_response import ActivationLag, immediate_response
from kinegrad.dynamics import stepping
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries import force_limits
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.stepping import Motion
from kinegrad.dynamics.system import System
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import clamp, pick
from kinegrad.numerics.box_qp import box_qp
from kinegrad.numerics.jax_shims import while_loop

_MAX_CORRECTIONS = 8
_PATIENCE = 3  # corrections, after which no actuator may saturate
_GAIN_GROWTH, _MAX_GAIN = 5.0, 100.0  # in one correction, and in all
_AIM = 0.005  # of a limit: how far inside it a correction aims, since its model is approximate
_FORCE_MARGIN = 0.05  # of a force range: how far a correction stays from saturation
# A joint that is too fast is corrected at the expense of the others' speeds, by this weight. One
# that starts at over `_BRAKING` times its limit may be beyond help, and gets the inverse weight.
_PRIORITY, _BRAKING = 100.0, 1.05


class _HeldControl(NamedTuple):
    """What a control does while it is held. The arrays are (nv,)."""

    reached: Motion
    excess: Array  # the largest by which each velocity is beyond its limit, with its sign
    safe_velocity: Array  # the last before it was
    safe_travel: Array  # the displacement until then
    worst_step: Array  # that of `excess`, or else the last
    meanwhile: Array  # the speed that is allowed before the last step


class _Attempt(NamedTuple):
    ctrl: Array
    reached: Motion  # under the control before this one, unless the two are equal
    targeted: Array  # (nv,): the excess that this control should remove
    gain: Array  # (nv,): by how much the model has been seen to overstate each joint's response
    corrections: Array
    again: Array


_Step = Callable[[Motion, Array], Motion]  # one physics step under a control
# Takes the number of corrections so far. Gives a control, and the excess that it should remove.
_Correction = Callable[[Array, _HeldControl, Array], tuple[Array, Array]]


def filtered_control(physics: Any, sys: System, state: State, ctrl: Array, steps: Array) -> Array:
    """`physics.safe_control`. Its derivative is that of `ctrl`, or NaN if the filter has acted."""
    physics, *constants = jax.lax.stop_gradient((physics, sys, state, ctrl))
    return _in_place_of(ctrl, physics.safe_control(*constants, steps))


@jax.custom_jvp
def _in_place_of(ctrl: Array, safe: Array) -> Array:
    return safe


@_in_place_of.defjvp
def _in_place_of_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    ctrl, safe = primals
    return safe, tangents[0] * jnp.where(jnp.all(ctrl == safe), 1.0, jnp.nan)


def filter_physics(
    sys: System,
    model: Model,
    state: State,
    ctrl: Array,
    steps: Any,
    max_speed: Array,
    bounds: tuple[Array, Array],
) -> tuple[Array, Motion]:
    """A control near `ctrl` that is safe for this many steps, and the motion that it leads to."""
    s = sys.structure
    lag = ActivationLag(model, state, steps, bounds) if lagging_dofs(s).any() else None
    kept = driven_dofs(s) | lagging_dofs(s)

    def step(motion: Motion, ctrl: Array) -> Motion:
        return stepping.step_kernel(sys, dataclasses.replace(state, **motion, ctrl=ctrl))[0]

    def correct(ctrl: Array, held: _HeldControl, count: Array) -> tuple[Array, Array]:
        if lag is None:
            response, force_per_ctrl = immediate_response(model, state, steps * s.timestep)
        else:
            response, force_per_ctrl = lag.response(held.worst_step)
        if not force_limits.can_saturate(s):
            return _corrected(kept, state, ctrl, response, held.excess, max_speed, bounds)
        direction, acts_on = held.excess @ force_per_ctrl, jnp.abs(force_per_ctrl)
        brakes = jnp.where(_must_brake(state.qvel, max_speed), 1.0, 0.0) @ acts_on > 0
        # If a saturated actuator cannot hold its joint, its neighbours must give way, and the
        # linear model holds only once none of them is saturated.
        low, high = force_limits.effective_bounds(model, state, jnp.zeros(()))
        overpowered = jnp.where(direction > 0, ctrl <= low, (direction < 0) & (ctrl >= high))
        gentle = (jnp.any(overpowered & ~brakes) | (count >= _PATIENCE)) & ~brakes
        box = pick(gentle, (clamp(low, *bounds), clamp(high, *bounds)), bounds)
        eased = clamp(_unsaturated(model, state, ctrl, held, direction), *box)
        # The joints that this affects must be simulated again before they are corrected.
        is_stale = (acts_on @ jnp.abs(eased - ctrl) > 0) | jnp.any(gentle & (eased != ctrl))
        excess = jnp.where(is_stale, 0.0, held.excess)
        return _corrected(kept, state, eased, response, excess, max_speed, box)

    return _iterate(s, step, correct, stepping.motion_of(state), ctrl, steps, max_speed, lag)


def filter_dynamics(
    sys: System,
    dynamics: Callable[[System, State, Array], State],
    state: State,
    ctrl: Array,
    steps: Any,
    max_speed: Array,
) -> tuple[Array, Motion]:
    """`filter_physics` for the user's own dynamics, whose model is their derivative."""
    s, start = sys.structure, stepping.motion_of(state) | {"ctrl": state.ctrl}

    def step(motion: Motion, ctrl: Array) -> Motion:
        after = dynamics(sys, dataclasses.replace(state, **motion), ctrl)
        return stepping.motion_of(after, (*motion,))

    def correct(ctrl: Array, held: _HeldControl, count: Array) -> tuple[Array, Array]:
        def velocity(ctrl: Array) -> Array:
            return loops.for_range(0, steps, lambda _, motion: step(motion, ctrl), start)["qvel"]

        response, bounds = jax.jacfwd(velocity)(ctrl), actuators.control_bounds(sys)
        return _corrected(driven_dofs(s), state, ctrl, response, held.excess, max_speed, bounds)

    return _iterate(s, step, correct, start, ctrl, steps, max_speed, None)


def _iterate(
    s: Structure,
    step: _Step,
    correct: _Correction,
    start: Motion,
    ctrl: Array,
    steps: Any,
    max_speed: Array,
    lag: ActivationLag | None,
) -> tuple[Array, Motion]:
    limit = jnp.where(driven_dofs(s) | (lag is not None and lag.dofs), max_speed, jnp.inf)

    may_amplify = ~_must_brake(start["qvel"], max_speed)

    def attempt(last: _Attempt) -> _Attempt:
        ctrl, held = last.ctrl, _hold(s, step, start, last.ctrl, steps, limit, lag)
        is_left = may_amplify & (held.excess * last.targeted > 0)
        share_left = jnp.where(is_left, held.excess / jnp.where(is_left, last.targeted, 1.0), 0.0)
        gain = jnp.minimum(last.gain / jnp.maximum(1 - share_left, 1 / _GAIN_GROWTH), _MAX_GAIN)
        amplified = held._replace(excess=gain * held.excess)
        is_unsafe = jnp.any(jnp.abs(held.excess) > 0) & (last.corrections < _MAX_CORRECTIONS)
        better, targeted = jax.lax.cond(
            is_unsafe,
            lambda: correct(ctrl, amplified, last.corrections),
            lambda: (ctrl, held.excess),
        )
        again = jnp.any(better != ctrl) & jnp.isfinite(better).all()
        ctrl = jnp.where(again, better, ctrl)
        return _Attempt(ctrl, held.reached, targeted / gain, gain, last.corrections + 1, again)

    zero = jnp.zeros_like(limit)
    first = _Attempt(ctrl, start, zero, zero + 1, jnp.int32(0), jnp.array(True))
    end: _Attempt = while_loop(lambda last: last.again, attempt, first)
    return end.ctrl, end.reached


def _hold(
    s: Structure,
    step: _Step,
    start: Motion,
    ctrl: Array,
    steps: Any,
    limit: Array,
    lag: ActivationLag | None,
) -> _HeldControl:
    """A joint that starts too fast must get no faster, and must be within its limit at the end."""

    def one_step(k: Array, held: _HeldControl) -> _HeldControl:
        reached, meanwhile = step(held.reached, ctrl), held.meanwhile
        watched = velocity = reached["qvel"]
        if lag is not None:
            watched = lag.foreseen(held.reached, velocity)
            too_early = lag.dofs & (k == 0)  # for the control to have any effect
            meanwhile = jnp.where(too_early, jnp.maximum(meanwhile, jnp.abs(watched)), meanwhile)
        allowed = jnp.where(k == steps - 1, limit, meanwhile)
        excess = watched - clamp(watched, -allowed, allowed)
        is_worse = jnp.abs(excess) > jnp.abs(held.excess)
        excess = jnp.where(is_worse, excess, held.excess)
        return _HeldControl(
            reached,
            excess,
            jnp.where(excess == 0, velocity, held.safe_velocity),
            held.safe_travel + jnp.where(excess == 0, s.timestep * velocity, 0.0),
            jnp.where(is_worse, k, held.worst_step).astype(jnp.int32),
            meanwhile,
        )

    zero, last = jnp.zeros_like(limit), jnp.full(s.nv, steps - 1, jnp.int32)
    meanwhile = jnp.maximum(limit, jnp.abs(start["qvel"]))
    held: _HeldControl = loops.for_range(
        0, steps, one_step, _HeldControl(start, zero, start["qvel"], zero, last, meanwhile)
    )
    return held


def _must_brake(qvel: Array, max_speed: Array) -> Array:
    return jnp.abs(qvel) > _BRAKING * max_speed


def _corrected(
    kept: np.ndarray,
    state: State,
    ctrl: Array,
    response: Array,
    excess: Array,
    max_speed: Array,
    bounds: tuple[Array, Array],
) -> tuple[Array, Array]:
    """The control within the bounds that removes each velocity's `excess`, and that excess.

    It keeps the other velocities as they are, as far as it can, by least squares.
    kept: (nv,), the dofs whose limits the filter keeps.
    response: (nv, nu), the change of velocity per unit of control.
    """
    limited, too_fast = kept & (max_speed < jnp.inf), excess != 0
    priority = jnp.where(_must_brake(state.qvel, max_speed), 1 / _PRIORITY, _PRIORITY)
    # An unlimited joint gets a little weight, or any control at all could be spent on the others.
    weight = jnp.where(too_fast, priority, jnp.where(limited, 1.0, kept / _PRIORITY))
    error = jnp.where(too_fast, excess + jnp.sign(excess) * _AIM * max_speed, 0.0)
    hessian = (response.T * weight) @ response
    diagonal = jnp.diagonal(hessian)
    regularization = jnp.where(diagonal > 0, np.finfo(diagonal.dtype).eps ** 0.75 * diagonal, 1.0)
    low, high = jnp.minimum(bounds[0] - ctrl, 0.0), jnp.maximum(bounds[1] - ctrl, 0.0)
    change, _ = box_qp(hessian + jnp.diag(regularization), (weight * error) @ response, low, high)
    return clamp(ctrl + change, *bounds), excess


def _unsaturated(
    model: Model, state: State, ctrl: Array, held: _HeldControl, direction: Array
) -> Array:
    """`ctrl`, less any part that saturates an actuator as it drives a joint through its limit.

    direction: (nu,), positive where a control is too high, and negative where it is too low.
    """
    qpos = manifold.move_position(model.structure, state.qpos, held.safe_travel)
    last_safe = dataclasses.replace(state, qpos=qpos, qvel=held.safe_velocity)
    low, high = force_limits.effective_bounds(model, last_safe, jnp.zeros(()))
    margin = _FORCE_MARGIN * (high - low)
    ctrl = jnp.where((direction > 0) & (ctrl > high), high - margin, ctrl)
    return jnp.where((direction < 0) & (ctrl < low), low + margin, ctrl)
