"""The residuals of the inverse dynamic identification model (IDIM), which simulates nothing.

They are the torques that the logged motion needs, less those that were applied. Accelerations come
from zero-phase Butterworth filtering and central differences (Khalil and Dombre, 2002, chapter 12).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.signal

from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators.identification import preparation
from kinegrad.estimators.identification.arms import inverse_dynamics
from kinegrad.estimators.identification.arms.inverse_dynamics import ArmMotion
from kinegrad.estimators.identification.multiple_shooting import windows
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.parameter_space import ParameterSpace

CUTOFF = 10.0  # [Hz], by default
_BATCH = 256  # samples in one call of the compiled function
_MAX_SECONDS = 30.0  # of a log that are filtered at once
_MAX_RATE = 50  # as a multiple of the cutoff. A log that is twice as fast or more is decimated.
_MIN_SAMPLES = 40
_needed_torque = jax.jit(inverse_dynamics.needed_torque)
_torque_regressor = jax.jit(inverse_dynamics.torque_regressor)


class Torques(NamedTuple):
    """The filtered torques (samples, nv) of one stretch of a log."""

    log: str
    time: np.ndarray
    applied: np.ndarray  # as measured, or as the model's actuators give them
    needed: np.ndarray
    inertial: np.ndarray  # the part of those needed that the accelerations take


def in_batches(function: Any, motion: ArmMotion) -> np.ndarray:
    count = len(motion.qpos)
    batches = (np.minimum(np.arange(k, k + _BATCH), count - 1) for k in range(0, count, _BATCH))
    parts = [function(ArmMotion(*(x[rows] for x in motion))) for rows in batches]
    return np.concatenate(parts, -2)[..., :count, :]


def regressor_of(model: System, space: ParameterSpace, theta: np.ndarray) -> Any:
    """The function from a motion to its regressor (parameters, samples, nv)."""
    arguments = model, space.fields(theta, True), space.field_jacobians(theta)
    return functools.partial(in_batches, functools.partial(_torque_regressor, *arguments))


class _FilteredSegment:
    """An evenly resampled part of a log.

    Both sides of the equation pass through the same filter, so that it adds no bias.
    """

    def __init__(
        self, window: windows.LogWindow, data: Dataset, sys: System, cutoff: float
    ) -> None:
        time = window.time - window.time[0]
        known = [(np.isfinite(x), x) for x in window.measured[:, : sys.nv].T]
        dt = float(max(np.median(np.diff(time[k])) for k, _ in known))
        grid, cutoff = np.arange(0, time[-1] + dt / 2, dt), min(cutoff, 0.1 / dt)
        qpos = np.transpose([np.interp(grid, time[k], x[k]) for k, x in known])
        # Low-pass at four times the cutoff.
        prefilter = scipy.signal.butter(4, 8 * cutoff * dt, output="sos")
        stride = max(min(int(1 / (_MAX_RATE * cutoff * dt)), len(grid) // _MIN_SAMPLES), 1)
        qpos = scipy.signal.sosfiltfilt(prefilter, qpos, 0)[::stride]
        grid, dt = grid[::stride], dt * stride
        qacc = np.pad(np.diff(qpos, 2, 0) / dt**2, ((1, 1), (0, 0)), "edge")
        inputs = window.inputs(np.append(grid, grid[-1] + dt) - dt / 2)[0]
        ctrl = np.zeros((len(grid), sys.nu)) if data.by_torque else inputs
        self.motion = ArmMotion(qpos, np.gradient(qpos, dt, axis=0), qacc, ctrl)
        self.log, self.time = data.tracks.index(window.track), window.time[0] + grid
        self.torque = inputs if data.by_torque else 0.0
        self._filter = scipy.signal.butter(4, 2 * cutoff * dt, output="sos")
        edge = round(2 / (cutoff * dt))
        self.rows = np.arange(edge, len(grid) - edge, max(round(0.25 / (cutoff * dt)), 1))

    def filtered(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(
            scipy.signal.sosfiltfilt(self._filter, x, -2, padtype="even")[..., self.rows, :]
        )

    def parts(self, x: np.ndarray) -> list[np.ndarray]:
        """The filtered signal, in the short pieces that count as windows."""
        return np.array_split(self.filtered(x), math.ceil(len(self.rows) / 20), -2)

    def needed(self, sys: System, fields: dict[str, Any], **changes: Any) -> np.ndarray:
        function = functools.partial(_needed_torque, sys, fields)
        return in_batches(function, self.motion._replace(**changes))


def _is_measured(window: windows.LogWindow, nv: int) -> bool:
    """Whether every position is sampled often, with no hole of over a twentieth of the window."""
    times = [window.time[np.isfinite(x)] for x in window.measured[:, :nv].T]
    holes = (np.diff(np.r_[window.time[0], x, window.time[-1]]).max() for x in times)
    return min(map(len, times)) > _MIN_SAMPLES and max(holes) < np.ptp(window.time) / 20


class FilteredTorques:
    """A `LeastSquaresProblem` on the filtered torques, which has no initial states."""

    def __init__(self, model: System, space: ParameterSpace, data: Dataset, cutoff: float) -> None:
        self.space, self.sys, self.data = space, model, data
        if not np.isin(np.arange(model.nq), data.outputs).all():
            raise ArgumentError("regress needs qpos of every joint. sysid.fit needs less.")
        cut = windows.cut(data, _MAX_SECONDS, model.timestep)
        whole = (_FilteredSegment(w, data, model, cutoff) for w in cut if _is_measured(w, model.nv))
        self.segments = [segment for segment in whole if len(segment.rows)]
        self.logs = np.array([x.log for x in self.segments for _ in x.parts(x.motion.qpos[:, :1])])
        self._biases = space.biases("torque") * data.by_torque
        if not self.segments:
            raise ArgumentError(
                f"regress needs over {4 / cutoff:.2g} s and {_MIN_SAMPLES} samples without a break."
            )

    def _errors(self, theta: np.ndarray) -> Iterator[tuple[_FilteredSegment, np.ndarray]]:
        fields, bias = self.space.fields(theta), theta @ self._biases
        return ((x, x.needed(self.sys, fields) + bias - x.torque) for x in self.segments)

    def residuals(self, theta: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        return [part for x, error in self._errors(theta) for part in x.parts(error)]

    def jacobians(self, theta: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
        regressor = regressor_of(self.sys, self.space, theta)
        for x in self.segments:
            yield from x.parts(regressor(x.motion) + self._biases[:, None])

    def retract(self, starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return starts

    def torques(self, theta: np.ndarray) -> Iterator[Torques]:
        unpowered, fields = preparation.without_actuators(self.sys), self.space.fields(theta)
        for x, error in self._errors(theta):
            needed = x.needed(unpowered, fields)
            inertial = needed - x.needed(unpowered, fields, qacc=0 * x.motion.qacc)
            needed = needed + theta @ self._biases
            filtered = map(x.filtered, (needed - error, needed, inertial))
            yield Torques(self.data.tracks[x.log].name, x.time[x.rows], *filtered)
