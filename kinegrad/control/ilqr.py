"""Iterative LQR: Gauss-Newton steps from a Riccati pass, and a line search across SIMD lanes.

The first iteration linearises about the guessed states, gaps and all. That spares a warm start one
rollout of two, and gives an unstable system feedback before it has fallen. The gaps then close at
once, except in a user's sketch, where each step closes its own fraction (Mastalli et al., 2020).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.compiler.jax_internals import while_loop
from kinegrad.control import history, lagrangian, line_search
from kinegrad.control.line_search import Trial
from kinegrad.control.options import Solver, above_zero, at_least_zero, option
from kinegrad.control.problem import Guess, Origin, Policy, Problem, Solution, Status
from kinegrad.control.riccati import backward_pass
from kinegrad.control.trees import select, when

# Damping moves by factors of ten. At exactly 1 it would cancel a negative diagonal.
_LEAST_DAMPING, MOST_DAMPING = 2e-6, 1e8
_MOST_INHERITED_DAMPING = 2e-2  # more would leave a controller numb for several calls
_LONGEST_ROUND = 20  # iterations between updates of the multipliers
_SETTLED = 0.01  # of what an update would change the merit by


@dataclass(frozen=True)
class ILQR(Solver):
    """Iterative LQR with control limits and constraints. Changing an option causes no recompile.

    max_iterations: the most linearisations, each followed by one line search.
    tolerance: converged once a step is predicted to save less than this fraction of the cost,
        or less than its square root at a kink, where no step saves anything.
    constraint_tolerance: the most by which a converged plan violates a constraint, in its units.
    """

    max_iterations: int = option(200, checks.positive_integer)
    tolerance: float = option(1e-6, at_least_zero)
    constraint_tolerance: float = option(1e-4, above_zero)

    def solve(self, problem: Problem, guess: Guess) -> Solution:
        start = _start(self, problem, guess)
        rounding = _rounding(guess.gains)
        first = jnp.abs(lagrangian.merit(start.score, start.memory.duals, problem.equalities))
        goal = _Tolerances(jnp.maximum(self.tolerance, rounding), rounding**2 * first)

        def going(run: _Run) -> Array:
            unfinished = run.solution.status == Status.MAX_ITERATIONS
            return unfinished & (run.solution.iterations < self.max_iterations)

        def iterate(run: _Run) -> _Run:
            run = _iterate(self, problem, guess, goal, run)
            return run._replace(solution=_rescued(problem, guess, run.solution, jnp.array(False)))

        has_gaps = (guess.origin != Origin.CONTROLS) & (start.iterations == 0)
        has_gaps &= jnp.isfinite(problem.score(guess.trajectory).cost)
        found: Solution = while_loop(
            going, iterate, _Run(start, has_gaps, jnp.int32(0), jnp.int32(0))
        ).solution
        violation = lagrangian.violation(found.score.values, problem.equalities)
        violated = violation > self.constraint_tolerance
        return found._replace(status=lagrangian.verdict(found.status, found.memory.duals, violated))


class _Tolerances(NamedTuple):
    relative: Array
    absolute: Array


class _Run(NamedTuple):
    solution: Solution  # if it has gaps, its states do not yet follow from its controls
    has_gaps: Array
    updates: Array  # of the multipliers, in this call
    updated_at: Array  # the iteration of the last one


class _Model(NamedTuple):
    """What the Riccati pass offers."""

    policy: Policy
    saving: Array  # predicted, from the step
    drift: Array  # the predicted rise in cost from closing the gaps
    damping: Array  # that it took to find the policy


def _start(solver: ILQR, problem: Problem, guess: Guess) -> Solution:
    score, memory = problem.score(guess.trajectory), guess.memory
    duals = lagrangian.started(memory.duals, score, problem.equalities, solver.constraint_tolerance)
    damping = jnp.minimum(memory.damping, _MOST_INHERITED_DAMPING)
    unsolved, memory = (
        jnp.int32(Status.MAX_ITERATIONS),
        memory._replace(duals=duals, damping=damping),
    )
    start = Solution(
        guess.trajectory, guess.gains, score, unsolved, jnp.int32(0), history.blank(), memory
    )
    return _rescued(problem, guess, start, guess.origin == Origin.CONTROLS)


def _rescued(problem: Problem, guess: Guess, solution: Solution, anyway: Array) -> Solution:
    """A solution that has diverged is replaced by a rollout of the guess."""
    duals = solution.memory.duals

    def diverged(score: Any) -> Array:
        return jnp.isinf(lagrangian.merit(score, duals, problem.equalities))

    trajectory, score = when(
        anyway | diverged(solution.score),
        lambda _: line_search.roll_out_guess(problem, guess, duals)[:2],
        (solution.trajectory, solution.score),
    )
    status = jnp.where(diverged(score), jnp.int32(Status.NON_FINITE), solution.status)
    return solution._replace(trajectory=trajectory, score=score, status=status)


def _rounding(like: Array) -> float:
    return 16 * float(np.finfo(like.dtype).eps)


def _more(damping: Array) -> Array:
    return jnp.maximum(10 * damping, _LEAST_DAMPING)


def _next_damping(damping: Array, step: Array) -> Array:
    less = jnp.where(damping > 2 * _LEAST_DAMPING, damping / 10, 0.0)
    choices = [less, damping, _more(damping)]
    return jnp.select([step >= 0.25, step > 0.03, step > 0], choices, _more(_more(damping)))


def _model(problem: Problem, at: Solution, has_gaps: Array, rough: Array) -> _Model:
    trajectory, damping = at.trajectory, at.memory.damping
    dynamics, room = problem.linearize(trajectory, rough), problem.room(trajectory)
    gaps, offset = (jnp.where(has_gaps, x, 0.0) for x in dynamics[1:])  # else only rounding
    dynamics = dynamics._replace(gaps=gaps, offset=offset)
    running, final = problem.expand(trajectory, at.memory.duals)

    def attempt(carry: Any) -> Any:
        tried = carry[-1]
        return *backward_pass(dynamics, running, final, room, tried), tried, _more(tried)

    def going(carry: Any) -> Any:
        failed = ~(jnp.isfinite(carry[2]) & jnp.isfinite(carry[1][0]).all())
        return failed & (carry[-1] <= MOST_DAMPING)

    unknown = jnp.full_like(damping, jnp.nan)
    start = (jnp.zeros_like(trajectory.controls), at.gains, unknown, unknown, damping, damping)
    steps, gains, saving, drift, damping, _ = while_loop(going, attempt, start)
    policy = Policy(trajectory.states, trajectory.controls, steps, gains, gaps)
    return _Model(policy, saving, drift, damping)


def _iterate(solver: ILQR, problem: Problem, guess: Guess, goal: _Tolerances, run: _Run) -> _Run:
    before, has_gaps, equalities = run.solution, run.has_gaps, problem.equalities
    duals, last = before.memory.duals, before.iterations + 1 >= solver.max_iterations
    rough = has_gaps & (guess.origin == Origin.POSE)
    policy, saving, drift, damping = _model(problem, before, has_gaps, rough)
    sound = jnp.isfinite(saving + drift) & jnp.isfinite(policy.gains).all()
    idle = policy._replace(feedforward=jnp.zeros_like(policy.feedforward), gains=before.gains)
    policy = select(sound, policy, idle)

    merit = lagrangian.merit(before.score, duals, equalities)
    size = jnp.abs(before.score.cost) + jnp.abs(merit - before.score.cost)
    if len(equalities):  # there may be no cost at all
        size += duals.penalty * solver.constraint_tolerance**2
    left, negligible = saving * (1 + damping), goal.relative * size + goal.absolute
    concave = damping > jnp.maximum(before.memory.damping, 1e-2)
    minimal = (left <= negligible) & ~concave & ~rough

    closing = has_gaps & ((guess.origin != Origin.STATES) | last | ~sound | (damping > 1))
    # At twice what closing the gaps is predicted to cost, the full step is the best for the model.
    reward = jnp.where(has_gaps & ~closing, 2 * jnp.abs(drift - saving) + negligible, 0.0)
    # Where rounding hides the saving, the model is the better judge, and it says the full step.
    noise = _rounding(merit) * size
    reward += jnp.where(saving < 100 * noise, 2 * noise, 0.0)
    present = Trial(before.trajectory, before.score, merit, jnp.zeros_like(merit))
    deep = sound & (has_gaps | ~minimal)
    trial = line_search.search(
        problem, policy, duals, present, closing=closing, reward=reward, deep=deep
    )
    still_open = has_gaps & ~closing & (trial.step < 1)
    minimal &= ~has_gaps | (jnp.abs(drift) + jnp.abs(trial.merit - merit) <= 2 * negligible)
    minimal &= ~still_open

    damping = _next_damping(damping, jnp.where(minimal, 1.0, trial.step))
    stalled = (damping > MOST_DAMPING) & ~has_gaps
    # At a kink the slope never vanishes, so less is asked of it once no step at all is of use.
    minimal |= stalled & (left <= jnp.sqrt(goal.relative) * size)
    met = lagrangian.residual(trial.score.values, duals, equalities) <= solver.constraint_tolerance
    status = jnp.select(
        [~sound & (last | ~has_gaps), minimal & met, stalled & met],
        [Status.NON_FINITE, Status.CONVERGED, Status.STALLED],
        Status.MAX_ITERATIONS,
    ).astype(jnp.int32)

    violation = lagrangian.violation(trial.score.values, equalities)
    gap = jnp.where(still_open, (1 - trial.step) * jnp.abs(policy.gaps).max(), 0.0)
    log = history.record(
        before.log, before.iterations, trial.score.cost, violation, trial.step, gap
    )
    memory = before.memory._replace(damping=jnp.where(rough | ~sound, 0.0, damping))
    after = Solution(
        trial.trajectory, policy.gains, trial.score, status, before.iterations + 1, log, memory
    )
    run = run._replace(solution=after, has_gaps=still_open)
    if not len(equalities):
        return run
    surprise = jnp.abs(trial.merit - (merit + drift - saving))
    remaining = jnp.where(minimal | stalled, 0.0, jnp.where(trial.step == 1, surprise, left))
    return _update_duals(solver, equalities, run, jnp.where(rough, jnp.inf, remaining))


def _update_duals(solver: ILQR, equalities: np.ndarray, run: _Run, remaining: Array) -> _Run:
    """Update the multipliers if that moves the merit by more than iterating still can."""
    found, tolerance = run.solution, solver.constraint_tolerance
    duals, damping = found.memory.duals, found.memory.damping
    due = remaining <= _SETTLED * lagrangian.update_gain(found.score.values, duals, equalities)
    due |= found.iterations - run.updated_at >= _LONGEST_ROUND
    due &= (found.status == Status.MAX_ITERATIONS) & ~run.has_gaps
    duals = lagrangian.updated(duals, found.score, equalities, tolerance, run.updates == 0)
    hopeless = (duals.stuck >= lagrangian.PATIENCE) & (run.updates + 1 >= lagrangian.PATIENCE)
    status = jnp.where(hopeless, jnp.int32(Status.INFEASIBLE), found.status)
    # A stall says nothing about the new merit, unless the constraints had no part in it.
    damping = jnp.where(duals.violation > tolerance, jnp.minimum(damping, 1e-2), damping)
    memory = found.memory._replace(duals=duals, damping=damping)
    kept = (found.status, found.memory, run.updates, run.updated_at)
    status, memory, *counts = select(due, (status, memory, run.updates + 1, found.iterations), kept)
    return _Run(found._replace(status=status, memory=memory), run.has_gaps, *counts)
