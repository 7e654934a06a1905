"""The arguments that name and load a model, which several commands share."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

from kinegrad.dynamics.collision.pairs import COLLISIONS
from kinegrad.dynamics.io.includes import model_files
from kinegrad.dynamics.io.loading import builtin_models
from kinegrad.errors import ArgumentError

# Error messages name the Python arguments of `load` and `read_log`. Each pattern finds one such
# mention, and maps to the flag that sets that argument.
_FLAGS = {
    r'collisions="none"': "--collisions none",
    r'collisions="world" or "none"': "--collisions world",
    r"\bfloating_base(=True|(?= applies))": "--floating-base",
    r"\bfloor(?= applies)": "--floor",
    r"\bfloor=True": "--floor",
    r"\bpose=": "--pose",
    r"\bfeet=": "--feet",
    r"\bactuated(?= applies)": "--actuated",
    r"\barmature(=(?=,)|(?= applies))": "--armature",
    r"\bsheet=": "--sheet",
    r"(?<=give its )rate": "--rate",
    r"\bpackage_dirs\b": "--package-dir",
    r"\btime_unit\b=?": "--time-unit",
    r'decimal="\."|decimal=(?=\.$)': "--decimal",
    r"(?<=some elements, give )a dictionary by name": "NAME=COLUMN",
}


def input_files(model: str) -> list[Path]:
    """The files that MODEL is read from. No output may replace them."""
    path = Path(model).expanduser()
    return model_files(path) if path.is_file() else []


def add_arguments(parser: argparse.ArgumentParser, more_help: str = "") -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"an MJCF or URDF file, or one of: {', '.join(builtin_models())}{more_help}",
    )
    add_load_arguments(parser)


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--collisions",
        choices=COLLISIONS,
        default="all",
        help="world: no self-collision; default: all",
    )
    urdf = parser.add_argument_group("for a URDF")
    urdf.add_argument("--floating-base", action="store_true", help="give the base a free joint")
    urdf.add_argument("--floor", action="store_true", help="add a plane at z = 0")
    urdf.add_argument(
        "--package-dir", action="append", metavar="FOLDER", help="where meshes are; may be repeated"
    )
    urdf.add_argument(
        "--actuated",
        nargs="+",
        metavar="JOINT",
        help="the joints that get a motor; default: all that mimic no other",
    )
    urdf.add_argument(
        "--armature", type=float, metavar="INERTIA", help="of each motor, at its joint; default: 0"
    )


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `load`."""
    names = ("collisions", "floating_base", "floor", "actuated", "armature")
    return {name: getattr(args, name) for name in names} | {"package_dirs": args.package_dir}


def add_stance_arguments(group: Any) -> None:
    group.add_argument(
        "--pose",
        nargs="+",
        metavar="VALUE",
        help="a standing pose: a keyframe's name, joint angles or a qpos; default: a keyframe",
    )
    group.add_argument(
        "--feet",
        nargs="+",
        metavar="NAME",
        help="sites, bodies or geoms; default: the lowest limbs",
    )


def stance(args: argparse.Namespace) -> dict[str, Any]:
    """The `pose` and `feet` of a walk."""
    pose = args.pose
    if pose is not None and len(pose) == 1:
        pose = pose[0]
    elif pose is not None:
        try:
            pose = np.array(pose, float)
        except ValueError:
            raise ArgumentError(f"--pose needs one name or some numbers, not {pose}.") from None
    return {"pose": pose, "feet": args.feet}


def with_flags(message: str) -> str:
    """An error's message, with the flag after each argument that it names."""
    for argument, flag in _FLAGS.items():
        message = re.sub(argument, rf"\g<0> ({flag})", message)
    return message
