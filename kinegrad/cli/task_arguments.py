"""The arguments that name and seed a learning task, which `train` and `eval` share."""

from __future__ import annotations

import argparse
import runpy
import traceback
from pathlib import Path
from typing import Any

from kinegrad import envs
from kinegrad.errors import ArgumentError


def task_help() -> str:
    return f"FILE.py:NAME, for an Env or a function that makes one; or {', '.join(envs.names())}"


def add_seed_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")


def load_env(task: str) -> envs.Env:
    """The environment of a built-in task, or that of FILE.py:NAME, for which it runs the file."""
    file, _, variable = task.rpartition(":")
    if not file.endswith(".py"):
        if task.endswith(".py"):
            raise ArgumentError(f"Name the environment in that file too, as in {task}:env.")
        return envs.create(task)
    env = load_object(task)
    if not isinstance(env, envs.Env):
        raise ArgumentError(f"'{file}' has no Env called '{variable}', nor a function for one.")
    return env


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


def input_files(task: str | None) -> list[Path]:
    """The file that TASK is read from, if there is one. No output may replace it."""
    file = (task or "").rpartition(":")[0]
    return [Path(file)] if file else []
