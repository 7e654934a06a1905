"""A system, its costs and its constraints, transcribed to a discrete optimal control problem."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.compiler import kernel
from kinegrad.control.constraints.speed_limits import driven_dofs, lagging_dofs
from kinegrad.control.constraints.terms import ConstraintSet
from kinegrad.control.costs import expansion
from kinegrad.control.costs.expansion import CONTROL, TangentBlocks
from kinegrad.control.costs.terms import Cost
from kinegrad.control.solvers.augmented_lagrangian import violation
from kinegrad.control.solvers.ilqr.lq_model import (
    AffinePolicy,
    ControlBounds,
    LinearDynamics,
    LineSearchStep,
    QuadraticCost,
)
from kinegrad.control.solvers.problem import (
    Duals,
    Score,
    Solution,
    Status,
    Trajectory,
)
from kinegrad.control.solvers.solver import Solver
from kinegrad.control.transcription.knots import (
    KNOT_FIELDS,
    Knots,
    Physics,
    deviation_kernel,
    from_start,
    next_states,
    state_at,
)
from kinegrad.control.transcription.user_dynamics import UserPhysics
from kinegrad.dynamics.model.state import Flag, State
from kinegrad.dynamics.queries.statics import hold_and_response
from kinegrad.dynamics.smooth.actuation.actuators import control_bounds
from kinegrad.dynamics.stepping import Motion, motion_of
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import cat

# A large change of control moves the joints this far [m, rad] in this time [s], or spans this
# fraction of its range, whichever is less.
_LARGE_TRAVEL, _TRAVEL_TIME, _RANGE_FRACTION = 1.0, 0.2, 0.5


@kernel
def _running(
    cost: Cost, constraints: ConstraintSet, sys: System, state: State, ctrl: Array
) -> Array:
    """The terms, and then the constraints."""
    terms = jnp.array([term(sys, state, ctrl) for term in cost.terms], float)
    return cat(terms, constraints.along_path(sys, state, ctrl))


@kernel
def _final(cost: Cost, constraints: ConstraintSet, sys: System, state: State) -> Array:
    terms = jnp.array([term(sys, state, state.ctrl) for term in cost.terms], float)
    return cat(terms, constraints.at_end(sys, state, state.ctrl))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class RobotProblem:
    """It implements `ILQRProblem`, and so `ControlProblem`, where its methods are described."""

    sys: System
    start: State
    knots: Knots
    running_cost: Cost
    final_cost: Cost
    constraints: ConstraintSet
    physics: Physics | UserPhysics

    @property
    def equalities(self) -> np.ndarray:
        return self.constraints.equalities

    @property
    def enforced(self) -> np.ndarray:
        if self.physics.max_speed is None:
            return np.zeros_like(self.equalities)
        kept = driven_dofs(self.sys.structure)
        if isinstance(self.physics, Physics):
            kept = kept | lagging_dofs(self.sys.structure)
        return np.pad(kept, (len(self.equalities) - len(kept), 0))  # their rows come last

    @property
    def violation_scale(self) -> float:
        return self.constraints.violation_scale

    @property
    def term_names(self) -> tuple[str, ...]:
        """Those of `Score.terms`. A name that recurs is numbered."""
        names = [term.name for term in self.running_cost.terms]
        names += [f"final {term.name}" for term in self.final_cost.terms]
        seen: Counter[str] = Counter()
        for k, name in enumerate(names):
            seen[name] += 1
            names[k] = name if seen[name] == 1 else f"{name} ({seen[name]})"
        return tuple(names)

    def bounds(self) -> tuple[Array, Array]:
        return control_bounds(self.sys)

    def control_scale(self) -> Array:
        low, high = self.bounds()
        scale = _RANGE_FRACTION * (high - low)
        if isinstance(self.physics, Physics):
            response = hold_and_response(self.sys, self.start, jnp.asarray(_TRAVEL_TIME, float))[1]
            scale = jnp.fmin(scale, _LARGE_TRAVEL / response)
        return jnp.where(jnp.isfinite(scale) & (scale > 0), scale, 1.0)

    def bounds_along(self, trajectory: Trajectory) -> ControlBounds:
        low, high, jacobians = jax.vmap(
            lambda knot: self.physics.limits_and_jacobians(
                self.sys, state_at(self.start, knot), self.knots
            )
        )(trajectory.states)
        low, high = low - trajectory.controls, high - trajectory.controls
        return ControlBounds(jnp.minimum(low, 0.0), jnp.maximum(high, 0.0), jacobians)

    def rollout(self, controls: Array) -> Trajectory:
        after = self.physics.rollout(self.sys, self.start, self.knots, controls)
        return from_start(self.start, controls, after)

    def rollout_policy(self, policy: AffinePolicy, step: LineSearchStep) -> Trajectory:
        return Trajectory(
            *self.physics.rollout_policy(self.sys, self.start, self.knots, policy, step)
        )

    def within_speed_limits(self, solution: Solution, solver: Solver) -> Solution:
        """A finished solution, filtered, with its violation measured from the limits themselves."""
        if (max_speed := self.physics.max_speed) is None:
            return solution
        trajectory, score, status = solution.trajectory, solution.score, solution.status
        if not solver.bounds_forces:  # it has not used `rollout_policy`, which is what filters
            gains, zero = jnp.zeros_like(solution.gains), jnp.zeros(())
            policy = AffinePolicy(*trajectory[:2], gains[..., 0], gains, gains[:, 0])
            trajectory = self.rollout_policy(policy, LineSearchStep(zero, zero, zero, zero == 0))
            score = self.score(trajectory)
        excess = jnp.maximum(jnp.abs(next_states(trajectory)["qvel"]) - max_speed, 0.0)
        values = cat(score.constraints[:, : -self.sys.nv], jnp.pad(excess, ((1, 0), (0, 0))))
        is_met = violation(values, self.equalities) <= solver.constraint_tolerance
        status = jnp.where(is_met & (status == Status.INFEASIBLE), Status.STALLED.value, status)
        score = score._replace(constraints=values)
        return solution._replace(trajectory=trajectory, score=score, status=status)

    def score(self, trajectory: Trajectory) -> Score:
        def running(knot: Motion, ctrl: Array) -> Any:
            state = state_at(self.start, knot)
            return _running(self.running_cost, self.constraints, self.sys, state, ctrl)

        last = state_at(self.start, trajectory.final)
        along = jax.vmap(running)(trajectory.states, trajectory.controls)
        at_end = _final(self.final_cost, self.constraints, self.sys, last)
        k, final_k = len(self.running_cost.terms), len(self.final_cost.terms)
        terms = cat(along[:, :k].sum(0), at_end[:final_k])
        values = jnp.concatenate([along[:, k:], at_end[None, final_k:]])
        return Score(
            jnp.where(last.flags & Flag.DIVERGED.value, jnp.nan, terms),
            jnp.where(self.constraints.applies(len(trajectory.controls)), values, 0.0),
        )

    def evaluate(self, controls: ArrayLike) -> tuple[Array, Array]:
        controls = jnp.asarray(checks.as_floats("controls", controls))
        if controls.ndim != 2 or controls.shape[1] != self.sys.nu:
            raise ArgumentError(
                f"problem.evaluate takes controls of the shape (horizon, {self.sys.nu}), not "
                f"{controls.shape}. For a batch, use jax.vmap."
            )
        score = self.score(self.rollout(controls))
        return score.cost, score.constraints

    def linearize(
        self, trajectory: Trajectory, simplified: Array, coarse: bool = False
    ) -> LinearDynamics:
        def at_knot(knot: Motion, ctrl: Array, listed: Motion) -> Any:
            state = state_at(self.start, knot)
            return self.physics.linearize(
                self.sys, state, self.knots, ctrl, listed, simplified, coarse
            )

        jacobian, gaps = jax.vmap(at_knot)(*trajectory[:2], next_states(trajectory))
        first = state_at(self.start, {name: x[0] for name, x in trajectory.states.items()})
        initial_gap = deviation_kernel(self.sys.structure, self.knots, self.start, first)
        return LinearDynamics(jacobian, gaps, initial_gap)

    def quadratize(
        self, trajectory: Trajectory, duals: Duals
    ) -> tuple[QuadraticCost, QuadraticCost]:
        shifts = duals.multipliers / duals.penalty
        applies = self.constraints.applies(len(trajectory.controls))

        def expanded(
            final: bool, knot: Motion, ctrl: Array, shift: Array, used: Any
        ) -> QuadraticCost:
            cost = self.final_cost if final else self.running_cost
            if len(shift):
                cost += self.constraints.penalty(shift, duals.penalty, used, final)
            of_state = self.knots.coordinates
            names = TangentBlocks(of_state if final else (*of_state, CONTROL))
            return QuadraticCost(
                *expansion.expand(cost, self.sys, state_at(self.start, knot), ctrl, names)
            )

        knots, controls, last = trajectory
        along_path = jax.vmap(functools.partial(expanded, False))
        return (
            along_path(knots, controls, shifts[:-1], applies[:-1]),
            expanded(True, last, last["ctrl"], shifts[-1], applies[-1]),
        )

    def perturb(
        self, trajectory: Trajectory, limits: Array, changes: Array
    ) -> tuple[Trajectory, Score, Array]:
        """Move each knot by its row of `changes` (T + 1, n + m), and step from each on its own.

        The first knot is the start. Where `limits` (T, m) is -1 or 1, the control lies on its lower
        or upper limit. Returns the controls and the states that they lead to, the score of the
        moved knots, and the gaps (T, n) to the unmoved ones. It is twice differentiable.
        """
        s, n = self.sys.structure, self.knots.width(self.sys.structure)

        def perturbed(knot: Motion, change: Array) -> Motion:
            return motion_of(
                _integrate(self.sys, self.knots, state_at(self.start, knot), change), KNOT_FIELDS
            )

        def step(knot: Motion, ctrl: Array, limit: Array, listed: Motion) -> Any:
            state = state_at(self.start, knot)
            low, high = self.physics.limits(self.sys, state)
            ctrl = jnp.where(limit < 0, low, jnp.where(limit > 0, high, ctrl))
            reached = self.physics.advance(self.sys, state, self.knots, ctrl) | {"ctrl": ctrl}
            return reached, deviation_kernel(
                s, self.knots, state_at(state, reached), state_at(state, listed)
            )

        listed = next_states(trajectory)
        after = jax.vmap(perturbed)(listed, changes[1:, :n])
        # This adds zero, but lets every knot's time move with the start's.
        after["time"] += self.start.time - jax.lax.stop_gradient(self.start.time)
        controls = trajectory.controls + changes[:-1, n : n + s.nu]
        knots, _, final = from_start(self.start, after["ctrl"], after)
        reached, gaps = jax.vmap(step)(knots, controls, limits, listed)
        score = self.score(Trajectory(knots, reached["ctrl"], final))
        return from_start(self.start, reached["ctrl"], reached), score, gaps


@kernel
def _integrate(sys: System, knots: Knots, state: State, change: Array) -> State:
    return knots.integrate(sys.structure, state, change)
