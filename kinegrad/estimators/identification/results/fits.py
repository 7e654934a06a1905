"""`Fit`: the result of identification."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.dynamics.system import System
from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.identification.arms import base_parameters
from kinegrad.estimators.identification.arms.base_parameters import BaseParameter
from kinegrad.estimators.identification.arms.inverse_dynamics import is_arm
from kinegrad.estimators.identification.diagnosis.verdict import Diagnosis
from kinegrad.estimators.identification.least_squares.covariance import Sandwich, Uncertainty
from kinegrad.estimators.identification.least_squares.problem import Iterate, Status
from kinegrad.estimators.identification.results import validation
from kinegrad.estimators.identification.results.tables import ParameterRow, ParameterTable
from kinegrad.estimators.identification.results.validation import Validation
from kinegrad.estimators.logs.log import Log
from kinegrad.estimators.logs.tracks import Dataset, bind
from kinegrad.estimators.parameter_space import ParameterSpace

_MAX_REPORTED_WINDOWS = 512  # of the fitted logs, which a report predicts
_MAX_TERMS = 6  # that the description of a direction lists


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """From `fit` or `regress`.

    sys: the system with the fitted fields. Biases and a delay are only in `values`.
    values, std, initial: by name, such as `dof_damping[elbow]`. `values["dof_damping"]` gives them
        together. A standard error is infinite where the data and the priors do not fix the value.
    correlation (P, P): in the order of `values`, and NaN where a standard error is infinite.
    undetermined: directions, as a change for each name, along which the predictions do not change
        at all, or so little that the error exceeds the values themselves. Priors do not count.
    status: a `Status`. iterations: over all lengths of window.
    rms: the residual of each channel, in its own unit. notes: what was mended or needs a look.
    """

    sys: System
    values: Estimates
    std: Estimates
    initial: Estimates
    correlation: np.ndarray
    undetermined: list[dict[str, float]]
    status: Status
    iterations: int
    rms: Estimates
    notes: list[str]
    _made_from: tuple[ParameterSpace, np.ndarray, Dataset] = field(kw_only=True)
    _sandwich: Sandwich | None = field(kw_only=True)

    @functools.cached_property
    def base(self) -> dict[str, BaseParameter]:
        """An arm's base parameters, such as `Izz[link1]`, or none if no inertia was fitted.

        Each has a `value`, a `std`, an `initial` value, its `terms` and their `formula`.
        """
        space, theta, _ = self._made_from
        if self._sandwich is None or not len(space.inertia_indices) or not is_arm(space.sys):
            return {}
        return base_parameters.estimate(space, theta, self._sandwich)

    def __repr__(self) -> str:
        counts = f"{len(self.values)} parameters, {len(self.undetermined)} directions undetermined"
        return f"Fit({self.status.name} after {self.iterations} iterations: {counts})"

    def __str__(self) -> str:
        table = self._table()
        width = max(len(row.name) for row in table.rows)
        lines = [repr(self), f"{'':{width}}  {'initial':>11}  {'fitted':>11}  {'std':>8}"]
        for name, initial, value, std, formula in table.rows:
            figures = f"{initial:11.5g}  {value:11.5g}  {std:8.2g}"
            lines.append(f"{name:{width}}  {figures}{f'  = {formula}' if formula else ''}")
        lines += [f"Undetermined: {direction}" for direction in table.undetermined]
        return "\n".join([*lines, *table.remarks, *self.notes])

    def _table(self) -> ParameterTable:
        """Base parameters take the place of an arm's values, unless the data fix each of those."""
        rows = [ParameterRow(k, self.initial[k], x, self.std[k]) for k, x in self.values.items()]
        is_open = [np.isinf(row.std) for row in rows]
        if (
            not any(is_open)
            or not self.base
            or any(np.isinf(x.std) for x in self.base.values() if len(x.terms) > 1)
        ):
            return ParameterTable(rows, [*map(describe, self.undetermined)], [])
        masses = [f"{x.name} {x.value:.3g}" for x in rows if x.name.startswith("body_mass[")]
        remark = (
            "These are base parameters: the combinations that a motion can reveal, with inertias "
            "about each body's origin. The rest of each inertia stays near the model's, which "
            f"gives {', '.join(masses)}."
        )
        rows = [
            ParameterRow(name, x.initial, x.value, x.std, x.formula * (len(x.terms) > 1))
            for name, x in self.base.items()
        ]
        return ParameterTable(rows, [], [remark])

    def validate(self, logs: Log | Sequence[Log], horizon: float = 0.5) -> Validation:
        """Predict other logs in open loop, over consecutive windows of `horizon` [s].

        Each start is estimated from the first eighth of its window, and only the rest is scored.
        """
        space, theta, _ = self._made_from
        data = bind(space.sys, logs)
        return validation.validate(space, theta, data, checks.positive_float("horizon", horizon))

    def save_model(self, path: Location) -> Path:
        """Write MJCF in which MuJoCo moves as `sys` does. A comment holds biases and the delay."""
        from kinegrad.dynamics.io import saving  # imports MuJoCo

        space = self._made_from[0]
        log_parameters = (e.name for e in space.entries if e.is_log_parameter)
        lines = [f"Not applied here: {name} = {self.values[name]:.9g}" for name in log_parameters]
        comment = "\n".join(["Identified with kinegrad.", *lines])
        return saving.save(self.sys, archives.as_path("path", path), comment)

    def report(self, path: Location, logs: Log | Sequence[Log] | Validation | None = None) -> Path:
        """Write one HTML page that needs no other file.

        logs: held-out ones, or their `Validation`, to plot. By default, those that were fitted.
        """
        from kinegrad.estimators.identification.results import (
            reports,  # matplotlib is slow to import
        )

        archives.check_destination(path := archives.as_path("path", path), "fit.html")
        space, theta, data = self._made_from
        if logs is None:
            validated = validation.validate(space, theta, data, 0.5, _MAX_REPORTED_WINDOWS)
        else:
            validated = logs if isinstance(logs, Validation) else self.validate(logs)
        torques = validation.first_torques(space, theta, validated._data)
        reports.save(path, self, self._table(), validated, torques, held_out=logs is not None)
        return path


def describe(direction: dict[str, float]) -> str:
    if len(direction) == 1:
        return next(iter(direction))
    terms = [f"{x:+.3g} {name}" for name, x in direction.items()]
    more = [f"and {len(terms) - _MAX_TERMS} more"] if len(terms) > _MAX_TERMS else []
    return " ".join(terms[:_MAX_TERMS] + more)


def conclude(
    space: ParameterSpace,
    data: Dataset,
    iterate: Iterate,
    errors: Uncertainty,
    verdict: Diagnosis,
    rms: Estimates,
) -> Callable[[System], Fit]:
    """Return a function that makes the `Fit` from the user's system.

    Call this in float64, and the function that it returns in the user's precision.
    """
    status, notes = iterate.status, [*data.notes]
    if errors.contested:
        status = Status.STALLED
        notes.append("Fits from several starts disagree, which std includes. Log more motions.")
    if status == Status.CONVERGED and len(errors.undetermined):
        status = Status.UNDETERMINED
    if verdict.is_poor:
        status, notes = Status.POOR_FIT, verdict.notes + notes
    if errors.free_scale:
        notes.append(
            "The overall scale of mass is undetermined: it is the first direction. Fix one mass, "
            "or log a force."
        )
    if (at_bound := (iterate.theta <= space.low) | (iterate.theta >= space.high)).any():
        notes.append(
            f"At a bound, which std ignores: {', '.join(np.array(space.names)[at_bound])}."
        )
    notes += [] if verdict.is_poor else verdict.notes
    results = {
        "values": space.by_name(space.reported(iterate.theta), fill_from_model=True),
        "std": space.by_name(errors.std, fill_from_model=False),
        "initial": space.by_name(space.reported(space.initial), fill_from_model=True),
        "rms": rms,
    }
    directions = [
        {name: float(x) for name, x in zip(space.names, row, strict=True) if x}
        for row in errors.undetermined
    ]
    return lambda sys: Fit(
        sys=sys.replace(**space.fields(iterate.theta)),
        correlation=errors.correlation,
        undetermined=directions,
        status=status,
        iterations=iterate.iterations,
        notes=notes,
        _made_from=(space, iterate.theta, data),
        _sandwich=errors.sandwich,
        **results,
    )
