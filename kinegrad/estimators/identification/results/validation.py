"""Open-loop prediction of logs, by the fitted model and by the one that it started from."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kinegrad.errors import ArgumentError
from kinegrad.estimators import signals
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.identification import preparation
from kinegrad.estimators.identification.arms.filtered_torques import (
    CUTOFF,
    FilteredTorques,
    Torques,
)
from kinegrad.estimators.identification.arms.inverse_dynamics import is_arm
from kinegrad.estimators.identification.least_squares import levenberg_marquardt
from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel
from kinegrad.estimators.identification.least_squares.problem import Iterate
from kinegrad.estimators.identification.multiple_shooting import shooting, windows
from kinegrad.estimators.identification.multiple_shooting.initial_states import guess_starts
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.parameter_space import ParameterSpace

_HEAD_DIVISOR = 8  # a window's initial state is estimated from its first eighth


class Prediction(NamedTuple):
    """One window. The signals are (samples, channels), in the order of `Validation.rms`."""

    log: str
    time: np.ndarray
    measured: np.ndarray
    fitted: np.ndarray
    initial: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """From `Fit.validate`. It prints as a table.

    rms, initial_rms: by channel, such as `qpos[elbow]`, the error in its own unit with the fitted
        values and with the initial ones. That of a quaternion's entry is an angle [rad].
    horizon [s]: the length of the windows.
    predictions: for each window, the name of its `log`, its `time` (N,) [s], and the `measured`,
        `fitted` and `initial` signals (N, channels), which are NaN where nothing was measured.
    """

    rms: Estimates
    initial_rms: Estimates
    horizon: float
    predictions: list[Prediction]
    _data: Dataset = field(kw_only=True)

    def __repr__(self) -> str:
        width = max(map(len, self.rms))
        lines = [
            f"RMS error over {self.horizon:g} s",
            f"{'':{width}}  {'initial':>9}  {'fitted':>9}",
        ]
        lines += [f"{k:{width}}  {self.initial_rms[k]:9.3g}  {x:9.3g}" for k, x in self.rms.items()]
        return "\n".join(lines)


def first_torques(space: ParameterSpace, theta: np.ndarray, data: Dataset) -> dict[str, Torques]:
    """By joint, the torques of the first stretch. None, unless a driven arm was logged whole."""
    if not is_arm(space.sys) or not any(track.inputs.any() for track in data.tracks):
        return {}
    with preparation.on_host(), contextlib.suppress(ArgumentError):
        model = preparation.simulation_model(space, data.by_torque)
        log, time, *tables = next(FilteredTorques(model, space, data, CUTOFF).torques(theta))
        names = signals.labels(model.structure, "torque")
        return {x: Torques(log, time, *(y[:, k] for y in tables)) for k, x in enumerate(names)}
    return {}


def validate(
    space: ParameterSpace,
    theta: np.ndarray,
    data: Dataset,
    horizon: float,
    limit: int | None = None,
) -> Validation:
    """limit: on the number of windows."""
    with preparation.on_host():
        model = preparation.simulation_model(space, data.by_torque)
        cut = windows.cut(data, horizon, model.timestep)[:limit]
        sizes = [min(max(len(w.time) // _HEAD_DIVISOR, 4), len(w.time) // 2) for w in cut]
        heads = [
            w._replace(rows=slice(w.rows.start, w.rows.start + size))
            for w, size in zip(cut, sizes, strict=True)
        ]
        full_problem, head_problem = (
            shooting.MultipleShooting(model, space, data, x) for x in (cut, heads)
        )
        noise_model = NoiseModel.of(data.names, data.quaternions, "squared", None)
        guesses, residuals_by_model = guess_starts(model, data, heads), []
        for values in (theta, space.initial):
            iterate = Iterate(values, guesses, head_problem.residuals(values, guesses))
            levenberg_marquardt.minimize(head_problem, None, iterate, noise_model, 10, 1e-3)
            residuals_by_model.append(full_problem.residuals(values, iterate.starts))

    def scored(residuals: list[np.ndarray]) -> Estimates:
        tails = [r[size:] for r, size in zip(residuals, sizes, strict=True)]
        return Estimates(zip(data.names, windows.rms(data, tails), strict=True))

    predictions = [
        Prediction(w.track.name, w.time, w.measured, *(_predicted(data, w, r) for r in residuals))
        for w, *residuals in zip(cut, *residuals_by_model, strict=True)
    ]
    return Validation(
        scored(residuals_by_model[0]),
        scored(residuals_by_model[1]),
        horizon,
        predictions,
        _data=data,
    )


def _predicted(data: Dataset, window: windows.LogWindow, residual: np.ndarray) -> np.ndarray:
    """The prediction, with each quaternion's sign chosen to match the measured one."""
    residual, measured = residual.copy(), window.measured
    for quat in data.quaternions:  # a chord of the unit sphere points away from where it starts
        outward = np.sum(residual[:, quat] * measured[:, quat], 1, keepdims=True) > 0
        residual[:, quat] *= np.where(outward, -1, 1)
    return np.asarray(measured + residual)
