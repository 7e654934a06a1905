"""Inspect and rewrite jaxprs, in the same way for all supported versions of JAX."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe

from kinegrad.compiler.frontend.tracing import Spec, is_tracer, spec_of, spec_of_aval

Jaxpr = Any  # a closed jaxpr
CUSTOM_DERIVATIVE_CALLS = ("custom_jvp_call", "custom_vjp_call")
_JAXPR_TYPES = (core.Jaxpr, core.ClosedJaxpr)
_LIBRARY_FOLDERS = [f"{p}{os.sep}" for p in (Path(jax.__file__).parent, Path(__file__).parents[2])]


def output_specs(jaxpr: Jaxpr) -> list[Spec]:
    return [spec_of_aval(aval) for aval in jaxpr.out_avals]


def as_function(jaxpr: Jaxpr) -> Callable[..., Any]:
    function: Callable[..., Any] = core.jaxpr_as_fun(jaxpr)
    return function


def has_effects(jaxpr: Jaxpr) -> bool:
    return bool(jaxpr.effects)


def calls_user_code(jaxpr: Jaxpr) -> bool:
    """Whether a `jit` function, branch or loop body in it is neither JAX's nor kinegrad's."""
    inner = [*core.subjaxprs(body_and_constants(jaxpr)[0])]
    sources = [each.debug_info.func_src_info for each in inner]
    known = all(any(folder in source for folder in _LIBRARY_FOLDERS) for source in sources)
    return not known or any(map(calls_user_code, inner))


def body_and_constants(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """The open jaxpr and the values of its constants, for an open or a closed one."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, _JAXPR_TYPES)


def bind_equation(eqn: Any, args: Sequence[Any]) -> list[Any]:
    """The results of an equation's operation on other operands."""
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many operands of a `scan` are constant, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = (len(list(x)) for x in eqn.params["ft_in"].update(eqn.invars).unpack())
        return consts, carry
    return eqn.params["num_consts"], eqn.params["num_carry"]


def lift_tracers(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Closure conversion: turn the tracers that a jaxpr captured into leading inputs."""
    traced = [is_tracer(x) for x in jaxpr.consts]
    if not any(traced):
        return jaxpr, []
    captured = [x for x in jaxpr.consts if is_tracer(x)]

    def lifted(*args: Any) -> Any:
        remaining = iter(args)
        consts = [next(remaining) if t else x for t, x in zip(traced, jaxpr.consts, strict=True)]
        return as_function(core.ClosedJaxpr(jaxpr.jaxpr, consts))(*remaining)

    specs = [*map(spec_of, captured), *map(spec_of_aval, jaxpr.in_avals)]
    return jax.make_jaxpr(lifted)(*specs), captured


def with_copied_constants(jaxpr: Jaxpr) -> Jaxpr:
    """The same function, with copies of the NumPy arrays that it captured.

    JAX keeps a view of each, so an edit in place would reach code that is compiled later. Where it
    narrows one to float32 instead, it hands that result to every new trace for as long as it lives.
    """
    copies: dict[int, Any] = {}

    def copy_once(x: Any) -> Any:
        if id(x) not in copies:
            copies[id(x)] = copy_of(x)
        return copies[id(x)]

    def copy_all(items: Any) -> Any:
        """`items` itself if none needs a copy, so that JAX's caches still know it."""
        copied = [*map(copy_once, items)]
        return items if all(map(operator.is_, copied, items)) else type(items)(copied)

    def copy_of(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return x.copy()
        if type(x) is tuple:
            return copy_all(x)
        if isinstance(x, core.Literal):
            return x if copy_once(x.val) is x.val else core.Literal(copy_once(x.val), x.aval)
        if isinstance(x, core.JaxprEqn):
            invars, params = copy_all(x.invars), {k: copy_once(v) for k, v in x.params.items()}
            same = invars is x.invars and all(params[k] is v for k, v in x.params.items())
            return x if same else x.replace(invars=invars, params=params)
        if is_jaxpr(x):
            return copy_of_jaxpr(x)
        return x

    def copy_of_jaxpr(x: Any) -> Any:
        body, consts = body_and_constants(x)
        before = body.eqns, body.outvars, consts
        eqns, outvars, consts = after = [*map(copy_all, before)]
        if all(map(operator.is_, before, after)):
            return x
        body = body.replace(eqns=eqns, outvars=outvars)
        return core.ClosedJaxpr(body, consts) if isinstance(x, core.ClosedJaxpr) else body

    return copy_once(jaxpr)


def prune(jaxpr: Jaxpr, used: Sequence[bool], needed: Sequence[bool]) -> Jaxpr:
    """Dead-code elimination: keep the `used` outputs and exactly the `needed` inputs."""
    if jaxpr.consts:  # versions of JAX differ in what their pruning does with constants
        return _retrace(jaxpr, used, needed, [True] * len(needed))
    pruned, retained = pe.dce_jaxpr(jaxpr.jaxpr, list(used), instantiate=list(needed))
    closed = core.ClosedJaxpr(pruned, ())
    if list(retained) == list(needed):
        return closed
    return _retrace(closed, [True] * sum(used), needed, retained)


def _retrace(
    jaxpr: Jaxpr, used: Sequence[bool], needed: Sequence[bool], retained: Sequence[bool]
) -> Jaxpr:
    is_needed = [n for n, k in zip(needed, retained, strict=True) if k]
    inputs = list(zip(map(spec_of_aval, jaxpr.in_avals), is_needed, strict=True))

    def narrowed(*args: Any) -> list[Any]:
        remaining = iter(args)
        full = [next(remaining) if n else jnp.zeros(s.shape, s.dtype) for s, n in inputs]
        return [y for y, u in zip(as_function(jaxpr)(*full), used, strict=True) if u]

    return jax.make_jaxpr(narrowed)(*(s for s, n in inputs if n))


def expand_high_primitives(jaxpr: Jaxpr) -> Jaxpr:
    """Expand the opaque high-level primitives of JAX 0.12, such as `custom_root`."""
    if not getattr(jaxpr.jaxpr, "is_high", False):
        return jaxpr
    traced: Any = jax.jit(as_function(jaxpr)).trace(*map(spec_of_aval, jaxpr.in_avals))
    return traced.lojax.jaxpr
