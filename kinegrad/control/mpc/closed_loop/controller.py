"""`Controller`: model-predictive control of any plant, from its measured states."""

from __future__ import annotations

import contextlib
import copy
import math
import threading
import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, Self

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.control.mpc.closed_loop import clocks, dispatch, receding_horizon, settings, tuning
from kinegrad.control.mpc.closed_loop.background import BackgroundPlanner
from kinegrad.control.mpc.closed_loop.changes import RunningTask, TaskChanges
from kinegrad.control.mpc.closed_loop.clocks import ClockComparison, ClockReading, IterationTimer
from kinegrad.control.mpc.closed_loop.dispatch import (
    FollowResult,
    ReplanJob,
    ReplanResult,
    TimedPlan,
)
from kinegrad.control.mpc.closed_loop.health import OF_PLANT, Health
from kinegrad.control.mpc.closed_loop.joint_targets import has_drives
from kinegrad.control.mpc.closed_loop.packed_task import (
    PackedTask,
    carried_over,
    fitted,
    pack,
    retyped,
)
from kinegrad.control.mpc.closed_loop.receding_horizon import (
    ControllerMemory,
    PlanningTask,
    PlantRecord,
)
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.solvers.problem import Status
from kinegrad.control.solvers.solver import Solver
from kinegrad.dynamics.collision.capacity import overflow_message
from kinegrad.dynamics.legged.stances import standing_legs
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError, ContactOverflowError, KinegradWarning
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.packing import Bundle

_tuning_lock = threading.Lock()  # held only to replace a controller's waiting values


class Controller:
    """Call it with each measured state. It shifts its last plan, replans, and returns a control.

    `horizon`, `substeps`, `solver` and all `options` (`goal`, `weights`, `cost`, `final_cost`,
    `constraints`, `max_speed`, `dynamics`) are those of `mpc.plan`.

    max_iterations: the solver's budget in each call. By default that of `solver`, if it is not
        that solver's own default; else unlimited under a `time_budget`. With no budget at all,
        `ILQR` is a real-time iteration (docs/solvers.md): 10 iterations for the first plan, and
        then 1, or 2 after a disturbance. Other solvers take 2 (`Shooting` 10).
    time_budget: the budget in seconds of wall-clock time. At least one iteration runs.
    first_iterations: a budget of its own for the first plan of an episode, with no time limit.
    latency: the delay [s] from a measurement until the control returned for it acts. The
        controller predicts the plant over that time, under the controls still on their way. The
        true delay may differ from it by about half.
    background: replan in a thread, while calls return the latest plan's feedback law at once.
        Only the first call of an episode waits for a plan. Use `close`, or a `with` block.

    The angle of a hinge may come from an encoder that wraps: the controller counts its turns.
    Values that your own functions capture are read when the controller is built, when a call is
    given the function again, and at `reset`.

    One thread at a time may use a controller. Any other may use `tunables` and `tune` meanwhile.
    """

    _last_good: TimedPlan | None  # as it was solved
    _current: TimedPlan | None  # the same in the present task's shape, or else a placeholder
    _record: Bundle[PlantRecord] | None
    _clock: ClockReading | None
    _clocks: ClockComparison
    _status: Status | None
    _solve_health: int  # the bits from the last solve
    _plant_health: int  # those from the last measurement
    _overruns: int
    _call_time: float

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
        setup = settings.make_setup(sys, horizon, substeps, solver, latency, options)
        self._changes = TaskChanges(setup)
        self._budget = settings.iteration_budget(
            setup.task.solver, max_iterations, first_iterations, time_budget
        )
        self._background, self._timer = bool(background), IterationTimer()
        self._lead = 0.0 if background else None  # of a solve that its call waits for
        self._on_wall_clock = self._background or time_budget is not None
        # Whether to compile `dispatch.follow` with each task. A simulation may never need it.
        self._follows = self._on_wall_clock or setup.task.latency > 0
        self._worker: BackgroundPlanner | None = None
        self._tuned: dict[str, np.ndarray] = {}  # waiting for a call; replaced, never changed
        self._tuned_names: frozenset[str] = frozenset()  # all that `tune` was ever given
        self._begin_episode()

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`. A copy goes on from the same plan, and shares no thread."""
        own = {name: copy.deepcopy(vars(self)[name]) for name in ("_clocks", "_timer")}
        return vars(self) | own | {"_changes": copy.copy(self._changes), "_worker": None}

    @property
    def plan(self) -> Plan | None:
        """The last good plan, or None before there is one."""
        return self._last_good.plan.contents if self._last_good else None

    @property
    def status(self) -> Status | None:
        """That of the last solve, or None before the first.

        `NON_FINITE` says that the solve failed or the measurement was not finite, so that the
        control came from the last good plan.
        """
        return Status.NON_FINITE if self._plant_health & Health.BAD_MEASUREMENT else self._status

    @property
    def health(self) -> Health:
        """What is wrong as of the last measurement, as flags. It is falsy when all is well."""
        bits = self._solve_health | self._plant_health
        if self._changes.running.pending:
            bits |= Health.COMPILING.value
        if self._worker and self._clock and self._worker.is_late(self._clock.now):
            bits |= Health.OVERRUN.value
        return Health(bits)

    @property
    def plan_age(self) -> float:
        """The time [s] from the measurement behind `plan` to the last one. With no plan, inf."""
        if self._last_good and self._clock:
            return self._clock.now - self._last_good.measured
        return math.inf

    @property
    def overruns(self) -> int:
        """How many solves of this episode have raised `Health.OVERRUN`."""
        return self._overruns

    @property
    def call_time(self) -> float:
        """The wall-clock time [s] that the last call took, or 0 before the first."""
        return self._call_time

    @property
    def tunables(self) -> dict[str, np.ndarray]:
        """The weights, targets and bounds that `tune` can change, by name: see docs/tuning.md."""
        return tuning.values_of(self._task())

    @property
    def sys(self) -> System:
        """The system that it plans with."""
        return self._changes.running.setup.task.sys

    def tune(self, values: Mapping[str, ArrayLike]) -> None:
        """Change some of `tunables`, all together and from the next call on. It never recompiles.

        Each value has the shape that it has there. A weight may also be one number for all entries.
        """
        checked = tuning.checked_values(self._task(), values)
        with _tuning_lock:
            self._tuned = self._tuned | checked
            self._tuned_names = self._tuned_names.union(checked)

    def __call__(self, state: State, time: float | None = None, **changes: Any) -> Array:
        """The control (nu,) for this measurement. It is finite and within the limits.

        time: the plant's clock [s], by default `state.time`. It must advance between calls.
        changes: a new `sys`, or new options such as `goal` or `cost`, kept for later calls. New
            numbers cause no recompile; new kinds of term do. A simulation waits for that. With
            `background`, a `time_budget` or a plant that runs in real time, calls go on without
            the change until a thread has compiled it, and a later call raises any error in it.
        """
        began = perf_counter()
        state, clock = self._read(state, time, may_repeat=False)
        running = self._with_tuning()
        if changes or not self._changes.is_settled:
            self._follows |= time is not None
            running = self._changed(changes, state, self._may_wait)
        if self._background and self._last_good:
            ctrl = self._in_background(running, state, clock)
        else:
            job = self._job(running, state, clock)
            result = dispatch.solve(job, self._timer)
            late = not self._on_wall_clock and self._clocks.end_call(job.packed_task.task.dt)
            self._adopt(job, result, late)
            self._changes.running, self._clock, self._record = running, clock, result.record
            ctrl, self._plant_health = result.ctrl, result.health & OF_PLANT
        self._call_time = perf_counter() - began
        return ctrl

    def feedback(self, state: State, time: float | None = None) -> Array:
        """The control (nu,) from the present plan's feedback law, without replanning.

        Use it between calls, when the plant is measured more often than it is planned for.
        """
        return self._follow(state, time, sends_targets=False).ctrl

    def joint_targets(
        self, state: State, time: float | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`qpos, qvel, torque` for drivers that apply `torque + kp (qpos - q) + kd (qvel - v)`.

        Each is (nu,), in the order of the actuators, for the joint or tendon that each one drives.
        They are the plan's position [rad, m] and velocity for the time at which they will act, and
        its force [N m, N] with the gear applied, whether the model has motors or servos. An angle
        is on the turn that its encoder reads. Like `feedback`, this does not replan.
        """
        if not has_drives(self.sys.structure):
            raise ArgumentError(
                "No actuator of this model drives a hinge, a slide or a tendon, so it has no joint "
                "targets. Use controller.feedback(state)."
            )
        qpos, qvel, torque = self._follow(state, time, True).targets.reshape(3, -1).copy()
        return qpos, qvel, torque

    def warmup(self) -> Self:
        """Compile all that calls will need. The plan and the clock are left as they are."""
        self._follows, changes = True, self._changes
        changes.running = self._changed({}, self.sys.state(), lambda: True)
        task = changes.running.packed
        assert task is not None
        dispatch.compiled(task, task.task.sys.state(), self._lead, follows=True)
        return self

    def reset(self) -> None:
        """Forget the plan, the clock and the turns counted, for a new episode.

        The goal, cost and system stay. Your own functions read their captured values again.
        """
        self.close()
        self._changes.read_closures_again()
        self._begin_episode()

    def close(self) -> None:
        """End the threads, once their solve or compile is over. A later call starts new ones."""
        worker, self._worker = self._worker, None
        if worker:
            worker.close()
        self._changes.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def init(self, state: State, **changes: Any) -> ControllerMemory:
        """The first memory for `step`. Give it any `changes` that alter the kinds of term."""
        memory: ControllerMemory = receding_horizon.first_memory(
            settings.with_changes(self._with_tuning().setup, changes).task, state
        )
        return memory

    def step(
        self, memory: ControllerMemory, state: State, **changes: Any
    ) -> tuple[Array, ControllerMemory]:
        """A call as a pure function, for `jit`, `scan` and `vmap`: the control and the next memory.

        The control is (nu,). The memory has a controller's `plan`, `plan_age`, `status` and
        `health`. The clock is `state.time`, and `changes` apply to this call only.
        """
        if self._on_wall_clock:
            raise ArgumentError(
                "step is a pure function, so it has no thread and no wall clock. Build "
                "the controller with max_iterations, and without time_budget or background."
            )
        checks.check_type("memory", memory, ControllerMemory, "controller.init(state)")
        task, budget = (
            settings.with_changes(self._with_tuning().setup, changes).task,
            self._budget,
        )
        ctrl, memory = receding_horizon.step(
            task, memory, state, budget.first or budget.per_call, budget.per_call
        )
        return ctrl, memory

    def _probe_(self) -> ControllerProbe:
        """For `view.live`, which lies in a package that cannot import this one."""
        return ControllerProbe(self)

    def _task(self) -> PlanningTask:
        waiting = self._tuned  # first, as a call may put them in force meanwhile
        return tuning.with_values(self._changes.running.setup.task, waiting)

    def _with_tuning(self) -> RunningTask:
        """Values stop waiting only once they are in force, so `tunables` never misses one."""
        if applied := self._tuned:
            self._changes.retune(applied)
            with _tuning_lock:
                self._tuned = {k: x for k, x in self._tuned.items() if x is not applied.get(k)}
        return self._changes.running

    def _begin_episode(self) -> None:
        self._current = self._last_good = self._record = self._clock = self._status = None
        self._solve_health = self._plant_health = self._overruns = 0
        self._clocks, self._call_time = ClockComparison(), 0.0

    def _read(self, state: State, time: Any, may_repeat: bool) -> tuple[State, ClockReading]:
        checks.check_type("state", state, State, "sys.state(qpos=..., qvel=..., time=...)")
        if any(map(is_tracer, (state.qpos, state.qvel, state.time, time))):
            raise ArgumentError(
                "A controller remembers its plan, so it cannot be called under jit, scan or vmap. "
                "Use controller.init and controller.step there."
            )
        clock = clocks.read(self._clock, state.time, time, may_repeat)
        if self._last_good:
            self._clocks.note(clock)
        return retyped(state), clock

    def _may_wait(self) -> bool:
        """Whether a call may stop to compile, because the plant has not started or waits for it."""
        return not (self._last_good and (self._on_wall_clock or self._clocks.is_real_time()))

    def _changed(
        self, changes: dict[str, Any], state: State, may_wait: Callable[[], bool]
    ) -> RunningTask:
        caller, lead, follows = threading.get_ident(), self._lead, self._follows

        def compile_task(task: PlanningTask) -> PackedTask:
            in_thread = threading.get_ident() != caller
            example = fitted(state, task.sys)
            return dispatch.compiled(pack(task, example), example, lead, follows or in_thread)

        return self._changes.applied(changes, compile_task, may_wait)

    def _job(self, running: RunningTask, state: State, clock: ClockReading) -> ReplanJob:
        task, current, record, budget = running.packed, self._current, self._record, self._budget
        assert task is not None
        assert task.blank_plan is not None
        if running.pending:
            state = fitted(state, task.task.sys)
        if current is None or record is None:
            current, record = dispatch.begin(task, state, clock)
        elif current.plan.layout is not task.blank_plan.layout:
            current = current._replace(plan=carried_over(current.plan, task.blank_plan))
        if budget.first and not self._last_good:
            return ReplanJob(task, current, record, state, clock, budget.first, None, self._lead)
        return ReplanJob(
            task, current, record, state, clock, budget.per_call, budget.seconds, self._lead
        )

    def _adopt(self, job: ReplanJob, result: ReplanResult, late: bool) -> None:
        if result.overflowed:
            message = overflow_message(job.packed_task.task.sys.structure)
            if not self._last_good:
                raise ContactOverflowError(message)
            warnings.warn(f"The last good plan stays in force. {message}", KinegradWarning, 3)
        self._current, self._status = result.current, result.status
        if result.status is not Status.NON_FINITE:
            self._last_good = result.current
        self._solve_health = result.health & ~OF_PLANT
        if late or result.overran:
            self._solve_health |= Health.OVERRUN.value
            self._overruns += 1

    def _follow(self, state: State, time: float | None, sends_targets: bool) -> FollowResult:
        if self._current is None:
            raise ArgumentError("There is no plan to follow yet. Call controller(state) first.")
        state, clock = self._read(state, time, may_repeat=True)
        return self._follow_job(self._job(self._changes.running, state, clock), sends_targets)

    def _follow_job(self, job: ReplanJob, sends_targets: bool = False) -> FollowResult:
        result = dispatch.follow(job, sends_targets)
        self._clock, self._current, self._record = job.clock, job.current, result.record
        self._plant_health, self._follows = result.health, True
        return result

    def _in_background(self, running: RunningTask, state: State, clock: ClockReading) -> Array:
        worker = self._worker = self._worker or BackgroundPlanner()
        if arrived := worker.collect(clock.now):
            self._adopt(*arrived)
        job = self._job(running, state, clock)
        ctrl, self._changes.running = self._follow_job(job).ctrl, running
        if worker.is_idle and not self._plant_health & Health.BAD_MEASUREMENT.value:
            worker.submit(job, self._timer)
        return ctrl


class ControllerProbe:
    """The `Probe` of `view.dashboard.subject`, which describes each member."""

    def __init__(self, controller: Controller) -> None:
        task, self._controller = controller._changes.running.setup.task, controller
        self.horizon, self.dt, self.latency = task.horizon, task.dt, task.latency

    def knobs(self) -> dict[str, tuple[tuning.Tunable, np.ndarray]]:
        values = tuning.values_of(task := self._controller._task())
        return {name: (x, values[name]) for name, x in tuning.tunables(task).items()}

    def tuned_names(self) -> frozenset[str]:
        return self._controller._tuned_names

    def revision(self) -> tuple[object, ...]:
        return self._controller._tuned, self._controller._changes.running.setup

    def clock(self) -> float | None:
        return clock.now if (clock := self._controller._clock) else None

    def plan(self) -> Plan | None:
        return good.plan.on_host() if (good := self._controller._last_good) else None

    def stance(self) -> np.ndarray | None:
        if "walking.duty" in self.knobs():
            with contextlib.suppress(ArgumentError):  # the cost was told the pose or the feet
                return standing_legs(self._controller.sys).qpos
        return None

    def twin(self) -> Controller:
        original = self._controller
        twin = object.__new__(type(original))
        vars(twin).update(vars(original), _worker=None, _timer=IterationTimer())
        twin._changes = copy.copy(original._changes)
        twin._begin_episode()
        return twin


def task_and_budget(controller: Controller) -> tuple[PlanningTask, settings.IterationBudget]:
    """With every change that it has been given, whether or not that is compiled yet."""
    running = controller._changes.running
    setup = running.setup._replace(task=controller._task())
    for change in running.pending:
        setup = settings.with_changes(setup, change.options)
    return setup.task, controller._budget
