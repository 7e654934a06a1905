"""The cost that `constraint/newton.py` describes, as a sum over mechanisms and contacts.

Its argument is an array (blocks, 6) of accelerations, as `blocks.py` lays them out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision import keys
from kinegrad.dynamics.constraint import contact_slots, line_search
from kinegrad.dynamics.constraint.friction_cones import FrictionCone
from kinegrad.dynamics.constraint.rows import RowGroups
from kinegrad.dynamics.islands.blocks import WIDTH, BlockLayout, block_layout
from kinegrad.dynamics.model import mechanisms
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, at_point
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, halves, map_leading, rows, take
from kinegrad.numerics.jax_shims import while_loop
from kinegrad.numerics.linalg import dot, matmul, matvec, symmetric
from kinegrad.numerics.rotations import cross

T = TypeVar("T")
LineTerms = tuple[Array, Array, Array]  # as from `line_search.LineDerivatives`

_MAX_ITERATIONS = 200  # a guard against rounding: solves end long before it


def _as_blocks(x: Array) -> Array:
    padding = [(0, -len(x) % WIDTH)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(-1, WIDTH, *x.shape[1:])


class MechanismCost(NamedTuple):
    """One mechanism's Gauss term, and the cost of its own constraints."""

    mass: Array
    force: Array  # the smooth force, less the bias
    constraints: RowGroups | None  # a loose body has none
    axes: Array  # (nv, 6), as in `Kinematics`. Those of a loose body are an orthogonal matrix

    @staticmethod
    def of_loose_body(mass: Array, force: Array, axes: Array) -> MechanismCost:
        spatial = symmetric(matmul(axes.T, matmul(mass, axes)))
        return MechanismCost(spatial, matvec(axes.T, force), None, axes)

    def to_blocks(self, vector: Array) -> Array:
        """A joint acceleration or force (nv,), in the solver's coordinates."""
        return _as_blocks(matvec(self.axes.T, vector) if self.constraints is None else vector)

    def to_dofs(self, x: Array) -> Array:
        return matvec(self.axes, x[0]) if self.constraints is None else self._unpadded(x)

    def _unpadded(self, x: Array) -> Array:
        return x.ravel()[: len(self.force)]

    def expand(self, x: Array) -> tuple[Array, Array, Array]:
        """The gradient (k, 6), the Hessian (k, 6, k, 6) and the rough size of the cost at `x`."""
        qacc = self._unpadded(x)
        inertial_force, hessian = matvec(self.mass, qacc), self.mass
        gradient = inertial_force - self.force
        if self.constraints is not None:
            force, stiffness = self.constraints.total(
                lambda group: (group.joint_force(qacc), group.hessian(qacc))
            )
            gradient, hessian = gradient - force, hessian + stiffness
        padding = np.diag(np.arange(x.size) >= len(qacc))
        hessian = jnp.where(padding, 1.0, jnp.pad(hessian, (0, x.size - len(qacc))))
        size = dot(qacc, inertial_force) + dot(self.force, self.force / jnp.diag(self.mass))
        return _as_blocks(gradient), hessian.reshape(x.shape * 2), size

    def along(self, s: Structure, x: Array, direction: Array, alpha: Array) -> LineTerms:
        """The cost's derivatives in `alpha`, at `x + alpha * direction`."""
        qacc, direction = self._unpadded(x), self._unpadded(direction)
        momentum = matvec(self.mass, direction)
        d1, d2 = dot(momentum, qacc) - dot(direction, self.force), dot(momentum, direction)
        if self.constraints is None:
            return d1 + alpha * d2, d2, jnp.array(False)
        line = line_search.line_derivatives(s, self.constraints, None, qacc, direction, d1, d2)
        return line(alpha)


class BodyContact(NamedTuple):
    """A contact between two bodies with joints, or with the world as the first."""

    bodies: Array  # (2,)
    frame: Array  # (3, 3), reversed if the bodies have been swapped
    moments: Array  # (3, 3): of the frame's axes, about the second body's origin
    cone: FrictionCone

    def basis(self) -> Array:
        """(dimension, 6): the map from the bodies' relative twist to motion in the frame."""
        return contact_slots.twist_basis(self.frame, self.moments)[: len(self.cone.aref)]


def shift_twist(twist: Array, offset: Array) -> Array:
    """The same twists (..., 6), about the point at `offset` from their origin."""
    return cat(*at_point(twist, offset))


def shift_wrench(wrench: Array, offset: Array) -> Array:
    """The transpose of `shift_twist`: wrenches about that point, taken back to the origin."""
    torque, force = halves(wrench)
    return cat(torque + cross(offset, force), force)


class SceneProblem(NamedTuple):
    structure: Structure
    costs: list[MechanismCost]  # for each family that moves, with a leading axis of members
    contacts: BodyContact  # with a leading axis of slots
    filled: Array  # the number of slots in use
    origin: Array  # (nbody, 3)
    axes: Array  # (n, 6, 6): the twists of the dofs of each block, by its `axes_row`

    @property
    def layout(self) -> BlockLayout:
        return block_layout(self.structure)

    def to_blocks(self, vector: Array) -> Array:
        """(blocks, 6), from a joint acceleration or force (nv,)."""
        parts = [
            (
                blocks,
                map_leading(MechanismCost.to_blocks, cost, rows(vector, family.elements["dof"])),
            )
            for (family, blocks, _), cost in zip(self.layout.groups, self.costs, strict=True)
        ]
        return mechanisms.merge(self.layout.fixed + 1, parts)

    def to_dofs(self, x: Array) -> Array:
        parts = [
            (family, map_leading(MechanismCost.to_dofs, cost, rows(x, blocks)))
            for (family, blocks, _), cost in zip(self.layout.groups, self.costs, strict=True)
        ]
        return mechanisms.gather(self.structure, "dof", parts)

    def offset(self, bodies: Array) -> Array:
        """From the origin of the first of two bodies to that of the second."""
        return take(self.origin, bodies[1]) - take(self.origin, bodies[0])

    def support(self, body: Array, k: Array) -> tuple[Array, Array]:
        """The k-th block that moves a body, and the body's twists (6, 6) for its six entries."""
        layout = self.layout
        at = body * layout.support.shape[1] + k
        block, mask = take(layout.support.ravel(), at), layout.support_mask.reshape(-1, WIDTH, 1)
        return block, jnp.where(take(mask, at), take(self.axes, take(layout.axes_row, block)), 0.0)

    def relative_support(self, bodies: Array, side: Array, k: Array) -> tuple[Array, Array]:
        """`support` of one of two bodies, with the twists of the second relative to the first."""
        block, twists = self.support(jnp.where(side, bodies[1], bodies[0]), k)
        return block, jnp.where(side, twists, -shift_twist(twists, self.offset(bodies)))


def scene_problem(
    model: Model, costs: list[MechanismCost], kin: Kinematics, velocities: Array, all_keys: Array
) -> SceneProblem:
    """Rebuild the contacts with these keys. `velocities` are the bodies' twists."""
    s, filled = model.structure, keys.count(all_keys)

    def prepare(key: Array) -> BodyContact:
        contact, cone = contact_slots.rebuild(model, kin, velocities, key)
        first, second = (take(s.topology.carrier, body) for body in contact.bodies)
        swapped = second == 0
        bodies = jnp.stack([jnp.where(swapped, second, first), jnp.where(swapped, first, second)])
        frame = jnp.where(swapped, -contact.frame, contact.frame)
        moments = cross(contact.pos - take(kin.origin, bodies[1]), frame)
        return BodyContact(bodies, frame, moments, cone)

    empty = {"otherwise": loops.zeros} if loops.is_parallel() else {}
    contacts = loops.each(filled, prepare, all_keys, **empty)
    axes = [map_leading(_as_blocks, x.axes) for x in costs if x.constraints is not None]
    all_axes = jnp.concatenate([x.reshape(-1, WIDTH, 6) for x in (jnp.eye(WIDTH), *axes)])
    return SceneProblem(s, costs, contacts, filled, kin.origin, all_axes)


def iterate_to_convergence(iterate: Callable[[T], tuple[T, Array]], start: T) -> T:
    """Repeat `iterate` for as long as it reports that the cost was not quadratic along its step."""
    result: T = while_loop(
        lambda carry: carry[1] & (carry[2] < _MAX_ITERATIONS),
        lambda carry: (*iterate(carry[0]), carry[2] + 1),
        (start, jnp.array(True), jnp.int32(0)),
    )[0]
    return result
