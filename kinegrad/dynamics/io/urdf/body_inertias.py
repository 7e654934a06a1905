"""Give each group of links that are fixed together one inertia, on its topmost body."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.io.urdf import inertia, poses
from kinegrad.dynamics.io.urdf.inertia import LinkInertia
from kinegrad.dynamics.io.urdf.mujoco_element import CompilerSettings
from kinegrad.dynamics.io.urdf.tree import WORLD, KinematicTree, quoted_list
from kinegrad.errors import ModelError

# MuJoCo refuses a moving body whose mass or moments are below 1e-15, even between two joints.
_MIN_INERTIA = 2e-15
_MIN_PIVOT = 1e-13  # relative to the mass matrix's diagonal entry, or to 1 if that is smaller


def add_inertias(
    bodies: dict[str, Any], tree: KinematicTree, settings: CompilerSettings
) -> list[str]:
    """Set each body's inertia, and return warnings about those that were corrected.

    A link that cannot move is corrected without a warning.
    """
    weld_roots, corrected, impossible = tree.weld_roots(), [], {}
    for name, composite in _composite_inertias(tree).items():
        mass, (moments, axes) = composite.mass, inertia.principal_axes(composite.tensor)
        if weld_roots[name] != WORLD:
            mass = max(mass, settings.boundmass, _MIN_INERTIA)
            if settings.boundinertia:
                moments = np.maximum(moments, settings.boundinertia)
            if settings.balanceinertia and inertia.needs_correction(mass, moments):
                moments = np.full(3, np.abs(moments).mean())
            if inertia.is_impossible(mass, moments):
                impossible[name] = np.sort(moments)
            elif inertia.needs_correction(mass, moments):
                corrected.append(name)
        body, moments = bodies[name], inertia.corrected(moments)
        body.mass, body.ipos, body.iquat = mass, composite.center, poses.quaternion(axes)
        body.inertia = moments + (
            _MIN_INERTIA if weld_roots[name] != WORLD and moments.min() < _MIN_INERTIA else 0
        )
    if impossible:
        (name, (a, b, c)), *others = impossible.items()
        also = f", like {quoted_list(other for other, _ in others)}" if others else ""
        raise ModelError(
            f"The link '{name}', with the links fixed to it, has an impossible inertia{also}: "
            f"of its principal moments, {c:.3g} exceeds {a:.3g} + {b:.3g}. Correct the <inertia>, "
            'or add <mujoco><compiler balanceinertia="true"/></mujoco> to the <robot>.'
        )
    warning = (
        f"The inertia of {quoted_list(corrected)} is impossible by a negligible amount, "
        "now corrected."
    )
    return [warning] if corrected else []


def _composite_inertias(tree: KinematicTree) -> dict[str, LinkInertia]:
    """The inertia of each welded group, by the name of its topmost link and in that frame."""
    parts: dict[str, list[LinkInertia]] = {}
    carriers: dict[str, tuple[str, np.ndarray]] = {}
    for joint in tree.joints:
        top, top_from_link = joint.child, np.eye(4)
        if joint.kind == "fixed" and joint.parent != WORLD:
            top, top_from_parent = carriers[joint.parent]
            top_from_link = top_from_parent @ joint.parent_from_child
        carriers[joint.child] = top, top_from_link
        parts.setdefault(top, []).append(tree.links[joint.child].inertia.in_frame(top_from_link))
    return {top: inertia.composite(inertias) for top, inertias in parts.items()}


def check_every_joint_moves_mass(m: Any) -> None:
    """Raise if the mass matrix of the MjModel is singular, at a pose clear of gimbal lock."""
    d, matrix = mujoco.MjData(m), np.zeros((m.nv, m.nv))
    mujoco.mj_integratePos(m, d.qpos, np.random.default_rng(0).uniform(0.3, 0.9, m.nv), 1.0)
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_makeM):
        stage(m, d)
    for column, unit in zip(matrix, np.eye(m.nv), strict=True):
        mujoco.mj_mulM(m, d, column, unit)
    min_pivots, massless = _MIN_PIVOT * np.maximum(np.diag(matrix), 1.0), []
    # Gaussian elimination from the leaves. Each pivot is a joint's articulated-body inertia.
    for k in reversed(range(m.nv)):
        if matrix[k, k] < min_pivots[k]:
            massless.append(int(m.dof_jntid[k]))
        else:
            matrix[:k, :k] -= np.outer(matrix[:k, k], matrix[k, :k] / matrix[k, k])
    if massless:
        first, *others = (m.joint(k) for k in sorted(set(massless)))
        also = f", like {quoted_list(joint.name for joint in others)}" if others else ""
        raise ModelError(
            f"The joint '{first.name}' moves no inertia{also}. Give the link "
            f"'{m.body(first.bodyid[0]).name}' an <inertial>, make the joint fixed, give "
            "its motor an inertia with armature=, or add "
            '<mujoco><compiler boundmass="0.001" boundinertia="1e-6"/></mujoco> to the <robot>.'
        )
