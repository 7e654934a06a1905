"""The sandwich covariance of the estimate, and the directions that the data leave undetermined.

There are two sandwich estimates of each variance. One models each channel's residuals as a
first-order autoregression, AR(1). The other is cluster-robust: it assumes nothing within long
blocks of windows, and measures how the blocks disagree (Bell and McCaffrey, 2002). It rests on few
numbers, so it is widened by Student's t. It is used where it is the larger, unless white residuals,
or the measured roughness of contact, would explain that by chance.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.special

from kinegrad.estimators.identification.least_squares.noise_model import NoiseModel, standardized
from kinegrad.estimators.identification.least_squares.priors import Priors
from kinegrad.estimators.identification.least_squares.problem import Iterate, Linearizable, Status
from kinegrad.estimators.parameter_space import ParameterSpace

_MAX_BLOCKS = 32
_MAX_DISAGREEMENT = 2.0  # between fits from several starts, in standard errors
_NEGLIGIBLE_DISAGREEMENT = 0.01  # as a fraction of a value's magnitude
_RANK_TOLERANCE = 1e-13  # as a fraction of the Hessian's largest eigenvalue
_MIN_COMPONENT = 1e-3  # a smaller component of a unit direction is ignored


class Uncertainty(NamedTuple):
    """The uncertainty of the reported values."""

    std: np.ndarray
    correlation: np.ndarray
    undetermined: np.ndarray  # (directions, parameters)
    free_scale: bool  # whether the first direction scales all masses and forces together
    sandwich: Sandwich | None = None
    contested: bool = False  # whether fits from several starts disagree by more than all else


class Scatter(NamedTuple):
    """What rough contact adds. The outer products of either's rows add up to a covariance."""

    roughness: list[np.ndarray]  # for each window (rows, samples, channels): of its motion
    disagreement: np.ndarray  # (rows, P): of fits from several starts


class _SandwichTerms(NamedTuple):
    hessians: np.ndarray  # (blocks, P, P), with the starts eliminated
    scores: np.ndarray  # (blocks, P)
    meat: np.ndarray  # (P, P): the covariance of the whole score, under the autoregression
    start_dofs: int  # the degrees of freedom that the initial states use up
    correlated: bool  # whether any channel is autocorrelated, with no roughness to explain it


class Sandwich(NamedTuple):
    """All that the variance of any linear function of `theta` follows from."""

    terms: _SandwichTerms
    prior: np.ndarray  # its Hessian
    floor: float  # an eigenvalue of the Hessian below this is zero
    inflation: float  # for the degrees of freedom that the fit uses up
    basis: np.ndarray  # its rows are the coordinates of the terms and the prior

    def std(self, combinations: np.ndarray) -> np.ndarray:
        """The standard error of each of `combinations @ theta`."""
        rows = combinations @ self.basis.T
        _, variance, null_space = _sandwich_covariance(self, rows)
        unseen = np.linalg.norm(rows @ null_space.T, axis=1)
        is_open = unseen > _MIN_COMPONENT * np.linalg.norm(rows, axis=1)
        return np.where(is_open, np.inf, np.sqrt(np.maximum(variance, 0)))


def _sandwich_terms(
    problem: Linearizable,
    iterate: Iterate,
    noise_model: NoiseModel,
    basis: np.ndarray,
    scatter: Scatter | None,
) -> _SandwichTerms:
    """The Hessians, scores and meat, in the coordinates that the rows of `basis` give."""
    std, count = noise_model.estimate_std(iterate.residuals, problem.logs), len(iterate.theta)
    z = standardized(iterate.residuals, std)
    observed, z = np.isfinite(z), np.nan_to_num(z)
    weights, second_derivatives = noise_model.irls_weights(z), noise_model.second_derivatives(z)
    counts = np.maximum(observed.sum(0), 1)
    gain = np.sqrt(np.maximum(np.sum(second_derivatives * observed, 0) / counts, 0.05))
    influence = z * weights / gain
    variance = np.sum(influence**2, 0) / counts
    by_channel = (x[known] for x, known in zip(influence.T, observed.T, strict=True))
    autocorrelation = np.clip([x[1:] @ x[:-1] / max(x @ x, 1e-300) for x in by_channel], 0, 0.9999)
    variance[noise_model.quaternions] *= 4 / 3
    variance = np.maximum(variance, 1e-12)

    blocks = min(len(iterate.residuals), _MAX_BLOCKS)
    hessians, scores = np.zeros((blocks, count, count)), np.zeros((blocks, count))
    meat, start_dofs, row = np.zeros((count, count)), 0, 0
    for k, jacobian in enumerate(problem.jacobians(iterate.theta, iterate.starts)):
        rows, block = slice(row, row + jacobian.shape[1]), k * blocks // len(iterate.residuals)
        row = rows.stop
        jacobian *= observed[rows] * gain / std[k]
        flat = jacobian.reshape(len(jacobian), -1)
        start_range, singular_values, _ = np.linalg.svd(flat[count:].T, full_matrices=False)
        start_range = start_range[:, singular_values > 1e-9 * singular_values.max(initial=0)]
        projected = flat[:count] - flat[:count] @ start_range @ start_range.T
        start_dofs += start_range.shape[1]
        hessians[block] += projected @ projected.T
        scores[block] += projected @ influence[rows].ravel()
        if scatter:
            motions = scatter.roughness[k] * weights[rows] / (gain * std[k])
            rough_scores = projected @ motions.reshape(len(motions), -1).T
            meat += rough_scores @ rough_scores.T
        shaped = projected.reshape(count, -1, len(gain))
        for c in np.flatnonzero(autocorrelation > 0.01):  # the effect of each AR(1) innovation
            backwards, rho = np.flatnonzero(observed[rows, c])[::-1], autocorrelation[c]
            effects = scipy.signal.lfilter([1], [1, -rho], shaped[:, backwards, c])
            effects[:, :-1] *= np.sqrt(1 - rho**2)
            shaped[:, backwards, c] = effects
        projected = np.multiply(shaped, np.sqrt(variance), out=shaped).reshape(count, -1)
        meat += projected @ projected.T
    # In these units a prior has its face value, as it had in the fit.
    times = noise_model.overcounting(iterate.residuals, std)
    terms = (
        basis @ hessians @ basis.T / times,
        scores @ basis.T / times,
        basis @ meat @ basis.T / times**2,
    )
    correlated = not scatter and bool(np.any(autocorrelation > 4 / np.sqrt(counts)))
    return _SandwichTerms(*terms, start_dofs, correlated)


def _whiten(hessian: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Columns that whiten the Hessian on its range, and unit rows that span its null space."""
    values, vectors = np.linalg.eigh(hessian)
    known = values > floor
    return vectors[:, known] / np.sqrt(values[known]), vectors[:, ~known].T


def _sandwich_covariance(sandwich: Sandwich, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """The AR(1) covariance of `rows`, their variances to report, and the Hessian's null space."""
    terms, prior, floor, inflation, _ = sandwich
    whitening, null_space = _whiten(terms.hessians.sum(0) + prior, floor)
    outputs = rows @ whitening
    covariance = outputs @ (whitening.T @ (inflation * terms.meat + prior) @ whitening) @ outputs.T
    clustered = np.sum(outputs @ (whitening.T @ prior @ whitening) * outputs, 1)
    from_prior, contributions = clustered, []
    # The total score is not zero where a bound or a prior holds a value.
    centre = whitening.T @ terms.scores.sum(0)
    for hessian, score in zip(terms.hessians, terms.scores, strict=True):
        leverage, axes = np.linalg.eigh(block_information := whitening.T @ hessian @ whitening)
        adjusted_score = (
            axes.T
            @ (whitening.T @ score - block_information @ centre)
            / np.sqrt(np.maximum(1 - leverage, 0.05))
        )
        if len(terms.scores) > 1:
            clustered = clustered + (outputs @ axes @ adjusted_score) ** 2
        contributions.append(np.sum(outputs @ block_information * outputs, 1) + 1e-150)
    # Satterthwaite's degrees of freedom, which are few if a few blocks hold most information.
    dofs = np.maximum(np.sum(contributions, 0) ** 2 / np.sum(np.square(contributions), 0) - 1, 2)
    widened = (
        from_prior + (clustered - from_prior) * (scipy.special.stdtrit(dofs, 0.975) / 1.96) ** 2
    )
    modelled = np.maximum(np.diag(covariance), 1e-300)
    chi_squared_bound = modelled * scipy.special.chdtri(dofs, 1e-3) / dofs
    credible = terms.correlated | (clustered > chi_squared_bound)
    return covariance, np.where(credible, np.maximum(modelled, widened), modelled), null_space


def _reduced_echelon(directions: np.ndarray, threshold: float) -> np.ndarray:
    """A basis of the same span, in which each direction has a pivot parameter of its own."""
    if not len(directions):
        return directions
    pivots = np.sort(scipy.linalg.qr(directions, mode="r", pivoting=True)[1][: len(directions)])
    reduced = np.linalg.solve(directions[:, pivots], directions)
    return np.where(np.abs(reduced) < threshold, 0.0, reduced)


def assess(
    problem: Linearizable,
    space: ParameterSpace,
    iterate: Iterate,
    noise_model: NoiseModel,
    scatter: Scatter | None = None,
) -> Uncertainty:
    if iterate.status == Status.NON_FINITE:
        unknown = np.full((len(space), len(space)), np.nan)
        return Uncertainty(np.full(len(space), np.inf), unknown, unknown[:0], False)
    scales = space.reported_scales(iterate.theta)
    # Scaled so that every value has the size 1.
    basis = scales[:, None] * space.from_reported_jacobian(iterate.theta)
    terms = _sandwich_terms(problem, iterate, noise_model, basis, scatter)
    floor = max(_RANK_TOLERANCE * np.linalg.eigvalsh(terms.hessians.sum(0))[-1], 1e-8)
    samples = sum(np.isfinite(residual).sum() for residual in iterate.residuals)
    inflation = samples / max(samples - terms.start_dofs - len(scales), 1)

    sandwich, each = Sandwich(terms, 0 * basis, floor, inflation, basis), np.eye(len(basis))
    covariance, variance, null_space = _sandwich_covariance(sandwich, each)
    growth = np.median(variance / np.maximum(np.diag(covariance), 1e-300))
    eigenvalues, axes = np.linalg.eigh(covariance * max(growth, 1.0))
    vague = axes[:, eigenvalues > 1].T  # along these, the error exceeds the values' magnitude
    mass_scaling = _mass_scaling(space, iterate.theta) / scales
    directions, free_scale = _undetermined_directions(null_space, vague, mass_scaling)

    if (
        prior := basis @ Priors(space, iterate.theta).user_prior_hessian(iterate.theta) @ basis.T
    ).any():
        floor = min(floor, 0.5 * np.diag(prior)[np.diag(prior) > 0].min())
        sandwich = sandwich._replace(prior=prior, floor=floor)
        covariance, variance, null_space = _sandwich_covariance(sandwich, each)
    contested = False
    if scatter:
        apart = np.linalg.solve(basis.T, scatter.disagreement.T)
        limit = np.maximum(_MAX_DISAGREEMENT**2 * variance, _NEGLIGIBLE_DISAGREEMENT**2)
        contested = bool(np.any(np.sum(apart**2, 1) > limit))
        covariance, variance = covariance + apart @ apart.T, variance + np.sum(apart**2, 1)
    unidentified = np.linalg.norm(null_space, axis=0) > _MIN_COMPONENT
    relative_std = np.where(unidentified, np.nan, np.sqrt(np.maximum(np.diag(covariance), 1e-300)))
    correlation = np.clip(covariance / np.outer(relative_std, relative_std), -1, 1)
    std = np.where(unidentified, np.inf, np.sqrt(np.maximum(variance, 0)) * scales)
    directions = directions * scales
    largest = np.take_along_axis(directions, np.abs(directions).argmax(1)[:, None], 1)
    return Uncertainty(std, correlation, directions / largest, free_scale, sandwich, contested)


def _mass_scaling(space: ParameterSpace, theta: np.ndarray) -> np.ndarray:
    """How the values change if every mass, and every force that is estimated, grows alike."""
    fields = [name.partition("[")[0] for name in space.names]
    endings = ("mass", "inertia", "armature", "damping", "frictionloss", "stiffness")
    if "body_mass" not in fields:
        return np.zeros(len(space))
    return np.asarray(space.reported(theta) * [field.endswith(endings) for field in fields])


def _undetermined_directions(
    null_space: np.ndarray, vague: np.ndarray, mass_scaling: np.ndarray
) -> tuple[np.ndarray, bool]:
    """A readable basis of both sets of directions, and whether its first row is `mass_scaling`."""
    has_no_effect = np.linalg.norm(null_space, axis=0) > 1 - 1e-9
    scaling = np.where(has_no_effect, 0.0, mass_scaling)
    undetermined = np.vstack([null_space, vague])
    outside = np.linalg.norm(scaling - undetermined.T @ (undetermined @ scaling))
    if not outside < 0.02 * np.linalg.norm(scaling):
        exact = _reduced_echelon(null_space, 1e-6)
        return np.vstack([exact, _reduced_echelon(vague, 20 * _MIN_COMPONENT)]), False
    others = scipy.linalg.null_space((undetermined @ scaling)[None]).T @ undetermined
    pivot = np.abs(scaling * np.linalg.norm(undetermined, axis=0)).argmax()
    others -= np.outer(others[:, pivot] / scaling[pivot], scaling)
    return np.vstack([scaling, _reduced_echelon(others, _MIN_COMPONENT)]), True
