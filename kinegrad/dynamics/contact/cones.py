"""One contact's force as a function of its acceleration.

Vectors are in the contact's frame: normal, two tangents, then spin and two rolls, cut to the
model's largest `condim`. A contact of a smaller `condim` has zero friction in the rest.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import cat, dot, length, symmetric
from kinegrad.dynamics.constraints import Tuning, soften
from kinegrad.dynamics.contact.mixing import Material
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.structure import Structure


class Cone(NamedTuple):
    reference: Array  # acceleration
    weight: Array  # of the normal, or of each edge of a pyramid
    friction: Array  # one fewer than `reference`
    slope: Array  # the first coefficient of friction, over the square root of `impratio`


def dimension(s: Structure) -> int:
    return max(int(s.contact_pairs[:, 2].max()), 3)


def build(
    model: Model, material: Material, condim: Array, invweight: Array, error: Array, velocity: Array
) -> Cone:
    """`error` is the distance less the margin, and `invweight` the sum of the two bodies'."""
    s, sliding = model.structure, material.friction[0]
    used = np.arange(1, len(velocity)) < condim
    friction, slope = (
        jnp.where(used, material.friction[: len(used)], 0.0),
        sliding * jax.lax.rsqrt(model.impratio),
    )
    solref = jnp.tile(material.solref, (len(velocity), 1))
    if s.elliptic:
        own = (material.solreffriction != 0).any() & (np.arange(len(velocity)) > 0)
        solref = jnp.where(own[:, None], material.solreffriction, solref)
    else:  # without friction, the first two edges coincide and share the normal's weight
        invweight *= 2 * jnp.where(condim > 1, slope**2 * (1 + sliding**2), 1.0)
    errors = jnp.pad(error[None], (0, len(used)))
    reference, weight = soften(
        s, Tuning(solref, material.solimp, invweight), errors, error, velocity
    )
    return Cone(reference, weight, friction, slope)


def _edge_pulls(cone: Cone, acceleration: Array) -> Array:
    lag = cone.reference - acceleration
    pulls = lag[0] + np.array([[1], [-1]]) * cone.friction * lag[1:]
    return jnp.where((cone.friction > 0) | (np.arange(len(cone.friction)) == 0), pulls, 0.0)


def _elliptic_zones(cone: Cone, acceleration: Array) -> tuple[Array, Array, Array, Array]:
    """Whether the contact sticks or slides, its scaled tangential lag, and its slide's excess."""
    lag = cone.reference - acceleration
    normal, tangential = cone.slope * lag[0], cone.friction * lag[1:]
    sticks = (normal > 0) & (length(tangential) <= cone.slope * normal)
    excess = normal + cone.slope * length(tangential)
    return sticks, ~sticks & (excess > 0), tangential, excess


def force(s: Structure, cone: Cone, acceleration: Array) -> Array:
    if not s.elliptic:
        pulls = _edge_pulls(cone, acceleration)
        edges = cone.weight * jnp.where(pulls > 0, pulls, 0.0)
        return cat(edges.sum()[None], cone.friction * (edges[0] - edges[1]))
    sticks, slides, tangential, excess = _elliptic_zones(cone, acceleration)
    stuck = cat(cone.reference[:1] - acceleration[:1], cone.friction * tangential / cone.slope**2)
    heading = tangential * jax.lax.rsqrt(jnp.where(slides, dot(tangential, tangential), 1.0))
    sliding = (
        excess / (cone.slope * (1 + cone.slope**2)) * cat(jnp.ones(1), cone.friction * heading)
    )
    return cone.weight * jnp.where(sticks, stuck, jnp.where(slides, sliding, 0.0))


def stiffness(s: Structure, cone: Cone, acceleration: Array) -> Array:
    """Minus the derivative of `force`."""
    return symmetric(-jax.jacfwd(force, 2)(s, cone, acceleration))


def bends(s: Structure, cone: Cone, before: Array, after: Array) -> Array:
    """Whether the force may be other than linear between two accelerations."""
    if not s.elliptic:
        return jnp.any((_edge_pulls(cone, before) > 0) != (_edge_pulls(cone, after) > 0))
    (stuck, slid, _, _), (sticks, slides, _, _) = (
        _elliptic_zones(cone, x) for x in (before, after)
    )
    return slid | slides | (stuck != sticks)
