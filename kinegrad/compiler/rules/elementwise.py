"""Rules for elementwise primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from kinegrad.compiler.errors import NotCompilableError
from kinegrad.compiler.frontend.program import Equation
from kinegrad.compiler.ir import arrays, products
from kinegrad.compiler.ir.arrays import Array, Ids, Index
from kinegrad.compiler.ir.builder import GraphBuilder
from kinegrad.compiler.ir.graph import BOOL, dtype_code
from kinegrad.compiler.rules.scalarize import lowers
from kinegrad.compiler.rules.transcendental import integer_power, library_call, power, sin_or_cos

_LIBRARY_FUNCTIONS = (
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp", "exp2", "expm1", "log", "log1p", "cbrt", "erf", "erfc", "nextafter"),
)


def map_elementwise(g: GraphBuilder, f: Callable[..., int], dtype: str, *args: Array) -> Array:
    """Apply `f` to each element of broadcast arrays: unrolled, or in a loop if they are long."""
    if not arrays.needs_loop(*args):
        return arrays.map_nodes(f, *[arrays.unroll(g, x) for x in args])

    def at(index: Sequence[Index]) -> Ids:
        elements = (arrays.take(g, x, arrays.broadcast_index(index, x.shape)) for x in args)
        return arrays.map_nodes(f, *elements)

    return arrays.materialize(g, np.broadcast_shapes(*(x.shape for x in args)), dtype, at)


def _absolute(g: GraphBuilder, x: int) -> int:
    return g.apply("fabs", x) if g.dtype[x][0] == "f" else g.maximum(x, g.neg(x))


def _sign(g: GraphBuilder, x: int) -> int:
    zero = g.const_like(x, 0)
    below = g.select(g.apply("lt", x, zero), g.const_like(x, -1), x)
    return g.select(g.apply("lt", zero, x), g.const_like(x, 1), below)


def _divide(g: GraphBuilder, a: int, b: int) -> int:
    """Integers follow XLA where the processor would trap: x / 0 is -1, and x / -1 wraps."""
    if g.dtype[a][0] == "f":
        return g.div(a, b)
    by_zero = g.apply("eq", b, g.const_like(b, 0))
    by_minus_one = g.apply("eq", b, g.const_like(b, -1)) if g.dtype[a][0] == "i" else g.false
    quotient = g.div(a, g.select(g.or_(by_zero, by_minus_one), g.const_like(b, 1), b))
    return g.select(by_zero, g.const_like(a, -1), g.select(by_minus_one, g.neg(a), quotient))


def _remainder(g: GraphBuilder, a: int, b: int) -> int:
    if g.dtype[a][0] == "f":
        return library_call(g, "fmod", a, b)
    return g.sub(a, g.mul(_divide(g, a, b), b))


def _shift(g: GraphBuilder, a: int, amount: int, op: str, kind: str) -> int:
    bits = 8 * int(g.dtype[a][1])
    x, count = g.convert(a, kind + g.dtype[a][1]), g.convert(amount, "u" + g.dtype[a][1])
    max_shift = g.const_like(count, bits - 1)
    shifted = g.apply(op, x, g.convert(g.minimum(count, max_shift), g.dtype[x]))
    if kind == "u":
        shifted = g.select(g.apply("le", count, max_shift), shifted, g.const_like(x, 0))
    return g.convert(shifted, g.dtype[a])


def _compare(g: GraphBuilder, a: int, b: int, op: str) -> int:
    if g.dtype[a] == BOOL:
        a, b = g.convert(a, "i4"), g.convert(b, "i4")
    return g.apply(op, a, b)


def _select(g: GraphBuilder, selector: int, *cases: int) -> int:
    if len(cases) == 2:
        return g.select(g.convert(selector, BOOL), cases[1], cases[0])
    result = cases[0]
    for k, case in enumerate(cases[1:], 1):
        result = g.select(g.apply("le", g.const_like(selector, k), selector), case, result)
    return result


def _round_half_away_from_zero(g: GraphBuilder, x: int) -> int:
    magnitude = g.apply("fabs", x)
    low = g.apply("floor", magnitude)
    up = g.apply("le", g.const_like(x, 0.5), g.sub(magnitude, low))
    return g.apply("copysign", g.select(up, g.add(low, g.const_like(x, 1)), low), x)


def _logistic(g: GraphBuilder, x: int) -> int:
    one = g.const_like(x, 1)
    return g.div(one, g.add(one, library_call(g, "exp", g.neg(x))))


def _graph_operation(op: str) -> Callable[..., int]:
    return lambda g, *args: g.apply(op, *args)


def _from_library(name: str) -> Callable[..., int]:
    return lambda g, *args: library_call(g, name, *args)


SCALAR_RULES: dict[str, Callable[..., int]] = {
    "add": GraphBuilder.add,
    "add_any": GraphBuilder.add,
    "sub": GraphBuilder.sub,
    "mul": GraphBuilder.mul,
    "neg": GraphBuilder.neg,
    "max": GraphBuilder.maximum,
    "min": GraphBuilder.minimum,
    "and": GraphBuilder.and_,
    "or": GraphBuilder.or_,
    "not": GraphBuilder.not_,
    "div": _divide,
    "rem": _remainder,
    "abs": _absolute,
    "sign": _sign,
    "pow": power,
    "logistic": _logistic,
    "select_n": _select,
    "square": lambda g, x: g.mul(x, x),
    "one_minus_square": lambda g, x: g.mul(
        g.add(g.const_like(x, 1), x), g.sub(g.const_like(x, 1), x)
    ),
    "rsqrt": lambda g, x: g.div(g.const_like(x, 1), g.apply("sqrt", x)),
    "clamp": lambda g, low, x, high: g.minimum(g.maximum(x, low), high),
    "is_finite": lambda g, x: g.apply("lt", g.apply("fabs", x), g.const_like(x, np.inf)),
    "sin": lambda g, x: sin_or_cos(g, x, "sin"),
    "cos": lambda g, x: sin_or_cos(g, x, "cos"),
    "gt": lambda g, a, b: _compare(g, b, a, "lt"),
    "ge": lambda g, a, b: _compare(g, b, a, "le"),
    "shift_left": functools.partial(_shift, op="shl", kind="u"),
    "shift_right_logical": functools.partial(_shift, op="shr", kind="u"),
    "shift_right_arithmetic": functools.partial(_shift, op="shr", kind="i"),
    **{op: functools.partial(_compare, op=op) for op in ("lt", "le", "eq", "ne")},
    **{op: _graph_operation(op) for op in ("sqrt", "floor", "ceil", "xor")},
    **{name: _from_library(name) for name in _LIBRARY_FUNCTIONS},
}


def _map_to_output(g: GraphBuilder, eqn: Equation, f: Callable[..., int], *args: Array) -> Array:
    return map_elementwise(g, f, dtype_code(eqn.out_types[0].dtype), *args)


@lowers(*SCALAR_RULES)
def _scalar(g: GraphBuilder, eqn: Equation, *args: Array) -> Array:
    if eqn.name == "mul" and eqn.out_types[0].dtype != eqn.in_types[0].dtype:
        args = tuple(_convert(g, eqn, x) for x in args)
    if eqn.name in ("add", "add_any") and (total := products.fuse_addition(g, *args)):
        return total
    return _map_to_output(g, eqn, functools.partial(SCALAR_RULES[eqn.name], g), *args)


@lowers("integer_pow")
def _integer_pow(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    return _map_to_output(g, eqn, lambda i: integer_power(g, i, eqn.params["y"]), x)


@lowers("round")
def _round(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    to_even = eqn.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return _map_to_output(
        g, eqn, lambda i: g.apply("rint", i) if to_even else _round_half_away_from_zero(g, i), x
    )


@lowers("convert_element_type")
def _convert(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    dtype = dtype_code(eqn.out_types[0].dtype)
    if all(t.dtype == eqn.out_types[0].dtype for t in eqn.in_types):
        return x
    return _map_to_output(g, eqn, lambda i: g.convert(i, dtype), x)


@lowers("bitcast_convert_type")
def _bitcast(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    dtype = dtype_code(eqn.out_types[0].dtype)
    if x.shape != eqn.out_types[0].shape:
        raise NotCompilableError("it casts bits between types of different sizes")
    return _map_to_output(g, eqn, lambda i: g.node("bitcast", dtype, (i,)), x)


@lowers("stop_gradient", "copy", "copy_p", "optimization_barrier", "pvary", "reshard")
def _identity(g: GraphBuilder, eqn: Equation, *args: Array) -> list[Array]:
    return list(args)


@lowers("reduce_precision")
def _reduce_precision(g: GraphBuilder, eqn: Equation, x: Array) -> Array:
    """`jax.checkpoint` inserts this at full precision, as a barrier."""
    limits = np.finfo(eqn.out_types[0].dtype)
    if eqn.params["exponent_bits"] < limits.nexp or eqn.params["mantissa_bits"] < limits.nmant:
        raise NotCompilableError("there is no rule for the primitive 'reduce_precision'")
    return x
