"""The least-squares problem of identification, and the iterate that a solver improves.

The unknowns are the parameters `theta`, which all windows of data share, and the initial state of
each window, which are the rows of `starts`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np

INITIAL_REGULARIZATION = 1e-5


class Status(IntEnum):
    """Why a fit stopped.

    CONVERGED: at a minimum, at which the data fix every parameter.
    UNDETERMINED: at a minimum, but the data leave open what `fit.undetermined` lists.
    MAX_ITERATIONS: the budget ran out.
    STALLED: no step lowers the error, although the gradient says that one should. Through rough
        contact: fits from several starts disagree by more than the noise explains.
    NON_FINITE: the simulation or its derivative diverges.
    POOR_FIT: the fit ended, but the model does not explain the logs. The notes give a likely cause.
    """

    CONVERGED = 0
    UNDETERMINED = 1
    MAX_ITERATIONS = 2
    STALLED = 3
    NON_FINITE = 4
    POOR_FIT = 5

    def __str__(self) -> str:
        return self.name


class Linearizable(Protocol):
    @property
    def logs(self) -> np.ndarray:
        """(windows,): the index of each window's log."""

    def jacobians(self, theta: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
        """(P + nx, samples, channels) for each window, where a start has nx tangent coordinates.

        The caller may overwrite these arrays.
        """


class LeastSquaresProblem(Linearizable, Protocol):
    def residuals(self, theta: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        """(samples, channels) for each window: NaN where unmeasured, infinite where diverged."""

    def retract(self, starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The starts, moved by tangent vectors (windows, nx)."""


@dataclass
class Iterate:
    theta: np.ndarray
    starts: np.ndarray
    residuals: list[np.ndarray]
    regularization: float = INITIAL_REGULARIZATION
    iterations: int = 0
    status: Status = Status.MAX_ITERATIONS
