"""The compiler's driver: run the passes on a row function, and call its code through XLA's FFI."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from kinegrad.compiler import cache, interpreter, progress
from kinegrad.compiler.cpu import builds, machine, runtime
from kinegrad.compiler.cpu.builds import Build
from kinegrad.compiler.cpu.codegen import generate_module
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
_postponed: ContextVar[list[Build] | None] = ContextVar("postponed", default=None)
# A kernel that is promised to XLA before it has code: what generates that, and for good, the
# function that points its stand-in at it.
_promised: dict[str, Callable[[], Build]] = {}
_redirects: dict[str, Callable[[int], None]] = {}
_makes_promises = ContextVar("makes_promises", default=False)


def call(args: Sequence[Any], row: RowFunction, grid: Grid, axes: Axes) -> list[Any]:
    """Run `row` over the grid through XLA's FFI. Raises `NotCompilableError`."""
    specs = [*row.inputs, *row.outputs]
    dtypes = {dtype_code(s.dtype) for s in specs}
    lanes = machine.host().lanes(8 if "f8" in dtypes else 4)
    layout = lay_out(grid, axes, [s.size for s in row.inputs], lanes)
    shapes = [Spec(layout.grid + s.shape, stored_dtype(dtype_code(s.dtype))) for s in row.outputs]
    operands = [
        _converted(layout.arrange(x, has), stored_dtype(dtype_code(x.dtype)))
        for x, has, is_read in zip(args, axes, row.read_inputs, strict=True)
        if is_read and math.prod(x.shape)
    ]
    nonempty = [s for s in shapes if s.size] if math.prod(grid) else []
    if not nonempty:
        return [jnp.zeros(grid + s.shape, s.dtype) for s in row.outputs]
    name = _ffi_target(row, layout, lanes if layout.grid else 1)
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


def _ffi_target(row: RowFunction, layout: GridLayout, lanes: int) -> str:
    """Compile and register the kernel if that is needed, and return its FFI target's name.

    The length of the first axis is read at run time, so all batch sizes share their code.
    """
    target = machine.host()
    types = [(s.shape, s.dtype.name) for s in (*row.inputs, *row.outputs)]
    entry = cache.name(row.digest, types, layout.grid[1:], layout.axes, lanes, target)
    name = TARGET_PREFIX + entry
    if name in _registered:
        return name
    _check_room()

    def generate(build: Build) -> None:
        with _postponing(None):  # tracing may run other kernels
            build.add(source(row, layout, lanes, build), ["handler"])

    def obtain() -> Build:
        with progress.stage("generating code for", row.name):
            return builds.obtain(entry, target, generate)

    _load_runtime()
    if (postponed := _postponed.get()) is None:
        _register(obtain())
    elif row.declared and _makes_promises.get() and not builds.find(entry, target):
        _promise(name, obtain)
    else:
        postponed.append(obtain())
    return name


def restore(name: str) -> bool:
    """Register the FFI target with this name. False if its code cannot be found or loaded."""
    if name not in _registered and (
        build := builds.find(name.removeprefix(TARGET_PREFIX), machine.host())
    ):
        with contextlib.suppress(NotCompilableError):
            _check_room()
            _register(build)
    return name in _registered


def _check_room() -> None:
    if machine.loaded_count() >= MAX_LOADED:
        raise NotCompilableError(f"this process has loaded {MAX_LOADED:,} object files already")


@contextlib.contextmanager
def deferred(wait: bool = True) -> Iterator[None]:
    """Lowering inside this context only starts LLVM, so nothing lowered there may run there.

    Leaving it waits for those kernels. Unless it does, XLA can use one only after `restore`.
    """
    started: list[Build] = []
    with _postponing(started):
        yield
    for build in reversed(started) if wait else ():  # other threads work from the other end
        _register(build)


@contextlib.contextmanager
def promising(enabled: bool) -> Iterator[None]:
    """In this context, `deferred` leaves even the tracing of a declared kernel until later.

    XLA may compile a call to it at once, but may run that only after `keep_promises`.
    """
    token = _makes_promises.set(enabled)
    try:
        yield
    finally:
        _makes_promises.reset(token)


def promised(names: Collection[str]) -> list[str]:
    """Those of these FFI targets that only have a stand-in, in the order of their lowering."""
    return [name for name in [*_promised] if name in names]


def keep_promises(names: Collection[str]) -> None:
    """Compile those of these FFI targets that are `promised`. Raises `NotCompilableError`."""
    started = [obtain() for name, obtain in [*_promised.items()] if name in names]
    if started:
        with interpreter.collecting_meanwhile():
            for build in reversed(started):
                _register(build)


@functools.cache
def _stand_in() -> tuple[bytes, list[str]]:
    text, symbols = runtime.stand_in()
    return machine.assemble(text, machine.host()), symbols


def _promise(name: str, obtain: Callable[[], Build]) -> None:
    with machine.LOCK:
        if name not in _registered:
            if name not in _redirects:
                handler, redirect = machine.load(*_stand_in())
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
                _redirects[name] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(redirect)
            _promised[name] = obtain


@contextlib.contextmanager
def _postponing(started: list[Build] | None) -> Iterator[None]:
    token = _postponed.set(started)
    try:
        yield
    finally:
        _postponed.reset(token)


def _register(build: Build) -> None:
    _load_runtime()
    name, address = TARGET_PREFIX + build.entry, build.load()
    with machine.LOCK:
        if name not in _registered:
            if name in _redirects:
                _redirects[name](address)
            else:
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            _registered.add(name)
            _promised.pop(name, None)


def _load_runtime() -> None:
    target = machine.host()

    def generate(build: Build) -> None:
        for lanes in (1, target.lanes(8), target.lanes(4)):
            build.add(*runtime.module(lanes))

    builds.obtain(cache.name("runtime", target), target, generate).load()
