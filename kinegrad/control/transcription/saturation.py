"""Planning for servos whose force is limited, by continuation in how long they may saturate.

Saturation makes the dynamics flat, and under `implicitfast` it makes them jump. So a cold start
first keeps each servo unsaturated at the start of every knot, where iLQR converges well. If a knot
has several steps, a stiff servo then uses little of its strength, since its force falls within the
knot. If that has held the plan back, a second stage lets servos saturate for part of a knot, and a
third lets them saturate freely. No stage can raise the cost. A real-time iteration has no third
stage, since its warm starts could not go on from there.
"""

from __future__ import annotations

import dataclasses
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.control.solvers import augmented_lagrangian, history
from kinegrad.control.solvers.ilqr import regularization
from kinegrad.control.solvers.problem import Guess, GuessKind, Solution, Status
from kinegrad.control.solvers.solver import Solver, run_solver
from kinegrad.control.transcription.knots import Physics
from kinegrad.control.transcription.robot_problem import RobotProblem
from kinegrad.dynamics.queries.force_limits import UNLIMITED_SATURATION, can_saturate
from kinegrad.numerics.arrays import pick
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.trees import replace_if

_NEAR_BOUND = 1e-3  # of a control's range, within which its bound counts as active


class _SaturationStage(IntEnum):
    NEVER = 0
    PART_OF_A_KNOT = 1  # the only stage of a warm start
    FREELY = 2
    DONE = 3


class _SaturationCarry(NamedTuple):
    stage: Array
    guess: Guess
    solution: Solution  # of the stages so far
    saturation_time: Array  # the `Physics.saturation_time` that it was found with


def solve_in_stages(
    problem: RobotProblem, solver: Solver, guess: Guess, goal_controls: Array
) -> tuple[Solution, Any]:
    """The solution, and the physics of the stage that found it.

    The last stage starts from `goal_controls` (nu,), held throughout, if they cost less. So does a
    real-time iteration whose steps have kept failing, as they do at the kinks of dry friction.
    """
    fallback = jnp.broadcast_to(goal_controls, guess.fallback.shape)
    if solver.real_time:
        is_stuck = guess.memory.regularization > regularization.STUCK
        fallback_if_stuck = jnp.where(is_stuck, fallback, guess.fallback)
        guess = guess._replace(fallback=fallback_if_stuck, prefer_cheaper=is_stuck)
    s, budget = problem.sys.structure, solver.max_iterations
    part_of_a_knot = (problem.knots.substeps - 1) * s.timestep
    has_stages = solver.bounds_forces and part_of_a_knot and can_saturate(s)
    if not has_stages or not isinstance(problem.physics, Physics):
        return run_solver(solver, problem, guess), problem.physics
    max_speed = problem.physics.max_speed
    last_stage = _SaturationStage.PART_OF_A_KNOT if solver.real_time else _SaturationStage.FREELY
    cold = (guess.kind == GuessKind.POSE) | (guess.kind == GuessKind.STATES)

    def run_stage(carry: _SaturationCarry) -> _SaturationCarry:
        stage, earlier = carry.stage, carry.solution
        left, last = budget - earlier.iterations, ~cold | (stage == last_stage)
        saturation_time = jnp.array([0.0, part_of_a_knot, UNLIMITED_SATURATION])[stage]
        staged = dataclasses.replace(problem, physics=Physics(saturation_time, max_speed))
        limited = solver.with_budget(jnp.where(last, left, (left + 1) // 2))
        later = run_solver(limited, staged, carry.guess)
        solution, rejected = _merge(problem, earlier, later, solver.constraint_tolerance)

        low, high, _ = staged.bounds_along(solution.trajectory)
        active = jnp.minimum(-low, high) < _NEAR_BOUND * (high - low)
        again = active.any() | (solution.status != Status.CONVERGED)
        # A warm start has one stage, unless that stage's own bounds may be what is infeasible.
        again &= cold | (solution.status == Status.INFEASIBLE)
        again &= (stage != last_stage) & ~rejected & (solution.iterations < budget)
        memory = solution.memory
        next_guess = Guess(
            solution.trajectory,
            solution.gains,
            fallback=fallback,
            prefer_cheaper=stage == _SaturationStage.PART_OF_A_KNOT,
            kind=jnp.int32(GuessKind.CONTROLS),
            memory=memory._replace(regularization=jnp.zeros_like(memory.regularization)),
        )
        next_stage = jnp.where(again, stage + 1, _SaturationStage.DONE.value)
        return _SaturationCarry(
            next_stage, next_guess, solution, pick(rejected, carry.saturation_time, saturation_time)
        )

    first = jnp.where(cold, _SaturationStage.NEVER, _SaturationStage.PART_OF_A_KNOT)
    no_score = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.score, guess.trajectory))
    unsolved = Solution.unsolved(guess, no_score)
    start = _SaturationCarry(first.astype(jnp.int32), guess, unsolved, jnp.zeros(()))
    end = while_loop(lambda carry: carry.stage < _SaturationStage.DONE, run_stage, start)
    return end.solution, Physics(end.saturation_time, max_speed)


def _merge(
    problem: RobotProblem, earlier: Solution, later: Solution, tolerance: float
) -> tuple[Solution, Array]:
    """The result of both stages, with one log, and whether the later stage's plan was rejected."""
    old_violation, new_violation = (
        augmented_lagrangian.violation(
            jnp.where(problem.enforced, 0.0, x.score.constraints), problem.equalities
        )
        for x in (earlier, later)
    )
    # A later stage usually stalls at a jump, which does not undo an earlier convergence.
    keep_status = (earlier.status == Status.CONVERGED) & (later.status == Status.STALLED)
    # Nor does it need a second proof of infeasibility, unless it has halved the violation.
    no_nearer = new_violation > old_violation / 2 + tolerance
    keep_status |= (earlier.status == Status.INFEASIBLE) & no_nearer
    status = jnp.where(keep_status, earlier.status, later.status)

    # If the jumps have kept it from meeting the constraints again, the earlier plan stands.
    worse = new_violation > tolerance
    if problem.enforced.any():  # both keep those limits, so only their costs can tell them apart
        worse |= later.score.cost > earlier.score.cost
    rejected = (earlier.iterations > 0) & (old_violation <= tolerance) & worse
    log = history.joined(earlier.log, earlier.iterations, later.log, later.iterations)
    solution = replace_if(rejected, earlier, later._replace(status=status))
    return solution._replace(iterations=earlier.iterations + later.iterations, log=log), rejected
