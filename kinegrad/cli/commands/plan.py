"""`kinegrad plan`: drive a model to a keyframe or a point, or walk it, by MPC in closed loop."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from kinegrad import checks
from kinegrad.cli import closed_loop, model_arguments, outputs, scenarios, walks
from kinegrad.cli.scenarios import Scenario
from kinegrad.dynamics.io.loading import load
from kinegrad.dynamics.system import System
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
    parser.add_argument(
        "--start", metavar="KEYFRAME", help="where to start; default: qpos0, or standing for a walk"
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--goal", metavar="KEYFRAME", help='where to end; default: "goal", the first, or qpos0'
    )
    target.add_argument(
        "--reach",
        nargs=4,
        metavar=("NAME", "X", "Y", "Z"),
        help="move a site or body to a point in the world [m]",
    )
    walk = parser.add_argument_group("to walk on two or four legs")
    walk.add_argument("--walk", type=float, metavar="SPEED", help="forward [m/s]")
    walk.add_argument("--sidestep", type=float, metavar="SPEED", help="to the left [m/s]")
    walk.add_argument("--turn", type=float, metavar="RATE", help="to the left [rad/s]")
    walk.add_argument(
        "--pose",
        nargs="+",
        metavar="VALUE",
        help="a standing pose: a keyframe's name, joint angles or a qpos; default: a keyframe",
    )
    walk.add_argument(
        "--feet",
        nargs="+",
        metavar="NAME",
        help="sites, bodies or geoms; default: the lowest limbs",
    )
    parser.add_argument(
        "--horizon",
        type=int,
        default=scenarios.DEFAULT_HORIZON,
        metavar="N",
        help="knots in each plan; default: %(default)s",
    )
    parser.add_argument(
        "--substeps", type=int, metavar="N", help="steps per knot; default: enough for 10 ms"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"time to simulate; default: 3 horizons, or a walk of {walks.DEFAULT_SECONDS:g} s",
    )
    closed_loop.add_plot_argument(parser, _DEFAULT_PLOT)
    parser.add_argument("--replay", type=Path, metavar="HTML", help="also save the motion in 3D")


def _walk(args: argparse.Namespace, sys: System) -> walks.WalkingDemo:
    if args.goal is not None or args.reach is not None:
        raise ArgumentError("A walk has no target. Drop --goal and --reach, or else the speeds.")
    pose = args.pose
    if pose is not None and len(pose) == 1:
        pose = pose[0]
    elif pose is not None:
        try:
            pose = np.array(pose, float)
        except ValueError:
            raise ArgumentError(f"--pose needs one name or some numbers, not {pose}.") from None
    command = args.walk or 0.0, args.sidestep or 0.0, args.turn or 0.0
    start = None if args.start is None else sys.state(args.start)
    title, sizes = Path(args.model).name, (args.horizon, args.substeps)
    return walks.WalkingDemo(title, sys, command, start, *sizes, pose=pose, feet=args.feet)


def _scenario(args: argparse.Namespace) -> Scenario | walks.WalkingDemo:
    sys = load(args.model, **model_arguments.load_options(args))
    title, start = Path(args.model).name, sys.state(args.start)
    horizon, substeps = checks.positive_integer("--horizon", args.horizon), args.substeps
    if substeps is not None:
        checks.positive_integer("--substeps", substeps)
    if (args.walk, args.sidestep, args.turn) != (None, None, None):
        return _walk(args, sys)
    if args.pose or args.feet:
        raise ArgumentError("--pose and --feet are for a walk. Add --walk SPEED.")
    if args.reach is None:
        goal = None if args.goal is None else sys.state(args.goal)
        return scenarios.move_to_goal(title, sys, start, goal, horizon, substeps)
    frame, *coordinates = args.reach
    try:
        point = np.array(coordinates, float)
    except ValueError:
        raise ArgumentError(f"--reach needs a name and three numbers, not {args.reach}.") from None
    return scenarios.reach_point(title, sys, start, frame, point, horizon, substeps)


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    scenario = _scenario(args)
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
