"""A legged robot as the walking task sees it: its stance, its gait, and how actions drive it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.legged.gaits import Gait, natural_gait
from kinegrad.dynamics.legged.stances import Pose, qpos_of, standing_legs
from kinegrad.dynamics.model.enums import BiasType, DynType, GainType, JointType, TrnType
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import frames
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics import rotations

CONTROL_PERIOD = 0.02  # [s], between actions
# A motor's torque is the action plus a PD controller about the pose, in units of its strength.
_MOTOR_SCALE = 0.5
_KP = 0.6  # per radian from the pose
_KD = 0.012  # per rad/s
# A PD controller whose torque is held for a period diverges if it is too stiff. This limit is in
# units of a joint's inertia over the squared period, and leaves room for coupled joints.
_MAX_STIFFNESS = 0.4
_SERVO_SCALE = 0.5  # [rad] from the pose to a servo's setpoint, at an action of 1
_UPPER_BODY_SHARE = 0.2  # of an action's effect, on a joint that is in no leg
# The lowest and the highest command: forward [m/s], left [m/s] and turning [rad/s].
_COMMANDS = np.array([[-0.5, -0.3, -0.8], [1.0, 0.3, 0.8]])
_FULL_SIZE = 0.2  # [m]: a shorter leg gets the speeds of the same Froude number
_BIPED_SHARE = 0.6  # of those commands


@dataclass(frozen=True, eq=False)
class Walker:
    qpos: np.ndarray  # (nq,): standing on the ground
    height: float  # [m] of the base over the ground
    base: int  # the free joint
    axes: np.ndarray  # (3, 3): forward, left and up as columns, in the base's axes
    joints: np.ndarray  # the robot's hinges and slides
    foot_heights: Callable[[System, State], Array]  # (n,), in the world
    gait: Gait
    commands: np.ndarray  # (2, 3): the lowest and the highest
    strength: np.ndarray  # (nu,): in units of a motor's control. Its range limits that further.
    in_leg: np.ndarray  # (nu,): whether an actuator drives a leg


def found_walker(sys: System, pose: Pose, feet: Sequence[str] | None, gait: str | None) -> Walker:
    """A robot on two or four legs, measured as `costs.walking` does."""
    legs = standing_legs(sys, pose, feet)
    base, joints = _joints(sys, legs.base)

    def foot_heights(sys: System, state: State) -> Array:
        trajectory = jax.tree.map(lambda x: x[None], state)
        positions, orientations = (x[0] for x in frames.body_poses(sys, trajectory))
        soles = zip(legs.feet, legs.points, strict=True)
        return jnp.stack(
            [positions[k, 2] + rotations.to_matrix(orientations[k])[2] @ x for k, x in soles]
        )

    share = _BIPED_SHARE if len(legs.feet) == 2 else 1.0
    speed = min(np.sqrt(legs.length / _FULL_SIZE), 1.0)
    dofs = sys.structure.jnt_dofadr[_driven_joints(sys)]
    inertia = 1 / np.asarray(sys.dof_invweight0) + CONTROL_PERIOD * np.asarray(sys.dof_damping)
    stable = (
        _MAX_STIFFNESS * inertia[dofs] / (_KP * CONTROL_PERIOD**2 * np.abs(_torque_per_ctrl(sys)))
    )
    return Walker(
        qpos=legs.qpos,
        height=legs.height,
        base=base,
        axes=legs.axes,
        joints=joints,
        foot_heights=foot_heights,
        gait=natural_gait(legs, gait),
        commands=share * _COMMANDS * [speed, speed, 1],
        strength=stable,
        in_leg=np.isin(dofs, np.concatenate(legs.dofs)),
    )


def described_walker(sys: System, pose: Pose, feet: Sequence[str], phases: Any) -> Walker:
    """A robot on any number of legs, whose base faces along x. It stands on the plane z = 0."""
    s, qpos = sys.structure, qpos_of(sys, "home" if pose is None else pose)
    base, joints = _joints(sys, s.body_rootid[s.jnt_bodyid[_driven_joints(sys)[0]]])
    phases = checks.as_array("phases", phases)
    checks.check_shape("phases", phases, (len(feet),), "this many feet")

    def foot_heights(sys: System, state: State) -> Array:
        return jnp.stack([frames.of_frame(sys, state, foot, "position")[2] for foot in feet])

    return Walker(
        qpos=qpos,
        height=qpos[s.jnt_qposadr[base] + 2],
        base=base,
        axes=np.eye(3),
        joints=joints,
        foot_heights=foot_heights,
        gait=Gait(phases, frequency=2.0, duty=0.5, lift=0.06),
        commands=_COMMANDS,
        strength=np.full(sys.nu, np.inf),
        in_leg=np.ones(sys.nu, bool),
    )


def action_to_ctrl(sys: System, walker: Walker) -> Callable[[System, State, Array], Array]:
    """An action moves a servo's setpoint from the pose, or adds to a motor's PD controller."""
    s, joints = sys.structure, _driven_joints(sys)
    coordinates, dofs = s.jnt_qposadr[joints], s.jnt_dofadr[joints]
    gear, gain = np.asarray(sys.actuator_gear)[:, 0], np.asarray(sys.actuator_gainprm)[:, 0]
    offset, slope = np.asarray(sys.actuator_biasprm)[:, :2].T
    is_servo, pose = _is_servo(sys), walker.qpos[coordinates]
    limit = np.where(s.actuator_ctrllimited, np.asarray(sys.actuator_ctrlrange)[:, 1], np.inf)
    strength = np.where(is_servo, 0.0, np.minimum(limit, walker.strength))
    if np.isinf(strength).any():
        raise ArgumentError("With phases, each motor needs a ctrlrange. Add one, or drop phases.")
    ctrl_per_radian = -slope * gear / gain
    center = is_servo * (ctrl_per_radian * pose - offset / gain)
    scale = np.where(is_servo, _SERVO_SCALE * np.abs(ctrl_per_radian), _MOTOR_SCALE * strength)
    scale *= np.where(walker.in_leg, 1.0, _UPPER_BODY_SHARE)
    stiffness = strength * np.sign(gear * gain)

    def ctrl(sys: System, state: State, action: Array) -> Array:
        pd = _KP * (pose - state.qpos[coordinates]) - _KD * state.qvel[dofs]
        return jnp.asarray(center + scale * action + stiffness * pd)

    return ctrl


def _joints(sys: System, body: int) -> tuple[int, np.ndarray]:
    """The free joint of this body, and the hinges and slides that it carries."""
    s = sys.structure
    free = np.flatnonzero((s.jnt_bodyid == body) & (s.jnt_type == JointType.FREE))
    if not len(free):
        raise ArgumentError(
            "walking needs one free joint for the robot's base. For another robot, write an "
            "envs.Env."
        )
    scalar = s.topology.scalar
    return int(free[0]), scalar[s.body_rootid[s.jnt_bodyid[scalar]] == body]


def _torque_per_ctrl(sys: System) -> np.ndarray:
    return np.asarray(sys.actuator_gear[:, 0] * sys.actuator_gainprm[:, 0])


def _is_servo(sys: System) -> np.ndarray:
    is_affine = sys.structure.actuator_biastype == BiasType.AFFINE
    return np.asarray(is_affine & (np.asarray(sys.actuator_biasprm)[:, 1] < 0))


def _driven_joints(sys: System) -> np.ndarray:
    """(nu,), after a check that each actuator is a motor or a position servo on one of them."""
    s = sys.structure
    if not sys.nu:
        raise ArgumentError("This model has no actuators to walk with. Add some to its file.")
    joints = np.asarray(sys.actuator_trnid[:, 0])
    known = (s.actuator_trntype == TrnType.JOINT) & np.isin(joints, s.topology.scalar)
    known &= (s.actuator_gaintype == GainType.FIXED) & (_torque_per_ctrl(sys) != 0)
    known &= (s.actuator_biastype == BiasType.NONE) | _is_servo(sys)
    known &= s.actuator_dyntype != DynType.INTEGRATOR
    for k in np.flatnonzero(~known).tolist():
        raise ArgumentError(
            "walking needs torque motors or position servos on joints, unlike the actuator "
            f"{s.names['actuator'][k] or k!r}. For this robot, write an envs.Env."
        )
    return joints
