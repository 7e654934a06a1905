"""The state-space model of a filter: the transition function and the measurement function."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics import holding, overflow
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.constants import DERIVED, derive_constants, resolve, sources
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.sensing.readings import readings
from kinegrad.dynamics.sensing.selection import select_sensors
from kinegrad.dynamics.system import System, with_exact_derivatives
from kinegrad.errors import ArgumentError
from kinegrad.estimators import signals
from kinegrad.estimators.filtering import angles
from kinegrad.estimators.filtering.angles import AngleOutputs
from kinegrad.estimators.filtering.beliefs import AugmentedState
from kinegrad.estimators.filtering.sensor_functions import SensorFunction
from kinegrad.estimators.parameter_space import ParameterSpace
from kinegrad.numerics.arrays import cat, clamp, rows
from kinegrad.numerics.jax_shims import is_tracer

_DIRECT = ("qpos", "qvel")


class _MeasurementPart(NamedTuple):
    """What one sensor, "qpos" or "qvel" adds to a measurement."""

    name: str
    indices: np.ndarray  # among qpos, qvel and the chosen sensors' readings
    bias_matrix: np.ndarray  # (parameters, entries): selects its biases from the parameters
    quaternions: np.ndarray  # (n, 4), among its own entries
    noise: float  # the standard deviation that the model gives it


class StateSpaceModel:
    """The dynamics and the sensors, as functions of an `AugmentedState`.

    A tangent vector has `size` coordinates: position, velocity, activation and parameters.
    """

    def __init__(self, sys: System, params: Any, measured: Any, substeps: int) -> None:
        sys = with_exact_derivatives(sys)
        self.space, self.substeps = ParameterSpace(sys, params), substeps
        if {"inertia", "delay", "bias:torque"} & set(self.space.targets):
            raise ArgumentError(
                "A filter cannot track a full inertia, a delay or a torque's bias. Track fields "
                'such as "body_mass" and "body_ipos", or use sysid.fit.'
            )
        self.sys = self.space.unpinned_system() if self.space.field_names else sys
        s = self.s = self.sys.structure
        self.can_overflow = len(s.contact_pairs) > 0 and capacity.can_overflow(s)
        self.state_size = 2 * s.nv + s.na
        self.size = self.state_size + len(self.space)
        self._function: SensorFunction | None = None
        self._lay_out_measurement([] if callable(measured) else measured)
        if callable(measured):
            start = AugmentedState(self.sys.state(), jnp.asarray(self.space.initial, float))
            self._function = SensorFunction(measured, jax.eval_shape(self.system, start.parameters))
            self.outputs = jax.eval_shape(self.measure, start).size
        if not self.outputs:
            raise ArgumentError(
                'Nothing is measured. Give sensors, such as ["qpos"] or a function.'
            )
        self.angles = self._find_angles()
        self.has_angles = self.angles.jacobian is not None

    def _find_angles(self) -> AngleOutputs:
        """The outputs that are angles. A field that is known to be all zero is None."""
        s, initial = self.s, self.space.initial
        if not self._function:
            jacobian = signals.hinge_jacobian(self.sys, self._sensor_ids)[self._output_indices]
            outputs = AngleOutputs(jacobian, np.zeros(self.outputs))
        elif len(signals.hinges(s)) or len(s.topology.quat_qpos):
            outputs = angles.probe_function(
                s,
                lambda x: self.measure(AugmentedState(x, jnp.asarray(initial, float))),
                self.sys.state(),
            )
        else:
            outputs = AngleOutputs(None, None)
        outputs = jax.tree.map(lambda x: x if is_tracer(x) else np.asarray(x), outputs)
        parts = (
            x if x is None or (x.size and (is_tracer(x) or x.any())) else None for x in outputs
        )
        return AngleOutputs(*parts)._replace(offsets=outputs.offsets)

    def _lay_out_measurement(self, measured: Any) -> None:
        """Find each entry of a measurement among qpos, qvel and the chosen sensors' readings."""
        s = self.s
        names = [measured] if isinstance(measured, str) else measured
        names = list(range(s.nsensor) if names is None else names)
        direct = [name for name in names if name in _DIRECT and name not in s.names["sensor"]]
        self._sensor_ids = select_sensors(s, [name for name in names if name not in direct])
        of_sensors = self._sensor_parts()
        self.parts: dict[str, slice] = {}
        self.outputs = 0
        self.model_noise, self.quaternions = np.zeros(0), np.zeros((0, 4), int)
        self._output_indices, self._bias_matrix = np.zeros(0, int), np.zeros((len(self.space), 0))
        for name in names:
            part = self._direct_part(name) if name in direct else next(of_sensors)
            if part.name in self.parts:
                raise ArgumentError(f"sensors has '{part.name}' twice. Name each once.")
            at, count = self.outputs, len(part.indices)
            self.parts[part.name] = slice(at, at + count)
            self._output_indices = np.concatenate([self._output_indices, part.indices])
            self._bias_matrix = np.hstack([self._bias_matrix, part.bias_matrix])
            self.quaternions = np.vstack([self.quaternions, at + part.quaternions])
            self.model_noise = np.concatenate([self.model_noise, np.full(count, part.noise)])
            self.outputs += count

    def _direct_part(self, name: str) -> _MeasurementPart:
        s, bias_matrix = self.s, self.space.biases(name)
        if name == "qpos":
            return _MeasurementPart(name, np.arange(s.nq), bias_matrix, s.topology.quat_qpos, 0.0)
        return _MeasurementPart(
            name, s.nq + np.arange(s.nv), bias_matrix, np.zeros((0, 4), int), 0.0
        )

    def _sensor_parts(self) -> Iterator[_MeasurementPart]:
        s, first = self.s, self.s.nq + self.s.nv
        for k in self._sensor_ids:
            yield _MeasurementPart(
                name=signals.element_names(s, "sensor")[k],
                indices=first + np.arange(s.sensor_dim[k]),
                bias_matrix=self.space.biases("sensors")[
                    :, signals.element_indices(s, "sensors", k)
                ],
                quaternions=signals.sensor_quaternions(s, [k]),
                noise=float(s.sensor_noise[k]),
            )
            first += s.sensor_dim[k]

    def system(self, parameters: Array) -> System:
        fields = self.space.traced_fields(self.bounded(parameters))
        sys = dataclasses.replace(self.sys, **fields)
        if fields.keys() & sources(sys.structure):  # derived fields get tangents from these
            derived = derive_constants(jax.lax.stop_gradient(sys))
            sys = dataclasses.replace(sys, **{k: derived[k] for k in DERIVED if k not in fields})
        return sys

    def bounded(self, parameters: Array) -> Array:
        space = self.space
        low = np.where(space.positive, np.maximum(space.low, 1e-3 * space.initial), space.low)
        return clamp(parameters, low, space.high)

    def move(self, point: AugmentedState, tangent: Array) -> AugmentedState:
        """The retraction: `point` plus a tangent vector."""
        d_state, d_parameters = jnp.split(tangent, [self.state_size])
        return AugmentedState(
            manifold.move(self.s, point.state, d_state), point.parameters + d_parameters
        )

    def difference(self, point: AugmentedState, reference: AugmentedState) -> Array:
        """The tangent vector from `reference` to `point`."""
        d_state = manifold.difference(self.s, point.state, reference.state)
        return cat(d_state, point.parameters - reference.parameters)

    def _with_true_control(self, point: AugmentedState) -> State:
        """The state, with the estimated bias taken off its control."""
        if not (bias_matrix := self.space.biases("ctrl")).any():
            return point.state
        return dataclasses.replace(
            point.state, ctrl=point.state.ctrl - point.parameters @ bias_matrix
        )

    def advance(self, point: AugmentedState, ctrl: Array) -> AugmentedState:
        """The transition function: the state `substeps` physics steps later."""
        point = point._replace(state=dataclasses.replace(point.state, ctrl=ctrl))
        sys = self.system(point.parameters)
        after = holding.hold(sys, self._with_true_control(point), self.substeps).state
        return point._replace(state=dataclasses.replace(after, ctrl=ctrl))

    def measure(self, point: AugmentedState) -> Array:
        """The measurement function: the readings (outputs,) that `point` predicts."""
        sys, state = self.system(point.parameters), self._with_true_control(point)
        if self._function:
            return self._function(sys, state)
        values = readings(resolve(sys), state, self._sensor_ids)
        outputs = rows(cat(state.qpos, state.qvel, values), self._output_indices)
        return jnp.add(outputs, self.biases(point.parameters))

    def flags(self, points: AugmentedState, y: Array, innovation: Array) -> Array:
        """The union of the flags of all the points at which `y` was predicted.

        A force sensor reads NaN when the contacts overflow their capacity. Without this check, that
        would pass for a missing measurement.
        """
        flags = points.state.flags
        unexplained = jnp.any(jnp.isfinite(y) & ~jnp.isfinite(innovation))

        def overflow_flags(point: AugmentedState) -> Array:
            return overflow.flagged(self.system(point.parameters), point.state, unexplained).flags

        if capacity.overflow_is_fatal(self.s) and (self._function or self._sensor_ids):
            frozen = jax.lax.stop_gradient(points)
            flags = jax.lax.cond(
                unexplained, jax.vmap(overflow_flags), lambda x: x.state.flags, frozen
            )
        return jnp.bitwise_or.reduce(flags)

    def biases(self, parameters: Array) -> Array | float:
        return parameters @ self._bias_matrix if self._bias_matrix.any() else 0.0

    def aligned(self, y: Array, reference: Array) -> Array:
        """`y`, with wrapped angles and quaternions moved to the branch nearest to `reference`."""
        y = angles.aligned(self.angles, y, reference)
        if not len(quats := self.quaternions):
            return y
        agree = jnp.sum(y[quats] * reference[quats], 1, keepdims=True)
        return y.at[quats].multiply(jnp.where(agree < 0, -1.0, 1.0))
