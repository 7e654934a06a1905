"""Fits through rough contact: Gauss-Newton on the smoothed problem, from several starts.

Every step is accepted, since chaos changes the error by more than a good step does. The estimate is
the mean of the chains that end about equally well, and their scatter is part of its error.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kinegrad.estimators.identification.least_squares import covariance, normal_equations
from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel, standardized
from kinegrad.estimators.identification.least_squares.priors import Priors
from kinegrad.estimators.identification.least_squares.problem import Iterate, Status
from kinegrad.estimators.identification.multiple_shooting import windows
from kinegrad.estimators.identification.multiple_shooting.initial_states import guess_starts
from kinegrad.estimators.identification.multiple_shooting.shooting import MultipleShooting
from kinegrad.estimators.identification.multiple_shooting.smoothing import (
    SmoothedShooting,
    Trend,
    start_radii,
)
from kinegrad.estimators.parameter_space import ParameterSpace

_PROBED_WINDOWS, _PROBE_RADIUS = 16, 0.1  # the radius is a fraction of that of the smoothing
_MAX_CURVATURE = 0.2  # a second difference over the first, in a motion that counts as smooth
_TRACKED = 0.5  # an error this far below the roughness shows that a fit follows the very hops
_SPREAD = 0.25  # of two more starts about the exact fit, as a fraction of each magnitude
_MAX_FULL_STEPS, _SHORT_STEP = 10, 0.02  # the latter as a fraction of each magnitude
_LAST_STEPS = (1 / 2, 1 / 3)  # these lengths average the chaos out
_TIE = 2.0  # a chain is lost if its error in any channel is this many times the best chain's


class RoughFit(NamedTuple):
    iterate: Iterate
    errors: covariance.Uncertainty
    variances: list[np.ndarray]  # as in a `Trend`


def is_rough(exact: MultipleShooting, iterate: Iterate, noise_model: NoiseModel) -> bool:
    """Whether a small change of the starts changes the motion in a way that no derivative tells."""
    if iterate.status in (Status.STALLED, Status.NON_FINITE):
        return iterate.status == Status.STALLED
    if not len(exact.sys.structure.contact_pairs):
        return False
    chosen = windows.spread(range(len(exact.windows)), _PROBED_WINDOWS)
    probe, starts = exact.over([exact.windows[k] for k in chosen]), iterate.starts[chosen]
    radii = _PROBE_RADIUS * start_radii(exact)
    steps = radii * np.random.default_rng(0).choice([-1, 1], (len(chosen), len(radii)))
    std = noise_model.estimate_std(iterate.residuals, exact.logs)[chosen]
    below, at, above = (
        standardized(probe.residuals(iterate.theta, exact.retract(starts, x * steps)), std)
        for x in (-1, 0, 1)
    )
    with np.errstate(all="ignore"):
        error, slope, curvature = (
            np.sqrt(np.nansum(x**2)) for x in (at, above - below, above + below - 2 * at)
        )
    return bool(curvature > _MAX_CURVATURE * slope and error > _TRACKED * curvature / np.sqrt(6))


def _starting_points(space: ParameterSpace, fitted: np.ndarray) -> list[np.ndarray]:
    """The exact fit, the user's guess, and two points about the first that are as consistent."""
    step = _SPREAD * np.where(space.positive, fitted, space.scales(fitted))
    step *= np.random.default_rng(0).choice([-1, 1], len(step))
    for constraint in space.psd_constraints:
        step[constraint.indices] = _SPREAD * fitted[constraint.indices]
    return [fitted, space.initial, *np.clip([fitted + step, fitted - step], space.low, space.high)]


class _Chain(NamedTuple):
    iterate: Iterate
    trend: Trend
    rms: np.ndarray  # of each channel


class _Stepper(NamedTuple):
    exact: MultipleShooting
    problem: SmoothedShooting
    unit_noise: NoiseModel

    def at(self, theta: np.ndarray, starts: np.ndarray) -> _Chain | None:
        if (trend := self.problem.trend(theta, starts)) is None:
            return None
        rms = np.add(windows.rms(self.exact.data, trend.errors), 1e-12)
        return _Chain(Iterate(theta, starts, trend.residuals), trend, rms)

    def step(self, chain: _Chain, length: float, free: bool = True) -> _Chain | None:
        """free: whether the parameters move, as well as the starts."""
        (iterate, trend, _), space, noise = chain, self.exact.space, self.unit_noise
        std = noise.estimate_std(iterate.residuals, trend.logs)
        jacobians = trend.jacobians(iterate.theta, iterate.starts)
        if not (equations := normal_equations.assemble(jacobians, iterate, noise, std)):
            return None
        priors = Priors(space, iterate.theta, noise.overcounting(iterate.residuals, std))
        d_theta, d_starts, _ = equations.solve(iterate.theta, priors if free else None, 1e-6)
        theta = np.clip(iterate.theta + length * d_theta, space.low, space.high)
        return self.at(theta, self.exact.retract(iterate.starts, length * d_starts))

    def run(self, chain: _Chain | None, report: Callable[[_Chain], None]) -> _Chain | None:
        """Take full steps until they are short or turn back, and then shorter ones."""
        previous, lengths = (
            np.zeros(len(self.exact.space)),
            [1.0] * _MAX_FULL_STEPS + [*_LAST_STEPS],
        )
        while chain and lengths:
            before = chain.iterate.theta
            if chain := self.step(chain, lengths.pop(0)):
                report(chain)
                step = (chain.iterate.theta - before) / self.exact.space.scales(before)
                if previous.any() and (step @ previous < 0 or np.abs(step).max() < _SHORT_STEP):
                    lengths = lengths[-len(_LAST_STEPS) :]
                previous = step
        return chain


def refit(
    exact: MultipleShooting,
    fitted: Iterate,
    noise_model: NoiseModel,
    report: Callable[[Iterate], None],
) -> RoughFit | None:
    """None if no chain ends as well as `fitted`."""
    unit_noise = dataclasses.replace(noise_model, user_std=np.ones_like(noise_model.user_std))
    stepper = _Stepper(exact, SmoothedShooting(exact, noise_model), unit_noise)
    starts, iterations = guess_starts(exact.sys, exact.data, exact.windows), fitted.iterations

    def count(chain: _Chain) -> None:
        nonlocal iterations
        iterations += 1
        report(
            dataclasses.replace(chain.iterate, residuals=chain.trend.errors, iterations=iterations)
        )

    ends = []  # without their trends, which are large
    for theta in _starting_points(exact.space, fitted.theta):
        if chain := stepper.run(stepper.at(theta, starts), count):
            ends.append((chain.iterate, chain.rms))
    if not ends:
        return None
    best, least = min(ends, key=lambda x: np.log(x[1]).mean())
    before = stepper.at(fitted.theta, fitted.starts)
    if before and np.log(least / before.rms).mean() > np.log(_TIE) / 2:
        return None
    thetas = np.array([x.theta for x, rms in ends if np.all(rms < _TIE * least)])
    pooled = stepper.at(thetas.mean(0), best.starts)
    if not (pooled := pooled and stepper.step(pooled, 1.0, free=False)):
        return None
    iterate = dataclasses.replace(pooled.iterate, iterations=iterations, status=Status.CONVERGED)
    disagreement = (thetas - iterate.theta) / np.sqrt(max(len(thetas) - 1, 1))
    scatter = covariance.Scatter(pooled.trend.roughness, disagreement)
    errors = covariance.assess(pooled.trend, exact.space, iterate, unit_noise, scatter)
    iterate.residuals = pooled.trend.errors
    return RoughFit(iterate, errors, pooled.trend.variances)
