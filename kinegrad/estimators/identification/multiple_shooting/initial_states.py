"""The initial state of each window: its first guess, and how a solver's step moves it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kinegrad.dynamics.model.enums import DynType, Sensor
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.system import System
from kinegrad.estimators.identification.multiple_shooting.windows import LogWindow
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.pseudo_inertia import quaternion_tangent_basis

_FIT_SAMPLES = 9  # at the start of a window, to which a parabola is fitted


def start_basis(s: Structure, starts: np.ndarray) -> np.ndarray:
    """(windows, nq + nv + na, 2 nv + na): how a start moves along each tangent coordinate."""
    t, others = s.topology, np.arange(s.nv + s.na)
    basis = np.zeros((len(starts), s.nq + len(others), s.nv + len(others)))
    basis[:, t.flat_qpos, t.flat_dof] = basis[:, s.nq + others, s.nv + others] = 1
    basis[:, t.quat_qpos[:, :, None], t.quat_dof[:, None]] = quaternion_tangent_basis(
        starts[:, t.quat_qpos]
    )
    return basis


def retract(s: Structure, starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The states, moved by tangent vectors `steps`, with their quaternions normalised."""
    starts = starts + np.einsum("wij,wj->wi", start_basis(s, starts), steps)
    quats = starts[:, s.topology.quat_qpos]
    starts[:, s.topology.quat_qpos] = quats / np.linalg.norm(quats, axis=-1, keepdims=True)
    return np.asarray(starts)


def measured_coordinates(s: Structure, data: Dataset) -> np.ndarray:
    """The entry of qpos and qvel that each channel measures directly, or -1."""
    direct = list(range(s.nq + s.nv))
    for k in data.sensors:
        kind, size, first = s.sensor_type[k], s.sensor_dim[k], None
        if kind in (Sensor.JOINTPOS, Sensor.BALLQUAT):
            first = s.jnt_qposadr[s.sensor_objid[k]]
        elif kind in (Sensor.JOINTVEL, Sensor.BALLANGVEL):
            first = s.nq + s.jnt_dofadr[s.sensor_objid[k]]
        direct += [-1] * size if first is None else range(first, first + size)
    return np.take(direct, data.outputs)


def guess_starts(sys: System, data: Dataset, windows: Sequence[LogWindow]) -> np.ndarray:
    """(windows, nq + nv + na): a guess of each window's initial state.

    What is unmeasured starts at the first keyframe, or at qpos0.
    """
    s = sys.structure
    t = sys.structure.topology
    coordinates = measured_coordinates(sys.structure, data)
    default = np.r_[s.key_qpos[0] if s.nkey else sys.qpos0, np.full(s.nv, np.nan), np.zeros(s.na)]
    starts, stateful = np.tile(default, (len(windows), 1)), actuators.stateful(s)
    for start, window in zip(starts, windows, strict=True):
        time, measured, rates = window.time - window.time[0], window.measured.copy(), 0 * default
        for quat in data.quaternions:
            first = measured[np.isfinite(measured[:, quat[0]]).argmax(), quat]
            measured[:, quat] *= np.sign(measured[:, quat] @ first)[:, None]
        for channel in np.flatnonzero(coordinates >= 0):
            known = np.flatnonzero(np.isfinite(measured[:, channel]))[:_FIT_SAMPLES]
            if len(known):
                degree = min(len(known) - 1, 2 if known[0] < 3 else 1)
                powers = np.vander(time[known], degree + 1, increasing=True)
                coefficients = np.r_[np.linalg.lstsq(powers, measured[known, channel])[0], 0.0]
                start[coordinates[channel]], rates[coordinates[channel]] = coefficients[:2]
        qvel = start[s.nq :][: s.nv]
        derived = np.zeros(s.nv)
        derived[t.flat_dof] = rates[t.flat_qpos]
        basis = quaternion_tangent_basis(start[t.quat_qpos])
        derived[t.quat_dof] = 4 * np.einsum("kij,ki->kj", basis, rates[t.quat_qpos])
        qvel[:] = np.where(np.isnan(qvel), derived, qvel)
        if not data.by_torque:
            filtered = s.actuator_dyntype[stateful] != DynType.INTEGRATOR
            act, inputs = start[s.nq + s.nv :], window.track.inputs[window.rows.start]
            act[: len(stateful)] = filtered * inputs[stateful]
            for k in np.flatnonzero(s.actuator_delayed).tolist():
                first, stop, count = s.delay_lines["actuator", k]
                act[first:stop] = window.inputs(s.timestep * np.arange(-count, 1))[0][::-1, k]
    return retract(s, starts, np.zeros((len(starts), 2 * s.nv + s.na)))
