"""A walk in closed loop and its report, for `plan --walk` and `demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from kinegrad.cli import closed_loop, outputs
from kinegrad.cli.scenarios import DEFAULT_HORIZON, Scenario
from kinegrad.control.costs import defaults
from kinegrad.control.costs.walking.assembly import walking
from kinegrad.dynamics.legged.legs import Legs
from kinegrad.dynamics.legged.posed_system import rotation_matrix
from kinegrad.dynamics.legged.stances import standing_legs
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.frames import body_poses
from kinegrad.dynamics.system import System

DEFAULT_SECONDS = 6.0
_FALLEN_TILT, _FALLEN_HEIGHT = 1.0, 0.4  # [rad]; the base over the feet, as a share of the pose's


class WalkingDemo:
    """command: the speeds forward and to the left [m/s], and the rate of turn [rad/s].

    stance: the `pose` and `feet` of `costs.walking`. By default the robot starts in that pose.
    """

    def __init__(
        self,
        title: str,
        sys: System,
        command: tuple[float, float, float],
        start: State | None = None,
        horizon: int = DEFAULT_HORIZON,
        substeps: int | None = None,
        **stance: Any,
    ) -> None:
        self.command, self.legs = np.array(command), standing_legs(sys, **stance)
        options = {
            "horizon": horizon,
            "substeps": substeps or defaults.default_substeps(sys),
            "cost": walking(sys, command[:2], command[2], **stance),
            "first_iterations": None,  # the controller's own budget
            "max_iterations": None,
        }
        start = sys.state(qpos=self.legs.qpos) if start is None else start
        self.scenario = Scenario(title, sys, start, options, self._velocity_error, "m/s")

    def _velocity_error(self, states: State) -> np.ndarray:
        rates = _base_motion(self.scenario.sys, self.legs, states)[0]
        errors = np.linalg.norm(rates[:, :2] - self.command[:2], axis=1)
        return np.append(errors[0], errors)

    def run(
        self, seconds: float | None, plot: Path | None, console: Console
    ) -> tuple[State, dict[str, Any]]:
        """Simulate, and print the mean speeds of the second half. Returns states and metrics."""
        scenario, seconds = self.scenario, DEFAULT_SECONDS if seconds is None else seconds
        closed_loop.check_duration(scenario, seconds)
        result = closed_loop.simulate(scenario, seconds, console)
        time = np.asarray(result.states.time)
        rates, fallen = _base_motion(scenario.sys, self.legs, result.states)
        half = len(rates) // 2
        speed, sidestep, turn = rates[half:].mean(0)
        bodies = scenario.sys.names("body")
        console.print(
            f"{result.describe_setup(scenario)}\n"
            f"  feet         {', '.join(bodies[k] or f'body {k}' for k in self.legs.feet)}\n"
            f"{result.describe_replanning()}\n"
            f"  speed        {speed:.3f} m/s over the last {time[-1] - time[half]:.3g} s, "
            f"for a command of {self.command[0]:g}\n"
            f"  sidestep     {sidestep:.3f} m/s, for a command of {self.command[1]:g}\n"
            f"  turn         {turn:.3f} rad/s, for a command of {self.command[2]:g}"
        )
        if fallen.any():
            console.print(f"  The robot fell at {time[fallen.argmax()]:.2f} s.")
        if plot:
            from kinegrad.view import plots  # matplotlib is slow to import

            motion = {
                scenario.title: (scenario.sys, result.states, scenario.distance(result.states))
            }
            label = "error of velocity [m/s]"
            outputs.save(plot, lambda path: plots.save_motions(path, motion, label), console)
            console.print(f"Saved {plot}")
        speeds = {"speed": speed, "sidestep": sidestep, "turn": turn, "fell": bool(fallen.any())}
        return result.states, result.metrics() | speeds


def _base_motion(sys: System, legs: Legs, states: State) -> tuple[np.ndarray, np.ndarray]:
    """The rates (T - 1, 3) that a command sets, over each step, and whether it has fallen (T,)."""
    xpos, xquat = map(np.asarray, body_poses(sys, states))
    axes = _rotation(xquat[:, legs.base]) @ legs.axes
    yaw = np.unwrap(np.arctan2(axes[:, 1, 0], axes[:, 0, 0]))
    travel = np.diff(xpos[:, legs.base, :2] @ [1, 1j]) * np.exp(-1j * yaw[1:])
    rates = np.column_stack([travel.real, travel.imag, np.diff(yaw)]) / sys.timestep
    feet = [
        xpos[:, foot] + _rotation(xquat[:, foot]) @ point
        for foot, point in zip(legs.feet, legs.points, strict=True)
    ]
    height = xpos[:, legs.base, 2] - np.min(feet, 0)[:, 2]
    return rates, (axes[:, 2, 2] < np.cos(_FALLEN_TILT)) | (height < _FALLEN_HEIGHT * legs.height)


def _rotation(quats: np.ndarray) -> np.ndarray:
    return np.array([rotation_matrix(quat) for quat in quats])
