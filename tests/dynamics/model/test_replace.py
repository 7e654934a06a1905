"""`System.replace` against editing the MjModel and calling `mj_setConst`."""

import copy

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_state_equals, converged, exact, stepped
from random_models import random_data, random_model

import kinegrad as kg
from kinegrad.dynamics.io import unsupported
from kinegrad.dynamics.model.parameters import FIELDS, holder_of
from kinegrad.dynamics.system import REPLACEABLE

EVERYTHING = """<mujoco><compiler angle="radian"/>
  <option cone="elliptic" density="200" viscosity=".3" integrator="implicitfast"/>
  <default><geom contype="0" solimp=".8 .95 .5"/><tendon solimplimit=".8 .95 2"/>
    <joint armature=".05" frictionloss="3" solimplimit=".8 .95 2"/></default>
  <worldbody><geom name="floor" type="plane" size="0 0 1" contype="1"/><site name="w" pos="0 0 1"/>
    <body name="a" pos="0 0 .03"><joint name="up" type="slide" stiffness="9" range="-.01 .01"/>
      <joint name="turn" axis="0 1 0" actuatorfrcrange="-.1 .1"/>
      <geom type="capsule" size=".05 .05" pos=".02 0 0" euler="0 1.4 0"/>
      <body name="b" pos=".2 0 0"><joint name="side" axis="1 0 0"/><site name="b" pos="0 .1 0"/>
        <geom name="ball" size=".06" pos="0 .02 0" conaffinity="0" fluidshape="ellipsoid"/>
  </body></body></worldbody>
  <contact><pair geom1="floor" geom2="ball" solimp=".8 .95 .5" solreffriction=".05 1"/></contact>
  <tendon><fixed name="t" stiffness="4" frictionloss="30" range="-.01 .01"
      actuatorfrcrange="-.1 .1"><joint joint="turn" coef=".5"/><joint joint="side" coef="1"/>
    </fixed><spatial stiffness="3"><site site="w"/><site site="b"/></spatial></tendon>
  <equality><weld body1="a" body2="b" anchor=".1 0 .1" solref=".3 1"/>
    <weld body1="b" relpose="0 0 0 1 0 1 0" solref="1 1"/><connect body1="b" anchor="0 .1 0"
    solref="1 1"/><joint joint1="up" joint2="side" solref="1 1"/></equality>
  <actuator><position joint="up" ctrlrange="-.1 .1"/><motor joint="turn"/><motor tendon="t"/>
    <motor joint="side" forcerange="-.1 .1"/>
    <muscle joint="up" lengthrange="-.3 .3" scale=".1"/>
    <position cranksite="b" slidersite="w" cranklength="2"/>
    <general site="b" gear="1 0 0 0 1 0" dyntype="filter" dynprm=".1" actrange="-2 2"/></actuator>
</mujoco>"""


def field(m, name):
    return np.array(getattr(holder_of(m, name), name))


def edited(m, values):
    m = copy.copy(m)
    for name, value in values.items():
        setattr(holder_of(m, name), name, value)
    mujoco.mj_setConst(m, mujoco.MjData(m))
    return m


def perturbed(m, name, rng):
    """Other valid values for every entry of a field, also those that are zero."""
    old = field(m, name)
    new = old * rng.uniform(0.8, 1, old.shape)
    if not any(word in name for word in ("sol", "mass", "inertia", "size", "fluid", "delay")):
        new += rng.uniform(0, 0.01, old.shape)
    if name.endswith(("quat", "axis")):
        new /= np.linalg.norm(new, axis=-1, keepdims=True)
    if name.endswith(("range", "lengthspring")):
        new.sort()
    if name.startswith("qpos"):
        for qpos in (m.jnt_qposadr + 3 * (m.jnt_type == 0))[m.jnt_type <= 1]:
            new[qpos : qpos + 4] /= np.linalg.norm(new[qpos : qpos + 4])
    if name.startswith("body"):
        new[0] = old[0]  # the world's
    if name == "eq_data":  # the last column is a mark
        new[:, 11] = old[:, 11]
        new[:, 6:10] /= np.linalg.norm(new[:, 6:10], axis=1, keepdims=True)
    return new


@jax.jit
def traced(sys, values):
    return sys.replace(**values)


def assert_same_physics(sys, m, datas):
    for name in FIELDS:
        ours = np.asarray(getattr(sys, name))
        read = m.geom_dataid < 0 if name == "geom_size" else ...  # an asset has its own size
        digits = 1e-7 if name == "geom_fluid" else 1e-9  # MuJoCo rounds its quadrature's weights
        assert_allclose(ours[read], field(m, name)[read], digits, 1e-12, err_msg=name)
    for d in datas:
        assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(m, d), 1e-8)


def assert_each_field_follows(m, datas, rng):
    """Gives the fields whose edit changed the motion. With no pins, all share one kernel."""
    loaded, felt = kg.load(m), set()
    values = {name: field(m, name) for name in REPLACEABLE}
    unpinned = traced(loaded, values)
    for name in REPLACEABLE:
        change = {name: perturbed(m, name, rng)}
        other = edited(m, change)
        for sys in (unpinned.replace(**change), traced(loaded, values | change)):
            assert_same_physics(sys, other, datas)
        for before, after in ((stepped(m, d), stepped(other, d)) for d in datas):
            if np.abs(np.r_[before.qvel - after.qvel, before.act - after.act]).max() > 1e-7:
                felt.add(name)
    changes = {name: perturbed(m, name, rng) for name in REPLACEABLE}
    assert_same_physics(loaded.replace(**changes), edited(m, changes), datas)
    return felt


def test_every_field_equals_an_edit_and_mj_setconst():
    m = exact(mujoco.MjModel.from_xml_string(EVERYTHING))
    datas = [random_data(m, seed, spread=0.03 + 0.3 * (seed > 5)) for seed in range(8)]
    for d in datas[::2]:
        d.qvel *= 0.01  # so that dry friction sticks
    felt = assert_each_field_follows(m, datas, np.random.default_rng(0))
    assert {*REPLACEABLE} - felt == {"actuator_delay", "sensor_delay"}  # which need many steps


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "flags"), [(3, {}), (10, {"actuation": "disable"})])
def test_every_field_of_a_random_tree_equals_an_edit_and_mj_setconst(seed, flags):
    m = converged(random_model(seed, "Euler", bodies=(3,), coupled="spatial", **flags))
    datas = [random_data(m, k) for k in range(2)]
    assert "body_pos" in assert_each_field_follows(m, datas, np.random.default_rng(seed))


SCENE = """<mujoco><option integrator="implicitfast"/><default><geom contype="0"/></default>
  <asset><mesh name="m" vertex="0 0 0 .1 0 0 0 .1 0 0 0 .1"/>
    <hfield name="h" nrow="2" ncol="2" size=".5 .5 .01 .1" elevation="0 1 0 1"/></asset>
  <worldbody><geom type="plane" size="1 1 1" contype="1"/>
    <geom type="hfield" hfield="h" pos="2 0 0" contype="2" conaffinity="0"/>
    <body name="hand" mocap="true" pos="0 0 .5" euler="10 20 30"/>
    <body name="held" pos="0 0 -.02"><freejoint/><geom type="mesh" mesh="m"/></body>
    <body pos="2.2 .1 .03" simple="false"><freejoint/><geom size=".05" conaffinity="2"/></body>
  </worldbody><equality><weld body1="hand" body2="held" solref="1 1"/></equality></mujoco>"""


@pytest.mark.slow
def test_every_field_of_meshes_terrain_and_mocap_equals_an_edit_and_mj_setconst():
    m = exact(mujoco.MjModel.from_xml_string(SCENE))
    d = mujoco.MjData(m)
    d.qvel = np.random.default_rng(0).normal(size=m.nv) / 10
    assert "geom_size" in assert_each_field_follows(m, [d], np.random.default_rng(0))


WELDED = """<mujoco><worldbody><body name="a" pos="0 0 1"><joint type="slide"/><geom size=".1"/>
  </body></worldbody><equality><weld body1="a"/></equality></mujoco>"""


@pytest.mark.slow
def test_a_weld_follows_its_body_in_derivatives_too_unless_its_mark_is_cleared():
    sys = kg.load(m := converged(mujoco.MjModel.from_xml_string(WELDED)))

    def speed(sys):
        return kg.step(sys, sys.state()).qvel[0]

    data = m.eq_data.copy()
    data[:, 11] = 0
    for marked in (m, edited(m, {"eq_data": data})):
        moved = edited(marked, {"body_pos": m.body_pos * (1 + 1e-7)})
        before, after = (stepped(x, mujoco.MjData(x)).qvel[0] for x in (marked, moved))
        slope = jax.grad(speed)(sys.replace(eq_data=marked.eq_data)).body_pos[1, 2]
        assert_allclose(slope, (after - before) / 1e-7, atol=1e-3)
    assert slope < -1


SIMPLE = """<mujoco><option integrator="implicitfast"/><worldbody><body>
  <inertial pos="{body_ipos}" quat="{body_iquat}" mass="1" diaginertia=".2 .3 .4"/>
  <joint name="x" type="slide" pos="{jnt_pos}" axis="{jnt_axis}" range="-.1 .1" armature="2"/>
  <joint name="z" type="slide" range="-.1 .1" armature="1"/></body></worldbody><tendon>
  <fixed damping="9"><joint joint="x" coef="1"/><joint joint="z" coef="2"/></fixed>
  </tendon></mujoco>"""
ALIGNED = {"body_ipos": "0 0 0", "body_iquat": "1 0 0 0", "jnt_pos": "0 0 0", "jnt_axis": "1 0 0"}


@pytest.mark.parametrize(
    ("change", "simple"),
    [
        ({}, 2),
        ({"jnt_axis": "0 -1 0"}, 2),
        ({"jnt_axis": ".8 0 .6"}, 0),
        ({"jnt_axis": "0 0 -1"}, 0),
        ({"jnt_pos": "0 .1 0"}, 0),
        ({"body_ipos": "0 .1 0"}, 0),
        ({"body_iquat": ".6 .8 0 0"}, 0),
    ],
)
def test_a_body_is_simple_for_as_long_as_a_reload_would_be(change, simple):
    """MuJoCo cannot edit a simple body out of alignment, so the answer is a new compilation."""
    first, m = (
        converged(mujoco.MjModel.from_xml_string(SIMPLE.format(**given)))
        for given in (ALIGNED, ALIGNED | change)
    )
    loaded, values = kg.load(first), {name: field(m, name) for name in ALIGNED}
    datas = [random_data(m, 0, spread=5)]
    unpinned = traced(loaded, {name: field(first, name) for name in ALIGNED})
    for sys in (traced(loaded, values), unpinned.replace(**values)):
        assert sys.body_simple[1] == m.body_simple[1] == simple
        assert_array_equal(sys.dof_simplenum, m.dof_simplenum)
        assert_same_physics(sys, m, datas)
        back = sys.replace(**{name: field(first, name) for name in ALIGNED})
        assert_same_physics(back, first, datas)


DORMANT = """<mujoco><option noslip_iterations="{}"><flag primalnoslip="enable" {}/>
  </option><default><geom contype="0" conaffinity="0"/></default>
  <worldbody><site name="a" pos="-1 0 0"/>
  <geom name="g" type="cylinder" size=".1 1"/>
  <geom name="h" type="cylinder" size=".1 1" pos=".4 0 0"/>
  <site name="up" pos=".2 1 0"/><body pos="1 0 0" simple="false">
  <joint name="j" type="slide" axis="1 0 0"/>
  <geom size=".1"/><site name="b"/></body></worldbody><tendon>
  <spatial><site site="a"/><geom geom="g" sidesite="up"/>
    <geom geom="h" sidesite="up"/><site site="b"/></spatial>
  <fixed><joint joint="j" coef="1"/></fixed></tendon></mujoco>"""


@pytest.mark.parametrize(
    ("noslip", "flags", "count"),
    [(0, "", 6), (3, "", 7), (3, 'frictionloss="disable"', 6)],
)
def test_replace_refuses_exactly_what_load_refuses(noslip, flags, count):
    m = mujoco.MjModel.from_xml_string(DORMANT.format(noslip, flags))
    sys, refused, rng = kg.load(m), 0, np.random.default_rng(0)
    for name in REPLACEABLE:
        value = perturbed(m, name, rng)
        if not unsupported.unsupported_features(edited(m, {name: value}), "all"):
            sys.replace(**{name: value})
            continue
        refused += 1
        behind = jax.tree.map(lambda x: value if x is getattr(sys, name) else x, sys)  # noqa: B023
        with pytest.raises(kg.UnsupportedError, match=name):
            sys.replace(**{name: value})
        with pytest.raises(kg.UnsupportedError, match=f"{name} cannot be traced"):
            traced(sys, {name: value})
        with pytest.raises(kg.UnsupportedError, match=name):
            behind.replace()
        assert sys.replace(**{name: field(m, name)}).structure == sys.structure
    assert refused == count


def test_a_traced_refresh_does_not_get_past_a_refusal():
    sys = kg.load(m := converged(mujoco.MjModel.from_xml_string(DORMANT.format(0, ""))))
    change = {"tendon_stiffness": np.array([0, 5.0])}  # that of the plain tendon may change
    sys, m = sys.replace(**change), edited(m, change)
    state = kg.State.from_mujoco(sys, d := random_data(m, 0))
    run = jax.jit(lambda sys: kg.step(sys.replace(), state))
    assert_state_equals(run(sys), stepped(m, d))
    behind = jax.tree.map(lambda x: x + 1 if x is sys.tendon_stiffness else x, sys)
    assert run(behind).flags == kg.Flag.DIVERGED
