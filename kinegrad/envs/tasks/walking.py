"""A task for any legged robot with a free base and torque motors: follow a commanded velocity."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.model.enums import JointType
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import frames
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.envs.environment import Env, Options, merge_options
from kinegrad.envs.records import Transition
from kinegrad.envs.tasks.common import perturbed_state, squared_norm, world_from_base
from kinegrad.errors import ArgumentError

_CONTROL_PERIOD = 0.02  # [s], between actions
# The lowest and the highest command: forward [m/s], left [m/s] and turning [rad/s].
_COMMAND_RANGE = np.array([[-0.5, -0.3, -0.8], [1.0, 0.3, 0.8]])
# A torque is the action plus a PD controller about the pose. All are in units of the motor's limit.
_ACTION_SCALE = 0.5
_KP = 0.6  # per radian from the pose
_KD = 0.012  # per rad/s


@dataclass(frozen=True)
class GaitSettings:
    """The steps that the shaped reward asks for. `walking` describes the fields."""

    feet: Sequence[str]
    phases: Sequence[float]
    keyframe: str | int = "home"
    frequency: float = 2.0
    lift: float = 0.06


def walking(
    sys: System,
    feet: Sequence[str],
    phases: Sequence[float],
    *,
    keyframe: str | int = GaitSettings.keyframe,
    frequency: float = GaitSettings.frequency,
    lift: float = GaitSettings.lift,
    **changes: Any,
) -> Env:
    """Follow a random command: forward and left [m/s] and turning [rad/s]. That is the `task`.

    The first two are in the base's axes, and turning is about its z axis.
    sys: one free joint, then hinges that each have a torque motor with a control range.
    feet: sites, bodies or geoms. phases: for each, the share of a cycle at which it lifts off.
    keyframe: a standing pose. frequency [Hz], lift [m]: the rate and the height of the steps.
    changes: arguments of `Env`.

    An action, at 50 Hz, is a torque on top of a PD controller about the pose. The reward is 1 at
    the command. Training maximises a `shaped_reward`, which a new `reward` also replaces.
    """
    gait = GaitSettings(feet, phases, keyframe, frequency, lift)
    return Env(**merge_options(walking_options(sys, gait), changes))


def _driven_dofs(sys: System) -> np.ndarray:
    joints, s = sys.actuator_trnid[:, 0], sys.structure
    legged = (
        sys.nq > 7 and s.jnt_type[0] == JointType.FREE and np.all(s.jnt_type[1:] == JointType.HINGE)
    )
    motors = not (s.actuator_trntype.any() or s.actuator_biastype.any() or sys.na)
    if not (legged and motors and s.actuator_ctrllimited.all()):
        raise ArgumentError(
            "walking needs one free joint, then hinges, and torque motors with a ctrlrange. For "
            "another robot, write an envs.Env."
        )
    return np.asarray(s.jnt_dofadr[joints])


def walking_options(sys: System, gait: GaitSettings) -> Options:
    check_system(sys)
    dofs, phases = _driven_dofs(sys), checks.as_array("phases", gait.phases)
    checks.check_shape("phases", phases, (len(gait.feet),), "this many feet")
    pose = np.asarray(sys.state(gait.keyframe).qpos)

    def foot_heights(sys: System, state: State) -> Array:
        return jnp.stack([frames.of_frame(sys, state, foot, "position")[2] for foot in gait.feet])

    standing_heights = np.asarray(foot_heights(sys, sys.state(gait.keyframe)))

    def reset(sys: System, key: Array) -> tuple[State, Array]:
        state_key, command_key = jax.random.split(key)
        state = perturbed_state(sys, state_key, gait.keyframe, 0.05)
        state = state.replace(qpos=state.qpos.at[2].set(pose[2] + 0.02))
        return state, jax.random.uniform(command_key, (3,), float, *_COMMAND_RANGE)

    def torque(sys: System, state: State, action: Array) -> Array:
        pd = _KP * (pose - state.qpos)[dofs + 1] - _KD * state.qvel[dofs]
        gear_sign = jnp.sign(sys.actuator_gear[:, 0])
        return jnp.multiply(sys.actuator_ctrlrange[:, 1], _ACTION_SCALE * action + gear_sign * pd)

    def observe(sys: System, t: Transition) -> Any:
        x, rotation = t.state, world_from_base(t.state)
        clock = jnp.sin(2 * np.pi * gait.frequency * x.time + np.r_[0, np.pi / 2])
        return rotation[2], x.qvel[:3] @ rotation, x.qvel[3:], x.qpos[7:] - pose[7:], t.task, clock

    def velocity_error(t: Transition) -> Array:
        planar = (t.state.qvel[:3] @ world_from_base(t.state))[:2]
        return jnp.asarray((jnp.append(planar, t.state.qvel[5]) - t.task) * np.r_[1, 1, 0.5])

    def shaped_reward(sys: System, t: Transition) -> Array:
        x = t.state
        clearance = gait.lift * jax.nn.relu(jnp.sin(2 * np.pi * (gait.frequency * x.time - phases)))
        cost = (
            4 * squared_norm(velocity_error(t))
            + 2 * (x.qpos[2] / pose[2] - 1) ** 2
            + 6 * squared_norm(world_from_base(x)[2, :2])
            + 0.4 * squared_norm((foot_heights(sys, x) - standing_heights - clearance) / gait.lift)
            + 0.1 * squared_norm(x.qpos[7:] - pose[7:])
            + 0.02 * squared_norm(x.qvel[2:5])
            + 0.02 * squared_norm(t.action)
        )
        return 4 - jnp.log1p(cost)

    def has_fallen(sys: System, t: Transition) -> Array:
        return jnp.logical_or(t.state.qpos[2] < pose[2] / 2, world_from_base(t.state)[2, 2] < 0.5)

    return {
        "sys": sys,
        "reset": reset,
        "observe": observe,
        "reward": lambda sys, t: jnp.exp(-4 * squared_norm(velocity_error(t))),
        "shaped_reward": shaped_reward,
        "terminate": has_fallen,
        "action_to_ctrl": torque,
        "substeps": max(round(_CONTROL_PERIOD / sys.timestep), 1),
        "episode_length": 400,
        "training": {"steps": 1_000_000, "discount": 0.97, "noise": 0.2, "hidden": (128, 64)},
    }
