"""The arguments that name, vary and seed a learning task, which `train` and `eval` share."""

from __future__ import annotations

import argparse
import runpy
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from kinegrad import envs
from kinegrad.cli import model_arguments
from kinegrad.dynamics.io.loading import load
from kinegrad.errors import ArgumentError

_ENV_OPTIONS = ("action_delay", "observation_noise", "history", "pushes")


def task_help() -> str:
    return (
        "FILE.py:NAME, for an Env or a function that makes one; a model, with --walk; or "
        + ", ".join(envs.names())
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    real = parser.add_argument_group("for a real robot; default: the task's")
    real.add_argument(
        "--action-delay",
        type=float,
        nargs="+",
        metavar="SECONDS",
        help="one delay, or the shortest and the longest",
    )
    real.add_argument("--observation-noise", type=float, metavar="STD", help="on every entry")
    real.add_argument("--history", type=int, metavar="N", help="observations that a policy reads")
    real.add_argument("--pushes", type=float, metavar="SPEED", help="the largest change [m/s]")
    walk = parser.add_argument_group("to walk on two or four legs")
    walk.add_argument("--walk", action="store_true", help="the task is an MJCF or URDF to walk")
    model_arguments.add_stance_arguments(walk)
    model_arguments.add_load_arguments(parser)


def load_env(task: str, args: argparse.Namespace) -> envs.Env:
    """A built-in task, that of a robot that walks, or FILE.py:NAME, for which it runs the file."""
    given = {name: getattr(args, name) for name in _ENV_OPTIONS}
    changes = {name: np.squeeze(x).tolist() for name, x in given.items() if x is not None}
    if args.walk:
        sys = load(task, **model_arguments.load_options(args))
        return envs.walking(sys, **model_arguments.stance(args), **changes)
    of_model = (
        args.pose,
        args.feet,
        args.floating_base,
        args.floor,
        args.package_dir,
        args.actuated,
    )
    if any(of_model) or args.collisions != "all" or task.lower().endswith((".xml", ".urdf")):
        raise ArgumentError(
            "A model and its flags need --walk. For another task, give FILE.py:NAME."
        )
    file, _, variable = task.rpartition(":")
    if not file.endswith(".py"):
        if task.endswith(".py"):
            raise ArgumentError(f"Name the environment in that file too, as in {task}:env.")
        return envs.create(task, **changes)
    env = load_object(task)
    if not isinstance(env, envs.Env):
        raise ArgumentError(f"'{file}' has no Env called '{variable}', nor a function for one.")
    return env.replace(**changes) if changes else env


def load_object(reference: str, *kinds: type) -> Any:
    """Run FILE.py, and give its NAME. A callable is called, unless it is of these kinds."""
    file, _, variable = reference.rpartition(":")
    if not Path(file).is_file():
        raise ArgumentError(f"There is no file '{file}'.")
    try:
        value = runpy.run_path(file).get(variable)
        return value() if callable(value) and not isinstance(value, kinds) else value
    except Exception as error:  # the user's code may raise anything
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
        where = f"'{file}', line {lines[-1]}" if lines else f"'{file}'"
        raise ArgumentError(f"{where}: {type(error).__name__}: {error}") from error


def input_files(task: str | None, walks: bool = False) -> list[Path]:
    """The files that TASK is read from. No output may replace them."""
    if task and walks:
        return model_arguments.input_files(task)
    file = (task or "").rpartition(":")[0]
    return [Path(file)] if file else []
