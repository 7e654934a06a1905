"""Delays of actuators and sensors, as MuJoCo's history buffers give them.

Each delayed element has a line of its last samples, one for each step and the newest first. The
lines are the tail of `State.act`, those of actuators first, so that whatever differentiates, plans
or estimates the state does the same for them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import assemble, clamp

_HOLD, _LINEAR = 0, 1  # MuJoCo's `interp`, which is otherwise cubic
_ROUNDING = 1e-4  # [steps]: a delay this little over a whole number of steps is that number


def _samples(s: Structure, act: Array, kind: str, index: int) -> Array:
    line = s.delay_lines[kind, index]
    return act[line.start : line.stop].reshape(line.samples, -1)


def _weights(count: int, interp: int, age: Array) -> Any:
    """(count,): of each sample in the value at this age [steps], where the newest has the age 0."""
    age, ages = clamp(age, 0, count - 1), np.arange(count)
    if interp == _HOLD or count == 1:
        return 1.0 * (ages == jnp.ceil(age - _ROUNDING))
    first = jnp.minimum(jnp.floor(age), count - 2)
    x, newer, older = age - first, 1.0 * (ages == first), 1.0 * (ages == first + 1)
    if interp == _LINEAR:
        return newer + x * (older - newer)
    slopes = (np.eye(count, k=1) - np.eye(count, k=-1)) / 2  # Catmull and Rom's, but 0 at the ends
    slopes[[0, -1]] = 0
    bend = x * (1 - x) * ((1 - x) * newer - x * older) @ slopes
    return newer + x * x * (3 - 2 * x) * (older - newer) + bend


def read(model: Model, act: Array, kind: str, index: int) -> Array:
    """The delayed value of an "actuator" or a "sensor". It is at least one step old."""
    s, delay = model.structure, getattr(model, f"{kind}_delay")[index]
    count, interp = getattr(s, f"{kind}_history")[index]
    return jnp.dot(_weights(count, interp, delay / s.timestep - 1), _samples(s, act, kind, index))


def delayed_control(model: Model, act: Array, ctrl: Array) -> Array:
    """(nu,): the controls that act now."""
    s = model.structure
    if not len(ids := np.flatnonzero(s.actuator_delayed)):
        return ctrl
    values = jnp.concatenate([read(model, act, "actuator", k) for k in ids.tolist()])
    is_delayed = s.actuator_delayed & (model.actuator_delay > 0)
    return jnp.where(is_delayed, assemble(s.nu, 0.0, (ids, values)), ctrl)


def shifted(s: Structure, act: Array, newest: Mapping[tuple[str, int], Any]) -> Array:
    """`act`, after each line has taken its `newest` sample and dropped its oldest."""
    parts = [act[: s.activation_count]]
    for element in s.delay_lines:
        parts += [jnp.ravel(newest[element]), _samples(s, act, *element)[:-1].ravel()]
    return jnp.concatenate(parts)
