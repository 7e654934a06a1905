"""Planning for servos whose force is limited, over knots of several steps.

Saturation makes the dynamics flat, and under `implicitfast` it makes them jump. So a cold start
first keeps each servo unsaturated at the start of every knot, where iLQR converges well. A stiff
servo then uses little of its strength, since its force falls within the knot. If that has held the
plan back, a second stage lets servos saturate for part of a knot, and a third lets them saturate
freely. No stage can raise the cost.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.jax_internals import while_loop
from kinegrad.control.ilqr import ILQR
from kinegrad.control.problem import Guess, Solution, Status
from kinegrad.control.transcription import UNBOUNDED_LEAD, RobotProblem
from kinegrad.dynamics.statics import can_saturate

_LAST_STAGE = 2


def solve_in_stages(solver: ILQR, problem: RobotProblem, guess: Guess, rival: Array) -> Solution:
    """The last stage starts from the controls `rival` (nu,), held throughout, if they cost less."""
    s, budget = problem.sys.structure, solver.max_iterations
    lead = (problem.knots.substeps - 1) * s.timestep
    if not lead or not can_saturate(s):
        return solver.solve(problem, guess)

    def run_stage(carry: Any) -> Any:
        stage, start, before = carry
        left, last = budget - before.iterations, ~guess.expand_here | (stage == _LAST_STAGE)
        most: Any = jnp.where(last, left, (left + 1) // 2)
        own = dataclasses.replace(problem, lead=jnp.array([0.0, lead, UNBOUNDED_LEAD])[stage])
        found = dataclasses.replace(solver, max_iterations=most).solve(own, start)
        # A later stage usually ends at a jump, which takes nothing from a converged earlier one.
        settled = (before.status == Status.CONVERGED) & (found.status == Status.STALLED)
        status = jnp.where(settled, before.status, found.status)
        found = found._replace(status=status, iterations=before.iterations + found.iterations)

        room = own.room(found.trajectory)
        tight = jnp.minimum(-room.low, room.high) < 1e-3 * (room.high - room.low)
        again = (tight.any() | (status != Status.CONVERGED)) & ~last & (found.iterations < budget)
        fallback = jnp.broadcast_to(rival, start.fallback.shape)
        start = Guess(found.trajectory, found.gains, fallback, stage == 1, jnp.array(False))
        return jnp.where(again, stage + 1, _LAST_STAGE + 1), start, found

    unsolved = jnp.int32(Status.MAX_ITERATIONS)
    nothing = Solution(guess.trajectory, guess.gains, jnp.zeros(()), unsolved, jnp.int32(0))
    # A warm start has the middle stage only.
    first = (jnp.int32(~guess.expand_here), guess, nothing)
    solution: Solution = while_loop(lambda carry: carry[0] <= _LAST_STAGE, run_stage, first)[2]
    return solution
