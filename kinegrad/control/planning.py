"""`plan`: check the arguments, build the problem and a first guess, and solve."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler.jax_internals import equally_varying
from kinegrad.control import defaults, expansion
from kinegrad.control.expansion import CONTROL
from kinegrad.control.guesses import first_guess
from kinegrad.control.ilqr import ILQR
from kinegrad.control.plans import Plan
from kinegrad.control.problem import Guess
from kinegrad.control.saturation import solve_in_stages
from kinegrad.control.terms import Cost, Sum, as_cost
from kinegrad.control.transcription import Knots, RobotProblem, later
from kinegrad.dynamics.actuators import control_bounds
from kinegrad.dynamics.simulation import check_system, trajectory
from kinegrad.dynamics.state import FIELDS, State, checked
from kinegrad.dynamics.statics import hold_and_response
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError, UnsupportedError

_DEFAULT_SOLVER = ILQR()


def plan(
    sys: System,
    state: State,
    horizon: int = 50,
    *,
    goal: State | None = None,
    cost: Any = None,
    final_cost: Any = None,
    substeps: int | None = None,
    solver: ILQR = _DEFAULT_SOLVER,
    warm_start: Plan | ArrayLike | None = None,
) -> Plan:
    """Find controls that minimise a cost from `state`, within the actuators' limits.

    horizon: the number of knots. Each control is held for `substeps` physics steps, by default
        the fewest that put knots at least 10 ms apart.
    goal: the state to reach, by default `default_goal(sys)`, with weights scaled to the model.
    cost: terms from `costs`, or any JAX function `cost(sys, state, ctrl)`. It replaces the goal.
    final_cost: `final_cost(sys, state)`. By default, the terms of `cost` that ignore the control.
    warm_start: an earlier plan, which is shifted to `state.time`, or controls (horizon, nu).
        By default the first guess holds the present pose.

    Works under `jit` and `vmap`, where a NaN in `state` gives `Status.NON_FINITE` and does not
    raise. The plan is not differentiable.
    """
    check_system(sys, state)
    checks.check_type("solver", solver, ILQR, "mpc.ILQR(...)")
    horizon = checks.positive_integer("horizon", horizon)
    if substeps is None:
        substeps = defaults.default_substeps(sys)
    if not sys.nu:
        raise ArgumentError("This model has no actuators to plan for. Add some to its file.")
    if cost is not None and goal is not None:
        raise ArgumentError("cost replaces the goal. Drop goal, or add costs.state(goal) to cost.")
    if goal is not None:
        checks.check_type("goal", goal, State, "sys.state(...)")
    for name, given in (("state", state), ("goal", goal)):
        for field in FIELDS if given is not None else ():
            checks.check_finite(f"{name}.{field}", getattr(given, field))
    if warm_start is not None and not isinstance(warm_start, Plan):
        warm_start = checks.as_floats("warm_start", warm_start)
        checks.check_shape("warm_start", warm_start, (horizon, sys.nu), "this horizon and model")
        checks.check_finite("warm_start", warm_start)

    substeps = checks.positive_integer("substeps", substeps)
    costs = [
        None if given is None else as_cost(name, given, final=name == "final_cost")
        for name, given in (("cost", cost), ("final_cost", final_cost))
    ]
    if cost is None and goal is None:
        goal = defaults.default_goal(sys)
    guess = first_guess(sys, state, warm_start, horizon, substeps)
    found: Plan = _solve(sys, state, goal, *costs, solver, guess, substeps)
    return found


def _problem(
    sys: System, state: State, goal: Any, cost: Any, final_cost: Any, horizon: int, substeps: int
) -> RobotProblem:
    if cost is None:
        cost, default_final = defaults.goal_costs(sys, goal, horizon, substeps * sys.timestep)
        final_cost = default_final if final_cost is None else final_cost
    running = [expansion.read_by(term, sys, state) for term in cost.terms]
    if final_cost is None:
        ignoring = [not read & {CONTROL, "ctrl"} for read in running]
        final_cost = Sum(tuple(t for t, keep in zip(cost.terms, ignoring, strict=True) if keep))
    final = [expansion.read_by(term, sys, state) for term in final_cost.terms]
    if any(CONTROL in read for read in final):
        raise ArgumentError("No control is applied at the end, so final_cost must ignore ctrl.")
    for term, read in zip(cost.terms + final_cost.terms, running + final, strict=True):
        if "qacc_warmstart" in read:
            expansion.refuse_acceleration(term, sys, state)
    knots = Knots(substeps, remembers_control=any("ctrl" in read for read in running + final))
    return RobotProblem(sys, state, knots, cost, final_cost, jnp.zeros(()))


@functools.partial(jax.jit, static_argnums=7)
def _solve(
    sys: System,
    state: State,
    goal: State | None,
    cost: Cost | None,
    final_cost: Cost | None,
    solver: ILQR,
    guess: Guess,
    substeps: int,
) -> Plan:
    inputs = equally_varying(_constant((sys, state, goal, cost, final_cost, guess)))
    sys, state, goal, cost, final_cost, guess = inputs
    goal = goal and checked(sys.structure, goal, "goal")
    state = checked(sys.structure, state)
    state = dataclasses.replace(state, flags=jnp.zeros_like(state.flags))
    problem = _problem(sys, state, goal, cost, final_cost, len(guess.gains), substeps)
    width = sum(expansion.widths(sys, problem.knots.coordinates).values())
    guess = guess._replace(gains=guess.gains[..., :width])
    found = solve_in_stages(
        solver, problem, guess, hold_and_response(sys, goal or state, jnp.ones(()))[0]
    )
    states = trajectory(state, later(found.trajectory))
    return Plan(
        found.trajectory.controls,
        states,
        *found[1:],
        control_bounds(sys),
        problem.knots,
        sys.structure,
    )


@jax.custom_jvp
def _constant(inputs: Any) -> Any:
    return inputs


@_constant.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise UnsupportedError(
        "mpc.plan is not differentiable. Pass its arguments through jax.lax.stop_gradient, and "
        "differentiate kinegrad.rollout under plan.controls."
    )
