"""Broad phase: a hierarchy of bounding boxes, which lists the geom pairs that may touch.

Each geom gets an axis-aligned bounding box (AABB) in the world. A pair must pass three tests: its
block's, of one AABB against the AABB of many (`pair_blocks`), that of its own two AABBs, and a
separating-axis test on the six face normals of its oriented boxes (Ericson 2005, section 4.4).
A plane is tested as a half-space.

All SIMD lanes test the same pair at once, but each writes a work list of its own. XLA tests all
pairs at once, and skips the test of blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.compiler.api import unread
from kinegrad.dynamics.collision.contact_parameters import margin_bound
from kinegrad.dynamics.collision.narrow_phase import place_geom
from kinegrad.dynamics.collision.pair_blocks import GeomGroups, PairBlocks, geom_groups, pair_blocks
from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.smooth.kinematics import Kinematics
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import halves, put, rows, take
from kinegrad.numerics.linalg import dot, matmul, matvec

_SLACK = 1e-3  # of a geom's size: added to its bounds, so that rounding never rules out a contact
_MANY_STILL = 8  # geoms that never move, from which a loop of their own is worth its code
_EMPTY_AABB = np.array([[np.inf], [-np.inf]], np.float32)
# Which entry of `geom_size` gives each half size of a shape's rounded box, and then its radius.
_ROUNDED_BOXES = {
    GeomType.SPHERE: (None, None, None, 0),
    GeomType.CAPSULE: (None, None, 1, 0),
    GeomType.ELLIPSOID: (0, 1, 2, None),
    GeomType.CYLINDER: (0, 0, 1, None),
    GeomType.BOX: (0, 1, 2, None),
}
_FROM_SIZE = np.array(
    [
        [[k == entry for k in range(3)] for entry in _ROUNDED_BOXES.get(kind, (None,) * 4)]
        for kind in map(GeomType, range(GeomType.MESH + 1))
    ],
    np.float32,
)


class Bounds(NamedTuple):
    """The bounding volumes of the geoms, margins included, in the rows of `groups`."""

    groups: GeomGroups
    rot: Array  # (n, 3, 3): world from geom
    half_sizes: Array  # (n, 3): of an oriented box, in the geom's axes
    radius: Array  # (n,): by which that box is rounded
    aabbs: Array  # (n, 2, 3): the lowest and the highest corner
    group_aabbs: Array  # around each geom that moves and the earlier ones of its group


class WorkLists(NamedTuple):
    """Lists of the numbers of pairs, in one array. List k is `pairs[starts[k] : ends[k]]`."""

    pairs: Array
    starts: np.ndarray
    ends: Array


class _BodyBox(NamedTuple):
    """A geom's rounded box in its body's frame. It does not depend on the state."""

    half_sizes: Array
    radius: Array
    centre: Array


def _in_body(model: Model, geom: Array) -> _BodyBox:
    s = model.structure
    rounded = matvec(take(_FROM_SIZE, take(s.geom_type, geom)), take(model.geom_size, geom))
    hull_centre, hull_half = halves(take(s.hulls["box"], geom))
    half_sizes = rounded[:3] + hull_half
    radius = rounded[3] + _SLACK * (half_sizes.sum() + rounded[3]) + margin_bound(model, geom)
    centre = take(model.geom_pos, geom) + matvec(take(model.geom_rot, geom), hull_centre)
    return _BodyBox(half_sizes, radius, centre)


def _in_world(
    model: Model, body_pos: Array, body_rot: Array, geom: Array, box: _BodyBox
) -> tuple[Array, Array]:
    """A geom's orientation and its AABB."""
    s = model.structure
    pins = s.pins.get("geom_quat", np.full((s.ngeom, 3, 3), np.nan))
    rot = lax.cond(
        take((pins == np.eye(3)).all((1, 2)), geom),
        lambda: body_rot,
        lambda: matmul(body_rot, take(model.geom_rot, geom)),
    )
    centre = body_pos + matvec(body_rot, box.centre)
    extent = matvec(jnp.abs(rot), box.half_sizes) + box.radius
    return rot, jnp.stack([centre - extent, centre + extent])


def bounds(model: Model, kin: Kinematics) -> Bounds:
    s, groups = model.structure, geom_groups(model.structure)
    geoms, bodies = groups.geoms, s.geom_bodyid[groups.geoms].astype(np.int32)
    boxes = loops.map_rows(functools.partial(_in_body, model), geoms)
    poses = kin.origin + kin.pos, kin.rot
    if loops.is_parallel():
        place = functools.partial(_in_world, model)
        rot, aabbs = loops.map_rows(place, *(rows(x, bodies) for x in poses), geoms, boxes)
        return Bounds(groups, rot, boxes.half_sizes, boxes.radius, aabbs, aabbs)

    def place_rows(placed: Any, numbers: np.ndarray, poses: Any, pose_rows: np.ndarray) -> Any:
        def place(carry: Any, x: Any) -> Any:
            (placed, before), (row, geom, pose_row, starts_group) = carry, x
            body_pos, body_rot = (take(x, pose_row) for x in poses)
            box = _BodyBox(*(take(x, row) for x in boxes))
            rot, aabb = _in_world(model, body_pos, body_rot, geom, box)
            # A geom whose pose is NaN is never outside, so it cannot hide the rest of its group.
            before = jnp.where(starts_group, _EMPTY_AABB, before)
            is_outside = jnp.stack([aabb[0] < before[0], aabb[1] > before[1]])
            merged = jnp.where(is_outside, aabb, before)
            return ((put(placed[0], row, rot), put(placed[1], row, aabb)), merged), merged

        tables = numbers, geoms[numbers], pose_rows, groups.starts_group[numbers]
        (placed, _), group_aabbs = lax.scan(place, (placed, jnp.zeros((2, 3))), tables)
        return *placed, group_aabbs

    placed = unread(tuple(jnp.zeros((len(geoms), k, 3)) for k in (3, 2)))
    numbers = np.arange(len(geoms), dtype=np.int32)
    if groups.still >= _MANY_STILL:  # this reads no moving body, so a rollout does it once
        numbers, still = np.split(numbers, [-groups.still])
        used, pose_rows = np.unique(bodies[still], return_inverse=True)
        still_poses = [rows(x, used) for x in poses]
        placed = place_rows(placed, still, still_poses, pose_rows.astype(np.int32))[:2]
    rot, aabbs, group_aabbs = place_rows(placed, numbers, poses, bodies[numbers])
    return Bounds(groups, rot, boxes.half_sizes, boxes.radius, aabbs, group_aabbs)


class _PairTests(NamedTuple):
    """`meets_aabb(row, aabb)` and then `confirm(row, row)`, for geoms in rows of `GeomGroups`."""

    meets_aabb: Callable[[Array, Array], Array]
    confirm: Callable[[Array, Array], Array] | None


def _plane_tests(model: Model, kin: Kinematics, groups: GeomGroups) -> _PairTests:
    def meets_aabb(row: Array, aabb: Array) -> Array:
        plane = place_geom(model, kin, take(groups.planes, row - len(groups.geoms)))
        normal = plane.axis
        lowest = dot(jnp.maximum(normal, 0), aabb[0]) + dot(jnp.minimum(normal, 0), aabb[1])
        return lowest < dot(normal, plane.pos) + margin_bound(model, plane.geom)

    return _PairTests(meets_aabb, None)


def _box_tests(volumes: Bounds) -> _PairTests:
    def meets_aabb(row: Array, aabb: Array) -> Array:
        own = take(volumes.aabbs, row)
        return jnp.all((own[0] < aabb[1]) & (aabb[0] < own[1]))

    def oriented_box(row: Array) -> tuple[Array, ...]:
        centre, rot = take(volumes.aabbs, row).sum(0) / 2, take(volumes.rot, row)
        return centre, rot.T, take(volumes.half_sizes, row), take(volumes.radius, row)

    def boxes_overlap(row_a: Array, row_b: Array) -> Array:
        centre_a, axes_a, half_a, radius_a = oriented_box(row_a)
        centre_b, axes_b, half_b, radius_b = oriented_box(row_b)
        cosines, offset = jnp.abs(matmul(axes_a, axes_b.T)), centre_b - centre_a
        gaps_a = jnp.abs(matvec(axes_a, offset)) - half_a - matvec(cosines, half_b)
        gaps_b = jnp.abs(matvec(axes_b, offset)) - half_b - matvec(cosines.T, half_a)
        return jnp.all(jnp.stack([gaps_a, gaps_b]) < radius_a + radius_b)

    return _PairTests(meets_aabb, boxes_overlap)


def near_pairs(
    model: Model, kin: Kinematics, volumes: Bounds, pairs: np.ndarray, list_of_pair: np.ndarray
) -> WorkLists:
    """Those of `pairs` that may touch. Either all of them have a plane, or none has.

    list_of_pair: for each of the model's pairs, a label. Those of one label share a list, except on
        XLA, where the lists are joined into one.
    """
    blocks = pair_blocks(model.structure, volumes.groups, pairs)
    on_plane = blocks.owners[0] >= len(volumes.groups.geoms)
    tests = _plane_tests(model, kin, volumes.groups) if on_plane else _box_tests(volumes)
    lists = np.unique(list_of_pair[blocks.pairs], return_inverse=True)[1].astype(np.int32)
    return (_test_all if loops.is_parallel() else _traverse)(volumes, tests, blocks, lists)


def _traverse(
    volumes: Bounds, tests: _PairTests, blocks: PairBlocks, lists: np.ndarray
) -> WorkLists:
    def visit_block(found: Any, block: Any) -> tuple[Any, None]:
        owner, first_partner, start, length = block

        def visit_pair(offset: Array, found: Any) -> Any:
            k = start + offset  # counting from zero keeps this the same in all SIMD lanes
            partner = take(blocks.partners, k)

            def push() -> Any:
                (listed, ends), own_list = found, take(lists, k)
                end = take(ends, own_list)
                return put(listed, end, take(blocks.pairs, k)), put(ends, own_list, end + 1)

            def confirm() -> Any:
                if tests.confirm is None:
                    return push()
                return lax.cond(tests.confirm(owner, partner), push, lambda: found)

            near = tests.meets_aabb(owner, take(volumes.aabbs, partner))
            return lax.cond(near, confirm, lambda: found)

        return lax.cond(
            tests.meets_aabb(owner, take(volumes.group_aabbs, first_partner)),
            lambda: lax.fori_loop(np.int32(0), length, visit_pair, found),
            lambda: found,
        ), None

    starts = np.cumsum([0, *np.bincount(lists)[:-1]], dtype=np.int32)
    tables = blocks.owners[blocks.starts], blocks.partners[blocks.starts], *blocks[3:]
    (listed, ends), _ = lax.scan(visit_block, (unread(blocks.pairs), jnp.asarray(starts)), tables)
    return WorkLists(listed, starts, ends)


def _test_all(
    volumes: Bounds, tests: _PairTests, blocks: PairBlocks, lists: np.ndarray
) -> WorkLists:
    order = np.argsort(lists, kind="stable")
    pairs, owners, partners = (jnp.asarray(x[order]) for x in blocks[:3])

    def may_touch(owner: Array, partner: Array) -> Array:
        near = tests.meets_aabb(owner, take(volumes.aabbs, partner))
        return near & tests.confirm(owner, partner) if tests.confirm else near

    keep = jax.vmap(may_touch)(owners, partners)
    listed, count = loops.append(jnp.zeros_like(pairs), jnp.int32(0), pairs, keep)
    return WorkLists(listed, np.zeros(1, np.int32), count[None])
