"""The result of planning, and its feedback law between knots."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.compiler.api import library_kernel
from kinegrad.control.mpc import angle_unwrapping
from kinegrad.control.mpc.status_array import register_with_status, status_name
from kinegrad.control.solvers.history import History
from kinegrad.control.solvers.problem import SolverMemory, Status
from kinegrad.control.transcription.knots import Knots, deviation_kernel
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import Flag, State, checked
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.arrays import clamp
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.precision import full_precision
from kinegrad.numerics.trees import member

_CLOCK_SLACK = 1e-3  # of a knot: a clock that sums time steps may fall just short of one
_LONG_HOLD = 1.2  # knots, which is more than the jitter of a loop that runs once a knot


@register_with_status
@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """An immutable pytree, from `mpc.plan`. It prints as a short summary.

    controls (horizon, nu): each is held for `dt` seconds, which is `substeps` physics steps.
    states: the horizon + 1 states that they lead to, starting with the given one.
    gains (horizon, nu, 2 nv + na): the change in control per tangent change in state. If a cost,
        a constraint or the dynamics read `state.ctrl`, nu more columns follow for that. Only
        `ILQR` gives any but zeros.
    cost (): the sum of the cost over the knots, plus the final cost.
    status (): an int32 to compare with `Status`. Outside `jit` it prints by name.
    iterations (): how many the solver ran.
    violation (): the most by which a constraint is violated, or 0.
    bounds: the lowest and the highest control, (nu,) each.
    """

    controls: Array
    states: State
    gains: Array
    cost: Array
    status: Array
    iterations: Array
    violation: Array
    bounds: tuple[Array, Array] = field(repr=False)
    term_costs: Array = field(repr=False)
    log: Array = field(repr=False)
    memory: SolverMemory = field(repr=False)
    term_names: tuple[str, ...] = field(repr=False, metadata={"static": True})
    knots: Knots = field(repr=False, metadata={"static": True})
    structure: Structure = field(repr=False, metadata={"static": True})

    @property
    def substeps(self) -> int:
        """Physics steps for which each control is held."""
        return self.knots.substeps

    @property
    def dt(self) -> float:
        """The time between knots [s]."""
        return self.substeps * self.structure.timestep

    @property
    def terms(self) -> dict[str, Array]:
        """Each term's share of `cost`, by name. Those of the final cost start with "final "."""
        return {name: self.term_costs[..., k] for k, name in enumerate(self.term_names)}

    @property
    def history(self) -> History:
        """The solver's iterations, to print or plot. It cannot be read under `jit`."""
        return History.read(self.log, self.iterations)

    def control(self, state: State) -> Array:
        """(nu,): feed-forward plus feedback at `state.time`, finite and within the limits.

        Before the plan's start and after its end, the first and the last knot apply. The angle of
        an unlimited hinge may be wrapped.
        """
        ctrl: Array = _control(self, state)
        return ctrl

    def __repr__(self) -> str:
        return f"Plan({', '.join(_summary(self))})"


@register_with_status
@dataclass(frozen=True, eq=False, repr=False)
class AgedPlan(Plan):
    """A controller's plan, with its age [s], which a float32 clock may be too coarse to give.

    The controller has already unwrapped the angles of the states that are passed to `control`.
    """

    age: Array = field(kw_only=True)


def _summary(plan: Plan) -> list[str]:
    spacing = f"dt={plan.dt:g}"
    shape: tuple[int, ...] = getattr(plan.controls, "shape", ())
    if len(shape) < 2:  # a tree of axes, or the like
        return [spacing]
    sizes = [f"horizon={shape[-2]}", f"nu={shape[-1]}", spacing]
    sizes += [f"batch={shape[:-2]}"] * (len(shape) > 2)
    shown = plan.status, plan.cost, plan.violation, plan.iterations, plan.states.flags
    if any(is_tracer(x) or not isinstance(x, jax.Array | np.ndarray | np.generic) for x in shown):
        return ["traced", *sizes]
    status, *numbers, flags = map(np.asarray, shown)
    if not status.size:
        return sizes
    counts = Counter(map(status_name, status.ravel())).most_common()
    parts = [f"{count} {name}" if status.ndim else name for name, count in counts]
    for name, x in zip(("cost", "violation", "iterations"), numbers, strict=True):
        ends = dict.fromkeys(f"{end:.6g}" for end in np.sort(x, None)[[0, -1]])
        parts.append(f"{name}={' to '.join(ends)}")
    raised = [str(flag.name) for flag in Flag if np.any(flags.astype(int) & flag.value)]
    return parts + sizes + [f"flags={'|'.join(raised)}"] * bool(raised)


def locate(plan: Plan, time: Array) -> Array:
    """How many knots after the start this time [s] lies.

    It is measured from the nearest knot, because a float32 clock drifts as it sums its steps.
    """
    if isinstance(plan, AgedPlan):
        return plan.age / plan.dt
    times = plan.states.time
    k = jnp.sum(times[1:] <= time + plan.dt / 2)
    return jnp.nan_to_num(k + (time - times[k]) / plan.dt)


def missing_turns(plan: Plan, state: State) -> Array:
    """(nq,) [rad]: what to add to wrapped angles, to be on the turn of the plan at that time."""
    if isinstance(plan, AgedPlan):
        return jnp.zeros_like(state.qpos)
    expected = sample(plan, locate(plan, state.time))[0].qpos
    offset = angle_unwrapping.offset_to(plan.structure, state.qpos, expected)
    return jnp.where(plan.status == Status.NON_FINITE, 0.0, offset)


def sample(plan: Plan, position: Array) -> tuple[State, Array]:
    """The planned state this many knots after the start, and the knot whose control applies."""
    s, horizon = plan.structure, len(plan.controls)
    position = jnp.clip(position, 0, horizon)
    k = jnp.minimum(jnp.floor(position + _CLOCK_SLACK).astype(jnp.int32), horizon - 1)
    before, after = member(plan.states, k), member(plan.states, k + 1)
    interpolate = _interpolate_kernel if len(s.topology.quat_joint) else _interpolate
    between = interpolate(s, before, after, position - k)
    ctrl = jnp.where(position - k > _CLOCK_SLACK, after.ctrl, before.ctrl)
    return dataclasses.replace(before, **between, ctrl=ctrl), k


def _interpolate(s: Structure, before: State, after: State, fraction: Array) -> dict[str, Array]:
    between = manifold.move(s, before, fraction * manifold.difference(s, after, before))
    return {name: getattr(between, name) for name in ("qpos", "qvel", "act")}


_interpolate_kernel = library_kernel(_interpolate)  # a quaternion would take fifty steps


def mean_controls(plan: Plan, positions: Array, spacing: float) -> Array:
    """The mean control from each of these positions, in knots after the start, to the next.

    Sampling the control at each position would never move a plan that is shifted by half a knot.
    spacing: the distance between the positions.
    """
    nearest = jnp.round(positions)
    positions = jnp.where(jnp.abs(positions - nearest) < _CLOCK_SLACK, nearest, positions)
    starts, ends = positions[:-1, None], positions[1:, None]
    # The knots that each interval may overlap. The first and the last of a plan hold for ever.
    knots = jnp.floor(starts) + np.arange(math.ceil(spacing + 2 * _CLOCK_SLACK) + 1)
    overlaps = jnp.clip(knots + 1, starts, ends) - jnp.clip(knots, starts, ends)
    controls = plan.controls[jnp.clip(knots, 0, len(plan.controls) - 1).astype(jnp.int32)]
    return jnp.sum((overlaps / overlaps.sum(1, keepdims=True))[..., None] * controls, 1)


def long_hold(plan: Plan, hold: Array) -> Array:
    """`hold` [s], up to half the plan's duration, if it spans more than one knot. Otherwise 0."""
    longest = max(len(plan.controls) / 2, 1) * plan.dt
    return jnp.where(hold > _LONG_HOLD * plan.dt, jnp.minimum(hold, longest), 0.0)


def held_knots(plan: Plan, position: Array, hold: Array) -> Array:
    """(horizon,): each knot's share in a control that is held for `hold` seconds from `position`.

    One that is held for no longer than a knot is that of its own knot.
    """
    horizon, span = len(plan.controls), long_hold(plan, hold) / plan.dt
    position = jnp.clip(position, 0, horizon - 1)
    start = jnp.where(span > 0, position, jnp.floor(position + _CLOCK_SLACK))
    end = start + jnp.where(span > 0, span, 1.0)
    edges = jnp.clip(np.append(np.arange(horizon), np.inf), start, end)
    return jnp.diff(edges) / (end - start)


@jax.jit
@full_precision
def _control(plan: Plan, state: State) -> Array:
    checks.check_shape("plan.cost", plan.cost, (), "one plan")
    state = checked(plan.structure, state)
    state = dataclasses.replace(state, qpos=state.qpos + missing_turns(plan, state))
    reference, knot = sample(plan, locate(plan, state.time))
    ctrl, gain = member((plan.controls, plan.gains), knot)
    correction = gain @ deviation_kernel(plan.structure, plan.knots, state, reference)
    return clamp(ctrl + jnp.where(jnp.isfinite(correction), correction, 0.0), *plan.bounds)
