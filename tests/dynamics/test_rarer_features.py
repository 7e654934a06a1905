"""Muscles, wrapping, fluids, delays, adhesion, noslip and their sensors equal MuJoCo's."""

import copy

import feature_models as models
import jax
import mujoco
import numpy as np
import pytest
from feature_models import compiled, shaken
from numpy.testing import assert_allclose
from oracle import centred_jacobians, stepped

import kinegrad as kg

ON_TABLE = models.TABLE, models.CONTACT_SENSORS
# The parts, the options, and the states' spread in position and in velocity.
CASES = {
    "muscles": ([models.MUSCLES], {"integrator": "implicitfast"}, 0.8, 1.0),
    "fluid": ([models.FLUID], {"integrator": "implicitfast"}, 1.0, 1.0),
    "loads": ([models.LOADS], {}, 0.2, 1.0),
    "rays": ([models.SHAPES], {}, 1.0, 1.0),
    "adhesion": ([*ON_TABLE, models.ADHESION], {}, 0.002, 0.05),
    "noslip": (ON_TABLE, {"noslip_iterations": 3}, 0.0005, 0.03),
    "elliptic noslip": (
        ON_TABLE,
        {"noslip_iterations": 3, "cone": "elliptic"},
        0.0005,
        0.03,
    ),
}
FIELDS = {
    "muscles": (
        "geom_size",
        "geom_pos",
        "site_pos",
        "actuator_gainprm",
        "actuator_dynprm",
        "actuator_lengthrange",
        "actuator_cranklength",
        "body_mass",
    ),
    "fluid": ("geom_fluid", "geom_size", "density"),
    "rays": ("geom_pos", "geom_quat"),
    "adhesion": ("actuator_gainprm", "geom_friction"),
    "elliptic noslip": ("geom_friction", "dof_frictionloss"),
}

# A large difference may straddle a kink, and a small one is swamped by MuJoCo's tolerances.
SIZES = np.array([1e-5, 1e-7])


def case(name, count):
    parts, options, *spreads = CASES[name]
    m = compiled(*parts, **options)
    return m, kg.load(m), [shaken(m, seed, *spreads) for seed in range(count)]


def outputs(m, d):
    """MuJoCo's next velocities and activations, and its readings."""
    d = stepped(m, d)
    return np.r_[d.qvel, d.act, d.sensordata]


def our_outputs(sys, state):
    after = kg.step(sys, state)
    readings = [kg.read_sensors(sys, state)] if sys.nsensor else []
    return jax.numpy.concatenate(
        [after.qvel, after.act[: sys.structure.activation_count], *readings]
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_after(4)
def test_steps_and_readings_equal_mujocos(name):
    m, sys, datas = case(name, 300 if name == "rays" else 40)
    for d in datas:
        assert_allclose(our_outputs(sys, kg.State.from_mujoco(sys, d)), outputs(m, d), 1e-7, 1e-6)


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.slow
def test_gradients_in_the_state_and_the_parameters_equal_differences(name):
    (m, sys, datas), rng = case(name, 4), np.random.default_rng(0)
    weights = rng.normal(size=m.nv + m.na + m.nsensordata)

    def score(sys, state):
        return weights @ our_outputs(sys, state)

    gradient = jax.jit(jax.grad(score, (0, 1), allow_int=True))
    for d in datas:
        of_sys, of_state = gradient(sys, kg.State.from_mujoco(sys, d))
        for field in (*FIELDS[name], "qpos", "qvel", "act", "ctrl"):
            is_state = field not in FIELDS[name]
            ours = np.asarray(getattr(of_state if is_state else of_sys, field))
            old = np.array(getattr(d if is_state else sys, field))
            direction, ends = rng.normal(size=old.shape) * old, []
            for step in np.outer(SIZES, [1, -1]).ravel():
                other, at = copy.copy(m), copy.copy(d)
                holder = at if is_state else other if hasattr(m, field) else other.opt
                setattr(holder, field, (old + step * direction)[()])
                if field == "geom_quat":
                    other.geom_quat /= np.linalg.norm(other.geom_quat, axis=1, keepdims=True)
                mujoco.mj_setConst(other, mujoco.MjData(other))
                ends.append(weights @ outputs(other, at))
            slopes = np.subtract(ends[::2], ends[1::2]) / (2 * SIZES)
            assert np.isclose(np.sum(ours * direction), slopes, 1e-4, 1e-4).any(), field


@pytest.mark.parametrize("name", ["muscles", "adhesion", "noslip"])
@pytest.mark.slow
def test_jacobians_equal_differences(name):
    m, sys, datas = case(name, 3)
    for d in datas:
        ours = np.hstack(kg.linearize(sys, kg.State.from_mujoco(sys, d)))
        assert_allclose(ours, np.hstack(centred_jacobians(m, d, 1e-7)), 1e-4, 1e-4)


def test_added_masses_follow_the_sizes():
    sys = kg.load(m := compiled(models.FLUID))
    m.geom_size *= [1.2, 0.7, 1]
    mujoco.mj_setConst(m, mujoco.MjData(m))
    assert_allclose(sys.replace(geom_size=m.geom_size).geom_fluid, m.geom_fluid, 1e-6, 1e-15)


ARM = """<default><geom contype="0"/></default><worldbody><site name="a" pos="-.3 0 .1"/>
  <geom name="drum" type="cylinder" size=".1 .1" euler="90 0 0"/><site name="top" pos="0 0 .2"/>
  <body pos=".3 0 .1"><joint type="slide"/><geom size=".05"/><site name="b"/></body></worldbody>
  <tendon><spatial name="t"><site site="a"/><geom geom="drum" sidesite="top"/><site site="b"/>
  </spatial></tendon><actuator><muscle tendon="t" lengthrange=".4 .8" force="50"/></actuator>"""


def test_derivatives_where_a_tendon_meets_its_geom_and_a_muscle_is_at_rest():
    m = compiled(ARM)
    sys, d, a, b = kg.load(m), mujoco.MjData(m), np.zeros((3, 3)), np.zeros((3, 1))
    for height, level in ((1e-5, 0.5), (-1e-5, 0.5), (0.0, 0.0)):
        d.qpos, d.act, d.ctrl = height, level, level
        mujoco.mjd_transitionFD(m, d, 1e-8, False, a, b, None, None)
        ours = np.hstack(kg.linearize(sys, kg.State.from_mujoco(sys, d)))
        assert_allclose(ours, np.c_[a, b], 1e-5, 1e-6)
    assert np.isnan(
        kg.step(sys.replace(site_pos=sys.site_pos.at[1, 2].set(0.05)), sys.state()).qvel
    )
    with pytest.raises(kg.UnsupportedError, match="wraps a geom"):
        sys.replace(tendon_armature=[1.0])


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
@pytest.mark.slow_after(1)
def test_delays_follow_mujocos_history_and_have_derivatives(integrator):
    m = compiled(models.DELAYS, integrator=integrator)
    sys, ctrls = kg.load(m), np.random.default_rng(0).normal(size=(12, m.nu))

    def played(m):
        d, rows = mujoco.MjData(m), []
        for d.ctrl in ctrls:
            mujoco.mj_forward(m, d)
            rows.append(np.r_[d.qvel, d.sensordata])
            mujoco.mj_step(m, d)
        return np.array(rows), d

    def ours(sys):
        states = kg.rollout(sys, sys.state(), ctrls)
        readings = kg.read_sensors(sys, states[:-1], ctrl=ctrls)
        return jax.numpy.hstack([states.qvel[:-1], readings]), states[-1]

    (rows, last), (expected, d) = ours(sys), played(m)
    assert_allclose(rows, expected, atol=1e-10)
    assert_allclose(last.act, kg.State.from_mujoco(sys, d).act, atol=1e-10)
    slopes = jax.grad(lambda sys: ours(sys)[0][-1].sum())(sys)
    for field, k in (("actuator_delay", 1), ("actuator_delay", 2), ("sensor_delay", 2)):
        getattr(other := copy.copy(m), field)[k] += 1e-9
        difference = (played(other)[0] - expected)[-1].sum() / 1e-9
        assert getattr(slopes, field)[k] == pytest.approx(difference, 1e-3)
    with pytest.raises(kg.UnsupportedError, match="had no delay at load"):
        sys.replace(actuator_delay=np.full(m.nu, 0.004))


def test_a_delayed_sensor_that_cannot_be_read_is_no_obstacle():
    text = models.DELAYS.replace("<jointvel ", '<jointvel delay=".004" interval=".01" ')
    assert kg.load(compiled(text)).replace(dof_damping=[0.2]).dof_damping == 0.2


@pytest.mark.parametrize(
    "parts", [[models.MUSCLES], [models.FLUID], [models.DELAYS], [*ON_TABLE, models.ADHESION]]
)
def test_a_spec_keeps_them(parts):
    m = compiled(*parts)
    d, again = shaken(m, 0, 0.001), kg.to_spec(kg.load(m)).compile()
    at = mujoco.MjData(again)
    at.qpos, at.qvel, at.act, at.ctrl = d.qpos, d.qvel, d.act, d.ctrl
    assert_allclose(stepped(again, at, 5).qvel, stepped(m, d, 5).qvel, atol=1e-9)
