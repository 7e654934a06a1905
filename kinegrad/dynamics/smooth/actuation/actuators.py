"""From controls and activations to joint forces, as MuJoCo's `mj_fwdActuation`.

What differs between types of actuator is in `actuator_types.py` and `transmissions.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import BiasType, Disable, DynType, GainType
from kinegrad.dynamics.model.parameters import Model, Parameters
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import delay_lines
from kinegrad.dynamics.smooth.actuation.actuator_types import (
    BIASES,
    DYNAMICS,
    GAINS,
    ActuatorGroup,
    ForceLaw,
)
from kinegrad.dynamics.smooth.actuation.transmissions import Transmissions, period, spans_branches
from kinegrad.numerics.arrays import assemble, by_group, cat, clamp, clamp_where, rows
from kinegrad.numerics.linalg import dot

_LAST_SWITCHABLE_GROUP = 30  # `disableactuator` has one bit for each group up to this one


class Actuation(NamedTuple):
    joint_force: Array  # (nv,), as `qfrc_actuator`
    damping: Array  # (nv, nv): minus its derivative in velocity, as implicit integrators count it
    force: Array  # (nu,), as `actuator_force`


class ForceLinearization(NamedTuple):
    """(nu,) each: the force is `gain * input + bias` at one length and velocity, before limits."""

    gain: Array
    bias: Array
    bias_per_length: Array  # the partial derivatives of the bias
    bias_per_velocity: Array


def control_bounds(sys: Parameters) -> tuple[Array, Array]:
    """The lowest and highest control (nu,), infinite where an actuator has no limit."""
    limited, (low, high) = sys.structure.actuator_ctrllimited, sys.actuator_ctrlrange.T
    low, high = jnp.where(limited, low, -jnp.inf), jnp.where(limited, high, jnp.inf)
    if (is_muscle := sys.structure.actuator_dyntype == DynType.MUSCLE).any():
        return jnp.where(is_muscle, clamp(low, 0, 1), low), jnp.where(
            is_muscle, clamp(high, 0, 1), high
        )
    return low, high


def is_enabled(s: Structure) -> np.ndarray:
    """(nu,): whether neither the actuator's group nor actuation as a whole is disabled."""
    group = s.actuator_group.astype(np.int64)
    bit = np.clip(group, 0, _LAST_SWITCHABLE_GROUP)
    disabled = (group == bit) & (s.disableactuator >> bit & 1 == 1)
    enabled: np.ndarray = ~disabled & s.enabled(Disable.ACTUATION)
    return enabled


def stateful(s: Structure) -> np.ndarray:
    """The actuator that each activation belongs to."""
    return np.flatnonzero(s.actuator_actadr >= 0)


def _clamped_control(model: Model, state: State) -> Array:
    s, ctrl = model.structure, delay_lines.delayed_control(model, state.act, state.ctrl)
    limited = s.actuator_ctrllimited & s.enabled(Disable.CLAMPCTRL)
    return clamp_where(limited, ctrl, model.actuator_ctrlrange)


def activation_rate(model: Model, state: State) -> Array:
    """(na,), as `act_dot`. That of the delay lines is zero."""
    s, ids = model.structure, stateful(model.structure)
    dynprm, ctrl = rows(model.actuator_dynprm, ids), rows(_clamped_control(model, state), ids)

    def rate(kind: int, k: np.ndarray) -> Array:
        return DYNAMICS[kind].rate(rows(dynprm, k), rows(ctrl, k), rows(state.act, k))

    rates = jnp.where(is_enabled(s)[ids], by_group(s.actuator_dyntype[ids], rate, 0.0), 0.0)
    return jnp.pad(rates, (0, s.na - len(ids))) if s.delay_lines else rates


def next_activation(model: Model, act: Array, rate: Array) -> Array:
    """(na,): the activations one time step later, within their limits."""
    s, ids = model.structure, stateful(model.structure)
    if not len(ids) or not s.enabled(Disable.ACTUATION):
        return act

    def step_size(kind: int, k: np.ndarray) -> Array:
        return DYNAMICS[kind].step_size(rows(model.actuator_dynprm, ids[k]), s.substep)

    moved = act[: len(ids)] + rate[: len(ids)] * by_group(s.actuator_dyntype[ids], step_size, 0.0)
    moved = clamp_where(s.actuator_actlimited[ids], moved, rows(model.actuator_actrange, ids))
    return cat(moved, act[len(ids) :])


def _gain_and_bias(model: Model, length: Array, velocity: Array) -> tuple[Array, Array]:
    """(nu, 3) each: their coefficients of 1, length and velocity."""
    s = model.structure

    def evaluate(laws: dict[int, ForceLaw], kinds: np.ndarray, prm: Array) -> Array:
        def of_kind(kind: int, ids: np.ndarray) -> Array:
            group = ActuatorGroup(
                rows(prm, ids), rows(length, ids), rows(velocity, ids), model, ids
            )
            return laws[kind](group)

        return by_group(kinds, of_kind, np.zeros(3))

    gain = evaluate(GAINS, s.actuator_gaintype, model.actuator_gainprm)
    return gain, evaluate(BIASES, s.actuator_biastype, model.actuator_biasprm)


def linearize_force(model: Model, length: Array, velocity: Array) -> ForceLinearization:
    """For code that solves for a control, given the force that it needs."""

    def values(length: Array, velocity: Array) -> tuple[Array, Array]:
        terms = jnp.stack([jnp.ones_like(length), length, velocity], 1)
        gain, bias = _gain_and_bias(model, length, velocity)
        return dot(gain, terms), dot(bias, terms)

    ones = jnp.ones_like(length)  # actuators are independent, so one JVP serves them all
    (gain, bias), (_, per_length) = jax.jvp(lambda x: values(x, velocity), (length,), (ones,))
    _, (_, per_velocity) = jax.jvp(lambda v: values(length, v), (velocity,), (ones,))
    return ForceLinearization(gain, bias, per_length, per_velocity)


def nearest_setpoint(model: Model, setpoint: Array, length: Array) -> Array:
    """(nu,): a position servo on a rotation aims at the turn of `setpoint` nearest to `length`."""
    s, turn = model.structure, period(model)
    if turn is None:
        return setpoint
    is_servo = (s.actuator_gaintype == GainType.FIXED) & (s.actuator_biastype == BiasType.AFFINE)
    is_servo &= np.isin(s.actuator_dyntype, (DynType.NONE, DynType.INTEGRATOR))
    wraps = is_servo & (model.actuator_gainprm[:, 0] == -model.actuator_biasprm[:, 1]) & (turn > 0)
    turns = jnp.round((setpoint - length) / jnp.where(wraps, turn, 1.0))
    return setpoint - jnp.where(wraps, turn * turns, 0.0)


def _inputs(model: Model, state: State) -> Array:
    """(nu,): the control or the activation that each gain multiplies."""
    s, ids = model.structure, stateful(model.structure)
    ctrl, act = _clamped_control(model, state), state.act[: len(ids)]
    if s.actuator_actearly[ids].any():
        early = next_activation(model, act, activation_rate(model, state))
        act = jnp.where(s.actuator_actearly[ids], early, act)
    return jnp.where(s.actuator_actadr >= 0, assemble(s.nu, 0.0, (ids, act)), ctrl)


def _unlimited_force(
    model: Model, state: State, transmissions: Transmissions
) -> tuple[Array, Array]:
    """(nu,) each: `gain * input + bias`, and its derivative in the actuator's velocity."""
    enabled, (length, moment) = is_enabled(model.structure), transmissions
    inputs = nearest_setpoint(model, _inputs(model, state), length)

    def force(velocity: Array) -> Array:
        gain, bias = _gain_and_bias(model, length, velocity)
        total = jnp.where(enabled[:, None], gain * inputs[:, None] + bias, 0.0)
        constant, per_length, per_velocity = total.T
        value: Array = constant + per_length * length + per_velocity * velocity
        return value

    value, derivative = jax.jvp(force, (moment @ state.qvel,), (jnp.ones_like(length),))
    return value, derivative


def _is_unsaturated(limited: np.ndarray, x: Array, ranges: Array) -> Array:
    return ((ranges[:, 0] < x) & (x < ranges[:, 1])) | ~limited


def _limit_tendon_forces(model: Model, force: Array) -> tuple[Array, Array]:
    """Scale down the actuators of each tendon whose total force exceeds `tendon_actfrcrange`.

    Returns the forces (nu,), and whether each is unsaturated.
    """
    s, ranges = model.structure, model.tendon_actfrcrange
    if not s.tendon_actfrclimited.any():
        return force, jnp.ones(s.nu, bool)
    on_tendon = s.tendon_actuators
    total = (1.0 * on_tendon) @ force
    saturated = ~_is_unsaturated(s.tendon_actfrclimited, total, ranges)
    clamped = clamp_where(s.tendon_actfrclimited, total, ranges)
    excess = (total - clamped) / jnp.where(saturated & (total != 0), total, 1.0)
    return force * (1 - excess @ on_tendon), ~(saturated[:, None] & on_tendon).any(0)


def actuation(
    model: Model, state: State, transmissions: Transmissions, compensation: Array
) -> Actuation:
    """The actuators' forces, within the limits of tendons, then actuators, then joints.

    compensation: (nv,), the gravity compensation that counts towards the joints' force limits.
    """
    s, moment = model.structure, transmissions.moment
    if not s.enabled(Disable.ACTUATION):
        return Actuation(jnp.zeros(s.nv), jnp.zeros((s.nv, s.nv)), jnp.zeros(s.nu))
    force, per_velocity = _unlimited_force(model, state, transmissions)
    force, unsaturated = _limit_tendon_forces(model, force)
    unsaturated &= _is_unsaturated(s.actuator_forcelimited, force, model.actuator_forcerange)
    force = clamp_where(s.actuator_forcelimited, force, model.actuator_forcerange)

    joint_force = force @ moment + compensation
    limited = s.jnt_actfrclimited[s.dof_jntid] & np.isin(s.dof_jntid, s.topology.scalar)
    ranges = rows(model.jnt_actfrcrange, s.dof_jntid)
    unsaturated &= ~(s.dof_actuators.T & ~_is_unsaturated(limited, joint_force, ranges)).any(1)
    # As in MuJoCo, an actuator that couples two branches of the tree is integrated explicitly.
    damping = jnp.where(unsaturated & ~spans_branches(s), -per_velocity, 0.0)
    return Actuation(
        clamp_where(limited, joint_force, ranges), (moment.T * damping) @ moment, force
    )
