"""The arguments of `load` that apply only to a URDF."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kinegrad import checks
from kinegrad.dynamics.io.urdf.tree import quoted_list
from kinegrad.errors import ArgumentError


@dataclass(frozen=True)
class UrdfOptions:
    """As the user gave them, and not yet validated. `load` documents each."""

    floating_base: bool = False
    floor: bool = False
    package_dirs: Sequence[str | os.PathLike[str]] | None = None
    actuated: Sequence[str] | None = None
    armature: float | None = None

    def check_values(self) -> None:
        if self.armature is not None:
            checks.non_negative_float("armature", self.armature)
        for name, value in (("floating_base", self.floating_base), ("floor", self.floor)):
            if not isinstance(value, bool | np.bool_):
                raise ArgumentError(f"{name} must be True or False, not {value!r:.60}.")

    def check_unused(self) -> None:
        """Raise if any is set, for a model that is not a URDF."""
        for name, value in vars(self).items():
            if value is not None and value is not False:
                raise ArgumentError(
                    f"{name} applies only to a URDF. Leave it out, and edit the model."
                )


def _as_list(name: str, value: Any, kinds: tuple[type, ...], what: str) -> list[Any]:
    """A lone item counts as a list of one."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, kinds) else [value]
    if not all(isinstance(item, kinds) for item in items):
        raise ArgumentError(f"{name} must be a list of {what}, not {value!r:.60}.")
    return items


def package_folders(package_dirs: Any) -> list[Path]:
    """`package_dirs` as absolute paths of folders that exist."""
    value = [] if package_dirs is None else package_dirs
    items = _as_list("package_dirs", value, (str, os.PathLike), "folders")
    folders = [Path(os.path.abspath(os.path.expanduser(item))) for item in items]
    if missing := [str(folder) for folder in folders if not os.path.isdir(folder)]:
        raise ArgumentError(
            f"package_dirs has {quoted_list(missing)}, which is not a folder. Correct it."
        )
    return folders


def actuated_joints(actuated: Any) -> list[str] | None:
    if actuated is None:
        return None
    if isinstance(actuated, set | frozenset):
        raise ArgumentError("actuated sets the order of the controls. Give a list, not a set.")
    names = _as_list("actuated", actuated, (str,), "joint names")
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ArgumentError(
            f"actuated has {quoted_list(repeated)} more than once. Name each joint once."
        )
    return names
