"""A shared kernel is compiled once, and gives what inlining it gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kinegrad.compiler import api, kernel
from kinegrad.compiler.cpu import builds, codegen

RNG = np.random.default_rng(0)
GAINS, STARTS = RNG.uniform(0.5, 1, (9, 6)), RNG.uniform(1, 3, (9, 3))


def settle(model, x, steps):
    gain = jnp.sqrt(model["gain"]) * model["scale"]

    def halve(carried):
        return jnp.sin(carried[0]) * gain[:3] + gain[3:].prod() / 9, carried[1] + 1

    y, count = jax.lax.while_loop(lambda c: c[1] < steps, halve, (x, jnp.int32(0)))
    return y, count > 2, jnp.outer(y, gain), x


shared = api.shared_kernel(settle)


@pytest.fixture
def callees(monkeypatch, tmp_path):
    made, generate = [], codegen._generate_callee
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builds, "_builds", {})
    monkeypatch.setattr(codegen, "_generate_callee", lambda *x: made.append(x) or generate(*x))
    return made


def repeated(f, gain, x, times=4):
    def visit(x, k):
        y, late, table, _ = f({"gain": gain, "scale": 1.0}, x, k + (x[0] > 2).astype(jnp.int32))
        return y + late, table

    return jax.lax.scan(visit, x, np.arange(times, dtype=np.int32))


def assert_same(program, axes, *args):
    found = jax.vmap(kernel(lambda *x: program(shared, *x)), axes)(*args)
    expected = jax.vmap(lambda *x: program(settle, *x), axes)(*args)
    for y, z in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(y, z, 1e-12)


def test_callers_share_one_callee(callees):
    assert_same(repeated, (None, 0), GAINS[0], STARTS)
    assert_same(lambda f, gain, x: repeated(f, gain[1], 2 * x, 7), (None, 0), GAINS, STARTS)
    assert_same(lambda f, gain, x: repeated(f, gain**2, x)[1], (None, 0), GAINS[0], STARTS)
    assert len(callees) == 1


def test_other_constants_or_lanes_get_their_own_callee(callees):
    def with_constant(value):
        return lambda f, gain, x: repeated(f, jnp.asarray(gain).at[4].set(value), x)

    assert_same(with_constant(0.0), (None, 0), GAINS[0], STARTS)
    assert_same(with_constant(0.5), (None, 0), GAINS[0], STARTS)
    assert_same(repeated, (0, None), GAINS, STARTS[0])
    assert_same(repeated, (0, 0), GAINS[:1], STARTS[:1])
    assert len(callees) == 4


def test_a_lane_that_skips_the_call_does_not_prolong_its_loop(callees):
    def sometimes(f, gain, x):
        runs = x[0] > 2
        steps = jnp.where(runs, 3, 2**31 - 1 if f is shared else 0).astype(jnp.int32)
        model = {"gain": gain, "scale": 1.0}
        return jax.lax.cond(runs, lambda: f(model, x, steps)[0], lambda: x)

    assert_same(sometimes, (None, 0), GAINS[0], STARTS)
    assert len(callees) == 1


def test_a_result_that_only_passes_an_argument_on_needs_no_call(callees):
    def passed_on(f, gain, x):
        return f({"gain": gain, "scale": x[0]}, x, jnp.int32(3))[3]

    found = jax.jit(kernel(lambda *x: passed_on(shared, *x)))(GAINS[0], STARTS[0])
    np.testing.assert_array_equal(found, STARTS[0])
    assert not callees


def lookup(model, table, index):
    total = jnp.nansum(jnp.stack([*model, table[index]]))
    return jax.lax.fori_loop(0, index, lambda k, y: y.at[k].add(total), table)


shared_lookup = api.shared_kernel(lookup)


@pytest.mark.parametrize("model", [(), (np.nan, 2.0)], ids=["nothing", "constants"])
def test_a_callee_without_invariant_buffers_ignores_what_other_lanes_leave_unread(model, callees):
    def sometimes(f, table, x):
        runs, args = x[0] > 2, (jnp.tile(table, 3), (3 * x[1]).astype(jnp.int32))
        args = jax.lax.cond(runs, lambda: args, lambda: api.unread(args))
        return jax.lax.cond(runs, lambda: f(model, *args), lambda: jnp.zeros(18))

    found = jax.vmap(kernel(lambda *x: sometimes(shared_lookup, *x)))(GAINS, STARTS)
    np.testing.assert_allclose(found, jax.vmap(lambda *x: sometimes(lookup, *x))(GAINS, STARTS))
    assert len(callees) == 1


def test_a_callee_whose_arguments_are_all_constant(callees):
    waves = api.shared_kernel(jnp.sin)
    np.testing.assert_allclose(kernel(lambda x: x * waves(GAINS[0]))(2.0), 2 * np.sin(GAINS[0]))
