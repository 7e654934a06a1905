"""Tasks small enough to have a known best policy."""

import jax
import mujoco
import numpy as np
from scipy.linalg import solve_discrete_are

import kinegrad as kg
from kinegrad import envs
from kinegrad.learning import collectives

DT, EFFORT = 0.1, 0.1
POINT = f"""<mujoco><option timestep="{DT}"/><worldbody><body name="point">
    <joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="1"/></body></worldbody>
    <actuator><motor joint="x" ctrlrange="-8 8"/></actuator></mujoco>"""
A, B = np.array([[1, DT], [0, 1]]), np.array([[DT**2], [DT]])


def reset(sys, key):
    x, v = jax.random.uniform(key, (2, 1), minval=-1)
    return sys.state(qpos=x, qvel=v), None


def reward(sys, t):
    return -(t.previous.qpos[0] ** 2 + t.previous.qvel[0] ** 2 + EFFORT * t.state.ctrl[0] ** 2)


def point_mass(**changes):
    """A linear-quadratic regulator."""
    sys = kg.load(mujoco.MjModel.from_xml_string(POINT))
    return envs.Env(sys, **{"reset": reset, "reward": reward, "episode_length": 40} | changes)


def best_policy(obs):
    p = solve_discrete_are(A, B, np.eye(2), EFFORT)
    return -np.linalg.solve(EFFORT + B.T @ p @ B, B.T @ p @ A) @ obs / 8


def on_one_device(fn, *args):
    """Call a part of an update that sums over the devices."""
    found = jax.vmap(lambda _: fn(*args), axis_name=collectives.AXIS)(np.zeros(1))
    return jax.tree.map(lambda x: x[0], found)


TETHERED = """<mujoco><option timestep=".01"/><worldbody><geom type="plane" size="1 1 1"/>
    <body pos="0 0 .1"><joint name="z" type="slide"/><geom size=".1"/></body>
    <body pos="1 0 1"><joint name="w" type="slide"/><geom size=".05" contype="0" conaffinity="0"/>
    </body></worldbody>
    <equality><joint joint1="z" joint2="w"/><joint joint1="w" active="false"/></equality>
    <actuator><motor joint="z" ctrlrange="-80 80"/></actuator></mujoco>"""


def tethered(**changes):
    """A ball on the floor, tied to a weight. The second equality, which is off, holds both."""
    options = {
        "reward": lambda sys, t: -((t.state.qpos[0] - 0.1) ** 2),
        "randomize": {"body_mass": (0.8, 1.2)},
        "episode_length": 20,
    }
    return envs.Env(kg.load(mujoco.MjModel.from_xml_string(TETHERED)), **options | changes)
