"""A task in the few arrays that its compiled code takes, and a plan carried from task to task."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.compiler.executables import stored_jit
from kinegrad.control.costs.terms import Cost, LeastSquaresTerm
from kinegrad.control.mpc.closed_loop.receding_horizon import PlanningTask
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.dynamics.model.state import DISCRETE_DTYPES, State, checked, field_shapes
from kinegrad.dynamics.packing import packed, unpacked
from kinegrad.dynamics.system import System
from kinegrad.numerics.packing import Bundle, bundle

_MODEL_FIELDS = ("mocap_pos", "mocap_quat", "xfrc_applied", "eq_active")  # of a state
_FLOATS: dict[bool, Any] = {False: np.dtype(np.float32), True: np.dtype(np.float64)}


class PackedTask(NamedTuple):
    """A task, and the same packed in few arrays. The system is apart, as it changes less often."""

    task: PlanningTask
    sys: System
    rest: Bundle[PlanningTask]
    weights: frozenset[int]  # their places among the leaves of `rest`
    blank_plan: Bundle[Plan] | None = None  # one of this task's shape, once that is compiled


def without_system(task: PlanningTask) -> PlanningTask:
    nothing: Any = None
    return dataclasses.replace(task, sys=nothing)


def weighted_terms(task: PlanningTask) -> list[LeastSquaresTerm]:
    costs = [x for _, x in sorted(task.options.items()) if isinstance(x, Cost)]
    return [term for cost in costs for term in cost.terms if isinstance(term, LeastSquaresTerm)]


def unpack(sys: System, rest: Bundle[PlanningTask]) -> PlanningTask:
    return dataclasses.replace(rest.open(), sys=unpacked(sys))


@stored_jit
def _full_weights(sys: System, rest: Bundle[PlanningTask], state: State) -> list[Array]:
    """Zeros like each weight at its full shape. It is stored, so a warm start traces nothing."""
    task = unpack(sys, rest)
    state = checked(task.sys.structure, state)
    terms = weighted_terms(task)
    return [jnp.zeros(shape) for term in terms for shape in term.weight_shapes(task.sys, state)]


def pack(task: PlanningTask, state: State) -> PackedTask:
    """Scalar weights are broadcast, so that a vector can take their place with no recompile."""
    sys, rest = packed(task.sys), without_system(task)
    leaves, tree = jax.tree.flatten(rest)
    numbered: Any = jax.tree.unflatten(tree, range(len(leaves)))
    places: list[Any] = [k for term in weighted_terms(numbered) for k in term.weights.values()]
    if any(not np.ndim(leaves[k]) for k in places):
        for k, full in zip(places, _full_weights(sys, bundle(rest), state), strict=True):
            leaves[k] = leaves[k] if np.ndim(leaves[k]) else np.full(full.shape, leaves[k])
    return PackedTask(task, sys, bundle(jax.tree.unflatten(tree, leaves)), frozenset(places))


def refilled(like: PackedTask, task: PlanningTask) -> PackedTask | None:
    """`task`, packed for the compiled code of `like`, or None if it needs other code."""
    if task.sys.structure != like.task.sys.structure:
        return None
    rest = like.rest.refilled(without_system(task), like.weights)
    if rest is None:
        return None
    return PackedTask(task, packed(task.sys), rest, like.weights, like.blank_plan)


def retyped(state: State) -> State:
    """`state` in the types that `System.state` gives. Any other would need code of its own.

    A NumPy array is copied, since its owner may overwrite it while a thread plans.
    """
    real = _FLOATS[jax.config.read("jax_enable_x64")]
    misfits: dict[str, Any] = {
        name: np.array(checks.as_array(f"state.{name}", x), DISCRETE_DTYPES.get(name, real))
        for name, x in vars(state).items()
        if getattr(x, "weak_type", True) or x.dtype != DISCRETE_DTYPES.get(name, real)
    }
    return dataclasses.replace(state, **misfits) if misfits else state


def fitted(state: State, sys: System) -> State:
    """`state`, which may be of a model with other bodies or equalities, for `sys`."""
    shapes = field_shapes(sys.structure)
    misfits = [name for name in _MODEL_FIELDS if np.shape(getattr(state, name)) != shapes[name]]
    if not misfits:
        return state
    s, (positions, rotations) = sys.structure, map(np.asarray, (sys.body_pos, sys.body_quat))
    mocap = s.body_mocapid >= 0
    idle = np.zeros((s.nbody, 6), positions.dtype)
    values = positions[mocap], rotations[mocap], idle, s.eq_active0.astype(bool)
    defaults: dict[str, Any] = dict(zip(_MODEL_FIELDS, values, strict=True))
    return dataclasses.replace(state, **{name: defaults[name] for name in misfits})


def carried_over(plan: Bundle[Plan], blank_plan: Bundle[Plan]) -> Bundle[Plan]:
    """Another task's plan as a warm start in the shape of `blank_plan`. It compiles nothing.

    Whatever has another shape, such as the multipliers of other constraints, starts afresh.
    """
    old, blank = plan.on_host(), blank_plan.on_host()
    horizon, columns = len(old.controls), min(old.gains.shape[-1], blank.gains.shape[-1])
    knots = np.minimum(np.arange(horizon + 1) * blank.dt / old.dt + 0.5, horizon).astype(int)
    held = np.minimum(knots[:-1], horizon - 1)
    states = jax.tree.map(
        lambda x, other: x[knots] if x.shape == other.shape else other, old.states, blank.states
    )
    gains: Any = np.zeros_like(blank.gains)
    gains[..., :columns] = old.gains[held, :, :columns]
    same_constraints = old.memory.duals.multipliers.shape == blank.memory.duals.multipliers.shape
    new = dataclasses.replace(
        blank,
        controls=old.controls[held],
        states=states,
        gains=gains,
        status=old.status,
        bounds=old.bounds,
        memory=old.memory if same_constraints else blank.memory,
    )
    result = blank_plan.refilled(new)
    assert result is not None
    return result
