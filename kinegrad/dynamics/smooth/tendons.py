"""The lengths, Jacobians and armature of tendons, as in MuJoCo's `mj_tendon`.

A fixed tendon is linear in joint positions. A spatial one runs in straight segments between
*points*: its sites, and where it meets and leaves each geom that it wraps.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import WrapType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.simple_bodies import stored_entries
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import wrapping
from kinegrad.dynamics.smooth.kinematics import (
    Configuration,
    Kinematics,
    at_point,
    ball_axis_drift,
    body_twists,
    kinematics,
    site_frames,
    spatial_accelerations,
)
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import cat, jit, rows
from kinegrad.numerics.linalg import dot
from kinegrad.numerics.rotations import cross


class TendonPaths(NamedTuple):
    length: Array  # (ntendon,)
    moment: Array  # (ntendon, nv): the Jacobian of the length, as `ten_J`


class _Segments(NamedTuple):
    """The straight pieces of all spatial tendons."""

    owners: np.ndarray  # [tendon, segment]
    points: np.ndarray  # (2, n): where each starts and ends, as in `_points`
    bodies: np.ndarray  # (2, n): that carry those
    pulley: np.ndarray  # the entry of `wrap_prm` that divides its length, or -1
    dofs: np.ndarray  # [segment, dof]: 1 if a dof moves only its end, and -1 if only its start


def _fixed_terms(s: Structure) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The terms of fixed tendons: their entries of `wrap_prm`, [tendon, term], and their joints."""
    entries = np.flatnonzero(s.wrap_type == WrapType.JOINT)
    return entries, np.eye(s.ntendon)[:, s.wrap_tendon[entries]], s.wrap_objid[entries]


def _entries(s: Structure, *kinds: WrapType) -> np.ndarray:
    return np.asarray(np.isin(s.wrap_type, kinds) & s.is_simulated_tendon[s.wrap_tendon])


def wrapped_entries(s: Structure) -> np.ndarray:
    """The entries of the paths that are geoms."""
    return np.flatnonzero(_entries(s, WrapType.SPHERE, WrapType.CYLINDER))


def _pulleys(s: Structure, entries: np.ndarray) -> np.ndarray:
    """For each entry of a path, that of the pulley before it in its tendon, or -1."""
    pulleys = np.where(s.wrap_type == WrapType.PULLEY, np.arange(len(s.wrap_type)), -1)
    last = np.maximum.accumulate(pulleys)[entries]
    return np.where(s.wrap_tendon[last] == s.wrap_tendon[entries], last, -1)


def _segments(s: Structure) -> _Segments:
    owner, wrapped = s.wrap_tendon, wrapped_entries(s)
    is_point = _entries(s, WrapType.SITE, WrapType.SPHERE, WrapType.CYLINDER)
    starts = np.flatnonzero(is_point[:-1] & is_point[1:] & (owner[:-1] == owner[1:]))
    meets, leaves = s.wrap_objid.copy(), s.wrap_objid.copy()
    meets[wrapped], leaves[wrapped] = s.nsite + np.arange(2 * len(wrapped)).reshape(2, -1)
    points = np.stack([leaves[starts], meets[starts + 1]])
    bodies = np.r_[s.site_bodyid, np.tile(s.geom_bodyid[s.wrap_objid[wrapped]], 2)][points]
    first, second = s.topology.moves[bodies]
    owners = np.eye(s.ntendon)[:, owner[starts]]
    return _Segments(owners, points, bodies, _pulleys(s, starts), second - first)


def has_spatial(s: Structure) -> bool:
    return s.ntendon > 0 and len(_segments(s).pulley) > 0


def _divisors(model: Model, pulleys: np.ndarray) -> Array:
    return jnp.where(pulleys < 0, 1.0, rows(model.wrap_prm, pulleys.clip(0)))


def _points(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """The sites, where tendons meet geoms and where they leave them, from the bodies' origins.

    The second result (ntendon,) is the length that lies on geoms.
    """
    s, sites = model.structure, site_frames(model, kin)[0]
    if not len(wrapped := wrapped_entries(s)):
        return sites, jnp.zeros(s.ntendon)
    meets, leaves, arcs = wrapping.wraps(model, kin, sites, wrapped)
    arcs /= _divisors(model, _pulleys(s, wrapped))
    owners = np.eye(s.ntendon)[:, s.wrap_tendon[wrapped]]
    return jnp.concatenate([sites, meets, leaves]), jnp.matmul(owners, arcs)


@jit
def _segment_geometry(model: Model, kin: Kinematics) -> tuple[Array, Array, Array, Array]:
    """The segments in this pose.

    Returns their ends (2, n, 3) from the bodies' origins, the vectors (n, 3) from start to end, the
    weights [tendon, segment] of their lengths, which pulleys divide, and the lengths on geoms.
    """
    segments, (points, arcs) = _segments(model.structure), _points(model, kin)
    ends, origins = rows(points, segments.points), rows(kin.origin, segments.bodies)
    weights = segments.owners / _divisors(model, segments.pulley)
    return ends, ends[1] - ends[0] + (origins[1] - origins[0]), weights, arcs


@jit
def _moment(model: Model, kin: Kinematics | None) -> Array:
    """The tendons' Jacobian (ntendon, nv). Without `kin`, only that of the fixed ones."""
    s, (entries, owners, joints) = model.structure, _fixed_terms(model.structure)
    moment = jnp.matmul(rows(model.wrap_prm, entries) * owners, np.eye(s.nv)[s.jnt_dofadr[joints]])
    if kin is None or not has_spatial(s):
        return moment
    (ends, vectors, weights, _), dofs = _segment_geometry(model, kin), _segments(s).dofs
    direction = rotations.normalised(vectors)
    first, second = (dot(cat(cross(end, direction), direction)[:, None], kin.axes) for end in ends)
    return moment + weights @ jnp.where(dofs > 0, second, jnp.where(dofs < 0, -first, 0.0))


def paths(model: Model, configuration: Configuration, kin: Kinematics | None = None) -> TendonPaths:
    """kin: that of `configuration`, if it is at hand."""
    s, (entries, owners, joints) = model.structure, _fixed_terms(model.structure)
    contributions = rows(model.wrap_prm, entries) * rows(configuration.qpos, s.jnt_qposadr[joints])
    length = jnp.matmul(owners, contributions)
    if not has_spatial(s):
        return TendonPaths(length, _moment(model, None))
    kin = kin or kinematics(model, configuration)
    _, vectors, weights, arcs = _segment_geometry(model, kin)
    length += weights @ dot(rotations.normalised(vectors), vectors) + arcs
    return TendonPaths(length, _moment(model, kin))


def spans_branches(s: Structure) -> np.ndarray:
    """(ntendon,): whether a tendon depends on two dofs of which neither is above the other."""
    (_, owners, joints), segments = _fixed_terms(s), _segments(s)
    used = owners @ np.eye(s.nv)[s.jnt_dofadr[joints]] + segments.owners @ np.abs(segments.dofs)
    spans: np.ndarray = np.sum(used @ ~s.topology.same_branch * used, 1) > 0
    return spans


def armature(model: Model, kin: Kinematics) -> Array:
    """(nv, nv): what the armature of joints and tendons adds to the mass matrix."""
    s, of_joints = model.structure, jnp.diag(model.dof_armature)
    if not s.ntendon:
        return of_joints
    moment = _moment(model, kin)
    return of_joints + stored_entries(model, (moment.T * model.tendon_armature) @ moment)


def armature_bias(model: Model, kin: Kinematics, qvel: Array) -> Array:
    """(nv,): the bias force of the armature of spatial tendons, J' armature (dJ/dt) qvel.

    Such a tendon's length accelerates even when `qvel` is constant.
    """
    s, (ends, vectors, weights, _) = model.structure, _segment_geometry(model, kin)
    bodies = _segments(s).bodies
    omega, velocity = at_point(rows(body_twists(s, kin, qvel), bodies), ends)
    rates = rows(spatial_accelerations(s, kin, qvel, jnp.zeros_like(qvel)), bodies)
    acceleration = at_point(rates, ends)[1] + cross(omega, velocity)
    acceleration += ball_axis_drift(s, kin, qvel, bodies)
    direction = rotations.normalised(vectors)
    transverse, length = cross(direction, velocity[1] - velocity[0]), dot(direction, vectors)
    centripetal = dot(transverse, transverse) * jnp.where(
        length > 0, 1 / jnp.where(length > 0, length, 1), 0
    )
    length_bias = weights @ (dot(direction, acceleration[1] - acceleration[0]) + centripetal)
    return (model.tendon_armature * length_bias) @ _moment(model, kin)
