"""Code for older x86-64 processors than this one."""

import platform

import jax
import llvmlite.binding as llvm
import mujoco
import numpy as np
import pytest
from compiler.random_programs import random_program, random_rows
from oracle import exact, named_model, stepped

import kinegrad as kg
from kinegrad.compiler import kernel
from kinegrad.compiler.cpu import machine

OLDER = {"avx2": "+avx2,+fma", "avx2 without fma": "+avx2", "sse2": "+sse2"}


def falling():
    """A hopper's data at eleven times, some in contact."""
    m = exact(named_model("hopper", contact=True))
    d = mujoco.MjData(m)
    d.ctrl = 0.3 * m.actuator_ctrlrange[:, 1]
    return m, [stepped(m, d, 30 * k) for k in range(11)]


def step_all(m, data):
    sys = kg.load(m)
    states = jax.tree.map(lambda *x: np.stack(x), *(kg.State.from_mujoco(sys, d) for d in data))
    return jax.vmap(kg.step, (None, 0))(sys, states)


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    jax.clear_caches()
    yield monkeypatch
    jax.clear_caches()


@pytest.mark.parametrize("name", OLDER)
@pytest.mark.slow_after(1)
def test_narrower_code_gives_the_same_answers(name, fresh):
    host, assemble, seen = machine.host(), machine.assemble, []
    if platform.machine() != "x86_64" or not {*OLDER[name].split(",")} <= {
        *host.features.split(",")
    }:
        pytest.skip("this processor cannot run it")
    older = host._replace(cpu="x86-64", features=OLDER[name])
    fresh.setattr(machine, "host", lambda: older)
    fresh.setattr(machine, "assemble", lambda *args: seen.append(args) or assemble(*args))

    for seed, (dtype, tolerance) in enumerate([(np.float64, 1e-11), (np.float32, 2e-4)] * 2):
        program = random_program(rng := np.random.default_rng(seed))
        rows = random_rows(rng, 19, dtype), random_rows(rng, 19, dtype)
        found, expected = (jax.jit(jax.vmap(f))(*rows) for f in (kernel(program), program))
        np.testing.assert_allclose(found, expected, tolerance, tolerance)
    m, data = falling()
    assert any(d.ncon for d in data)
    np.testing.assert_allclose(step_all(m, data).qvel, [stepped(m, d).qvel for d in data], 0, 1e-8)

    text, target = max(seen, key=lambda module: module[0].count("fmul"))
    listing = machine._target_machine(target).emit_assembly(llvm.parse_assembly(text))
    assert ("%zmm" in listing, "%ymm" in listing) == (False, name != "sse2")
    assert ("vfmadd" in listing) == ("+fma" in OLDER[name])
