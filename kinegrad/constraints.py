"""Constraints for `mpc.plan` and `mpc.Controller`. See docs/constraints.md."""

from kinegrad.control.constraint_library import (
    clearance,
    equality,
    goal,
    inequality,
    joint_bounds,
    reach,
    speed_bounds,
)
from kinegrad.control.constraint_terms import Constraint
from kinegrad.control.spacing import separated as separation

__all__ = [
    "Constraint",
    "clearance",
    "equality",
    "goal",
    "inequality",
    "joint_bounds",
    "reach",
    "separation",
    "speed_bounds",
]
