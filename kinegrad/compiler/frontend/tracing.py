"""Tracers, abstract values and the state of JAX's transformations."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax.extend import backend, core

Spec = jax.ShapeDtypeStruct
# Part of the key of JAX's trace caches. Making it is not thread-safe, so that happens on import.
_trace_number, _trace_numbers = jax.make_user_context(), itertools.count()
_parallel = jax.make_user_context(False)


def is_tracer(x: Any) -> bool:
    """Whether `x` stands for a value inside a transformation, and so cannot be inspected."""
    return isinstance(x, jax.core.Tracer)


def clear_with_jax(cached: Any) -> None:
    """Make `jax.clear_caches` clear this `functools.lru_cache` too, for as long as it lives."""
    backend.register_backend_cache(cached, "kinegrad")


@contextmanager
def fresh_traces() -> Iterator[None]:
    """A context in which JAX reuses no earlier trace of a `jit` function, a branch or a loop body.

    Such a trace holds the values that the function captured at the time. Use this only while
    tracing, since an eager operation in it would be compiled again at every call.
    """
    with _trace_number(next(_trace_numbers)):
        yield


def parallel_loops(enabled: bool) -> AbstractContextManager[Any]:
    """A context that sets `is_parallel`. JAX keeps the traces of the two settings apart."""
    context: AbstractContextManager[Any] = _parallel(enabled)
    return context


def is_parallel() -> bool:
    """Whether a library kernel is being traced for XLA, where every trip of a loop is dear.

    Code may then compute the same result in another way: at once, and not row after row.
    """
    return bool(_parallel.value)


def spec_of(x: Any) -> Spec:
    """Shape and dtype of a value, without its sharding."""
    return spec_of_aval(jax.typeof(x))


def spec_of_aval(aval: Any) -> Spec:
    return Spec(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))


def outside_any_trace() -> AbstractContextManager[Any]:
    """A context in which operations run eagerly, even while a function is being traced."""
    context: AbstractContextManager[Any] = jax.core.eval_context()
    return context


def is_eager() -> bool:
    """Whether no transformation is under way."""
    return type(core.find_top_trace(())).__name__ == "EvalTrace"


def equally_varying(tree: Any) -> Any:
    """Inside `shard_map`, mark each array as varying over every mesh axis that any of them does."""

    def axes(x: Any) -> Any:
        return jax.typeof(x).manual_axis_type.varying

    def mark_varying(x: Any) -> Any:
        missing = tuple(all_axes - axes(x))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    all_axes = frozenset().union(*map(axes, jax.tree.leaves(tree)))
    return jax.tree.map(mark_varying, tree) if all_axes else tree


def is_varying(x: Any) -> bool:
    """Whether `x` differs between the shards of a `shard_map`."""
    return bool(jax.typeof(x).manual_axis_type.varying)


def while_loop(cond: Callable[..., Any], body: Callable[..., Any], initial: Any) -> Any:
    """`lax.while_loop`, for a carry that is partly constant, inside `shard_map` too."""
    return jax.lax.while_loop(cond, lambda c: equally_varying(body(c)), equally_varying(initial))
