"""Signed distances between geoms, whether or not they may collide.

GJK and EPA find the closest features without derivatives, and `witness_points` then rebuilds the
distance from them. The distance from a plane needs only the other geom's support function.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.collision.colliders import height_field
from kinegrad.dynamics.collision.convex import witness_points
from kinegrad.dynamics.collision.convex.separation import separate
from kinegrad.dynamics.collision.narrow_phase import place_geom
from kinegrad.dynamics.collision.shapes import support
from kinegrad.dynamics.collision.shapes.hull_tables import point_cloud_tables
from kinegrad.dynamics.collision.shapes.support import ShapePair
from kinegrad.dynamics.forward import configuration_of
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model, pinned_model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries.frames import Name, over_states
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.smooth.kinematics import Configuration, Kinematics, kinematics
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError, UnsupportedError
from kinegrad.numerics.arrays import jit, pick
from kinegrad.numerics.linalg import length, matvec
from kinegrad.numerics.loops import only_if


@jax.tree_util.register_static
class _GeomPairs(tuple[tuple[int, int], ...]):
    """Pairs of geom numbers, each with the geom of the lower type first."""


def geom_distance(sys: System, state: State, first: Name, second: Name) -> Array:
    """() [m]: the distance between two geoms or, if they overlap, minus the depth.

    The geoms, given by name or number, need not be able to collide. A mesh counts as its convex
    hull. A trajectory or a batch of states gives a result with the same leading axes.
    """
    check_system(sys, state)
    pair = sys.structure.index("geom", first), sys.structure.index("geom", second)
    return pair_distances(sys, state, [pair])[..., 0]


def pair_distances(
    sys: System, state: State, pairs: Sequence[tuple[int, int]], cutoff: ArrayLike = np.inf
) -> Array:
    """(..., pairs) [m]: signed distances, capped at `cutoff`, which saves work on distant pairs."""
    s, ordered = sys.structure, []
    for pair in pairs:
        first, second = sorted(map(int, pair), key=s.geom_type.__getitem__)
        names = " and ".join(f"'{s.names['geom'][k] or k}'" for k in pair)
        if first == second:
            raise ArgumentError(f"The geoms {names} are the same. Name two.")
        if not GeomType.SPHERE <= s.geom_type[second] <= GeomType.MESH:
            raise UnsupportedError(
                f"The geoms {names} have no distance. One must be a convex shape or a mesh, and "
                "the other may also be a plane or a height field."
            )
        ordered.append((first, second))
    return _between(sys, state, checks.as_floats("cutoff", cutoff, ()), _GeomPairs(ordered))


@jit
def _between(sys: System, states: State, cutoff: Array, pairs: _GeomPairs) -> Array:
    # One loop each for the pairs whose first geom is a plane, a height field or a convex shape.
    kinds = np.minimum(sys.geom_type[np.array(pairs)[:, 0]], GeomType.SPHERE)
    distances, order = [], list[int]()
    for kind in np.unique(kinds):
        indices = np.flatnonzero(kinds == kind).tolist()
        order += indices
        group = _GeomPairs(pairs[k] for k in indices)
        measure = _from_planes if kind == GeomType.PLANE else _of_convex_shapes
        distances.append(
            over_states(sys, states, functools.partial(_capped, measure, sys, cutoff, group))
        )
    return jnp.concatenate(distances, -1)[..., np.argsort(order)]


def _capped(measure: Any, sys: System, cutoff: Array, pairs: _GeomPairs, state: State) -> Array:
    distances: Array = measure(sys, configuration_of(state), cutoff, pairs)
    return jnp.where(distances >= cutoff, cutoff, distances)


@functools.lru_cache(16)
def _with_hulls(s: Structure, pairs: _GeomPairs) -> Structure:
    """The structure with the hulls of just these meshes. A model has only those that collide."""
    points = {}
    for geom in (geom for geom in np.unique(pairs) if s.geom_type[geom] == GeomType.MESH):
        hull, mesh = s.hulls["of_geom"][geom], s.geom_dataid[geom]
        points[geom] = s.mesh_vert[s.mesh_vertadr[mesh] :][: s.mesh_vertnum[mesh]]
        if hull >= 0:
            points[geom] = s.hulls["vert"].reshape(-1, 3)[slice(*s.hulls["vertadr"][hull:][:2])]
    return dataclasses.replace(s, hulls=point_cloud_tables(s.ngeom, points))


def _prepared(
    sys: System, configuration: Configuration, pairs: _GeomPairs
) -> tuple[Model, Kinematics]:
    model = pinned_model(sys)
    hulled = dataclasses.replace(model, structure=_with_hulls(sys.structure, pairs))
    return hulled, kinematics(model, configuration)


def _shape_pair(
    model: Model, kin: Kinematics, pairs: _GeomPairs, pair: Array, prism: Array | None = None
) -> ShapePair:
    """The shapes of one of the `pairs`. Of a height field, that may be just one prism."""
    s, (a, b) = model.structure, (place_geom(model, kin, geom) for geom in pair)
    shapes = support.shape_pair(s, a, b, support.pair_types(s.geom_type[np.array(pairs)]))
    return shapes if prism is None else height_field.prism_pair(s, shapes, prism)[0]


@library_kernel
def _from_planes(
    sys: System, configuration: Configuration, cutoff: Array, pairs: _GeomPairs
) -> Array:
    model, kin = _prepared(sys, configuration, pairs)

    def height(pair: Array) -> Array:
        shapes = _shape_pair(model, kin, pairs, pair)
        lowest = support.minkowski_support(model.structure, shapes, jnp.eye(3)[2])[0]
        return lowest[2] - shapes.second.radius

    distances: Array = jax.lax.map(height, np.array(pairs, np.int32))
    return distances


def _nearest_prism(s: Structure, field_pair: ShapePair, cutoff: Array) -> Array:
    """The prism of a height field that is nearest to the second shape, by branch and bound.

    The cell under the shape gives an upper bound on the distance, which limits the cells to search.
    """
    field, (low, high) = (
        height_field.HeightGrid(s, field_pair.first.geom),
        height_field.bounds(s, field_pair),
    )

    def visit(best: tuple[Array, Array], prism: Array) -> tuple[Array, Array]:
        shapes, corners = height_field.prism_pair(s, field_pair, prism)[0], field.corners(prism)
        box_gap = jnp.maximum(low - corners.max(0), corners.min(0).at[2].set(field.floor) - high)

        def run_gjk() -> Any:
            radius = shapes.second.radius
            gap = separate(s, shapes, jnp.maximum(best[0] + radius, 0.0)).gap - radius
            return pick(gap < best[0], (gap, prism), best)

        near = length(jnp.maximum(box_gap, 0.0)) <= jnp.maximum(best[0], 0.0)
        updated: tuple[Array, Array] = jax.lax.cond(near, run_gjk, lambda: best)
        return updated

    def search(best: tuple[Array, Array], whole_area: Any) -> tuple[Any, None]:
        reach = jnp.where(whole_area, (high - low) / 2 + jnp.maximum(best[0], 0.0), 0.0)
        return field.fold((low + high) / 2 - reach, (low + high) / 2 + reach, visit, best), None

    prism: Array = jax.lax.scan(search, (cutoff, jnp.int32(0)), np.array([False, True]))[0][1]
    return prism


def _lower_bound(s: Structure, shapes: ShapePair) -> Array:
    """A cheap lower bound on the distance, from the spheres round the two bounding boxes."""
    centres, radii = [], []
    for solid in shapes[:2]:
        middle, half = support.core_box(s, solid)
        centres.append(middle)
        radii.append(length(half) + solid.radius)
    return length(shapes.pos + matvec(shapes.rot, centres[1]) - centres[0]) - radii[0] - radii[1]


@library_kernel
def _closest_features(
    sys: System, configuration: Configuration, cutoff: Array, pairs: _GeomPairs
) -> tuple[Array, ...]:
    """For each pair: whether it is near, the nearest prism, and the features that touch."""
    model, kin = _prepared(sys, configuration, pairs)
    s = model.structure

    def of_pair(pair: Array) -> Any:
        geom_pair, prism = _shape_pair(model, kin, pairs, pair), None
        if s.geom_type[pairs[0][0]] == GeomType.HFIELD:
            prism = _nearest_prism(s, geom_pair, cutoff)
        shapes = _shape_pair(model, kin, pairs, pair, prism)
        core_cutoff = cutoff + shapes.first.radius + shapes.second.radius
        near = jnp.array(True) if prism is not None else ~(_lower_bound(s, geom_pair) > cutoff)
        separation = only_if(near, lambda: separate(s, shapes, core_cutoff))
        near &= ~(separation.gap >= core_cutoff)  # so that a NaN survives

        def identify() -> Array:
            vertices = support.vertex_numbers(s, shapes, separation.normal)
            return witness_points.identify(s, shapes, separation, vertices)

        return near, jnp.int32(0) if prism is None else prism, only_if(near, identify)

    results: tuple[Array, ...] = jax.lax.map(of_pair, np.array(pairs, np.int32))
    return results


@library_kernel
def _rebuilt_distances(
    sys: System, configuration: Configuration, nearest: tuple[Array, ...], pairs: _GeomPairs
) -> Array:
    """The distances, as differentiable functions of the poses with the features held fixed."""
    model, kin = _prepared(sys, configuration, pairs)
    on_terrain = sys.structure.geom_type[pairs[0][0]] == GeomType.HFIELD

    @jax.checkpoint
    def of_pair(inputs: Any) -> Any:
        pair, near, prism, features = inputs

        def distance() -> Array:
            shapes = _shape_pair(model, kin, pairs, pair, prism if on_terrain else None)
            return witness_points.rebuild_point(model.structure, shapes, features)[0]

        return jax.lax.cond(near, distance, lambda: jnp.full((), jnp.inf, float))

    distances: Array = jax.lax.map(of_pair, (np.array(pairs, np.int32), *nearest))
    return distances


def _of_convex_shapes(
    sys: System, configuration: Configuration, cutoff: Array, pairs: _GeomPairs
) -> Array:
    return _rebuilt_distances(
        sys,
        configuration,
        _closest_features(*jax.lax.stop_gradient((sys, configuration, cutoff)), pairs),
        pairs,
    )
