"""Calls from the host into the compiled `receding_horizon`, within a budget of time.

Each array that passes through `jit` costs time, so the task, the plan and the record stay packed.
"""

from __future__ import annotations

import dataclasses
from time import perf_counter
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.executables import stored_jit
from kinegrad.control.mpc.closed_loop import receding_horizon
from kinegrad.control.mpc.closed_loop.clocks import ClockReading, IterationTimer
from kinegrad.control.mpc.closed_loop.packed_task import PackedTask, unpack
from kinegrad.control.mpc.closed_loop.receding_horizon import (
    MeasurementTime,
    PlanningTask,
    PlantRecord,
)
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.solvers import history
from kinegrad.control.solvers.problem import Status
from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.system import System
from kinegrad.numerics.packing import Bundle, bundle
from kinegrad.numerics.precision import full_precision

_STATUSES = {status.value: status for status in Status}


class TimedPlan(NamedTuple):
    """A plan, and the plant's clock [s] at its measurement and at its first knot."""

    plan: Bundle[Plan]
    measured: float
    start: float


class ReplanJob(NamedTuple):
    packed_task: PackedTask
    current: TimedPlan
    record: Bundle[PlantRecord]
    state: State
    clock: ClockReading
    iterations: int
    time_budget: float | None = None
    lead: float | None = None  # [s] for which `current` stays in force, in the background


class ReplanResult(NamedTuple):
    ctrl: Array
    record: Bundle[PlantRecord]
    current: TimedPlan
    status: Status
    iterations: int
    health: int
    overflowed: bool = False  # it failed for lack of room for the contacts
    overran: bool = False


class FollowResult(NamedTuple):
    ctrl: Array
    record: Bundle[PlantRecord]
    targets: np.ndarray  # (3 nu,)
    health: int


@stored_jit
@full_precision
def _begin(sys: System, rest: Bundle[PlanningTask], state: State) -> Any:
    plan, record = receding_horizon.begin(unpack(sys, rest), state)
    return bundle(plan), bundle(record)


@stored_jit
@full_precision
def _replan(sys: Any, rest: Any, plan: Any, record: Any, state: State, numbers: Any) -> Any:
    """numbers: a `MeasurementTime`, the iterations to run, those `done`, and any lead.

    `done` iterations on this same measurement have led to `plan`.
    """
    task, plan, moment = unpack(sys, rest), plan.open(), MeasurementTime(*numbers[:3])
    iterations, done = numbers[3:5].astype(jnp.int32)
    ctrl, record, new_plan, health = receding_horizon.replan(
        task, plan, record.open(), state, moment, iterations, done > 0, *numbers[5:]
    )
    log = history.joined(plan.log, done, new_plan.log, new_plan.iterations)
    joined = dataclasses.replace(new_plan, iterations=done + new_plan.iterations, log=log)
    report = jnp.stack([new_plan.status, new_plan.iterations, new_plan.states.flags[-1], health])
    return ctrl, bundle(record), bundle(joined), report


@stored_jit
@full_precision
def _follow(sys: Any, rest: Any, plan: Any, record: Any, state: State, numbers: Any) -> Any:
    """numbers: a `MeasurementTime`, and whether the plant is sent the joint targets."""
    moment, sends_targets = MeasurementTime(*numbers[:3]), numbers[3] > 0
    ctrl, targets, record, health = receding_horizon.follow(
        unpack(sys, rest), plan.open(), record.open(), state, moment, sends_targets
    )
    return ctrl, bundle(record), jnp.append(targets, health.astype(targets.dtype))


def begin(
    packed_task: PackedTask, state: State, clock: ClockReading
) -> tuple[TimedPlan, Bundle[PlantRecord]]:
    """The placeholder plan and the empty record that an episode starts from."""
    plan, record = _begin(packed_task.sys, packed_task.rest, state)
    return TimedPlan(plan, clock.now, clock.now), record


def compiled(
    packed_task: PackedTask, state: State, lead: float | None, follows: bool
) -> PackedTask:
    """Compile all that calls with this task need, by making one. It raises the task's errors.

    follows: whether to compile `follow` too.
    """
    clock = ClockReading(0.0, 0.0, 0.0, 0.0)
    current, record = begin(packed_task, state, clock)
    job = ReplanJob(packed_task, current, record, state, clock, 1, lead=lead)
    solve(job, IterationTimer())
    if follows:
        follow(job)
    _ = current.plan.contents  # so that reading a later plan compiles nothing
    return packed_task._replace(blank_plan=current.plan)


def _moment(current: TimedPlan, clock: ClockReading) -> tuple[float, float, float]:
    return clock.cost_time, clock.elapsed, clock.now - current.start


def follow(job: ReplanJob, sends_targets: bool = False) -> FollowResult:
    """What the current plan gives for this measurement."""
    task, numbers = job.packed_task, np.array([*_moment(job.current, job.clock), sends_targets])
    ctrl, record, report = _follow(
        task.sys, task.rest, job.current.plan, job.record, job.state, numbers
    )
    report = np.asarray(report)
    return FollowResult(ctrl, record, report[:-1], int(report[-1]))


def solve(job: ReplanJob, timer: IterationTimer) -> ReplanResult:
    """Replan. If that fails, the result holds the old plan and the control that it gives."""
    if job.time_budget is None:
        return _iterate(job, job.current, job.iterations, 0)
    deadline, results = perf_counter() + job.time_budget, list[ReplanResult]()

    def run(iterations: int, done: int) -> tuple[int, bool]:
        result = _iterate(job, results[-1].current if results else job.current, iterations, done)
        if result.status != Status.NON_FINITE or not results:
            results.append(result)
        return result.iterations, result.status == Status.MAX_ITERATIONS

    timer.spend(run, job.iterations, deadline)
    return results[-1]._replace(overran=perf_counter() > deadline)


def _iterate(job: ReplanJob, current: TimedPlan, iterations: int, done: int) -> ReplanResult:
    (task, sys, rest, *_), now = job.packed_task, job.clock.now
    lead = () if job.lead is None else (job.lead,)
    numbers = np.array([*_moment(current, job.clock), iterations, done, *lead])
    ctrl, record, plan, report = _replan(sys, rest, current.plan, job.record, job.state, numbers)
    code, used, flags, health = np.asarray(report).tolist()
    if (status := _STATUSES[code]) is not Status.NON_FINITE:
        current = TimedPlan(plan, now, now + task.latency + sum(lead))
        return ReplanResult(ctrl, record, current, status, used, health)
    overflowed = bool(flags & Flag.CONTACT_OVERFLOW) and not task.sys.structure.drops_contacts
    return ReplanResult(ctrl, record, current, status, used, health, overflowed)
