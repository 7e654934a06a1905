"""Where a ray first meets a visible geom, as MuJoCo's `mj_ray` finds it for a rangefinder.

A ray that starts inside a geom meets its surface on the way out. Meshes are met as they are, and
not as their hulls. Each function takes a start and a unit direction in the geom's frame.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.collision.narrow_phase import place_geom
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import cat, pick, take
from kinegrad.numerics.linalg import dot, matvec
from kinegrad.numerics.rotations import cross, normalised

_FAR, _TINY = 1e30, 1e-15
_XY, _Z = np.array([1.0, 1, 0]), np.array([0.0, 0, 1])
_CHUNK = 32  # triangles that share a bounding sphere


class Hit(NamedTuple):
    distance: Array  # `_FAR` for a miss
    normal: Array  # outwards, of any length


def _nearer(a: Hit, b: Hit) -> Hit:
    return pick(b.distance < a.distance, b, a)


def _if(counts: Any, distance: Array, normal: Any) -> Hit:
    return Hit(jnp.where(counts & (distance >= 0), distance, _FAR), jnp.asarray(normal, float))


def _quadric(start: Array, ray: Array, scale: Array, counts: Callable[[Array], Any]) -> Hit:
    """The surface |scale * x| = 1, where it `counts`."""
    p, d = start * scale, ray * scale
    discriminant = dot(p, d) ** 2 - dot(d, d) * (dot(p, p) - 1)
    meets = (discriminant > 0) & (dot(d, d) > _TINY)
    root, inverse = (
        jnp.sqrt(jnp.where(meets, discriminant, 1.0)),
        1 / jnp.where(meets, dot(d, d), 1.0),
    )
    distances = ((sign * root - dot(p, d)) * inverse for sign in (-1, 1))
    return _nearer(
        *(_if(meets & counts(start + t * ray), t, (p + t * d) * scale) for t in distances)
    )


def _flat(
    start: Array, ray: Array, normal: Any, height: Any, counts: Callable[[Array], Any]
) -> Hit:
    """The plane normal . x = height, where it `counts`."""
    rate = dot(normal, ray)
    distance = (height - dot(normal, start)) / jnp.where(jnp.abs(rate) > _TINY, rate, 1.0)
    return _if((jnp.abs(rate) > _TINY) & counts(start + distance * ray), distance, normal)


def _plane(size: Array, start: Array, ray: Array) -> Hit:
    def counts(x: Array) -> Array:
        return (ray[2] < 0) & jnp.all((size[:2] <= 0) | (jnp.abs(x[:2]) <= size[:2]))

    return _flat(start, ray, _Z, 0.0, counts)


def _ellipsoid(size: Array, start: Array, ray: Array) -> Hit:
    return _quadric(start, ray, 1 / size, lambda _: True)


def _tube(size: Array, start: Array, ray: Array, end: Callable[[int], Hit]) -> Hit:
    side = _quadric(start, ray, _XY / size[0], lambda x: jnp.abs(x[2]) <= size[1])
    return _nearer(side, _nearer(end(1), end(-1)))


def _capsule(size: Array, start: Array, ray: Array) -> Hit:
    def end(sign: int) -> Hit:
        scale = jnp.ones(3) / size[0]
        return _quadric(start - sign * size[1] * _Z, ray, scale, lambda x: sign * x[2] >= 0)

    return _tube(size, start, ray, end)


def _cylinder(size: Array, start: Array, ray: Array) -> Hit:
    def end(sign: int) -> Hit:
        return _flat(start, ray, sign * _Z, size[1], lambda x: dot(x[:2], x[:2]) <= size[0] ** 2)

    return _tube(size, start, ray, end)


def _box(size: Array, start: Array, ray: Array) -> Hit:
    def face(n: np.ndarray) -> Hit:
        return _flat(
            start, ray, n, np.abs(n) @ size, lambda x: jnp.all((jnp.abs(x) <= size) | (n != 0))
        )

    return functools.reduce(_nearer, map(face, np.vstack([np.eye(3), -np.eye(3)])))


def _triangle(corners: Array, start: Array, ray: Array) -> Hit:
    """The ray's line must pass all three edges on one side. Rounding lets none slip between two."""
    a, b, c = arms = corners - start
    sides = jnp.stack([dot(cross(*edge), ray) for edge in ((a, b), (b, c), (c, a))])
    slack = np.finfo(ray.dtype).eps * jnp.sum(arms * arms)
    inside = jnp.all(sides >= -slack) | jnp.all(sides <= slack)
    normal = normalised(cross(corners[1] - corners[0], corners[2] - corners[0]))
    return _flat(start, ray, normal, dot(normal, corners[0]), lambda _: inside)


def _triangles(corners: np.ndarray, _: Array, start: Array, ray: Array) -> Hit:
    """The search is not differentiated. It skips each chunk whose bounding sphere is missed."""
    corners = corners[np.minimum(np.arange(-(-len(corners) // _CHUNK) * _CHUNK), len(corners) - 1)]
    chunks = corners.reshape(-1, 3 * _CHUNK, 3)
    centres = (chunks.min(1) + chunks.max(1)) / 2
    spheres = np.c_[centres, 1.001 * np.sum((chunks - centres[:, None]) ** 2, 2).max(1)]
    table, fixed = jnp.asarray(corners, float), jax.lax.stop_gradient((start, ray))

    def test(k: Array, best: Any) -> Any:
        distance = _triangle(take(table, k), *fixed).distance
        return pick(distance < best[0], (distance, k), best)

    def test_chunk(k: Array, best: Any) -> Any:
        sphere = take(jnp.asarray(spheres, float), k)
        miss = cross(sphere[:3] - fixed[0], fixed[1])
        size = jnp.where(dot(miss, miss) <= sphere[3], _CHUNK, 0).astype(jnp.int32)
        return loops.for_range(k * _CHUNK, k * _CHUNK + size, test, best)

    _, nearest = loops.for_range(
        0, len(spheres), test_chunk, (jnp.asarray(_FAR, float), jnp.int32(0))
    )
    return _triangle(take(table, nearest), start, ray)


def _terrain(s: Structure, k: int) -> np.ndarray:
    """(n, 3, 3): the triangles of a height field's top, its walls, and both faces of its base."""
    (x, y, top, base), shape = s.hfield_size[k], (s.hfield_nrow[k], s.hfield_ncol[k])
    heights = top * s.hfield_data[s.hfield_adr[k] :][: shape[0] * shape[1]].astype(float)
    grid = np.meshgrid(np.linspace(-x, x, shape[1]), np.linspace(-y, y, shape[0]))
    surface = np.stack([*grid, heights.reshape(shape)], -1)
    rim = np.concatenate([surface[0], surface[1:, -1], surface[-1, -2::-1], surface[-2::-1, 0]])
    bottom = surface[:: shape[0] - 1, :: shape[1] - 1][::-1]
    triangles, walls = [], np.stack([rim * _XY - base * _Z, rim])
    for sheet in (surface, walls, bottom * _XY - base * _Z, bottom[::-1] * _XY):
        a, b, c, d = sheet[:-1, :-1], sheet[:-1, 1:], sheet[1:, 1:], sheet[1:, :-1]
        triangles.append(np.stack([a, b, c, a, c, d], 2).reshape(-1, 3, 3))
    return np.concatenate(triangles)


_Shape = Callable[[Array, Array, Array], Hit]
_PRIMITIVES: dict[int, _Shape] = {
    GeomType.PLANE: _plane,
    GeomType.SPHERE: lambda size, *ray: _ellipsoid(size[0] * jnp.ones(3), *ray),
    GeomType.CAPSULE: _capsule,
    GeomType.ELLIPSOID: _ellipsoid,
    GeomType.CYLINDER: _cylinder,
    GeomType.BOX: _box,
}


def _shape(s: Structure, kind: int, asset: int) -> _Shape:
    if kind == GeomType.HFIELD:
        return functools.partial(_triangles, _terrain(s, asset))
    if kind != GeomType.MESH:
        return _PRIMITIVES[kind]
    faces = s.mesh_face[s.mesh_faceadr[asset] :][: s.mesh_facenum[asset]]
    return functools.partial(_triangles, s.mesh_vert[s.mesh_vertadr[asset] + faces].astype(float))


def cast(model: Model, kin: Kinematics, start: Array, ray: Array, body: int) -> Hit:
    """In the world's frame, and through the geoms of `body`. A miss has the distance -1."""
    s, best = model.structure, Hit(jnp.asarray(_FAR, float), jnp.zeros(3))
    seen = np.flatnonzero(s.geom_visible & (s.geom_bodyid != body))
    has_asset = np.isin(s.geom_type[seen], (GeomType.MESH, GeomType.HFIELD))
    shapes = np.c_[s.geom_type[seen], np.where(has_asset, s.geom_dataid[seen], -1)]
    for shape in np.unique(shapes, axis=0):
        meet = _shape(s, *shape)

        def visit(best: Hit, geom: Array, meet: _Shape = meet) -> tuple[Hit, None]:
            pos, rot, size, _ = place_geom(model, kin, geom)
            distance, normal = meet(size, matvec(rot.T, start - pos), matvec(rot.T, ray))
            return _nearer(best, Hit(distance, matvec(rot, normal))), None

        best = jax.lax.scan(visit, best, seen[(shapes == shape).all(1)].astype(np.int32))[0]
    miss = Hit(-jnp.ones(()), jnp.zeros(3))
    return pick(best.distance < _FAR, best._replace(normal=normalised(best.normal)), miss)


def rangefinder(model: Model, kin: Kinematics, start: Array, ray: Array, sensor: int) -> Array:
    """The fields that the sensor asks for, of mjtRayDataField."""
    s = model.structure
    distance, normal = cast(model, kin, start, ray, s.site_bodyid[s.sensor_objid[sensor]])
    direction, point = (jnp.where(distance >= 0, x, 0.0) for x in (ray, start + distance * ray))
    fields = distance[None], direction, start, point, normal, distance[None]
    return cat(*(x for k, x in enumerate(fields) if s.sensor_intprm[sensor, 0] >> k & 1))
