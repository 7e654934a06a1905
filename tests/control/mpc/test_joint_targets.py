"""`Controller.joint_targets`, with a motor driver's PD loop on MuJoCo."""

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kinegrad as kg
from kinegrad import mpc

# A geared motor, a stiff geared servo and a motor on a tendon, not in the order of their joints.
ARM = """<mujoco><option timestep="0.002" integrator="implicitfast"/>
  <default><geom type="capsule" size=".02" fromto="0 0 0 .3 0 0" contype="0"/>
    <joint axis="0 1 0" armature=".02"/></default>
  <worldbody><body><joint name="a" axis="0 0 1"/><geom/><body pos=".3 0 0"><joint name="b"/><geom/>
    <body pos=".3 0 0"><joint name="c"/><geom/></body></body></body></worldbody>
  <tendon><fixed name="t"><joint joint="c" coef="0.5"/></fixed></tendon>
  <actuator><position joint="b" gear="2" kp="200" kv="15"/><motor joint="a" gear="-5"/>
    <motor tendon="t" gear="3"/></actuator></mujoco>"""
GOAL, ORDER, ARMS = np.array([3.5, -0.4, 0.5]), [1, 0, 2], np.array([1, 1, 0.5])


@pytest.fixture(scope="module")
def sys():
    return kg.load(mujoco.MjModel.from_xml_string(ARM))


@pytest.fixture
def controller(sys):
    return mpc.Controller(sys, 30, goal=sys.state(qpos=GOAL))


@pytest.mark.slow
def test_the_targets_are_the_plans_motion_and_the_mean_forces_that_mujoco_exerts(sys, controller):
    m = mujoco.MjModel.from_xml_string(ARM)
    d = mujoco.MjData(m)
    d.qpos, d.qvel = [3.0, 0.0, 0.1], [0.5, -1.0, 1.0]
    controller(kg.State.from_mujoco(sys, d))
    for k, d.ctrl in enumerate(np.asarray(controller.plan.controls)[:5]):
        measured = sys.state(qpos=d.qpos + 0.01, qvel=d.qvel * (np.nan if k == 3 else 1))
        qpos, qvel, torque = controller.joint_targets(measured, time=d.time)
        assert_allclose([qpos, qvel], [d.qpos[ORDER] * ARMS, d.qvel[ORDER] * ARMS], atol=1e-8)
        forces = []
        for _ in range(5):
            before = d.qvel.copy()
            mujoco.mj_step(m, d)
            implicit = -15 * 2**2 * (d.qvel - before) * [0, 1, 0]
            forces.append((d.qfrc_actuator + implicit)[ORDER] / ARMS)
        # The servo's path within a knot is taken to be straight, although it gains 10 rad/s in one.
        assert_allclose(torque[0], np.mean(forces, 0)[0], rtol=0.04, atol=1.0)
        assert_allclose(torque[1:], np.mean(forces, 0)[1:], rtol=1e-8)
    assert not controller.joint_targets(measured, time=1.0)[1].any()
    assert controller.health == mpc.Health.STALE_PLAN


@pytest.mark.slow
def test_a_pd_loop_on_encoders_that_wrap_reaches_the_goal(sys, controller):
    m = mujoco.MjModel.from_xml_string(ARM)
    m.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ACTUATION
    d = mujoco.MjData(m)
    d.qpos = [2.6, 0.0, 0.0]
    for k in range(1000):
        reading = (d.qpos + np.pi) % (2 * np.pi) - np.pi
        state = sys.state(qpos=reading, qvel=d.qvel, time=d.time)
        if k % 10 == 0:
            controller(state)
        qpos, qvel, torque = controller.joint_targets(state)
        error = qpos - reading[ORDER] * ARMS
        assert np.abs(error).max() < 0.1  # and not a turn
        d.qfrc_applied[ORDER] = ARMS * (torque + 50 * error + 2 * (qvel - d.qvel[ORDER] * ARMS))
        mujoco.mj_step(m, d)
        assert not controller.health
    assert_allclose(d.qpos, GOAL, atol=0.01)


def test_thrusters_have_no_joint_targets():
    sys = kg.load("quadrotor")
    with pytest.raises(kg.ArgumentError, match="no joint targets"):
        mpc.Controller(sys).joint_targets(sys.state())
