"""`kinegrad identify`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from kinegrad import archives
from kinegrad.cli import models
from kinegrad.dynamics.loading import load
from kinegrad.errors import ArgumentError
from kinegrad.estimators.unknowns import ARM_PARAMS

_SIGNALS = {
    "qpos": "positions",
    "qvel": "velocities, if they were logged",
    "ctrl": "controls",
    "torque": "measured joint torques, in place of controls",
    "sensors": "readings of the model's sensors",
}


def add_commands(commands: Any) -> None:
    command = commands.add_parser("identify", help="fit a model's parameters to logs")
    command.set_defaults(run=_identify)
    models.add_arguments(command)
    command.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="CSV, TSV or NPZ")
    columns = command.add_argument_group(
        "columns",
        "Give them in the model's order, or as NAME=COLUMN[,COLUMN...] for a joint, actuator or "
        "sensor. By default they are qpos0, qpos1, ..., qvel0, ..., ctrl0, and so on.",
    )
    columns.add_argument("--time", default="time", metavar="COLUMN", help="default: time")
    for signal, meaning in _SIGNALS.items():
        columns.add_argument(f"--{signal}", nargs="+", metavar="COLUMN", help=meaning)
    columns.add_argument("--time-unit", help="such as ms; default: the header's, or seconds")
    columns.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="if it is unclear")
    command.add_argument(
        "--params",
        nargs="+",
        default=ARM_PARAMS,
        metavar="FIELD[:NAME,...]",
        help="fields, inertia[:BODY,...], bias:SIGNAL or delay; default: " + " ".join(ARM_PARAMS),
    )
    command.add_argument("--validate", nargs="+", type=Path, metavar="LOG", help="held-out logs")
    command.add_argument("--window", type=float, default=0.5, help="seconds; default: 0.5")
    command.add_argument(
        "--loss", choices=("squared", "huber", "cauchy"), default="squared", help="default: squared"
    )
    for flag, name in (("--output", "identified.xml"), ("--report", "identified.html")):
        command.add_argument(flag, type=Path, default=Path(name), help=f"default: {name}")


def _columns(words: list[str] | None) -> Any:
    if not words or not any("=" in word for word in words):
        return words
    if not all("=" in word for word in words):
        raise ArgumentError(f"Give all of {' '.join(words)} as NAME=COLUMN, or none.")
    return {word.partition("=")[0]: word.partition("=")[2].split(",") for word in words}


def _identify(args: argparse.Namespace, console: Console) -> dict[str, Any]:
    from kinegrad import sysid  # SciPy is slow to import

    def unknown(word: str) -> Any:
        field, _, listed = word.partition(":")
        names = listed.split(",") if listed else []
        if field == "bias":
            return sysid.bias(listed)
        if field == "inertia":
            return sysid.inertia(*names)
        return sysid.param(field, names) if names else field

    def show(metrics: dict[str, Any]) -> None:
        name, error = max(metrics["rms"].items(), key=lambda item: item[1])
        progress = f"iteration {metrics['iteration']:<3}  windows of {metrics['window']:<6.3g} s"
        console.print(f"  {progress}  largest error {error:.3g} in {name}")

    sys = load(args.model, **models.load_options(args))
    given = {
        Path(args.model).resolve(),
        *(path.resolve() for path in [*args.logs, *(args.validate or ())]),
    }
    for path, example in ((args.output, "model.xml"), (args.report, "fit.html")):
        archives.check_destination(path, example)
        if path.resolve() in given:
            raise ArgumentError(
                f"'{path}' would be overwritten. Give another --output or --report."
            )
        given.add(path.resolve())
    options = {name: _columns(getattr(args, name)) for name in _SIGNALS}
    options |= {name: getattr(args, name) for name in ("time", "time_unit", "decimal")}
    logs, held_out = (
        [sysid.read_log(path, **options) for path in paths or ()]
        for paths in (args.logs, args.validate)
    )

    console.print(
        f"{Path(args.model).name}: compiling, then fitting {sum(map(len, logs)):,} samples"
    )
    params = [unknown(word) for word in args.params]
    fit = sysid.fit(sys, logs, params, window=args.window, loss=args.loss, callback=show)
    console.print(str(fit))
    results: dict[str, Any] = {
        name: getattr(fit, name) for name in ("values", "std", "undetermined")
    }
    results |= {"status": fit.status.name, "passed": fit.status != sysid.Status.NON_FINITE}
    if not results["passed"]:
        return results
    fit.save_model(args.output)
    checked = fit.validate(held_out) if held_out else None
    if checked:
        console.print(f"Held out: {checked}")
    console.print(f"Saved {args.output} and {fit.report(args.report, checked)}")
    return results | {
        "held_out": checked and checked.rms,
        "output": args.output,
        "report": args.report,
    }
