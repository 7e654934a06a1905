"""All that a run needs to go on as if it had never stopped. docs/formats.md has the format."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kinegrad import archives
from kinegrad.control.learning.updates import Trainer
from kinegrad.dynamics.parameters import FIELDS
from kinegrad.errors import ArgumentError, FileError

_VERSION = 1
_FILE = "checkpoint.npz"
History = list[dict[str, float]]


def identity(trainer: Trainer, seed: int) -> dict[str, Any]:
    """What must be the same for a run to resume. The user's functions cannot be compared."""
    env = trainer.env
    described = {
        "task": env.name,
        "method": "SHAC" if "critic_hidden" in trainer.settings else "BPTT",
        "seed": seed,
        "x64": bool(jax.config.read("jax_enable_x64")),
        "dt": env.dt,
        "episode_length": env.episode_length,
    }
    for name in FIELDS:  # one by one, so that a field added later leaves old files valid
        numbers = np.asarray(getattr(env.sys, name), np.float32).tobytes()
        described[f"the model's {name}"] = hashlib.sha256(numbers).hexdigest()[:8]
    settings = {name: repr(value) for name, value in trainer.settings.items()}
    plain: dict[str, Any] = json.loads(json.dumps(described | settings))
    return plain


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    run: dict[str, Any]  # from `identity`

    def load(self, like: Any) -> tuple[Any, History] | None:
        """The state, in the shapes of `like`, and the history. None if there is no checkpoint."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ArgumentError(f"checkpoint_dir '{self.folder}' is a file. Name a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (path := self.folder / _FILE).exists():
            return None
        header, arrays = archives.read(path, "checkpoint", _VERSION)
        run, history = header.get("run"), header.get("history")
        if not isinstance(run, dict) or not isinstance(history, list):
            raise FileError(f"'{path}' is a damaged checkpoint: its header is incomplete.")
        advice = "Use the same settings, or another checkpoint_dir."
        for name, value in run.items():
            if self.run.get(name) != value:
                raise FileError(
                    f"'{path}' is from a run with {name} = {value}, not {self.run.get(name)}. "
                    + advice
                )
        failure = f"'{path}' is from another task or network"
        return archives.unflatten("state", like, arrays, failure), history

    def save(self, state: Any, history: History) -> None:
        header = {"run": self.run, "history": history}
        for left_by_a_kill in self.folder.glob(f".{_FILE}.*.partial"):
            left_by_a_kill.unlink(missing_ok=True)
        arrays = archives.flatten("state", state)
        archives.write(self.folder / _FILE, "checkpoint", _VERSION, header, arrays)
