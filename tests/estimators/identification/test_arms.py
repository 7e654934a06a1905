"""The regressor, excitation, and the benchmarks' problems on one seed."""

from pathlib import Path

import mujoco
import numpy as np
import pinocchio
import pytest
from simulated_logs import TWO_LINKS, swinging

import kinegrad as kg
from kinegrad import sysid

ROOT = Path(__file__).parents[3]
LOGS = ROOT.parent / "shared" / "logs"


def test_the_regressor_equals_pinocchios_and_has_the_known_rank():
    path = kg.builtin_models()["arm"]
    model, sys = pinocchio.buildModelFromMJCF(str(path)), kg.load(path)
    motion = np.random.default_rng(0).normal(size=(3, 20, 7))
    found = sysid.regressor(sys, *motion)
    order = (10 * np.arange(7)[:, None] + [0, 1, 2, 3, 4, 7, 5, 8, 9, 6]).ravel()
    expected = pinocchio.computeJointTorqueRegressor(model, model.createData(), *motion[:, 0])
    np.testing.assert_allclose(found.matrix[0][:, order], expected, atol=1e-5)
    torque = kg.inverse_dynamics(sys, *motion[:, 0]) + sys.dof_damping * motion[1, 0]
    np.testing.assert_allclose(found.matrix[0] @ found.values, torque, atol=1e-5)
    reduced = found.matrix[..., found.columns] @ (found.base @ found.values)
    np.testing.assert_allclose(reduced, found.matrix @ found.values, atol=1e-5)
    assert len(found.columns) == 43 + 5 + 14  # of rigid bodies, of rotors, and of friction
    assert found.names[:2] == ["m[link1]", "mx[link1]"]


def test_regression_comes_close_from_any_guess():
    late_gyro = TWO_LINKS.replace("<gyro ", '<gyro delay=".008" nsample="2" ')  # moves nothing
    true = kg.load(mujoco.MjModel.from_xml_string(late_gyro))
    guess = true.replace(body_mass=[0, 10, 0.01], dof_damping=[5, 0])
    fit = sysid.regress(guess, swinging(noise=1e-3), ["body_mass", "dof_damping"])
    # The log is that of 4 ms steps, and the regression is in continuous time.
    np.testing.assert_allclose(fit.sys.body_mass, true.body_mass, rtol=0.04)
    np.testing.assert_allclose(fit.sys.dof_damping, true.dof_damping, rtol=0.05)
    assert fit.validate(swinging(seed=1)).rms["qpos[elbow]"] < 0.01
    with pytest.raises(kg.ArgumentError, match="hinges and slides"):
        sysid.regressor(kg.load("quadrotor"), *np.zeros((3, 6)))


@pytest.mark.slow
def test_a_designed_motion_keeps_its_limits_and_reveals_the_payload(benchmark):
    arm = benchmark("estimators.simulated_arm")
    sys, params = kg.load(arm.arm_spec(true=False)), arm.PAYLOAD_AND_FRICTION

    def too_low(sys, state):
        return 0.2 - kg.site_position(sys, state, "tool")[2]

    limits = {"max_speed": 1.5, "max_torque": [40, 50, 20, 30, 6, 6, 4], "constraint": too_low}
    motion = sysid.excite(sys, params, seconds=4, **limits)
    assert motion.improvement > 2
    assert np.all(np.abs(motion.qvel) <= 1.5) and np.all(
        np.abs(motion.torque) <= limits["max_torque"]
    )
    assert np.all(np.abs(motion.qpos) < sys.jnt_range[:, 1])
    assert max(too_low(sys, sys.state(qpos=q)) for q in motion.qpos[::20]) <= 0
    np.testing.assert_allclose(motion.qpos[[0, -1]], [sys.key_qpos[0]] * 2, atol=1e-12)
    for x, rate in ((motion.qpos, motion.qvel), (motion.qvel, motion.qacc)):
        np.testing.assert_allclose(
            np.gradient(x, motion.time, axis=0)[1:-1], rate[1:-1], atol=0.01 * np.abs(rate).max()
        )

    log = arm.noisy(arm.follow(arm.arm_spec(true=True).compile(), motion), 0)
    values, std, truth = arm.payload_and_friction(sysid.fit(sys, log, params))
    assert np.all(np.abs(values - truth) < np.minimum(0.02 * truth, 4 * std))
    with pytest.raises(kg.ArgumentError, match="Holding the start"):
        sysid.excite(sys, params, seconds=4, **limits | {"max_torque": 1})


@pytest.mark.slow
def test_a_motion_through_the_floor_is_warned_of():
    spec = mujoco.MjSpec.from_file(str(kg.builtin_models()["pendulum"]))
    spec.geoms[1].contype = 1
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], pos=[0, 0, 1.4], conaffinity=1
    )
    with pytest.warns(kg.KinegradWarning, match="in contact"):
        sysid.excite(kg.load(spec), ["dof_damping"], max_frequency=0.2, iterations=20)


@pytest.mark.slow
def test_a_sliding_box_gives_its_friction(benchmark):
    arm = benchmark("estimators.simulated_arm")
    for friction in (0.3, 0.9):
        fit = arm.fit_box(arm.throws(friction), seed=0)
        value, std = fit.values["geom_friction[box,0]"], fit.std["geom_friction[box,0]"]
        assert (fit.status, value) == (sysid.Status.CONVERGED, pytest.approx(friction, rel=0.02))
        assert abs(value - friction) / 3 < std < 0.03 * friction


@pytest.mark.skipif(not LOGS.exists(), reason="needs the measured logs in ../shared/logs")
@pytest.mark.parametrize(("name", "run"), [("free swing", "free_swing"), ("DFKI", "dfki")])
@pytest.mark.slow
def test_a_real_pendulum_is_predicted_as_well_as_by_its_authors(name, run, benchmark):
    module = benchmark("estimators.measured_pendulums")
    fit, errors = getattr(module, run)(LOGS)
    assert np.all(errors <= module.PUBLISHED[name])
    assert any("scale of mass" in note for note in fit.notes) == (name == "free swing")
