"""Scenes of many objects, which are split into mechanisms and solved island by island."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import assert_state_equals, centred_jacobians, exact, stepped

import kinegrad as kg
from kinegrad import costs, mpc
from kinegrad.dynamics.model import mechanisms

ARM = """<body name="base" pos="-0.3 0 0.07"><body>
  <joint name="yaw" range="-5 40" frictionloss="0.05" damping="0.2" armature="0.01"/>
  <geom type="capsule" fromto="0 0 0 0.15 0 0" size="0.02"/>
  <body pos="0.15 0 0"><joint name="pitch" axis="0 1 0" damping="0.1"/>
    <geom type="capsule" fromto="0 0 0 0.12 0 0" size="0.02"/>
    <body pos="0.12 0 0"><joint name="roll" axis="1 0 0" armature="0.001"/><joint type="ball"
      damping="0.01" armature="0.001"/><joint name="reach" type="slide" axis="1 0 0" stiffness="9"/>
      <geom size="0.03"/><site name="tool"/></body></body></body></body>"""
DRIVES = """<tendon><fixed name="both" damping="0.1"><joint joint="pitch" coef="1"/>
  <joint joint="reach" coef="2"/></fixed></tendon>
<equality><joint joint1="roll" joint2="pitch"/></equality>
<actuator><position joint="yaw" kp="20" kv="1"/><general tendon="both" dyntype="filter"
  dynprm="0.05"/><motor site="thruster" gear="0 0 1 0 0 0"/></actuator>
<sensor><accelerometer site="thruster"/><framepos objtype="site" objname="tool"/></sensor>"""


def loose_object(rng, k, site=""):
    """Spheres and capsules, whose contact points are the same as MuJoCo's, in two heaps."""
    pos = [0.45 * (k % 3 == 2) + rng.normal(0, 0.025), rng.normal(0, 0.025), 0.06 + 0.1 * k]
    radius, density = rng.uniform(0.035, 0.045), rng.uniform(300, 2000)
    geoms = [
        f'<geom size="{radius}" density="{density}"/>',
        f'<geom type="capsule" size="0.03 {radius}" euler="90 {50 * k} 0" density="{density}"/>',
        f'<geom size="{radius}"/><geom size="0.03" pos="0.05 0.01 0" density="{density}"/>',
    ][k % 3]
    return f'<body pos="{pos[0]} {pos[1]} {pos[2]}"><freejoint/>{geoms}{site}</body>'


def hinged_object(k):
    link = f'<geom type="capsule" fromto="0 0 0 {0.08 + 0.01 * k} 0 0" size="0.02"/>'
    return f"""<body pos="0.38 {0.03 * k} {0.1 + 0.26 * k}" euler="0 0 {70 * k}"><freejoint/>{link}
      <body pos="0.09 0 0"><joint axis="0 1 0" range="-3 3"/>{link}</body></body>"""


def scene(option="", condim=3, jointed=True, count=7):
    rng = np.random.default_rng(1)
    bodies = [loose_object(rng, k, '<site name="thruster"/>' * (k == 1)) for k in range(count)]
    bodies += [ARM, hinged_object(0), hinged_object(1)] * jointed
    xml = f"""<mujoco><option {option}/><default><geom condim="{condim}"/></default><worldbody>
      <geom type="plane" size="2 2 1"/>{"".join(bodies)}
      <body mocap="true" pos="0.07 0.04 0"><geom size="0.06"/></body>
    </worldbody>{DRIVES * jointed}</mujoco>"""
    return exact(mujoco.MjModel.from_xml_string(xml))


def snapshots(m, count=12):
    """States of the objects as they fall on each other, under controls and applied forces."""
    d, rng = mujoco.MjData(m), np.random.default_rng(0)
    for _ in range(count):
        d.ctrl, d.qfrc_applied = rng.normal(0.2, 0.3, m.nu), rng.normal(0, 0.01, m.nv)
        d.xfrc_applied, d.mocap_pos = rng.normal(0, 0.01, (m.nbody, 6)), d.mocap_pos - 0.002
        mujoco.mj_step(m, d, 18)
        yield copy.copy(d)


def busiest(m):
    return max(snapshots(m), key=lambda d: d.ncon)


def test_an_arm_among_loose_and_hinged_objects_moves_as_in_mujoco():
    m = scene('integrator="implicitfast"')
    sys, touched = kg.load(m), set()
    assert mechanisms.is_split(sys.structure)
    for d in snapshots(m):
        assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), after := stepped(m, d))
        touched |= {frozenset(x) for x in m.body_rootid[m.geom_bodyid[after.contact.geom]]}
    assert any(m.body("base").id in pair and 0 not in pair for pair in touched)


def test_like_objects_share_a_family_and_joined_ones_are_one_mechanism():
    free = '<body name="b{0}" pos="{0} 0 1"><freejoint/><geom size="0.1" mass="{0}"/></body>'
    pendulum = '<body pos="{0} 0 0"><joint axis="0 1 0"/><geom size="0.1" pos="0 0 -1"/></body>'
    xml = f"""<mujoco><worldbody>{"".join(map(free.format, range(1, 7)))}
      <body pos="0 1 2">{"".join(map(pendulum.format, range(3)))}</body></worldbody>
      <equality><weld body1="b2" body2="b5"/></equality></mujoco>"""
    families = mechanisms.families(kg.load(mujoco.MjModel.from_xml_string(xml)).structure)
    assert [(x.size, x.structure.nv) for x in families] == [(1, 0), (4, 6), (1, 12), (3, 1)]
    assert families[3].elements["body"].tolist() == [[0, 7, 8], [0, 7, 9], [0, 7, 10]]


def spheres(count, geoms=1, joints=None):
    spec = mujoco.MjSpec()
    for k in range(count):
        body = spec.worldbody.add_body(pos=[k, 0, 0])
        for _ in range(geoms):
            body.add_geom(size=[0.1, 0, 0])
        if joints is None:
            body.add_freejoint()
        for _ in range(joints(k) if joints else 0):
            body = body.add_body(pos=[0, 0, 1])
            body.add_joint()
            body.add_geom(size=[0.1, 0, 0], contype=0, conaffinity=0)
    return spec


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1001,), "1,001 separate objects.*limits are 1,000"),
        ((100, 21), "2,100 geoms that collide"),
        ((1, 1, lambda _: 401), "mechanism of 401 dofs, but the limit is 400"),
        ((29, 1, lambda k: k + 1), "29 kinds of mechanism, with 435 dofs"),
    ],
)
def test_a_model_that_is_too_large_is_refused_at_load(arguments, message):
    with pytest.raises(kg.UnsupportedError, match=message):
        kg.load(spheres(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "condim", "jointed"),
    [
        ('cone="elliptic" impratio="3"', 6, True),
        ('integrator="RK4"', 4, False),
        ('integrator="implicit" density="50" viscosity="0.1" wind="1 0 0"', 1, False),
    ],
)
def test_other_options_in_a_batch_whose_lanes_differ(option, condim, jointed):
    m = scene(option, condim, jointed)
    sys, datas = kg.load(m), [*snapshots(m)]
    states = jax.tree.map(lambda *x: np.stack(x), *(kg.State.from_mujoco(sys, d) for d in datas))
    after = jax.vmap(kg.step, (None, 0))(sys, states)
    for k, d in enumerate(datas):
        assert_state_equals(after[k], stepped(m, d), 1e-8)


@pytest.mark.slow
def test_one_dense_island_of_spheres_also_in_float32():
    spec, rng = mujoco.MjSpec(), np.random.default_rng(0)
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for cell in rng.permutation([*np.ndindex(4, 4, 4)]):
        body = spec.worldbody.add_body(pos=0.099 * cell + rng.normal([0, 0, 0.049], 2e-4))
        body.add_freejoint()
        body.add_geom(size=[0.05, 0, 0], density=rng.uniform(200, 5000))
    m = exact(spec.compile())
    d = stepped(m, mujoco.MjData(m), 3)
    assert d.ncon > 120
    for x64, tolerance in ((True, 1e-9), (False, 2e-4)):
        with jax.enable_x64(x64):
            sys = kg.load(m)
            states = kg.rollout(sys, kg.State.from_mujoco(sys, d), np.zeros((3, 0)))
            assert_state_equals(jax.device_get(states)[-1], stepped(m, d, 3), tolerance)


@pytest.mark.long
def test_jacobians_in_both_modes():
    m = scene()
    sys, d = kg.load(m), busiest(m)
    state, (a, b) = kg.State.from_mujoco(sys, d), centred_jacobians(m, d, 1e-7)
    for found, expected in zip(kg.linearize(sys, state), (a, b), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    _, pull = jax.vjp(lambda qvel: kg.step(sys, state.replace(qvel=qvel)).qvel, state.qvel)
    weights, velocities = np.cos(np.arange(m.nv)), slice(m.nv, 2 * m.nv)
    assert_allclose(pull(weights)[0], weights @ a[velocities, velocities], rtol=1e-5, atol=1e-5)


@pytest.mark.long
def test_new_masses_and_the_first_two_derivatives_in_them():
    m = scene(jointed=False)
    sys, d = kg.load(m), busiest(m)
    state, change = kg.State.from_mujoco(sys, d), m.body_mass * np.cos(np.arange(m.nbody))

    def loss(x):
        changed = sys.replace(body_mass=sys.body_mass + x * change)
        return jnp.sum(kg.rollout(changed, state, np.zeros((2, 0))).qvel[-1] ** 2)

    def in_mujoco(x):
        changed = copy.copy(m)
        changed.body_mass += x * change
        mujoco.mj_setConst(changed, mujoco.MjData(m))
        return np.sum(stepped(changed, d, 2).qvel ** 2)

    (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(loss), (0.2,), (1.0,))
    below, at, above = (in_mujoco(0.2 + x) for x in (-1e-4, 0, 1e-4))
    assert_allclose(value, at, rtol=1e-10)
    assert_allclose(slope, (above - below) / 2e-4, rtol=1e-6)
    assert_allclose(curvature, (above - 2 * at + below) / 1e-8, rtol=1e-3)


@pytest.mark.slow
def test_objects_that_are_tied_to_each_other_and_to_the_scenery():
    ball = """<body name="b{0}" pos="0.{0} 0 0.049"><freejoint/><geom size="0.051"/>
      <site name="s{0}" pos="0 0.01 0.02"/></body>"""
    swing = """<body pos="0.{0} 0.08 0.1"><joint axis="1 0 0"/>
      <geom size="0.04" pos="0 0 -0.05"/></body>"""
    xml = f"""<mujoco><worldbody><geom type="plane" size="1 1 1"/><site name="top" pos="0 0 1"/>
      {"".join(map(ball.format, range(6)))}<body name="post"><site name="side" pos="1 0 1"/></body>
      <body name="hand" mocap="true">{"".join(map(swing.format, range(3)))}</body></worldbody>
      <tendon><spatial stiffness="5" springlength="0.5"><site site="top"/><site site="s0"/>
      </spatial><spatial><site site="top"/><site site="side"/></spatial></tendon>
      <equality><weld body1="b1" body2="hand"/><connect body1="b2" body2="b4" anchor="0 0 0.1"/>
      <connect body1="post" anchor="1 2 3"/></equality></mujoco>"""
    m = exact(mujoco.MjModel.from_xml_string(xml))
    sys = kg.load(m).replace(body_mass=m.body_mass * np.arange(m.nbody))
    m.body_mass *= np.arange(m.nbody)
    mujoco.mj_setConst(m, d := mujoco.MjData(m))
    for name in ("dof_invweight0", "body_invweight0", "tendon_invweight0", "eq_data"):
        assert_allclose(getattr(sys, name), getattr(m, name), 1e-10, 1e-12, err_msg=name)
    d.mocap_pos, d.qvel = [0, -0.003, 0.002], np.random.default_rng(0).normal(0, 0.1, m.nv)
    assert mechanisms.is_split(sys.structure)
    assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(m, d))


@pytest.mark.slow
def test_contacts_and_sensors():
    m = scene()
    sys, d = kg.load(m), busiest(m)
    state = kg.State.from_mujoco(sys, d)
    mujoco.mj_forward(m, d)
    assert_allclose(kg.read_sensors(sys, state), d.sensordata, atol=1e-7)
    found, forces = kg.contacts(sys, state), np.zeros((d.ncon, 6))
    for k, force in enumerate(forces):
        mujoco.mj_contactForce(m, d, k, force)
    sizes = np.linalg.norm(found.force[found.active], axis=1)
    assert_allclose(np.sort(sizes), np.sort(np.linalg.norm(forces[:, :3], axis=1)), atol=1e-7)


@pytest.mark.slow
def test_many_pendulums_without_contact():
    m = exact(spheres(30, 1, lambda _: 2).compile())
    m.jnt_axis[:], m.dof_damping[:] = [0, 1, 0], np.linspace(0, 1, m.nv)
    mujoco.mj_setConst(m, d := mujoco.MjData(m))
    d.qpos, d.qvel = np.random.default_rng(0).normal(size=(2, m.nv))
    sys = kg.load(m)
    state = kg.State.from_mujoco(sys, d)
    assert_state_equals(kg.step(sys, state), stepped(m, d))
    assert_allclose(kg.linearize(sys, state)[0], centred_jacobians(m, d)[0], atol=1e-7)


@pytest.mark.long
def test_xla_gives_the_same_step_and_gradient(monkeypatch):
    m = scene(count=4)
    sys, d = kg.load(m), busiest(m)
    state = kg.State.from_mujoco(sys, d)

    def evaluate():
        def loss(qvel):
            return jnp.sum(kg.step(sys, state.replace(qvel=qvel)).qvel ** 2)

        return jax.jit(jax.value_and_grad(loss))(state.qvel)

    native = evaluate()
    monkeypatch.setenv("KINEGRAD_BACKEND", "xla")
    for found, expected in zip(evaluate(), native, strict=True):
        assert_allclose(found, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_a_plan_moves_the_arm():
    sys, target = kg.load(scene(count=3)), np.array([-0.05, 0.1, 0.1])
    cost = costs.reach("tool", target, 100.0) + costs.effort(1e-3)
    plan = mpc.plan(sys, sys.state(), horizon=20, cost=cost, solver=mpc.ILQR(max_iterations=3))
    idle = kg.rollout(sys, sys.state(), np.zeros((20, sys.nu)))
    planned, unplanned = (
        np.linalg.norm(kg.site_position(sys, x[-1], "tool") - target) for x in (plan.states, idle)
    )
    assert planned < 0.8 * unplanned


@pytest.mark.slow
def test_queries_stay_native_where_the_masks_of_the_tree_are_huge():
    spec = spheres(400)
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], pos=[0, 0, -0.099])
    m = exact(spec.compile())
    d = mujoco.MjData(m)
    d.qvel = np.random.default_rng(0).normal(0, 0.01, m.nv)
    sys = kg.load(m)
    found = kg.contacts(sys, kg.State.from_mujoco(sys, d))
    mujoco.mj_forward(m, d)
    forces = found.force[found.active][np.argsort(found.bodies[found.active, 1])]
    assert_allclose(forces, d.qfrc_constraint.reshape(-1, 6)[:, :3], atol=1e-8)
