"""For each cell of directions, the few vertices of a hull that can be its support vertex there.

Directions are sorted into the cells of a cube map. Face `2 * axis + (w > 0)` of the cube holds
those whose largest component `w` is along that axis, and the next two components, divided by `|w|`,
are the coordinates (u, v) on it.

A cell leaves a vertex out only if some other vertex is higher along all of its directions, so its
list always holds the support vertex. The lists come from quartering the cube's faces again and
again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.collision.shapes.hull_tables import concatenated_ranges

BATCH = 4  # entries that are read at once, so a list may be read beyond its end
_QUARTERS = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]], np.float32)
# Directions near the normal of a large face have long lists, unless the cells are small.
_CELLS_PER_VERTEX, _CHEAP_CELLS = 8, 6 * 32**2
_MARGIN = 1e-5  # rad: more than the rounding of a direction, or of the tests here


class CubeMaps(NamedTuple):
    """The maps of all hulls. A geom that is no hull has six empty cells."""

    first_cell: np.ndarray  # of each geom
    resolution: np.ndarray  # of each geom: the cells along an edge of the cube
    celladr: np.ndarray  # where each cell's list starts in `entries`
    entries: np.ndarray  # three times the number of a vertex, which is its place in `vert`


def _on_faces(vectors: np.ndarray) -> np.ndarray:
    """(3, 6 n): the (u, v, w) components of n vectors for each face, with w pointing outwards."""
    faces = [np.roll(vectors, -1 - k // 2, 1) * [1, 1, 2 * (k % 2) - 1] for k in range(6)]
    return np.ascontiguousarray(np.concatenate(faces).T)


def _cell_lists(
    vertices: np.ndarray, degree: np.ndarray, neighbours: np.ndarray, levels: int
) -> tuple[np.ndarray, np.ndarray]:
    """The length of each cell's list, and the vertices in those lists."""
    edges = vertices[neighbours] - np.repeat(vertices, degree, 0)
    edge_u, edge_v, edge_w = _on_faces(edges).astype(np.float32)
    spread = np.abs(edge_u) + np.abs(edge_v)
    edge_w -= _MARGIN * (spread + np.abs(edge_w))
    degree = np.tile(degree, 6)
    first_edge = np.cumsum(degree) - degree

    # Each item is a vertex on a face of the cube, and the centre of a cell in which it may be
    # highest.
    items, centres = np.arange(len(degree)), np.zeros((len(degree), 2), np.float32)
    for level in range(levels):
        half, counts = 0.5 ** (level + 1), degree[items]
        entries, starts = concatenated_ranges(first_edge[items], counts), np.cumsum(counts) - counts
        u, v, (at_u, at_v) = edge_u[entries], edge_v[entries], np.repeat(centres.T, counts, 1)
        least_rise = (u * at_u + v * at_v + edge_w[entries]) / half - spread[entries]
        beaten = [least_rise + a * u + b * v > 0 for a, b in _QUARTERS]
        quarter, kept = np.nonzero(~np.logical_or.reduceat(beaten, starts, 1))
        items, centres = items[kept], centres[kept] + half * _QUARTERS[quarter]

    # Neighbours alone leave a vertex in the cells beyond the tip of a thin normal cone. Those lose
    # to the vertex that is highest at the cell's centre.
    side, points = 2**levels, _on_faces(vertices)[:, items]
    column, row = ((centres.T + 1) * side / 2).astype(int)
    cells = (items // len(vertices) * side + column) * side + row
    heights = points[0] * centres[:, 0] + points[1] * centres[:, 1] + points[2]
    order = np.lexsort((-heights, cells))
    cells = cells[order]
    winners = order[np.searchsorted(cells, cells)]
    apart = np.abs(points[:, winners] - points[:, order])
    stays = heights[winners] - heights[order] <= apart[:2].sum(0) / side + _MARGIN * apart.sum(0)
    return np.bincount(cells[stays], minlength=6 * side**2), items[order[stays]] % len(vertices)


def cube_maps(tables: Mapping[str, np.ndarray]) -> CubeMaps:
    """From `hull_tables`. A hull gets at least as many cells as it has vertices."""
    vertices, edgeadr = tables["vert"].reshape(-1, 3).astype(float), tables["edgeadr"]
    lengths, entries, sides = [np.zeros(6, int)], [], [1]
    for first, end in zip(tables["vertadr"][:-1], tables["vertadr"][1:], strict=True):
        wanted = max(end - first, min(_CELLS_PER_VERTEX * (end - first), _CHEAP_CELLS))
        levels = int(np.ceil(np.log2(wanted / 6) / 2))
        neighbours = tables["edge"][edgeadr[first] : edgeadr[end]] - first
        degree = np.diff(edgeadr[first : end + 1])
        counts, numbers = _cell_lists(vertices[first:end], degree, neighbours, levels)
        numbers = np.pad(numbers, (0, BATCH - 1), mode="edge")  # a spare cell of the same hull
        lengths.append(np.append(counts, BATCH - 1))
        entries.append(3 * (first + numbers))
        sides.append(2**levels)
    first_cells, of_geom = np.cumsum([0, *map(len, lengths)]), tables["of_geom"] + 1
    arrays = (
        first_cells[of_geom],
        np.array(sides)[of_geom],
        np.cumsum(np.concatenate([[0], *lengths])),
    )
    return CubeMaps(*(x.astype(np.int32) for x in (*arrays, np.concatenate(entries))))
