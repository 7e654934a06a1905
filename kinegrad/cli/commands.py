"""Arguments, and what each subcommand prints."""

from __future__ import annotations

import argparse
import math
import re
import statistics
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich.console import Console

from kinegrad import archives, checks, mpc
from kinegrad.cli import closed_loop, identification, learning, trot
from kinegrad.cli.closed_loop import Task
from kinegrad.control import defaults
from kinegrad.dynamics import manifold, queries
from kinegrad.dynamics.contact.pairs import COLLISIONS
from kinegrad.dynamics.loading import builtin_models, load, read_model
from kinegrad.dynamics.state import State
from kinegrad.errors import ArgumentError, KinegradError
from kinegrad.view import playback

_DEMO = (
    ["cartpole"],
    ["arm", "--start", "home", "--reach", "tool", "0.3", "0.45", "0.6"],
)
# How errors name the arguments of `load`, and the flag for each.
_FLAGS = {
    r'collisions="none"': "--collisions none",
    r'collisions="world" or "none"': "--collisions world",
    r"\bfloating_base(=True|(?= applies))": "--floating-base",
    r"\bfloor(?= applies)": "--floor",
    r"\bpackage_dirs\b": "--package-dir",
    r"\btime_unit\b=?": "--time-unit",
    r'decimal="\."|decimal=(?=\.$)': "--decimal",
}


def _add_model_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "model", help=f"an MJCF or URDF file, or one of: {', '.join(builtin_models())}"
    )
    command.add_argument("--collisions", choices=COLLISIONS, default="all", help="default: all")
    urdf = command.add_argument_group("for a URDF")
    urdf.add_argument("--floating-base", action="store_true", help="give the base a free joint")
    urdf.add_argument("--floor", action="store_true", help="add a plane at z = 0")
    urdf.add_argument(
        "--package-dir", action="append", metavar="FOLDER", help="where meshes are; may be repeated"
    )
    urdf.add_argument(
        "--actuated", nargs="+", metavar="JOINT", help="default: all that mimic no other joint"
    )


def _load_options(args: argparse.Namespace) -> dict[str, Any]:
    names = ("collisions", "floating_base", "floor", "actuated")
    return {name: getattr(args, name) for name in names} | {"package_dirs": args.package_dir}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kinegrad", description="Differentiable physics and control.")
    parser.add_argument("--version", action="version", version=metadata.version("kinegrad"))
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="swing up a cart-pole, move an arm, and trot a quadruped"
    )
    plan = commands.add_parser("plan", help="drive a model to its goal in closed loop")
    _add_model_arguments(plan)
    plan.add_argument("--start", metavar="KEYFRAME", help="default: qpos0")
    target = plan.add_mutually_exclusive_group()
    target.add_argument("--goal", metavar="KEYFRAME", help='default: "goal", the first, or qpos0')
    target.add_argument(
        "--reach", nargs=4, metavar=("NAME", "X", "Y", "Z"), help="move a site or body to a point"
    )
    plan.add_argument("--horizon", type=int, default=50, help="knots in each plan; default: 50")
    plan.add_argument("--substeps", type=int, help="steps per knot; default: enough for 10 ms")
    check = commands.add_parser("check", help="compare steps and gradients with MuJoCo's")
    _add_model_arguments(check)
    check.add_argument("--states", type=int, default=200, help="how many to compare; default: 200")
    for name, command in (("demo", demo), ("plan", plan)):
        command.add_argument("--seconds", type=float, help="time to simulate; default: 3 horizons")
        default = Path(f"kinegrad-{name}.png")
        command.add_argument("--plot", type=Path, default=default, help=f"default: {default}")
    page = Path("kinegrad-demo.html")
    demo.add_argument("--replay", type=Path, default=page, help=f"of the trot; default: {page}")
    plan.add_argument("--replay", type=Path, metavar="HTML", help="also save the motion in 3D")
    learning.add_commands(commands)
    identify = commands.add_parser("identify", help="fit a model's parameters to logs")
    _add_model_arguments(identify)
    identification.add_arguments(identify)
    return parser


def _task(args: argparse.Namespace) -> Task:
    sys = load(args.model, **_load_options(args))
    title, start = Path(args.model).name, sys.state(args.start)
    substeps = defaults.default_substeps(sys) if args.substeps is None else args.substeps
    options: dict[str, Any] = {
        "horizon": checks.positive_integer("--horizon", args.horizon),
        "substeps": checks.positive_integer("--substeps", substeps),
    }
    if args.reach is None:
        goal = mpc.default_goal(sys) if args.goal is None else sys.state(args.goal)
        apart = jax.vmap(lambda q: manifold.position_difference(sys.structure, q, goal.qpos))

        def largest_error(states: State) -> Any:
            return np.abs(jax.jit(apart)(states.qpos)).max(-1, initial=0)

        return Task(title, sys, start, options | {"goal": goal}, largest_error, "m or rad")

    frame, *coordinates = args.reach
    try:
        point = np.array(coordinates, float)
    except ValueError:
        raise ArgumentError(f"--reach needs a name and three numbers, not {args.reach}.") from None
    dt = substeps * sys.timestep
    running, final = defaults.reach_costs(sys, start, frame, point, args.horizon, dt)

    def distance(states: State) -> Any:
        return np.linalg.norm(queries.of_frame(sys, states, frame, "position") - point, axis=-1)

    return Task(title, sys, start, options | {"cost": running, "final_cost": final}, distance, "m")


def _run(tasks: Sequence[Task], args: argparse.Namespace, console: Console) -> None:
    from kinegrad.view import plots  # matplotlib is slow to import

    seconds, plot = args.seconds, args.plot
    plots.check_destination(plot)
    if args.replay:
        archives.check_destination(args.replay, "run.html")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"--seconds must be a positive number, not {seconds}.")
    motions = {}
    for task in tasks:
        span = task.options["horizon"] * task.options["substeps"] * task.sys.timestep
        outcome = closed_loop.run(task, seconds or 3 * span, console)
        first, distance = outcome.first, task.distance(outcome.states)
        status = mpc.Status(int(first.status)).name.lower().replace("_", " ")
        console.print(
            f"{task.title}: {task.options['horizon']} knots of {1e3 * first.dt:g} ms\n"
            f"  compiling    {outcome.compile_seconds:.1f} s\n"
            f"  first plan   cost {first.cost:.4g} in {1e3 * outcome.first_seconds:.1f} ms "
            f"({first.iterations} iterations, {status})\n"
            f"  replanning   {1e3 * statistics.median(outcome.replan_seconds):.2f} ms "
            f"(median of {len(outcome.replan_seconds)})\n"
            f"  distance     {distance[0]:.3f} at the start, {distance[-1]:.4f} {task.unit} "
            f"after {outcome.states.time[-1] - task.start.time:.3g} s"
        )
        motions[task.title] = (task.sys, outcome.states, distance)
    plots.save_motions(plot, motions)
    console.print(f"Saved {plot}")
    if args.replay:
        shown = trot.run(seconds, console) if args.command == "demo" else (task.sys, outcome.states)
        console.print(f"Saved {playback.replay(*shown).save(args.replay)}. Open it in a browser.")


def _check(args: argparse.Namespace, console: Console) -> bool:
    from kinegrad.cli import comparison  # imports MuJoCo

    count = checks.positive_integer("--states", args.states)
    m = read_model(args.model, **_load_options(args))
    console.print(f"{Path(args.model).name}: compiling, and comparing with MuJoCo")
    report = comparison.compare(m, args.collisions, count)
    console.print(
        f"  states     {report.states} under random controls, {report.in_contact} in contact\n"
        f"  step       off by {report.step_error:.1e} (allowed: {comparison.STEP_TOLERANCE:.0e})\n"
        f"  gradient   off by {report.gradient_error:.1e} "
        f"(allowed: {comparison.GRADIENT_TOLERANCE:.0e}, relative)"
    )
    if report.general:
        console.print(
            f"  {report.general} more have contacts between general convex shapes, where the "
            "points differ from MuJoCo's. Only gradients are checked there."
        )
    if report.overflowed:
        console.print(f"  {report.overflowed} more had too many contacts. Raise max_contacts.")
    console.print("Passed." if report.passed else "Failed.")
    return report.passed


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)
    style: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
    warnings.formatwarning = lambda message, *_: f"kinegrad: warning: {message}\n"
    try:
        if args.command == "check":
            return 0 if _check(args, Console(**style)) else 1
        if args.command == "identify":
            sys = load(args.model, **_load_options(args))
            return 0 if identification.identify(args, sys, Console(**style)) else 1
        if run := {"train": learning.train, "eval": learning.evaluate}.get(args.command):
            run(args, Console(**style))
            return 0
        demo = [parser.parse_args(["plan", *words]) for words in _DEMO]
        tasks = [_task(given) for given in (demo if args.command == "demo" else [args])]
        _run(tasks, args, Console(**style))
    except (KinegradError, OSError) as error:
        message = str(error)
        for argument, flag in _FLAGS.items():
            message = re.sub(argument, rf"\g<0> ({flag})", message)
        Console(stderr=True, **style).print(f"kinegrad: {message}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
