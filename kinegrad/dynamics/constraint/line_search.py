"""The contact solver's line search: a one-dimensional Newton's method, safeguarded by bisection.

The cost along a direction, phi(alpha) = cost(qacc + alpha * direction), is convex, so its minimum
is the root of phi'. Only phi' and phi'' are evaluated. The search starts at the full step, and ends
at the strong Wolfe curvature condition (Nocedal and Wright 2006, section 3.1), with a constant so
small that it is nearly exact. There is no test of sufficient decrease.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint import friction_cones
from kinegrad.dynamics.constraint.friction_cones import FrictionCone
from kinegrad.dynamics.constraint.rows import ConstraintRows, RowGroups
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics import loops

_MIN_DECREMENT = 1e-3  # the squared Newton decrement that ends a solve, over the cost's rounding
_MAX_TRIALS = 60  # a guard against rounding: searches end long before it
_CURVATURE_CONDITION = 1e-2  # stop once |phi'(alpha)| is at most this fraction of |phi'(0)|

# From a step length alpha to phi', phi'' and whether phi is not one quadratic between 0 and alpha.
LineDerivatives = Callable[[Array], tuple[Array, Array, Array]]


class ContactLine(NamedTuple):
    """The contacts along the line, on which their accelerations are `start + alpha * rate`."""

    filled: Array  # the number of slots in use
    cones: FrictionCone
    start: Array  # (slots, dimension): J @ qacc
    rate: Array  # (slots, dimension): J @ direction


def line_derivatives(
    s: Structure,
    constraints: RowGroups,
    line: ContactLine | None,
    qacc: Array,
    direction: Array,
    gauss_d1: Array,
    gauss_d2: Array,
) -> LineDerivatives:
    """`gauss_d1` and `gauss_d2` are what the cost's Gauss term adds to phi'(0) and to phi''."""

    def derivatives(alpha: Array) -> tuple[Array, Array, Array]:
        def of_rows(rows: ConstraintRows) -> tuple[Array, Array, Array]:
            before, rate = rows.unclamped_force(qacc), rows.jacobian @ direction
            after = before - alpha * (rows.efc_d * rate)
            crosses_low = (before < rows.low) != (after < rows.low)
            crosses_high = (before > rows.high) != (after > rows.high)
            crosses = jnp.any((crosses_low | crosses_high) & (rows.low < rows.high))
            return rate @ rows.clamped(after), rate @ (rows.active_d(after) * rate), crosses

        def add_contact(total: Any, cone: FrictionCone, before: Array, rate: Array) -> Any:
            after = before + alpha * rate
            force, hessian = friction_cones.directional_terms(s, cone, after, rate)
            nonlinear = friction_cones.is_nonlinear(s, cone, before, after)
            return total[0] - force, total[1] + hessian, total[2] | nonlinear

        force, hessian, nonlinear = constraints.total(of_rows)
        total = gauss_d1 + alpha * gauss_d2 - force, gauss_d2 + hessian, nonlinear
        if line is None:
            return total
        return loops.fold(line.filled, add_contact, total, line.cones, line.start, line.rate)

    return derivatives


def search(derivatives: LineDerivatives, d1_at_zero: Array, needed: Array) -> tuple[Array, Array]:
    """The step length that minimises the cost, and whether the cost was not quadratic up to 1.

    If it was quadratic, the full Newton step is the exact solution. Unless the search is `needed`,
    the result is the full step and False.
    """

    def trial(carry: Any) -> Any:
        alpha, low, high, _, trials, any_nonlinear = carry
        d1, d2, nonlinear = derivatives(alpha)
        low, high = jnp.where(d1 < 0, alpha, low), jnp.where(d1 < 0, high, alpha)
        any_nonlinear |= nonlinear
        newton = alpha - d1 / d2
        proposal = jnp.where((low < newton) & (newton < high), newton, (low + high) / 2)
        running = any_nonlinear & (jnp.abs(d1) > -_CURVATURE_CONDITION * d1_at_zero)
        running &= jnp.isfinite(proposal) & (trials < _MAX_TRIALS)
        return jnp.where(running, proposal, alpha), low, high, running, trials + 1, any_nonlinear

    one = jnp.ones_like(d1_at_zero)
    start = (one, 0 * one, jnp.inf * one, needed, jnp.int32(0), jnp.array(False))
    alpha, *_, nonlinear = jax.lax.while_loop(lambda carry: carry[3], trial, start)
    return alpha, nonlinear


def step_length(
    derivatives: LineDerivatives, decrement: Array, cost_size: Array
) -> tuple[Array, Array]:
    """`search` along a Newton step, whose squared Newton `decrement` is given."""
    # A smaller step changes the cost by less than rounding, and leaves its square as the error.
    significant = decrement > np.finfo(decrement.dtype).eps * _MIN_DECREMENT * cost_size
    return search(derivatives, -decrement, significant)
