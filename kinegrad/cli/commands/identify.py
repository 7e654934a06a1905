"""`kinegrad identify`: fit a model's parameters to logs, and save the model and a report."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from kinegrad import checks
from kinegrad.cli import fit_arguments, model_arguments, outputs
from kinegrad.dynamics.io.loading import load
from kinegrad.estimators import unknowns

_SIGNALS = {
    "qpos": "positions",
    "qvel": "velocities, if they were logged",
    "ctrl": "controls",
    "torque": "measured joint torques, in place of controls",
    "sensors": "readings of the model's sensors",
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "identify",
        help="fit a model's parameters to logs",
        description="Fit a model's parameters to logs. Print them with their standard errors, and "
        "save the fitted model and a report.",
    )
    parser.set_defaults(run=run)
    model_arguments.add_arguments(parser)
    parser.add_argument(
        "logs",
        nargs="+",
        type=Path,
        metavar="LOG",
        help="a table, workbook, NPZ, MAT, Parquet, ROS bag or MCAP",
    )
    columns = parser.add_argument_group(
        "columns",
        "A column is a header, a number from 0, or a field such as /imu/angular_velocity. Give "
        "them in the model's order, or as "
        "NAME=COLUMN[,COLUMN...] for a joint, actuator or sensor. By default they are qpos0, "
        "qpos1, ..., qvel0, ..., ctrl0, and so on.",
    )
    columns.add_argument(
        "--time", type=fit_arguments.column, default="time", metavar="COLUMN", help="default: time"
    )
    for signal, meaning in _SIGNALS.items():
        columns.add_argument(f"--{signal}", nargs="+", metavar="COLUMN", help=meaning)
    columns.add_argument(
        "--time-unit", metavar="UNIT", help="such as ms; default: the header's, or seconds"
    )
    columns.add_argument(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="a point or a comma, if the file leaves it open",
    )
    columns.add_argument("--rate", type=float, metavar="HZ", help="for a log with no time")
    columns.add_argument("--sheet", metavar="NAME", help="of a workbook")
    columns.add_argument(
        "--gear",
        nargs="+",
        metavar="RATIO",
        help="for logs from the motors, in order or as JOINT=RATIO. A coupled motor has a row, "
        "such as 0,32,32 or JOINT=JOINT:32,JOINT:32",
    )
    columns.add_argument(
        "--zero", nargs="+", metavar="POSITION", help="of each joint where its motor reads 0"
    )
    parser.add_argument(
        "--params",
        nargs="+",
        default=unknowns.ARM_PARAMS,
        metavar="FIELD[:NAME,...]",
        help="fields, inertia[:BODY,...], bias:SIGNAL or delay; default: "
        + " ".join(unknowns.ARM_PARAMS),
    )
    parser.add_argument(
        "--prior",
        nargs="+",
        default=[],
        metavar="PARAM=[MEAN,]STD",
        help="for a word of --params, such as dof_damping=0.1. An inertia's is relative. inf "
        "removes the weak default prior",
    )
    parser.add_argument(
        "--bounds",
        nargs="+",
        default=[],
        metavar="PARAM=LOW,HIGH",
        help="for a word of --params. Either may be left empty",
    )
    parser.add_argument(
        "--validate", nargs="+", type=Path, default=[], metavar="LOG", help="held-out logs"
    )
    parser.add_argument(
        "--window",
        type=float,
        default=0.5,
        metavar="SECONDS",
        help="the longest stretch that is simulated from one start; default: 0.5",
    )
    parser.add_argument(
        "--loss",
        choices=("squared", "huber", "cauchy"),
        default="squared",
        help="the last two discount outliers; default: squared",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="MJCF",
        help="the fitted model; default: identified.xml",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="HTML",
        help="the tables and plots; default: identified.html",
    )


def run(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    from kinegrad import sysid  # SciPy is slow to import

    def show_progress(metrics: dict[str, Any]) -> None:
        name, error = max(metrics["rms"].items(), key=lambda item: item[1])
        progress = f"iteration {metrics['iteration']:<3}  windows of {metrics['window']:<6.3g} s"
        console.print(f"  {progress}  largest error {error:.3g} in {name}")

    checks.positive_float("--window", args.window)
    sys = load(args.model, **model_arguments.load_options(args))
    inputs = [*model_arguments.input_files(args.model), *args.logs, *args.validate]
    requests = [
        outputs.Output("--output", outputs.MODEL, args.output, "identified.xml"),
        outputs.Output("--report", outputs.PAGE, args.report, "identified.html"),
    ]
    paths = outputs.choose(requests, inputs, console)
    output, report = paths["--output"], paths["--report"]
    options = {name: fit_arguments.columns(getattr(args, name)) for name in _SIGNALS}
    options |= {
        name: getattr(args, name) for name in ("time", "time_unit", "decimal", "rate", "sheet")
    }
    options |= {"gear": fit_arguments.gear(args.gear), "zero": fit_arguments.zero(args.zero)}
    params = fit_arguments.params(args.params, args.prior, args.bounds)
    logs = [sysid.read_log(path, **options) for path in args.logs]
    held_out = [sysid.read_log(path, **options) for path in args.validate]

    samples = sum(map(len, logs))
    console.print(f"{Path(args.model).name}: compiling, then fitting {samples:,} samples")
    fit = sysid.fit(sys, logs, params, window=args.window, loss=args.loss, callback=show_progress)
    console.print(str(fit))
    results = {
        "values": fit.values,
        "std": fit.std,
        "base": {name: x._asdict() for name, x in fit.base.items()},
        "undetermined": fit.undetermined,
        "status": fit.status.name,
        "notes": fit.notes,
        "passed": fit.status not in (sysid.Status.NON_FINITE, sysid.Status.POOR_FIT),
    }
    if fit.status == sysid.Status.NON_FINITE:
        return results
    if results["passed"]:
        outputs.save(output, fit.save_model, console)
    validation = fit.validate(held_out) if held_out else None
    if validation:
        console.print(f"Held out: {validation}")
    outputs.save(report, lambda path: fit.report(path, validation), console)
    console.print(
        f"Saved {output} and {report}"
        if results["passed"]
        else f"The fit is poor, so no model was saved. {report} shows what it misses."
    )
    return results | {
        "held_out": validation.rms if validation else None,
        "output": output if results["passed"] else None,
        "report": report,
    }
