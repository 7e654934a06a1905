"""Forward kinematics: the poses, velocities and accelerations of bodies, and their Jacobians.

Spatial vectors (Featherstone 2008, chapter 2) are [angular, linear], in world axes. Each is taken
about its body's *origin*, which is the position of the highest body at or above it that can rotate.
Lever arms then stay short, however far a robot travels. A sum over bodies with different origins is
only ever projected on the axis of a slide, and that projection does not depend on the origin.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import JointType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.model.topology import span
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import assemble, cat, halves, jit, rows
from kinegrad.numerics.linalg import masked_sums, matmul, matvec, outer
from kinegrad.numerics.rotations import cross


class Configuration(NamedTuple):
    """All that the poses of the bodies depend on in a state."""

    qpos: Array
    mocap_pos: Array
    mocap_quat: Array


def at_position(model: Model, qpos: Array) -> Configuration:
    """`qpos`, with mocap bodies where the model puts them."""
    mocap = np.flatnonzero(model.structure.body_mocapid >= 0)
    return Configuration(qpos, rows(model.body_pos, mocap), rows(model.body_quat, mocap))


class Kinematics(NamedTuple):
    origin: Array  # (nbody, 3), in the world
    pos: Array  # (nbody, 3), from the origin
    rot: Array  # (nbody, 3, 3), world from body
    com: Array  # (nbody, 3), from the origin
    axes: Array  # (nv, 6), the twist of a unit velocity of each dof: Featherstone's S


def _compose(s: Structure, local: Array, product: Callable[[Array, Array], Array]) -> Array:
    """Each frame's orientation in the world, from its orientation in its parent."""
    t = s.topology
    levels = [rows(local, t.levels[0])]
    for parent_level, level in zip(t.levels, t.levels[1:], strict=False):
        parents = rows(levels[-1], t.frame_parent[level] - parent_level[0])
        levels.append(product(parents, rows(local, level)))
    return jnp.concatenate(levels)


def _placements(s: Structure, of_bodies: Array, of_mocap: Array, identity: Any) -> Array:
    """Each frame's position or orientation in its parent, before its joint moves it.

    A free joint ignores its body's placement.
    """
    t = s.topology
    fixed = np.setdiff1d(np.flatnonzero(s.body_mocapid < 0), [0, *s.jnt_bodyid[t.free]])
    mocap = t.first_frame[s.body_mocapid >= 0], of_mocap
    return assemble(
        len(t.frame_parent), identity, (t.first_frame[fixed], rows(of_bodies, fixed)), mocap
    )


def _scalar_joints(model: Model, qpos: Array) -> tuple[Array, Array, Array]:
    """Axis, angle and slide of each hinge and slide joint."""
    s, t = model.structure, model.structure.topology
    displacement = rows(qpos - model.qpos0, s.jnt_qposadr[t.scalar])
    angle, slide = (
        jnp.where(t.is_hinge, displacement, 0.0),
        jnp.where(t.is_hinge, 0.0, displacement),
    )
    return rows(model.jnt_axis, t.scalar), angle[:, None], slide[:, None]


@jit
def kinematics(model: Model, configuration: Configuration) -> Kinematics:
    """Forward kinematics, as `mj_kinematics`. It is NaN if a pinned parameter has changed."""
    s, t = model.structure, model.structure.topology
    frames = len(t.frame_parent)
    qpos = jnp.where(model.pins_intact, configuration.qpos, jnp.nan)

    # Rodrigues' formula, arranged so that a pinned axis folds to a lone sine and cosine.
    axis, angle, slide = _scalar_joints(model, qpos)
    projection = outer(axis, axis)
    scalar_rot = projection + jnp.cos(angle)[..., None] * (np.eye(3) - projection)
    scalar_rot += rotations.skew(jnp.sin(angle) * axis)
    scalar_frames, quat_frames = t.joint_frame[t.scalar], t.joint_frame[t.quat_joint]
    quat_rot = rotations.to_matrix(manifold.quaternions(s, qpos))
    joint_rot = assemble(frames, np.eye(3), (scalar_frames, scalar_rot), (quat_frames, quat_rot))

    pivoted = np.concatenate([t.scalar[t.is_hinge], t.ball])
    anchor = assemble(frames, np.zeros(3), (t.joint_frame[pivoted], rows(model.jnt_pos, pivoted)))
    free = t.joint_frame[t.free], rows(qpos, span(s.jnt_qposadr[t.free], 3))
    joint_pos = assemble(frames, np.zeros(3), (scalar_frames, slide * axis), free)
    joint_pos += anchor - matvec(joint_rot, anchor)

    mocap_rot = rotations.to_matrix(rotations.normalised(configuration.mocap_quat))
    placed_rot = _placements(s, model.body_rot, mocap_rot, np.eye(3))
    placed_pos = _placements(s, model.body_pos, configuration.mocap_pos, np.zeros(3))
    rot = _compose(s, matmul(placed_rot, joint_rot), matmul)
    offset = matvec(rows(rot, t.frame_parent), placed_pos + matvec(placed_rot, joint_pos))
    pos = masked_sums(t.from_origin, offset)

    body_pos, body_rot = rows(pos, t.body_frame), rows(rot, t.body_frame)
    com = body_pos + matvec(body_rot, model.body_ipos)
    axes = _motion_axes(model, rot, pos + matvec(rot, anchor))
    origin = masked_sums(t.to_origin[t.body_frame], offset)
    return Kinematics(origin, body_pos, body_rot, com, axes)


def _motion_axes(model: Model, rot: Array, pivot: Array) -> Array:
    """(nv, 6), from each frame's orientation, and the point that its joint rotates about."""
    s, t = model.structure, model.structure.topology
    scalar_dofs, frame = s.jnt_dofadr[t.scalar], t.joint_frame[s.dof_jntid]
    # MuJoCo takes a ball joint's axes to be its body's, which later joints may have rotated.
    body_axes = rows(rot, t.body_frame[s.jnt_bodyid[t.quat_joint]]).mT
    direction = assemble(
        s.nv,
        np.zeros(3),
        (scalar_dofs, matvec(rows(rot, frame[scalar_dofs]), rows(model.jnt_axis, t.scalar))),
        (t.quat_dof, body_axes),
        (span(s.jnt_dofadr[t.free], 3), jnp.tile(np.eye(3), (len(t.free), 1))),
    )
    is_rotational = np.isin(np.arange(s.nv), [*scalar_dofs[t.is_hinge], *t.quat_dof.ravel()])[
        :, None
    ]
    angular = jnp.where(is_rotational, direction, 0.0)
    return cat(angular, jnp.where(is_rotational, cross(rows(pivot, frame), angular), direction))


@jit
def body_quaternions(model: Model, configuration: Configuration) -> Array:
    """(nbody, 4), with the signs that MuJoCo gives them."""
    s, t = model.structure, model.structure.topology
    axis, angle, _ = _scalar_joints(model, configuration.qpos)
    joint = assemble(
        len(t.frame_parent),
        rotations.IDENTITY,
        (t.joint_frame[t.scalar], cat(jnp.cos(angle / 2), jnp.sin(angle / 2) * axis)),
        (t.joint_frame[t.quat_joint], manifold.quaternions(s, configuration.qpos)),
    )
    mocap = rotations.normalised(configuration.mocap_quat)
    local = rotations.multiply(_placements(s, model.body_quat, mocap, rotations.IDENTITY), joint)
    return rows(_compose(s, local, rotations.multiply), t.body_frame)


def site_frames(model: Model, kin: Kinematics) -> tuple[Array, Array]:
    """Each site's position from its body's origin, and its rotation matrix."""
    bodies = model.structure.site_bodyid
    rot = rows(kin.rot, bodies)
    return rows(kin.pos, bodies) + matvec(rot, model.site_pos), matmul(rot, model.site_rot)


def site_quaternions(model: Model, configuration: Configuration) -> Array:
    bodies = rows(body_quaternions(model, configuration), model.structure.site_bodyid)
    return rotations.multiply(bodies, model.site_quat)


def body_twists(s: Structure, kin: Kinematics, rates: Array) -> Array:
    """(nbody, 6): J @ rates for each body, where `rates` is a joint velocity or acceleration."""
    return masked_sums(s.topology.moves, kin.axes * rates[:, None])


def spatial_accelerations(s: Structure, kin: Kinematics, qvel: Array, qacc: Array) -> Array:
    """(nbody, 6): the rate of each body's twist, as in RNEA's forward pass."""
    t, twist = s.topology, kin.axes * qvel[:, None]
    (omega, velocity), (angular, linear) = halves(masked_sums(t.moves_axis, twist)), halves(twist)
    # The velocity-product term: the parent's twist crossed with the joint's.
    bias = cat(cross(omega, angular), cross(omega, linear) + cross(velocity, angular))
    return masked_sums(t.moves, bias + kin.axes * qacc[:, None])


def ball_axis_drift(s: Structure, kin: Kinematics, qvel: Array, bodies: np.ndarray) -> Array:
    """(..., 3): a term of `mj_jacDot` @ qvel that the true acceleration of a point lacks.

    MuJoCo lets a slide move the axes of a ball joint that comes before it in the same body.
    """
    later_dofs = (s.dof_bodyid[:, None] == s.dof_bodyid) * s.topology.moves_axis.T
    later_dofs *= (s.jnt_type[s.dof_jntid] == JointType.BALL)[:, None]
    if not later_dofs.any():
        return jnp.zeros((*bodies.shape, 3))
    omega, velocity = halves(kin.axes * qvel[:, None])
    return jnp.matmul(s.topology.moves[bodies], cross(later_dofs @ velocity, omega))


def point_jacobians(
    s: Structure, kin: Kinematics, bodies: np.ndarray, points: Array
) -> tuple[Array, Array]:
    """(..., nv, 3) each: the transposed rotational and translational Jacobians of these points."""
    return at_point(s.topology.moves[bodies][..., None] * kin.axes, points[..., None, :])


def at_point(twist: Array, point: Array) -> tuple[Array, Array]:
    """A twist's angular velocity, and its linear velocity at a point measured from the origin."""
    angular, linear = halves(twist)
    return angular, linear + cross(angular, point)
