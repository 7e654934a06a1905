"""The numbers of a task that can change with no recompile, by name. See docs/tuning.md."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from kinegrad import checks
from kinegrad.control.costs.references import ReferenceTrajectory
from kinegrad.control.costs.terms import LeastSquaresTerm
from kinegrad.control.costs.walking.command import Command
from kinegrad.control.mpc.closed_loop.receding_horizon import PlanningTask
from kinegrad.dynamics.legged.gaits import Gait
from kinegrad.dynamics.model.state import State
from kinegrad.errors import ArgumentError


class Domain(NamedTuple):
    """The values that are allowed. `holds` takes an array of NumPy or JAX, and gives bools."""

    text: str
    holds: Callable[[Any], Any]


FINITE = Domain("finite", lambda x: abs(x) < np.inf)
NON_NEGATIVE = Domain("finite and at least 0", lambda x: (x >= 0) & (x < np.inf))
POSITIVE = Domain("finite and above 0", lambda x: (x > 0) & (x < np.inf))
DIRECTION = Domain("finite and not zero", lambda x: POSITIVE.holds(abs(x).sum(-1)))
_NUMBER = Domain("a number", lambda x: x == x)
_WHOLE = Domain("a whole number", lambda x: (x % 1 == 0) & (abs(x) < 2**24))
_BOUND = Domain("at least 0", lambda x: x >= 0)
_INCREASING = Domain("increasing", lambda x: (x[1:] > x[:-1]).all() & FINITE.holds(x))
_DOMAINS = {  # by label. Any other is finite.
    **dict.fromkeys(("params", "low", "high"), _NUMBER),
    **dict.fromkeys(("limit", "tolerance"), _BOUND),
    **dict.fromkeys(("margin", "radius", "time_constant"), NON_NEGATIVE),
    **dict.fromkeys(("axis", "toward", "orientation.target"), DIRECTION),
    **dict.fromkeys(("walking.frequency", "period", "scale"), POSITIVE),
    **dict.fromkeys(("gait.frequency", "walking.lift"), NON_NEGATIVE),
    "duty": Domain("above 0 and below 1", lambda x: (x > 0) & (x < 1)),
    "max_speed": Domain("above 0", lambda x: x > 0),
}


class Tunable(NamedTuple):
    """places: among the leaves of a task's options. Each of them holds the same value.

    frame, joints: those that its term was given by name, if any.
    """

    places: tuple[Any, ...]
    domain: Domain
    is_weight: bool = False
    frame: str | None = None
    joints: tuple[str | int, ...] | None = None


_Found = Iterator[tuple[str, Tunable]]


def _leaves(name: str, value: Any, domain: Domain) -> _Found:
    """The arrays in `value`, whose leaves are their own places."""
    if isinstance(value, State):
        yield from _leaves(name, {k: getattr(value, k) for k in ("qpos", "qvel", "act")}, domain)
    elif isinstance(value, ReferenceTrajectory):
        yield from _leaves(f"{name}.times", value.times, _INCREASING)
        yield from _leaves(f"{name}.values", value.values, domain)
        yield from _leaves(f"{name}.period", value.period, POSITIVE)
    elif isinstance(value, int):
        yield name, Tunable((value,), domain)
    else:
        for path, child in jax.tree.leaves_with_path(value, lambda x: x is not value):
            yield from _leaves(f"{name}.{jax.tree_util.keystr(path, simple=True)}", child, domain)


def _labelled(prefix: str, kind: str, labelled: Mapping[str, Any]) -> _Found:
    for label, value in labelled.items():
        domain = _DOMAINS.get(f"{kind}.{label}", _DOMAINS.get(label, FINITE))
        yield from _leaves(prefix + label, value, domain)


def _of_parts(prefix: str, parts: Any) -> _Found:
    """Of the terms of a cost, or of constraints. A name that recurs is numbered."""
    seen: Counter[str] = Counter()
    for part in parts:
        seen[part.name] += 1
        name = prefix + part.name + (f"_{seen[part.name]}" if seen[part.name] > 1 else "")
        if isinstance(part, LeastSquaresTerm):
            for label, place in part.weights.items():
                yield f"{name}.{label}", Tunable((place,), NON_NEGATIVE, True)
            yield from _labelled(f"{name}.", part.name, {"scale": part.norm and part.norm.scale})
        elif hasattr(part, "weight"):
            yield f"{name}.weight", Tunable((part.weight,), FINITE, True)
        if labels := getattr(part, "labels", ()):
            items = part.params if len(labels) > 1 else [part.params]
            frame, joints = (getattr(part.fn, field, None) for field in ("frame", "joints"))
            for key, x in _labelled(f"{name}.", part.name, dict(zip(labels, items, strict=True))):
                yield key, x._replace(frame=frame, joints=joints)
        for node in jax.tree.leaves(part, lambda x: isinstance(x, Command | Gait)):
            if isinstance(node, Command | Gait):
                yield from _labelled("walking.", "walking", node._asdict())


def _all(options: dict[str, Any]) -> _Found:
    if "goal" in options:
        yield from _leaves("goal", options["goal"], FINITE)
        for name, place in options["weights"]._asdict().items():
            if name != "final" or "final_cost" not in options:
                yield f"{name}.weight", Tunable((place,), NON_NEGATIVE, True)
    for prefix, name in (("", "cost"), ("final.", "final_cost")):
        if name in options:
            yield from _of_parts(prefix, options[name].terms)
    yield from _of_parts("constraints.", options.get("constraints", ()))
    yield from _labelled("", "", {"max_speed": options.get("max_speed")})
    if options.get("dynamics") is not None:
        yield from _labelled("dynamics.", "", {"params": options["dynamics"].params})


@functools.lru_cache(16)
def _candidates(tree: Any) -> tuple[tuple[str, Tunable], ...]:
    """The walk takes as long as a call of a small controller, and only the structure decides it."""
    return (*_all(tree.unflatten(range(tree.num_leaves))),)


def tunables(task: PlanningTask) -> dict[str, Tunable]:
    """Equal targets that several terms have under one name are one tunable, so they stay equal.

    That covers a walk's command, and a final term that repeats a running one.
    """
    leaves, tree = jax.tree.flatten(task.options)
    found: dict[str, Tunable] = {}
    for name, new in _candidates(tree):
        leaf, twin = leaves[new.places[0]], found.get(key := name.removeprefix("final."))
        if twin and not new.is_weight and _are_equal(leaves[twin.places[0]], leaf):
            found[key] = Tunable(twin.places + new.places, *twin[1:])
            continue
        value = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        kind, is_unused = value.dtype.kind, name.endswith("activation_weight") and not task.sys.na
        if not value.size or kind == "b" or is_unused:
            continue
        if name in found:
            name = next(x for k in itertools.count(2) if (x := f"{name}_{k}") not in found)
        found[name] = new if kind == "f" else new._replace(domain=_WHOLE)
    return found


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)


def values_of(task: PlanningTask) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves(task.options)
    return {name: np.array(leaves[x.places[0]]) for name, x in tunables(task).items()}


def checked_values(task: PlanningTask, values: Any) -> dict[str, np.ndarray]:
    """Copies of a user's values, in the shapes and types that `task` has for them."""
    checks.check_type("values", values, Mapping, 'a dictionary, such as {"reach.weight": 2}')
    known, leaves, result = tunables(task), jax.tree.leaves(task.options), {}
    for name, given in values.items():
        if name not in known:
            raise checks.unknown_name("tunable", name, known)
        value = np.asarray(checks.as_floats(name, given))
        like = np.asarray(leaves[known[name].places[0]])
        if value.ndim or not known[name].is_weight:
            checks.check_shape(name, value, like.shape, "this controller")
        if not np.all(known[name].domain.holds(value)):
            raise ArgumentError(f"{name} must be {known[name].domain.text}, not {given}.")
        result[name] = np.full(like.shape, value, like.dtype)
    return result


def with_values(task: PlanningTask, values: Mapping[str, Any]) -> PlanningTask:
    """A value is dropped if a later change of the task has taken its place away."""
    if not values:
        return task
    (leaves, tree), known = jax.tree.flatten(task.options), tunables(task)
    for name in values.keys() & known.keys():
        for place in known[name].places:
            if np.shape(leaves[place]) == np.shape(values[name]):
                leaves[place] = values[name]
    return dataclasses.replace(task, options=jax.tree.unflatten(tree, leaves))
