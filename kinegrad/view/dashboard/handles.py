"""Handles in the scene, by which targets are dragged and turned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kinegrad.view.dashboard.editor import ValueEditor
from kinegrad.view.dashboard.robot import BodyPoint, RobotPicture

_TARGET_COLOUR, _OBSTACLE_COLOUR = (235, 60, 160), (240, 120, 60)
_SCALE = 0.2  # of the robot's size


def _rounded(values: Any, size: float = 1.0) -> np.ndarray:
    """To about a pixel's worth of digits, so that pasted values stay short."""
    rounded: np.ndarray = np.round(np.array(values, float), 4 - int(np.round(np.log10(size))))
    return rounded


class TargetHandles:
    """All that are on the page. `index` is always that of the part of a value that one sets."""

    def __init__(self, scene: Any, picture: RobotPicture, editor: ValueEditor) -> None:
        self._scene, self._picture, self._editor = scene, picture, editor
        self._root = scene.add_frame("/world/targets", show_axes=False)
        self._count, self._riders = 0, list[tuple[Any, BodyPoint]]()
        self.points: list[np.ndarray] = []  # (k, 3) each: where the handles of points began

    def remove(self) -> None:
        self._root.remove()

    def move_with_robot(self) -> None:
        for node, anchor in self._riders:
            node.position = self._picture.position_of(anchor)

    def add_point(self, name: str, index: Any) -> Any:
        """For a point (3,), or for a path (k, 3) that moves as a whole with its first point."""
        handle, size = self._add_handle(self._root, disable_rotations=True), self._picture.size
        self._scene.add_icosphere(f"{handle.name}/point", size / 70, _TARGET_COLOUR)
        self.points.append(self._editor.values[name][index].reshape(-1, 3))
        offsets = np.zeros(3)

        def show(points: np.ndarray) -> None:
            nonlocal offsets
            handle.position = points.reshape(-1, 3)[0]
            offsets = points - handle.position

        assign = self._editor.bind(name, index, show)
        self._on_drag(handle, lambda: assign(_rounded(handle.position, size) + offsets))
        return handle

    def add_sphere(self, center: Any, name: str, index: Any) -> None:
        """Around the handle `center`, with the radius of this name."""
        style = {"opacity": 0.35, "cast_shadow": False}
        sphere = self._scene.add_icosphere(f"{center.name}/sphere", 1.0, _OBSTACLE_COLOUR, **style)
        self._editor.bind(name, index, lambda x: setattr(sphere, "scale", max(float(x), 1e-6)))

    def add_path(self, name: str) -> None:
        node, style = self._new_name(self._root), {"thickness": 2.0, "thickness_units": "screen"}
        line = self._scene.add_line_segments(node, np.zeros((1, 2, 3)), _TARGET_COLOUR, **style)

        def show(points: np.ndarray) -> None:
            line.points = np.stack([points[:-1], points[1:]], 1).astype(np.float32)

        self._editor.bind(name, ..., show)

    def add_rotation(self, name: str, index: Any, place: Any) -> None:
        """For a quaternion. place: the handle of a point, or a `BodyPoint` on the robot."""
        if isinstance(anchor := place, BodyPoint):
            position = self._picture.position_of(anchor)
            place = self._scene.add_frame(self._new_name(self._root), False, position=position)
            self._riders.append((place, anchor))
        handle = self._add_handle(place, disable_axes=True, disable_sliders=True)
        length = 0.5 * _SCALE * self._picture.size
        axes = {"axes_length": length, "axes_radius": length / 25}
        self._scene.add_frame(f"{handle.name}/axes", **axes)

        def show(quat: np.ndarray) -> None:
            if norm := np.linalg.norm(quat):
                handle.wxyz = quat / norm

        assign = self._editor.bind(name, index, show)
        self._on_drag(handle, lambda: assign(_rounded(handle.wxyz)))

    def _new_name(self, parent: Any) -> str:
        self._count += 1
        return f"{parent.name}/{self._count}"

    def _add_handle(self, parent: Any, **options: Any) -> Any:
        scale = _SCALE * self._picture.size
        return self._scene.add_transform_controls(
            self._new_name(parent), scale, depth_test=False, **options
        )

    def _on_drag(self, handle: Any, assign: Callable[[], None]) -> None:
        def dragged(event: Any) -> None:
            self._picture.is_held = event.phase != "end"
            if event.phase == "update":
                assign()

        handle.on_update(self._editor.handler(dragged))
