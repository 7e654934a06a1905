"""How much each residual counts: the noise of its channel, and a robust loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import convolve1d

from kinegrad import checks
from kinegrad.errors import ArgumentError

LOSSES = ("squared", "huber", "cauchy")
_HUBER, _CAUCHY = 1.345, 2.385  # deviations, for 95% efficiency under normal noise
_NEARBY = (1, 2, 0, 2, 1)  # the weights of the windows around one
_LASTING = 10  # an error that lasts counts as much as so many independent ones
_OUTLYING = 2.5  # deviations, beyond which a robust loss does not let a residual raise the noise
_NORMAL_MEDIAN = 0.6745  # of the size of a unit normal
_QUIETEST, _QUIETEST_SHARE = 1e-9, 0.01  # in SI units; of the noisiest channel of its signal


def loss_terms(loss: str, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At `z` deviations: the loss, its slope over `z`, and its second derivative."""
    if loss == "huber":
        size = np.abs(z)
        inside = np.minimum(size, _HUBER)
        weight = _HUBER / np.maximum(size, _HUBER)
        return inside * (size - inside / 2), weight, np.where(size < _HUBER, 1.0, 0.0)
    if loss == "cauchy":
        square = (z / _CAUCHY) ** 2
        return _CAUCHY**2 / 2 * np.log1p(square), 1 / (1 + square), (1 - square) / (1 + square) ** 2
    return z * z / 2, np.ones_like(z), np.ones_like(z)


def standardized(residuals: Sequence[np.ndarray], deviations: np.ndarray) -> np.ndarray:
    return np.concatenate([r / own for r, own in zip(residuals, deviations, strict=True)])


@dataclass(frozen=True)
class Weighing:
    loss: str
    signals: np.ndarray  # of each channel, such as "qpos" or a sensor's name
    quaternions: np.ndarray  # (n, 4) channels, which share one deviation
    given: np.ndarray  # the deviations that the user gave, and NaN for the others

    @staticmethod
    def of(names: Sequence[str], quaternions: np.ndarray, loss: str, noise: Any) -> Weighing:
        if loss not in LOSSES:
            raise checks.unknown_name("loss", loss, LOSSES)
        signals, given = np.array([n.partition("[")[0] for n in names]), np.full(len(names), np.nan)
        if not isinstance(noise, Mapping | None):
            raise ArgumentError('noise must be a dictionary of deviations, such as {"qpos": 1e-3}.')
        for name, value in (noise or {}).items():
            if not (chosen := (signals == name) | (np.array(names) == name)).any():
                raise checks.unknown_name("logged signal", name, dict.fromkeys([*signals, *names]))
            value = np.asarray(checks.as_array(f"noise[{name!r}]", value), float)
            positive = np.all((value > 0) & (value < np.inf))
            if value.shape not in ((), (chosen.sum(),)) or not positive:
                raise ArgumentError(f"noise[{name!r}] must be 1 or {chosen.sum()} numbers above 0.")
            given[chosen] = value
        given[quaternions] /= 2
        return Weighing(loss, signals, quaternions, given)

    def deviations(self, residuals: Sequence[np.ndarray], logs: np.ndarray) -> np.ndarray:
        """(windows, channels), where none was given: white noise plus the model's error.

        Noise belongs to a channel of a log. The model's error is half the log's, and half that of
        the nearby windows: a window's own would make its luck look like precision. All channels of
        a signal share it, or a fit would give up one channel for another.
        """
        white, lasting = np.zeros((2, len(logs), len(self.given)))
        for log in np.unique(logs):
            own = np.flatnonzero(logs == log).tolist()
            white[own], lasting[own] = self._variances(np.concatenate([residuals[k] for k in own]))
            if lasting[own].any() and len(own) > 1:
                each = np.array([self._variances(residuals[k])[1] for k in own])
                sums = convolve1d(each, _NEARBY, 0, mode="constant")
                counts = convolve1d(np.ones_like(each), _NEARBY, 0, mode="constant")
                lasting[own] = (lasting[own] + sums / counts) / 2
        white[:, self.quaternions] = white[:, self.quaternions].sum(-1, keepdims=True) / 3
        alike = self.signals[:, None] == self.signals
        found = np.sqrt(white + _LASTING * lasting @ alike / alike.sum(0))
        loudest = np.max(np.sqrt(white.max(0)) * alike, 1)
        found = np.maximum(found, np.maximum(_QUIETEST_SHARE * loudest, _QUIETEST))
        return np.where(np.isnan(self.given), found, self.given)

    def _variances(self, residuals: np.ndarray) -> np.ndarray:
        """(2, channels): the part that is new at each sample, and the part that lasts."""
        found = np.zeros((2, residuals.shape[1]))
        for channel, x in enumerate(residuals.T):
            if not (x := x[np.isfinite(x)]).any():
                continue
            if self.loss != "squared":  # the floor is for a channel that mostly rests
                typical = max(np.median(np.abs(x)) / _NORMAL_MEDIAN, _QUIETEST_SHARE * np.std(x))
                x = np.clip(x, -_OUTLYING * typical, _OUTLYING * typical)
            chance = min(3 / np.sqrt(len(x)), 0.9)  # a correlation that white noise may show
            share = max((x[1:] @ x[:-1] / (x @ x) - chance) / (1 - chance), 0.0)
            found[:, channel] = np.array([1 - share, share]) * (x @ x) / len(x)
        return found

    def cost(self, residuals: Sequence[np.ndarray], deviations: np.ndarray) -> float:
        z = standardized(residuals, deviations)
        if np.isinf(z).any():
            return np.inf
        return float(loss_terms(self.loss, z[np.isfinite(z)])[0].sum())

    def roots(self, residual: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """The square root of each residual's weight, which is zero where it is missing."""
        weights = loss_terms(self.loss, np.nan_to_num(residual / deviations))[1]
        return np.where(np.isnan(residual), 0.0, np.sqrt(weights) / deviations)
