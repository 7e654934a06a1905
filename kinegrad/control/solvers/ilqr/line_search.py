"""iLQR's forward pass: a line search that rolls out eight steps at once, one in each SIMD lane.

It keeps the step of the lowest merit, where a backtracking search would keep the first good one.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.executables import with_head_start
from kinegrad.control.solvers import augmented_lagrangian
from kinegrad.control.solvers.ilqr.lq_model import AffinePolicy, ILQRProblem, LineSearchStep
from kinegrad.control.solvers.problem import Duals, Guess, Score, Solution, Trajectory
from kinegrad.numerics.arrays import pick
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.trees import member

_LANE = np.arange(8)  # the same on every machine, so that plans repeat
_STEP_LENGTHS = ((0.5**_LANE).tolist(), (0.5**8 * 0.3**_LANE).tolist())  # two rounds, down to 1e-6
RESOLVABLE = 100  # times the rounding error: the least decrease that the merit can confirm


class GapClosing(IntEnum):
    """Which steps to try when all gaps must close, so that the old trajectory is no candidate."""

    GUESS = 0
    DISTURBED = 1  # a real-time iteration whose model may be poor
    ROUTINE = 2  # one that is going well


# The lengths, and the factors on the feedback. The steps of length 0 roll out the old controls.
# Gains that suit a foot on the ground are unstable once it lifts, whatever the length. So a
# disturbed plan also tries fractions of the whole correction, feedback included.
# A block of lanes takes as long as all its different contacts, and a lane with little feedback may
# fall over. So a routine search tries only four steps, all with full feedback.
_GAP_CLOSING_STEPS = (
    ((1, 0.5, 0.25, 0.1, 0.03, 0.005, 0, 0), (1, 1, 1, 1, 1, 1, 1, 0)),
    ((1, 0.5, 0.25, 0.1, 0.5, 0.2, 0.05, 0), (1, 1, 1, 1, 0.5, 0.2, 0.05, 0)),
    ((1, 1, 0.5, 0.5, 0.15, 0.15, 0, 0), (1, 1, 1, 1, 1, 1, 1, 1)),
)


class Trial(NamedTuple):
    trajectory: Trajectory
    score: Score
    merit: Array
    step_length: Array

    @staticmethod
    def unchanged(solution: Solution, merit: Array) -> Trial:
        return Trial(solution.trajectory, solution.score, merit, jnp.zeros_like(merit))


def _roll_out(
    problem: ILQRProblem, policy: AffinePolicy, duals: Duals, steps: LineSearchStep
) -> Trial:
    trajectories = with_head_start(
        lambda: jax.vmap(problem.rollout_policy, (None, 0))(policy, steps)
    )
    scores = jax.vmap(problem.score)(trajectories)
    merits = augmented_lagrangian.merit(scores, duals, problem.equalities)
    return Trial(trajectories, scores, merits, jnp.asarray(steps.length))


def roll_out_guess(problem: ILQRProblem, guess: Guess, duals: Duals) -> Trial:
    """The guess with or without its feedback, whichever costs less; or else the fallback."""
    states, controls, _ = guess.trajectory
    no_gaps = jnp.zeros_like(guess.gains[:, 0])
    policy = AffinePolicy(states, controls, guess.fallback - controls, guess.gains, no_gaps)
    # Lane 0 takes the guess's controls, lane 1 adds their feedback, and the rest take the fallback.
    steps = LineSearchStep(
        length=1.0 * (_LANE > 1),
        feedback=1.0 * (_LANE == 1),
        gap_fraction=0.0 * _LANE,
        may_saturate=_LANE >= 0,
    )
    trials = _roll_out(problem, policy, duals, steps)
    to_beat = jnp.where(guess.prefer_cheaper, trials.merit[2], jnp.inf)
    return member(trials, jnp.where(trials.merit[:2].min() < to_beat, trials.merit[:2].argmin(), 2))


def rounding_bonus(expected_decrease: Array, rounding_error: Array) -> Array:
    """A bonus for the full step where rounding hides the decrease, so that the model decides."""
    return jnp.where(expected_decrease < RESOLVABLE * rounding_error, 2 * rounding_error, 0.0)


def search(
    problem: ILQRProblem,
    policy: AffinePolicy,
    duals: Duals,
    current: Trial,
    *,
    close_gaps: Array,
    bonus: Array,
    backtrack: Array,
    closing: Array | int = GapClosing.GUESS.value,
    routine_limit: Array | float = np.inf,
) -> Trial:
    """The best of eight steps, or `current` if none is better.

    A step of length a closes the fraction a of each gap, and a * `bonus` is taken off its merit.
    close_gaps: every step closes the gaps fully, and `current` is no candidate.
    backtrack: if none is better, try eight shorter steps.
    closing: a `GapClosing`. If no routine step has a merit within `routine_limit`, the steps for a
        disturbed plan are tried too.
    """

    def try_round(carry: tuple[Trial, Array]) -> tuple[Trial, Array]:
        best, rounds = carry
        kind = jnp.where(rounds > 0, GapClosing.DISTURBED.value, closing)
        closing_lengths, feedback = jnp.array(_GAP_CLOSING_STEPS)[kind]
        lengths = jnp.where(close_gaps, closing_lengths, jnp.array(_STEP_LENGTHS)[rounds])
        steps = LineSearchStep(
            length=lengths,
            feedback=jnp.where(close_gaps, feedback, 1.0),
            gap_fraction=jnp.where(close_gaps, 0.0, 1 - lengths),
            may_saturate=lengths == 0,
        )
        trials = _roll_out(problem, policy, duals, steps)
        merits = trials.merit - bonus * lengths
        better = (close_gaps & (rounds == 0)) | (merits.min() < best.merit)
        return pick(better, member(trials, merits.argmin()), best), rounds + 1

    def unfinished(carry: tuple[Trial, Array]) -> Any:
        best, rounds = carry
        misjudged = (closing == GapClosing.ROUTINE) & (best.merit > routine_limit)
        again = jnp.where(close_gaps, misjudged, backtrack & (best.step_length == 0))
        return (rounds == 0) | (again & (rounds < len(_STEP_LENGTHS)))

    trial: Trial = while_loop(unfinished, try_round, (current, jnp.int32(0)))[0]
    return trial
