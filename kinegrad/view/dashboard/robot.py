"""The robot in the scene, with the paths that its plan takes."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.packing import packed, unpacked
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.queries.frames import body_poses
from kinegrad.dynamics.system import System
from kinegrad.view import scene, shapes
from kinegrad.view.dashboard.plant import Push

_PATH_COLOUR, _PUSH_COLOUR = (20, 150, 255), (230, 40, 40)
_MAX_KNOTS, _MAX_TIPS = 51, 8  # that are drawn
_MAX_QPOS = 1e10  # a state with a larger entry has diverged
_POSE_FIELDS = ("qpos", "mocap_pos", "mocap_quat")


class BodyPoint(NamedTuple):
    body: int
    offset: np.ndarray  # (3,) [m], in its frame


def anchor_of(sys: System, frame: str) -> BodyPoint:
    """The site with this name, else the body, else the geom."""
    s = sys.structure
    if frame in s.names["body"] and frame not in s.names["site"]:
        return BodyPoint(s.index("body", frame), np.zeros(3))
    k = s.index(kind := "site" if frame in s.names["site"] else "geom", frame)
    bodies, positions = getattr(s, f"{kind}_bodyid"), getattr(sys, f"{kind}_pos")
    return BodyPoint(int(bodies[k]), np.asarray(positions)[k])


def moving_bodies(sys: System) -> list[int]:
    s = sys.structure
    return [*map(int, np.flatnonzero(s.topology.body_ancestors[:, s.jnt_bodyid].any(1)))]


def _tips(sys: System) -> list[BodyPoint]:
    """At the end of each limb, the geom, site or centre of mass that lies farthest out."""
    s = sys.structure
    bodies = np.concatenate([s.geom_bodyid, s.site_bodyid, np.arange(s.nbody)])
    points = np.concatenate([*map(np.asarray, (sys.geom_pos, sys.site_pos, sys.body_ipos))])
    ends = [body for body in moving_bodies(sys) if body not in s.body_parentid][:_MAX_TIPS]
    return [BodyPoint(k, max(points[bodies == k], key=lambda x: float(x @ x))) for k in ends]


def _rotated(quats: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quats[..., 1:], vectors)
    result: np.ndarray = vectors + quats[..., :1] * twice + np.cross(quats[..., 1:], twice)
    return result


@jax.jit
def _poses(sys: System, states: State) -> Any:
    return body_poses(unpacked(sys), states)


class RobotPicture:
    """Building it compiles all that `draw` needs.

    base: the floating base, or 0. size [m]: the robot's. meshes: each body's nodes in the scene.
    follows: whether the base stays in the middle, unless a handle `is_held` by the mouse.
    """

    def __init__(self, server: Any, sys: System, start: State, horizon: int) -> None:
        self._server, self._sys, self._packed = server, sys, packed(sys)
        self._knots = np.linspace(0, horizon, min(horizon + 1, _MAX_KNOTS)).round().astype(int)
        self._states = jax.tree.map(lambda x: np.stack([x] * (1 + len(self._knots))), start)
        self._locate(start, None)
        bases = sys.jnt_bodyid[floating_joints(sys.structure)]
        self.base, self.follows, self.is_held = int(bases[0]) if len(bases) else 0, False, False
        self._origin = self._positions[0, self.base].copy()
        self._drawn = shapes.drawn_shapes(sys)
        motion = scene.BodyTrajectories(np.zeros(1), self._positions, self._quats)
        self._box = scene.bounding_box(motion, self._drawn, [0], np.zeros((1, 3)))
        self.size = max(float(np.linalg.norm(self._box[1] - self._box[0])), 1e-3)
        self._add_nodes()
        self.trace(())

    def aim_camera(self, points: list[np.ndarray]) -> None:
        """At the robot and those of these points (k, 3) that are near, with room to move."""
        cloud, middle = np.concatenate([self._box, *points]), self._box.mean(0)
        cloud = cloud[np.linalg.norm(cloud - middle, axis=1) < 5 * self.size]
        low, high = cloud.min(0), cloud.max(0)
        size = 1.5 * float(np.linalg.norm(high - low))
        scene.aim_camera(self._server.initial_camera, (low + high) / 2, max(size, self.size))

    def trace(self, frames: Iterable[str]) -> None:
        """Draw the paths of these frames. Those of limbs are added if it floats or has none."""
        anchors = [anchor_of(self._sys, frame) for frame in frames]
        if self.base or not anchors:
            anchors += [*_tips(self._sys), BodyPoint(self.base, np.zeros(3))]
        self._traced = [x.body for x in anchors], np.array([x.offset for x in anchors])

    def position_of(self, anchor: BodyPoint) -> np.ndarray:
        body, offset = anchor
        return np.asarray(self._positions[0, body] + _rotated(self._quats[0, body], offset))

    def draw(self, state: State, planned: State | None, push: Push | None) -> None:
        if not np.all(np.abs(np.asarray(state.qpos)) < _MAX_QPOS):
            return  # the last picture stays, and `health` tells of the bad measurement
        self._locate(state, planned)
        with self._server.atomic():
            if self.follows and not self.is_held:
                self._world.position = (self._origin - self._positions[0, self.base]) * [1, 1, 0]
            for body, frame in self._frames.items():
                frame.position, frame.wxyz = self._positions[0, body], self._quats[0, body]
                time.sleep(0)  # lets a control loop that waits for the GIL have it
            for grid, home in self._floors:  # by whole sections, so that the lines seem still
                shift = np.round(self._world.position / grid.section_size) * grid.section_size
                grid.position = home - shift
            self._draw_paths(planned is not None)
            self._draw_push(push)

    def _locate(self, state: State, planned: State | None) -> None:
        """The poses of the bodies: now, and then at the plan's knots."""
        fields = {}
        for name in _POSE_FIELDS:
            fields[name] = rows = getattr(self._states, name).copy()
            if np.shape(now := getattr(state, name)) == rows.shape[1:]:
                rows[:] = np.asarray(now)
        if planned is not None:
            fields["qpos"][1:] = planned.qpos[self._knots]
        poses = _poses(self._packed, dataclasses.replace(self._states, **fields))
        self._positions, self._quats = (np.asarray(x).astype(float) for x in poses)

    def _add_nodes(self) -> None:
        api, names = self._server.scene, self._sys.names("body")
        self._world = api.add_frame("/world", show_axes=False)
        self._frames = {
            body: api.add_frame(
                scene.node_path("/world", body, names[body]),
                show_axes=False,
                position=self._positions[0, body],
                wxyz=self._quats[0, body],
            )
            for body in sorted({shape.body for shape in self._drawn})
        }
        self.meshes: dict[int, list[Any]] = {}
        self._floors, extent = [], float(np.abs(self._box).max()) + 15 * self.size
        for number, shape in enumerate(self._drawn):
            path = scene.node_path(self._frames[shape.body].name, number, shape.name)
            node = scene.add_shape(api, path, shape, self.size, extent)
            if shape.mesh is not None:
                self.meshes.setdefault(shape.body, []).append(node)
            elif not shape.body and np.allclose(shape.body_from_shape[:3, :3], np.eye(3)):
                self._floors.append((node, node.position.copy()))
        if all(shape.mesh is not None for shape in self._drawn):
            self._add_grid()
        line, style = np.zeros((1, 2, 3)), {"thickness": 3.0, "thickness_units": "screen"}
        self._paths = api.add_line_segments("/world/plan", line, _PATH_COLOUR, **style)
        shaft = self.size / 80
        sizes = {"shaft_radius": shaft, "head_radius": 2.5 * shaft, "head_length": 6 * shaft}
        self._arrow = api.add_arrows("/world/push", line, _PUSH_COLOUR, **sizes, visible=False)

    def _add_grid(self) -> None:
        """Below a robot that has no floor, to judge depth by."""
        cell = 10 ** np.round(np.log10(self.size / 5))
        lines = {"cell_size": cell, "section_size": 5 * cell, "fade_distance": 6 * self.size}
        pale = {"cell_color": (228,) * 3, "section_color": (200,) * 3}
        place, width = (0.0, 0.0, min(self._box[0, 2], 0.0)), 30 * self.size
        self._server.scene.add_grid("/world/grid", width, width, **lines, **pale, position=place)

    def _draw_paths(self, has_plan: bool) -> None:
        bodies, offsets = self._traced
        points = self._positions[1:, bodies] + _rotated(self._quats[1:, bodies], offsets)
        self._paths.visible = has_plan and bool(np.isfinite(points).all())
        if self._paths.visible:
            segments = np.stack([points[:-1], points[1:]], 2)
            self._paths.points = segments.reshape(-1, 2, 3).astype(np.float32)

    def _draw_push(self, push: Push | None) -> None:
        self._arrow.visible = push is not None and bool(push.force.any())
        if push and self._arrow.visible:
            start = self.position_of(
                BodyPoint(push.body, np.asarray(self._sys.body_ipos)[push.body])
            )
            end = start + 0.4 * self.size * push.force / np.linalg.norm(push.force)
            self._arrow.points = np.array([[start, end]], np.float32)
