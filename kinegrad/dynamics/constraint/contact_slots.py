"""Contacts and their forces, rebuilt differentiably from the keys in the slots.

With its key held fixed, a contact point is a smooth function of the poses, so derivatives need not
run collision detection again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.collision import capacity, keys, narrow_phase
from kinegrad.dynamics.collision.contact_parameters import contact_margin, contact_parameters
from kinegrad.dynamics.collision.shapes.geometry import normalize_or, tangent_basis
from kinegrad.dynamics.constraint import friction_cones
from kinegrad.dynamics.constraint.friction_cones import FrictionCone
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point, body_twists
from kinegrad.numerics.arrays import cat, halves, jit, rows, take
from kinegrad.numerics.linalg import dot, matvec
from kinegrad.numerics.loops import fold
from kinegrad.numerics.rotations import cross


class Contact(NamedTuple):
    geoms: Array  # (2,)
    bodies: Array  # (2,)
    distance: Array
    pos: Array  # in the world
    frame: Array  # (3, 3): its rows are the normal and the tangents


def contact_frame(normal: Array, hint: Array) -> Array:
    """The contact frame. Its first tangent follows `hint`, unless that is zero or normal."""
    tangent = normalize_or(hint - normal * dot(normal, hint), tangent_basis(normal)[0])
    return jnp.stack([normal, tangent, cross(normal, tangent)])


def in_frame(s: Structure, frame: Array, angular: Array, linear: Array) -> Array:
    """A motion at a contact, in the coordinates of its friction cone."""
    motion = cat(matvec(frame, linear), matvec(frame, angular))
    return motion[..., : friction_cones.dimension(s)]


def twist_basis(frame: Array, moments: Array) -> Array:
    """(6, 6): the map from a twist to motion in a contact frame, whose axes have these moments."""
    return jnp.concatenate([cat(moments, frame), cat(frame, jnp.zeros((3, 3)))])


def _relative_motion(s: Structure, kin: Kinematics, contact: Contact, twists: Array) -> Array:
    """The motion of the second body relative to the first, at the contact and in its frame."""
    first, second = (
        at_point(take(twists, b), contact.pos - take(kin.origin, b)) for b in contact.bodies
    )
    return in_frame(s, contact.frame, second[0] - first[0], second[1] - first[1])


@jit
def friction_cone(model: Model, pair: Array, distance: Array, velocity: Array) -> FrictionCone:
    """The cone of a contact of this geom pair, whose `velocity` is given by `in_frame`."""
    s = model.structure
    first, second, condim, explicit = take(s.contact_pairs, pair)
    invweight = sum(
        take(model.body_invweight0[:, 0], take(s.geom_bodyid, geom)) for geom in (first, second)
    )
    error = distance - contact_margin(model, first, second, explicit)
    surface = contact_parameters(model, first, second, explicit)
    return friction_cones.build(model, surface, condim, jnp.asarray(invweight), error, velocity)


def locate(model: Model, kin: Kinematics, key: Array) -> Contact:
    """The contact with this key, as a differentiable function of the poses."""
    s, (pair, feature) = model.structure, keys.split(key)
    first, second = take(s.contact_pairs, pair)[:2]
    distance, pos, normal, hint = narrow_phase.rebuild(model, kin, pair, (first, second), feature)
    bodies = jnp.stack([take(s.geom_bodyid, first), take(s.geom_bodyid, second)])
    return Contact(jnp.stack([first, second]), bodies, distance, pos, contact_frame(normal, hint))


def rebuild(
    model: Model, kin: Kinematics, velocities: Array, key: Array
) -> tuple[Contact, FrictionCone]:
    """The contact with this key and its cone, which also depends on the bodies' velocities."""
    contact = locate(model, kin, key)
    velocity = _relative_motion(model.structure, kin, contact, velocities)
    return contact, friction_cone(model, keys.split(key)[0], contact.distance, velocity)


def jacobian(s: Structure, kin: Kinematics, contact: Contact) -> Array:
    """(dimension, nv): the contact's rows of `efc_J` under an elliptic cone."""
    first, second = (take(s.topology.moves, body) for body in contact.bodies)
    motion = at_point(kin.axes, contact.pos - rows(kin.origin, s.dof_bodyid))
    return (second - first) * in_frame(s, contact.frame, *motion).T


def force_in_frame(
    model: Model, kin: Kinematics, twists: Any, key: Array, change: Array | None = None
) -> tuple[Contact, Array]:
    """A contact, and the force and torque (6,) on its second body, in the contact's frame.

    twists: the bodies' velocities, and their accelerations before any noslip pass.
    change: what that pass adds to the force.
    """
    s, (contact, cone) = model.structure, rebuild(model, kin, twists[0], key)
    force = friction_cones.force(s, cone, _relative_motion(s, kin, contact, twists[1]))
    force = jnp.pad(force, (0, 6 - len(force)))
    return contact, force if change is None else force + change


def wrenches(
    model: Model,
    kin: Kinematics,
    qvel: Array,
    qacc: Array,
    all_keys: Array,
    changes: Array | None = None,
) -> Array:
    """(nbody, 6): the net contact torque and force on each body at `qacc`, about its origin."""
    s = model.structure
    twists = body_twists(s, kin, qvel), body_twists(s, kin, qacc)

    def add(totals: Array, key: Array, change: Array | None) -> Array:
        contact, local = force_in_frame(model, kin, twists, key, change)
        force, torque = (matvec(contact.frame.T, part) for part in halves(local))
        for body, sign in zip(contact.bodies, (-1, 1), strict=True):
            wrench = cat(torque + cross(contact.pos - take(kin.origin, body), force), force)
            totals = totals.at[body].add(sign * wrench, mode="drop", wrap_negative_indices=False)
        return totals

    totals = fold(keys.count(all_keys), add, jnp.zeros((s.nbody, 6)), all_keys, changes)
    return capacity.propagate_overflow(s, qacc, totals)


def joint_force(model: Model, kin: Kinematics, qvel: Array, qacc: Array, all_keys: Array) -> Array:
    """(nv,): J' f of all contacts at this acceleration, in O(n) and without forming J."""
    moves = model.structure.topology.moves
    return dot(kin.axes, moves.T @ wrenches(model, kin, qvel, qacc, all_keys))
