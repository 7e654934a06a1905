"""Contacts that act for the share of a step that they last, as `kg.ContinuousImpacts` asks.

MuJoCo samples a contact's force once in each step. The force jumps where the contact begins and has
a kink where it ends, so the motion depends on where the samples fall: it is a sawtooth. Here the
force is averaged over the distances that the contact passes through in the nearby steps, under a
cubic B-spline. That filter removes the frequency of the steps and all of its harmonics. Its width
is the distance covered in a step, so it vanishes as the step does.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint.rows import SolverParameters, softness
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point
from kinegrad.numerics.arrays import clamp, map_if_many, rows
from kinegrad.numerics.linalg import length, matvec

_REACH = 2  # [steps], of the B-spline on either side
_MIN_WIDTH = 1e-9  # [m]
_MIN_SHARE = 1e-12
_MIN_SPRING = 1e-6  # [1/s²]
# [m/s²]. A contact ends when its reference acceleration falls below the free one, which the solver
# finds. That is taken to be 0 only where a step changes the reference by far more than this.
_USUAL_ACCELERATION = 17.0


class Onset(NamedTuple):
    share: Array  # of the filter's weight, during which the contact acts
    error: Array  # the mean of the distance less the margin, over that share
    violation: Array  # at which to take the impedance


def _integrals(x: Array) -> tuple[Array, Array]:
    """The first and the second integral of the cubic B-spline, from far below up to `x`."""
    tail = -jnp.abs(x)
    outer, inner = clamp(tail + 2, 0, 2), clamp(tail + 1, 0, 1)
    first, second = (outer**4 - 4 * inner**4) / 24, (outer**5 - 4 * inner**5) / 120
    return jnp.where(x < 0, first, 1 - first), jnp.where(x < 0, second, second + x)


def onset(s: Structure, normal: SolverParameters, error: Array, velocity: Array) -> Onset:
    """For one contact, with this distance less its margin, and this normal velocity."""
    deep = softness(s, normal, 1.0, 1.0, 0.0)
    spring, depth = jnp.maximum(-deep.aref, _MIN_SPRING), jnp.minimum(error, 0.0)
    # The speed at which it began, as its energy tells, so that the filter keeps its width.
    width = jnp.sqrt(s.substep**2 * (velocity**2 + spring * depth**2) + _MIN_WIDTH**2)
    release = _USUAL_ACCELERATION**2 / (spring * width)
    edge = jnp.minimum((release - deep.damping * velocity) / spring, 0.0)
    share, ramp = _integrals((edge - error) / width)
    share = jnp.maximum(share, _MIN_SHARE)
    violation = jnp.sqrt(depth**2 + (s.substep * velocity) ** 2 + _MIN_WIDTH**2)
    return Onset(share, edge - width * ramp / share, violation)


def looking_ahead(model: Model, kin: Kinematics, twists: Array) -> Model:
    """The model to detect contacts with. Its margins reach as far as the filter does."""
    s = model.structure
    if s.impacts is None:
        return model

    def speed(twist: Array, pos: Array, rot: Array, offset: Array, size: Array) -> Array:
        omega, velocity = at_point(twist, pos + matvec(rot, offset))
        return length(velocity) + length(omega) * length(size)

    of_bodies = (rows(x, s.geom_bodyid) for x in (twists, kin.pos, kin.rot))
    sizes = jnp.where((s.geom_type == GeomType.SPHERE)[:, None], 0.0, model.geom_size)
    reach = _REACH * s.substep * map_if_many(speed, *of_bodies, model.geom_pos, sizes)
    of_pairs = rows(reach, np.stack([s.pair_geom1, s.pair_geom2])).sum(0)
    margins = model.geom_margin + reach, model.pair_margin + of_pairs
    return dataclasses.replace(model, geom_margin=margins[0], pair_margin=margins[1])
