"""A problem's residuals and slopes, averaged over a small neighbourhood.

A body that slides or rattles on MuJoCo's contacts hops chaotically. The exact Jacobian then holds
only far below the noise, and a fit stalls. The secant over a visible change follows the trend.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from kinegrad.estimators.identification import least_squares, windows
from kinegrad.estimators.identification.blocks import WINDOWS
from kinegrad.estimators.identification.least_squares import Point, Status
from kinegrad.estimators.identification.noise import Weighing
from kinegrad.estimators.identification.penalties import Penalties
from kinegrad.estimators.identification.shooting import Shooting

_PARAMETER, _POSITION, _RATE = 0.1, 1e-3, 0.1  # a share of its size; [m or rad]; [m/s or rad/s]
_WHOLE_STEPS, _STEPS = 8, 14  # the later ones shrink, which averages the chaos out
_SETTLED = 0.02  # of a parameter's size, for the last step


class Smoothed:
    """A `least_squares.Problem`."""

    def __init__(self, exact: Shooting) -> None:
        self.logs, self.moved, self._space, s = exact.logs, exact.moved, exact.space, exact.sys
        self._reach = np.repeat([_POSITION, _RATE], [s.nv, s.nv + s.na])
        self._at: tuple[object, object] = (None, None)  # where `_slopes` were found
        self._slopes: list[np.ndarray] = []
        self._parts = [
            (rows, Shooting(s, exact.space, exact.data, exact.windows[rows]))
            for rows in (slice(k, k + WINDOWS) for k in range(0, len(exact.windows), WINDOWS))
        ]

    def _ends(self, theta: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Two points either side of `theta`, in its entry `k`, that are physically possible."""
        space = self._space
        step = np.zeros_like(theta)
        step[k] = _PARAMETER * (theta[k] if space.positive[k] else space.scales(theta)[k])
        for cone in space.cones:
            relative = np.linalg.solve(cone.matrix(theta), cone.matrix(step))
            step /= max(2 * np.abs(np.linalg.eigvals(relative)).max(), 1.0)
        return np.minimum(theta + step, space.high), np.maximum(theta - step, space.low)

    def _samples(
        self, theta: np.ndarray, starts: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each window, the residuals (columns, 2, samples, channels), and each one's span."""
        ends = [self._ends(theta, k) for k in range(len(theta))]
        spans = np.r_[[np.sum(high - low) for high, low in ends], 2 * self._reach]
        for rows, part in self._parts:
            own = starts[rows]
            found = [part.residuals(values, own) for pair in ends for values in pair]
            for step in np.diag(self._reach):
                moved = (self.moved(own, np.tile(x, (len(own), 1))) for x in (step, -step))
                found += [part.residuals(theta, x) for x in moved]
            for each in zip(*found, strict=True):
                yield np.reshape(each, (len(spans), 2, *each[0].shape)), spans

    def residuals(self, theta: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        means, self._slopes, self._at = [], [], (theta, starts)
        for each, spans in self._samples(theta, starts):
            with np.errstate(invalid="ignore"):
                means.append(each.mean((0, 1)))
                slopes = (each[:, 0] - each[:, 1]) / spans[:, None, None]
            self._slopes.append(np.where(np.isnan(each[0, 0]), 0.0, slopes).astype(np.float32))
        return means

    def jacobians(self, theta: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
        if self._at[0] is not theta or self._at[1] is not starts:
            self.residuals(theta, starts)
        return (slopes.astype(float) for slopes in self._slopes)


def refit(
    exact: Shooting, stalled: Point, weighing: Weighing, report: Callable[[Point], None]
) -> tuple[Smoothed, Point, Weighing] | None:
    """Gauss-Newton on the averages, or None if that ends no better than `stalled`.

    No step is refused, since chaos changes the error by more than a good step does. Each channel
    has a weight of its own, so that those which hop count for little.
    """
    problem, space, data = Smoothed(exact), exact.space, exact.data
    weighing = dataclasses.replace(weighing, signals=np.array(data.names))
    starts = windows.guess_starts(exact.sys, data, exact.windows)
    at = Point(stalled.theta, starts, problem.residuals(stalled.theta, starts))
    penalties = Penalties(space, at.theta)
    for k in range(_STEPS):
        noise = weighing.deviations(at.residuals, problem.logs)
        jacobians = problem.jacobians(at.theta, at.starts)
        if not (normal := least_squares.normal_equations(jacobians, at, weighing, noise)):
            return None
        step, moves, _ = least_squares.propose(normal, at.theta, penalties, 1e-6)
        share = 1 / max(1 + (k - _WHOLE_STEPS) / 2, 1)
        at.theta = np.clip(at.theta + share * step, space.low, space.high)
        at.starts = problem.moved(at.starts, share * moves)
        at.iterations = stalled.iterations + k + 1
        at.residuals = problem.residuals(at.theta, at.starts)
        report(at)
    settled = np.all(np.abs(step) < _SETTLED * space.scales(at.theta))
    at.status = Status.CONVERGED if settled else Status.STALLED
    before = Smoothed(exact).residuals(stalled.theta, stalled.starts)
    ours, theirs = (
        np.log(np.add(windows.rms(data, x), 1e-12)).mean() for x in (at.residuals, before)
    )
    return (problem, at, weighing) if ours < theirs + 0.1 else None
