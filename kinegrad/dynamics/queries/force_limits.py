"""The controls at which actuators reach the limits of their force."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model.enums import DynType, TrnType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.smooth.actuation.transmissions import period, transmissions
from kinegrad.dynamics.smooth.kinematics import kinematics
from kinegrad.numerics.arrays import clamp, jit, rows

UNLIMITED_SATURATION = 1e3  # [s]: so long that no servo's force limit bounds its control
_FORCE_MARGIN = 1e-4  # of a force range, so that rounding cannot tip an actuator into saturation
_RINGING = 4  # force limits by which one saturated step changes the force; 2 span its whole range
_HARMLESS_SPEED = 0.5  # [rad/s, m/s] that one saturated step may add without counting as ringing
_ACCELERATING_SHARE = 0.5  # the part of a servo's force assumed to accelerate it, not bear a load
# These transmissions read no `Kinematics`, which would take longer to differentiate than the rest.
_WITHOUT_POSES = (TrnType.JOINT, TrnType.JOINTINPARENT, TrnType.TENDON)


def _force_limited(s: Structure) -> tuple[np.ndarray, np.ndarray]:
    """(nu,) each: the actuators that their own force range limits, and those that a joint's does.

    Only those without activation dynamics count, since their force follows the control at once.
    """
    is_direct = (s.actuator_dyntype == DynType.NONE) & actuators.is_enabled(s)
    limited = (s.jnt_actfrclimited & ~s.jnt_actgravcomp)[s.dof_jntid] & (
        s.dof_actuators.sum(1) == 1
    )
    limited &= np.isin(s.dof_jntid, s.topology.scalar)
    return is_direct & s.actuator_forcelimited, is_direct & s.dof_actuators[limited].any(0)


def can_saturate(s: Structure) -> bool:
    return bool(np.any(_force_limited(s)))


@jit
def effective_bounds(model: Model, state: State, duration: Array) -> tuple[Array, Array]:
    """The lowest and highest control (nu,) that are within range and still have an effect.

    A control that saturates its force has a zero gradient, so a planner that strayed there would
    never come back. A servo's force falls as it moves, so a control that is held for `duration`
    more seconds may start beyond the limit, by about as much as the force will fall.

    That is not so for a servo on a light link, which one saturated step throws into the opposite
    saturation. It would ring at hundreds of rad/s between two knots, where no cost sees it. A
    weak servo only trembles, and needs that room to use its strength.
    """
    s, bounds = model.structure, actuators.control_bounds(model)
    if not can_saturate(s):
        return bounds
    configuration = configuration_of(state)
    needs_poses = not np.isin(s.actuator_trntype, _WITHOUT_POSES).all()
    kin: Any = kinematics(model, configuration) if needs_poses else None
    length, moment = transmissions(model, configuration, kin)
    velocity = moment @ state.qvel
    gain, bias, per_length, per_velocity = actuators.linearize_force(model, length, velocity)
    turn = period(model)
    inverse_inertia = moment**2 @ model.dof_invweight0
    speed_per_force = inverse_inertia * s.timestep
    may_ring = (-per_velocity * speed_per_force > _RINGING) & (duration < UNLIMITED_SATURATION)

    by_actuator, by_joint = _force_limited(s)
    joint_range = rows(model.jnt_actfrcrange, np.where(by_joint, s.actuator_trnid[:, 0], 0))
    limits = (
        (by_actuator, 1.0, model.actuator_forcerange),
        (by_joint, model.actuator_gear[:, 0], joint_range),
    )
    for limited, gear, ranges in limits:
        if not limited.any():
            continue
        lower, upper = ranges.T  # forces
        is_strong = (upper - lower) / 2 * speed_per_force > _HARMLESS_SPEED * jnp.abs(gear)
        held = jnp.where(may_ring & is_strong, 0.0, duration)
        # Over the hold, the force changes by `force_change` at the present velocity. It also falls
        # by the fraction `decay` of itself, as it accelerates the actuator.
        force_change = per_length * velocity * held
        resistance = jnp.maximum(-per_velocity - per_length * held / 2, 0.0)
        decay = _ACCELERATING_SHARE * inverse_inertia * held * resistance
        force_per_ctrl, change = gear * gain, gear * force_change
        applies = limited & (force_per_ctrl != 0) & (True if turn is None else turn == 0)
        ctrl_per_force = 1 / jnp.where(applies, force_per_ctrl, 1.0)
        margin = _FORCE_MARGIN * (upper - lower)
        lower = lower + jnp.minimum(lower * decay, 0.0) - jnp.maximum(change, 0.0) + margin
        upper = upper + jnp.maximum(upper * decay, 0.0) - jnp.minimum(change, 0.0) - margin
        ends = [(force - gear * bias) * ctrl_per_force for force in (lower, upper)]
        low, high = (clamp(extreme(*ends), *bounds) for extreme in (jnp.minimum, jnp.maximum))
        applies &= jnp.isfinite(low + high)
        bounds = jnp.where(applies, low, bounds[0]), jnp.where(applies, high, bounds[1])
    return bounds
