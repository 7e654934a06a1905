"""Threads, the disk cache and the fall back to XLA."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kinegrad.compiler import backend, cache, kernel, self_check
from kinegrad.compiler.cpu import machine, native
from kinegrad.errors import ArgumentError, KinegradWarning

X = np.array([0.2, -0.4, 0.9])


def runs_natively(fn, *args):
    return "kinegrad_" in jax.jit(fn).lower(*args).as_text()


def test_the_native_path_is_the_default_and_xla_can_be_forced(use_xla, monkeypatch):
    f = kernel(jnp.sin)
    assert backend() == "native"
    assert runs_natively(f, X)
    use_xla()
    assert not runs_natively(f, X)
    np.testing.assert_allclose(jax.vmap(f)(X), np.sin(X))
    monkeypatch.setenv("KINEGRAD_BACKEND", "llvm")
    with pytest.raises(ArgumentError, match="native, xla"):
        backend()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: jax.scipy.special.gammaln(x + 2).sum(), "lgamma"),
        (lambda x: jnp.abs(jnp.fft.fft(x)).sum(), "complex|fft"),
        (lambda x: jnp.sum(x * jax.random.normal(jax.random.key(0), (3,))), "random|key"),
        (lambda x: (jax.debug.callback(lambda: None), x.sum())[1], "side effects"),
        (lambda x: jnp.sum(jnp.outer(jnp.tile(x, 60), jnp.tile(x, 60)) @ WEIGHTS), "suits XLA"),
        (lambda x: jnp.linalg.cholesky(np.eye(129) + x @ x).sum(), "factors a dense"),
    ],
)
def test_what_cannot_be_compiled_runs_on_xla_with_one_warning(fn, reason):
    f = kernel(fn)
    with pytest.warns(KinegradWarning, match=reason) as caught:
        found = f(X), jax.vmap(f)(np.stack([X, X]))[1]
    assert len(caught) == 1
    np.testing.assert_allclose(found, [fn(X)] * 2)
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(jax.grad(f)(X), jax.grad(fn)(X))


WEIGHTS = np.random.default_rng(0).normal(size=(180, 180))


def test_a_failed_self_check_sends_everything_to_xla(monkeypatch):
    monkeypatch.setitem(self_check._API_SLOTS, "XLA_FFI_ThreadPool_Schedule", 3)
    self_check.failure.cache_clear()
    try:
        with pytest.warns(KinegradWarning, match="self-check.*ThreadPool_Schedule"):
            assert not runs_natively(kernel(jnp.cos), X)
    finally:
        self_check.failure.cache_clear()


def test_kernels_beyond_the_limit_of_a_process_run_on_xla(monkeypatch):
    assert runs_natively(kernel(jnp.sin), X)
    monkeypatch.setattr(native, "MAX_LOADED", machine.loaded_count() + 1)
    assert runs_natively(kernel(lambda x: 5.5 * x), X)
    with pytest.warns(KinegradWarning, match="object files already"):
        np.testing.assert_allclose(kernel(lambda x: 6.6 * x)(X), 6.6 * X)
    assert runs_natively(kernel(jnp.sin), X)


def test_large_batches_from_several_python_threads():
    def orbit(x):
        return jax.lax.fori_loop(0, 200, lambda _, y: jnp.sin(y) + x, x)

    starts = np.random.default_rng(0).uniform(0.1, 1, (8, 3001))
    run, expected = jax.jit(jax.vmap(kernel(orbit))), jax.jit(orbit)(starts)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            found = list(pool.map(lambda x: np.asarray(run(x)), starts))
            np.testing.assert_allclose(found, expected, rtol=1e-10)


SCRIPT = """
import jax, jax.numpy as jnp
from kinegrad.compiler import api
from kinegrad.compiler.cpu import machine

counts, assemble = {"traced": 0, "assembled": 0}, machine.assemble

def counted(*args):
    counts["assembled"] += 1
    return assemble(*args)

def cube(x):
    counts["traced"] += 1
    return {"y": x**3}

machine.assemble, compiled = counted, api.library_kernel(cube)
print(jax.grad(lambda x: compiled(x)["y"])(2.0), counts["traced"], min(counts["assembled"], 1))
"""


def run_in_new_process(folder):
    env = {**os.environ, "KINEGRAD_CACHE_DIR": str(folder)}
    command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def test_a_warm_cache_skips_tracing_and_a_damaged_one_costs_a_recompile(tmp_path):
    assert run_in_new_process(tmp_path) == "12.0 1 1\n"
    assert run_in_new_process(tmp_path) == "12.0 0 0\n"
    for k, path in enumerate(sorted(tmp_path.iterdir())):
        data = path.read_bytes()
        path.write_bytes([data[: len(data) // 2], b"", data[:-9] + bytes(range(9))][k % 3])
    assert run_in_new_process(tmp_path) == "12.0 1 1\n"
    assert run_in_new_process(tmp_path) == "12.0 0 0\n"


def test_a_cache_that_cannot_be_written_costs_a_recompile(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert run_in_new_process(tmp_path / "file" / "cache") == "12.0 1 1\n"


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    cache.write("entry", b"code")
    assert cache.read("entry") == b"code"
    tmp_path.chmod(0o777)
    assert cache.read("entry") is None


def test_the_oldest_entries_go_when_the_cache_is_full(tmp_path, monkeypatch):
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 250)
    for age, name in enumerate(["a" * 40, "b" * 40, "c" * 40, "not-ours"]):
        (tmp_path / f"{name}.bin").write_bytes(bytes(100))
        os.utime(tmp_path / f"{name}.bin", (0, 1000 - age))
    cache.write("d" * 40, b"")
    assert sorted(path.name[0] for path in tmp_path.iterdir()) == ["a", "b", "d", "n"]
    for k in range(100):  # one long process is held to the limit too
        cache.write(f"{k:040d}", bytes(20))
    assert sum(info.st_size for info, _ in cache.entries()) <= 250 + 32
