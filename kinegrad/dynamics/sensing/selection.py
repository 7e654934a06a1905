"""Which of a model's sensors are asked for, and which of them can be read."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from kinegrad.dynamics.model.enums import GeomType, ObjType, Sensor
from kinegrad.dynamics.model.structure import Structure, simulated_tendons
from kinegrad.errors import UnsupportedError

QUATERNIONS = (Sensor.BALLQUAT, Sensor.FRAMEQUAT)


@jax.tree_util.register_static
class SensorIds(tuple[int, ...]):
    """The numbers of some sensors."""


def select_sensors(s: Structure, sensors: Any) -> SensorIds:
    """The sensors' numbers, from a name, a list of names or numbers, or None for all."""
    requested = range(s.nsensor) if sensors is None else sensors
    if isinstance(requested, str) or not np.iterable(requested):
        requested = [requested]
    chosen = SensorIds(s.index("sensor", name) for name in requested)
    for k in chosen:
        if reason := why_unreadable(s, k):
            raise UnsupportedError(
                f"The sensor '{s.names['sensor'][k] or k}' {reason} that kinegrad cannot read. "
                "Name the sensors that you need, and leave it out."
            )
    return chosen


def why_unreadable(m: Any, k: int) -> str | None:
    """The middle of the error message for sensor `k` of an MjModel or a `Structure`, if any."""
    kind, index = m.sensor_type[k], m.sensor_objid[k]
    if kind not in list(Sensor):
        return "is of a kind"
    if ObjType.CAMERA in (m.sensor_objtype[k], m.sensor_reftype[k]):
        return "has a camera's frame, a feature"
    if m.sensor_interval[k, 0]:
        return "has an interval, a feature"
    if kind in (Sensor.TENDONPOS, Sensor.TENDONVEL) and not simulated_tendons(m)[index]:
        return "is on a tendon with a spool, a chain of geoms or a capstan, a part"
    if kind == Sensor.RANGEFINDER and not np.isin(m.geom_type, list(GeomType)).all():
        return "may see an SDF geom, a shape"
    in_site = kind == Sensor.CONTACT and m.sensor_objtype[k] == ObjType.SITE
    return "has a mesh site, a zone" if in_site and m.site_type[index] == GeomType.MESH else None
