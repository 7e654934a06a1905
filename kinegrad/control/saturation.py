"""Planning for servos whose force is limited, over knots of several steps.

Saturation makes the dynamics flat, and under `implicitfast` it makes them jump. So a cold start
first keeps each servo unsaturated at the start of every knot, where iLQR converges well. A stiff
servo then uses little of its strength, since its force falls within the knot. If that has held the
plan back, a second stage lets servos saturate for part of a knot. It can only lower the cost.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from kinegrad.control.ilqr import ILQR
from kinegrad.control.problem import Guess, Solution, Status
from kinegrad.control.transcription import RobotProblem
from kinegrad.dynamics.statics import can_saturate


def solve_in_stages(solver: ILQR, problem: RobotProblem, guess: Guess) -> Solution:
    s, budget = problem.sys.structure, solver.max_iterations
    lead = (problem.knots.substeps - 1) * s.timestep
    if not lead or not can_saturate(s):
        return solver.solve(problem, guess)

    def stage(carry: Any) -> Any:
        start, before, _ = carry
        strict = start.expand_here
        most: Any = jnp.where(strict, (budget + 1) // 2, budget - before.iterations)
        own = dataclasses.replace(problem, lead=jnp.where(strict, 0.0, lead))
        found = dataclasses.replace(solver, max_iterations=most).solve(own, start)
        # The second stage usually ends at a jump, which takes nothing from a converged first one.
        settled = (before.status == Status.CONVERGED) & (found.status == Status.STALLED)
        status = jnp.where(settled, before.status, found.status)
        found = found._replace(status=status, iterations=before.iterations + found.iterations)

        room = own.room(found.trajectory)
        tight = jnp.minimum(-room.low, room.high) < 1e-3 * (room.high - room.low)
        unfinished = tight.any() | (found.status != Status.CONVERGED)
        again = strict & unfinished & (found.iterations < budget)
        return Guess(found.trajectory, found.gains, start.fallback, jnp.array(False)), found, again

    unsolved = jnp.int32(Status.MAX_ITERATIONS)
    nothing = Solution(guess.trajectory, guess.gains, jnp.zeros(()), unsolved, jnp.int32(0))
    solution: Solution = jax.lax.while_loop(lambda c: c[2], stage, (guess, nothing, True))[1]
    return solution
