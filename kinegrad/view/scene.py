"""Record shapes and the motion of their bodies with viser, as one HTML page."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np
import trimesh

from kinegrad.view.loopback import LoopbackServer
from kinegrad.view.shapes import DrawnShape, pose_matrix

_FIELD_OF_VIEW = 0.7  # rad, from top to bottom
_TOWARDS_CAMERA = np.array([0.45, -0.82, 0.35])
_SAMPLED_FRAMES = 24  # for finding the extent of a motion


class BodyTrajectories(NamedTuple):
    times: np.ndarray  # (T,) [s]
    positions: np.ndarray  # (T, nbody, 3) [m]
    quaternions: np.ndarray  # (T, nbody, 4)


def bounding_box(
    motion: BodyTrajectories, shapes: list[DrawnShape], frames: Any, shift: np.ndarray
) -> np.ndarray:
    """(2, 3) [m]: the axis-aligned bounding box, over these frames, of all bodies but the world."""
    points = []
    for shape in [x for x in shapes if x.body] or shapes:
        if shape.mesh is not None:
            extremes = shape.mesh.vertices.min(0), shape.mesh.vertices.max(0)
            corners = np.array([*itertools.product(*np.transpose(extremes), [1.0])])
            for k in frames:
                body = pose_matrix(
                    motion.positions[k, shape.body], motion.quaternions[k, shape.body]
                )
                points.append((corners @ (body @ shape.body_from_shape).T)[:, :3] + shift[k])
    cloud = np.concatenate(points) if points else np.array([[-0.5] * 3, [0.5] * 3])
    return np.array([cloud.min(0), cloud.max(0)])


def travels_far(motion: BodyTrajectories, shapes: list[DrawnShape], body: int) -> bool:
    """Whether `body` travels farther over the ground than the size of the model."""
    low, high = bounding_box(motion, shapes, [0], np.zeros((1, 3)))
    travel = np.linalg.norm(np.ptp(motion.positions[:, body, :2], axis=0))
    return bool(travel > np.linalg.norm(high - low))


def node_path(parent: str, number: int, name: str) -> str:
    """A path in the scene graph. Slashes are removed from `name`, since they would nest nodes.

    Names need no escaping: they reach the page only as data, which it shows as text.
    """
    return f"{parent}/{number} {name.replace('/', ' ')}".rstrip()


def add_shape(scene: Any, node: str, shape: DrawnShape, size: float, extent: float) -> Any:
    """size [m]: that of the model. extent [m]: how far an infinite plane must extend."""
    pose = shape.body_from_shape
    placement = {
        "position": pose[:3, 3],
        "wxyz": trimesh.transformations.quaternion_from_matrix(pose),
    }
    rgba = np.clip(shape.rgba, 0, 1)
    colour = tuple(int(x) for x in np.round(255 * rgba[:3]))
    if shape.mesh is not None:
        vertices, faces = shape.mesh.vertices.astype(np.float32), shape.mesh.faces.astype(np.uint32)
        style = {"opacity": None if rgba[3] == 1 else float(rgba[3]), "side": "double"}
        return scene.add_mesh_simple(
            node, vertices, faces, color=colour, flat_shading=not shape.smooth, **style, **placement
        )
    # Many models give a finite plane, and then walk off it: its size is only how it is drawn.
    width, cell = 2 * max(extent, *shape.size[:2]), 10 ** np.round(np.log10(size / 5))
    lines = {"cell_size": cell, "section_size": 5 * cell, "fade_distance": 15 * size}
    return scene.add_grid(node, width, width, shadow_opacity=0.25, **lines, **placement)


def aim_camera(camera: Any, center: np.ndarray, size: float) -> None:
    """So that it shows a sphere of diameter `size` [m]."""
    camera.look_at, camera.fov = center, _FIELD_OF_VIEW
    camera.position = center + _TOWARDS_CAMERA * 0.6 * size / np.tan(camera.fov / 2)
    camera.near, camera.far = size / 100, 1000 * size


def record_page(
    names: tuple[str, ...], shapes: list[DrawnShape], motion: BodyTrajectories, followed: int
) -> str:
    """A recording cannot move the camera, so to follow a body the world moves the other way."""
    times, positions, quaternions = motion
    shift = -positions[:, followed] * [1, 1, 0]
    sampled = np.unique(np.linspace(0, len(times) - 1, _SAMPLED_FRAMES).astype(int))
    low, high = bounding_box(motion, shapes, sampled, shift)
    size = max(float(np.linalg.norm(high - low)), 1e-3)
    extent = float(np.abs(positions).max()) + 15 * size

    with contextlib.closing(LoopbackServer()) as server:  # viser records only through a server
        scene = server.scene
        aim_camera(server.initial_camera, (low + high) / 2, size)
        world = scene.add_frame("/world", show_axes=False, position=shift[0])
        frames = {
            body: scene.add_frame(
                node_path("/world", body, names[body]),
                show_axes=False,
                position=positions[0, body],
                wxyz=quaternions[0, body],
            )
            for body in sorted({shape.body for shape in shapes})
        }
        for number, shape in enumerate(shapes):
            add_shape(
                scene, node_path(frames[shape.body].name, number, shape.name), shape, size, extent
            )

        recording = server.get_scene_serializer()
        for k in range(1, len(times)):
            recording.insert_sleep(float(times[k] - times[k - 1]))
            world.position = shift[k]
            for body, frame in frames.items():
                frame.position, frame.wxyz = positions[k, body], quaternions[k, body]
        return recording.as_html()
