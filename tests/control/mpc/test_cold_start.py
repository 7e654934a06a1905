"""What a start compiles and traces: in a new process, for a new cost, and for a user's own code."""

import contextlib
import dataclasses
import os
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kinegrad as kg
from kinegrad import costs, mpc
from kinegrad.compiler import executables, kernel
from kinegrad.compiler.cpu import codegen, native
from kinegrad.compiler.executables import stored_jit, with_head_start
from kinegrad.compiler.static_data import ForeignDataError, StaticData
from kinegrad.control.costs.terms import least_squares
from kinegrad.control.transcription.closures import convert_closures
from kinegrad.numerics import packing
from kinegrad.numerics.packing import bundle


@pytest.fixture(scope="module")
def sys(tmp_path_factory):
    """With an empty cache, and as if no kernel were loaded."""
    known, register = set(native._registered), jax.ffi.register_ffi_target

    def register_once(name, *args, **kwargs):  # XLA refuses a second address for a name
        if name not in known:
            register(name, *args, **kwargs)
            known.add(name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "register_ffi_target", register_once)
        patch.setattr(native, "_registered", set())
        patch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield kg.load("pendulum")
    native._registered.update(known)


@contextlib.contextmanager
def calls_of(module, name):
    calls, real = [], getattr(module, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, lambda *args: calls.append(args) or real(*args))
        yield calls


def drive(sys):
    controller, state = mpc.Controller(sys, 6), sys.state(qpos=[0.3])
    ctrls = [controller(state), controller(state, 0.02), controller.feedback(state, 0.03)]
    return np.concatenate(ctrls), controller.plan


def test_a_second_start_traces_nothing_and_gives_the_same_plan(sys):
    with calls_of(executables, "_as_program") as compiles:
        expected, expected_plan = drive(sys)
    assert sum(jaxpr.jaxpr.debug_info.func_name == "_replan" for jaxpr, _ in compiles) == 1
    jax.clear_caches()
    native._registered.clear()
    with calls_of(executables, "_giving_head_starts") as traces:
        found, plan = drive(sys)
    assert not traces
    assert len(native._registered) >= 3
    assert_array_equal(found, expected)
    assert jax.tree.structure(plan) == jax.tree.structure(expected_plan)
    assert plan.structure is sys.structure


def test_a_stored_call_is_not_used_without_its_code_or_under_other_settings(sys):
    joined = bundle([np.arange(3.0), np.ones((2, 2))])
    packing._open(joined)

    def traces(change):
        jax.clear_caches()
        with change, calls_of(executables, "_giving_head_starts") as calls:
            assert_array_equal(packing._open(joined)[0], np.arange(3.0))
        return len(calls)

    assert traces(contextlib.nullcontext()) == 0
    assert traces(mock.patch.object(native, "restore", return_value=False)) == 1
    assert traces(mock.patch.dict(os.environ, KINEGRAD_BACKEND="xla")) == 1
    assert traces(jax.threefry_partitionable(False)) == 1


def test_a_new_cost_or_horizon_compiles_no_physics(sys):
    state, cost = sys.state(qpos=[0.3]), costs.posture([1.0]) + costs.control_rate(0.1)
    drive(sys)
    with calls_of(native, "source") as sources, calls_of(codegen, "_generate_callee") as steps:
        plan = mpc.plan(sys, state, 9, cost=cost)
    assert not steps
    names = [row.name for row, *_ in sources]
    assert "expand" in names
    assert not {"_linearize", "_statics"}.intersection(names)
    assert plan.status == mpc.Status.CONVERGED


def test_a_head_start_compiles_the_kernel_that_is_then_used_and_no_other(sys):
    twice = kernel(lambda x: 2.125 * x)

    def fn(x):
        y = with_head_start(lambda: jax.vmap(twice)(x + 1))
        assert len(sources) == 1
        return y

    x = np.arange(15.0).reshape(5, 3)
    with calls_of(native, "source") as sources:
        assert_allclose(stored_jit(fn)(x), 2.125 * (x + 1))
    assert len(sources) == 1


def test_whatever_a_library_function_can_read_is_in_its_key(sys):
    arguments = [
        sys,
        sys.replace(timestep=0.003),
        sys.replace(softening=kg.Softening()),
        costs.effort(),
        costs.control_rate(),
        costs.posture([0.0]),
        costs.posture([0.0], joints=[0]),
        costs.posture([0.0], joints=["0"]),
        costs.effort() + costs.posture([0.0]),
        costs.posture([0.0]) + costs.effort(),
        mpc.ILQR(),
        mpc.MPPI(samples=8),
        mpc.MPPI(samples=16),
        mpc.CEM(samples=16),
    ]
    digests = [StaticData(jax.tree.structure(x)).digest for x in arguments]
    assert len(set(digests)) == len(arguments)
    assert StaticData(jax.tree.structure(costs.effort(2.0))).digest == digests[3]


@dataclasses.dataclass(frozen=True)
class OwnILQR(mpc.ILQR):
    pass


def own_error(sys, state, ctrl, params):
    return state.qpos - 1.0


def test_a_call_with_a_users_code_has_no_key(sys):
    snapshot = convert_closures(costs.residual(own_error, None), sys)
    for x in (snapshot, least_squares("effort", 1.0, own_error, None), OwnILQR()):
        with pytest.raises(ForeignDataError):
            StaticData(jax.tree.structure(x))
