"""Tasks for the built-in models. Each function gives the arguments of an `Env`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.io.loading import load
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import frames
from kinegrad.dynamics.system import System
from kinegrad.envs.environment import Options
from kinegrad.envs.records import Transition
from kinegrad.envs.tasks.common import perturbed_state, squared_norm, world_from_base
from kinegrad.envs.tasks.walkers import described_walker
from kinegrad.envs.tasks.walking import walking_options


def _swing_up(sys: System, spread: list[float]) -> Options:
    """The last joint is a hinge that hangs at 0. The reward is 1 when it stands upright at rest."""

    def reset(sys: System, key: Array) -> State:
        return sys.state(qpos=np.array(spread) * jax.random.uniform(key, (sys.nq,), minval=-1))

    def observe(sys: System, t: Transition) -> Any:
        angle = t.state.qpos[-1]
        return t.state.qpos[:-1], jnp.cos(angle), jnp.sin(angle), t.state.qvel

    def reward(sys: System, t: Transition) -> Array:
        penalty = 0.1 * squared_norm(t.state.qpos[:-1]) + 0.002 * squared_norm(t.state.qvel)
        return (1 - jnp.cos(t.state.qpos[-1])) / 2 - penalty - 0.01 * squared_norm(t.action)

    functions = {"reset": reset, "observe": observe, "reward": reward}
    return {"sys": sys, **functions, "substeps": 2, "episode_length": 150}


def pendulum() -> Options:
    return _swing_up(load("pendulum"), [np.pi])


def cartpole() -> Options:
    return _swing_up(load("cartpole"), [0.5, np.pi])


def arm() -> Options:
    """Bring the tool to a random point. An action is a torque on top of gravity compensation."""

    def reset(sys: System, key: Array) -> tuple[State, Array]:
        state_key, target_key = jax.random.split(key)
        low, high = np.array([[0.3, -0.3, 0.3], [0.6, 0.3, 0.7]])
        target = jax.random.uniform(target_key, (3,), float, low, high)
        return perturbed_state(sys, state_key, sys.state("home"), 0.2), target

    def position_error(sys: System, t: Transition) -> Array:
        return jnp.asarray(frames.site_position(sys, t.state, "tool") - t.task)

    def reward(sys: System, t: Transition) -> Array:
        proximity = 1 / jnp.sqrt(1 + squared_norm(position_error(sys, t) / 0.1))
        return proximity - 0.005 * squared_norm(t.state.qvel) - 0.05 * squared_norm(t.action)

    def torque(sys: System, state: State, action: Array) -> Array:
        gravity_compensation = frames.inverse_dynamics(sys, state.qpos, *np.zeros((2, sys.nv)))
        return gravity_compensation + 0.1 * action * sys.actuator_ctrlrange[:, 1]

    return {
        "sys": load("arm"),
        "reset": reset,
        "observe": lambda sys, t: (t.state.qpos, t.state.qvel, position_error(sys, t)),
        "reward": reward,
        "action_to_ctrl": torque,
        "substeps": 3,
        "episode_length": 100,
    }


def quadrotor() -> Options:
    """Fly back to a hover at `qpos0`, from a random pose."""

    def position_error(sys: System, t: Transition) -> Array:
        return t.state.qpos[:3] - sys.qpos0[:3]

    def observe(sys: System, t: Transition) -> Any:
        return position_error(sys, t), world_from_base(t.state), t.state.qvel

    def reward(sys: System, t: Transition) -> Array:
        return 1 / jnp.sqrt(
            1 + squared_norm(position_error(sys, t) / 0.3) + 0.2 * squared_norm(t.state.qvel)
        )

    return {
        "sys": load("quadrotor"),
        "reset": lambda sys, key: perturbed_state(sys, key, sys.state(), 0.6),
        "observe": observe,
        "reward": reward,
        "terminate": lambda sys, t: squared_norm(position_error(sys, t)) > 3**2,
        "episode_length": 200,
    }


def _planar_runner(name: str, speed: float) -> Options:
    """The reward is 1 for keeping this speed [m/s] along x, and 0 for standing."""

    def reward(sys: System, t: Transition) -> Array:
        return 1 - (t.state.qvel[0] / speed - 1) ** 2

    return {
        "sys": load(name),
        "reset": lambda sys, key: perturbed_state(sys, key, sys.state("home"), 0.02),
        "observe": lambda sys, t: (t.state.qpos[1:], t.state.qvel),
        "reward": reward,
        "terminate": lambda sys, t: (t.state.qpos[1] < -0.35) | (jnp.abs(t.state.qpos[2]) > 0.8),
        "substeps": 3,
        "episode_length": 600,
    }


def quadruped() -> Options:
    feet = [f"{end}_{side}_foot" for end in ("front", "back") for side in ("left", "right")]
    sys = load("quadruped").replace(timestep=0.01)
    return walking_options(sys, described_walker(sys, "home", feet, phases=[0, 0.5, 0.5, 0]))


TASKS: dict[str, Callable[[], Options]] = {
    "pendulum": pendulum,
    "cartpole": cartpole,
    "arm": arm,
    "quadrotor": quadrotor,
    "hopper": lambda: _planar_runner("hopper", 1.5),
    "walker": lambda: _planar_runner("walker", 1.5),
    "quadruped": quadruped,
}
