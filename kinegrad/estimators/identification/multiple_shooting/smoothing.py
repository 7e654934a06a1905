"""A smoothed problem, with residuals averaged and central differences over a neighbourhood.

A body that slides or rattles on MuJoCo's contacts hops chaotically. The exact Jacobian then holds
only for changes far below the noise, and a fit stalls. A secant over a larger change follows the
trend. How far the motions stray from that trend is their *roughness*, and it weights each sample:
the flight before an impact counts for much, and the rattle after it for little.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel
from kinegrad.estimators.identification.multiple_shooting.shooting import MultipleShooting
from kinegrad.estimators.identification.multiple_shooting.simulator import BLOCK_WINDOWS

_POSITION_RADIUS = 1e-3  # [m or rad]
_VELOCITY_RADIUS = 0.1  # [m/s or rad/s]
_RADIUS, _MIN_RADIUS, _MAX_RADIUS = 0.1, 0.003, 0.3  # as fractions of a parameter's magnitude
# A radius shrinks while curvature exceeds roughness by the first factor. Otherwise it grows while
# the secant does not exceed roughness by the second. Both apply to variances.
_MAX_BEND, _MIN_SIGNAL = 3.0, 8.0
_LASTING = 10.0  # a lasting error counts as much as this many independent ones
_MIN_ROUGHNESS = 0.02  # of a sample, as a share of its channel's mean variance


def start_radii(problem: MultipleShooting) -> np.ndarray:
    s = problem.sys
    return np.repeat([_POSITION_RADIUS, _VELOCITY_RADIUS], [s.nv, s.nv + s.na])


class Trend(NamedTuple):
    """The smoothed problem about one point. Each list has an entry for each window."""

    logs: np.ndarray
    errors: list[np.ndarray]  # (samples, channels): the mean residuals
    variances: list[np.ndarray]  # (samples, channels): of the roughness
    residuals: list[np.ndarray]  # the errors, weighted to a unit variance, as are the next two
    secants: list[np.ndarray]  # (P + nx, samples, channels)
    roughness: list[np.ndarray]  # (rows, samples, channels): outer products give its covariance

    def jacobians(self, theta: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
        return (secants.astype(float) for secants in self.secants)


class SmoothedShooting:
    """Finds the `Trend` of a `MultipleShooting`, and adapts the radius of each parameter."""

    def __init__(self, exact: MultipleShooting, noise_model: NoiseModel) -> None:
        self._exact, self._user_std = exact, noise_model.user_std
        self._radii, self._start_radii = np.full(len(exact.space), _RADIUS), start_radii(exact)
        # A few windows, and each of them once for every perturbed start, to run side by side.
        self._parts = []
        for k in range(0, len(exact.windows), BLOCK_WINDOWS):
            part = exact.windows[rows := slice(k, k + BLOCK_WINDOWS)]
            repeated = [window for window in part for _ in range(2 * len(self._start_radii))]
            self._parts.append((rows, exact.over(part), exact.over(repeated)))

    def _bracket(self, theta: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Two physically consistent points on either side of `theta`, along its entry `k`."""
        space, step = self._exact.space, np.zeros_like(theta)
        step[k] = self._radii[k] * (theta[k] if space.positive[k] else space.scales(theta)[k])
        for constraint in space.psd_constraints:
            relative = np.linalg.solve(constraint.matrix(theta), constraint.matrix(step))
            step /= max(2 * np.abs(np.linalg.eigvals(relative)).max(), 1.0)
        return np.minimum(theta + step, space.high), np.maximum(theta - step, space.low)

    def _samples(
        self, theta: np.ndarray, brackets: list[tuple[np.ndarray, np.ndarray]], starts: np.ndarray
    ) -> Iterator[np.ndarray]:
        """For each window, the residuals (P + nx, 2, samples, channels)."""
        steps = np.kron(np.diag(self._start_radii), [[1], [-1]])
        for rows, part, lanes in self._parts:
            by_theta = [part.residuals(x, starts[rows]) for pair in brackets for x in pair]
            repeated = np.repeat(starts[rows], len(steps), 0)
            perturbed = part.retract(repeated, np.tile(steps, (len(part.windows), 1)))
            by_start = lanes.residuals(theta, perturbed)
            for k, samples in enumerate(zip(*by_theta, strict=True)):
                samples += tuple(by_start[k * len(steps) : (k + 1) * len(steps)])
                yield np.reshape(samples, (-1, 2, *samples[0].shape))

    def trend(self, theta: np.ndarray, starts: np.ndarray) -> Trend | None:
        """None if any of the motions diverges."""
        brackets = [self._bracket(theta, k) for k in range(len(theta))]
        spans = np.r_[[np.sum(high - low) for high, low in brackets], 2 * self._start_radii]
        count, (errors, differences, bends) = len(theta), (list[np.ndarray]() for _ in range(3))
        for samples in self._samples(theta, brackets, starts):
            if np.isinf(samples).any():
                return None
            errors.append(samples[count:].mean((0, 1)))
            # Both have the variance of the roughness. The trend cancels in the mean of a pair.
            pair = samples[:, 0] - samples[:, 1], 2 * (samples.mean(1) - errors[-1])
            for kept, x in zip((differences, bends), pair, strict=True):
                kept.append(np.nan_to_num(x / np.sqrt(2)).astype(np.float32))
        roughness = [x[count:] / np.float32(np.sqrt(len(x) - count - 1)) for x in bends]
        variances = [np.sum(x**2, 0, float) for x in roughness]
        weights = self._weights(errors, variances)
        self._adapt_radii(differences, bends, weights)
        for secants, rough, weight in zip(differences, roughness, weights, strict=True):
            secants *= np.sqrt(2) * weight / spans[:, None, None]
            rough *= weight
        residuals = [x * weight for x, weight in zip(errors, weights, strict=True)]
        return Trend(self._exact.logs, errors, variances, residuals, differences, roughness)

    def _weights(self, errors: list[np.ndarray], variances: list[np.ndarray]) -> list[np.ndarray]:
        """One over the deviation of white noise, plus a model error that grows as roughness does.

        A window whose motion the model misses counts for less, as under Student's t.
        """
        steps = np.concatenate([np.diff(x, 2, 0) for x in errors])
        white = np.array([np.median(np.abs(x[np.isfinite(x)]).tolist() or 0) for x in steps.T])
        white = np.where(np.isnan(self._user_std), white / 0.6745 / np.sqrt(6), self._user_std) ** 2
        floor = _MIN_ROUGHNESS * np.concatenate(variances).mean(0) + 1e-18
        expected = [x + floor for x in variances]
        excess = np.array(
            [np.nanmean(e**2 / (white + x)) for e, x in zip(errors, expected, strict=True)]
        )
        excess = np.maximum((excess + np.median(excess)) / 2, 1)
        weights = [
            (white + _LASTING * k * x) ** -0.5 for k, x in zip(excess, expected, strict=True)
        ]
        z = np.concatenate([x * weight for x, weight in zip(errors, weights, strict=True)])
        return [weight / max(np.sqrt(np.nanmean(z**2)), 0.1) for weight in weights]

    def _adapt_radii(
        self, differences: list[np.ndarray], bends: list[np.ndarray], weights: list[np.ndarray]
    ) -> None:
        signal, bend = (
            np.sum([np.sum((x * w) ** 2, (1, 2)) for x, w in zip(y, weights, strict=True)], 0)
            for y in (differences, bends)
        )
        count = len(self._radii)
        signal, bend, rough = signal[:count], bend[:count], bend[count:].mean()
        factors = np.where(bend > _MAX_BEND * rough, 0.5, 1 + (signal < _MIN_SIGNAL * rough) / 2)
        self._radii = np.clip(factors * self._radii, _MIN_RADIUS, _MAX_RADIUS)
