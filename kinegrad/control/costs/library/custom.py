"""Terms that are made from the user's functions, or from other terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.checks import accepts, name_of
from kinegrad.control.costs.arguments import Weight, as_params, finite
from kinegrad.control.costs.robust import RobustNorm
from kinegrad.control.costs.terms import (
    Cost,
    LeastSquaresTerm,
    Sum,
    as_cost,
    least_squares,
    user_function,
)
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.robust_norms import NORMS


def residual(fn: Callable[..., Any], params: Any = None, *, weight: Weight = 1.0) -> Cost:
    """Your own residuals `fn(sys, state, ctrl, params)`, minimised by Gauss-Newton.

    params: any pytree of arrays. It is traced, so new values cause no recompile.
    weight: a scalar, or an array shaped like the residuals.
    """
    if callable(fn) and not accepts(fn, 4):
        raise ArgumentError(f"{name_of(fn)} must take (sys, state, ctrl, params).")
    return least_squares(name_of(fn), weight, user_function(fn), as_params(params), "params")


def scalar(fn: Callable[..., Any], *, weight: ArrayLike = 1.0) -> Cost:
    """`weight` times your own scalar `fn(sys, state, ctrl)`, expanded with its exact Hessian.

    A plain function is wrapped in this wherever a cost is expected.
    """
    return as_cost("fn", fn) * weight


def robust(cost: Cost, scale: Weight, norm: str = "huber") -> Cost:
    """`cost`, with residuals beyond `scale` counting for less than their square.

    scale: in the residuals' units; a scalar, or one for each residual.
    norm: "huber" and the smooth "soft_l1" grow linearly, and "cauchy" logarithmically.
    """
    checks.check_type("cost", cost, Cost, "a term from costs")
    if norm not in NORMS:
        raise checks.unknown_name("norm", norm, NORMS)
    scales = finite("scale", scale)
    if not is_tracer(scales) and np.any(np.asarray(scales) <= 0):
        raise ArgumentError(f"scale must be above 0, not {scale}.")
    terms = []
    for term in cost.terms:
        if not isinstance(term, LeastSquaresTerm):
            raise ArgumentError(f"{term.name} has no residuals. Write it with costs.residual.")
        terms.append(dataclasses.replace(term, norm=RobustNorm(norm, scales)))
    return terms[0] if len(terms) == 1 else Sum(tuple(terms))
