"""The fields of a trajectory that a rollout does not change, which it shares or fills in bulk."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kinegrad as kg
from kinegrad.dynamics import memory

CTRLS = np.linspace(-1, 1, 9)[:, None]
FORCES = np.random.default_rng(0).normal(size=(5, 2, 6))


@pytest.fixture(scope="module")
def pendulum():
    return kg.load("pendulum")


def assert_holds(states, force):
    assert all(isinstance(x, jax.Array) and len(x) == 10 for x in vars(states).values())
    assert_array_equal(states.xfrc_applied, np.broadcast_to(force, (10, 2, 6)))


def test_a_trajectory_starts_with_its_first_state_and_control(pendulum):
    start = pendulum.state(qpos=[0.3], qvel=[-1], time=2, ctrl=[0.7], qacc_warmstart=[4], flags=2)
    states = kg.rollout(pendulum, start, CTRLS)
    jax.tree.map(assert_array_equal, states[0], start)
    assert_array_equal(states.ctrl[1:], CTRLS)
    assert [*vars(states)] == [field.name for field in dataclasses.fields(states)]


def test_each_rollout_repeats_its_own_forces(pendulum):
    starts = [pendulum.state(xfrc_applied=force) for force in FORCES[:2]]
    for k in (0, 0, 1, 0):
        assert_holds(kg.rollout(pendulum, starts[k], CTRLS), FORCES[k])
    mutable = dataclasses.replace(starts[0], xfrc_applied=np.zeros((2, 6)))
    for mutable.xfrc_applied[:] in FORCES[:2]:
        assert_holds(kg.rollout(pendulum, mutable, CTRLS), mutable.xfrc_applied)


def test_deleting_a_trajectory_spoils_no_later_one(pendulum):
    start = pendulum.state(xfrc_applied=FORCES[0])
    for _ in range(2):
        states = kg.rollout(pendulum, start, CTRLS)
        assert_holds(states, FORCES[0])
        jax.tree.map(lambda x: x.delete(), states)


@pytest.mark.parametrize("by_kernel", [range(0), range(1, 1 << 30)], ids=["small", "large"])
def test_a_batch_repeats_shared_and_batched_values(by_kernel, monkeypatch):
    monkeypatch.setattr(memory, "_FILLED_BY_KERNEL", by_kernel)
    times, weights = np.zeros((5, 3)), np.random.default_rng(1).normal(size=(5, 3, 2, 6))
    for x, axis in ((FORCES, 0), (FORCES[0], None)):
        run = jax.jit(jax.vmap(memory.repeated, (axis, 0)))
        assert ("kinegrad_" in run.lower(x, times).as_text()) == bool(by_kernel)
        assert_array_equal(run(x, times), np.broadcast_to(x[..., None, :, :], weights.shape))
        (gradient,) = jax.vjp(lambda x, run=run: run(x, times), x)[1](weights)
        np.testing.assert_allclose(gradient, weights.sum((0, 1) if axis is None else 1))


def test_a_nested_batch_has_the_gradient_of_its_repeated_values(monkeypatch):
    monkeypatch.setattr(memory, "_FILLED_BY_KERNEL", range(1, 1 << 30))

    def total(x):
        batch = jax.vmap(jax.vmap(memory.repeated, (None, 0)), (None, 0))
        return (batch(x, np.zeros((4, 5, 3))) ** 2).sum()

    np.testing.assert_allclose(jax.grad(total)(FORCES[0]), 120 * FORCES[0])


@pytest.mark.parametrize("run", [kg.step, kg.rollout, kg.linearize])
def test_a_batch_of_systems_needs_vmap(run, pendulum):
    batch = jax.tree.map(lambda x: np.stack([x, x]), pendulum)
    with pytest.raises(kg.ArgumentError, match=r"sys\.gravity has shape \(2, 3\).*vmap"):
        run(batch, pendulum.state(), CTRLS)
