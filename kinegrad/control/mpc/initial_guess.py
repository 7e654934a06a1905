"""Where planning starts: from an earlier plan, from given states or controls, or from the pose."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad import checks
from kinegrad.control.constraints.terms import Constraint, ConstraintSet
from kinegrad.control.mpc.plan_result import Plan, locate, mean_controls, sample
from kinegrad.control.solvers.problem import Guess, GuessKind, SolverMemory, Status, Trajectory
from kinegrad.control.transcription.knots import from_start
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.queries.statics import hold_and_response
from kinegrad.dynamics.smooth.actuation.actuators import control_bounds
from kinegrad.dynamics.stepping import Motion, motion_of
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import clamp, pick, take
from kinegrad.numerics.precision import full_precision


class Sketch(NamedTuple):
    """A user's guess of the motion, which need not obey the dynamics."""

    qpos: Array  # (horizon + 1, nq)
    qvel: Array
    act: Array
    controls: Array | None


def as_warm_start(sys: System, value: Any, horizon: int) -> Plan | Sketch | Array | None:
    """The argument `warm_start`, checked and converted."""

    def array(name: str, value: Any, shape: tuple[int, int]) -> Array:
        floats: Array = checks.as_floats(name, value)
        checks.check_shape(name, floats, shape, "this horizon and model")
        checks.check_finite(name, floats)
        return floats

    if value is None or isinstance(value, Plan):
        return value
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], State)
    if not is_pair and not isinstance(value, State):
        return array("warm_start", value, (horizon, sys.nu))
    states, controls = value if is_pair else (value, None)
    qpos, qvel, act = (
        array(f"warm_start's {name}", getattr(states, name), (horizon + 1, size))
        for name, size in (("qpos", sys.nq), ("qvel", sys.nv), ("act", sys.na))
    )
    if controls is not None:
        controls = array("warm_start's controls", controls, (horizon, sys.nu))
    return Sketch(qpos, qvel, act, controls)


def check_fits_model(plan: Plan, sys: System) -> None:
    sizes = [(s.nq, s.nv, s.na, s.nu) for s in (sys.structure, plan.structure)]
    if sizes[0] != sizes[1] or plan.cost.ndim:
        raise ArgumentError("warm_start must be one plan for this model. Leave it out once.")


@functools.partial(jax.jit, static_argnums=(4, 5))
@full_precision
def first_guess(
    sys: System,
    state: State,
    constraints: tuple[Constraint, ...],
    warm_start: Plan | Sketch | Array | None,
    horizon: int,
    substeps: int,
) -> Guess:
    """Guesses of every kind have the same shapes, so they share the solver's trace and kernels.

    The gains are a pair: the columns for the state, and those for `state.ctrl`, which most problems
    drop. Only the controls keep a tangent, and only that of `warm_start`.
    """
    sys, state = jax.lax.stop_gradient((sys, checked(sys.structure, state)))
    dt, constraint_set = substeps * sys.timestep, ConstraintSet.of(constraints, sys, state)

    def hold_at(qpos: Array) -> Array:
        return hold_and_response(sys, state.replace(qpos=qpos), jnp.asarray(dt, float))[0]

    hold = jnp.tile(hold_at(state.qpos), (horizon, 1))
    times = dt * jnp.arange(1, horizon + 1)
    n = 2 * sys.nv + sys.na
    no_gains: Any = tuple(jnp.zeros((horizon, sys.nu, width)) for width in (n, sys.nu))
    blank = SolverMemory.blank(horizon, len(constraint_set.equalities))

    def guess(kind: GuessKind, first: State, after: Motion, controls: Array) -> Guess:
        controls = clamp(jnp.where(jnp.isfinite(controls), controls, hold), *control_bounds(sys))
        listed = from_start(first, controls, after | {"time": state.time + times})
        knots, _, final = jax.lax.stop_gradient(listed)
        trajectory = Trajectory(knots, controls, final)
        return Guess(trajectory, no_gains, hold, jnp.array(False), jnp.int32(kind), blank)

    still = motion_of(state.replace(qvel=jnp.zeros(sys.nv), flags=0))
    resting = {name: jnp.repeat(x[None], horizon, 0) for name, x in still.items()}
    if isinstance(warm_start, Sketch):
        sketched = {name: getattr(warm_start, name)[1:] for name in ("qpos", "qvel", "act")}
        controls = warm_start.controls
        if controls is None:
            controls = jax.vmap(hold_at)(warm_start.qpos[:-1])
        return guess(GuessKind.STATES, state, resting | sketched, controls)
    cold = guess(GuessKind.POSE, state, resting, hold)
    if not isinstance(warm_start, Plan):
        return cold if warm_start is None else guess(GuessKind.CONTROLS, state, resting, warm_start)

    states, controls, knots, memory = _shifted(warm_start, sys, state, constraint_set, horizon, dt)
    warm = guess(
        GuessKind.PLAN, states[0].replace(time=state.time), motion_of(states[1:]), controls
    )
    failed = warm_start.status == Status.NON_FINITE
    gains: Any = jax.vmap(take, (None, 0))(jax.lax.stop_gradient(warm_start.gains), knots)
    gains = jnp.where(~failed & jnp.isfinite(gains), gains, 0.0)
    gains = (gains, no_gains[1]) if gains.shape[-1] == n else tuple(jnp.split(gains, [n], -1))
    return pick(failed, cold, warm._replace(memory=memory))._replace(gains=gains)


def _shifted(
    plan: Plan, sys: System, state: State, constraint_set: ConstraintSet, horizon: int, dt: float
) -> tuple[State, Array, Array, SolverMemory]:
    """The plan's states, controls, knot numbers and memory, at new knots from `state.time` on."""
    constant: Plan = jax.lax.stop_gradient(plan)
    positions = locate(constant, state.time) + dt / plan.dt * jnp.arange(horizon + 1)
    states, knots = jax.vmap(sample, (None, 0))(constant, positions)

    (duals, regularization, batches_drawn), count = constant.memory, len(constraint_set.equalities)
    if duals.multipliers.shape[1] == count:
        duals = duals._replace(multipliers=constraint_set.shifted(duals.multipliers, positions))
    else:  # they belong to other constraints
        duals = SolverMemory.blank(horizon, count).duals
    memory = SolverMemory(
        duals, jnp.where(plan.status == Status.MAX_ITERATIONS, regularization, 0.0), batches_drawn
    )
    return states, mean_controls(plan, positions, dt / plan.dt), knots[:-1], memory
