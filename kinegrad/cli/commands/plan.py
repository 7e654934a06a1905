"""`kinegrad plan`: drive a model to a keyframe or a point, or walk it, by MPC in closed loop."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from rich.console import Console

from kinegrad import view
from kinegrad.cli import closed_loop, control_arguments, model_arguments, outputs, walks
from kinegrad.errors import ArgumentError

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
    live = parser.add_argument_group("to watch and tune it in a browser")
    live.add_argument(
        "--live", action="store_true", help="serve a page on 127.0.0.1 until Ctrl-C, or --seconds"
    )
    live.add_argument("--port", type=int, help="default: 8080, or a free one if that is taken")


def _run_live(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    if args.plot or args.replay:
        raise ArgumentError("--live saves no file. Drop --plot and --replay, or else --live.")
    if args.seconds is not None and not 0 < args.seconds < math.inf:
        raise ArgumentError(f"--seconds must be a positive number, not {args.seconds}.")
    scenario = control_arguments.scenario(args)
    if isinstance(scenario, walks.WalkingDemo):
        scenario = scenario.scenario
    console.print(f"{scenario.title}: compiling")
    port = {} if args.port is None else {"port": args.port}
    with view.live(closed_loop.controller_for(scenario), state=scenario.start, **port) as page:
        page.wait(args.seconds)
    console.print(page.code)
    return {"url": page.url, "code": page.code}


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    if args.live:
        return _run_live(args, console)
    if args.port is not None:
        raise ArgumentError("--port is for the live view. Add --live.")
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
