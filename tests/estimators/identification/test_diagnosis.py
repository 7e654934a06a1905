"""A fit that does not explain its logs says so and says why, and nothing runs away."""

import json
import math

import mujoco
import numpy as np
import pytest
from simulated_logs import TWO_LINKS, swinging, two_links

import kinegrad as kg
from kinegrad import sysid
from kinegrad.cli import fit_arguments, main

TRUE = kg.load(two_links())
GUESS = TRUE.replace(dof_damping=[0.6, 0.02], body_mass=[0, 1.5, 0.3])
PARAMS = ["dof_damping", "body_mass"]
LOG = swinging(noise=2e-4)
T, Q, U = LOG.time, LOG.qpos, LOG.ctrl
QUARTER = np.array([np.pi / 2, 0])
MISTAKES = {
    "the sign of qpos[elbow] is flipped": (T, Q * [1, -1], U),
    "the zero of qpos[shoulder] is off, by an offset of about +90°": (T, Q + QUARTER, U),
    "an input is missing": (T, Q, None),
    "the time unit is minutes": (T / 60, Q, U),
    "the columns of qpos[shoulder] are swapped with qpos[elbow]": (T, Q[:, ::-1], U),
    "the inputs act after a delay of about": (T[:-15], Q[:-15], U[15:]),
    "no motion above their noise": (T, np.random.default_rng(0).normal(0, 0.1, Q.shape), U),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_makes_a_poor_fit_and_is_named(cause):
    time, qpos, ctrl = MISTAKES[cause]
    fit = sysid.fit(GUESS, sysid.Log(time, qpos, ctrl=ctrl), PARAMS)
    assert (fit.status, cause in " ".join(fit.notes[:2])) == (sysid.Status.POOR_FIT, True), fit


def test_regression_names_a_gear_ratio():
    fit = sysid.regress(TRUE, sysid.Log(T, Q, ctrl=U / 6), ["dof_damping"])
    assert fit.status == sysid.Status.POOR_FIT
    assert float(fit.notes[1].split("about ")[1].split()[0]) == pytest.approx(6, rel=0.05)


def test_glitches_are_set_aside_and_reported():
    qpos = Q.copy()
    qpos[[100, 650], [0, 1]] += 1.5
    fit = sysid.fit(GUESS, sysid.Log(T, qpos, ctrl=U), PARAMS)
    assert fit.status == sysid.Status.CONVERGED
    assert fit.notes == [
        "log: A glitch in qpos[shoulder], qpos[elbow] was set aside at 0.4 s, 2.6 s."
    ]
    np.testing.assert_allclose(fit.sys.dof_damping, TRUE.dof_damping, rtol=2e-3)


def test_the_default_prior_lets_go_of_a_wrong_guess_which_is_named():
    guess = GUESS.replace(body_mass=[0, 8, 0.3])
    free = [sysid.param(field, prior=math.inf) for field in PARAMS]
    fit, unheld = (sysid.fit(guess, sysid.Log(T, Q, ctrl=U), x) for x in (PARAMS, free))
    for name, value in unheld.values.items():
        assert abs(fit.values[name] - value) < fit.std[name] / 2
    assert "body_mass[upper] from 8 to 1" in fit.notes[0]


def test_base_parameters_equal_their_closed_forms_and_masses_stay():
    fit = sysid.regress(TRUE.replace(dof_armature=[0.001, 0]), LOG, ["inertia", "dof_armature"])
    lower, upper = two_links().body("lower"), two_links().body("upper")
    expected = {
        "mz[lower]": -0.5 * 0.15,
        "mz[upper]": -1 * 0.2 - 0.5 * 0.4,
        "Iyy[lower]": lower.inertia.max() + 0.5 * 0.15**2,
        "Iyy[upper]": upper.inertia.max() + 1 * 0.2**2 + 0.5 * 0.4**2 + 0.02,
    }
    for name, value in expected.items():
        assert fit.base[name].value == pytest.approx(value, rel=0.02)
        assert 0 < fit.base[name].std < 0.02 * abs(value)
    assert fit.base["mz[upper]"].formula == "mz[upper] - 0.4 m[lower]"
    np.testing.assert_allclose(fit.values["body_mass"], [1, 0.5], rtol=0.1)
    assert "inf" not in str(fit)


def test_the_command_saves_no_model_of_a_poor_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "robot.xml").write_text(TWO_LINKS)
    np.savetxt("run.csv", np.c_[4 * Q, U / 4], delimiter=",", header="qpos0,qpos1,tau1,tau2")
    words = ["identify", "robot.xml", "run.csv", "--rate", "250", "--gear", "4", "--json"]
    assert main([*words, "--params", *PARAMS]) == 1
    assert "an input is missing" in json.loads(capsys.readouterr().out)["notes"][1]
    assert {path.name for path in tmp_path.glob("identified*")} == {"identified.html"}

    words += ["--qpos", "0", "1", "--torque", "2", "3", "--params", *PARAMS]
    assert main([*words, "--bounds", "dof_damping=,0.19", "--prior", "body_mass=0.1"]) == 0
    values = json.loads(capsys.readouterr().out)["values"]
    assert values["dof_damping[shoulder]"] == pytest.approx(0.19)
    assert values["body_mass[lower]"] == pytest.approx(0.5, rel=0.05)


def test_the_flags_for_gears_and_priors():
    np.testing.assert_array_equal(fit_arguments.gear(["-45", "32,32"]), [[-45, 0], [32, 32]])
    assert fit_arguments.gear(["a=45", "b=a:1,b:2"]) == {"a": 45, "b": {"a": 1, "b": 2}}
    assert fit_arguments.params(["delay"], ["delay=0.02,0.01"], [])[0].prior == (0.02, 0.01)
    with pytest.raises(kg.ArgumentError, match="dof_damping"):
        fit_arguments.params(["dof_damping"], ["damping=1"], [])
    with pytest.raises(kg.ArgumentError, match="takes numbers"):
        fit_arguments.zero(["90deg"])


def test_a_urdf_takes_an_armature(tmp_path):
    (path := tmp_path / "flange.urdf").write_text(
        """<robot name="r"><link name="base"/><link name="flange"/>
        <joint name="j" type="continuous"><parent link="base"/><child link="flange"/></joint>
        </robot>"""
    )
    with pytest.raises(kg.KinegradError, match="armature="):
        kg.load(path)
    model = kg.to_spec(kg.load(path, armature=0.25)).compile()
    data = mujoco.MjData(model)
    data.ctrl = 1
    mujoco.mj_forward(model, data)
    assert data.qacc[0] == pytest.approx(4, rel=1e-3)
