"""Matches logs to a model: which of its coordinates each column measures or drives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kinegrad import checks
from kinegrad.dynamics.model.enums import JointType
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.model.topology import span
from kinegrad.dynamics.sensing.selection import SensorIds, select_sensors
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators import signals
from kinegrad.estimators.logs import glitches
from kinegrad.estimators.logs.log import Log, Signal
from kinegrad.estimators.logs.unwrapping import unwrap

_MAX_TIMES_LISTED = 3


@dataclass(frozen=True, eq=False)
class Track:
    """One log, with its signals in the layout of the dataset."""

    name: str
    time: np.ndarray
    measured: np.ndarray  # (N, channels), with NaN where nothing was measured
    inputs: np.ndarray  # (N, nu) controls, or (N, nv) torques
    segments: tuple[slice, ...]


class Dataset(NamedTuple):
    """Logs that are matched to a model.

    The model's *outputs* are qpos, qvel and the chosen sensors' readings. A *channel* is an output
    that at least one log measures.
    """

    tracks: list[Track]
    by_torque: bool  # whether the inputs are joint torques, and not controls
    sensors: SensorIds
    outputs: np.ndarray  # the index of each channel among the outputs
    names: list[str]  # of the channels
    quaternions: np.ndarray  # (n, 4): the channels of each quaternion
    notes: list[str]


def as_logs(logs: Any) -> list[Log]:
    logs = [logs] if isinstance(logs, Log) else logs
    if not isinstance(logs, Sequence) or isinstance(logs, str) or not logs:
        raise ArgumentError("logs must be a list of at least one Log. Use sysid.read_log(path).")
    for log in logs:
        checks.check_type("Each log", log, Log, "sysid.read_log(...) or sysid.Log(...)")
    return list(logs)


def bind(sys: System, log_or_logs: Any) -> Dataset:
    """Put the logs in the model's layout, without wrapped angles or glitches."""
    s, logs = sys.structure, as_logs(log_or_logs)
    by_torque = any(log.torque is not None for log in logs)
    if by_torque and any(log.ctrl is not None for log in logs):
        raise ArgumentError("Some logs have ctrl and others torque. Give all of them the same one.")
    sensor_ids = select_sensors(s, sorted({k for log in logs for k in _sensors_in(s, log)}))
    addresses = span(np.cumsum([0, *s.sensor_dim]), 1)[:-1, 0]
    readings = [
        k for sensor in sensor_ids for k in addresses[sensor] + np.arange(s.sensor_dim[sensor])
    ]
    names = [*signals.labels(s, "qpos"), *signals.labels(s, "qvel")]
    names += [signals.labels(s, "sensors")[k] for k in readings]
    quaternions = [s.topology.quat_qpos, s.nq + s.nv + signals.sensor_quaternions(s, sensor_ids)]

    tables, notes = [], [f"{log.name}: {note}" for log in logs for note in log.notes]
    inputs = [_in_model_layout(s, log, "torque" if by_torque else "ctrl", 0.0) for log in logs]
    for log, log_inputs in zip(logs, inputs, strict=True):
        qpos, qvel, sensordata = (
            _in_model_layout(s, log, kind, np.nan) for kind in ("qpos", "qvel", "sensors")
        )
        tables.append(table := np.hstack([qpos, qvel, sensordata[:, readings]]))
        if wrapped := unwrap(
            sys, log, table, signals.hinge_jacobian(sys, sensor_ids), log_inputs, by_torque
        ):
            listed = ", ".join(names[k] for k in wrapped)
            notes.append(f"{log.name}: {listed} wrapped by whole turns, which were undone.")
        for quat in np.vstack(quaternions):
            norm = np.linalg.norm(table[:, quat], axis=1, keepdims=True)
            table[:, quat] /= np.where(norm > 0, norm, np.nan)
        found = _remove_glitches(log, table, np.vstack(quaternions))
        notes += _glitch_notes(log, found, names)
        if by_torque:
            found = _mend_torques(log, log_inputs)
            notes += _glitch_notes(log, found, signals.labels(s, "torque"))
    outputs = np.flatnonzero(np.any([np.isfinite(table).any(0) for table in tables], 0))
    if not len(outputs):
        raise ArgumentError("Every measurement in these logs is missing.")
    tracks = [
        Track(log.name, log.time, table[:, outputs], log_inputs, log.segments)
        for log, table, log_inputs in zip(logs, tables, inputs, strict=True)
    ]
    quat_channels = np.vstack(quaternions)
    quat_channels = np.searchsorted(outputs, quat_channels[np.isin(quat_channels[:, 0], outputs)])
    return Dataset(
        tracks, by_torque, sensor_ids, outputs, [names[k] for k in outputs], quat_channels, notes
    )


def _remove_glitches(log: Log, table: np.ndarray, quaternions: np.ndarray) -> np.ndarray:
    """Replace them with NaN in place, and return where they were."""
    found = np.zeros(table.shape, bool)
    for rows in log.segments:
        for column in np.setdiff1d(np.arange(table.shape[1]), quaternions):
            found[rows, column] = glitches.in_measurement(log.time[rows], table[rows, column])
        for quat in quaternions:
            found[rows, quat] = glitches.in_quaternion(log.time[rows], table[rows, quat])[:, None]
    table[found] = np.nan
    return found


def _mend_torques(log: Log, torques: np.ndarray) -> np.ndarray:
    """Interpolate over glitches in place, and return where they were."""
    found = np.zeros(torques.shape, bool)
    for rows in log.segments:
        for x, bad in zip(torques[rows].T, found[rows].T, strict=True):
            bad[:], time = glitches.in_torque(x), log.time[rows]
            x[bad] = np.interp(time[bad], time[~bad], x[~bad])
    return found


def _glitch_notes(log: Log, found: np.ndarray, names: Sequence[str]) -> list[str]:
    if not len(rows := np.flatnonzero(found.any(1))):
        return []
    times = ", ".join(f"{x:.10g} s" for x in log.time[rows[:_MAX_TIMES_LISTED]])
    more = f" and {len(rows) - _MAX_TIMES_LISTED} more times" * (len(rows) > _MAX_TIMES_LISTED)
    channels = ", ".join(names[k] for k in np.flatnonzero(found.any(0)).tolist())
    return [f"{log.name}: A glitch in {channels} was set aside at {times}{more}."]


def _sensors_in(s: Structure, log: Log) -> list[int]:
    if isinstance(log.sensors, dict):
        return [s.index("sensor", name) for name in log.sensors]
    return [] if log.sensors is None else list(range(s.nsensor))


def _in_model_layout(s: Structure, log: Log, kind: str, fill_value: float) -> np.ndarray:
    """One signal, with a column for each of the model's entries."""
    signal: Signal | None = getattr(log, kind)
    width = len(signals.labels(s, kind))
    table = np.full((len(log), width), fill_value)
    parts: list[tuple[str, Any, np.ndarray]] = []
    if isinstance(signal, dict):
        parts = [
            (f"{kind}[{k!r}]", signals.element_indices(s, kind, k), x) for k, x in signal.items()
        ]
    elif signal is not None:
        driven = np.flatnonzero(s.jnt_type[s.dof_jntid] != JointType.FREE)
        without_base = kind == "torque" and signal.shape[1] == len(driven)
        parts = [(kind, driven if without_base else np.arange(width), signal)]
    for name, indices, values in parts:
        if values.shape[1] != len(indices):
            raise ArgumentError(
                f"{log.name}: {name} has {values.shape[1]} columns, but the model needs "
                f"{len(indices)}. For only some elements, give a dictionary by name."
            )
        table[:, indices] = values
    return table
