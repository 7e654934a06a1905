"""The integrators: one time step, given the accelerations of `forward.py`.

`euler`, `implicit` and `implicitfast` are all the semi-implicit Euler method, which updates the
velocity and then the position. They differ only in the damping that `smooth/implicit_damping.py`
folds into the acceleration. `rk4` is the classical Runge-Kutta method, which treats rotations as
Munthe-Kaas does (High order Runge-Kutta methods on manifolds, 1999).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics import forward
from kinegrad.dynamics.derivatives import with_implicit_derivative
from kinegrad.dynamics.forward import Accelerations
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.enums import Disable, DynType
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.sensing import readings
from kinegrad.dynamics.sensing.selection import SensorIds
from kinegrad.dynamics.smooth import delay_lines
from kinegrad.dynamics.smooth.actuation import actuators
from kinegrad.dynamics.smooth.actuation.transmissions import period, transmissions
from kinegrad.dynamics.smooth.kinematics import kinematics
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import assemble, cat, rows

# Of one step. With `Structure.has_stages`, each array has a leading axis of those.
Solution = Accelerations
# From a model, a state and its accelerations if known, to those and whether contacts overflowed.
_Accelerate = Callable[[Model, State, Any], tuple[Accelerations, Any]]
_CHANGING = ("qpos", "qvel", "act", "time", "qacc_warmstart", "flags")

_MAX_VALUE = 1e10  # MuJoCo's mjMAXVAL: a state with a larger norm has diverged
_RK4_NODES = (0, 0.5, 0.5, 1)
_RK4_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)


class IntegratorStep(NamedTuple):
    state: State  # one time step later
    solution: Solution
    evaluated: State  # where the dynamics were evaluated last: the start, or RK4's last stage


def solve_step(model: Model, state: State) -> IntegratorStep:
    """One step under `state.ctrl`. This runs the constraint solver, so it is not differentiable."""
    return _integrate(model, state, lambda *at: forward.accelerations(*at[:2]), None)


def replay_step(model: Model, state: State, solution: Solution) -> IntegratorStep:
    """The same step from its known solution, with exact derivatives of every order."""
    return _integrate(
        model,
        state,
        lambda *at: (with_implicit_derivative(*at), False),
        solution,
    )


def euler_step(model: Model, state: State, solution: Solution) -> State:
    """The next state of a step without stages, with `solution` as an independent input."""
    return _integrate(model, state, lambda *at: (at[2], False), solution).state


def stage_of(s: Structure, solution: Solution, index: int) -> Accelerations:
    """The accelerations of the step's first stage, which is at its start, or of its last."""
    stage: Accelerations = jax.tree.map(lambda x: x[index], solution) if s.has_stages else solution
    return stage


def _later(model: Model, elapsed: Any) -> Model:
    """The model for a time within a step, by which delayed controls have come nearer."""
    if not model.structure.actuator_delayed.any():
        return model
    delay = model.actuator_delay
    remaining = jnp.where(delay > 0, jnp.maximum(delay - elapsed, model.structure.timestep / 2), 0)
    return dataclasses.replace(model, actuator_delay=remaining)


def _integrate(
    model: Model, state: State, accelerate: _Accelerate, known: Solution | None
) -> IntegratorStep:
    s = model.structure
    step = (_substeps if s.substeps > 1 else _substep)(model, state, accelerate, known)
    if not s.delay_lines:
        return step
    sensors = SensorIds(np.flatnonzero(s.sensor_delayed).tolist())
    sensed = readings.undelayed(model, state, sensors, stage_of(s, step.solution, 0))
    newest = {("sensor", k): x for k, x in zip(sensors, sensed, strict=True)}
    newest |= {("actuator", k): state.ctrl[k] for k in np.flatnonzero(s.actuator_delayed).tolist()}
    act = delay_lines.shifted(s, step.state.act, newest)
    return step._replace(state=dataclasses.replace(step.state, act=act))


def _substeps(
    model: Model, state: State, accelerate: _Accelerate, known: Solution | None
) -> IntegratorStep:
    s, is_rk4 = model.structure, model.structure.integrator == "rk4"

    def changing(state: State) -> dict[str, Array]:
        return {name: getattr(state, name) for name in _CHANGING}

    def run(carry: Any, inputs: Any) -> Any:
        start = dataclasses.replace(state, **carry[0])
        step = _substep(_later(model, inputs[0]), start, accelerate, inputs[1])
        return (changing(step.state), changing(step.evaluated)), step.solution

    if is_rk4:
        known = jax.tree.map(lambda x: x.reshape(s.substeps, 4, *x.shape[1:]), known)
    inputs = s.substep * np.arange(s.substeps), known
    (reached, evaluated), solution = jax.lax.scan(run, (changing(state),) * 2, inputs)
    if is_rk4:
        solution = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), solution)
    next_state = dataclasses.replace(state, **reached | {"time": state.time + s.timestep})
    return IntegratorStep(next_state, solution, dataclasses.replace(state, **evaluated))


def _substep(
    model: Model, state: State, accelerate: _Accelerate, known: Solution | None
) -> IntegratorStep:
    s, evaluated = model.structure, state
    if s.integrator == "rk4":
        (velocity, acceleration, act_rate), qacc, evaluated, solution, overflow = _runge_kutta(
            model, state, accelerate, known
        )
        qvel = state.qvel + s.substep * acceleration
    else:
        solution, overflow = accelerate(model, state, known)
        qacc, acceleration, _ = forward.after_noslip(model, state, solution)
        velocity = qvel = state.qvel + s.substep * acceleration
        act_rate = actuators.activation_rate(model, state)

    qpos = manifold.move_position(s, state.qpos, s.substep * velocity)
    is_bounded = qpos @ qpos + qvel @ qvel < _MAX_VALUE**2  # false for NaN too
    flags = jnp.where(overflow, state.flags | Flag.CONTACT_OVERFLOW.value, state.flags)
    act = actuators.next_activation(model, state.act, act_rate)
    next_state = dataclasses.replace(
        state,
        qpos=qpos,
        qvel=qvel,
        act=_wrap_integrated_setpoints(model, evaluated, act),
        time=state.time + s.substep,
        qacc_warmstart=qacc,
        flags=jnp.where(is_bounded, flags, flags | Flag.DIVERGED.value),
    )
    return IntegratorStep(next_state, solution, evaluated)


def _wrap_integrated_setpoints(model: Model, state: State, act: Array) -> Array:
    """Keep the integrated setpoint of a servo on a rotation within half a turn of its length."""
    s, ids = model.structure, actuators.stateful(model.structure)
    integrates = s.actuator_dyntype[ids] == DynType.INTEGRATOR
    if not integrates.any() or period(model) is None or not s.enabled(Disable.ACTUATION):
        return act
    configuration = forward.configuration_of(state)
    lengths = transmissions(model, configuration, kinematics(model, configuration)).length
    setpoints = assemble(s.nu, 0.0, (ids, act[: len(ids)]))
    return cat(rows(actuators.nearest_setpoint(model, setpoints, lengths), ids), act[len(ids) :])


def _runge_kutta(
    model: Model, state: State, accelerate: _Accelerate, known: Solution | None
) -> tuple[tuple[Array, ...], Array, State, Solution, Array]:
    """Run RK4's four stages.

    Returns the weighted mean rates of position, velocity and activation, the acceleration and the
    state of the last stage, the solutions of all stages, and whether contacts overflowed.
    """
    s = model.structure

    def advanced(duration: Any, rates: Any) -> State:
        return manifold.move(s, state, duration * jnp.concatenate(rates))

    def run_stage(carry: Any, inputs: Any) -> Any:
        (previous_rates, means, warm_start), (duration, weight, known_here) = carry, inputs
        stage = dataclasses.replace(advanced(duration, previous_rates), qacc_warmstart=warm_start)
        at_stage = _later(model, duration), stage
        solution, overflow = accelerate(*at_stage, known_here)
        qacc = forward.after_noslip(*at_stage, solution).qacc
        velocity = _displacement_rate(s, duration * previous_rates[0], stage.qvel)
        rates = (velocity, qacc, actuators.activation_rate(*at_stage))
        means = tuple(mean + weight * rate for mean, rate in zip(means, rates, strict=True))
        return (rates, means, warm_start if known else solution[0]), (solution, rates, overflow)

    zeros = (jnp.zeros(s.nv), jnp.zeros(s.nv), jnp.zeros(s.na))
    stages = (s.substep * np.array(_RK4_NODES), np.array(_RK4_WEIGHTS), known)
    (_, means, _), (solution, rates, overflow) = jax.lax.scan(
        run_stage, (zeros, zeros, state.qacc_warmstart), stages
    )
    last_stage = advanced(s.substep, [rate[2] for rate in rates])  # by the third stage's rates
    return means, rates[1][-1], last_stage, solution, overflow.any()


def _displacement_rate(s: Structure, displacement: Array, qvel: Array) -> Array:
    """(nv,): the rate of `displacement`, the tangent vector from the step's start to a stage."""
    dofs, flat = s.topology.quat_dof, s.topology.flat_dof
    if not len(dofs):
        return qvel
    of_rotations = rotations.log_rate(rows(displacement, dofs), rows(qvel, dofs))
    return assemble(s.nv, 0.0, (flat, rows(qvel, flat)), (dofs, of_rotations))
