"""`Controller`: model-predictive control of any plant, from its measured states."""

from __future__ import annotations

import math
import warnings
from typing import Any, Self

from jax import Array

from kinegrad import checks
from kinegrad.control.mpc.closed_loop import clocks, dispatch, receding_horizon, settings
from kinegrad.control.mpc.closed_loop.background import BackgroundPlanner
from kinegrad.control.mpc.closed_loop.clocks import ClockReading, IterationTimer
from kinegrad.control.mpc.closed_loop.dispatch import PackedTask, ReplanJob, ReplanResult, TimedPlan
from kinegrad.control.mpc.closed_loop.receding_horizon import (
    ControllerMemory,
    PlanningTask,
    PlantRecord,
)
from kinegrad.control.mpc.closed_loop.settings import ControllerSetup
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.solvers.problem import Status
from kinegrad.control.solvers.solver import Solver
from kinegrad.dynamics.collision.capacity import overflow_message
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError, ContactOverflowError, KinegradWarning
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.packing import Bundle


class Controller:
    """Call it with each measured state. It shifts its last plan, replans, and returns a control.

    `horizon`, `substeps`, `solver` and all `options` (`goal`, `cost`, `final_cost`,
    `constraints`, `dynamics`) are those of `mpc.plan`.

    max_iterations: the solver's budget in each call. By default that of `solver`, if it is not
        that solver's own default; else unlimited under a `time_budget`; else its
        `controller_iterations`, which is 2 (10 for `Shooting`).
    time_budget: the budget in seconds of wall-clock time. At least one iteration runs.
    first_iterations: a budget of its own for the first plan of an episode, with no time limit.
    latency: the delay [s] from a measurement until the control returned for it acts. The
        controller predicts the plant over that time, under the controls still on their way.
    background: replan in a thread, while calls return the latest plan's feedback law at once.
        Only the first call of an episode waits for a plan. Use `close`, or a `with` block.

    The angle of a hinge may come from an encoder that wraps: the controller counts its turns.
    Values that your own functions capture are read when the controller is built, when a call is
    given the function again, and at `reset`.

    One thread at a time may use a controller.
    """

    _current: TimedPlan | None  # the last good plan, or a placeholder until `_has_plan`
    _record: Bundle[PlantRecord] | None
    _clock: ClockReading | None
    _status: Status | None
    _has_plan: bool
    _measurement_lost: bool  # the last measurement was invalid, and no solve saw it
    _overruns: int
    _last_good_setup: ControllerSetup  # the last one that did not raise
    _submitted_setup: ControllerSetup  # that of the job in the background

    def __init__(
        self,
        sys: System,
        horizon: int = 50,
        *,
        substeps: int | None = None,
        solver: Solver | None = None,
        max_iterations: int | None = None,
        time_budget: float | None = None,
        first_iterations: int | None = None,
        latency: float = 0.0,
        background: bool = False,
        **options: Any,
    ) -> None:
        solver = settings.solver_for(solver, max_iterations, time_budget)
        self._setup = settings.make_setup(sys, horizon, substeps, solver, latency, options)
        # It is packed on first use, as `sys` may be traced for `step`.
        self._packed_task: PackedTask | None = None
        self._budget = settings.iteration_budget(
            self._setup.task.solver, max_iterations, first_iterations, time_budget
        )
        self._background, self._timer = bool(background), IterationTimer()
        self._worker: BackgroundPlanner | None = None
        self._begin_episode()

    @property
    def plan(self) -> Plan | None:
        """The last good plan, or None before there is one."""
        return self._current.plan.contents if self._current and self._has_plan else None

    @property
    def status(self) -> Status | None:
        """That of the last solve, or None before the first.

        `NON_FINITE` says that the solve failed or the measurement was not finite, so that the
        control came from the last good plan.
        """
        return Status.NON_FINITE if self._measurement_lost else self._status

    @property
    def plan_age(self) -> float:
        """The time [s] from the measurement behind `plan` to the last one. With no plan, inf."""
        if self._current and self._clock and self._has_plan:
            return self._clock.now - self._current.measured
        return math.inf

    @property
    def overruns(self) -> int:
        """How many solves of this episode exceeded `time_budget`, or came later than predicted."""
        return self._overruns

    def __call__(self, state: State, time: float | None = None, **changes: Any) -> Array:
        """The control (nu,) for this measurement. It is finite and within the limits.

        time: the plant's clock [s], by default `state.time`. It must advance between calls.
        changes: a new `sys`, or new options such as `goal` or `cost`, kept for later calls. New
            numbers cause no recompile; new kinds of term do.
        """
        clock = self._read(state, time, may_repeat=False)
        setup = settings.with_changes(self._setup, changes)
        if self._background and self._has_plan:
            return self._in_background(setup, state, clock)
        job = self._job(setup.task, state, clock)
        if self._background:
            self._compile(job)
        result = dispatch.solve(job, self._timer)
        self._adopt(job, result, late=False)
        self._setup = self._last_good_setup = setup
        self._clock, self._record, self._measurement_lost = clock, result.record, False
        return result.ctrl

    def feedback(self, state: State, time: float | None = None) -> Array:
        """The control (nu,) from the present plan's feedback law, without replanning.

        Use it between calls, when the plant is measured more often than it is planned for.
        """
        if self._current is None:
            raise ArgumentError("There is no plan to follow yet. Call controller(state) first.")
        clock = self._read(state, time, may_repeat=True)
        return self._follow(self._job(self._setup.task, state, clock))

    def warmup(self) -> Self:
        """Compile all that calls will need. The plan and the clock are left as they are."""
        packed_task = self._packed_task = dispatch.pack_task(self._setup.task, self._packed_task)
        state, clock = packed_task.task.sys.state(), clocks.read(None, 0.0, None)
        job = ReplanJob(packed_task, *dispatch.begin(packed_task, state, clock), state, clock, 1)
        dispatch.solve(job, self._timer)
        self._compile(job)
        return self

    def reset(self) -> None:
        """Forget the plan, the clock and the turns counted, for a new episode.

        The goal, cost and system stay. Your own functions read their captured values again.
        """
        self._setup = settings.with_fresh_closures(self._setup)
        self.close()
        self._begin_episode()

    def close(self) -> None:
        """End the background thread, once its solve is over. A later call starts a new one."""
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def init(self, state: State, **changes: Any) -> ControllerMemory:
        """The first memory for `step`. Give it any `changes` that alter the kinds of term."""
        memory: ControllerMemory = receding_horizon.first_memory(
            settings.with_changes(self._setup, changes).task, state
        )
        return memory

    def step(
        self, memory: ControllerMemory, state: State, **changes: Any
    ) -> tuple[Array, ControllerMemory]:
        """A call as a pure function, for `jit`, `scan` and `vmap`: the control and the next memory.

        The control is (nu,). The memory has the `plan`, `plan_age` and `status` of a controller.
        The clock is `state.time`, and `changes` apply to this call only.
        """
        if self._background or self._budget.seconds is not None:
            raise ArgumentError(
                "step is a pure function, so it has no thread and no wall clock. Build "
                "the controller with max_iterations, and without time_budget or background."
            )
        checks.check_type("memory", memory, ControllerMemory, "controller.init(state)")
        task, budget = settings.with_changes(self._setup, changes).task, self._budget
        ctrl, memory = receding_horizon.step(
            task, memory, state, budget.first or budget.per_call, budget.per_call
        )
        return ctrl, memory

    def _begin_episode(self) -> None:
        self._last_good_setup = self._submitted_setup = self._setup
        self._current = self._record = self._clock = self._status = None
        self._has_plan, self._measurement_lost, self._overruns = False, False, 0

    def _read(self, state: State, time: Any, may_repeat: bool) -> ClockReading:
        checks.check_type("state", state, State, "sys.state(qpos=..., qvel=..., time=...)")
        if any(map(is_tracer, (state.qpos, state.qvel, state.time, time))):
            raise ArgumentError(
                "A controller remembers its plan, so it cannot be called under jit, scan or vmap. "
                "Use controller.init and controller.step there."
            )
        return clocks.read(self._clock, state.time, time, may_repeat)

    def _job(self, task: PlanningTask, state: State, clock: ClockReading) -> ReplanJob:
        packed_task = self._packed_task = dispatch.pack_task(task, self._packed_task)
        current, record, budget = self._current, self._record, self._budget
        if current is None or record is None:
            current, record = dispatch.begin(packed_task, state, clock)
        if budget.first and not self._has_plan:
            return ReplanJob(packed_task, current, record, state, clock, budget.first)
        return ReplanJob(
            packed_task, current, record, state, clock, budget.per_call, budget.seconds
        )

    def _compile(self, job: ReplanJob) -> None:
        dispatch.follow(job)
        if self._background:
            dispatch.solve(job._replace(iterations=1, time_budget=None, lead=0.0), self._timer)

    def _adopt(self, job: ReplanJob, result: ReplanResult, late: bool) -> None:
        if result.overflowed:
            message = overflow_message(job.packed_task.task.sys.structure)
            if not self._has_plan:
                raise ContactOverflowError(message)
            warnings.warn(f"The last good plan stays in force. {message}", KinegradWarning, 3)
        self._current, self._status = result.current, result.status
        self._has_plan |= result.status != Status.NON_FINITE
        self._overruns += late or result.seconds > (job.time_budget or math.inf)

    def _follow(self, job: ReplanJob) -> Array:
        ctrl, self._record, valid = dispatch.follow(job)
        self._clock, self._measurement_lost = job.clock, not valid
        return ctrl

    def _in_background(self, setup: ControllerSetup, state: State, clock: ClockReading) -> Array:
        worker = self._worker = self._worker or BackgroundPlanner()
        try:
            arrived = worker.collect(clock.now)
        except Exception:
            self._setup = self._last_good_setup
            raise
        if arrived:
            self._adopt(*arrived)
            self._last_good_setup = self._submitted_setup
        job = self._job(setup.task, state, clock)
        ctrl, self._setup = self._follow(job), setup
        if worker.is_idle and not self._measurement_lost:
            worker.submit(job, self._timer)
            self._submitted_setup = setup
        return ctrl
