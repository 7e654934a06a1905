"""From the keys in the slots to contact forces. Every loop here skips the empty slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.arrays import cat, dot, halves, matvec, rows, symmetric, take
from kinegrad.dynamics.contact import cones, detection
from kinegrad.dynamics.contact.colliders import Shape, direction
from kinegrad.dynamics.contact.cones import Cone
from kinegrad.dynamics.contact.mixing import material
from kinegrad.dynamics.kinematics import Kinematics, at_point, body_twists
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.rotations import cross
from kinegrad.dynamics.structure import Structure

T = TypeVar("T")


class Contact(NamedTuple):
    geoms: Array  # (2,)
    bodies: Array  # (2,)
    distance: Array
    pos: Array  # in the world
    frame: Array  # (3, 3): its rows are the normal and the tangents


def _frame(normal: Array, hint: Array) -> Array:
    def flattened(v: Array) -> Array:
        return v - normal * dot(normal, v)

    default = jnp.where(jnp.abs(normal[1]) < 0.5, np.array([0.0, 1, 0]), np.array([0.0, 0, 1]))
    tangent = direction(flattened(hint), direction(flattened(default), 0.0))
    return jnp.stack([normal, tangent, cross(normal, tangent)])


def _in_frame(s: Structure, contact: Contact, angular: Array, linear: Array) -> Array:
    return cat(matvec(contact.frame, linear), matvec(contact.frame, angular))[
        ..., : cones.dimension(s)
    ]


def _relative(s: Structure, kin: Kinematics, contact: Contact, twists: Array) -> Array:
    """The motion of the second body against the first, at the contact and in its frame."""
    first, second = (
        at_point(take(twists, b), contact.pos - take(kin.origin, b)) for b in contact.bodies
    )
    return _in_frame(s, contact, second[0] - first[0], second[1] - first[1])


def rebuild(model: Model, kin: Kinematics, velocities: Array, key: Array) -> tuple[Contact, Cone]:
    """The contact with this key, as a differentiable function of poses and body velocities."""
    s = model.structure
    group, pair, point = take(detection.candidates(s), key)
    first, second, condim, explicit = take(s.contact_pairs, pair)
    margin = detection.margin_of(model, first, second, explicit)

    def picked(group: detection.Group) -> Callable[[Shape, Shape], Any]:
        def one_point(a: Shape, b: Shape) -> Any:
            found, wanted = group.collider(a, b), np.arange(group.points) == point
            return *(jnp.where(wanted, x.T, 0.0).sum(-1) for x in found[:3]), found.tangent

        return one_point

    shapes = detection.shape_of(model, kin, first), detection.shape_of(model, kin, second)
    distance, pos, normal, hint = jax.lax.switch(
        group, [*map(picked, detection.groups(s))], *shapes
    )
    bodies = jnp.stack([take(s.geom_bodyid, first), take(s.geom_bodyid, second)])
    contact = Contact(jnp.stack([first, second]), bodies, distance, pos, _frame(normal, hint))
    invweight = sum(take(model.body_invweight0[:, 0], b) for b in bodies)
    surface, velocity = (
        material(model, first, second, explicit),
        _relative(s, kin, contact, velocities),
    )
    return contact, cones.build(
        model, surface, condim, jnp.asarray(invweight), distance - margin, velocity
    )


def if_filled(key: Array, compute: Callable[[], T]) -> T:
    """`compute()`, or zeros for an empty slot."""
    compute = jax.jit(compute)
    found: T = jax.lax.cond(
        key >= 0, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))
    )
    return found


def force_in_frame(model: Model, kin: Kinematics, twists: Any, key: Array) -> tuple[Contact, Array]:
    """A contact, and the force and torque (6,) on its second body.

    `twists` are the bodies' velocities and accelerations.
    """
    s, (contact, cone) = model.structure, rebuild(model, kin, twists[0], key)
    force = cones.force(s, cone, _relative(s, kin, contact, twists[1]))
    return contact, jnp.pad(force, (0, 6 - len(force)))


@library_kernel  # so that reverse mode recomputes a slot, and stores nothing for it
def _body_wrenches(model: Model, kin: Kinematics, twists: Any, key: Array) -> Array:
    contact, local = force_in_frame(model, kin, twists, key)
    force, torque = (matvec(contact.frame.T, part) for part in halves(local))
    first, second = (
        jnp.where(
            (np.arange(model.structure.nbody) == body)[:, None],
            cat(torque + cross(contact.pos - take(kin.origin, body), force), force),
            0.0,
        )
        for body in contact.bodies
    )
    return second - first


def joint_force(model: Model, kin: Kinematics, qvel: Array, qacc: Array, keys: Array) -> Array:
    """(nv,): the force of all contacts at this acceleration, in O(n) and with no Jacobian."""
    s = model.structure
    twists = body_twists(s, kin, qvel), body_twists(s, kin, qacc)

    def add(total: Array, key: Array) -> tuple[Array, None]:
        return jax.lax.cond(
            key >= 0, lambda: total + _body_wrenches(model, kin, twists, key), lambda: total
        ), None

    return dot(kin.axes, s.topology.moves.T @ jax.lax.scan(add, jnp.zeros((s.nbody, 6)), keys)[0])


class Slots(NamedTuple):
    """The contacts as the solver sees them. Each field has a leading axis of slots."""

    keys: Array
    jacobian: Array  # (slots, dimension, nv)
    cone: Cone

    def fold(self, add: Callable[[T, Array, Cone], T], start: T, differentiable: bool = False) -> T:
        """Apply `add(total, jacobian, cone)` for each filled slot."""

        def add_slot(total: T, slot: Slots) -> tuple[T, None]:
            return jax.lax.cond(
                slot.keys >= 0, lambda: add(total, slot.jacobian, slot.cone), lambda: total
            ), None

        def add_next(carry: tuple[Array, T]) -> tuple[Array, T]:
            slot = jax.tree.map(lambda x: take(x, carry[0]), self)
            return carry[0] + 1, add(carry[1], slot.jacobian, slot.cone)

        count = jnp.sum(self.keys >= 0, dtype=jnp.int32)
        total: T = (
            jax.lax.scan(add_slot, start, self)[0]
            if differentiable  # reverse mode cannot cross a loop of run-time length
            else jax.lax.while_loop(
                lambda carry: carry[0] < count, add_next, (jnp.int32(0), start)
            )[1]
        )
        return total

    def linearize(
        self, s: Structure, qacc: Array, differentiable: bool = False
    ) -> tuple[Array, Array]:
        """The joint force at this acceleration, and minus its derivative."""

        def add(total: tuple[Array, Array], jacobian: Array, cone: Cone) -> tuple[Array, Array]:
            acceleration = matvec(jacobian, qacc)
            weighted = cones.stiffness(s, cone, acceleration) @ jacobian
            lower = np.tril_indices(s.nv)
            terms = dot(rows(jacobian.T, lower[0]), rows(weighted.T, lower[1]))
            return total[0] + cones.force(s, cone, acceleration) @ jacobian, total[1] + terms

        force, lower = self.fold(
            add, (jnp.zeros(s.nv), jnp.zeros(s.nv * (s.nv + 1) // 2)), differentiable
        )
        places = np.cumsum(np.tri(s.nv, dtype=int)).reshape(s.nv, s.nv) - 1
        return force, symmetric(rows(lower, places))


def gather(model: Model, kin: Kinematics, qvel: Array, keys: Array) -> Slots:
    s, velocities = model.structure, body_twists(model.structure, kin, qvel)

    def describe(key: Array) -> tuple[Array, Cone]:
        contact, cone = rebuild(model, kin, velocities, key)
        sign = take(s.topology.moves, contact.bodies[1]) - take(s.topology.moves, contact.bodies[0])
        motion = at_point(kin.axes, contact.pos - rows(kin.origin, s.dof_bodyid))
        return _in_frame(s, contact, *motion).T * sign, cone

    return Slots(keys, *jax.lax.map(lambda key: if_filled(key, lambda: describe(key)), keys))
