"""iLQR's forward pass: a line search that rolls out eight steps at once, one in each SIMD lane.

It keeps the step of the lowest merit, where a backtracking search would keep the first good one.
"""

from __future__ import annotations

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
# When all gaps must close, the old trajectory is no candidate. The last two lanes take its place:
# they roll out the old controls, with feedback and without.
_GAP_CLOSING_LENGTHS = (1, 0.5, 0.25, 0.1, 0.03, 0.005, 0, 0)
# A block of lanes takes as long as all its different contacts, and the lane without feedback may
# fall over. So a real-time iteration that is going well tries only four steps, all with feedback.
_ROUTINE_LENGTHS = (1, 1, 0.5, 0.5, 0.15, 0.15, 0, 0)
RESOLVABLE = 100  # times the rounding error: the least decrease that the merit can confirm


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
    routine: Array | np.bool_ = np.False_,
) -> Trial:
    """The best of eight steps, or `current` if none is better.

    A step of length a closes the fraction a of each gap, and a * `bonus` is taken off its merit.
    close_gaps: every step closes the gaps fully, and `current` is no candidate.
    backtrack: if none is better, try eight shorter steps.
    routine: gaps are closed, but a long step is very likely to do.
    """

    def try_round(carry: tuple[Trial, Array]) -> tuple[Trial, Array]:
        best, rounds = carry
        closing = jnp.where(routine, jnp.array(_ROUTINE_LENGTHS), jnp.array(_GAP_CLOSING_LENGTHS))
        lengths = jnp.where(close_gaps, closing, jnp.array(_STEP_LENGTHS)[rounds])
        steps = LineSearchStep(
            length=lengths,
            feedback=jnp.where(close_gaps & ~routine & (_LANE[-1] == _LANE), 0.0, 1.0),
            gap_fraction=jnp.where(close_gaps, 0.0, 1 - lengths),
            may_saturate=lengths == 0,
        )
        trials = _roll_out(problem, policy, duals, steps)
        merits = trials.merit - bonus * lengths
        better = close_gaps | (merits.min() < best.merit)
        return pick(better, member(trials, merits.argmin()), best), rounds + 1

    def unfinished(carry: tuple[Trial, Array]) -> Any:
        best, rounds = carry
        max_rounds = jnp.where(backtrack & ~close_gaps, len(_STEP_LENGTHS), 1)
        return (best.step_length == 0) & (rounds < max_rounds)

    trial: Trial = while_loop(unfinished, try_round, (current, jnp.int32(0)))[0]
    return trial
