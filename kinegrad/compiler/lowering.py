"""Lower a kernel to native code or to XLA, and warn when it falls back to XLA."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from kinegrad.compiler import self_check
from kinegrad.compiler.cpu import native
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.if_conversion import if_converted
from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.frontend.tracing import parallel_loops
from kinegrad.compiler.ir.grid import Axes, Grid
from kinegrad.errors import ArgumentError, KinegradWarning

_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
_fallbacks = 0


def backend() -> str:
    """What runs kernels on a CPU: "native", or "xla" if that is forced or the self-check fails."""
    return "xla" if why_not_native() else "native"


def why_not_native() -> str | None:
    requested = os.environ.get("KINEGRAD_BACKEND", "").lower() or "native"
    if requested not in ("native", "xla"):
        raise ArgumentError(f"KINEGRAD_BACKEND is '{requested}'. Choose from: native, xla.")
    return "KINEGRAD_BACKEND is xla" if requested == "xla" else self_check.failure()


def on_xla(args: Sequence[Any], *, row: RowFunction, grid: Grid, axes: Axes) -> list[Any]:
    """Run on XLA, with the loops over slots and geom pairs vectorised."""
    with parallel_loops(True):
        fn = if_converted(row.jaxpr, [*map(any, axes)]) if grid else row
        return _mapped(fn, args, grid, axes)


def _mapped(fn: Any, args: Sequence[Any], grid: Grid, axes: Axes) -> list[Any]:
    for k in reversed(range(len(grid))):
        fn = jax.vmap(fn, tuple(0 if has[k] else None for has in axes), axis_size=grid[k])
    return list(fn(*args))


def on_cpu(args: Sequence[Any], *, row: RowFunction, grid: Grid, axes: Axes) -> list[Any]:
    if backend() == "native":
        try:
            return native.call(args, row, grid, axes)
        except NotCompilableError as reason:
            warn_once(row, str(reason))
            return _mapped(row, args, grid, axes)  # its serial trace, which is there already
    return on_xla(args, row=row, grid=grid, axes=axes)


def fallback_count() -> int:
    """How often this process has put a kernel on XLA because it could not compile it."""
    return _fallbacks


def warn_once(row: RowFunction, reason: str) -> None:
    """Warn of a fallback to XLA, once for a function and all its derivatives."""
    global _fallbacks
    _fallbacks += 1
    reported = _warned.setdefault(row.origin, set())
    if reason not in reported:
        reported.add(reason)
        message = f"'{row.name}' runs on XLA, which may be slower, because {reason}."
        warnings.warn(message, KinegradWarning, stacklevel=2)
