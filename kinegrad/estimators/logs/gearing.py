"""Turns what was logged at the motors into what the joints did.

Motor angles are `gear @ (qpos - zero)`, so by virtual work the joint torques are `gear.T @` theirs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.errors import ArgumentError

GEARED = ("qpos", "qvel", "torque")


def to_joint_side(signals: dict[str, Any], gear: Any, zero: Any) -> dict[str, Any]:
    geared = {kind: signals[kind] for kind in GEARED if kind in signals}
    if not geared or (zero is not None and "qpos" not in geared):
        raise ArgumentError("gear applies to qpos, qvel and torque, and zero to qpos. Log those.")
    joints = dict.fromkeys(k for x in geared.values() if isinstance(x, dict) for k in x)
    for value in (gear, zero):
        for name in value if isinstance(value, Mapping) else ():
            if name not in joints:
                raise checks.unknown_name("logged joint", name, joints)
    result = dict(signals)
    for kind, signal in geared.items():
        parts = signal if isinstance(signal, dict) else {None: signal}
        names = [name for name, x in parts.items() for _ in x.T]
        matrix, table = _matrix(kind, gear, names), np.hstack([*parts.values()])
        matrix = matrix if kind == "torque" else np.linalg.inv(matrix).T
        missing = np.isnan(table) @ (np.abs(matrix) > 1e-12 * np.abs(matrix).max())
        table = np.where(missing, np.nan, np.nan_to_num(table) @ matrix)
        table += _per_column("zero", zero, names, 0.0) if kind == "qpos" else 0.0
        by_name = {name: table[:, [x == name for x in names]] for name in parts}
        result[kind] = by_name.get(None, by_name)
    return result


def _per_column(what: str, value: Any, names: list[Any], default: float) -> np.ndarray:
    if isinstance(value, Mapping):
        value = [value.get(name, default) for name in names]
    elif names[0] is not None and np.ndim(value):
        raise ArgumentError(f"The signals go by name, so {what} must be a dictionary by joint too.")
    array = np.array(checks.as_array(what, default if value is None else value), float)
    checks.check_finite(what, array)
    if array.shape not in ((), (len(names),), *[(len(names),) * 2] * (what == "gear")):
        raise ArgumentError(f"{what} has shape {array.shape}, but {len(names)} motors are logged.")
    return array if array.ndim else np.full(len(names), array)


def _matrix(kind: str, gear: Any, names: list[Any]) -> np.ndarray:
    """[motor, joint]. In a dictionary, a coupled motor has a dictionary of ratios by joint."""
    items = gear.items() if isinstance(gear, Mapping) else ()
    coupled = {motor: ratios for motor, ratios in items if isinstance(ratios, Mapping)}
    matrix = _per_column(
        "gear", {**gear, **dict.fromkeys(coupled, 0)} if coupled else gear, names, 1
    )
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    for motor, ratios in coupled.items():
        if absent := [name for name in (motor, *ratios) if name not in names]:
            raise ArgumentError(f"gear couples the joint '{absent[0]}', which {kind} lacks.")
        matrix[names.index(motor)] = _per_column("gear", ratios, names, 0.0)
    if np.linalg.matrix_rank(matrix) < len(names):
        raise ArgumentError("gear is singular, so the motors' angles do not fix the joints'.")
    return matrix
