"""A compile survives interrupts, other threads, the end of Python and a cache that has changed."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kinegrad.compiler import api, cache, kernel
from kinegrad.compiler.cpu import builds, codegen, machine, native
from kinegrad.compiler.executables import stored_jit
from kinegrad.errors import KinegradWarning

X = np.array([0.2, -0.4, 0.9])


def scaled_sine(gain, x):
    return gain * jnp.sin(x)


shared = api.shared_kernel(scaled_sine)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    kernel(jnp.sin)(X)  # which runs the self-check
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))


def forget_builds(monkeypatch):
    """Leave only the disk to find kernels in, as in a new process."""
    runtime = cache.name("runtime", machine.host())
    monkeypatch.setattr(builds, "_builds", {runtime: builds._builds[runtime]})
    monkeypatch.setattr(native, "_registered", set())


def test_a_call_works_after_an_interrupt_while_it_waited_for_llvm(monkeypatch):
    def interrupt(build):
        raise KeyboardInterrupt

    f = stored_jit(lambda x: kernel(lambda y: 1.25 * jnp.cos(y))(x))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "register", interrupt)
        f(X)
    np.testing.assert_allclose(f(X), 1.25 * np.cos(X))


def test_a_thread_that_outlives_the_main_one_can_compile(monkeypatch):
    (pool := ThreadPoolExecutor()).shutdown()  # as Python does once the main thread has ended
    monkeypatch.setattr(builds, "_pool", lambda: pool)
    np.testing.assert_allclose(kernel(lambda x: 2.25 * x)(X), 2.25 * X)


def test_threads_compile_callers_of_one_callee_at_once(monkeypatch):
    barrier, generate = Barrier(4, timeout=60), codegen._generate_callee
    monkeypatch.setattr(codegen, "_generate_callee", lambda *x: (barrier.wait(), generate(*x)))

    def run(shift):
        return stored_jit(kernel(lambda x: shared(3.25, x) + shift))(X)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(run, [1, 1, 2, 3]))
    np.testing.assert_allclose(found, 3.25 * np.sin(X) + np.c_[[1, 1, 2, 3]])


@pytest.mark.parametrize("jit", [jax.jit, stored_jit])
def test_stored_code_that_calls_a_missing_function_falls_back_to_xla(jit, monkeypatch):
    gain, lookup = 4.25 if jit is jax.jit else 5.25, machine._library_address
    jit(kernel(lambda x: gain * jnp.cbrt(x)))(X)
    forget_builds(monkeypatch)
    monkeypatch.setattr(machine, "_library_address", lambda x: None if x == "cbrt" else lookup(x))
    with pytest.warns(KinegradWarning, match="no function 'cbrt'"):
        found = jit(kernel(lambda x: gain * jnp.cbrt(x)))(X)
    np.testing.assert_allclose(found, gain * np.cbrt(X))


@pytest.mark.parametrize("change", ["evicted", "larger"])
def test_a_stored_caller_needs_the_callee_that_it_was_made_for(change, monkeypatch):
    before, gain = set(native._registered), 6.25 + len(change)
    kernel(lambda x: shared(gain, x))(X)
    (name,) = native._registered - before
    caller = builds._builds[name.removeprefix("kinegrad_")]
    forget_builds(monkeypatch)
    assert builds.find(caller.entry, caller.target)

    forget_builds(monkeypatch)
    callee = caller.callees[0].entry
    if change == "evicted":
        cache.remove(callee)
    else:  # another process has made it anew, and it would overrun the caller's frame
        callees, files, scratch_bytes, cost = pickle.loads(cache.read(callee))
        cache.write(callee, pickle.dumps((callees, files, scratch_bytes + 64, cost)))
    assert not native.restore(name)


def test_every_object_file_counts_towards_the_limit_of_a_process(monkeypatch):
    monkeypatch.setattr(native, "MAX_LOADED", machine.loaded_count() + 2)
    before = set(native._registered)
    kernel(lambda x: shared(8.25, x))(X)
    with pytest.warns(KinegradWarning, match="object files already"):
        np.testing.assert_allclose(kernel(lambda x: 9.25 * x)(X), 9.25 * X)
    (name,) = native._registered - before
    assert native.restore(name)
    forget_builds(monkeypatch)
    assert not native.restore(name)
