"""The Levenberg-Marquardt method (Nocedal and Wright 2006, section 10.3), with bounds and priors.

It minimises over the parameters and over the initial state of each window. Robust losses enter by
iteratively reweighted least squares, and the noise is estimated again at each iteration. A step
that saves less than predicted gets second-order corrections, which reuse its Jacobian.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel
from kinegrad.estimators.identification.least_squares.normal_equations import (
    MIN_REGULARIZATION,
    GaussNewtonStep,
    NormalEquations,
    assemble,
)
from kinegrad.estimators.identification.least_squares.priors import Priors
from kinegrad.estimators.identification.least_squares.problem import (
    INITIAL_REGULARIZATION,
    Iterate,
    LeastSquaresProblem,
    Status,
)
from kinegrad.estimators.parameter_space import ParameterSpace

_MAX_REGULARIZATION = 1e6
_WEAK_PRIORS = 0.01
_MAX_CORRECTIONS = 6  # of one step
_MIN_DECREASE = 0.05  # the decrease of the cost over a step of a third of a standard error
# The proximal weight grows with the tolerance, so that a loose fit moves only the parameters that
# matter to it.
_PROXIMAL_FACTOR = 2


class _Subproblem(NamedTuple):
    """The Gauss-Newton model about one iterate, which trial steps are taken from."""

    problem: LeastSquaresProblem
    priors: Priors | None
    equations: NormalEquations
    cost_of: Callable[[Iterate], float]
    cost: float  # at the iterate
    min_decrease: float  # the least that is worth a step
    proximal_weight: float

    def _evaluate(self, iterate: Iterate, step: GaussNewtonStep) -> tuple[Iterate, float]:
        theta = iterate.theta + step.d_theta
        starts = self.problem.retract(iterate.starts, step.d_starts)
        if self.priors:
            theta = np.clip(theta, self.priors.space.low, self.priors.space.high)
        trial = Iterate(theta, starts, self.problem.residuals(theta, starts))
        return trial, self.cost_of(trial)

    def corrected_step(self, iterate: Iterate) -> tuple[Iterate, float, float]:
        """A trial iterate, its actual decrease of the cost, and the predicted decrease.

        A straight step leaves a curved valley. A second-order correction solves again, with the
        error of the linear model added to the residuals, and costs only one simulation.
        """
        options = iterate.theta, self.priors, iterate.regularization, self.proximal_weight
        step = self.equations.solve(*options)
        predicted = step.predicted_decrease
        best, best_cost = self._evaluate(iterate, step)
        can_correct = self.equations.weighted_jacobians and best_cost < np.inf
        for _ in range(_MAX_CORRECTIONS if can_correct else 0):
            if best_cost - (self.cost - predicted) < max(0.02 * predicted, self.min_decrease):
                break
            step = self.equations.corrected(best.residuals, step).solve(*options)
            trial, trial_cost = self._evaluate(iterate, step)
            if not trial_cost < best_cost:
                break
            best, best_cost = trial, trial_cost
        return best, self.cost - best_cost, predicted


def minimize(
    problem: LeastSquaresProblem,
    space: ParameterSpace | None,
    iterate: Iterate,
    noise_model: NoiseModel,
    max_iterations: int,
    tolerance: float,
    report: Callable[[Iterate], None] = lambda _: None,
    is_rough_start: bool = False,
) -> None:
    """Improve `iterate` in place, and set its status. Without a space, only the starts move.

    tolerance: the decrease, as a fraction of the cost, below which to stop. A step that is well
        inside a standard error always stops it.
    is_rough_start: whether to weaken the priors. Far from the truth the residuals pass for noise,
        against which a prior at full strength would hold even a guess that the data refute.
    """
    iterate.status = Status.MAX_ITERATIONS
    strength = _WEAK_PRIORS if is_rough_start else 1.0
    for _ in range(max_iterations):
        subproblem = _linearize(problem, space, iterate, noise_model, tolerance, strength)
        if subproblem is None:
            iterate.status = Status.NON_FINITE
            return
        max_decrease = subproblem.equations.solve(
            iterate.theta, subproblem.priors, MIN_REGULARIZATION, subproblem.proximal_weight
        ).predicted_decrease
        if max_decrease < subproblem.min_decrease:
            iterate.status = Status.CONVERGED
            return
        # At a kink of the cost, a predicted decrease this small may not be attainable at all.
        near_minimum = max_decrease < 0.01 * subproblem.cost
        if (decrease := _take_step(subproblem, iterate)) is None:
            iterate.status = Status.CONVERGED if near_minimum else Status.STALLED
            return
        report(iterate)
        if near_minimum and decrease < subproblem.min_decrease:
            iterate.status = Status.CONVERGED
            return


def _cost(
    noise_model: NoiseModel, std: np.ndarray, priors: Priors | None, iterate: Iterate
) -> float:
    prior_cost = priors.cost(iterate.theta) if priors else 0.0
    return noise_model.cost(iterate.residuals, std) + prior_cost


def _linearize(
    problem: LeastSquaresProblem,
    space: ParameterSpace | None,
    iterate: Iterate,
    noise_model: NoiseModel,
    tolerance: float,
    prior_strength: float,
) -> _Subproblem | None:
    """None if the cost or its derivatives are not finite."""
    std = noise_model.estimate_std(iterate.residuals, problem.logs)
    overcounting = noise_model.overcounting(iterate.residuals, std)
    priors = None if space is None else Priors(space, iterate.theta, prior_strength * overcounting)
    cost_of = functools.partial(_cost, noise_model, std, priors)
    cost, jacobians = cost_of(iterate), problem.jacobians(iterate.theta, iterate.starts)
    if cost == np.inf or not (equations := assemble(jacobians, iterate, noise_model, std)):
        return None
    min_decrease = max(_MIN_DECREASE * overcounting, tolerance * cost)
    proximal_weight = max(1.0, _PROXIMAL_FACTOR * tolerance * cost)
    return _Subproblem(problem, priors, equations, cost_of, cost, min_decrease, proximal_weight)


def _take_step(subproblem: _Subproblem, iterate: Iterate) -> float | None:
    """Raise the regularization until a step lowers the cost, and move `iterate` by that step.

    Returns the decrease, or None if no step gives one.
    """
    while True:
        trial, decrease, predicted = subproblem.corrected_step(iterate)
        if decrease > 0:
            break
        if predicted < subproblem.min_decrease or iterate.regularization > _MAX_REGULARIZATION:
            iterate.regularization = INITIAL_REGULARIZATION
            return None
        iterate.regularization = max(10 * iterate.regularization, 1e3 * MIN_REGULARIZATION)
    iterate.theta, iterate.starts, iterate.residuals = trial.theta, trial.starts, trial.residuals
    iterate.regularization = _next_regularization(iterate.regularization, decrease, predicted)
    iterate.iterations += 1
    return decrease


def _next_regularization(regularization: float, decrease: float, predicted: float) -> float:
    """Lower it after a step with a high gain ratio, and raise it after one with a low ratio."""
    if decrease > 0.75 * predicted:
        regularization *= 0.03
    elif not decrease > 0.25 * predicted:
        regularization *= 5.0
    return max(regularization, MIN_REGULARIZATION)
