"""Refuse at load a model that would take minutes, or gigabytes, to compile."""

from __future__ import annotations

from typing import Any

import numpy as np

from kinegrad.dynamics.model import mechanisms
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.structure import Structure
from kinegrad.errors import UnsupportedError

MAX_TREES = 1000
MAX_DOFS = 6 * MAX_TREES
MAX_DISTINCT_DOFS = 400  # those whose code is unrolled. Like mechanisms share theirs
MAX_GEOM_PAIRS = 4_000_000  # moving geoms times all geoms, before any is filtered out


def check_counts(m: Any, collisions: str) -> None:
    """Check an MjModel, before anything is built that grows with the square of its size."""
    trees = np.count_nonzero(m.dof_parentid < 0)
    if trees > MAX_TREES or m.nv > MAX_DOFS:
        raise UnsupportedError(
            f"The model has {trees:,} separate objects and {m.nv:,} dofs, but the limits are "
            f"{MAX_TREES:,} objects and {MAX_DOFS:,} dofs. Fix objects to the world by removing "
            "their joints, or cut the scene into parts and simulate those under jax.vmap."
        )
    if collisions == "none" or m.opt.disableflags & (Disable.CONSTRAINT | Disable.CONTACT):
        return
    bodies = m.geom_bodyid[(m.geom_contype | m.geom_conaffinity) != 0]
    moving = np.count_nonzero(m.body_dofnum[m.body_weldid[bodies]])
    if moving * len(bodies) > MAX_GEOM_PAIRS:
        raise UnsupportedError(
            f"The model has {len(bodies):,} geoms that collide, of which {moving:,} move, but the "
            f"product of the two is limited to {MAX_GEOM_PAIRS:,}. Give each object fewer geoms, "
            'set contype="0" and conaffinity="0" on those that need not collide, or load with '
            'collisions="none".'
        )


def check_mechanisms(s: Structure) -> None:
    if s.nv <= MAX_DISTINCT_DOFS:
        return
    if s.is_indivisible:
        raise UnsupportedError(
            f"The model has {s.nv:,} dofs, but the limit is {MAX_DISTINCT_DOFS} with wrapping "
            "tendons, adhesion, noslip, delays or ellipsoid fluid shapes. Use fewer objects."
        )
    sizes = [family.structure.nv for family in mechanisms.families(s)]
    if max(sizes) > MAX_DISTINCT_DOFS:
        raise UnsupportedError(
            f"The model has a mechanism of {max(sizes):,} dofs, but the limit is "
            f"{MAX_DISTINCT_DOFS}. Give it fewer joints, or remove the tendons and equalities that "
            "join its parts: objects that only touch count separately."
        )
    if sum(sizes) > MAX_DISTINCT_DOFS:
        raise UnsupportedError(
            f"The model has {len(sizes) - 1} kinds of mechanism, with {sum(sizes):,} dofs between "
            f"them, but the limit is {MAX_DISTINCT_DOFS}. Use fewer kinds: copies with the same "
            "bodies, joints and actuators count once, whatever their shapes and parameters."
        )
