"""Build the `mujoco.MjModel` of a URDF, stage by stage."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.io.urdf import body_inertias, joints, mimics, mujoco_element, poses
from kinegrad.dynamics.io.urdf.description import read_joint, read_link
from kinegrad.dynamics.io.urdf.document import robot_element
from kinegrad.dynamics.io.urdf.geometry import collisions
from kinegrad.dynamics.io.urdf.geometry.collisions import UrdfShape
from kinegrad.dynamics.io.urdf.geometry.mesh_paths import MeshFinder
from kinegrad.dynamics.io.urdf.options import UrdfOptions, actuated_joints, package_folders
from kinegrad.dynamics.io.urdf.tree import WORLD, KinematicTree, build_tree
from kinegrad.errors import KinegradWarning, ModelError


def read_urdf(path: Path, options: UrdfOptions, *, meshes: bool) -> Any:
    """The file's `mujoco.MjModel`. meshes: whether to read collision meshes."""
    options.check_values()
    folders, actuated = package_folders(options.package_dirs), actuated_joints(options.actuated)
    try:
        robot = robot_element(path.read_bytes())
        links = [read_link(element) for element in robot.findall("link")]
        tree = build_tree(
            links, [read_joint(e) for e in robot.findall("joint")], options.floating_base
        )
        tree, qpos0 = mimics.reconcile_limits(tree)
        settings, spec = mujoco_element.read_settings(robot), mujoco_element.empty_spec(robot)
        filenames = (mesh.get("filename", "") for mesh in robot.findall("link/collision//mesh"))
        finder = MeshFinder(path, folders, filenames, settings) if meshes else None
        shapes = collisions.read_shapes(tree, finder)

        bodies = _add_bodies(spec, tree, qpos0, shapes if options.floor else [])
        messages = mujoco_element.ignored_parts(robot) + poses.unknown_attributes(robot)
        messages += body_inertias.add_inertias(bodies, tree, settings)
        mimics.add_equalities(spec, tree)
        joints.add_motors(spec, tree, actuated)
        for motor in spec.actuators:
            spec.joint(motor.target).armature = float(options.armature or 0.0)
        joints.add_speed_limits(spec, tree)
        if options.floor:
            collisions.add_floor(spec)
        collisions.add_geoms(spec, bodies, shapes)
        collisions.exclude_neighbours(spec, tree, shapes)
        m = _compile(spec)
        body_inertias.check_every_joint_moves_mass(m)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    for message in messages:
        warnings.warn(f"{path}: {message}", KinegradWarning, stacklevel=4)
    return m


def _add_bodies(
    spec: Any, tree: KinematicTree, qpos0: dict[str, float], above_floor: list[UrdfShape]
) -> dict[str, Any]:
    """One body for each link, by name. A free body starts high enough to clear `above_floor`."""
    weld_roots = tree.weld_roots()
    bodies, world_from = {WORLD: spec.worldbody}, {WORLD: np.eye(4)}
    free_root: dict[str, str | None] = {WORLD: None}
    for joint in tree.joints:
        link, pose = joint.child, joints.parent_from_child(joint, qpos0[joint.name])
        world_from[link] = world_from[joint.parent] @ pose
        free = joint.kind == "floating" and weld_roots[joint.parent] == WORLD
        free_root[link] = link if free else free_root[joint.parent]
        # MuJoCo allows a free joint only on a child of the world.
        parent, pose = (WORLD, world_from[link]) if free else (joint.parent, pose)
        bodies[link] = bodies[parent].add_body(
            name=link, pos=pose[:3, 3], quat=poses.quaternion(pose), explicitinertial=True
        )
        bodies[link].ipos = np.zeros(3)
        joints.add_joint(bodies[link], joint, qpos0[joint.name], free=free)
    for shape in above_floor:
        if (root := free_root[shape.link]) is not None:
            clear_height = world_from[root][2, 3] - shape.min_height(world_from[shape.link])
            bodies[root].pos[2] = max(bodies[root].pos[2], clear_height)
    return bodies


def _compile(spec: Any) -> Any:
    try:
        return spec.compile()
    except (ValueError, mujoco.FatalError) as error:
        reason = " ".join(str(error).removeprefix("Error:").split())
        raise ModelError(
            f"MuJoCo refuses the model: {reason}. Correct it and load again."
        ) from None
