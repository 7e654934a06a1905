"""A solver's iterations: a log of fixed size inside `jit`, and a table and a plot outside it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.trees import when

_CAPACITY = 256  # iterations. A size that followed `max_iterations` would cause recompiles.
_COLUMNS = ("cost", "violation", "step", "gap")


def blank() -> Array:
    return jnp.zeros((_CAPACITY, len(_COLUMNS)))


def record(log: Array, index: Array, cost: Any, violation: Any, step: Any, gap: Any = 0.0) -> Array:
    """The log with a row for the iteration of this index, which counts from 0. It is a ring."""
    return log.at[index % _CAPACITY].set(jnp.array([cost, violation, step, gap], log.dtype))


def amend(log: Array, index: Array, cost: Array, violation: Array) -> Array:
    """The log with a new cost and violation in that iteration's row."""
    return log.at[index % _CAPACITY, :2].set(jnp.stack([cost, violation]))


def only_last(iterations: Array, cost: Array, violation: Array, constrained: bool) -> Array:
    """The log of a solver that keeps none: NaN, but for the last cost and violation."""
    unknown = blank() + jnp.array([jnp.nan, jnp.nan if constrained else 0.0, jnp.nan, 0.0])
    return amend(unknown, iterations - 1, cost, violation)


def rms_change(old_controls: Array, new_controls: Array) -> Array:
    """The `step` of a solver that has no step length."""
    return jnp.sqrt(jnp.mean((new_controls - old_controls) ** 2))


def joined(first: Array, first_count: Array, second: Array, second_count: Array) -> Array:
    """The log of two runs, one after the other."""

    def after_first(log: Array) -> Array:
        rows = (jnp.arange(_CAPACITY) - first_count) % _CAPACITY
        return jnp.where((rows < second_count)[:, None], log[rows], first)

    return when(first_count > 0, after_first, second)


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """NumPy arrays with one entry for each iteration, up to the last 256. It prints as a table.

    iteration: its number, from 1. cost, violation: those of the plan after it.
    step: for `ILQR`, the fraction of the full step that was taken. For the other solvers, the root
        mean square of the change in the controls.
    gap: the largest jump between a state and the next, while multiple shooting keeps any open.

    For your own solver, only the last cost and violation are known, and the rest is NaN.
    """

    iteration: np.ndarray
    cost: np.ndarray
    violation: np.ndarray
    step: np.ndarray
    gap: np.ndarray

    @staticmethod
    def read(log: Array, iterations: Array) -> History:
        if is_tracer(log) or is_tracer(iterations):
            raise ArgumentError("plan.history needs values. Return the plan, and read it outside.")
        if np.ndim(iterations):
            raise ArgumentError(
                "plan.history is for one plan. Pick it with jax.tree.map(lambda x: x[k], plans)."
            )
        index = np.arange(int(iterations))[-_CAPACITY:]
        return History(index + 1, *np.asarray(log)[index % _CAPACITY].T)

    def __len__(self) -> int:
        return len(self.iteration)

    def _shown(self) -> dict[str, np.ndarray]:
        columns = {name: getattr(self, name) for name in _COLUMNS}
        return {name: x for name, x in columns.items() if name in ("cost", "step") or x.any()}

    def __repr__(self) -> str:
        columns = self._shown()
        lines = ["iteration" + "".join(f"{name:>14}" for name in columns)]
        for number, cost, *rest in zip(self.iteration, *columns.values(), strict=True):
            lines.append(f"{number:9d}{cost:14.7g}" + "".join(f"{x:14.3g}" for x in rest))
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib `Figure` of the table's columns, which is saved to `path` if given."""
        from kinegrad.view.iterations import plot_iterations

        return plot_iterations(self.iteration, self._shown(), path)
