"""`read_log`: from a file and the names of its columns to a `Log`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.errors import ArgumentError, FileError, KinegradWarning
from kinegrad.estimators.logs.clocks import MAX_INTERVALS
from kinegrad.estimators.logs.formats import arrays, headers, recordings, spreadsheets, tables
from kinegrad.estimators.logs.formats.headers import Column
from kinegrad.estimators.logs.formats.messages import Pieces, read_messages
from kinegrad.estimators.logs.formats.series import Selection, Series, listed
from kinegrad.estimators.logs.log import Log

Columns = Column | Sequence[Column] | Mapping[str, Column | Sequence[Column]] | None
_ARRAY_READERS = {".npz": arrays.read_npz, ".mat": arrays.read_mat}
_ARRAY_READERS |= dict.fromkeys((".parquet", ".pq"), arrays.read_parquet)


def read_log(
    path: Location,
    *,
    time: Column | Mapping[str, Column] = "time",
    qpos: Columns = None,
    qvel: Columns = None,
    ctrl: Columns = None,
    torque: Columns = None,
    sensors: Columns = None,
    time_unit: str | None = None,
    decimal: str | None = None,
    gap: float | None = None,
    rate: float | None = None,
    sheet: str | None = None,
    gear: Any = None,
    zero: Any = None,
) -> Log:
    """Read a text table, a spreadsheet, NPZ, MAT, Parquet, a ROS bag or MCAP. See `Log` too.

    Each signal is a list of columns in the model's order, or a dictionary from the name of a joint,
    actuator or sensor to its columns. A column is a header, a number from 0, an array such as `q`
    or `q[2]`, or a topic's field such as `/imu/angular_velocity`. If no signal is named, they are
    the columns `qpos0`, `qpos1`, ..., `ctrl0` and so on, or what a bag's `JointState` topic holds.
    time: the column of time, or a dictionary from each signal to its own. Messages have stamps.
    time_unit: such as "ms". By default the header's, as in `time [ms]`, or else seconds. ISO dates
        become seconds from the first row.
    rate [Hz]: of the rows, for a file with no column of time.
    decimal: "." or ",", for a file whose numbers leave it open.
    sheet: of a workbook in which several have these columns.
    gap [s], gear, zero: as for `Log`.

    Units that a header states, such as degrees, rpm or mm, become SI. Others are taken to be SI.
    Raises `FileError`, with the line and the cause, for whatever could mean two things.
    """
    path = archives.as_path("path", path)
    if decimal not in (None, ".", ","):
        raise ArgumentError(f'decimal must be "." or ",", not {decimal!r}.')
    if time_unit is not None and headers.normalized(str(time_unit)) not in headers.SECONDS:
        raise checks.unknown_name("time unit", time_unit, ("s", "ms", "us", "ns", "min", "h"))
    is_recording = recordings.is_recording(path)
    if sum([is_recording, rate is not None, time != "time" or time_unit is not None]) > 1:
        source = (
            "A recording's messages have their own times" if is_recording else "rate sets times"
        )
        raise ArgumentError(f"{source}, so leave out time, time_unit{' and rate' * is_recording}.")
    named = {"qpos": qpos, "qvel": qvel, "sensors": sensors, "ctrl": ctrl, "torque": torque}
    named = {kind: x for kind, x in named.items() if x is not None}
    try:
        path.stat()
        if is_recording:
            signals, notes = read_messages(path, named)
        else:
            rate = rate if rate is None else checks.positive_float("rate", rate)
            clocks = (
                []
                if rate
                else listed("time", [*time.values()] if isinstance(time, Mapping) else [time])
            )
            selection = Selection(list(dict.fromkeys(clocks)), named)
            columns, notes = _read_columns(path, selection, decimal, sheet)
            seconds = {x: _seconds(path, columns[x], time_unit) for x in selection.clocks}
            signals = {
                kind: _timed_in_si(
                    path, kind, x, columns, rate or seconds[_clock(kind, time)], notes
                )
                for kind, x in selection.signals([str(column) for column in columns]).items()
            }
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror}.") from None
    log = Log(**_stacked(path, signals), gap=gap, name=path.name, gear=gear, zero=zero)
    for note in notes:
        log.notes.append(note)
        warnings.warn(f"{log.name}: {note}", KinegradWarning, stacklevel=2)
    return log


def _read_columns(
    path: Path, selection: Selection, decimal: str | None, sheet: str | None
) -> tuple[dict[Column, Series], list[str]]:
    if (suffix := path.suffix.lower()) in spreadsheets.SUFFIXES:
        return spreadsheets.read_spreadsheet(path, selection, decimal, sheet)
    if sheet is not None:
        raise ArgumentError(f"'{path}' is not a spreadsheet, so it has no sheet '{sheet}'.")
    if suffix in _ARRAY_READERS:
        return _ARRAY_READERS[suffix](path, selection), []
    return tables.read_table(path, selection, decimal)


def _clock(kind: str, time: Column | Mapping[str, Column]) -> Column:
    if isinstance(time, Mapping) and kind not in time:
        raise ArgumentError(f"time is a dictionary, so it needs the column of time for {kind} too.")
    return time[kind] if isinstance(time, Mapping) else time


def _seconds(path: Path, series: Series, time_unit: str | None) -> np.ndarray:
    values, header_unit, _ = series
    if values.shape[1] > 1 and len(values) > 1:
        raise FileError(f"'{path}' has {values.shape[1]} columns of time. Name one, as in time[0].")
    if header_unit == "date":
        return values.ravel()
    if not time_unit and header_unit and header_unit not in headers.SECONDS:
        raise FileError(
            f"'{path}' gives its time in the unknown unit '{header_unit}'. Give time_unit=."
        )
    factor = headers.SECONDS[headers.normalized(time_unit or header_unit or "s")]
    if factor != headers.SECONDS.get(header_unit or "", factor):
        raise FileError(
            f"'{path}' gives its time in {header_unit}, but time_unit is '{time_unit}'."
        )
    return np.ravel(values * factor if factor >= 1 else values / round(1 / factor))


def _timed_in_si(
    path: Path,
    kind: str,
    named: Any,
    columns: dict[Column, Series],
    clock: np.ndarray | float,
    notes: list[str],
) -> Any:
    """The `Pieces` of one signal. `clock` is its times [s], or their rate [Hz]."""
    if isinstance(named, Mapping):
        return {k: _timed_in_si(path, kind, x, columns, clock, notes) for k, x in named.items()}
    pieces = []
    for column in listed(kind, named):
        values, unit, _ = columns[column]
        if (factor := headers.to_si(unit)) is None:
            notes.append(f"Column '{column}' has the unknown unit '{unit}', and is taken to be SI.")
        is_timed = isinstance(clock, np.ndarray)
        counts = (
            {len(values), np.size(clock)} if is_timed else {len(x.values) for x in columns.values()}
        )
        if len(counts) > 1:
            raise FileError(
                f"'{path}' has arrays of {sorted(counts)} rows. Give each a row a sample."
            )
        time = np.asarray(clock) if is_timed else np.arange(len(values)) / clock
        pieces.append(Series(values * (factor or 1.0), None, time))
    return pieces


def _stacked(path: Path, signals: dict[str, Pieces]) -> dict[str, Any]:
    """The arguments of a `Log`. Each clock gets rows of its own, which the `Log` merges."""
    groups = [x for y in signals.values() for x in (y.values() if isinstance(y, dict) else [y])]
    clocks: list[np.ndarray] = []

    def clock_of(piece: Series) -> int:
        time = np.asarray(piece.time)
        if not (same := [k for k, x in enumerate(clocks) if np.array_equal(x, time, True)]):
            clocks.append(time)
        return same[0] if same else len(clocks) - 1

    indices = {id(piece): clock_of(piece) for group in groups for piece in group}
    if not clocks:
        raise FileError(f"'{path}' has no arrays called qpos, qpos0 and so on. Name the columns.")
    edges, time = np.cumsum([0, *map(len, clocks)]), np.concatenate(clocks)
    for steps in (np.diff(x[np.isfinite(x)]) for x in clocks if len(clocks) > 1):
        if len(steps) and steps.min() < -MAX_INTERVALS * np.median(np.abs(steps)):
            raise FileError(
                f"'{path}' has signals on separate clocks, and one runs back by {-steps.min():.3g} "
                "s, so they cannot be matched. Split the file where the clock was reset."
            )
    order = np.argsort(time, kind="stable") if len(clocks) > 1 else slice(None)

    def joined(pieces: Pieces) -> Any:
        if isinstance(pieces, dict):
            return {name: joined(x) for name, x in pieces.items()}
        margins = [(edges[k], edges[-1] - edges[k + 1]) for k in (indices[id(x)] for x in pieces)]
        padded = (
            np.pad(x.values, (margin, (0, 0)), constant_values=np.nan)
            for x, margin in zip(pieces, margins, strict=True)
        )
        return np.hstack([*padded])[order]

    return {"time": time[order]} | {kind: joined(x) for kind, x in signals.items()}
