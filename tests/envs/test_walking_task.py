"""`envs.walking`: its observation and its actions against MuJoCo, on robots of several builds."""

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kinegrad as kg
from kinegrad import envs

FEET = [f"{end}_{side}_foot" for end in ("front", "back") for side in ("left", "right")]
RNG = np.random.default_rng(0)
ACTION, QVEL, NUDGE = RNG.uniform(-0.3, 0.3, 12), RNG.normal(size=18), RNG.normal(0, 0.05, 12)


def quadruped():
    return mujoco.MjSpec.from_file(str(kg.builtin_models()["quadruped"]))


def moving(m):
    d = mujoco.MjData(m)
    d.qpos, d.qvel, d.time = m.key("home").qpos, QVEL, 0.1
    d.qpos[3:7], d.qpos[7:] = np.array([3, 0.2, -0.4, 2]) / 13.2**0.5, d.qpos[7:] + NUDGE
    mujoco.mj_forward(m, d)
    return d


@pytest.mark.parametrize("given", [(FEET, [0, 0.5, 0.5, 0]), (FEET[:3], [0, 0.3, 0.6]), ()])
@pytest.mark.slow_after(1)
def test_the_observation_and_a_motors_torque(given):
    m = quadruped().compile()
    d, env = moving(m), envs.walking(kg.load(m), *given, **({} if given else {"frequency": 2}))
    state, rot = kg.State.from_mujoco(env.sys, d), d.body("torso").xmat.reshape(3, 3)
    clock = np.sin(0.4 * np.pi), np.cos(0.4 * np.pi)
    expected = np.r_[rot[2], QVEL[:3] @ rot, QVEL[3:], NUDGE, 1, 2, 3, clock]
    assert_allclose(env.observation(state, np.array([1, 2, 3])), expected, atol=1e-9)
    share = env.ctrl(state, ACTION) / (0.5 * ACTION - 0.6 * NUDGE - 0.012 * QVEL[6:])
    limit = m.actuator_ctrlrange[:, 1]
    assert (
        np.allclose(share, limit)
        if given
        else np.all((limit / 3 < share) & (share < 1.001 * limit))
    )


def test_an_action_moves_a_servos_setpoint_whatever_its_gear():
    spec = quadruped()
    for actuator in spec.actuators[:6]:
        actuator.set_to_position(kp=3)
        actuator.gear[0], actuator.ctrlrange = -2, [-9, 9]
    d = moving(m := spec.compile())
    env = envs.walking(kg.load(m))
    d.ctrl = env.ctrl(kg.State.from_mujoco(env.sys, d), ACTION)
    mujoco.mj_forward(m, d)
    assert_allclose(d.qfrc_actuator[6:12], 12 * (-0.5 * ACTION - NUDGE)[:6], atol=1e-9)


@pytest.mark.slow
def test_a_robot_with_no_limit_on_its_motors_stands_on_a_table_beside_an_object():
    spec = quadruped()
    pose = spec.compile().key("home").qpos[7:]
    for key in spec.keys:
        spec.delete(key)
    for actuator in spec.actuators:
        actuator.ctrllimited, actuator.ctrlrange = False, [0, 0]
    spec.worldbody.geoms[0].pos[2] = 1
    ball = spec.worldbody.add_body(pos=[3, 0, 1.1])
    ball.add_freejoint(), ball.add_geom(type=mujoco.mjtGeom.mjGEOM_SPHERE, size=[0.1, 0, 0])
    env = envs.walking(sys := kg.load(spec), pose=np.r_[pose])
    s = env.reset(0)
    for _ in range(100):
        s = env.step(s, np.zeros(12))
    assert s.steps == 100 and 1.2 < s.state.qpos[2] < 1.3 and np.abs(s.state.qvel[:18]).max() < 0.2
    assert env.observation_size == 38
    with pytest.raises(kg.ArgumentError, match="needs a ctrlrange"):
        envs.walking(sys, FEET, [0, 0.5, 0.5, 0], pose=pose)


def test_what_cannot_walk_is_named():
    spec = quadruped()
    with pytest.raises(kg.ArgumentError, match="phases needs feet="):
        envs.walking(kg.load(spec), phases=[0, 0.5, 0.5, 0])
    spec.actuators[3].set_to_velocity(kv=1)
    with pytest.raises(kg.ArgumentError, match="unlike the actuator"):
        envs.walking(kg.load(spec))
