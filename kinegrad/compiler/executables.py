"""A `jit` that compiles an eager call to one native program, and keeps that on disk.

A function that cannot become a program is compiled by XLA, around its kernels, and XLA's executable
is kept instead. JAX has such a cache too, but switching it on would change a global setting.

A call that involves only this package's own functions finds its code without tracing. Any other is
traced first, and is known by its equations or by the text of XLA's module.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from kinegrad.compiler import cache, interpreter, lowering, progress
from kinegrad.compiler.cpu import machine, native
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.jaxprs import (
    as_function,
    expand_high_primitives,
    has_effects,
    lift_tracers,
    output_specs,
)
from kinegrad.compiler.frontend.serialization import (
    dump_executable,
    hoisted_constants,
    load_executable,
    load_lapack,
)
from kinegrad.compiler.frontend.tracing import Spec, is_eager, outside_any_trace, spec_of
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.programs.driver import NativeProgram, compile_program
from kinegrad.compiler.static_data import ForeignDataError, StaticData

T = TypeVar("T")

# XLA runs only the small operations between kernels. Its older emitters compile them twice as fast.
_OPTIONS = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": min(os.cpu_count() or 1, 8),
}
_CUSTOM_CALL = re.compile(r"custom_call @\"?([\w.$]+)")
_KERNEL, _LAPACK = native.TARGET_PREFIX, "lapack_"  # how the names of such calls' targets begin
_gives_head_starts = ContextVar("gives_head_starts", default=False)


def stored_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with every keyword argument static. Only an eager call on a CPU differs."""

    def of_leaves(tree: Any, static: tuple[tuple[str, Any], ...], *leaves: Any) -> Any:
        return fn(*tree.unflatten(leaves), **dict(static))

    def enter(static: tuple[tuple[str, Any], ...], *args: Any) -> Any:
        """Calls the program, or gives XLA's executable. It is traced in place of `fn`."""
        leaves, tree = jax.tree.flatten(args)
        specs = [*map(spec_of, leaves)]
        trace = functools.partial(jitted_with_all_args.trace, tree, static, *specs)
        with outside_any_trace():
            code = interpreter.on_roomy_stack(
                lambda: _load_or_compile((call, tree, static), specs, trace)
            )
        return (
            code if isinstance(code, _XlaCode) else code.out_tree.unflatten(code.program(*leaves))
        )

    of_leaves.__name__ = enter.__name__ = fn.__name__
    jitted = jax.jit(of_leaves, static_argnums=(0, 1))
    # Without its unused arguments, a module's text would not say which ones it reads.
    jitted_with_all_args = jax.jit(of_leaves, static_argnums=(0, 1), keep_unused=True)
    # `jit` itself is the cache in memory: it is quick, and obeys settings and `jax.clear_caches`.
    entered = jax.jit(enter, static_argnums=0)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        static = tuple(kwargs.items())
        if not _is_plain_call(args):
            leaves, tree = jax.tree.flatten(args)
            return jitted(tree, static, *leaves)
        result = entered(static, *args)
        return result.executable(*jax.tree.leaves(args)) if type(result) is _XlaCode else result

    return call


def with_head_start(fn: Callable[[], T]) -> T:
    """`fn()`. If `stored_jit` is compiling, LLVM starts on its kernels while the trace goes on.

    Call it outside any `vmap` or derivative, which would need other kernels.
    """
    if not _gives_head_starts.get():
        return fn()
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    equations = [*to_program(lift_tracers(jaxpr)[0]).equations]
    for eqn in equations:
        if eqn.name == "call":  # later versions of JAX keep the `jit` around each kernel
            equations += eqn.params["body"].equations
        elif eqn.name == "kernel" and any(0 not in t.shape for t in eqn.out_types):
            with contextlib.suppress(NotCompilableError):
                layout = native.layout_of(**eqn.params, target=machine.host())
                native.start_kernel(eqn.params["row"], *layout, machine.host())
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), as_function(jaxpr)())
    return result


def _is_plain_call(args: Any) -> bool:
    """Whether this is an eager call on the default CPU, with no debugging mode switched on."""
    settings: Any = jax.config
    if not is_eager() or settings.jax_disable_jit or settings.jax_debug_nans:
        return False
    if jax.default_backend() != "cpu":
        return False
    if jax.device_count() == 1:
        return True
    return not any(getattr(x, "committed", False) for x in jax.tree.leaves(args))


class _ProgramCode(NamedTuple):
    program: NativeProgram
    out_tree: Any


@jax.tree_util.register_static
class _XlaCode:
    """An executable as a static pytree, so that `jit` can return it."""

    def __init__(self, executable: Any) -> None:
        self.executable = executable


class _CallEntry(NamedTuple):
    """Where a call's code is kept, if no trace is needed to tell it from all others."""

    name: str
    static_data: StaticData

    def load(self, specs: list[Spec], device: Any) -> _ProgramCode | _XlaCode | None:
        if (stored := cache.read(self.name)) is None:
            return None
        targets, out_tree, code = pickle.loads(stored)
        if not all(map(_restore_target, targets)):
            return None
        out_tree = self.static_data.loads(out_tree)
        if isinstance(code, NativeProgram):
            return _ProgramCode(code, out_tree)
        in_tree = jax.tree.structure((tuple(specs), {}))
        return _XlaCode(load_executable(code, in_tree, out_tree, device))

    def store(self, targets: list[str], out_tree: Any, code: NativeProgram | bytes) -> None:
        cache.write(self.name, pickle.dumps((targets, self.static_data.dumps(out_tree), code)))


def _load_or_compile(
    static_data: Any, specs: list[Spec], trace: Callable[[], Any]
) -> _ProgramCode | _XlaCode:
    """Whatever cannot be stored or loaded again costs only a recompile."""
    device = next(iter(jax.device_put(np.zeros(())).devices()))
    context = _context(specs, device)
    call_entry = _call_entry(static_data, context) if context else None
    with contextlib.suppress(Exception):
        if call_entry and (loaded := call_entry.load(specs, device)):
            return loaded

    fallbacks, is_native = lowering.fallback_count(), lowering.backend() == "native"
    with progress.stage("tracing"):
        with _giving_head_starts(is_native):
            traced = trace()
        if is_native and (program := _as_program(traced.jaxpr, specs)):
            with contextlib.suppress(Exception):
                if call_entry:
                    call_entry.store([program.target], traced.out_tree, program)
            return _ProgramCode(program, traced.out_tree)
        return _XlaCode(_on_xla(traced, fallbacks, device, context, call_entry))


def _as_program(jaxpr: Any, specs: list[Spec]) -> NativeProgram | None:
    if has_effects(jaxpr):
        return None
    with progress.stage("generating machine code"), contextlib.suppress(NotCompilableError):
        program = to_program(expand_high_primitives(jaxpr))
        return compile_program(program, specs, output_specs(jaxpr))
    return None


def _on_xla(
    traced: Any,
    fallbacks: int,
    device: Any,
    context: tuple[Any, ...] | None,
    call_entry: _CallEntry | None,
) -> Any:
    """Lower the call, and then compile it unless its text is in the cache."""
    with progress.stage("generating machine code"), native.deferred():
        lowered = traced.lower()
        text = lowered.as_text()
    # A kernel that runs on XLA has to warn in each process, and so to be lowered in each.
    has_fallback = lowering.fallback_count() > fallbacks
    targets = sorted(set(_CUSTOM_CALL.findall(text)))
    # JAX keeps a lowering whose kernels an interrupt, or another thread, has left unloaded.
    for target in targets:
        if target.startswith(_KERNEL):
            native.restore(target)

    restorable = all(target.startswith((_KERNEL, _LAPACK)) for target in targets)
    if call_entry and restorable and not has_fallback:
        compiled = _compile(lowered)
        with contextlib.suppress(Exception):
            call_entry.store(targets, compiled.out_tree, dump_executable(compiled))
        return compiled
    entry = context and _module_entry(lowered, text, context)
    if entry and (stored := cache.read(entry)):
        with contextlib.suppress(Exception):
            return load_executable(stored, lowered.in_tree, lowered.out_tree, device)
    compiled = _compile(lowered)
    if entry:
        with contextlib.suppress(Exception):
            cache.write(entry, dump_executable(compiled))
    return compiled


@contextlib.contextmanager
def _giving_head_starts(enabled: bool) -> Iterator[None]:
    token = _gives_head_starts.set(enabled)
    try:
        yield
    finally:
        _gives_head_starts.reset(token)


def _context(specs: list[Spec], device: Any) -> tuple[Any, ...] | None:
    """What an executable depends on besides its function, or None if that cannot be known."""
    try:
        host = machine.host()
    except Exception:  # LLVM does not work here, which the self-check reports
        return None
    types = [(s.shape, str(s.dtype), s.weak_type) for s in specs]
    return types, device.id, host, os.environ.get("XLA_FLAGS")


def _call_entry(static_data: Any, context: tuple[Any, ...]) -> _CallEntry | None:
    if not jax.sharding.get_abstract_mesh().empty:
        return None
    try:
        data = StaticData(static_data)
    except ForeignDataError:
        return None
    settings = sorted(jax.config.values.items())
    return _CallEntry(cache.name(data, context, settings, lowering.backend()), data)


def _module_entry(lowered: Any, text: str, context: tuple[Any, ...]) -> str | None:
    """The cache entry that only an equal executable shares, or None if that cannot be known."""
    if "callback" in text:  # the text does not say which Python function that is
        return None
    try:
        constants = hoisted_constants(lowered)
    except (AttributeError, TypeError):  # a later JAX may keep them elsewhere
        return None
    return cache.name(text, constants, jax.tree.leaves(lowered.out_info), context)


def _restore_target(target: str) -> bool:
    """Make a custom call's target ready, as lowering would have. False if its code is gone."""
    if target.startswith(_KERNEL):
        return native.restore(target)
    load_lapack()
    return True


def _compile(lowered: Any) -> Any:
    with progress.stage("joining the kernels with XLA"), interpreter.collecting_meanwhile():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # this XLA may lack an option
            return lowered.compile(_OPTIONS)
        return lowered.compile()
