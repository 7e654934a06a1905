"""Constant tables for the solver: the bodies that contacts can act on, and the limbs above them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.structure import Structure


class Limb(NamedTuple):
    """A run of dofs without a branch, below which some body can touch the world."""

    dofs: slice
    moves: np.ndarray  # [dof, body]: the dof moves the body, and no later limb does
    children: list[int]


class ContactLayout(NamedTuple):
    """Bodies are numbered by their place in `bodies`, and the world is the first."""

    bodies: np.ndarray  # the world, and the moving bodies that carry a geom that can touch
    number: np.ndarray  # (nbody,): that of the carrier of each body with such a geom
    limbs: list[Limb]  # parents first
    below: np.ndarray  # [body, limb]: the limb moves the body
    coupled_rows: int  # the largest `condim` between two moving bodies, or 0
    has_one_origin: bool  # whether the spatial vectors of all moving bodies share their origin


def _runs_without_a_branch(s: Structure) -> list[slice]:
    parents = s.dof_parentid
    has_siblings = np.bincount(parents + 1, minlength=1)[parents + 1] > 1
    starts = np.flatnonzero((parents < 0) | has_siblings).tolist()
    return [slice(*ends) for ends in zip(starts, [*starts[1:], s.nv], strict=True)]


@functools.lru_cache(64)
def layout_of(s: Structure) -> ContactLayout:
    t = s.topology
    pairs = t.carrier[s.geom_bodyid[s.contact_pairs[:, :2]]]
    coupled, bodies = pairs.all(1), np.union1d(pairs, [0])
    moves = t.moves[bodies] * np.isin(bodies, pairs[~coupled])[:, None].astype(np.float32)
    last_dof = np.where(moves, np.arange(s.nv), -1).max(1)
    runs = [run for run in _runs_without_a_branch(s) if moves[:, run].any()]
    limbs = [
        Limb(
            run,
            moves[:, run].T * (last_dof < run.stop),
            [k for k, other in enumerate(runs) if s.dof_parentid[other.start] == run.stop - 1],
        )
        for run in runs
    ]
    origins = t.to_origin[t.body_frame[bodies[1:]]]
    return ContactLayout(
        bodies,
        np.searchsorted(bodies, t.carrier).astype(np.int32),
        limbs,
        moves[:, [run.start for run in runs]] > 0,
        int(s.contact_pairs[coupled, 2].max(initial=0)),
        bool(np.all(origins == origins[:1])),
    )
