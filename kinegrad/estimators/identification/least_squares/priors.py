"""Priors, bounds and physical consistency, and an interior-point step that respects them.

An inertia pays the log-determinant (Bregman) divergence tr(R⁻¹ J) - log det(R⁻¹ J) - n of its
pseudo-inertia J from a reference R (Lee, Wensing and Park, 2020). Its weight is that of the user's
prior, and it is also the barrier that keeps J positive definite.

The default priors have heavy tails: their cost grows only as the logarithm of a change. They hold
what the data hardly see near the model's value, and let go of what the data contradict.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kinegrad.estimators.parameter_space import ParameterSpace
from kinegrad.numerics.box_qp import numpy_box_qp

_WEAK_WEIGHT = 0.02  # of a divergence that is only a barrier: a relative standard deviation of 7
_DEFAULT_WEIGHT = 1.0  # of a divergence with the default prior
_DEFAULT_LOG_STD = 0.5  # of the logarithm of a positive parameter
_DEFAULT_MASS_STD = 0.25  # the same for the mass of a full inertia, which is its best known part
_STUDENT_DOFS = 3.0
_MARGIN = 1e-7  # as a fraction of the reference: keeps an inertia consistent after rounding
_MIN_FRACTION = 0.1  # of a positive parameter, which one step must leave
_MAX_NEWTON_STEPS, _MAX_BACKTRACKS = 40, 40


def _student_weights(space: ParameterSpace, theta: np.ndarray) -> np.ndarray:
    """The quadratic priors that have the slope of Student's t at `theta`, as in IRLS.

    A positive parameter's is on its logarithm. Another's deviation is its typical magnitude.
    """
    positive, std = space.positive.copy(), space.scales(space.initial)
    std[positive], masses = _DEFAULT_LOG_STD, space.inertia_indices[:, 0]
    positive[masses], std[masses] = True, _DEFAULT_MASS_STD
    change, start = theta - space.initial, np.where(positive, space.initial, 1.0)
    ratio = np.where(positive & (np.abs(change) > 1e-9 * start), theta / start, 1 + 1e-9)
    distance = np.where(positive, np.log(ratio), change)
    chain = np.where(positive, np.log(ratio) / (ratio * (ratio - 1) * start**2), 1.0)
    return np.asarray(chain * (_STUDENT_DOFS + 1) / (_STUDENT_DOFS * std**2 + distance**2))


class Priors:
    def __init__(self, space: ParameterSpace, theta: np.ndarray, emphasis: float = 1.0) -> None:
        """The priors as they act near `theta`.

        With the default prior, a reference lies midway between the initial guess and `theta`. It is
        renewed at each iteration, which gives the divergence its heavy tail.
        emphasis: a factor on all priors, for residuals that count each error this many times.
        """
        self.space, self.psd_constraints = space, space.psd_constraints
        is_default = space.has_default_prior.copy()
        is_default[space.inertia_indices[:, 1:]] = False
        self.mean = np.where(is_default, space.initial, space.prior_mean)
        self.precision = emphasis * np.where(
            is_default, _student_weights(space, theta), space.prior_weight
        )
        defaults = (space.has_default_prior & (space.targets == "inertia")) * _DEFAULT_WEIGHT
        weights = [x.prior**-2 if x.prior else defaults[x.indices[0]] for x in self.psd_constraints]
        self.weights = np.maximum(emphasis * np.array(weights), _WEAK_WEIGHT)
        self._bases = []  # in coordinates in which the reference is the identity
        for constraint in self.psd_constraints:
            reference = constraint.matrix(
                space.initial if constraint.prior else (space.initial + theta) / 2
            )
            whitening = np.linalg.inv(np.linalg.cholesky(reference))
            self._bases.append(whitening @ constraint.basis @ whitening.T)
        floors = [_MARGIN * constraint.matrix(space.initial) for constraint in self.psd_constraints]
        self._floors = [
            np.tensordot(np.linalg.lstsq(c.basis.reshape(len(b), -1).T, f.ravel())[0], b, 1)
            for c, b, f in zip(self.psd_constraints, self._bases, floors, strict=True)
        ]

    def _matrices(self, theta: np.ndarray) -> list[np.ndarray]:
        parts = zip(self.psd_constraints, self._bases, self._floors, strict=True)
        return [basis.T @ theta[constraint.indices] - floor for constraint, basis, floor in parts]

    def cost(self, theta: np.ndarray, barrier_weight: float = 0.0) -> float:
        """The priors' cost, with `barrier_weight` added to the weight of every divergence."""
        total = self.precision @ (theta - self.mean) ** 2 / 2
        for weight, matrix in zip(
            self.weights + barrier_weight, self._matrices(theta), strict=True
        ):
            if (eigenvalues := np.linalg.eigvalsh(matrix))[0] <= 0:
                return np.inf
            total += weight * np.sum(eigenvalues - np.log(eigenvalues) - 1)
        return float(total)

    def derivatives(self, theta: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian, with these weights on the divergences."""
        gradient, hessian = self.precision * (theta - self.mean), np.diag(self.precision)
        parts = zip(self.psd_constraints, self._bases, weights, self._matrices(theta), strict=True)
        for constraint, basis, weight, matrix in parts:
            relative = np.linalg.inv(matrix) @ basis
            gradient[constraint.indices] += weight * np.trace(basis - relative, 0, 1, 2)
            block = np.einsum("aij,bji->ab", relative, relative)
            hessian[constraint.indices[:, None], constraint.indices] += weight * block
        return gradient, hessian

    def user_prior_hessian(self, theta: np.ndarray) -> np.ndarray:
        """The Hessian of only those priors that the user gave."""
        given = self.weights * [bool(constraint.prior) for constraint in self.psd_constraints]
        defaults = np.diag(self.precision * self.space.has_default_prior)
        return np.asarray(self.derivatives(theta, given)[1] - defaults)

    def constrained_step(
        self, theta: np.ndarray, hessian: np.ndarray, gradient: np.ndarray
    ) -> np.ndarray:
        """The step within the bounds that minimises a quadratic model plus the priors' cost.

        This is the barrier method (Boyd and Vandenberghe 2004, section 11.3), with a box QP for
        each Newton step. It adds a weight to every divergence, and lowers it tenfold at a time.
        """
        space, step = self.space, np.zeros_like(theta)
        floor = np.where(space.positive, _MIN_FRACTION * theta, -np.inf)
        low, high = np.maximum(space.low, floor) - theta, space.high - theta
        problem = _BarrierProblem(self, theta, hessian, gradient, low, high)
        if not self.psd_constraints:
            return problem.newton_direction(step, 0.0)[0]
        # Newton's method jams at the edge of the cone, so the central path starts well inside.
        box_step = numpy_box_qp(hessian + np.diag(self.precision), gradient, low, high)
        barrier_weight = -float(gradient @ box_step) / (10 * len(self.psd_constraints))
        for constraint in self.psd_constraints if barrier_weight >= _WEAK_WEIGHT else ():
            step[constraint.indices] = (space.initial - theta)[constraint.indices] / 4
        while barrier_weight >= _WEAK_WEIGHT:
            step = problem.center(step, barrier_weight)
            barrier_weight /= 10
        return problem.center(step, 0.0)


class _BarrierProblem(NamedTuple):
    """A quadratic model of a step from `theta`, plus the priors, with bounds on the step."""

    priors: Priors
    theta: np.ndarray
    hessian: np.ndarray
    gradient: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def value(self, step: np.ndarray, barrier_weight: float) -> float:
        quadratic = float(step @ (self.gradient + self.hessian @ step / 2))
        return self.priors.cost(self.theta + step, barrier_weight) + quadratic

    def newton_direction(self, step: np.ndarray, barrier_weight: float) -> tuple[np.ndarray, float]:
        """The bounded Newton direction at `step`, and its squared Newton decrement."""
        weights = self.priors.weights + barrier_weight
        gradient, hessian = self.priors.derivatives(self.theta + step, weights)
        gradient += self.gradient + self.hessian @ step
        direction = numpy_box_qp(
            self.hessian + hessian, gradient, self.low - step, self.high - step
        )
        return direction, -float(gradient @ direction)

    def center(self, step: np.ndarray, barrier_weight: float) -> np.ndarray:
        """The point of the central path for this weight, by Newton's method with backtracking."""
        for _ in range(_MAX_NEWTON_STEPS):
            direction, decrement = self.newton_direction(step, barrier_weight)
            if decrement < (barrier_weight or 0.01 * _WEAK_WEIGHT):
                break
            value = self.value(step, barrier_weight)
            for length in (0.5**k for k in range(_MAX_BACKTRACKS)):
                trial = step + length * direction
                if self.value(trial, barrier_weight) < value - length * decrement / 10:
                    break
            else:
                break  # no length meets the Armijo condition
            step = trial
        return step
