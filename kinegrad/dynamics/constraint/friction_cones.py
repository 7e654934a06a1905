"""Pyramidal and elliptic friction cones: one contact's force as a function of its acceleration.

This is MuJoCo's soft contact model (Todorov 2014), in the symbols of `rows`. The force is minus the
gradient of a convex cost of the *residual* aref - J qacc. Each edge of a pyramid acts like a limit.
An elliptic cone has three zones, in which the contact separates, slides or sticks. MuJoCo calls
them top, middle and bottom.

Vectors are in the contact's frame: the normal, two tangents, then torsion and two rolling axes, cut
to the model's largest `condim`. A contact of a smaller `condim` has zero friction in the rest.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from kinegrad.dynamics.collision.contact_parameters import ContactParameters
from kinegrad.dynamics.constraint import impacts
from kinegrad.dynamics.constraint.rows import SolverParameters, softness
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import cat
from kinegrad.numerics.linalg import dot, outer, symmetric


class FrictionCone(NamedTuple):
    aref: Array  # (dimension,): the reference acceleration
    efc_d: Array  # D = 1 / R of the normal, or of each edge of a pyramid
    friction: Array  # (dimension - 1,)
    inverse_mu_sq: Array  # `impratio` over the square of the first coefficient of friction
    sliding_d: Array  # D in the middle zone of an elliptic cone
    damping: Any = 0.0  # (dimension,), as in `Softness`
    spring_rate: Any = 0.0  # of the normal


def dimension(s: Structure) -> int:
    """The length of every contact's vectors."""
    return max(int(s.contact_pairs[:, 2].max()), 3)


def build(
    model: Model,
    contact: ContactParameters,
    condim: Array,
    invweight: Array,
    error: Array,
    velocity: Array,
) -> FrictionCone:
    """`error` is the distance less the margin, and `invweight` the sum of the two bodies'."""
    s, sliding = model.structure, contact.friction[0]
    used = np.arange(1, len(velocity)) < condim
    friction = jnp.where(used, contact.friction[: len(used)], 0.0)
    mu_sq = sliding**2 * (1 / model.impratio)
    solref = jnp.tile(contact.solref, (len(velocity), 1))
    share: Any = None
    violation, body_invweight = error, invweight
    if s.impacts:
        normal = SolverParameters(contact.solref, contact.solimp, invweight)
        share, error, violation = impacts.onset(s, normal, error, velocity[0])
    if s.elliptic:
        has_friction_solref = (contact.solreffriction != 0).any() & (np.arange(len(velocity)) > 0)
        solref = jnp.where(has_friction_solref[:, None], contact.solreffriction, solref)
    else:  # without friction, the first two edges coincide and share the normal's D
        invweight *= 2 * jnp.where(condim > 1, mu_sq * (1 + sliding**2), 1.0)
    errors = jnp.pad(error[None], (0, len(used)))
    constant_impedance = s.softening and not s.softening.impedance_slope
    violation = stop_gradient(violation) if constant_impedance else violation
    parameters = SolverParameters(solref, contact.solimp, invweight)
    aref, efc_d, damping, spring_rate = softness(s, parameters, errors, violation, velocity)
    if s.impacts:  # soften it, until a lone contact exerts that share of its force
        edges = 1 if s.elliptic else 2 * jnp.maximum(condim - 1, 1)
        efc_d *= share / (1 + (1 - share) * edges * efc_d * body_invweight)
    sliding_d = efc_d / (1 + mu_sq)
    return FrictionCone(aref, efc_d, friction, 1 / mu_sq, sliding_d, damping, spring_rate[0])


def _edge_residuals(cone: FrictionCone, acceleration: Array) -> Array:
    """(2, dimension - 1): the residual along each edge of a pyramid. A positive one is active."""
    residual = cone.aref - acceleration
    edge_residuals = residual[0] + np.array([[1], [-1]]) * cone.friction * residual[1:]
    return jnp.where(
        (cone.friction > 0) | (np.arange(len(cone.friction)) == 0), edge_residuals, 0.0
    )


def _elliptic_zones(cone: FrictionCone, acceleration: Array) -> tuple[Array, Array, Array, Array]:
    """Whether the contact sticks, whether it slides, its normal and scaled tangent residual."""
    residual = cone.aref - acceleration
    normal, tangential = residual[0], cone.friction * residual[1:]
    norm_sq = dot(tangential, tangential)
    sticks = (normal > 0) & (norm_sq * cone.inverse_mu_sq**2 <= normal**2)
    return sticks, ~sticks & ((normal > 0) | (norm_sq > normal**2)), normal, tangential


def _sliding_terms(
    cone: FrictionCone, slides: Array, normal: Array, tangential: Array
) -> tuple[Array, ...]:
    """The terms of the middle zone.

    They are the residual's excess over the value at which the contact separates, the ratio of that
    to the norm of the tangential residual, and the direction of the force.
    """
    norm = jnp.sqrt(jnp.where(slides, dot(tangential, tangential), 1.0))
    inverse = 1 / norm
    axis = cat(jnp.ones(1), cone.friction * tangential * inverse)
    return normal + norm, (normal + norm) * inverse, axis


def force(s: Structure, cone: FrictionCone, acceleration: Array) -> Array:
    """(dimension,): the force on the second body, at the contact's acceleration J qacc."""
    if not s.elliptic:
        edge_residuals = _edge_residuals(cone, acceleration)
        edges = cone.efc_d * jnp.where(edge_residuals > 0, edge_residuals, 0.0)
        return cat(edges.sum()[None], cone.friction * (edges[0] - edges[1]))
    sticks, slides, normal, tangential = _elliptic_zones(cone, acceleration)
    excess, _, axis = _sliding_terms(cone, slides, normal, tangential)
    stuck = cone.efc_d * cat(normal[None], cone.inverse_mu_sq * cone.friction * tangential)
    return jnp.where(sticks, stuck, jnp.where(slides, cone.sliding_d * excess * axis, 0.0))


def bounds_and_softness_cost(
    s: Structure, cone: FrictionCone, acceleration: Array
) -> tuple[Array, Array]:
    """For the noslip pass: the most friction (dimension - 1,) each way, and f' R f / 2."""
    if not s.elliptic:
        edges = jnp.maximum(_edge_residuals(cone, acceleration), 0.0)
        return cone.efc_d * cone.friction * edges.sum(0), cone.efc_d * jnp.sum(edges**2) / 2
    forces = force(s, cone, acceleration)
    scaled = forces[1:] / jnp.where(cone.friction > 0, cone.friction, 1.0)
    cost = (forces[0] ** 2 + dot(scaled, scaled) / cone.inverse_mu_sq) / (2 * cone.efc_d)
    return cone.friction * forces[0], cost


def hessian(s: Structure, cone: FrictionCone, acceleration: Array) -> Array:
    """The Hessian of the contact's cost, which is minus the Jacobian of `force`."""
    squares = cone.friction**2
    if not s.elliptic:
        edges = jnp.where(_edge_residuals(cone, acceleration) > 0, cone.efc_d, 0.0)
        first = cat(edges.sum()[None], cone.friction * (edges[0] - edges[1]))
        rest = jnp.diag(cat(jnp.zeros(1), squares * edges.sum(0)))
        return symmetric(jnp.where(np.arange(len(first)) == 0, first[:, None], rest))
    sticks, slides, normal, tangential = _elliptic_zones(cone, acceleration)
    _, ratio, axis = _sliding_terms(cone, slides, normal, tangential)
    sliding_d, sticking_d = (
        jnp.where(slides, cone.sliding_d, 0.0),
        jnp.where(sticks, cone.efc_d, 0.0),
    )
    scaled = jnp.where(np.arange(len(axis)) == 0, sliding_d, sliding_d * (1 - ratio)) * axis
    diagonal = cat(
        sticking_d[None], (sliding_d * ratio + sticking_d * cone.inverse_mu_sq) * squares
    )
    return symmetric(outer(axis, scaled) + jnp.diag(diagonal))


def directional_terms(
    s: Structure, cone: FrictionCone, acceleration: Array, direction: Array
) -> tuple[Array, Array]:
    """`direction @ force` and `direction @ hessian @ direction`, without forming the Hessian."""
    d_tangential = cone.friction * direction[1:]
    if not s.elliptic:
        edge_residuals = _edge_residuals(cone, acceleration)
        rates = direction[0] + np.array([[1], [-1]]) * d_tangential
        rates = jnp.where(edge_residuals > 0, rates, 0.0)
        return cone.efc_d * jnp.sum(edge_residuals * rates), cone.efc_d * jnp.sum(rates * rates)
    sticks, slides, normal, tangential = _elliptic_zones(cone, acceleration)
    inner, d_tangential_sq = dot(tangential, d_tangential), dot(d_tangential, d_tangential)
    norm = jnp.sqrt(jnp.where(slides, dot(tangential, tangential), 1.0))
    radial, ratio = inner * (1 / norm), (normal + norm) * (1 / norm)
    rate = direction[0] + radial
    stuck = (
        normal * direction[0] + cone.inverse_mu_sq * inner,
        direction[0] ** 2 + cone.inverse_mu_sq * d_tangential_sq,
    )
    sliding = (normal + norm) * rate, rate**2 + ratio * (d_tangential_sq - radial**2)
    force_along, hessian_along = (
        jnp.where(sticks, cone.efc_d * a, jnp.where(slides, cone.sliding_d * b, 0.0))
        for a, b in zip(stuck, sliding, strict=True)
    )
    return force_along, hessian_along


def is_nonlinear(s: Structure, cone: FrictionCone, before: Array, after: Array) -> Array:
    """Whether the force may be nonlinear between two accelerations, by sliding or a new zone."""
    if not s.elliptic:
        return jnp.any((_edge_residuals(cone, before) > 0) != (_edge_residuals(cone, after) > 0))
    (stuck, slid, _, _), (sticks, slides, _, _) = (
        _elliptic_zones(cone, x) for x in (before, after)
    )
    return slid | slides | (stuck != sticks)
