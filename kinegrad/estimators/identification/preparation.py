"""What `fit`, `regress` and `excite` share: checked arguments, and a float64 model to simulate."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from kinegrad.dynamics.model.enums import Disable, JointType
from kinegrad.dynamics.model.parameters import check_precision
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System, with_exact_derivatives
from kinegrad.errors import ArgumentError, KinegradWarning
from kinegrad.estimators import signals
from kinegrad.estimators.logs.tracks import Dataset, bind
from kinegrad.estimators.parameter_space import ParameterSpace
from kinegrad.numerics.jax_shims import is_tracer

_RANGE_TOLERANCE = 0.25  # as a fraction of a joint's range, or in radians if that is less


@contextlib.contextmanager
def on_host(sys: System | None = None) -> Iterator[None]:
    """Work in float64, with one BLAS thread, since more would spin on the kernels' cores.

    sys: the caller's system, which must have the caller's precision.
    """
    if sys is not None:
        check_precision(sys)
    with jax.enable_x64(True), threadpool_limits(1, "blas"):
        yield


def in_float64(sys: System) -> System:
    """The system in float64. Call it inside `on_host`."""
    check_system(sys)
    if any(map(is_tracer, jax.tree.leaves(sys))):
        raise ArgumentError("Identification runs on the host. Call it outside jit, vmap and grad.")
    converted: System = jax.tree.map(lambda x: jnp.asarray(x, float), sys)
    return converted if sys.gravity.dtype == converted.gravity.dtype else converted.replace()


def prepare(
    sys: System, logs: Any, params: Any
) -> tuple[ParameterSpace, Dataset, dict[str, np.ndarray]]:
    """The unknowns, the data, and the fields that had to change for the model to reach the data."""
    data = bind(sys := in_float64(sys), logs)
    if not sys.nv:
        raise ArgumentError("The model has no joints, so nothing in it can be identified.")
    ranges, notes = np.array(sys.jnt_range), list(_control_warnings(sys, data))
    for joint, low, high in _range_violations(sys, data):
        ranges[joint] = min(ranges[joint, 0], 2 * low - high), max(ranges[joint, 1], 2 * high - low)
        name = signals.element_names(sys.structure, "joint")[joint]
        notes.append(f"The logs take the joint '{name}' well past its range, which was widened.")
    for note in notes:
        warnings.warn(note, KinegradWarning, stacklevel=3)
    data.notes.extend(notes)
    adjusted_fields = {"jnt_range": ranges} if np.any(ranges != sys.jnt_range) else {}
    space = ParameterSpace(sys.replace(**adjusted_fields) if adjusted_fields else sys, params)
    if not len(space):
        raise ArgumentError('params is empty. Name what to estimate, such as ["dof_damping"].')
    return space, data, adjusted_fields


def _range_violations(sys: System, data: Dataset) -> Iterator[tuple[int, float, float]]:
    """Each joint that the logs take well past its range, and its least and greatest position."""
    for joint in np.flatnonzero(
        sys.jnt_limited & np.isin(sys.jnt_type, (JointType.SLIDE, JointType.HINGE))
    ):
        channel = data.outputs == sys.jnt_qposadr[joint]
        values = np.concatenate([track.measured[:, channel].ravel() for track in data.tracks])
        if len(values := values[np.isfinite(values)]):
            low, high = np.asarray(sys.jnt_range)[joint]
            least, most = np.quantile(values, [0.005, 0.995])
            if max(low - least, most - high) > _RANGE_TOLERANCE * min(high - low, 1.0):
                yield int(joint), values.min(), values.max()


def _control_warnings(sys: System, data: Dataset) -> Iterator[str]:
    if data.by_torque or not sys.nu:
        return
    inputs = np.vstack([track.inputs for track in data.tracks])
    low, high = np.asarray(sys.actuator_ctrlrange).T
    names = np.array(signals.element_names(sys.structure, "actuator"))
    if not inputs.any() and sys.actuator_biastype.any():
        yield "The logs have no controls, so the model's servos aim at zero. Give ctrl or torque."
    excess = np.maximum(low - inputs, inputs - high) > 0.1 * (high - low)
    if (clipped := sys.actuator_ctrllimited & (excess.mean(0) > 0.01)).any():
        yield (
            f"The logged controls of {', '.join(names[clipped])} go past their ctrlrange, where "
            "the model clips them. If the robot did not, widen it or give the log as torque."
        )


def simulation_model(space: ParameterSpace, by_torque: bool) -> System:
    """The system to simulate. A measured torque takes the place of the actuators."""
    sys = with_exact_derivatives(space.unpinned_system())
    return without_actuators(sys) if by_torque else sys


def without_actuators(sys: System) -> System:
    flags = sys.disableflags | Disable.ACTUATION.value
    return dataclasses.replace(
        sys, structure=dataclasses.replace(sys.structure, disableflags=flags)
    )
