"""The names and indices of the entries of a model's signals: qpos, qvel, ctrl, torque, sensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kinegrad.dynamics.model.enums import Disable, JointType, Sensor
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.model.topology import span
from kinegrad.dynamics.sensing.selection import QUATERNIONS
from kinegrad.dynamics.system import System
from kinegrad.numerics.jax_shims import is_tracer

TURN = 2 * np.pi
_ELEMENTS = {"ctrl": "actuator", "sensors": "sensor"}


def element_names(s: Structure, kind: str) -> list[str]:
    """The names of the joints, bodies or other elements. An unnamed one goes by its number."""
    return [name or str(k) for k, name in enumerate(s.names[kind])]


def element_ids(s: Structure, signal: str) -> np.ndarray:
    """The joint, actuator or sensor that each entry of a signal belongs to."""
    if signal == "qpos":
        return np.searchsorted(s.jnt_qposadr, np.arange(s.nq), "right") - 1
    if signal == "sensors":
        return np.repeat(np.arange(s.nsensor), s.sensor_dim)
    return np.arange(s.nu) if signal == "ctrl" else np.asarray(s.dof_jntid)


def element_indices(s: Structure, signal: str, name: str | int) -> np.ndarray:
    """The indices in a signal of one joint, actuator or sensor.

    A control may also be named by a joint, if exactly one actuator drives that joint.
    """
    if signal == "ctrl" and name not in s.names["actuator"] and name in s.names["joint"]:
        drivers = np.flatnonzero(s.dof_actuators[s.jnt_dofadr[s.index("joint", name)]])
        if len(drivers) == 1:
            return drivers
    return np.flatnonzero(element_ids(s, signal) == s.index(_ELEMENTS.get(signal, "joint"), name))


def labels(s: Structure, signal: str) -> list[str]:
    """A name for each entry, such as `qpos[elbow]`, `qvel[base,2]` or, for a sensor, `gyro[0]`."""
    names, ids = element_names(s, _ELEMENTS.get(signal, "joint")), element_ids(s, signal)
    sizes, components = np.bincount(ids)[ids], np.arange(len(ids)) - np.searchsorted(ids, ids)
    result = []
    for k, size, component in zip(ids, sizes, components, strict=True):
        if signal == "sensors":
            result.append(f"{names[k]}[{component}]" if size > 1 else names[k])
        else:
            result.append(
                f"{signal}[{names[k]},{component}]" if size > 1 else f"{signal}[{names[k]}]"
            )
    return result


def sensor_quaternions(s: Structure, sensor_ids: Sequence[int]) -> np.ndarray:
    """(n, 4): the indices of the quaternions among the readings of these sensors."""
    starts = np.cumsum([0, *s.sensor_dim[list(sensor_ids)]])[:-1]
    return span(starts[np.isin(s.sensor_type[list(sensor_ids)], QUATERNIONS)], 4)


def hinges(s: Structure) -> np.ndarray:
    return np.flatnonzero(s.jnt_type == JointType.HINGE)


def limited(s: Structure) -> np.ndarray:
    """(njnt,): whether each joint's limit is enforced."""
    return np.asarray(s.jnt_limited & s.enabled(Disable.LIMIT | Disable.CONSTRAINT), bool)


def hinge_jacobian(sys: System, sensor_ids: Sequence[int]) -> Any:
    """(outputs, hinges): the derivative in each hinge's angle of the outputs that measure one.

    The outputs are qpos, qvel and these sensors' readings. The row of an `actuatorpos` holds its
    gear, that of a qpos or `jointpos` holds 1, and all other rows are zero.
    """
    s, joints = sys.structure, hinges(sys.structure)
    starts = s.nq + s.nv + np.cumsum([0, *s.sensor_dim[list(sensor_ids)]])
    direct, actuators = np.zeros((starts[-1], len(joints))), np.zeros((starts[-1], s.nu))
    direct[s.jnt_qposadr[joints], np.arange(len(joints))] = 1
    for k, row in zip(sensor_ids, starts[:-1], strict=True):
        if s.sensor_cutoff[k] > 0:  # a sensor with a cutoff saturates, so it cannot wrap
            continue
        if s.sensor_type[k] == Sensor.JOINTPOS:
            direct[row] = joints == s.sensor_objid[k]
        elif s.sensor_type[k] == Sensor.ACTUATORPOS:
            actuators[row, s.sensor_objid[k]] = 1
    if not actuators.any():
        return direct
    gear = sys.actuator_gear if is_tracer(sys.actuator_gear) else np.asarray(sys.actuator_gear)
    return direct + (actuators * gear[:, 0]) @ s.dof_actuators[s.jnt_dofadr[joints]].T
