"""MuJoCo's contact sensor, which matches contacts, reduces them to a few, and reports on those."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision import detection, keys
from kinegrad.dynamics.collision.contact_parameters import contact_margin
from kinegrad.dynamics.collision.pairs import mujoco_ranks
from kinegrad.dynamics.constraint import contact_slots
from kinegrad.dynamics.constraint.contact_slots import Contact
from kinegrad.dynamics.model.enums import GeomType, ObjType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.bodies import subtree
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, clamp, halves, take
from kinegrad.numerics.linalg import dot, length, matvec
from kinegrad.numerics.rotations import cross

_MIN_DISTANCE, _MAX_FORCE, _NET_FORCE = 1, 2, 3  # the reductions, of which 0 takes the first ones
_FIELD_SIZES = (1, 3, 3, 1, 3, 3, 3, 3, 3)  # of mjtConDataField
_FAR = 1e30


class _Match(NamedTuple):
    """One contact, seen from the sensor's first object to its second."""

    found: Array  # 1 or 0
    force: Array  # in the contact's frame, as are the torque and the velocities
    torque: Array
    distance: Array  # (1,)
    pos: Array
    normal: Array
    tangent: Array
    velocity: Array
    angular_velocity: Array


def _members(s: Structure, kind: int, index: int) -> np.ndarray:
    """(ngeom,): whether each geom belongs to an object. All belong to a site, and to none."""
    if kind == ObjType.GEOM:
        return np.asarray(np.arange(s.ngeom) == index)
    if kind in (ObjType.BODY, ObjType.XBODY):
        return np.isin(s.geom_bodyid, [index] if kind == ObjType.BODY else subtree(s, index))
    return np.ones(s.ngeom, bool)


def _directions(s: Structure, sensor: int) -> np.ndarray:
    """For each pair of geoms: 1 if it matches, -1 if it does in reverse, or else 0."""
    first = _members(s, s.sensor_objtype[sensor], s.sensor_objid[sensor])
    second = _members(s, s.sensor_reftype[sensor], s.sensor_refid[sensor])
    a, b = s.contact_pairs[:, :2].T
    return np.where(first[a] & second[b], 1.0, np.where(first[b] & second[a], -1.0, 0.0))


def _is_in_site(s: Structure, site: int, x: Array) -> Array:
    kind, size = s.site_type[site], s.site_size[site]
    if kind == GeomType.BOX:
        return jnp.all(jnp.abs(x) < size)
    if kind == GeomType.CYLINDER:
        return jnp.logical_and(length(x[:2]) < size[0], jnp.abs(x[2]) < size[1])
    if kind == GeomType.CAPSULE:
        x -= clamp(x[2], -size[1], size[1]) * np.eye(3)[2]
    return jnp.less(length(x / (size if kind == GeomType.ELLIPSOID else size[0])), 1)


def _net(matches: _Match) -> _Match:
    """One contact in the world's axes, at the centre of force, with the same effect as them all."""
    found, force, torque, _, pos, normal, tangent, *_ = matches
    axes = jnp.stack([normal, tangent, cross(normal, tangent)], 2)
    weights, force = length(force), matvec(axes, force)
    centre = weights @ pos / jnp.maximum(weights.sum(), 1e-15)
    torque = (matvec(axes, torque) + cross(pos - centre, force)).sum(0)
    x, y, zero = jnp.any(found > 0) * np.diag([1.0, 1, 0])
    return _Match(found.sum(0), force.sum(0), torque, zero[:1], centre, x, y, zero, zero)


def read(
    model: Model,
    kin: Kinematics,
    twists: Any,
    found: Array,
    noslip: Array | None,
    sensor: int,
    site: Any,
) -> Array:
    """twists: as for `force_in_frame`. site: the position and the rotation of one, or None."""
    s, directions = model.structure, _directions(model.structure, sensor)
    wanted, reduction, number = s.sensor_intprm[sensor, :3].tolist()
    if not directions.any():
        return jnp.zeros(s.sensor_dim[sensor])

    def describe(pair: Array, contact: Contact, wrench: Array, counts: Any) -> tuple[_Match, Array]:
        sign = take(directions, pair)
        counts &= sign != 0
        if site is not None:
            counts &= _is_in_site(
                s, s.sensor_objid[sensor], matvec(site[1].T, contact.pos - site[0])
            )
        first, second = (
            at_point(take(twists[0], b), contact.pos - take(kin.origin, b)) for b in contact.bodies
        )
        rates = [matvec(contact.frame, second[k] - first[k]) for k in (1, 0)]
        force, torque, *rates = (x * jnp.stack([1, 1, sign]) for x in (*halves(wrench), *rates))
        match = _Match(
            jnp.ones(1),
            force,
            torque,
            contact.distance[None],
            contact.pos,
            *(sign * contact.frame[:2]),
            *rates,
        )
        by_size = {_MIN_DISTANCE: contact.distance, _MAX_FORCE: -dot(force, force)}
        order = by_size.get(reduction, take(1.0 * mujoco_ranks(s), pair))
        return jax.tree.map(lambda x: jnp.where(counts, x, 0.0), match), order

    def touching(key: Array, change: Array | None) -> Any:
        contact, force = contact_slots.force_in_frame(model, kin, twists, key, change)
        return describe(keys.split(key)[0], contact, force, True)

    parts = [loops.each(keys.count(found), touching, found, noslip, otherwise=loops.zeros)]
    validity = jnp.ones(())
    if (gapped := (directions != 0) & detection.has_gap(s)).any():
        few, near, validity = detection.within_gaps(model, kin, gapped)

        def apart(key: Array) -> Any:
            pair = take(np.flatnonzero(gapped).astype(np.int32), keys.split(key)[0])
            contact = contact_slots.locate(few, kin, key)
            first, second, _, explicit = take(s.contact_pairs, pair)
            margin = contact_margin(model, first, second, explicit)
            return describe(pair, contact, jnp.zeros(6), contact.distance >= margin)

        parts.append(loops.each(keys.count(near), apart, near, otherwise=loops.zeros))
    matches, order = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
    chosen = np.repeat([wanted >> k & 1 for k in range(len(_FIELD_SIZES))], _FIELD_SIZES) > 0
    if reduction == _NET_FORCE:
        return validity * jnp.pad(cat(*_net(matches))[chosen], (0, (number - 1) * chosen.sum()))

    table = cat(*matches._replace(found=matches.found * matches.found.sum()))[:, chosen]

    def next_best(order: Array, _: None) -> tuple[Array, Array]:
        best = jax.lax.argmin(order, 0, jnp.int32)
        return order.at[best].set(_FAR), jnp.where(take(order, best) < _FAR, take(table, best), 0.0)

    order = jax.lax.stop_gradient(jnp.where(matches.found[:, 0] > 0, order, _FAR))
    return validity * jnp.ravel(jax.lax.scan(next_best, order, length=number)[1])
