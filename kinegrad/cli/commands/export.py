"""`kinegrad export`: a controller, a filter or a policy as a C library, or a policy as ONNX."""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path
from typing import Any

from rich.console import Console

from kinegrad import mpc
from kinegrad.cli import control_arguments, model_arguments, outputs, task_arguments, walks
from kinegrad.dynamics.io.loading import load
from kinegrad.errors import ArgumentError

_OF_CONTROLLER = ("start", "goal", "reach", "walk", "sidestep", "turn", "pose", "feet", "latency")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write a controller, a filter or a policy as a C library",
        description="Write a static library with its header, a CMake file and an example. For a "
        "model, that is a default controller, whose task has the flags of kinegrad plan.",
    )
    parser.set_defaults(run=run)
    model_arguments.add_arguments(
        parser, "; or a policy's file; or FILE.py:NAME for your own object"
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="a folder, or a policy's FILE.onnx")
    parser.add_argument("--name", default="robot", help="that C names begin with; default: robot")
    parser.add_argument("--target", help="such as aarch64-linux-gnu; default: this machine")
    control_arguments.add_arguments(parser)
    parser.add_argument("--latency", type=float, metavar="SECONDS", help="until a control acts")
    ekf = parser.add_argument_group("for a filter in place of a controller")
    ekf.add_argument(
        "--ekf", nargs="*", metavar="SENSOR", help="names, qpos or qvel; default: all the sensors"
    )
    ekf.add_argument("--noise", type=float, metavar="STD", help="default: each sensor's own")


def _source(args: argparse.Namespace) -> Any:
    from kinegrad import apg, filters  # which are slow to import

    path = Path(args.model).expanduser()
    is_policy = path.suffix == ".policy" or (path.suffix != ".mjz" and zipfile.is_zipfile(path))
    is_model = not is_policy and ".py:" not in args.model
    unused = ["ekf"] * (not is_model) + ["noise"] * (args.ekf is None)
    unused += _OF_CONTROLLER * (not is_model or args.ekf is not None)
    for flag in unused:
        if getattr(args, flag) is not None:
            raise ArgumentError(f"--{flag} does not apply to what is being exported. Drop it.")
    if is_policy:
        return apg.load_policy(path)
    if not is_model:
        if (source := task_arguments.load_object(args.model, mpc.Controller, apg.Policy)) is None:
            raise ArgumentError(f"'{args.model}' names nothing in that file.")
        return source
    if args.ekf is not None:
        sys, substeps = load(args.model, **model_arguments.load_options(args)), args.substeps
        return filters.EKF(
            sys, args.ekf or None, noise=args.noise, substeps=1 if substeps is None else substeps
        )
    scenario = control_arguments.scenario(args)
    scenario = scenario.scenario if isinstance(scenario, walks.WalkingDemo) else scenario
    return mpc.Controller(scenario.sys, **scenario.options, latency=args.latency or 0.0)


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    from kinegrad import export

    source, out = _source(args), args.out.expanduser()
    if out.suffix.lower() == ".onnx":
        outputs.choose(
            [outputs.Output("OUT", outputs.ONNX, out)],
            [args.model, *task_arguments.input_files(args.model)],
            console,
        )
        outputs.save(out, lambda path: export.onnx(source, path), console)
        files = [out]
    else:
        files = sorted(export.library(source, out, name=args.name, target=args.target).iterdir())
    console.print(f"Saved {', '.join(map(str, files))}")
    return {"files": files}
