"""Switching equalities, and the parts of MuJoCo's state."""

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_state_equals, centred_jacobians, converged, stepped
from random_models import random_data

import kinegrad as kg

GRASP = """<mujoco>{}<worldbody><body name="hand" mocap="true" pos="0 0 1"/>
  <body name="box" pos="0 0 .9"><joint name="up" type="slide"/><joint name="turn" axis="0 1 0" {}/>
    <geom size=".05" pos=".1 0 0"/><site name="imu"/></body></worldbody>
  <equality><weld body1="hand" body2="box" active="false"/><joint joint1="turn" joint2="up"/>
  </equality><actuator><general joint="up" dyntype="filter" {}/></actuator>
  <sensor><accelerometer site="imu"/></sensor></mujoco>"""
SWITCHES = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)


def grasp(top="", joint="", actuator=""):
    return converged(mujoco.MjModel.from_xml_string(GRASP.format(top, joint, actuator)))


def switched(m, switches):
    d = random_data(m, 0, spread=0.1)
    d.mocap_pos, d.mocap_quat, d.eq_active = [0, 0, 1.1], [1, 0, 0, 0], switches
    return d


def test_equalities_are_switched_as_in_mujoco_without_a_second_trace():
    sys, traces = kg.load(m := grasp()), []
    assert_array_equal(sys.state().eq_active, np.array([False, True]), strict=True)

    @jax.jit
    def run(state):
        traces.append(None)
        return kg.rollout(sys, state, state.ctrl + np.zeros((5, 1)))[-1]

    start = kg.State.from_mujoco(sys, switched(m, [0, 1]))
    for switches in SWITCHES:
        end = run(start.replace(eq_active=switches.tolist()))
        assert_state_equals(end, stepped(m, switched(m, switches), 5))
        assert_array_equal(end.eq_active, switches)
    assert len(traces) == 1


@pytest.mark.slow
def test_derivatives_and_sensors_follow_the_switches_of_each_member_of_a_batch():
    sys = kg.load(m := grasp())
    datas = [switched(m, switches) for switches in SWITCHES]
    states = jax.tree.map(lambda *x: np.stack(x), *(kg.State.from_mujoco(sys, d) for d in datas))
    a, _ = jax.vmap(kg.linearize, (None, 0))(sys, states)
    slopes = jax.vmap(jax.grad(lambda x: kg.step(sys, x).qvel[0], allow_int=True))(states)
    readings = kg.read_sensors(sys, states)
    for k, d in enumerate(datas):
        expected = centred_jacobians(m, d)[0]
        assert_allclose(a[k], expected, atol=1e-6)
        assert_allclose(slopes.qpos[k], expected[2, :2], atol=1e-6)
        mujoco.mj_forward(m, d)
        assert_allclose(readings[k], d.sensordata, atol=1e-8)


def test_switches_that_cannot_be_followed_are_refused():
    spec = mujoco.MjSpec.from_string("""<mujoco><worldbody><site name="a" pos="-1 0 0"/>
      <geom name="g" type="cylinder" size=".1 1" contype="0"/><site name="up" pos=".2 1 0"/>
      <geom name="h" type="cylinder" size=".1 1" pos=".4 0 0" contype="0"/>
      <body pos="1 0 0"><joint type="slide" axis="1 0 0"/>
      <geom size=".1"/><site name="b"/></body></worldbody><tendon><spatial name="t">
      <site site="a"/><geom geom="g" sidesite="up"/><geom geom="h" sidesite="up"/>
      <site site="b"/></spatial></tendon>
      <equality><tendon name="rope" tendon1="t" active="false"/></equality></mujoco>""")
    sys = kg.load(spec)
    with pytest.raises(kg.UnsupportedError, match="'rope' cannot be active"):
        sys.state(eq_active=[True])
    with pytest.raises(kg.ArgumentError, match="True or False"):
        sys.state().replace(eq_active=[0.5])
    with pytest.raises(kg.ArgumentError, match=r"eq_active has shape \(2,\)"):
        kg.step(sys, sys.state().replace(eq_active=[True, False]))
    assert kg.step(sys, sys.state()).flags == 0
    assert kg.step(sys, sys.state().replace(eq_active=[True])).flags == kg.Flag.DIVERGED


USING = {
    "PLUGIN": {},
    "USERDATA": {"top": '<size nuserdata="2"/>'},
    "HISTORY": {"actuator": 'delay=".01" nsample="6"'},
    "PLASTIC": {"joint": 'stiffness="1" springyield=".1"'},
}


@pytest.mark.parametrize("bit", range(int(mujoco.mjtState.mjNSTATE)))
def test_each_part_of_mujocos_state_is_carried_or_refused(bit, monkeypatch):
    part = mujoco.mjtState(1 << bit).name.removeprefix("mjSTATE_")
    sys, d = kg.load(grasp()), mujoco.MjData(m := grasp(**USING.get(part, {})))
    size = mujoco.mj_stateSize(m, 1 << bit)
    if part == "PLUGIN":  # none that ships with MuJoCo keeps a state
        monkeypatch.setattr(mujoco, "mj_stateSize", lambda m, asked: asked == 1 << bit)
    values = np.array([1.0, 0]) if part == "EQ_ACTIVE" else np.arange(size) + 0.5
    mujoco.mj_setState(m, d, values, 1 << bit)
    if part == "HISTORY":  # the times rise, so the newest of the six samples is the last
        act = kg.State.from_mujoco(kg.load(m), d).act
        assert_array_equal(act, np.r_[0, values[:-7:-1]])
    elif part in USING:
        with pytest.raises(kg.UnsupportedError, match=f"mjSTATE_{part}"):
            kg.State.from_mujoco(sys, d)
    else:
        field = "qacc_warmstart" if part == "WARMSTART" else part.lower()
        assert_array_equal(np.ravel(getattr(kg.State.from_mujoco(sys, d), field)), values)


@pytest.mark.slow
def test_plans_controllers_environments_and_filters_follow_the_switches():
    sys = kg.load(m := grasp())
    start = sys.state(qpos=[0.05, 0.3], eq_active=[True, False])

    def assert_reached(state, ctrls):
        d = mujoco.MjData(m)
        d.qpos, d.eq_active = start.qpos, [1, 0]
        for d.ctrl in np.asarray(ctrls):
            mujoco.mj_step(m, d)
        assert_allclose(state.qpos, d.qpos, atol=1e-8)
        assert_array_equal(state.eq_active, [True, False])

    controller = kg.mpc.Controller(sys, horizon=4, substeps=1)
    controller(sys.state(time=-sys.timestep))
    controller(start)
    assert_reached(controller.plan.states[-1], controller.plan.controls)

    env = kg.envs.Env(
        sys,
        reset=lambda sys, key: start,
        action_to_ctrl=lambda action: action,
        observe=lambda sys, t: t.state.qpos,
        reward=lambda sys, t: t.state.qpos[0],
    )
    after = env.step(env.reset(jax.random.key(0)), np.zeros(1)).state
    assert_reached(after, np.zeros((round(env.dt / sys.timestep), 1)))

    ekf = kg.filters.EKF(sys, "qpos", noise=0.01, process_noise=0.05)
    assert_reached(ekf.predict(ekf.start(start, std=0.1), np.ones(1)).state, np.ones((1, 1)))
