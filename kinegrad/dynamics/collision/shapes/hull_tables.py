"""The vertices, edges and faces of convex shapes, as flat tables that are built at load.

All shapes share one numbering of vertices and one of faces, in which the primitives come first, at
unit size. A *corner* is one vertex of one face. Like a half-edge, it also names the edge to the
next corner, anticlockwise as seen from outside. The tables, with their rows flattened, are:

    vert, normal         the position of each vertex, and the normal of each face
    edge, edgeadr        the neighbours of each vertex, and where each vertex's list starts
    face, faceadr        the faces that meet at each vertex, likewise
    outline, outlineadr  the vertex of each corner, and the first corner of each face
    vertadr              the first vertex of each hull
    of_geom              the hull of each geom, or -1
    box                  (ngeom, 6): the centre and half sizes of a hull's or a height field's box

The tables that take long to derive from these are left until a kernel is traced.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kinegrad.dynamics.model.enums import GeomType

Tables = dict[str, np.ndarray]

# Faces 0 to 5 are those of a box: -x, +x, -y and so on. Then come a cylinder's two caps.
CAPS, SEGMENT, POINT = 6, 8, 9
_CAP_CORNERS = 16  # corners of a cap, as in MuJoCo
SQUARE = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
ORIGIN = 6 * len(SQUARE) + 2 * _CAP_CORNERS + 2  # the vertex of the face `POINT`
_FLOATS = ("vert", "normal", "box")
# The tables that hold indices, each with the table that it points into.
_INDEXES = {"edge": "vert", "outline": "vert", "face": "normal"}
# The tables of addresses, each with the counts whose running sum it is.
_ADDRESSES = {"edgeadr": "degree", "faceadr": "facenum", "outlineadr": "sides"}


def primitives() -> Tables:
    """The tables of the unit box, a cylinder's caps, a segment and a point."""
    angles = np.arange(_CAP_CORNERS) * 2 / _CAP_CORNERS
    rim = np.column_stack([np.cos(np.pi * angles), np.sin(np.pi * angles)])
    faces = [
        np.roll(np.insert(outline[::sign], 0, sign, 1), axis, 1)
        for axis, outline in ((0, SQUARE), (1, SQUARE), (2, SQUARE), (2, rim))
        for sign in (-1, 1)
    ]
    normals = [*(face.mean(0).round() for face in faces), np.zeros(3), np.zeros(3)]
    faces += [np.array([[0, 0, 1], [0, 0, -1]]), np.zeros((1, 3))]
    vertices = np.concatenate(faces)
    return {
        "vert": vertices,
        "normal": np.array(normals),
        "sides": np.array([len(face) for face in faces]),
        "outline": np.arange(len(vertices)),
        **dict.fromkeys(("degree", "facenum"), np.zeros(len(vertices))),
    }


def hull_tables(m: Any, geoms: np.ndarray) -> Tables:
    """The tables for the meshes among the `geoms` of an MjModel, from MuJoCo's own hulls."""
    geoms = geoms[m.geom_type[geoms] == GeomType.MESH]
    meshes = np.unique(m.geom_dataid[geoms])
    hulls = ((geoms[m.geom_dataid[geoms] == mesh], _of_mesh(m, mesh)) for mesh in meshes)
    tables = _concatenated(m.ngeom, hulls)
    for geom in np.flatnonzero(m.geom_type == GeomType.HFIELD):
        x, y, top, base = m.hfield_size[asset := m.geom_dataid[geom]]
        count = m.hfield_nrow[asset] * m.hfield_ncol[asset]
        top *= m.hfield_data[m.hfield_adr[asset] :][:count].max()
        tables["box"][geom] = 0, 0, (top - base) / 2, *np.array([x, y, (top + base) / 2]) * 1.00001
    return tables


def point_cloud_tables(ngeom: int, points: Mapping[int, np.ndarray]) -> Tables:
    """Tables for the hulls of each geom's points (n, 3). They lack the faces that contacts need."""
    return _concatenated(ngeom, ((np.array([geom]), _convex_hull(x)) for geom, x in points.items()))


def _convex_hull(points: np.ndarray) -> Tables:
    from scipy.spatial import ConvexHull, QhullError

    try:
        triangles = ConvexHull(points).simplices
    except QhullError:  # a flat mesh
        triangles = ConvexHull(points, qhull_options="QJ").simplices
    hull_vertices, numbers = np.unique(triangles, return_inverse=True)
    ends = numbers.reshape(-1, 3)[:, [0, 1, 1, 0, 1, 2, 2, 1, 2, 0, 0, 2]].reshape(-1, 2)
    start, end = np.unique(ends, axis=0).T
    return {"vert": points[hull_vertices], "degree": np.bincount(start), "edge": end}


def _concatenated(ngeom: int, hulls: Iterable[tuple[np.ndarray, Tables]]) -> Tables:
    """Join the primitives and these hulls, each given with the geoms that use it."""
    names = ("vert", "normal", *_INDEXES, *_ADDRESSES.values())
    parts = {name: [np.ravel(primitives().get(name, []))] for name in names}
    hull_of_geom, box = np.full(ngeom, -1), np.zeros((ngeom, 6))
    for k, (geoms, hull) in enumerate(hulls):
        offsets = {name: sum(map(len, parts[name])) // 3 for name in ("vert", "normal")}
        for name, values in hull.items():
            if name in _INDEXES:
                values = np.where(values < 0, -1, values + offsets[_INDEXES[name]])
            parts[name].append(np.ravel(values))
        low, high = hull["vert"].min(0).astype(float), hull["vert"].max(0).astype(float)
        centre_and_half = [*(high + low) / 2, *(high - low) / 2 + 1e-6 * (high - low).max()]
        hull_of_geom[geoms], box[geoms] = k, centre_and_half

    flat = {name: np.concatenate(values) for name, values in parts.items()}
    flat["vertadr"] = np.cumsum([len(vertices) // 3 for vertices in parts["vert"]])
    flat |= {name: np.cumsum([0, *flat.pop(counts)]) for name, counts in _ADDRESSES.items()}
    flat |= {"of_geom": hull_of_geom, "box": box}
    return {name: x.astype(np.float32 if name in _FLOATS else np.int32) for name, x in flat.items()}


def _of_mesh(m: Any, mesh: int) -> Tables:
    graph = m.mesh_graph[m.mesh_graphadr[mesh] :]
    vertex_count, triangles = graph[:2]
    hull_vertices, edges = (
        graph[2 + vertex_count : 2 + 2 * vertex_count],
        graph[2 + 2 * vertex_count :][: vertex_count + 3 * triangles],
    )
    number = np.full(m.mesh_vertnum[mesh], -1)
    number[hull_vertices] = np.arange(vertex_count)
    addresses = m.mesh_vertadr[mesh] + hull_vertices
    facenum = m.mesh_polymapnum[addresses]
    polygons = m.mesh_polyadr[mesh] + np.arange(m.mesh_polynum[mesh])
    return {
        "vert": m.mesh_vert[m.mesh_vertadr[mesh] + hull_vertices],
        "degree": np.diff(np.flatnonzero(edges < 0), prepend=-1) - 1,
        "edge": edges[edges >= 0],
        "facenum": facenum,
        "face": m.mesh_polymap[concatenated_ranges(m.mesh_polymapadr[addresses], facenum)],
        "normal": m.mesh_polynormal[polygons],
        "sides": m.mesh_polyvertnum[polygons],
        "outline": number[
            m.mesh_polyvert[
                concatenated_ranges(m.mesh_polyvertadr[polygons], m.mesh_polyvertnum[polygons])
            ]
        ],
    }


def resting_vertices(tables: Mapping[str, np.ndarray]) -> np.ndarray:
    """For each entry of `face`, three more of that face's vertices to rest on, or -1. Flattened."""
    faces, outline = tables["face"], tables["outline"]
    own_vertex = np.repeat(np.arange(len(tables["faceadr"]) - 1), np.diff(tables["faceadr"]))
    start, sides = tables["outlineadr"][faces], np.diff(tables["outlineadr"])[faces]
    all_corners, row = concatenated_ranges(start, sides), np.repeat(np.arange(len(faces)), sides)
    hits = np.flatnonzero(outline[all_corners] == own_vertex[row])
    own_corner, (matched, first) = start.copy(), np.unique(row[hits], return_index=True)
    own_corner[matched] = all_corners[hits[first]]  # a face of a real mesh may list a vertex twice
    quads = own_corner - start + np.arange(4)[:, None]
    points = tables["vert"].reshape(-1, 3)[outline].T.astype(float)

    def area(rows: np.ndarray, quads: np.ndarray) -> Any:
        corners = points.take(start[rows] + quads % sides[rows], 1)
        (x, y, z), (u, v, w) = (corners[:, k] - corners[:, k + 2] for k in range(2))
        return np.sqrt((y * w - z * v) ** 2 + (z * u - x * w) ** 2 + (x * v - y * u) ** 2)

    # A face of many sides rests on the quadrilateral that MuJoCo's greedy search finds. While the
    # area grows, that advances the last corner once, and then the two before it as far as they will
    # go.
    rows = np.flatnonzero(sides > 4)
    moving, best = np.full(len(rows), 3), area(rows, quads[:, rows])
    while len(rows):
        widened = area(rows, quads[:, rows] + (np.arange(4)[:, None] == moving))
        grows = widened > best
        quads[moving[grows], rows[grows]] += 1
        goes_on, moving = grows | (moving < 3), np.where(grows == (moving < 3), moving, moving - 1)
        moving[moving == 0] = 3
        rows, moving, best = rows[goes_on], moving[goes_on], np.maximum(best, widened)[goes_on]
    others = np.where(np.arange(1, 4)[:, None] < sides, outline[start + quads[1:] % sides], -1)
    return others.T.astype(np.int32).ravel()


def largest_planes(tables: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """(hulls, count, 4): normals and offsets of planes just outside each hull's largest faces."""
    vertices, normals = (tables[name].reshape(-1, 3).astype(float) for name in ("vert", "normal"))
    address, points = tables["outlineadr"], vertices[tables["outline"]]
    following = np.arange(len(points)) + 1
    following[address[1:] - 1] = address[:-1]
    areas = np.sum(np.add.reduceat(np.cross(points, points[following]), address[:-1]) * normals, 1)
    planes = []
    for first, end in zip(tables["vertadr"][:-1], tables["vertadr"][1:], strict=True):
        faces = np.unique(tables["face"][tables["faceadr"][first] : tables["faceadr"][end]])
        chosen = normals[np.resize(faces[np.argsort(-areas[faces])], count)] * (1 - 1e-6)
        heights = chosen @ vertices[first:end].T
        planes.append(np.column_stack([chosen, heights.max(1) + 1e-6 * np.abs(heights).max()]))
    return np.array(planes, np.float32)


class Outlines(NamedTuple):
    """The corners of all faces."""

    vertex: np.ndarray  # of each corner
    owner: np.ndarray  # the face of each corner
    address: np.ndarray  # the first corner of each face


def convex_outlines(tables: Mapping[str, np.ndarray]) -> Outlines:
    """The faces without their reflex corners.

    MuJoCo merges the triangles of a hull that are nearly coplanar, which can leave a face concave.
    """
    vertices, normals = (tables[name].reshape(-1, 3).astype(float) for name in ("vert", "normal"))
    sides = np.diff(tables["outlineadr"])
    owner = np.repeat(np.arange(len(sides)), sides)
    kept = np.ones(len(owner), bool)
    suspects = np.flatnonzero(sides[owner] > 3)
    while len(suspects):
        _, first, counts = np.unique(owner[suspects], return_index=True, return_counts=True)
        following, points = np.arange(len(suspects)) + 1, vertices[tables["outline"][suspects]]
        following[first + counts - 1] = first
        edges = points[following] - points
        turns = np.sum(np.cross(edges, edges[following]) * normals[owner[suspects]], 1)
        lengths, reflex = np.linalg.norm(edges, axis=1), np.zeros(len(suspects), bool)
        reflex[following] = turns < -1e-5 * lengths * lengths[following]
        removed = np.add.reduceat(reflex, first, dtype=int)
        shrinks = np.repeat((removed > 0) & (counts - removed >= 3), counts)
        kept[suspects[shrinks & reflex]] = False
        suspects = suspects[shrinks & ~reflex]
    address = np.cumsum([0, *np.bincount(owner[kept], minlength=len(sides))])
    return Outlines(*(x.astype(np.int32) for x in (tables["outline"][kept], owner[kept], address)))


def concatenated_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """All of `range(start, start + count)`, one after the other."""
    indices: np.ndarray = np.repeat(starts - np.cumsum(counts) + counts, counts)
    indices += np.arange(len(indices))
    return indices
