"""Priors, bounds and physical consistency, and the step that keeps to them.

An inertia carries the divergence tr(R⁻¹ J) - log det(R⁻¹ J) - n of its pseudo-inertia J from a
reference R (Lee, Wensing and Park, 2020). It is the user's prior, or else so weak that it only
keeps J possible and holds what the data leave open near R.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg

from kinegrad.estimators.space import Space

WEAK = 0.02  # the weight of a relative deviation of 7
_MARGIN = 1e-7  # of the reference, by which an inertia stays possible after rounding
_SHRINK = 0.1  # the least share of a positive value that a step keeps


class Penalties:
    def __init__(self, space: Space, theta: np.ndarray) -> None:
        """Without a prior, a reference lies midway to `theta`, so a poor guess causes no bias.

        Renewed at each iteration, that makes the penalty grow only as the logarithm of a change.
        """
        self.space, self.cones = space, space.cones
        self.weights = np.array([cone.prior**-2 if cone.prior else WEAK for cone in self.cones])
        self._bases = []  # in coordinates in which the reference is the identity
        for cone in self.cones:
            reference = cone.matrix(space.start if cone.prior else (space.start + theta) / 2)
            root = np.linalg.inv(np.linalg.cholesky(reference))
            self._bases.append(root @ cone.basis @ root.T)
        floors = [_MARGIN * cone.matrix(space.start) for cone in self.cones]
        self._floors = [
            np.tensordot(np.linalg.lstsq(c.basis.reshape(len(b), -1).T, f.ravel())[0], b, 1)
            for c, b, f in zip(self.cones, self._bases, floors, strict=True)
        ]

    def _matrices(self, theta: np.ndarray) -> list[np.ndarray]:
        parts = zip(self.cones, self._bases, self._floors, strict=True)
        return [basis.T @ theta[cone.places] - floor for cone, basis, floor in parts]

    def cost(self, theta: np.ndarray, extra: float = 0.0) -> float:
        """extra: is added to the weight of every divergence."""
        total = self.space.prior_weight @ (theta - self.space.prior_mean) ** 2 / 2
        for weight, matrix in zip(self.weights + extra, self._matrices(theta), strict=True):
            if (values := np.linalg.eigvalsh(matrix))[0] <= 0:
                return np.inf
            total += weight * np.sum(values - np.log(values) - 1)
        return float(total)

    def expand(self, theta: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian, with these weights on the divergences."""
        gradient = self.space.prior_weight * (theta - self.space.prior_mean)
        hessian = np.diag(self.space.prior_weight)
        parts = zip(self.cones, self._bases, weights, self._matrices(theta), strict=True)
        for cone, basis, weight, matrix in parts:
            relative = np.linalg.inv(matrix) @ basis
            gradient[cone.places] += weight * np.trace(basis - relative, 0, 1, 2)
            curvature = np.einsum("aij,bji->ab", relative, relative)
            hessian[cone.places[:, None], cone.places] += weight * curvature
        return gradient, hessian

    def stated_hessian(self, theta: np.ndarray) -> np.ndarray:
        """Of the priors that the user gave."""
        return self.expand(theta, self.weights * [bool(cone.prior) for cone in self.cones])[1]

    def step(self, theta: np.ndarray, hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Minimise the quadratic model and the penalties within bounds, on a central path."""
        space, step = self.space, np.zeros_like(theta)
        low = np.maximum(space.low, np.where(space.positive, _SHRINK * theta, -np.inf)) - theta
        high = space.high - theta

        def value(step: np.ndarray, extra: float) -> float:
            return self.cost(theta + step, extra) + float(step @ (gradient + hessian @ step / 2))

        def newton(step: np.ndarray, extra: float) -> tuple[np.ndarray, float]:
            slope, curvature = self.expand(theta + step, self.weights + extra)
            slope += gradient + hessian @ step
            change = _bounded_step(hessian + curvature, slope, low - step, high - step)
            return change, -float(slope @ change)

        if not self.cones:
            return newton(step, 0.0)[0]
        # Newton's method jams at the edge of a cone, so the path starts well inside.
        prior = np.diag(space.prior_weight)
        extra = -float(gradient @ _bounded_step(hessian + prior, gradient, low, high))
        extra /= 10 * len(self.cones)
        for cone in self.cones if extra >= WEAK else ():
            step[cone.places] = (space.start - theta)[cone.places] / 4
        while True:
            extra = 0.0 if extra < WEAK else extra
            for _ in range(40):
                (change, saving), present = newton(step, extra), value(step, extra)
                if saving < (extra or 0.01 * WEAK):
                    break
                for length in (0.5**k for k in range(40)):
                    if value(step + length * change, extra) < present - length * saving / 10:
                        break
                else:
                    break  # no length saves enough
                step = step + length * change
            if not extra:
                return step
            extra /= 10


def _bounded_step(
    hessian: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """The x in [low, high] that minimises x.H.x / 2 + g.x. The bounds must admit zero.

    SciPy's `lsq_linear` would need a root of H, and stops early where H is nearly singular.
    """
    x, scale = np.zeros_like(gradient), np.diag(hessian) ** -0.5
    scaled = hessian * np.outer(scale, scale) + 1e-13 * np.eye(len(x))

    def pressed() -> np.ndarray:
        slope = gradient + hessian @ x
        return np.asarray(((x <= low) & (slope >= 0)) | ((x >= high) & (slope <= 0)))

    free = ~pressed()
    for _ in range(4 * len(x) + 8):
        step, slope = np.zeros_like(x), scale * (gradient + hessian @ x)
        if free.any():
            factor = scipy.linalg.lu_factor(scaled[np.ix_(free, free)], check_finite=False)
            step[free] = -scale[free] * scipy.linalg.lu_solve(factor, slope[free])
        bound = np.where(step < 0, low, high)
        room = np.divide(bound - x, step, out=np.full(len(x), np.inf), where=step != 0)
        length = max(room.min(initial=1.0), 0.0)
        x = np.where(room <= length, bound, x + length * step)
        released = ~free & ~pressed() & (length == 1)
        if length == 1 and not released.any():
            break
        free = (free & (room > length)) | released
    return x
