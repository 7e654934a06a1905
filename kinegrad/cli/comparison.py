"""Compare kinegrad with MuJoCo on a user's model, at the states that MuJoCo visits."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np

from kinegrad.dynamics.collision.colliders.table import COLLIDERS
from kinegrad.dynamics.collision.pairs import enabled_pairs
from kinegrad.dynamics.constraint import noslip
from kinegrad.dynamics.io.loading import load
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries.contacts import contacts
from kinegrad.dynamics.simulation import step
from kinegrad.dynamics.system import System
from kinegrad.errors import ContactOverflowError

STEP_TOLERANCE, GRADIENT_TOLERANCE = 1e-6, 1e-4
_STEPS_BETWEEN_STATES = 5
_GRADIENT_STATES = 5
_POINT_TOLERANCES = np.repeat([1e-8, 1e-7, 1e-9], [3, 3, 1])  # position, normal and distance
# The steps of the centred differences, forwards and backwards. The best of three sizes counts,
# because a large step may straddle a kink, and a small one is swamped by rounding.
_DIFFERENCE_STEPS = np.outer([1, -1], [1e-6, 1e-7, 1e-8])


class ComparisonReport(NamedTuple):
    """The fields' names are keys of `kinegrad check --json`."""

    states: int  # how many steps were compared
    in_contact: int  # how many of those had a contact
    general: int  # states that were left out because their contact points are not MuJoCo's
    overflowed: int  # states with more contacts than slots. Any of these fails the check.
    step_error: float  # the largest, in any position, velocity or activation
    gradient_error: float  # the largest, relative to the derivative

    @property
    def passed(self) -> bool:
        close = self.step_error <= STEP_TOLERANCE and self.gradient_error <= GRADIENT_TOLERANCE
        return close and not self.overflowed


@contextlib.contextmanager
def _reference_model(m: Any, collisions: str) -> Iterator[Any]:
    """A copy of `m` that solves to convergence, and has only the pairs that kinegrad has."""
    m, pairs = copy.copy(m), set(map(frozenset, enabled_pairs(m, collisions)))
    m.opt.solver, m.opt.tolerance = mujoco.mjtSolver.mjSOL_NEWTON, 0
    m.opt.iterations = m.opt.ls_iterations = 200
    m.geom_margin -= 1e-15  # or rounding would decide whether shapes that just meet touch
    for k, geoms in enumerate(zip(m.pair_geom1, m.pair_geom2, strict=True)):
        if frozenset(geoms) not in pairs:  # explicit pairs never reach the filter
            m.pair_margin[k] = -1e9
    previous_filter = mujoco.get_mjcb_contactfilter()
    if collisions != "all":
        mujoco.set_mjcb_contactfilter(lambda m, d, *geoms: int(frozenset(geoms) not in pairs))
    try:
        yield m
    finally:
        mujoco.set_mjcb_contactfilter(previous_filter)


def _sample_states(m: Any, count: int, rng: np.random.Generator) -> list[_MujocoSample]:
    """States under random controls, from the first keyframe or else from `qpos0`."""
    d, samples = mujoco.MjData(m), []
    if m.nkey:
        mujoco.mj_resetDataKeyframe(m, d, 0)
    low, high = np.where(m.actuator_ctrllimited, m.actuator_ctrlrange.T, [[-1], [1]])
    for _ in range(count):
        d.ctrl = (low + high) / 2 + 0.45 * (high - low) * rng.uniform(-1, 1, m.nu)
        mujoco.mj_step(m, d, _STEPS_BETWEEN_STATES)
        samples.append(_MujocoSample(d))
    return samples


class _MujocoSample:
    """What a step reads of an MjData, which is itself too large to keep many of."""

    def __init__(self, d: Any) -> None:
        names = [name for name in State.__dataclass_fields__ if name != "flags"] + ["history"]
        vars(self).update({name: copy.copy(getattr(d, name)) for name in names})

    def stepped(self, m: Any, d: Any, run: Any = mujoco.mj_step, **changes: Any) -> Any:
        """Write this state into `d`, call `run`, and return qpos, qvel and act as one vector."""
        for name, value in (vars(self) | changes).items():
            setattr(d, name, value)
        run(m, d)
        return np.concatenate([d.qpos, d.qvel, d.act])


def has_same_contact_points(sys: System, state: State, d: Any) -> bool:
    """Whether the contacts at `state` are those of `d`, an MjData that has been evaluated there."""
    result, active = jax.device_get(contacts(sys, state)), d.contact.exclude == 0
    ours = np.column_stack([result.position, result.normal, result.distance])[result.active]
    theirs = np.column_stack([d.contact.pos, d.contact.frame[:, :3], d.contact.dist])[active]
    matches = (np.abs(ours[:, None] - theirs) < _POINT_TOLERANCES).all(2)
    if noslip.is_used(sys.structure):  # its result depends on their order
        return len(ours) == len(theirs) and bool(matches.diagonal().all())
    return bool(len(ours) == len(theirs) and matches.any(0).all() and matches.any(1).all())


def _has_other_points(sys: System, m: Any, d: Any, sample: _MujocoSample) -> bool:
    """Whether the contact points differ from MuJoCo's, for a kind of pair where that is allowed.

    RK4's inner stages cannot be inspected, so with it any contact of such a pair counts.
    """
    geom_types = []
    for run in (mujoco.mj_step, mujoco.mj_forward):
        sample.stepped(m, d, run)
        geom_types += np.sort(m.geom_type[d.contact.geom[d.contact.exclude == 0]]).tolist()
    if all(COLLIDERS[first, second].same_as_mujoco for first, second in geom_types):
        return False
    return sys.integrator == "rk4" or not has_same_contact_points(
        sys, State.from_mujoco(sys, sample), d
    )


def _state_vector(sys: System, state: State) -> Any:
    return jax.numpy.concatenate(
        [state.qpos, state.qvel, state.act[: sys.structure.activation_count]]
    )


def _gradient_error(
    sys: System, m: Any, states: list[_MujocoSample], rng: np.random.Generator
) -> float:
    """Reverse mode against centred differences, along random directions.

    The differences are of MuJoCo's step, or of kinegrad's where the contact points differ.
    """
    d, names, errors = mujoco.MjData(m), ("qpos", "qvel", "act", "ctrl"), [0.0]

    def after(state: State, inputs: dict[str, Any]) -> Any:
        act = jax.numpy.concatenate([inputs["act"], state.act[m.na :]])
        return _state_vector(sys, step(sys, state.replace(**inputs | {"act": act})))

    @jax.jit
    @jax.grad
    def gradient(inputs: dict[str, Any], state: State, weights: Any) -> Any:
        return weights @ after(state, inputs)

    for sample in states:
        inputs = {name: getattr(sample, name) for name in names}
        direction = {name: rng.normal(size=x.shape) for name, x in inputs.items()}
        weights = rng.normal(size=m.nq + m.nv + m.na)
        gradients = gradient(inputs, State.from_mujoco(sys, sample), weights)
        derivative = sum(float(gradients[name] @ direction[name]) for name in names)

        perturbed = [
            {n: inputs[n] + h * direction[n] for n in names} for h in _DIFFERENCE_STEPS.ravel()
        ]
        if _has_other_points(sys, m, d, sample):
            outputs = [after(State.from_mujoco(sys, sample), x) for x in perturbed]
        else:
            outputs = [sample.stepped(m, d, **x) for x in perturbed]
        ahead, behind = (np.array(outputs) @ weights).reshape(_DIFFERENCE_STEPS.shape)
        mismatches = np.abs((ahead - behind) / (2 * _DIFFERENCE_STEPS[0]) - derivative)
        errors.append(np.min(mismatches) / max(abs(derivative), 1.0))
    return float(np.max(errors))


def compare_steps(
    m: Any, collisions: str, count: int
) -> tuple[list[float], int, list[_MujocoSample]]:
    """The error of each step that can be compared, and how many of those are in contact.

    The third result lists all the states at which the contacts fit their slots.
    """
    sys = load(m, collisions=collisions)
    with _reference_model(m, collisions) as m:
        d, errors, usable, in_contact = mujoco.MjData(m), [], [], 0
        for sample in _sample_states(m, count, np.random.default_rng(0)):
            try:
                next_state = step(sys, State.from_mujoco(sys, sample))
            except ContactOverflowError:
                continue
            usable.append(sample)
            if not _has_other_points(sys, m, d, sample):
                errors.append(
                    np.abs(_state_vector(sys, next_state) - sample.stepped(m, d)).max(initial=0)
                )
                in_contact += d.ncon > 0
    return errors, in_contact, usable


def compare(m: Any, collisions: str, count: int) -> ComparisonReport:
    """Raises `UnsupportedError` for a model that does not load."""
    errors, in_contact, usable = compare_steps(m, collisions, count)
    sys, subset = load(m, collisions=collisions), usable[:: max(1, count // _GRADIENT_STATES)]
    with _reference_model(m, collisions) as m:
        gradient_error = _gradient_error(sys, m, subset, np.random.default_rng(1))
    return ComparisonReport(
        states=len(errors),
        in_contact=in_contact,
        general=len(usable) - len(errors),
        overflowed=count - len(usable),
        step_error=np.max(errors, initial=0),
        gradient_error=gradient_error,
    )
