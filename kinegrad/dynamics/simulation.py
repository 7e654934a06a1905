"""Stepping, rolling out and linearising.

All of these are differentiable to any order in the system's parameters, the state and the
controls. Constraint forces are differentiated implicitly, at the solver's solution.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics import stepping
from kinegrad.dynamics.state import FIELDS, State, checked
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError


def check_system(sys: Any) -> None:
    checks.check_type("sys", sys, System, "kinegrad.load(...)")


def step(sys: System, state: State, ctrl: ArrayLike | None = None) -> State:
    """The state one time step later, as from `mj_step`, with the dtypes of `state`.

    ctrl: (nu,). By default `state.ctrl` is held.
    """
    check_system(sys)
    following: State = _step(sys, state, None if ctrl is None else checks.as_array("ctrl", ctrl))
    return following


def rollout(sys: System, state: State, ctrls: ArrayLike) -> State:
    """The T + 1 states under `ctrls` (T, nu), stacked on a leading axis, starting with `state`."""
    check_system(sys)
    states: State = _rollout(sys, state, checks.as_array("ctrls", ctrls))
    return states


def linearize(sys: System, state: State, ctrl: ArrayLike | None = None) -> tuple[Array, Array]:
    """The exact Jacobians A (nx, nx) and B (nx, nu) of `step`, laid out as by `mjd_transitionFD`.

    The nx = 2 nv + na coordinates are changes of position, velocity and activation. At a control
    limit, B is the derivative from inside the range.
    """
    check_system(sys)
    a, b = _linearize(sys, state, None if ctrl is None else checks.as_array("ctrl", ctrl))
    return a, b


def _controlled(sys: System, state: State, ctrl: Array | None) -> State:
    state = checked(sys.structure, state)
    if ctrl is None:
        return state
    checks.check_shape("ctrl", ctrl, (sys.nu,))
    return dataclasses.replace(state, ctrl=ctrl.astype(state.ctrl.dtype))


def _typed_like(state: State, given: State) -> State:
    """`state` in the dtypes of `given`, except that integer positions or times become floats."""

    def cast(x: Array, like: Any) -> Array:
        kept = jnp.issubdtype(x.dtype, jnp.floating) == jnp.issubdtype(like.dtype, jnp.floating)
        return x.astype(like.dtype) if kept else x

    typed: State = jax.tree.map(cast, state, given)
    return typed


@jax.jit
def _step(sys: System, given: State, ctrl: Array | None) -> State:
    state = _controlled(sys, given, ctrl)
    return _typed_like(dataclasses.replace(state, **stepping.step_kernel(sys, state)[0]), given)


@jax.jit
def _rollout(sys: System, given: State, ctrls: Array) -> State:
    state = checked(sys.structure, given)
    if ctrls.ndim != 2 or ctrls.shape[1] != sys.nu:
        hint = " For a batch, use jax.vmap." if ctrls.ndim > 2 else ""
        raise ArgumentError(
            f"ctrls has shape {ctrls.shape}, but this model needs (steps, {sys.nu}).{hint}"
        )
    ctrls = ctrls.astype(state.ctrl.dtype)
    later = {**stepping.rollout_kernel(sys, state, ctrls)[0], "ctrl": ctrls}
    return _typed_like(trajectory(state, later), given)


def trajectory(first: State, later: dict[str, Array]) -> State:
    """`first`, then states that differ from it in the fields `later`."""
    count, fields = len(later["time"]) + 1, {}
    for name in FIELDS:
        x = getattr(first, name)[None]
        held = jnp.broadcast_to(x, (count, *x.shape[1:]))
        fields[name] = jnp.concatenate([x, later[name]]) if name in later else held
    return State(**fields)


@jax.jit
def _linearize(sys: System, given: State, ctrl: Array | None) -> tuple[Array, Array]:
    columns = stepping.linearize_kernel(sys, _controlled(sys, given, ctrl))[1]
    size = columns.shape[1]
    return columns[:size].T, columns[size:].T
