"""A controller's arguments, checked and put in the form that its compiled code takes."""

from __future__ import annotations

import dataclasses
import inspect
import math
from typing import Any, NamedTuple

from kinegrad import checks
from kinegrad.control import defaults, planning
from kinegrad.control.clocks import seconds
from kinegrad.control.constraint_terms import as_constraints
from kinegrad.control.ilqr import ILQR
from kinegrad.control.receding import Task
from kinegrad.control.shooting import Shooting
from kinegrad.control.terms import as_cost
from kinegrad.control.user_dynamics import as_dynamics
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError

_ITERATIONS = 2
_GRADIENT_ITERATIONS = 10  # each costs less than one of another solver, and gains less
_UNLIMITED = 2**20  # iterations, when only time is limited; exact in float32
_OWN = ("sys", "state", "horizon", "substeps", "solver", "warm_start")
_OPTIONS = tuple(name for name in inspect.signature(planning.plan).parameters if name not in _OWN)


class Budget(NamedTuple):
    most: int  # iterations in one call
    first: int | None  # iterations for the first plan, which then has no limit in time
    seconds: float | None


def _default_iterations(solver: Any, time_budget: float | None) -> Any:
    """A solver's own default suits one plan from scratch, and is far too long for each call."""
    if solver is not None and solver.max_iterations != type(solver).max_iterations:
        return solver.max_iterations
    if time_budget is not None:
        return _UNLIMITED
    return _GRADIENT_ITERATIONS if isinstance(solver, Shooting) else _ITERATIONS


def budget(solver: Any, max_iterations: Any, first_iterations: Any, time_budget: Any) -> Budget:
    if time_budget is not None:
        time_budget = seconds("time_budget", time_budget)
        if not 0 < time_budget < math.inf:
            raise ArgumentError(
                f"time_budget must be a positive number of seconds, not {time_budget}."
            )
    if max_iterations is None:
        max_iterations = _default_iterations(solver, time_budget)
    if first_iterations is not None:
        first_iterations = checks.positive_integer("first_iterations", first_iterations)
    most = checks.positive_integer("max_iterations", max_iterations)
    return Budget(most, first_iterations, time_budget)


def task(
    sys: System, horizon: Any, substeps: Any, solver: Any, latency: Any, options: dict[str, Any]
) -> Task:
    check_system(sys)
    if not sys.nu:
        raise ArgumentError("This model has no actuators to control. Add some to its file.")
    solver = ILQR() if solver is None else solver
    planning.check_solver(solver)
    latency = seconds("latency", latency)
    if not 0 <= latency < math.inf:
        raise ArgumentError(f"latency must be at least 0 seconds, not {latency}.")
    horizon = checks.positive_integer("horizon", horizon)
    if substeps is not None:
        substeps = checks.positive_integer("substeps", substeps)
    # The goal is explicit from the start, so that a later one causes no recompile.
    plain = Task(sys, {"goal": defaults.default_goal(sys)}, solver, horizon, substeps, latency)
    return changed(plain, options)


def changed(task: Task, changes: dict[str, Any]) -> Task:
    """`task` with a new system or options. A goal replaces a cost, and a cost replaces a goal."""
    if not changes:
        return task
    for name in changes:
        if name != "sys" and name not in _OPTIONS:
            raise checks.unknown_name("option", name, (*_OPTIONS, "sys"))
    changes = {name: value for name, value in changes.items() if value is not None}
    sys, options = changes.pop("sys", task.sys), dict(task.options)
    check_system(sys)
    sizes = [(s.nq, s.nv, s.na, s.nu) for s in (sys.structure, task.sys.structure)]
    if sizes[0] != sizes[1]:
        raise ArgumentError(
            f"sys has (nq, nv, na, nu) = {sizes[0]}, but this controller's model has {sizes[1]}. "
            "Build a new Controller for it."
        )
    planning.check_goal(changes.get("goal"), changes.get("cost"))
    if "goal" in changes:
        options.pop("cost", None)
    if "cost" in changes:
        options.pop("goal", None)
    for name in changes.keys() & {"cost", "final_cost"}:
        changes[name] = as_cost(name, changes[name], final=name == "final_cost")
    if "constraints" in changes:
        changes["constraints"] = as_constraints(changes["constraints"])
    if "dynamics" in changes:
        changes["dynamics"] = as_dynamics(changes["dynamics"])
    return dataclasses.replace(task, sys=sys, options=options | changes)
