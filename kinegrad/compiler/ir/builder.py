"""Build scalar arithmetic, with constant folding and algebraic simplification.

Both are applied as each node is made (Aho et al. 2006, section 8.5.4). Only a constant zero
annihilates a product, so NaNs and infinities in the data survive.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kinegrad.compiler.ir.graph import BOOL
from kinegrad.compiler.ir.regions import RegionBuilder


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_CONSTANT_FOLDERS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "fabs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "rint": np.rint,
    "copysign": np.copysign,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
COMPARISONS = ("lt", "le", "eq", "ne")


class GraphBuilder(RegionBuilder):
    """A graph with one method per operation, which returns the simplest equivalent node.

    The operands of a commutative operation are sorted, so that value numbering finds both orders.
    """

    def __init__(self) -> None:
        super().__init__()
        self.false, self.true = self.const(False, BOOL), self.const(True, BOOL)
        self.active_mask = self.true  # the lanes that reach the code being built
        self._folded: dict[tuple[str, tuple[int, ...]], int] = {}
        self.unsaturated: dict[int, int] = {}  # for an index, what it was before it saturated
        self.calls: dict[Any, Any] = {}  # results of nested kernels, by arguments
        self.factors: dict[Any, Any] = {}  # each Cholesky factor's L D L^T form, by entries

    def const_like(self, i: int, x: Any) -> int:
        """The constant `x`, with the dtype of node `i`."""
        return self.const(x, self.dtype[i])

    def apply(self, op: str, *args: int) -> int:
        """Make an operation with constant folding, but with no other simplification."""
        dtype = self.dtype[args[0]]
        result = BOOL if op in COMPARISONS else dtype
        if args[0] not in self.value or args[-1] not in self.value:
            return self.node(op, result, args)
        if (op, args) not in self._folded:
            with np.errstate(all="ignore"):
                folded = _CONSTANT_FOLDERS[op](*(np.array(self.value[i], dtype) for i in args))
            self._folded[op, args] = self.const(folded.item(), result)
        return self._folded[op, args]

    def neg(self, a: int) -> int:
        return self.args[a][0] if self.op[a] == "neg" else self.apply("neg", a)

    def add(self, a: int, b: int) -> int:
        if self.value.get(a) == 0:
            return b
        if self.value.get(b) == 0:
            return a
        if self.op[b] == "neg":
            return self.apply("sub", a, self.args[b][0])
        if self.op[a] == "neg":
            return self.apply("sub", b, self.args[a][0])
        if a in self.value:
            return self.apply("add", min(a, b), max(a, b))
        return self.node("add", self.dtype[a], (a, b) if a < b else (b, a))

    def sub(self, a: int, b: int) -> int:
        if self.value.get(b) == 0:
            return a
        if self.value.get(a) == 0:
            return self.neg(b)
        if self.op[b] == "neg":
            return self.add(a, self.args[b][0])
        return self.apply("sub", a, b)

    def mul(self, a: int, b: int) -> int:
        if a in self.value:
            a, b = b, a
        factor = self.value.get(b)
        if factor is not None:
            if factor == 0 or self.value.get(a) == 1:
                return b
            if factor == 1 or self.value.get(a) == 0:
                return a
            if factor < 0 and a not in self.value and self.dtype[a][0] == "f":
                return self.neg(self.mul(a, self.neg(b)))
        # Factor signs out, so that sums absorb them and equal products are common subexpressions.
        if self.op[a] == "neg":
            return self.neg(self.mul(self.args[a][0], b))
        if self.op[b] == "neg":
            return self.neg(self.mul(a, self.args[b][0]))
        if a in self.value:
            return self.apply("mul", min(a, b), max(a, b))
        return self.node("mul", self.dtype[a], (a, b) if a < b else (b, a))

    def div(self, a: int, b: int) -> int:
        """Divide. For integers, `b` must be neither 0 nor -1."""
        divisor = self.value.get(b)
        if divisor == 1 or (divisor is None and self.value.get(a) == 0):
            return a
        # Strength reduction: the reciprocal of a power of two is exact.
        in_range = isinstance(divisor, float) and 2**-100 < abs(divisor) < 2**100
        if in_range and divisor and abs(math.frexp(divisor)[0]) == 0.5:
            return self.mul(a, self.const_like(a, 1 / divisor))
        return self.apply("div", a, b)

    def sum(self, terms: Iterable[int], dtype: str) -> int:
        result = self.const(0, dtype)
        for term in terms:
            result = self.add(result, term)
        return result

    def and_(self, a: int, b: int) -> int:
        """Bitwise and. `false` and `true` are nodes 0 and 1, so `min` finds a constant operand."""
        if self.dtype[a] == BOOL and (a == b or min(a, b) <= self.true):
            return self.false if self.false in (a, b) else max(a, b)
        return self.apply("and", min(a, b), max(a, b))

    def or_(self, a: int, b: int) -> int:
        if self.dtype[a] == BOOL and (a == b or min(a, b) <= self.true):
            return self.true if self.true in (a, b) else max(a, b)
        return self.apply("or", min(a, b), max(a, b))

    def not_(self, a: int) -> int:
        ones = self.const_like(a, -1)
        if self.op[a] == "xor" and self.args[a][1] == ones:
            return self.args[a][0]
        return self.apply("xor", a, ones)

    def select(self, condition: int, yes: int, no: int) -> int:
        if condition in self.value or yes == no:
            return no if condition == self.false else yes
        if self.dtype[yes] == BOOL:
            return self.or_(self.and_(condition, yes), self.and_(self.not_(condition), no))
        return self.node("select", self.dtype[yes], (condition, yes, no))

    def maximum(self, a: int, b: int) -> int:
        return self._extremum(a, b, self.or_, lambda x, y: self.apply("lt", x, y))

    def minimum(self, a: int, b: int) -> int:
        return self._extremum(a, b, self.and_, lambda x, y: self.apply("lt", y, x))

    def _extremum(
        self,
        a: int,
        b: int,
        logical: Callable[[int, int], int],
        is_beaten: Callable[[int, int], int],
    ) -> int:
        if self.dtype[a] == BOOL:
            return logical(a, b)
        if a in self.value:
            a, b = b, a
        take_b = is_beaten(a, b)  # false if `a` is NaN, so that NaN propagates
        if self.dtype[a][0] == "f":
            take_b = self.or_(take_b, self.apply("ne", b, b))
        return self.select(take_b, b, a)

    def convert(self, a: int, dtype: str) -> int:
        if self.dtype[a] == dtype:
            return a
        if dtype == BOOL:
            return self.nonzero(a)
        if self.dtype[a] == BOOL:
            return self.select(a, self.const(1, dtype), self.const(0, dtype))
        if a not in self.value:
            return self.node("convert", dtype, (a,))
        value = self.value[a]
        if self.dtype[a][0] == "f" and dtype[0] != "f":  # saturates, as in XLA
            limits = np.iinfo(dtype)
            value = int(min(max(value, limits.min), limits.max)) if value == value else 0
        with np.errstate(all="ignore"):
            return self.const(value, dtype)

    def nonzero(self, a: int) -> int:
        if self.op[a] == "select" and all(i in self.value for i in self.args[a][1:]):
            condition, yes, no = self.args[a]
            return self.select(condition, self.nonzero(yes), self.nonzero(no))
        return self.apply("ne", a, self.const_like(a, 0))
