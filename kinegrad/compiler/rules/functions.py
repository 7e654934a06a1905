"""Transcendental functions of one node."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from kinegrad.compiler.algebra import Algebra

# Pi / 2 in three parts. The first two are short enough that their products with the number of
# quarter turns are exact for any angle that "wrap" lets through (Cody and Waite's reduction).
_QUARTER_TURN = {
    "f8": (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
    "f4": (1.5703125, 4.837512969970703e-4, 7.549789954891882e-8),
}
_LARGEST_ANGLE = {"f8": 1e6, "f4": 1e3}
_TAYLOR_TERMS = {"f8": 9, "f4": 5}
_NUMPY_NAMES = {"pow": "power"}


def library_call(g: Algebra, name: str, *args: int) -> int:
    """A function of the C library, called lane by lane."""
    fold = getattr(np, _NUMPY_NAMES.get(name, name), None)
    if fold and all(i in g.value for i in args):
        with np.errstate(all="ignore"):
            return g.like(args[0], fold(*(np.float64(g.value[i]) for i in args)).item())
    return g.node("call", g.dtype[args[0]], args, name)


def _polynomial(g: Algebra, x: int, coefficients: Sequence[float]) -> int:
    total = g.like(x, 0)
    for coefficient in reversed(coefficients):
        total = g.add(g.mul(total, x), g.like(x, coefficient))
    return total


def wave(g: Algebra, x: int, name: str) -> int:
    """Sine or cosine by polynomials that the two share, and that run on all lanes at once."""
    if x in g.value:
        return library_call(g, name, x)
    dtype = g.dtype[x]
    angle = g.node("wrap", dtype, (x,), _LARGEST_ANGLE[dtype])
    turns = g.apply("rint", g.mul(angle, g.like(x, 2 / math.pi)))
    for part in _QUARTER_TURN[dtype]:
        angle = g.sub(angle, g.mul(turns, g.like(x, part)))
    square, terms = g.mul(angle, angle), range(_TAYLOR_TERMS[dtype])
    cos = _polynomial(g, square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    sinc = _polynomial(g, square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    sin = g.mul(angle, sinc)

    quadrant = g.sub(turns, g.mul(g.like(x, 4), g.apply("floor", g.mul(turns, g.like(x, 0.25)))))
    second, fourth = (g.apply("eq", quadrant, g.like(x, k)) for k in (1, 3))
    odd, below = g.either(second, fourth), g.apply("le", g.like(x, 2), quadrant)
    if name == "sin":
        value, negative = g.select(odd, cos, sin), below
    else:
        value, negative = g.select(odd, sin, cos), g.apply("xor", odd, below)
    return g.select(negative, g.neg(value), value)


def integer_power(g: Algebra, x: int, exponent: int) -> int:
    if exponent < 0:
        return g.div(g.like(x, 1), integer_power(g, x, -exponent))
    if exponent == 0:
        return g.like(x, 1)
    half = integer_power(g, x, exponent // 2)
    return g.mul(g.mul(half, half), x) if exponent % 2 else g.mul(half, half)


def power(g: Algebra, x: int, exponent: int) -> int:
    if g.value.get(exponent) in range(-4, 5):
        return integer_power(g, x, int(g.value[exponent]))
    return library_call(g, "pow", x, g.convert(exponent, g.dtype[x]))
