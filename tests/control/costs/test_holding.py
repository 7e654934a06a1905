"""The control that holds a pose when equalities or limits carry the load, against virtual work."""

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kinegrad as kg
from kinegrad import mpc
from kinegrad.dynamics.queries.floating_base import is_fully_driven
from kinegrad.dynamics.queries.statics import hold_and_response

G, ANGLE = 9.81, 0.7
TORQUE = 0.3 * G * np.sin(ANGLE)  # of 1 kg on a crank
MOTOR, SERVO = '<motor joint="a"/>', '<position joint="a" kp="20" kv="1"/>'
MIMIC = '<equality><joint joint1="b" joint2="a"/></equality>'
TENDONS = """<tendon><fixed name="a"><joint joint="a" coef="2"/></fixed>
    <fixed name="b"><joint joint="b" coef="2"/></fixed></tendon>"""
ROD = """<body name="rod" pos="0 0 -.3"><joint axis="0 1 0"/>
    <geom pos=".2 0 0" size=".05" mass=".5"/></body>"""
ROPE = """<tendon><fixed range="-1 0"><joint joint="a" coef="1"/><joint joint="b" coef="-1"/>
    </fixed></tendon>"""


def cranks(extra, actuators=MOTOR, rod="", second='pos=".4 0 0"', limit=""):
    """A crank `a` of 0.2 kg, and a crank `b` of 1 kg."""
    return mujoco.MjModel.from_xml_string(f"""<mujoco><compiler angle="radian"/>
        <option integrator="implicitfast"/><default><geom contype="0"/></default><worldbody>
        <body name="a"><joint name="a" axis="0 1 0"/><geom pos="0 0 -.3" size=".05" mass=".2"/>{rod}
        </body><body name="b" {second}><joint name="b" axis="0 1 0" {limit}/>
        <geom pos="0 0 -.3" size=".05" mass="1"/></body>
        </worldbody>{extra}<actuator>{actuators}</actuator></mujoco>""")


def four_bar(actuators=MOTOR):
    return cranks(
        '<equality><connect body1="rod" body2="b" anchor=".4 0 0"/></equality>', actuators, ROD
    )


def wrist(limit):
    """A passive link of 1 kg, 0.3 m beyond the end of a crank."""
    link = f"""<body pos="0 0 -.3"><joint axis="0 1 0" range="{limit}"/>
        <geom pos="0 0 -.3" size=".05" mass="1"/></body>"""
    return cranks("", rod=link)


BOTH = [ANGLE, ANGLE]
CASES = {
    "mimic": (lambda: cranks(MIMIC), BOTH, [1.2 * TORQUE]),
    "four-bar": (four_bar, [ANGLE, -ANGLE, ANGLE], [1.7 * TORQUE]),
    "passive joint on its limit": (lambda: wrist("0 1"), [ANGLE, 0, 0], [2.2 * TORQUE]),
    "servo": (lambda: cranks(MIMIC, SERVO), BOTH, [ANGLE + 1.2 * TORQUE / 20]),
    "geared mimic": (
        lambda: cranks(MIMIC.replace("/>", ' polycoef="0 -2 0 0 0"/>')),
        [-ANGLE / 2, ANGLE],
        [-0.06 * G * np.sin(ANGLE / 2) - 2 * TORQUE],
    ),
    "weld": (
        lambda: cranks('<equality><weld body1="a" body2="b"/></equality>', second=""),
        BOTH,
        [1.2 * TORQUE],
    ),
    "tendon equality": (
        lambda: cranks(TENDONS + '<equality><tendon tendon1="a" tendon2="b"/></equality>'),
        BOTH,
        [1.2 * TORQUE],
    ),
    "inactive": (lambda: cranks(MIMIC.replace("/>", ' active="false"/>')), BOTH, [0.2 * TORQUE]),
    "taut rope": (lambda: cranks(ROPE), BOTH, [1.2 * TORQUE]),
    "slack rope": (lambda: cranks(ROPE), [-ANGLE, -ANGLE], [-0.2 * TORQUE]),
    "follower near its limit": (
        lambda: cranks(MIMIC, limit='range=".695 2"'),
        BOTH,
        [1.2 * TORQUE],
    ),
    "weak partner": (
        lambda: cranks(MIMIC, MOTOR + '<motor joint="b" ctrlrange="-.5 .5"/>'),
        BOTH,
        [1.2 * TORQUE - 0.5, 0.5],
    ),
    "cables that only pull": (
        lambda: cranks(
            TENDONS, "".join(f'<motor tendon="a" gear="{x}" ctrlrange="0 9"/>' for x in (1, -1))
        ),
        [ANGLE, 0],
        [0.1 * TORQUE, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_after(3)
def test_the_holding_control_bears_what_hangs_on_equalities_and_limits(name):
    model, qpos, expected = CASES[name]
    sys = kg.load(model())
    assert_allclose(hold_and_response(sys, sys.state(qpos=qpos), 1.0)[0], expected, 1e-2, 1e-9)


@pytest.mark.slow
def test_a_closed_chain_is_held_in_float32():
    model, qpos, expected = CASES["four-bar"]
    with jax.enable_x64(False):
        sys = kg.load(model())
        assert_allclose(hold_and_response(sys, sys.state(qpos=qpos), 1.0)[0], expected, rtol=1e-2)


def test_a_motor_moves_the_inertia_that_is_tied_to_its_joint():
    sys, inertia = kg.load(cranks(MIMIC)), 1.2 * (0.3**2 + 0.4 * 0.05**2)
    response = hold_and_response(sys, sys.state(qpos=BOTH), 1.0)[1]
    assert_allclose(response, np.sqrt(2) / inertia, rtol=1e-3)


@pytest.mark.slow
def test_the_default_cost_holds_a_closed_chain_with_mujoco_as_the_plant():
    m = four_bar(SERVO)
    sys, d = kg.load(m), mujoco.MjData(m)
    d.qpos = goal = [ANGLE, -ANGLE, ANGLE]
    controller = mpc.Controller(sys, goal=sys.state(qpos=goal))
    for _ in range(150):
        d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
        mujoco.mj_step(m, d, 5)
    assert_allclose(d.qpos, goal, atol=3e-3)


def test_an_equality_bears_a_load_only_while_the_state_has_it_on():
    sys = kg.load(cranks(MIMIC))
    released = sys.state(qpos=BOTH, eq_active=[False])
    assert_allclose(hold_and_response(sys, released, 1.0)[0], 0.2 * TORQUE)


def test_only_a_model_that_its_actuators_cannot_hold_looks_for_support():
    both = """<tendon><fixed name="t"><joint joint="a" coef="1"/><joint joint="b" coef="1"/>
        </fixed></tendon>"""
    on_tendon, inactive = '<motor tendon="t"/>', MIMIC.replace("/>", ' active="false"/>')
    models = [cranks(MIMIC), cranks(both + MIMIC, on_tendon)]
    models += [cranks(""), cranks(inactive), cranks(both, on_tendon)]
    driven = [is_fully_driven(kg.load(m).structure) for m in models]
    assert driven == [True, True, False, False, False]
