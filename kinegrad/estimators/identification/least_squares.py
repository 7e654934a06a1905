"""Levenberg-Marquardt over parameters that all windows share, and a start state for each.

The starts are eliminated window by window, so time and memory are linear in the data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from kinegrad.estimators.identification.noise import Weighing
from kinegrad.estimators.identification.penalties import WEAK, Penalties
from kinegrad.estimators.space import Space

_LEAST_DAMPING, FIRST_DAMPING, _MOST_DAMPING = 1e-11, 1e-5, 1e6


class Status(IntEnum):
    CONVERGED = 0  # to a minimum, at which the data fix every parameter
    UNDETERMINED = 1  # to a minimum, but the data leave open what `fit.undetermined` lists
    MAX_ITERATIONS = 2
    STALLED = 3  # no step lowers the error, although the slope says that one should
    NON_FINITE = 4  # the simulation or its derivative diverges


class Problem(Protocol):
    logs: np.ndarray  # the number of each window's log

    def residuals(self, theta: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        """(samples, channels) for each window: NaN where unmeasured, infinite where diverged."""

    def jacobians(self, theta: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
        """(parameters + the start's coordinates, samples, channels) for each, to use up."""

    def moved(self, starts: np.ndarray, steps: np.ndarray) -> np.ndarray: ...


@dataclass
class Point:
    theta: np.ndarray
    starts: np.ndarray
    residuals: list[np.ndarray]
    damping: float = FIRST_DAMPING
    iterations: int = 0
    status: Status = Status.MAX_ITERATIONS


class Normal(NamedTuple):
    """The Gauss-Newton Hessian and, in the last column, the gradient."""

    shared: np.ndarray  # (P, P + 1)
    coupling: np.ndarray  # (windows, nx, P + 1)
    own: np.ndarray  # (windows, nx, nx)


def normal_equations(
    jacobians: Iterable[np.ndarray], at: Point, weighing: Weighing, noise: np.ndarray
) -> Normal | None:
    """None if anything is not finite."""
    count, coupling, own = len(at.theta), [], []
    shared = np.zeros((count, count + 1))
    for columns, residual, deviations in zip(jacobians, at.residuals, noise, strict=True):
        roots = weighing.roots(residual, deviations)
        with np.errstate(all="ignore"):
            weighted = np.multiply(columns, roots, out=columns).reshape(len(columns), -1)
            gram, gradient = (
                weighted @ weighted.T,
                weighted @ np.nan_to_num(roots * residual).ravel(),
            )
        rows = np.column_stack([gram[:, :count], gradient])
        shared += rows[:count]
        coupling.append(rows[count:])
        own.append(gram[count:, count:])
    normal = Normal(shared, np.array(coupling), np.array(own))
    return normal if all(np.isfinite(part).all() for part in normal) else None


def propose(
    normal: Normal, theta: np.ndarray, penalties: Penalties | None, damping: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The steps of the parameters and of the starts, and the saving that they promise."""
    diagonal = np.diagonal(normal.own, 0, 1, 2)
    # The constant is a deviation of 10, so that a start which the data hardly see stays put.
    ridge = (damping * diagonal + 0.01 * max(damping, 1.0))[..., None] * np.eye(diagonal.shape[1])
    solved = np.linalg.solve(normal.own + ridge, normal.coupling)
    step, saving = np.zeros_like(theta), 0.0
    if penalties is not None:
        reduced = normal.shared - np.tensordot(normal.coupling[..., :-1], solved, ((0, 1), (0, 1)))
        hessian = (reduced[:, :-1] + reduced[:, :-1].T) / 2
        ridge = damping * np.abs(np.diag(hessian)) + _LEAST_DAMPING * np.diag(normal.shared)
        ridge += WEAK * max(damping, 1.0) / penalties.space.scales(theta) ** 2
        step = penalties.step(theta, hessian + np.diag(ridge), reduced[:, -1])
        saving = penalties.cost(theta) - penalties.cost(theta + step)
    moves = -solved @ np.append(step, 1.0)
    saving -= step @ normal.shared @ np.append(step / 2, 1.0)
    slopes = normal.coupling @ np.append(step, 1.0) + np.einsum("wij,wj->wi", normal.own, moves) / 2
    return step, moves, saving - float(np.sum(moves * slopes))


def minimize(
    problem: Problem,
    space: Space | None,
    at: Point,
    weighing: Weighing,
    iterations: int,
    tolerance: float,
    report: Callable[[Point], None] = lambda _: None,
) -> Point:
    """Improve `at`, in place. Without a space, only the starts move.

    tolerance: the saving, as a share of the cost, below which to stop. A saving that is far
        below a standard error always stops it.
    """
    penalties = None if space is None else Penalties(space, at.theta)
    at.status = Status.MAX_ITERATIONS

    def cost_of(theta: np.ndarray, residuals: list[np.ndarray]) -> float:
        return weighing.cost(residuals, noise) + (penalties.cost(theta) if penalties else 0.0)

    for _ in range(iterations):
        noise = weighing.deviations(at.residuals, problem.logs)
        cost = cost_of(at.theta, at.residuals)
        jacobians = problem.jacobians(at.theta, at.starts)
        if cost == np.inf or not (normal := normal_equations(jacobians, at, weighing, noise)):
            at.status = Status.NON_FINITE
            return at
        enough = max(0.02, tolerance * cost)
        if (whole := propose(normal, at.theta, penalties, _LEAST_DAMPING))[2] < enough:
            at.status = Status.CONVERGED
            return at
        while True:
            step, moves, promised = propose(normal, at.theta, penalties, at.damping)
            theta = (
                at.theta + step
                if space is None
                else np.clip(at.theta + step, space.low, space.high)
            )
            starts = problem.moved(at.starts, moves)
            saving = cost - cost_of(theta, residuals := problem.residuals(theta, starts))
            if saving > 0:
                break
            if promised < enough or at.damping > _MOST_DAMPING:
                # On a kink, a promise of a small share of the error is as good as none.
                at.status = Status.CONVERGED if whole[2] < 0.01 * cost else Status.STALLED
                at.damping = FIRST_DAMPING
                return at
            at.damping = max(10 * at.damping, FIRST_DAMPING)
        at.theta, at.starts, at.residuals = theta, starts, residuals
        at.damping *= 0.03 if saving > 0.75 * promised else 1.0 if saving > 0.25 * promised else 5.0
        at.damping, at.iterations = max(at.damping, _LEAST_DAMPING), at.iterations + 1
        report(at)
        if saving < enough and whole[2] < 0.01 * cost:
            at.status = Status.CONVERGED
            return at
    return at
