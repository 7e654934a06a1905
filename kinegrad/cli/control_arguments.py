"""The arguments that say what a controller is to do, which `plan` and `export` share."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from kinegrad import checks
from kinegrad.cli import model_arguments, scenarios, walks
from kinegrad.cli.scenarios import Scenario
from kinegrad.dynamics.io.loading import load
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    model_arguments.add_stance_arguments(walk)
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


def _walk(args: argparse.Namespace, sys: System) -> walks.WalkingDemo:
    if args.goal is not None or args.reach is not None:
        raise ArgumentError("A walk has no target. Drop --goal and --reach, or else the speeds.")
    command = args.walk or 0.0, args.sidestep or 0.0, args.turn or 0.0
    start = None if args.start is None else sys.state(args.start)
    title, sizes = Path(args.model).name, (args.horizon, args.substeps)
    return walks.WalkingDemo(title, sys, command, start, *sizes, **model_arguments.stance(args))


def scenario(args: argparse.Namespace) -> Scenario | walks.WalkingDemo:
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
