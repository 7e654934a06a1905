"""Saving a plot, and the plot of closed-loop motions. Both work without a display."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from kinegrad import archives
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError

_LONGEST_LEGEND = 10  # entries. A panel with more lines has no legend.


def check_destination(path: Path) -> None:
    """Raise now, before any long work, if a plot could not be saved here."""
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ArgumentError(f"Cannot save a plot as '{path}'. End its name in .png, .svg or .pdf.")
    archives.check_destination(path, f"plot{path.suffix}")


def save(figure: Figure, path: Path) -> None:
    check_destination(path)
    with archives.atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def _position_labels(sys: System) -> list[str]:
    labels = []
    for joint, width in enumerate(np.diff([*sys.jnt_qposadr, sys.nq])):
        name = sys.names("joint")[joint] or f"joint {joint}"
        labels += [name] if width == 1 else [f"{name}[{k}]" for k in range(width)]
    return labels


def _draw(axes: Any, time: Any, values: Any, labels: list[str], **style: Any) -> None:
    lines = axes.plot(time, values, linewidth=1.2, **style)
    axes.grid(alpha=0.3)
    if 0 < len(labels) <= _LONGEST_LEGEND:
        legend = axes.legend(lines, labels, fontsize="x-small", loc="upper right")
        for text in legend.get_texts():
            text.set_parse_math(False)  # names come from the model


def save_motions(
    path: Path,
    motions: Mapping[str, tuple[System, State, Any]],
    label: str = "distance to go [m or rad]",
) -> None:
    """One column for each title: a system's trajectory, and its distance from the target."""
    figure = Figure(figsize=(5.5 * len(motions), 7), layout="constrained")
    grid = figure.subplots(3, len(motions), sharex="col", squeeze=False)
    for (top, middle, bottom), (title, (sys, states, distance)) in zip(
        grid.T, motions.items(), strict=True
    ):
        time = np.asarray(states.time)
        actuators = [name or f"actuator {k}" for k, name in enumerate(sys.names("actuator"))]
        _draw(top, time, distance, [])
        _draw(middle, time, states.qpos, _position_labels(sys))
        _draw(bottom, time[:-1], states.ctrl[1:], actuators, drawstyle="steps-post")
        top.set_title(title, parse_math=False)
        top.set_ylabel(label)
        middle.set_ylabel("position [m or rad]")
        bottom.set(ylabel="control", xlabel="time [s]")
    save(figure, path)
