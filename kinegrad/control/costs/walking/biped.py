"""Walking on two legs.

The weights are for residuals in units of the robot's mass, gravity and the height of its centre of
mass, so robots that differ only in size walk alike. They mostly weigh positions, since the speeds
of light bodies would call for feedback too quick to survive an uncertain delay.
"""

from __future__ import annotations

import numpy as np

from kinegrad.control.costs.terms import Term
from kinegrad.control.costs.walking import biped_terms, shared_terms
from kinegrad.control.costs.walking.biped_terms import SoftGait
from kinegrad.control.costs.walking.command import Command
from kinegrad.dynamics.legged.biped_stance import BipedStance
from kinegrad.dynamics.legged.gaits import Gait

_LEAST_SOLE = 0.02
_MIN_SEPARATION = 0.55  # of the usual distance between the feet

_VELOCITY = (600.0, 300.0, 30.0)
_TURN = 40.0
_HEIGHT = 300.0
_UPRIGHT = 100.0
_CLEARANCE = 3000.0
_PLACEMENT = 200.0
_SOLE = (10.0, 10.0, 200.0)
_SEPARATION = 1000.0
_LIMITS = 300.0
_LEG_POSTURE = 1.0
_OTHER_POSTURE, _LEAST_INERTIA = 300.0, 1e-3  # the weight is times the root of a joint's inertia
_JOINT_VELOCITY = 3.0  # of each joint's kinetic energy
_EFFORT = 0.3  # of each squared torque over its joint's inertia


def terms(legs: BipedStance, command: Command, gait: Gait) -> list[Term]:
    length, time, gait = legs.com[2], legs.pendulum_time, SoftGait(*gait)
    orbit = biped_terms.orbit_of(legs, command, gait)
    torque, inertia = legs.mass * legs.gravity * length, legs.mass * length**2
    free_inertia = legs.free_inertia / inertia
    of_others = _OTHER_POSTURE * np.sqrt(np.maximum(legs.inertia / inertia, _LEAST_INERTIA))
    separation = _MIN_SEPARATION * np.ptp(legs.footprints[:, 1])
    has_sole = legs.sole_size[:, :1] > _LEAST_SOLE * length  # a ball may roll
    return [
        biped_terms.velocity(orbit, np.array(_VELOCITY) * (time / length) ** 2),
        biped_terms.turn(orbit, _TURN * time**2),
        shared_terms.height(legs, _HEIGHT / length**2),
        shared_terms.upright(legs, _UPRIGHT),
        shared_terms.foot_clearance(legs, command, gait, _CLEARANCE / length**2, rests=False),
        biped_terms.foot_placement(orbit, _PLACEMENT / length**2),
        biped_terms.foot_orientation(legs, orbit, np.where(has_sole, _SOLE, (0, 0, _SOLE[2]))),
        biped_terms.foot_separation(legs, separation, _SEPARATION / length**2),
        biped_terms.joint_limits(legs, _LIMITS),
        shared_terms.posture(legs, np.where(legs.in_leg, _LEG_POSTURE, of_others)),
        shared_terms.joint_velocity(legs, _JOINT_VELOCITY * time**2 * free_inertia),
        biped_terms.effort(legs, gait, _EFFORT / (torque**2 * free_inertia)),
    ]
