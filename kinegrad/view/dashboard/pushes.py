"""The buttons that push a body, and the mouse that pulls one."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from kinegrad.dynamics.system import System
from kinegrad.view.dashboard.editor import ValueEditor
from kinegrad.view.dashboard.plant import SimulatedPlant
from kinegrad.view.dashboard.robot import RobotPicture, moving_bodies

_DURATION = 0.1  # [s]
_FLOATING_SPEED, _FIXED_SPEED = 0.5, 0.2  # [m/s] that a default push gives the robot's whole mass
_FULL_PULL = 0.3  # of the robot's size: how far the mouse is from a body to pull with all the force
_DIRECTIONS = {
    f"{sign}{name}": factor * axis
    for name, axis in zip("xyz", np.eye(3), strict=True)
    for sign, factor in (("+", 1), ("-", -1))
}


def add_pushes(
    gui: Any, editor: ValueEditor, sys: System, picture: RobotPicture, plant: SimulatedPlant
) -> None:
    bodies, names = moving_bodies(sys), sys.names("body")
    choices = {names[body] or f"body {body}": body for body in bodies}
    first = next(name for name, body in choices.items() if body == (picture.base or bodies[-1]))
    mass = float(np.asarray(sys.body_mass)[bodies].sum())
    usual = float(f"{mass * (_FLOATING_SPEED if picture.base else _FIXED_SPEED) / _DURATION:.2g}")
    step = 10.0 ** (math.floor(math.log10(usual)) - 1)

    chosen = gui.add_dropdown("body", list(choices), initial_value=first)
    ends = ((0.0, "0"), (5 * usual, f"{5 * usual:g}"))
    force = gui.add_slider("force [N]", 0.0, 5 * usual, step, usual, marks=ends)
    buttons = gui.add_button_group(f"for {_DURATION:g} s", list(_DIRECTIONS))
    hint = "Drag a body to pull it. Handles behind the robot are then out of reach."
    pulls = gui.add_checkbox("mouse pulls", False, hint=hint)

    def push(_: Any) -> None:
        plant.push(choices[chosen.value], force.value * _DIRECTIONS[buttons.value], _DURATION)

    def pull(body: int, event: Any) -> None:
        stretch = np.subtract(event.end_position, event.start_position)
        full = max(float(np.linalg.norm(stretch)), _FULL_PULL * picture.size)
        picture.is_held = event.phase != "end"
        plant.push(body, force.value * stretch / full, math.inf if picture.is_held else 0.0)

    def switch_pulls(_: Any) -> None:
        for body in bodies:
            for mesh in picture.meshes.get(body, ()):
                mesh.remove_drag_callback()
                if pulls.value:
                    mesh.on_drag(editor.handler(functools.partial(pull, body)))

    buttons.on_click(editor.handler(push))
    pulls.on_update(editor.handler(switch_pulls))
