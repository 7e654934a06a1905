"""Replanning in a thread, from the state that is predicted for when the plan will be ready."""

from __future__ import annotations

import collections
import math
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from kinegrad.control.mpc.closed_loop.clocks import IterationTimer
from kinegrad.control.mpc.closed_loop.dispatch import ReplanJob, ReplanResult, solve

_DURATIONS_KEPT = 9  # durations of solves, whose upper quartile predicts the next
_MAX_LEAD = 0.5  # of a plan's duration


class BackgroundPlanner:
    """Runs one job at a time in a thread, and learns how long they take on the plant's clock."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="kinegrad-controller")
        self._durations: collections.deque[float] = collections.deque(maxlen=_DURATIONS_KEPT)
        self._running: tuple[ReplanJob, Future[ReplanResult]] | None = None
        self._arrived = math.nan

    @property
    def is_idle(self) -> bool:
        return self._running is None

    def is_late(self, now: float) -> bool:
        """Whether the job that is running is over a knot later than was predicted."""
        if self._running is None or not self._durations or self._running[1].done():
            return False
        job = self._running[0]
        return now > job.clock.now + (job.lead or 0.0) + job.packed_task.task.dt

    def submit(self, job: ReplanJob, timer: IterationTimer) -> None:
        ranked, task = sorted(self._durations) or [0.0], job.packed_task.task
        lead = min(ranked[3 * len(ranked) // 4], _MAX_LEAD * task.horizon * task.dt)
        job, x64 = job._replace(lead=lead), jax.config.read("jax_enable_x64")

        def work() -> ReplanResult:
            with jax.enable_x64(x64):  # the caller may have set it for its own thread only
                return solve(job, timer)

        self._running, self._arrived = (job, self._pool.submit(work)), math.nan

    def collect(self, now: float) -> tuple[ReplanJob, ReplanResult, bool] | None:
        """The job and its result once that is ready and due, and whether it is a knot late."""
        if self._running is None or not self._running[1].done():
            return None
        job, future = self._running
        due, dt = job.clock.now + (job.lead or 0.0), job.packed_task.task.dt
        first = not self._durations
        if math.isnan(self._arrived):
            self._arrived = now
            self._durations.append(now - job.clock.now)
        if now < due - dt / 100 and future.exception() is None:
            return None
        self._running = None
        return job, future.result(), self._arrived > due + dt and not first

    def close(self) -> None:
        """Wait for the job that is running, and end the thread."""
        self._pool.shutdown()
