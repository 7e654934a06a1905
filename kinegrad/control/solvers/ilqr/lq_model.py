"""The linear-quadratic model that iLQR builds about a trajectory, and the policy that solves it.

There are T knots, n tangent coordinates of the state, and m controls. A gap, or defect, is the
state that a control leads to, less the next state that the trajectory lists.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from kinegrad.control.solvers.problem import ControlProblem, Duals, Trajectory


class LinearDynamics(NamedTuple):
    jacobian: Array  # (T, n, n + m): [f_x f_u]
    gaps: Array  # (T, n)
    initial_gap: Array  # (n,): the start, less the first state listed


class QuadraticCost(NamedTuple):
    """A cost's gradient and Hessian in the state's coordinates, followed by the control's."""

    gradient: Array
    hessian: Array


class ControlBounds(NamedTuple):
    """Bounds on the change of each control, (T, m) each. They always admit zero."""

    low: Array
    high: Array
    jacobians: tuple[Array, Array] | None  # (T, m, n) each, if the bounds move with the state


class AffinePolicy(NamedTuple):
    """control = controls + length * feedforward + gains @ (state - states), within the limits."""

    states: Any
    controls: Array
    feedforward: Array  # (T, m)
    gains: Array  # (T, m, n)
    gaps: Array  # (T, n)


class LineSearchStep(NamedTuple):
    """How one rollout of the forward pass follows a policy."""

    length: Any  # the factor of the feed-forward term
    feedback: Any  # the factor of the feedback term
    gap_fraction: Any  # how much of each gap stays open
    may_saturate: Any  # whether to obey only the true limits, where `bounds_along` is tighter


class ILQRProblem(ControlProblem, Protocol):
    """What iLQR needs of a problem, beyond what every solver does."""

    @property
    def enforced(self) -> np.ndarray:
        """(p,): the constraints that are only a margin to a limit that `rollout_policy` keeps."""

    def bounds_along(self, trajectory: Trajectory) -> ControlBounds:
        """The limits on the controls at each knot, measured from the trajectory's own."""

    def linearize(
        self, trajectory: Trajectory, simplified: Array, coarse: bool = False
    ) -> LinearDynamics:
        """The dynamics at each knot, to first order.

        If `simplified`, they may leave out dry friction. If `coarse`, they may take the Jacobian to
        be constant within a knot.
        """

    def quadratize(
        self, trajectory: Trajectory, duals: Duals
    ) -> tuple[QuadraticCost, QuadraticCost]:
        """The augmented Lagrangian at each knot, and at the end, to second order."""

    def rollout_policy(self, policy: AffinePolicy, step: LineSearchStep) -> Trajectory:
        """The trajectory from the start under this policy."""
