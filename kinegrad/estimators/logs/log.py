"""`Log`: a recording, with its gaps and other faults found and reported."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.errors import ArgumentError, KinegradWarning
from kinegrad.estimators.logs import clocks, gearing

Signal = np.ndarray | dict[str, np.ndarray]
MEASURED, INPUTS = ("qpos", "qvel", "sensors"), ("ctrl", "torque")
SIGNALS = (*MEASURED, *INPUTS)
_MAX_ROWS_LISTED = 3


class Log:
    """Signals sampled at `time` (N,) [s], which may be uneven.

    qpos (N, nq), qvel (N, nv), sensors (N, all of `sensordata`): what was measured, in MuJoCo's
        layout and frames, and in SI units.
    ctrl (N, nu): `ctrl[k]` acts from `time[k]` until the next sample.
    torque (N, nv) [N m or N]: the measured joint torque, in place of `ctrl` and of the actuators.
    Each may also be a dictionary from the name of a joint, actuator or sensor to its samples. A
    joint that it leaves out is unmeasured, and an input that it leaves out is zero.
    gap [s]: a longer interval splits the log. By default, five times the median interval.
    name: what reports call it.
    gear, zero: for qpos, qvel and torque that were logged at the motors, whose angles are
        `gear @ (qpos - zero)`. `gear` is a ratio, one for each joint, or a matrix with couplings.
        For signals by name, both are dictionaries, as in `{"roll": {"pitch": 32, "roll": 32}}`.

    Signals may be on separate clocks, each with NaN in the others' rows. An input is then held.

    A measurement that is NaN is skipped. A gap, a time that runs backwards, or a row without a
    time or an input splits the log into `segments`, across which nothing is simulated. Of rows
    with one time, the last is kept. `notes` lists all of these, and a warning repeats them.
    """

    qpos: Signal | None
    qvel: Signal | None
    sensors: Signal | None
    ctrl: Signal | None
    torque: Signal | None

    def __init__(
        self,
        time: Any,
        qpos: Any = None,
        qvel: Any = None,
        ctrl: Any = None,
        *,
        torque: Any = None,
        sensors: Any = None,
        gap: float | None = None,
        name: str = "log",
        gear: Any = None,
        zero: Any = None,
    ) -> None:
        time = _floats("time", time)
        if time.ndim == 2 and 1 in time.shape:
            time = time.ravel()
        if time.ndim != 1 or np.isfinite(time).sum() < 2:
            raise ArgumentError(f"{name}: time must list at least two samples, in seconds.")
        arguments = {"qpos": qpos, "qvel": qvel, "sensors": sensors, "ctrl": ctrl, "torque": torque}
        signals = {k: _signal(k, x, len(time)) for k, x in arguments.items() if x is not None}
        if not signals.keys() & MEASURED:
            raise ArgumentError(f"{name} has no measurement. Give qpos, qvel or sensors.")
        if ctrl is not None and torque is not None:
            raise ArgumentError(f"{name} has both ctrl and torque. Give the one that drives it.")
        gap = gap if gap is None else checks.positive_float("gap", gap)

        parts = [(kind, x) for kind, signal in signals.items() for x in _arrays_of(signal)]
        if interleaved := any(clocks.are_separate(x) for _, x in parts):
            kinds = np.array([kind for kind, x in parts for _ in x.T])
            time, table, gap = clocks.merge(time, np.hstack([x for _, x in parts]), kinds, gap)
            signals = _refilled(signals, table)
        if gear is not None or zero is not None:
            signals = gearing.to_joint_side(signals, gear, zero)

        self.name, self.notes = str(name), list[str]()
        rows, self.segments = self._split_into_segments(time, signals, gap, interleaved)
        if not len(rows):
            raise ArgumentError(f"{name} has no row with both a time and all its inputs.")
        self.time = time[rows]
        for kind in SIGNALS:
            x = signals.get(kind)
            x = {k: v[rows] for k, v in x.items()} if isinstance(x, dict) else x
            setattr(self, kind, x[rows] if isinstance(x, np.ndarray) else x)
        if self.notes:
            warnings.warn(f"{name}: {' '.join(self.notes)}", KinegradWarning, stacklevel=2)

    def __len__(self) -> int:
        return len(self.time)

    def __repr__(self) -> str:
        held = ", ".join(kind for kind in SIGNALS if getattr(self, kind) is not None)
        return f"Log({self.name!r}: {len(self)} samples of {held}; segments={len(self.segments)})"

    def _split_into_segments(
        self, time: np.ndarray, signals: dict[str, Signal], gap: float | None, interleaved: bool
    ) -> tuple[np.ndarray, tuple[slice, ...]]:
        """The rows to keep, and the segments, which are runs of those rows without a break."""

        def report(rows: np.ndarray, problem: str) -> None:
            locations = [f"row {k} ({time[k]:.10g} s)" for k in rows[:_MAX_ROWS_LISTED]]
            more = (
                f" and {len(rows) - _MAX_ROWS_LISTED} more" if len(rows) > _MAX_ROWS_LISTED else ""
            )
            if locations:
                self.notes.append(f"At {', '.join(locations)}{more}, {problem}.")

        def has_nan(kinds: tuple[str, ...]) -> np.ndarray:
            parts = (x for kind in kinds if kind in signals for x in _arrays_of(signals[kind]))
            return np.asarray(sum((np.isnan(x).any(1) for x in parts), np.zeros(len(time))) > 0)

        unusable = np.isnan(time) | has_nan(INPUTS)
        report(np.flatnonzero(unusable), "a time or an input is missing: the log is split there")
        retained = np.flatnonzero(~unusable)
        repeats = np.diff(time[retained], append=np.inf) == 0
        report(retained[repeats], "the time repeats: the last such row is kept")
        if repeats.sum() > len(retained) / 2 and len(np.unique(time[retained])) < len(retained) / 3:
            raise ArgumentError(
                f"{self.name}: most rows repeat the time of the row before, so the clock is too "
                "coarse. Save the time with more digits."
            )
        retained = retained[~repeats]
        if not interleaved:
            report(retained[has_nan(MEASURED)[retained]], "a measurement is missing: it is skipped")

        steps = np.diff(time[retained])
        median_step = np.median(steps[steps > 0]) if np.any(steps > 0) else np.inf
        report(retained[1:][steps <= 0], "the time runs backwards: the log is split there")
        dropped = np.diff(np.cumsum(unusable)[retained]) > 0
        is_gap = (steps > (gap or clocks.MAX_INTERVALS * median_step)) & ~dropped
        report(retained[1:][is_gap], "the samples resume after a gap: the log is split there")
        edges = [0, *(np.flatnonzero((steps <= 0) | is_gap | dropped) + 1).tolist(), len(retained)]
        return retained, tuple(map(slice, edges[:-1], edges[1:]))


def _arrays_of(signal: Signal) -> list[np.ndarray]:
    return list(signal.values()) if isinstance(signal, dict) else [signal]


def _refilled(signals: dict[str, Signal], table: np.ndarray) -> dict[str, Signal]:
    """The same signals, with the columns of `table` in turn as their samples."""
    widths = [x.shape[1] for signal in signals.values() for x in _arrays_of(signal)]
    parts = iter(np.hsplit(table, np.cumsum(widths)))
    return {
        kind: {name: next(parts) for name in x} if isinstance(x, dict) else next(parts)
        for kind, x in signals.items()
    }


def _floats(name: str, value: Any) -> np.ndarray:
    """A copy in float64, with NaN for every value that is not finite."""
    array = np.array(checks.as_array(name, value), float)
    array[~np.isfinite(array)] = np.nan
    return array


def _signal(name: str, value: Any, count: int) -> Any:
    if isinstance(value, Mapping):
        return {key: _samples(f"{name}[{key!r}]", x, count) for key, x in value.items()}
    return _samples(name, value, count)


def _samples(name: str, value: Any, count: int) -> np.ndarray:
    array = _floats(name, value)
    if array.ndim not in (1, 2) or len(array) != count:
        hint = ""
        if array.ndim == 2 and array.shape[1] == count:
            hint = " Transpose it."
        elif array.ndim and len(array) == count - 1:
            hint = " An input's last row is never applied, so repeat the one before."
        raise ArgumentError(
            f"{name} has shape {array.shape}, but needs a row for each of the {count} times.{hint}"
        )
    return array[:, None] if array.ndim == 1 else array
