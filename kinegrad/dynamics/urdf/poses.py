"""Homogeneous transforms, (4, 4), in NumPy."""

from __future__ import annotations

from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from kinegrad.dynamics.urdf.document import numbers

_ROUNDING = 1e-15


def translation(offset: np.ndarray) -> np.ndarray:
    pose = np.eye(4)
    pose[:3, 3] = offset
    return pose


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    """axis: (3,), of unit length. angle [rad]."""
    cross, pose = np.cross(np.eye(3), axis), np.eye(4)
    pose[:3, :3] += np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
    return pose


def origin(element: Element, owner: str) -> np.ndarray:
    """The element's <origin>. Roll, pitch and yaw turn about the fixed x, y and z, in turn."""
    found = element.find("origin")
    xyz, rpy = (numbers(found, name, owner, (0, 0, 0)) for name in ("xyz", "rpy"))
    roll, pitch, yaw = map(rotation, np.eye(3), rpy)
    pose: np.ndarray = translation(xyz) @ yaw @ pitch @ roll
    return pose


def transformed(pose: np.ndarray, points: np.ndarray) -> np.ndarray:
    """points: (..., 3)."""
    moved: np.ndarray = points @ pose[:3, :3].T + pose[:3, 3]
    return moved


def quaternion(matrix: np.ndarray) -> np.ndarray:
    """(w, x, y, z) of a rotation or a pose. Zeros are made exact, so that kernels can pin them."""
    quat = np.zeros(4)
    mujoco.mju_mat2Quat(quat, matrix[:3, :3].flatten())
    return np.where(np.abs(quat) < _ROUNDING, 0.0, quat)
