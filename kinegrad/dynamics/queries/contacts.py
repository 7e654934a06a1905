"""`contacts`: the contact points of a state and their forces, as in MuJoCo's `mjData.contact`."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics import forward
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.collision.keys import count, is_filled
from kinegrad.dynamics.constants import resolve
from kinegrad.dynamics.constraint import contact_slots
from kinegrad.dynamics.derivatives import with_implicit_derivative
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.smooth.kinematics import body_twists, kinematics
from kinegrad.dynamics.system import System, with_exact_derivatives
from kinegrad.errors import ContactOverflowError
from kinegrad.numerics import loops
from kinegrad.numerics.arrays import halves, jit
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.numerics.linalg import matvec


class Contacts(NamedTuple):
    """One row for each of n slots, in world axes. Active rows come first, and the others are zero.

    active (n,): bool. geoms, bodies (n, 2): numbers. distance (n,) [m]: negative in penetration.
    position (n, 3) [m]: midway between the surfaces. normal (n, 3): from the first geom to the
    second. force (n, 3) [N], torque (n, 3) [N m]: on the second geom, about `position`.
    """

    active: Array
    geoms: Array
    bodies: Array
    distance: Array
    position: Array
    normal: Array
    force: Array
    torque: Array


def contacts(sys: System, state: State, ctrl: ArrayLike | None = None) -> Contacts:
    """The contacts at one `state`, and their forces under `ctrl` (nu,), as after `mj_forward`.

    By default the control is `state.ctrl`. Differentiable like `step`, but never with the
    derivatives of a `Softening` that is for derivatives only.
    """
    check_system(sys, state)
    if ctrl is not None:
        state = dataclasses.replace(state, ctrl=checks.as_floats("ctrl", ctrl, (sys.nu,)))
    result = _contacts(with_exact_derivatives(sys), state)
    overflowed = (
        not is_tracer(result.force) and np.isnan(result.force).any() and np.all(result.active)
    )
    if overflowed and capacity.can_overflow(sys.structure):
        raise ContactOverflowError(capacity.overflow_message(sys.structure))
    return result


@jit
def _contacts(sys: System, state: State) -> Contacts:
    state = checked(sys.structure, state)
    if not len(sys.structure.contact_pairs):
        pairs, vectors = jnp.zeros((0, 2), jnp.int32), [jnp.zeros((0, 3))] * 4
        return Contacts(jnp.zeros(0, bool), pairs, pairs, jnp.zeros(0), *vectors)
    return Contacts(*_describe(sys, state, _solve(*jax.lax.stop_gradient((sys, state)))))


@library_kernel
def _solve(sys: System, state: State) -> forward.Accelerations:
    return forward.solution_at(resolve(sys), state)


@library_kernel
def _describe(sys: System, state: State, solution: forward.Accelerations) -> tuple[Array, ...]:
    model = resolve(sys)
    qacc, _, keys = solution = with_implicit_derivative(model, state, solution)
    changes = forward.after_noslip(model, state, solution).contact_changes
    kin = kinematics(model, forward.configuration_of(state))
    twists = tuple(body_twists(sys.structure, kin, rates) for rates in (state.qvel, qacc))

    def describe(key: Array, change: Array | None) -> Any:
        contact, local = contact_slots.force_in_frame(model, kin, twists, key, change)
        wrench = (matvec(contact.frame.T, part) for part in halves(local))
        return *contact[:4], contact.frame[0], *wrench

    geoms, bodies, *floats = loops.each(count(keys), describe, keys, changes, otherwise=loops.zeros)
    floats = [capacity.propagate_overflow(sys.structure, qacc, x) for x in floats]
    return is_filled(keys), geoms, bodies, *floats
