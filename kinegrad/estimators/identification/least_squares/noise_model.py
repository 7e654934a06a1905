"""The weight of each residual: the noise of its channel, and a robust loss (M-estimation)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import convolve1d

from kinegrad import checks
from kinegrad.errors import ArgumentError
from kinegrad.numerics.robust_norms import NORMS

# The scale of each robust loss, in standard deviations, gives 95% efficiency under normal noise.
_LOSS_SCALES = {"huber": 1.345, "cauchy": 2.385}
LOSSES = ("squared", *_LOSS_SCALES)
_NEIGHBOR_WEIGHTS = (1, 2, 0, 2, 1)  # of the windows around one
_CORRELATED_FACTOR = 10  # a correlated error counts as much as this many independent ones
_SPECTRUM_WINDOWS = 32  # about this many suffice to see how long an error lasts
_WINSOR_LIMIT = 2.5  # standard deviations, at which a robust estimate of the noise clips residuals
_NORMAL_MAD = 0.6745  # the median absolute deviation of a unit normal
_MIN_STD = 1e-9  # in SI units
_MIN_RELATIVE_STD = 0.01  # as a fraction of the noisiest channel of the same signal


def standardized(residuals: Sequence[np.ndarray], std: np.ndarray) -> np.ndarray:
    return np.concatenate([r / window_std for r, window_std in zip(residuals, std, strict=True)])


@dataclass(frozen=True)
class NoiseModel:
    """The loss, and the standard deviation of each channel's residuals."""

    loss: str
    signals: np.ndarray  # of each channel, such as "qpos" or a sensor's name
    quaternions: np.ndarray  # (n, 4) channels, which share one standard deviation
    user_std: np.ndarray  # the standard deviations that the user gave, and NaN for the others

    @staticmethod
    def of(names: Sequence[str], quaternions: np.ndarray, loss: str, noise: Any) -> NoiseModel:
        if loss not in LOSSES:
            raise checks.unknown_name("loss", loss, LOSSES)
        signals = np.array([n.partition("[")[0] for n in names])
        user_std = np.full(len(names), np.nan)
        if not isinstance(noise, Mapping | None):
            raise ArgumentError('noise must be a dictionary of deviations, such as {"qpos": 1e-3}.')
        for name, value in (noise or {}).items():
            if not (channels := (signals == name) | (np.array(names) == name)).any():
                raise checks.unknown_name("logged signal", name, dict.fromkeys([*signals, *names]))
            value = np.asarray(checks.as_array(f"noise[{name!r}]", value), float)
            positive = np.all((value > 0) & (value < np.inf))
            if value.shape not in ((), (channels.sum(),)) or not positive:
                raise ArgumentError(
                    f"noise[{name!r}] must be 1 or {channels.sum()} numbers above 0."
                )
            user_std[channels] = value
        user_std[quaternions] /= 2
        return NoiseModel(loss, signals, quaternions, user_std)

    def estimate_std(self, residuals: Sequence[np.ndarray], logs: np.ndarray) -> np.ndarray:
        """(windows, channels): the user's values, or else white noise plus the model's error.

        White noise is estimated for each channel of each log. The model's error is the correlated
        part of the residuals: half is the log's mean, and half that of the neighbouring windows. A
        window's own is left out, or a lucky window would seem precise. All the channels of a signal
        share the model's error, or a fit would give up one channel for another.
        """
        white, correlated = np.zeros((2, len(logs), len(self.user_std)))
        for log in np.unique(logs):
            windows = np.flatnonzero(logs == log).tolist()
            white[windows], correlated[windows] = self._variances(
                np.concatenate([residuals[k] for k in windows])
            )
            if correlated[windows].any() and len(windows) > 1:
                by_window = np.array([self._variances(residuals[k])[1] for k in windows])
                sums = convolve1d(by_window, _NEIGHBOR_WEIGHTS, 0, mode="constant")
                counts = convolve1d(np.ones_like(by_window), _NEIGHBOR_WEIGHTS, 0, mode="constant")
                correlated[windows] = (correlated[windows] + sums / counts) / 2
        white[:, self.quaternions] = white[:, self.quaternions].sum(-1, keepdims=True) / 3
        same_signal = self.signals[:, None] == self.signals
        std = np.sqrt(white + _CORRELATED_FACTOR * correlated @ same_signal / same_signal.sum(0))
        noisiest = np.max(np.sqrt(white.max(0)) * same_signal, 1)
        std = np.maximum(std, np.maximum(_MIN_RELATIVE_STD * noisiest, _MIN_STD))
        return np.where(np.isnan(self.user_std), std, self.user_std)

    def _variances(self, residuals: np.ndarray) -> np.ndarray:
        """(2, channels): the white part of the variance, and the autocorrelated part."""
        variances = np.zeros((2, residuals.shape[1]))
        for channel, x in enumerate(residuals.T):
            if not (x := x[np.isfinite(x)]).any():
                continue
            if self.loss != "squared":  # the floor is for a channel that mostly rests
                robust_std = max(np.median(np.abs(x)) / _NORMAL_MAD, _MIN_RELATIVE_STD * np.std(x))
                x = np.clip(x, -_WINSOR_LIMIT * robust_std, _WINSOR_LIMIT * robust_std)
            chance = min(3 / np.sqrt(len(x)), 0.9)  # a correlation that white noise may show
            autocorrelation = max((x[1:] @ x[:-1] / (x @ x) - chance) / (1 - chance), 0.0)
            variances[:, channel] = (
                np.array([1 - autocorrelation, autocorrelation]) * (x @ x) / len(x)
            )
        return variances

    def overcounting(self, residuals: Sequence[np.ndarray], std: np.ndarray) -> float:
        """How many times the cost counts each independent error, which is at least once.

        A model's error lasts for far more samples than `_CORRELATED_FACTOR` in a fast log. Its
        length is the sum of the squared autocorrelations, which the periodogram gives.
        """
        samples, independent, stride = 0, 0.0, max(len(residuals) // _SPECTRUM_WINDOWS, 1)
        for residual, window_std in zip(residuals[::stride], std[::stride], strict=True):
            for z in (residual / window_std).T:
                z = np.clip(z[np.isfinite(z)], -_WINSOR_LIMIT, _WINSOR_LIMIT)
                if z @ z > 1e-100:
                    power = np.abs(np.fft.fft(z)) ** 2
                    samples += min(z @ z, len(z))
                    independent += 2 * power.sum() ** 2 / (power @ power)
        return max(samples / (independent or 1.0), 1.0)

    def cost(self, residuals: Sequence[np.ndarray], std: np.ndarray) -> float:
        z = standardized(residuals, std)
        if np.isinf(z).any():
            return np.inf
        z = z[np.isfinite(z)]
        if self.loss == "squared":
            return float(np.sum(z * z / 2))
        return float(_LOSS_SCALES[self.loss] ** 2 * NORMS[self.loss].value(self._squared(z)).sum())

    def irls_weights(self, z: np.ndarray) -> np.ndarray:
        """The derivative of the loss over `z`, for standardised residuals `z`."""
        if self.loss == "squared":
            return np.ones_like(z)
        return NORMS[self.loss].weight(self._squared(z))

    def second_derivatives(self, z: np.ndarray) -> np.ndarray:
        """The second derivative of the loss, for standardised residuals `z`."""
        if self.loss == "squared":
            return np.ones_like(z)
        return NORMS[self.loss].second_derivative(self._squared(z))

    def _squared(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # the residual of a diverged simulation gets no weight
            return np.asarray((z / _LOSS_SCALES[self.loss]) ** 2)

    def sqrt_weights(self, residual: np.ndarray, std: np.ndarray) -> np.ndarray:
        """The square root of each residual's weight, which is zero where it is missing."""
        weights = self.irls_weights(np.nan_to_num(residual / std))
        return np.where(np.isnan(residual), 0.0, np.sqrt(weights) / std)
