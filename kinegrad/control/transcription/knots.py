"""A system's discrete dynamics from knot to knot, with each control held for several steps.

A knot stores only the fields of a state that move. `at` completes it with those of the start.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.control.solvers.ilqr.lq_model import AffinePolicy, LineSearchStep
from kinegrad.control.solvers.problem import Trajectory
from kinegrad.control.transcription import chain_rule, speed_filter
from kinegrad.dynamics import stepping
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.parameters import pinned_model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries import force_limits
from kinegrad.dynamics.queries.force_limits import UNLIMITED_SATURATION
from kinegrad.dynamics.smooth.actuation.actuators import control_bounds
from kinegrad.dynamics.stepping import Motion
from kinegrad.dynamics.system import System
from kinegrad.numerics.arrays import cat, clamp

KNOT_FIELDS = (*stepping.MOTION_FIELDS, "ctrl")  # the others keep their values from the start


@jax.tree_util.register_static
@dataclass(frozen=True)
class Knots:
    """The spacing of the knots, and the tangent coordinates of the state at one."""

    substeps: int
    remembers_control: bool  # `state.ctrl` is read, and so has tangent coordinates too

    @property
    def coordinates(self) -> tuple[str, ...]:
        names = ("qpos", "qvel", "act")
        return (*names, "ctrl") if self.remembers_control else names

    def width(self, s: Structure) -> int:
        """n: the number of tangent coordinates."""
        return int(2 * s.nv + s.na + s.nu * self.remembers_control)

    def deviation(self, s: Structure, state: State, reference: State) -> Array:
        """(n,): the tangent that leads from `reference` to `state`."""
        error = manifold.difference(s, state, reference)
        return cat(error, state.ctrl - reference.ctrl) if self.remembers_control else error

    def integrate(self, s: Structure, state: State, change: Array) -> State:
        """The inverse of `deviation`."""
        tangent, of_ctrl = jnp.split(change, [2 * s.nv + s.na])
        ctrl = state.ctrl + of_ctrl if self.remembers_control else state.ctrl
        return dataclasses.replace(manifold.move(s, state, tangent), ctrl=ctrl)


@library_kernel
def deviation_kernel(s: Structure, knots: Knots, state: State, reference: State) -> Array:
    """`Knots.deviation`, for use between kernels, where its rotations would be many steps."""
    return knots.deviation(s, state, reference)


def state_at(start: State, knot: Motion, **changes: Array) -> State:
    """The whole state at a knot, which holds only the fields that move."""
    return dataclasses.replace(start, **(knot | changes))


def next_states(trajectory: Trajectory) -> Motion:
    """The state after each control."""
    knots, _, final = trajectory
    return {name: jnp.concatenate([knots[name][1:], final[name][None]]) for name in KNOT_FIELDS}


def from_start(start: State, controls: Array, after: Motion) -> Trajectory:
    """The trajectory with these states after each control."""
    after = after | {"ctrl": controls}
    knots = {k: jnp.concatenate([getattr(start, k)[None], after[k][:-1]]) for k in KNOT_FIELDS}
    return Trajectory(knots, controls, {name: after[name][-1] for name in KNOT_FIELDS})


def forward_pass(
    s: Structure,
    start: State,
    knots: Knots,
    policy: AffinePolicy,
    step: LineSearchStep,
    advance: Callable[[State, Array, tuple[Array, Array]], tuple[Array, Motion]],
    limits: Callable[[State], tuple[Array, Array]],
) -> tuple[Motion, Array, Motion]:
    """The rollout of a policy, as the fields of a `Trajectory`.

    `limits(state)` gives the bounds on the control, and `advance(state, ctrl, bounds)` the control
    that is applied and the next knot.
    """

    def knot_step(knot: Motion, planned: AffinePolicy) -> Any:
        state = state_at(start, knot)
        error = knots.deviation(s, state, state_at(start, planned.states))
        correction = jnp.where(step.feedback > 0, step.feedback * (planned.gains @ error), 0.0)
        bounds = limits(state)
        ctrl = clamp(planned.controls + step.length * planned.feedforward + correction, *bounds)
        ctrl, reached = advance(state, ctrl, bounds)
        reached = reached | {"ctrl": ctrl}
        with_gap = knots.integrate(s, state_at(start, reached), -step.gap_fraction * planned.gaps)
        is_open = (step.gap_fraction > 0) & planned.gaps.any()
        for name in ("qpos", "qvel", "act"):
            reached[name] = jnp.where(is_open, getattr(with_gap, name), reached[name])
        return reached, (knot, ctrl)

    first = stepping.motion_of(start, KNOT_FIELDS)
    final, (states, controls) = jax.lax.scan(knot_step, first, policy)
    return states, controls, final


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Physics:
    """The system's own dynamics. `user_dynamics.UserPhysics` has the same methods."""

    saturation_time: Array  # [s]: how far into a knot a servo may stay saturated
    max_speed: Array | None = None  # (nv,), which `rollout_policy` keeps at every step

    def limits(self, sys: System, state: State) -> tuple[Array, Array]:
        return _limits(sys, state, self.saturation_time)

    def limits_and_jacobians(
        self, sys: System, state: State, knots: Knots
    ) -> tuple[Array, Array, Any]:
        """The limits, and their Jacobians in the state if they depend on it."""
        return _limits_and_jacobians(sys, state, knots, self.saturation_time)

    def advance(self, sys: System, state: State, knots: Knots, ctrl: Array) -> Motion:
        return _advance(sys, state, knots, ctrl)

    def rollout(self, sys: System, start: State, knots: Knots, controls: Array) -> Motion:
        ctrls = jnp.repeat(controls, knots.substeps, 0)
        steps = stepping.rollout_kernel(sys, start, ctrls)[0]
        return {name: x[knots.substeps - 1 :: knots.substeps] for name, x in steps.items()}

    def rollout_policy(
        self, sys: System, start: State, knots: Knots, policy: AffinePolicy, step: LineSearchStep
    ) -> Any:
        return _rollout_policy(sys, start, knots, self, policy, step)

    def safe_control(self, sys: System, state: State, ctrl: Array, steps: Array) -> Array:
        """`ctrl`, or one near it that keeps `max_speed` if it is held for this many steps."""
        return _safe_control(sys, state, ctrl, steps, self.max_speed)

    def linearize(
        self,
        sys: System,
        state: State,
        knots: Knots,
        ctrl: Array,
        nominal_next: Motion,
        simplified: Array,
        coarse: bool,
    ) -> tuple[Array, Array]:
        """[A B], and the gap to the `nominal_next` next state.

        A joint that sticks barely responds to its control, so a `simplified` model has no friction.
        A `coarse` one takes the Jacobian of the knot's last step for that of every step.
        """
        names = ("dof_frictionloss", "tendon_frictionloss")
        frictions: dict[str, Any] = {n: jnp.where(simplified, 0.0, getattr(sys, n)) for n in names}
        state = dataclasses.replace(state, ctrl=ctrl)
        sys = dataclasses.replace(sys, **frictions)
        # Whether the control is remembered depends on the cost, so the kernel is not told.
        plain = Knots(knots.substeps, False)
        read = plain.coordinates + ("qacc_warmstart",) * (knots.substeps == 1)
        listed = {name: nominal_next[name] for name in read}
        jacobian, gap = _linearize(sys, state, plain, listed, jnp.asarray(coarse))
        if not knots.remembers_control:
            return jacobian, gap
        return _with_last_control(jacobian), cat(gap, ctrl - nominal_next["ctrl"])


def _advance(sys: System, state: State, knots: Knots, ctrl: Array) -> Motion:
    def substep(motion: Motion, _: None) -> Any:
        return stepping.step_kernel(sys, state_at(state, motion, ctrl=ctrl))[0], None

    return jax.lax.scan(substep, stepping.motion_of(state), length=knots.substeps)[0]


@library_kernel
def _limits(sys: System, state: State, saturation_time: Array) -> tuple[Array, Array]:
    return force_limits.effective_bounds(pinned_model(sys), state, saturation_time)


@library_kernel
def _rollout_policy(
    sys: System,
    start: State,
    knots: Knots,
    physics: Physics,
    policy: AffinePolicy,
    step: LineSearchStep,
) -> tuple[Motion, Array, Motion]:
    model, max_speed = pinned_model(sys), physics.max_speed
    saturation_time = jnp.where(step.may_saturate, UNLIMITED_SATURATION, physics.saturation_time)

    def advance(state: State, ctrl: Array, bounds: tuple[Array, Array]) -> tuple[Array, Motion]:
        if max_speed is None:
            return ctrl, _advance(sys, state, knots, ctrl)
        return speed_filter.filter_physics(
            sys, model, state, ctrl, knots.substeps, max_speed, bounds
        )

    return forward_pass(
        sys.structure,
        start,
        knots,
        policy,
        step,
        advance,
        lambda state: force_limits.effective_bounds(model, state, saturation_time),
    )


@library_kernel
def _safe_control(sys: System, state: State, ctrl: Array, steps: Array, max_speed: Any) -> Array:
    model, bounds = pinned_model(sys), control_bounds(sys)
    return speed_filter.filter_physics(sys, model, state, ctrl, steps, max_speed, bounds)[0]


@library_kernel
def _linearize(
    sys: System, state: State, knots: Knots, nominal_next: Motion, coarse: Array
) -> tuple[Array, Array]:
    if knots.substeps == 1:
        # The next knot holds this step's acceleration, which is exact unless there is a gap.
        solved = state_at(state, {}, qacc_warmstart=nominal_next["qacc_warmstart"])
        reached, columns = stepping.linearize_kernel(sys, solved)
    else:
        reached, columns = chain_rule.linearize_steps(sys, state, knots.substeps, coarse)
    gap = knots.deviation(sys.structure, state_at(state, reached), state_at(state, nominal_next))
    return columns.T, gap


@library_kernel
def _with_last_control(jacobian: Array) -> Array:
    """The control before this one has no effect, and this one is carried to the next knot."""
    of_state, of_control = jnp.split(jacobian, [len(jacobian)], 1)
    nu = of_control.shape[1]
    return cat(jnp.pad(of_state, ((0, nu), (0, nu))), jnp.concatenate([of_control, jnp.eye(nu)]))


@library_kernel
def _limits_and_jacobians(
    sys: System, state: State, knots: Knots, saturation_time: Array
) -> tuple[Array, Array, Any]:
    s, model = sys.structure, pinned_model(sys)

    def bounds(change: Array) -> tuple[Array, Array]:
        return force_limits.effective_bounds(
            model, knots.integrate(s, state, change), saturation_time
        )

    jacobians = (
        jax.jacfwd(bounds)(jnp.zeros(knots.width(s))) if force_limits.can_saturate(s) else None
    )
    return *force_limits.effective_bounds(model, state, saturation_time), jacobians
