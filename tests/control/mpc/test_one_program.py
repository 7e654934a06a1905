"""A replan is one native program, and gives what XLA gives when it joins the same kernels."""

from unittest import mock

import jax
import numpy as np
import pytest

import kinegrad as kg
from kinegrad import constraints, mpc
from kinegrad.compiler import executables


def drive(sys, **options):
    controller, state = mpc.Controller(sys, 5, **options), sys.state(qpos=np.full(sys.nq, 0.3))
    ctrls = [controller(state), controller(state, 0.02), controller.feedback(state, 0.03)]
    return ctrls, controller(state.replace(qvel=np.ones(sys.nv)), 0.04), controller.plan


def plan_twice(sys):
    first = mpc.plan(sys, sys.state(qpos=[0.3]), 5)
    return first, mpc.plan(sys, first.states[2], 5, warm_start=first)


USES = {
    "default": drive,
    "constrained": lambda sys: drive(sys, constraints=constraints.speed_bounds(0.1), latency=0.02),
    "plan": plan_twice,
}


@pytest.fixture(scope="module")
def sys():
    return kg.load("pendulum")


@pytest.mark.parametrize("use", USES)
@pytest.mark.slow_after(1)
def test_it_needs_no_xla_and_gives_what_xla_does(use, sys):
    jax.clear_caches()
    with mock.patch.object(executables._XlaCode, "__init__", side_effect=AssertionError("on XLA")):
        found = USES[use](sys)
    jax.clear_caches()
    with (
        mock.patch.object(executables, "_call_entry", return_value=None),
        mock.patch.object(executables, "_as_program", return_value=None) as declined,
    ):
        expected = USES[use](sys)
    jax.clear_caches()
    assert declined.called
    for x, y in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-7, atol=1e-9)
