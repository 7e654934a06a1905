"""Plots over the plant's time of the plan's cost terms, the calls' duration and their health."""

from __future__ import annotations

import collections
import functools
import operator
import time
from enum import IntFlag
from typing import Any

import numpy as np

_SAMPLES = 250  # one for each frame
_RESOLUTION = 1e-6  # of the plot of the terms, as a share of the largest
_SMALLEST, _LARGEST = 1e-6, 1e12  # costs, for the range of that plot
_CROWDED = 10  # terms. With more, the final ones wait for a click on the legend.
_LONG_AGO = 1e3  # [s]: a clock that starts later than this is plotted from its start
_COLOURS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf"
STYLE = (
    ".uplot .u-title {font-size: 12px} .uplot .u-legend {font-size: 10px; line-height: 1.1}"
    ".uplot .u-legend th {padding: 1px 3px; font-weight: 400}"
)


def _series(labels: list[str], colours: list[int] | None = None) -> list[dict[str, Any]]:
    """uPlot shows labels as text."""
    palette = _COLOURS.split()
    return [
        {"label": label, "stroke": palette[k % len(palette)], "points": {"show": False}}
        for label, k in zip(labels, colours or range(len(labels)), strict=True)
    ]


class Charts:
    """health: the class of the flags. dt [s]: the time between knots."""

    def __init__(self, gui: Any, tab: Any, health: type[IntFlag], dt: float) -> None:
        self._gui, self._tab, self._dt = gui, tab, dt
        self._flags = [flag for flag in health if flag]
        self._rows: collections.deque[np.ndarray] = collections.deque(maxlen=_SAMPLES)
        self._names: tuple[str, ...] = ()
        self._terms: Any = None
        self._terms_layout: Any = None
        self._origin, self._is_drawn = 0.0, True
        self._calls = self._add("Longest call [ms]", _series(["call", "one knot"], [0, 7]), 1, 95)
        labels = [str(flag.name).lower().replace("_", " ") for flag in self._flags]
        self._health = self._add("Health", _series(labels), 2, 95, show=False)

    def record(self, clock: float, plan: Any, calls: list[tuple[float, int]]) -> None:
        """calls: the duration [s] and health of each since the last sample. The worst counts."""
        names, costs = (plan.term_names, plan.term_costs) if plan else ((), ())
        now = clock - self._origin
        if names != self._names or not self._rows or now < self._rows[-1][0]:
            self._rows.clear()
            self._names, self._origin = names, clock * (abs(clock) > _LONG_AGO)
        elif now == self._rows[-1][0]:
            return
        durations, healths = zip(*calls, strict=True)
        health = functools.reduce(operator.or_, map(int, healths))
        head = clock - self._origin, 1e3 * max(durations), health
        self._rows.append(np.concatenate([head, costs]))
        self._is_drawn = False

    def draw(self) -> None:
        if self._is_drawn or len(self._rows) < 2:
            return
        table, self._is_drawn = np.nan_to_num(np.array(self._rows).T.copy()), True
        (times, durations, healths), terms = table[:3], table[3:]
        self._calls.data = times, durations, np.full_like(times, 1e3 * self._dt)
        time.sleep(0)  # lets a control loop that waits for the GIL have it
        raised = [healths.astype(int) & flag.value > 0 for flag in self._flags]
        self._health.data = times, *(0.7 * x + len(raised) - k for k, x in enumerate(raised))
        time.sleep(0)
        terms = np.clip(terms, -_LARGEST, _LARGEST)
        largest = max(np.abs(terms).max(initial=0), _SMALLEST)
        is_signed = bool((terms < -_RESOLUTION * largest).any())
        if self._terms_layout != (self._names, is_signed):
            self._add_terms(is_signed)
        if is_signed:
            terms = np.round(terms / (_RESOLUTION * largest)) * (_RESOLUTION * largest)
        else:  # uPlot's own logarithmic axis labels every small number as 0
            terms = np.log10(np.maximum(terms, _RESOLUTION * largest)).round(3)
        self._terms.data = times, *terms

    def _add_terms(self, is_signed: bool) -> None:
        """A final term is dashed, in the colour of the running one."""
        if self._terms is not None:
            self._terms.remove()
        kinds = [name.removeprefix("final ") for name in self._names]
        series = _series(list(self._names), [*map([*dict.fromkeys(kinds)].index, kinds)])
        for line, name, kind in zip(series, self._names, kinds, strict=True):
            final = {"dash": (4.0, 3.0), "show": len(series) <= _CROWDED}
            line |= final if name != kind else {"width": 1.5}
        title = "Cost of the plan, by term" + ("" if is_signed else " (log₁₀)")
        self._terms = self._add(title, series, 0, 160)
        self._terms_layout = self._names, is_signed

    def _add(self, title: str, series: list[Any], order: int, height: int, **y_axis: Any) -> Any:
        hidden = {"show": False}
        ticks = {"font": "10px sans-serif", "gap": 3, "ticks": hidden}
        with self._tab:
            return self._gui.add_uplot(
                (np.array([0.0, 1.0]), *np.ones((len(series), 2))),
                ({"label": "time [s]"}, *series),
                title=title,
                scales={"x": {"time": False}},
                axes=(
                    ticks | {"size": 28},
                    ticks | {"size": 44, "space": 18, "grid": hidden} | y_axis,
                ),
                legend={"live": False},
                height=height,
                padding=(6, 10, 0, 0),
                order=order,
            )
