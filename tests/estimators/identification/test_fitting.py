"""Fits recover what MuJoCo simulated, and say what they cannot know."""

import json
import re

import jax
import mujoco
import numpy as np
import pytest
import scipy.signal
from simulated_logs import TWO_LINKS, record, swinging, two_links, waves

import kinegrad as kg
from kinegrad import sysid
from kinegrad.cli import main
from kinegrad.estimators.identification import preparation
from kinegrad.estimators.identification.multiple_shooting import shooting, windows

TRUE = kg.load(two_links())
GUESS = TRUE.replace(dof_damping=[0.6, 0.02], body_mass=[0, 1.5, 0.3])
PARAMS = ["dof_damping", "body_mass"]


def assert_recovered(fit, tolerance):
    for name in PARAMS:
        np.testing.assert_allclose(getattr(fit.sys, name), getattr(TRUE, name), rtol=tolerance)


def test_exact_logs_give_exact_values_in_either_precision():
    for x64 in (True, False):
        with jax.enable_x64(x64):
            guess = kg.load(two_links()).replace(dof_damping=[0.6, 0.02], body_mass=[0, 1.5, 0.3])
            fit = sysid.fit(guess, swinging(), PARAMS)
            assert fit.sys.body_mass.dtype == guess.body_mass.dtype
        assert (fit.status, fit.undetermined, fit.notes) == (sysid.Status.CONVERGED, [], [])
        assert_recovered(fit, 1e-6)
    assert list(fit.values)[1:3] == ["dof_damping[elbow]", "body_mass[upper]"]
    np.testing.assert_allclose(fit.values["body_mass"], [0, 1, 0.5], rtol=1e-6)
    with pytest.raises(KeyError, match="Choose from"):
        fit.values["damping"]


def test_the_jacobian_of_every_kind_of_unknown_equals_differences():
    rng, m = np.random.default_rng(0), two_links()
    time = np.sort(rng.uniform(0, 0.2, 30)) + 1.7e9
    given = rng.normal(size=(30, 11)), rng.normal(size=(30, 2))
    log = sysid.Log(time, qpos={"elbow": given[0][:, 0]}, sensors=given[0], ctrl=given[1], gap=1)
    params = ["inertia", "dof_armature", sysid.param("site_pos", "imu"), sysid.bias("accel")]
    params += [sysid.bias("ctrl", "elbow"), sysid.bias("qpos"), sysid.delay(bounds=(0.0103, 1))]
    m.dof_armature[1] = 0.01
    m.body_inertia[1] = 0.01  # where principal axes have no derivative
    space, data, _ = preparation.prepare(kg.load(m), log, params)
    problem = shooting.MultipleShooting(
        preparation.simulation_model(space, False), space, data, windows.cut(data, 1, 0.004)
    )
    point = np.r_[space.initial, rng.normal(size=4)]

    def residual(x):
        return problem.residuals(x[:-4], x[None, -4:])[0]

    [found] = problem.jacobians(point[:-4], point[None, -4:])
    for column, size, unit in zip(
        found, [*space.scales(space.initial), 1, 1, 1, 1], np.eye(len(point)), strict=True
    ):
        expected = (
            residual(point + 1e-5 * size * unit) - residual(point - 1e-5 * size * unit)
        ) / 2e-5
        np.testing.assert_allclose(
            size * column, expected, atol=2e-4 * (1 + np.abs(expected).max())
        )


@pytest.mark.slow
def test_noisy_uneven_positions_with_holes_and_wrapping_are_enough():
    whole, rng = swinging(8.0, noise=0.003), np.random.default_rng(1)
    time, qpos, ctrl = whole.time, (whole.qpos + 3 + np.pi) % (2 * np.pi) - np.pi, whole.ctrl
    qpos[rng.random(qpos.shape) < 0.3] = np.nan
    kept = np.abs(time - 3) > 0.3
    with pytest.warns(kg.KinegradWarning, match="gap"):
        log = sysid.Log(time[kept], qpos[kept], ctrl=ctrl[kept])
    fit = sysid.fit(GUESS.replace(qpos0=[3.0, 3.0]), [log], PARAMS)
    assert_recovered(fit, 0.02)
    assert any("whole turns" in note for note in fit.notes)


def test_an_imu_and_one_encoder_give_the_parameters_a_bias_and_a_delay():
    m, rng = two_links(), np.random.default_rng(0)
    time = np.arange(0, 6, 0.004)
    late = 0.5 * (waves(np.maximum(time - 0.012, 0)) + waves(np.maximum(time - 0.016, 0)))
    read = record(m, late)[2] + rng.normal(size=(len(time), 11)) * np.repeat(
        [0.01, 0.1, 1e-3], [3, 3, 5]
    )
    sensors = {
        "gyro": read[:, :3] + [0.02, -0.05, 0],
        "accel": read[:, 3:6],
        "encoder": read[:, 10],
    }
    sensors["attitude"] = read[:, 6:10] * rng.choice([-1, 1], (len(time), 1))
    log = sysid.Log(time, ctrl=waves(time), sensors=sensors)
    fit = sysid.fit(GUESS, log, [*PARAMS, sysid.bias("gyro"), sysid.delay()])
    assert_recovered(fit, 0.01)
    np.testing.assert_allclose(fit.values["gyro_bias"], [0.02, -0.05, 0], atol=2e-3)
    assert fit.values["delay"] == pytest.approx(0.014, abs=3e-4)


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
@pytest.mark.slow_after(1)
def test_a_robust_loss_shrugs_off_outliers(loss):
    log, rng = swinging(noise=1e-3), np.random.default_rng(0)
    for x in (log.qpos, log.qvel):
        x += (rng.random(x.shape) < 0.05) * 2.0
    assert_recovered(fit := sysid.fit(GUESS, log, PARAMS, loss=loss), 0.005)
    assert (
        fit.std["dof_damping[elbow]"]
        < 0.2 * sysid.fit(GUESS, log, PARAMS).std["dof_damping[elbow]"]
    )


@pytest.mark.parametrize(
    "fault", ["white", "coloured", pytest.param("torque", marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_intervals_cover_the_truth_even_if_residuals_are_correlated(fault):
    truth, time, scores = np.r_[TRUE.dof_damping, TRUE.body_mass[1:]], np.arange(0, 8, 0.004), []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        pushes, noise = rng.normal(size=(2, len(time), 2))
        qpos = record(two_links(), waves(time) + 0.05 * pushes * (fault == "torque"))[0]
        noise = scipy.signal.lfilter([1], [1, -0.9 * (fault == "coloured")], noise, 0)
        fit = sysid.fit(GUESS, sysid.Log(time, qpos + 5e-4 * noise, ctrl=waves(time)), PARAMS)
        scores.append((list(fit.values.values()) - truth) / list(fit.std.values()))
    assert 0.65 < np.sqrt(np.mean(np.square(scores))) < 1.25


def test_a_chaotic_free_swing_leaves_the_scale_of_mass_open(tmp_path):
    m, time = two_links(), np.arange(0, 6, 0.004)
    m.dof_damping, m.dof_armature = [0.004, 0.001], 0
    qpos = record(m, np.zeros((len(time), 2)), [2.8, 0.5])[0]
    noisy = qpos + np.random.default_rng(0).normal(0, 2e-3, qpos.shape)
    guess = kg.load(m).replace(body_ipos=1.3 * m.body_ipos, body_inertia=0.7 * m.body_inertia)
    fit = sysid.fit(guess, sysid.Log(time, noisy), [sysid.inertia(), "dof_damping"])
    assert fit.status == sysid.Status.UNDETERMINED
    assert "scale of mass" in fit.notes[0]
    scaled = (
        "body_mass[upper]",
        "body_mass[lower]",
        "body_fullinertia[lower,yy]",
        "dof_damping[elbow]",
    )
    assert np.ptp([fit.undetermined[0][name] / fit.values[name] for name in scaled]) < 1e-9
    assert {"body_ipos[lower,1]": 1.0} in fit.undetermined
    assert fit.std["body_mass[upper]"] == np.inf
    saved = mujoco.MjModel.from_xml_path(str(fit.save_model(tmp_path / "fitted.xml")))
    ours = kg.rollout(fit.sys, fit.sys.state(qpos=qpos[0]), np.zeros((249, 2))).qpos
    np.testing.assert_allclose(record(saved, np.zeros((250, 2)), qpos[0])[0], ours, atol=1e-8)
    np.testing.assert_allclose(ours, qpos[:250], atol=0.05)


def test_an_inertia_stays_possible_when_the_data_ask_for_an_impossible_one():
    m, time = two_links(), np.arange(0, 4, 0.004)
    m.dof_armature[1] = -0.002
    m.body_inertia[2] = 1e-6
    qpos, qvel, _ = record(m, 0.3 * waves(time))
    fit = sysid.fit(TRUE, sysid.Log(time, qpos, qvel, 0.3 * waves(time)), [sysid.inertia("lower")])
    moments = np.sort(fit.sys.body_inertia[2])
    assert (
        0 < moments[0] < moments[2] < min(moments[0] + moments[1], 0.1 * TRUE.body_inertia[2].max())
    )
    assert fit.status == sysid.Status.UNDETERMINED


def test_bounds_priors_and_parameters_without_effect():
    log = swinging(noise=1e-3)
    free = sysid.fit(TRUE, log, [sysid.param("dof_damping", "elbow")])
    value, std = free.values["dof_damping[elbow]"], free.std["dof_damping[elbow]"]
    pulled = sysid.fit(
        TRUE, log, [sysid.param("dof_damping", "elbow", prior=(value + 4 * std, std))]
    )
    assert pulled.values["dof_damping[elbow]"] == pytest.approx(value + 2 * std, abs=0.7 * std)
    held = sysid.fit(TRUE, log, [sysid.param("dof_damping", "elbow", bounds=(0.15, None))])
    assert held.values["dof_damping"] == [0.15]
    assert "At a bound" in held.notes[0]
    idle = sysid.fit(TRUE, log, ["dof_damping", sysid.param("site_pos", "imu", columns=0)])
    assert (idle.status, idle.undetermined) == (sysid.Status.UNDETERMINED, [{"site_pos[imu,0]": 1}])
    assert (idle.values["site_pos[imu,0]"], idle.std["site_pos[imu,0]"]) == (0, np.inf)
    assert (
        sysid.fit(GUESS, log, PARAMS, window=0.05, max_iterations=1).status
        == sysid.Status.MAX_ITERATIONS
    )


@pytest.mark.slow
def test_a_measured_torque_replaces_servos_and_a_wrong_range_is_widened():
    spec, whole = mujoco.MjSpec.from_string(TWO_LINKS), swinging()
    spec.joint("elbow").range = [-1, 1]  # degrees
    spec.actuators[0].set_to_position(kp=100)
    log = sysid.Log(
        whole.time, whole.qpos, torque={"elbow": whole.ctrl[:, 1], "shoulder": whole.ctrl[:, 0]}
    )
    with pytest.warns(kg.KinegradWarning, match="'elbow' well past its range"):
        fit = sysid.fit(kg.load(spec).replace(dof_damping=[0.5, 0.5]), log, PARAMS)
    assert_recovered(fit, 1e-5)
    assert fit.sys.jnt_range[1, 1] > whole.qpos[:, 1].max()
    assert fit.sys.disableflags == 0


def test_a_model_that_diverges_says_so():
    fit = sysid.fit(TRUE.replace(jnt_stiffness=[1e30, 1e30]), swinging(1.0), PARAMS)
    assert fit.status == sysid.Status.NON_FINITE
    assert np.isfinite(fit.sys.body_mass).all()
    assert "diverges" in fit.notes[0]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (["dof_dampin"], "No replaceable field called"),
        (["timestep"], "cannot be estimated"),
        (["dof_invweight0"], "follows from"),
        ([], "empty"),
        ([sysid.param("dof_damping", ["knee"])], "No joint called 'knee'"),
        ([sysid.param("body_ipos", columns=3)], "from 0 to 2"),
        (["body_mass", sysid.inertia("lower")], "twice"),
        (["dof_damping", sysid.param("dof_damping", "elbow")], "twice"),
        ([sysid.param("dof_damping", bounds=(1, 0))], "no room"),
        ([sysid.param("dof_damping", prior=0)], "deviation above 0"),
        ([sysid.bias("attitude")], "quaternion has no bias"),
        ([3], "params must list"),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises(kg.ArgumentError, match=message):
        sysid.fit(TRUE, swinging(0.2), params)


def test_bad_logs_are_named():
    log = swinging(0.2)
    for logs, message in [
        ("run.csv", "read_log"),
        (sysid.Log(log.time, log.qpos[:, 0]), "has 1 columns, but the model needs 2"),
        (sysid.Log(1000 * log.time, log.qpos), "time_unit"),
        (sysid.Log(log.time[:5], log.qpos[:5]), "8 measured samples"),
        ([log, sysid.Log(log.time, log.qpos, torque=log.ctrl)], "Some logs have ctrl"),
    ]:
        with pytest.raises(kg.ArgumentError, match=message):
            sysid.fit(TRUE, logs, PARAMS)


def test_the_command_fits_validates_reports_and_saves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    name = "<b>$x^$"  # which must stay text, in the page and in its plots
    xml = TWO_LINKS.replace('damping="0.1"', 'damping="0.5"').replace(
        "elbow", name.replace("<", "&lt;")
    )
    (tmp_path / "robot.xml").write_text(xml)
    for k in range(2):
        log = swinging(noise=1e-3, seed=k)
        np.savetxt(f"{k}.txt", np.c_[log.time, log.qpos, log.ctrl], header="t a b u v")
    words = [
        "identify",
        "robot.xml",
        "0.txt",
        "--time",
        "t",
        "--qpos",
        "a",
        "b",
        "--ctrl",
        "u",
        "v",
    ]
    assert main([*words, "--validate", "1.txt", "--json", "--params", *PARAMS]) == 0
    (results, printed), page = capsys.readouterr(), (tmp_path / "identified.html").read_text()
    assert json.loads(results)["values"]["dof_damping[shoulder]"] == pytest.approx(0.2, rel=0.01)
    before, after = map(float, re.search(r"qpos\[shoulder\] +(\S+) +(\S+)\n", printed).groups())
    assert "iteration 1 " in printed
    assert 1e-3 < after < 5e-3 < before / 5
    assert (name in page, "&lt;b&gt;$x^$" in page, page.count("<img"), "http" in page[:2000]) == (
        False,
        True,
        3,
        False,
    )
    np.testing.assert_allclose(
        mujoco.MjModel.from_xml_path("identified.xml").dof_damping, [0.2, 0.1], rtol=0.01
    )
    assert main([*words, "--output", "robot.xml"]) == main(words[:3]) == 1
    errors = capsys.readouterr().err
    assert "would be overwritten" in errors
    assert "No column called 'time'" in errors
