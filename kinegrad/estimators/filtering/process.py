"""How the estimated point moves, what is measured of it, and the noise of both."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics import holding, manifold, sensors
from kinegrad.dynamics.arrays import cat, clamp, rows
from kinegrad.dynamics.constants import DERIVED, derive_constants, resolve, sources
from kinegrad.dynamics.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.estimators import signals
from kinegrad.estimators.filtering.beliefs import Point
from kinegrad.estimators.space import Space

Measure = Callable[[System, State], Any]
_DIRECT = ("qpos", "qvel")


class Process:
    def __init__(self, sys: System, params: Any, measured: Any, substeps: int) -> None:
        if sys.softening and sys.softening.derivatives_only:
            sys = sys.replace(softening=None)
        self.space, self.substeps = Space(sys, params), substeps
        if {"inertia", "delay", "bias:torque"} & set(self.space.targets):
            raise ArgumentError(
                "A filter cannot track a full inertia, a delay or a torque's bias. Track fields "
                'such as "body_mass" and "body_ipos", or use sysid.fit.'
            )
        self.sys = self.space.loosened() if self.space.moved else sys
        s = self.s = self.sys.structure
        self.motion_size = 2 * s.nv + s.na
        self.size = self.motion_size + len(self.space)
        self._function = measured if callable(measured) else None
        self._wire([] if callable(measured) else measured)

    def _wire(self, measured: Any) -> None:
        """Find each entry of a measurement among qpos, qvel and the chosen sensors' readings."""
        s, space = self.s, self.space
        names = [measured] if isinstance(measured, str) else measured
        names = list(range(s.nsensor) if names is None else names)
        direct = [name for name in names if name in _DIRECT and name not in s.names["sensor"]]
        self._chosen = sensors.choose(s, [name for name in names if name not in direct])
        chosen, at, read = iter(self._chosen), 0, s.nq + s.nv
        self.parts: dict[str, slice] = {}
        places, offsets, fours = (
            [np.zeros(0, int)],
            [np.zeros((len(space), 0))],
            [np.zeros((0, 4), int)],
        )
        self.model_noise = [np.zeros(0)]
        for name in names:
            if name in direct:
                own = np.arange(s.nq) if name == "qpos" else s.nq + np.arange(s.nv)
                offset, four, noise = (
                    space.biases(name),
                    s.topology.quat_qpos[: s.nq * (name == "qpos")],
                    0,
                )
            else:
                k = next(chosen)
                own, name = read + np.arange(s.sensor_dim[k]), signals.element_names(s, "sensor")[k]
                offset = space.biases("sensors")[:, signals.entries(s, "sensors", k)]
                four, noise, read = (
                    signals.sensor_quaternions(s, [k]),
                    s.sensor_noise[k],
                    own[-1] + 1,
                )
            if name in self.parts:
                raise ArgumentError(f"sensors has '{name}' twice. Name each once.")
            self.parts[name] = slice(at, at + len(own))
            places, offsets, fours = [*places, own], [*offsets, offset], [*fours, at + four]
            self.model_noise.append(np.full(len(own), float(noise)))
            at += len(own)
        self._places, self._offsets = np.concatenate(places), np.hstack(offsets)
        self.quaternions, self.outputs = np.vstack(fours), at
        if self._function:
            if not checks.accepts(self._function, 2):
                raise ArgumentError("sensors must be a function of two arguments, (sys, state).")
            start = Point(self.sys.state(), jnp.asarray(space.start, float))
            self.outputs = jax.eval_shape(self.measure, start).size
        if not self.outputs:
            raise ArgumentError(
                'Nothing is measured. Give sensors, such as ["qpos"] or a function.'
            )

    def system(self, parameters: Array) -> System:
        fields = self.space.traced_fields(self.bounded(parameters))
        sys = dataclasses.replace(self.sys, **fields)
        if fields.keys() & sources(sys.structure):  # their tangents come from the sources
            derived = derive_constants(jax.lax.stop_gradient(sys))
            sys = dataclasses.replace(sys, **{k: derived[k] for k in DERIVED if k not in fields})
        return sys

    def bounded(self, parameters: Array) -> Array:
        space = self.space
        return clamp(
            parameters,
            np.where(space.positive, np.maximum(space.low, 1e-3 * space.start), space.low),
            space.high,
        )

    def move(self, point: Point, change: Array) -> Point:
        motion, rest = jnp.split(change, [self.motion_size])
        return Point(manifold.move(self.s, point.state, motion), point.parameters + rest)

    def difference(self, point: Point, reference: Point) -> Array:
        motion = manifold.difference(self.s, point.state, reference.state)
        return cat(motion, point.parameters - reference.parameters)

    def _driven(self, point: Point) -> State:
        if not (offsets := self.space.biases("ctrl")).any():
            return point.state
        return dataclasses.replace(point.state, ctrl=point.state.ctrl - point.parameters @ offsets)

    def advance(self, point: Point, ctrl: Array) -> Point:
        point = point._replace(state=dataclasses.replace(point.state, ctrl=ctrl))
        after = holding.hold(
            self.system(point.parameters), self._driven(point), self.substeps
        ).state
        return point._replace(state=dataclasses.replace(after, ctrl=ctrl))

    def measure(self, point: Point) -> Array:
        sys, state = self.system(point.parameters), self._driven(point)
        if self._function:
            parts = jax.tree.leaves(self._function(sys, state))
            return jnp.concatenate([jnp.ravel(jnp.asarray(part, float)) for part in parts])
        read = sensors.readings(resolve(sys), state, self._chosen)
        outputs = rows(cat(state.qpos, state.qvel, read), self._places)
        return outputs + point.parameters @ self._offsets if self._offsets.any() else outputs

    def aligned(self, y: Array, like: Array) -> Array:
        """`y`, with each quaternion on the same side as that of `like`."""
        if not len(fours := self.quaternions):
            return y
        agree = jnp.sum(y[fours] * like[fours], 1, keepdims=True)
        return y.at[fours].multiply(jnp.where(agree < 0, -1.0, 1.0))

    def measurement_noise(self, noise: Any) -> np.ndarray:
        """The deviation of each entry of a measurement."""
        found = np.concatenate(self.model_noise) if self.parts else np.zeros(self.outputs)
        if noise is not None:
            found = spread("noise", noise, self.parts, found, slice(None))
        if silent := [name for name, part in self.parts.items() if not found[part].all()]:
            raise ArgumentError(f"'{silent[0]}' needs a deviation above 0. Give it in noise=.")
        if not found.all():
            raise ArgumentError("noise must give each measurement a deviation above 0.")
        found[self.quaternions] /= 2
        return found

    def per_coordinate(
        self, name: str, value: Any, default: np.ndarray, alone: slice
    ) -> np.ndarray:
        """From a dictionary by "qpos", "qvel", "act" and the names of parameters and of fields."""
        nv, parts = self.s.nv, dict[str, Any]()
        for k, entry in enumerate(self.space.names, self.motion_size):
            for key in dict.fromkeys(
                [
                    entry.partition("[")[0],
                    entry.partition(",")[0].rstrip("]") + "]" * ("[" in entry),
                    entry,
                ]
            ):
                parts.setdefault(key, []).append(k)
        parts |= {
            "qpos": slice(nv),
            "qvel": slice(nv, 2 * nv),
            "act": slice(2 * nv, self.motion_size),
        }
        return spread(name, value, parts, default, alone)


def spread(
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
