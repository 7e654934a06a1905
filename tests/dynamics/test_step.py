"""Steps and rollouts against MuJoCo."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from oracle import (
    ARMS,
    GYMNASIUM,
    WITHOUT_CONTACT,
    assert_state_equals,
    converged,
    named_model,
    stepped,
)
from random_models import random_data, random_model

import kinegrad as kg
from kinegrad.dynamics.constants import DERIVED

FLAGS = "constraint frictionloss limit spring damper gravity clampctrl warmstart actuation refsafe"


def assert_steps_match(m, states=8, spread=0.5):
    sys = kg.load(m)
    for seed in range(states):
        d = random_data(m, seed, spread)
        found, expected = kg.step(sys, kg.State.from_mujoco(sys, d), d.ctrl), stepped(m, d)
        assert_state_equals(found, expected)
        np.testing.assert_allclose(found.qacc_warmstart, expected.qacc_warmstart, 1e-9, 1e-7)
    refreshed = sys.replace()
    for name in DERIVED:
        np.testing.assert_allclose(getattr(refreshed, name), getattr(m, name), 1e-9, 1e-12)


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.slow_after(4)
def test_random_trees(seed):
    assert_steps_match(converged(random_model(seed)))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow_after(3)
def test_random_trees_with_tendons_equalities_and_a_fluid(seed):
    assert_steps_match(converged(random_model(seed, coupled=True)), spread=0.1)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow_after(2)
def test_spatial_tendons_under_every_integrator(seed):
    integrator = ["Euler", "implicit", "implicitfast", "RK4"][seed % 4]
    assert_steps_match(converged(random_model(seed, integrator, coupled="spatial")), spread=0.1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_after(1)
def test_the_implicit_integrator(seed):
    assert_steps_match(converged(random_model(seed, "implicit")))


@pytest.mark.slow
def test_disabling_equalities_and_passive_forces_acts_as_in_mujoco():
    for flags in ("equality spring", "damper limit", "spring damper frictionloss"):
        disabled = dict.fromkeys(flags.split(), "disable")
        assert_steps_match(converged(random_model(1, coupled=True, **disabled)), states=3)


@pytest.mark.parametrize("name", GYMNASIUM)
@pytest.mark.slow_after(1)
def test_gymnasium_models_without_contact(name):
    assert_steps_match(named_model(name), states=3)


@pytest.mark.parametrize("name", [*ARMS, *WITHOUT_CONTACT])
@pytest.mark.slow_after(2)
def test_robots_inside_and_beyond_their_limits(name):
    assert_steps_match(named_model(name), spread=3)


@pytest.mark.parametrize("flags", [*FLAGS.split(), "eulerdamp", "spring damper"])
@pytest.mark.slow_after(3)
def test_each_disable_flag_acts_as_in_mujoco(flags):
    seed, integrator = 12, "Euler" if flags == "eulerdamp" else "implicitfast"
    m = converged(random_model(seed, integrator, **dict.fromkeys(flags.split(), "disable")))
    assert_steps_match(m, states=4)
    plain = converged(random_model(seed, integrator))
    ends = [[stepped(x, random_data(x, k)).qvel for k in range(4)] for x in (m, plain)]
    assert flags == "warmstart" or not np.allclose(*ends), "the flag has no effect on this model"


SPECIAL = {
    "aligned free body with site dampers": """
        <worldbody><body><freejoint/><geom type="box" size=".1 .2 .3"/>
        <site name="a" pos=".1 .2 0"/></body></worldbody>
        <actuator><velocity site="a" kv="40" gear="1 .5 1 0 1 0"/></actuator>""",
    "aligned ball with a damper": """
        <worldbody><body><joint name="j" type="ball"/><geom type="box" size=".1 .2 .3"/></body>
        </worldbody><actuator><velocity joint="j" kv="40" gear="1 .5 1"/></actuator>""",
    "free body with welded parts": """
        <worldbody><body><joint type="free" armature=".1" damping=".3"/><geom size=".1"/>
        <body pos=".3 .1 0" euler="10 20 30"><geom type="box" size=".1 .05 .2"/></body></body>
        </worldbody>""",
    "point mass on slides": """
        <worldbody><body><joint type="slide" axis="1 0 0" armature="2" range="-.1 .1"/>
        <joint type="slide" axis="0 1 0" frictionloss="30"/><geom size=".1"/></body></worldbody>""",
    "both limits within the margin": """
        <worldbody><body><joint range="-1 1" margin="3"/><geom pos=".1 0 0" size=".1"/></body>
        </worldbody>""",
    "ranges without a margin, left at either end": """
        <worldbody><body><joint name="a" range="-5 5"/><geom pos=".1 0 0" size=".1"/></body>
        </worldbody><tendon><fixed range="-.3 .2"><joint joint="a" coef="2"/></fixed></tendon>""",
    "arm on a mocap base, with a massless leaf": """
        <worldbody><body mocap="true"><body pos="0 0 .2"><joint axis="0 1 0"/>
        <geom pos=".3 0 0" size=".1"/><body pos=".3 0 0"/></body></body></worldbody>""",
    "connect below a ball that slides": """
        <worldbody><body name="b"><joint type="ball"/><joint type="slide" axis="1 2 3"/>
        <geom pos=".1 0 0" size=".1"/></body></worldbody>
        <equality><connect body1="b" anchor="0 .3 .1"/></equality>""",
    "aligned bodies in a fluid, welded and to the world": """
        <option density="500" viscosity="1"/><worldbody>
        <body name="a"><freejoint/><geom type="box" size=".1 .2 .3"/></body>
        <body name="b"><joint type="slide"/><geom size=".1"/></body>
        <body name="c"><joint/><geom size=".1"/></body><body name="d" mocap="true"/></worldbody>
        <equality><weld body1="a" body2="b"/><weld body1="c" body2="d"/></equality>""",
    "a damped cable and a rotor on an aligned free body": """
        <worldbody><site name="top" pos="0 0 1"/><body><freejoint/><geom size=".1"/>
        <site name="hook" pos=".1 0 .1"/></body></worldbody><tendon>
        <spatial springlength="0 .8" stiffness="300" damping="20 3 1"><site site="top"/>
        <site site="hook"/></spatial><spatial armature="2" damping="4"><site site="top"/>
        <site site="hook"/></spatial></tendon>""",
    "no joints": '<worldbody><body><geom size=".1"/></body></worldbody>',
}


@pytest.mark.parametrize("integrator", ["implicit", "implicitfast"])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_cases(name, integrator):
    xml = f'<mujoco><option integrator="{integrator}"/>{SPECIAL[name]}</mujoco>'
    assert_steps_match(converged(mujoco.MjModel.from_xml_string(xml)), states=4)


@pytest.mark.parametrize("seed", [3, 4, 5])
@pytest.mark.slow_after(1)
def test_a_batch_of_rollouts_follows_mujoco(seed):
    m = converged(random_model(seed))
    sys, d = kg.load(m), random_data(m, 0)
    ctrls = np.random.default_rng(seed).normal(size=(11, 30, m.nu))
    states = jax.vmap(kg.rollout, (None, None, 0))(sys, kg.State.from_mujoco(sys, d), ctrls)
    assert states.xfrc_applied.shape == (11, 31, m.nbody, 6)
    for k in (0, 10):
        d = random_data(m, 0)
        for t, state in enumerate(jax.device_get(states[k])):
            assert_state_equals(state, d, 1e-8)
            np.testing.assert_array_equal(state.ctrl, d.ctrl)
            d.ctrl = ctrls[k, min(t, 29)]
            mujoco.mj_step(m, d)


def test_rk4_on_a_body_that_turns_half_a_radian_in_each_step():
    m = named_model("quadrotor")
    m.opt.integrator, d = mujoco.mjtIntegrator.mjINT_RK4, mujoco.MjData(m)
    sys, d.qvel[3:] = kg.load(m), [10, -15, 20]
    assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(m, d), 1e-12)


def test_single_precision_follows_double():
    m = converged(random_model(4))
    d = random_data(m, 0)
    with jax.enable_x64(False):
        sys = kg.load(m)
        state = kg.step(sys, kg.State.from_mujoco(sys, d))
    assert state.qvel.dtype == np.float32
    assert_state_equals(state, stepped(m, d), 1e-4)


def test_a_step_keeps_the_dtypes_of_its_input():
    sys = kg.load("cartpole")
    narrow = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == float else x, sys.state())
    for state in (sys.state(qpos=[0, 1], time=0), narrow):
        for after in (kg.step(sys, state, [1]), kg.rollout(sys, state, np.ones((2, 1)))[-1]):
            assert vars(jax.tree.map(jax.typeof, after)) == vars(jax.tree.map(jax.typeof, state))


def test_divergence_is_flagged_and_spoils_no_other_member_of_the_batch():
    sys = kg.load("cartpole")
    speeds = np.array([[1.0, 0], [np.nan, 0], [0, 1e12], [1.0, 0]])
    ends = jax.vmap(lambda v: kg.rollout(sys, sys.state(qvel=v), jnp.zeros((3, 1)))[-1])(speeds)
    np.testing.assert_array_equal(ends.flags, [0, kg.Flag.DIVERGED, kg.Flag.DIVERGED, 0])
    alone = kg.rollout(sys, sys.state(qvel=speeds[0]), np.zeros((3, 1)))[-1]
    np.testing.assert_allclose(ends.qpos[3], alone.qpos, 1e-12)


def test_a_rollout_of_no_steps_is_its_start():
    sys = kg.load("pendulum")
    np.testing.assert_array_equal(
        kg.rollout(sys, sys.state(qpos=[1]), np.zeros((0, 1))).qpos, [[1]]
    )


@pytest.mark.parametrize("index", [7, np.int64(7), np.array([0, -8])])
def test_an_index_beyond_a_trajectory_raises(index):
    states = jax.tree.map(lambda x: jax.numpy.stack([x] * 7), kg.load("pendulum").state())
    with pytest.raises(IndexError):
        states[index]
