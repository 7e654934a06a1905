"""Replanning from the host: within a budget, and either at once or in a thread."""

from __future__ import annotations

import collections
import dataclasses
import math
import time as wall
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.control import receding
from kinegrad.control.clocks import Pace, Reading
from kinegrad.control.plans import Plan
from kinegrad.control.prediction import Sent
from kinegrad.control.problem import Status
from kinegrad.control.receding import Moment, Task
from kinegrad.dynamics.state import State
from kinegrad.dynamics.system import System

_REMEMBERED = 9  # durations of solves, whose upper quartile predicts the next
_LONGEST_LEAD = 0.5  # of a plan's duration


class Held(NamedTuple):
    """A plan, and the plant's clock [s] at its measurement and at its first knot."""

    plan: Plan
    measured: float
    start: float


class Job(NamedTuple):
    task: Task
    held: Held
    sent: Sent
    state: State
    clock: Reading
    iterations: int
    time_budget: float | None
    lead: float | None  # [s] for which `held` stays in force, if the job runs in the background


class Result(NamedTuple):
    ctrl: Array
    sent: Sent
    held: Held
    status: Status
    seconds: float  # on the wall


@jax.jit
def _replan(task: Task, plan: Plan, sent: Sent, state: State, numbers: Array) -> Any:
    """The numbers travel together, since each argument costs time."""
    moment, (iterations, again, *lead) = Moment(*numbers[:3]), numbers[3:]
    return receding.replan(
        task, plan, sent, state, moment, iterations.astype(jnp.int32), again > 0, *lead
    )


@jax.jit(static_argnums=1)
def _follow(sys: System, latency: float, plan: Plan, sent: Sent, state: State, times: Array) -> Any:
    return receding.follow(sys, latency, plan, sent, state, Moment(*times))


def _moment(held: Held, clock: Reading) -> list[float]:
    return [clock.seen, clock.elapsed, clock.now - held.start]


def follow(
    task: Task, held: Held, sent: Sent, state: State, clock: Reading
) -> tuple[Array, Sent, bool]:
    """The feedback law of a plan, the new record, and whether the measurement was sound."""
    times = np.array(_moment(held, clock))
    ctrl, sent, sound = _follow(task.sys, task.latency, held.plan, sent, state, times)
    return ctrl, sent, bool(sound)


def solve(job: Job, pace: Pace) -> Result:
    """Replan. If that fails, the result holds the old plan and the control that it gives."""
    began, lead = wall.perf_counter(), [] if job.lead is None else [job.lead]
    start = job.clock.now + job.task.latency + sum(lead)
    results: list[Result] = []

    def run(iterations: int) -> tuple[int, bool]:
        held = results[-1].held if results else job.held
        numbers = np.array([*_moment(held, job.clock), iterations, bool(results), *lead])
        ctrl, sent, plan = _replan(job.task, held.plan, job.sent, job.state, numbers)
        status = Status(int(plan.status))
        if status != Status.NON_FINITE:
            results.append(Result(ctrl, sent, Held(plan, job.clock.now, start), status, 0.0))
        elif not results:
            results.append(Result(ctrl, sent, held, status, 0.0))
        return int(plan.iterations), status == Status.MAX_ITERATIONS

    if job.time_budget is None:
        run(job.iterations)
        result = results[-1]
    else:
        done = pace.spend(run, job.iterations, began + job.time_budget)
        result = results[-1]
        if result.status != Status.NON_FINITE:
            count = jax.device_put(np.asarray(done, result.held.plan.iterations.dtype))
            plan = dataclasses.replace(result.held.plan, iterations=count)
            result = result._replace(held=result.held._replace(plan=plan))
    return result._replace(seconds=wall.perf_counter() - began)


class Worker:
    """Runs one job at a time in a thread, and learns how long they take on the plant's clock."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="kinegrad-controller")
        self._durations: collections.deque[float] = collections.deque(maxlen=_REMEMBERED)
        self._running: tuple[Job, Future[Result]] | None = None
        self._arrived = math.nan

    @property
    def is_idle(self) -> bool:
        return self._running is None

    def submit(self, job: Job, pace: Pace) -> None:
        ranked, plan = sorted(self._durations) or [0.0], job.held.plan
        lead = min(ranked[3 * len(ranked) // 4], _LONGEST_LEAD * len(plan.controls) * plan.dt)
        job, x64 = job._replace(lead=lead), jax.config.read("jax_enable_x64")

        def work() -> Result:
            with jax.enable_x64(x64):  # the caller may have set it for its own thread only
                return solve(job, pace)

        self._running, self._arrived = (job, self._pool.submit(work)), math.nan

    def collect(self, now: float) -> tuple[Job, Result, bool] | None:
        """The job and its result once that is ready and due, and if it is over a knot late."""
        if self._running is None or not self._running[1].done():
            return None
        job, future = self._running
        due, dt = job.clock.now + (job.lead or 0.0), job.held.plan.dt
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
