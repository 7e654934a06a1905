"""The compiler's driver: run the passes on a row function, and call its code through XLA's FFI."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from kinegrad.compiler import cache, progress
from kinegrad.compiler.cpu import builds, machine, runtime
from kinegrad.compiler.cpu.builds import Build
from kinegrad.compiler.cpu.codegen import generate_module
from kinegrad.compiler.cpu.machine import Target
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.frontend.tracing import Spec
from kinegrad.compiler.ir import arrays
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import dtype_code
from kinegrad.compiler.ir.grid import Axes, Grid, GridLayout, lay_out
from kinegrad.compiler.passes.allocation import stored_dtype
from kinegrad.compiler.rules.control_flow import run_on_grid

# Loaded code is never freed. An object file takes three memory maps, of the 65,530 that Linux
# allows a process by default, and LLVM aborts when it gets none.
MAX_LOADED = 10_000
TARGET_PREFIX = "kinegrad_"  # of the names of FFI targets
_registered: set[str] = set()
# Why a kernel cannot be compiled. A head start, a program and XLA may each ask, and finding out
# can take many seconds.
_refusals: weakref.WeakKeyDictionary[RowFunction, dict[str, str]] = weakref.WeakKeyDictionary()
_postponed: ContextVar[list[Build] | None] = ContextVar("postponed", default=None)


def layout_of(row: RowFunction, grid: Grid, axes: Axes, target: Target) -> tuple[GridLayout, int]:
    """The grid as the kernel sees it, and the number of its lanes."""
    dtypes = {dtype_code(s.dtype) for s in (*row.inputs, *row.outputs)}
    lanes = target.lanes(8 if "f8" in dtypes else 4)
    layout = lay_out(grid, axes, [s.size for s in row.inputs], lanes)
    return layout, lanes if layout.grid else 1


def call(args: Sequence[Any], row: RowFunction, grid: Grid, axes: Axes) -> list[Any]:
    """Run `row` over the grid through XLA's FFI. Raises `NotCompilableError`."""
    layout, lanes = layout_of(row, grid, axes, machine.host())
    shapes = [Spec(layout.grid + s.shape, stored_dtype(dtype_code(s.dtype))) for s in row.outputs]
    operands = [
        _converted(layout.arrange(x, has), stored_dtype(dtype_code(x.dtype)))
        for x, has, is_read in zip(args, axes, row.read_inputs, strict=True)
        if is_read and math.prod(x.shape)
    ]
    nonempty = [s for s in shapes if s.size] if math.prod(grid) else []
    if not nonempty:
        return [jnp.zeros(grid + s.shape, s.dtype) for s in row.outputs]
    name = _ffi_target(row, layout, lanes)
    results = iter(jax.ffi.ffi_call(name, nonempty)(*operands))
    return [
        _converted(layout.restore(next(results), grid), s.dtype)
        if s.size
        else jnp.zeros(grid + s.shape, s.dtype)
        for s in row.outputs
    ]


def _converted(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def source(row: RowFunction, layout: GridLayout, lanes: int, build: Build) -> str:
    """The last LLVM module for one block of rows.

    Any others are added to `build`. Empty arrays are neither passed nor returned, and nor are
    arguments that no result depends on.
    """
    g, inner_grid = GraphBuilder(), layout.grid[1:]
    args: list[arrays.Array] = []
    operand_count = 0
    for spec, has, is_read in zip(row.inputs, layout.axes, row.read_inputs, strict=True):
        shape = (*(n for n, h in zip(inner_grid, has[1:], strict=True) if h), *spec.shape)
        if spec.size and not is_read:
            zeros = g.fill(g.const(0, dtype_code(spec.dtype)), math.prod(shape))
            args.append(arrays.in_memory(g, zeros, shape))
        elif spec.size:
            buffer = g.operand(
                operand_count, dtype_code(spec.dtype), math.prod(shape), any(has[:1])
            )
            args.append(arrays.in_memory(g, buffer, shape))
            operand_count += 1
        else:
            args.append(arrays.empty(shape))
    results = run_on_grid(g, row, inner_grid, tuple(has[1:] for has in layout.axes), args)
    buffers = [
        arrays.buffer_of(g, y, dtype_code(spec.dtype))
        for y, spec in zip(results, row.outputs, strict=True)
        if spec.size
    ]
    return generate_module(g, operand_count, buffers, lanes, build)


def _entry(row: RowFunction, layout: GridLayout, lanes: int, target: Target) -> str:
    """The length of the first axis is read at run time, so all batch sizes share their code."""
    types = [(s.shape, s.dtype.name) for s in (*row.inputs, *row.outputs)]
    return cache.name(row.digest, types, layout.grid[1:], layout.axes, lanes, target)


def start_kernel(row: RowFunction, layout: GridLayout, lanes: int, target: Target) -> Build:
    """Find a kernel's code, or generate it and start LLVM. Raises `NotCompilableError`."""

    def generate(build: Build) -> None:
        refusals = _refusals.setdefault(row, {})
        if build.entry in refusals:
            raise NotCompilableError(refusals[build.entry])
        try:
            build.add(source(row, layout, lanes, build), build.entry_points(*build.functions))
        except NotCompilableError as reason:
            refusals[build.entry] = str(reason)
            raise

    with progress.stage("generating code for", row.name):
        return start(_entry(row, layout, lanes, target), generate, target)


def start(entry: str, generate: Callable[[Build], object], target: Target) -> Build:
    """`builds.obtain`, for code that calls the runtime library."""
    if not target.library:
        _check_room()
        _load_runtime()
    with _postponing(None):  # tracing may run other kernels
        return builds.obtain(entry, target, generate)


def _ffi_target(row: RowFunction, layout: GridLayout, lanes: int) -> str:
    """Compile and register the kernel if that is needed, and return its FFI target's name."""
    name = TARGET_PREFIX + _entry(row, layout, lanes, machine.host())
    if name not in _registered:
        build = start_kernel(row, layout, lanes, machine.host())
        if (postponed := _postponed.get()) is None:
            register(build)
        else:
            postponed.append(build)
    return name


def restore(name: str) -> bool:
    """Register the FFI target with this name. False if its code cannot be found or loaded."""
    if name not in _registered and (
        build := builds.find(name.removeprefix(TARGET_PREFIX), machine.host())
    ):
        with contextlib.suppress(NotCompilableError):
            _check_room()
            register(build)
    return name in _registered


def _check_room() -> None:
    if machine.loaded_count() >= MAX_LOADED:
        raise NotCompilableError(f"this process has loaded {MAX_LOADED:,} object files already")


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Lowering inside this context only starts LLVM, so nothing lowered there may run there.

    Leaving it waits for those kernels.
    """
    started: list[Build] = []
    with _postponing(started):
        yield
    for build in reversed(started):  # other threads work from the other end
        register(build)


@contextlib.contextmanager
def _postponing(started: list[Build] | None) -> Iterator[None]:
    token = _postponed.set(started)
    try:
        yield
    finally:
        _postponed.reset(token)


def register(build: Build) -> str:
    """Wait for a build and load it. Gives the name of its FFI target."""
    _load_runtime()
    name, address = TARGET_PREFIX + build.entry, build.load()
    with machine.LOCK:
        if name not in _registered:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            _registered.add(name)
    return name


def _load_runtime() -> None:
    target = machine.host()

    def generate(build: Build) -> None:
        for lanes in (1, target.lanes(8), target.lanes(4)):
            build.add(*runtime.module(lanes))

    builds.obtain(cache.name("runtime", target), target, generate).load()
