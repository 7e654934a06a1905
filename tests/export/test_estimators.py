"""An exported EKF against the Python one."""

import subprocess

import c_programs
import jax
import numpy as np
import pytest
from c_programs import Instance

import kinegrad as kg
from kinegrad import filters


def pendulum_filter(sys=None, noise=0.01):
    sys = sys or kg.load("pendulum")
    return filters.EKF(sys, ["qpos"], noise=noise, params=["dof_damping"], substeps=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kg.export.library(pendulum_filter(), tmp_path_factory.mktemp("export") / "out")


def assert_same(instance, belief):
    health, vector = instance.call("estimate", outputs=[len(instance.struct())])
    state = belief.state
    expected = instance.struct(time=state.time, qpos=state.qpos, qvel=state.qvel, ctrl=state.ctrl)
    assert health == 0
    np.testing.assert_allclose(vector, expected, rtol=0, atol=1e-9)
    for name in ("covariance", "innovation", *["parameters"] * bool(belief.parameters.size)):
        np.testing.assert_allclose(instance.get(name), np.ravel(getattr(belief, name)), 1e-8, 1e-9)


@pytest.mark.parametrize("changed", [False, True])
def test_estimates_equal_those_of_python(folder, changed):
    instance, sys, rng = Instance(folder), kg.load("pendulum"), np.random.default_rng(0)
    if changed:
        sys = sys.replace(body_mass=1.2 * sys.body_mass)
        assert [instance.set("body_mass", sys.body_mass), instance.set("noise", 0.03)] == [0, 0]
    ekf, truth = pendulum_filter(sys, 0.03 if changed else 0.01), sys.state(qpos=[3.0], qvel=[8.0])
    assert_same(instance, ekf.start())
    assert instance.call("start", instance.struct(qpos=3.0, qvel=7.9)) == (0,)
    belief = ekf.start(sys.state(qpos=[3.0], qvel=[7.9]))
    for k, ctrl in enumerate(rng.normal(size=(30, 1))):
        truth = kg.rollout(sys, truth, [ctrl, ctrl])[-1]
        y = (truth.qpos + rng.normal(0, 0.01) + np.pi) % (2 * np.pi) - np.pi
        y, flag = (np.nan * y, instance.constant("BAD_MEASUREMENT")) if k == 9 else (y, 0)
        if k % 2:
            assert instance.call("step", ctrl, y) == (flag,)
        else:
            assert instance.call("predict", ctrl) + instance.call("update", y) == (0, flag)
        assert_same(instance, belief := ekf.step(belief, ctrl, y))
    assert abs(belief.state.qpos - truth.qpos) < 0.05 < truth.qpos - np.pi


def test_a_fault_leaves_a_finite_estimate(folder):
    instance, ekf = Instance(folder), pendulum_filter()
    assert instance.call("start", instance.struct(qpos=np.nan)) == (
        instance.constant("INVALID_VALUE"),
    )
    assert instance.set("covariance", np.eye(3)) == instance.constant("FIXED_AT_EXPORT")
    assert instance.set("dof_damping", [1.0]) == instance.constant("UNKNOWN_NAME")  # it is tracked
    assert instance.call("predict", [np.nan]) == (instance.constant("BAD_MEASUREMENT"),)
    assert_same(instance, ekf.predict(ekf.start()))
    assert instance.call("start", instance.struct(qvel=1e200)) == (0,)
    assert instance.call("predict", [0.0]) == (instance.constant("SOLVE_FAILED"),)
    assert_same(instance, ekf.start(kg.load("pendulum").state(qvel=[1e200])))


def test_a_reading_that_would_make_the_estimate_diverge_is_dropped(tmp_path):
    ekf = filters.EKF(kg.load("pendulum"), ["qvel"], noise=0.01)
    instance = Instance(kg.export.library(ekf, tmp_path / "out"))
    assert instance.call("step", [0.5], [1e12]) == (instance.constant("SOLVE_FAILED"),)
    assert_same(instance, belief := ekf.predict(ekf.start(), [0.5]))
    assert instance.call("step", [0.5], [0.1]) == (0,)
    assert_same(instance, ekf.step(belief, [0.5], [0.1]))


@pytest.mark.slow
def test_the_time_of_a_filter_in_float32_does_not_drift(tmp_path):
    with jax.enable_x64(False):
        ekf = pendulum_filter()
        instance = Instance(kg.export.library(ekf, tmp_path / "out"))
    for start in (3600.0, 1.8e9):
        instance.call("start", instance.struct(time=start))
        for _ in range(100):
            assert instance.call("step", [0.0], [0.0]) == (0,)
        time = instance.call("estimate", outputs=[len(instance.struct())])[1][0]
        assert time - start == pytest.approx(100 * ekf.dt, abs=1e-4)


def test_the_example_runs(folder, tmp_path):
    program = c_programs.build(folder / "example.c", tmp_path / "run", folder)
    assert subprocess.check_output([program], text=True).count("health 0") == 5


@pytest.mark.slow
def test_a_quadruped_in_contact_with_many_readings(tmp_path):
    sys, rng = kg.load("quadruped"), np.random.default_rng(0)
    ekf, truth = filters.EKF(sys, ["qpos", "qvel"], noise=0.01), sys.state("home")
    instance, belief = (
        Instance(kg.export.library(ekf, tmp_path / "out")),
        ekf.start(sys.state(qpos=truth.qpos)),
    )
    instance.call("start", instance.struct(qpos=truth.qpos))
    for ctrl in truth.ctrl + rng.normal(0, 0.1, (20, sys.nu)):
        truth = kg.step(sys, truth, ctrl)
        y = np.r_[truth.qpos, truth.qvel] + rng.normal(0, 0.01, sys.nq + sys.nv)
        assert instance.call("step", ctrl, y) == (0,)
        assert_same(instance, belief := ekf.step(belief, ctrl, y))
