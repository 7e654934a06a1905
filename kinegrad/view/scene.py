"""Parts and their motion, recorded by viser as a page."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import rich
import trimesh
import viser

from kinegrad.view.shapes import Part, pose_matrix

_FIELD_OF_VIEW = 0.7  # rad, from top to bottom
_TOWARDS_CAMERA = np.array([0.45, -0.82, 0.35])
_SAMPLED_FRAMES = 24  # for finding the extent of a motion

_quiet = threading.Lock()


class Motion(NamedTuple):
    times: np.ndarray  # (T,) [s]
    positions: np.ndarray  # (T, nbody, 3) [m]
    quaternions: np.ndarray  # (T, nbody, 4)


@contextlib.contextmanager
def _recorder() -> Iterator[viser.ViserServer]:
    """viser records only through a server. This one is on loopback, is silent and ends at once."""
    console = rich.get_console()
    with _quiet:
        was_quiet, console.quiet = console.quiet, True
        try:
            server = viser.ViserServer(host="127.0.0.1", port=0, verbose=False)
            try:
                yield server
            finally:
                server.stop()
        finally:
            console.quiet = was_quiet


def _bounds(motion: Motion, parts: list[Part], frames: Any, shift: np.ndarray) -> np.ndarray:
    """(2, 3): the box about everything that is not part of the world, over these frames."""
    points = []
    for part in [x for x in parts if x.body] or parts:
        if part.mesh is not None:
            ends = part.mesh.vertices.min(0), part.mesh.vertices.max(0)
            corners = np.array([*itertools.product(*np.transpose(ends), [1.0])])
            for k in frames:
                body = pose_matrix(motion.positions[k, part.body], motion.quaternions[k, part.body])
                points.append((corners @ (body @ part.body_from_part).T)[:, :3] + shift[k])
    every = np.concatenate(points) if points else np.array([[-0.5] * 3, [0.5] * 3])
    return np.array([every.min(0), every.max(0)])


def travels_far(motion: Motion, parts: list[Part], body: int) -> bool:
    low, high = _bounds(motion, parts, [0], np.zeros((1, 3)))
    travel = np.linalg.norm(np.ptp(motion.positions[:, body, :2], axis=0))
    return bool(travel > np.linalg.norm(high - low))


def _node(parent: str, number: int, name: str) -> str:
    """Names reach the page only as data, which it shows as text. A slash would nest nodes."""
    return f"{parent}/{number} {name.replace('/', ' ')}".rstrip()


def _add(scene: Any, node: str, part: Part, size: float, reach: float) -> None:
    """size [m]: that of the model. reach [m]: how far an endless plane must extend."""
    pose = part.body_from_part
    place = {"position": pose[:3, 3], "wxyz": trimesh.transformations.quaternion_from_matrix(pose)}
    rgba = np.clip(part.rgba, 0, 1)
    colour = tuple(int(x) for x in np.round(255 * rgba[:3]))
    if part.mesh is not None:
        vertices, faces = part.mesh.vertices.astype(np.float32), part.mesh.faces.astype(np.uint32)
        style = {"opacity": None if rgba[3] == 1 else float(rgba[3]), "side": "double"}
        scene.add_mesh_simple(
            node, vertices, faces, color=colour, flat_shading=not part.smooth, **style, **place
        )
        return
    # Many models give a finite plane, and then walk off it: its size is only how it is drawn.
    width, cell = 2 * max(reach, *part.size[:2]), 10 ** np.round(np.log10(size / 5))
    lines = {"cell_size": cell, "section_size": 5 * cell, "fade_distance": 15 * size}
    scene.add_grid(node, width, width, shadow_opacity=0.25, **lines, **place)


def page(names: tuple[str, ...], parts: list[Part], motion: Motion, followed: int) -> str:
    """A recording cannot move the camera, so to follow a body the world moves the other way."""
    times, positions, quaternions = motion
    shift = -positions[:, followed] * [1, 1, 0]
    sampled = np.unique(np.linspace(0, len(times) - 1, _SAMPLED_FRAMES).astype(int))
    low, high = _bounds(motion, parts, sampled, shift)
    size = max(float(np.linalg.norm(high - low)), 1e-3)
    reach = float(np.abs(positions).max()) + 15 * size

    with _recorder() as server:
        camera, scene = server.initial_camera, server.scene
        camera.look_at, camera.fov = (low + high) / 2, _FIELD_OF_VIEW
        camera.position = camera.look_at + _TOWARDS_CAMERA * 0.6 * size / np.tan(camera.fov / 2)
        camera.near, camera.far = size / 100, 1000 * size
        world = scene.add_frame("/world", show_axes=False, position=shift[0])
        frames = {
            body: scene.add_frame(
                _node("/world", body, names[body]),
                show_axes=False,
                position=positions[0, body],
                wxyz=quaternions[0, body],
            )
            for body in sorted({part.body for part in parts})
        }
        for number, part in enumerate(parts):
            _add(scene, _node(frames[part.body].name, number, part.name), part, size, reach)

        recording = server.get_scene_serializer()
        for k in range(1, len(times)):
            recording.insert_sleep(float(times[k] - times[k - 1]))
            world.position = shift[k]
            for body, frame in frames.items():
                frame.position, frame.wxyz = positions[k, body], quaternions[k, body]
        return recording.as_html()
