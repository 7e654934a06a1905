"""Checkpoints, from which a run resumes as if it had never stopped. docs/formats.md has the format.

Each array is stored under its path in the training state, so the field names of that pytree are
part of the format.
"""

from __future__ import annotations

import ast
import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kinegrad import archives
from kinegrad.dynamics.model.state import Flag
from kinegrad.dynamics.model.structure import Structure
from kinegrad.errors import ArgumentError, FileError
from kinegrad.learning.identity import Identity, first_difference
from kinegrad.learning.methods import SHAC, Settings

_VERSION = 3
FILE = "checkpoint.npz"
History = list[dict[str, float]]
# How the runs of versions 1 and 2 behaved in what version 3 has options for.
_EARLIER = {"cooldown": 1.0, "optimizer": "adam", "self_collisions": True}
_NA = "the model's na"
_EARLIER_SHAC = {"likelihood_ratio": 0.0}


@dataclass(frozen=True)
class Checkpoint:
    """A file's contents, in the form of the present version."""

    path: Path
    run: Identity
    history: History
    arrays: dict[str, np.ndarray]
    defaults: Settings  # those of its run, where they may differ from today's

    def check_same_run(self, run: Identity) -> None:
        if (name := first_difference(self.run, run)) is not None:
            raise FileError(
                f"'{self.path}' is from a run with {name} = {self.run[name]}, not {run.get(name)}. "
                "Use the same settings, or another checkpoint_dir."
            )

    def tree(self, prefix: str, like: Any) -> Any:
        """The "state" or the "best" weights, in the shapes of `like`."""
        failure = f"'{self.path}' is from another task or network"
        return archives.unflatten(prefix, like, self.arrays, failure)


def load(folder: Path, structure: Structure) -> Checkpoint | None:
    """The checkpoint in `folder`, which is made if need be. None if there is none."""
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"checkpoint_dir '{folder}' is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / FILE).exists():
        return None
    header, arrays = archives.read(path, "checkpoint", _VERSION)
    run, history, defaults = header.get("run"), header.get("history"), header.get("defaults", {})
    if not (isinstance(run, dict) and isinstance(history, list) and isinstance(defaults, dict)):
        raise FileError(f"'{path}' is a damaged checkpoint: its header is incomplete.")
    if header["version"] == 1:
        arrays = _from_version_1(arrays, structure)
    if header["version"] <= 2:
        added = _EARLIER | (_EARLIER_SHAC if run.get("method") == "SHAC" else {})
        run |= {name: repr(value) for name, value in added.items()}
        defaults = _plain_settings(run)
    if structure.sensor_lines_start < structure.na:
        run, arrays = _with_sensor_lines(run, arrays, structure)
    return Checkpoint(path, run, history, arrays, defaults)


def save(folder: Path, header: dict[str, Any], state: Any, best: Any) -> None:
    """header: the `run`, `history` and `defaults` of a `Checkpoint`."""
    for stale_partial_file in folder.glob(f".{FILE}.*.partial"):
        stale_partial_file.unlink(missing_ok=True)
    arrays = archives.flatten("state", state) | archives.flatten("best", best)
    archives.write(folder / FILE, "checkpoint", _VERSION, header, arrays)


def _plain_settings(run: Identity) -> Settings:
    """The settings that are literals. No default was ever anything else."""
    settings = {}
    for name in run.keys() & vars(SHAC()).keys():
        with contextlib.suppress(ValueError, SyntaxError):
            settings[name] = ast.literal_eval(run[name])
    return settings


def _with_sensor_lines(
    run: Identity, arrays: dict[str, np.ndarray], structure: Structure
) -> tuple[Identity, dict[str, np.ndarray]]:
    """Add empty delay lines of sensors to states that have none. Their run never read them."""
    start, migrated = structure.sensor_lines_start, dict(arrays)
    for name, act in arrays.items():
        state, _, field = name.rpartition("/")
        if field == "act" and f"{state}/qacc_warmstart" in arrays and act.shape[-1] == start:
            migrated[name] = np.pad(act, [(0, 0)] * (act.ndim - 1) + [(0, structure.na - start)])
    return run | ({_NA: structure.na} if run.get(_NA) == start else {}), migrated


def _from_version_1(arrays: dict[str, np.ndarray], structure: Structure) -> dict[str, np.ndarray]:
    """Add `eq_active` to each state, and clear its flag of contact overflow.

    In version 1 that flag did not make a state void, as it does now.
    """
    migrated = dict(arrays)
    for name in arrays:  # any path may lead to a state, since a task may hold states too
        state, _, field = name.rpartition("/")
        if field == "flags" and f"{state}/qacc_warmstart" in arrays:
            migrated[name] = flags = arrays[name] & ~Flag.CONTACT_OVERFLOW.value
            active = structure.eq_active0.astype(bool)
            migrated[f"{state}/eq_active"] = np.broadcast_to(active, (*flags.shape, structure.neq))
    return migrated
