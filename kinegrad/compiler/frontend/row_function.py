"""A kernel's function for one row of a batch, and the functions that JAX's rules derive from it."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from kinegrad.compiler import cache, interpreter, progress
from kinegrad.compiler.frontend.jaxprs import (
    Jaxpr,
    as_function,
    expand_high_primitives,
    output_specs,
    prune,
    with_copied_constants,
)
from kinegrad.compiler.frontend.program import Program
from kinegrad.compiler.frontend.tracing import Spec, is_parallel, parallel_loops
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.memo import memo

T = TypeVar("T")
Flags = tuple[bool, ...]
TangentRule = Callable[[list[Any], list[Any], list[Any]], list[Any]]


def compress(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    """The items whose flag is true."""
    return [x for x, flag in zip(items, flags, strict=True) if flag]


def expand(items: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    """The inverse of `compress`, with None where a flag is false."""
    remaining = iter(items)
    return [next(remaining) if flag else None for flag in flags]


def coalesce(items: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """`items`, with each None replaced by its counterpart in `others`."""
    return [other if x is None else x for x, other in zip(items, others, strict=True)]


def _narrowed(flags: Flags, of_flagged: Flags) -> Flags:
    return tuple(map(bool, expand(of_flagged, flags)))


def flat_jvp(fn: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The tangent of `fn(*args)`. Arguments whose tangent is None are held fixed."""
    has_tangent = [t is not None for t in tangents]

    def of_primals(*primals: Any) -> Any:
        return fn(*coalesce(expand(primals, has_tangent), args))

    return jax.jvp(of_primals, compress(args, has_tangent), compress(tangents, has_tangent))[1]


class RowSignature(NamedTuple):
    """All that JAX's rules need to know of a row function, as plain data for the cache."""

    outputs: list[tuple[tuple[int, ...], str, bool]]  # shape, dtype and weak type
    dependencies: tuple[int, ...]  # as in `Program.dependencies`
    output_tree: Any  # the result as tuples, lists and dictionaries of output numbers


class RowFunction:
    """A function of flat arrays, traced only when something needs its jaxpr.

    One with a `key` is determined by that key and this package's source. Its signature and machine
    code are then looked up on disk, and a process with a warm cache never traces it. It has a
    second jaxpr for XLA, which is traced under `parallel_loops`.

    One with a `jvp_rule` takes its tangents from `jvp_rule(args, results, tangents)`.
    """

    def __init__(
        self,
        trace: Callable[[], tuple[Jaxpr, Any]],
        inputs: Sequence[Spec],
        key: str | None = None,
        jvp_rule: TangentRule | None = None,
    ) -> None:
        self._trace, self.inputs, self.key, self.jvp_rule = trace, list(inputs), key, jvp_rule
        self._x64 = jax.config.read("jax_enable_x64")
        self._derived: dict[tuple[Any, ...], RowFunction] = {}
        # If this was pruned from a function with a JVP rule: that function, and the used results.
        self.unpruned: tuple[RowFunction, Flags] | None = None
        # If this was pruned at all: the whole function, its used results and its needed arguments.
        self.pruned_from: tuple[RowFunction, Flags, Flags] | None = None
        # If other kernels call this one instead of inlining it: how many inputs seldom change.
        self.invariant_inputs: int | None = None
        self.name, self.origin = "kernel", self

    def __repr__(self) -> str:
        return self.name

    def _trace_with(self, parallel: bool) -> tuple[Jaxpr, Any]:
        with contextlib.ExitStack() as settings:
            settings.enter_context(progress.stage("tracing", self.name))
            settings.enter_context(parallel_loops(parallel))
            settings.enter_context(jax.enable_x64(self._x64))
            settings.enter_context(jax.disable_jit(False))
            if self.key:  # the key omits these settings, and a GPU must not multiply in TF32
                settings.enter_context(jax.default_matmul_precision("highest"))
                settings.enter_context(jax.numpy_rank_promotion("allow"))
                settings.enter_context(jax.numpy_dtype_promotion("standard"))
            return interpreter.on_roomy_stack(self._trace)

    @memo
    def _traced(self) -> tuple[Jaxpr, Any]:
        return self._trace_with(parallel=False)

    @memo
    def _parallel_jaxpr(self) -> Jaxpr:
        return self._trace_with(parallel=True)[0]

    @property
    def jaxpr(self) -> Jaxpr:
        return self._parallel_jaxpr if self.key and is_parallel() else self._traced[0]

    @memo
    def program(self) -> Program:
        return to_program(expand_high_primitives(self._traced[0]))

    @memo
    def digest(self) -> str:
        return self.key or self.program.digest

    @memo
    def signature(self) -> RowSignature:
        if self.key and (stored := cache.read(self.key)):
            return RowSignature(*ast.literal_eval(stored.decode()))
        specs = output_specs(self._traced[0])
        outputs = [(s.shape, s.dtype.name, s.weak_type) for s in specs]
        signature = RowSignature(outputs, self._traced_dependencies(), self._traced[1])
        if self.key:
            cache.write(self.key, repr(tuple(signature)).encode())
        return signature

    def _traced_dependencies(self) -> tuple[int, ...]:
        dependencies = to_program(self._traced[0]).dependencies
        if self.jvp_rule or self.unpruned:  # a rule may read any argument
            return ((1 << len(self.inputs)) - 1,) * len(dependencies)
        return dependencies

    @property
    def dependencies(self) -> tuple[int, ...]:
        return self.signature.dependencies

    @memo
    def read_inputs(self) -> Flags:
        """Which arguments some result may depend on."""
        mask = functools.reduce(operator.or_, self.dependencies, 0)
        return tuple(bool(mask >> k & 1) for k in range(len(self.inputs)))

    @memo
    def outputs(self) -> list[Spec]:
        if not self.key:
            return output_specs(self.jaxpr)
        return [
            Spec(shape, jax.dtypes.float0 if dtype == "void" else np.dtype(dtype), weak_type=weak)
            for shape, dtype, weak in self.signature.outputs
        ]

    def __call__(self, *args: Any) -> list[Any]:
        return list(as_function(self.jaxpr)(*args))

    def dependent_outputs(self, flags: Sequence[bool]) -> Flags:
        """Which results may depend on the flagged arguments."""
        mask = sum(1 << k for k, flag in enumerate(flags) if flag)
        return tuple(bool(inputs & mask) for inputs in self.dependencies)

    def pruned(self, used: Flags) -> tuple[RowFunction, Flags]:
        """Dead-code elimination: the function of the used results, and the arguments it needs."""
        dependencies = compress(self.dependencies, used)
        needed = tuple(any(mask >> k & 1 for mask in dependencies) for k in range(len(self.inputs)))
        if all(used) and all(needed):
            return self, needed
        row = self._derive(
            ("pruned", used),
            lambda: prune(self.jaxpr, used, needed),
            compress(self.inputs, needed),
        )
        if self.jvp_rule or self.unpruned:
            row.unpruned = (self, used)
        row.pruned_from = (self, used, needed)
        if self.pruned_from:
            whole, had_used, had_needed = self.pruned_from
            row.pruned_from = (whole, _narrowed(had_used, used), _narrowed(had_needed, needed))
        return row, needed

    def tangent(self, has_tangent: Flags) -> RowFunction:
        """The JVP, which returns the tangents of the results.

        It takes the arguments, then the results if there is a `jvp_rule`, and then the tangents
        that `has_tangent` flags.
        """
        primal = self.inputs + (self.outputs if self.jvp_rule else [])

        def pushforward(*flat: Any) -> Any:
            args = list(flat[: len(has_tangent)])
            tangents = expand(flat[len(primal) :], has_tangent)
            if self.jvp_rule:
                return self.jvp_rule(args, list(flat[len(has_tangent) : len(primal)]), tangents)
            return flat_jvp(self, args, tangents)

        inputs = primal + compress(self.inputs, has_tangent)
        return self._derive(
            ("tangent", has_tangent), lambda: self._trace_derivative(pushforward, inputs), inputs
        )

    def transposed(self, linear: Flags, has_cotangent: Flags) -> RowFunction:
        """The transpose, which returns the cotangents of the `linear` arguments.

        It takes the other arguments, and then the cotangents that `has_cotangent` flags.
        """
        known = [not flag for flag in linear]

        def pullback(*flat: Any) -> Any:
            args = expand(flat[: sum(known)], known)

            def forward(*linear_args: Any) -> list[Any]:
                return compress(self(*coalesce(args, expand(linear_args, linear))), has_cotangent)

            transpose = jax.linear_transpose(forward, *compress(self.inputs, linear))
            return transpose(list(flat[sum(known) :]))

        inputs = compress(self.inputs, known) + compress(self.outputs, has_cotangent)
        tag = ("transposed", linear, has_cotangent)
        return self._derive(tag, lambda: self._trace_derivative(pullback, inputs), inputs)

    def _trace_derivative(self, fn: Callable[..., Any], inputs: list[Spec]) -> Jaxpr:
        # JAX keeps a trace for as long as its function lives, so it gets a short-lived one.
        jaxpr = jax.make_jaxpr(lambda *flat: fn(*flat))(*inputs)
        return jaxpr if self.key else with_copied_constants(jaxpr)

    def _derive(
        self, tag: tuple[Any, ...], trace: Callable[[], Jaxpr], inputs: list[Spec]
    ) -> RowFunction:
        if tag not in self._derived:
            row = RowFunction(
                lambda: (trace(), None), inputs, self.key and cache.name(self.key, tag)
            )
            row._x64, row.origin = self._x64, self.origin
            row.name = self.name if tag[0] == "pruned" else f"{self.name}.{tag[0]}"
            self._derived.setdefault(tag, row)
        return self._derived[tag]
