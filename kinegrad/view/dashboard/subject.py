"""What the live view needs of a controller, whose package it cannot import."""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntFlag
from typing import Any, Protocol

import numpy as np

from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System


class Knob(Protocol):
    """What is known of a tunable value, besides its name."""

    @property
    def is_weight(self) -> bool: ...

    @property
    def frame(self) -> str | None: ...

    @property
    def joints(self) -> tuple[str | int, ...] | None: ...


class Probe(Protocol):
    """Reads a controller from any thread. Nothing here changes it, or compiles anything."""

    horizon: int
    dt: float  # [s], between knots
    latency: float  # [s]

    def knobs(self) -> Mapping[str, tuple[Knob, np.ndarray]]:
        """Each tunable, with its value."""

    def tuned_names(self) -> frozenset[str]:
        """Those that `tune` was ever given."""

    def revision(self) -> tuple[object, ...]:
        """Objects that stay the same ones for as long as the task and its values do."""

    def clock(self) -> float | None:
        """The plant's clock [s] at the last measurement."""

    def plan(self) -> Any:
        """The last good plan in NumPy arrays, or None."""

    def stance(self) -> np.ndarray | None:
        """The `qpos` that a walk starts from, if the task is one."""

    def twin(self) -> Subject:
        """Another controller with the same task and code, at the start of an episode."""


class Subject(Protocol):
    """The members of `mpc.Controller` that the view uses."""

    @property
    def sys(self) -> System: ...

    @property
    def health(self) -> IntFlag: ...

    @property
    def call_time(self) -> float: ...

    @property
    def tunables(self) -> dict[str, np.ndarray]: ...

    def tune(self, values: Mapping[str, Any]) -> None: ...

    def __call__(self, state: State, time: float | None = None) -> Any: ...

    def warmup(self) -> object: ...

    def close(self) -> None: ...

    def _probe_(self) -> Probe: ...


class ChangeWatch:
    """Tells cheaply whether a controller's task or values may have changed since it last asked."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._seen = probe, probe.revision()

    def has_changed(self) -> bool:
        seen, self._seen = self._seen, self._probe.revision()
        return any(old is not new for old, new in zip(seen, self._seen, strict=True))


def shapes_of(values: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in values.items()}
