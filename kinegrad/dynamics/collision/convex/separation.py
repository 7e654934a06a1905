"""The normal along which two convex cores are furthest apart, or overlap least.

The *gap* along a normal is the distance between the two cores' supporting planes. Its maximum over
all normals is the signed distance. GJK finds it on their Minkowski difference if the cores are apart,
and EPA if they overlap. Both end exactly on polytopes.

On curved shapes both converge slowly. There they stop as soon as they have bracketed the maximum,
and Newton's method solves for the normal of the features in their last simplex. One more support
point proves that normal optimal. If it does not, the search is repeated to full accuracy.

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
    edge_coordinates,
    newton_step,
    not_parallel,
)
from kinegrad.dynamics.collision.shapes import support
from kinegrad.dynamics.collision.shapes.geometry import normalize_or, tangent_basis
from kinegrad.dynamics.collision.shapes.support import ShapePair, minkowski_support
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import pick
from kinegrad.numerics.linalg import dot
from kinegrad.numerics.rotations import cross

_BRACKET = 3e-3  # relative to the gap: the accuracy at which Newton's method takes over
_MAX_NEWTON_STEPS = 6
_MAX_TURN = 0.5  # rad: a longer Newton step shows that the features are wrong


class Separation(NamedTuple):
    normal: Array
    gap: Array
    witness: Array  # the witness point, or closest point, on the first core


def _search(
    s: Structure, pair: ShapePair, tolerance: Tolerance, cutoff: Array
) -> tuple[Separation, Estimate]:
    """GJK and then EPA, on cores from which each ellipsoid's `inset` is taken.

    Ellipsoids that overlap by less than that are then apart, which spares them EPA.
    """
    first_inset, inset = pair.first.inset, pair.first.inset + pair.second.inset
    width = 3 if support.ellipsoids(pair) else 2
    shifts = jnp.stack([inset, -first_inset, 0 * inset])[:width, None]

    def lowest(normal: Array) -> Array:
        return minkowski_support(s, pair, normal) + shifts * normal

    if pair.first.prism is None:
        start = normalize_or(pair.pos, np.array([0.0, 0, 1]))
    else:
        start = support.prism_normal(pair.first.prism)
    found = gjk.nearest_point(lowest, width, start, tolerance, cutoff + inset)
    overlaps = (found.gap < 0) & (found.upper_bound - found.gap > tolerance.absolute)
    found = jax.lax.cond(
        overlaps & (found.gap < cutoff + inset),
        lambda: epa.nearest_boundary(lowest, found, tolerance),
        lambda: found,
    )
    witness = found.weights @ found.vertices[:, 1] + first_inset * found.normal
    return Separation(found.normal, found.gap - inset, witness), found


def _polished(
    s: Structure, pair: ShapePair, rough: Separation, found: Estimate, tolerance: Array
) -> tuple[Separation, Array]:
    """The optimum on the features of the last simplex, if it is the shapes' own, and whether it is."""
    eps, flat = np.finfo(tolerance.dtype).eps, found.vertices[:, 2]
    spans = flat[:2] - flat[2]
    lengths = jnp.sqrt(dot(spans, spans))
    counts = (found.weights[:2] > 0) & (lengths > tolerance)
    lengths = jnp.where(counts, lengths, jnp.inf)
    directions = spans / lengths[:, None]
    slides = jnp.stack([counts.any(), not_parallel(*directions)])
    first = jnp.where(counts[0], *directions)
    first = jnp.where(slides[0], first, tangent_basis(rough.normal)[0])
    edges = jnp.stack([first, jnp.where(slides[1], directions[1], cross(rough.normal, first))])
    features = Features(flat[2], edges, slides, support.ellipsoids(pair))

    def iterate(carry: Any) -> Any:
        return carry[0] + 1, *newton_step(features, carry[1])

    def goes_on(carry: Any) -> Any:
        return (carry[0] < _MAX_NEWTON_STEPS) & (carry[2] > eps) & (carry[2] < _MAX_TURN**2)

    start = jnp.int32(0), rough.normal, jnp.full_like(tolerance, 2 * eps)
    _, normal, angle_sq = jax.lax.while_loop(goes_on, iterate, start)

    # The normal is optimal if the witness points lie within the simplex, and nothing lies lower.
    vector = features.gap_vector(normal)
    travel = jnp.where(slides, -edge_coordinates(edges, normal, vector), 0.0)
    weights = jnp.where(counts[0], travel, travel[::-1]) / lengths
    weights = jnp.append(weights, 1 - weights.sum())
    miss = vector + travel @ edges - dot(normal, vector) * normal
    gap = dot(normal, minkowski_support(s, pair, normal)[0])
    optimal = (angle_sq <= eps) & (dot(miss, miss) < (64 * tolerance) ** 2) & (weights >= 0).all()
    optimal &= gap > jnp.maximum(dot(normal, vector), rough.gap) - tolerance
    witness = rough.witness + (weights - found.weights) @ found.vertices[:, 1]
    return pick(optimal, Separation(normal, gap, witness), rough), optimal


def separate(s: Structure, pair: ShapePair, cutoff: Any = jnp.inf) -> Separation:
    """The normal with the largest gap between two cores, that gap, and the first witness point.

    If the cores are more than `cutoff` apart, the result only shows that they are.
    """
    size = support.extent(s, pair.first) + support.extent(s, pair.second)
    eps = np.finfo(size.dtype).eps
    fine = 4 * eps**0.8 * size
    if not support.ellipsoids(pair):
        return _search(s, pair, Tolerance(fine, jnp.zeros(())), cutoff)[0]
    is_curved = sum(x.semi_axes[0] for x in pair[:2] if x.semi_axes is not None) > 0

    def attempt(carry: Any) -> Any:
        relative = carry[1]
        rough, found = _search(s, pair, Tolerance(fine, relative), cutoff)
        error = jnp.where(is_curved & (rough.gap < cutoff), found.upper_bound - found.gap, 0.0)
        separation, optimal = jax.lax.cond(
            error > 16 * eps * size,
            lambda: _polished(s, pair, rough, found, fine),
            lambda: (rough, jnp.array(True)),
        )
        return ~optimal & (error > fine) & (relative > 0), jnp.zeros(()), separation

    unknown = Separation(jnp.zeros(3), jnp.zeros(()), jnp.zeros(3))
    start = jnp.array(True), jnp.where(is_curved, _BRACKET, jnp.zeros(())), unknown
    separation: Separation = jax.lax.while_loop(lambda carry: carry[0], attempt, start)[2]
    return separation
