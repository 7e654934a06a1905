"""Finds which of the usual mistakes, once undone, lets the model explain an excerpt of the logs.

Every mistake is first screened, by one evaluation of the residuals. Only the most promising get a
short fit. These use the compiled functions of the fit itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
import scipy.optimize

from kinegrad.errors import ArgumentError, ContactOverflowError
from kinegrad.estimators.identification.diagnosis.misfit import Misfit
from kinegrad.estimators.identification.diagnosis.mistakes import Mistake
from kinegrad.estimators.logs.tracks import Dataset

_EXCERPT_ROWS, _STRETCH_ROWS, _MAX_STRETCHES = 18_000, 6000, 16
_FINALISTS, _FINALISTS_OF_A_KIND = 6, 2
_MIN_GAIN = 2.5  # the factor by which undoing a mistake must lower the misfit
_EXPLAINED = 0.4  # the misfit that it must also get below
_TIE = 1.3  # misfits within this factor are alike
_NEGLIGIBLE = 0.005  # a misfit that is as good as none


class MisfitProbe(Protocol):
    """Measures the overall misfit of some data."""

    @property
    def original(self) -> Misfit:
        """That of the fit itself."""

    def screen(self, data: Dataset, thetas: list[np.ndarray]) -> list[float]:
        """With each of these parameters as they are."""

    def refit(self, data: Dataset, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """After a short fit from `theta`, and the parameters that it ends with."""


class _Remedy(NamedTuple):
    misfit: float
    mistake: Mistake
    amount: float
    theta: np.ndarray


def find_causes(
    probe: MisfitProbe,
    mistakes: Iterable[Mistake],
    data: Dataset,
    initial: np.ndarray,
    fitted: np.ndarray,
) -> list[str]:
    """The mistake that explains the misfit best, and any that does as well. Usually none does."""
    data, thetas, catalogue = _excerpt(data), [initial, fitted], list(mistakes)
    screened = sorted(
        (_screen(probe, data, x, x.amounts, thetas) for x in catalogue), key=lambda x: x.misfit
    )
    unchanged = Mistake("none", str, lambda _, track: track)
    hurdles = [_screen(probe, data, unchanged, [1], [theta]) for theta in thetas]
    finalists: list[_Remedy] = []
    for x in screened:
        has_room = sum(y.mistake.kind == x.mistake.kind for y in finalists) < _FINALISTS_OF_A_KIND
        if has_room and x.misfit < 0.9 * hurdles[x.theta is fitted].misfit:
            finalists.append(x)
    if not finalists:
        return []
    before = _refit(probe, data, hurdles[1]).misfit
    trials = [_refined(probe, data, x, before) for x in finalists[:_FINALISTS]]
    best = min(x.misfit for x in trials) + _NEGLIGIBLE
    if best > min(before / _MIN_GAIN, _EXPLAINED):
        return []
    ties = sorted(
        (x for x in trials if x.misfit < _TIE * best), key=lambda x: catalogue.index(x.mistake)
    )
    # A mistake of a fixed amount is the likelier one, as degrees are beside a gear ratio of 57.
    simplest = [x for x in ties if len(x.mistake.amounts) == 1] or ties
    return [x.mistake.describe(x.amount) for x in simplest]


def _excerpt(data: Dataset) -> Dataset:
    """Stretches from all over the logs. They go by rows, since the time may be in any unit."""
    stretches = [
        (track, slice(k, min(k + _STRETCH_ROWS, segment.stop)))
        for track in data.tracks
        for segment in track.segments
        for k in range(segment.start, segment.stop, _STRETCH_ROWS)
    ]
    lengths = np.array([rows.stop - rows.start for _, rows in stretches])
    stretches = [x for x, n in zip(stretches, lengths, strict=True) if 4 * n >= lengths.max()]
    count = min(_EXCERPT_ROWS // lengths.max(), _MAX_STRETCHES, len(stretches))
    tracks = []
    for track, rows in (
        stretches[(2 * k + 1) * len(stretches) // (2 * count)] for k in range(count)
    ):
        parts = {name: getattr(track, name)[rows] for name in ("time", "measured", "inputs")}
        tracks.append(dataclasses.replace(track, **parts, segments=(slice(0, len(parts["time"])),)))
    return data._replace(tracks=tracks)


# Undoing the wrong mistake may leave data that cannot be simulated at all.
_unusable = functools.partial(
    contextlib.suppress, ArgumentError, ContactOverflowError, np.linalg.LinAlgError
)


def _screen(
    probe: MisfitProbe,
    data: Dataset,
    mistake: Mistake,
    amounts: Iterable[float],
    thetas: list[np.ndarray],
) -> _Remedy:
    trials = [_Remedy(np.inf, mistake, 1.0, thetas[0])]
    for amount in amounts:
        with _unusable():
            misfits = probe.screen(mistake.undone(data, amount), thetas)
            trials += [_Remedy(x, mistake, amount, t) for x, t in zip(misfits, thetas, strict=True)]
    return min(trials, key=lambda x: x.misfit)


def _refit(probe: MisfitProbe, data: Dataset, trial: _Remedy) -> _Remedy:
    with _unusable():
        misfit, theta = probe.refit(trial.mistake.undone(data, trial.amount), trial.theta)
        return trial._replace(misfit=misfit, theta=theta)
    return trial._replace(misfit=np.inf)


def _refined(probe: MisfitProbe, data: Dataset, trial: _Remedy, before: float) -> _Remedy:
    """After a short fit. While that helps, the amount and the parameters are fitted in turn."""
    trial, grid = _refit(probe, data, trial), np.sort(trial.mistake.amounts)
    if _NEGLIGIBLE < trial.misfit < before / _TIE:  # the parameters may have absorbed a part of it
        nearest = np.abs(grid - trial.amount).argmin()
        others = (grid[k] for k in (nearest - 1, nearest + 1) if 0 <= k < len(grid))
        trials = [trial, *(_refit(probe, data, trial._replace(amount=x)) for x in others)]
        trial = min(trials, key=lambda x: x.misfit)
    for _ in range(3 if len(grid) > 1 else 0):
        if not _NEGLIGIBLE < trial.misfit < before:
            break
        nearest = np.abs(grid - trial.amount).argmin()
        ends = np.r_[2 * grid[0] - grid[1], grid, 2 * grid[-1] - grid[-2]][[nearest, nearest + 2]]
        screen = functools.partial(_screen, probe, data, trial.mistake, thetas=[trial.theta])
        search = {"bounds": ends, "options": {"xatol": np.ptp(ends) / 200}}
        amount = scipy.optimize.minimize_scalar(
            lambda x, f=screen: min(f([x]).misfit, 1e3), **search
        ).x
        previous, before = trial, 0.9 * trial.misfit
        trial = min(
            previous, _refit(probe, data, trial._replace(amount=amount)), key=lambda x: x.misfit
        )
    return trial
