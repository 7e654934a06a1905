"""`System`, the public form of a loaded model, and the checks on what `replace` is given."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kinegrad import checks
from kinegrad.dynamics import constants
from kinegrad.dynamics.collision.capacity import default_max_contacts
from kinegrad.dynamics.model.parameters import FIELDS, Parameters, keeps_pins
from kinegrad.dynamics.model.simple_bodies import is_simple
from kinegrad.dynamics.model.softening import ContinuousImpacts, Softening
from kinegrad.dynamics.model.state import State, build_state
from kinegrad.dynamics.model.structure import INTEGRATORS, SIZES, TABLES, Structure
from kinegrad.dynamics.model.unsupported_values import check_allowed, forbidden_entries
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

_STATIC_OPTIONS = ("timestep", "integrator", "max_contacts", "softening", "impacts")
_FIXED_AT_LOAD = (*SIZES, *TABLES, "disableflags", "disableactuator", "max_speed")
_COMPUTED = tuple(name for name in constants.DERIVED if name not in ("eq_data", "geom_fluid"))
REPLACEABLE = tuple(name for name in FIELDS if name not in _COMPUTED)
NON_NEGATIVE_FIELDS = (
    "body_mass",
    "body_inertia",
    "dof_armature",
    "dof_frictionloss",
    "density",
    "viscosity",
    "actuator_delay",
    "sensor_delay",
)
_KEYFRAME_FIELDS = {name: f"key_{name}" for name in ("time", "qpos", "qvel", "act", "ctrl")}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class System(Parameters):
    """An immutable model, from `kinegrad.load`. Its fields have MjModel's names and layout.

    Physical parameters, such as `body_mass`, are the leaves of this pytree. Sizes (`nq`, `nv`,
    `nu`, `na`), index tables (`jnt_type`) and options (`timestep`, `integrator`) are static.
    Units are SI, and those fields that MjModel keeps in `opt`, such as `gravity`, are at the top.
    `max_speed` (nv,) holds the speed limits that planners keep by default, and inf for none.
    """

    def __getattr__(self, name: str) -> Any:
        if name in ("body_simple", "dof_simplenum"):
            s, simple = self.structure, is_simple(self)
            simple = simple if is_tracer(simple) else np.asarray(simple)
            return s.tables[name] * (simple if name == "body_simple" else simple[s.dof_bodyid])
        if name in _FIXED_AT_LOAD or name in _STATIC_OPTIONS:
            return getattr(self.structure, name)
        raise AttributeError(f"A System has no attribute '{name}'.")

    def __getstate__(self) -> dict[str, Any]:
        """For `pickle` and `copy`: the fields, without what is cached on it."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        shown = ("nq", "nv", "nu", "na", "timestep", "integrator")
        return f"System({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def names(self, kind: str) -> tuple[str, ...]:
        """The name of each element of a kind, or "" where it has none.

        kind: "body", "joint", "geom", "site", "tendon", "equality", "actuator", "sensor" or
            "keyframe".
        """
        if kind not in self.structure.names:
            raise checks.unknown_name("kind of element", kind, self.structure.names)
        return self.structure.names[kind]

    def state(self, keyframe: str | int | None = None, **fields: Any) -> State:
        """The state at `qpos0` and at rest, or at a keyframe, with any `State` fields given."""
        s, from_keyframe = self.structure, {}
        if keyframe is not None:
            key = s.index("keyframe", keyframe)
            from_keyframe = {name: s.tables[table][key] for name, table in _KEYFRAME_FIELDS.items()}
            from_keyframe["mocap_pos"] = s.key_mpos[key].reshape(s.nmocap, 3)
            from_keyframe["mocap_quat"] = s.key_mquat[key].reshape(s.nmocap, 4)
        return build_state(self, from_keyframe | {k: v for k, v in fields.items() if v is not None})

    def replace(self, **changes: Any) -> System:
        """A copy with these fields changed, as by editing MjModel and calling `mj_setConst`.

        Parameters are differentiable and cause no recompile, except for one when an entry that
        was exactly zero at load is changed or traced. Each needs the shape of its field.
        The options `timestep` [s], `integrator` ("euler", "implicit", "implicitfast" or "rk4"),
        `max_contacts`, `softening` (a `Softening` or None) and `impacts` (a `ContinuousImpacts` or
        None) are static, and recompile.
        A `max_contacts` of no more than the default lets an overflow keep the deepest contacts.
        A value that `load` would refuse raises `UnsupportedError`, as does tracing such a field.
        With no arguments, this refreshes a system whose leaves were changed by `jax.tree.map`.
        """
        options = {name: changes.pop(name) for name in _STATIC_OPTIONS if name in changes}
        refresh = not options and not changes
        values = {name: self._checked_parameter(name, value) for name, value in changes.items()}
        examined = {name: getattr(self, name) for name in FIELDS} if refresh else values
        structure = _structure_for(self.structure, examined, replaced=values)
        if options:
            structure = _with_options(structure, options)
        changed = dataclasses.replace(self, structure=structure, **values)
        stale = [x for x in constants.DERIVED if examined.keys() & constants.sources(structure, x)]
        if stale:
            derived = constants.derive_constants(changed)
            changed = dataclasses.replace(changed, **{name: derived[name] for name in stale})
        return changed

    def _checked_parameter(self, name: str, value: Any) -> jax.Array:
        if name in _COMPUTED:
            raise ArgumentError(f"{name} follows from the masses and placements. Replace those.")
        if name == "max_speed":
            raise ArgumentError("max_speed is fixed at load. Give it to the planner instead.")
        if name in _FIXED_AT_LOAD:
            raise ArgumentError(f"{name} is fixed at load. Edit the model and load it again.")
        if name not in FIELDS:
            raise checks.unknown_name("replaceable field", name, (*REPLACEABLE, *_STATIC_OPTIONS))
        value = checks.as_floats(name, value, getattr(self, name).shape)
        if not is_tracer(value):
            _check_values(name, np.asarray(value))
        return jnp.asarray(value)


def _structure_for(s: Structure, values: dict[str, Any], replaced: Container[str]) -> Structure:
    """`s` without the pins that these parameters break. Raises for an unsupported value."""
    forbidden = forbidden_entries(s)
    for name in filter(forbidden.__contains__, values):
        if name in replaced or not is_tracer(values[name]):  # otherwise its pins guard it
            check_allowed(name, values[name], forbidden[name])
    unpinned = [
        name
        for name, entries in s.pins.items()
        if name in values
        and (is_tracer(values[name]) or not keeps_pins(name, values[name], entries))
    ]
    if not unpinned:
        return s
    pins = {name: entries for name, entries in s.pins.items() if name not in unpinned}
    # Entries that must stay zero stay pinned, so that any other value gives NaN.
    for name in forbidden.keys() & unpinned:
        pins[name] = np.where(forbidden[name].entries, s.pins[name], np.nan)
    return dataclasses.replace(s, pins=pins)


def with_exact_derivatives(sys: System) -> System:
    """`sys` without a softening that is for derivatives only."""
    if sys.softening and sys.softening.derivatives_only:
        return sys.replace(softening=None)
    return sys


def without_self_collisions(sys: System) -> System:
    """The system with the contacts that `load(collisions="world")` leaves."""
    s = sys.structure
    first, second = s.body_rootid[s.geom_bodyid[s.contact_pairs[:, :2]]].T
    structure = dataclasses.replace(s, contact_pairs=s.contact_pairs[first != second])
    return dataclasses.replace(sys, structure=structure)


def _check_values(name: str, value: np.ndarray) -> None:
    if name.endswith("range"):
        if not np.all(value[:, 0] <= value[:, 1]):
            raise ArgumentError(f"{name} has a row that is no range. Give the lower end first.")
        return
    checks.check_finite(name, value)
    if name in NON_NEGATIVE_FIELDS and np.any(value < 0):
        raise ArgumentError(f"{name} has a negative entry. Give values of at least 0.")
    if name.endswith(("axis", "quat")) and not value.any(1).all():
        raise ArgumentError(f"{name} has a row of zeros. Give each row a direction.")


def _with_options(structure: Structure, options: dict[str, Any]) -> Structure:
    for name, value in options.items():
        if is_tracer(value):
            raise ArgumentError(f"{name} is static: it cannot be traced or differentiated.")
        if name == "integrator":
            options[name] = str(value).lower()
            if options[name] not in INTEGRATORS:
                raise checks.unknown_name("integrator", value, INTEGRATORS)
        elif name == "max_contacts":
            options[name] = checks.positive_integer(name, value)
        elif name == "softening":
            if value is not None:
                checks.check_type(name, value, Softening, "kinegrad.Softening(...) or None")
        elif name == "impacts":
            if value is not None:
                checks.check_type(name, value, ContinuousImpacts, "kinegrad.ContinuousImpacts()")
        else:
            value = checks.as_array(name, value)
            if value.ndim or not 0 < value < math.inf:
                raise ArgumentError(f"timestep must be a positive number of seconds, not {value}.")
            options[name] = float(value)
    if "max_contacts" in options:  # whoever asks for more room does not ask to lose contacts
        options["drops_contacts"] = options["max_contacts"] <= default_max_contacts(structure)
    return dataclasses.replace(structure, **options)
