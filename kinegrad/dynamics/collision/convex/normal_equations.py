"""The normal between two given features of convex shapes, by Newton's method.

With the features fixed, the normal solves two smooth equations. It is perpendicular to each
straight edge that the point can slide along, and in any remaining direction it is parallel to the
line between the witness points. The implicit function theorem differentiates their solution.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel, partial_jvp
from kinegrad.dynamics.collision.shapes.geometry import tangent_basis
from kinegrad.dynamics.collision.shapes.support import ellipsoid_support, support_derivative
from kinegrad.numerics.arrays import jit
from kinegrad.numerics.linalg import dot
from kinegrad.numerics.rotations import cross


class Features(NamedTuple):
    """A feature of the Minkowski difference: a point, a line or a plane, plus the curved parts."""

    offset: Array  # from a point on the first shape's flat part to one on the second's
    edges: Array  # (2, 3): unit directions perpendicular to the normal
    slides: Array  # (2,): whether each is a real edge and not just a tangent. Edges come first.
    ellipsoids: tuple[Array, ...]  # each as the linear map (3, 3) from the unit ball

    def gap_vector(self, normal: Array) -> Array:
        """From the first witness point to the second, before they slide along the edges."""
        return self.offset - sum(ellipsoid_support(x, normal) for x in self.ellipsoids)


def angle_tolerance(x: Array) -> float:
    """The angle [rad] within which an edge counts as perpendicular to a search's normal."""
    return float(np.finfo(x.dtype).eps ** (1 / 3))


@jit
def not_parallel(a: Array, b: Array) -> Array:
    """Whether two unit directions are not parallel."""
    product = cross(a, b)
    return dot(product, product) > (4 * angle_tolerance(a)) ** 2


@jit
def edge_coordinates(edges: Array, normal: Array, vector: Array) -> Array:
    """(2,): the multiples of the edges whose sum differs from `vector` only along the normal."""
    area, swept = dot(cross(*edges), normal), cross(normal, vector)
    return dot(edges[::-1], swept) * np.array([1, -1]) / area


@jit
def completed(edges: Array, slides: Array, normal: Array) -> Array:
    """The edges (2, 3), with tangents in place of those that are missing."""
    first = jnp.where(slides[0], edges[0], tangent_basis(normal)[0])
    return jnp.stack([first, jnp.where(slides[1], edges[1], cross(normal, first))])


def _tangents(features: Features, normal: Array) -> Array:
    across = cross(normal, features.edges[0])
    return jnp.stack([cross(across, normal), across])


@jit
def _residual(features: Features, normal: Array) -> Array:
    """(2,): the residual of the normal's two equations."""
    sideways = dot(_tangents(features, normal), features.gap_vector(normal))
    return jnp.where(features.slides, -dot(features.edges, normal), sideways)


@jit
def _correction(features: Features, normal: Array, residual: Array) -> Array:
    """The Newton step (3,), or zero where any normal would do, as for coaxial cylinders."""
    tangents, gap = _tangents(features, normal), dot(normal, features.gap_vector(normal))
    bends = sum(
        (support_derivative(x, normal, tangents) for x in features.ellipsoids), 0 * tangents
    )
    jacobian = jnp.where(features.slides[:, None], features.edges, gap * tangents + bends)
    scale_sq = jnp.where(features.slides, 1.0, gap * gap + dot(bends, bends))
    determinant = dot(normal, cross(*jacobian))
    regular = determinant**2 > 16 * np.finfo(gap.dtype).eps * scale_sq[0] * scale_sq[1]
    inverse = jnp.where(regular, 1 / jnp.where(regular, determinant, 1.0), 0.0)
    return cross(inverse * (residual[0] * jacobian[1] - residual[1] * jacobian[0]), normal)


@jit
def newton_step(features: Features, normal: Array) -> tuple[Array, Array]:
    """The next normal, and the square of the angle by which it has turned."""
    step = _correction(features, normal, _residual(features, normal))
    turned = normal + step
    return turned * jax.lax.rsqrt(dot(turned, turned)), dot(step, step)


def _refined(features: Features, normal: Array) -> Array:
    """The solution, from a normal that has half of its digits right. It is differentiable."""
    turned, angle_sq = newton_step(features, normal)
    return jnp.where(angle_sq < (4 * angle_tolerance(normal)) ** 2, turned, normal)


def _refined_tangent(args: Any, normal: Array, tangents: Any) -> Array:
    """By the implicit function theorem: the Newton step for the tangent of the residual."""
    d_residual = partial_jvp(lambda moved: _residual(moved, normal), args[:1], tangents[:1])
    return _correction(args[0], normal, d_residual)


refined = library_kernel(_refined, jvp=_refined_tangent)
