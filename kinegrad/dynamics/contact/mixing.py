"""The friction and softness of a contact, from those of its two geoms or of its explicit pair."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import clamp, rows, take
from kinegrad.dynamics.parameters import Model

_LEAST_FRICTION = 1e-5  # mjMINMU
_GEOMETRIC, _MINIMUM = 1, 2  # mjtFricMix


class Material(NamedTuple):
    friction: Array  # (5,): two sliding, one spinning and two rolling coefficients
    solref: Array
    solimp: Array
    solreffriction: Array  # zero, unless an explicit pair has its own


def _mixed(model: Model, a: Material, b: Material) -> Material:
    friction = jnp.maximum(a.friction, b.friction)
    if model.structure.fricmix == _MINIMUM:
        friction = jnp.minimum(a.friction, b.friction)
    elif model.structure.fricmix == _GEOMETRIC:
        friction = jnp.sqrt(clamp(a.friction * b.friction, _LEAST_FRICTION**2, jnp.inf))
    standard = (a.solref[0] > 0) & (b.solref[0] > 0)
    solref = jnp.where(standard, (a.solref + b.solref) / 2, jnp.minimum(a.solref, b.solref))
    return Material(friction, solref, (a.solimp + b.solimp) / 2, a.solreffriction)


def _choose(condition: Array, yes: Material, no: Material) -> Material:
    chosen: Material = jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
    return chosen


def material(model: Model, first: Array, second: Array, explicit: Array) -> Material:
    def of_geom(geom: Array) -> Material:
        friction = rows(take(model.geom_friction, geom), np.array([0, 0, 1, 2, 2]))
        return Material(
            friction, take(model.geom_solref, geom), take(model.geom_solimp, geom), jnp.zeros(2)
        )

    a, b, priority = of_geom(first), of_geom(second), model.structure.geom_priority
    lead = take(priority, first) - take(priority, second)
    found = _choose(lead == 0, _mixed(model, a, b), _choose(lead > 0, a, b))
    if len(model.pair_margin):
        given = (
            model.pair_friction,
            model.pair_solref,
            model.pair_solimp,
            model.pair_solreffriction,
        )
        found = _choose(explicit < 0, found, Material(*(take(x, explicit) for x in given)))
    return found._replace(friction=clamp(found.friction, _LEAST_FRICTION, jnp.inf))
