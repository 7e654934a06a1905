"""`Controller`: model-predictive control of any plant, from its measured states."""

from __future__ import annotations

import math
from typing import Any, Self

from jax import Array

from kinegrad import checks
from kinegrad.compiler.jax_internals import is_tracer
from kinegrad.control import clocks, receding, replanning, settings
from kinegrad.control.background import Worker
from kinegrad.control.bundles import Bundle
from kinegrad.control.clocks import Pace, Reading
from kinegrad.control.options import Solver
from kinegrad.control.plans import Plan
from kinegrad.control.prediction import Sent
from kinegrad.control.problem import Status
from kinegrad.control.receding import Memory, Task
from kinegrad.control.replanning import Held, Job, Loaded, Result
from kinegrad.dynamics.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError


class Controller:
    """Call it with each measured state. It shifts its last plan, replans, and returns a control.

    `horizon`, `substeps`, `solver` and all `options` (`goal`, `cost`, `final_cost`,
    `constraints`, `dynamics`) are those of `mpc.plan`.

    max_iterations: the solver's budget in each call. By default that of `solver`, if it is not
        that solver's own default; else unlimited under a `time_budget`; else 2 (10 for `Shooting`).
    time_budget: the budget in seconds on the wall. At least one iteration runs.
    first_iterations: a budget of its own for the first plan of an episode, with no time limit.
    latency: the delay [s] from a measurement until the control returned for it acts. The
        controller predicts the plant over that time, under the controls still on their way.
    background: replan in a thread, while calls return the latest plan's feedback law at once.
        Only the first call of an episode waits for a plan. Use `close`, or a `with` block.

    One thread at a time may use a controller.
    """

    _held: Held | None  # the last good plan, or a stand-in for it until `_planned`
    _sent: Bundle[Sent] | None
    _clock: Reading | None
    _status: Status | None
    _planned: bool
    _lost: bool  # the last measurement was unsound, and no solve saw it
    _overruns: int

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
        self._task = settings.task(sys, horizon, substeps, solver, latency, options)
        self._loaded: Loaded | None = None  # made on first use, as `sys` may be traced for `step`
        self._budget = settings.budget(solver, max_iterations, first_iterations, time_budget)
        self._background, self._pace = bool(background), Pace()
        self._worker: Worker | None = None
        self._proven = self._task  # the last one that did not raise
        self.reset()

    @property
    def plan(self) -> Plan | None:
        """The last good plan, or None before there is one."""
        return self._held.plan.contents if self._held and self._planned else None

    @property
    def status(self) -> Status | None:
        """That of the last solve, or None before the first.

        `NON_FINITE` says that the solve failed or the measurement was not finite, so that the
        control came from the last good plan.
        """
        return Status.NON_FINITE if self._lost else self._status

    @property
    def plan_age(self) -> float:
        """The time [s] from the measurement behind `plan` to the last one. With no plan, inf."""
        if self._held and self._clock and self._planned:
            return self._clock.now - self._held.measured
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
        clock = self._read(state, time, may_stand=False)
        task = settings.changed(self._task, changes)
        if self._background and self._planned:
            return self._in_background(task, state, clock)
        job = self._job(task, state, clock)
        if self._background:
            self._compile(job)
        result = replanning.solve(job, self._pace)
        self._adopt(result, job.time_budget, late=False)
        self._task = self._proven = task
        self._clock, self._sent, self._lost = clock, result.sent, False
        return result.ctrl

    def feedback(self, state: State, time: float | None = None) -> Array:
        """The control (nu,) from the present plan's feedback law, without replanning.

        Use it between calls, when the plant is measured more often than it is planned for.
        """
        if self._held is None:
            raise ArgumentError("There is no plan to follow yet. Call controller(state) first.")
        return self._follow(self._job(self._task, state, self._read(state, time, may_stand=True)))

    def warmup(self) -> Self:
        """Compile all that calls will need. The plan and the clock are left as they are."""
        loaded = self._loaded = replanning.load(self._task, self._loaded)
        state, clock = self._task.sys.state(), clocks.read(None, 0.0, None)
        job = Job(loaded, *replanning.begin(loaded, state, clock), state, clock, 1)
        replanning.solve(job, self._pace)
        self._compile(job)
        return self

    def reset(self) -> None:
        """Forget the plan and the clock, for a new episode. The goal, cost and system stay."""
        self.close()
        self._held = self._sent = self._clock = self._status = None
        self._planned, self._lost, self._overruns = False, False, 0

    def close(self) -> None:
        """End the background thread, once its solve is over. A later call starts a new one."""
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def init(self, state: State, **changes: Any) -> Memory:
        """The first memory for `step`. Give it any `changes` that alter the kinds of term."""
        memory: Memory = receding.first_memory(settings.changed(self._task, changes), state)
        return memory

    def step(self, memory: Memory, state: State, **changes: Any) -> tuple[Array, Memory]:
        """A call as a pure function, for `jit`, `scan` and `vmap`: the control and the next memory.

        The control is (nu,). The memory has the `plan`, `plan_age` and `status` of a controller.
        The clock is `state.time`, and `changes` apply to this call only.
        """
        if self._background or self._budget.seconds is not None:
            raise ArgumentError(
                "step is a pure function, so it has no thread and no clock on the wall. Build "
                "the controller with max_iterations, and without time_budget or background."
            )
        checks.check_type("memory", memory, Memory, "controller.init(state)")
        task, budget = settings.changed(self._task, changes), self._budget
        ctrl, memory = receding.step(task, memory, state, budget.first or budget.most, budget.most)
        return ctrl, memory

    def _read(self, state: State, time: Any, may_stand: bool) -> Reading:
        checks.check_type("state", state, State, "sys.state(qpos=..., qvel=..., time=...)")
        if any(map(is_tracer, (state.qpos, state.qvel, state.time, time))):
            raise ArgumentError(
                "A controller remembers its plan, so it cannot be called under jit, scan or vmap. "
                "Use controller.init and controller.step there."
            )
        return clocks.read(self._clock, state.time, time, may_stand)

    def _job(self, task: Task, state: State, clock: Reading) -> Job:
        loaded = self._loaded = replanning.load(task, self._loaded)
        held, sent, budget = self._held, self._sent, self._budget
        if held is None or sent is None:
            held, sent = replanning.begin(loaded, state, clock)
        if budget.first and not self._planned:
            return Job(loaded, held, sent, state, clock, budget.first)
        return Job(loaded, held, sent, state, clock, budget.most, budget.seconds)

    def _compile(self, job: Job) -> None:
        replanning.follow(job)
        if self._background:
            replanning.solve(job._replace(iterations=1, time_budget=None, lead=0.0), self._pace)

    def _adopt(self, result: Result, time_budget: float | None, late: bool) -> None:
        self._held, self._status = result.held, result.status
        self._planned |= result.status != Status.NON_FINITE
        self._overruns += late or (time_budget is not None and result.seconds > time_budget)

    def _follow(self, job: Job) -> Array:
        ctrl, self._sent, sound = replanning.follow(job)
        self._clock, self._lost = job.clock, not sound
        return ctrl

    def _in_background(self, task: Task, state: State, clock: Reading) -> Array:
        worker = self._worker = self._worker or Worker()
        try:
            arrived = worker.collect(clock.now)
        except Exception:
            self._task = self._proven
            raise
        if arrived:
            job, result, late = arrived
            self._adopt(result, job.time_budget, late)
            self._proven = job.loaded.task
        job = self._job(task, state, clock)
        ctrl, self._task = self._follow(job), task
        if worker.is_idle and not self._lost:
            worker.submit(job, self._pace)
        return ctrl
