"""Simulates many windows and their tangents, in blocks of a fixed shape.

Windows of any number and length then share one compiled function, and memory stays bounded.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics import stepping
from kinegrad.dynamics.constants import resolve
from kinegrad.dynamics.integrators import stage_of
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.sensing.readings import readings
from kinegrad.dynamics.sensing.selection import SensorIds
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import cat, rows
from kinegrad.numerics.precision import full_precision

BLOCK_WINDOWS, BLOCK_STEPS = 8, 32


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SignalLayout:
    """What drives the simulation, and which of its outputs are channels."""

    by_torque: bool
    sensors: SensorIds
    outputs: tuple[int, ...]


class BlockArguments(NamedTuple):
    """The differentiable arguments of a block. A tangent has one more axis, of columns."""

    fields: dict[str, Any]  # of the system. A tangent's new axis comes first.
    starts: Any  # (windows, [columns,] nq + nv + na)
    inputs: Any  # (windows, [columns,] steps, inputs)


def _simulate(
    sys: System,
    layout: SignalLayout,
    default_state: State,
    arguments: BlockArguments,
    solver_state: Any,
) -> Any:
    s, model = sys.structure, resolve(dataclasses.replace(sys, **arguments.fields))

    def advance(x: Array, solver_state: Any, inputs: Array) -> Any:
        qpos, qvel, act = jnp.split(x, [s.nq, s.nq + s.nv])
        applied = {"qfrc_applied" if layout.by_torque else "ctrl": inputs}
        state = dataclasses.replace(
            default_state, qpos=qpos, qvel=qvel, act=act, **solver_state, **applied
        )
        after, solution = stepping.advance(model, state)
        first = stage_of(s, solution, 0)
        outputs = cat(qpos, qvel, readings(model, state, layout.sensors, first))
        next_x = cat(after["qpos"], after["qvel"], after["act"])
        return (next_x, {name: after[name] for name in solver_state}), rows(outputs, layout.outputs)

    def step(carry: Any, inputs: Array) -> Any:
        return jax.vmap(advance)(carry[0], carry[1], inputs)

    (ends, solver_state), outputs = jax.lax.scan(
        step, (arguments.starts, solver_state), arguments.inputs.swapaxes(0, 1)
    )
    return (ends, outputs.swapaxes(0, 1)), solver_state


_block = jax.jit(full_precision(_simulate))


@jax.jit
@full_precision
def _tangent_block(
    sys: System,
    layout: SignalLayout,
    default_state: State,
    arguments: BlockArguments,
    solver_state: Any,
    tangents: BlockArguments,
) -> Any:
    def run(primals: BlockArguments) -> Any:
        primals = primals._replace(inputs=arguments.inputs) if primals.inputs is None else primals
        return _simulate(sys, layout, default_state, primals, solver_state)

    primals = arguments._replace(inputs=None) if tangents.inputs is None else arguments
    column = functools.partial(jax.jvp, run, (primals,), has_aux=True)
    axes = BlockArguments._make([0, 1, 1])  # where each field of a tangent has its columns
    (ends, _), d_results, next_solver_state = jax.vmap(column, ((axes,),), (None, 1, None))(
        (tangents,)
    )
    return ends, next_solver_state, d_results


def _padded(x: np.ndarray) -> np.ndarray:
    return x if len(x) == BLOCK_WINDOWS else x[np.minimum(np.arange(BLOCK_WINDOWS), len(x) - 1)]


class BlockSimulator:
    """Simulates up to `BLOCK_WINDOWS` windows at once, for a multiple of `BLOCK_STEPS` steps."""

    def __init__(self, sys: System, layout: SignalLayout, fields: dict[str, np.ndarray]) -> None:
        sys = sys.replace(**fields)
        self.fixed = sys, layout, sys.state()
        self.fields = {name: getattr(sys, name) for name in fields}
        self.flags = np.zeros(0, np.int32)  # of each window, at the end of the last `outputs`

    def _step_slices(self, inputs: np.ndarray) -> Iterator[slice]:
        return (slice(k, k + BLOCK_STEPS) for k in range(0, inputs.shape[1], BLOCK_STEPS))

    def _initial_carry(self) -> dict[str, Any]:
        warm = np.zeros((BLOCK_WINDOWS, self.fixed[0].nv))
        return {"qacc_warmstart": warm, "flags": np.zeros(BLOCK_WINDOWS, np.int32)}

    def outputs(self, starts: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """(windows, steps, channels): the outputs before each step."""
        count, x, inputs = len(starts), _padded(starts), _padded(inputs)
        solver_state, parts = self._initial_carry(), []
        for steps in self._step_slices(inputs):
            arguments = BlockArguments(self.fields, x, inputs[:, steps])
            (x, outputs), solver_state = _block(*self.fixed, arguments, solver_state)
            parts.append(outputs)
        self.flags = np.asarray(solver_state["flags"])[:count]
        return np.concatenate([np.asarray(part)[:count] for part in parts], 1)

    def jvp(
        self, starts: np.ndarray, inputs: np.ndarray, tangents: BlockArguments
    ) -> Iterator[np.ndarray]:
        """For each window, the tangents (columns, steps, channels) of `outputs`."""
        count, x, inputs = len(starts), _padded(starts), _padded(inputs)
        solver_state, parts = self._initial_carry(), []
        d_fields, d_x = jax.device_put(tangents.fields), _padded(tangents.starts)
        for steps in self._step_slices(inputs):
            d_inputs = None if tangents.inputs is None else _padded(tangents.inputs[:, :, steps])
            arguments = (
                BlockArguments(self.fields, x, inputs[:, steps]),
                solver_state,
                BlockArguments(d_fields, d_x, d_inputs),
            )
            x, solver_state, (d_x, d_outputs) = _tangent_block(*self.fixed, *arguments)
            parts.append(d_outputs)
        parts = [np.asarray(part) for part in parts]
        return (np.concatenate([part[k] for part in parts], 1) for k in range(count))
