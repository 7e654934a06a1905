"""Choosing between pytrees at run time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.jax_internals import while_loop
from kinegrad.dynamics.arrays import take

T = TypeVar("T")


def member(batch: T, index: Array) -> T:
    found: T = jax.tree.map(lambda x: take(x, index), batch)
    return found


def select(condition: Any, yes: T, no: T) -> T:
    chosen: T = jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
    return chosen


def when(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds. Unlike `cond`, it skips the work under `vmap` too."""
    found: T = while_loop(lambda c: c[0], lambda c: (False, change(c[1])), (condition, value))[1]
    return found
