import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kinegrad.compiler import cache, executables, kernel
from kinegrad.compiler.api import library_kernel
from kinegrad.compiler.cpu import builds, machine, native
from kinegrad.compiler.executables import stored_jit, with_head_start
from kinegrad.compiler.programs.codegen import ProgramGenerator
from kinegrad.errors import KinegradWarning

X = np.array([0.2, -0.4, 0.9])


@pytest.fixture(params=["program", "xla"])
def compiles(request, tmp_path, monkeypatch):
    """The calls that are compiled: as programs, or by XLA as if they could not be programs."""
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    kernel(jnp.cos)(X)  # which loads the runtime
    runtime = cache.name("runtime", machine.host())
    monkeypatch.setattr(builds, "_builds", {runtime: builds._builds[runtime]})
    seen, by_xla, finish = [], executables._compile, ProgramGenerator.finish
    monkeypatch.setattr(executables, "_compile", lambda x: seen.append(x) or by_xla(x))
    monkeypatch.setattr(ProgramGenerator, "finish", lambda *x: seen.append(x) or finish(*x))
    if request.param == "xla":
        monkeypatch.setattr(executables, "_as_program", lambda *_: None)
    return seen


on_xla = pytest.mark.parametrize("compiles", ["xla"], indirect=True)


def build(gain):
    return stored_jit(lambda x, *, power: {"y": gain * kernel(jnp.sin)(x) ** power})


def test_an_equal_function_is_loaded_and_a_different_one_is_not(compiles):
    for gain, power, count in [(2, 2, 1), (2, 2, 1), (3, 2, 2), (3, 3, 3), (2, 2, 3)]:
        np.testing.assert_allclose(build(gain)(X, power=power)["y"], gain * np.sin(X) ** power)
        assert len(compiles) == count


def test_functions_that_read_different_arguments_are_kept_apart(compiles):
    for k, other in [(0, X + 1), (1, X + 1), (0, np.ones(5))]:
        found = stored_jit(lambda *args, k=k: 2 * args[k])(X, other)
        np.testing.assert_array_equal(found, 2 * (X, other)[k])


@pytest.mark.parametrize(
    "make",
    [np.asarray, jnp.asarray, lambda x: jax.vmap(jax.random.key)(x.astype(int))],
    ids=["numpy", "jax", "keys"],
)
def test_functions_that_differ_deep_in_a_large_constant_are_kept_apart(make, compiles):
    def read(table, k):
        return table[k] if table.dtype == float else jax.random.uniform(table[k])

    for value, count in [(1, 1), (2, 2), (1, 2)]:
        table = make(np.where(np.arange(5000) == 2500, value, 0.0))
        found = stored_jit(lambda k, table=table: read(jnp.asarray(table), k))(2500)
        assert found == read(table, 2500)
        assert len(compiles) == count


def test_an_array_that_is_edited_between_two_compiles_does_not_reach_another_function():
    def sharing_a_trace(gains):
        scale = jax.jit(lambda x: gains * x)
        return stored_jit(lambda x: scale(x) + 1), stored_jit(lambda x: scale(x) + 2)

    first, second = sharing_a_trace(gains := 3 * X)
    first(X)
    gains[:] = 7
    second(X)
    np.testing.assert_allclose(sharing_a_trace(3 * X)[1](X), 3 * X**2 + 2)


def test_a_function_may_have_only_empty_results():
    assert stored_jit(lambda x: x[:0])(X).shape == (0,)


@on_xla
def test_a_damaged_executable_costs_a_recompile(compiles, tmp_path):
    build(2)(X, power=1)
    for path in tmp_path.iterdir():
        executables.cache.write(path.stem, b"not an executable")
    np.testing.assert_allclose(build(2)(X, power=1)["y"], 2 * np.sin(X))
    assert len(compiles) == 2


def test_it_follows_types_settings_and_transformations():
    f = stored_jit(lambda x, y: x * y)
    narrow = X.astype(np.float32)
    assert f(narrow, 2.0).dtype == np.float32
    assert f(narrow, np.float64(2)).dtype == np.float64
    assert f(X, X).dtype == np.float64
    with jax.enable_x64(False):
        assert f(X, X).dtype == np.float32
    assert jax.grad(f)(2.0, 3.0) == 3
    assert jax.grad(lambda y: stored_jit(lambda x: x * y)(2.0))(3.0) == 2
    elsewhere = jax.device_put(X, jax.devices()[-1])
    assert f(elsewhere, X).device == elsewhere.device


def test_functions_that_differ_only_in_a_callback_are_kept_apart(compiles):
    for fn in (np.sin, np.cos):
        call = stored_jit(lambda x, fn=fn: jax.pure_callback(fn, x, x))
        np.testing.assert_allclose(call(X), fn(X), rtol=1e-6)


def test_a_side_effect_is_kept(capfd):
    fn = stored_jit(lambda x: (jax.debug.print("saw {}", x), 2 * x)[1])
    assert fn(3.0) == 6
    jax.effects_barrier()
    assert "saw 3" in capfd.readouterr().out


def test_threads_run_one_program_at_once():
    def orbit(x):
        return jax.lax.fori_loop(0, 50, lambda _, y: jnp.sin(y) + x, x)

    def relax(step, x):
        return jax.lax.fori_loop(0, 30, lambda _, y: jnp.roll(step(y), 1) - y.mean(), x) / 30

    starts = np.random.default_rng(0).uniform(0.1, 1, (6, 1001))
    run = stored_jit(lambda x: relax(lambda y: jax.vmap(kernel(orbit))(y / 4), x))
    expected = [jax.jit(lambda x: relax(lambda y: orbit(y / 4), x))(x) for x in starts]
    with ThreadPoolExecutor(6) as pool:
        for _ in range(3):
            found = list(pool.map(lambda x: np.asarray(run(x)), starts))
            np.testing.assert_allclose(found, expected, atol=1e-9)


def test_a_kernel_is_made_after_an_interrupt(compiles):
    errors = [KeyboardInterrupt]

    @library_kernel
    def interrupted(x):
        if errors:
            raise errors.pop()
        return jnp.cos(x)

    fn, interval = stored_jit(lambda x: interrupted(x) + 1), sys.getswitchinterval()
    with pytest.raises(KeyboardInterrupt):
        fn(X)
    np.testing.assert_allclose(fn(X), np.cos(X) + 1)
    assert sys.getswitchinterval() == interval


def test_a_kernel_that_cannot_be_compiled_is_tried_once_and_runs_on_xla(compiles, monkeypatch):
    without_rule, tries, source = kernel(lambda x: jax.lax.lgamma(x + 1)), [], native.source
    monkeypatch.setattr(native, "source", lambda *args: tries.append(args) or source(*args))
    with pytest.warns(KinegradWarning, match="no rule for the primitive 'lgamma'"):
        found = stored_jit(lambda x: -with_head_start(lambda: without_rule(x)))(X)
    np.testing.assert_allclose(found, -jax.lax.lgamma(X + 1))
    assert len(tries) == 1


@on_xla
def test_a_kernel_is_not_passed_the_arguments_that_no_result_reads(compiles):
    both = jax.jit(lambda unread, x: (unread + 1, 3 * x))
    fn = stored_jit(lambda unread, x: kernel(lambda *args: both(*args)[1])(jnp.tanh(unread), x))
    np.testing.assert_allclose(fn(np.ones((400, 400)), X), 3 * X)
    assert "custom_call" in (text := compiles[0].as_text())
    assert not [line for line in text.splitlines() if "custom_call" in line and "400x400" in line]
