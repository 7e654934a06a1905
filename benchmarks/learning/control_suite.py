"""Tasks of dm_control's suite (Tassa et al. 2018), written as a user would write them.

Each has the suite's model file, starts, observation and reward, and nothing else.
"""

import importlib.util
import os
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import kinegrad as kg
from kinegrad import envs


def load(domain):
    package = Path(importlib.util.find_spec("dm_control").origin).parent
    return kg.load(package / "suite" / f"{domain}.xml")


def bell(distance, margin):
    """The suite's Gaussian tolerance, which is 0.1 at the margin."""
    return 0.1 ** ((distance / margin) ** 2)


def random_angles(sys, key):
    """A `qpos` with each hinge anywhere in its range."""
    s = sys.structure
    low, high = np.where(s.jnt_limited, np.asarray(sys.jnt_range).T, [[-np.pi], [np.pi]])
    drawn = jax.random.uniform(key, (sys.nq,), float, low, high)
    return jnp.where(s.jnt_type == 3, drawn, sys.qpos0)


def cartpole_swingup():
    def reset(sys, key):
        qpos, qvel = 0.01 * jax.random.normal(key, (2, 2))
        return sys.state(qpos=qpos + np.r_[0, np.pi], qvel=qvel)

    def observe(sys, t):
        cart, angle = t.state.qpos
        return cart, jnp.cos(angle), jnp.sin(angle), t.state.qvel

    def reward(sys, t):
        (cart, angle), spin = t.state.qpos, t.state.qvel[1]
        upright, gentle = (1 + jnp.cos(angle)) / 2, 1 - t.action[0] ** 2 / 5
        return upright * gentle * (1 + bell(cart, 2)) * (1 + bell(spin, 5)) / 4

    return envs.Env(load("cartpole"), reset=reset, observe=observe, reward=reward)


def finger_spin():
    def reset(sys, key):
        """The first of a few poses in which the finger is clear of the spinner."""

        def is_clear(qpos):
            state = sys.state(qpos=qpos)
            gaps = [kg.geom_distance(sys, state, "fingertip", cap) for cap in ("cap1", "cap2")]
            return jnp.minimum(*gaps) > 0

        poses = jax.vmap(random_angles, (None, 0))(sys, jax.random.split(key, 4))
        return sys.state(qpos=poses[jnp.argmax(jax.vmap(is_clear)(poses))])

    def observe(sys, t):
        tip = kg.site_position(sys, t.state, "tip") - kg.body_position(sys, t.state, "spinner")
        touch = kg.read_sensors(sys, t.evaluated, ["touchtop", "touchbottom"])
        return t.state.qpos[:2], tip[::2], t.state.qvel, jnp.log1p(touch)

    sys = load("finger")
    return envs.Env(
        sys.replace(dof_damping=np.r_[sys.dof_damping[:2], 0.03]),
        reset=reset,
        observe=observe,
        reward=lambda sys, t: t.state.qvel[2] <= -15,
        substeps=2,
    )


def walker_walk():
    # The turn of each body about y, from the root's angle and those of the hips, knees and ankles.
    leg = -np.tril(np.ones((3, 3)))
    turns = np.c_[np.ones(7), np.r_[np.zeros((1, 6)), np.kron(np.eye(2), leg)]]

    def height(sys, t):
        return kg.body_position(sys, t.state, "torso")[2]

    def observe(sys, t):
        angles = turns @ t.state.qpos[2:]
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1), height(sys, t), t.state.qvel

    def reward(sys, t):
        tall, upright = bell(jax.nn.relu(1.2 - height(sys, t)), 0.6), jnp.cos(t.state.qpos[2])
        moving = jnp.clip(kg.center_of_mass_velocity(sys, t.state, "torso")[0], 0, 1)
        return (3 * tall + (1 + upright) / 2) / 4 * (5 * moving + 1) / 6

    return envs.Env(
        load("walker"),
        reset=lambda sys, key: sys.state(qpos=random_angles(sys, key)),
        observe=observe,
        reward=reward,
        substeps=10,
    )


def cheetah_run():
    """The suite lets the cheetah settle for 2 s before an episode, which this leaves out."""

    def reset(sys, key):
        return sys.state(qpos=random_angles(sys, key).at[2].set(0))

    def reward(sys, t):
        return jnp.clip(kg.center_of_mass_velocity(sys, t.state, "torso")[0] / 10, 0, 1)

    return envs.Env(
        load("cheetah"),
        reset=reset,
        observe=lambda sys, t: (t.state.qpos[1:], t.state.qvel),
        reward=reward,
    )


def pendulum_swingup():
    """The reward is 1 within 8 degrees of upright, and 0 elsewhere."""
    return envs.Env(
        load("pendulum"),
        reset=lambda sys, key: sys.state(qpos=random_angles(sys, key)),
        observe=lambda sys, t: (jnp.cos(t.state.qpos), jnp.sin(t.state.qpos), t.state.qvel),
        reward=lambda sys, t: jnp.cos(t.state.qpos[0]) >= np.cos(np.radians(8)),
    )


class Original(gymnasium.Env):
    """The suite's own task, in C MuJoCo, behind Gymnasium's interface."""

    def __init__(self, name):
        os.environ.setdefault("MUJOCO_GL", "off")
        from dm_control import suite

        self.env = suite.load(*name.split("-"), environment_kwargs={"flat_observation": True})
        (observations,), actions = self.env.observation_spec().values(), self.env.action_spec()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, observations.shape, float)
        self.action_space = gymnasium.spaces.Box(-1, 1, actions.shape)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed)
        return self.env.reset().observation["observations"], {}

    def step(self, action):
        after = self.env.step(action)
        return after.observation["observations"], after.reward, False, after.last(), {}


TASKS = {
    "cartpole-swingup": cartpole_swingup,
    "finger-spin": finger_spin,
    "walker-walk": walker_walk,
    "cheetah-run": cheetah_run,
    "pendulum-swingup": pendulum_swingup,
}
