"""Closure conversion: a function as it is now, with the numbers that it captures as leaves.

`jit` knows a function by its identity, so it misses a change to an attribute, a global or an array
that the function reads. A snapshot is known by the operations in its jaxpr instead.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kinegrad.compiler import primitive
from kinegrad.compiler.frontend.jaxprs import (
    CUSTOM_DERIVATIVE_CALLS,
    bind_equation,
    body_and_constants,
    calls_user_code,
    is_jaxpr,
    is_literal,
    scan_layout,
)
from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.frontend.tracing import (
    Spec,
    equally_varying,
    fresh_traces,
    is_tracer,
    is_varying,
    spec_of,
    while_loop,
)
from kinegrad.compiler.memo import memo

_MAX_PACKED_SIZE = 2048  # elements of a constant that is packed into one leaf with others
_FIRST_INDEX_OPERAND = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
_BODIES = {"cond": ("branches",), "scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


@dataclass(frozen=True)
class _NumberedEquation:
    """An equation, on numbered variables."""

    name: str
    params: Hashable
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    bodies: tuple[_EquationBlock, ...]
    eqn: Any = field(compare=False)


@dataclass(frozen=True)
class _EquationBlock:
    inputs: tuple[int, ...]
    equations: tuple[_NumberedEquation, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class _StaticValue:
    """A value that is part of the computation, so that another one causes a recompile."""

    key: Hashable
    value: Any = field(compare=False)


@dataclass(frozen=True, repr=False)
class _Computation:
    name: str
    arguments: Any  # their tree
    types: tuple[tuple[tuple[int, ...], Any], ...]  # the shape and dtype of each variable
    block: _EquationBlock
    static_values: tuple[tuple[int, _StaticValue], ...]
    groups: tuple[tuple[int, ...], ...]  # the variables in each leaf
    result: Any  # its tree
    not_arrays: tuple[tuple[int, _StaticValue], ...]  # among the result's leaves

    def __deepcopy__(self, _: Any) -> _Computation:
        """It is immutable, and its equations cannot be copied."""
        return self

    @memo
    def _hash(self) -> int:
        return hash((self.name, self.block, self.static_values))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self.name


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Snapshot:
    """A callable pytree. Two that differ only in captured numbers share all compiled code."""

    computation: _Computation = field(metadata={"static": True})
    captured: tuple[Any, ...]

    @property
    def __name__(self) -> str:
        return self.computation.name

    def __call__(self, *args: Any) -> Any:
        c = self.computation
        flat_args, tree = jax.tree.flatten(args)
        if tree != c.arguments or [*map(_type, flat_args)] != [c.types[k] for k in c.block.inputs]:
            raise TypeError(
                f"{c.name} was traced for other arguments: another model, shape or precision."
            )
        values = {k: constant.value for k, constant in c.static_values}
        for group, leaf in zip(c.groups, self.captured, strict=True):
            shapes = [c.types[k][0] for k in group]
            pieces = jax.lax.split(leaf, [*map(math.prod, shapes)]) if len(group) > 1 else [leaf]
            values |= {k: jnp.reshape(x, s) for k, x, s in zip(group, pieces, shapes, strict=True)}
        leaves = _interpret(c.block, values, *flat_args)
        for position, other in c.not_arrays:
            leaves.insert(position, other.value)
        return c.result.unflatten(leaves)


def snapshot(fn: Callable[..., Any], *args: Any) -> Snapshot:
    """Trace `fn` now, for arguments like `args`: pytrees of arrays or of `ShapeDtypeStruct`s.

    Captured arrays are copied, and captured tracers become leaves, which keep their derivatives.
    These stay part of the computation: integers that index an array, whatever Python branches on,
    and numbers inside a `custom_jvp` or `custom_vjp` function.
    """
    leaves, arguments = jax.tree.flatten(args)
    flat_result: list[Any] = []

    def flat(*flat_args: Any) -> list[Any]:  # a new function each time, which JAX has no cache for
        flat_result[:] = jax.tree.flatten(fn(*jax.tree.unflatten(arguments, flat_args)))
        return [x for x in flat_result[0] if _is_array(x)]

    flat.__name__ = name = str(getattr(fn, "__name__", type(fn).__name__))
    reader = _JaxprReader()
    trace = functools.partial(jax.make_jaxpr(flat), *(Spec(*_type(x)) for x in leaves))
    # JAX may have reused an old trace of a helper. Only then pay for filling its caches anew.
    if calls_user_code(jaxpr := trace()):
        with fresh_traces():
            jaxpr = trace()
    block = reader.block(jaxpr)
    indices = reader.indices()
    static_values, groups = [], dict[Any, list[int]]()
    for k, value in reader.constants.items():
        if k in indices and not is_tracer(value):
            static_values.append((k, _static_value(value)))
        else:
            is_packed = isinstance(value, np.ndarray) and value.size <= _MAX_PACKED_SIZE
            groups.setdefault(value.dtype.name if is_packed else k, []).append(k)

    def packed(group: list[int]) -> Any:
        parts = [reader.constants[k] for k in group]
        return np.concatenate([x.ravel() for x in parts]) if len(group) > 1 else parts[0]

    computation = _Computation(
        name,
        arguments,
        tuple(reader.types),
        block,
        tuple(static_values),
        tuple(map(tuple, groups.values())),
        flat_result[1],
        tuple(
            (k, _StaticValue(id(x), x)) for k, x in enumerate(flat_result[0]) if not _is_array(x)
        ),
    )
    return Snapshot(computation, tuple(map(packed, groups.values())))


def _is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSU"
    return isinstance(x, jax.Array | bool | int | float | complex)


def _type(x: Any) -> tuple[tuple[int, ...], Any]:
    like = x if hasattr(x, "dtype") else jax.typeof(x)
    return like.shape, jax.dtypes.canonicalize_dtype(like.dtype, allow_extended_dtype=True)


def _static_value(value: Any) -> _StaticValue:
    if not isinstance(value, np.ndarray):  # an immutable array on a device
        return _StaticValue(id(value), value)
    return _StaticValue(value.tobytes(), value)


class _JaxprReader:
    """Numbers the variables and constants of a jaxpr, and inlines its calls of `jit`."""

    def __init__(self, in_rule: bool = False) -> None:
        self.types: list[tuple[tuple[int, ...], Any]] = []
        self.constants: dict[int, Any] = {}
        self._equations: list[_NumberedEquation] = []  # of all blocks
        self._in_rule = in_rule

    def block(self, jaxpr: Any) -> _EquationBlock:
        inputs = tuple(self._new(var.aval) for var in body_and_constants(jaxpr)[0].invars)
        equations: list[_NumberedEquation] = []
        outputs = self._inline(jaxpr, inputs, equations)
        return _EquationBlock(inputs, tuple(equations), outputs)

    def indices(self) -> set[int]:
        """The integer and boolean variables that may select entries. They must stay static.

        A kernel is fast only if it knows such indices when it is compiled.
        """
        index_vars: set[int] = set()
        for op in reversed(self._equations):
            if (
                op.bodies
                or op.name in CUSTOM_DERIVATIVE_CALLS
                or index_vars.intersection(op.outputs)
            ):
                index_operands = op.inputs
            elif op.name.startswith("scatter"):
                index_operands = op.inputs[1:2]
            else:
                index_operands = op.inputs[_FIRST_INDEX_OPERAND.get(op.name, len(op.inputs)) :]
            index_vars.update(
                k for k in index_operands if getattr(self.types[k][1], "kind", "f") in "biu"
            )
        return index_vars

    def _new(self, aval: Any) -> int:
        self.types.append((getattr(aval, "shape", ()), getattr(aval, "dtype", None)))
        return len(self.types) - 1

    def _constant(self, aval: Any, value: Any) -> int:
        keep_as_is = isinstance(value, jax.Array) and (
            is_tracer(value)
            or value.size > _MAX_PACKED_SIZE
            or not isinstance(value.dtype, np.dtype)
        )
        number = self._new(aval)
        self.constants[number] = value if keep_as_is else np.array(value, aval.dtype)
        return number

    def _inline(
        self, closed: Any, inputs: Sequence[int], equations: list[_NumberedEquation]
    ) -> tuple[int, ...]:
        jaxpr, consts = body_and_constants(closed)
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            numbers[var] = self._constant(var.aval, value)

        def read(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(
                self._constant(x.aval, x.val) if is_literal(x) else numbers[x] for x in atoms
            )

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, read(eqn.invars)
            if name == "jit":
                results = self._inline(eqn.params["jaxpr"], operands, equations)
            else:
                # The branches of `platform_dependent` must stay marked as such.
                body_params = () if eqn.params.get("branches_platforms") else _BODIES.get(name, ())
                bodies = tuple(
                    map(self.block, jax.tree.leaves([eqn.params[k] for k in body_params]))
                )
                results = tuple(self._new(var.aval) for var in eqn.outvars)
                equations.append(
                    _NumberedEquation(
                        name, self._params(eqn, body_params), operands, results, bodies, eqn
                    )
                )
                self._equations.append(equations[-1])
            numbers.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _params(self, eqn: Any, body_params: tuple[str, ...]) -> Hashable:
        if eqn.primitive.name in CUSTOM_DERIVATIVE_CALLS:
            # A rule is a new object in each trace, and may capture numbers of its own.
            rule = None if self._in_rule else _rule_key(eqn)
            return self._key(eqn.params["call_jaxpr"]), rule
        return tuple((k, self._key(v)) for k, v in eqn.params.items() if k not in body_params)

    def _key(self, value: Any) -> Any:
        if is_jaxpr(value):
            return _jaxpr_key(value, self._in_rule)
        return tuple(map(self._key, value)) if isinstance(value, tuple) else value


def _jaxpr_key(jaxpr: Any, in_rule: bool) -> Hashable:
    reader = _JaxprReader(in_rule)
    block = reader.block(jaxpr)
    return block, tuple(reader.types), tuple(map(_static_value, reader.constants.values()))


def _rule_key(eqn: Any) -> Hashable:
    """A key for what this equation's custom derivative computes, or None if tracing it raises."""
    num_consts = eqn.params["num_consts"]
    real = [jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in eqn.invars]
    differentiated = [k for k, is_real in enumerate(real) if is_real and k >= num_consts]

    def derivative(*args: Any) -> Any:
        def call(*primals: Any) -> list[Any]:
            operands = dict(enumerate(args)) | dict(zip(differentiated, primals, strict=True))
            results = bind_equation(eqn, [*operands.values()])
            return [y for y in results if jnp.issubdtype(y.dtype, jnp.inexact)]

        point = [args[k] for k in differentiated]
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(call, point, point)[1]
        results, pullback = jax.vjp(call, *point)
        return pullback(results)

    with contextlib.suppress(Exception):  # it raises again if a derivative is ever taken
        specs = (Spec(x.aval.shape, x.aval.dtype) for x in eqn.invars)
        return _jaxpr_key(jax.make_jaxpr(derivative)(*specs), in_rule=True)
    return None


def _interpret(block: _EquationBlock, outer: dict[int, Any], *args: Any) -> list[Any]:
    """Interpret a block, with the values of the enclosing scope in `outer`."""
    values = outer | dict(zip(block.inputs, args, strict=True))
    for op in block.equations:
        operands = equally_varying([values[k] for k in op.inputs])
        if op.bodies:
            bodies = [functools.partial(_interpret, body, values) for body in op.bodies]
            results = _control_flow(op.eqn, bodies, operands)
        elif _holds_jaxprs(op.eqn) and any(map(is_varying, operands)):
            results = _as_kernel(op.eqn, operands)
        else:
            results = bind_equation(op.eqn, operands)
        values.update(zip(op.outputs, results, strict=True))
    return [jnp.asarray(values[k]) for k in block.outputs]


def _holds_jaxprs(eqn: Any) -> bool:
    return any(map(is_jaxpr, jax.tree.leaves(eqn.params)))


def _as_kernel(eqn: Any, operands: list[Any]) -> list[Any]:
    """Run an equation as a kernel. Inside `shard_map`, its jaxprs are otherwise ill-typed."""
    specs = [*map(spec_of, operands)]
    jaxpr = jax.make_jaxpr(lambda *args: bind_equation(eqn, args))(*specs)
    return primitive.bind(
        operands, RowFunction(lambda: (jaxpr, None), specs), (), ((),) * len(specs)
    )


def _control_flow(eqn: Any, bodies: list[Any], operands: list[Any]) -> Any:
    """Rebuild a `cond`, `while` or `scan`, so that its bodies close over the captured numbers."""
    p = eqn.params
    if eqn.primitive.name == "cond":
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    if eqn.primitive.name == "while":
        middle, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        return while_loop(
            lambda carry: bodies[0](*operands[:middle], *carry)[0],
            lambda carry: bodies[1](*operands[middle:end], *carry),
            operands[end:],
        )
    consts, carried = scan_layout(eqn)

    def body(carry: list[Any], xs: list[Any]) -> Any:
        results = equally_varying(bodies[0](*operands[:consts], *carry, *xs))
        return results[:carried], results[carried:]

    start, xs = operands[consts : consts + carried], operands[consts + carried :]
    last, ys = jax.lax.scan(body, start, xs, p["length"], p["reverse"], p["unroll"])
    return [*last, *ys]
