"""Finds single samples that leap away from a signal and back, as a corrupted packet does."""

from __future__ import annotations

import numpy as np
from scipy.ndimage import median_filter

_MIN_SAMPLES = 20
_MIN_LEAP = 5.0  # as a multiple of the steps around it, and of the noise in all steps
_MIN_SHARE = 0.03  # of the signal's range. A smaller leap is more often a late time stamp.
_MIN_TORQUE_LEAP = 3.0  # as a multiple of the range of the other samples


def in_measurement(time: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(N,): whether each of `values` (N,), which may be NaN, is a glitch.

    A bounce or a step is none, since it does not come back.
    """
    found, known = np.zeros(len(time), bool), np.flatnonzero(np.isfinite(values))
    if len(known) < _MIN_SAMPLES:
        return found
    steps, intervals = np.diff(values[known]), np.diff(time[known])
    surprises = steps - median_filter(steps / intervals, 5, mode="mirror") * intervals
    moves = np.abs(steps[steps != 0])
    quantum = np.quantile(moves, 0.1) if len(moves) >= _MIN_SAMPLES else 0.0
    noise = max(np.quantile(np.abs(np.diff(steps)), 0.9), quantum, 1e-9)
    # The first and the last sample have only one step, which is mirrored.
    padded = np.r_[0.0, -surprises[0], surprises, -surprises[-1], 0.0]
    before, there, back, after = (padded[k : len(known) + k] for k in range(4))
    around = np.maximum.reduce([np.abs(before), np.abs(after), np.abs(there + back)])
    leap = np.minimum(np.abs(there), np.abs(back))
    is_glitch = (there * back < 0) & (leap > _MIN_LEAP * np.maximum(around, noise))
    is_glitch &= leap > _MIN_SHARE * np.ptp(np.quantile(values[known], [0.05, 0.95]))
    # At an end there is no return to see, so the leap must also dwarf the motion.
    is_glitch[[0, -1]] &= leap[[0, -1]] > _MIN_LEAP * np.abs(steps).take([[1, 2], [-2, -3]]).max(1)
    found[known] = is_glitch
    return found


def in_quaternion(time: np.ndarray, quats: np.ndarray) -> np.ndarray:
    """As `in_measurement`, for (N, 4) quaternions, whose signs may flip at any time."""
    known, quats = np.isfinite(quats).all(1), quats.copy()
    flips = np.sum(quats[known][1:] * quats[known][:-1], 1) < 0
    quats[np.flatnonzero(known)[1:]] *= np.cumprod(np.where(flips, -1, 1))[:, None]
    return np.asarray(np.any([in_measurement(time, x) for x in quats.T], 0))


def in_torque(values: np.ndarray) -> np.ndarray:
    """Stricter than for a measurement, since a short pulse of torque may be real."""
    if len(values) < _MIN_SAMPLES:
        return np.zeros(len(values), bool)
    smooth = median_filter(values, 3, mode="mirror")
    far = np.abs(values - smooth) > _MIN_TORQUE_LEAP * (np.ptp(smooth) or np.inf)
    # A pulse stands out from noise alone, and a glitch from a signal too.
    return np.asarray(far & (np.ptp(smooth) > 20 * np.median(np.abs(np.diff(values)))))
