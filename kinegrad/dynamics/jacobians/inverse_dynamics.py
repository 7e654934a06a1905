"""The derivatives of RNEA in closed form (Singh, Russell and Wensing 2022), with contacts.

The torque of dof i is S_i' times the net wrench on all that it moves. A change in dof j displaces
those bodies by the twist S_j, and adds one twist to all their velocities and one to all their
accelerations. The wrench on a subtree therefore changes by a *composite* matrix times those
twists, and each entry of a Jacobian is one short inner product, as in CRBA.

An anchored contact joins the composite matrices. One between two moving bodies is added afterwards,
to the rows and columns of the dofs that move them. The code is loops over bodies and dofs, so that
its size hardly grows with the model.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.jacobians.contacts import (
    ContactJacobian,
    ContactJacobians,
    can_anchor,
    can_couple,
)
from kinegrad.dynamics.jacobians.spatial import cross_force, cross_motion, shifted, spatial_inertia
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.bodies import Bodies
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, halves, rows, take
from kinegrad.numerics.linalg import dot, matmul, matvec, outer
from kinegrad.numerics.rotations import cross, skew

_UNRELATED, _ABOVE, _CARRIED = range(3)  # where the dof of a row is, from that of a column


class InverseDynamicsJacobians(NamedTuple):
    """(nv, nv) each, transposed, so that a row belongs to one input.

    The first three are the derivatives of the torque that rigid bodies need for `qacc`, less the
    torque of contacts and of `xfrc_applied`. Armature counts only in `mass`.
    """

    position: Array
    velocity: Array
    acceleration: Array
    mass: Array
    mass_rate: Array  # the derivative of M @ `vector` in the position


class _Composite(NamedTuple):
    """The terms of a body that add up over a subtree, about its origin."""

    mass: Array
    moment: Array
    inertia: Array  # (3, 3)
    momentum: Array  # linear
    coriolis: Array  # (3, 3): the torque for an angular velocity that is added to the subtree
    external_force: Array
    external_stiffness: Array  # (3, 3): the torque that a rotation leaves behind in the world
    wrench: Array  # the net wrench that the motion needs
    vector_wrench: Array  # the inertia times the twist of `vector`

    def packed(self) -> Array:
        return cat(*(x.ravel() for x in self))

    @staticmethod
    def unpacked(row: Array) -> _Composite:
        shapes = (), (3,), (3, 3), (3,), (3, 3), (3,), (3, 3), (6,), (6,)
        parts = jax.lax.split(row, [math.prod(shape) for shape in shapes])
        return _Composite(*map(jnp.reshape, parts, shapes))


class _DofTerms(NamedTuple):
    """What one dof contributes to its column and its row."""

    twists: Array  # (6, 6), as `_inputs` takes them
    wrenches: Array  # (5, 6): for each Jacobian, the change in the wrench on its subtree
    projection: Array  # (24,): S' times its composite matrix


class _Subtree(NamedTuple):
    """The bodies that a dof moves. They are consecutive, since MuJoCo numbers them depth first."""

    first: Array
    last: Array

    def holds(self, body: Array) -> Array:
        return (self.first <= body) & (body <= self.last)


def _subtrees(s: Structure) -> _Subtree:
    last = (s.topology.moves.T * np.arange(s.nbody)).max(1)
    return _Subtree(jnp.asarray(s.dof_bodyid, jnp.int32), jnp.asarray(last, jnp.int32))


def _last_dof(masks: np.ndarray) -> np.ndarray:
    """For each mask of a chain of dofs, its row in the result of `_chain_motions`."""
    last: np.ndarray = (masks * np.arange(1, masks.shape[1] + 1)).max(1).astype(np.int32)
    return last


def carried_axes(s: Structure) -> np.ndarray:
    """[j, i]: whether displacing dof j carries the axis of dof i along, as within a ball joint."""
    carried = s.topology.dof_ancestors.T > 0
    for dofs in s.topology.quat_dof:
        carried[np.ix_(dofs, dofs)] = True
    return carried


def _chain_motions(s: Structure, kin: Kinematics, rates: Array) -> Array:
    """(1 + nv, 4, 6): the motion of the world, and of the chain that ends at each dof.

    That is its twist for each of three `rates` (nv, 3), the first of which is the velocity, and
    then its acceleration at constant velocity.
    """
    chains = np.pad(s.topology.dof_ancestors, ((1, 0), (0, 0)))
    own = rates[:, :, None] * kin.axes[:, None]
    twists = jnp.tensordot(chains, own, 1)
    bias = cross_motion(rows(twists[:, 0], _last_dof(s.topology.moves_axis)), own[:, 0])
    return jnp.concatenate([twists, (chains @ bias)[:, None]], 1)


def _subtree_sums(s: Structure, of_bodies: Array) -> Array:
    """(nbody, k): the sum of these rows over each body's subtree."""
    if loops.is_parallel():
        return jnp.matmul(s.topology.body_ancestors.T, of_bodies)

    def add_to_parent(sums: Array, link: Array) -> tuple[Array, None]:
        child = take(sums, link[0])
        return sums.at[link[1]].add(child, mode="drop", wrap_negative_indices=False), None

    links = np.stack([np.arange(s.nbody), s.body_parentid], 1)[:0:-1].astype(np.int32)
    return jax.lax.scan(add_to_parent, of_bodies, jnp.asarray(links))[0]


def _body_terms(
    mass: Array, com: Array, inertia: Array, external: Array, motion: Array, gravity: Array
) -> _Composite:
    velocity, acceleration, vector_twist, bias = motion
    moment, (force, torque) = mass * com, halves(external)
    inertia += dot(moment, com) * np.eye(3) - outer(moment, com)  # the parallel-axis theorem
    motions = jnp.stack([velocity, acceleration + bias - gravity, vector_twist])
    momentum, wrench, vector_wrench = matvec(spatial_inertia(mass, moment, inertia), motions)
    wrench += cross_force(velocity, momentum) - cat(torque + cross(com, force), force)
    (omega, linear), (angular_momentum, linear_momentum) = halves(velocity), halves(momentum)
    half_rate = matmul(skew(omega), inertia) - matmul(skew(linear), skew(moment))
    coriolis = half_rate + half_rate.T - skew(angular_momentum)
    stiffness = -skew(torque) - matmul(skew(com), skew(force))
    return _Composite(
        mass, moment, inertia, linear_momentum, coriolis, force, stiffness, wrench, vector_wrench
    )


def _inputs(twists: Array) -> Array:
    """(5, 24): for each Jacobian, the twists by which a dof's column multiplies composite matrices.

    They are the changes in the subtree's acceleration, velocity, pose and J qacc, beyond what a
    rigid displacement carries along. With v and a the velocity and acceleration above the dof's
    joint, `twists` are its axis S, the rate v x S, the same with J qacc and with J `vector` for v,
    the axis's acceleration a x S + v x v x S, and (v + the velocity below the joint) x S.
    """
    axis, axis_rate, axis_drift, vector_drift, axis_acceleration, per_velocity = twists
    zero = jnp.zeros(6)
    table = [
        [axis_acceleration, axis_rate, axis, axis_drift],
        [per_velocity, axis, zero, zero],
        [axis, zero, zero, axis],
        [axis, zero, zero, zero],
        [vector_drift, zero, zero, zero],
    ]
    return jnp.concatenate([x for row in table for x in row]).reshape(5, 24)


def _anchored_terms(contacts: ContactJacobians, subtree: _Subtree) -> tuple[Array, Array]:
    """The summed wrench and derivatives (3, 6, 6) of the anchored contacts on a subtree."""

    def add(total: tuple[Array, Array], contact: ContactJacobian) -> Any:
        return jax.lax.cond(
            (contact.other == 0) & subtree.holds(contact.main),
            lambda: (total[0] + contact.wrench, total[1] + contact.derivatives[:3]),
            lambda: total,
        )

    return loops.fold(contacts.filled, add, (jnp.zeros(6), jnp.zeros((3, 6, 6))), contacts.slots)


def _dof_terms(
    axis: Array,
    parent: Array,
    velocity: Array,
    gravity: Array,
    composite: _Composite,
    anchored: tuple[Array, Array],
) -> _DofTerms:
    """`parent` is the motion of the chain above the dof's joint. `velocity` includes the joint."""
    parent_velocity, parent_acceleration, _, bias = parent
    others = jnp.stack([parent_acceleration + bias - gravity, parent_velocity + velocity])
    *drifts, turned, per_velocity = cross_motion(jnp.concatenate([parent[:3], others]), axis)
    axis_acceleration = turned + cross_motion(parent_velocity, drifts[0])
    twists = jnp.stack([axis, *drifts, axis_acceleration, per_velocity])

    def angular_only(torque: Array, force: Array) -> Array:
        return jnp.pad(jnp.concatenate([torque, -skew(force)]), ((0, 0), (0, 3)))

    contact_wrench, (per_pose, per_twist, per_acceleration) = anchored
    # A wrench from the world does not turn with the subtree, as its inertial wrench does.
    left_behind = cross_force(jnp.eye(6), contact_wrench) - per_pose
    matrix = cat(
        spatial_inertia(composite.mass, composite.moment, composite.inertia),
        angular_only(composite.coriolis, 2 * composite.momentum) - per_twist.T,
        angular_only(composite.external_stiffness, composite.external_force) + left_behind.T,
        -per_acceleration.T,
    )
    carried = jnp.stack([composite.wrench - contact_wrench, composite.vector_wrench])
    turning = jnp.insert(cross_force(axis, carried), 1, jnp.zeros((3, 6)), 0)
    return _DofTerms(twists, matvec(matrix, _inputs(twists)) + turning, matvec(matrix.T, axis))


def _add_coupled(
    s: Structure,
    kin: Kinematics,
    contacts: ContactJacobians,
    dof: tuple[Array, _Subtree, Array, Array],
    columns: Array,
) -> Array:
    """Add the contacts between two moving bodies to one dof's first three `columns` (3, nv).

    dof: its twists, its subtree, its origin, and the relation (nv,) of each other dof to it.
    """
    twists, subtree, dof_origin, relations = dof
    origins = rows(kin.origin, s.dof_bodyid)

    def torques(contact: ContactJacobian, on_main: Array, on_other: Array) -> Array:
        origin, sign = take(kin.origin, contact.main), on_main - on_other
        axis, axis_rate, axis_drift = shifted(twists[:3], origin - dof_origin)
        per_pose, per_twist, per_acceleration, per_other_pose = contact.derivatives.mT
        of_motion = matvec(per_twist, axis_rate) + matvec(per_acceleration, axis_drift)
        of_pose = on_main * matvec(per_pose, axis) + on_other * matvec(per_other_pose, axis)
        of_rates = sign * matvec(jnp.stack([per_twist, per_acceleration]), axis)
        wrenches = jnp.concatenate([(of_pose + sign * of_motion)[None], of_rates])
        turning = jnp.pad(cross_force(axis, contact.wrench)[None], ((0, 2), (0, 0)))

        def entry(row_axis: Array, row_origin: Array, moved: _Subtree, relation: Array) -> Any:
            on_main, on_other = moved.holds(contact.main), moved.holds(contact.other)

            def project() -> Array:
                net = jnp.where(relation == _CARRIED, wrenches - turning, wrenches)
                torque = matvec(net, shifted(row_axis, origin - row_origin))
                return jnp.where(on_main, -torque, torque)

            return jax.lax.cond(on_main != on_other, project, lambda: jnp.zeros(3))

        entries: Array = loops.map_rows(entry, kin.axes, origins, _subtrees(s), relations)
        return entries.T

    def add(total: Array, contact: ContactJacobian) -> Any:
        on_main, on_other = subtree.holds(contact.main), subtree.holds(contact.other)
        return jax.lax.cond(
            (contact.other > 0) & (on_main | on_other),
            lambda: total + torques(contact, 1.0 * on_main, 1.0 * on_other),
            lambda: total,
        )

    return loops.fold(contacts.filled, add, columns, contacts.slots)


def inverse_dynamics_jacobians(
    model: Model,
    bodies: Bodies,
    state: State,
    qacc: Array,
    vector: Array,
    contacts: ContactJacobians | None,
) -> InverseDynamicsJacobians:
    """The Jacobians at the acceleration `qacc`. `vector` (nv,) is the one of `mass_rate`."""
    s, t, kin = model.structure, model.structure.topology, bodies.kin
    motions = _chain_motions(s, kin, jnp.stack([state.qvel, qacc, vector], 1))
    gravity, carried = jnp.pad(model.gravity, (3, 0)), carried_axes(s)

    def of_body(mass: Array, com: Array, inertia: Array, external: Array, chain: Array) -> Any:
        terms = _body_terms(mass, com, inertia, external, take(motions, chain), gravity)
        return terms.packed()

    of_bodies = loops.map_rows(
        of_body, model.body_mass, kin.com, bodies.inertia, state.xfrc_applied, _last_dof(t.moves)
    )
    composites = _subtree_sums(s, of_bodies)

    def of_dof(axis: Array, above: Array, own: Array, moved: _Subtree) -> _DofTerms:
        anchored = jnp.zeros(6), jnp.zeros((3, 6, 6))
        if contacts is not None and can_anchor(s):
            anchored = _anchored_terms(contacts, moved)
        parent, velocity = take(motions, above), take(motions, own)[0]
        composite = _Composite.unpacked(take(composites, moved.first))
        return _dof_terms(axis, parent, velocity, gravity, composite, anchored)

    chains = _last_dof(t.moves_axis), _last_dof(carried.T)
    terms = loops.map_rows(of_dof, kin.axes, *chains, _subtrees(s))
    armature = tendons.armature(model, kin)

    def column(
        own: _DofTerms, relations: Array, unit: Array, moved: _Subtree, origin: Array
    ) -> Any:
        inputs = _inputs(own.twists)

        def entry(relation: Array, axis: Array, projection: Array) -> Any:
            branches = {
                _UNRELATED: lambda: jnp.zeros(5),
                _ABOVE: lambda: matvec(own.wrenches, axis),
                _CARRIED: lambda: matvec(inputs, projection),
            }
            return tuple(jax.lax.switch(relation, list(branches.values())))

        *torques, mass, mass_rate = loops.map_rows(entry, relations, kin.axes, terms.projection)
        if contacts is not None and can_couple(s):
            dof = own.twists, moved, origin, relations
            torques = list(_add_coupled(s, kin, contacts, dof, jnp.stack(torques)))
        return *torques, mass + armature @ unit, mass_rate

    relations = np.select([carried, t.same_branch], [_CARRIED, _ABOVE], _UNRELATED).astype(np.int32)
    origins = rows(kin.origin, s.dof_bodyid)
    return InverseDynamicsJacobians(
        *loops.map_rows(column, terms, relations, jnp.eye(s.nv), _subtrees(s), origins)
    )
