"""Iterative LQR: Gauss-Newton steps from a Riccati pass, and a line search across SIMD lanes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.compiler.jax_internals import is_tracer, while_loop
from kinegrad.control.problem import Guess, Policy, Problem, Solution, Status, Trajectory
from kinegrad.control.riccati import backward_pass
from kinegrad.dynamics.arrays import take
from kinegrad.errors import ArgumentError

_TRIALS = 8  # step lengths tried together; the same on every machine, so that plans repeat
_SHORTEST_STEP = 1e-6
# Damping moves by factors of ten. At exactly 1 it would cancel a negative diagonal.
_LEAST_DAMPING, _MOST_DAMPING = 2e-6, 1e8


@dataclass(frozen=True)
class ILQR:
    """Iterative LQR with control limits. Changing an option causes no recompile.

    max_iterations: the most linearisations, each followed by one line search.
    tolerance: converged once a step is predicted to save less than this fraction of the cost,
        or less than its square root at a kink, where no step saves anything.
    """

    max_iterations: int = 200
    tolerance: float = 1e-6

    def __post_init__(self) -> None:
        """Options become plain Python numbers, so that their type never causes a second trace."""
        if not is_tracer(self.max_iterations):
            vars(self)["max_iterations"] = checks.positive_integer(
                "max_iterations", self.max_iterations
            )
        if not is_tracer(self.tolerance):
            tolerance = checks.as_floats("tolerance", self.tolerance, ())
            if not tolerance >= 0:
                raise ArgumentError(f"tolerance must be at least 0, not {self.tolerance!r}.")
            vars(self)["tolerance"] = float(self.tolerance)

    def solve(self, problem: Problem, guess: Guess) -> Solution:
        trajectory, cost = _first_trajectory(problem, guess)
        rounding = 16 * np.finfo(cost.dtype).eps
        relative, absolute = jnp.maximum(self.tolerance, rounding), rounding**2 * jnp.abs(cost)
        status = jnp.where(jnp.isfinite(cost), Status.MAX_ITERATIONS, Status.NON_FINITE)
        start = Solution(
            trajectory, jnp.zeros_like(guess.gains), cost, status.astype(jnp.int32), jnp.int32(0)
        )

        def going(carry: tuple[Solution, Array]) -> Array:
            unfinished = carry[0].status == Status.MAX_ITERATIONS
            return unfinished & (carry[0].iterations < self.max_iterations)

        def iterate(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
            return _iterate(problem, guess, *carry, relative, absolute)

        solution: Solution = while_loop(going, iterate, (start, jnp.zeros_like(cost)))[0]
        return solution


def _unflatten_options(_: None, values: Any) -> ILQR:
    solver = object.__new__(ILQR)  # JAX passes placeholders, which would fail the checks
    vars(solver).update(zip(("max_iterations", "tolerance"), values, strict=True))
    return solver


jax.tree_util.register_pytree_node(
    ILQR, lambda solver: ((solver.max_iterations, solver.tolerance), None), _unflatten_options
)


class _Trial(NamedTuple):
    trajectory: Trajectory
    cost: Array
    step: Array


def _try(
    problem: Problem, policy: Policy, steps: Any, feedback: Any, first: bool
) -> tuple[Trajectory, Array]:
    trajectories = jax.vmap(lambda step, gain: problem.follow(policy, step, gain, first))(
        steps, feedback
    )
    costs = jax.vmap(problem.cost)(trajectories)
    return trajectories, jnp.where(jnp.isfinite(costs), costs, jnp.inf)


def _member(batch: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: take(x, index), batch)


def _select(condition: Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _first_trajectory(problem: Problem, guess: Guess) -> tuple[Trajectory, Array]:
    """The guess with or without its feedback, whichever costs less; or else the fallback."""
    states, controls, _ = guess.trajectory
    policy = Policy(states, controls, guess.fallback - controls, guess.gains)
    lane = np.arange(_TRIALS)  # as many as in a line search, whose kernels these then share
    trajectories, costs = _try(problem, policy, 1.0 * (lane > 1), 1.0 * (lane == 1), first=True)
    rival = jnp.where(guess.prefer_cheaper, costs[2], jnp.inf)
    best = jnp.where(costs[:2].min() < rival, costs[:2].argmin(), 2)
    trajectory, cost = _member((trajectories, costs), best)
    return trajectory, cost


def _line_search(problem: Problem, policy: Policy, present: _Trial, deep: Array) -> _Trial:
    """The best of eight steps. If none is better than `present` and `deep`, of shorter ones."""

    def search(carry: tuple[_Trial, Array]) -> tuple[_Trial, Array]:
        steps = carry[1] * 0.5 ** np.arange(_TRIALS)
        trajectories, costs = _try(problem, policy, steps, np.ones(_TRIALS), first=False)
        best = _member(_Trial(trajectories, costs, steps), costs.argmin())
        return _select(best.cost < carry[0].cost, best, carry[0]), steps[-1] / 2

    def going(carry: tuple[_Trial, Array]) -> Array:
        return (carry[0].step == 0) & (carry[1] >= jnp.where(deep, _SHORTEST_STEP, 1.0))

    trial: _Trial = while_loop(going, search, (present, jnp.ones_like(present.cost)))[0]
    return trial


def _more(damping: Array) -> Array:
    return jnp.maximum(10 * damping, _LEAST_DAMPING)


def _improvement(
    problem: Problem, trajectory: Trajectory, has_gaps: Array, damping: Array
) -> tuple[Policy, Array, Array]:
    """A better policy, the saving that it predicts, and the damping that it took to find it."""
    dynamics, (running, final) = problem.linearize(trajectory, has_gaps), problem.expand(trajectory)
    dynamics = dynamics._replace(gap=jnp.where(has_gaps, dynamics.gap, 0.0))  # else only rounding
    room = problem.room(trajectory)

    def attempt(carry: Any) -> Any:
        tried = carry[-1]
        return *backward_pass(dynamics, running, final, room, tried), tried, _more(tried)

    def going(carry: Any) -> Any:
        failed = ~(jnp.isfinite(carry[2]) & jnp.isfinite(carry[1][0]).all())
        return failed & (carry[-1] <= _MOST_DAMPING)

    steps = jnp.zeros_like(trajectory.controls)
    gains = jnp.zeros((*steps.shape, len(final.gradient)), steps.dtype)
    start = (steps, gains, jnp.full_like(damping, jnp.nan), damping, damping)
    steps, gains, saving, damping, _ = while_loop(going, attempt, start)
    return Policy(trajectory.states, trajectory.controls, steps, gains), saving, damping


def _iterate(
    problem: Problem,
    guess: Guess,
    before: Solution,
    damping: Array,
    relative: Array,
    absolute: Array,
) -> tuple[Solution, Array]:
    # An unstable system falls under open-loop controls, and a plan that starts from the fall may
    # never recover. A model taken about the guessed states gives gains that prevent it.
    guessing = guess.expand_here & (before.iterations == 0)
    around = _select(guessing, guess.trajectory, before.trajectory)
    policy, saving, needed = _improvement(problem, around, guessing, damping)
    concave, damping = needed > jnp.maximum(damping, 1e-2), needed
    sound = jnp.isfinite(saving) & jnp.isfinite(policy.gains).all()
    left, cost = saving * (1 + damping), jnp.abs(before.cost)
    converged = (left <= relative * cost + absolute) & ~guessing & ~concave
    present = _Trial(before.trajectory, before.cost, jnp.zeros_like(before.cost))
    trial = _line_search(problem, policy, present, deep=sound & ~converged)

    less = jnp.where(damping > 2 * _LEAST_DAMPING, damping / 10, 0.0)
    damping = jnp.select(
        [trial.step >= 0.25, trial.step > 0.03, trial.step > 0],
        [less, damping, _more(damping)],
        _more(_more(damping)),
    )
    # At a kink the slope never vanishes, so less is asked of it once no step at all is of use.
    converged |= (damping > _MOST_DAMPING) & (left <= jnp.sqrt(relative) * cost)
    status = jnp.select(
        [guessing, ~sound, converged, damping > _MOST_DAMPING],
        [Status.MAX_ITERATIONS, Status.NON_FINITE, Status.CONVERGED, Status.STALLED],
        Status.MAX_ITERATIONS,
    ).astype(jnp.int32)
    gains = jnp.where(sound, policy.gains, before.gains)
    after = Solution(trial.trajectory, gains, trial.cost, status, before.iterations + 1)
    return after, jnp.where(guessing, 0.0, damping)
