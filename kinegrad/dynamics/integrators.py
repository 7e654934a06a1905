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
from kinegrad.dynamics.smooth import actuators
from kinegrad.dynamics.smooth.kinematics import kinematics
from kinegrad.dynamics.smooth.transmissions import period, transmissions
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import assemble, rows

Solution = Accelerations  # of one step. Under RK4 each array has a leading axis of stages.
# From a state, and its accelerations if they are known, to those and whether contacts overflowed.
_Accelerate = Callable[[State, Any], tuple[Accelerations, Any]]

_MAX_VALUE = 1e10  # MuJoCo's mjMAXVAL: a state with a larger norm has diverged
_RK4_NODES = (0, 0.5, 0.5, 1)
_RK4_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)


class IntegratorStep(NamedTuple):
    state: State  # one time step later
    solution: Solution
    evaluated: State  # where the dynamics were evaluated last: the start, or RK4's last stage


def solve_step(model: Model, state: State) -> IntegratorStep:
    """One step under `state.ctrl`. This runs the constraint solver, so it is not differentiable."""
    return _integrate(model, state, lambda stage, _: forward.accelerations(model, stage), None)


def replay_step(model: Model, state: State, solution: Solution) -> IntegratorStep:
    """The same step from its known solution, with exact derivatives of every order."""
    return _integrate(
        model,
        state,
        lambda stage, known: (with_implicit_derivative(model, stage, known), False),
        solution,
    )


def euler_step(model: Model, state: State, solution: Solution) -> State:
    """The next state under any integrator but RK4, with `solution` as an independent input."""
    return _integrate(model, state, lambda _, known: (known, False), solution).state


def _integrate(
    model: Model, state: State, accelerate: _Accelerate, known: Solution | None
) -> IntegratorStep:
    s, evaluated = model.structure, state
    if s.integrator == "rk4":
        (velocity, acceleration, act_rate), evaluated, solution, overflow = _runge_kutta(
            model, state, accelerate, known
        )
        qacc, qvel = solution[0][-1], state.qvel + s.timestep * acceleration
    else:
        solution, overflow = accelerate(state, known)
        qacc, acceleration, _ = solution
        velocity = qvel = state.qvel + s.timestep * acceleration
        act_rate = actuators.activation_rate(model, state)

    qpos = manifold.move_position(s, state.qpos, s.timestep * velocity)
    is_bounded = qpos @ qpos + qvel @ qvel < _MAX_VALUE**2  # false for NaN too
    flags = jnp.where(overflow, state.flags | Flag.CONTACT_OVERFLOW.value, state.flags)
    act = actuators.next_activation(model, state.act, act_rate)
    next_state = dataclasses.replace(
        state,
        qpos=qpos,
        qvel=qvel,
        act=_wrap_integrated_setpoints(model, evaluated, act),
        time=state.time + s.timestep,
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
    return rows(actuators.nearest_setpoint(model, assemble(s.nu, 0.0, (ids, act)), lengths), ids)


def _runge_kutta(
    model: Model, state: State, accelerate: _Accelerate, known: Solution | None
) -> tuple[tuple[Array, ...], State, Solution, Array]:
    """Run RK4's four stages.

    Returns the weighted mean rates of position, velocity and activation, the state of the last
    stage, the accelerations of all stages, and whether contacts overflowed in any of them.
    """
    s = model.structure

    def advanced(duration: Any, rates: Any) -> State:
        return manifold.move(s, state, duration * jnp.concatenate(rates))

    def run_stage(carry: Any, inputs: Any) -> Any:
        (previous_rates, means, warm_start), (duration, weight, known_here) = carry, inputs
        stage = dataclasses.replace(advanced(duration, previous_rates), qacc_warmstart=warm_start)
        solution, overflow = accelerate(stage, known_here)
        velocity = _displacement_rate(s, duration * previous_rates[0], stage.qvel)
        rates = (velocity, solution[0], actuators.activation_rate(model, stage))
        means = tuple(mean + weight * rate for mean, rate in zip(means, rates, strict=True))
        return (rates, means, warm_start if known else solution[0]), (solution, rates, overflow)

    zeros = (jnp.zeros(s.nv), jnp.zeros(s.nv), jnp.zeros(s.na))
    stages = (s.timestep * np.array(_RK4_NODES), np.array(_RK4_WEIGHTS), known)
    (_, means, _), (solution, rates, overflow) = jax.lax.scan(
        run_stage, (zeros, zeros, state.qacc_warmstart), stages
    )
    last_stage = advanced(s.timestep, [rate[2] for rate in rates])  # by the third stage's rates
    return means, last_stage, solution, overflow.any()


def _displacement_rate(s: Structure, displacement: Array, qvel: Array) -> Array:
    """(nv,): the rate of `displacement`, the tangent vector from the step's start to a stage."""
    dofs, flat = s.topology.quat_dof, s.topology.flat_dof
    if not len(dofs):
        return qvel
    of_rotations = rotations.log_rate(rows(displacement, dofs), rows(qvel, dofs))
    return assemble(s.nv, 0.0, (flat, rows(qvel, flat)), (dofs, of_rotations))
