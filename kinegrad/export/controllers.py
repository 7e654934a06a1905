"""A `Controller` as C functions: the cycle of `receding_horizon`, with the clock that Python keeps.

`replan` and `feedback` may run at once, and each publishes to the other through a channel. Both
keep track of the plant. The replan's track counts only if no feedback has come since it began, so
one thread that calls both gets just what Python gives.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler import kernel
from kinegrad.compiler.libraries.interface import CFunction, Channel, LibraryInterface
from kinegrad.control.costs import defaults
from kinegrad.control.mpc.closed_loop import clocks, receding_horizon, tuning
from kinegrad.control.mpc.closed_loop.health import OF_PLANT
from kinegrad.control.mpc.closed_loop.joint_targets import has_drives
from kinegrad.control.mpc.closed_loop.packed_task import weighted_terms, without_system
from kinegrad.control.mpc.closed_loop.receding_horizon import (
    MeasurementTime,
    PlanningTask,
    PlantRecord,
)
from kinegrad.control.mpc.plan_result import Plan
from kinegrad.control.solvers.problem import Status
from kinegrad.dynamics.model.state import State
from kinegrad.export import c_state
from kinegrad.export.named_values import ValueVector
from kinegrad.export.precision import as_doubles, in_present_precision
from kinegrad.numerics.arrays import pick
from kinegrad.numerics.packing import Bundle, bundle

BAD_CLOCK = 64  # a bit of health, for what Python raises an error on


class _Plant(NamedTuple):
    """The plant at its last measurement. Zeros stand for none, here and in the other channels."""

    clock: (
        Array  # (3,) float64 [s]: now, the time since the one before, and from now to costs' time
    )
    record: Bundle[PlantRecord]


class _Side(NamedTuple):
    """What each of the two functions remembers."""

    track: _Plant
    counts: Array  # (2,) float64: its own calls, and the feedbacks that `track` has seen
    latest: Array  # () float64 [s]: the last time that it was given


class _Planned(NamedTuple):
    side: _Side
    plan: Bundle[Plan]  # the last good one, or else a placeholder
    start: Array  # () float64 [s]: the time of its first knot
    health: Array  # the bits from the last solve


class _Followed(NamedTuple):
    side: _Side
    anchor: Array  # (nq,): the first valid pose, which is held until there is a plan
    is_anchored: Array


class _Reading(NamedTuple):
    side: _Side  # with the new clock, and the record from before this measurement
    moment: Array  # (3,): a `MeasurementTime`
    lag: Array  # [s] by which the other function has seen a later measurement
    health: Array


def _read(
    own: _Side,
    planned: _Planned,
    followed: _Followed,
    time: Array,
    origin_limit: float,
    may_repeat: bool,
) -> _Reading:
    """`clocks.read`, where a clock that fails to advance raises a flag and stands still."""
    seen = planned.side.counts[1] >= followed.side.counts[1]
    track = pick(seen, planned.side.track, followed.side.track)
    (last, period, offset), is_known = track.clock, jnp.isfinite(time)
    is_first = planned.side.counts[0] == 0
    latest = jnp.where(own.counts[0] > 0, own.latest, -jnp.inf)
    # A replan may be behind the feedback. A feedback before its plan would never find that stale.
    earliest = jnp.maximum(latest, planned.side.latest) if may_repeat else latest
    is_bad = time < earliest if may_repeat else time <= earliest
    now = jnp.where(is_known, jnp.maximum(time, earliest), last + period)
    last = jnp.where(is_first, now, last)
    offset = jnp.where(is_first & (jnp.abs(now) >= origin_limit), -now, offset)
    elapsed = jnp.maximum(now - last, 0.0)
    clock = jnp.stack([now, jnp.where(is_known, elapsed, period), offset])
    latest = jnp.where(is_known, now, latest)
    counts = jnp.stack([own.counts[0] + 1, followed.side.counts[1]])
    age = jnp.where(is_first, 0.0, now - planned.start)
    # After a lost time the clock is only a guess, and a true time before it is no lag.
    lag = jnp.where(~seen & (now < followed.side.latest), followed.side.latest - now, 0.0)
    return _Reading(
        _Side(_Plant(clock, track.record), counts, latest),
        jnp.stack([now + offset, elapsed, age]),
        lag,
        jnp.where(is_bad & is_known, jnp.int32(BAD_CLOCK), jnp.int32(0)),
    )


class _Inputs:
    """Makes the task and the state from the vectors that C fills."""

    def __init__(self, task: PlanningTask) -> None:
        self._task, self.latency = without_system(task), task.latency
        self.values = ValueVector(task.sys, (task.options, task.solver), tuning.tunables(task))
        self.origin_limit = clocks.longest_time()

    def open(self, values: Array, vector: Array) -> tuple[PlanningTask, State]:
        sys, eq_active, (options, solver) = self.values.open(values)
        task = dataclasses.replace(self._task, sys=sys, options=options, solver=solver)
        return task, c_state.unpacked(sys, vector, eq_active)


def _begin(task: PlanningTask, state: State) -> tuple[Bundle[Plan], Bundle[PlantRecord]]:
    plan, record = receding_horizon.begin(_with_full_weights(task, state), state)
    return bundle(plan, None), bundle(record, None)


def _replanning(inputs: _Inputs, iterations: tuple[int, int]) -> Callable[..., tuple[Any, ...]]:
    @in_present_precision
    def solve(
        values: Array, vector: Array, known: Any, is_first: Array, moment: Array, lag: Array
    ) -> tuple[Any, ...]:
        task, state = inputs.open(values, vector)
        old, record = jax.lax.cond(is_first, lambda: _begin(task, state), lambda: known)
        plan, record, task = old.open(), record.open(), _with_full_weights(task, state)
        record = record._replace(sent=record.sent._replace(ages=record.sent.ages - lag))
        budget = jnp.where(plan.status == Status.NON_FINITE, *iterations).astype(jnp.int32)
        ctrl, record, plan, bits = receding_horizon.replan(
            task, plan, record, state, MeasurementTime(*moment), budget
        )
        failed = plan.status == Status.NON_FINITE
        return ctrl, pick(failed, old, bundle(plan, None)), bundle(record, None), bits, failed

    def replan(planned: _Planned, followed: _Followed, values: Array, vector: Array) -> Any:
        side, moment, lag, of_clock = _read(
            planned.side, planned, followed, vector[0], inputs.origin_limit, may_repeat=False
        )
        is_first, now = planned.side.counts[0] == 0, side.track.clock[0]
        known = planned.plan, side.track.record
        ctrl, plan, record, bits, failed = solve(values, vector, known, is_first, moment, lag)
        track = pick(lag > 0, followed.side.track, side.track._replace(record=record))
        start = jnp.where(failed, jnp.where(is_first, now, planned.start), now + inputs.latency)
        planned = _Planned(side._replace(track=track), plan, start, bits & ~OF_PLANT | of_clock)
        return planned, as_doubles(ctrl), bits | of_clock

    return replan


def _following(inputs: _Inputs, sends_targets: Any) -> Callable[..., tuple[Any, ...]]:
    """The body of `joint_targets`, or else of `feedback`."""

    @kernel  # one launch in place of hundreds of small steps
    def follow(values: Array, vector: Array, plan: Any, record: Any, moment: Array) -> Any:
        task, state = inputs.open(values, vector)
        ctrl, targets, record, bits = receding_horizon.follow(
            task, plan.open(), record.open(), state, MeasurementTime(*moment), sends_targets
        )
        return targets if sends_targets else ctrl[None], bundle(record, None), bits

    def hold(values: Array, vector: Array, anchor: Array, is_anchored: Array) -> Any:
        task, state = inputs.open(values, vector)
        anchor = jnp.where(is_anchored, anchor, state.qpos)
        pose = dataclasses.replace(defaults.default_goal(task.sys), qpos=anchor)
        result, _, bits = follow(values, vector, *_begin(task, pose), jnp.zeros(3))
        return (anchor, receding_horizon.is_valid(pose)), result, bits

    follow_plan, hold_pose = in_present_precision(follow), in_present_precision(hold)

    def with_plan(followed: _Followed, planned: _Planned, values: Array, vector: Array) -> Any:
        side, moment, _, of_clock = _read(
            followed.side, planned, followed, vector[0], inputs.origin_limit, may_repeat=True
        )
        result, record, bits = follow_plan(values, vector, planned.plan, side.track.record, moment)
        track, counts = side.track._replace(record=record), side.counts + np.array([0.0, 1.0])
        followed = followed._replace(side=_Side(track, counts, side.latest))
        return followed, *map(as_doubles, result), bits | of_clock | planned.health

    def without_plan(followed: _Followed, _: _Planned, values: Array, vector: Array) -> Any:
        anchor, result, bits = hold_pose(values, vector, followed.anchor, followed.is_anchored)
        return _Followed(followed.side, *anchor), *map(as_doubles, result), bits

    return lambda *args: jax.lax.cond(args[1].side.counts[0] > 0, with_plan, without_plan, *args)


def interface(task: PlanningTask, iterations: tuple[int, int]) -> LibraryInterface:
    """iterations: those of the first plan, and of each later one."""
    inputs, s = _Inputs(task), task.sys.structure
    values, zeros = inputs.values.initial, cast(Any, np.zeros)
    vector = zeros(c_state.size(s), values.dtype)
    shapes = jax.eval_shape(lambda *x: _begin(*inputs.open(*x)), values, vector)
    plan, record = jax.tree.map(lambda x: zeros(x.shape, x.dtype), shapes)
    side = _Side(_Plant(zeros(3), record), zeros(2), zeros(()))
    planned = Channel(_Planned(side, plan, zeros(()), zeros((), np.int32)))
    followed = Channel(_Followed(side, zeros(s.nq, values.dtype), zeros((), bool)))
    to_replan, to_follow = (Channel(values, is_episodic=False) for _ in range(2))

    body, sizes = _replanning(inputs, iterations), [len(vector)]
    functions = {
        "replan": CFunction(body, sizes, [planned], [followed, to_replan], uses_threads=True)
    }
    for name in ("feedback", "joint_targets")[: 1 + has_drives(s)]:
        body = _following(inputs, np.bool_(name == "joint_targets"))
        functions[name] = CFunction(body, sizes, [followed], [planned, to_follow])
    return LibraryInterface(functions, inputs.values.for_c([to_replan, to_follow]))


def _with_full_weights(task: PlanningTask, state: State) -> PlanningTask:
    """As Python packs them, so that the kernels are the same."""
    leaves, tree = jax.tree.flatten(task)
    numbered = jax.tree.unflatten(tree, range(len(leaves)))
    for term, places in zip(weighted_terms(task), weighted_terms(numbered), strict=True):
        shapes = term.weight_shapes(task.sys, state)
        for place, shape in zip(places.weights.values(), shapes, strict=True):
            leaves[place] = jnp.broadcast_to(leaves[place], shape)
    full: PlanningTask = jax.tree.unflatten(tree, leaves)
    return full
