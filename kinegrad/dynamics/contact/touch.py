"""A touch sensor: the normal force of the contacts whose outward ray meets its site."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import dot, matvec
from kinegrad.dynamics.contact import loops, slots
from kinegrad.dynamics.contact.colliders import Geom
from kinegrad.dynamics.contact.keys import count
from kinegrad.dynamics.kinematics import Kinematics, body_twists
from kinegrad.dynamics.parameters import Model

_X, _Y, _Z = np.eye(3)


def _meets(start: Array, ray: Array, *quadrics: np.ndarray) -> Array:
    """Whether the ray has a point x with |scale * x| <= 1 for each of these scales."""
    first, last = jnp.zeros(()), jnp.array(jnp.inf)
    for scale in quadrics:
        p, d = start * scale, ray * scale
        a = dot(d, d) + 1e-20  # a parallel ray is inside for ever, or never
        middle, room = -dot(p, d) / a, dot(p, d) ** 2 - a * (dot(p, p) - 1)
        half = jnp.where(room >= 0, jnp.sqrt(jnp.abs(room)) / a, -jnp.inf)
        first, last = jnp.maximum(first, middle - half), jnp.minimum(last, middle + half)
    return first <= last


def _hits(kind: int, size: np.ndarray, start: Array, ray: Array) -> Array:
    if kind == Geom.BOX:
        return _meets(start, ray, *np.diag(1 / size))
    if kind in (Geom.SPHERE, Geom.ELLIPSOID):
        return _meets(start, ray, 1 / (size if kind == Geom.ELLIPSOID else size[[0, 0, 0]]))
    hit = _meets(start, ray, (_X + _Y) / size[0], _Z / size[1])
    for end in (size[1], -size[1]) if kind == Geom.CAPSULE else ():
        hit |= _meets(start - end * _Z, ray, np.ones(3) / size[0])
    return hit


def normal_force(
    model: Model,
    kin: Kinematics,
    qvel: Array,
    qacc: Array,
    keys: Array,
    site: int,
    position: Array,
    rot: Array,
) -> Array:
    s, body = model.structure, model.structure.site_bodyid[site]
    if not len(keys):
        return jnp.zeros(())
    twists = body_twists(s, kin, qvel), body_twists(s, kin, qacc)

    def felt(key: Array, features: Any) -> Array:
        contact, force = slots.force_in_frame(model, kin, twists, key, features)
        outward = jnp.where(contact.bodies[1] == body, -contact.frame[0], contact.frame[0])
        local = (matvec(rot.T, x) for x in jax.lax.stop_gradient((contact.pos - position, outward)))
        inside = _hits(s.site_type[site], s.site_size[site], *local)
        return jnp.where(jnp.any(contact.bodies == body) & inside, force[0], 0.0)

    filled = keys, slots.touches(model, kin, keys)
    return loops.fold(count(keys), lambda total, *slot: total + felt(*slot), jnp.zeros(()), *filled)
