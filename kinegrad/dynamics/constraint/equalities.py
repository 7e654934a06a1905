"""Residuals and Jacobians of MuJoCo's equality constraints: connect, weld, joint and tendon."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import EqType, ObjType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.kinematics import (
    Configuration,
    at_point,
    at_position,
    ball_axis_drift,
    body_quaternions,
    body_twists,
    kinematics,
    point_jacobians,
    spatial_accelerations,
)
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import cat, columns, rows
from kinegrad.numerics.linalg import length, matvec


class Violations(NamedTuple):
    """One entry per constraint row."""

    equality: np.ndarray  # which one the row belongs to
    error: Array  # efc_pos
    norm: Array  # of the errors of all that equality's rows, which sets their impedance
    jacobian: Array  # efc_J
    bias: Array  # Jdot qvel, the error's acceleration when `qacc` is zero, where MuJoCo counts it
    invweight: Array


def violations(model: Model, configuration: Configuration, qvel: Array) -> list[Violations]:
    """One group for each kind of equality, whether or not `State.eq_active` enables them."""
    s, groups = model.structure, []
    for kind in EqType:
        if len(ids := np.flatnonzero(s.eq_type == kind)):
            if kind in (EqType.JOINT, EqType.TENDON):
                groups.append(_couplings(model, configuration, ids, kind))
            else:
                groups.append(_attachments(model, configuration, qvel, ids, kind))
    return groups


def _couplings(
    model: Model, configuration: Configuration, ids: np.ndarray, kind: EqType
) -> Violations:
    """One joint or tendon follows a quartic in another, or is held fixed if there is no other."""
    s = model.structure
    if kind == EqType.JOINT:
        displacement = rows(configuration.qpos - model.qpos0, s.jnt_qposadr)
        moment, invweight = jnp.eye(s.nv)[s.jnt_dofadr], rows(model.dof_invweight0, s.jnt_dofadr)
    else:
        (lengths, moment), invweight = tendons.paths(model, configuration), model.tendon_invweight0
        displacement = lengths - tendons.paths(model, at_position(model, model.qpos0)).length
    first, second = (
        1.0 * (objects[ids, None] == np.arange(len(displacement)))
        for objects in (s.eq_obj1id, s.eq_obj2id)
    )
    x, (a0, a1, a2, a3, a4) = second @ displacement, columns(rows(model.eq_data, ids)[:, :5])
    error = first @ displacement - (a0 + x * (a1 + x * (a2 + x * (a3 + x * a4))))
    derivative = a1 + x * (2 * a2 + x * (3 * a3 + x * 4 * a4))
    jacobian = first @ moment - derivative[:, None] * (second @ moment)
    return Violations(ids, error, error, jacobian, jnp.zeros_like(x), (first + second) @ invweight)


def _bodies(s: Structure, ids: np.ndarray) -> np.ndarray:
    """(2, n): the bodies that these connect or weld constraints join."""
    bodies = np.stack([s.eq_obj1id[ids], s.eq_obj2id[ids]])
    on_sites = s.eq_objtype[ids] == ObjType.SITE
    bodies[:, on_sites] = s.site_bodyid[bodies[:, on_sites]]
    return bodies


def _anchors(model: Model, ids: np.ndarray, kind: EqType) -> tuple[Array, Array]:
    """The anchors (2, n, 3) and orientations (2, n, 4) that should meet, in each body's frame."""
    s, data = model.structure, rows(model.eq_data, ids)
    points = jnp.stack([data[:, :3], data[:, 3:6]])
    if kind == EqType.WELD:  # which stores the second body's anchor first
        points = points[::-1]
    relative = rotations.normalised(data[:, 6:10])
    quats = jnp.stack([relative, jnp.tile(np.array(rotations.IDENTITY), (len(ids), 1))])
    on_sites = s.eq_objtype[ids] == ObjType.SITE
    if not on_sites.any():
        return points, quats
    sites = np.stack([s.eq_obj1id[ids], s.eq_obj2id[ids]]) * on_sites
    return (
        jnp.where(on_sites[:, None], rows(model.site_pos, sites), points),
        jnp.where(on_sites[:, None], rows(model.site_quat, sites), quats),
    )


def _pure(vectors: Array) -> Array:
    """Quaternions with these vector parts, and no scalar part."""
    return cat(jnp.zeros((*vectors.shape[:-1], 1)), vectors)


def _rotation_rows(
    quats: Array, omega: Array, alpha: Array, jacobian: Array
) -> tuple[Array, Array, Array]:
    """The error, the Jacobian and the bias of the rotational rows of welds.

    quats, omega, alpha: (2, n, ...), the orientations that should meet, their angular velocities,
        and their angular accelerations at constant `qvel`.
    jacobian: (2, n, nv, 3), of those angular velocities.
    """

    def error_rate(quats: Array, omega: Array) -> Array:
        turned = rotations.multiply(rotations.conjugate(quats[1]), _pure(omega[0] - omega[1]))
        return rotations.multiply(turned, quats[0])[..., 1:] / 2

    quat_rates = rotations.multiply(_pure(omega), quats) / 2
    bias = jax.jvp(error_rate, (quats, omega), (quat_rates, alpha))[1]
    error = rotations.multiply(rotations.conjugate(quats[1]), quats[0])[:, 1:]
    return error, error_rate(quats[:, :, None], jacobian), bias


def _attachments(
    model: Model, configuration: Configuration, qvel: Array, ids: np.ndarray, kind: EqType
) -> Violations:
    """Connect and weld constraints, which have three and six rows each."""
    s, bodies = model.structure, _bodies(model.structure, ids)
    kin, (local_points, local_quats) = kinematics(model, configuration), _anchors(model, ids, kind)
    points = rows(kin.pos, bodies) + matvec(rows(kin.rot, bodies), local_points)
    angular, linear = point_jacobians(s, kin, bodies, points)
    omega, velocity = at_point(rows(body_twists(s, kin, qvel), bodies), points)
    rates = rows(spatial_accelerations(s, kin, qvel, jnp.zeros_like(qvel)), bodies)
    alpha, acceleration = at_point(rates, points)
    acceleration += rotations.cross(omega, velocity) + ball_axis_drift(s, kin, qvel, bodies)
    error, jacobian, bias = (
        x[0] - x[1] for x in (points + rows(kin.origin, bodies), linear, acceleration)
    )
    if kind == EqType.WELD:
        quats = rows(body_quaternions(model, configuration), bodies)
        rotation = _rotation_rows(rotations.multiply(quats, local_quats), omega, alpha, angular)
        torque_scale = rows(model.eq_data, ids)[:, 10:11]
        error, bias = cat(error, torque_scale * rotation[0]), cat(bias, torque_scale * rotation[2])
        jacobian = cat(jacobian, torque_scale[..., None] * rotation[1])
    count = error.shape[1]
    invweight = rows(model.body_invweight0, bodies).sum(0).repeat(3, 1)[:, :count]
    return Violations(
        ids.repeat(count),
        error.ravel(),
        length(error).repeat(count),
        jacobian.mT.reshape(-1, s.nv),
        bias.ravel(),
        invweight.ravel(),
    )


def attachment_wrenches(model: Model, configuration: Configuration, forces: Array) -> Array:
    """(nbody, 6): what connects and welds exert about each body's origin, from all rows' forces."""
    s, kin = model.structure, kinematics(model, configuration)
    total = jnp.zeros((s.nbody, 6))
    for kind, count in ((EqType.CONNECT, 3), (EqType.WELD, 6)):
        if not len(ids := np.flatnonzero(s.eq_type == kind)):
            continue
        own, forces = jnp.split(forces, [count * len(ids)])
        bodies, (local_points, local_quats) = _bodies(s, ids), _anchors(model, ids, kind)
        points = rows(kin.pos, bodies) + matvec(rows(kin.rot, bodies), local_points)
        force, turning = jnp.split(own.reshape(-1, count), [3], 1)
        torque = rotations.cross(points, force)
        if kind == EqType.WELD:
            quats = rotations.multiply(
                rows(body_quaternions(model, configuration), bodies), local_quats
            )
            axes = np.array([[np.eye(3)], [np.zeros((3, 3))]])
            still = jnp.zeros((2, len(ids), 3))
            per_axis = _rotation_rows(quats, still, still, jnp.asarray(axes))[1]
            torque += matvec(per_axis, turning * rows(model.eq_data, ids)[:, 10:11])
        for sign, own_bodies, own_torque in zip((1, -1), bodies, torque, strict=True):
            total += sign * np.eye(s.nbody)[:, own_bodies] @ cat(own_torque, force)
    return total


def eq_data_at_rest(model: Model, rest: Configuration) -> Array:
    """`eq_data` as `mj_setConst` leaves it, so that equalities between bodies hold in the pose
    `rest`.

    This sets the second anchor of each connect, and the relative pose of each weld that
    `eq_data[11]` marks as having no `relpose`.
    """
    s, data = model.structure, model.eq_data
    connects, welds = (
        np.flatnonzero((s.eq_type == kind) & (s.eq_objtype != ObjType.SITE))
        for kind in (EqType.CONNECT, EqType.WELD)
    )

    def anchors_seen_from_other(ids: np.ndarray, bodies: np.ndarray) -> Array:
        kin = kinematics(model, rest)
        pos, rot = rows(kin.origin + kin.pos, bodies), rows(kin.rot, bodies)
        anchor = pos[0] + matvec(rot[0], rows(model.eq_data, ids)[:, :3])
        return matvec(rot[1].mT, anchor - pos[1])

    if len(connects):
        data = data.at[connects, 3:6].set(anchors_seen_from_other(connects, _bodies(s, connects)))
    if len(welds):
        bodies, weld_data = _bodies(s, welds), rows(model.eq_data, welds)
        first, second = rows(body_quaternions(model, rest), bodies)
        relative = rotations.multiply(rotations.conjugate(first), second)
        pose = cat(anchors_seen_from_other(welds, bodies[::-1]), relative)
        data = data.at[welds, 3:10].set(jnp.where(weld_data[:, 11:] != 0, pose, weld_data[:, 3:10]))
    return data
