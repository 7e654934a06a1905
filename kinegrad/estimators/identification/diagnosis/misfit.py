"""How much of what the logs show a fit leaves unexplained, beyond their noise.

The yardstick is a trivial predictor, which knows no physics. A misfit of 0 is down to the noise,
and one of 1 is no better than that predictor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinegrad.estimators.identification.arms.filtered_torques import FilteredTorques
from kinegrad.estimators.identification.multiple_shooting.shooting import MultipleShooting

_NOISE_MARGIN = 1.3  # on the variance of the noise, which is only an estimate
# A channel that hardly moves is judged against this share of the variance of its signal's largest.
_MIN_SHARE = 0.05
_MAX_WINDOWS = 256  # that are looked at


class Misfit(NamedTuple):
    channels: np.ndarray  # of each
    overall: float  # the RMS over the channels of the worst signal
    discounts: np.ndarray  # the factor, at most 1, on the squared misfit of a channel that is still


def _misfit(
    excess: np.ndarray, trivial: np.ndarray, names: Sequence[str], like: Misfit | None
) -> Misfit:
    """excess, trivial: for each channel, the variance that the model and the predictor leave.

    like: the misfit of the data before a change. No channel counts for less than it did there, or
        shrinking one would seem to explain it.
    """
    signals = np.array([name.partition("[")[0] for name in names])
    same = signals[:, None] == signals
    floor = np.maximum(_MIN_SHARE * np.max(trivial * same, 1), 1e-18)
    variances = np.maximum(trivial, 1e-30)
    discounts = np.clip(variances / floor, like.discounts if like else 0, 1)
    with np.errstate(all="ignore"):
        shares = np.clip(np.nan_to_num(discounts * excess / variances, nan=1e100), 0, 1e100)
    # A signal that never changes, such as a sensor that is not connected, says nothing.
    shares *= np.any((trivial > 1e-18) & same, 1) | np.all(trivial <= 1e-18)
    return Misfit(np.sqrt(shares), float(np.sqrt(np.max(same @ shares / same.sum(1)))), discounts)


def _about_line(time: np.ndarray, x: np.ndarray) -> np.ndarray:
    time, x = time - time.mean(), x - x.mean()
    return np.asarray(x - time * (time @ x) / (time @ time))


def of_simulation(
    problem: MultipleShooting,
    residuals: Sequence[np.ndarray],
    like: Misfit | None = None,
    detrend: bool = False,
    roughness: Sequence[np.ndarray] | None = None,
) -> Misfit:
    """Against a straight line through each window of a position, and the mean of anything else.

    detrend: whether to take that out of the residuals too, in place of fitting the initial states.
    roughness: its variance at each sample. It counts as noise, since no parameters explain it.
    """
    data, stride = problem.data, 1 + len(residuals) // _MAX_WINDOWS
    sums = np.zeros((6, len(data.names)))
    for k in range(0, len(residuals), stride):
        window, residual = problem.windows[k], residuals[k]
        sums[5] += roughness[k].sum(0) if roughness else 0.0
        time, measured = window.time - window.time[0], window.measured.copy()
        for quat in data.quaternions:
            first = measured[np.isfinite(measured[:, quat[0]]).argmax(), quat]
            measured[:, quat] *= np.sign(measured[:, quat] @ first)[:, None]
        for c, known in enumerate(np.isfinite(measured).T):
            if known.sum() < 4:
                continue
            x, error, is_position = measured[known, c], residual[known, c], problem.is_position[c]
            with np.errstate(all="ignore"):
                trivial = _about_line(time[known], x) if is_position else x - x.mean()
                if detrend:
                    error = _about_line(time[known], error) if is_position else error - error.mean()
                white = np.mean(np.diff(x, 2) ** 2) / 6, np.mean(np.diff(error) ** 2) / 2
                sums[:5, c] += len(x), trivial @ trivial, error @ error, *np.multiply(len(x), white)
    trivial, error, *noises, rough = sums[1:] / np.maximum(sums[0], 1)
    return _misfit(error - _NOISE_MARGIN * (np.fmin(*noises) + rough), trivial, data.names, like)


def of_torques(problem: FilteredTorques, theta: np.ndarray, like: Misfit | None = None) -> Misfit:
    """Against a constant torque or, where there is less of that, against no acceleration."""
    parts = [(x.applied, x.needed, x.inertial) for x in problem.torques(theta)]
    applied, needed, inertial = map(np.concatenate, zip(*parts, strict=True))
    trivial = np.maximum(applied.var(0), np.mean(inertial**2, 0))
    return _misfit(np.mean((needed - applied) ** 2, 0), trivial, ["torque"] * len(trivial), like)
