"""A plot of a solver's progress, drawn without a display."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kinegrad import archives
from kinegrad.view.plots import save


def plot_iterations(
    numbers: np.ndarray, columns: Mapping[str, np.ndarray], path: str | os.PathLike[str] | None
) -> Figure:
    """One panel for each column. A logarithmic panel leaves its zeros out."""
    figure = Figure(figsize=(6, 0.6 + 1.8 * len(columns)), layout="constrained")
    panels = figure.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, columns.items(), strict=True):
        axes.plot(numbers, values, ".-", linewidth=1.2)
        if np.any(values > 0) and not np.any(values < 0):
            axes.set_yscale("log", nonpositive="mask")
        axes.set_ylabel(name)
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel("iteration")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    if path is not None:
        save(figure, archives.as_path("path", path))
    return figure
