"""Collision filtering at load: which pairs of geoms may touch, by MuJoCo's rules.

The filters are `contype` and `conaffinity`, excludes, welded bodies, and parents with their
children. Explicit pairs bypass them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from kinegrad.dynamics.model.enums import Disable, GeomType
from kinegrad.dynamics.model.structure import Structure

COLLISIONS = ("all", "world", "none")


def _codes(m: Any, pairs: np.ndarray) -> np.ndarray:
    """One number for each pair of geoms (n, 2), whichever of its two comes first."""
    first, second = pairs.astype(np.int64).T
    codes: np.ndarray = np.minimum(first, second) * m.ngeom + np.maximum(first, second)
    return codes


def enabled_pairs(m: Any, collisions: str) -> np.ndarray:
    """(n, 2): the geoms of each pair in the MjModel `m` that can make a contact."""
    if collisions == "none" or m.opt.disableflags & (Disable.CONSTRAINT | Disable.CONTACT):
        return np.zeros((0, 2), int)
    geoms = np.flatnonzero(m.geom_contype | m.geom_conaffinity)
    first, second = (geoms[k] for k in np.triu_indices(len(geoms), 1))
    allowed = (m.geom_contype[first] & m.geom_conaffinity[second] != 0) | (
        m.geom_contype[second] & m.geom_conaffinity[first] != 0
    )
    a, b = np.sort([m.geom_bodyid[first], m.geom_bodyid[second]], 0)
    allowed &= ~np.isin((a << 16) + b, m.exclude_signature)
    a, b = m.body_weldid[a], m.body_weldid[b]
    allowed &= a != b
    if not m.opt.disableflags & Disable.FILTERPARENT:
        parent = m.body_weldid[m.body_parentid]
        allowed &= (a == 0) | (b == 0) | ((parent[a] != b) & (parent[b] != a))

    explicit = np.stack([m.pair_geom1, m.pair_geom2], 1)
    codes = _codes(m, np.concatenate([np.stack([first, second], 1)[allowed], explicit]))
    pairs = np.stack(np.divmod(np.unique(codes), max(m.ngeom, 1)), 1)
    bodies = m.geom_bodyid[pairs]
    can_touch = (m.body_dofnum[m.body_weldid[bodies]] > 0).any(1)
    can_touch &= ~np.isin(m.geom_type[pairs], (GeomType.PLANE, GeomType.HFIELD)).all(1)
    if collisions == "world":
        can_touch &= m.body_rootid[bodies[:, 0]] != m.body_rootid[bodies[:, 1]]
    enabled: np.ndarray = pairs[can_touch]
    return enabled


def pair_table(m: Any, collisions: str) -> np.ndarray:
    """(n, 4): each enabled pair's two geoms, its `condim`, and its explicit pair or -1.

    The geom of the lower type comes first, and pairs of the same two types stand together.
    """
    pairs = enabled_pairs(m, collisions)
    pairs = np.where(np.diff(m.geom_type[pairs]) < 0, pairs[:, ::-1], pairs)
    pairs = pairs[np.lexsort(m.geom_type[pairs].T[::-1])]
    priority = m.geom_priority[pairs]
    condim = np.where(priority == priority.max(1, keepdims=True), m.geom_condim[pairs], 0).max(1)
    named = _codes(m, np.stack([m.pair_geom1, m.pair_geom2], 1)).tolist()
    numbers, codes = {code: k for k, code in enumerate(named)}, _codes(m, pairs)
    explicit, is_named = np.full(len(pairs), -1), np.isin(codes, named)
    explicit[is_named] = [numbers[code] for code in codes[is_named].tolist()]
    condim[explicit >= 0] = m.pair_dim[explicit[explicit >= 0]]
    return np.column_stack([pairs, condim, explicit]).astype(np.int32)


def mujoco_ranks(s: Structure) -> np.ndarray:
    """Each pair's place in the order of MuJoCo's contacts, which goes by bodies and then geoms."""
    geoms, explicit = np.sort(s.contact_pairs[:, :2]), s.contact_pairs[:, 3]
    explicit_first = np.where(explicit < 0, len(s.pair_geom1), explicit)
    order = np.lexsort((*geoms.T[::-1], explicit_first, *s.geom_bodyid[geoms].T[::-1]))
    return np.argsort(order).astype(np.int32)
