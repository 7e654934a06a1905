"""Iterative LQR (iLQR; Li and Todorov 2004): Gauss-Newton steps from a Riccati recursion.

Constraints enter through an augmented Lagrangian, whose multipliers are updated in the same loop.

The first iteration linearises about the guessed states, although they have gaps. That spares a warm
start one rollout of two, and gives an unstable system feedback before it has fallen. The gaps then
close at once, except in a user's sketch, where each step closes its own fraction of them, as in
feasibility-driven DDP (FDDP; Mastalli et al. 2020).
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.checks import non_negative_float, positive_float
from kinegrad.compiler.executables import with_head_start
from kinegrad.control.solvers import augmented_lagrangian, history
from kinegrad.control.solvers.ilqr import convergence, line_search, regularization
from kinegrad.control.solvers.ilqr.convergence import Forecast, Tolerances, Verdict
from kinegrad.control.solvers.ilqr.line_search import GapClosing, Trial
from kinegrad.control.solvers.ilqr.lq_model import AffinePolicy, ILQRProblem, LinearDynamics
from kinegrad.control.solvers.ilqr.regularization import BackwardPass
from kinegrad.control.solvers.problem import ControlProblem, Guess, GuessKind, Solution, Status
from kinegrad.control.solvers.solver import Footprint, Solver, option
from kinegrad.numerics.arrays import pick
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.trees import replace_if, when

_MAX_INNER_ITERATIONS = 20  # between updates of the multipliers
_MAX_MU_WITH_GAPS = 1.0  # above it, the model is too poor to close gaps gradually
# A real-time iteration is repeated only if the merit is this many times above or below that of the
# last plan, and if at least this share of it remains to be gained.
_SURPRISE, _WORTHWHILE_SHARE = 1.5, 0.1
_DISTURBANCE = 10.0  # the rise of the merit that makes a problem a new one, as a factor
_INNER_TOLERANCE = 0.01  # of the change that an update of the multipliers would make to the merit


@dataclass(frozen=True)
class ILQR(Solver):
    """Iterative LQR with control limits and constraints. Changing an option causes no recompile.

    max_iterations: the most linearisations, each followed by one line search.
    tolerance: converged once a step is predicted to save less than this fraction of the cost,
        or less than its square root at a kink, where no step saves anything.
    constraint_tolerance: the most by which a converged plan violates a constraint, in its units.
    """

    max_iterations: int = option(200, checks.positive_integer)
    tolerance: float = option(1e-6, non_negative_float)
    constraint_tolerance: float = option(1e-4, positive_float)

    multiple_shooting: ClassVar[bool] = True
    bounds_forces: ClassVar[bool] = True
    differentiable: ClassVar[bool] = True

    def footprint(self, horizon: int, n: int, m: int) -> Footprint:
        """Each knot has the Jacobian of the dynamics and the Hessian of the cost."""
        return Footprint(floats_per_knot=(2 * n + m) * (n + m))

    def solve(self, problem: ControlProblem, guess: Guess) -> Solution:
        context, start = _initialize(self, cast(ILQRProblem, problem), guess)
        budget = jnp.maximum(self.max_iterations, 1)
        solution: Solution = while_loop(
            lambda carry: carry.solution.can_continue(budget) & ~carry.suffices,
            lambda carry: _iterate(context, carry),
            start,
        ).solution
        tolerance = self.constraint_tolerance
        return augmented_lagrangian.with_final_status(solution, problem.equalities, tolerance)


@dataclass(frozen=True)
class RealTimeILQR(ILQR):
    """A controller's default: the real-time iteration of Diehl, Bock and Schlöder (2005).

    The next call goes on where this one stops, so a warm start takes one iteration unless it has
    been disturbed or violates a constraint. Each knot takes one step's Jacobian for all its steps,
    which is exact in a steady state. The rollouts are always exact.
    """

    real_time: ClassVar[bool] = True


class _ILQRContext(NamedTuple):
    """What stays the same in every iteration."""

    problem: ILQRProblem
    guess: Guess
    tolerances: Tolerances
    max_iterations: int
    real_time: bool
    first_merit: Array  # that of the guess

    def is_last(self, solution: Solution) -> Array:
        return solution.iterations + 1 >= self.max_iterations


class _ILQRCarry(NamedTuple):
    solution: Solution
    has_gaps: Array  # its states may not follow from its controls
    needs_rollout: Array  # its states are no place to linearise, as when they have diverged
    updates: Array  # of the multipliers, in this call
    updated_at: Array  # the iteration of the last one
    suffices: Array  # for this cycle of a real-time iteration


class _Linearization(NamedTuple):
    dynamics: LinearDynamics
    has_gaps: Array
    simplified: Array  # the first model of a cold start, which leaves out dry friction


class _ForwardPass(NamedTuple):
    trial: Trial
    has_gaps: Array  # some are still open
    diverged: Array  # no rollout that closes the gaps is finite, so the iteration does not count


def _iterate(context: _ILQRContext, carry: _ILQRCarry) -> _ILQRCarry:
    equalities, tolerances = context.problem.equalities, context.tolerances
    carry = _roll_out_if_needed(context, carry)
    solution = carry.solution

    model = _linearize(context, carry)
    backward = _backward_pass(context, solution, model)
    forecast = convergence.forecast(solution, backward, equalities, tolerances, model.simplified)
    forward = _forward_pass(context, solution, model, backward, forecast)
    verdict = convergence.judge(forecast, backward, forward.trial, model.has_gaps, forward.has_gaps)

    remaining = convergence.remaining_decrease(forecast, backward, forward.trial, verdict)
    remaining = jnp.where(model.simplified, jnp.inf, remaining)
    if context.real_time:
        at_most = convergence.possible_decrease(forecast, backward, forward.trial, remaining)
        # A full step that saves just what the model said needs no second iteration to confirm it.
        landed = (forward.trial.step_length == 1) & (at_most <= forecast.tolerance)
        verdict = verdict._replace(at_minimum=verdict.at_minimum | landed)
        carry = carry._replace(suffices=_suffices(context, forward.trial, at_most))

    solution = _accept(context, solution, model, backward, forecast, forward, verdict)
    carry = carry._replace(
        solution=solution, has_gaps=forward.has_gaps, needs_rollout=forward.diverged
    )
    return _update_duals(context, carry, remaining) if len(equalities) else carry


def _suffices(context: _ILQRContext, trial: Trial, remaining: Array) -> Array:
    """Whether further iterations can wait for the next call."""
    before, after = jnp.abs(context.first_merit), jnp.abs(trial.merit)
    as_planned = jnp.maximum(before, after) <= _SURPRISE * jnp.minimum(before, after)
    values = jnp.where(context.problem.enforced, 0.0, trial.score.constraints)
    violation = augmented_lagrangian.violation(values, context.problem.equalities)
    return (
        (context.guess.kind == GuessKind.PLAN)
        & jnp.isfinite(after)
        & ~jnp.isnan(remaining)
        & (as_planned | (remaining <= _WORTHWHILE_SHARE * after))
        & (violation <= context.tolerances.constraints)
    )


def _initialize(
    solver: ILQR, problem: ILQRProblem, guess: Guess
) -> tuple[_ILQRContext, _ILQRCarry]:
    score = problem.score(guess.trajectory)
    duals = augmented_lagrangian.initial_duals(
        guess.memory.duals, score, problem, solver.constraint_tolerance, solver.max_iterations
    )
    merit = augmented_lagrangian.merit(score, duals, problem.equalities)
    absolute = convergence.absolute_tolerance(merit)
    tolerances = Tolerances(solver.tolerance, absolute, solver.constraint_tolerance)
    solution = Solution.unsolved(guess, score)._replace(memory=guess.memory._replace(duals=duals))
    needs_rollout = (guess.kind == GuessKind.CONTROLS) | jnp.isinf(merit) | guess.prefer_cheaper
    zero = jnp.int32(0)
    return (
        _ILQRContext(problem, guess, tolerances, solver.max_iterations, solver.real_time, merit),
        _ILQRCarry(solution, jnp.array(True), needs_rollout, zero, zero, jnp.array(False)),
    )


def _roll_out_if_needed(context: _ILQRContext, carry: _ILQRCarry) -> _ILQRCarry:
    """Replace states that are of no use with a rollout of the guess."""
    solution, duals = carry.solution, carry.solution.memory.duals
    trajectory, score = when(
        carry.needs_rollout,
        lambda _: line_search.roll_out_guess(context.problem, context.guess, duals)[:2],
        (solution.trajectory, solution.score),
    )
    solution = solution._replace(trajectory=trajectory, score=score)
    return carry._replace(solution=solution, has_gaps=carry.has_gaps & ~carry.needs_rollout)


def _linearize(context: _ILQRContext, carry: _ILQRCarry) -> _Linearization:
    kind = context.guess.kind
    simplified = carry.has_gaps & (kind == GuessKind.POSE)
    jacobian, gaps, initial_gap = with_head_start(
        lambda: context.problem.linearize(carry.solution.trajectory, simplified, context.real_time)
    )
    # A plan that is resumed from its own start has no gaps, and goes on as if it had never stopped.
    widest = jnp.maximum(jnp.abs(gaps).max(), jnp.abs(initial_gap).max())
    resumed = (kind == GuessKind.PLAN) & (widest < np.finfo(widest.dtype).eps ** 0.8)
    has_gaps = carry.has_gaps & ~resumed
    # Without real gaps, the computed ones are rounding error, so zero them.
    gaps, initial_gap = (jnp.where(has_gaps, x, 0.0) for x in (gaps, initial_gap))
    return _Linearization(LinearDynamics(jacobian, gaps, initial_gap), has_gaps, simplified)


def _backward_pass(
    context: _ILQRContext, solution: Solution, model: _Linearization
) -> BackwardPass:
    """If it fails, the result has no step, the old gains, and NaN for the expected decrease."""
    problem, trajectory, mu = context.problem, solution.trajectory, solution.memory.regularization
    start_has_moved = model.has_gaps & (context.guess.kind == GuessKind.PLAN)
    running, final = with_head_start(lambda: problem.quadratize(trajectory, solution.memory.duals))
    bounds = with_head_start(lambda: problem.bounds_along(trajectory))
    backward_pass = functools.partial(
        regularization.regularized_backward_pass,
        *(model.dynamics, running, final, bounds),
        clamp=bool(len(problem.equalities)),
    )
    mild = jnp.minimum(mu, regularization.MILD)
    if context.real_time:
        # Every call has a new start, so a cap on mu for that would have its steps fail for ever.
        # But after a disturbance, the mu of the old problem would only weaken the response.
        result = backward_pass(mu)
        merit = augmented_lagrangian.merit(
            solution.score, solution.memory.duals, problem.equalities
        )
        is_surprise = jnp.abs(merit + result.gap_cost) > _DISTURBANCE * jnp.abs(context.first_merit)
        result = when((mu > mild) & is_surprise, lambda _: backward_pass(mild), result)
    else:
        result = backward_pass(jnp.where(start_has_moved, mild, mu))
    without_step = result._replace(
        feedforward=jnp.zeros_like(result.feedforward),
        gains=solution.gains,
        expected_decrease=jnp.full_like(result.expected_decrease, jnp.nan),
    )
    failed = ~jnp.isfinite(result.expected_decrease + result.gap_cost)
    return replace_if(failed, without_step, result)


def _forward_pass(
    context: _ILQRContext,
    solution: Solution,
    model: _Linearization,
    backward: BackwardPass,
    forecast: Forecast,
) -> _ForwardPass:
    # Only a sketch keeps gaps open, and only while iterations are left and its model is of use.
    poor_model = ~forecast.finite | (backward.regularization > _MAX_MU_WITH_GAPS)
    gradual = (context.guess.kind == GuessKind.STATES) & ~context.is_last(solution) & ~poor_model
    close_gaps, keep_gaps = model.has_gaps & ~gradual, model.has_gaps & gradual

    # Closing gaps may raise the merit. So each step is credited with its length times twice the
    # expected change, and the full step then wins whenever the model is accurate.
    expected_change = jnp.abs(backward.gap_cost - backward.expected_decrease)
    bonus = jnp.where(keep_gaps, 2 * expected_change + forecast.tolerance, 0.0)
    bonus += line_search.rounding_bonus(backward.expected_decrease, forecast.rounding_error)

    # Regularisation is zero only if recent steps have been long.
    margin = (_SURPRISE - 1) * jnp.abs(forecast.merit)
    routine = (backward.regularization == 0) & (jnp.abs(backward.gap_cost) <= margin)
    closing = jnp.where(routine, GapClosing.ROUTINE.value, GapClosing.DISTURBED.value)
    replans = context.real_time & (context.guess.kind == GuessKind.PLAN)

    states, controls, _ = solution.trajectory
    trial = line_search.search(
        context.problem,
        AffinePolicy(states, controls, backward.feedforward, backward.gains, model.dynamics.gaps),
        solution.memory.duals,
        Trial.unchanged(solution, forecast.merit),
        close_gaps=close_gaps,
        bonus=bonus,
        backtrack=forecast.finite & (model.has_gaps | ~forecast.at_minimum),
        closing=jnp.where(replans, closing, GapClosing.GUESS.value),
        routine_limit=forecast.merit + jnp.maximum(backward.gap_cost, 0.0) + margin,
    )
    has_gaps, diverged = keep_gaps & (trial.step_length < 1), close_gaps & jnp.isinf(trial.merit)
    return _ForwardPass(trial, has_gaps, diverged)


def _accept(
    context: _ILQRContext,
    old: Solution,
    model: _Linearization,
    backward: BackwardPass,
    forecast: Forecast,
    forward: _ForwardPass,
    verdict: Verdict,
) -> Solution:
    """The solution after the step, with its status and a new row in its log."""
    (trajectory, score, _, step_length), equalities = forward.trial, context.problem.equalities
    residual = augmented_lagrangian.residual(score.constraints, old.memory.duals, equalities)
    feasible = residual <= context.tolerances.constraints
    # A model that is not finite about a guess with gaps may yet be finite about its rollout.
    failed = ~forecast.finite & (context.is_last(old) | ~model.has_gaps) & ~forward.diverged
    status = jnp.where(verdict.stalled & feasible, Status.STALLED, Status.MAX_ITERATIONS)
    status = jnp.where(verdict.at_minimum & feasible, Status.CONVERGED, status)
    status = jnp.where(failed, Status.NON_FINITE, status).astype(jnp.int32)

    violation = augmented_lagrangian.violation(score.constraints, equalities)
    gap = jnp.where(forward.has_gaps, (1 - step_length) * jnp.abs(model.dynamics.gaps).max(), 0.0)
    log = history.record(old.log, old.iterations, score.cost, violation, step_length, gap)

    # Reset mu after a simplified, non-finite or diverged iteration, which says nothing of the next.
    atypical = model.simplified | ~forecast.finite | forward.diverged
    memory = old.memory._replace(regularization=jnp.where(atypical, 0.0, verdict.regularization))
    iterations = old.iterations + ~forward.diverged
    return Solution(trajectory, backward.gains, score, status, iterations, log, memory)


def _update_duals(context: _ILQRContext, carry: _ILQRCarry, remaining: Array) -> _ILQRCarry:
    """Update the multipliers if that moves the merit by far more than the `remaining` decrease."""
    solution, equalities = carry.solution, context.problem.equalities
    score, tolerance = solution.score, context.tolerances.constraints
    duals, mu = solution.memory.duals, solution.memory.regularization
    change = augmented_lagrangian.merit_change_on_update(score.constraints, duals, equalities)
    inner_converged = remaining <= _INNER_TOLERANCE * change

    # Update the multipliers sooner when neither the violation nor the cost is falling.
    violation = augmented_lagrangian.violation(score.constraints, equalities)
    stagnant = (violation > duals.violation / 2 + tolerance) & (jnp.abs(score.cost) >= duals.cost)
    inner_budget = jnp.where(stagnant, _MAX_INNER_ITERATIONS // 3, _MAX_INNER_ITERATIONS)
    due = inner_converged | (solution.iterations - carry.updated_at >= inner_budget)
    due &= (solution.status == Status.MAX_ITERATIONS) & ~carry.has_gaps & ~carry.needs_rollout

    duals = augmented_lagrangian.update_duals(
        duals,
        score,
        equalities,
        tolerance,
        first=carry.updates == 0,
        inner_converged=inner_converged,
        on_kink=mu > regularization.MAX,
    )
    status = augmented_lagrangian.status_after_update(solution.status, duals, carry.updates + 1)
    # New multipliers change the merit, so cap mu, unless the constraints were already met.
    mu = jnp.where(duals.violation > tolerance, jnp.minimum(mu, regularization.MILD), mu)
    memory = solution.memory._replace(duals=duals, regularization=mu)
    status, memory, updates, updated_at = pick(
        due,
        (status, memory, carry.updates + 1, solution.iterations),
        (solution.status, solution.memory, carry.updates, carry.updated_at),
    )
    solution = solution._replace(status=status, memory=memory)
    return carry._replace(solution=solution, updates=updates, updated_at=updated_at)
