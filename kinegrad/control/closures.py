"""Traced values that a user's functions close over, as leaves that a derivative rule can see."""

from __future__ import annotations

from typing import Any, TypeVar

import jax
from jax.tree_util import Partial

from kinegrad.compiler.jax_internals import as_function, lift_tracers

T = TypeVar("T")


def with_closures_as_leaves(owners: T, *args: Any) -> T:
    """`owners`, with each function that closes over traced values replaced by one that holds them.

    owners: tuples of pytrees that take `args`, and keep their functions as `Partial`s.
    """

    def is_function(x: Any) -> bool:
        return isinstance(x, Partial)

    def converted(owner: Any) -> Any:
        leaves, tree = jax.tree.flatten(owner, is_function)
        found = dict(enumerate(leaves))

        def watched(place: int, fn: Partial) -> Partial:
            def call(*given: Any) -> Any:
                found[place] = _opened(fn, given)
                return fn(*given)

            return Partial(call)

        # Only a call of the owner shows the arguments with which to trace each of its functions.
        if lift_tracers(jax.make_jaxpr(_apply)(owner, *args))[1]:
            spies = [watched(k, x) if is_function(x) else x for k, x in found.items()]
            jax.eval_shape(jax.tree.unflatten(tree, spies), *args)
        return jax.tree.unflatten(tree, list(found.values()))

    result: T = jax.tree.map(converted, owners, is_leaf=callable)
    return result


def _apply(fn: Any, *args: Any) -> Any:
    return fn(*args)


def _opened(fn: Partial, example: tuple[Any, ...]) -> Partial:
    jaxpr, shapes = jax.make_jaxpr(_apply, return_shape=True)(fn, *example)
    jaxpr, captured = lift_tracers(jaxpr)
    nesting = jax.tree.structure(shapes)

    def call(*given: Any) -> Any:
        return jax.tree.unflatten(nesting, as_function(jaxpr)(*jax.tree.leaves(given)))

    return Partial(call, captured, jax.tree.leaves(fn)) if captured else fn
