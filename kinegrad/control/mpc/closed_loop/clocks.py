"""A controller's two clocks, both on the host: the plant's, and the wall clock."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from kinegrad import checks
from kinegrad.errors import ArgumentError

_MAX_FLOAT32_TIME = 2.0**15  # [s]. Beyond it, float32 cannot count steps of 2 ms.
_BUDGET_FRACTION = 0.5  # of the time left that one run of iterations may be expected to take
_READINGS_KEPT, _READINGS_NEEDED = 128, 8  # to compare the plant's clock with the wall clock
_CALLS_KEPT = 8  # to know their usual period and duration
_MAX_DRIFT = 0.02  # of the time passed, between two clocks that run together


class ClockReading(NamedTuple):
    """The plant's clock at one measurement [s], in float64."""

    now: float
    elapsed: float  # since the last measurement
    offset: float  # from `now` to the time that costs see
    latest: float  # the last time that was read and not guessed

    @property
    def cost_time(self) -> float:
        return self.now + self.offset


def seconds(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    array = np.asarray(checks.as_array(name, value))
    checks.check_shape(name, array, (), "a time in seconds")
    return float(array)


def longest_time() -> float:
    """The costs' time [s] starts from 0 if that of the first state is beyond this."""
    return math.inf if jax.config.read("jax_enable_x64") else _MAX_FLOAT32_TIME


def read(
    last: ClockReading | None, state_time: Any, time: Any, may_repeat: bool = False
) -> ClockReading:
    """The clock at `time`, or else at `state_time`. The costs' time starts at the first state's."""
    state_seconds = seconds("state.time", state_time)
    now = state_seconds if time is None else seconds("time", time)
    if time is not None and not math.isfinite(now):
        raise ArgumentError(f"time must be a finite number of seconds, not {now}.")
    if last is None:
        if not math.isfinite(now):
            return ClockReading(0.0, 0.0, 0.0, -math.inf)
        origin = state_seconds if abs(state_seconds) < longest_time() else 0.0
        return ClockReading(now, 0.0, origin - now, now)
    if not math.isfinite(now):  # a lost measurement, which presumably came on time
        return last._replace(now=last.now + last.elapsed)
    if now < last.latest:
        raise ArgumentError(
            f"The clock ran backwards, from {last.latest!r} to {now!r} s. Call controller.reset() "
            "before a new episode, or pass time= from a monotonic clock."
        )
    if now == last.latest and not may_repeat:
        raise ArgumentError(
            f"The clock stands still at {now!r} s, so the plan cannot be shifted. Advance "
            "state.time, or pass time= as a Python float, such as time=time.monotonic()."
        )
    return ClockReading(now, max(now - last.now, 0.0), last.offset, now)


class ClockComparison:
    """Tells a plant that runs in real time, and has deadlines, from a simulation, which waits."""

    def __init__(self) -> None:
        self._readings: collections.deque[tuple[float, float]]
        self._readings = collections.deque(maxlen=_READINGS_KEPT)
        self._calls: collections.deque[tuple[float, float]]  # the plant's clock, and the duration
        self._calls = collections.deque(maxlen=_CALLS_KEPT)
        self._is_real_time = False

    def note(self, clock: ClockReading) -> None:
        self._readings.append((clock.now, perf_counter()))

    def is_real_time(self) -> bool:
        """Whether the plant's clock has been seen to keep pace with the wall clock."""
        self._is_real_time = self._is_real_time or self._keeps_pace()
        return self._is_real_time

    def end_call(self, slack: float) -> bool:
        """Whether the call for the last reading has overrun the period of a plant in real time.

        slack [s]: by which it must also outlast the usual call, as a loop may have no fixed period.
        """
        if not self._readings:
            return False
        now, began = self._readings[-1]
        duration = perf_counter() - began
        self._calls.append((now, duration))
        if duration <= slack or len(self._calls) < _CALLS_KEPT:
            return False
        times, durations = zip(*self._calls, strict=True)
        period = median(after - before for before, after in itertools.pairwise(times))
        is_long: bool = duration > max(period, median(durations) + slack)
        return is_long and (self._is_real_time or self._keeps_pace())

    def _keeps_pace(self) -> bool:
        """It compares medians of the earlier and the later readings, since any may come late."""
        if len(self._readings) < _READINGS_NEEDED:
            return False
        plant, wall = np.array(self._readings).T
        halves = np.array_split(np.stack([plant, plant - wall], 1), 2)
        passed, drift = np.median(halves[1], 0) - np.median(halves[0], 0)
        return bool(abs(drift) < _MAX_DRIFT * passed)


@dataclass
class IterationTimer:
    """Fits iterations into a time budget. None can be interrupted, so it predicts their length."""

    per_iteration: float = math.inf

    def spend(
        self, run: Callable[[int, int], tuple[int, bool]], max_iterations: int, deadline: float
    ) -> None:
        """Call `run(iterations, done)`, which returns how many it used and if more would help.

        At least one iteration runs.
        """
        done, now = 0, perf_counter()
        while True:
            affordable = int(_BUDGET_FRACTION * (deadline - now) / self.per_iteration)
            used, unfinished = run(max(1, min(affordable, max_iterations - done)), done)
            before, now = now, perf_counter()
            done += used
            if used:
                self.per_iteration = (now - before) / used
            if not (
                used
                and unfinished
                and done < max_iterations
                and now + self.per_iteration < deadline
            ):
                return
