"""Compile a `Program` to one native program, and call that through XLA's FFI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from kinegrad.compiler import cache, interpreter
from kinegrad.compiler.cpu import machine, native
from kinegrad.compiler.cpu.builds import Build
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import ArrayType, Program
from kinegrad.compiler.frontend.row_function import compress
from kinegrad.compiler.frontend.tracing import Spec
from kinegrad.compiler.programs import array_rules, control_rules  # noqa: F401 (they hold rules)
from kinegrad.compiler.programs.arena import ArenaLayout
from kinegrad.compiler.programs.builder import StepBuilder
from kinegrad.compiler.programs.codegen import ProgramGenerator
from kinegrad.compiler.programs.liveness import Liveness


class NativeProgram(NamedTuple):
    """How to call a program that has been loaded. It is plain data, for the cache."""

    target: str  # the name of its FFI target
    reads: tuple[bool, ...]  # which arguments it is passed
    results: tuple[tuple[tuple[int, ...], str, bool], ...]  # shape, dtype and weak type

    def __call__(self, *args: Any) -> list[Any]:
        specs = [Spec(shape, dtype, weak_type=weak) for shape, dtype, weak in self.results]
        return list(jax.ffi.ffi_call(self.target, specs)(*compress(args, self.reads)))


def compile_program(
    program: Program, inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> NativeProgram:
    """Raises `NotCompilableError` if any part of it needs XLA."""
    if not any(s.size for s in outputs):
        raise NotCompilableError("it has no results")
    reads, host = read_inputs(program, inputs), machine.host()
    arguments, results = ([ArrayType(s.shape, s.dtype) for s in x] for x in (inputs, outputs))
    entry = cache.name("program", program, arguments, results, host)
    build = native.start(entry, lambda b: generate(program, arguments, reads, results, b), host)
    types = tuple((s.shape, s.dtype.name, s.weak_type) for s in outputs)
    with interpreter.collecting_meanwhile():
        return NativeProgram(native.register(build), reads, types)


def read_inputs(program: Program, inputs: Sequence[Spec]) -> tuple[bool, ...]:
    used = {*program.outputs, *(var for eqn in program.equations for var in eqn.inputs)}
    return tuple(var in used and s.size > 0 for var, s in zip(program.inputs, inputs, strict=True))


def generate(
    program: Program,
    arguments: Sequence[ArrayType],
    reads: Sequence[bool],
    results: Sequence[ArrayType],
    build: Build,
) -> ProgramGenerator:
    """Add the program's modules to `build`, and its kernels to the callees."""
    b = StepBuilder(build.target)
    args = [b.port(t, is_argument=True) for t in arguments]
    targets = [b.port(t, is_argument=False) for t in results]
    ports = [*compress(args, reads), *targets]
    for k, port in enumerate(ports):
        port.buffer.port = k
    for target, y in zip(targets, b.add_program(program, args), strict=True):
        b.write(target, y)
    liveness = Liveness(b.steps, [y.buffer for y in targets if y.size])
    generator = ProgramGenerator(
        liveness.steps, ArenaLayout(b.buffers, liveness), len(ports), build
    )
    generator.finish(
        {x: native.start_kernel(x.row, x.layout, x.lanes, build.target) for x in generator.launches}
    )
    return generator
