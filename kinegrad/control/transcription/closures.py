"""Closure conversion of users' functions in costs, constraints and dynamics.

`jit` would freeze the values that a function captures when it is first traced. So each plan
replaces the function by a `Snapshot`, whose captured values are pytree leaves.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import jax

from kinegrad.compiler.snapshots import Snapshot, snapshot
from kinegrad.control.constraints.terms import Constraint
from kinegrad.control.costs.terms import Scalar, Sum, UserFunction
from kinegrad.control.transcription.fingerprints import fingerprint
from kinegrad.control.transcription.user_dynamics import Dynamics
from kinegrad.dynamics.system import System
from kinegrad.numerics.jax_shims import is_eager, spec_of
from kinegrad.numerics.precision import full_precision

T = TypeVar("T")


def convert_closures(owner: T, sys: System) -> T:
    """A cost, constraints or dynamics, with a snapshot in place of each of the user's functions.

    The result suits only systems with the structure of `sys`. Anything else is returned as it is.
    """
    converted: Any = owner
    if isinstance(owner, Sum):
        parts = convert_closures(owner.parts, sys)
        converted = owner if parts is owner.parts else Sum(parts)
    elif isinstance(owner, tuple):
        items = tuple(convert_closures(part, sys) for part in owner)
        converted = owner if all(a is b for a, b in zip(items, owner, strict=True)) else items
    elif isinstance(getattr(owner, "fn", None), UserFunction):
        converted = _with_snapshot(owner, sys)
    result: T = converted
    return result


def code_of_functions(owner: Any) -> Iterator[Any]:
    """What defines each function that `convert_closures` would trace, apart from its values."""
    if isinstance(owner, Sum | tuple):
        for part in owner.parts if isinstance(owner, Sum) else owner:
            yield from code_of_functions(part)
    elif isinstance(getattr(owner, "fn", None), UserFunction):
        fn = owner.fn.fn
        while isinstance(fn, functools.partial):
            fn = fn.func
        yield getattr(fn, "__code__", type(fn))


def _with_snapshot(owner: Any, sys: System) -> Any:
    if isinstance(owner, Scalar):
        arguments: tuple[str, ...] = ("ctrl",) * owner.takes_ctrl
    elif isinstance(owner, Constraint):
        arguments = owner.arguments
    elif isinstance(owner, Dynamics):
        arguments = ("ctrl", *["params"] * owner.takes_params)
    else:
        arguments = ("ctrl", "params")
    fn = _snapshot(owner.fn.fn, sys, arguments, getattr(owner, "params", None))
    if isinstance(owner, Dynamics):
        return Dynamics.tree_unflatten(owner.takes_params, (fn, owner.params))
    return dataclasses.replace(owner, fn=fn)


def _snapshot(fn: Any, sys: System, arguments: tuple[str, ...], params: Any) -> Snapshot:
    """Trace `fn`, unless a function with the same fingerprint was traced for the same types.

    arguments: the names of those that `fn` takes after the system and the state.
    """
    slot: list[Snapshot] = []
    if is_eager() and (key := fingerprint(fn)) is not None:
        leaves, tree = jax.tree.flatten(params)
        types = tuple(map(spec_of, leaves))
        slot = _cache_slot(
            (key, sys.structure, arguments, tree, types, jax.config.read("jax_enable_x64"))
        )
    if not slot:
        state = sys.state()
        extra = [state.ctrl if name == "ctrl" else params for name in arguments]
        slot.append(full_precision(snapshot)(fn, sys, state, *extra))
    return slot[0]


@functools.lru_cache(64)
def _cache_slot(key: Hashable) -> list[Snapshot]:
    """A list that is empty for a new key, and in which the caller then stores the snapshot."""
    return []
