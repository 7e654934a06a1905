"""The HTML page that `Fit.report` writes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from matplotlib.figure import Figure

from kinegrad.estimators.estimates import Estimates
from kinegrad.estimators.identification.arms.filtered_torques import CUTOFF, Torques
from kinegrad.estimators.identification.least_squares.problem import Status
from kinegrad.estimators.identification.results.tables import ParameterTable
from kinegrad.estimators.identification.results.validation import Validation
from kinegrad.view.pages import Page

_MAX_WINDOWS, _MAX_CHANNELS, _MAX_POINTS, _MAX_LABELS = 20, 24, 250, 50  # in a plot


class ReportedFit(Protocol):
    """What the page reads of a `Fit`."""

    @property
    def values(self) -> Estimates: ...
    @property
    def correlation(self) -> np.ndarray: ...
    @property
    def status(self) -> Status: ...
    @property
    def iterations(self) -> int: ...
    @property
    def notes(self) -> list[str]: ...


def save(
    path: Path,
    fit: ReportedFit,
    table: ParameterTable,
    validation: Validation,
    torques: dict[str, Torques],
    held_out: bool,
) -> None:
    page = Page("Identification report")
    outcome = fit.status.name.lower().replace("_", " ")
    page.text(f"{len(fit.values)} parameters, {fit.iterations} iterations. Status: {outcome}.")
    page.items(fit.notes)

    page.heading("Prediction of held-out logs" if held_out else "Prediction of the fitted logs")
    page.text(
        f"In open loop, over windows of {validation.horizon:g} s. Errors are RMS, in SI units."
    )
    errors = [
        (k, f"{validation.initial_rms[k]:.3g}", f"{x:.3g}") for k, x in validation.rms.items()
    ]
    page.table(("Channel", "Initial model", "Fitted model"), errors)
    page.figure(_predictions(validation), "Measured and predicted signals")
    if torques:
        page.heading("Torques")
        page.text(
            f"What was applied, and what the fitted model needs for the logged motion out of "
            f"contact. Both are filtered at up to {CUTOFF:g} Hz."
        )
        page.figure(_torques(torques), "Applied and needed torques, and their residuals")

    page.heading("Parameters")
    for remark in table.remarks:
        page.text(remark)
    rows = [
        (formula or name, f"{initial:.5g}", f"{x:.5g}", f"{std:.2g}".replace("inf", "undetermined"))
        for name, initial, x, std, formula in table.rows
    ]
    page.table(("Name", "Initial", "Fitted", "Standard error"), rows)
    if table.undetermined:
        page.heading("What the data cannot fix")
        page.text("The predictions stay the same when the values change in these proportions.")
        page.items(table.undetermined)
    if np.isfinite(np.diag(fit.correlation)).sum() > 1:
        page.heading("Correlations")
        page.figure(_correlations(fit), "Correlations between the parameters")
    page.save(path)


def _predictions(validation: Validation) -> Figure:
    names, first = list(validation.rms)[:_MAX_CHANNELS], validation.predictions[0].log
    shown = [p for p in validation.predictions if p.log == first][:_MAX_WINDOWS]
    figure = Figure(figsize=(10, 0.8 + 1.5 * len(names)), layout="constrained")
    grid = figure.subplots(len(names), 2, sharex=True, squeeze=False)
    for c, (name, (left, right)) in enumerate(zip(names, grid, strict=True)):
        for p in shown:
            rows = slice(None, None, 1 + len(p.time) // _MAX_POINTS)
            time, measured = p.time[rows] - shown[0].time[0], p.measured[rows, c]
            lines = left.plot(time, measured, color="black", linewidth=1.8)
            for x, colour in ((p.initial, "tab:orange"), (p.fitted, "tab:blue")):
                x = np.where(np.isfinite(x[rows, c]), x[rows, c], np.nan)
                lines += left.plot(time, x, color=colour, linewidth=0.9)
            right.plot(time, x - measured, color="tab:blue", linewidth=0.9)
        _fit_axis_to(left, np.concatenate([p.measured[:, c] for p in shown]))
        left.set_ylabel(name, parse_math=False, fontsize="small")
        right.grid(alpha=0.3)
    legend = "measured", "initial", "fitted"
    _label(figure, grid, first, "error of the fitted model", lines, legend)
    return figure


def _torques(torques: dict[str, Torques]) -> Figure:
    shown = list(torques.items())[:_MAX_CHANNELS]
    figure = Figure(figsize=(10, 0.8 + 1.5 * len(shown)), layout="constrained")
    grid = figure.subplots(len(shown), 2, sharex=True, squeeze=False)
    for (name, x), (left, right) in zip(shown, grid, strict=True):
        time = x.time - x.time[0]
        lines = left.plot(time, x.applied, color="black", linewidth=1.8)
        lines += left.plot(time, x.needed, color="tab:blue", linewidth=0.9)
        right.plot(time, x.needed - x.applied, color="tab:blue", linewidth=0.9)
        left.set_ylabel(name, parse_math=False, fontsize="small")
    for axes in grid.flat:
        axes.grid(alpha=0.3)
    _label(figure, grid, shown[0][1].log, "residual", lines, ("applied", "needed"))
    return figure


def _label(figure: Figure, grid: Any, log: str, errors: str, lines: Any, legend: Any) -> None:
    grid[0, 0].set_title(log, parse_math=False)
    grid[0, 1].set_title(errors)
    for axes in grid[-1]:
        axes.set_xlabel("time [s]")
    figure.legend(lines, legend, loc="outside upper center", ncols=len(legend))


def _fit_axis_to(axes: Any, measured: np.ndarray) -> None:
    """Scale the axis to the measurements, so that a poor initial model does not flatten them."""
    axes.grid(alpha=0.3)
    if len(known := measured[np.isfinite(measured)]) and (spread := np.ptp(known)):
        axes.set_ylim(known.min() - spread / 3, known.max() + spread / 3)


def _correlations(fit: ReportedFit) -> Figure:
    determined = np.flatnonzero(np.isfinite(np.diag(fit.correlation)))
    side = min(3.5 + 0.15 * len(determined), 10)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(fit.correlation[np.ix_(determined, determined)], "RdBu_r", vmin=-1, vmax=1)
    )
    if len(determined) <= _MAX_LABELS:
        labels = np.array(list(fit.values))[determined]
        axes.set_xticks(range(len(determined)), labels, rotation=90, fontsize=8, parse_math=False)
        axes.set_yticks(range(len(determined)), labels, fontsize=8, parse_math=False)
    return figure
