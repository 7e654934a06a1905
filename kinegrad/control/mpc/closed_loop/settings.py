"""A controller's arguments, checked and put in the form that its compiled code takes."""

from __future__ import annotations

import dataclasses
import inspect
import math
from typing import Any, NamedTuple

import numpy as np

from kinegrad import checks
from kinegrad.control.constraints.speed_limits import as_max_speed
from kinegrad.control.constraints.terms import as_constraints
from kinegrad.control.costs import defaults
from kinegrad.control.costs.terms import as_cost
from kinegrad.control.mpc import planning
from kinegrad.control.mpc.closed_loop.clocks import seconds
from kinegrad.control.mpc.closed_loop.receding_horizon import PlanningTask
from kinegrad.control.mpc.memory_limit import check_sizes
from kinegrad.control.solvers.ilqr.driver import ILQR, RealTimeILQR
from kinegrad.control.solvers.solver import Solver, check_solver
from kinegrad.control.transcription.closures import convert_closures
from kinegrad.control.transcription.user_dynamics import as_dynamics
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

_FIRST_ITERATIONS = 10  # of a real-time iteration, whose plant may be moving meanwhile
_UNLIMITED = 2**20  # iterations, when only time is limited; exact in float32
_MAX_ITERATIONS = 2**30  # they are counted in int32
_MAX_LATENCY_STEPS = 10**6  # physics steps, all of which each call simulates
_NOT_OPTIONS = ("sys", "state", "horizon", "substeps", "solver", "warm_start")
_OPTIONS = tuple(
    name for name in inspect.signature(planning.plan).parameters if name not in _NOT_OPTIONS
)


class IterationBudget(NamedTuple):
    per_call: int  # iterations in one call
    first: int | None  # iterations for the first plan, which then has no limit in time
    seconds: float | None


class ControllerSetup(NamedTuple):
    raw: PlanningTask  # with the user's own functions
    task: PlanningTask  # with snapshots of them


def solver_for(solver: Solver | None, max_iterations: Any, time_budget: Any) -> Solver:
    """The solver to run. iLQR that is given no budget becomes a real-time iteration."""
    solver = planning.DEFAULT_SOLVER if solver is None else solver
    has_budget = max_iterations is not None or time_budget is not None
    if type(solver) is not ILQR or has_budget or solver.max_iterations != ILQR.max_iterations:
        return solver
    return RealTimeILQR(**vars(solver))


def _default_iterations(solver: Solver, time_budget: float | None) -> Any:
    """A solver's own default suits one plan from scratch, and is far too long for each call."""
    if solver.max_iterations != getattr(type(solver), "max_iterations", None):
        return solver.max_iterations
    if time_budget is not None:
        return _UNLIMITED
    return solver.controller_iterations


def iteration_budget(
    solver: Solver, max_iterations: Any, first_iterations: Any, time_budget: Any
) -> IterationBudget:
    if time_budget is not None:
        time_budget = seconds("time_budget", time_budget)
        if not 0 < time_budget < math.inf:
            raise ArgumentError(
                f"time_budget must be a positive number of seconds, not {time_budget}."
            )
    if max_iterations is None:
        max_iterations = _default_iterations(solver, time_budget)
    if first_iterations is None and isinstance(solver, RealTimeILQR):
        first_iterations = _FIRST_ITERATIONS
    if first_iterations is not None:
        first = checks.positive_integer("first_iterations", first_iterations)
        first_iterations = min(first, _MAX_ITERATIONS)
    per_call = checks.positive_integer("max_iterations", max_iterations)
    return IterationBudget(min(per_call, _MAX_ITERATIONS), first_iterations, time_budget)


def make_setup(
    sys: System, horizon: Any, substeps: Any, solver: Any, latency: Any, options: dict[str, Any]
) -> ControllerSetup:
    check_system(sys)
    if not sys.nu:
        raise ArgumentError("This model has no actuators to control. Add some to its file.")
    check_solver(solver)
    latency = seconds("latency", latency)
    if not 0 <= latency < math.inf:
        raise ArgumentError(f"latency must be at least 0 seconds, not {latency}.")
    if latency > (longest := _MAX_LATENCY_STEPS * sys.structure.timestep):
        raise ArgumentError(
            f"latency is in seconds, and each call simulates all of it, so the limit for this "
            f"model is {longest:g}, not {latency:g}."
        )
    horizon = checks.positive_integer("horizon", horizon)
    if substeps is not None:
        substeps = checks.positive_integer("substeps", substeps)
    check_sizes(sys.structure, horizon, substeps or defaults.default_substeps(sys), solver)
    # The goal is explicit from the start, so that a later one causes no recompile.
    aim = {"goal": defaults.default_goal(sys), "weights": defaults.as_goal_weights({})}
    plain = PlanningTask(sys, aim, solver, horizon, substeps, latency)
    if options.get("max_speed") is None and sys.structure.speed_limits:
        options = options | {"max_speed": sys.max_speed}
    return with_changes(ControllerSetup(plain, plain), options)


def with_changes(old: ControllerSetup, changes: dict[str, Any]) -> ControllerSetup:
    """With a new system or options. A function is traced again if it or the structure is new."""
    if not changes:
        return old
    return with_snapshots(old, apply_options(old.raw, changes), changes)


def with_snapshots(
    old: ControllerSetup, raw: PlanningTask, changes: dict[str, Any]
) -> ControllerSetup:
    """The setup for `raw`, which is that of `old` with these changes."""
    same = raw.sys.structure == old.raw.sys.structure
    unchanged = {name for name in raw.options if same and changes.get(name) is None}
    options = {
        name: old.task.options[name] if name in unchanged else convert_closures(value, raw.sys)
        for name, value in raw.options.items()
    }
    return ControllerSetup(raw, dataclasses.replace(raw, options=options))


def with_fresh_closures(old: ControllerSetup) -> ControllerSetup:
    """With the present values of all that the user's functions capture."""
    has_functions = any(old.task.options[k] is not x for k, x in old.raw.options.items())
    return with_snapshots(old, old.raw, old.raw.options) if has_functions else old


def _has_own_limits(task: PlanningTask) -> bool:
    """Whether its speed limits are its system's, so that they go with that system."""
    limit = task.options.get("max_speed", task.sys.max_speed)
    return not is_tracer(limit) and np.allclose(limit, task.sys.max_speed)


def _check_same_sizes(sys: System, old: System) -> None:
    check_system(sys)
    sizes = [(s.nq, s.nv, s.na, s.nu) for s in (sys.structure, old.structure)]
    if sizes[0] != sizes[1]:
        raise ArgumentError(
            f"sys has (nq, nv, na, nu) = {sizes[0]}, but this controller's model has {sizes[1]}. "
            "Build a new Controller for it."
        )


def given(changes: dict[str, Any]) -> dict[str, Any]:
    """The changes that are not None, if all have known names."""
    for name in changes:
        if name != "sys" and name not in _OPTIONS:
            raise checks.unknown_name("option", name, (*_OPTIONS, "sys"))
    return {name: value for name, value in changes.items() if value is not None}


def apply_options(task: PlanningTask, changes: dict[str, Any]) -> PlanningTask:
    """A goal replaces a cost, and a cost replaces a goal."""
    changes = given(changes)
    sys, options = changes.pop("sys", task.sys), dict(task.options)
    if sys is not task.sys:
        _check_same_sizes(sys, task.sys)
    planning.check_goal(changes.get("goal"), None, changes.get("cost"))
    if "goal" in changes:
        options.pop("cost", None)
    if "cost" in changes:
        options.pop("goal", None)
    if "weights" in changes:
        planning.check_goal(None, changes["weights"], changes.get("cost", options.get("cost")))
        changes["weights"] = defaults.as_goal_weights(changes["weights"])
    for name in changes.keys() & {"cost", "final_cost"}:
        changes[name] = as_cost(name, changes[name], final=name == "final_cost")
    if "constraints" in changes:
        changes["constraints"] = as_constraints(changes["constraints"])
    if "max_speed" in changes:
        changes["max_speed"] = as_max_speed(sys.structure, changes["max_speed"])
    elif sys.structure.speed_limits != task.sys.structure.speed_limits and _has_own_limits(task):
        changes["max_speed"] = as_max_speed(sys.structure, sys.max_speed)
    if "dynamics" in changes:
        changes["dynamics"] = as_dynamics(changes["dynamics"])
    return dataclasses.replace(task, sys=sys, options=options | changes)
