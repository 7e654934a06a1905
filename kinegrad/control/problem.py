"""What a trajectory optimiser sees of a problem. Nothing here knows about robots.

A problem has T knots, n tangent coordinates of the state and m controls.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from jax import Array


class Status(IntEnum):
    """Why a solver stopped. Whatever the reason, its controls are finite and within limits."""

    CONVERGED = 0
    MAX_ITERATIONS = 1
    INFEASIBLE = 2  # the constraints cannot be met
    NON_FINITE = 3  # the start, the motion, the cost or a derivative is a NaN or an infinity
    STALLED = 4  # no step lowers the cost although its slope says one should, as at a kink


class Trajectory(NamedTuple):
    states: Any  # a pytree with the leading axis T: the state before each control
    controls: Array  # (T, m)
    final: Any  # the state after the last control


class Policy(NamedTuple):
    """control = controls + step * feedforward + feedback * gains @ (state - states), clipped."""

    states: Any
    controls: Array
    feedforward: Array  # (T, m)
    gains: Array  # (T, m, n)


class Guess(NamedTuple):
    """Where a solver starts."""

    trajectory: Trajectory  # its states need not follow from its controls
    gains: Array  # feedback about those states
    fallback: Array  # (T, m): controls to try if the guess diverges
    prefer_cheaper: Array  # whether to take the fallback also if it merely costs less
    expand_here: Array  # whether to linearise about these states first, and not about a rollout


class Linear(NamedTuple):
    jacobian: Array  # (T, n + m, n): the transpose of [A B]
    gap: Array  # (T, n): the state that each control leads to, less the next state listed


class Quadratic(NamedTuple):
    """A cost's gradient and Hessian in the state's coordinates, followed by the control's."""

    gradient: Array
    hessian: Array


class Room(NamedTuple):
    """How far each control may fall and rise, (T, m) each."""

    low: Array
    high: Array
    slopes: tuple[Array, Array] | None  # (T, m, n) each, if the limits move with the state


class Problem(Protocol):
    def room(self, trajectory: Trajectory) -> Room:
        """The limits on the controls along a trajectory, measured from its own."""

    def follow(self, policy: Policy, step: Array, feedback: Array, first: bool) -> Trajectory:
        """The trajectory from the start under this policy.

        A `first` one keeps only to the true limits, where `room` may be tighter.
        """

    def cost(self, trajectory: Trajectory) -> Array:
        """The total cost, which is not finite if the trajectory has diverged."""

    def linearize(self, trajectory: Trajectory, rough: Array) -> Linear:
        """The dynamics at each knot, to first order. If `rough`, they may be simplified."""

    def expand(self, trajectory: Trajectory) -> tuple[Quadratic, Quadratic]:
        """The cost at each knot, and the final cost, to second order."""


class Solution(NamedTuple):
    trajectory: Trajectory
    gains: Array
    cost: Array
    status: Array
    iterations: Array
