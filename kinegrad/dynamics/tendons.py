"""Fixed tendons: lengths that are linear in hinge and slide positions."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.arrays import rows
from kinegrad.dynamics.parameters import Model
from kinegrad.dynamics.structure import Structure


def _path(s: Structure) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The entries of `wrap_prm` that are coefficients, [tendon, entry], and each entry's joint."""
    owner = np.repeat(np.arange(s.ntendon), s.tendon_num)
    entries = np.flatnonzero(s.is_fixed_tendon[owner])
    return entries, np.eye(s.ntendon)[:, owner[entries]], s.wrap_objid[entries]


def lengths(model: Model, qpos: Array) -> Array:
    s, (entries, owners, joints) = model.structure, _path(model.structure)
    return jnp.matmul(owners, rows(model.wrap_prm, entries) * rows(qpos, s.jnt_qposadr[joints]))


def jacobian(model: Model) -> Array:
    """(ntendon, nv)."""
    s, (entries, owners, joints) = model.structure, _path(model.structure)
    return jnp.matmul(rows(model.wrap_prm, entries) * owners, np.eye(s.nv)[s.jnt_dofadr[joints]])


def spans_branches(s: Structure) -> np.ndarray:
    """(ntendon,): whether a tendon has two joints of which neither carries the other."""
    _, owners, joints = _path(s)
    used = owners @ np.eye(s.nv)[s.jnt_dofadr[joints]]
    apart: np.ndarray = np.sum(used @ ~s.topology.related * used, 1) > 0
    return apart


def armature(model: Model) -> Array:
    """(nv, nv): the inertia of joints' and tendons' rotors, without coupling between branches."""
    s, of_joints = model.structure, jnp.diag(model.dof_armature)
    if not s.ntendon:
        return of_joints
    moment = jacobian(model)
    return of_joints + jnp.where(s.stored_couplings, (moment.T * model.tendon_armature) @ moment, 0)
