"""A `State` as the C struct of doubles that a library takes."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.state import State, field_shapes, standardised
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.system import System

# With the macro for each one's length, and its comment. Zeros must be a safe value for a field that
# the caller leaves alone, so `eq_active` is not here but is set by name.
_FIELDS = {
    "time": ("", "[s] since the start of the episode"),
    "qpos": ("NQ", "[m, rad], with quaternions as w, x, y, z"),
    "qvel": (
        "NV",
        "[m/s, rad/s]; a free joint's linear part in world axes, the rest in the body's",
    ),
    "act": ("NA", "the actuators' activations"),
    "ctrl": ("NU", "the control in force before the first call"),
    "mocap_pos": (
        "NMOCAP * 3",
        "[m]; a body whose position and quaternion are all zero is at home",
    ),
    "mocap_quat": ("NMOCAP * 4", "all zero for the model's own orientation"),
    "qfrc_applied": ("NV", "known external forces on the joints [N, N m]"),
    "xfrc_applied": ("NBODY * 6", "known force [N] and torque [N m] on each body, in world axes"),
}


def fields(s: Structure) -> dict[str, tuple[str, str]]:
    """Those that are not empty in this model."""
    return {name: x for name, x in _FIELDS.items() if math.prod(field_shapes(s)[name])}


def size(s: Structure) -> int:
    return sum(math.prod(field_shapes(s)[name]) for name in _FIELDS)


def unpacked(sys: System, vector: Array, eq_active: Array) -> State:
    shapes = field_shapes(sys.structure)
    ends = np.cumsum([math.prod(shapes[name]) for name in _FIELDS])
    parts = zip(_FIELDS, jnp.split(vector, ends[:-1]), strict=True)
    values: dict[str, Any] = {name: x.reshape(shapes[name]) for name, x in parts}
    values |= {"qacc_warmstart": np.zeros(sys.nv), "flags": 0, "eq_active": eq_active > 0}
    state = State(**values)
    if len(mocap := np.flatnonzero(sys.structure.body_mocapid >= 0)):
        unturned = jnp.all(state.mocap_quat == 0, 1, keepdims=True)
        unmoved = unturned & jnp.all(state.mocap_pos == 0, 1, keepdims=True)
        state = dataclasses.replace(
            state,
            mocap_pos=jnp.where(unmoved, sys.body_pos[mocap], state.mocap_pos),
            mocap_quat=jnp.where(unturned, sys.body_quat[mocap], state.mocap_quat),
        )
    return standardised(state)


def packed(state: State) -> Array:
    return jnp.concatenate([jnp.ravel(getattr(state, name)) for name in _FIELDS])
