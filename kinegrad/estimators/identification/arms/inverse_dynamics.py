"""An arm's inverse dynamics, and its Jacobian in the parameters, which is the regressor."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics import forward
from kinegrad.dynamics.model.parameters import pinned_model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators.parameter_space import ParameterSpace

_SLIDING_SPEED = 0.01  # [rad/s or m/s], above which dry friction has its full force


class ArmMotion(NamedTuple):
    qpos: Any
    qvel: Any
    qacc: Any
    ctrl: Any


@library_kernel
def _required_torque(sys: System, state: State, qacc: Array, sliding_speed: Array) -> Array:
    model = pinned_model(sys)
    friction = model.dof_frictionloss * jnp.tanh(state.qvel / sliding_speed)
    if model.structure.ntendon:
        moment = tendons.paths(model, forward.configuration_of(state)).moment
        friction += (
            model.tendon_frictionloss * jnp.tanh(moment @ state.qvel / sliding_speed) @ moment
        )
    return friction - forward.smooth_dynamics(model, state, qacc).force_residual


def needed_torque(
    sys: System, fields: dict[str, Any], motion: ArmMotion, sliding_speed: float = _SLIDING_SPEED
) -> Array:
    """(samples, nv): the torque that a motion needs beyond the actuators', out of contact."""
    sys, default_state = dataclasses.replace(sys, **fields), sys.state()

    def one(x: ArmMotion) -> Array:
        state = dataclasses.replace(default_state, qpos=x.qpos, qvel=x.qvel, ctrl=x.ctrl)
        return _required_torque(sys, state, x.qacc, jnp.asarray(sliding_speed, float))

    return jax.vmap(one)(motion)


def torque_regressor(
    sys: System,
    fields: dict[str, Any],
    field_jacobians: dict[str, Any],
    motion: ArmMotion,
    sliding_speed: float = _SLIDING_SPEED,
) -> Array:
    """(parameters, samples, nv): the regressor."""

    def column(tangents: dict[str, Any]) -> Any:
        return jax.jvp(
            lambda x: needed_torque(sys, x, motion, sliding_speed), (fields,), (tangents,)
        )[1]

    return jnp.asarray(jax.vmap(column)(field_jacobians))


def random_motion(sys: System, count: int) -> ArmMotion:
    qpos, qvel, qacc = np.random.default_rng(0).normal(size=(3, count, sys.nv))
    return ArmMotion(1.5 * qpos, qvel, 3 * qacc, np.zeros((count, sys.nu)))


def is_arm(sys: System) -> bool:
    s = sys.structure
    return s.nq == s.nv and not s.sensor_lines_start and not s.eq_active0.any()


def check_arm(space: ParameterSpace, what: str, allowed: tuple[str, ...] = ()) -> None:
    """allowed: the targets, other than fields of the model, that the caller can estimate."""
    if not is_arm(space.sys):
        raise ArgumentError(
            f"{what} needs only hinges and slides, no equality constraints, and actuators without "
            "activations or delays. sysid.fit takes any model."
        )
    if names := [e.name for e in space.entries if e.is_log_parameter and e.target not in allowed]:
        raise ArgumentError(f"{what} cannot take {names[0]}. Leave that to sysid.fit.")
