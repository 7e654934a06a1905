"""The term on a sensor's reading, such as the force at a wrist."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import Weight
from kinegrad.control.costs.references import Target, target_at
from kinegrad.control.costs.terms import Cost, least_squares
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.sensors import read_sensors
from kinegrad.dynamics.system import System


@jax.tree_util.register_static
@dataclass(frozen=True)
class _SensorError:
    name: str

    def __call__(self, sys: System, state: State, ctrl: Array, target: Any) -> Array:
        reading, wanted = read_sensors(sys, state, self.name, ctrl), target_at(target, state.time)
        if np.ndim(wanted):
            checks.check_shape(f"The target of the sensor '{self.name}'", wanted, reading.shape)
        return reading - wanted


def sensor(name: str, target: Target, weight: Weight = 1.0) -> Cost:
    """The reading of one of the model's sensors less `target`, in that sensor's frame and units.

    target, weight: a scalar, or one for each of its numbers.
    """
    checks.check_type("name", name, str, "the name of a sensor")
    target = references.as_target("target", target)
    return least_squares("sensor", weight, _SensorError(name), target, "target")
