"""A system and its costs as a `Problem`, with each control held for several physics steps."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.control import expansion
from kinegrad.control.expansion import CONTROL, Coordinates
from kinegrad.control.problem import Linear, Policy, Quadratic, Room, Trajectory
from kinegrad.control.terms import Cost
from kinegrad.dynamics import manifold, statics, stepping
from kinegrad.dynamics.arrays import cat, clamp
from kinegrad.dynamics.parameters import pinned_model
from kinegrad.dynamics.state import Flag, State
from kinegrad.dynamics.stepping import Motion
from kinegrad.dynamics.structure import Structure
from kinegrad.dynamics.system import System

UNBOUNDED_LEAD = 1e3  # s: long enough to put the force limits of any servo out of reach
KNOT_FIELDS = (*stepping.MOVING, "ctrl")  # the others keep their values from the start


@jax.tree_util.register_static
@dataclass(frozen=True)
class Knots:
    substeps: int
    remembers_control: bool  # the cost reads `state.ctrl`, which then has tangent coordinates too

    @property
    def coordinates(self) -> tuple[str, ...]:
        return ("qpos", "qvel", "act", *["ctrl"] * self.remembers_control)

    def deviation(self, s: Structure, state: State, reference: State) -> Array:
        error = manifold.difference(s, state, reference)
        return cat(error, state.ctrl - reference.ctrl) if self.remembers_control else error


def _at(start: State, knot: Motion, **changes: Array) -> State:
    return dataclasses.replace(start, **(knot | changes))


def later(trajectory: Trajectory) -> Motion:
    """The state after each control."""
    knots, _, final = trajectory
    return {name: jnp.concatenate([knots[name][1:], final[name][None]]) for name in KNOT_FIELDS}


@library_kernel
def _follow(
    sys: System,
    start: State,
    knots: Knots,
    lead: Array,
    policy: Policy,
    step: Array,
    feedback: Array,
) -> tuple[Motion, Array, Motion]:
    model = pinned_model(sys)

    def advance(knot: Motion, planned: Policy) -> Any:
        error = knots.deviation(sys.structure, _at(start, knot), _at(start, planned.states))
        correction = jnp.where(feedback > 0, feedback * (planned.gains @ error), 0.0)
        bounds = statics.effective_bounds(model, _at(start, knot), lead)
        ctrl = clamp(planned.controls + step * planned.feedforward + correction, *bounds)

        def substep(motion: Motion, _: None) -> Any:
            return stepping.step_kernel(sys, _at(start, motion, ctrl=ctrl))[0], None

        motion = {name: knot[name] for name in stepping.MOVING}
        motion = jax.lax.scan(substep, motion, length=knots.substeps)[0]
        return motion | {"ctrl": ctrl}, (knot, ctrl)

    final, (states, controls) = jax.lax.scan(
        advance, stepping.motion_of(start, KNOT_FIELDS), policy
    )
    return states, controls, final


@library_kernel
def _linearize(sys: System, state: State, knots: Knots, listed: Motion) -> tuple[Array, Array]:
    """Chains the Jacobians of single steps, which costs less than pushing tangents through all."""
    n = 2 * sys.nv + sys.na

    def substep(carry: tuple[Motion, Array], _: None) -> Any:
        motion, columns = stepping.linearize_kernel(sys, _at(state, carry[0]))
        return (motion, carry[1] @ columns[:n] + jnp.pad(columns[n:], ((n, 0), (0, 0)))), None

    first = (stepping.motion_of(state), jnp.eye(n + sys.nu, n))
    reached, columns = jax.lax.scan(substep, first, length=knots.substeps)[0]
    gap = knots.deviation(sys.structure, _at(state, reached), _at(state, listed))
    if not knots.remembers_control:
        return columns, gap
    # The control before this one has no effect, and this one is carried to the next knot.
    of_state = jnp.pad(columns[:n], ((0, sys.nu), (0, sys.nu)))
    return jnp.concatenate([of_state, cat(columns[n:], jnp.eye(sys.nu))]), gap


@library_kernel
def _room(sys: System, state: State, knots: Knots, lead: Array) -> tuple[Array, Array, Any]:
    s, model = sys.structure, pinned_model(sys)

    def bounds(change: Array) -> tuple[Array, Array]:
        moved = manifold.move(s, state, change[: 2 * s.nv + s.na])
        return statics.effective_bounds(model, moved, lead)

    low, high = statics.effective_bounds(model, state, lead)
    slopes = None
    if statics.can_saturate(s):
        slopes = jax.jacfwd(bounds)(jnp.zeros_like(knots.deviation(s, state, state)))
    return jnp.minimum(low - state.ctrl, 0.0), jnp.maximum(high - state.ctrl, 0.0), slopes


@dataclass(frozen=True)
class RobotProblem:
    sys: System
    start: State
    knots: Knots
    running_cost: Cost
    final_cost: Cost
    lead: Array  # [s]: how far into a knot a servo may stay saturated

    def room(self, trajectory: Trajectory) -> Room:
        def at_knot(knot: Motion, ctrl: Array) -> Any:
            return _room(self.sys, _at(self.start, knot, ctrl=ctrl), self.knots, self.lead)

        return Room(*jax.vmap(at_knot)(trajectory.states, trajectory.controls))

    def follow(self, policy: Policy, step: Array, feedback: Array, first: bool) -> Trajectory:
        lead = jnp.full_like(self.lead, UNBOUNDED_LEAD) if first else self.lead
        return Trajectory(*_follow(self.sys, self.start, self.knots, lead, policy, step, feedback))

    def cost(self, trajectory: Trajectory) -> Array:
        def running(knot: Motion, ctrl: Array) -> Array:
            return expansion.evaluate(self.running_cost, self.sys, _at(self.start, knot), ctrl)

        last = _at(self.start, trajectory.final)
        total = jax.vmap(running)(trajectory.states, trajectory.controls).sum()
        total += expansion.evaluate(self.final_cost, self.sys, last, last.ctrl)
        return jnp.where(last.flags & Flag.DIVERGED.value, jnp.nan, total)

    def linearize(self, trajectory: Trajectory, rough: Array) -> Linear:
        """A joint that sticks barely responds to its control, so a rough model has no friction."""
        names = ("dof_frictionloss", "tendon_frictionloss")
        frictions: dict[str, Any] = {n: jnp.where(rough, 0.0, getattr(self.sys, n)) for n in names}
        sys = dataclasses.replace(self.sys, **frictions)

        def at_knot(knot: Motion, ctrl: Array, listed: Motion) -> Any:
            return _linearize(sys, _at(self.start, knot, ctrl=ctrl), self.knots, listed)

        return Linear(*jax.vmap(at_knot)(trajectory.states, trajectory.controls, later(trajectory)))

    def expand(self, trajectory: Trajectory) -> tuple[Quadratic, Quadratic]:
        def running(knot: Motion, ctrl: Array) -> Any:
            state, names = _at(self.start, knot), Coordinates((*self.knots.coordinates, CONTROL))
            return expansion.expand(self.running_cost, self.sys, state, ctrl, names)

        last, names = _at(self.start, trajectory.final), Coordinates(self.knots.coordinates)
        return (
            Quadratic(*jax.vmap(running)(trajectory.states, trajectory.controls)),
            Quadratic(*expansion.expand(self.final_cost, self.sys, last, last.ctrl, names)),
        )
