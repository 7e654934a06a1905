"""Walking on two legs."""

from __future__ import annotations

import numpy as np

from kinegrad import checks
from kinegrad.control.costs.terms import Term
from kinegrad.control.costs.walking import shared_terms
from kinegrad.control.costs.walking.gaits import Command, Gait
from kinegrad.dynamics.queries.legs import Legs, crouched
from kinegrad.dynamics.system import System

_MAX_EXTENSION = 0.93


def stance(sys: System, legs: Legs) -> Legs:
    """The pose to walk in."""
    if legs.extension <= _MAX_EXTENSION:
        return legs
    return crouched(sys, legs, legs.length * (1 - _MAX_EXTENSION / legs.extension))


def gait(legs: Legs, name: str | None) -> Gait:
    if name not in (None, "walk"):
        raise checks.unknown_name("gait on two legs", name, ["walk"])
    return Gait(0.5 * (legs.side < 0), 0.37 / legs.time_scale, 0.6, 0.09 * legs.length)


def terms(legs: Legs, command: Command, gait: Gait) -> list[Term]:
    length, time, each = legs.length, legs.time_scale, np.ones(len(legs.inertia))
    return [
        shared_terms.velocity(legs, command, np.array([800, 80, 40]) * (time / length) ** 2),
        shared_terms.turn(legs, command, np.array([12, 12, 200]) * time**2),
        shared_terms.height(legs, 350 / length**2),
        shared_terms.upright(legs, 300.0),
        shared_terms.foot_clearance(legs, command, gait, 3500 / length**2, rests=False),
        shared_terms.foot_placement(legs, command, gait, 50 / length**2),
        shared_terms.posture(legs, 10 * each),
        shared_terms.joint_velocity(legs, 0.6 * time**2 * each),
        shared_terms.effort(legs, 5 / (legs.mass * legs.gravity * length) ** 2 * each),
    ]
