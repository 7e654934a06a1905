"""The contacts as the solver sees them: their joint force and Hessian J' D J, under linear models.

A contact with the world, or with a model's only free object, is *anchored* (`contact_layout.py`).
Its Hessian is added to the other body like a spatial inertia, so it costs O(1) and the total is as
sparse as a tree. Limbs that touch nothing are skipped. Any other contact is *coupled*: it stores
its rows of `efc_J`, and makes the Hessian dense, which is then built and factored by loops.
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
from kinegrad.dynamics.constraint.contact_layout import OBJECT_DOFS, Anchor, Limb, layout_of
from kinegrad.dynamics.constraint.friction_cones import FrictionCone
from kinegrad.dynamics.constraint.linearization import Stage
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point, body_twists
from kinegrad.dynamics.smooth.mass_matrix import project_on_ancestors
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
    other: Array  # the earlier, which is 0 for the world
    is_coupled: Array  # as an integer
    offset: Array  # (3,): from the origin of `other` to that of `body`
    frame: Array  # (3, 3), reversed if `body` is the first of the pair
    moments: Array  # (3, 3): of the frame's axes, about the origin of `body`
    gram: Array | None  # (21,): the lower triangle of an elliptic cone's `tangential_gram`
    cone: FrictionCone

    def basis(self) -> Array:
        """For one slot, (dimension, 6): the map from its body's twist to motion in its frame."""
        return contact_slots.twist_basis(self.frame, self.moments)[: len(self.cone.aref)]


class CoupledContacts(NamedTuple):
    length: Array
    slot: Array  # (slots,): a list of the slots that hold them
    jacobian: Array  # (slots, rows, nv), in the order of that list
    panels: Array  # their `panel_flags`


class SolverContacts(NamedTuple):
    slots: ContactSlots
    filled: Array  # the number of slots in use
    touching: list[Array]  # (limbs,) for each anchor: whether each moves a body that touches it
    coupled: CoupledContacts | None  # None if the model can have none


def _is_on_object(s: Structure, body: Array, other: Array) -> Array:
    layout = layout_of(s)
    return (body == len(layout.bodies) - 1) & (other > 0) & layout.has_object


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

    numbers, length = loops.which(filled, slots.is_coupled)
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
        is_coupled = jnp.int32((other > 0) & ~_is_on_object(s, body, other))
        slot = ContactSlots(
            body, other, is_coupled, origin - other_origin, frame, moments, None, cone
        )
        if not s.elliptic:
            return slot
        return slot._replace(gram=pack_lower(linearization.tangential_gram(cone, slot.basis())))

    def add_limbs(touching: list[Array], slot: ContactSlots) -> list[Array]:
        ends = (slot.body, slot.other == 0), (slot.other, _is_on_object(s, slot.body, slot.other))
        return [
            limbs | (take(anchor.below, body) & touches)
            for limbs, anchor, (body, touches) in zip(touching, layout.anchors, ends, strict=False)
        ]

    filled = count(keys)
    slots = loops.each(filled, prepare_slot, keys)
    untouched = [jnp.zeros(len(anchor.limbs), bool) for anchor in layout.anchors]
    touching = loops.fold(filled, add_limbs, untouched, slots)
    coupled = _coupled_contacts(s, kin, slots, filled) if layout.coupled_rows else None
    return SolverContacts(slots, filled, touching, coupled)


def _twists(s: Structure, kin: Kinematics, rates: Array) -> Array:
    return rows(body_twists(s, kin, rates), layout_of(s).bodies)


def _motion(s: Structure, twists: Array, slot: ContactSlots) -> Array:
    """(dimension,): J @ rates for one contact, given the `_twists` of those rates."""
    layout, twist = layout_of(s), take(twists, slot.body)
    if layout.coupled_rows or layout.has_object:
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
    """(anchors, bodies, 27): the wrench and the spatial Hessian of each body's contacts."""
    layout = layout_of(s)
    shape = len(layout.anchors), len(layout.bodies), _PER_BODY

    def add(totals: Array, slot: ContactSlots, row: Array) -> Array:
        (acceleration, model), basis = split_model(s, row), slot.basis()
        gram = None if slot.gram is None else unpack_lower(slot.gram)
        wrench = dot(basis.T, linearization.cone_force(s, slot.cone, model, acceleration))
        spatial = pack_lower(linearization.cone_hessian(s, slot.cone, model, basis, gram))
        on_object = _is_on_object(s, slot.body, slot.other)
        return totals.at[jnp.where(on_object, shape[1] + slot.other, slot.body)].add(
            cat(wrench, spatial), mode="drop", wrap_negative_indices=False
        )

    def visit(totals: Array, slot: ContactSlots, row: Array) -> Any:
        if not layout.coupled_rows:
            return add(totals, slot, row)
        return jax.lax.cond(slot.is_coupled == 0, lambda: add(totals, slot, row), lambda: totals)

    start = jnp.zeros((shape[0] * shape[1], _PER_BODY))
    return loops.fold(contacts.filled, visit, start, contacts.slots, models).reshape(shape)


def _add_limbs(
    anchor: Anchor, axes: Array, per_body: Array, touching: Array, system: Array
) -> Array:
    """CRBA's backward pass, limb by limb, on the lower triangle and last column of `system`."""
    subtotals: dict[int, Array] = {}

    def add_limb(limb: Limb, equations: Array) -> tuple[Array, Array]:
        composite = sum((subtotals[k] for k in limb.children), limb.moves @ per_body)
        (wrench, spatial), own_axes = jnp.split(composite, [6], 1), axes[limb.dofs]
        momenta = matvec(unpack_lower(spatial), own_axes)
        hessian = project_on_ancestors(anchor.ancestors[limb.dofs], axes, momenta)
        return equations + cat(hessian, dot(own_axes, wrench)[:, None]), composite[0]

    for k, limb in reversed([*enumerate(anchor.limbs)]):
        equations, subtotals[k] = jax.lax.cond(
            touching[k],
            functools.partial(add_limb, limb),
            lambda equations: (equations, jnp.zeros(_PER_BODY)),
            system[limb.dofs],
        )
        system = jnp.concatenate([system[: limb.dofs.start], equations, system[limb.dofs.stop :]])
    return system


def _axes_from_object(s: Structure, kin: Kinematics) -> Array:
    """(nv, 6), in its anchor's order: the object's twist relative to a body, about its origin."""
    layout = layout_of(s)
    own, others = np.split(layout.anchors[1].order, [OBJECT_DOFS])
    offsets = kin.origin[layout.bodies[-1]] - rows(kin.origin, s.dof_bodyid[others])
    return jnp.concatenate([rows(kin.axes, own), -cat(*at_point(rows(kin.axes, others), offsets))])


def _reordered(matrix: Array, vector: Array, order: np.ndarray) -> tuple[Array, Array]:
    if np.all(np.diff(order) == 1):
        return matrix, vector
    return rows(rows(matrix, order).T, order), rows(vector, order)


def add_anchored(
    s: Structure,
    kin: Kinematics,
    contacts: SolverContacts,
    models: Array,
    matrix: Array,
    force: Array,
) -> tuple[Array, Array]:
    """A symmetric `matrix` plus the anchored contacts' Hessian, and `force` plus their force."""
    per_body = _per_body(s, contacts, models)
    for k, anchor in enumerate(layout_of(s).anchors):
        matrix, force = _reordered(matrix, force, anchor.order)
        axes = _axes_from_object(s, kin) if k else kin.axes
        system = cat(matrix, force[:, None])
        system = _add_limbs(anchor, axes, per_body[k], contacts.touching[k], system)
        inverse = np.argsort(anchor.order)
        matrix, force = _reordered(symmetric(system[:, :-1]), system[:, -1], inverse)
    return matrix, force


def sparse_solve(s: Structure, matrix: Array, b: Array) -> Array:
    """Solve with the result of `add_anchored`, in the order that causes no fill-in."""
    order = layout_of(s).anchors[-1].order
    return rows(spd_solve(*_reordered(matrix, b, order)), np.argsort(order))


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

    structure: Structure
    anchored: Array  # (nv, nv), as sparse as a tree
    coupled: Array | None  # (nv, nv)
    any_coupled: Any

    def solve(self, matrix: Array, b: Array) -> Array:
        """Solve `(matrix + self) x = b`, with a sparse factor unless a contact is coupled."""
        sparse, coupled = matrix + self.anchored, self.coupled
        if coupled is None:
            return sparse_solve(self.structure, sparse, b)
        x: Array = jax.lax.cond(
            self.any_coupled,
            lambda: dense_spd_solve(symmetric(sparse + coupled), b),
            lambda: sparse_solve(self.structure, sparse, b),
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
    return ContactHessian(model.structure, *_hessian(model, kin, qvel, qacc, keys))
