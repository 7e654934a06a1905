"""One interface to optax's optimisers and projected L-BFGS."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.control.solvers import lbfgs
from kinegrad.control.solvers.lbfgs import Objective, held_by_bounds
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import clamp


class BoundedOptimizer(NamedTuple):
    """Its steps stay within bounds. The objective may change whenever `init` is called again."""

    init: Callable[[Array], Any]  # the optimiser's state at x
    step: Callable[[Objective, Array, Any], tuple[Array, Any]]  # the next x and state
    monotone: bool  # whether each step is meant to lower the objective


def check_optimizer(name: str, value: Any) -> Any:
    is_optax = isinstance(value, tuple) and hasattr(value, "init") and hasattr(value, "update")
    if value is not None and not is_optax:
        raise ArgumentError(
            f"{name} must be one from optax, such as optax.adam(0.05), or None for "
            f"bounded L-BFGS, not {value!r:.60}."
        )
    return value


def bounded(optimizer: Any, low: Array, high: Array) -> BoundedOptimizer:
    """An optimiser from optax, projected onto the bounds, or L-BFGS for None."""
    if optimizer is not None:
        return _projected(optimizer, low, high)
    step = functools.partial(lbfgs.step, low=low, high=high)
    return BoundedOptimizer(lbfgs.init, step, monotone=True)


def _projected(optimizer: Any, low: Array, high: Array) -> BoundedOptimizer:
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    def step(objective: Objective, x: Array, state: Any) -> tuple[Array, Any]:
        value, gradient = jax.value_and_grad(objective)(x)
        # The gradient of a variable on an active bound would mislead momentum and line searches.
        held = held_by_bounds(x, gradient, low, high)
        gradient = jnp.where(held, 0.0, gradient)
        extras = {
            "value": value,
            "grad": gradient,
            "value_fn": lambda y: objective(jnp.where(held, x, clamp(y, low, high))),
        }
        update, state = optimizer.update(gradient, state, x, **extras)
        return jnp.where(held, x, clamp(x + update, low, high)), state

    return BoundedOptimizer(optimizer.init, step, monotone=False)
