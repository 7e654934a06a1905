"""`costs.walking` on four legs: its residuals against MuJoCo, its arguments, and a closed loop."""

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kinegrad as kg
from kinegrad import costs, mpc
from kinegrad.control.costs.walking.terrain import Terrain
from kinegrad.dynamics.legged.stances import standing_legs

GEOM = mujoco.mjtGeom
HEIGHT = 0.4 * np.cos(0.8) + 0.02  # of the built-in quadruped as it stands
FEET = [f"{end}_{side}_foot" for end in ("front", "back") for side in ("left", "right")]


def quadruped():
    return mujoco.MjSpec.from_file(str(kg.builtin_models()["quadruped"]))


@pytest.fixture(scope="module")
def sys():
    return kg.load("quadruped")


def test_the_residuals_of_a_robot_with_servos_agree_with_mujoco():
    spec, rng = quadruped(), np.random.default_rng(0)
    for actuator in spec.actuators[:6]:
        actuator.set_to_position(kp=30, kv=2)
        actuator.gear[0] = -2
    m = spec.compile()
    sys, d, yaw = kg.load(m), mujoco.MjData(m), 2.0
    d.qpos = m.key("home").qpos
    mujoco.mj_forward(m, d)
    in_the_air, jacobian = d.qfrc_bias[6:].copy(), np.zeros((3, m.nv))
    under_the_hips = np.array([[0.2, 0.13], [0.2, -0.13], [-0.2, 0.13], [-0.2, -0.13]])
    # From the body, a foot moves back at the command as it stands, and twice as fast forward in
    # the middle of its swing.
    for name, (x, y), factor in zip(FEET, under_the_hips, (2, -1, -1, 2), strict=True):
        mujoco.mj_jacSite(m, d, jacobian, None, m.site(name).id)
        velocity = factor * np.array([0.5 - 0.7 * y, -0.2 + 0.7 * x, 0])
        in_the_air += m.dof_damping[6:] * np.linalg.lstsq(jacobian[:, 6:], velocity)[0]
    d.qpos[:7] = 1, 2, 0.4, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
    d.qpos[7:] += rng.normal(0, 0.1, 12)
    d.qvel, d.ctrl, d.time = rng.normal(size=m.nv), rng.normal(size=m.nu), 0.125
    mujoco.mj_forward(m, d)

    cost = costs.walking(sys, (0.5, -0.2), 0.7, frequency=2, lift=0.05)
    residuals = kg.compiler.kernel(
        lambda cost, sys, x: {term.name: term.residual(sys, x, x.ctrl) for term in cost.terms}
    )(cost, sys, kg.State.from_mujoco(sys, d))

    # The first diagonal is in the middle of its swing, and the other in that of its stance.
    rot, feet = d.body("torso").xmat.reshape(3, 3), np.array([d.site(k).xpos for k in FEET])
    jacobians = np.zeros((2, 3, m.nv))
    for jacobian, name in zip(jacobians, FEET[1:3], strict=True):
        mujoco.mj_jacSite(m, d, jacobian, None, m.site(name).id)
    expected = {
        "velocity": d.qvel[:3] @ rot - [0.5, -0.2, 0],
        "turn": d.qvel[3:6] - [0, 0, 0.7],
        "height": 0.4 - HEIGHT,
        "upright": 0,
        "gait": feet[:, 2] - 0.02 - [0.05, 0, 0, 0.05],
        "placement": np.ravel(((feet - d.qpos[:3]) @ rot)[:, :2] - under_the_hips),
        "posture": (d.qpos - m.key("home").qpos)[7:],
        "joint_velocity": d.qvel[6:],
        "effort": d.qfrc_actuator[6:] - in_the_air + 12 * 9.81 * jacobians[:, 2, 6:].mean(0),
    }
    assert residuals.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(residuals[name], value, atol=1e-9, err_msg=name)


def test_the_height_of_the_terrain_is_where_mujoco_casts_a_ray():
    spec, rng = quadruped(), np.random.default_rng(0)
    spec.add_hfield(name="h", nrow=4, ncol=6, size=[1, 0.8, 0.3, 0.1], userdata=rng.random(24))
    spec.geom("floor").quat = 1, 0.01, -0.02, 0
    fixed = {"contype": 0, "conaffinity": 1}
    add = spec.worldbody.add_geom
    add(type=GEOM.mjGEOM_BOX, size=[0.5, 0.01, 0.7], pos=[4, 0, 0.6], euler=[1.4, 0.2, 0], **fixed)
    add(type=GEOM.mjGEOM_HFIELD, hfieldname="h", pos=[2.5, 0, 0.1], euler=[0, 0, 0.5], **fixed)
    add(type=GEOM.mjGEOM_BOX, size=[9, 9, 0.1], pos=[0, 0, 3], **fixed)  # a roof
    sys, d = kg.load(m := spec.compile()), mujoco.MjData(m)
    mujoco.mj_forward(m, d)
    points, hit = rng.uniform([1.5, -0.8], [5, 0.8], (12, 2)), np.zeros(1, np.int32)
    expected, geoms = [], set()
    for point in points:
        expected.append(2 - mujoco.mj_ray(m, d, [*point, 2], [0, 0, -1], None, 1, -1, hit))
        geoms.add(hit[0])
    assert geoms == {0, 1, 2}
    heights = kg.compiler.kernel(lambda terrain, x: terrain.heights(sys.structure, x, 2.0))
    assert_allclose(heights(Terrain.of(standing_legs(sys)), points), expected, atol=1e-6)


def test_the_weights_of_a_larger_robot_follow_from_dynamic_similarity(sys):
    size = 3.0
    lengths = ("body_pos", "body_ipos", "geom_pos", "geom_size")
    larger = sys.replace(
        **{name: size * getattr(sys, name) for name in lengths},
        body_mass=size**3 * sys.body_mass,
        body_inertia=size**5 * sys.body_inertia,
    )
    small, large = ({t.name: t.weight for t in costs.walking(x).terms} for x in (sys, larger))
    powers = {"velocity": 0.5, "turn": -0.5, "joint_velocity": -0.5, "effort": 4}
    powers |= {"height": 1, "gait": 1, "placement": 1, "upright": 0, "posture": 0}
    for name, power in powers.items():  # of the size in the residual
        assert_allclose(large[name] * size ** (2 * power), small[name], err_msg=name)


def test_every_form_of_a_command_a_gait_and_a_weight_has_the_same_type(sys):
    def type_of(cost):
        leaves, tree = jax.tree.flatten(cost)
        return tree, [jax.typeof(leaf) for leaf in leaves]

    others = [
        costs.walking(sys, (0, 0), 0),
        costs.walking(sys, 1, np.float32(1)),
        costs.walking(sys, jax.numpy.array([1, 0]), jax.numpy.asarray(0.5)),
        costs.walking(sys, gait="pace", frequency=3, duty=0.6, lift=0),
        costs.walking(sys, gait=[0, 0, 0, 0], feet=FEET, pose=[0, 1, -2] * 4),
        costs.walking(sys, pose="home", effort_weight=2),
    ]
    assert all(type_of(cost) == type_of(costs.walking(sys)) for cost in others)
    assert_allclose(others[-1].terms[-1].weight, 2 * others[0].terms[-1].weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"velocity": (1, 2, 3)}, r"velocity has shape \(3,\)"),
        ({"turn": np.nan}, "turn has a NaN"),
        ({"gait": "gallop"}, "Choose from: trot"),
        ({"gait": [0, 0.5]}, "a phase for each foot"),
        ({"duty": 1}, "between 0 and 1"),
        ({"frequency": 0}, "above 0"),
        ({"hieght_weight": 1}, "height_weight"),
        ({"effort_weight": -1}, "at least 0"),
        ({"pose": [0.0] * 5}, r"\(19,\) for a whole qpos, or \(12,\)"),
        ({"pose": [0, 0, 0, 0, 1, 0, 0] + [0] * 12}, "does not stand in this pose"),
        ({"pose": [0, 1.3, -2.6] + [0, 0.8, -1.6] * 3}, "3 of its limbs"),
        ({"pose": [0, 45, -90] * 4}, "45 for the joint .* whose range is"),
        ({"pose": [0] * 7 + [0, 0.8, -1.6] * 4}, "quaternion of zeros"),
        ({"feet": FEET[:3]}, "two or four"),
        ({"feet": ["paw", *FEET[1:]]}, "No site, body or geom called 'paw'"),
        ({"feet": ["front_right_thigh", *FEET[1:]]}, "another leg"),
    ],
)
def test_bad_arguments_are_refused(sys, arguments, message):
    with pytest.raises(kg.ArgumentError, match=message):
        costs.walking(sys, **arguments)


def test_a_model_that_cannot_walk_is_refused_with_the_way_round(sys):
    spec = quadruped()
    spec.delete(spec.key("home"))
    arm = mujoco.MjSpec.from_file(str(kg.builtin_models()["arm"]))
    for key in arm.keys:
        arm.delete(key)
    cube = arm.worldbody.add_body(pos=[1, 0, 0.1])
    cube.add_freejoint()
    cube.add_geom(type=GEOM.mjGEOM_BOX, size=[0.1] * 3)
    cases = [
        ("no keyframe in which it stands. Give pose=", kg.load(spec)),
        ("no ground", kg.load("quadruped", collisions="none")),
        *[("floating base with two or four legs", kg.load(x)) for x in ("arm", arm, "quadrotor")],
    ]
    for message, system in cases:
        with pytest.raises(kg.ArgumentError, match=message):
            costs.walking(system)
    with pytest.raises(kg.ArgumentError, match="sys cannot be traced"):
        jax.jit(costs.walking)(sys)


def test_a_cost_for_a_scene_with_other_bodies_is_refused(sys):
    text = quadruped().to_xml().replace("<worldbody>", "<worldbody><body/>")
    other = kg.load(mujoco.MjModel.from_xml_string(text))
    with pytest.raises(kg.ArgumentError, match="other bodies"):
        jax.eval_shape(costs.walking(sys), other, other.state())


@pytest.mark.slow
def test_a_quadruped_trots_reverses_turns_and_stands_in_mujoco(sys):
    m = quadruped().compile()
    controller, d = mpc.Controller(sys, cost=costs.walking(sys)), mujoco.MjData(m)
    d.qpos = m.key("home").qpos
    for *velocity, turn in [(0.5, 0, 0), (-0.5, 0, 0), (0, 0.3, 1), (0, 0, 0)]:
        cost, speeds, heights = costs.walking(sys, velocity, turn), [], []
        for _ in range(70):
            d.ctrl = controller(sys.state(qpos=d.qpos, qvel=d.qvel, time=d.time), cost=cost)
            mujoco.mj_step(m, d, 4)
            speeds.append([*(d.qvel[:3] @ d.body("torso").xmat.reshape(3, 3))[:2], d.qvel[5]])
            heights.append([d.site(foot).xpos[2] - 0.02 for foot in FEET])
            assert (m.geom_type[d.contact.geom2] == GEOM.mjGEOM_SPHERE).all()
        assert_allclose(np.mean(speeds[35:], 0), [*velocity, turn], atol=0.04)
        lifted = np.array(heights[35:]) > 0.03
        assert (lifted.any(0) == any(velocity)).all()
        assert not (lifted[:, [0, 3]].any(1) & lifted[:, [1, 2]].any(1)).any()
