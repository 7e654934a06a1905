"""MuJoCo's C engine as the independent answer."""

import copy
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest

import kinegrad as kg

SHARED = Path(__file__).parents[2] / "shared" / "models"
ARMS = {"ur5e": "universal_robots_ur5e/scene.xml", "iiwa": "kuka_iiwa_14/scene.xml"}
GYMNASIUM = ("gym_swimmer", "gym_humanoid", "gym_reacher", "gym_pusher_v5")
LEGGED = ("hopper", "walker", "quadruped", "humanoid")
WITHOUT_CONTACT = [name for name in kg.builtin_models() if name not in LEGGED]
FILES = {
    **{
        f"gym_{path.stem}": path
        for path in Path(gymnasium.__file__).parent.glob("envs/mujoco/assets/*.xml")
    },
    **{name: SHARED / path for name, path in ARMS.items()},
    **{name: SHARED / f"unitree_{name}/scene.xml" for name in ("go2", "h1")},
    **kg.builtin_models(),
}


def exact(m):
    """`m`, set to solve its constraints to rounding error."""
    m.opt.solver, m.opt.tolerance, m.opt.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 0, 200
    m.opt.ls_iterations = 200
    return m


def converged(m):
    """`exact(m)`, without contacts."""
    m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    return exact(m)


def named_model(name, contact=False):
    path = FILES[name]
    if not path.exists():
        pytest.skip("the real robots' files are absent")
    m = mujoco.MjModel.from_xml_path(str(path))
    return m if contact else converged(m)


def placed(m, qpos):
    d = mujoco.MjData(m)
    d.qpos = qpos
    mujoco.mj_forward(m, d)
    return d


def stepped(m, d, steps=1):
    d = copy.copy(d)
    mujoco.mj_step(m, d, steps)
    return d


def assert_state_equals(state, d, tolerance=1e-9):
    for name in ("qpos", "qvel", "act", "time"):
        expected = getattr(d, name)
        np.testing.assert_allclose(getattr(state, name), expected, 0, tolerance, False, name)


def centred_jacobians(m, d, size=1e-6):
    """A and B by centred differences of `mj_step`. Unlike `mjd_transitionFD`, this takes RK4."""
    nominal, columns = stepped(m, d), []
    for direction in np.eye(2 * m.nv + m.na + m.nu):
        outputs = []
        for signed in (size, -size):
            perturbed, position_change = copy.copy(d), np.zeros(m.nv)
            dq, dv, dact, dctrl = np.split(signed * direction, np.cumsum([m.nv, m.nv, m.na]))
            mujoco.mj_integratePos(m, perturbed.qpos, dq, 1)
            perturbed.qvel, perturbed.act, perturbed.ctrl = (
                d.qvel + dv,
                d.act + dact,
                d.ctrl + dctrl,
            )
            mujoco.mj_step(m, perturbed)
            mujoco.mj_differentiatePos(m, position_change, 1, nominal.qpos, perturbed.qpos)
            outputs.append(np.concatenate([position_change, perturbed.qvel, perturbed.act]))
        columns.append((outputs[0] - outputs[1]) / (2 * size))
    return np.split(np.transpose(columns), [2 * m.nv + m.na], 1)
