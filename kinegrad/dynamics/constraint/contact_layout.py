"""Constant tables for the solver: the bodies that contacts can act on, and the limbs above them.

A contact with the world keeps the sparsity of the kinematic tree. So does one with a model's only
free object, such as a ball in a hand, in another tree: seen from the object, its six dofs move all
other bodies, and so they are that tree's root. Each of the two is an `Anchor`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.structure import Structure

OBJECT_DOFS = 6


class Limb(NamedTuple):
    """A run of dofs without a branch, below which some body can touch the anchor."""

    dofs: slice
    moves: np.ndarray  # [dof, body]: the dof moves the body, and no later limb does
    children: list[int]


class Anchor(NamedTuple):
    """The tree of dofs as the world or the object sees it. Its dofs are numbered as in `order`."""

    order: np.ndarray  # (nv,): parents first
    ancestors: np.ndarray  # (nv, nv), as `Topology.dof_ancestors`
    limbs: list[Limb]  # parents first
    below: np.ndarray  # [body, limb]: the limb moves the body


class ContactLayout(NamedTuple):
    """Bodies are numbered by their place in `bodies`. The world is first, and the object last."""

    bodies: np.ndarray  # the world, and the moving bodies that carry a geom that can touch
    number: np.ndarray  # (nbody,): that of the carrier of each body with such a geom
    anchors: list[Anchor]  # the world, and then the object if there is one
    coupled_rows: int  # the largest `condim` between two bodies that are no anchors, or 0
    has_one_origin: bool  # whether the spatial vectors of all moving bodies share their origin

    @property
    def has_object(self) -> bool:
        return len(self.anchors) > 1


def _anchor(order: np.ndarray, ancestors: np.ndarray, moves: np.ndarray) -> Anchor:
    """`moves` [body, dof] is zero for the bodies that cannot touch the anchor."""
    ancestors, moves, dofs = ancestors[np.ix_(order, order)], moves[:, order], np.arange(len(order))
    parents = np.where(np.tril(ancestors, -1), dofs, -1).max(1)
    last_dof = np.where(moves, dofs, -1).max(1)
    has_siblings = np.bincount(parents + 1)[parents + 1] > 1
    starts = np.flatnonzero((parents < 0) | has_siblings).tolist()
    runs = [slice(*ends) for ends in zip(starts, [*starts[1:], len(order)], strict=True)]
    runs = [run for run in runs if moves[:, run].any()]
    limbs = [
        Limb(
            run,
            moves[:, run].T * (last_dof < run.stop),
            [k for k, other in enumerate(runs) if parents[other.start] == run.stop - 1],
        )
        for run in runs
    ]
    return Anchor(order, ancestors, limbs, moves[:, [run.start for run in runs]] > 0)


@functools.lru_cache(64)
def layout_of(s: Structure) -> ContactLayout:
    t, dofs = s.topology, np.arange(s.nv)
    pairs = t.carrier[s.geom_bodyid[s.contact_pairs[:, :2]]]
    both_move, objects = pairs.all(1), s.dof_bodyid[t.lone_free_dofs[:, 0]]
    on_object = both_move & np.isin(pairs, objects).any(1) & (len(objects) == 1)
    last = objects if on_object.any() else objects[:0]
    bodies = np.concatenate([np.setdiff1d(np.union1d(pairs, [0]), last), last])

    def only(chosen: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return np.where(np.isin(bodies, chosen)[:, None], moves[bodies], np.float32(0))

    anchors = [_anchor(dofs, t.dof_ancestors, only(pairs[~both_move], t.moves))]
    if len(last):
        is_root = np.isin(dofs, t.lone_free_dofs)
        ancestors = np.maximum(t.dof_ancestors, np.outer(~is_root, is_root))
        moves = only(np.setdiff1d(pairs[on_object], last), np.maximum(t.moves, is_root))
        anchors.append(_anchor(np.argsort(~is_root, kind="stable"), ancestors, moves))

    number = np.zeros(s.nbody, np.int32)
    number[bodies] = np.arange(len(bodies))
    origins = t.to_origin[t.body_frame[bodies[1:]]]
    return ContactLayout(
        bodies,
        number[t.carrier],
        anchors,
        int(s.contact_pairs[both_move & ~on_object, 2].max(initial=0)),
        bool(np.all(origins == origins[:1])),
    )
