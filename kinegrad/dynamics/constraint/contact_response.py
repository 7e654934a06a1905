"""The contacts as the solver sees them: their joint force and Hessian J' D J, under linear models.

A contact with the world is *anchored*, and acts on one body. Its Hessian is added to that body like
a spatial inertia, so it costs O(1) and the total keeps the mass matrix's sparsity. Limbs that touch
nothing are skipped. A contact between two moving bodies is *coupled*: it stores its rows of
`efc_J`, and makes the Hessian dense, which is then built and factored by loops.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel, resident, unread
from kinegrad.dynamics.collision.keys import count
from kinegrad.dynamics.constraint import (
    contact_slots,
    dense_hessian,
    friction_cones,
    linearization,
)
from kinegrad.dynamics.constraint.contact_layout import Limb, layout_of
from kinegrad.dynamics.constraint.friction_cones import FrictionCone
from kinegrad.dynamics.constraint.linearization import Stage
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point, body_twists
from kinegrad.dynamics.smooth.mass_matrix import lower_rows
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, rows, take
from kinegrad.numerics.linalg import (
    dense_spd_solve,
    dot,
    matvec,
    pack_lower,
    spd_solve,
    symmetric,
    unpack_lower,
)
from kinegrad.numerics.rotations import cross

_PER_BODY = 6 + 21  # a wrench, then the lower triangle of a spatial Hessian


class ContactSlots(NamedTuple):
    """What the solver needs of each contact. Each field has a leading axis of slots."""

    body: Array  # the later of the two, numbered as in `ContactLayout`
    other: Array  # the earlier, which is 0 if the contact is anchored
    offset: Array  # (3,): from the origin of `other` to that of `body`
    frame: Array  # (3, 3), reversed if `body` is the first of the pair
    moments: Array  # (3, 3): of the frame's axes, about the origin of `body`
    gram: Array | None  # (21,): the lower triangle of an elliptic cone's `tangential_gram`
    cone: FrictionCone

    def basis(self) -> Array:
        """For one slot, (dimension, 6): the map from its body's twist to motion in its frame."""
        linear, angular = cat(self.moments, self.frame), cat(self.frame, jnp.zeros((3, 3)))
        return jnp.concatenate([linear, angular])[: len(self.cone.aref)]


class CoupledContacts(NamedTuple):
    length: Array
    slot: Array  # (slots,): a list of the slots that hold them
    jacobian: Array  # (slots, rows, nv), in the order of that list
    panels: Array  # their `panel_flags`


class SolverContacts(NamedTuple):
    slots: ContactSlots
    filled: Array  # the number of slots in use
    touching: Array  # (limbs,): whether each moves a body that has an anchored contact
    coupled: CoupledContacts | None  # None if no two moving bodies can touch


def _is_anchored(s: Structure, slot: ContactSlots) -> Any:
    return slot.other == 0 if layout_of(s).coupled_rows else True


def _coupled_contacts(
    s: Structure, kin: Kinematics, slots: ContactSlots, filled: Array
) -> CoupledContacts:
    layout = layout_of(s)
    moves, origins = s.topology.moves[layout.bodies], rows(kin.origin, layout.bodies)

    def jacobian(number: Array) -> tuple[Array, Array]:
        slot, axes = jax.tree.map(lambda x: take(x, number), slots), kin.axes
        if not layout.has_one_origin:
            axes = cat(*at_point(axes, take(origins, slot.body) - rows(kin.origin, s.dof_bodyid)))
        sign = take(moves, slot.body) - take(moves, slot.other)
        motion = slot.basis()[: layout.coupled_rows] @ axes.T
        return motion * sign, dense_hessian.panel_flags(sign != 0)

    numbers, length = loops.which(filled, slots.other)
    return CoupledContacts(length, numbers, *loops.each(length, jacobian, numbers))


def solver_contacts(model: Model, kin: Kinematics, qvel: Array, keys: Array) -> SolverContacts:
    """Rebuild the contacts with these keys, once for all iterations of the solver."""
    s, velocities = model.structure, body_twists(model.structure, kin, qvel)
    layout = layout_of(s)

    def prepare_slot(key: Array) -> ContactSlots:
        contact, cone = contact_slots.rebuild(model, kin, velocities, key)
        first, second = (take(layout.number, body) for body in contact.bodies)
        body, other = jnp.maximum(first, second), jnp.minimum(first, second)
        origin, other_origin = (take(rows(kin.origin, layout.bodies), b) for b in (body, other))
        frame = jnp.where(first > second, -contact.frame, contact.frame)
        moments = cross(contact.pos - origin, frame)
        slot = ContactSlots(body, other, origin - other_origin, frame, moments, None, cone)
        if not s.elliptic:
            return slot
        return slot._replace(gram=pack_lower(linearization.tangential_gram(cone, slot.basis())))

    def add_limbs(touching: Array, slot: ContactSlots) -> Array:
        limbs: Array = take(layout.below, slot.body) & _is_anchored(s, slot)
        return touching | limbs

    filled = count(keys)
    slots = loops.each(filled, prepare_slot, keys)
    touching = loops.fold(filled, add_limbs, jnp.zeros(len(layout.limbs), bool), slots)
    coupled = _coupled_contacts(s, kin, slots, filled) if layout.coupled_rows else None
    return SolverContacts(slots, filled, touching, coupled)


def _twists(s: Structure, kin: Kinematics, rates: Array) -> Array:
    return rows(body_twists(s, kin, rates), layout_of(s).bodies)


def _motion(s: Structure, twists: Array, slot: ContactSlots) -> Array:
    """(dimension,): J @ rates for one contact, given the `_twists` of those rates."""
    layout, twist = layout_of(s), take(twists, slot.body)
    if layout.coupled_rows:
        other = take(twists, slot.other)
        twist -= other if layout.has_one_origin else cat(*at_point(other, slot.offset))
    return matvec(slot.basis(), twist)


def jacobian_product(
    s: Structure, kin: Kinematics, contacts: SolverContacts, rates: Array
) -> Array:
    """(slots, dimension): J @ rates, each contact's acceleration for these joint accelerations."""
    motion = functools.partial(_motion, s, _twists(s, kin, rates))
    return loops.each(contacts.filled, motion, contacts.slots)


def blank_models(s: Structure, contacts: SolverContacts) -> Array:
    """Room for a row for each slot: its acceleration J @ qacc, and then the model of its cone."""
    width = friction_cones.dimension(s) + linearization.model_size(s)
    blank: Array = unread(jnp.zeros((len(contacts.slots.body), width)))
    return blank


def split_model(s: Structure, models: Array) -> tuple[Array, Array]:
    acceleration, model = jnp.split(models, [friction_cones.dimension(s)], -1)
    return acceleration, model


def _next_model(
    s: Structure, twists: Array, stage: Stage, last: Array, slot: ContactSlots
) -> tuple[Array, Array]:
    acceleration, (_, model) = _motion(s, twists, slot), split_model(s, last)
    model, wrong = linearization.relinearize_cone(s, slot.cone, model, acceleration, stage)
    return cat(acceleration, model), wrong


def relinearize(
    s: Structure, kin: Kinematics, contacts: SolverContacts, last: Array, qacc: Array, stage: Stage
) -> tuple[Array, Array]:
    """The contacts' next models, and whether any of the `last` was wrong at `qacc`."""

    def revise() -> tuple[Array, Array]:
        next_model = functools.partial(_next_model, s, _twists(s, kin, qacc), stage)
        return loops.revise(contacts.filled, next_model, last, contacts.slots)

    result: tuple[Array, Array] = jax.lax.cond(contacts.filled > 0, revise, lambda: (last, False))
    return result


def _per_body(s: Structure, contacts: SolverContacts, models: Array) -> Array:
    """(bodies, 27): the wrench and the spatial Hessian of each body's anchored contacts."""

    def add(totals: Array, slot: ContactSlots, row: Array) -> Array:
        (acceleration, model), basis = split_model(s, row), slot.basis()
        gram = None if slot.gram is None else unpack_lower(slot.gram)
        wrench = dot(basis.T, linearization.cone_force(s, slot.cone, model, acceleration))
        spatial = pack_lower(linearization.cone_hessian(s, slot.cone, model, basis, gram))
        return totals.at[slot.body].add(
            cat(wrench, spatial), mode="drop", wrap_negative_indices=False
        )

    def visit(totals: Array, slot: ContactSlots, row: Array) -> Any:
        if (anchored := _is_anchored(s, slot)) is True:
            return add(totals, slot, row)
        return jax.lax.cond(anchored, lambda: add(totals, slot, row), lambda: totals)

    start = jnp.zeros((len(layout_of(s).bodies), _PER_BODY))
    return loops.fold(contacts.filled, visit, start, contacts.slots, models)


def add_anchored(
    s: Structure,
    kin: Kinematics,
    contacts: SolverContacts,
    models: Array,
    matrix: Array,
    force: Array,
) -> tuple[Array, Array]:
    """A symmetric `matrix` plus the anchored contacts' Hessian, and `force` plus their force.

    This is CRBA's backward pass, one limb at a time.
    """
    limbs = layout_of(s).limbs
    if not limbs:
        return matrix, force
    per_body, system = _per_body(s, contacts, models), cat(matrix, force[:, None])
    subtotals: dict[int, Array] = {}

    def add_limb(limb: Limb, equations: Array) -> tuple[Array, Array]:
        composite = sum((subtotals[k] for k in limb.children), limb.moves @ per_body)
        (wrench, spatial), axes = jnp.split(composite, [6], 1), kin.axes[limb.dofs]
        hessian = lower_rows(s, kin, matvec(unpack_lower(spatial), axes), limb.dofs)
        return equations + cat(hessian, dot(axes, wrench)[:, None]), composite[0]

    for k, limb in reversed([*enumerate(limbs)]):
        equations, subtotals[k] = jax.lax.cond(
            contacts.touching[k],
            functools.partial(add_limb, limb),
            lambda equations: (equations, jnp.zeros(_PER_BODY)),
            system[limb.dofs],
        )
        system = jnp.concatenate([system[: limb.dofs.start], equations, system[limb.dofs.stop :]])
    return symmetric(system[:, :-1]), system[:, -1]


def add_coupled(
    s: Structure, contacts: SolverContacts, models: Array, matrix: Array, force: Array
) -> tuple[Array, Array]:
    """`add_anchored` for the coupled contacts."""
    assert contacts.coupled is not None
    count = layout_of(s).coupled_rows

    def add(totals: Any, number: Array, jacobian: Array, panels: Array) -> tuple[Array, Array]:
        cone, row = jax.tree.map(lambda x: take(x, number), (contacts.slots.cone, models))
        acceleration, model = split_model(s, row)
        basis = jnp.eye(len(acceleration), count)
        gram = linearization.tangential_gram(cone, basis)
        hessian = symmetric(linearization.cone_hessian(s, cone, model, basis, gram))
        local = linearization.cone_force(s, cone, model, acceleration)[:count]
        return dense_hessian.accumulate(totals, jacobian, panels, hessian, local)

    length, *listed = contacts.coupled
    return loops.fold(length, add, (resident(matrix), resident(force)), *listed)


class ContactHessian(NamedTuple):
    """The Hessian of the contacts' cost, which is minus the Jacobian of their joint force."""

    anchored: Array  # (nv, nv), as sparse as the mass matrix
    coupled: Array | None  # (nv, nv)
    any_coupled: Any

    def solve(self, matrix: Array, b: Array) -> Array:
        """Solve `(matrix + self) x = b`, with a sparse factor unless a contact is coupled."""
        sparse, coupled = matrix + self.anchored, self.coupled
        if coupled is None:
            return spd_solve(sparse, b)
        x: Array = jax.lax.cond(
            self.any_coupled,
            lambda: dense_spd_solve(symmetric(sparse + coupled), b),
            lambda: spd_solve(sparse, b),
        )
        return x


@library_kernel  # so that all the columns of a Jacobian share one result
def _hessian(model: Model, kin: Kinematics, qvel: Array, qacc: Array, keys: Array) -> Any:
    s, contacts = model.structure, solver_contacts(model, kin, qvel, keys)
    twists, no_model = _twists(s, kin, qacc), jnp.zeros(blank_models(s, contacts).shape[1])
    models = loops.each(
        contacts.filled,
        lambda slot: _next_model(s, twists, Stage(False, False), no_model, slot)[0],
        contacts.slots,
    )
    zeros = jnp.zeros((s.nv, s.nv)), jnp.zeros(s.nv)
    anchored, _ = add_anchored(s, kin, contacts, models, *zeros)
    if contacts.coupled is None:
        return anchored, None, np.False_
    return anchored, add_coupled(s, contacts, models, *zeros)[0], contacts.coupled.length > 0


def hessian_at(
    model: Model, kin: Kinematics, qvel: Array, qacc: Array, keys: Array
) -> ContactHessian:
    """The contacts' Hessian at the solution `qacc`, for implicit differentiation."""
    return ContactHessian(*_hessian(model, kin, qvel, qacc, keys))
