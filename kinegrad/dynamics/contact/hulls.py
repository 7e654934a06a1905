"""The convex hulls of meshes, as flat tables that are built at load and walked in loops.

The vertices of all hulls share one numbering. Code size does not depend on how many there are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import dot, take
from kinegrad.dynamics.contact.colliders import Geom
from kinegrad.dynamics.structure import Structure

T = TypeVar("T")
_COMPASS = np.indices((3, 3, 3)).reshape(3, -1).T - 1


def hull_tables(m: Any, geoms: np.ndarray) -> dict[str, np.ndarray]:
    """For the meshes among the `geoms` of an MjModel. A table of rows is stored flat."""
    geoms = geoms[m.geom_type[geoms] == Geom.MESH]
    parts: dict[str, list[Any]] = {
        name: [] for name in ("vert", "degree", "edge", "start", "facenum", "normal", "corner")
    }
    place, box, count = np.full(m.ngeom, -1), np.zeros((m.ngeom, 6)), 0
    for k, mesh in enumerate(np.unique(m.geom_dataid[geoms])):
        graph = m.mesh_graph[m.mesh_graphadr[mesh] :]
        size, faces = graph[:2]
        chosen, edges = graph[2 + size : 2 + 2 * size], graph[2 + 2 * size :][: size + 3 * faces]
        vertices = m.mesh_vert[m.mesh_vertadr[mesh] + chosen]
        number = np.full(m.mesh_vertnum[mesh], -1)
        number[chosen] = count + np.arange(size)
        facenum, normals, corners = _faces_at(m, mesh, chosen)
        found = {
            "vert": vertices,
            "degree": np.diff(np.flatnonzero(edges < 0), prepend=-1) - 1,
            "edge": count + edges[edges >= 0],
            "start": count + (_COMPASS @ vertices.T).argmax(1),
            "facenum": facenum,
            "normal": normals,
            "corner": np.where(corners < 0, -1, number[corners]),
        }
        for name, values in found.items():
            parts[name].append(np.ravel(values))
        low, high = vertices.min(0).astype(float), vertices.max(0).astype(float)
        middle_and_half = [*(high + low) / 2, *(high - low) / 2 + 1e-6 * (high - low).max()]
        users = geoms[m.geom_dataid[geoms] == mesh]
        place[users], box[users], count = k, middle_and_half, count + size

    flat = {name: np.concatenate([[], *values]) for name, values in parts.items()}
    flat["edgeadr"] = np.cumsum([0, *flat.pop("degree")])
    flat["faceadr"] = np.cumsum([0, *flat.pop("facenum")])
    flat |= {"of_geom": place, "box": box}
    return {
        name: x.astype(np.float32 if name in ("vert", "normal", "box") else np.int32)
        for name, x in flat.items()
    }


def _faces_at(m: Any, mesh: int, vertices: np.ndarray) -> tuple[np.ndarray, ...]:
    """How many faces meet at each vertex, then each one's normal and up to three more corners."""
    first_vertex = m.mesh_vertadr[mesh]
    counts = m.mesh_polymapnum[first_vertex + vertices]
    faces = (
        m.mesh_polyadr[mesh]
        + m.mesh_polymap[_ranges(m.mesh_polymapadr[first_vertex + vertices], counts)]
    )
    start, sides = m.mesh_polyvertadr[faces, None], m.mesh_polyvertnum[faces, None]
    listed = _ranges(start[:, 0], sides[:, 0])
    row = np.repeat(np.arange(len(faces)), sides[:, 0])
    hits = np.flatnonzero(m.mesh_polyvert[listed] == np.repeat(vertices, counts)[row])
    own, (found, first) = start[:, 0].copy(), np.unique(row[hits], return_index=True)
    own[found] = listed[hits[first]]  # a face of a real mesh may list a vertex twice
    quads = own[:, None] - start + np.arange(4)

    def corners(rows: Any, quads: np.ndarray) -> Any:
        return m.mesh_polyvert[start[rows] + quads % sides[rows]]

    def area(rows: np.ndarray, quads: np.ndarray) -> Any:
        a, b, c, d = m.mesh_vert[first_vertex + corners(rows, quads).T].astype(float)
        return np.sqrt(np.sum(np.cross(a - c, b - d) ** 2, 1))

    def widen(rows: np.ndarray, corner: int) -> Any:
        """Move one corner on, in those of the rows where that gains area. Gives those rows."""
        gains = area(rows, quads[rows] + (np.arange(4) == corner)) > area(rows, quads[rows])
        quads[rows[gains], corner] += 1
        return rows[gains]

    # A face of many sides rests on the quadrilateral that MuJoCo's greedy search finds.
    growing = np.flatnonzero(sides > 4)
    while len(growing := widen(growing, 3)):
        for corner in (2, 1):
            rows = growing
            while len(rows):
                rows = widen(rows, corner)
    others = np.where(np.arange(1, 4) < sides, corners(slice(None), quads[:, 1:]), -1)
    return counts, m.mesh_polynormal[faces], others


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """All of `range(start, start + count)`, one after the other."""
    found: np.ndarray = np.repeat(starts - np.cumsum(counts) + counts, counts)
    found += np.arange(len(found))
    return found


def _row(table: np.ndarray, index: Array, width: int = 3) -> Array:
    return jax.lax.dynamic_slice(table, [width * index], [width], allow_negative_indices=False)


def vertex(s: Structure, number: Array) -> Array:
    """(3,), in the frame of its geom."""
    return _row(s.hulls["vert"], number).astype(float)


def _span(addresses: np.ndarray, number: Array) -> tuple[Array, Array]:
    return take(addresses, number), take(addresses, number + 1)


def fold_neighbours(s: Structure, number: Array, visit: Callable[[T, Array], T], start: T) -> T:
    """Apply `visit(total, edge)` to the vector (3,) along each edge that leaves a vertex."""

    def step(place: Array, total: T) -> T:
        return visit(total, vertex(s, take(s.hulls["edge"], place)) - vertex(s, number))

    total: T = jax.lax.fori_loop(*_span(s.hulls["edgeadr"], number), step, start)
    return total


def furthest(s: Structure, geom: Array, direction: Array) -> Array:
    """The number of a geom's vertex that lies furthest along `direction`, by climbing its edges."""
    hull, size = take(s.hulls["of_geom"], geom), jnp.abs(direction)
    heading = jnp.where(size > 0.4 * size.max(), jnp.where(direction > 0, 2, 0), 1)
    first = take(s.hulls["start"], 27 * hull + dot(heading, np.array([9, 3, 1])).astype(jnp.int32))

    def climb(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def look(place: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            other = take(s.hulls["edge"], place)
            height = dot(vertex(s, other), direction)
            higher = height > best[1]
            return jnp.where(higher, other, best[0]), jnp.where(higher, height, best[1])

        number, height = jax.lax.fori_loop(*_span(s.hulls["edgeadr"], carry[0]), look, carry[:2])
        return number, height, number != carry[0]

    start = (first, dot(vertex(s, first), direction), hull >= 0)
    return jax.lax.while_loop(lambda carry: carry[2], climb, start)[0]


def resting_vertices(s: Structure, geom: Array, down: Array) -> Array:
    """(4,): the lowest vertex, then others of the lowest face that meets there, or -1."""
    lowest = furthest(s, geom, down)

    def look(face: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        slope = dot(_row(s.hulls["normal"], face).astype(float), down)
        return jnp.where(slope > best[1], face, best[0]), jnp.maximum(slope, best[1])

    first, end = _span(s.hulls["faceadr"], lowest)
    face = jax.lax.fori_loop(first, end, look, (first, jnp.full((), -2.0, float)))[0]
    return jnp.append(lowest, jnp.where(first < end, _row(s.hulls["corner"], face), -1))
