"""Twins of Gymnasium's MuJoCo tasks (v5, default options), on the model files that it installs.

Gymnasium reads positions of bodies and forces after `mj_step`, when they still belong to
`transition.evaluated`. The twins do the same, so that they agree with it to rounding.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.io.loading import load
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import frames
from kinegrad.dynamics.system import System
from kinegrad.envs.environment import Options, TransitionFunction
from kinegrad.envs.records import Transition
from kinegrad.envs.tasks import com_frame
from kinegrad.errors import ModelError
from kinegrad.numerics.arrays import clamp
from kinegrad.numerics.linalg import length


def _gymnasium_model(file: str) -> System:
    package = importlib.util.find_spec("gymnasium")  # importing it is slow, and not needed
    if package is None or package.origin is None:
        raise ModelError("This task is built on Gymnasium's files. Run: pip install gymnasium")
    return load(Path(package.origin).parent / "envs" / "mujoco" / "assets" / file)


def _noisy_reset(
    noise: float, normal: bool = False, task: Any = None
) -> Callable[[System, Array], Any]:
    """Uniform noise on `qpos0`, and uniform or normal noise on the velocity."""

    def reset(sys: System, key: Array) -> tuple[State, Any]:
        qpos_key, qvel_key = jax.random.split(key)
        qpos = sys.qpos0 + jax.random.uniform(qpos_key, (sys.nq,), minval=-noise, maxval=noise)
        if normal:
            unit = jax.random.normal(qvel_key, (sys.nv,))
        else:
            unit = jax.random.uniform(qvel_key, (sys.nv,), minval=-1)
        state = sys.state(qpos=qpos, qvel=noise * unit)
        return state, None if task is None else task(sys, state)

    return reset


def _between(x: Array, low: float, high: float) -> Array:
    return jnp.all((low < x) & (x < high))


def _control_cost(t: Transition) -> Array:
    return t.action @ t.action


def _forward_velocity(t: Transition) -> Array:
    """The mean rate of the first coordinate over the step."""
    return (t.state.qpos[0] - t.previous.qpos[0]) / t.dt


def _terminate_unless(healthy: Callable[[State], Array]) -> TransitionFunction:
    return lambda sys, t: ~healthy(t.state)


def inverted_pendulum() -> Options:
    def upright(state: State) -> Array:
        return jnp.abs(state.qpos[1]) <= 0.2

    return {
        "sys": _gymnasium_model("inverted_pendulum.xml"),
        "substeps": 2,
        "reset": _noisy_reset(0.01),
        "reward": lambda sys, t: upright(t.state),
        "terminate": _terminate_unless(upright),
    }


def inverted_double_pendulum() -> Options:
    def observe(sys: System, t: Transition) -> Any:
        cart, angles = jnp.split(t.state.qpos, [1])
        clipped = (clamp(x, -10, 10) for x in (t.state.qvel, t.forces.constraint[:1]))
        return cart, jnp.sin(angles), jnp.cos(angles), *clipped

    def reward(sys: System, t: Transition) -> Array:
        x, _, z = frames.site_position(sys, t.evaluated, "tip")
        velocity_penalty = jnp.dot(t.state.qvel[1:] ** 2, np.array([1e-3, 5e-3]))
        return jnp.asarray(10 * (z > 1) - x**2 / 100 - (z - 2) ** 2 - velocity_penalty)

    return {
        "sys": _gymnasium_model("inverted_double_pendulum.xml"),
        "substeps": 5,
        "reset": _noisy_reset(0.1, normal=True),
        "observe": observe,
        "reward": reward,
        "terminate": lambda sys, t: frames.site_position(sys, t.evaluated, "tip")[2] <= 1,
    }


def reacher() -> Options:
    def reset(sys: System, key: Array) -> State:
        # The target is uniform on a disc of radius 0.2 m.
        turn, area, *unit = jax.random.uniform(key, (6,))
        target = 0.2 * jnp.sqrt(area) * jnp.sin(2 * jnp.pi * turn + np.r_[np.pi / 2, 0])
        arm, qvel = (2 * jnp.array(unit) - 1).reshape(2, 2)
        qpos = jnp.concatenate([sys.qpos0[:2] + 0.1 * arm, target])
        return sys.state(qpos=qpos, qvel=jnp.pad(0.005 * qvel, (0, 2)))

    def position_error(sys: System, t: Transition) -> Array:
        tip, target = (frames.body_position(sys, t.evaluated, b) for b in ("fingertip", "target"))
        return tip - target

    def observe(sys: System, t: Transition) -> Any:
        arm, target = jnp.split(t.state.qpos, 2)
        return jnp.cos(arm), jnp.sin(arm), target, t.state.qvel[:2], position_error(sys, t)[:2]

    return {
        "sys": _gymnasium_model("reacher.xml"),
        "substeps": 2,
        "episode_length": 50,
        "reset": reset,
        "observe": observe,
        "reward": lambda sys, t: -length(position_error(sys, t)) - _control_cost(t),
    }


def swimmer() -> Options:
    return {
        "sys": _gymnasium_model("swimmer.xml"),
        "substeps": 4,
        "reset": _noisy_reset(0.1),
        "observe": lambda sys, t: (t.state.qpos[2:], t.state.qvel),
        "reward": lambda sys, t: _forward_velocity(t) - 1e-4 * _control_cost(t),
        # A stroke that pays off later is worse at first, so the default lookahead finds a poor one.
        "training": {"horizon": 64, "discount": 0.999, "trace": 1.0},
    }


def half_cheetah() -> Options:
    return {
        "sys": _gymnasium_model("half_cheetah.xml"),
        "substeps": 5,
        "reset": _noisy_reset(0.1, normal=True),
        "observe": lambda sys, t: (t.state.qpos[1:], t.state.qvel),
        "reward": lambda sys, t: _forward_velocity(t) - 0.1 * _control_cost(t),
    }


def _planar_biped(file: str, healthy: Callable[[State], Array]) -> Options:
    return {
        "sys": _gymnasium_model(file),
        "substeps": 4,
        "reset": _noisy_reset(0.005),
        "observe": lambda sys, t: (t.state.qpos[1:], clamp(t.state.qvel, -10, 10)),
        "reward": lambda sys, t: _forward_velocity(t) + healthy(t.state) - 1e-3 * _control_cost(t),
        "terminate": _terminate_unless(healthy),
    }


def hopper() -> Options:
    def healthy(state: State) -> Array:
        in_range = _between(jnp.concatenate([state.qpos[2:], state.qvel]), -100, 100)
        return in_range & (state.qpos[1] > 0.7) & _between(state.qpos[2], -0.2, 0.2)

    return _planar_biped("hopper.xml", healthy)


def walker() -> Options:
    def healthy(state: State) -> Array:
        return _between(state.qpos[1], 0.8, 2.0) & _between(state.qpos[2], -1, 1)

    return _planar_biped("walker2d_v5.xml", healthy)


def _cfrc_ext(sys: System, t: Transition) -> Array:
    return com_frame.external_wrenches(sys, t.evaluated, t.forces.contact)


def ant() -> Options:
    """`task` holds the torso's x as the last step read it, for the forward velocity."""

    def healthy(state: State) -> Array:
        return (state.qpos[2] >= 0.2) & (state.qpos[2] <= 1.0)

    def observe(sys: System, t: Transition) -> Any:
        return t.state.qpos[2:], t.state.qvel, clamp(_cfrc_ext(sys, t), -1, 1)

    def reward(sys: System, t: Transition) -> Array:
        forward = (t.evaluated.qpos[0] - t.task) / t.dt
        contact_cost = jnp.sum(clamp(_cfrc_ext(sys, t), -1, 1) ** 2)
        return jnp.asarray(
            forward + healthy(t.state) - 0.5 * _control_cost(t) - 5e-4 * contact_cost
        )

    return {
        "sys": _gymnasium_model("ant.xml"),
        "substeps": 5,
        "reset": _noisy_reset(0.1, normal=True, task=lambda sys, state: state.qpos[0]),
        "update": lambda sys, t: t.evaluated.qpos[0],
        "observe": observe,
        "reward": reward,
        "terminate": _terminate_unless(healthy),
    }


def humanoid() -> Options:
    """`task` holds the centre of mass's x as the last step read it, for the forward velocity."""

    def healthy(state: State) -> Array:
        return _between(state.qpos[2], 1.0, 2.0)

    def com_x(sys: System, state: State) -> Array:
        return frames.center_of_mass(sys, state)[0]

    def observe(sys: System, t: Transition) -> Any:
        cinert_and_cvel = (x[1:] for x in com_frame.inertias_and_velocities(sys, t.evaluated))
        return (
            t.state.qpos[2:],
            t.state.qvel,
            *cinert_and_cvel,
            t.forces.actuator[6:],
            _cfrc_ext(sys, t),
        )

    def reward(sys: System, t: Transition) -> Array:
        forward = (com_x(sys, t.evaluated) - t.task) / t.dt
        contact_cost = jnp.minimum(5e-7 * jnp.sum(_cfrc_ext(sys, t) ** 2), 10)
        return jnp.asarray(
            1.25 * forward + 5 * healthy(t.state) - 0.1 * _control_cost(t) - contact_cost
        )

    return {
        "sys": _gymnasium_model("humanoid.xml"),
        "substeps": 5,
        "reset": _noisy_reset(0.01, task=com_x),
        "update": lambda sys, t: com_x(sys, t.evaluated),
        "observe": observe,
        "reward": reward,
        "terminate": _terminate_unless(healthy),
    }


TWINS: dict[str, Callable[[], Options]] = {
    "InvertedPendulum-v5": inverted_pendulum,
    "InvertedDoublePendulum-v5": inverted_double_pendulum,
    "Reacher-v5": reacher,
    "Swimmer-v5": swimmer,
    "Hopper-v5": hopper,
    "Walker2d-v5": walker,
    "HalfCheetah-v5": half_cheetah,
    "Ant-v5": ant,
    "Humanoid-v5": humanoid,
}


def twin(name: str) -> Options:
    """The arguments of this twin's `Env`. An action is the control, as in Gymnasium."""
    options = TWINS[name]()
    bounds = tuple(np.asarray(options["sys"].actuator_ctrlrange).T)
    return options | {"action_bounds": bounds, "action_to_ctrl": lambda action: action}
