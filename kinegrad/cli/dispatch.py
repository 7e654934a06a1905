"""Parse the command line and run a subcommand, with `--json`, errors, warnings and exit status.

The exit status is 1 after an error, or if the subcommand's results have `passed` set to false.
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

from kinegrad.cli import model_arguments
from kinegrad.cli.commands import check, demo, doctor, evaluate, export, identify, plan, train
from kinegrad.errors import KinegradError

_PLAIN_TEXT: dict[str, Any] = {
    "markup": False,
    "emoji": False,
    "highlight": False,
    "soft_wrap": True,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kinegrad",
        description="Differentiable physics and control.",
        epilog="kinegrad COMMAND --help lists that command's flags.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("kinegrad"))
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (demo, plan, check, train, evaluate, identify, export, doctor):
        module.add_parser(commands)
    for command in commands.choices.values():
        command.add_argument(
            "--json", action="store_true", help="print the results as JSON, and the rest to stderr"
        )
    return parser


def _to_json(x: Any) -> Any:
    """`x` in JSON's types. JSON has no NaN or infinity, so those become null."""
    if isinstance(x, dict):
        return {key: _to_json(value) for key, value in x.items()}
    if isinstance(x, np.ndarray | np.generic | jax.Array):
        x = x.tolist()
    if isinstance(x, list | tuple):
        return [*map(_to_json, x)]
    if isinstance(x, float) and not math.isfinite(x):
        return None
    return os.fspath(x) if isinstance(x, os.PathLike) else x


def _start_jax() -> None:
    try:
        jax.devices()
    except (AssertionError, RuntimeError) as error:
        platforms = os.environ.get("JAX_PLATFORMS", "")
        reason = " ".join(str(error).split()) or "it has no such device"
        raise KinegradError(
            f"JAX cannot start with JAX_PLATFORMS='{platforms}': {reason}. Try JAX_PLATFORMS=cpu."
        ) from None


def main(argv: Sequence[str] | None = None) -> int:
    args, stderr = _parser().parse_args(argv), Console(stderr=True, **_PLAIN_TEXT)
    jax.config.update("jax_enable_x64", True)
    try:
        _start_jax()
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: stderr.print(f"kinegrad: warning: {text}")
            results = args.run(args, stderr if args.json else Console(**_PLAIN_TEXT))
    except (KinegradError, OSError) as error:
        stderr.print(f"kinegrad: {model_arguments.with_flags(str(error))}")
        return 1
    except (MemoryError, OverflowError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        stderr.print(f"kinegrad: A size is too large for this machine: {error}")
        return 1
    if args.json:
        sys.stdout.write(json.dumps(_to_json(results), indent=2) + "\n")
    return 0 if results.get("passed", True) else 1
