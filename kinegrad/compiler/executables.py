"""A `jit` whose XLA executables are kept on disk, beside the kernels that they call.

A call that involves only this package's own functions finds its executable without tracing. Any
other is traced and lowered first, and is known by the text of its module. JAX has a cache of that
second kind too, but switching it on would change a global setting.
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
from kinegrad.compiler.cpu import builds, machine, native
from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.jaxprs import as_function, lift_tracers
from kinegrad.compiler.frontend.serialization import (
    dump_executable,
    hoisted_constants,
    load_executable,
    load_lapack,
)
from kinegrad.compiler.frontend.tracing import Spec, fresh_traces, is_eager
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.static_data import ForeignDataError, StaticData

T = TypeVar("T")
_Meanwhile = Callable[[Any], None] | None

_PARTS = "xla_cpu_parallel_codegen_split_count"  # each has its cost
# XLA runs only the small operations between kernels. Its older emitters compile them twice as fast.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False, _PARTS: min(os.cpu_count() or 1, 8)}
# This more than halves the time again, but a loop over elements then runs several times slower.
_UNOPTIMIZED = {"xla_backend_optimization_level": 0}
_CUSTOM_CALL = re.compile(r"custom_call @\"?([\w.$]+)")
_KERNEL, _LAPACK = native.TARGET_PREFIX, "lapack_"  # how the names of such calls' targets begin
_JOINING = "joining the kernels with XLA"
_gives_head_starts = ContextVar("gives_head_starts", default=False)


def stored_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with every keyword argument static. Only an eager call on a CPU uses the disk.

    The result also takes `optimize=False`, for a call that spends nearly all its time in kernels.
    XLA then compiles the rest sooner, unless it has to stand in for a kernel.

    And it takes `meanwhile`. If the call has to be compiled, that gets zeros like its results while
    XLA is at work, and can compile the next call by passing `run=False`.
    """

    def of_leaves(tree: Any, static: tuple[tuple[str, Any], ...], *leaves: Any) -> Any:
        return fn(*tree.unflatten(leaves), **dict(static))

    of_leaves.__name__ = fn.__name__
    jitted = jax.jit(of_leaves, static_argnums=(0, 1))
    # Without its unused arguments, a module's text would not say which ones it reads.
    jitted_with_all_args = jax.jit(of_leaves, static_argnums=(0, 1), keep_unused=True)
    # `jit` itself is the cache in memory: it is quick, and obeys settings and `jax.clear_caches`.
    slot_for = jax.jit(lambda *_: _Slot(), static_argnums=(0, 1))

    @functools.wraps(fn)
    def call(
        *args: Any,
        optimize: bool = True,
        run: bool = True,
        meanwhile: _Meanwhile = None,
        **kwargs: Any,
    ) -> Any:
        (leaves, tree), static = jax.tree.flatten(args), tuple(kwargs.items())
        if not _is_plain_call(leaves):
            return jitted(tree, static, *leaves) if run else None
        slot = slot_for(tree, static, *leaves)
        if slot.executable is None:
            trace = functools.partial(jitted_with_all_args.trace, tree, static, *leaves)
            slot.executable = interpreter.on_roomy_stack(
                lambda: _load_or_compile((call, tree, static), leaves, trace, optimize, meanwhile)
            )
        return slot.executable(*leaves) if run else None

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
        elif eqn.name == "kernel":
            with contextlib.suppress(NotCompilableError), native.deferred(wait=False):
                operands = [Spec(*operand) for operand in eqn.in_types]
                jax.eval_shape(functools.partial(native.call, **eqn.params), operands)
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), as_function(jaxpr)())
    return result


def _is_plain_call(leaves: list[Any]) -> bool:
    """Whether this is an eager call on the default CPU, with no debugging mode switched on."""
    if not is_eager() or jax.default_backend() != "cpu":
        return False
    settings: Any = jax.config
    if settings.jax_disable_jit or settings.jax_debug_nans:
        return False
    return jax.device_count() == 1 or not any(getattr(x, "committed", False) for x in leaves)


@jax.tree_util.register_static
class _Slot:
    """A mutable cell for an executable. It is a static pytree, so `jit` returns the same one."""

    executable: Any = None


class _CallEntry(NamedTuple):
    """Where a call's executable is kept, if no trace is needed to tell it from all others."""

    name: str
    static_data: StaticData

    def load(self, leaves: list[Any], device: Any) -> Any:
        if (stored := cache.read(self.name)) is None:
            return None
        targets, out_tree, executable = pickle.loads(stored)
        if not all(map(_restore_target, targets)):
            return None
        in_tree = jax.tree.structure((tuple(leaves), {}))
        return load_executable(executable, in_tree, self.static_data.loads(out_tree), device)

    def store(self, compiled: Any, targets: list[str]) -> None:
        out_tree = self.static_data.dumps(compiled.out_tree)
        cache.write(self.name, pickle.dumps((targets, out_tree, dump_executable(compiled))))


def _load_or_compile(
    static_data: Any,
    leaves: list[Any],
    trace: Callable[[], Any],
    optimize: bool,
    meanwhile: _Meanwhile,
) -> Any:
    """Whatever JAX cannot store or load again costs only a recompile."""
    device = next(iter(jax.device_put(np.zeros(())).devices()))
    context = _context(leaves, device, optimize)
    call_entry = _call_entry(static_data, context) if context else None
    with contextlib.suppress(Exception):
        if call_entry and (loaded := call_entry.load(leaves, device)):
            return loaded

    settings = optimize, meanwhile, device, context, call_entry
    with progress.stage("tracing"):
        try:
            with native.promising(True):
                return _build(trace, *settings)
        except NotCompilableError:  # XLA must run a promised kernel, so its caller is lowered anew
            retrace = functools.partial(_trace_afresh, trace)
        with native.promising(False):
            return _build(retrace, *settings)


def _trace_afresh(trace: Callable[[], Any]) -> Any:
    with fresh_traces():
        return trace()


def _build(
    trace: Callable[[], Any],
    optimize: bool,
    meanwhile: _Meanwhile,
    device: Any,
    context: tuple[Any, ...] | None,
    call_entry: _CallEntry | None,
) -> Any:
    """Trace and lower the call, and then compile it unless its text is in the cache."""
    fallbacks = lowering.fallback_count()
    is_native = lowering.backend() == "native"  # whose self-check cannot be deferred
    with _giving_head_starts(is_native):
        traced = trace()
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
    optimize |= has_fallback or not is_native
    optimize |= not all(target.startswith(_KERNEL) for target in targets)
    options = _OPTIONS if optimize else _OPTIONS | _UNOPTIMIZED

    restorable = all(target.startswith((_KERNEL, _LAPACK)) for target in targets)
    if call_entry and restorable and not has_fallback:
        compiled = _compile_with_kernels(lowered, options, targets, meanwhile)
        with contextlib.suppress(Exception):
            call_entry.store(compiled, targets)
        return compiled
    entry = context and _module_entry(lowered, text, context)
    if entry and (stored := cache.read(entry)):
        native.keep_promises(targets)
        with contextlib.suppress(Exception):
            return load_executable(stored, lowered.in_tree, lowered.out_tree, device)
    compiled = _compile_with_kernels(lowered, options, targets, meanwhile)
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


def _context(leaves: list[Any], device: Any, optimize: bool) -> tuple[Any, ...] | None:
    """What an executable depends on besides its function, or None if that cannot be known."""
    try:
        host = machine.host()
    except Exception:  # LLVM does not work here, which the self-check reports
        return None
    return [*map(jax.typeof, leaves)], device.id, host, os.environ.get("XLA_FLAGS"), optimize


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


def _compile_with_kernels(
    lowered: Any, options: dict[str, Any], targets: list[str], meanwhile: _Meanwhile
) -> Any:
    """If some kernels are only promised, XLA works on another core while this one makes them."""
    if not native.promised(targets) and not meanwhile:
        with progress.stage(_JOINING), interpreter.collecting_meanwhile():
            return _compile(lowered, options)
    options = options | {_PARTS: builds.spare_cores()}
    finish = builds.in_background(lambda: _compile(lowered, options))
    if meanwhile:
        meanwhile(
            jax.tree.map(lambda y: jax.device_put(np.zeros(y.shape, y.dtype)), lowered.out_info)
        )
    with progress.stage("generating machine code"):
        native.keep_promises(targets)
    with progress.stage(_JOINING):
        return finish()


def _compile(lowered: Any, options: dict[str, Any]) -> Any:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # this XLA may lack an option
        return lowered.compile(options)
    return lowered.compile()
