"""`kinegrad plan`: drive a model to a keyframe or a point, or walk it, by MPC in closed loop."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from kinegrad.cli import closed_loop, control_arguments, model_arguments, outputs, walks

_DEFAULT_PLOT = "kinegrad-plan.png"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="drive a model to its goal, or make it walk, in closed loop",
        description="Drive a model to a keyframe or a point, or make it walk, replanning at every "
        "knot. Print the planning time and the distance left or speed reached, and save a plot.",
    )
    parser.set_defaults(run=run)
    model_arguments.add_arguments(parser)
    control_arguments.add_arguments(parser)
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"time to simulate; default: 3 horizons, or a walk of {walks.DEFAULT_SECONDS:g} s",
    )
    closed_loop.add_plot_argument(parser, _DEFAULT_PLOT)
    parser.add_argument("--replay", type=Path, metavar="HTML", help="also save the motion in 3D")


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    scenario = control_arguments.scenario(args)
    requests = [
        outputs.Output("--plot", outputs.PLOT, args.plot, _DEFAULT_PLOT),
        outputs.Output("--replay", outputs.PAGE, args.replay),
    ]
    paths = outputs.choose(requests, model_arguments.input_files(args.model), console)
    plot, replay = paths["--plot"], paths.get("--replay")
    results: dict[str, Any] = {"plot": plot, "replay": replay}
    if isinstance(scenario, walks.WalkingDemo):
        states, walked = scenario.run(args.seconds, plot, console)
        scenario = scenario.scenario
        metrics, results["passed"] = {scenario.title: walked}, not walked["fell"]
    else:
        metrics, (states,) = closed_loop.drive_to_targets([scenario], args.seconds, plot, console)
    if replay:
        outputs.save_replay(replay, scenario.sys, states, console)
    return {"runs": metrics} | results
