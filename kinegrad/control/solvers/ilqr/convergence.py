"""iLQR's stopping tests: what the model predicts before the line search, and what that confirms."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control.solvers import augmented_lagrangian
from kinegrad.control.solvers.ilqr import regularization
from kinegrad.control.solvers.ilqr.line_search import Trial
from kinegrad.control.solvers.ilqr.regularization import BackwardPass
from kinegrad.control.solvers.problem import Solution

# A backward pass that had to raise mu above this has met a q_uu that is clearly indefinite.
_INDEFINITE = 1e-2


class Tolerances(NamedTuple):
    relative: float  # of the merit
    absolute: Array  # a decrease that is negligible even if the cost is zero
    constraints: float


class Forecast(NamedTuple):
    """What the backward pass says of the current trajectory. The numbers are in units of merit."""

    merit: Array
    remaining: Array  # the decrease that a step without regularisation would be expected to give
    tolerance: Array  # a smaller decrease is negligible
    kink_tolerance: Array
    rounding_error: Array
    finite: Array  # whether the merit and the expected decrease are finite
    at_minimum: Array  # whether the model has its minimum here


class Verdict(NamedTuple):
    """What the line search has shown."""

    at_minimum: Array  # the merit is at a local minimum
    stalled: Array  # no step lowers it, however heavily regularised
    regularization: Array  # for the next iteration


def _relative_rounding(like: Array) -> float:
    return 16 * float(np.finfo(like.dtype).eps)


def absolute_tolerance(first_merit: Array) -> Array:
    magnitude = jnp.where(jnp.isinf(first_merit), 0.0, jnp.abs(first_merit))
    return _relative_rounding(first_merit) ** 2 * magnitude


def forecast(
    solution: Solution,
    backward: BackwardPass,
    equalities: np.ndarray,
    tolerances: Tolerances,
    simplified: Array,
) -> Forecast:
    """simplified: whether the model leaves out dry friction, and so cannot confirm a minimum."""
    score, duals, mu = solution.score, solution.memory.duals, backward.regularization
    merit = augmented_lagrangian.merit(score, duals, equalities)
    scale = augmented_lagrangian.merit_scale(score, merit)
    if len(equalities):  # there may be no cost at all
        scale += duals.penalty * tolerances.constraints**2
    relative = jnp.maximum(tolerances.relative, _relative_rounding(merit))
    tolerance = relative * scale + tolerances.absolute

    # Regularisation follows the diagonal, so under a stiff penalty it hides more of the decrease.
    regularization_ratio = mu * augmented_lagrangian.relative_penalty(score, duals)
    remaining = backward.expected_decrease * (1 + regularization_ratio)
    indefinite = mu > jnp.maximum(solution.memory.regularization, _INDEFINITE)
    return Forecast(
        merit=merit,
        remaining=remaining,
        tolerance=tolerance,
        kink_tolerance=jnp.sqrt(relative) * scale,
        rounding_error=_relative_rounding(merit) * scale,
        finite=jnp.isfinite(backward.expected_decrease + merit),
        at_minimum=(remaining <= tolerance) & ~indefinite & ~simplified,
    )


def judge(
    forecast: Forecast, backward: BackwardPass, trial: Trial, had_gaps: Array, has_gaps: Array
) -> Verdict:
    """had_gaps, has_gaps: whether the trajectory has any before the step, and after it."""
    # A minimum with gaps counts only if closing them has changed next to nothing.
    gap_effect = jnp.abs(backward.gap_cost) + jnp.abs(trial.merit - forecast.merit)
    at_minimum = (
        forecast.at_minimum & (~had_gaps | (gap_effect <= 2 * forecast.tolerance)) & ~has_gaps
    )

    # A step that regularisation has shrunk to nothing is a failure, or iLQR would never stall.
    futile = (backward.regularization > regularization.HEAVY) & ~had_gaps
    futile &= forecast.merit - trial.merit <= forecast.tolerance
    step_length = jnp.where(at_minimum, 1.0, jnp.where(futile, 0.0, trial.step_length))
    mu = regularization.adapt(backward.regularization, step_length)
    stalled = (mu > regularization.MAX) & ~had_gaps

    # At a kink the gradient never vanishes, so a looser tolerance applies once no step helps.
    at_minimum |= stalled & (forecast.remaining <= forecast.kink_tolerance)
    return Verdict(at_minimum, stalled, mu)


def _expected_merit(forecast: Forecast, backward: BackwardPass) -> Array:
    """After a full step, which closes every gap."""
    return forecast.merit + backward.gap_cost - backward.expected_decrease


def remaining_decrease(
    forecast: Forecast, backward: BackwardPass, trial: Trial, verdict: Verdict
) -> Array:
    """About how far more iterations could lower the merit, after this step.

    After a full step, that is the model's error plus what the regularisation has held back.
    """
    model_error = jnp.abs(trial.merit - _expected_merit(forecast, backward))
    after_full_step = model_error + forecast.remaining - backward.expected_decrease
    remaining = jnp.where(trial.step_length == 1, after_full_step, forecast.remaining)
    return jnp.where(verdict.at_minimum | verdict.stalled, 0.0, remaining)


def possible_decrease(
    forecast: Forecast, backward: BackwardPass, trial: Trial, remaining: Array
) -> Array:
    """A more cautious `remaining_decrease`, for a solver that may stop on it.

    Feedback that saturates leaves a disturbed plan above what the model expects. And if the model
    holds controls on their bounds, it says nothing of the gain from releasing them.
    """
    shortfall = trial.merit - _expected_merit(forecast, backward)
    return jnp.where(backward.clamps, jnp.inf, jnp.maximum(remaining, shortfall))
