"""Compile a `LibraryInterface` to the bytes of a static library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kinegrad.compiler import cache, interpreter, progress
from kinegrad.compiler.cpu import machine, runtime
from kinegrad.compiler.cpu.builds import Build, ObjectCode
from kinegrad.compiler.cpu.machine import Target
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.jaxprs import expand_high_primitives, has_effects, output_specs
from kinegrad.compiler.frontend.program import ArrayType
from kinegrad.compiler.frontend.tracing import Spec, outside_any_trace
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.libraries import archive, targets
from kinegrad.compiler.libraries.entry_points import EntryPoints
from kinegrad.compiler.libraries.interface import CFunction, LibraryInterface
from kinegrad.compiler.libraries.memory_map import CompiledFunction
from kinegrad.compiler.programs import driver


def compile_library(interface: LibraryInterface, name: str, target_name: str) -> bytes:
    """Its C functions begin with `name`. Raises `NotCompilableError`."""
    target, values = targets.target_of(target_name, name), interface.values
    functions = [*interface.functions.values(), *((values.assign, values.fetch) if values else ())]
    with outside_any_trace(), progress.stage("generating machine code"):
        compiled = interpreter.on_roomy_stack(lambda: {f: _compile(f, target) for f in functions})
        files = {k: x for _, build in compiled.values() for k, x in build.code().items()}
    entries = EntryPoints(name, interface, {f: code for f, (code, _) in compiled.items()})
    shared = [runtime.source_text("threads.ll"), runtime.source_text("instance.ll", __package__)]
    text = "\n".join([*shared, targets.check_function(target_name), *entries.parts, runtime.FOOTER])
    public = machine.assemble(text, targets.baseline(target), entries.public)
    members = [
        ([*entries.public, target.symbol("kinegrad_launch")], public),
        *(_movers(lanes, target) for lanes in (1, target.lanes(8), target.lanes(4))),
        *(file for part in files.values() for file in part),
    ]
    return archive.pack(members)


def obstacle(fn: Callable[..., Any], name: str, target_name: str) -> str | None:
    """Why `fn()` cannot be part of that library, or None if it can."""
    try:
        with outside_any_trace():
            _start(jax.make_jaxpr(fn)(), targets.target_of(target_name, name))
    except NotCompilableError as reason:
        return str(reason)
    return None


def _movers(lanes: int, target: Target) -> ObjectCode:
    functions = runtime.movers(lanes)
    text = "\n".join([*functions.values(), runtime.FOOTER])
    return [*map(target.symbol, functions)], machine.assemble(text, target)


def _types(tree: Any) -> list[ArrayType]:
    return [ArrayType(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _compile(f: CFunction, target: Target) -> tuple[CompiledFunction, Build]:
    kept, followed = ([channel.initial for channel in x] for x in (f.keeps, f.follows))
    arguments = *kept, *followed, *map(np.zeros, f.inputs)
    with jax.enable_x64(True), progress.stage("tracing"):
        jaxpr, results = jax.make_jaxpr(f.body, return_shape=True)(*arguments)
        jaxpr = expand_high_primitives(jaxpr)
    written = kept if f.updates else []
    *outputs, result = _types(results[len(written) :])
    assert _types(results[: len(written)]) == _types(written)
    assert all(x.dtype == np.float64 for x in outputs)
    assert result == ArrayType((), np.dtype(np.int32))
    code, build = _start(jaxpr, target)
    return code._replace(outputs=tuple(x.shape[0] for x in outputs)), build


def _start(jaxpr: Any, target: Target) -> tuple[CompiledFunction, Build]:
    if has_effects(jaxpr):
        raise NotCompilableError("it has side effects, such as printing or a callback")
    program, inputs = to_program(jaxpr), [Spec(x.shape, x.dtype) for x in jaxpr.in_avals]
    reads, types = (
        driver.read_inputs(program, inputs),
        (_types(inputs), _types(output_specs(jaxpr))),
    )
    build = Build(cache.name("program", program, *types, target), target)
    generator = driver.generate(program, types[0], reads, types[1], build)
    sizes = generator.scratch_start, build.scratch_bytes, generator.helpers
    return CompiledFunction(build.symbol("run"), reads, (), *sizes), build
