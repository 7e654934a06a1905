"""`plan`: check the arguments, build the problem and a first guess, and solve."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler.executables import stored_jit
from kinegrad.control.constraints import speed_limits
from kinegrad.control.constraints.terms import Constraint, ConstraintSet, as_constraints
from kinegrad.control.costs import defaults, expansion
from kinegrad.control.costs.expansion import CONTROL
from kinegrad.control.costs.terms import Cost, Sum, as_cost
from kinegrad.control.mpc.initial_guess import Sketch, as_warm_start, check_fits_model, first_guess
from kinegrad.control.mpc.memory_limit import check_sizes
from kinegrad.control.mpc.plan_result import Plan, missing_turns
from kinegrad.control.sensitivity import implicit
from kinegrad.control.solvers import augmented_lagrangian
from kinegrad.control.solvers.ilqr.driver import ILQR
from kinegrad.control.solvers.problem import Guess
from kinegrad.control.solvers.solver import Solver, check_solver
from kinegrad.control.transcription.closures import convert_closures
from kinegrad.control.transcription.knots import Knots, next_states
from kinegrad.control.transcription.robot_problem import RobotProblem
from kinegrad.control.transcription.saturation import solve_in_stages
from kinegrad.control.transcription.user_dynamics import (
    Dynamics,
    UserPhysics,
    as_dynamics,
    physics_of,
)
from kinegrad.dynamics.collision.capacity import check_overflow
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.packing import packed, unpacked
from kinegrad.dynamics.queries.statics import holding_control
from kinegrad.dynamics.simulation import check_system, trajectory
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import cat
from kinegrad.numerics.jax_shims import equally_varying
from kinegrad.numerics.precision import full_precision

DEFAULT_SOLVER = ILQR()
_Aim = tuple[State, defaults.GoalWeights]  # what the default cost is made from


def plan(
    sys: System,
    state: State,
    horizon: int = 50,
    *,
    goal: State | None = None,
    weights: Mapping[str, ArrayLike] | None = None,
    cost: Any = None,
    final_cost: Any = None,
    constraints: Constraint | Sequence[Constraint] | None = None,
    max_speed: ArrayLike | None = None,
    dynamics: Any = None,
    substeps: int | None = None,
    solver: Solver = DEFAULT_SOLVER,
    warm_start: Plan | State | tuple[State, ArrayLike] | ArrayLike | None = None,
) -> Plan:
    """Find controls that minimise a cost from `state`, within the actuators' limits.

    horizon: the number of knots. Each control is held for `substeps` physics steps, by default
        the fewest that put knots at least 10 ms apart.
    goal: the state to reach, by default `default_goal(sys)`, with weights scaled to the model.
    weights: factors on those, by name: "position", "velocity", "effort", "limits" and "final".
    cost: terms from `costs`, or any JAX function `cost(sys, state, ctrl)`. It replaces the goal.
    final_cost: `final_cost(sys, state)`. By default, the terms of `cost` that ignore the control.
    constraints: a list of those from `constraints`. They hold at the knots.
    max_speed [m/s, rad/s]: limits on `qvel`, in place of the model's own `sys.max_speed`. Give one
        for each dof, or a scalar for all of a robot's joints; inf lifts a limit. Actuated joints
        keep theirs at every physics step, even if the plan has not converged.
    dynamics: a function `dynamics(sys, state, ctrl)` to the next state, or `Dynamics(fn, params)`,
        to plan with in place of `kinegrad.step`.
    solver: `ILQR`, `Shooting`, `MPPI`, `CEM`, or your own subclass of `Solver`.
    warm_start: an earlier plan from any solver, which is shifted to `state.time`; or controls
        (horizon, nu); or, for `ILQR`, horizon + 1 states that need not obey the dynamics, alone
        or as (states, controls). By default the first guess holds the present pose. An unlimited
        hinge that is read whole turns away from an earlier plan starts on that plan's turn.

    Each call sees the present values of all that your own functions capture.
    If the plan has more contacts than the system has room for, it raises `ContactOverflowError`.

    Works under `jit` and `vmap`, where that and a NaN in `state` give `Status.NON_FINITE` and do
    not raise. A plan from `ILQR` has implicit first derivatives in the system, the start, the
    costs, the constraints and the dynamics, and is refined to the optimum when it is
    differentiated. They are NaN unless it has converged or stalled, as are those of its gains.
    Higher derivatives, and those of other solvers' plans, raise.
    """
    check_system(sys, state)
    check_solver(solver)
    horizon = checks.positive_integer("horizon", horizon)
    if substeps is None:
        substeps = defaults.default_substeps(sys)
    substeps = checks.positive_integer("substeps", substeps)
    check_sizes(sys.structure, horizon, substeps, solver)
    if not sys.nu:
        raise ArgumentError("This model has no actuators to plan for. Add some to its file.")
    check_goal(goal, weights, cost)
    for name, value in (("state", state), ("goal", goal)):
        if value is not None:
            checks.check_finite_fields(name, vars(value))
    start = as_warm_start(sys, warm_start, horizon)
    if isinstance(start, Sketch) and not solver.multiple_shooting:
        raise ArgumentError(
            f"{type(solver).__name__} cannot start from states. Give it controls or a plan, or "
            "use mpc.ILQR."
        )

    cost = None if cost is None else as_cost("cost", cost)
    final_cost = None if final_cost is None else as_cost("final_cost", final_cost, final=True)
    if cost is None and goal is None:
        goal = defaults.default_goal(sys)
    aim = None if goal is None else (goal, defaults.as_goal_weights(weights or {}))
    limits = speed_limits.with_max_speed(
        sys.structure, as_constraints(constraints), max_speed, substeps
    )
    functions = cost, final_cost, limits, as_dynamics(dynamics)
    functions = convert_closures(functions, sys)
    sizes = {"horizon": horizon, "substeps": substeps}
    result: Plan = _plan(packed(sys), state, aim, *functions, solver, start, **sizes)
    check_overflow(sys.structure, result.states)
    return result


def check_goal(goal: Any, weights: Any, cost: Any) -> None:
    if weights is not None and cost is not None:
        raise ArgumentError("weights are for the default cost. Give your own terms their weights.")
    if goal is None:
        return
    if cost is not None:
        raise ArgumentError("cost replaces the goal. Drop goal, or add costs.state(goal) to cost.")
    checks.check_type("goal", goal, State, "sys.state(...)")


@stored_jit
@full_precision
def _plan(
    sys: System,
    state: State,
    aim: _Aim | None,
    cost: Cost | None,
    final_cost: Cost | None,
    constraint_terms: tuple[Constraint, ...],
    dynamics: Dynamics | None,
    solver: Solver,
    start: Plan | Sketch | Array | None,
    *,
    horizon: int,
    substeps: int,
) -> Plan:
    sys = unpacked(sys)
    state = checked(sys.structure, state)
    if isinstance(start, Plan):
        check_fits_model(start, sys)
        state = dataclasses.replace(state, qpos=state.qpos + missing_turns(start, state))
    guess = first_guess(sys, state, constraint_terms, start, horizon, substeps)
    functions = cost, final_cost, constraint_terms, dynamics
    result: Plan = _solve(sys, state, aim, *functions, solver, guess, substeps=substeps)
    return result


def _problem(
    sys: System,
    state: State,
    cost: Cost,
    final_cost: Cost | None,
    constraint_terms: tuple[Constraint, ...],
    dynamics: Dynamics | None,
    substeps: int,
) -> RobotProblem:
    """The fields that the terms read decide the default final cost, and if `ctrl` is a state."""
    running = [expansion.read_by(term, sys, state) for term in cost.terms]
    if final_cost is None:
        ignores_control = [not read & {CONTROL, "ctrl"} for read in running]
        final_cost = Sum(
            tuple(t for t, keep in zip(cost.terms, ignores_control, strict=True) if keep)
        )
    final = [expansion.read_by(term, sys, state) for term in final_cost.terms]
    if any(CONTROL in read for read in final):
        raise ArgumentError("No control is applied at the end, so final_cost must ignore ctrl.")
    for term, read in zip(cost.terms + final_cost.terms, running + final, strict=True):
        if "qacc_warmstart" in read:
            expansion.refuse_acceleration(term, sys, state)

    constraints = ConstraintSet.of(constraint_terms, sys, state)
    physics = physics_of(dynamics, speed_limits.max_speed_in(constraint_terms))
    remembers = isinstance(physics, UserPhysics) and physics.reads_last_control(sys, state)
    remembers |= constraints.layout.remembers_control
    knots = Knots(substeps, remembers or any("ctrl" in read for read in running + final))
    return RobotProblem(sys, state, knots, cost, final_cost, constraints, physics)


@functools.partial(jax.jit, static_argnames="substeps")  # guesses of all kinds share its trace
def _solve(
    sys: System,
    state: State,
    aim: _Aim | None,
    cost: Cost | None,
    final_cost: Cost | None,
    constraint_terms: tuple[Constraint, ...],
    dynamics: Dynamics | None,
    solver: Solver,
    guess: Guess,
    *,
    substeps: int,
) -> Plan:
    state = dataclasses.replace(state, flags=jnp.zeros_like(state.flags))
    goal, weights = aim or (None, None)
    if goal is not None:  # the goal takes the active equalities of the start
        goal = dataclasses.replace(checked(sys.structure, goal, "goal"), eq_active=state.eq_active)
    functions = cost, final_cost, constraint_terms, dynamics
    sys, state, goal, weights, functions, guess = equally_varying(
        (sys, state, goal, weights, functions, guess)
    )
    cost, final_cost, constraint_terms, dynamics = functions
    if cost is None:
        assert goal is not None
        assert weights is not None
        horizon, dt = len(guess.controls), substeps * sys.timestep
        max_speed = speed_limits.max_speed_in(constraint_terms)
        cost, default_final = defaults.goal_costs(sys, state, goal, horizon, dt, max_speed, weights)
        final_cost = default_final if final_cost is None else final_cost
    problem = _problem(sys, state, cost, final_cost, constraint_terms, dynamics, substeps)
    of_state, of_control = guess.gains
    remembers = problem.knots.remembers_control
    guess = guess._replace(gains=cat(of_state, of_control) if remembers else of_state)
    goal_controls = holding_control(*jax.lax.stop_gradient((sys, goal or state)))
    solution = implicit.solve(solve_in_stages, problem, solver, guess, goal_controls)
    solution = problem.within_speed_limits(solution, solver)
    return Plan(
        controls=solution.trajectory.controls,
        states=trajectory(state, next_states(solution.trajectory)),
        gains=solution.gains,
        cost=solution.score.cost,
        status=solution.status,
        iterations=solution.iterations,
        violation=augmented_lagrangian.violation(solution.score.constraints, problem.equalities),
        bounds=problem.bounds(),
        term_costs=solution.score.terms,
        log=solution.log,
        memory=solution.memory,
        term_names=problem.term_names,
        knots=problem.knots,
        structure=sys.structure,
    )
