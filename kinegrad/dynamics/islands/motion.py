"""The equations of `forward.py` and `derivatives.py`, for a scene that is split into mechanisms.

Everything but contact is the usual physics, run on one mechanism at a time. `smooth` is
`forward.smooth_dynamics`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kinegrad.compiler.api import partial_jvp
from kinegrad.dynamics.collision import capacity, detection
from kinegrad.dynamics.constraint import impacts
from kinegrad.dynamics.constraint.rows import RowGroups, constraint_rows
from kinegrad.dynamics.islands import dense_newton, sparse_newton
from kinegrad.dynamics.islands.blocks import block_layout
from kinegrad.dynamics.islands.problem import MechanismCost, SceneProblem, scene_problem
from kinegrad.dynamics.islands.wrenches import contact_wrenches
from kinegrad.dynamics.model import mechanisms
from kinegrad.dynamics.model.enums import Disable
from kinegrad.dynamics.model.mechanisms import members
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.smooth import implicit_damping
from kinegrad.dynamics.smooth.bodies import Bodies
from kinegrad.dynamics.smooth.kinematics import Configuration, Kinematics, body_twists, kinematics
from kinegrad.dynamics.smooth.mass_matrix import crba
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import jit, map_leading, rows
from kinegrad.numerics.linalg import dot, matvec

Smooth = Callable[[Model, State, Array], tuple[Bodies, Array, Array]]


def _configuration(state: State) -> Configuration:
    return Configuration(state.qpos, state.mocap_pos, state.mocap_quat)


def _constraints(model: Model, state: State) -> RowGroups:
    return constraint_rows(model, _configuration(state), state.qvel, state.eq_active)


def _place(model: Model, state: State, *rates: Array) -> tuple[Kinematics, list[Array]]:
    """The scene's kinematics, and the bodies' twists for each of these joint `rates`."""

    def place(model: Model, state: State, *rates: Array) -> Any:
        kin = kinematics(model, _configuration(state))
        return (kin[:-1], [body_twists(model.structure, kin, x) for x in rates]), kin.axes

    s, of_bodies, of_dofs = model.structure, [], []
    for family in mechanisms.families(s):
        own = members(family, model), members(family, state)
        poses, axes = map_leading(place, *own, *(rows(x, family.elements["dof"]) for x in rates))
        of_bodies.append((family, poses))
        of_dofs.append((family, axes))
    (origin, pos, rot, com), twists = mechanisms.gather(s, "body", of_bodies)
    return Kinematics(origin, pos, rot, com, mechanisms.gather(s, "dof", of_dofs)), twists


def _problem(
    smooth: Smooth, model: Model, state: State, kin: Kinematics, velocities: Array, keys: Array
) -> SceneProblem:
    def cost(is_loose: bool, model: Model, state: State) -> MechanismCost:
        bodies, force, _ = smooth(model, state, jnp.zeros_like(state.qvel))
        mass = crba(model, bodies)
        if is_loose:
            return MechanismCost.of_loose_body(mass, force, bodies.kin.axes)
        return MechanismCost(mass, force, _constraints(model, state), bodies.kin.axes)

    costs = [
        map_leading(functools.partial(cost, loose), members(family, model), members(family, state))
        for family, _, loose in block_layout(model.structure).groups
    ]
    return scene_problem(model, costs, kin, velocities, keys)


def _solver() -> Any:
    return dense_newton if loops.is_parallel() else sparse_newton


def _is_undamped(s: Structure) -> bool:
    """Whether the pins show that the damping which Euler's method treats implicitly is zero."""
    names = [f"{kind}_damping{form}" for kind in ("dof", "actuator") for form in ("", "poly")]
    return s.integrator == "euler" and all(x in s.pins and not s.pins[x].any() for x in names)


def _damped(smooth: Smooth, model: Model, state: State, qacc: Array) -> Array:
    """`qacc_damped`. The total force is M qacc, so each mechanism needs only its own terms."""

    def solve(model: Model, state: State, qacc: Array) -> Array:
        bodies, _, damping = smooth(model, state, jnp.zeros_like(qacc))
        mass = crba(model, bodies)
        return implicit_damping.solve(model.structure, mass + damping, matvec(mass, qacc))

    return mechanisms.map_dofs(solve, model, state, ("dof", qacc))


def accelerations(
    smooth: Smooth, model: Model, state: State, validity: Array
) -> tuple[tuple[Array, Array, Array], Array]:
    """As `forward.accelerations`. They are multiplied by `validity`, which is 1 or NaN."""
    s, (kin, (velocities,)) = model.structure, _place(model, state, state.qvel)
    keys, overflow = detection.detect(impacts.looking_ahead(model, kin, velocities), kin)
    problem = _problem(smooth, model, state, kin, velocities, keys)

    def usable(x: Array) -> Array:
        return jnp.where(jnp.isfinite(x) & s.enabled(Disable.WARMSTART), x, 0.0)

    x = _solver().minimize(problem, map_leading(usable, problem.to_blocks(state.qacc_warmstart)))
    factor = capacity.nan_if_overflow(s, overflow, validity)
    qacc = problem.to_dofs(map_leading(lambda block: block * factor, x))
    is_undamped = implicit_damping.is_explicit(s) or _is_undamped(s)
    return (qacc, qacc if is_undamped else _damped(smooth, model, state, qacc), keys), overflow


def _force_residual(smooth: Smooth, model: Model, state: State, qacc: Array, keys: Array) -> Array:
    """(nv,): f + c(qacc) - M qacc, which is zero at the solution."""

    def residual(model: Model, state: State, qacc: Array, wrenches: Array) -> Array:
        bodies, force, _ = smooth(model, state, qacc)
        force += _constraints(model, state).joint_force(qacc)
        return force + dot(bodies.kin.axes, model.structure.topology.moves.T @ wrenches)

    wrenches = contact_wrenches(model, *_place(model, state, state.qvel, qacc), keys)
    return mechanisms.map_dofs(residual, model, state, ("dof", qacc), ("body", wrenches))


def tangents(
    smooth: Smooth, model: Model, state: State, qacc: Array, keys: Array, changes: Any
) -> tuple[Array, Array]:
    """The tangents of `qacc` and `qacc_damped`. `changes` are those of the model and the state."""
    s, args = model.structure, (model, state, qacc, keys)
    residual = jit(functools.partial(_force_residual, smooth))

    def hessian_times(x: Array) -> Any:
        return -partial_jvp(residual, args, (None, None, x, None))

    # Higher derivatives differentiate `hessian_times`, and never the factor.
    fixed_model, fixed_state, fixed_qacc = lax.stop_gradient((model, state, qacc))
    kin, (velocities,) = _place(fixed_model, fixed_state, fixed_state.qvel)
    problem = _problem(smooth, fixed_model, fixed_state, kin, velocities, keys)
    solve = _solver().hessian_solver(problem, problem.to_blocks(fixed_qacc))
    d_qacc = lax.custom_linear_solve(
        hessian_times,
        partial_jvp(residual, args, (*changes, None, None)),
        lambda _, b: problem.to_dofs(solve(problem.to_blocks(b))),
        symmetric=True,
    )
    d_qacc = capacity.propagate_overflow(s, qacc, d_qacc)
    if implicit_damping.is_explicit(s):
        return d_qacc, d_qacc
    return d_qacc, partial_jvp(functools.partial(_damped, smooth), args[:3], (*changes, d_qacc))
