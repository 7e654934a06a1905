"""The compiler's driver: run the passes on a row function, and call its code through XLA's FFI."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kinegrad.compiler import cache, progress
from kinegrad.compiler.cpu import machine, runtime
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

# Loaded code is never freed. Each piece takes three memory maps, of the 65,530 that Linux allows a
# process by default, and LLVM aborts when it gets none.
MAX_LOADED = 10_000
_registered: set[str] = set()


def call(args: Sequence[Any], row: RowFunction, grid: Grid, axes: Axes) -> list[Any]:
    """Run `row` over the grid through XLA's FFI. Raises `NotCompilableError`."""
    specs = [*row.inputs, *row.outputs]
    dtypes = {dtype_code(s.dtype) for s in specs}
    lanes = machine.host().lanes(8 if "f8" in dtypes else 4)
    layout = lay_out(grid, axes, [s.size for s in row.inputs], lanes)
    shapes = [Spec(layout.grid + s.shape, stored_dtype(dtype_code(s.dtype))) for s in row.outputs]
    operands = [
        layout.arrange(x, has).astype(stored_dtype(dtype_code(x.dtype)))
        for x, has in zip(args, axes, strict=True)
        if math.prod(x.shape)
    ]
    nonempty = [s for s in shapes if s.size] if math.prod(grid) else []
    if not nonempty:
        return [jnp.zeros(grid + s.shape, s.dtype) for s in row.outputs]
    name = _ffi_target(row, layout, lanes if layout.grid else 1)
    results = iter(jax.ffi.ffi_call(name, nonempty)(*operands))
    return [
        layout.restore(next(results), grid).astype(s.dtype)
        if s.size
        else jnp.zeros(grid + s.shape, s.dtype)
        for s in row.outputs
    ]


def source(row: RowFunction, layout: GridLayout, lanes: int, target: machine.Target) -> str:
    """The LLVM module for one block of rows. Empty arrays are neither passed nor returned."""
    g, inner_grid = GraphBuilder(), layout.grid[1:]
    args: list[arrays.Array] = []
    operand_count = 0
    for spec, has in zip(row.inputs, layout.axes, strict=True):
        shape = (*(n for n, h in zip(inner_grid, has[1:], strict=True) if h), *spec.shape)
        if spec.size:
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
    return generate_module(g, operand_count, buffers, lanes, target)


def _ffi_target(row: RowFunction, layout: GridLayout, lanes: int) -> str:
    """Compile and register the kernel if that is needed, and return its FFI target's name.

    The length of the first axis is read at run time, so all batch sizes share their code.
    """
    target = machine.host()
    types = [(s.shape, s.dtype.name) for s in (*row.inputs, *row.outputs)]
    entry = cache.name(row.digest, types, layout.grid[1:], layout.axes, lanes, target)
    name = f"kinegrad_{entry}"
    if name not in _registered:
        if len(_registered) >= MAX_LOADED:
            raise NotCompilableError(f"this process has loaded {MAX_LOADED:,} kernels already")
        with progress.stage("generating code for", row.name):
            _register(name, _machine_code(entry, lambda: source(row, layout, lanes, target)))
    return name


def restore(name: str) -> bool:
    """Register the FFI target with this name from the cache. False if it is not there."""
    if name not in _registered and (code := cache.read(name.removeprefix("kinegrad_"))):
        with contextlib.suppress(NotCompilableError):
            _register(name, code)
    return name in _registered


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Lowering inside this context need not wait for machine code. Leaving it does."""
    yield


def _register(name: str, code: bytes) -> None:
    with machine.LOCK:
        if name not in _registered:
            for lanes in (1, machine.host().lanes(8), machine.host().lanes(4)):
                _load_runtime(lanes)
            (address,) = machine.load(code, ["handler"])
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            _registered.add(name)


def _machine_code(entry: str, text: Callable[[], str]) -> bytes:
    code = cache.read(entry)
    if code is None:
        code = machine.assemble(text(), machine.host())
        cache.write(entry, code)
    return code


@functools.cache
def _load_runtime(lanes: int) -> None:
    text, symbols = runtime.module(lanes)
    code = _machine_code(cache.name(text, machine.host()), lambda: text)
    machine.load(code, symbols, export=True)
