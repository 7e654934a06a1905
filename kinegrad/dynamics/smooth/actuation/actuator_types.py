"""The types of activation dynamics, gain and bias, with one entry of a table for each.

MuJoCo's general actuator (chapter Computation, section Actuation model) exerts the force

    gain(length, velocity) * input + bias(length, velocity),

where the input is its control or, if it has dynamics, its activation. `load` refuses a type that
has no entry here, or in `transmissions.TRANSMISSIONS`. An entry gives values only: the derivatives
that the implicit integrators and the planner need are taken by JAX.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import BiasType, DynType, GainType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth.actuation import muscles
from kinegrad.numerics.arrays import rows

_MIN_TIME_CONSTANT = 1e-15  # [s], MuJoCo's mjMINVAL


def _time_constant(dynprm: Array) -> Array:
    return jnp.maximum(dynprm[:, 0], _MIN_TIME_CONSTANT)


def _filter_rate(dynprm: Array, ctrl: Array, act: Array) -> Array:
    return (ctrl - act) * (1 / _time_constant(dynprm))


def _euler_step(dynprm: Array, timestep: float) -> Array:
    return jnp.full(len(dynprm), timestep)


def _exact_filter_step(dynprm: Array, timestep: float) -> Array:
    tau = _time_constant(dynprm)
    return -tau * jnp.expm1(-timestep / tau)


class ActivationLaw(NamedTuple):
    """The dynamics of n activations of one type. A time step adds `rate * step_size` to each."""

    rate: Callable[[Array, Array, Array], Array]  # (dynprm, ctrl, act) -> (n,) [1/s]
    step_size: Callable[[Array, float], Array] = _euler_step  # (dynprm, timestep) -> (n,) [s]


DYNAMICS: dict[int, ActivationLaw] = {
    DynType.NONE: ActivationLaw(lambda dynprm, ctrl, act: jnp.zeros_like(act)),
    DynType.INTEGRATOR: ActivationLaw(lambda dynprm, ctrl, act: ctrl),
    DynType.FILTER: ActivationLaw(_filter_rate),
    DynType.FILTEREXACT: ActivationLaw(_filter_rate, _exact_filter_step),
    DynType.MUSCLE: ActivationLaw(muscles.activation_rate),
}


class ActuatorGroup(NamedTuple):
    """The n actuators that share a type of gain, or of bias."""

    prm: Array  # (n, 10): their rows of `actuator_gainprm`, or of `actuator_biasprm`
    length: Array  # (n,)
    velocity: Array  # (n,)
    model: Model  # for a type that reads other fields
    ids: np.ndarray  # (n,): their rows in those fields


def coefficients(constant: Any, per_length: Any = 0.0, per_velocity: Any = 0.0) -> Array:
    """(n, 3): stands for the value `constant + per_length * length + per_velocity * velocity`.

    The coefficients may themselves depend on length and velocity, so a nonlinear type gives its
    whole value as `constant`. The terms are kept apart so that a servo's setpoint and length cancel
    before its damping is added, which rounds less.
    """
    return jnp.stack(jnp.broadcast_arrays(constant, per_length, per_velocity), 1)


def _muscles(group: ActuatorGroup) -> tuple[Array, Array, Array, Array]:
    fields = group.model.actuator_lengthrange, group.model.actuator_acc0
    return group.prm, rows(fields[0], group.ids), rows(fields[1], group.ids), group.length


ForceLaw = Callable[[ActuatorGroup], Array]  # it returns `coefficients`

GAINS: dict[int, ForceLaw] = {
    GainType.FIXED: lambda group: coefficients(group.prm[:, 0]),
    GainType.AFFINE: lambda group: group.prm[:, :3],
    GainType.MUSCLE: lambda group: coefficients(muscles.gain(*_muscles(group), group.velocity)),
}

BIASES: dict[int, ForceLaw] = {
    BiasType.NONE: lambda group: coefficients(jnp.zeros(len(group.ids))),
    BiasType.AFFINE: lambda group: group.prm[:, :3],
    BiasType.MUSCLE: lambda group: coefficients(muscles.bias(*_muscles(group))),
}
