"""`regress`: the inverse dynamic identification model with least squares (IDIM-LS)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kinegrad import checks
from kinegrad.dynamics.system import System
from kinegrad.estimators import signals
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.identification import preparation
from kinegrad.estimators.identification.arms import inverse_dynamics
from kinegrad.estimators.identification.arms.filtered_torques import CUTOFF, FilteredTorques
from kinegrad.estimators.identification.diagnosis import misfit
from kinegrad.estimators.identification.diagnosis.probes import TorqueProbe
from kinegrad.estimators.identification.diagnosis.verdict import judge
from kinegrad.estimators.identification.least_squares import covariance, levenberg_marquardt
from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel
from kinegrad.estimators.identification.least_squares.problem import Iterate
from kinegrad.estimators.identification.results.fits import Fit, conclude
from kinegrad.estimators.logs.log import Log
from kinegrad.estimators.unknowns import ARM_PARAMS, Unknown


def regress(
    sys: System,
    logs: Log | Sequence[Log],
    params: Sequence[str | Unknown] = ARM_PARAMS,
    *,
    cutoff: float = CUTOFF,
    loss: str = "squared",
) -> Fit:
    """A fast start for an arm out of contact: fit the torques that the logged motion needs.

    It needs every joint's position, and ignores velocities and sensors. `fit(result.sys, ...)` then
    removes the bias that noise and differentiation leave. `rms` is that of the filtered torques.
    params, loss: as for `fit`, but without a delay, or any bias but that of the torque.
    cutoff [Hz]: of the low-pass filter, above the motion and below most of the noise. It is at most
        a tenth of a log's rate.
    """
    cutoff = checks.positive_float("cutoff", cutoff)
    with preparation.on_host(sys):
        space, data, adjusted_fields = preparation.prepare(sys, logs, params)
        inverse_dynamics.check_arm(space, "regress", allowed=("bias:torque",))
        model = preparation.simulation_model(space, data.by_torque)
        problem = FilteredTorques(model, space, data, cutoff)
        names = signals.labels(sys.structure, "torque")
        noise_model, starts = NoiseModel.of(names, np.zeros((0, 4), int), loss, None), np.zeros(0)
        iterate = Iterate(space.initial, starts, problem.residuals(space.initial, starts))
        levenberg_marquardt.minimize(
            problem, space, iterate, noise_model, 10, 0.01, is_rough_start=True
        )
        levenberg_marquardt.minimize(problem, space, iterate, noise_model, 50, 1e-6)
        rms = np.sqrt(np.mean(np.concatenate(iterate.residuals) ** 2, 0)).tolist()
        errors = covariance.assess(problem, space, iterate, noise_model)
        probe = TorqueProbe(model, space, misfit.of_torques(problem, iterate.theta), cutoff)
        verdict = judge(probe, space, data, iterate, names)
        rms_by_name = Estimates(zip(names, rms, strict=True))
        finish = conclude(space, data, iterate, errors, verdict, rms_by_name)
    return finish(sys.replace(**adjusted_fields) if adjusted_fields else sys)
