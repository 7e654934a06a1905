"""Compare kinegrad with MuJoCo on a user's model, at the states that MuJoCo visits."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np

from kinegrad.dynamics.contact.pairs import enabled_pairs
from kinegrad.dynamics.loading import load
from kinegrad.dynamics.simulation import step
from kinegrad.dynamics.state import Flag, State
from kinegrad.dynamics.system import System

STEP_TOLERANCE, GRADIENT_TOLERANCE = 1e-6, 1e-4
_STEPS_BETWEEN_STATES = 5
_GRADIENT_STATES = 5


class Report(NamedTuple):
    states: int
    in_contact: int
    overflowed: int  # states left out, because they had more contacts than slots
    step_error: float  # the largest, in any position, velocity or activation
    gradient_error: float  # the largest, relative to the derivative

    @property
    def passed(self) -> bool:
        close = self.step_error <= STEP_TOLERANCE and self.gradient_error <= GRADIENT_TOLERANCE
        return close and self.states > 0


@contextlib.contextmanager
def _oracle(m: Any, collisions: str) -> Iterator[Any]:
    """A copy of `m` that solves to convergence, and has only the pairs that kinegrad has."""
    m, pairs = copy.copy(m), set(map(frozenset, enabled_pairs(m, collisions)))
    m.opt.solver, m.opt.tolerance = mujoco.mjtSolver.mjSOL_NEWTON, 0
    m.opt.iterations = m.opt.ls_iterations = 200
    for k, geoms in enumerate(zip(m.pair_geom1, m.pair_geom2, strict=True)):
        if frozenset(geoms) not in pairs:  # explicit pairs never reach the filter
            m.pair_margin[k] = -1e9
    before = mujoco.get_mjcb_contactfilter()
    if collisions != "all":
        mujoco.set_mjcb_contactfilter(lambda m, d, *geoms: int(frozenset(geoms) not in pairs))
    try:
        yield m
    finally:
        mujoco.set_mjcb_contactfilter(before)


def _visit(m: Any, count: int, rng: np.random.Generator) -> list[Any]:
    """States under random controls, from the first keyframe or else from `qpos0`."""
    d, visited = mujoco.MjData(m), []
    if m.nkey:
        mujoco.mj_resetDataKeyframe(m, d, 0)
    low, high = np.where(m.actuator_ctrllimited, m.actuator_ctrlrange.T, [[-1], [1]])
    for _ in range(count):
        d.ctrl = (low + high) / 2 + 0.45 * (high - low) * rng.uniform(-1, 1, m.nu)
        mujoco.mj_step(m, d, _STEPS_BETWEEN_STATES)
        visited.append(_State(d))
    return visited


class _State:
    """What a step reads of an MjData, which is itself too large to keep many of."""

    def __init__(self, d: Any) -> None:
        names = [name for name in State.__dataclass_fields__ if name != "flags"]
        vars(self).update({name: copy.copy(getattr(d, name)) for name in names})

    def stepped(self, m: Any, d: Any, **changes: Any) -> Any:
        for name, value in (vars(self) | changes).items():
            setattr(d, name, value)
        mujoco.mj_step(m, d)
        return np.concatenate([d.qpos, d.qvel, d.act])


def _flat(state: State) -> Any:
    return jax.numpy.concatenate([state.qpos, state.qvel, state.act])


def _gradient_error(sys: System, m: Any, states: list[Any], rng: np.random.Generator) -> float:
    """Reverse mode against centred differences of MuJoCo, along random directions."""
    d, names, errors = mujoco.MjData(m), ("qpos", "qvel", "act", "ctrl"), [0.0]

    @jax.jit
    @jax.grad
    def gradient(inputs: dict[str, Any], state: State, weights: Any) -> Any:
        return weights @ _flat(step(sys, state.replace(**inputs)))

    for known in states:
        inputs = {name: getattr(known, name) for name in names}
        direction = {name: rng.normal(size=x.shape) for name, x in inputs.items()}
        weights = rng.normal(size=m.nq + m.nv + m.na)
        found = gradient(inputs, State.from_mujoco(sys, known), weights)
        slope = sum(float(found[name] @ direction[name]) for name in names)

        def difference(size: float, known: Any = known, direction: Any = direction) -> Any:
            moves = (
                {n: getattr(known, n) + h * direction[n] for n in names} for h in (size, -size)
            )
            return np.subtract(*(known.stepped(m, d, **moved) for moved in moves)) / (2 * size)

        # A large difference may straddle a kink, and a small one drowns in rounding.
        misses = [abs(weights @ difference(size) - slope) for size in (1e-6, 1e-7, 1e-8)]
        errors.append(np.min(misses) / max(abs(slope), 1.0))
    return float(np.max(errors))


def compare(m: Any, collisions: str, count: int) -> Report:
    """Raises `UnsupportedError` for a model that does not load."""
    sys, rng = load(m, collisions=collisions), np.random.default_rng(0)
    with _oracle(m, collisions) as m:
        d, errors, usable, in_contact = mujoco.MjData(m), [0.0], [], 0
        for known in _visit(m, count, rng):
            found = step(sys, State.from_mujoco(sys, known))
            if not found.flags & Flag.CONTACT_OVERFLOW.value:
                errors.append(np.abs(_flat(found) - known.stepped(m, d)).max(initial=0))
                usable.append(known)
                in_contact += d.ncon > 0
        gradient_error = _gradient_error(sys, m, usable[:: max(1, count // _GRADIENT_STATES)], rng)
    return Report(
        len(usable), in_contact, count - len(usable), float(np.max(errors)), gradient_error
    )
