"""Joints' speed limits, which MuJoCo has no field for, as custom numerics named `JOINT:max_speed`.

`MjSpec.attach` adds its prefix and its suffix to both names, so a numeric belongs to the joint
whose name is left when `:max_speed` is taken out of its own.
"""

from __future__ import annotations

import math
from typing import Any

from kinegrad.errors import ModelError

_TAG = ":max_speed"


def add_speed_limit(spec: Any, joint: str, limit: float) -> None:
    spec.add_numeric(name=joint + _TAG, data=[limit], size=1)


def read_speed_limits(m: Any) -> tuple[float, ...]:
    """One for each dof of a `mujoco.MjModel`, infinite where it has none; or () if none has one."""
    numerics = map(m.numeric, range(m.nnumeric))
    by_joint = {x.name.replace(_TAG, ""): x.data for x in numerics if _TAG in x.name}
    limits: list[float] = []
    for joint in map(m.joint, range(m.njnt)):
        values = by_joint.get(joint.name, [math.inf])
        if len(values) != 1 or not values[0] > 0:
            raise ModelError(
                f"The numeric '{joint.name}{_TAG}' is {values}. Give it one positive speed."
            )
        limits += [float(values[0])] * int((m.dof_jntid == joint.id).sum())
    return tuple(limits) if any(map(math.isfinite, limits)) else ()
