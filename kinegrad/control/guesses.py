"""Where planning starts: from an earlier plan, from given controls, or by holding the pose."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.control.plans import Plan
from kinegrad.control.problem import Guess, Trajectory
from kinegrad.control.transcription import KNOT_FIELDS
from kinegrad.dynamics.simulation import trajectory
from kinegrad.dynamics.state import State, checked
from kinegrad.dynamics.statics import hold_and_response
from kinegrad.dynamics.stepping import motion_of
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError


@functools.partial(jax.jit, static_argnums=(3, 4))
def first_guess(
    sys: System, state: State, warm_start: Plan | Array | None, horizon: int, substeps: int
) -> Guess:
    """All three kinds have one shape, so they share the solver's compiled code.

    The gains have columns for `state.ctrl` too, which most problems drop.
    """
    state, dt = checked(sys.structure, state), substeps * sys.timestep
    times = state.time + dt * jnp.arange(horizon + 1)
    hold = jnp.tile(hold_and_response(sys, state, jnp.asarray(dt, float))[0], (horizon, 1))
    gains = jnp.zeros((horizon, sys.nu, 2 * sys.nv + sys.na + sys.nu))
    if isinstance(warm_start, Plan):
        sizes = [(s.nq, s.nv, s.na, s.nu) for s in (sys.structure, warm_start.structure)]
        if sizes[0] != sizes[1] or warm_start.cost.ndim:
            raise ArgumentError("warm_start must be one plan for this model. Leave it out once.")
        places = warm_start.locate(state.time) + dt / warm_start.dt * jnp.arange(horizon + 1)
        states, controls, known = jax.vmap(warm_start.sample)(places)
        controls, gains = controls[:-1], gains.at[..., : known.shape[-1]].set(known[:-1])
    else:
        controls = hold if warm_start is None else warm_start
        resting = {"qvel": jnp.zeros((horizon, sys.nv)), "time": times[1:], "ctrl": controls}
        states = trajectory(state, resting)
    controls = jnp.where(jnp.isfinite(controls), controls, hold)
    knots, final = (motion_of(part, KNOT_FIELDS) for part in (states[:-1], states[-1]))
    cold = jnp.array(warm_start is None)
    return Guess(Trajectory(knots, controls, final), gains, hold, jnp.array(False), cold)
