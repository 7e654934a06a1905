"""Walking on four legs.

The weights are for residuals in units of the leg's length, gravity and the robot's mass, so robots
that differ only in size walk alike (Alexander and Jayes 1983, dynamic similarity).
"""

from __future__ import annotations

import numpy as np

from kinegrad.control.costs.terms import Term
from kinegrad.control.costs.walking import shared_terms
from kinegrad.control.costs.walking.command import Command
from kinegrad.dynamics.legged.gaits import Gait
from kinegrad.dynamics.legged.legs import Legs

_VELOCITY = (450.0, 450.0, 10.0)
_TURN = (17.0, 17.0, 500.0)
_HEIGHT = 150.0
_UPRIGHT = 200.0
_CLEARANCE = 300.0
_PLACEMENT = 20.0
_LEG_POSTURE, _OTHER_POSTURE = 0.5, 20.0
_JOINT_VELOCITY = 0.2
_EFFORT = 70.0
_OTHER_ACCELERATION = 100.0  # that which costs another joint as much as a unit torque costs a leg's


def terms(legs: Legs, command: Command, gait: Gait) -> list[Term]:
    length, time = legs.length, legs.time_scale
    in_leg = np.zeros(len(legs.inertia), bool)
    in_leg[np.concatenate(legs.dofs)] = True
    torque = legs.mass * legs.gravity * length
    of_others = np.clip(_OTHER_ACCELERATION * legs.inertia / time**2, 1e-6 * torque, torque)
    effort = _EFFORT / np.where(in_leg, torque, of_others) ** 2
    return [
        shared_terms.velocity(legs, command, np.array(_VELOCITY) * (time / length) ** 2),
        shared_terms.turn(legs, command, np.array(_TURN) * time**2),
        shared_terms.height(legs, _HEIGHT / length**2),
        shared_terms.upright(legs, _UPRIGHT),
        shared_terms.foot_clearance(legs, command, gait, _CLEARANCE / length**2, rests=True),
        shared_terms.foot_placement(legs, command, gait, _PLACEMENT / length**2),
        shared_terms.posture(legs, np.where(in_leg, _LEG_POSTURE, _OTHER_POSTURE)),
        shared_terms.joint_velocity(legs, np.full(len(in_leg), _JOINT_VELOCITY * time**2)),
        shared_terms.effort(legs, command, gait, effort, rests=True),
    ]
