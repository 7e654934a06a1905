"""The broad phase loses no contact, and the loops on XLA do not grow with the geom pairs."""

import collections

import jax
import mujoco
import numpy as np
import pytest
from jax.extend import core
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import kinegrad as kg
from kinegrad.compiler import lowering
from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.collision import detection, keys
from kinegrad.dynamics.model.parameters import pinned_model
from kinegrad.dynamics.smooth.kinematics import at_position, kinematics


@library_kernel
def detected(sys, qpos):
    model = pinned_model(sys)
    return detection.detect(model, kinematics(model, at_position(model, qpos)))


def tangle(kinds, seed):
    """Three chains among fixed geoms, a floor and a slope, with margins and an explicit pair."""
    rng = np.random.default_rng(seed)

    def numbers(count, low, high):
        return " ".join(map(str, rng.uniform(low, high, count)))

    def geom(reach, name=""):
        quat = rng.choice([numbers(4, -1, 1), "1 0 0 0"])
        return f"""<geom {name} type="{rng.choice(kinds)}" size="{numbers(3, 0.02, 0.07)}"
            pos="{numbers(3, -reach, reach)}" quat="{quat}"
            margin="{rng.choice([0, 0.03])}"/>"""

    def chain(name):
        link = '<body pos=".15 0 0"><joint type="ball"/>'
        links = "".join(link + geom(0.08) + geom(0.08) for _ in range(4))
        return f"<body><freejoint/>{geom(0.05, f'name={name!r}')}{links}{'</body>' * 5}"

    return mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody>
        <geom type="plane" size="1 1 1" pos="0 0 -.3" margin=".02"/>
        <geom type="plane" size="1 1 1" pos=".4 0 0" zaxis="-1 .3 .5"/>
        <body mocap="true" pos=".1 0 .1" euler="10 20 30">{geom(0.1)}</body>
        {"".join(geom(0.3) for _ in range(9))}{"".join(map(chain, "abc"))}</worldbody>
        <contact><pair geom1="a" geom2="b" margin=".25"/></contact></mujoco>""")


def poses(m, count):
    return np.random.default_rng(1).uniform(-0.25, 0.25, (count, m.nq))


def touching_pairs(sys, found):
    pairs = np.asarray(jax.vmap(keys.split)(found)[0])[keys.is_filled(found)]
    return set(map(frozenset, sys.structure.contact_pairs[pairs, :2].tolist()))


def mujocos_pairs(m, qpos):
    d = mujoco.MjData(m)
    d.qpos = qpos
    mujoco.mj_fwdPosition(m, d)
    return set(map(frozenset, d.contact.geom.tolist()))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "kinds", [("sphere", "capsule"), ("sphere", "box"), ("ellipsoid", "cylinder")]
)
def test_the_pairs_that_touch_are_mujocos_in_every_lane(kinds):
    m = tangle(kinds, 0)
    sys, qpos = kg.load(m).replace(max_contacts=500), poses(m, 24)
    found, overflow = map(np.asarray, jax.vmap(detected, (None, 0))(sys, qpos))
    assert not overflow.any()
    for row, pose in zip(found, qpos, strict=True):
        assert touching_pairs(sys, row) == mujocos_pairs(m, pose)
    assert np.all(np.diff(keys.is_filled(found).astype(int)) <= 0)
    assert_array_equal(detected(sys, qpos[5])[0], found[5])


@pytest.mark.slow
def test_the_bounds_follow_new_sizes_poses_and_margins():
    m, rng = tangle(("sphere", "capsule"), 3), np.random.default_rng(0)
    sys = kg.load(m).replace(max_contacts=500)
    m.geom_size *= 1.5
    m.geom_pos += rng.uniform(-0.05, 0.05, m.geom_pos.shape)
    m.geom_quat[2:] = Rotation.random(m.ngeom - 2, rng).as_quat()
    m.geom_margin += 0.01
    m.pair_margin += 0.1
    m.geom_rbound *= 1.5
    m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)  # its boxes are out of date
    m.body_margin += 0.01
    mujoco.mj_setConst(m, mujoco.MjData(m))
    names = "geom_size", "geom_pos", "geom_quat", "geom_margin", "pair_margin"
    sys = sys.replace(**{name: getattr(m, name) for name in names})
    for pose in poses(m, 12):
        assert touching_pairs(sys, np.asarray(detected(sys, pose)[0])) == mujocos_pairs(m, pose)


@pytest.mark.slow
def test_a_body_that_has_diverged_hides_no_contact_of_the_others():
    balls = (f'<body pos="{k} 0 .09"><freejoint/><geom size=".1"/></body>' for k in range(4))
    world = f'<geom type="plane" size="1 1 1"/>{"".join(balls)}'
    sys = kg.load(mujoco.MjSpec.from_string(f"<mujoco><worldbody>{world}</worldbody></mujoco>"))
    for diverged in range(4):
        found = np.asarray(detected(sys, sys.qpos0.at[7 * diverged + 2].set(np.nan))[0])
        assert touching_pairs(sys, found) >= {
            frozenset([0, 1 + k]) for k in range(4) if k != diverged
        }


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("slots", [6, 500])
def test_xla_finds_the_same_keys_in_the_same_order_even_if_it_must_drop_some(slots, use_xla):
    m = tangle(("sphere",), 2)
    sys, qpos = kg.load(m).replace(max_contacts=slots), poses(m, 8)
    native = jax.vmap(detected, (None, 0))(sys, qpos)
    assert np.any(native[1]) == (slots == 6)
    use_xla()
    jax.tree.map(assert_array_equal, jax.vmap(detected, (None, 0))(sys, qpos), native)


def caterpillar(count, geom='type="capsule" size=".03 .02"'):
    """Two free bodies of `count` geoms each, on a floor."""
    geoms = "".join(f'<geom {geom} pos="{k / 10} {k % 2 / 10} 0"/>' for k in range(count))
    bodies = (f'<body pos="0 0 {z}"><freejoint/>{geoms}</body>' for z in (0.049, 0.148))
    world = f'<geom type="plane" size="1 1 1"/>{"".join(bodies)}'
    return kg.load(mujoco.MjSpec.from_string(f"<mujoco><worldbody>{world}</worldbody></mujoco>"))


def loops_on_xla(jaxpr, repeats=1):
    """The trips of all loops of a fixed length, and the number of times that any other starts."""
    totals = collections.Counter()
    for eqn in jaxpr.eqns:
        name, inner = eqn.primitive.name, core.jaxprs_in_params(eqn.params)
        if name == "kernel":
            specs = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
            inner = [jax.make_jaxpr(lambda xs, p=eqn.params: lowering.on_xla(xs, **p))(specs).jaxpr]
        trips = repeats * eqn.params["length"] if name == "scan" else repeats
        totals[name] += trips * (name in ("scan", "while"))
        for body in inner:
            totals += loops_on_xla(body, trips)
    return totals


def gradient(sys, state):
    return jax.grad(lambda qvel: kg.step(sys, state.replace(qvel=qvel)).qvel.sum())(state.qvel)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("path", "geom"),
    [
        (kg.step, 'size=".05"'),
        (gradient, 'size=".05"'),
        (kg.linearize, 'size=".05"'),
        (kg.step, 'type="cylinder" size=".05 .05"'),
        (kg.contacts, 'type="box" size=".05 .05 .05"'),
    ],
)
def test_the_loops_on_xla_do_not_grow_with_the_geom_pairs(path, geom):
    few, many = (
        loops_on_xla(jax.make_jaxpr(path)(sys, sys.state()).jaxpr)
        for sys in (caterpillar(2, geom), caterpillar(20, geom))
    )
    assert few["while"] > 0
    assert many == few


@pytest.mark.slow
def test_empty_slots_leave_no_nan_in_a_gradient_on_xla(use_xla):
    sys = caterpillar(3)
    lifted = sys.state(qpos=sys.qpos0.at[np.array([2, 9])].set([1.0, 2.0]))
    states = jax.tree.map(lambda *xs: np.stack(xs), sys.state(), lifted)

    def slopes():
        def speed(qpos, state):
            return kg.step(sys, state.replace(qpos=qpos)).qvel.sum()

        return jax.jit(jax.vmap(jax.grad(speed)))(states.qpos, states)

    native = slopes()
    use_xla()
    assert np.isfinite(native).all()
    assert_allclose(slopes(), native, rtol=1e-7, atol=1e-9)
