"""Bending a standing robot's knees, by inverse kinematics with damped least squares."""

from __future__ import annotations

import contextlib

import numpy as np

from kinegrad.dynamics.legged.legs import Legs, NotStandingError, legs_in_pose, raised
from kinegrad.dynamics.legged.posed_system import PosedSystem
from kinegrad.dynamics.model.enums import JointType
from kinegrad.dynamics.model.parameters import Parameters

_STRAIGHT = 0.995  # an extension
_ITERATIONS = 60
_DAMPING = 1e-4
_MAX_STEP = 0.1  # [rad]
_NUDGE = 0.2  # [rad] towards the middle of a range, so that a straight knee bends the right way


def crouched(sys: Parameters, legs: Legs, drop: float) -> Legs:
    """The robot with its base lower by `drop` [m], and its feet as they are.

    The legs' hinges stay within their ranges.
    """
    s, start = sys.structure, PosedSystem(sys, legs.qpos)
    dofs = np.concatenate(legs.dofs)
    dofs = dofs[s.jnt_type[s.dof_jntid[dofs]] == JointType.HINGE]
    joints = s.dof_jntid[dofs]
    adr, limited = s.jnt_qposadr[joints], s.jnt_limited[joints].astype(bool)
    ranges = start.field("jnt_range")[joints]
    low, high = np.where(limited[:, None], ranges, [-np.inf, np.inf]).T
    qpos = raised(start, legs.base, -drop)
    is_pitch = np.abs(legs.dof_axes[dofs, 1]) > 0.9
    qpos[adr] += is_pitch * np.clip(ranges.mean(1) - qpos[adr], -_NUDGE, _NUDGE)
    for leg in legs.dofs if legs.extension > _STRAIGHT else ():
        pitch = np.flatnonzero(is_pitch & np.isin(dofs, leg))[:2]
        if len(pitch) == 2 and abs(qpos - legs.qpos)[adr[pitch[1]]] < _NUDGE / 2:
            # The knee bends either way. A biped's then points forward, and a quadruped's back.
            bend = _NUDGE * np.array([1, -2]) * (1 if len(legs.feet) == 4 else -1)
            qpos[adr[pitch]] = legs.qpos[adr[pitch]] + bend * legs.dof_axes[dofs[pitch], 1]
    has_sole = legs.sole_size.max(1) > 0.05 * legs.length
    for _ in range(_ITERATIONS):
        posed, jacobians, errors = PosedSystem(sys, qpos), [], []
        for foot, point, flat in zip(legs.feet, legs.points, has_sole, strict=True):
            here, there = (x.pos[foot] + x.rot[foot] @ point for x in (posed, start))
            turn = np.cross(posed.rot[foot].T, start.rot[foot].T).sum(0) / 2
            scale = np.repeat([flat, 1 / legs.length], 3)
            jacobians.append(scale[:, None] * posed.jacobian(foot, here)[:, dofs])
            errors.append(scale * np.append(turn, there - here))
        jacobian = np.vstack(jacobians)
        hessian = jacobian.T @ jacobian + _DAMPING * np.eye(len(dofs))
        step = np.linalg.solve(hessian, np.concatenate(errors) @ jacobian)
        largest = np.abs(step).max(initial=0)
        qpos[adr] = np.clip(qpos[adr] + step / max(1, largest / _MAX_STEP), low, high)
        if largest < 1e-6:
            break
    with contextlib.suppress(NotStandingError):
        return legs_in_pose(PosedSystem(sys, qpos), legs.base, legs.feet)
    return legs
