"""Newton's method on a finished plan, so that its derivative is that of the optimum.

Gauss-Newton stops when the cost has settled. In a flat valley the plan may then be far from the
optimum, and its sensitivity further still. These steps reuse iLQR's backward and forward passes,
but with the exact Hessian of the Lagrangian, and they follow kinks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.sensitivity import kinks, optimality
from kinegrad.control.sensitivity.kinks import Kinks
from kinegrad.control.sensitivity.optimality import Expansion
from kinegrad.control.solvers import augmented_lagrangian
from kinegrad.control.solvers.ilqr import line_search, regularization
from kinegrad.control.solvers.ilqr.lq_model import AffinePolicy, LinearDynamics, QuadraticCost
from kinegrad.control.solvers.ilqr.regularization import BackwardPass, regularized_backward_pass
from kinegrad.control.solvers.ilqr.riccati import control_changes
from kinegrad.control.solvers.problem import Duals, Score, Solution, Status
from kinegrad.control.transcription.robot_problem import RobotProblem
from kinegrad.numerics.arrays import pick
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.trees import when

_MAX_ITERATIONS = 100
_MAX_FAILURES = 3  # of the line search, in a row
_MAX_PROBE_RADIUS = 1e-3  # [m, rad], or of a large change of control
_BLOCKED_STEP = 1e-3  # of Newton's step. A shorter one has met a kink or a jump.


class Refined(NamedTuple):
    solution: Solution  # the optimum, or the solver's plan if none was reached
    model: Expansion  # about that solution
    kinks: Kinks
    optimal: Array  # whether an optimum was reached
    nonsmooth: Array  # whether the steps have met a kink or a jump


class _RefinementCarry(NamedTuple):
    solution: Solution
    radius: Array  # within which to look for kinks
    probing: Array  # whether to look for any
    failures: Array
    iterations: Array
    optimal: Array
    nonsmooth: Array
    finished: Array


def has_stopped(solution: Solution) -> Array:
    """Whether the solver ended because it could not improve the plan."""
    return (solution.status == Status.CONVERGED) | (solution.status == Status.STALLED)


def refine(problem: RobotProblem, solution: Solution, constraint_tolerance: float) -> Refined:
    horizon, m, n = solution.gains.shape
    scale = jnp.concatenate([jnp.ones(n), problem.control_scale()])
    stalled = solution.memory.regularization > regularization.MAX
    stalled |= solution.status == Status.STALLED
    unrefined = _with_unregularized_gains(problem, solution)
    min_radius = jnp.asarray(_min_probe_radius(scale), scale.dtype)
    no_kinks = Kinks.none(horizon, m, n)

    def iterate(loop: tuple[_RefinementCarry, Refined, Array]) -> Any:
        """Once the steps have finished, one more pass expands the result with its limits held."""
        old = loop[0]
        limits = optimality.active_limits(problem, old.solution.trajectory) * old.finished
        model = optimality.expand(problem, old.solution, limits)
        nearby = when(
            old.probing, lambda _: kinks.find(problem, model, scale, old.radius), no_kinks
        )
        result = Refined(old.solution, model, nearby, old.optimal, old.nonsmooth)
        new = _newton_step(problem, constraint_tolerance, scale, old, model, nearby)
        # The last pass must see the kinks that the steps have been closing in on, and no others.
        shrink = new.finished & ~(new.optimal & nearby.weights.any())
        new = new._replace(
            solution=pick(new.finished & ~new.optimal, unrefined, new.solution),
            radius=jnp.where(shrink, min_radius, new.radius),
        )
        return new, result, old.finished

    zero, no, skip = jnp.int32(0), jnp.array(False), ~has_stopped(solution)
    start = _RefinementCarry(unrefined, min_radius, stalled, zero, zero, no, stalled, skip)
    placeholder = Refined(unrefined, _blank_expansion(solution), no_kinks, no, no)
    refined: Refined = while_loop(lambda loop: ~loop[2], iterate, (start, placeholder, no))[1]
    return refined


def _newton_step(
    problem: RobotProblem,
    constraint_tolerance: float,
    scale: Array,
    carry: _RefinementCarry,
    model: Expansion,
    nearby: Kinks,
) -> _RefinementCarry:
    old, equalities, eps = carry.solution, problem.equalities, np.finfo(scale.dtype).eps
    (states, controls, _), duals = old.trajectory, old.memory.duals
    dynamics, backward = _backward_pass(problem, old, model, nearby)
    merit = augmented_lagrangian.merit(old.score, duals, equalities)
    merit_scale = augmented_lagrangian.merit_scale(old.score, merit)
    merit_scale += jnp.sum(jnp.abs(model.lagrangian.multipliers * old.score.constraints))
    rounding_error, decrease = 16 * eps * merit_scale + eps**1.5, backward.expected_decrease
    finite = jnp.isfinite(decrease)
    trial = line_search.search(
        problem,
        AffinePolicy(states, controls, backward.feedforward, backward.gains, dynamics.gaps),
        duals,
        line_search.Trial.unchanged(old, merit),
        close_gaps=jnp.array(False),
        bonus=line_search.rounding_bonus(decrease, rounding_error),
        backtrack=finite & (decrease > rounding_error),
    )

    failures = jnp.where(trial.merit < merit - rounding_error, 0, carry.failures + 1)
    blocked = trial.step_length < _BLOCKED_STEP
    blocked &= decrease > line_search.RESOLVABLE * rounding_error
    definite = backward.regularization <= regularization.MILD
    stationary = definite & (decrease <= eps**0.5 * merit_scale + rounding_error)
    exhausted = (definite & (decrease <= rounding_error)) | (failures >= _MAX_FAILURES)
    residual = augmented_lagrangian.residual(trial.score.constraints, duals, equalities)
    tolerance = jnp.minimum(constraint_tolerance, eps**0.5)
    finished = exhausted & ((residual <= tolerance) | ~stationary)

    remaining = jnp.where(stationary, 0.0, decrease)
    mu = regularization.adapt(
        backward.regularization, jnp.where(stationary, 1.0, trial.step_length)
    )
    memory = old.memory._replace(
        duals=_next_duals(duals, trial.score, equalities, tolerance, remaining), regularization=mu
    )
    return _RefinementCarry(
        solution=old._replace(
            trajectory=trial.trajectory, gains=backward.gains, score=trial.score, memory=memory
        ),
        radius=_probe_radius(dynamics, backward, trial.step_length, scale),
        probing=carry.probing | (trial.step_length < 1),
        failures=failures,
        iterations=carry.iterations + 1,
        optimal=stationary & (residual <= constraint_tolerance),
        nonsmooth=carry.nonsmooth | blocked | nearby.weights.any(),
        finished=finished | ~finite | (carry.iterations >= _MAX_ITERATIONS),
    )


def _backward_pass(
    problem: RobotProblem, solution: Solution, model: Expansion, nearby: Kinks
) -> tuple[LinearDynamics, BackwardPass]:
    horizon, _, n = solution.gains.shape
    penalty, jacobian = solution.memory.duals.penalty, model.constraint_jacobian
    hessian = model.hessian + nearby.hessian + penalty * jacobian @ jacobian.mT
    dynamics = LinearDynamics(model.dynamics_jacobian.mT, jnp.zeros((horizon, n)), jnp.zeros(n))
    return dynamics, regularized_backward_pass(
        dynamics,
        QuadraticCost(model.gradient[:-1], hessian[:-1]),
        QuadraticCost(model.gradient[-1, :n], hessian[-1, :n, :n]),
        problem.bounds_along(solution.trajectory),
        solution.memory.regularization,
        clamp=bool(len(problem.equalities)),
    )


def _next_duals(
    duals: Duals, score: Score, equalities: np.ndarray, tolerance: Any, remaining: Array
) -> Duals:
    """They are updated if that moves the merit by more than the `remaining` decrease."""
    due = augmented_lagrangian.residual(score.constraints, duals, equalities) > tolerance
    change = augmented_lagrangian.merit_change_on_update(score.constraints, duals, equalities)
    due &= remaining < change
    updated = augmented_lagrangian.update_duals(
        duals, score, equalities, tolerance, first=~due, inner_converged=due
    )
    return pick(due, updated, duals)


def _probe_radius(
    dynamics: LinearDynamics, backward: BackwardPass, step_length: Array, scale: Array
) -> Array:
    """A kink that has cut a step short lies within a few times the distance that the step went."""
    changes = control_changes(dynamics, backward.feedforward, backward.gains)
    distance = step_length * jnp.abs(changes / scale[-changes.shape[1] :]).max()
    return jnp.maximum(jnp.minimum(4 * distance, _MAX_PROBE_RADIUS), _min_probe_radius(scale))


def _min_probe_radius(like: Array) -> float:
    return float(np.finfo(like.dtype).eps ** 0.4)


def _with_unregularized_gains(problem: RobotProblem, solution: Solution) -> Solution:
    """A solver that has stalled leaves gains that its regularisation has shrunk to nothing."""
    trajectory, zero = solution.trajectory, jnp.zeros_like(solution.memory.regularization)
    dynamics = problem.linearize(trajectory, jnp.array(False))
    costs = problem.quadratize(trajectory, solution.memory.duals)
    bounds = problem.bounds_along(trajectory)
    gains = regularized_backward_pass(dynamics, *costs, bounds, zero, clamp=False).gains
    return solution._replace(gains=gains, memory=solution.memory._replace(regularization=zero))


def _blank_expansion(solution: Solution) -> Expansion:
    (horizon, m, n), values = solution.gains.shape, solution.score.constraints
    limits, costates = jnp.zeros((horizon, m), int), jnp.zeros((horizon, n))
    return Expansion(
        optimality.Lagrangian(solution.trajectory, limits, jnp.zeros_like(values), costates),
        dynamics_jacobian=jnp.zeros((horizon, n + m, n)),
        constraint_jacobian=jnp.zeros((horizon + 1, n + m, values.shape[1])),
        gradient=jnp.zeros((horizon + 1, n + m)),
        hessian=jnp.zeros((horizon + 1, n + m, n + m)),
    )
