"""From the standard deviations that users give, by name or all at once, to one for each entry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.errors import ArgumentError
from kinegrad.estimators.filtering.process import Process


def of_measurement(process: Process, noise: Any) -> np.ndarray:
    """(outputs,). Where `noise` gives none, that of the model's sensor."""
    found = process.model_noise.copy() if process.parts else np.zeros(process.outputs)
    if noise is not None:
        found = _spread("noise", noise, process.parts, found, slice(None))
    if silent := [name for name, part in process.parts.items() if not found[part].all()]:
        raise ArgumentError(f"'{silent[0]}' needs a deviation above 0. Give it in noise=.")
    if not found.all():
        raise ArgumentError("noise must give each measurement a deviation above 0.")
    found[process.quaternions] /= 2  # a quaternion moves by half the angle
    return found


def of_point(
    process: Process, name: str, value: Any, default: np.ndarray, alone: slice
) -> np.ndarray:
    """(size,). A dictionary may have "qpos", "qvel", "act" and names of parameters and fields."""
    parts: dict[str, Any] = {}
    for k, entry in enumerate(process.space.names, process.motion_size):
        field = entry.partition("[")[0]
        element = entry.partition(",")[0].rstrip("]") + "]" if "[" in entry else entry
        for key in dict.fromkeys([field, element, entry]):
            parts.setdefault(key, []).append(k)
    nv = process.s.nv
    parts |= {
        "qpos": slice(nv),
        "qvel": slice(nv, 2 * nv),
        "act": slice(2 * nv, process.motion_size),
    }
    return _spread(name, value, parts, default, alone)


def _spread(
    name: str, value: Any, parts: Mapping[str, Any], default: np.ndarray, alone: slice
) -> np.ndarray:
    """Deviations, from a dictionary by part, from one for each entry, or from one for `alone`."""
    found = np.array(default, float)
    if not isinstance(value, Mapping):
        whole = checks.as_array(name, value).shape == found.shape
        value, parts = {"": value}, {"": slice(None) if whole else alone}
    for key, given in value.items():
        if key not in parts:
            raise checks.unknown_name(f"entry for {name}", key, parts)
        x, size = np.asarray(checks.as_array(name, given), float), found[parts[key]].size
        if x.shape not in ((), (1,), (size,)) or not np.all((x >= 0) & (x < np.inf)):
            label = f"{name}[{key!r}]" if key else name
            raise ArgumentError(f"{label} must be a deviation of at least 0, or {size} of them.")
        found[parts[key]] = x
    return found
