"""A model's differentiable parameters, and the *pins* that turn some of them into constants.

Many entries are exactly 0 or 1 at load, such as most of a joint's axis. A pin records such an entry
in the `Structure`, so that kernels can fold the arithmetic on it away. A pinned entry still has its
derivative, and `System.replace` removes a field's pins when it changes one of them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import library_kernel, partial_jvp
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.structure import Structure
from kinegrad.errors import UnsupportedError
from kinegrad.numerics import loops, rotations
from kinegrad.numerics.arrays import map_if_many, rows
from kinegrad.numerics.precision import full_precision


@dataclass(frozen=True, eq=False, repr=False)
class Parameters:
    """Fields of MjModel, with its names, shapes and units. Those of `OPTIONS` are in `opt`."""

    structure: Structure = field(metadata={"static": True})
    gravity: Array
    wind: Array
    density: Array
    viscosity: Array
    impratio: Array
    qpos0: Array
    qpos_spring: Array
    body_pos: Array
    body_quat: Array
    body_ipos: Array
    body_iquat: Array
    body_mass: Array
    body_inertia: Array
    body_gravcomp: Array
    body_invweight0: Array
    jnt_pos: Array
    jnt_axis: Array
    jnt_stiffness: Array
    jnt_stiffnesspoly: Array
    jnt_range: Array
    jnt_margin: Array
    jnt_solref: Array
    jnt_solimp: Array
    jnt_actfrcrange: Array
    dof_armature: Array
    dof_damping: Array
    dof_dampingpoly: Array
    dof_frictionloss: Array
    dof_solref: Array
    dof_solimp: Array
    dof_invweight0: Array
    geom_pos: Array
    geom_quat: Array
    geom_size: Array
    geom_friction: Array
    geom_solref: Array
    geom_solimp: Array
    geom_margin: Array
    geom_fluid: Array
    pair_friction: Array
    pair_solref: Array
    pair_solreffriction: Array
    pair_solimp: Array
    pair_margin: Array
    site_pos: Array
    site_quat: Array
    wrap_prm: Array
    tendon_stiffness: Array
    tendon_stiffnesspoly: Array
    tendon_lengthspring: Array
    tendon_damping: Array
    tendon_dampingpoly: Array
    tendon_armature: Array
    tendon_frictionloss: Array
    tendon_range: Array
    tendon_margin: Array
    tendon_actfrcrange: Array
    tendon_solref_lim: Array
    tendon_solimp_lim: Array
    tendon_solref_fri: Array
    tendon_solimp_fri: Array
    tendon_invweight0: Array
    eq_data: Array
    eq_solref: Array
    eq_solimp: Array
    actuator_gear: Array
    actuator_gainprm: Array
    actuator_biasprm: Array
    actuator_dynprm: Array
    actuator_ctrlrange: Array
    actuator_forcerange: Array
    actuator_actrange: Array
    actuator_armature: Array
    actuator_damping: Array
    actuator_dampingpoly: Array
    actuator_lengthrange: Array
    actuator_cranklength: Array
    actuator_acc0: Array
    actuator_delay: Array
    sensor_delay: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model(Parameters):
    """Parameters as the physics reads them, inside a kernel.

    Pinned entries are constants, axes and quaternions have unit length, disabled forces are zero,
    and the armature and damping of actuators have moved to their joints and tendons.
    """

    body_rot: Array
    body_irot: Array
    site_rot: Array
    geom_rot: Array
    pins_intact: Array  # false if a pinned entry was changed other than by `System.replace`


FIELDS = tuple(f.name for f in dataclasses.fields(Parameters))[1:]
OPTIONS = ("gravity", "wind", "density", "viscosity", "impratio")
_MATRIX_OF_QUAT = {
    "body_quat": "body_rot",
    "body_iquat": "body_irot",
    "site_quat": "site_rot",
    "geom_quat": "geom_rot",
}
_PINNED_ZEROS = (
    *("gravity", "qpos0", "qpos_spring", "body_pos", "body_ipos", "body_gravcomp", "jnt_pos"),
    *("jnt_stiffness", "jnt_stiffnesspoly", "jnt_margin", "dof_armature", "dof_damping"),
    *("dof_dampingpoly", "dof_frictionloss", "site_pos", "actuator_gear", "actuator_gainprm"),
    *("actuator_biasprm", "actuator_armature", "actuator_damping", "actuator_dampingpoly"),
    *("wind", "density", "viscosity", "tendon_stiffness", "tendon_stiffnesspoly", "tendon_damping"),
    *("tendon_dampingpoly", "tendon_armature", "tendon_frictionloss", "tendon_margin"),
)
_SOLIMP_POWER = 4  # the index of the exponent, which is pinned if it is 1 or 2
_MAX_UNROLLED_PINS = 150  # of one field. More are checked in a loop
_ROUNDING = 4e-16  # what normalising leaves of an exact zero or one


def holder_of(m: Any, name: str) -> Any:
    """The part of a `mujoco.MjModel` that has this field."""
    return m.opt if name in OPTIONS else m


def _is_rounded(sys: Parameters) -> bool:
    """Whether any value is a float32. The answer is cached on `sys`."""
    if "_rounded" not in (cached := vars(sys)):
        dtypes = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(sys)]
        cached["_rounded"] = any(dtype == np.float32 for dtype in dtypes)
    return bool(cached["_rounded"])


def check_precision(sys: Parameters) -> None:
    """Raise if the physics would run in float64 on parameters that were rounded to float32."""
    if jax.config.read("jax_enable_x64") and _is_rounded(sys):
        raise UnsupportedError(
            "jax_enable_x64 is on, but this system has values that were rounded to float32, as "
            "happens when it is loaded, changed or unpickled with x64 off. Call "
            'jax.config.update("jax_enable_x64", True) first, and then load the model.'
        )


def _as_pinned(name: str, value: np.ndarray) -> np.ndarray:
    """A field in the form that its pins describe: a unit axis, a rotation matrix, or itself."""
    value = np.asarray(value, float)
    if name == "jnt_axis" or name in _MATRIX_OF_QUAT:
        value = value / np.maximum(np.linalg.norm(value, axis=-1, keepdims=True), 1e-300)
    if name not in _MATRIX_OF_QUAT:
        return value
    w, v = value[:, :1, None], value[:, None, 1:]
    diagonal = (w * w - np.sum(v * v, -1, keepdims=True)) * np.eye(3)
    matrix: np.ndarray = diagonal + 2 * (v.mT * v + w * np.cross(np.eye(3), v))
    return matrix


def find_pins(values: Mapping[str, np.ndarray], has_contact: bool) -> dict[str, np.ndarray]:
    """By field, the entries to pin, with NaN for those that stay variables."""
    pins = {name: np.where(values[name] == 0, 0.0, np.nan) for name in _PINNED_ZEROS}
    for name in ("jnt_axis", *_MATRIX_OF_QUAT):
        value = _as_pinned(name, values[name])
        nearest = np.round(value) + 0.0  # never -0.0, whose bytes differ
        exact = np.abs(value - nearest) <= _ROUNDING
        # A cosine rounds to 1 long before its sine rounds to 0, so a 1 needs an exact row.
        exact &= (nearest == 0) | exact.all(-1, keepdims=True)
        pins[name] = np.where(exact, nearest, np.nan)
    for name in (name for name in FIELDS if "solimp" in name):
        is_integer_power = (np.arange(5) == _SOLIMP_POWER) & np.isin(values[name], (1, 2))
        pins[name] = np.where(is_integer_power, values[name], np.nan)
    if not has_contact:  # the physics then reads few geoms, so their pins would only cost checks
        return {name: entries for name, entries in pins.items() if not name.startswith("geom_")}
    return pins


def keeps_pins(name: str, value: Any, pins: np.ndarray) -> bool:
    """Whether a new value of a field agrees with all of its pins."""
    rounding = 4 * np.finfo(value.dtype).eps if name == "jnt_axis" or name in _MATRIX_OF_QUAT else 0
    return bool(np.all(np.isnan(pins) | (np.abs(_as_pinned(name, value) - pins) <= rounding)))


def _normalised(sys: Parameters) -> dict[str, Array]:
    """All fields, with unit axes and quaternions, and the quaternions' rotation matrices."""
    values = {name: jnp.asarray(getattr(sys, name), float) for name in FIELDS}
    values["jnt_axis"] = map_if_many(rotations.normalised, values["jnt_axis"])
    for name, matrix in _MATRIX_OF_QUAT.items():
        values[name], values[matrix] = map_if_many(_unit_rotation, values[name])
    return values


def _unit_rotation(quat: Array) -> tuple[Array, Array]:
    unit = rotations.normalised(quat)
    return unit, rotations.to_matrix(unit)


def _deviation(value: Array, pins: np.ndarray) -> Array:
    """The sum of the distances of the pinned entries from their pins."""

    def distance(value: Array, is_pinned: Any, pins: Any) -> Array:
        errors = lax.abs(lax.sub(value, pins))
        errors = lax.select(is_pinned, errors, np.zeros(pins.shape, value.dtype))
        return lax.reduce_sum(errors, range(pins.ndim))

    terms = value, ~np.isnan(pins), np.nan_to_num(pins).astype(value.dtype)
    if terms[1].sum() <= _MAX_UNROLLED_PINS:
        return distance(*terms)
    count, zero = jnp.int32(len(value)), jnp.zeros((), value.dtype)
    return loops.fold(count, lambda total, *row: total + distance(*row), zero, *terms)


def _pin(sys: Parameters) -> dict[str, Array]:
    """`_normalised`, with constants for pinned entries, and whether those had their values."""
    values, pins_intact = _normalised(sys), jnp.array(True)
    for name, pins in sys.structure.pins.items():
        pinned, target = ~np.isnan(pins), _MATRIX_OF_QUAT.get(name, name)
        if pinned.any():
            value = values[target]  # `lax` traces each new shape far sooner than `jnp` does
            values[target] = lax.select(pinned, pins.astype(value.dtype), value)
            deviation = _deviation(value, pins)
            pins_intact &= deviation <= (0.0 if name in _PINNED_ZEROS else 1e-6 * pinned.sum())
    return {**values, "pins_intact": pins_intact}


def _pin_jvp(args: Any, result: Any, tangents: Any) -> dict[str, Any]:
    """A pinned entry has a constant value, but keeps its tangent, so that no gradient is lost."""
    return {**partial_jvp(_normalised, args, tangents), "pins_intact": None}


_pinned = library_kernel(_pin, jvp=_pin_jvp)


@full_precision
def pinned_model(sys: Parameters) -> Model:
    """`sys` as the physics reads it, but with derived fields independent of their sources."""
    check_precision(sys)
    s, values = sys.structure, _pinned(sys)
    # An actuator's armature and damping act on its joint or tendon, through the squared gear.
    gear_sq = rows(values["actuator_gear"].T, [0]) ** 2
    for target, table in (("dof", s.dof_actuators), ("tendon", s.tendon_actuators)):
        if not table.any():
            continue
        for name in ("armature", "damping", "dampingpoly"):
            values[f"{target}_{name}"] += (table * gear_sq) @ values[f"actuator_{name}"]

    disabled = {
        Disable.GRAVITY: ["gravity"],
        Disable.SPRING: [
            "jnt_stiffness",
            "jnt_stiffnesspoly",
            "tendon_stiffness",
            "tendon_stiffnesspoly",
        ],
        Disable.DAMPER: ["dof_damping", "dof_dampingpoly", "tendon_damping", "tendon_dampingpoly"],
        Disable.SPRING | Disable.DAMPER: ["body_gravcomp", "density", "viscosity"],
    }
    for flags, names in disabled.items():
        if s.disableflags & flags == flags:
            values.update({name: jnp.zeros_like(values[name]) for name in names})
    return Model(s, **values)
