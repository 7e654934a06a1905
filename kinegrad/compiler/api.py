"""`kernel`, and helpers for writing kernels and their derivative rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.ad_checkpoint import checkpoint_name

from kinegrad.compiler import cache, interpreter, lowering, primitive, progress
from kinegrad.compiler.frontend.jaxprs import has_effects, lift_tracers, with_copied_constants
from kinegrad.compiler.frontend.program import RESIDENT, UNREAD
from kinegrad.compiler.frontend.row_function import RowFunction, flat_jvp
from kinegrad.compiler.frontend.tracing import Spec, clear_with_jax, spec_of
from kinegrad.compiler.frontend.translation import to_program

F = TypeVar("F", bound=Callable[..., Any])
Jvp = Callable[[tuple[Any, ...], Any, tuple[Any, ...]], Any]


def kernel(fn: F, *, jvp: Jvp | None = None) -> F:
    """Return a function with the same meaning as `fn` that runs as native code on a CPU.

    `fn` takes and returns pytrees of arrays and must be traceable, as for `jax.jit`. The result
    works eagerly and under every JAX transformation; `vmap` maps rows onto SIMD lanes and threads.
    Unlike in XLA, a product with a constant zero is zero even if the other factor is not finite.
    A function that cannot be compiled runs on XLA, with one warning that says why.

    Each call of `kernel` starts afresh. The function that it returns copies what `fn` captures when
    it first meets each shape and dtype of arguments, so pass as arguments the values that change.

    jvp: an optional rule `jvp(args, result, tangents)` that returns the tangent of `result`.
        `tangents` is shaped like `args`, with None for each array that is held fixed. The rule
        must be linear in `tangents`; higher derivatives differentiate the rule.
    """
    return _wrap(fn, jvp, key=None)


def library_kernel(fn: F, *, jvp: Jvp | None = None) -> F:
    """A `kernel` for this package's own functions, looked up on disk before it is traced.

    `fn` must be defined at the top of a module and return only tuples, lists and dictionaries of
    arrays. The `repr` of its arguments' static data must say all that `fn` reads of that data.
    """
    return _wrap(fn, jvp, key=f"{fn.__module__}.{fn.__qualname__}")


def shared_kernel(fn: F) -> F:
    """A `library_kernel` that is compiled once, and that other kernels call instead of inlining.

    The work that depends only on its first argument is done outside the caller's loops.
    """
    return _wrap(fn, None, key=f"{fn.__module__}.{fn.__qualname__}", shared=True)


def partial_jvp(fn: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The tangent of `fn(*args)`, where None in `tangents` holds that part of `args` fixed."""
    flat, tree = _flatten(tuple(args))
    flat_tangents: list[Any] = []

    def align(tangent: Any, arg: Any) -> None:
        flat_tangents.extend([tangent] * len(jax.tree.leaves(arg)))

    jax.tree.map(align, tuple(tangents), tuple(args), is_leaf=lambda x: x is None)
    return flat_jvp(lambda *xs: fn(*tree.unflatten(xs)), flat, flat_tangents)


def reads(fn: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """`args`, with each array replaced by whether the result of `fn(*args)` may depend on it."""
    flat, tree = _flatten(args)
    jaxpr, captured = lift_tracers(jax.make_jaxpr(fn)(*args))
    dependencies = [mask >> len(captured) for mask in to_program(jaxpr).dependencies]
    flags = [any(mask >> k & 1 for mask in dependencies) for k in range(len(flat))]
    return tuple(tree.unflatten(flags))


def unread(like: Any) -> Any:
    """Arrays like these, for the side of a `cond` whose result will never be used.

    They are zeros on XLA. In a kernel they hold anything, and take no time to write.
    """
    return jax.tree.map(lambda x: checkpoint_name(jax.numpy.zeros(x.shape, x.dtype), UNREAD), like)


def resident(x: jax.Array) -> jax.Array:
    """`x`, which a kernel keeps in memory however small it is, for compact code.

    Loops carry it and branches return it as a whole. Its products with other arrays, and its
    Cholesky factorisation, are loops.
    """
    marked: jax.Array = checkpoint_name(x, RESIDENT)
    return marked


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree)  # mypy cannot see the methods of JAX's tree definitions


def _canonical(x: Any) -> Any:
    """Narrow an array that was made while x64 was on, as tracing would, if it is now off."""
    dtype = jax.dtypes.canonicalize_dtype(jax.typeof(x).dtype, allow_extended_dtype=True)
    return x if dtype == jax.typeof(x).dtype else x.astype(dtype)


def _strong(x: Any) -> Any:
    aval = jax.typeof(x)
    is_weak_float = aval.weak_type and aval.dtype.kind == "f"
    return jax.lax.convert_element_type(x, aval.dtype) if is_weak_float else x


def _wrap(fn: F, jvp: Jvp | None, key: str | None, shared: bool = False) -> F:
    name = getattr(fn, "__name__", type(fn).__name__)

    @functools.lru_cache(256)
    def prepare(tree: Any, specs: tuple[Spec, ...], x64: bool) -> tuple[RowFunction, list[Any]]:
        def trace() -> tuple[Any, Any]:
            jaxpr, result = jax.make_jaxpr(
                lambda *flat: fn(*tree.unflatten(flat)), return_shape=True
            )(*specs)
            leaves, output_tree = _flatten(result)
            return jaxpr, output_tree.unflatten(range(len(leaves)))

        def rule(args: list[Any], outs: list[Any], tangents: list[Any]) -> list[Any]:
            assert jvp is not None
            result = _flatten(row.signature.output_tree)[1].unflatten(outs)
            result_tangent = jvp(tree.unflatten(args), result, tree.unflatten(tangents))
            tangent_leaves = _flatten(result)[1].flatten_up_to(result_tangent)
            return [
                jax.numpy.zeros_like(y) if t is None else t
                for y, t in zip(outs, tangent_leaves, strict=True)
            ]

        captured: list[Any] = []
        if key:
            types = [(s.shape, s.dtype.name, s.weak_type) for s in specs]
            row = RowFunction(trace, specs, cache.name(key, str(tree), types, x64), jvp and rule)
        else:
            with progress.stage("tracing", name):
                jaxpr, output_tree = interpreter.on_roomy_stack(trace)
            jaxpr, captured = lift_tracers(jaxpr)
            jaxpr = with_copied_constants(jaxpr)
            if captured and jvp:
                raise TypeError(f"{name} has a jvp rule, so pass it traced values as arguments.")
            inputs = [*map(spec_of, captured), *specs]
            row = RowFunction(lambda: (jaxpr, output_tree), inputs, None, jvp and rule)
        row.name = name
        row.invariant_inputs = tree.children()[0].num_leaves if shared else None
        return row, captured

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise TypeError(f"Kernels take positional arguments only, but {name} got {[*kwargs]}.")
        flat, tree = _flatten(args)
        flat = [*map(_canonical, flat)]
        if key:  # a weak type would cause a second trace, and a second copy of the same code
            flat = [*map(_strong, flat)]
        specs = tuple(map(spec_of, flat))
        row, captured = prepare(tree, specs, jax.config.read("jax_enable_x64"))
        if captured:
            prepare.cache_clear()  # the captured tracers are invalid after the present trace
        flat = captured + flat
        if not key and has_effects(row.jaxpr):
            lowering.warn_once(row, "it has side effects, such as a callback or a debug print")
            outs = row(*flat)
        else:
            outs = primitive.bind(flat, row, (), ((),) * len(flat))
        return _flatten(row.signature.output_tree)[1].unflatten(outs)

    if not key:
        clear_with_jax(prepare)
    call.__name__ = call.__qualname__ = name
    call.__doc__ = fn.__doc__
    return cast(F, jax.jit(call, inline=True))
