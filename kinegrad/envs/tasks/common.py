"""Terms of rewards, and random starts, that several tasks share."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.numerics import rotations


def squared_norm(x: Array) -> Array:
    return jnp.sum(x**2)


def world_from_base(state: State, address: int = 0) -> Array:
    """The rotation matrix (3, 3) of a floating base, whose free joint is at this `qpos` address."""
    return rotations.to_matrix(rotations.normalised(state.qpos[address + 3 : address + 7]))


def perturbed_state(sys: System, key: Array, state: State, spread: float) -> State:
    """`state`, with uniform noise on each position and velocity."""
    noise = spread * jax.random.uniform(key, (2 * sys.nv,), minval=-1)
    return manifold.move(sys.structure, state, jnp.pad(noise, (0, sys.na)))
