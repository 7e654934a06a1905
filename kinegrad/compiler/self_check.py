"""Find out whether native kernels work on this machine, without risking the process."""

from __future__ import annotations

import functools
import os
import platform
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kinegrad.compiler import cache
from kinegrad.compiler.cpu import machine, native
from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.frontend.tracing import outside_any_trace, spec_of
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.programs.driver import compile_program
from kinegrad.errors import KinegradWarning

# Positions in XLA_FFI_Api of the functions that runtime.ll calls.
_API_SLOTS = {
    "XLA_FFI_Error_Create": 0,
    "XLA_FFI_Error_Destroy": 2,
    "XLA_FFI_ThreadPool_Schedule": 11,
    "XLA_FFI_ThreadPool_NumThreads": 12,
}
_TESTED_TRIPLE = r"x86_64-\w+-linux-gnu"
_TIMEOUT_SECONDS = 120
# With -c, and unlike `multiprocessing`, the child never imports the user's main module.
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import child; child()"
# The child must claim no GPU and start no child of its own. The last line that it prints must be
# its error, and not JAX's note on filtered tracebacks.
_CHILD_SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "KINEGRAD_BACKEND": "xla",
    "JAX_TRACEBACK_FILTERING": "off",
}
_STARTED, _PASSED = "kinegrad: self-check started", "kinegrad: self-check passed"
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")


@functools.cache
def failure() -> str | None:
    """Why the self-check fails, or None if it passes."""
    try:
        _check_header()
        if not re.fullmatch(_TESTED_TRIPLE, machine.host().triple):
            _check_in_child()
        _check_small_kernel()
    except Exception as error:  # whatever went wrong, XLA can still run the function
        reason = f"the native self-check failed: {error}"
        warnings.warn(f"All kernels run on XLA, because {reason}", KinegradWarning, stacklevel=2)
        return reason
    return None


def forget() -> None:
    """Discard the stored verdict, so that the next check runs again."""
    cache.remove(_verdict_entry())
    failure.cache_clear()


def child() -> None:
    """The entry point of the child process."""
    print(_STARTED, flush=True)
    _check_small_kernel()
    for dtype in (np.float32, np.float64):
        _check_large_kernel(dtype)
    _check_program()
    print(_PASSED, flush=True)


def _verdict_entry() -> str:
    system = platform.system(), platform.release(), platform.version()
    return cache.name("self-check", machine.host(), system, sys.executable, sys.version)


def _check_in_child() -> None:
    """A fault in LLVM or in its code kills the process, so another process goes first."""
    # In a frozen or embedding application, `sys.executable` would start that application again.
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        if os.environ.get("KINEGRAD_BACKEND", "").lower() == "native":
            return
        raise RuntimeError(
            "this platform is untested, and there is no Python program to try it in. "
            "Set KINEGRAD_BACKEND=native to try it in this process"
        )
    verdict = cache.read(_verdict_entry())
    if verdict is None:
        verdict = _run_child().encode()
        cache.write(_verdict_entry(), verdict)
    if verdict:
        raise RuntimeError(f"{verdict.decode()}. `kinegrad doctor` tries again")


def _run_child() -> str:
    """Describe the child's fault, or return "" if it passed. Raises if a retry might differ."""
    try:
        process = subprocess.run(
            [sys.executable, "-c", _CHILD, *map(str, sys.path)],
            env=os.environ | _CHILD_SETTINGS,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"a child process did not finish it in {_TIMEOUT_SECONDS} s") from None
    if process.returncode == 0 and _PASSED in process.stdout:
        return ""
    signals = {-number: number.name for number in signal.Signals}
    ending = signals.get(process.returncode, f"status {process.returncode}")
    last_line = process.stderr.strip().rpartition("\n")[2]
    fault = f"a child process ended with {ending}" + (f" ({last_line})" if last_line else "")
    killed = process.returncode < 0 and ending not in _FAULTS  # by Ctrl-C, or for lack of memory
    if killed or _STARTED not in process.stdout:
        raise RuntimeError(fault)
    return fault


def _check_header() -> None:
    """Compare the offsets that runtime.ll assumes with jaxlib's own header."""
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text("utf-8")
    slots = re.findall(r"^\s+_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", header, re.MULTILINE)
    changed = [name for name, slot in _API_SLOTS.items() if slots[slot : slot + 1] != [name]]
    expected = {
        "CallFrame": ["api", "ctx", "stage", "args", "rets"],
        "Args": ["size", "types", "args"],
        "Rets": ["size", "types", "rets"],
        "Buffer": ["dtype", "data", "rank", "dims"],
    }
    for struct, fields in expected.items():
        body = header.partition(f"struct XLA_FFI_{struct} {{")[2].partition("};")[0]
        if re.findall(r"(\w+);", re.sub("//.*", "", body))[2 : 2 + len(fields)] != fields:
            changed.append(struct)
    if changed:
        raise RuntimeError(f"XLA's foreign function interface has changed: {', '.join(changed)}")


def _run_natively(fn: Any, rows: Any, shared: Any) -> Any:
    """`fn(row, shared)` for each of `rows`."""
    with outside_any_trace(), jax.disable_jit(False):
        specs = [spec_of(x) for x in (rows[0], shared)]
        row = RowFunction(lambda: (jax.make_jaxpr(fn)(*specs), None), specs)
        run = jax.jit(lambda *args: native.call(args, row, (len(rows),), ((True,), (False,))))
        return run(*jax.device_put((rows, shared), jax.local_devices(backend="cpu")[0]))[0]


def _check_small_kernel() -> None:
    x, gain = np.arange(15, dtype=np.float32).reshape(5, 3), np.array([2, -3, 5], np.float32)
    actual = _run_natively(lambda a, b: a * b + b[::-1], x, gain)
    if not np.array_equal(actual, x * gain + gain[::-1]):
        raise RuntimeError("a small kernel gave the wrong answer")


def _check_large_kernel(dtype: type[np.floating[Any]]) -> None:
    """Uses threads, the C library, a table, a loop, a dense product and a Cholesky factor."""
    rng, size = np.random.default_rng(0), 40
    rows, shared, table = (rng.normal(size=(n, size)).astype(dtype) for n in (203, size, 3))

    def fn(x: Any, a: Any) -> Any:
        x = jax.lax.scan(lambda y, t: (jnp.sin(y + t) + jnp.tanh(y), None), x, table)[0]
        matrix = (a * jnp.exp(x / 4)) @ a.T + size * jnp.eye(size, dtype=dtype)
        return jnp.linalg.cholesky(matrix)[-1]

    with jax.enable_x64(True):
        expected = jax.jit(jax.vmap(fn, (0, None)))(rows, shared)
        for count in (1, len(rows)):
            actual = _run_natively(fn, rows[:count], shared)
            tolerance = 1000 * np.finfo(dtype).eps
            if not np.allclose(actual, np.asarray(expected)[:count], tolerance, tolerance):
                raise RuntimeError("a large kernel gave the wrong answer")


def _check_program() -> None:
    """Uses a loop, a table, vector routines and a kernel, which `cumsum` becomes."""

    def fn(x: Any) -> Any:
        return jax.lax.fori_loop(
            0, 3, lambda _, y: jnp.cumsum(y[::-1]) - y.max(), x + jnp.arange(9)
        )

    x = np.arange(9, dtype=np.float32)
    program = compile_program(to_program(jax.make_jaxpr(fn)(x)), [spec_of(x)], [spec_of(x)])
    if not np.array_equal(program(x)[0], fn(x)):
        raise RuntimeError("a program gave the wrong answer")
