"""`read_sensors`: the readings of a state or a trajectory, as in MuJoCo's `sensordata`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics.constants import resolve
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.frames import over_states
from kinegrad.dynamics.sensing.readings import readings
from kinegrad.dynamics.sensing.selection import SensorIds, select_sensors
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System, with_exact_derivatives
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import jit


def read_sensors(
    sys: System,
    state: State,
    sensors: str | Sequence[str | int] | None = None,
    ctrl: ArrayLike | None = None,
) -> Array:
    """(n,): the noiseless readings of sensors, end to end, in the units and frames of `sensordata`.

    sensors: a name, or a list of names or numbers. By default, all of them.
    ctrl: (nu,), under which forces and accelerations are found. By default, `state.ctrl`.

    A trajectory gives one row for each state, and takes one row of `ctrl` for each. Differentiable
    like `step`, but never with the derivatives of a `Softening` that is for derivatives only.
    """
    check_system(sys, state)
    if not sys.nsensor:
        raise ArgumentError("The model has no sensors. Add a <sensor> element to its MJCF.")
    if ctrl is not None:
        state = dataclasses.replace(state, ctrl=checks.as_floats("ctrl", ctrl, state.ctrl.shape))
    return _of_states(with_exact_derivatives(sys), state, select_sensors(sys.structure, sensors))


@jit
def _of_states(sys: System, states: State, chosen: SensorIds) -> Array:
    model = resolve(sys)
    return over_states(sys, states, lambda state: readings(model, state, chosen))
