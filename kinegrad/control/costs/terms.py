"""What a cost is: a weighted sum of least-squares terms and scalar terms.

Costs are pytrees whose leaves are the weights and targets, so changing those causes no recompile.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad import checks
from kinegrad.checks import accepts, name_of
from kinegrad.control.costs.arguments import broadcast, non_negative
from kinegrad.control.costs.robust import RobustNorm
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.precision import full_precision


class Cost:
    """A function `cost(sys, state, ctrl)` to a scalar. Costs add, and scale by a number.

    Without `ctrl` (nu,), as in a final cost, the control is `state.ctrl`.
    """

    __array_ufunc__ = None  # makes NumPy defer to `__rmul__` in `number * cost`

    @property
    def terms(self) -> tuple[Term, ...]:
        """The terms that this cost is the sum of."""
        raise NotImplementedError

    @full_precision
    def __call__(self, sys: System, state: State, ctrl: Any = None) -> Array:
        ctrl = state.ctrl if ctrl is None else checks.as_floats("ctrl", ctrl, (sys.nu,))
        return sum((term.value(sys, state, ctrl) for term in self.terms), jnp.zeros(()))

    def __add__(self, other: Any) -> Cost:
        is_zero = isinstance(other, int) and other == 0  # the built-in `sum` starts from 0
        return self if is_zero else Sum(self.terms + as_cost("a cost term", other).terms)

    def __radd__(self, other: Any) -> Cost:
        return self.__add__(other)

    def __mul__(self, factor: Any) -> Cost:
        factor = checks.as_floats("a cost's factor", factor, ())
        if any(isinstance(term, LeastSquaresTerm) for term in self.terms):
            non_negative("the factor of a sum of squares", factor)
        return Sum(tuple(dataclasses.replace(t, weight=factor * t.weight) for t in self.terms))

    __rmul__ = __mul__


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sum(Cost):
    parts: tuple[Term, ...]

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.parts


@dataclass(frozen=True, eq=False)
class Term(Cost):
    name: str = field(metadata={"static": True})
    weight: Array

    @property
    def terms(self) -> tuple[Term, ...]:
        return (self,)

    def value(self, sys: System, state: State, ctrl: Array) -> Array:
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LeastSquaresTerm(Term):
    """Half the weighted sum of squares of the residuals `fn(sys, state, ctrl, params)`.

    With a `norm`, that takes the place of half the square.
    labels: the name by which a controller tunes `params`, or one for each item of that tuple.
    """

    fn: Callable[..., Any]
    params: Any
    norm: RobustNorm | None = field(default=None, kw_only=True)
    labels: tuple[str, ...] = field(default=(), kw_only=True, metadata={"static": True})

    @property
    def weights(self) -> dict[str, Array]:
        """The fields that may each be a scalar, or have the shape that `weight_shapes` gives."""
        return {"weight": self.weight}

    def weight_shapes(self, sys: System, state: State) -> tuple[tuple[int, ...], ...]:
        residual = self.fn(sys, state, state.ctrl, self.params)
        return (checks.as_floats(f"the result of {self.name}", residual).shape,)

    def residual(self, sys: System, state: State, ctrl: Array) -> Array:
        """The residuals, as a vector."""
        return self.residual_and_weight(sys, state, ctrl)[0]

    def residual_and_weight(self, sys: System, state: State, ctrl: Array) -> tuple[Array, Array]:
        """The residuals and their weights, as vectors."""
        residual = checks.as_floats(
            f"the result of {self.name}", self.fn(sys, state, ctrl, self.params)
        )
        weight = broadcast(f"the weight of {self.name}", self.weight, residual.shape)
        return jnp.ravel(residual), jnp.ravel(weight)

    def value(self, sys: System, state: State, ctrl: Array) -> Array:
        residual, weight = self.residual_and_weight(sys, state, ctrl)
        if self.norm is None:
            return jnp.sum(weight * residual**2) / 2
        return jnp.sum(weight * self.norm.value(residual))

    def reweighted(self, sys: System, state: State, ctrl: Array) -> tuple[Array, Array]:
        """The residuals and their IRLS weights.

        A plain sum of squares with these weights has this term's gradient at this point.
        """
        residual, weight = self.residual_and_weight(sys, state, ctrl)
        return residual, weight if self.norm is None else weight * self.norm.weight(residual)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Scalar(Term):
    """The weight times `fn(sys, state, ctrl)`, or times `fn(sys, state)`."""

    fn: Callable[..., Any]
    takes_ctrl: bool = field(metadata={"static": True})

    def value(self, sys: System, state: State, ctrl: Array) -> Array:
        args = (sys, state, ctrl) if self.takes_ctrl else (sys, state)
        result = checks.as_floats(f"the result of {self.name}", self.fn(*args))
        if result.size != 1:
            raise ArgumentError(
                f"The cost {self.name} returns shape {result.shape}, but must return a scalar. "
                "For a vector of residuals, use costs.residual."
            )
        value: Array = self.weight * result.reshape(())
        return value


def as_pytree(fn: Any) -> Callable[..., Any]:
    """Wrap a plain function as static data. A callable pytree keeps its arrays traced."""
    if not callable(fn):
        raise ArgumentError(f"A cost must be a function or a term from costs, not {fn!r:.60}.")
    wrapped: Callable[..., Any] = (
        jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn
    )
    return wrapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class UserFunction:
    """Marks a function whose captured values may change, so that each plan reads them anew.

    See `transcription.closures`.
    """

    fn: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)


def user_function(fn: Any) -> UserFunction:
    return UserFunction(as_pytree(fn))


def as_cost(name: str, cost: Any, final: bool = False) -> Cost:
    """`cost` itself, or a scalar term for a plain function.

    final: whether a function that accepts either signature is called without `ctrl`.
    """
    if isinstance(cost, Cost):
        return cost
    fn = user_function(cost)
    arities = [arity for arity in ((2, 3) if final else (3, 2)) if accepts(cost, arity)]
    if not arities:
        raise ArgumentError(f"{name} must take (sys, state, ctrl), or (sys, state).")
    return Scalar(name_of(cost), checks.as_floats("weight", 1.0), fn, arities[0] == 3)


def least_squares(name: str, weight: Any, fn: Any, params: Any, *labels: str) -> LeastSquaresTerm:
    """The term with the residuals `fn(sys, state, ctrl, params)`. Library terms are built so.

    `fn` is static and must be hashable. `weight` and `params` are traced.
    """
    weight = non_negative("weight", weight)
    return LeastSquaresTerm(name, weight, as_pytree(fn), params, labels=labels)
