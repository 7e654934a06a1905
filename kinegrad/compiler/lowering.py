"""Choose between native code and XLA for a kernel, and say when XLA is not by choice."""

from __future__ import annotations

import functools
import os
import re
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kinegrad.compiler import jax_internals, native
from kinegrad.compiler.grid import Axes, Grid
from kinegrad.compiler.program import NotCompilableError
from kinegrad.compiler.rows import Row
from kinegrad.errors import ArgumentError, KinegradWarning

# Places in XLA_FFI_Api of the functions that runtime.ll calls.
_API_SLOTS = {
    "XLA_FFI_Error_Create": 0,
    "XLA_FFI_Error_Destroy": 2,
    "XLA_FFI_ThreadPool_Schedule": 11,
    "XLA_FFI_ThreadPool_NumThreads": 12,
}
_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def backend() -> str:
    """What runs kernels on a CPU: "native", or "xla" if that is forced or the self-check fails."""
    return "xla" if why_not_native() else "native"


def why_not_native() -> str | None:
    chosen = os.environ.get("KINEGRAD_BACKEND", "").lower() or "native"
    if chosen not in ("native", "xla"):
        raise ArgumentError(f"KINEGRAD_BACKEND is '{chosen}'. Choose from: native, xla.")
    return "KINEGRAD_BACKEND is xla" if chosen == "xla" else _self_check()


def on_xla(args: Sequence[Any], *, row: Row, grid: Grid, axes: Axes) -> list[Any]:
    fn: Any = row
    for k in reversed(range(len(grid))):
        fn = jax.vmap(fn, tuple(0 if has[k] else None for has in axes), axis_size=grid[k])
    return list(fn(*args))


def on_cpu(args: Sequence[Any], *, row: Row, grid: Grid, axes: Axes) -> list[Any]:
    if backend() == "native":
        try:
            return native.call(args, row, grid, axes)
        except NotCompilableError as reason:
            warn_once(row, str(reason))
    return on_xla(args, row=row, grid=grid, axes=axes)


def warn_once(row: Row, reason: str) -> None:
    """One warning for a function and all its derivatives."""
    said = _warned.setdefault(row.origin, set())
    if reason not in said:
        said.add(reason)
        message = f"'{row.name}' runs on XLA, which may be slower, because {reason}."
        warnings.warn(message, KinegradWarning, stacklevel=2)


@functools.cache
def _self_check() -> str | None:
    """Why it fails, if it does."""
    try:
        _check_header()
        _check_kernel()
    except Exception as error:  # whatever went wrong, XLA can still run the function
        reason = f"the native self-check failed: {error}"
        warnings.warn(f"All kernels run on XLA, because {reason}", KinegradWarning, stacklevel=2)
        return reason
    return None


def _check_header() -> None:
    """Compare the offsets that runtime.ll assumes with jaxlib's own header."""
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    slots = re.findall(r"^\s+_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", header, re.MULTILINE)
    moved = [name for name, slot in _API_SLOTS.items() if slots[slot : slot + 1] != [name]]
    expected = {
        "CallFrame": ["api", "ctx", "stage", "args", "rets"],
        "Args": ["size", "types", "args"],
        "Rets": ["size", "types", "rets"],
        "Buffer": ["dtype", "data", "rank", "dims"],
    }
    for struct, fields in expected.items():
        body = header.partition(f"struct XLA_FFI_{struct} {{")[2].partition("};")[0]
        if re.findall(r"(\w+);", re.sub("//.*", "", body))[2 : 2 + len(fields)] != fields:
            moved.append(struct)
    if moved:
        raise RuntimeError(f"XLA's foreign function interface has changed: {', '.join(moved)}")


def _check_kernel() -> None:
    x, gain = np.arange(15, dtype=np.float32).reshape(5, 3), np.array([2, -3, 5], np.float32)
    specs = [jax_internals.spec_of(gain)] * 2
    with jax_internals.outside_any_trace(), jax.disable_jit(False):
        row = Row(lambda: (jax.make_jaxpr(lambda a, b: a * b + b[::-1])(*specs), None), specs)
        run = jax.jit(lambda *args: native.call(args, row, (5,), ((True,), (False,))))
        (found,) = run(*jax.device_put((x, gain), jax.local_devices(backend="cpu")[0]))
    if not np.array_equal(found, x * gain + gain[::-1]):
        raise RuntimeError("a small kernel gave the wrong answer")
