"""The first guess and the default cost in contact, with MuJoCo as the plant."""

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import SHARED, named_model

import kinegrad as kg
from kinegrad import mpc
from kinegrad.dynamics.queries.statics import hold_and_response

# A 3 kg table on two 1 kg telescopic legs, with its mass a quarter of the way from the left one.
TABLE = """<mujoco><worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 .6">
    <joint type="slide" axis="1 0 0"/><joint type="slide"/><joint axis="0 1 0"/>
    <geom pos="-.2 0 0" size=".05" mass="3"/>
    <body pos="-.4 0 -.5"><joint name="left" type="slide"/><geom size=".1" mass="1"/></body>
    <body pos=".4 0 -.5"><joint name="right" type="slide"/><geom size=".1" mass="1"/></body>
    </body></worldbody><actuator><motor joint="left"/><motor joint="right"/></actuator></mujoco>"""


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-3), (False, 0.05)])
def test_the_holding_control_obeys_the_lever_rule_on_the_ground_only(x64, tolerance):
    """The ground is a stiff spring, as stiff as the precision allows."""
    with jax.enable_x64(x64):
        sys = kg.load(mujoco.MjModel.from_xml_string(TABLE))

        def hold(height, gravity=-9.81):
            state = sys.state(qpos=[0, height, 0, 0, 0])
            return hold_and_response(sys.replace(gravity=[0, 0, gravity]), state, 1.0)[0]

        for height in (-0.01, 0.0, 0.005):
            assert_allclose(hold(height), [-0.75 * 3 * 9.81, -0.25 * 3 * 9.81], rtol=tolerance)
        assert_allclose([hold(0.3), hold(0.0, gravity=9.81)], 0, atol=1e-3)


def test_the_holding_control_bears_the_load_that_passes_through_a_spring():
    leg = """<mujoco><worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 .6">
        <joint type="slide"/><geom size=".05" mass="3"/>
        <body pos="0 0 -.2"><joint name="knee" type="slide"/><geom size=".05" mass="1"/>
        <body pos="0 0 -.3"><joint type="slide" stiffness="1e5"/><geom size=".1" mass="1"/>
        </body></body></body></worldbody><actuator><motor joint="knee"/></actuator></mujoco>"""
    sys = kg.load(mujoco.MjModel.from_xml_string(leg))
    assert_allclose(hold_and_response(sys, sys.state(), 1.0)[0], -3 * 9.81, rtol=1e-3)


@pytest.mark.slow
def test_a_heavier_pushed_hopper_stands_on_the_default_cost():
    m = named_model("hopper", contact=True)
    sys = kg.load(m)
    controller, d = mpc.Controller(sys), mujoco.MjData(m)
    m.body_mass *= 1.1
    mujoco.mj_setConst(m, d)
    d.qpos = home = m.key("home").qpos
    for k in range(400):
        if k % 4 == 0:
            d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
        d.xfrc_applied[1, 0] = 30.0 * (100 <= k < 120)
        mujoco.mj_step(m, d)
    assert_allclose(d.qpos, home, atol=0.03)
    assert_allclose(d.qvel, 0, atol=0.02)


@pytest.mark.slow
def test_stiff_servos_take_a_push_from_any_side_without_ringing():
    if not (path := SHARED / "boston_dynamics_spot/scene.xml").exists():
        pytest.skip("the real robots' files are absent")
    m = mujoco.MjModel.from_xml_path(str(path))
    sys, home = kg.load(m), m.key(0).qpos
    controller = mpc.Controller(sys)
    for angle in np.linspace(0, 2 * np.pi, 12, endpoint=False):
        controller.reset()
        d = mujoco.MjData(m)
        d.qpos = home
        for k in range(20):
            d.qvel[:2] += 0.3 * np.array([np.cos(angle), np.sin(angle)]) * (k == 10)
            d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
            mujoco.mj_step(m, d, 10)
            assert_allclose(d.qpos, home, atol=0.03)
