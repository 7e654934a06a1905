"""A fault of the platform ends on XLA with a warning."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from compiler.cpu.test_runtime import X, runs_natively
from scipy.special import erfc

from kinegrad.cli import main
from kinegrad.compiler import backend, kernel, self_check
from kinegrad.compiler.cpu import machine
from kinegrad.compiler.executables import stored_jit
from kinegrad.errors import KinegradWarning

STARTS = f"print({self_check._STARTED!r}, flush=True); "
PASSES = f"{STARTS}print({self_check._PASSED!r})"
ABORTS = f"{STARTS}os.write(2, b'LLVM ERROR: out of range'); os.abort()"


@pytest.fixture
def untested(monkeypatch, tmp_path):
    """Gives a function that starts afresh with this code for a child, and counts the children."""
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KINEGRAD_BACKEND", raising=False)
    monkeypatch.setattr(self_check, "_TESTED_TRIPLE", "none")
    children, run = [], subprocess.run

    def counted(command, **options):
        children.append(command)
        return run(command, **options)

    def restart(code):
        no_core = "import os, resource, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
        monkeypatch.setattr(self_check, "_CHILD", no_core + code)
        self_check.failure.cache_clear()
        return children

    monkeypatch.setattr(subprocess, "run", counted)
    yield restart
    self_check.failure.cache_clear()
    jax.clear_caches()


def check_falls_back(reason):
    f = kernel(lambda x: 3 * x)
    with pytest.warns(KinegradWarning, match=reason) as caught:
        assert not runs_natively(f, X)
        np.testing.assert_allclose(f(X), 3 * X)
    assert len(caught) == 1


def test_a_function_that_the_c_library_lacks_sends_that_kernel_to_xla(monkeypatch):
    find = machine._library_address
    monkeypatch.setattr(machine, "_library_address", lambda f: find(f.replace("erfc", "absent")))
    with pytest.warns(KinegradWarning, match="C library has no function 'erfc'"):
        found = kernel(lambda x: 1.25 * jax.lax.erfc(x))(X)
    np.testing.assert_allclose(found, 1.25 * erfc(X))
    assert runs_natively(kernel(jax.lax.erf), X)


def test_without_llvm_a_stored_function_runs_on_xla(untested, monkeypatch):
    def broken():
        raise OSError("could not load libllvmlite")

    monkeypatch.setattr(machine, "host", broken)
    untested(PASSES)
    with pytest.warns(KinegradWarning, match="libllvmlite"):
        found = stored_jit(kernel(lambda x: 7 * x))(X)
    np.testing.assert_allclose(found, 7 * X)


def test_an_abort_in_the_child_is_remembered_until_the_doctor_tries_again(untested):
    for code in (ABORTS, PASSES):
        children = untested(code)
        check_falls_back(r"SIGABRT \(LLVM ERROR: out of range\).*doctor")
    assert len(children) == 1
    assert (main(["doctor"]), backend(), len(children)) == (0, "native", 2)


def test_a_pass_is_remembered_for_this_system_and_processor_only(untested, monkeypatch):
    for code in (PASSES, ABORTS):
        children = untested(code)
        assert (backend(), len(children)) == ("native", 1)
    host = machine.host()
    changes = (self_check.platform, "release", "99"), (machine, "host", host._replace(cpu="other"))
    for module, name, value in changes:
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda value=value: value)
            untested(ABORTS)
            check_falls_back("SIGABRT")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (f"{STARTS}time.sleep(600)", "did not finish"),
        (f"{STARTS}os.kill(os.getpid(), 9)", "SIGKILL"),
        ("import no_such_module", "No module named"),
        ("pass", "status 0"),
    ],
)
def test_a_child_that_gave_no_verdict_is_tried_again(code, reason, untested, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(self_check, "_TIMEOUT_SECONDS", 0.2 if "sleep" in code else 600)
        untested(code)
        check_falls_back(reason)
    untested(PASSES)
    assert backend() == "native"


def test_without_a_cache_each_process_has_one_child(untested, tmp_path):
    (tmp_path / "cache").touch()
    for count in (1, 2):
        children = untested(PASSES)
        assert (backend(), backend(), len(children)) == ("native", "native", count)


@pytest.mark.parametrize(
    ("name", "value"), [("frozen", True), ("executable", "/opt/robot"), ("executable", None)]
)
def test_an_application_is_never_started_again(name, value, untested, monkeypatch):
    monkeypatch.setattr(sys, name, value, raising=False)
    untested(PASSES)
    check_falls_back("KINEGRAD_BACKEND=native")
    monkeypatch.setenv("KINEGRAD_BACKEND", "native")
    children = untested(PASSES)
    assert (backend(), children) == ("native", [])


SCRIPT = """
import pathlib, sys, jax
from kinegrad.compiler import backend, kernel
from kinegrad.compiler import self_check
from kinegrad.compiler.cpu import machine

with pathlib.Path(__file__).with_name("runs").open("a") as file:
    file.write("once")
self_check._TESTED_TRIPLE = {tested!r}
exec({fault!r})
self_check._CHILD = {fault!r} + "\\n" + self_check._CHILD
print(jax.jit(kernel(lambda x: x * x))(3.0), backend())
"""
PRELUDE = "import ctypes, resource; from kinegrad.compiler.cpu import machine; "
PRELUDE += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); "
FAULTS = {
    "none": ("none", "", ""),
    "a crash in linked code": ("none", "machine._library_address = lambda _: 8", "SIGSEGV"),
    "no malloc": (".*", "machine._library_address = lambda _: None", "C library has no function"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_script_survives_a_real_fault_and_runs_once(name, tmp_path):
    tested, fault, reason = FAULTS[name]
    (script := tmp_path / "script.py").write_text(
        SCRIPT.format(tested=tested, fault=PRELUDE + fault)
    )
    env = os.environ | {"KINEGRAD_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.stdout == f"9.0 {'xla' if reason else 'native'}\n", done.stderr
    assert reason in done.stderr and done.stderr.count("KinegradWarning:") == bool(reason)
    assert (tmp_path / "runs").read_text() == "once"
