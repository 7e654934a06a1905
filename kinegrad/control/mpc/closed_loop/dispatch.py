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
from kinegrad.control.mpc.closed_loop.receding_horizon import (
    MeasurementTime,
    PlanningTask,
    PlantRecord,
)
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.solvers import history
from kinegrad.control.solvers.problem import Status
from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.packing import packed, unpacked
from kinegrad.dynamics.system import System
from kinegrad.numerics.packing import Bundle, bundle
from kinegrad.numerics.precision import full_precision


class PackedTask(NamedTuple):
    """A task, and the same packed in few arrays. The system is apart, as it changes less often."""

    task: PlanningTask
    sys: System
    rest: Bundle[PlanningTask]


def pack_task(task: PlanningTask, last: PackedTask | None = None) -> PackedTask:
    if last and task is last.task:
        return last
    nothing: Any = None
    return PackedTask(task, packed(task.sys), bundle(dataclasses.replace(task, sys=nothing)))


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
    overflowed: bool = False  # it failed for lack of room for the contacts
    seconds: float = 0.0  # of wall-clock time


def _unpack_task(sys: System, rest: Bundle[PlanningTask]) -> PlanningTask:
    return dataclasses.replace(rest.open(), sys=unpacked(sys))


@stored_jit
@full_precision
def _begin(sys: System, rest: Bundle[PlanningTask], state: State) -> Any:
    plan, record = receding_horizon.begin(_unpack_task(sys, rest), state)
    return bundle(plan), bundle(record)


@stored_jit
@full_precision
def _replan(sys: Any, rest: Any, plan: Any, record: Any, state: State, numbers: Any) -> Any:
    """numbers: a `MeasurementTime`, the iterations to run, those `done`, and any lead.

    `done` iterations on this same measurement have led to `plan`.
    """
    task, plan, moment = _unpack_task(sys, rest), plan.open(), MeasurementTime(*numbers[:3])
    iterations, done = numbers[3:5].astype(jnp.int32)
    ctrl, record, new_plan = receding_horizon.replan(
        task, plan, record.open(), state, moment, iterations, done > 0, *numbers[5:]
    )
    log = history.joined(plan.log, done, new_plan.log, new_plan.iterations)
    joined = dataclasses.replace(new_plan, iterations=done + new_plan.iterations, log=log)
    report = jnp.stack([new_plan.status, new_plan.iterations, new_plan.states.flags[-1]])
    return ctrl, bundle(record), bundle(joined), report


@stored_jit
@full_precision
def _follow(sys: Any, rest: Any, plan: Any, record: Any, state: State, times: Any) -> Any:
    task = _unpack_task(sys, rest)
    ctrl, record, valid = receding_horizon.follow(
        task, plan.open(), record.open(), state, MeasurementTime(*times)
    )
    return ctrl, bundle(record), valid


def begin(
    packed_task: PackedTask, state: State, clock: ClockReading
) -> tuple[TimedPlan, Bundle[PlantRecord]]:
    """The placeholder plan and the empty record that an episode starts from."""
    task, sys, rest = packed_task

    def compile_replan(begun: Any) -> None:
        numbers = np.zeros(len(MeasurementTime._fields) + 2)
        _replan(sys, rest, *begun, state, numbers, optimize=task.works_on_xla, run=False)

    plan, record = _begin(sys, rest, state, optimize=False, meanwhile=compile_replan)
    _ = plan.contents  # so that reading a later plan compiles nothing
    return TimedPlan(plan, clock.now, clock.now), record


def _moment(current: TimedPlan, clock: ClockReading) -> list[float]:
    return [clock.cost_time, clock.elapsed, clock.now - current.start]


def follow(job: ReplanJob) -> tuple[Array, Bundle[PlantRecord], bool]:
    """The current plan's feedback law, the new record, and whether the measurement is valid."""
    (_, sys, rest), times = job.packed_task, np.array(_moment(job.current, job.clock))
    ctrl, record, valid = _follow(sys, rest, job.current.plan, job.record, job.state, times)
    return ctrl, record, bool(valid)


def solve(job: ReplanJob, timer: IterationTimer) -> ReplanResult:
    """Replan. If that fails, the result holds the old plan and the control that it gives."""
    began, (task, sys, rest) = perf_counter(), job.packed_task
    lead = [] if job.lead is None else [job.lead]
    results: list[ReplanResult] = []
    start = job.clock.now + task.latency + sum(lead)

    def run(iterations: int, done: int) -> tuple[int, bool]:
        current = results[-1].current if results else job.current
        numbers = np.array([*_moment(current, job.clock), iterations, done, *lead])
        ctrl, record, plan, report = _replan(
            sys, rest, current.plan, job.record, job.state, numbers, optimize=task.works_on_xla
        )
        status, used, flags = np.asarray(report).tolist()
        if status != Status.NON_FINITE:
            results.append(
                ReplanResult(ctrl, record, TimedPlan(plan, job.clock.now, start), Status(status))
            )
        elif not results:
            overflowed = (
                bool(flags & Flag.CONTACT_OVERFLOW) and not task.sys.structure.drops_contacts
            )
            results.append(ReplanResult(ctrl, record, current, Status.NON_FINITE, overflowed))
        return used, status == Status.MAX_ITERATIONS

    if job.time_budget is None:
        run(job.iterations, 0)
    else:
        timer.spend(run, job.iterations, began + job.time_budget)
    return results[-1]._replace(seconds=perf_counter() - began)
