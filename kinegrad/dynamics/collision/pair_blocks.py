"""The order in which the broad phase visits geom pairs: a hierarchy of two levels, fixed at load.

The moving geoms are cut into *groups* of neighbours in the kinematic tree, such as a limb. The
pairs of one geom with the geoms of one group are a *block*. One test of that geom against a box
around those partners can then rule out the whole block.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.enums import GeomType
from kinegrad.dynamics.model.structure import Structure

_MIN_GROUP = 6  # geoms from which a group may end, where the next one is in another branch


class GeomGroups(NamedTuple):
    """The geoms that may collide, in rows: from the leaves to the fixed geoms, then planes."""

    geoms: np.ndarray  # all but the planes
    starts_group: np.ndarray  # for each of those
    still: int  # how many of those, at their end, follow neither a joint nor a mocap body
    planes: np.ndarray
    row: np.ndarray  # (ngeom,)


class PairBlocks(NamedTuple):
    # For each pair, in the order of the visit:
    pairs: np.ndarray  # its number in `contact_pairs`
    owners: np.ndarray  # the higher row of its geoms, which all pairs of its block share
    partners: np.ndarray  # the lower row. These fall within a block
    # For each block:
    starts: np.ndarray
    lengths: np.ndarray


def geom_groups(s: Structure) -> GeomGroups:
    used = np.unique(s.contact_pairs[:, :2])[::-1]
    is_plane = s.geom_type[used] == GeomType.PLANE
    is_fixed = s.topology.carrier[s.geom_bodyid[used]] == 0
    is_still = is_fixed & (s.body_mocapid[s.body_rootid[s.geom_bodyid[used]]] < 0)
    used = used[np.lexsort((is_still, is_fixed, is_plane))]
    row = np.zeros(s.ngeom, np.int32)
    row[used] = np.arange(len(used))

    geoms, planes = np.split(used.astype(np.int32), [np.count_nonzero(~is_plane)])
    bodies, moves = s.geom_bodyid[geoms], s.topology.moves > 0
    least = max(_MIN_GROUP, math.isqrt(len(geoms)))
    starts_group, size = np.ones(len(geoms), bool), 1
    for k in range(1, len(geoms)):
        above, below = moves[bodies[k]], moves[bodies[k - 1]]
        is_ancestor = above.any() and not (above & ~below).any()
        starts_group[k] = (above != below).any() and size >= (2 * least if is_ancestor else least)
        size = 1 if starts_group[k] else size + 1
    return GeomGroups(geoms, starts_group, int((is_still & ~is_plane).sum()), planes, row)


def pair_blocks(s: Structure, groups: GeomGroups, pairs: np.ndarray) -> PairBlocks:
    """These pairs (n,), cut into blocks."""
    partners, owners = np.sort(groups.row[s.contact_pairs[pairs, :2]]).T
    order = np.lexsort((-partners, -owners))
    pairs, owners, partners = pairs[order], owners[order], partners[order]
    group = np.cumsum(groups.starts_group)[partners]
    starts = np.flatnonzero(np.diff(owners, prepend=-1) | np.diff(group, prepend=-1))
    tables = pairs, owners, partners, starts, np.diff(starts, append=len(pairs))
    return PairBlocks(*(x.astype(np.int32) for x in tables))
