"""One cycle of receding-horizon control, as pure functions that run under `jit`.

A cycle estimates the state that the next control will meet, shifts the last plan to it, and
improves that plan. `Controller` adds a clock and a budget. Times here are differences, which the
caller takes in whatever precision its clock needs.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.executables import with_head_start
from kinegrad.control.constraints.speed_limits import with_speed_bounds
from kinegrad.control.costs import defaults, expansion, governor
from kinegrad.control.mpc import angle_unwrapping, planning
from kinegrad.control.mpc.angle_unwrapping import TurnCount
from kinegrad.control.mpc.closed_loop import delay_filter, health, joint_targets, latency
from kinegrad.control.mpc.closed_loop.delay_filter import DelayEstimate
from kinegrad.control.mpc.closed_loop.health import Health
from kinegrad.control.mpc.closed_loop.latency import SentControls
from kinegrad.control.mpc.plan_result import AgedPlan, Plan, held_knots, long_hold
from kinegrad.control.mpc.status_array import register_with_status
from kinegrad.control.solvers.problem import Status
from kinegrad.control.solvers.solver import Solver
from kinegrad.control.transcription.knots import Physics
from kinegrad.control.transcription.speed_filter import filtered_control
from kinegrad.control.transcription.user_dynamics import physics_of
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.queries.force_limits import UNLIMITED_SATURATION, can_saturate
from kinegrad.dynamics.queries.statics import holding_control
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import clamp, pick
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.precision import full_precision

_MEASURED = ("act", "time", "mocap_pos", "mocap_quat", "qfrc_applied", "xfrc_applied")
_DIVERGED = 1e10  # beyond this a position or a velocity has diverged, as in MuJoCo
# For speed limits, a control is held as long as any recent one was, within these bounds [s].
_SHORTEST_HOLD, _LONGEST_HOLD = 0.02, 0.1
_FIRST_HOLD = 0.05  # [s], when there has been none


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PlanningTask:
    """What to plan for. `options` are keyword arguments of `plan`."""

    sys: System
    options: dict[str, Any]
    solver: Solver
    horizon: int = field(metadata={"static": True})
    substeps: int | None = field(metadata={"static": True})
    latency: float = field(metadata={"static": True})

    @property
    def dt(self) -> float:
        """The time between knots [s]."""
        return (self.substeps or defaults.default_substeps(self.sys)) * self.sys.structure.timestep

    @property
    def max_speed(self) -> Any:
        """(nv,): the limits to keep on the plant, or None."""
        limit, constraints = self.options.get("max_speed"), self.options.get("constraints", ())
        return with_speed_bounds(self.sys.structure, limit, constraints)

    def safe_control(self, state: State, ctrl: Array, recent: Array) -> Array:
        """`ctrl`, changed if a servo would ring, or a joint exceed its speed limit, under it."""
        if "dynamics" not in self.options and can_saturate(self.sys.structure):
            low, high = Physics(jnp.asarray(UNLIMITED_SATURATION / 2)).limits(self.sys, state)
            ctrl = jnp.where(is_valid(state), clamp(ctrl, low, high), ctrl)
        if (max_speed := self.max_speed) is None:
            return ctrl
        hold = jnp.where(recent > 0, jnp.clip(recent, _SHORTEST_HOLD, _LONGEST_HOLD), _FIRST_HOLD)
        steps = jnp.ceil(hold / self.sys.timestep - 1e-3).astype(jnp.int32)
        physics = physics_of(self.options.get("dynamics"), max_speed)
        return filtered_control(physics, self.sys, state, ctrl, steps)

    def cost_of(self, state: State) -> Array:
        """A stand-in for the cost of staying at this state, to choose a first reading's turn."""
        costs = [self.options.get(name) for name in ("cost", "final_cost")]
        total = sum(expansion.evaluate(c, self.sys, state, state.ctrl) for c in costs if c)
        if (goal := self.options.get("goal")) is not None:
            total += jnp.sum((state.qpos - checked(self.sys.structure, goal, "goal").qpos) ** 2)
        return jnp.asarray(total)

    def solve(self, state: State, warm_start: Plan | None, iterations: Any) -> Plan:
        solver = self.solver.with_budget(iterations)
        spacing: dict[str, Any] = {"horizon": self.horizon, "substeps": self.substeps}
        options = self.options | {"max_speed": self.max_speed}
        if "goal" not in options:  # they are kept for a later goal
            del options["weights"]
        elif self.max_speed is None:
            goal = checked(self.sys.structure, options["goal"], "goal")
            options["goal"] = governor.within_lead(self.sys.structure, state, goal)
        return planning.plan(
            self.sys, state, **spacing, **options, solver=solver, warm_start=warm_start
        )


class MeasurementTime(NamedTuple):
    """When a measurement was taken [s]."""

    time: Array  # as costs see it
    elapsed: Array  # since the last measurement
    age: Array  # since the start of the last good plan


class PlantRecord(NamedTuple):
    """What a controller knows of its plant, apart from the plan."""

    sent: SentControls
    turns: TurnCount
    intervals: Array  # (2,) [s]: for how long each of the last two controls was held
    delay: DelayEstimate | None  # None without latency

    @property
    def hold(self) -> Array:
        """For how long the next control is expected to be held [s]. One late call is no habit."""
        return self.intervals.min()


def _aged(plan: Plan, age: Array, **changes: Any) -> AgedPlan:
    return AgedPlan(**(vars(plan) | changes), age=age)


def is_valid(state: State) -> Array:
    """Whether a measurement is finite and has not diverged."""
    finite = [jnp.isfinite(getattr(state, name)).all() for name in _MEASURED]
    plausible = [jnp.all(jnp.abs(x) < _DIVERGED) for x in (state.qpos, state.qvel)]
    return jnp.stack(finite + plausible).all()


@jax.jit
@full_precision
def begin(task: PlanningTask, state: State) -> tuple[Plan, PlantRecord]:
    """A placeholder plan that holds the pose and is marked as failed, and an empty record."""
    state = checked(task.sys.structure, state)
    pose = pick(is_valid(state), state, defaults.default_goal(task.sys))
    hold = with_head_start(lambda: holding_control(task.sys, pose))
    shapes = jax.eval_shape(lambda task, state: task.solve(state, None, jnp.int32(1)), task, state)
    blank: Plan = jax.tree.map(jnp.zeros_like, shapes)
    plan = dataclasses.replace(
        blank,
        controls=jnp.broadcast_to(hold, blank.controls.shape),
        states=jax.tree.map(lambda x, y: jnp.broadcast_to(x, y.shape), pose, blank.states),
        bounds=(hold, hold),
        status=jnp.full_like(blank.status, Status.NON_FINITE),
    )
    sent = latency.nothing_sent(jnp.nan_to_num(state.ctrl), task.latency)
    turns = angle_unwrapping.first_turns(task.sys.structure, state, task.cost_of)
    delay = delay_filter.declared(task.sys.structure, state, task.latency) if task.latency else None
    return plan, PlantRecord(sent, turns, jnp.zeros(2), delay)


def _state_on_arrival(
    task: PlanningTask, record: PlantRecord, state: State, moment: MeasurementTime
) -> tuple[State, PlantRecord, Array]:
    """The state that the next control will meet, the new record, and whether `state` is valid.

    If it is not, the first result is NaN.
    """
    state, dynamics = checked(task.sys.structure, state), task.options.get("dynamics")
    valid, (sent, turns, intervals, delay) = is_valid(state), record
    duration = task.horizon * task.dt
    state, turns = angle_unwrapping.unwrap(task.sys, turns, state, valid, moment.elapsed, duration)
    state = dataclasses.replace(state, qvel=jnp.where(valid, state.qvel, jnp.nan), time=moment.time)
    if delay is not None:
        delay = delay_filter.update(
            task.sys, dynamics, delay, sent, state, moment.elapsed, task.latency
        )
        state = delay_filter.on_arrival(task.sys, dynamics, delay, sent, state, moment.elapsed)
    # Plans keep to the declared latency, so that their clock never jumps with the estimate.
    state = dataclasses.replace(state, ctrl=sent.ctrls[-1], time=moment.time + task.latency)
    intervals = jnp.where(moment.elapsed > 0, jnp.stack([intervals[1], moment.elapsed]), intervals)
    return state, PlantRecord(sent, turns, jax.lax.stop_gradient(intervals), delay), valid


def _with_sent(task: PlanningTask, record: PlantRecord, ctrl: Array, elapsed: Array) -> PlantRecord:
    return record._replace(sent=latency.with_control(record.sent, ctrl, elapsed, task.latency))


def _under_plan(
    task: PlanningTask, plan: AgedPlan, state: State, duration: Array
) -> tuple[State, Array]:
    """The state after `duration` [s] under the plan's feedback law, and the mean control."""

    def control(at: State, later: Array) -> Array:
        return dataclasses.replace(plan, age=plan.age + later).control(at)

    return latency.under_feedback(task.sys, task.options.get("dynamics"), state, control, duration)


def follow(
    task: PlanningTask,
    plan: Plan,
    record: PlantRecord,
    state: State,
    moment: MeasurementTime,
    sends_targets: Array,
) -> tuple[Array, Array, PlantRecord, Array]:
    """The plan's feedback law, its joint targets (3, nu), the new record, and the `Health` bits.

    sends_targets: whether the plant gets the targets, and so the planned control with no feedback.
    """
    state, record, valid = _state_on_arrival(task, record, state, moment)
    aged = _aged(plan, moment.age + task.latency)
    # Gains that suit one knot overshoot if they are held for two, so a long hold is simulated.
    duration = jnp.where(valid & ~sends_targets, long_hold(plan, record.hold), 0.0)
    mean = jax.lax.cond(
        duration > 0,
        lambda: clamp(_under_plan(task, aged, state, duration)[1], *plan.bounds),
        lambda: jnp.full(task.sys.nu, jnp.nan, float),
    )
    ctrl = jnp.where(jnp.isfinite(mean), mean, aged.control(state))
    ctrl = task.safe_control(state, ctrl, record.intervals.max())
    targets = jnp.zeros((3, task.sys.nu))
    if joint_targets.has_drives(task.sys.structure):
        targets = joint_targets.planned(task.sys, aged, record.hold, record.turns.counted)
    planned = held_knots(plan, aged.age / plan.dt, record.hold) @ plan.controls
    record = _with_sent(task, record, jnp.where(sends_targets, planned, ctrl), moment.elapsed)
    return ctrl, targets, record, health.of_following(plan, aged.age, valid)


def replan(
    task: PlanningTask,
    plan: Plan,
    record: PlantRecord,
    state: State,
    moment: MeasurementTime,
    iterations: Array,
    resumed: Array | bool = False,
    lead: Array | None = None,
) -> tuple[Array, PlantRecord, Plan, Array]:
    """The control, the new record, the new plan, which may have failed, and the `Health` bits.

    The plan starts `task.latency` after the measurement, and a further `lead` [s] later if the
    old one stays in force for that long. If `resumed`, `plan` came from this same measurement.
    """
    state, record, valid = _state_on_arrival(task, record, state, moment)
    age = moment.age + task.latency
    fallback, of_fallback = _aged(plan, age).control(state), health.of_following(plan, age, valid)
    if lead is not None:
        state = _under_plan(task, _aged(plan, age), state, lead)[0]
        state, age = pick(resumed, plan.states[0], state), age + lead

    # A plan that has run out is marked as failed, so that `planning.plan` makes a cold start.
    expired = age >= len(plan.controls) * plan.dt
    failed = jnp.full_like(plan.status, Status.NON_FINITE)
    warm_start = _aged(plan, age, status=jnp.where(expired, failed, plan.status))
    new_plan = task.solve(state, warm_start, iterations)
    new_plan = dataclasses.replace(new_plan, status=jnp.where(valid, new_plan.status, failed))
    mean = held_knots(new_plan, jnp.zeros(()), record.hold) @ new_plan.controls
    ctrl = jnp.where(new_plan.status == failed, fallback, clamp(mean, *new_plan.bounds))
    ctrl = task.safe_control(state, ctrl, record.intervals.max())
    constraints, tolerance = task.options.get("constraints", ()), task.solver.constraint_tolerance
    bits = health.of_solve(task.sys, new_plan, constraints, task.max_speed, tolerance, valid)
    bits |= jnp.where(new_plan.status == failed, of_fallback, 0)
    if task.latency or lead is not None:  # the prediction may be what has failed
        flags = new_plan.states.flags | jnp.where(
            valid & (new_plan.status == failed), state.flags, 0
        )
        new_plan = dataclasses.replace(
            new_plan, states=dataclasses.replace(new_plan.states, flags=flags)
        )
    return ctrl, _with_sent(task, record, ctrl, moment.elapsed), new_plan, bits


@register_with_status
@dataclass(frozen=True, eq=False)
class ControllerMemory:
    """What `Controller.step` carries from one call to the next. An immutable pytree.

    plan: the last good plan. plan_age () [s]: the time since the measurement behind that plan.
    status (): that of the last solve, to compare with `Status`.
    health: a controller's flags, but for `OVERRUN` and `COMPILING`.
    """

    plan: Plan
    plan_age: Array
    status: Array
    time: Array = field(repr=False)
    record: PlantRecord = field(repr=False)
    health_bits: Array = field(repr=False)

    @property
    def health(self) -> Any:
        """A `Health`. Under a trace or for a batch, it is an int32 array of those bits."""
        bits = self.health_bits
        return bits if is_tracer(bits) or bits.ndim else Health(int(bits))


@jax.jit
@full_precision
def first_memory(task: PlanningTask, state: State) -> ControllerMemory:
    plan, record = begin(task, state)
    time = jnp.nan_to_num(checked(task.sys.structure, state).time)
    return ControllerMemory(plan, jnp.zeros_like(time), plan.status, time, record, jnp.int32(0))


@jax.jit
@full_precision
def step(
    task: PlanningTask, memory: ControllerMemory, state: State, first: Any, later: Any
) -> tuple[Array, ControllerMemory]:
    """Replan with `later` iterations, or with `first` if there is no good plan yet."""
    state = checked(task.sys.structure, state)
    time = jnp.where(jnp.isfinite(state.time), state.time, memory.time)
    elapsed = time - memory.time
    # Nothing can be raised here, so a clock that runs backwards starts a new episode.
    plan = memory.plan
    plan = dataclasses.replace(plan, status=jnp.where(elapsed < 0, Status.NON_FINITE, plan.status))
    plan_age = memory.plan_age + elapsed
    moment = MeasurementTime(time, jnp.abs(elapsed), plan_age - task.latency)
    iterations = jnp.where(plan.status == Status.NON_FINITE, first, later).astype(jnp.int32)
    turns = pick(elapsed < 0, angle_unwrapping.unread(task.sys.structure), memory.record.turns)
    ctrl, record, new_plan, bits = replan(
        task, plan, memory.record._replace(turns=turns), state, moment, iterations
    )
    failed = new_plan.status == Status.NON_FINITE
    plan, plan_age = pick(failed, (memory.plan, plan_age), (new_plan, jnp.zeros_like(plan_age)))
    return ctrl, ControllerMemory(plan, plan_age, new_plan.status, time, record, bits)
