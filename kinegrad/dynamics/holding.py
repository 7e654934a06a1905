"""Several steps under one control (a zero-order hold), and the forces of the last of them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics import forward
from kinegrad.dynamics.constants import resolve
from kinegrad.dynamics.constraint import contact_slots, noslip
from kinegrad.dynamics.constraint.rows import constraint_rows
from kinegrad.dynamics.derivatives import with_implicit_derivative
from kinegrad.dynamics.integrators import Solution
from kinegrad.dynamics.model.parameters import Parameters
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.packing import packed
from kinegrad.dynamics.smooth.bodies import place_bodies
from kinegrad.dynamics.smooth.kinematics import kinematics
from kinegrad.dynamics.smooth.rnea import mass_times
from kinegrad.dynamics.stepping import (
    INTEGRATED_FIELDS,
    Motion,
    motion_of,
    replayed_kernel,
    solve_or_replay,
)
from kinegrad.numerics.arrays import cat, halves
from kinegrad.numerics.jax_shims import equally_varying
from kinegrad.numerics.rotations import cross


class Forces(NamedTuple):
    """The forces of one evaluation of the dynamics.

    actuator, constraint (nv,) [N, N m]: as `qfrc_actuator` and `qfrc_constraint`.
    contact (nbody, 6): the net contact force [N] on each body, then the torque [N m] about its
        centre of mass, in world axes.
    """

    actuator: Array
    constraint: Array
    contact: Array


class HoldResult(NamedTuple):
    state: State
    evaluated: State  # where the dynamics were evaluated last, with `qacc_warmstart` as the result
    keys: Array  # of the contacts there


@jax.tree_util.register_static
class _StepCount(int):
    """A number of steps that reaches a kernel as a constant."""


@replayed_kernel
def _hold(
    sys: Parameters,
    state: State,
    steps: _StepCount,
    ctrls: Array | None,
    known: Solution | None = None,
) -> tuple[tuple[Motion, Motion], Solution]:
    model = resolve(sys)

    def one_step(motions: Any, inputs: Any) -> Any:
        ctrl = state.ctrl if ctrls is None else inputs[0]
        start = dataclasses.replace(state, ctrl=ctrl, **motions[0])
        return solve_or_replay(model, start, inputs[1])

    start = motion_of(state), motion_of(state, INTEGRATED_FIELDS)
    return jax.lax.scan(one_step, start, (ctrls, known), int(steps))


def hold(sys: Parameters, state: State, steps: int, ctrls: Array | None = None) -> HoldResult:
    """Take `steps` steps under `state.ctrl`. This is differentiable like `step`.

    ctrls (steps, nu): replaces it, for a hold that switches from one control to the next midway.
    """
    (motion, evaluated), (_, _, keys) = _hold(packed(sys), state, _StepCount(steps), ctrls)
    state = state if ctrls is None else dataclasses.replace(state, ctrl=ctrls[-1])
    state = equally_varying(dataclasses.replace(state, **motion))
    last_keys = keys[-1, -1] if sys.structure.has_stages else keys[-1]
    return HoldResult(state, dataclasses.replace(state, **evaluated), last_keys)


@library_kernel
def _actuator_force(sys: Parameters, state: State) -> Array:
    model = resolve(sys)
    kin = kinematics(model, forward.configuration_of(state))
    return forward.actuator_forces(model, state, kin)[0].joint_force


@library_kernel
def _constraint_forces(sys: Parameters, state: State, keys: Array) -> tuple[Array, Array]:
    """The fields `constraint` and `contact` of `Forces`."""
    s, model, configuration = sys.structure, resolve(sys), forward.configuration_of(state)
    kin, qacc = kinematics(model, configuration), state.qacc_warmstart
    total, changes = jnp.zeros(s.nv), None
    if noslip.is_used(s):  # the forces then follow from the acceleration before that pass
        solution = forward.solution_at(*jax.lax.stop_gradient((model, state)))
        soft, _, keys = solution = with_implicit_derivative(model, state, solution)
        final, _, changes = forward.after_noslip(model, state, solution)
        qacc, total = soft, mass_times(model, place_bodies(model, configuration), final - soft)
    total += constraint_rows(model, configuration, state.qvel, state.eq_active).joint_force(qacc)
    if not len(keys):
        return total, jnp.zeros((s.nbody, 6))
    wrenches = contact_slots.wrenches(model, kin, state.qvel, qacc, keys)
    total += jnp.sum(kin.axes * (s.topology.moves.T @ wrenches), -1)
    if changes is not None:
        wrenches = contact_slots.wrenches(model, kin, state.qvel, qacc, keys, changes)
    torque, force = halves(wrenches)
    return total, cat(force, torque - cross(kin.com, force))


def forces(sys: Parameters, evaluated: State, keys: Array) -> Forces:
    """The forces at the `evaluated` state and the `keys` of a `HoldResult`.

    A constraint force is a small difference of large terms, so it would magnify the error of
    softened derivatives of the motion. With those, it counts as a constant.
    """
    args = packed(sys), evaluated
    constraint_args = jax.lax.stop_gradient(args) if sys.structure.derivative_softening else args
    return Forces(_actuator_force(*args), *_constraint_forces(*constraint_args, keys))
