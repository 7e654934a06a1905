"""An encoder that wraps gives what one that counts its turns gives, which MuJoCo simulated."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulated_logs import record, two_links, waves

import kinegrad as kg
from kinegrad import filters, sysid
from kinegrad.estimators.logs.tracks import bind

TURN, STEPS = 2 * np.pi, 120
CTRLS = np.zeros((STEPS, 1))
KINDS = [filters.EKF, filters.UKF, filters.MHE]


def wheel(joint="", actuator='motor gear="3"'):
    return mujoco.MjModel.from_xml_string(f"""<mujoco><compiler angle="radian"/>
      <option timestep="0.01"/><worldbody><body name="b">
      <joint name="j" axis="0 1 0" damping="0.002" {joint}/><site name="s" pos="0 0 -1"/>
      <geom size=".2" pos="0 0 -.02" mass="1"/></body></worldbody>
      <actuator><{actuator} name="a" joint="j"/></actuator>
      <sensor><jointpos name="encoder" joint="j"/><actuatorpos name="shaft" actuator="a"/>
        <framequat name="attitude" objtype="site" objname="s"/></sensor></mujoco>""")


def signed(angles):
    return (angles + np.pi) % TURN - np.pi


def positive(angles):
    return angles % TURN


def spin(start, speed, m=None):
    """The true angles after each step, and readings of them."""
    qpos = record(m or wheel(), np.zeros((STEPS + 1, 1)), [start], speed)[0][1:, 0]
    return qpos, np.random.default_rng(0).normal(qpos, 0.01)


@functools.cache
def on_wheel(kind, sensors="qpos", **options):
    options |= {"horizon": 3} if kind is filters.MHE else {}
    return kind(kg.load(wheel()), sensors, noise=0.01, **options)


def estimates(estimator, ys, start, speed, std=0.1, method="run"):
    belief = estimator.start(kg.load(wheel()).state(qpos=[start], qvel=[speed]), std)
    state = getattr(estimator, method)(belief, CTRLS, ys).state
    return np.c_[state.qpos, state.qvel]


METHODS = [*((kind, "run") for kind in KINDS), (filters.EKF, "smooth"), (filters.UKF, "smooth")]


@pytest.mark.parametrize(("kind", "method"), METHODS)
@pytest.mark.slow_after(1)
def test_a_filter_counts_the_turns_of_a_wrapping_encoder(kind, method):
    for start, speed in [(3.1, 15), (0.0, -15), (40.0, -15), (np.pi, 0)]:
        truth, ys = spin(start, speed)
        ys[40:90] = np.nan  # for over a turn
        expected = estimates(on_wheel(kind), ys, start, speed, method=method)
        assert_allclose(expected[:, 0], truth, atol=0.1)
        for wrap in (signed, positive):
            found = estimates(on_wheel(kind), wrap(ys), start, speed, method=method)
            assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(("kind", "method"), METHODS)
@pytest.mark.slow_after(1)
def test_readings_that_count_turns_correct_a_first_estimate_that_is_far_off(kind, method):
    """From 5.9 the first readings could have wrapped, and only the later ones tell."""
    for start, guess, speed in [(20, 0, 2), (-4 * np.pi, 0, 2), (4, 0, 0), (0, 15, 2), (5.9, 0, 2)]:
        truth, ys = spin(start, speed)
        for std in (0.1, {"qpos": 20, "qvel": 0.1}):
            found = estimates(on_wheel(kind), ys, guess, speed, std, method)
            assert_allclose(found[60:, 0], truth[60:], atol=0.03)
            if method == "smooth":
                assert_allclose(found[:, 0], truth, atol=0.05)


def test_outliers_change_no_count_of_turns():
    estimator, (truth, ys) = on_wheel(filters.EKF, outliers=3), spin(15.0, -15)
    for read in (ys.copy(), signed(ys)):
        read[[10, 20, 21, 40, 70, 100, 101]] = [0, 100, 100, 3, -7, 10, 10]
        assert_allclose(estimates(estimator, read, 15.0, -15)[:, 0], truth, atol=0.03)


def _angle(sys, state):
    return state.qpos


def _degrees(sys, state):
    return {"angle": 30 - jnp.degrees(state.qpos)}


def _wrapped(sys, state):
    x, _, z = kg.site_position(sys, state, "s")
    return jnp.arctan2(-x, -z)


@pytest.mark.parametrize(
    ("kind", "sensors", "reading"),
    [
        (filters.EKF, _angle, signed),
        (filters.EKF, "encoder", positive),
        (filters.EKF, "shaft", lambda q: 3 * signed(q)),
        (filters.EKF, ("qpos", "encoder"), lambda q: np.c_[q, signed(q)]),
        (filters.EKF, _degrees, lambda q: (30 - np.degrees(q)) % 360),
        (filters.UKF, _wrapped, positive),
        (filters.MHE, _wrapped, signed),
    ],
)
@pytest.mark.slow_after(2)
def test_every_way_to_measure_an_angle_may_wrap(kind, sensors, reading):
    truth = spin(3.0, 15)[0]
    found = estimates(on_wheel(kind, sensors), reading(truth), 3.05, 15)
    assert_allclose(found[:, 0], truth, atol=0.01)


def test_only_the_angles_and_quaternions_of_a_function_are_taken_for_such():
    def read(sys, state):
        q, v = state.qpos[0], state.qvel[0]
        others = [q + v, jnp.sin(q), q * q, 0.0, jnp.cos(q), 0.0, jnp.sin(q), state.time + q]
        return -q, jnp.array(others), kg.read_sensors(sys, state, "attitude")

    found = filters.EKF(kg.load(wheel()), read, noise=0.01)._model.angles
    assert_allclose(found.jacobian[:, 0], -np.eye(13)[0], atol=1e-9)
    assert found.periods is None
    assert np.argwhere(found.quaternions).tolist() == [[9, 9], [9, 11], [11, 9], [11, 11]]


@pytest.mark.slow
def test_a_functions_quaternion_may_change_sign_in_a_filter_that_is_built_under_jit():
    truth, sys = spin(3.0, 15)[0], kg.load(wheel())
    signs = np.random.default_rng(0).choice([-1, 1], (STEPS, 1))
    ys = np.c_[
        signed(truth), signs * np.c_[np.cos(truth / 2), 0 * truth, np.sin(truth / 2), 0 * truth]
    ]

    def read(sys, state):
        return state.qpos, kg.read_sensors(sys, state, "attitude")

    @jax.jit
    def run(sys):
        ekf = filters.EKF(sys, read, noise=0.01)
        return ekf.run(ekf.start(sys.state(qpos=[3.05], qvel=[15])), CTRLS, ys).state.qpos[:, 0]

    with jax.enable_x64(False):
        assert_allclose(run(kg.load(wheel())), truth, atol=0.01)
    assert_allclose(run(sys), truth, atol=0.01)


@pytest.mark.slow
def test_a_limited_hinge_is_estimated_inside_its_range():
    for limits, guess, angle in [("0 5.5", 0.1, 4.5), ("-3 3", -2.9, 2.9), ("-2 1", 0, -0.5)]:
        sys = kg.load(wheel(f'range="{limits}"'))
        ekf = filters.EKF(sys, "qpos", noise=1e-3)
        for wrap in (signed, positive) if angle < 0 else (signed,):
            belief = ekf.update(ekf.start(sys.state(qpos=[guess])), wrap(np.array([angle])))
            assert_allclose(belief.state.qpos, angle, atol=1e-3)


TIME = np.arange(600) * 0.01


@pytest.mark.parametrize("wrap", [signed, positive, lambda q: q])
@pytest.mark.parametrize(
    ("model", "ctrl", "start", "speed"),
    [
        ({}, 0 * TIME, 0.0, 150),  # 1.5 rad a sample
        ({"joint": 'stiffness="1"'}, 0 * TIME, -4.0, 0),
        ({"joint": 'stiffness="1"'}, 0.5 * TIME, -0.1, 0),
        ({"joint": 'range="-2 -0.5"'}, 0.01 * np.sin(TIME), -1.0, 0),
        ({"actuator": 'position kp="3" kv="0.3"'}, 10 + 5 * np.sin(TIME), 10.0, 0),
    ],
)
def test_a_log_is_unwrapped_onto_its_true_turn(model, ctrl, start, speed, wrap):
    m, rng = wheel(**model), np.random.default_rng(0)
    truth = rng.normal(record(m, ctrl[:, None], [start], speed)[0][:, 0], 0.003)
    read, gear = wrap(truth).copy(), m.actuator_gear[0, 0]
    read[rng.random(600) < 0.1], read[300:306] = np.nan, np.nan
    sound = np.isfinite(read)
    read[50::100], sound[50::100] = wrap(truth[50::100] + np.pi), False
    with pytest.warns(kg.KinegradWarning, match="missing"):
        log = sysid.Log(TIME, read, ctrl=ctrl, sensors={"encoder": read, "shaft": gear * read})
    data = bind(kg.load(m), log)
    assert_allclose(data.tracks[0].measured[sound], truth[sound, None] * [1, 1, gear], atol=1e-9)
    assert any("wrapped" in note for note in data.notes) == (np.abs(read - truth)[sound].max() > 1)


@pytest.mark.slow
def test_a_sprung_joint_is_fitted_regressed_and_validated_from_a_wrapping_encoder():
    m, ctrl = wheel('stiffness="0.5"'), 0.1 * waves(TIME)[:, :1]
    qpos, params = positive(record(m, ctrl, [-0.2])[0]), ["jnt_stiffness"]
    guess = kg.load(m).replace(jnt_stiffness=[0.8])
    fit = sysid.fit(guess, log := sysid.Log(TIME, sensors={"encoder": qpos}, ctrl=ctrl), params)
    assert_allclose(fit.sys.jnt_stiffness, 0.5, rtol=1e-5)
    assert fit.validate(log).rms["encoder"] < 1e-4
    rough = sysid.regress(guess, sysid.Log(TIME, qpos, ctrl=ctrl), params)
    assert_allclose(rough.sys.jnt_stiffness, 0.5, rtol=0.03)


@pytest.mark.slow
def test_a_validation_predicts_a_quaternion_on_the_side_that_was_measured():
    time, rng = np.arange(0, 1, 0.004), np.random.default_rng(0)
    qpos, _, read = record(two_links(), waves(time))
    attitude = read[:, 6:10] * rng.choice([-1, 1], (len(time), 1))
    log = sysid.Log(time, qpos, ctrl=waves(time), sensors={"attitude": attitude})
    fit = sysid.fit(kg.load(two_links()).replace(dof_damping=[0.3, 0.1]), log, ["dof_damping"])
    for window in fit.validate(log).predictions:
        assert_allclose(window.fitted, window.measured, atol=1e-4)
        assert_allclose(np.linalg.norm(window.initial[:, 2:], axis=1), 1)
