"""Constraints as pytrees, and a list of them stacked into p rows at each knot.

`ConstraintSet.penalty` gives the Powell-Hestenes-Rockafellar augmented Lagrangian (Nocedal and
Wright 2006, sections 17.3 and 17.4) as a least-squares term.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.compiler import kernel
from kinegrad.control.costs import expansion
from kinegrad.control.costs.arguments import as_params
from kinegrad.control.costs.expansion import CONTROL
from kinegrad.control.costs.terms import Cost, least_squares
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.precision import full_precision


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Constraint:
    """A function `constraint(sys, state, ctrl)` to a vector that must be zero, or at most zero.

    Without `ctrl` (nu,), the control is `state.ctrl`. The functions of `constraints` build one.
    It is an immutable pytree, so new `params` cause no recompile.
    """

    name: str = field(metadata={"static": True})
    is_equality: bool = field(metadata={"static": True})
    final: bool = field(metadata={"static": True})
    arguments: tuple[str, ...] = field(metadata={"static": True})  # of `fn`, after sys and state
    fn: Callable[..., Any]
    params: Any
    # The size of a large violation, in the constraint's units. It sets the initial penalty.
    violation_scale: float = field(default=1.0, metadata={"static": True})
    # How far inside an inequality's bound the penalty's curvature lasts. See `_shifted_violation`.
    curvature_band: float = field(default=0.0, metadata={"static": True})
    labels: tuple[str, ...] = field(default=(), metadata={"static": True})  # as in a cost's term

    @full_precision
    def __call__(self, sys: System, state: State, ctrl: Any = None) -> Array:
        ctrl = state.ctrl if ctrl is None else checks.as_floats("ctrl", ctrl, (sys.nu,))
        available = {"ctrl": ctrl, "params": self.params}
        result = self.fn(sys, state, *(available[name] for name in self.arguments))
        values = checks.as_array(f"the result of {self.name}", result)
        if values.dtype == bool:
            raise ArgumentError(
                f"The constraint {self.name} returns a truth value. For a <= b, return a - b."
            )
        return jnp.ravel(checks.as_floats(self.name, values))


def as_constraints(constraints: Any) -> tuple[Constraint, ...]:
    if constraints is None:
        return ()
    items = constraints if isinstance(constraints, list | tuple) else (constraints,)
    for item in items:
        source = "constraints.inequality(fn, params) or constraints.equality(fn, params)"
        checks.check_type("each of constraints", item, Constraint, source)
    return tuple(items)


@jax.tree_util.register_static
@dataclass(frozen=True)
class RowLayout:
    """The number of rows of each constraint, and the knots at which it applies.

    One that reads the control applies at each knot but the last. Any other applies at each knot but
    the first, whose state is fixed.
    """

    sizes: tuple[int, ...]
    on_control: tuple[bool, ...]  # whether each reads the control
    remembers_control: bool  # whether any reads the previous control, `state.ctrl`


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ConstraintSet:
    parts: tuple[Constraint, ...]
    layout: RowLayout

    @staticmethod
    def of(parts: tuple[Constraint, ...], sys: System, state: State) -> ConstraintSet:
        sizes, dependencies = [], []
        for part in parts:
            sizes.append(jax.eval_shape(_evaluate, part, sys, state, state.ctrl).size)
            term = least_squares(part.name, 1.0, _as_residual, as_params(part))
            dependencies.append(expansion.read_by(term, sys, state))
            if part.final and CONTROL in dependencies[-1]:
                raise ArgumentError(
                    f"No control is applied at the end, so {part.name} must ignore ctrl, or drop "
                    "final=True. The last control is state.ctrl."
                )
            if "qacc_warmstart" in dependencies[-1]:
                expansion.refuse_acceleration(term, sys, state, "constraint")
        on_control = tuple(CONTROL in names for names in dependencies)
        remembers = any("ctrl" in names for names in dependencies)
        return ConstraintSet(parts, RowLayout(tuple(sizes), on_control, remembers))

    def _per_row(self, flags: Any) -> np.ndarray:
        return np.repeat(np.array(flags, bool), np.array(self.layout.sizes, int))

    @property
    def equalities(self) -> np.ndarray:
        """(p,): whether each row is an equality."""
        return self._per_row([part.is_equality for part in self.parts])

    @property
    def violation_scale(self) -> float:
        return min((part.violation_scale for part in self.parts), default=1.0)

    def applies(self, horizon: int) -> np.ndarray:
        """(horizon + 1, p): whether each row applies at each knot."""
        knot = np.arange(horizon + 1)[:, None]
        along = np.where(self._per_row(self.layout.on_control), knot < horizon, knot > 0)
        return np.where(self._per_row([part.final for part in self.parts]), knot == horizon, along)

    def along_path(self, sys: System, state: State, ctrl: Array) -> Array:
        """The rows (p,) at a knot before the last, with zeros for the final constraints."""
        return self._values([not part.final for part in self.parts], sys, state, ctrl)

    def at_end(self, sys: System, state: State, ctrl: Array) -> Array:
        """The rows (p,) at the last knot, with zeros for the constraints on controls."""
        return self._values([not flag for flag in self.layout.on_control], sys, state, ctrl)

    def _values(self, selected: list[bool], *args: Any) -> Array:
        rows = zip(self.parts, self.layout.sizes, selected, strict=True)
        values = [_evaluate(part, *args) if keep else jnp.zeros(size) for part, size, keep in rows]
        return jnp.concatenate([jnp.zeros(0), *values])

    def penalty(self, shift: Array, weight: Array, applies: Any, final: bool) -> Cost:
        """The augmented Lagrangian's terms at one knot, as a sum of squares less a constant.

        shift: (p,), the multipliers divided by the penalty parameter `weight`.
        applies: (p,), this knot's row of `applies`.
        """
        fn = _terminal_penalty_residual if final else _path_penalty_residual
        return least_squares("penalty", weight, fn, as_params((self, shift, jnp.asarray(applies))))

    def shifted(self, multipliers: Array, times: Array) -> Array:
        """An earlier plan's multipliers, interpolated for a warm start.

        times: those of the new knots, counted in knots of the earlier plan. The multipliers of
            final constraints stay at the last knot.
        """
        old, new = self.applies(len(multipliers) - 1), self.applies(len(times) - 1)
        first, last = old.argmax(0), len(old) - 1 - old[::-1].argmax(0)
        clipped = jnp.clip(times[:, None], first, last)
        below = jnp.floor(clipped).astype(jnp.int32)
        low, high = (
            jnp.take_along_axis(multipliers, k, 0) for k in (below, jnp.minimum(below + 1, last))
        )
        return jnp.where(new, low + (clipped - below) * (high - low), 0.0)


@kernel
def _evaluate(constraint: Constraint, sys: System, state: State, ctrl: Array) -> Array:
    return constraint(sys, state, ctrl)


def _as_residual(sys: System, state: State, ctrl: Array, constraint: Constraint) -> Array:
    return _evaluate(constraint, sys, state, ctrl)


def _shifted_violation(
    values: Array, constraints: ConstraintSet, shift: Array, applies: Array
) -> Array:
    """c + λ/μ for equalities, and max(c + λ/μ, 0) for inequalities.

    Where hundreds of rows lie at their bounds, one that has only just become inactive cuts the next
    step short. So a row with a band keeps a curvature that fades like a log barrier's. It adds
    nothing to the gradient, and so does not move the optimum.
    """
    shifted, inside = values + shift, jnp.zeros_like(values)
    band = np.repeat([part.curvature_band for part in constraints.parts], constraints.layout.sizes)
    if band.any():
        fixed = jax.lax.stop_gradient(shifted)
        fading = band / (np.where(band > 0, band, 1.0) + jnp.abs(fixed))
        inside = jnp.where(band > 0, fading * (shifted - fixed), 0.0)
    # A NaN fails this comparison, so it counts as active and reaches the result.
    inactive = ~constraints.equalities & (shifted <= 0)
    return jnp.where(applies, jnp.where(inactive, inside, shifted), 0.0)


def _path_penalty_residual(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    return _shifted_violation(params[0].along_path(sys, state, ctrl), *params)


def _terminal_penalty_residual(sys: System, state: State, ctrl: Array, params: Any) -> Array:
    return _shifted_violation(params[0].at_end(sys, state, ctrl), *params)
