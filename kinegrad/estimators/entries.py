"""Expands each `Unknown` into scalar parameters, with their initial values, bounds and priors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.dynamics.model.enums import JointType
from kinegrad.dynamics.model.parameters import FIELDS, OPTIONS
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.system import REPLACEABLE, System
from kinegrad.errors import ArgumentError
from kinegrad.estimators import pseudo_inertia, signals
from kinegrad.estimators.unknowns import Unknown

_KINDS = {"jnt": "joint", "dof": "joint", "eq": "equality"}
_SIGNALS = ("qpos", "qvel", "ctrl", "torque")
_NONNEGATIVE = ("damping", "armature", "frictionloss", "stiffness", "density", "viscosity")
_POSITIVE = ("mass", "inertia", "friction", "size", "impratio", "solref")
_FRACTION = (1e-4, 0.9999)
# The columns of solimp are d0, d_width, width, midpoint and power.
_SOLIMP_BOUNDS = (_FRACTION, _FRACTION, (1e-6, np.inf), _FRACTION, (1.0, np.inf))
_DELAY_SCALE = 0.05  # [s]


@dataclass
class Entry:
    """One scalar parameter, which is one entry of the vector `theta`."""

    name: str
    target: str  # a field's name, "bias:" followed by a signal, "delay" or "inertia"
    indices: np.ndarray  # into the flattened field or the signal; for an inertia, its body
    initial: float
    scale: float = 0.0  # a typical magnitude, for when the value itself is near zero
    low: float = -np.inf
    high: float = np.inf
    positive: bool = False  # whether it may approach zero, but never reach it
    prior: tuple[float, float] = (0.0, np.inf)  # the mean and the standard deviation
    has_default_prior: bool = True  # whether the user left the prior out

    @property
    def is_log_parameter(self) -> bool:
        """Whether it is a bias or the delay, which no field of the model holds."""
        return self.target.startswith(("bias", "delay"))


def expand_unknown(sys: System, unknown: Unknown) -> list[Entry]:
    if unknown.kind == "inertia":
        return _inertia_entries(sys, unknown)
    if unknown.kind == "delay":
        entries = [Entry("delay", "delay", np.zeros(1, int), 0.0, _DELAY_SCALE)]
    else:
        entries = (_field_entries if unknown.kind == "param" else _bias_entries)(sys, unknown)
    if not entries:
        raise ArgumentError(f"This model has nothing to estimate in '{unknown.target}'.")
    _apply_bounds_and_prior(entries, unknown)
    return entries


def _row_elements(s: Structure, name: str, count: int) -> tuple[np.ndarray, list[str], str | None]:
    """The element that each row of a field belongs to, the elements' names, and their kind."""
    prefix = name.partition("_")[0]
    if name in ("qpos0", "qpos_spring"):
        return signals.element_ids(s, "qpos"), signals.element_names(s, "joint"), "joint"
    if (kind := _KINDS.get(prefix, prefix)) not in s.names:
        return np.arange(count), [str(k) for k in range(count)], None
    ids = s.dof_jntid if prefix == "dof" else np.arange(count)
    return ids, signals.element_names(s, kind), kind


def _checked_index(name: str, value: Any, count: int) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < count:
        raise ArgumentError(f"{name} go by number, from 0 to {count - 1}, not {value!r}.")
    return int(value)


def _field_entries(sys: System, unknown: Unknown) -> list[Entry]:
    name, s = unknown.target, sys.structure
    if name in ("timestep", "integrator", "max_contacts", "softening", "impacts"):
        raise ArgumentError(f"{name} is an option, which cannot be estimated.")
    if not hasattr(sys, str(name)):
        raise checks.unknown_name("replaceable field", name, REPLACEABLE)
    sys.replace(**{str(name): getattr(sys, name) if name in FIELDS else None})  # validates name
    field = np.asarray(getattr(sys, name), float)
    table = field.reshape((len(field), field[:1].size) if field.ndim else (1, 1))
    flat_indices = np.arange(table.size).reshape(table.shape)
    row_elements, labels, kind = _row_elements(s, name, len(table))
    if unknown.elements is None:
        elements = [k for k in dict.fromkeys(row_elements) if k or kind != "body"]
        # Friction, damping or armature on a floating base is rarely meant.
        not_free = [k for k in elements if kind != "joint" or s.jnt_type[k] != JointType.FREE]
        elements = not_free or elements
    elif kind:
        elements = [s.index(kind, element) for element in unknown.elements]
    else:
        elements = [
            _checked_index(f"The entries of {name}", k, len(table)) for k in unknown.elements
        ]
    width = table.shape[1]
    columns = [
        _checked_index(f"The columns of {name}", k, width) for k in unknown.columns or range(width)
    ]
    if name in OPTIONS and not field.ndim:
        labels = [""]
    if name.startswith("qpos") and np.any(
        np.isin(s.jnt_type[elements], (JointType.FREE, JointType.BALL))
    ):
        raise ArgumentError(f"{name} can be estimated only for hinges and slides. Name those.")

    entries = []
    for group in [elements] if unknown.shared else [[k] for k in elements]:
        for column in columns:
            label = "+".join(labels[k] for k in group) + (f",{column}" if width > 1 else "")
            indices = flat_indices[np.isin(row_elements, group), column]
            entry = Entry(
                f"{name}[{label}]" if label else name, name, indices, table.flat[indices].mean()
            )
            by_row = name.endswith(("pos", "quat", "axis")) or name in OPTIONS
            entry.scale = np.abs(table if by_row else table[:, column]).max()
            if name in ("body_mass", "body_inertia"):
                entry.scale = np.abs(table[group]).max()
            entries.append(_with_physical_bounds(entry, column))
    return entries


def _with_physical_bounds(entry: Entry, column: int) -> Entry:
    name = entry.target
    if name.endswith(_NONNEGATIVE):
        entry.low = 0.0
    elif name.endswith(_POSITIVE) or "solref" in name:
        entry.low, entry.high = (0.0, np.inf) if entry.initial >= 0 else (-np.inf, 0.0)
        entry.positive = entry.initial > 0
    elif "solimp" in name:
        entry.low, entry.high = _SOLIMP_BOUNDS[column]
    return entry


def _bias_entries(sys: System, unknown: Unknown) -> list[Entry]:
    s, signal, elements = sys.structure, unknown.target, unknown.elements
    if signal not in _SIGNALS:
        if signal not in s.names["sensor"] or not signal:
            raise checks.unknown_name("signal or sensor", signal, (*_SIGNALS, *s.names["sensor"]))
        signal, elements = "sensors", (signal,)
    labels = signals.labels(s, signal)
    quaternions = s.topology.quat_qpos if signal == "qpos" else np.zeros(0, int)
    if signal == "sensors":
        quaternions = signals.sensor_quaternions(s, range(s.nsensor))
    indices = np.setdiff1d(np.arange(len(labels)), quaternions)
    if elements is not None:
        indices = np.concatenate([signals.element_indices(s, signal, name) for name in elements])
        if np.isin(indices, quaternions).any():
            raise ArgumentError("A quaternion has no bias. Estimate the site_quat of its sensor.")
    names = ("{}_bias{}{}".format(*labels[k].partition("[")) for k in indices)
    return [
        Entry(n, f"bias:{signal}", np.array([k]), 0.0, 1.0)
        for n, k in zip(names, indices, strict=True)
    ]


def _inertia_entries(sys: System, unknown: Unknown) -> list[Entry]:
    s, entries = sys.structure, []
    bodies = np.unique(s.jnt_bodyid).tolist()
    if unknown.elements is not None:
        bodies = [s.index("body", name) for name in unknown.elements]
    if 0 in bodies or not bodies:
        raise ArgumentError("The world has no inertia to estimate. Name a body that moves.")
    for body in bodies:
        label = signals.element_names(s, "body")[body]
        names = [f"body_mass[{label}]", *(f"body_ipos[{label},{k}]" for k in range(3))]
        names += [f"body_fullinertia[{label},{entry}]" for entry in pseudo_inertia.ENTRIES]
        values = zip(names, pseudo_inertia.initial_parameters(sys, body), strict=True)
        priors: Any = {
            "prior": (0.0, unknown.prior or np.inf),
            "has_default_prior": not unknown.prior,
        }
        entries += [Entry(name, "inertia", np.array([body]), x, **priors) for name, x in values]
    return entries


def _apply_bounds_and_prior(entries: list[Entry], unknown: Unknown) -> None:
    def broadcast(what: str, value: Any) -> np.ndarray:
        name = f"The {what} of '{unknown.target}'"
        array = np.asarray(checks.as_array(name, value), float).ravel()
        if array.size not in (1, len(entries)) or np.isnan(array).any():
            raise ArgumentError(f"{name} must be one number, or one for each of {len(entries)}.")
        return np.broadcast_to(array, len(entries))

    if unknown.bounds is not None:
        if not isinstance(unknown.bounds, tuple | list) or len(unknown.bounds) != 2:
            raise ArgumentError(f"The bounds of '{unknown.target}' must be (low, high).")
        low, high = unknown.bounds
        lows = broadcast("lower bound", -np.inf if low is None else low)
        highs = broadcast("upper bound", np.inf if high is None else high)
        for entry, low, high in zip(entries, lows, highs, strict=True):
            entry.low, entry.high = max(entry.low, low), min(entry.high, high)
            if not entry.low < entry.high:
                raise ArgumentError(f"The bounds of {entry.name} leave no room: ({low}, {high}).")
    if unknown.prior is not None:
        paired = isinstance(unknown.prior, tuple) and len(unknown.prior) == 2
        mean, std = unknown.prior if paired else ([e.initial for e in entries], unknown.prior)
        for entry, *prior in zip(
            entries, broadcast("prior", mean), broadcast("prior", std), strict=True
        ):
            if not (np.isfinite(prior[0]) and prior[1] > 0):
                raise ArgumentError(f"The prior of {entry.name} needs a deviation above 0.")
            entry.prior, entry.has_default_prior = (prior[0], prior[1]), False
    for entry in entries:
        entry.initial = float(np.clip(entry.initial, entry.low, entry.high))
        entry.scale = entry.scale or min(entry.high - entry.low, 1.0)
