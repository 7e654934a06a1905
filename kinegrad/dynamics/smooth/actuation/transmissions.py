"""Transmissions: each actuator's length and moment arms, as MuJoCo's `mj_transmission`.

Each type of transmission is one entry of `TRANSMISSIONS`, and `load` refuses any other. Throughout,
`ids` (n,) are the actuators that a function is asked about.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import JointType, TrnType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import tendons
from kinegrad.dynamics.smooth.kinematics import (
    Configuration,
    Kinematics,
    site_frames,
    site_quaternions,
)
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import assemble, by_group, cat, halves, rows
from kinegrad.numerics.linalg import dot, length, matvec
from kinegrad.numerics.rotations import cross

_SITE, _REFERENCE_SITE = 0, 1  # the columns of `actuator_trnid`


class Transmissions(NamedTuple):
    length: Array  # (n,)
    moment: Array  # (n, nv): the joint forces that a unit of each actuator's force causes


class TransmissionLaw(NamedTuple):
    """One type of transmission.

    evaluate: the lengths and moment arms of the actuators.
    spans_branches: (n,), whether each one's moment arms lie on two branches of the tree.
        Leave it out if they never do.
    rotation_gears: those of the actuators whose length can be the angle of a 3D rotation, and the
        gear (k, 3) that multiplies its rotation vector. Leave it out if there are never any.
    """

    evaluate: Callable[[Model, Configuration, Kinematics, np.ndarray], Transmissions]
    spans_branches: Callable[[Structure, np.ndarray], np.ndarray] | None = None
    rotation_gears: Callable[[Model, np.ndarray], tuple[np.ndarray, Array]] | None = None


def transmissions(model: Model, configuration: Configuration, kin: Kinematics) -> Transmissions:
    """The lengths (nu,) and moment arms (nu, nv) of all actuators."""

    def evaluate(kind: int, ids: np.ndarray) -> Transmissions:
        return TRANSMISSIONS[kind].evaluate(model, configuration, kin, ids)

    return by_group(model.structure.actuator_trntype, evaluate, _zero_row(model.structure))


def spans_branches(s: Structure) -> np.ndarray:
    """(nu,): whether an actuator's moment arms lie on two branches of the tree."""
    spans = np.zeros(s.nu, bool)
    for law, ids in _laws_in_use(s):
        if law.spans_branches:
            spans[ids] = law.spans_branches(s, ids)
    return spans


def period(model: Model) -> Array | None:
    """(nu,): each actuator's length after a full turn, or 0 if it is no angle of a 3D rotation.

    None if no actuator's length can be such an angle, whatever the gears.
    """
    s = model.structure
    gears = [law.rotation_gears(model, ids) for law, ids in _laws_in_use(s) if law.rotation_gears]
    if not any(len(ids) for ids, _ in gears):
        return None
    return 2 * np.pi * length(assemble(s.nu, np.zeros(3), *gears))


def _laws_in_use(s: Structure) -> Iterator[tuple[TransmissionLaw, np.ndarray]]:
    for kind in np.unique(s.actuator_trntype).tolist():
        yield TRANSMISSIONS[kind], np.flatnonzero(s.actuator_trntype == kind)


def _zero_row(s: Structure) -> Transmissions:
    return Transmissions(jnp.zeros(()), jnp.zeros(s.nv))


def _joints(
    model: Model, configuration: Configuration, kin: Kinematics, ids: np.ndarray
) -> Transmissions:
    s = model.structure

    def evaluate(is_scalar: int, k: np.ndarray) -> Transmissions:
        return (_scalar_joints if is_scalar else _quaternion_joints)(model, configuration, ids[k])

    return by_group(np.isin(s.actuator_trnid[ids, 0], s.topology.scalar), evaluate, _zero_row(s))


def _scalar_joints(model: Model, configuration: Configuration, ids: np.ndarray) -> Transmissions:
    """Actuators on hinges and slides."""
    s, gear = model.structure, rows(model.actuator_gear, ids)[:, 0]
    joints = s.actuator_trnid[ids, 0]
    lengths = gear * rows(configuration.qpos, s.jnt_qposadr[joints])
    return Transmissions(lengths, gear[:, None] * np.eye(s.nv)[s.jnt_dofadr[joints]])


def _quaternion_joints(
    model: Model, configuration: Configuration, ids: np.ndarray
) -> Transmissions:
    """Actuators on ball joints, whose gear is a torque, and free joints, where it is a wrench."""
    s, t = model.structure, model.structure.topology
    joints = s.actuator_trnid[ids, 0]
    quat_index = [list(t.quat_joint).index(joint) for joint in joints]
    quat = rows(manifold.quaternions(s, configuration.qpos), quat_index)
    is_free = s.jnt_type[joints] == JointType.FREE
    first_half, second_half = halves(rows(model.actuator_gear, ids))
    axis = jnp.where(is_free[:, None], second_half, first_half)
    in_parent = (s.actuator_trntype[ids] == TrnType.JOINTINPARENT)[:, None]
    axis = jnp.where(in_parent, matvec(rotations.to_matrix(quat).mT, axis), axis)

    angular_dofs = np.eye(s.nv)[t.quat_dof[quat_index]]  # [actuator, axis, dof]
    linear_dofs = np.roll(angular_dofs, -3, -1) * is_free[:, None, None]
    moment = matvec(angular_dofs.mT, axis) + matvec(linear_dofs.mT, first_half)
    return Transmissions(jnp.where(is_free, 0.0, dot(axis, rotations.log(quat))), moment)


def _ball_joint_gears(model: Model, ids: np.ndarray) -> tuple[np.ndarray, Array]:
    s = model.structure
    on_ball = ids[s.jnt_type[s.actuator_trnid[ids, 0]] == JointType.BALL]
    return on_ball, halves(rows(model.actuator_gear, on_ball))[0]


def _tendons(
    model: Model, configuration: Configuration, kin: Kinematics, ids: np.ndarray
) -> Transmissions:
    gear, tendon = rows(model.actuator_gear, ids)[:, 0], model.structure.actuator_trnid[ids, 0]
    lengths, moment = (rows(x, tendon) for x in tendons.paths(model, configuration, kin))
    return Transmissions(gear * lengths, gear[:, None] * moment)


def _tendons_span_branches(s: Structure, ids: np.ndarray) -> np.ndarray:
    spans: np.ndarray = tendons.spans_branches(s)[s.actuator_trnid[ids, 0]]
    return spans


def _has_reference_site(s: Structure, ids: np.ndarray) -> np.ndarray:
    has_reference: np.ndarray = s.actuator_trnid[ids, _REFERENCE_SITE] >= 0
    return has_reference


def _site_dofs(s: Structure, ids: np.ndarray, column: int) -> np.ndarray:
    """[actuator, dof]: whether the dof moves the site in this column of `actuator_trnid`."""
    dofs: np.ndarray = s.topology.moves[s.site_bodyid[s.actuator_trnid[ids, column]]]
    return dofs


def _site_moment(kin: Kinematics, dofs: np.ndarray, point: Array, rot: Array, gear: Array) -> Array:
    """The forces on `dofs` from a force and torque `gear`, given in the axes `rot`, at `point`."""
    force, torque = (matvec(rot, part) for part in halves(gear))
    wrench = cat(torque + cross(point, force), force)
    return jnp.where(dofs, dot(wrench[:, None], kin.axes), 0.0)


def _sites(
    model: Model, configuration: Configuration, kin: Kinematics, ids: np.ndarray
) -> Transmissions:
    def evaluate(has_reference: int, k: np.ndarray) -> Transmissions:
        if has_reference:
            return _site_pairs(model, configuration, kin, ids[k])
        return _lone_sites(model, kin, ids[k])

    return by_group(_has_reference_site(model.structure, ids), evaluate, _zero_row(model.structure))


def _lone_sites(model: Model, kin: Kinematics, ids: np.ndarray) -> Transmissions:
    """Actuators that apply a wrench at a site, like thrusters. Their length is zero."""
    s, gear = model.structure, rows(model.actuator_gear, ids)
    point, rot = (rows(x, s.actuator_trnid[ids, _SITE]) for x in site_frames(model, kin))
    moment = _site_moment(kin, _site_dofs(s, ids, _SITE), point, rot, gear)
    return Transmissions(jnp.zeros(len(ids)), moment)


def _site_pairs(
    model: Model, configuration: Configuration, kin: Kinematics, ids: np.ndarray
) -> Transmissions:
    """Actuators whose length is the pose of a site in the frame of a reference site."""
    s, gear = model.structure, rows(model.actuator_gear, ids)
    site, reference = s.actuator_trnid[ids].T
    points, rots = site_frames(model, kin)
    rot, (linear, angular) = rows(rots, reference), halves(gear)
    world, quats = points + rows(kin.origin, s.site_bodyid), site_quaternions(model, configuration)
    lengths = dot(linear, matvec(rot.mT, rows(world, site) - rows(world, reference)))
    lengths += dot(angular, rotations.difference(rows(quats, site), rows(quats, reference)))

    # A dof that moves both sites leaves the length unchanged.
    site_dofs, reference_dofs = _site_dofs(s, ids, _SITE), _site_dofs(s, ids, _REFERENCE_SITE)
    moment = _site_moment(kin, site_dofs > reference_dofs, rows(points, site), rot, gear)
    moment -= _site_moment(kin, reference_dofs > site_dofs, rows(points, reference), rot, gear)
    return Transmissions(lengths, moment)


def _sites_span_branches(s: Structure, ids: np.ndarray) -> np.ndarray:
    site_dofs, reference_dofs = _site_dofs(s, ids, _SITE), _site_dofs(s, ids, _REFERENCE_SITE)
    apart = (site_dofs > reference_dofs).any(1) & (reference_dofs > site_dofs).any(1)
    spans: np.ndarray = _has_reference_site(s, ids) & apart
    return spans


def _site_pair_gears(model: Model, ids: np.ndarray) -> tuple[np.ndarray, Array]:
    """The length is an angle only if the linear part of the gear is zero."""
    pairs = ids[_has_reference_site(model.structure, ids)]
    linear, angular = halves(rows(model.actuator_gear, pairs))
    return pairs, jnp.where((linear == 0).all(-1, keepdims=True), angular, 0.0)


def _slider_cranks(
    model: Model, configuration: Configuration, kin: Kinematics, ids: np.ndarray
) -> Transmissions:
    """A rod joins the crank's site to the slider's z axis. If it is too short, it projects."""
    s, gear = model.structure, rows(model.actuator_gear, ids)[:, 0]
    (crank, slider), (points, rots) = s.actuator_trnid[ids].T, site_frames(model, kin)
    world, axis = points + rows(kin.origin, s.site_bodyid), rows(rots, slider)[:, :, 2]
    arm = rows(world, crank) - rows(world, slider)
    along = dot(arm, axis)
    squared = along**2 + rows(model.actuator_cranklength, ids) ** 2 - dot(arm, arm)
    root = jnp.sqrt(jnp.where(squared > 0, squared, 1.0))
    # The length's gradient in the crank's position. The slider bears the opposite force there.
    force = axis + jnp.where(squared > 0, 1 / root, 0.0)[:, None] * (arm - along[:, None] * axis)
    wrench, moment = cat(force, jnp.zeros_like(force)), []
    for column, point in enumerate((rows(points, crank), rows(points, slider) + arm)):
        dofs = _site_dofs(s, ids, column) > _site_dofs(s, ids, 1 - column)
        moment.append(_site_moment(kin, dofs, point, jnp.eye(3), wrench))
    lengths = along - jnp.where(squared > 0, root, 0.0)
    return Transmissions(gear * lengths, gear[:, None] * (moment[0] - moment[1]))


def _bodies(
    model: Model, configuration: Configuration, kin: Kinematics, ids: np.ndarray
) -> Transmissions:
    """Adhesion, without contacts. `forward.all_transmissions` adds their moment arms."""
    return Transmissions(jnp.zeros(len(ids)), jnp.zeros((len(ids), model.structure.nv)))


TRANSMISSIONS: dict[int, TransmissionLaw] = {
    TrnType.JOINT: TransmissionLaw(_joints, rotation_gears=_ball_joint_gears),
    TrnType.JOINTINPARENT: TransmissionLaw(_joints, rotation_gears=_ball_joint_gears),
    TrnType.TENDON: TransmissionLaw(_tendons, _tendons_span_branches),
    TrnType.SITE: TransmissionLaw(_sites, _sites_span_branches, _site_pair_gears),
    TrnType.SLIDERCRANK: TransmissionLaw(_slider_cranks, _sites_span_branches),
    TrnType.BODY: TransmissionLaw(_bodies),
}
