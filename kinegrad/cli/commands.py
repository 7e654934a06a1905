"""What all subcommands share: `--json`, errors, warnings and the exit status.

Each subcommand sets `run(args, console)`, which prints for people and returns its results. The
status is 1 on an error, or if those results say that they have not `passed`.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import jax
import numpy as np
from rich.console import Console

from kinegrad.cli import checking, doctor, identification, learning, models, planning
from kinegrad.errors import KinegradError

_STYLE: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kinegrad",
        description="Differentiable physics and control.",
        epilog="kinegrad COMMAND --help lists that command's flags.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("kinegrad"))
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (planning, checking, learning, identification, doctor):
        module.add_commands(commands)
    for command in commands.choices.values():
        command.add_argument(
            "--json", action="store_true", help="print the results as JSON, and the rest to stderr"
        )
    return parser


def _plain(x: Any) -> Any:
    """In JSON's own types, which have no NaN."""
    if isinstance(x, dict):
        return {key: _plain(value) for key, value in x.items()}
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        x = x.tolist()
    if isinstance(x, list | tuple):
        return [*map(_plain, x)]
    if isinstance(x, float) and not math.isfinite(x):
        return None
    return os.fspath(x) if isinstance(x, os.PathLike) else x


def _start_jax() -> None:
    try:
        jax.devices()
    except (AssertionError, RuntimeError) as error:
        wanted = os.environ.get("JAX_PLATFORMS", "")
        reason = " ".join(str(error).split()) or "it has no such device"
        raise KinegradError(
            f"JAX cannot start with JAX_PLATFORMS='{wanted}': {reason}. Try JAX_PLATFORMS=cpu."
        ) from None


def main(argv: Sequence[str] | None = None) -> int:
    args, errors = _parser().parse_args(argv), Console(stderr=True, **_STYLE)
    jax.config.update("jax_enable_x64", True)
    try:
        _start_jax()
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: errors.print(f"kinegrad: warning: {text}")
            results = args.run(args, errors if args.json else Console(**_STYLE))
    except (KinegradError, OSError) as error:
        errors.print(f"kinegrad: {models.with_flags(str(error))}")
        return 1
    except (MemoryError, OverflowError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        errors.print(f"kinegrad: A size is too large for this machine: {error}")
        return 1
    if args.json:
        sys.stdout.write(json.dumps(_plain(results), indent=2) + "\n")
    return 0 if results.get("passed", True) else 1
