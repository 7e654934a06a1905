"""Broad phase: a hierarchy of bounding boxes, which lists the geom pairs that may touch.

Each geom gets an axis-aligned bounding box (AABB) in the world. A pair must pass three tests: its
block's, of one AABB against the AABB of many (`pair_blocks`), that of its own two AABBs, and a
separating-axis test on the six face normals of its oriented boxes (Ericson 2005, section 4.4).
A geom's orientation is computed only for the last. A plane is tested as a half-space.

All SIMD lanes test the same pair at once, but each writes a work list of its own. XLA tests all
pairs at once, and skips the test of blocks.
"""

from __future__ import annotations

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
from kinegrad.numerics.arrays import halves, take
from kinegrad.numerics.linalg import dot, matmul, matvec

_SLACK = 1e-3  # of a geom's size: added to its bounds, so that rounding never rules out a contact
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
    half_sizes: Array  # (n, 3): of an oriented box, in the geom's axes
    radius: Array  # (n,): by which that box is rounded
    aabbs: Array  # (n, 2, 3): the lowest and the highest corner
    group_aabbs: Array  # (n, 2, 3): around each geom and the earlier ones of its group


class WorkLists(NamedTuple):
    """Lists of the numbers of pairs, in one array. List k is `pairs[starts[k] : ends[k]]`."""

    pairs: Array
    starts: np.ndarray
    ends: Array


def bounds(model: Model, kin: Kinematics) -> Bounds:
    s, groups = model.structure, geom_groups(model.structure)
    body_positions = kin.origin + kin.pos

    def in_body(geom: Array) -> tuple[Array, ...]:
        """This does not depend on the state, so a rollout computes it once."""
        rounded = matvec(take(_FROM_SIZE, take(s.geom_type, geom)), take(model.geom_size, geom))
        hull_centre, hull_half = halves(take(s.hulls["box"], geom))
        half_sizes, rot = rounded[:3] + hull_half, take(model.geom_rot, geom)
        radius = rounded[3] + _SLACK * (half_sizes.sum() + rounded[3]) + margin_bound(model, geom)
        centre = take(model.geom_pos, geom) + matvec(rot, hull_centre)
        return half_sizes, radius, centre, matvec(jnp.abs(rot), half_sizes)

    def in_world(body: Array, radius: Array, centre: Array, extent: Array) -> Array:
        rot = take(kin.rot, body)
        centre = take(body_positions, body) + matvec(rot, centre)
        extent = matvec(jnp.abs(rot), extent) + radius
        return jnp.stack([centre - extent, centre + extent])

    def merge(before: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        aabb, starts_group = x
        is_outside = jnp.stack([aabb[0] < before[0], aabb[1] > before[1]])
        merged = jnp.where(starts_group | is_outside, aabb, before)
        return merged, merged

    half_sizes, radius, *aligned = loops.map_rows(in_body, groups.geoms)
    bodies = s.geom_bodyid[groups.geoms].astype(np.int32)
    aabbs = group_aabbs = loops.map_rows(in_world, bodies, radius, *aligned)
    if not loops.is_parallel():
        group_aabbs = lax.scan(merge, aabbs[0], (aabbs, groups.starts_group))[1]
    return Bounds(groups, half_sizes, radius, aabbs, group_aabbs)


class _PairTests(NamedTuple):
    """`meets_aabb(geom, row, aabb)`, and if there is one, `confirm(geom, row, geom, row)`."""

    meets_aabb: Callable[[Array, Array, Array], Array]
    confirm: Callable[[Array, Array, Array, Array], Array] | None


def _plane_tests(model: Model, kin: Kinematics) -> _PairTests:
    def meets_aabb(geom: Array, row: Array, aabb: Array) -> Array:
        plane = place_geom(model, kin, geom)
        normal = plane.axis
        lowest = dot(jnp.maximum(normal, 0), aabb[0]) + dot(jnp.minimum(normal, 0), aabb[1])
        return lowest < dot(normal, plane.pos) + margin_bound(model, geom)

    return _PairTests(meets_aabb, None)


def _box_tests(model: Model, kin: Kinematics, volumes: Bounds) -> _PairTests:
    def meets_aabb(geom: Array, row: Array, aabb: Array) -> Array:
        own = take(volumes.aabbs, row)
        return jnp.all((own[0] < aabb[1]) & (aabb[0] < own[1]))

    @jax.jit
    def oriented_box(geom: Array, row: Array) -> tuple[Array, ...]:
        centre, rot = take(volumes.aabbs, row).sum(0) / 2, place_geom(model, kin, geom).rot
        return centre, rot.T, take(volumes.half_sizes, row), take(volumes.radius, row)

    def boxes_overlap(geom_a: Array, row_a: Array, geom_b: Array, row_b: Array) -> Array:
        centre_a, axes_a, half_a, radius_a = oriented_box(geom_a, row_a)
        centre_b, axes_b, half_b, radius_b = oriented_box(geom_b, row_b)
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
    s = model.structure
    blocks = pair_blocks(s, volumes.groups, pairs)
    on_plane = s.geom_type[blocks.owners[0]] == GeomType.PLANE
    tests = _plane_tests(model, kin) if on_plane else _box_tests(model, kin, volumes)
    lists = np.unique(list_of_pair[blocks.pairs], return_inverse=True)[1].astype(np.int32)
    return (_test_all if loops.is_parallel() else _traverse)(volumes, tests, blocks, lists)


def _traverse(
    volumes: Bounds, tests: _PairTests, blocks: PairBlocks, lists: np.ndarray
) -> WorkLists:
    row_of = volumes.groups.row
    partner_rows, owners = row_of[blocks.partners], blocks.owners[blocks.starts]

    def visit_block(found: Any, block: Any) -> tuple[Any, None]:
        geom, row, last_row, start, length = block

        def visit_pair(offset: Array, found: Any) -> Any:
            k = start + offset
            partner_row = take(partner_rows, k)

            def push() -> Any:
                (listed, ends), own_list = found, take(lists, k)
                end = take(ends, own_list)
                return _put(listed, end, take(blocks.pairs, k)), _put(ends, own_list, end + 1)

            def confirm() -> Any:
                if tests.confirm is None:
                    return push()
                overlap = tests.confirm(geom, row, take(blocks.partners, k), partner_row)
                return lax.cond(overlap, push, lambda: found)

            near = tests.meets_aabb(geom, row, take(volumes.aabbs, partner_row))
            return lax.cond(near, confirm, lambda: found)

        near = tests.meets_aabb(geom, row, take(volumes.group_aabbs, last_row))
        # Counting from zero keeps the pair the same in all SIMD lanes.
        return lax.fori_loop(np.int32(0), jnp.where(near, length, 0), visit_pair, found), None

    starts = np.cumsum([0, *np.bincount(lists)[:-1]], dtype=np.int32)
    rows = owners, row_of[owners], partner_rows[blocks.starts], blocks.starts, blocks.lengths
    (listed, ends), _ = lax.scan(visit_block, (unread(blocks.pairs), starts), rows)
    return WorkLists(listed, starts, ends)


def _put(x: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)


def _test_all(
    volumes: Bounds, tests: _PairTests, blocks: PairBlocks, lists: np.ndarray
) -> WorkLists:
    order = np.argsort(lists, kind="stable")
    pairs, owners, partners = (x[order] for x in blocks[:3])

    def may_touch(geom: Array, row: Array, partner: Array, partner_row: Array) -> Array:
        near = tests.meets_aabb(geom, row, take(volumes.aabbs, partner_row))
        return near & tests.confirm(geom, row, partner, partner_row) if tests.confirm else near

    row_of = volumes.groups.row
    keep = jax.vmap(may_touch)(owners, row_of[owners], partners, row_of[partners])
    listed, count = loops.append(jnp.zeros_like(pairs), jnp.int32(0), jnp.asarray(pairs), keep)
    return WorkLists(listed, np.zeros(1, np.int32), count[None])
