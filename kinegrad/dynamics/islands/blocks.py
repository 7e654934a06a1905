"""The unknowns of a scene, as blocks of six: constant tables of which block moves which body.

A mechanism's dofs fill consecutive blocks, of which the first is its *head* and the last is padded.
A *loose* body has a free joint and no constraint but contact. Its block holds its twist in world
axes instead of its dofs, so a contact's Hessian needs no rotation to be added to it.

One more block comes last, and stays zero. It stands for all fixed bodies.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.mechanisms import Family, families
from kinegrad.dynamics.model.structure import Structure

WIDTH = 6


class FamilyBlocks(NamedTuple):
    family: Family
    blocks: np.ndarray  # (members, blocks of each)
    is_loose: bool


class BlockLayout(NamedTuple):
    groups: tuple[FamilyBlocks, ...]
    fixed: int  # the last block, and so the number of the others
    # For each block:
    head: np.ndarray
    length: np.ndarray  # its mechanism's number of blocks
    axes_row: np.ndarray  # its place, from 1, among the blocks that are not loose, or else 0
    # For each body:
    body_head: np.ndarray
    support_size: np.ndarray  # the number of blocks that move it
    support: np.ndarray  # (nbody, n): those blocks, and then `fixed`
    support_mask: np.ndarray  # (nbody, n, 6): which of their dofs move it

    @property
    def all_loose(self) -> bool:
        return all(group.is_loose for group in self.groups)


def _is_loose(s: Structure) -> bool:
    is_free_body = s.nv == WIDTH and len(s.topology.free) == 1 and not s.neq and not s.ntendon
    return bool(is_free_body and np.all(s.pins.get("dof_frictionloss", np.nan) == 0))


@functools.lru_cache(32)
def block_layout(s: Structure) -> BlockLayout:
    groups, fixed = [], 0
    for family in families(s)[1:]:
        length = -(-family.structure.nv // WIDTH)
        blocks = fixed + np.arange(family.size * length, dtype=np.int32).reshape(-1, length)
        groups.append(FamilyBlocks(family, blocks, _is_loose(family.structure)))
        fixed += blocks.size

    head, length_of = np.full(fixed + 1, fixed, np.int32), np.zeros(fixed + 1, np.int32)
    is_jointed, longest = np.zeros(fixed + 1, bool), max(x.blocks.shape[1] for x in groups)
    support = np.full((s.nbody, longest), fixed, np.int32)
    mask = np.zeros((s.nbody, longest, WIDTH), bool)
    for family, blocks, is_loose in groups:
        head[blocks], length_of[blocks] = blocks[:, :1], blocks.shape[1]
        is_jointed[blocks], moves = not is_loose, family.structure.topology.moves
        moves = np.pad(moves, ((0, 0), (0, -moves.shape[1] % WIDTH))).reshape(len(moves), -1, WIDTH)
        for bodies, dofs in zip(family.elements["body"].T, moves, strict=True):
            used = np.flatnonzero(dofs.any(1))
            support[bodies, : len(used)], mask[bodies, : len(used)] = blocks[:, used], dofs[used]

    axes_row = np.cumsum(is_jointed, dtype=np.int32) * is_jointed
    size = np.asarray(np.sum(support < fixed, 1), np.int32)
    of_bodies = head[support[:, 0]], size, support[:, : size.max()], mask[:, : size.max()]
    return BlockLayout(tuple(groups), fixed, head, length_of, axes_row, *of_bodies)
