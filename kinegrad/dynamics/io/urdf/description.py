"""The links and joints that a URDF declares."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from kinegrad.dynamics.io.urdf import poses
from kinegrad.dynamics.io.urdf.document import (
    child,
    non_negative_number,
    number,
    numbers,
    required_text,
)
from kinegrad.dynamics.io.urdf.inertia import LinkInertia
from kinegrad.errors import ModelError

SCALAR_JOINTS = ("revolute", "continuous", "prismatic")
_JOINT_TYPES = (*SCALAR_JOINTS, "fixed", "floating", "planar", "spherical")
_NO_LIMIT = 1e10  # stands for the infinite end of a one-sided range


@dataclass(frozen=True)
class UrdfLink:
    name: str
    inertia: LinkInertia = field(default_factory=LinkInertia)
    collisions: tuple[Element, ...] = ()


class Mimic(NamedTuple):
    """position = multiplier * the leader's position + offset."""

    leader: str
    multiplier: float
    offset: float


@dataclass(frozen=True)
class UrdfJoint:
    name: str
    kind: str
    parent: str
    child: str
    parent_from_child: np.ndarray = field(default_factory=lambda: np.eye(4))  # at position 0
    axis: np.ndarray = field(default_factory=lambda: np.eye(3)[0])  # unit, in the child's frame
    limits: tuple[float, float] | None = None
    effort: float | None = None
    velocity: float | None = None
    damping: float = 0.0
    friction: float = 0.0
    mimic: Mimic | None = None


def read_link(element: Element) -> UrdfLink:
    name = required_text(element, "name", "robot")
    owner, collisions = f"link '{name}'", tuple(element.findall("collision"))
    inertial = element.find("inertial")
    if inertial is None or not len(inertial):
        return UrdfLink(name, collisions=collisions)
    mass = non_negative_number(child(inertial, "mass", owner), "value", owner, None)
    tensor = child(inertial, "inertia", owner) if mass else inertial.find("inertia")
    xx, yy, zz = (number(tensor, f"i{a}{a}", owner, None if mass else 0.0) for a in "xyz")
    xy, xz, yz = (number(tensor, f"i{ab}", owner, 0.0) for ab in ("xy", "xz", "yz"))
    inertia = LinkInertia(mass, tensor=np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]))
    return UrdfLink(name, inertia.in_frame(poses.origin(inertial, owner)), collisions)


def read_joint(element: Element) -> UrdfJoint:
    name = required_text(element, "name", "robot")
    owner = f"joint '{name}'"
    if (kind := required_text(element, "type", owner)) not in _JOINT_TYPES:
        raise ModelError(f'The {owner} has type="{kind}". Choose from: {", ".join(_JOINT_TYPES)}.')
    parent_link, child_link = (
        required_text(child(element, end, owner), "link", owner) for end in ("parent", "child")
    )
    common = (name, kind, parent_link, child_link, poses.origin(element, owner))
    if kind == "fixed":
        return UrdfJoint(*common)
    limit, dynamics = element.find("limit"), element.find("dynamics")
    mimic = _mimic(element.find("mimic"), kind, owner)
    return UrdfJoint(
        *common,
        axis=_axis(element, owner) if kind in (*SCALAR_JOINTS, "planar") else np.eye(3)[0],
        limits=_limits(limit, owner, mimic) if kind in ("revolute", "prismatic") else None,
        effort=_magnitude(limit, "effort", owner),
        velocity=_magnitude(limit, "velocity", owner) if kind in SCALAR_JOINTS else None,
        damping=non_negative_number(dynamics, "damping", owner, 0.0),
        friction=non_negative_number(dynamics, "friction", owner, 0.0),
        mimic=mimic,
    )


def _magnitude(limit: Element | None, attribute: str, owner: str) -> float | None:
    value = number(limit, attribute, owner, 0.0, finite=False)
    return value if 0 < value < math.inf else None  # exporters write 0 or -1 for "unset"


def _axis(joint: Element, owner: str) -> np.ndarray:
    axis = numbers(joint.find("axis"), "xyz", owner, (1, 0, 0))
    if not (length := float(np.linalg.norm(axis))):
        raise ModelError(f'The {owner} has an axis of zero length. Give one such as xyz="0 0 1".')
    return np.asarray(axis / length)


def _limits(limit: Element | None, owner: str, mimic: Mimic | None) -> tuple[float, float] | None:
    lower, upper = (number(limit, end, owner, 0.0, finite=False) for end in ("lower", "upper"))
    if (lower, upper) in ((0, 0), (-math.inf, math.inf)):  # exporters write 0 and 0 for "unset"
        return None
    if lower >= upper and mimic:  # its leader sets its range
        return None
    if lower >= upper:
        raise ModelError(
            f"The {owner} has the limits {lower:g} to {upper:g}, which leave no room. "
            "Put lower below upper, remove both, or make the joint fixed."
        )
    return max(lower, -_NO_LIMIT), min(upper, _NO_LIMIT)


def _mimic(mimic: Element | None, kind: str, owner: str) -> Mimic | None:
    if mimic is None:
        return None
    if kind not in SCALAR_JOINTS:
        raise ModelError(f"The {owner} is {kind}, so it cannot mimic another. Remove its <mimic>.")
    multiplier, offset = (
        number(mimic, "multiplier", owner, 1.0),
        number(mimic, "offset", owner, 0.0),
    )
    return Mimic(required_text(mimic, "joint", owner), multiplier, offset)
