"""Pytrees: choosing between them at run time, and their size in bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from kinegrad.numerics.arrays import take
from kinegrad.numerics.jax_shims import while_loop

T = TypeVar("T")


def member(batch: T, index: Array) -> T:
    """Row `index` of each leaf."""
    result: T = jax.tree.map(lambda x: take(x, index), batch)
    return result


def when(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds. Otherwise `value`.

    Unlike `cond`, it also skips the work under `vmap`, if no member of the batch needs it.
    """
    result: T = while_loop(lambda c: c[0], lambda c: (False, change(c[1])), (condition, value))[1]
    return result


def replace_if(condition: Array, new: T, value: T) -> T:
    """`pick(condition, new, value)` for large trees, without a pass over each leaf's elements."""
    return when(condition, lambda _: new, value)


def bytes_of(tree: Any) -> int:
    """What the arrays of a pytree take, or would take if it holds only their shapes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
