"""The residuals of multiple shooting (Bock and Plitt, 1984), and their Jacobians.

Each window is simulated from an initial state of its own, which is estimated too. Unlike in the
classical method, no continuity constraint joins one window to the next.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kinegrad import checks
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.system import System
from kinegrad.estimators.identification.multiple_shooting.initial_states import (
    measured_coordinates,
    retract,
    start_basis,
)
from kinegrad.estimators.identification.multiple_shooting.simulator import (
    BLOCK_STEPS,
    BLOCK_WINDOWS,
    BlockArguments,
    BlockSimulator,
    SignalLayout,
)
from kinegrad.estimators.identification.multiple_shooting.windows import LogWindow
from kinegrad.estimators.logs.tracks import Dataset
from kinegrad.estimators.parameter_space import ParameterSpace

_GRID_TOLERANCE = 1e-3  # [steps]: a sample this near a step is taken to be at it


class MultipleShooting:
    """A `LeastSquaresProblem`. Outputs are interpolated between steps, to the samples' times."""

    def __init__(
        self, sys: System, space: ParameterSpace, data: Dataset, windows: Sequence[LogWindow]
    ) -> None:
        self.sys, self.space, self.data, self.windows, s = sys, space, data, windows, sys.structure
        numbers = {track: k for k, track in enumerate(data.tracks)}
        self.logs = np.array([numbers[window.track] for window in windows])
        self.flags = 0  # of the last simulation
        self.share_done = 0.0  # of the windows, in the simulation that is running
        self.is_position = np.isin(measured_coordinates(s, data), range(s.nq))  # of each channel
        self._layout = SignalLayout(data.by_torque, data.sensors, tuple(data.outputs.tolist()))
        logged = np.repeat(np.isin(range(s.nsensor), data.sensors), s.sensor_dim)
        biases = [space.biases("qpos"), space.biases("qvel"), space.biases("sensors")[:, logged]]
        self._output_biases = np.hstack(biases)[:, data.outputs]
        self._input_biases = space.biases("torque" if data.by_torque else "ctrl")
        self._delay = space.selection_matrix("delay", 1)[:, 0]
        # For each sample, the step before it, and the fraction of a step by which it is later.
        self._sample_steps = []
        for window in windows:
            steps = (window.time - window.time[0]) / s.timestep
            stored = 8 * BLOCK_WINDOWS * len(data.outputs)
            checks.check_fits("window / timestep", math.ceil(steps[-1]), stored)
            before = np.floor(steps + _GRID_TOLERANCE).astype(int)
            fraction = np.where(steps - before > _GRID_TOLERANCE, steps - before, 0)
            self._sample_steps.append((before, fraction))
        self._cached_inputs: tuple[float, list[tuple[np.ndarray, np.ndarray]]] = (np.nan, [])

    def over(self, windows: Sequence[LogWindow]) -> MultipleShooting:
        """The same problem, with other windows."""
        return MultipleShooting(self.sys, self.space, self.data, windows)

    def retract(self, starts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return retract(self.sys.structure, starts, steps)

    def _batches(self, theta: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Each batch of windows, its inputs, and their derivatives in the delay."""
        batches = [slice(k, k + BLOCK_WINDOWS) for k in range(0, len(self.windows), BLOCK_WINDOWS)]
        if (delay := float(theta @ self._delay)) != self._cached_inputs[0]:
            self._cached_inputs = delay, []
            for batch in batches:
                last = max(
                    before[-1] + (fraction[-1] > 0)
                    for before, fraction in self._sample_steps[batch]
                )
                edges = (
                    np.arange(math.ceil((last + 1) / BLOCK_STEPS) * BLOCK_STEPS + 1)
                    * self.sys.timestep
                )
                means, derivatives = zip(
                    *(w.inputs(edges - delay) for w in self.windows[batch]), strict=True
                )
                self._cached_inputs[1].append((np.array(means), np.array(derivatives)))
        for batch, (inputs, d_inputs_d_delay) in zip(batches, self._cached_inputs[1], strict=True):
            self.share_done = batch.start / len(self.windows)
            yield batch, inputs - theta @ self._input_biases, d_inputs_d_delay

    def _interpolate(self, k: int, outputs: np.ndarray) -> np.ndarray:
        before, fraction = self._sample_steps[k]
        if fraction.any():
            first, second = outputs[..., before, :], outputs[..., before + (fraction > 0), :]
            return np.asarray(first + fraction[:, None] * (second - first))
        every = before[-1] == len(before) - 1 and np.all(np.diff(before) == 1)
        return outputs[..., : len(before), :] if every else outputs[..., before, :]

    def residuals(self, theta: np.ndarray, starts: np.ndarray) -> list[np.ndarray]:
        simulator, residuals = BlockSimulator(self.sys, self._layout, self.space.fields(theta)), []
        self.flags = 0
        for batch, inputs, _ in self._batches(theta):
            for k, outputs in enumerate(simulator.outputs(starts[batch], inputs), batch.start):
                with np.errstate(all="ignore"):
                    predicted = self._interpolate(k, outputs) + theta @ self._output_biases
                    residuals.append(self._residual(k, predicted))
            self._check_contacts(simulator, residuals[batch])
        return residuals

    def _check_contacts(self, simulator: BlockSimulator, residuals: list[np.ndarray]) -> None:
        """Raise if contacts overflowed their capacity, and so made a residual infinite.

        A solver that merely avoided the overflow would stop at its edge, and seem to have
        converged. A block also runs past the last sample of its window, where an overflow does no
        harm.
        """
        self.flags |= int(np.bitwise_or.reduce(simulator.flags))
        void = simulator.flags * [np.isinf(residual).any() for residual in residuals]
        sys, _, rest = simulator.fixed
        capacity.check_overflow(sys.structure, dataclasses.replace(rest, flags=void))

    def _residual(self, k: int, predicted: np.ndarray) -> np.ndarray:
        """Predicted less measured. For a quaternion, that is half the angle, to second order."""
        measured = self.windows[k].measured.copy()
        for quat in self.data.quaternions:
            agree = np.sum(predicted[:, quat] * measured[:, quat], 1, keepdims=True)
            measured[:, quat] *= np.where(agree < 0, -1, 1)
        return np.asarray(np.where(np.abs(predicted) < 1e100, predicted, np.inf) - measured)

    def jacobians(self, theta: np.ndarray, starts: np.ndarray) -> Iterator[np.ndarray]:
        s = self.sys.structure
        simulator = BlockSimulator(self.sys, self._layout, self.space.fields(theta, distinct=True))
        count, nx = len(theta), 2 * s.nv + s.na

        def padded(x: np.ndarray) -> np.ndarray:
            return np.concatenate([x, np.zeros((nx, *x.shape[1:]))])

        d_fields = {name: padded(x) for name, x in self.space.field_jacobians(theta).items()}
        for batch, inputs, d_inputs_d_delay in self._batches(theta):
            basis = start_basis(s, starts[batch]).mT
            d_starts = np.pad(basis, ((0, 0), (count, 0), (0, 0)))
            d_inputs = None
            if self._delay.any() or self._input_biases.any():
                delayed = padded(self._delay)[:, None, None] * d_inputs_d_delay[:, None]
                d_inputs = delayed - padded(self._input_biases)[:, None]
            window_jacobians = simulator.jvp(
                starts[batch], inputs, BlockArguments(d_fields, d_starts, d_inputs)
            )
            for k, jacobian in enumerate(window_jacobians, batch.start):
                jacobian = self._interpolate(k, jacobian)
                if self._output_biases.any():
                    jacobian[:count] += self._output_biases[:, None]
                yield jacobian
