"""MuJoCo's joints and motors for a URDF's joints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from kinegrad import checks
from kinegrad.dynamics.io.speed_limits import add_speed_limit
from kinegrad.dynamics.io.urdf import poses
from kinegrad.dynamics.io.urdf.description import SCALAR_JOINTS, UrdfJoint
from kinegrad.dynamics.io.urdf.tree import KinematicTree
from kinegrad.errors import ArgumentError

_SLIDE, _HINGE = mujoco.mjtJoint.mjJNT_SLIDE, mujoco.mjtJoint.mjJNT_HINGE
_BALL, _FREE = mujoco.mjtJoint.mjJNT_BALL, mujoco.mjtJoint.mjJNT_FREE


def parent_from_child(joint: UrdfJoint, position: float) -> np.ndarray:
    """The pose of the child link in its parent's frame, at this joint position."""
    slides = joint.kind == "prismatic"
    joint_transform = (
        poses.translation(position * joint.axis) if slides else poses.rotation(joint.axis, position)
    )
    pose: np.ndarray = joint.parent_from_child @ joint_transform
    return pose


def add_joint(body: Any, joint: UrdfJoint, qpos0: float, *, free: bool) -> None:
    """Add the MuJoCo joints that stand for one URDF joint.

    free: whether the joint is floating and its parent cannot move.
    """
    for suffix, kind, axis in [("", _FREE, np.eye(3)[2])] if free else _mujoco_joints(joint):
        added = body.add_joint(name=joint.name + suffix, type=kind, axis=axis, ref=qpos0)
        added.damping[0], added.frictionloss = joint.damping, joint.friction
        if joint.limits:
            added.range = joint.limits


def _mujoco_joints(joint: UrdfJoint) -> list[tuple[str, Any, np.ndarray]]:
    """The suffix of the name, the type and the axis of each of MuJoCo's joints."""
    x, y, z = np.eye(3)
    if joint.kind == "planar":
        first = np.eye(3)[(np.abs(joint.axis).argmax() + 1) % 3]
        first = first - (first @ joint.axis) * joint.axis
        second = np.cross(joint.axis, first)
        return [("_x", _SLIDE, first), ("_y", _SLIDE, second), ("_angle", _HINGE, joint.axis)]
    if joint.kind == "floating":
        return [("_x", _SLIDE, x), ("_y", _SLIDE, y), ("_z", _SLIDE, z), ("", _BALL, z)]
    if joint.kind == "spherical":
        return [("", _BALL, z)]
    kind = _SLIDE if joint.kind == "prismatic" else _HINGE
    return [] if joint.kind == "fixed" else [("", kind, joint.axis)]


def add_speed_limits(spec: Any, tree: KinematicTree) -> None:
    for joint in tree.joints:
        if joint.velocity:
            add_speed_limit(spec, joint.name, joint.velocity)


def add_motors(spec: Any, tree: KinematicTree, actuated: Sequence[str] | None) -> None:
    """One motor for each name, in that order. Its control is the joint's torque or force."""
    efforts = {
        joint.name + suffix: joint.effort
        for joint in tree.joints
        for suffix, kind, _ in _mujoco_joints(joint)
        if kind != _BALL and joint.kind != "floating"
    }
    if actuated is None:
        actuated = [j.name for j in tree.joints if j.kind in SCALAR_JOINTS and j.mimic is None]
    kinds = {joint.name: joint.kind for joint in tree.joints}
    for name in actuated:
        if name not in efforts and kinds.get(name, "planar") != "planar":
            raise ArgumentError(f"The joint '{name}' is {kinds[name]}. Leave it out of actuated.")
        if name not in efforts:
            raise checks.unknown_name("joint", name, efforts)
        motor = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        if effort := efforts[name]:
            motor.ctrlrange = -effort, effort
