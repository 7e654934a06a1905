"""Joints' speed limits, which MuJoCo has no field for, as custom numerics named `JOINT:max_speed`.

The joint's name comes first so that the pair survives the prefix of `MjSpec.attach`.
"""

from __future__ import annotations

import math
from typing import Any

from kinegrad.errors import ModelError

_SUFFIX = ":max_speed"


def add_speed_limit(spec: Any, joint: str, limit: float) -> None:
    spec.add_numeric(name=joint + _SUFFIX, data=[limit], size=1)


def read_speed_limits(m: Any) -> tuple[float, ...]:
    """One for each dof of a `mujoco.MjModel`, infinite where it has none; or () if none has one."""
    numerics = {m.numeric(k).name: m.numeric(k).data for k in range(m.nnumeric)}
    limits: list[float] = []
    for joint in map(m.joint, range(m.njnt)):
        values = numerics.get(joint.name + _SUFFIX, [math.inf])
        if len(values) != 1 or not values[0] > 0:
            raise ModelError(
                f"The numeric '{joint.name}{_SUFFIX}' is {values}. Give it one positive speed."
            )
        limits += [float(values[0])] * int((m.dof_jntid == joint.id).sum())
    return tuple(limits) if any(map(math.isfinite, limits)) else ()
