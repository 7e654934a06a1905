"""`costs.walking` on two legs: orbit and statics against closed forms and MuJoCo, and a walk."""

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import placed

import kinegrad as kg
from kinegrad import costs, mpc
from kinegrad.dynamics.legged.stances import standing_legs

SIDES = ("left", "right")


def humanoid():
    return mujoco.MjSpec.from_file(str(kg.builtin_models()["humanoid"]))


def load_on_the_left_foot(m, legs):
    """The joint forces, when the ground pushes between ankle and mid-sole, as on the pendulum."""
    d, load = placed(m, legs.qpos), np.zeros(m.nv)
    point, com = d.body("left_foot").xpos * [1, 1, 0] + [0.02, 0, 0], d.subtree_com[1]
    lean = [com[0] - point[0], -legs.footprints[0, 1], com[2]] / com[2]
    force = 9.81 * m.body_subtreemass[1] * lean
    mujoco.mj_applyFT(m, d, -force, np.zeros(3), point, m.body("left_foot").id, load)
    return d.qfrc_bias + load


def test_the_sway_is_the_periodic_orbit_of_an_inverted_pendulum():
    cost = costs.walking(kg.load("humanoid"), frequency=1.25)
    (orbit,) = cost.terms[0].params
    half_width, tau = orbit.footprints[0, 1], orbit.pendulum_time
    # The left foot is in the middle of its stance at 0.2 cycles, and a step lasts 0.4 s.
    since = np.linspace(-0.15, 0.15, 5)
    offset, rate = jax.jit(jax.vmap(orbit.sway))(8.16 + since)
    scale = half_width / np.cosh(0.2 / tau)
    # The higher harmonics are left out.
    assert_allclose(offset[:, 1], half_width - scale * np.cosh(since / tau), atol=0.01 * half_width)
    assert_allclose(rate[:, 1], -scale * np.sinh(since / tau) / tau, atol=0.025)
    assert not np.any(orbit.sway(0.0))


def test_the_effort_of_servos_is_measured_from_the_load_of_single_support():
    spec, rng = humanoid(), np.random.default_rng(0)
    for actuator in spec.actuators:
        actuator.set_to_position(kp=300, kv=5)
    m = spec.compile()
    sys = kg.load(m)
    legs, effort = standing_legs(sys), costs.walking(sys, frequency=1.25).terms[-1]
    qpos, qvel = legs.qpos.copy(), rng.normal(size=m.nv)
    qpos[7:] += rng.normal(0, 0.1, m.nu)
    ctrl = qpos[7:] + rng.normal(0, 0.1, m.nu)
    residual = kg.compiler.kernel(lambda term, sys, x: term.residual(sys, x, x.ctrl))(
        effort, sys, sys.state(qpos=qpos, qvel=qvel, ctrl=ctrl, time=8.16)
    )

    # The legs have moved for half a knot, and the first seven joints count as being in the pose.
    d = placed(m, legs.qpos)
    d.qpos[14:], d.qvel[13:], d.ctrl = qpos[14:] + 0.005 * qvel[13:], qvel[13:], ctrl
    mujoco.mj_forward(m, d)
    assert_allclose(residual, (d.qfrc_actuator - load_on_the_left_foot(m, legs))[6:], atol=1e-3)


def test_a_parallelogram_carries_the_load_of_a_knee_to_its_crank():
    spec, key = humanoid(), humanoid().compile().key("home").qpos
    spec.delete(spec.key("home"))
    light = {"size": [0.01, 0, 0], "mass": 1e-6, "contype": 0, "conaffinity": 0}
    for side in SIDES:
        crank = spec.body(f"{side}_thigh").add_body()
        rod = crank.add_body(name=f"{side}_rod", pos=[-0.1, 0, 0])
        for body, name in ((crank, f"{side}_crank"), (rod, f"{side}_rod")):
            body.add_joint(name=name)
            body.add_geom(type=mujoco.mjtGeom.mjGEOM_SPHERE, **light)
        equality = spec.add_equality(name1=rod.name, name2=f"{side}_shin")
        equality.objtype, equality.data[:3] = mujoco.mjtObj.mjOBJ_BODY, [0, 0, -0.4]
        spec.actuator(f"{side}_knee").target = f"{side}_crank"
    m = spec.compile()
    pose = np.concatenate([key[:20], [0.6, -0.6], key[20:], [0.6, -0.6]])
    legs = standing_legs(kg.load(m), pose)
    knee, crank = (m.joint(f"left_{name}").dofadr[0] for name in ("knee", "crank"))
    of_open_chain = load_on_the_left_foot(m, legs)[knee]
    assert of_open_chain < -20
    assert_allclose(legs.single_support[0, [knee, crank]], [0, of_open_chain], atol=1e-2)


def test_a_knee_that_cannot_bear_the_robot_is_named():
    spec = humanoid()
    spec.actuator("right_ankle_pitch").ctrlrange = -0.1, 0.1
    bend = standing_legs(kg.load(spec)).qpos[-3]
    spec.actuator("right_knee").set_to_position(kp=2)
    spec.actuator("right_knee").ctrlrange = 0, 2.3
    with pytest.warns(kg.KinegradWarning, match="'right_knee' needs") as caught:
        costs.walking(kg.load(spec))
    assert f"can bear {2 * bend:.3g}." in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_a_humanoid_walks_turns_and_takes_a_push_in_mujoco():
    m, sys = humanoid().compile(), kg.load("humanoid")
    controller, d = mpc.Controller(sys, cost=costs.walking(sys)), placed(m, m.key("home").qpos)
    steps = 0
    for *velocity, turn in [(0.4, 0, 0), (0.4, 0, 0.5), (-0.3, 0.1, 0)]:
        cost, speeds, swinging = costs.walking(sys, velocity, turn), [], []
        for _ in range(150):
            d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time), cost=cost)
            mujoco.mj_step(m, d, 4)
            speeds.append([*(d.qvel[:3] @ d.body("pelvis").xmat.reshape(3, 3))[:2], d.qvel[5]])
            swinging.append([d.site(f"{side}_foot").xpos[2] > 0.03 for side in SIDES])
            assert d.qpos[2] > 0.8
        mean = np.average(speeds[70:], 0, np.hanning(80))
        assert_allclose(mean, [*velocity, turn], atol=0.05)
        assert not np.all(swinging, 1).any()
        steps += np.sum(np.diff(np.array(swinging, int), axis=0) > 0)
        d.qvel[1] += 0.3
    assert 22 <= steps <= 28  # of about 0.34 s each
