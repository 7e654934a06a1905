"""The tables of a `Structure` that MjModel does not have, but that follow from it."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.model.enums import WrapType
from kinegrad.dynamics.sensing.selection import why_unreadable


def _may_enter(m: Any, sides: np.ndarray) -> np.ndarray:
    """(nwrap,): whether a side site is inside its geom, or moves relative to it and so may be."""
    result = np.zeros(m.nwrap, bool)
    if len(entries := np.flatnonzero(sides >= 0)):
        mujoco.mj_kinematics(m, d := mujoco.MjData(m))
        sites, geoms = sides[entries], m.wrap_objid[entries]
        distance = np.linalg.norm(d.site_xpos[sites] - d.geom_xpos[geoms], axis=1)
        apart = m.body_weldid[m.site_bodyid[sites]] != m.body_weldid[m.geom_bodyid[geoms]]
        result[entries] = apart | (distance < m.geom_size[geoms, 0])
    return result


def derived_tables(m: Any) -> dict[str, np.ndarray]:
    round_geom = np.isin(m.wrap_type, (WrapType.SPHERE, WrapType.CYLINDER))
    sides = np.where(round_geom, np.round(m.wrap_prm), -1).astype(np.int32)
    opacity = np.where(
        m.geom_matid >= 0, np.r_[m.mat_rgba[:, 3], 0][m.geom_matid], m.geom_rgba[:, 3]
    )
    readable = np.array([not why_unreadable(m, k) for k in range(m.nsensor)], bool)
    return {
        "wrap_sideid": sides,
        "wrap_may_enter": _may_enter(m, sides),
        "geom_ellipsoid": m.geom_fluid[:, 0] > 0,
        "geom_visible": opacity > 0,
        "actuator_delayed": m.actuator_delay > 0,
        "sensor_delayed": readable & (m.sensor_delay > 0),
        "sensor_readable": readable,
    }
