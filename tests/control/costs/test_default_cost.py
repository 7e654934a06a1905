"""What the default cost adds for robots that fly or stand, against MuJoCo and closed forms."""

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import named_model

import kinegrad as kg
from kinegrad import mpc
from kinegrad.control.costs import governor, standing

# A mast on a foot, with a free caster and a loose ball.
TOWER = """<mujoco><worldbody><geom type="plane" size="1 1 1"/>
    <body pos="0 0 .02"><freejoint/>
      <geom pos="{0} {0} 0" size=".02"/><geom pos="-{0} {0} 0" size=".02"/>
      <geom pos="{0} -{0} 0" size=".02"/><geom pos="-{0} -{0} 0" size=".02"/>
      <body pos="0 0 .5"><joint name="hip" axis="0 1 0"/><geom pos="0 0 .2" size=".1" mass="9"/>
        <body pos="0 0 .5"><joint name="caster"/><geom size=".005"/></body></body></body>
    <body pos="1 0 .1"><freejoint/><geom size=".1"/></body></worldbody>
    <actuator><position joint="hip" kp="300"/></actuator></mujoco>"""


def tower(spread):
    m = mujoco.MjModel.from_xml_string(TOWER.format(spread))
    return m, kg.load(m)


def turned(angle):
    return [np.cos(angle / 2), 0, 0, np.sin(angle / 2)]


def tilt(qpos):
    return 2 * np.arcsin(np.linalg.norm(np.asarray(qpos)[..., 4:6], axis=-1))


def test_the_capture_point_is_that_of_the_angular_momentum_about_the_feet():
    m, sys = tower(0.05)
    d, rng = mujoco.MjData(m), np.random.default_rng(0)
    d.qvel = rng.normal(size=m.nv)
    mujoco.mj_forward(m, d)
    mujoco.mj_subtreeVel(m, d)
    mass, arm = m.body_subtreemass[1], d.subtree_com[1] - [0, 0, 0.02]
    momentum = d.subtree_angmom[1] + mass * np.cross(arm, d.subtree_linvel[1])
    expected = np.cross(momentum, [0, 0, 1]) / (mass * np.sqrt(9.81 * arm[2]))  # its size is 1 m

    weights = standing.standing_weights(sys, sys.state(), 100.0)
    error = weights.balance.terms[0].residual(sys, sys.state(qvel=d.qvel), np.zeros(1))
    assert_allclose(error, [*expected, 0, 0, 0], atol=1e-6)

    d.qpos[0], d.qpos[7] = 0.3, 1e-4  # sliding the whole robot leaves it as balanced as it was
    mujoco.mj_forward(m, d)
    error = weights.balance.terms[0].residual(sys, sys.state(qpos=d.qpos), np.zeros(1))
    assert_allclose(error, [d.subtree_com[1, 0] - 0.3, 0, 0, 0.3, 0, 0], atol=1e-9)

    assert_allclose(weights.effort, (300 / (mass * 9.81 * arm[2])) ** 2, rtol=1e-5)
    assert_allclose(weights.dofs, [1] * 7 + [0] + [1] * 6, atol=1e-6)
    assert np.all(weights.final[:8] < 100) and np.all(weights.final[8:] == 100)
    wide = sys.replace(geom_pos=tower(0.4)[0].geom_pos)
    assert not standing.standing_weights(wide, sys.state(), 100.0).effort.any()


def test_narrow_feet_cost_the_mean_square_of_their_level_displacements():
    leg = """<body pos="0 {} -.1"><joint axis="0 1 0"/><geom size=".02"/>
        <body pos="0 0 -.8"><joint name="{}" axis="1 0 0"/>
          <geom pos=".08 0 -.08" size=".02"/><geom pos="-.04 0 -.08" size=".02"/></body></body>"""
    m = mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody><geom type="plane" size="1 1 1"/>
        <body pos="0 0 1"><freejoint/><geom size=".1"/>{leg.format(0.2, "a")}{leg.format(-0.2, "b")}
        </body></worldbody><actuator><motor joint="a"/></actuator></mujoco>""")
    sys, d = kg.load(m), mujoco.MjData(m)

    def soles():
        mujoco.mj_kinematics(m, d)
        return d.geom_xpos[[[3, 4], [6, 7]], :2].mean(1)

    before = soles()
    mujoco.mj_integratePos(m, d.qpos, np.random.default_rng(0).normal(size=m.nv), 1e-5)
    expected = np.sum((soles() - before) ** 2) / 2
    wide = sys.replace(geom_pos=m.geom_pos * [10, 1, 1], body_pos=m.body_pos * [1, 3, 1])
    for system, share in ((sys, 1), (wide, 0)):
        feet = standing.standing_weights(system, sys.state(), 100.0).balance.terms[1]
        error = feet.residual(system, sys.state(qpos=d.qpos), np.zeros(1))
        assert_allclose(error @ error, share * expected, rtol=1e-3)


def test_only_a_distant_goal_of_a_standing_base_is_brought_nearer():
    sys = tower(0.05)[1]

    def governed(place, angle):
        goal = sys.state(qpos=[*place, *turned(angle), 0.4, 0, 9, 9, 9, *turned(3)])
        qpos = governor.within_reach(sys, sys.state(), goal, 0.5).qpos
        assert_allclose(qpos[7:], goal.qpos[7:])
        return qpos[:7]

    assert_allclose(governed([0.2, -0.3, 0.1], 0.3), [0.2, -0.3, 0.1, *turned(0.3)], atol=1e-12)
    assert_allclose(governed([30, -40, 5], -3), [0.3, -0.4, 0.52, *turned(-0.5)], atol=1e-12)
    assert_allclose(governed([0, 0, -5], 0), [0, 0, -5, *turned(0)], atol=1e-12)


def test_a_plan_for_a_distant_goal_sets_off_level_and_at_a_calm_pace():
    sys = kg.load("quadrotor")
    plan = mpc.plan(sys, sys.state(), goal=sys.state(qpos=[100, 0, 1, *turned(3)]))
    qpos = np.asarray(plan.states.qpos)
    assert tilt(qpos).max() < 0.6
    assert_allclose(qpos[:, 2], 1, atol=0.05)
    assert 1 < qpos[-1, 0] < 0.5 * 0.4 * 9.81  # in 1 s, at no more than 0.4 g


@pytest.mark.slow
def test_a_quadrotor_flies_climbs_and_descends_to_distant_goals():
    m = named_model("quadrotor")
    sys = kg.load(m)
    controller, d = mpc.Controller(sys), mujoco.MjData(m)
    for place, angle in (([6, -8, 1], 0), ([6, -5, 6], 3), ([2, -5, 1], -2)):
        goal, lowest = np.array([*place, *turned(angle)]), min(d.qpos[2], place[2])
        for _ in range(round(6 / m.opt.timestep)):
            state = sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time)
            d.ctrl = controller(state, goal=sys.state(qpos=goal))
            mujoco.mj_step(m, d)
            assert tilt(d.qpos) < 0.8 and d.qpos[2] > lowest - 0.1
        assert_allclose(d.qpos[:3], place, atol=0.02)
        assert abs(d.qpos[3:] @ goal[3:]) > np.cos(0.01)


def test_a_servo_arm_with_a_light_wrist_goes_to_a_distant_goal_calmly():
    """One saturated step would throw the wrist to 400 rad/s. The first joint starts at a limit."""
    m = mujoco.MjModel.from_xml_string("""<mujoco><compiler angle="radian"/>
        <option integrator="implicitfast"/><worldbody><body><joint name="a" range="-2.5 2.5"/>
        <geom type="capsule" fromto="0 0 0 .3 0 0" size=".03" mass="1"/>
        <body pos=".3 0 0"><joint name="b" axis="1 0 0"/><geom size=".04" mass=".2"/></body>
        </body></worldbody><actuator><position joint="a" kp="2000" kv="100"/>
        <position joint="b" kp="500" kv="25" forcerange="-28 28"/></actuator></mujoco>""")
    sys = kg.load(m)
    controller = mpc.Controller(sys)
    for steps in (5, 10):
        d, top_speed = mujoco.MjData(m), 0.0
        d.qpos = -2.45, 2.0
        controller.reset()
        for k in range(600):
            if k % steps == 0:
                d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
            mujoco.mj_step(m, d)
            top_speed = max(top_speed, np.abs(d.qvel).max())
        assert top_speed < 7
        assert_allclose(d.qpos, 0, atol=1e-3)


@pytest.mark.slow
def test_a_quadrotor_reaches_a_distant_goal_within_its_speed_limit():
    m, place = named_model("quadrotor"), [4, -2, 3]
    sys, d = kg.load(m), mujoco.MjData(m)
    controller = mpc.Controller(sys, goal=sys.state(qpos=[*place, *turned(0)]), max_speed=1.0)
    for _ in range(round(7 / m.opt.timestep)):
        d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time))
        mujoco.mj_step(m, d)
        assert np.abs(d.qvel[:3]).max() < 1.05
    assert_allclose(d.qpos[:3], place, atol=0.02)
