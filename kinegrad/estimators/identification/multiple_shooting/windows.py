"""Cuts logs into the windows of multiple shooting, and resamples their inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from kinegrad.errors import ArgumentError
from kinegrad.estimators.logs.tracks import Dataset, Track

MIN_SAMPLES = 8
_T = TypeVar("_T")


class LogWindow(NamedTuple):
    """Consecutive `rows` of one `segment` of a log."""

    track: Track
    segment: slice
    rows: slice

    @property
    def time(self) -> np.ndarray:
        return self.track.time[self.rows]

    @property
    def measured(self) -> np.ndarray:
        return self.track.measured[self.rows]

    def pieces(self, seconds: float) -> list[LogWindow]:
        """Equal parts, of at most this length unless they would have too few samples."""
        count, span = len(self.time), self.time[-1] - self.time[0]
        parts = max(min(math.ceil(span / seconds - 1e-3), count // MIN_SAMPLES), 1)
        edges = (self.rows.start + np.arange(parts + 1) * count // parts).tolist()
        return [self._replace(rows=rows) for rows in map(slice, edges[:-1], edges[1:])]

    def inputs(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean input between consecutive `edges`, and its derivative in a delay.

        edges [s]: times from the start of the window. Logged inputs have a zero-order hold.
        """
        time = self.track.time[self.segment]
        first, last = np.searchsorted(time, self.time[0] + edges[[0, -1]])
        near = slice(max(first - 2, 0), last + 1)
        time, held = time[near] - self.time[0], self.track.inputs[self.segment][near]
        integral = np.cumsum(np.diff(time, prepend=time[0])[:, None] * np.roll(held, 1, 0), 0)
        # An edge that falls on a sample takes the input before it, as a longer delay would.
        durations = np.diff(edges)[:, None]
        before = np.maximum(np.searchsorted(time, edges - 1e-6 * durations[0]) - 1, 0)
        total = integral[before] + (edges - time[before])[:, None] * held[before]
        return np.diff(total, axis=0) / durations, -np.diff(held[before], axis=0) / durations


def cut(data: Dataset, seconds: float, timestep: float) -> list[LogWindow]:
    whole = (LogWindow(track, rows, rows) for track in data.tracks for rows in track.segments)
    parts = (part for w in whole if len(w.time) >= MIN_SAMPLES for part in w.pieces(seconds))
    if not (windows := [window for window in parts if np.isfinite(window.measured).any()]):
        raise ArgumentError(f"No log has {MIN_SAMPLES} measured samples without a break.")
    interval = np.median([np.median(np.diff(w.time)) for w in windows])
    if interval > max(0.9, 50 * timestep):
        raise ArgumentError(
            f"The samples are {interval:.3g} s apart, which is too far to follow this model. If "
            'the time is not in seconds, give read_log a time_unit, such as "ms".'
        )
    return windows


def spread(windows: Sequence[_T], count: int) -> list[_T]:
    """At most this many of the windows, from all over the logs."""
    count = min(count, len(windows))
    return [windows[(2 * k + 1) * len(windows) // (2 * count)] for k in range(count)]


def rms(data: Dataset, residuals: Sequence[np.ndarray]) -> list[float]:
    """The RMS of each channel. For a quaternion's entries it is doubled, to be an angle."""
    joined = np.concatenate(residuals)
    with np.errstate(all="ignore"):
        errors = np.sqrt(np.nansum(joined**2, 0) / np.sum(~np.isnan(joined), 0))
    errors[data.quaternions] *= 2
    return list(errors.tolist())
