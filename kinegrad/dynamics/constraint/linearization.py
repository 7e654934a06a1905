"""The linear model of each constraint's force, on which a step of Newton's method rests.

A primal method linearises at the present acceleration. That is a poor place for a stiff constraint:
a small error in the acceleration is a large one in its force. A primal-dual method also asks what
force the last model predicted, and so needs no line search as a rule. For rows this is the
primal-dual active-set method (Hintermüller, Ito and Kunisch 2002). For elliptic cones it is akin to
the method of Chan, Golub and Mulet (1999) for total variation.

Each `relinearize` gives the next model, and whether the last one was wrong at this acceleration.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint.friction_cones import FrictionCone, dimension
from kinegrad.dynamics.constraint.rows import ConstraintRows
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import cat
from kinegrad.numerics.linalg import dot, matmul, outer

_ROUNDING = 32  # the error of a model that counts as none, in units of the float's precision


class Stage(NamedTuple):
    """Where to linearise. With neither flag set, it is at the present acceleration."""

    # At the last time step's residual, of which the present acceleration is the solution. Forces
    # change less from step to step than aref does.
    first: Any
    dual: Any  # with the help of the force that the last model predicts


class RowModel(NamedTuple):
    """The force of each row as `bound + efc_d * residual`, in which one term is zero."""

    bound: Array
    efc_d: Array

    def force(self, rows: ConstraintRows, qacc: Array) -> Array:
        return self.bound + self.efc_d * (rows.aref - rows.jacobian @ qacc)


def relinearize_rows(
    s: Structure, rows: ConstraintRows, last: RowModel, qacc: Array, guess: Array, stage: Stage
) -> tuple[RowModel, Array]:
    """A row at a bound moves off it by the force that it would take to cancel its residual.

    Dry friction then sticks where a primal method would send it from one bound to the other.
    """
    start = rows.jacobian @ guess
    earlier = rows.aref - start + s.timestep * (rows.damping * start + rows.spring_rate)
    weight = jnp.where(stage.dual, rows.compliance, 1.0)
    force = weight * rows.unclamped_force(qacc) + (1 - weight) * last.force(rows, qacc)
    force = jnp.where(stage.first, rows.efc_d * earlier, force)
    below, above, is_on = force < rows.low, force > rows.high, rows.low < rows.high
    model = RowModel(
        jnp.where(below, rows.low, jnp.where(above, rows.high, 0.0)),
        jnp.where(below | above, 0.0, jnp.where(is_on, rows.efc_d, 0.0)),
    )
    return model, jnp.any(is_on & ((model.bound != last.bound) | (model.efc_d != last.efc_d)))


# A cone's force is its Hessian times its residual, so a model of it is a few coefficients.
# For a pyramid they are D or zero, for each edge. For an elliptic cone, with the residual (n, t)
# scaled by the friction, they are k, g and the direction u of sliding, which is zero if it sticks:
#     normal force = k (n + u.t)        tangential force = normal force * u + g (t - u u.t)


def model_size(s: Structure) -> int:
    return dimension(s) + 1 if s.elliptic else 2 * (dimension(s) - 1)


def _elliptic_force(model: Array, normal: Array, tangential: Array) -> tuple[Array, Array]:
    k, g, direction = model[0], model[1], model[2:]
    along = dot(direction, tangential)
    normal_force = k * (normal + along)
    return normal_force, (normal_force - g * along) * direction + g * tangential


def _relinearize_elliptic(
    cone: FrictionCone, last: Array, residual: Array, dual: Any
) -> tuple[Array, Array]:
    """A contact that slid keeps its predicted normal force, and sticks if its slip has reversed."""
    normal, tangential = residual[0], cone.friction * residual[1:]
    last_normal, last_tangential = _elliptic_force(last, normal, tangential)
    along, slip_sq = dot(last[2:], tangential), dot(tangential, tangential)
    safe_slip = jnp.sqrt(jnp.where(slip_sq > 0, slip_sq, 1.0))
    slip = jnp.where(slip_sq > 0, safe_slip, 0.0)

    trusted = dual & (along != 0) & (last_normal > 0)
    load = jnp.where(trusted, last_normal, cone.sliding_d * (normal + slip))
    sticking_d = cone.efc_d * cone.inverse_mu_sq
    sticks = (load > 0) & ((load >= sticking_d * slip) | (trusted & (along < 0)))
    slides = (load > 0) & ~sticks
    inverse = jnp.where(slides, 1 / safe_slip, 0.0)
    k = jnp.where(sticks, cone.efc_d, jnp.where(slides, cone.sliding_d, 0.0))
    g = jnp.where(sticks, sticking_d, load * inverse)

    # The normal force is a difference of terms that grow with the slip, and so is its rounding.
    tolerance = _ROUNDING * np.finfo(residual.dtype).eps
    normal_error = k * (normal + jnp.where(slides, slip, 0.0)) - last_normal
    tangential_error = g * tangential - last_tangential
    wrong = jnp.abs(normal_error) > tolerance * cone.efc_d * (jnp.abs(normal) + slip)
    wrong |= dot(tangential_error, tangential_error) > (tolerance * last_normal) ** 2
    return cat(jnp.stack([k, g]), inverse * tangential), wrong


def relinearize_cone(
    s: Structure, cone: FrictionCone, last: Array, acceleration: Array, stage: Stage
) -> tuple[Array, Array]:
    rate = cone.damping * acceleration + cone.spring_rate * (np.arange(len(acceleration)) == 0)
    residual = cone.aref - acceleration + jnp.where(stage.first, s.timestep, 0.0) * rate
    if s.elliptic:
        return _relinearize_elliptic(cone, last, residual, stage.dual)
    edges = residual[0] + np.array([[1], [-1]]) * cone.friction * residual[1:]
    exists = (cone.friction > 0) | (np.arange(len(cone.friction)) == 0)
    active = (exists & (edges > 0)).ravel()
    return jnp.where(active, cone.efc_d, 0.0), jnp.any(active != (last > 0))


def _arrow(cone: FrictionCone, model: Array) -> tuple[Array, Array, Array]:
    """The Hessian of a pyramid: its first entry, and the rest of its first row and its diagonal."""
    plus, minus = model.reshape(2, -1)
    return jnp.sum(plus + minus), cone.friction * (plus - minus), cone.friction**2 * (plus + minus)


def cone_force(s: Structure, cone: FrictionCone, model: Array, acceleration: Array) -> Array:
    """(dimension,): the force that the model predicts."""
    residual = cone.aref - acceleration
    if s.elliptic:
        normal, tangential = _elliptic_force(model, residual[0], cone.friction * residual[1:])
        return cat(normal[None], cone.friction * tangential)
    corner, row, diagonal = _arrow(cone, model)
    normal = corner * residual[0] + dot(row, residual[1:])
    return cat(normal[None], row * residual[0] + diagonal * residual[1:])


def tangential_gram(cone: FrictionCone, basis: Array) -> Array:
    """(n, n): the part of an elliptic `cone_hessian` that is the same for all models."""
    return matmul(basis[1:].T, (cone.friction**2)[:, None] * basis[1:])


def cone_hessian(
    s: Structure, cone: FrictionCone, model: Array, basis: Array, gram: Array | None
) -> Array:
    """(n, n): the model's Hessian, in coordinates that `basis` (dimension, n) takes to the cone's.

    Only an elliptic cone needs `gram`, which is its `tangential_gram`.
    """
    normal, tangents = basis[0], basis[1:]
    if s.elliptic:
        assert gram is not None
        k, g = model[0], model[1]
        slip = dot(tangents.T, cone.friction * model[2:])
        return outer(normal + slip, k * (normal + slip)) + g * gram - outer(slip, g * slip)
    corner, row, diagonal = _arrow(cone, model)
    first = corner * normal + dot(tangents.T, row)
    rest = outer(row, normal) + diagonal[:, None] * tangents
    return outer(normal, first) + matmul(tangents.T, rest)
