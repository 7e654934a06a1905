"""Queries on the convex hulls of meshes: support vertices, and the edges and faces that meet there.

They are loops over `hull_tables`, so the size of the code does not depend on that of a mesh.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.shapes import hull_tables
from kinegrad.dynamics.collision.shapes.cube_maps import BATCH, CubeMaps, cube_maps
from kinegrad.dynamics.collision.shapes.hull_tables import ORIGIN
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import jit, pick, take
from kinegrad.numerics.linalg import dot

T = TypeVar("T")
_PLANES = 8


def _run(table: np.ndarray, start: Array, length: int) -> Array:
    return jax.lax.dynamic_slice(table, [start], [length], allow_negative_indices=False)


def vertex(s: Structure, number: Array) -> Array:
    """(3,), in the frame of its geom."""
    return _run(s.hulls["vert"], 3 * number, 3).astype(float)


def span(addresses: np.ndarray, number: Array) -> tuple[Array, Array]:
    """Where one list starts and ends, from the table of all lists' addresses."""
    start, end = _run(addresses, number, 2)
    return start, end


def edge(s: Structure, number: Array, index: Array) -> Array:
    """The vector (3,) along one of the edges that leave a vertex."""
    neighbour = take(s.hulls["edge"], take(s.hulls["edgeadr"], number) + index)
    return vertex(s, neighbour) - vertex(s, number)


def fold_edges(s: Structure, number: Array, visit: Callable[[T, Array, Array], T], start: T) -> T:
    """Apply `visit(total, index, edge)` to each edge that leaves a vertex."""
    first, end = span(s.hulls["edgeadr"], number)
    total: T = jax.lax.fori_loop(
        jnp.int32(0), end - first, lambda k, total: visit(total, k, edge(s, number, k)), start
    )
    return total


@functools.lru_cache(16)
def _cube_maps(s: Structure) -> CubeMaps:
    return cube_maps(s.hulls)


@jit
def support_vertex(s: Structure, geom: Array, direction: Array) -> Array:
    """The number of a hull's support vertex along `direction`, or `ORIGIN` for another geom.

    It is the highest of the few that its cube map lists for that direction.
    """
    direction, maps = jax.lax.stop_gradient(direction), _cube_maps(s)
    x, y, z = jnp.abs(direction)
    choices = [(jnp.int32(2 * k), jnp.roll(direction, -1 - k)) for k in range(3)]
    face, rolled = pick((x > y) & (x > z), choices[0], pick(y > z, choices[1], choices[2]))
    side = take(maps.resolution, geom)
    place = (rolled[:2] / jnp.abs(rolled[2]) + 1) * (side.astype(float) / 2)
    column, row = jnp.minimum(place.astype(jnp.int32), side - 1)
    cell = take(maps.first_cell, geom) + ((face + (rolled[2] > 0)) * side + column) * side + row

    def visit(carry: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
        entry, best = carry
        addresses = _run(maps.entries, entry, BATCH)
        points = jnp.stack([_run(s.hulls["vert"], address, 3) for address in addresses])
        options = addresses, dot(points.astype(float), direction)
        while len(options[0]) > 1:  # a tournament, whose matches do not wait for each other
            even, odd = zip(*(x.reshape(-1, 2).T for x in options), strict=True)
            options = pick(odd[1] > even[1], odd, even)
        return entry + BATCH, pick(options[1][0] > best[1], (options[0][0], options[1][0]), best)

    first, end = span(maps.celladr, cell)
    none = jnp.int32(3 * ORIGIN), jnp.full((), -jnp.inf, direction.dtype)
    address: Array = jax.lax.while_loop(lambda carry: carry[0] < end, visit, (first, none))[1][0]
    return jax.lax.div(address, jnp.int32(3))


@functools.lru_cache(16)
def _plane_table(s: Structure) -> np.ndarray:
    return hull_tables.largest_planes(s.hulls, _PLANES).ravel()


def clearance(s: Structure, geom: Array, point: Array) -> Array:
    """() [m]: a lower bound on a point's signed distance from a hull, by its largest faces."""
    start = 4 * _PLANES * take(s.hulls["of_geom"], geom)
    planes = _run(_plane_table(s), start, 4 * _PLANES).reshape(-1, 4).astype(float)
    return (dot(planes[:, :3], point) - planes[:, 3]).max()


def face_normal(s: Structure, face: Array) -> Array:
    """(3,), in the frame of its geom. It has unit length to single precision."""
    return _run(s.hulls["normal"], 3 * face, 3).astype(float)


@jit
def _most_aligned_face(s: Structure, number: Array, direction: Array) -> Array:
    """Of the faces at a vertex, the one most aligned with `direction`, as an entry of `face`."""

    def visit_face(entry: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        cosine = dot(face_normal(s, take(s.hulls["face"], entry)), direction)
        return pick(cosine > best[1], (entry, cosine), best)

    start = jnp.int32(-1), jnp.full((), -2.0, float)
    entry: Array = jax.lax.fori_loop(*span(s.hulls["faceadr"], number), visit_face, start)[0]
    return entry


def aligned_face(s: Structure, number: Array, direction: Array) -> Array:
    """The number of the face at a vertex that is most aligned with `direction`."""
    return take(s.hulls["face"], _most_aligned_face(s, number, direction))


@functools.lru_cache(16)
def _resting_table(s: Structure) -> np.ndarray:
    return hull_tables.resting_vertices(s.hulls)


def resting_vertices(s: Structure, lowest: Array, down: Array) -> Array:
    """(3,): up to three more vertices of the lowest face at the lowest vertex, padded with -1."""
    entry = _most_aligned_face(s, lowest, down)
    return jnp.where(entry >= 0, _run(_resting_table(s), 3 * entry, 3), -1)
