"""`fit`: simulation-error minimisation by multiple shooting, with continuation in the window.

Short windows come first, since a crude guess can follow them, and then longer ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.compiler import progress
from kinegrad.dynamics.model.state import Flag
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.identification import preparation
from kinegrad.estimators.identification.diagnosis import misfit
from kinegrad.estimators.identification.diagnosis.probes import SimulationProbe
from kinegrad.estimators.identification.diagnosis.verdict import judge
from kinegrad.estimators.identification.least_squares import covariance, levenberg_marquardt
from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel
from kinegrad.estimators.identification.least_squares.problem import (
    Iterate,
    Status,
)
from kinegrad.estimators.identification.multiple_shooting import multistart, shooting, windows
from kinegrad.estimators.identification.multiple_shooting.initial_states import guess_starts
from kinegrad.estimators.identification.multiple_shooting.windows import LogWindow
from kinegrad.estimators.identification.results.fits import Fit, conclude
from kinegrad.estimators.logs.log import Log
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.parameter_space import ParameterSpace
from kinegrad.estimators.unknowns import Unknown

# [s]. With contacts, a window needs more time to forget a noisy initial state.
_MIN_WINDOW, _MIN_CONTACT_WINDOW = 0.03, 0.1
_WINDOW_GROWTH = 4  # from each stage to the next
_EARLY_WINDOWS = 64  # an early stage skips windows, down to about this many
_SAMPLE_WINDOWS = 128  # of logs with over twice as many, these are fitted before all are
_EARLY_ITERATIONS, _EARLY_TOLERANCE, _TOLERANCE = 15, 0.01, 1e-6


def fit(
    sys: System,
    logs: Log | Sequence[Log],
    params: Sequence[str | Unknown],
    *,
    window: float = 0.5,
    loss: str = "squared",
    noise: Mapping[str, Any] | None = None,
    max_iterations: int = 100,
    callback: Callable[[dict[str, Any]], Any] | None = None,
) -> Fit:
    """The parameters with which the model best predicts the logs. It always works in float64.

    params: names of whole fields, `param(...)`, `inertia(...)`, `bias(...)` and `delay()`.
    window [s]: the longest stretch that is simulated from one estimated start.
    loss: "squared", or "huber" or "cauchy" for logs with outliers.
    noise: standard deviations by signal or channel, in their own units, such as `{"qpos": 1e-3}`.
        A quaternion's is in radians. By default, they are estimated.
    max_iterations: the limit for the last stage, which has the longest windows.
    callback: after each iteration, gets the `iteration`, the `window` [s], each channel's `rms`,
        and the `fields` so far, as for `sys.replace`.
    """
    window = checks.positive_float("window", window)
    max_iterations = checks.positive_integer("max_iterations", max_iterations)
    if callback is not None and not (callable(callback) and checks.accepts(callback, 1)):
        raise ArgumentError("callback must be a function of one argument, a dictionary.")
    stage = _FitProgress(callback)
    with preparation.on_host(sys), progress.task(stage.describe):
        space, data, adjusted_fields = preparation.prepare(sys, logs, params)
        noise_model = NoiseModel.of(data.names, data.quaternions, loss, noise)
        iterate = Iterate(space.initial, np.zeros(0), [])
        for seconds, problem in _continuation(space, data, window, iterate):
            stage.begin(problem, seconds)
            minimize = functools.partial(
                levenberg_marquardt.minimize,
                problem,
                space,
                iterate,
                noise_model,
                report=stage.report,
            )
            if seconds < window or not iterate.iterations:
                minimize(_EARLY_ITERATIONS, _EARLY_TOLERANCE, is_rough_start=True)
            if seconds == window:
                minimize(max_iterations, _TOLERANCE)
            if iterate.status == Status.NON_FINITE:
                data.notes.append(f"The model diverges in {seconds:.3g} s. Try a shorter timestep.")
                break
        if problem.sys.structure.drops_contacts and problem.flags & Flag.CONTACT_OVERFLOW:
            data.notes.append("Some contacts were dropped. Raise max_contacts, and fit again.")
        left = misfit.of_simulation(problem, iterate.residuals)
        if multistart.is_rough(problem, iterate, noise_model) and (
            rough := multistart.refit(problem, iterate, noise_model, stage.report)
        ):
            iterate, errors, roughness = rough
            smoothed = misfit.of_simulation(problem, iterate.residuals, roughness=roughness)
            left = min(left, smoothed, key=lambda x: x.overall)
            data.notes.append(
                "The motion is too rough for exact derivatives, so the fit ended on averaged ones."
            )
        else:
            errors = covariance.assess(problem, space, iterate, noise_model)
        probe = SimulationProbe(problem.sys, space, left)
        verdict = judge(probe, space, data, iterate, data.names)
        rms = Estimates(zip(data.names, windows.rms(data, iterate.residuals), strict=True))
        finish = conclude(space, data, iterate, errors, verdict, rms)
    return finish(sys.replace(**adjusted_fields) if adjusted_fields else sys)


def _continuation(
    space: ParameterSpace, data: Dataset, window: float, iterate: Iterate
) -> Iterator[tuple[float, shooting.MultipleShooting]]:
    """Each stage's length of window [s] and its problem, for which `iterate` is set up in place.

    A window that begins where one of the previous stage did inherits its fitted initial state.
    """
    model = preparation.simulation_model(space, data.by_torque)
    shortest = _MIN_CONTACT_WINDOW if len(model.structure.contact_pairs) else _MIN_WINDOW
    fitted: dict[tuple[int, int], np.ndarray] = {}
    for seconds, cut in _stages(windows.cut(data, window, model.timestep), window, shortest):
        keys = [(id(w.track), w.rows.start) for w in cut]
        new_windows = [w for w, key in zip(cut, keys, strict=True) if key not in fitted]
        guesses = iter(guess_starts(model, data, new_windows))
        iterate.starts = np.array([fitted[key] if key in fitted else next(guesses) for key in keys])
        problem = shooting.MultipleShooting(model, space, data, cut)
        iterate.residuals = problem.residuals(iterate.theta, iterate.starts)
        yield seconds, problem
        fitted = dict(zip(keys, iterate.starts, strict=True))


class _FitProgress:
    """Tells the user's callback and the status line how far the fit has come."""

    def __init__(self, callback: Callable[[dict[str, Any]], Any] | None) -> None:
        self._callback, self._iterations, self._seconds = callback, 0, 0.0
        self._problem: shooting.MultipleShooting | None = None

    def begin(self, problem: shooting.MultipleShooting, seconds: float) -> None:
        self._problem, self._seconds = problem, seconds

    def describe(self) -> str:
        if not (problem := self._problem):
            return "checking the logs"
        where = f"{problem.share_done:.0%} through {len(problem.windows):,} windows"
        return f"fitting, iteration {self._iterations + 1}, {where} of {self._seconds:.3g} s"

    def report(self, iterate: Iterate) -> None:
        self._iterations = iterate.iterations
        if self._callback and (problem := self._problem):
            rms = windows.rms(problem.data, iterate.residuals)
            self._callback(
                {
                    "iteration": iterate.iterations,
                    "window": self._seconds,
                    "rms": dict(zip(problem.data.names, rms, strict=True)),
                    "fields": problem.space.fields(iterate.theta),
                }
            )


def _stages(
    longest: list[LogWindow], seconds: float, shortest: float
) -> list[tuple[float, list[LogWindow]]]:
    """The windows of each stage, shortest first. Each stage subdivides the next one."""
    stages = [(seconds, longest)]
    if len(longest) > 2 * _SAMPLE_WINDOWS:
        stages.insert(0, (seconds, windows.spread(longest, _SAMPLE_WINDOWS)))
    while (seconds := seconds / _WINDOW_GROWTH) >= shortest:
        parts = [w.pieces(seconds) for w in stages[0][1]]
        if (count := sum(map(len, parts))) > len(parts):
            stride = max(count // _EARLY_WINDOWS, 1)
            selected = (w for pieces in parts for w in pieces[::stride])
            stages.insert(0, (seconds, [w for w in selected if np.isfinite(w.measured).any()]))
    return stages
