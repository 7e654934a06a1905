"""The normal along which two convex cores are furthest apart, or overlap least.

The *gap* along a normal is the distance between the two cores' supporting planes. Its maximum over
all normals is the signed distance. GJK finds it on their Minkowski difference if the cores are
apart, and EPA if they overlap. Both end exactly on polytopes.

On curved shapes both converge slowly. There they stop as soon as they have bracketed the maximum,
and an active-set method takes over their last simplex: Newton's method solves for the normal of its
features, and one more support point proves that normal optimal or joins the simplex. If no proof is
found, the search is repeated to full accuracy.

Nothing here is differentiated: `witness_points` gives the result a derivative.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.convex import epa, gjk
from kinegrad.dynamics.collision.convex.gjk import Estimate, Tolerance
from kinegrad.dynamics.collision.convex.normal_equations import (
    Features,
    completed,
    edge_coordinates,
    newton_step,
    not_parallel,
)
from kinegrad.dynamics.collision.shapes import support
from kinegrad.dynamics.collision.shapes.geometry import normalize_or
from kinegrad.dynamics.collision.shapes.support import ShapePair, minkowski_support
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import pick, take
from kinegrad.numerics.linalg import dot

# Relative to the gap: the accuracy at which the active-set method takes over. Cores that are apart
# have only one local maximum, so GJK can stop sooner than EPA.
_GJK_BRACKET, _EPA_BRACKET = 3e-2, 3e-3
_MAX_ROUNDS, _MAX_NEWTON_STEPS = 4, 6
_MAX_TURN = 0.5  # rad: a longer Newton step shows that the features are wrong


class Separation(NamedTuple):
    normal: Array
    gap: Array
    witness: Array  # the closest point on the first core, but only roughly where that is curved


def _search(
    s: Structure, pair: ShapePair, tolerance: Array, resolution: Any, roughly: Any, cutoff: Array
) -> Estimate:
    """GJK and then EPA, on cores from which each ellipsoid's `inset` is taken.

    Ellipsoids that overlap by less than that are then apart, which spares them EPA.

    roughly: 1 to stop once the gap is bracketed, or 0 to go on to full accuracy.
    """
    inset = pair.first.inset + pair.second.inset
    width = 3 if support.ellipsoids(pair) else 2

    def lowest(normal: Array) -> Array:
        return minkowski_support(s, pair, normal) + inset * np.eye(width, 1) * normal

    if pair.first.prism is None:
        start = normalize_or(pair.pos, np.array([0.0, 0, 1]))
    else:
        start = support.prism_normal(pair.first.prism)
    for_gjk = Tolerance(tolerance, roughly * _GJK_BRACKET)
    for_epa = Tolerance(tolerance, roughly * _EPA_BRACKET, resolution)
    found = gjk.nearest_point(lowest, width, start, for_gjk, cutoff + inset)
    overlaps = (found.gap < 0) & (found.upper_bound - found.gap > tolerance)
    final: Estimate = jax.lax.cond(
        overlaps & (found.gap < cutoff + inset),
        lambda: epa.nearest_boundary(lowest, found, for_epa),
        lambda: found,
    )
    return final._replace(gap=final.gap - inset, upper_bound=final.upper_bound - inset)


def _separation(found: Estimate) -> Separation:
    return Separation(found.normal, found.gap, found.weights @ found.vertices[:, 1])


def _solve_features(
    pair: ShapePair, flat: Array, normal: Array, size: Array
) -> tuple[Array, Array, Array, Array]:
    """The optimum between the curved parts and the affine hull of three `flat` points.

    Returns the normal, the gap, the points' barycentric weights, and whether it has converged.
    """
    eps, spans = np.finfo(size.dtype).eps, flat[:2] - flat[2]
    lengths = jnp.sqrt(dot(spans, spans))
    distinct = lengths > np.sqrt(eps) * size
    lengths = jnp.where(distinct, lengths, jnp.inf)
    directions = spans / lengths[:, None]
    slides = jnp.stack([distinct.any(), not_parallel(*directions)])
    edges = completed(
        jnp.stack([jnp.where(distinct[0], directions[0], directions[1]), directions[1]]),
        slides,
        normal,
    )
    features = Features(flat[2], edges, slides, support.ellipsoids(pair))

    def iterate(carry: Any) -> Any:
        normal, angle_sq = newton_step(features, carry[2])
        goes_on = (angle_sq > eps**0.6) & (angle_sq < _MAX_TURN**2) & ~slides[1]
        return goes_on & (carry[1] < _MAX_NEWTON_STEPS), carry[1] + 1, normal

    start = jnp.array(True), jnp.int32(1), normal
    normal = jax.lax.while_loop(lambda carry: carry[0], iterate, start)[2]
    vector = features.gap_vector(normal)
    gap = dot(normal, vector)
    travel = jnp.where(slides, -edge_coordinates(edges, normal, vector), 0.0)
    miss = vector + travel @ edges - gap * normal
    weights = jnp.where(distinct[0], travel, travel[::-1]) / lengths
    return normal, gap, jnp.append(weights, 1 - weights.sum()), dot(miss, miss) < eps * size**2


def _polished(
    s: Structure, pair: ShapePair, found: Estimate, tolerance: Array, size: Array
) -> tuple[Separation, Array]:
    """The optimum near a rough one, by an active-set method, and whether that was proved.

    A vertex with a negative weight leaves the simplex, and a support point below it joins it.
    """

    def iterate(carry: Any) -> Any:
        rounds, _, vertices, (normal, *_) = carry
        normal, gap, weights, converged = _solve_features(pair, vertices[:, 1], normal, size)
        lowest, inside = minkowski_support(s, pair, normal), (weights >= 0).all()
        true_gap = dot(normal, lowest[0])
        optimal = converged & inside & (true_gap > gap - tolerance)
        new = jnp.where(inside, lowest[1:], take(vertices, weights.argmax().astype(jnp.int32)))
        replaced = (np.arange(3) == weights.argmin())[:, None, None]
        separation = Separation(normal, true_gap, weights @ vertices[:, 0])
        rounds = jnp.where(optimal | ~converged, _MAX_ROUNDS, rounds + 1)
        return rounds, optimal, jnp.where(replaced, new, vertices), separation

    has_share = (found.weights > 0)[:, None, None]
    vertices = jnp.where(has_share, found.vertices, found.vertices[2])[:, 1:]
    start = jnp.int32(0), jnp.array(False), vertices, _separation(found)
    _, optimal, _, separation = jax.lax.while_loop(lambda x: x[0] < _MAX_ROUNDS, iterate, start)
    optimal &= separation.gap > found.gap - tolerance  # or else it is another local optimum
    return pick(optimal, separation, start[3]), optimal


def separate(
    s: Structure, pair: ShapePair, cutoff: Any = jnp.inf, resolution: Any = 0.0
) -> Separation:
    """The normal with the largest gap between two cores, that gap, and the first witness point.

    If the cores are more than `cutoff` apart, the result only shows that they are.

    resolution: [m] the depth within which EPA need not tell the faces of the shapes apart.
    """
    size = support.extent(s, pair.first) + support.extent(s, pair.second)
    eps = np.finfo(size.dtype).eps
    tolerance = 4 * eps**0.8 * size
    if not support.ellipsoids(pair):
        return _separation(_search(s, pair, tolerance, resolution, 0.0, cutoff))
    is_curved = sum(x.semi_axes[0] for x in pair[:2] if x.semi_axes is not None) > 0

    def attempt(carry: Any) -> Any:
        roughly = carry[1]
        found = _search(s, pair, tolerance, jnp.where(is_curved, 0.0, resolution), roughly, cutoff)
        error = jnp.where(is_curved & (found.gap < cutoff), found.upper_bound - found.gap, 0.0)
        separation, optimal = jax.lax.cond(
            error > 16 * eps * size,
            lambda: _polished(s, pair, found, tolerance, size),
            lambda: (_separation(found), jnp.array(True)),
        )
        return ~optimal & (error > tolerance) & (roughly > 0), jnp.zeros(()), separation

    unknown = Separation(jnp.zeros(3), jnp.zeros(()), jnp.zeros(3))
    start = jnp.array(True), jnp.asarray(is_curved, float), unknown
    separation: Separation = jax.lax.while_loop(lambda carry: carry[0], attempt, start)[2]
    return separation
