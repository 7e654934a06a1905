"""Terms on the state and the control."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import (
    Joints,
    Weight,
    broadcast,
    dofs_of,
    finite,
    joint_names,
    non_negative,
)
from kinegrad.control.costs.references import ReferenceTrajectory, Target, target_at
from kinegrad.control.costs.terms import Cost, LeastSquaresTerm, least_squares
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.arrays import cat, rows

_STATE_BLOCKS = ("position", "velocity", "activation")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _StateTerm(LeastSquaresTerm):
    """A term on the state's tangent vector, with a factor on the weight of each block."""

    factors: tuple[Array, Array, Array]

    @property
    def weights(self) -> dict[str, Array]:
        blocks = zip(_STATE_BLOCKS, self.factors, strict=True)
        return {"weight": self.weight} | {f"{name}_weight": factor for name, factor in blocks}

    def weight_shapes(self, sys: System, state: State) -> tuple[tuple[int, ...], ...]:
        return (2 * sys.nv + sys.na,), (sys.nv,), (sys.nv,), (sys.na,)

    def residual_and_weight(self, sys: System, state: State, ctrl: Array) -> tuple[Array, Array]:
        error, weight = super().residual_and_weight(sys, state, ctrl)
        factors = map(broadcast, _STATE_BLOCKS, self.factors, [(sys.nv,), (sys.nv,), (sys.na,)])
        return error, weight * cat(*factors)


def state_error(sys: System, state: State, ctrl: Array, goal: State) -> Array:
    return manifold.difference(sys.structure, state, checked(sys.structure, goal, "goal"))


def _state_term(name: str, weight: Any, fn: Any, params: Any, *factors: Any) -> Cost:
    position, velocity, activation = map(non_negative, _STATE_BLOCKS, factors)
    term = least_squares(name, weight, fn, params)
    factors = position, velocity, activation
    return _StateTerm(name, term.weight, term.fn, params, factors, labels=("target",))


def state(
    goal: State,
    weight: Weight = 1.0,
    *,
    position: Weight = 1.0,
    velocity: Weight = 1.0,
    activation: Weight = 1.0,
) -> Cost:
    """The distance from `goal`, in the tangent coordinates of `kinegrad.linearize`.

    weight: a scalar or (2 nv + na,). It is multiplied by `position` and `velocity`, each a scalar
    or (nv,), and by `activation`, a scalar or (na,). Hinge angles are not wrapped.
    """
    checks.check_type("goal", goal, State, "sys.state(...)")
    return _state_term("state", weight, state_error, goal, position, velocity, activation)


def _tracking_error(
    sys: System, state: State, ctrl: Array, trajectory: ReferenceTrajectory
) -> Array:
    s = sys.structure

    def interpolate(first: Any, second: Any, fraction: Array) -> State:
        before, after = (
            checked(s, dataclasses.replace(state, **x), "states") for x in (first, second)
        )
        return manifold.move(s, before, fraction * manifold.difference(s, after, before))

    return manifold.difference(s, state, trajectory.interpolated(state.time, interpolate))


def track(
    states: State,
    weight: Weight = 1.0,
    *,
    position: Weight = 1.0,
    velocity: Weight = 1.0,
    activation: Weight = 1.0,
    period: ArrayLike | None = None,
) -> Cost:
    """The distance from a trajectory, such as a rollout or a plan's states, at the same time.

    The weights are those of `state`, and `period` is that of `reference`.
    """
    checks.check_type("states", states, State, "kinegrad.rollout(...) or plan.states")
    if np.ndim(states.time) != 1:
        raise ArgumentError("states must be one trajectory. For a single state, use costs.state.")
    fields = {name: finite(name, getattr(states, name)) for name in ("qpos", "qvel", "act")}
    trajectory = references.from_samples(states.time, fields, period)
    return _state_term("track", weight, _tracking_error, trajectory, position, velocity, activation)


def _joint_ids(s: Structure, joints: tuple[str | int, ...] | None) -> list[int]:
    """By default, all joints but those of a floating base."""
    if joints is None:
        return [int(joint) for joint in np.flatnonzero(~floating_joints(s))]
    return [s.index("joint", name) for name in joints]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _PostureError:
    joints: tuple[str | int, ...] | None
    from_state: bool  # whether the target came from a state, and so is a whole qpos

    def __call__(self, sys: System, state: State, ctrl: Array, target: Any) -> Array:
        s = sys.structure
        joints = _joint_ids(s, self.joints)

        def as_qpos(sample: Array) -> Array:
            is_whole = self.from_state and sample.shape == (s.nq,)
            return sample if is_whole else _whole_qpos(s, state.qpos, joints, sample)

        def interpolate(first: Array, second: Array, fraction: Array) -> Array:
            before, after = as_qpos(first), as_qpos(second)
            tangent = manifold.position_difference(s, after, before)
            return manifold.move_position(s, before, fraction * tangent)

        pose = as_qpos(target_at(target, state.time, interpolate))
        return rows(manifold.position_difference(s, state.qpos, pose), dofs_of(s, joints))


def _whole_qpos(s: Structure, qpos: Array, joints: list[int], target: Array) -> Array:
    """`target` as a whole `qpos`. If it covers only these joints, `qpos` supplies the rest."""
    ends = [*s.jnt_qposadr[1:], s.nq]
    indices = [k for joint in joints for k in range(s.jnt_qposadr[joint], ends[joint])]
    if target.shape == (s.nq,):
        if len(indices) == s.nq and indices != sorted(indices):
            raise ArgumentError(
                "The target of posture could be in the order of joints, or of the model. List the "
                "joints in the model's order, or give a state."
            )
        return jnp.asarray(target)
    if target.shape not in ((len(indices),), ()):
        raise ArgumentError(
            f"The target of posture has shape {target.shape}, but needs ({s.nq},) for a whole "
            f"qpos, or ({len(indices)},) for these joints."
        )
    return jnp.asarray(qpos).at[np.array(indices, int)].set(target)


def posture(target: State | Target, weight: Weight = 1.0, *, joints: Joints = None) -> Cost:
    """Joint positions [rad, m] less `target`: a state, a `qpos`, or these joints' part of one.

    joints: names or numbers. By default, all but those of a floating base.
    weight: a scalar, or one for each degree of freedom of those joints.
    """
    pose = references.as_target("target", target.qpos if isinstance(target, State) else target)
    error = _PostureError(joint_names(joints), from_state=isinstance(target, State))
    return least_squares("posture", weight, error, pose, "target")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _JointVelocityError:
    joints: tuple[str | int, ...] | None

    def __call__(self, sys: System, state: State, ctrl: Array, target: Any) -> Array:
        dofs = dofs_of(sys.structure, _joint_ids(sys.structure, self.joints))
        desired = broadcast(
            "the target of joint_velocity", target_at(target, state.time), (len(dofs),)
        )
        return rows(state.qvel, dofs) - desired


def joint_velocity(weight: Weight = 1.0, *, target: Target = 0.0, joints: Joints = None) -> Cost:
    """Joint speeds [rad/s, m/s] less `target`. `joints` and `weight` are those of `posture`.

    target: a scalar, or one for each degree of freedom of those joints.
    """
    error = _JointVelocityError(joint_names(joints))
    speeds = references.as_target("target", target)
    return least_squares("joint_velocity", weight, error, speeds, "target")


def _control_error(sys: System, state: State, ctrl: Array, reference: Any) -> Array:
    return ctrl - broadcast("the reference of effort", target_at(reference, state.time), (sys.nu,))


def effort(weight: Weight = 1.0, *, reference: Target = 0.0) -> Cost:
    """The control less `reference`, in the actuators' units. Each argument is a scalar or (nu,).

    A position servo's control is a setpoint, so give servos a `reference`, such as the home pose.
    """
    return least_squares(
        "effort", weight, _control_error, references.as_target("reference", reference), "reference"
    )


def _control_change(sys: System, state: State, ctrl: Array, _: None) -> Array:
    return ctrl - state.ctrl


def control_rate(weight: Weight = 1.0) -> Cost:
    """The change of the control from one knot to the next, starting from `state.ctrl`.

    weight: a scalar or (nu,). The change is not divided by the time between knots.
    """
    return least_squares("control_rate", weight, _control_change, None)
