"""Differentiable physics and control: MuJoCo's model in JAX, compiled to native CPU kernels."""

import importlib
from typing import Any

from kinegrad import compiler, constraints, costs, envs, mpc, view
from kinegrad.dynamics.io.loading import builtin_models, load, to_spec
from kinegrad.dynamics.model.softening import ContinuousImpacts, Softening
from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.queries.contacts import Contacts, contacts
from kinegrad.dynamics.queries.distances import geom_distance
from kinegrad.dynamics.queries.frames import (
    body_angular_velocity,
    body_orientation,
    body_position,
    body_velocity,
    center_of_mass,
    center_of_mass_velocity,
    inverse_dynamics,
    mass_matrix,
    site_angular_velocity,
    site_orientation,
    site_position,
    site_velocity,
)
from kinegrad.dynamics.queries.sensors import read_sensors
from kinegrad.dynamics.queries.tangents import state_difference, state_plus
from kinegrad.dynamics.simulation import linearize, rollout, step
from kinegrad.dynamics.system import System
from kinegrad.errors import (
    ArgumentError,
    ContactOverflowError,
    FileError,
    KinegradError,
    KinegradWarning,
    ModelError,
    UnsupportedError,
)

__all__ = [
    "ArgumentError",
    "ContactOverflowError",
    "Contacts",
    "ContinuousImpacts",
    "FileError",
    "Flag",
    "KinegradError",
    "KinegradWarning",
    "ModelError",
    "Softening",
    "State",
    "System",
    "UnsupportedError",
    "body_angular_velocity",
    "body_orientation",
    "body_position",
    "body_velocity",
    "builtin_models",
    "center_of_mass",
    "center_of_mass_velocity",
    "compiler",
    "constraints",
    "contacts",
    "costs",
    "envs",
    "geom_distance",
    "inverse_dynamics",
    "linearize",
    "load",
    "mass_matrix",
    "mpc",
    "read_sensors",
    "rollout",
    "site_angular_velocity",
    "site_orientation",
    "site_position",
    "site_velocity",
    "state_difference",
    "state_plus",
    "step",
    "to_spec",
    "view",
]


def __getattr__(name: str) -> Any:
    if name not in ("apg", "export", "filters", "sysid"):  # which load flax or SciPy, so they wait
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return importlib.import_module(f"{__name__}.{name}")
