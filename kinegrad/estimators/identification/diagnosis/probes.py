"""The quick fits with which causes are tried: one for `fit`, and one for `regress`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.system import System
from kinegrad.estimators import signals
from kinegrad.estimators.identification.arms.filtered_torques import FilteredTorques
from kinegrad.estimators.identification.diagnosis import misfit
from kinegrad.estimators.identification.least_squares import levenberg_marquardt
from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel
from kinegrad.estimators.identification.least_squares.problem import Iterate
from kinegrad.estimators.identification.multiple_shooting import windows
from kinegrad.estimators.identification.multiple_shooting.initial_states import guess_starts
from kinegrad.estimators.identification.multiple_shooting.shooting import MultipleShooting
from kinegrad.estimators.identification.multiple_shooting.simulator import BLOCK_WINDOWS
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.parameter_space import ParameterSpace

_WINDOW = 0.25  # [s]
_ITERATIONS, _TOLERANCE = 8, 0.02


class SimulationProbe(NamedTuple):
    model: System
    space: ParameterSpace
    original: misfit.Misfit

    def _problem(
        self, data: Dataset, seconds: float, count: int
    ) -> tuple[MultipleShooting, np.ndarray]:
        cut = windows.spread(windows.cut(data, seconds, self.model.timestep), count)
        problem = MultipleShooting(self.model, self.space, data, cut)
        return problem, guess_starts(self.model, data, cut)

    def screen(self, data: Dataset, thetas: list[np.ndarray]) -> list[float]:
        problem, starts = self._problem(data, _WINDOW, BLOCK_WINDOWS)
        residuals = (problem.residuals(theta, starts) for theta in thetas)
        return [
            misfit.of_simulation(problem, x, self.original, detrend=True).overall for x in residuals
        ]

    def refit(self, data: Dataset, theta: np.ndarray) -> tuple[float, np.ndarray]:
        noise_model = NoiseModel.of(data.names, data.quaternions, "squared", None)
        for seconds, count in ((_WINDOW / 4, 4 * BLOCK_WINDOWS), (_WINDOW, 2 * BLOCK_WINDOWS)):
            problem, starts = self._problem(data, seconds, count)
            iterate = Iterate(theta, starts, problem.residuals(theta, starts))
            levenberg_marquardt.minimize(
                problem,
                self.space,
                iterate,
                noise_model,
                _ITERATIONS,
                _TOLERANCE,
                is_rough_start=True,
            )
            theta = iterate.theta
        return misfit.of_simulation(
            problem, iterate.residuals, self.original
        ).overall, iterate.theta


class TorqueProbe(NamedTuple):
    model: System
    space: ParameterSpace
    original: misfit.Misfit
    cutoff: float

    def screen(self, data: Dataset, thetas: list[np.ndarray]) -> list[float]:
        problem = FilteredTorques(self.model, self.space, data, self.cutoff)
        return [misfit.of_torques(problem, theta, self.original).overall for theta in thetas]

    def refit(self, data: Dataset, theta: np.ndarray) -> tuple[float, np.ndarray]:
        problem, starts = FilteredTorques(self.model, self.space, data, self.cutoff), np.zeros(0)
        iterate = Iterate(theta, starts, problem.residuals(theta, starts))
        names = signals.labels(self.model.structure, "torque")
        noise_model = NoiseModel.of(names, np.zeros((0, 4), int), "squared", None)
        levenberg_marquardt.minimize(
            problem, self.space, iterate, noise_model, _ITERATIONS, _TOLERANCE, is_rough_start=True
        )
        return misfit.of_torques(problem, iterate.theta, self.original).overall, iterate.theta
