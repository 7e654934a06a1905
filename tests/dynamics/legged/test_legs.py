"""Finding legs from geometry, with MuJoCo's kinematics as the answer."""

import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import placed

import kinegrad as kg
from kinegrad.dynamics.legged.crouching import crouched
from kinegrad.dynamics.legged.legs import find_legs
from kinegrad.dynamics.legged.posed_system import PosedSystem

GEOM, JOINT = mujoco.mjtGeom, mujoco.mjtJoint
SHINS = [f"{end}_{side}_shin" for end in ("front", "back") for side in ("left", "right")]
BENT = [0, 0.8, -1.6] * 4
HEIGHT = 0.4 * np.cos(0.8) + 0.02  # of the built-in quadruped with those angles
ALL_JOINTS = """<mujoco><worldbody><body pos=".1 .2 .3" euler="10 20 30"><freejoint/>
    <geom size=".1 .2" type="capsule" pos=".1 0 0" euler="0 40 10"/>
    <body pos=".3 .1 0" euler="5 0 40"><joint type="ball" pos=".1 0 .1"/><geom size=".1"/>
    <body pos="0 .2 .1"><joint type="slide" axis="1 2 3" ref=".1"/>
    <joint axis="3 1 2" pos=".1 .2 0" ref="20" armature=".1"/><geom type="box" size=".1 .2 .3"/>
    </body></body></body></worldbody></mujoco>"""


def builtin(name, keyframes=True):
    spec = mujoco.MjSpec.from_file(str(kg.builtin_models()[name]))
    for key in [] if keyframes else spec.keys:
        spec.delete(key)
    return spec


def feet_of(sys, legs):
    return [sys.names("body")[foot] for foot in legs.feet]


def test_a_posed_system_agrees_with_mujoco():
    m = mujoco.MjModel.from_xml_string(ALL_JOINTS)
    qpos = np.random.default_rng(0).normal(size=m.nq)
    d, posed = placed(m, qpos), PosedSystem(kg.load(m), qpos)
    assert_allclose(posed.pos, d.xpos, atol=1e-12)
    assert_allclose(posed.rot.reshape(-1, 9), d.xmat, atol=1e-12)
    jacobian, mass = np.zeros((6, m.nv)), np.zeros((m.nv, m.nv))
    mujoco.mj_jac(m, d, jacobian[3:], jacobian[:3], d.xipos[3], 3)
    assert_allclose(posed.jacobian(3, posed.com[3]), jacobian, atol=1e-12)
    for row, unit in zip(mass, np.eye(m.nv), strict=True):
        mujoco.mj_mulM(m, d, row, unit)
    assert_allclose(posed.inertia_and_weight(1), [np.diag(mass), d.qfrc_bias], atol=1e-9)


def test_a_quadruped_is_found_among_clutter_and_set_down_on_its_platform():
    spec = builtin("quadruped", keyframes=False)
    world, torso = spec.worldbody, spec.body("torso")
    world.add_geom(type=GEOM.mjGEOM_BOX, size=[1, 1, 0.1], pos=[2, 0, 0.1], conaffinity=1)
    world.add_geom(type=GEOM.mjGEOM_BOX, size=[1, 1, 0.1], pos=[2, 0, 3], conaffinity=1)
    tail = torso.add_body(pos=[-0.2, 0, 0])
    tail.add_joint()
    tail.add_geom(fromto=[0, 0, 0, -0.2, 0, -0.27], size=[0.01, 0, 0], mass=0.05)
    ball = world.add_body(pos=[0, 2, 0.1])
    ball.add_freejoint()
    ball.add_geom(type=GEOM.mjGEOM_SPHERE, size=[0.1, 0, 0], mass=100)
    sys = kg.load(spec)
    for z in (0.9, 0.45):  # it hovers, and it penetrates
        qpos = np.r_[2, 0, z, np.cos(1), 0, 0, np.sin(1), BENT, sys.qpos0[19:]]
        legs = find_legs(sys, qpos)
        assert feet_of(sys, legs) == SHINS
        assert_allclose([legs.ground, legs.qpos[2], legs.mass], [0.2, 0.2 + HEIGHT, 12.05])
        assert_allclose(legs.stance[1], [0.2, -0.13, 0.02], atol=1e-12)
        assert_allclose([legs.length, legs.extension], [HEIGHT, np.cos(0.8)])
        assert legs.dofs[2] == (12, 13, 14) and legs.joint_dofs == tuple(range(6, 19))


@pytest.mark.parametrize(
    ("name", "angle", "feet"),
    [
        ("quadruped", np.pi / 2, SHINS),
        ("humanoid", np.pi / 2, ["left_foot", "right_foot"]),
        ("humanoid", np.pi, ["left_foot", "right_foot"]),
    ],
)
def test_forward_follows_the_legs_and_not_the_axes_of_the_base(name, angle, feet):
    spec = builtin(name)
    for child in spec.worldbody.first_body().bodies:
        (x, y, z), cos, sin = child.pos, np.cos(angle), np.sin(angle)
        child.pos = cos * x - sin * y, sin * x + cos * y, z
        child.quat = np.cos(angle / 2), 0, 0, np.sin(angle / 2)
    legs = find_legs(sys := kg.load(spec))
    assert_allclose(legs.axes[:, 0], [np.cos(angle), np.sin(angle), 0], atol=1e-12)
    assert feet_of(sys, legs) == feet


def test_a_sole_of_several_geoms_is_one_foot_and_a_biped_needs_no_keyframe():
    legs = find_legs(kg.load(builtin("humanoid", keyframes=False)))
    assert_allclose(legs.points, [[0.04, 0, -0.04]] * 2, atol=1e-12)
    assert_allclose(legs.sole_size, [[0.11, 0.03]] * 2)
    assert_allclose(legs.height, 0.92)
    assert_allclose(legs.extension, np.hypot(0.84, 0.04) / (0.4 + np.hypot(0.44, 0.04)))


def test_a_quadrupeds_qpos0_serves_only_if_its_feet_are_under_it():
    spec = builtin("quadruped", keyframes=False)
    for shin in SHINS:
        spec.body(shin).quat = np.cos(0.5), 0, -np.sin(0.5), 0
    with pytest.raises(kg.ArgumentError, match="Give pose="):
        find_legs(kg.load(spec))
    for shin in SHINS:
        spec.body(shin).parent.quat = np.cos(0.25), 0, np.sin(0.25), 0
    assert_allclose(find_legs(kg.load(spec)).extension, np.cos(0.5))


def test_the_standing_keyframe_is_chosen_and_named_feet_keep_their_order():
    spec = builtin("quadruped", keyframes=False)
    spec.add_key(qpos=[0, 0, 0.05, 0, 1, 0, 0, *BENT])  # on its back
    spec.add_key(qpos=[0, 0, 0.42, 1, 0, 0, 0, *[0] * 12])
    spec.add_key(qpos=[0, 0, 0.3, 1, 0, 0, 0, *BENT])
    names = ("back_right_foot", "front_left_shin", "front_right_foot", "back_left_foot")
    legs = find_legs(kg.load(spec), feet=names)
    assert_allclose(legs.qpos[7:], BENT)
    assert [*legs.side] == [-1, 1, -1, 1] and [*legs.end] == [-1, 1, 1, -1]


@pytest.mark.parametrize(
    ("name", "limited"), [("humanoid", True), ("quadruped", True), ("quadruped", False)]
)
def test_crouching_from_straight_legs_keeps_the_feet_in_place(name, limited):
    spec = builtin(name)
    for joint in [] if limited else spec.joints[1:]:
        joint.range = -6, 6
    sys = kg.load(m := spec.compile())
    legs = crouched(sys, find_legs(sys, m.qpos0), 0.06)
    before, after = placed(m, m.qpos0), placed(m, legs.qpos)
    feet = [k for k in range(m.nsite) if "foot" in m.site(k).name]
    assert_allclose(after.site_xpos[feet], before.site_xpos[feet], atol=1e-5)
    assert_allclose(after.qpos[2], before.qpos[2] - 0.06, atol=1e-5)
    knees = [after.joint(k).qpos[0] for k in range(m.njnt) if "knee" in m.joint(k).name]
    assert np.all(np.multiply(knees, 1 if name == "humanoid" else -1) > 0.5)
