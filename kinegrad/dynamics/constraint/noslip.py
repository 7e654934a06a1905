"""MuJoCo's noslip pass: sweeps of projected Gauss-Seidel over friction, with no softness.

It starts from the solution of the soft problem, and keeps all other forces as they are. A few
sweeps do not converge, so the result depends on the order of the contacts, which must be MuJoCo's.
The sweeps are differentiated as they are run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.keys import count
from kinegrad.dynamics.constraint import contact_slots, friction_cones
from kinegrad.dynamics.constraint.rows import ConstraintRows, RowGroups
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics, body_twists
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import clamp, take
from kinegrad.numerics.linalg import dot, length, spd_solve
from kinegrad.numerics.rotations import normalised

_TINY, _SINGULAR = 1e-15, 1e-10  # MuJoCo's thresholds
_SEARCH_STEPS, _DIFFERENTIATED_STEPS = 8, 2  # of Newton's method, for a sliding elliptic cone


class _Friction(NamedTuple):
    """The friction of one contact, or of one row of dry friction, in k directions."""

    jacobian: Array  # (k, nv)
    response: Array  # (k, nv): the acceleration under a unit force
    aref: Array  # (k,)
    bound: Array  # (k,): on each force or, in an elliptic cone, the semi-axes of their ellipsoid
    coefficient: Array  # (k,)


_Update = Callable[[_Friction, Array, Array, Array], Array]


def _in_box(friction: _Friction, force: Array, slip: Array, inverse_mass: Array) -> Array:
    """Each direction in turn, which in a pyramid shifts force between two opposite edges."""
    for k, unit in enumerate(np.eye(len(force))):
        step = slip[k] / jnp.maximum(inverse_mass[k, k], _TINY)
        change = clamp(force[k] - step, -friction.bound[k], friction.bound[k]) - force[k]
        force, slip = force + change * unit, slip + change * inverse_mass[k]
    return force


def _pivots(matrix: Array) -> Array:
    pivots = []
    while len(matrix):
        pivots.append(matrix[0, 0])
        matrix = matrix[1:, 1:] - jnp.outer(
            matrix[1:, 0], matrix[0, 1:] / jnp.maximum(pivots[-1], _TINY**2)
        )
    return jnp.stack(pivots)


def _in_ellipsoid(friction: _Friction, force: Array, slip: Array, inverse_mass: Array) -> Array:
    """All directions at once: a trust-region problem, solved as by Moré and Sorensen (1983)."""
    mu, eye = friction.coefficient, np.eye(len(force))
    radius = friction.bound[0] / jnp.maximum(mu[0], _TINY)
    matrix = inverse_mass * jnp.outer(mu, mu) + jnp.diag(1.0 * (mu == 0))
    pivots = _pivots(jax.lax.stop_gradient(matrix))
    # Where the contact cannot move in every direction, MuJoCo gives it no friction at all.
    size = pivots.min() if len(mu) > 3 else pivots.prod()
    size = jnp.where(mu[-1] > 0, size, pivots.prod())
    is_usable = (size >= _SINGULAR) & (radius >= _TINY)
    matrix, radius = jnp.where(is_usable, matrix, eye), jnp.where(is_usable, radius, 1.0)
    given = matrix, mu * (inverse_mass @ force - slip), radius

    def improved(matrix: Array, pull: Array, radius: Array, shift: Array) -> Array:
        x = spd_solve(matrix + shift * eye, pull)
        unit = normalised(x)
        slope = dot(unit, spd_solve(matrix + shift * eye, unit))
        return clamp(shift + (length(x) / radius - 1) / slope, 0, jnp.inf)

    search = functools.partial(improved, *jax.lax.stop_gradient(given))
    shift = loops.for_range(0, _SEARCH_STEPS, lambda _, x: search(x), jnp.zeros_like(radius))
    for _ in range(_DIFFERENTIATED_STEPS):
        shift = improved(*given, shift)
    return jnp.where(is_usable, mu * spd_solve(matrix + shift * eye, given[1]), 0.0)


def _relax(update: _Update, qacc: Array, friction: _Friction, force: Array) -> tuple[Array, ...]:
    """The acceleration and the force after an update, and the fall in cost. None may raise it."""
    inverse_mass, slip = (
        friction.response @ friction.jacobian.T,
        friction.jacobian @ qacc - friction.aref,
    )
    change = update(friction, force, slip, inverse_mass) - force
    gain = -dot(change, slip + inverse_mass @ change / 2)
    change, gain = (jnp.where(gain < -_SINGULAR, 0.0, x) for x in (change, gain))
    return qacc + change @ friction.response, force + change, gain


class _Group(NamedTuple):
    """All rows of dry friction, or all contacts."""

    update: _Update
    frictions: _Friction
    owners: Array  # (n, trees): a 1 for the first tree that each acts on, if it is in use


def _sweep(group: _Group, running: Array, qacc: Array, forces: Array) -> Any:
    """running (trees,): 1 where the pass goes on. Each tree's fall in cost is the last result."""

    def visit(qacc: Array, row: Any) -> Any:
        is_due, friction, force = row
        qacc, force, gain = jax.lax.cond(
            is_due,
            lambda: _relax(group.update, qacc, friction, force),
            lambda: (qacc, force, jnp.zeros((), force.dtype)),
        )
        return qacc, (force, gain)

    rows = group.owners @ running > 0, group.frictions, forces
    qacc, (forces, gains) = jax.lax.scan(visit, qacc, rows)
    return qacc, forces, gains @ group.owners


def _trees(s: Structure, moves: Array) -> Array:
    """(..., trees): 1 for each kinematic tree that has one of the dofs `moves` (..., nv)."""
    roots = np.cumsum(s.dof_parentid < 0)
    return jnp.where((1.0 * moves) @ (roots[:, None] == np.unique(roots)) > 0, 1.0, 0.0)


def _first(trees: Array) -> Array:
    return jnp.where(trees @ np.triu(np.ones((trees.shape[-1],) * 2)) == 1, trees, 0.0)


def _row_terms(s: Structure, rows: ConstraintRows, qacc: Array) -> tuple[Array, Array]:
    """[tree, tree]: how many rows join them. And each tree's f' R f / 2."""
    trees = _trees(s, (rows.jacobian != 0) & (rows.low < rows.high)[:, None])
    force = rows.clamped(rows.unclamped_force(qacc))
    return trees.T @ trees, force**2 / jnp.where(rows.efc_d > 0, 2 * rows.efc_d, 1.0) @ _first(
        trees
    )


def _islands(s: Structure, joined: Array) -> Array:
    """[tree, tree]: 1 if constraints join them. MuJoCo ends the pass for each island by itself."""
    if not s.enabled(Disable.ISLAND):
        return jnp.ones_like(joined)
    joined = jnp.minimum(joined + np.eye(len(joined)), 1)
    for _ in range((len(joined) - 1).bit_length()):
        joined = jnp.minimum(joined @ joined, 1)
    return joined


def is_used(s: Structure) -> bool:
    return s.noslip_sweeps > 0 and (len(s.contact_pairs) > 0 or s.may_have_dry_friction)


def solve(
    model: Model,
    kin: Kinematics,
    mass: Array,
    rows: RowGroups,
    qvel: Array,
    qacc: Array,
    keys: Array,
) -> tuple[Array, Array]:
    """The acceleration after the pass, and the change (slots, 6) of each contact's own force."""
    s, inverse = model.structure, spd_solve(mass, jnp.eye(len(mass)))
    groups, forces = [], []
    joined, gain = rows.total(lambda group: _row_terms(s, group, qacc))
    if len((dry := rows.friction).low) and s.may_have_dry_friction:
        parts = dry.jacobian, dry.jacobian @ inverse, dry.aref, dry.high, dry.high
        owners = _first(_trees(s, dry.jacobian != 0))
        groups.append(_Group(_in_box, _Friction(*(x[:, None] for x in parts)), owners))
        forces.append(dry.clamped(dry.unclamped_force(qacc))[:, None])
    if len(keys):
        twists = body_twists(s, kin, qvel)

        def prepare(key: Array) -> tuple[_Friction, Array, Array, Array]:
            contact, cone = contact_slots.rebuild(model, kin, twists, key)
            jacobian = contact_slots.jacobian(s, kin, contact)
            force = friction_cones.force(s, cone, jacobian @ qacc)
            bound, cost = friction_cones.bounds_and_softness_cost(s, cone, jacobian @ qacc)
            parts = jacobian[1:], jacobian[1:] @ inverse, cone.aref[1:], bound, cone.friction
            moves = sum(take(s.topology.moves, body) for body in contact.bodies)
            return _Friction(*parts), force[1:], cost, _trees(s, jnp.asarray(moves))

        frictions, own, costs, trees = loops.each(count(keys), prepare, keys, otherwise=loops.zeros)
        groups.append(_Group(_in_ellipsoid if s.elliptic else _in_box, frictions, _first(trees)))
        forces.append(own)
        joined, gain = joined + trees.T @ trees, gain + costs @ groups[-1].owners
    islands = _islands(s, joined)
    inertia = islands @ (jnp.diagonal(mass) @ _trees(s, jnp.eye(s.nv)))
    threshold = s.noslip_tolerance * (inertia if s.enabled(Disable.ISLAND) else s.total_inertia)

    def sweep(qacc: Array, forces: list[Array], gain: Array, running: Array) -> Any:
        after: list[Array] = []
        for group, before in zip(groups, forces, strict=True):
            qacc, force, more = _sweep(group, running, qacc, before)
            after, gain = [*after, force], gain + more
        return qacc, after, jnp.zeros_like(gain), running * (islands @ gain >= threshold)

    def iterate(carry: Any, _: None) -> Any:
        return jax.lax.cond(carry[3].sum() > 0, lambda: sweep(*carry), lambda: carry), None

    start = qacc, forces, jax.lax.stop_gradient(gain), jnp.ones_like(gain)
    (qacc, after, _, _), _ = jax.lax.scan(iterate, start, length=s.noslip_sweeps)
    if not len(keys):
        return qacc, jnp.zeros((0, 6))
    return qacc, jnp.pad(after[-1] - forces[-1], ((0, 0), (1, 5 - after[-1].shape[1])))
