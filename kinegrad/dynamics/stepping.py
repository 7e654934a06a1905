"""The kernels behind `step`, `rollout` and `linearize`.

Each one *solves* for the motion, and keeps the accelerations that it found. Its derivative
*replays* the motion from those. Reverse mode therefore stores one state and its accelerations for
each step, and never runs the constraint solver again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel, partial_jvp, shared_kernel
from kinegrad.dynamics import integrators
from kinegrad.dynamics.constants import resolve
from kinegrad.dynamics.integrators import IntegratorStep, Solution
from kinegrad.dynamics.jacobians import transition
from kinegrad.dynamics.model import manifold, mechanisms
from kinegrad.dynamics.model.parameters import Model, Parameters
from kinegrad.dynamics.model.state import State
from kinegrad.numerics.arrays import map_leading

F = TypeVar("F", bound=Callable[..., tuple[Any, Solution]])
Motion = dict[str, Array]  # some fields of a state, by name
# The fields of the state that a step changes.
MOTION_FIELDS = (
    "qpos",
    "qvel",
    "act",
    "time",
    "qacc_warmstart",
    "flags",
)
INTEGRATED_FIELDS = ("qpos", "qvel", "act", "time")  # those that the next step's derivative needs


def motion_of(state: State, names: tuple[str, ...] = MOTION_FIELDS) -> Motion:
    return {name: getattr(state, name) for name in names}


def _motions(step: IntegratorStep) -> tuple[Motion, Motion]:
    return motion_of(step.state), motion_of(step.evaluated, INTEGRATED_FIELDS)


@shared_kernel
def _solve(model: Model, state: State) -> tuple[tuple[Motion, Motion], Solution]:
    step = integrators.solve_step(model, state)
    return _motions(step), step.solution


@library_kernel
def _replay(model: Model, state: State, solution: Solution) -> tuple[Motion, Motion]:
    return _motions(integrators.replay_step(model, state, solution))


def solve_or_replay(
    model: Model, state: State, known: Solution | None
) -> tuple[tuple[Motion, Motion], Solution]:
    """One step under `state.ctrl`, which is replayed if its solution is `known`.

    Returns the motions of the next state and of the one that was evaluated last, and the solution.
    """
    return _solve(model, state) if known is None else (_replay(model, state, known), known)


def _moving(state: State, d_state: State) -> State:
    """`d_state`, with zeros in place of None for the fields to which any step gives a tangent.

    A loop over steps would otherwise trace the derivative twice: once without them, and once with.
    """
    fixed = [name for name in ("qpos", "qvel", "act") if getattr(d_state, name) is None]
    return dataclasses.replace(d_state, **{n: jnp.zeros_like(getattr(state, n)) for n in fixed})


def replayed_kernel(simulate: F) -> F:
    """A kernel for `simulate(sys, state, ...)`, which is differentiated with `known=solution`.

    `simulate` takes its steps with `solve_or_replay`, and returns motions and their solution.
    """

    def jvp(args: Any, result: Any, tangents: Any) -> Any:
        solution, tangents = result[1], (tangents[0], _moving(args[1], tangents[1]), *tangents[2:])
        d_motions = partial_jvp(lambda *args: simulate(*args, known=solution)[0], args, tangents)
        d_floats = jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, d_motions)
        return d_floats, (None, None, None)

    return library_kernel(simulate, jvp=jvp)


@replayed_kernel
def step_kernel(
    sys: Parameters, state: State, known: Solution | None = None
) -> tuple[Motion, Solution]:
    """The motion after a step under `state.ctrl`, and its solution."""
    (motion, _), solution = solve_or_replay(resolve(sys), state, known)
    return motion, solution


def simulate_rollout(
    sys: Parameters, state: State, ctrls: Array, known: Solution | None = None
) -> tuple[Motion, Solution]:
    """The motion after each of `ctrls` (T, nu), and the solution of each step."""
    model = resolve(sys)
    carried = MOTION_FIELDS if known is None else INTEGRATED_FIELDS  # a replay needs no warm start

    def one_step(motion: Motion, inputs: Any) -> Any:
        ctrl, known_here = inputs
        start = dataclasses.replace(state, ctrl=ctrl, **motion)
        (motion, _), solution = solve_or_replay(model, start, known_here)
        return {name: motion[name] for name in carried}, (motion, solution)

    _, (motions, solutions) = jax.lax.scan(one_step, motion_of(state, carried), (ctrls, known))
    return motions, solutions


rollout_kernel = replayed_kernel(simulate_rollout)


def advance(model: Model, state: State) -> tuple[Motion, Solution]:
    """A differentiable step of a model that is resolved already, for loops outside a kernel."""
    (motion, _), solution = _solve(*jax.lax.stop_gradient((model, state)))
    replayed, _ = _replay(model, state, solution)
    return motion | {name: replayed[name] for name in INTEGRATED_FIELDS}, solution


@library_kernel
def _jacobian_column(model: Model, state: State, solution: Solution, direction: Array) -> Array:
    """[A B] @ direction, for a tangent of the state that is followed by one of the control."""
    s = model.structure

    def next_state(start: State) -> State:
        return dataclasses.replace(state, **_replay(model, start, solution)[0])

    nominal = next_state(state)

    def deviation(perturbation: Array) -> Array:
        d_state, d_ctrl = jnp.split(perturbation, [len(perturbation) - s.nu])
        start = dataclasses.replace(manifold.move(s, state, d_state), ctrl=state.ctrl + d_ctrl)
        return manifold.difference(s, next_state(start), nominal)

    column: Array = jax.jvp(deviation, (jnp.zeros_like(direction),), (direction,))[1]
    return column


def _jacobian_by_columns(model: Model, state: State, solution: Solution) -> Array:
    """[A B] transposed, by one JVP for each input. This serves any model, to any order."""
    s, columns = model.structure, jax.vmap(_jacobian_column, (None, None, None, 0))
    size = 2 * s.nv + s.na + s.nu
    if mechanisms.is_split(s):  # the identity matrix is too large to unroll, so a loop builds it
        basis = map_leading(lambda k: 1.0 * (k == np.arange(size)), np.arange(size))
        return columns(model, state, solution, basis.astype(state.qvel.dtype))
    # Positions, velocities and the other inputs each get a loop of their own, so that each loop
    # skips the terms that do not depend on its kind of input.
    bases = jnp.split(jnp.eye(size), [s.nv, 2 * s.nv])
    return jnp.concatenate([columns(model, state, solution, basis) for basis in bases])


def _jacobian_jvp(args: Any, result: Any, tangents: Any) -> Any:
    return partial_jvp(_jacobian_by_columns, args, tangents)


_jacobian_at_once = library_kernel(transition.transition_jacobian, jvp=_jacobian_jvp)


@library_kernel
def linearize_kernel(sys: Parameters, state: State) -> tuple[Motion, Array]:
    """The motion after a step under `state.ctrl`, and [A B] transposed: one row for each input."""
    motion, solution = step_kernel(sys, state)
    jacobian = _jacobian_at_once if transition.is_supported(sys.structure) else _jacobian_by_columns
    return motion, jacobian(resolve(sys), state, solution)


@library_kernel
def jacobians_kernel(sys: Parameters, state: State) -> tuple[Array, Array]:
    """A and B. They are transposed in a kernel, which does a whole block of states at once."""
    columns = linearize_kernel(sys, state)[1]
    nx = columns.shape[1]
    return columns[:nx].T, columns[nx:].T
