"""`kinegrad demo`: swing up a cart-pole, move an arm and trot a quadruped, all by MPC."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from kinegrad.cli import closed_loop, outputs, scenarios
from kinegrad.cli.walks import WalkingDemo
from kinegrad.dynamics.io.loading import load
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System

_DEFAULT_PLOT, _DEFAULT_REPLAY = "kinegrad-demo.png", "kinegrad-demo.html"
_ARM_TARGET = np.array([0.3, 0.45, 0.6])  # [m], in the world frame
_TROT_SPEED = 0.5  # [m/s]
_TROT_SECONDS = 4.0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="swing up a cart-pole, move an arm, and trot a quadruped",
        description="Swing up a cart-pole, move an arm and trot a quadruped, all by MPC. Save a "
        "plot of the first two, and a 3D replay of the trot.",
    )
    parser.set_defaults(run=run)
    parser.add_argument(
        "--seconds", type=float, help="time to simulate each; default: 3 horizons, and 4 s of trot"
    )
    closed_loop.add_plot_argument(parser, _DEFAULT_PLOT)
    parser.add_argument(
        "--replay", type=Path, metavar="HTML", help=f"the trot in 3D; default: {_DEFAULT_REPLAY}"
    )


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    cartpole, arm = load("cartpole"), load("arm")
    swing_up = scenarios.move_to_goal("cartpole", cartpole, cartpole.state())
    reach = scenarios.reach_point("arm", arm, arm.state("home"), "tool", _ARM_TARGET)
    requests = [
        outputs.Output("--plot", outputs.PLOT, args.plot, _DEFAULT_PLOT),
        outputs.Output("--replay", outputs.PAGE, args.replay, _DEFAULT_REPLAY),
    ]
    paths = outputs.choose(requests, [], console)
    plot, replay = paths["--plot"], paths["--replay"]
    metrics, _ = closed_loop.drive_to_targets([swing_up, reach], args.seconds, plot, console)
    quadruped, states, metrics["quadruped"] = trot(args.seconds, console)
    outputs.save_replay(replay, quadruped, states, console)
    return {"runs": metrics, "plot": plot, "replay": replay}


def trot(seconds: float | None, console: Console) -> tuple[System, State, dict[str, Any]]:
    """Trot the built-in quadruped. Returns its system, its trajectory and the run's metrics."""
    sys = load("quadruped")
    walk = WalkingDemo("quadruped", sys, (_TROT_SPEED, 0.0, 0.0))
    return sys, *walk.run(seconds or _TROT_SECONDS, None, console)
