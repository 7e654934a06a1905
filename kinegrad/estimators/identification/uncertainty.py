"""Standard errors that allow for correlated residuals, and the directions that the data leave open.

There are two sandwich estimates of each variance. One takes each channel's residuals for a
first-order autoregression. The other assumes nothing within long blocks of windows, and measures
how the blocks disagree (Bell and McCaffrey, 2002). It rests on few numbers, so it is widened as
Student's t would be. It counts where it is larger, unless white residuals explain that by chance.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.signal
import scipy.special

from kinegrad.estimators.identification.least_squares import Point, Problem
from kinegrad.estimators.identification.noise import Weighing, loss_terms, standardized
from kinegrad.estimators.identification.penalties import Penalties
from kinegrad.estimators.space import Space

_BLOCKS = 32
_NO_INFORMATION = 1e-13  # of that on the best known direction
_INVOLVED = 1e-3  # the least share of a unit direction that counts


class Uncertainty(NamedTuple):
    """In the reported values."""

    std: np.ndarray
    correlation: np.ndarray
    undetermined: np.ndarray  # (directions, parameters)
    free_scale: bool  # whether the first direction scales all masses and forces together


class _Sums(NamedTuple):
    hessians: np.ndarray  # (blocks, P, P), with the starts eliminated
    scores: np.ndarray  # (blocks, P)
    meat: np.ndarray  # (P, P): the covariance of the whole score, under the autoregression
    spent: int  # degrees of freedom, on the starts
    correlated: bool  # whether any channel's residuals are, by more than chance


def _sums(problem: Problem, at: Point, weighing: Weighing, basis: np.ndarray) -> _Sums:
    noise, count = weighing.deviations(at.residuals, problem.logs), len(at.theta)
    z = standardized(at.residuals, noise)
    seen, (_, weights, bends) = np.isfinite(z), loss_terms(weighing.loss, np.nan_to_num(z))
    counts = np.maximum(seen.sum(0), 1)
    gain = np.sqrt(np.maximum(np.sum(bends * seen, 0) / counts, 0.05))
    pulls = np.nan_to_num(z) * weights / gain
    variance = np.sum(pulls**2, 0) / counts
    memory = np.sum(pulls[1:] * pulls[:-1], 0) / np.maximum(variance * counts, 1e-300)
    memory = np.clip(memory, 0.0, 0.9999)
    variance[weighing.quaternions] *= 4 / 3
    variance = np.maximum(variance, 1e-12)

    blocks = min(len(at.residuals), _BLOCKS)
    hessians, scores = np.zeros((blocks, count, count)), np.zeros((blocks, count))
    meat, spent, row = np.zeros((count, count)), 0, 0
    for k, columns in enumerate(problem.jacobians(at.theta, at.starts)):
        rows, block = slice(row, row + columns.shape[1]), k * blocks // len(at.residuals)
        row = rows.stop
        columns *= seen[rows] * gain / noise[k]
        flat = columns.reshape(len(columns), -1)
        own, sizes, _ = np.linalg.svd(flat[count:].T, full_matrices=False)
        own = own[:, sizes > 1e-9 * sizes.max(initial=0)]
        free, spent = flat[:count] - flat[:count] @ own @ own.T, spent + own.shape[1]
        hessians[block] += free @ free.T
        scores[block] += free @ pulls[rows].ravel()
        shaped = free.reshape(count, -1, len(gain))
        for c in np.flatnonzero(memory > 0.01):  # the effect of each innovation
            shaped[:, ::-1, c] = scipy.signal.lfilter([1], [1, -memory[c]], shaped[:, ::-1, c])
            shaped[:, 1:, c] *= np.sqrt(1 - memory[c] ** 2)
        free = np.multiply(shaped, np.sqrt(variance), out=shaped).reshape(count, -1)
        meat += free @ free.T
    sums = basis @ hessians @ basis.T, scores @ basis.T, basis @ meat @ basis.T
    return _Sums(*sums, spent, bool(np.any(memory > 4 / np.sqrt(counts))))


def _split(hessian: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Columns that whiten the Hessian where it has information, and unit rows where it has none."""
    values, vectors = np.linalg.eigh(hessian)
    known = values > floor
    return vectors[:, known] / np.sqrt(values[known]), vectors[:, ~known].T


def _covariance(
    sums: _Sums, prior: np.ndarray, floor: float, inflation: float
) -> tuple[np.ndarray, ...]:
    """The autoregressive covariance, the variances, and the directions without information."""
    root, unseen = _split(sums.hessians.sum(0) + prior, floor)
    inverse = root @ root.T
    covariance = root @ (root.T @ (inflation * sums.meat + prior) @ root) @ root.T
    disagreement = np.einsum("ij,jk,ik->i", inverse, prior, inverse)
    stated, shares = disagreement, []
    centre = root.T @ sums.scores.sum(0)  # which is not zero where a bound or a prior holds a value
    for hessian, score in zip(sums.hessians, sums.scores, strict=True):
        leverage, axes = np.linalg.eigh(share := root.T @ hessian @ root)
        pull = axes.T @ (root.T @ score - share @ centre) / np.sqrt(np.maximum(1 - leverage, 0.05))
        if len(sums.scores) > 1:
            disagreement = disagreement + (root @ axes @ pull) ** 2
        shares.append(np.sum(root @ share * root, 1) + 1e-150)
    freedom = np.maximum(np.sum(shares, 0) ** 2 / np.sum(np.square(shares), 0) - 1, 2)
    widened = stated + (disagreement - stated) * (scipy.special.stdtrit(freedom, 0.975) / 1.96) ** 2
    modelled = np.maximum(np.diag(covariance), 1e-300)
    by_chance = modelled * scipy.special.chdtri(freedom, 1e-3) / freedom
    credible = sums.correlated | (disagreement > by_chance)
    return covariance, np.where(credible, np.maximum(modelled, widened), modelled), unseen


def _readable(directions: np.ndarray, least: float) -> np.ndarray:
    """The same span, with one parameter to each direction that the others leave alone."""
    if not len(directions):
        return directions
    pivots = np.sort(scipy.linalg.qr(directions, mode="r", pivoting=True)[1][: len(directions)])
    reduced = np.linalg.solve(directions[:, pivots], directions)
    return np.where(np.abs(reduced) < least, 0.0, reduced)


def assess(problem: Problem, space: Space, at: Point, weighing: Weighing) -> Uncertainty:
    scales = space.reported_scales(at.theta)
    basis = scales[:, None] * space.unreported(at.theta)  # so that every value has the size 1
    sums = _sums(problem, at, weighing, basis)
    floor = max(_NO_INFORMATION * np.linalg.eigvalsh(sums.hessians.sum(0))[-1], 1e-8)
    samples = sum(np.isfinite(residual).sum() for residual in at.residuals)
    inflation = samples / max(samples - sums.spent - len(scales), 1)

    covariance, variance, unseen = _covariance(sums, 0 * basis, floor, inflation)
    growth = np.median(variance / np.maximum(np.diag(covariance), 1e-300))
    spreads, axes = np.linalg.eigh(covariance * max(growth, 1.0))
    vague = axes[:, spreads > 1].T  # the error exceeds the size of the values
    exact = _readable(unseen, 1e-6)
    idle = np.linalg.norm(unseen, axis=0) > 1 - 1e-9  # parameters with no effect at all
    scaling = np.where(idle, 0.0, _mass_scaling(space, at.theta) / scales)
    open_ones = np.vstack([unseen, vague])
    stray = np.linalg.norm(scaling - open_ones.T @ (open_ones @ scaling))
    if free_scale := bool(stray < 0.02 * np.linalg.norm(scaling)):
        rest = scipy.linalg.null_space((open_ones @ scaling)[None]).T @ open_ones
        lead = np.abs(scaling * np.linalg.norm(open_ones, axis=0)).argmax()
        rest -= np.outer(rest[:, lead] / scaling[lead], scaling)
        directions = np.vstack([scaling, _readable(rest, _INVOLVED)])
    else:
        directions = np.vstack([exact, _readable(vague, 20 * _INVOLVED)])

    if (prior := basis @ Penalties(space, at.theta).stated_hessian(at.theta) @ basis.T).any():
        floor = min(floor, 0.5 * np.diag(prior)[np.diag(prior) > 0].min())
        covariance, variance, unseen = _covariance(sums, prior, floor, inflation)
    lost = np.linalg.norm(unseen, axis=0) > _INVOLVED
    deviations = np.where(lost, np.nan, np.sqrt(np.maximum(np.diag(covariance), 1e-300)))
    correlation = np.clip(covariance / np.outer(deviations, deviations), -1, 1)
    std = np.where(lost, np.inf, np.sqrt(np.maximum(variance, 0)) * scales)
    directions = directions * scales
    largest = np.take_along_axis(directions, np.abs(directions).argmax(1)[:, None], 1)
    return Uncertainty(std, correlation, directions / largest, free_scale)


def _mass_scaling(space: Space, theta: np.ndarray) -> np.ndarray:
    """How the values change if every mass, and every force that is estimated, grows alike."""
    fields = [name.partition("[")[0] for name in space.names]
    endings = ("mass", "inertia", "armature", "damping", "frictionloss", "stiffness")
    if "body_mass" not in fields:
        return np.zeros(len(space))
    return np.asarray(space.reported(theta) * [field.endswith(endings) for field in fields])
