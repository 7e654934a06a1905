"""A task for any legged robot with a free base: follow a commanded velocity."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.legged.stances import Pose
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.envs.environment import Env, Options
from kinegrad.envs.records import Transition
from kinegrad.envs.tasks import walkers
from kinegrad.envs.tasks.common import perturbed_state, squared_norm, world_from_base
from kinegrad.envs.tasks.walkers import Walker
from kinegrad.errors import ArgumentError

_SPREAD = 0.05  # of each position and velocity at the start
_DROP = 0.02  # [m] from which the robot starts, so that no foot is in the ground
# The reward foretells a fall within a stride, and a gait is learned far sooner with little noise.
_TRAINING = {"discount": 0.975, "noise": 0.4}


def walking(
    sys: System,
    feet: Sequence[str] | None = None,
    phases: Sequence[float] | None = None,
    *,
    pose: Pose = None,
    gait: str | None = None,
    frequency: float | None = None,
    lift: float | None = None,
    **changes: Any,
) -> Env:
    """Follow a random command: forward and left [m/s] and turning [rad/s]. That is the `task`.

    The feet, the stance and the gait follow from the model, as in `costs.walking`.
    sys: a free base on two or four legs, with torque motors or position servos.
    feet, pose, gait: as in `costs.walking`, with the gait by its name.
    phases: for each of `feet`, the share of a cycle at which it lifts off. Then nothing is
        measured, so any number of legs will do. The pose, by default the keyframe "home", must
        stand on the floor and face along x, and the steps are by default at 2 Hz and 6 cm high.
    frequency [Hz], lift [m]: the rate and the height of the steps.
    changes: arguments of `Env`.

    Actions come at 50 Hz. Each moves a servo's setpoint from the pose, or is a motor's torque on
    top of a PD controller about the pose. The reward is 1 for an upright robot that follows the
    command in step with the gait. Unless `phases` is given, training leaves out self-collisions.
    """
    check_system(sys)
    feet = [feet] if isinstance(feet, str) else feet
    if phases is None:
        walker = walkers.found_walker(sys, pose, feet, gait)
    elif feet is None or gait is not None:
        raise ArgumentError("phases needs feet=, and takes the place of gait=.")
    else:
        walker = walkers.described_walker(sys, pose, feet, phases)
    given = {"frequency": frequency, "lift": lift}
    timing = {name: checks.positive_float(name, x) for name, x in given.items() if x is not None}
    walker = dataclasses.replace(walker, gait=walker.gait._replace(**timing))
    training = _TRAINING | {"self_collisions": phases is not None}
    return Env(**{**walking_options(sys, walker), "training": training, **changes})


def walking_options(sys: System, walker: Walker) -> Options:
    s, gait, pose = sys.structure, walker.gait, walker.qpos
    base, base_dof = s.jnt_qposadr[walker.base], s.jnt_dofadr[walker.base]
    coordinates, dofs = s.jnt_qposadr[walker.joints], s.jnt_dofadr[walker.joints]
    action_to_ctrl = walkers.action_to_ctrl(sys, walker)
    standing = sys.state(qpos=pose)
    standing = standing.replace(ctrl=action_to_ctrl(sys, standing, jnp.zeros(sys.nu)))
    standing_heights = np.asarray(walker.foot_heights(sys, standing))

    def world_from_heading(x: State) -> Array:
        return world_from_base(x, base) @ walker.axes

    def twist(x: State) -> Array:
        """The base's linear and then its angular velocity, along forward, left and up."""
        linear, angular = x.qvel[base_dof : base_dof + 6].reshape(2, 3)
        return jnp.concatenate([linear @ world_from_heading(x), angular @ walker.axes])

    def posture(x: State) -> Array:
        return jnp.asarray((x.qpos - pose)[coordinates])

    def rise(x: State) -> Array:
        """Of the base, as a share of its standing height."""
        return jnp.asarray((x.qpos[base + 2] - pose[base + 2]) / walker.height)

    def reset(sys: System, key: Array) -> tuple[State, Array]:
        state_key, command_key = jax.random.split(key)
        state = perturbed_state(sys, state_key, standing, _SPREAD)
        state = state.replace(qpos=state.qpos.at[base + 2].set(pose[base + 2] + _DROP))
        return state, jax.random.uniform(command_key, (3,), float, *walker.commands)

    def observe(sys: System, t: Transition) -> Any:
        x = t.state
        clock = jnp.sin(2 * np.pi * gait.frequency * x.time + np.r_[0, np.pi / 2])
        linear, angular = twist(x).reshape(2, 3)
        return world_from_heading(x)[2], linear, angular, x.qvel[dofs], posture(x), t.task, clock

    def velocity_error(t: Transition) -> Array:
        return jnp.asarray((twist(t.state)[np.r_[0, 1, 5]] - t.task) * np.r_[1, 1, 0.5])

    def reward(sys: System, t: Transition) -> Array:
        x = t.state
        clearance = walker.foot_heights(sys, x) - standing_heights
        cost = (
            8 * squared_norm(velocity_error(t))
            + 2 * rise(x) ** 2
            + 6 * squared_norm(world_from_heading(x)[2, :2])
            + 0.4 * squared_norm((clearance - gait.rise(x.time)) / gait.lift)
            + 0.1 * squared_norm(posture(x))
            + 0.02 * (x.qvel[base_dof + 2] ** 2 + squared_norm(twist(x)[3:5]))
            + 0.02 * squared_norm(t.action)
        )
        return 1 / jnp.sqrt(1 + cost)

    def has_fallen(sys: System, t: Transition) -> Array:
        return jnp.logical_or(rise(t.state) < -0.5, world_from_heading(t.state)[2, 2] < 0.5)

    return {
        "sys": sys,
        "reset": reset,
        "observe": observe,
        "reward": reward,
        "terminate": has_fallen,
        "action_to_ctrl": action_to_ctrl,
        "substeps": max(round(walkers.CONTROL_PERIOD / sys.timestep), 1),
        "episode_length": 400,
        "training": _TRAINING,
    }
