"""Chooses the widgets for each value that is no weight, by its name and shape (docs/tuning.md)."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

import numpy as np

from kinegrad.dynamics.model.enums import JointType
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.system import System
from kinegrad.view.dashboard.editor import ValueEditor
from kinegrad.view.dashboard.handles import TargetHandles
from kinegrad.view.dashboard.robot import BodyPoint, anchor_of
from kinegrad.view.dashboard.subject import Knob
from kinegrad.view.dashboard.weights import MAX_ENTRIES

_MAX_HANDLES = 12  # for the samples of one reference. A longer one moves as a whole.
_POINTS = ("reach.target", "center_of_mass.target", "clearance.center")
_VECTORS = (*_POINTS, "upright.axis", "upright.toward", "velocity.target")
_POSES = ("goal.qpos", "goal.target.qpos", "state.target.qpos", "posture.target")
_LENGTHS = ("height.target", "clearance.radius", "distance.target")
_RANGES = {
    "walking.velocity": (-1.5, 1.5),
    "walking.turn": (-2.0, 2.0),
    **dict.fromkeys(("walking.duty", "gait.duty"), (0.05, 0.95)),
    **dict.fromkeys(("walking.phases", "gait.phases"), (0.0, 1.0)),
}
_FACTORS = {  # ranges, as multiples of the first value
    **dict.fromkeys(("walking.frequency", "gait.frequency"), (0.25, 2.5)),
    **dict.fromkeys(("walking.lift", "gait.lift"), (0.0, 3.0)),
}
_DISTANT = ("qvel", "act", "phases", "times", "values", "axis", "reference")  # folded at first


def _kind(name: str) -> str:
    """A name without what tells equal kinds apart: "final.reach_2.target" is "reach.target"."""
    return re.sub(r"^(final|constraints)\.|_\d+(?=\.|$)", "", name)


class TargetWidgets:
    """size [m]: that of the robot."""

    def __init__(
        self, gui: Any, editor: ValueEditor, handles: TargetHandles, sys: System, size: float
    ) -> None:
        self._gui, self._editor, self._handles = gui, editor, handles
        self._sys, self._size = sys, size

    def add(self, name: str, knob: Knob) -> None:
        kind, value = _kind(name), self._editor.values[name]
        if kind.removesuffix(".values") in _POINTS:
            self._add_points(name, kind, value)
        elif kind == "orientation.target" and knob.frame:
            self._handles.add_rotation(name, ..., anchor_of(self._sys, knob.frame))

        if not value.ndim:
            self._add_entry(name, kind, (), name)
        elif value.shape == (3,) and kind.endswith(_VECTORS):
            self._add_vector(name, ..., name)
        else:
            is_open = not kind.endswith(_DISTANT) and (value.size <= 4 or kind == "goal.qpos")
            with self._gui.add_folder(name, expand_by_default=is_open):
                self._add_array(name, kind, knob, value)

    def _add_points(self, name: str, kind: str, value: np.ndarray) -> None:
        is_path, radius = kind.endswith(".values"), name.removesuffix("center") + "radius"
        if is_path and len(value) > 1:
            self._handles.add_path(name)
        if is_path and len(value) > _MAX_HANDLES:
            self._handles.add_point(name, ...)
            return
        for row in np.ndindex(value.shape[:-1]):
            handle = self._handles.add_point(name, row)
            if (radii := self._editor.values.get(radius)) is not None:
                self._handles.add_sphere(handle, radius, row[: radii.ndim])

    def _add_array(self, name: str, kind: str, knob: Knob, value: np.ndarray) -> None:
        s, labels = self._sys.structure, None
        if kind in _POSES and self._add_pose(name, kind, knob, len(value)):
            return
        if value.size > MAX_ENTRIES:
            self._gui.add_markdown(f"These {value.size} numbers can be tuned from Python.")
            return
        if kind == "walking.velocity":
            labels = ["forward", "left"]
        elif kind.endswith(("qvel", "max_speed")) and value.shape == (s.nv,):
            labels = [self._joint_name(joint) for joint in s.dof_jntid]
        elif kind == "effort.reference" and value.shape == (s.nu,):
            labels = list(s.names["actuator"])
        for index in np.ndindex(value.shape):
            self._add_entry(name, kind, index, (labels and labels[index[0]]) or str(list(index)))

    def _joint_name(self, joint: int) -> str:
        return self._sys.names("joint")[joint] or f"joint {joint}"

    def _add_pose(self, name: str, kind: str, knob: Knob, length: int) -> bool:
        """Whether the value is a `qpos`, or the part of one for its term's joints."""
        s, joints = self._sys.structure, list(range(self._sys.structure.njnt))
        if knob.joints is not None:
            joints = [s.index("joint", joint) for joint in knob.joints]
        elif kind == "posture.target":
            joints = np.flatnonzero(~floating_joints(s)).tolist()
        widths = np.diff([*s.jnt_qposadr, s.nq])[joints]
        if length not in (s.nq, widths.sum()):
            return False
        starts = s.jnt_qposadr[joints] if length == s.nq else np.cumsum(widths) - widths
        for joint, start in zip(joints, starts.tolist(), strict=True):
            self._add_joint(name, joint, start)
        return True

    def _add_joint(self, name: str, joint: int, start: int) -> None:
        s, label = self._sys.structure, self._joint_name(joint)
        if (kind := s.jnt_type[joint]) == JointType.FREE:
            point = self._handles.add_point(name, slice(start, start + 3))
            self._handles.add_rotation(name, slice(start + 3, start + 7), point)
            self._add_vector(name, slice(start, start + 3), label)
        elif kind == JointType.BALL:
            pivot = BodyPoint(int(s.jnt_bodyid[joint]), np.asarray(self._sys.jnt_pos)[joint])
            self._handles.add_rotation(name, slice(start, start + 4), pivot)
        else:
            reach = math.pi if kind == JointType.HINGE else self._size
            middle = float(self._editor.values[name][start])
            low, high = np.asarray(self._sys.jnt_range)[joint].tolist()
            if not s.jnt_limited[joint]:
                low, high = middle - reach, middle + reach
            self._add_slider(name, start, label, low, high)

    def _add_entry(self, name: str, kind: str, index: Any, label: str) -> None:
        value = float(self._editor.values[name][index])
        if kind in _RANGES:
            self._add_slider(name, index, label, *_RANGES[kind])
        elif kind in _FACTORS and value:
            self._add_slider(name, index, label, *(value * x for x in _FACTORS[kind]))
        elif kind in _LENGTHS:
            self._add_slider(name, index, label, 0.0, 2 * abs(value) or self._size)
        else:
            self._add_number(name, index, label)

    def _add_slider(self, name: str, index: Any, label: str, low: float, high: float) -> None:
        digits = 2 - math.floor(math.log10(high - low))
        low, high = round(low, digits), round(high, digits)
        ends = ((low, f"{low:g}"), (high, f"{high:g}"))
        slider = self._gui.add_slider(label, low, high, 10.0**-digits, low, marks=ends, hint=name)

        def show(value: np.ndarray) -> None:
            slider.min, slider.max = min(low, float(value)), max(high, float(value))
            slider.value = float(value)

        assign = self._editor.bind(name, index, show)
        slider.on_update(self._editor.handler(lambda _: assign(slider.value)))

    def _add_number(self, name: str, index: Any, label: str) -> None:
        """As text, since viser's field for numbers takes no `inf`, no exponent and few digits."""
        with self._gui.add_form(None) as form:  # so that a number applies only once it is whole
            field = self._gui.add_text(label, "", hint=f"{name}. Enter applies it.")

        def show(value: np.ndarray) -> None:
            field.value = f"{value:.6g}"

        def entered(_: Any) -> None:
            self._editor.refusal = f"{name} must be a number, not {field.value!r}."
            with contextlib.suppress(ValueError):
                assign(float(field.value))
            if self._editor.refusal:
                show(self._editor.values[name][index])

        assign = self._editor.bind(name, index, show)
        form.on_submit(self._editor.handler(entered))

    def _add_vector(self, name: str, index: Any, label: str) -> None:
        with self._gui.add_form(None) as form:
            field = self._gui.add_vector3(label, (0.0,) * 3, step=0.001, hint="Enter applies it.")
        assign = self._editor.bind(name, index, lambda x: setattr(field, "value", (*x.tolist(),)))
        form.on_submit(self._editor.handler(lambda _: assign(field.value)))
