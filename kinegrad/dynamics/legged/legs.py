"""The legs of a robot, found from its geometry in a standing pose. The world's z axis points up.

The feet are the limbs that reach lowest. Nothing here reads a name, or compiles anything.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kinegrad import checks
from kinegrad.dynamics.legged.posed_system import Outline, PosedSystem
from kinegrad.dynamics.model.enums import Disable, GeomType, JointType
from kinegrad.dynamics.model.parameters import Parameters
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.queries.floating_base import floating_joints
from kinegrad.errors import ArgumentError

# As shares of the height of the centre of mass over the lowest point:
_FOOT_BAND = 0.12  # a limb that comes this close to that point is a leg
_SOLE_BAND = 0.025  # the points this close to a foot's lowest are its sole
_ANKLE_HEIGHT = 0.3  # limbs that branch below this are the toes of one foot
_USUAL_EXTENSION = {2: 0.93, 4: 0.7}  # by the number of legs. It ranks the keyframes.
_BENT = 0.9  # an extension
_LEAST_JOINTS = 4  # two in each of two legs
_RANGE_SLACK = 0.1  # [rad, m] by which a measured pose may pass a soft limit
_SINGULAR = 0.05  # a leg hardly moves in a direction with less of its largest singular value


class NotStandingError(ArgumentError):
    """The robot does not stand on two or four feet in some pose. The message says why."""


@dataclass(frozen=True, eq=False)
class Legs:
    """A robot in its standing pose, with n feet on the ground. Units are SI.

    The *heading frame* has the axes forward, left and up, and its origin on the ground below the
    base's. Legs are in the order given, or else from left to right, and the front ones first.
    """

    qpos: np.ndarray  # (nq,): the pose, raised or lowered until the feet touch the ground
    base: int  # the floating body
    parents: tuple[int, ...]  # of the model's bodies, up to the last foot
    axes: np.ndarray  # (3, 3): forward, left and up as columns, in the base's axes
    feet: tuple[int, ...]  # bodies
    points: np.ndarray  # (n, 3): the middle of each sole or ball, in its body's frame
    foot_axes: np.ndarray  # (n, 3, 3): as `axes`, in each foot's axes
    sole_size: np.ndarray  # (n, 2): half the length and the width. A ball has none.
    dofs: tuple[tuple[int, ...], ...]  # of each leg alone, from the hip down
    joint_dofs: tuple[int, ...]  # all of the robot's, except those of the floating base
    side: np.ndarray  # (n,): 1 on the left and -1 on the right
    end: np.ndarray  # (n,): 1 in front and -1 behind. It is 0 for a biped.
    stance: np.ndarray  # (n, 3): `points`, in the heading frame
    hips: np.ndarray  # (n, 3): each leg's first joint, in the heading frame
    com: np.ndarray  # (3,): the robot's centre of mass, in the heading frame
    dof_axes: np.ndarray  # (nv, 3): in the heading frame
    ground: float  # its z in the world, under the feet
    surfaces: dict[int, np.ndarray]  # the `top_face` of each fixed geom that it may walk on
    height: float  # of the base's origin over the ground
    length: float  # of a leg: the height of the hips over the ground
    extension: float  # the distance from hip to foot, as a share of that with a straight knee
    mass: float  # of the robot
    gravity: float
    inertia: np.ndarray  # (nv,): the diagonal of the mass matrix
    weight: np.ndarray  # (nv,): the joint forces that would hold the pose with the feet in the air
    drag: np.ndarray  # (nv, n, 3): the joints' damping forces, per velocity of a foot from the base
    gear: np.ndarray  # (nu,): the size of each actuator's gear, with the sign of its first entry
    actuator_dofs: np.ndarray  # (nu,): the hinge or slide that each actuator is on, or -1

    @property
    def time_scale(self) -> float:
        """sqrt(length / gravity). Robots that differ only in size move alike in this unit."""
        return float(np.sqrt(self.length / self.gravity))


class _Foot(NamedTuple):
    body: int
    sole: np.ndarray  # (k, 3): points in the world
    bottom: float


def find_legs(
    sys: Parameters, qpos: np.ndarray | None = None, feet: tuple[str, ...] | None = None
) -> Legs:
    """The legs in the pose `qpos`, or else in the keyframe that is most like standing.

    With no such keyframe, `qpos0` serves for a biped, and for a quadruped if it is over the middle
    of its feet with its knees bent.
    feet: the names of a site, a body or a geom on each foot.
    """
    s = sys.structure
    named = None if feet is None else _named_feet(s, feet)
    base = _base(s, named)
    if qpos is not None:
        _check_pose(sys, qpos)
        try:
            return legs_in_pose(PosedSystem(sys, qpos), base, named)
        except NotStandingError as error:
            raise ArgumentError(
                f"The robot does not stand in this pose: {error}. Give a pose= with two or four "
                "feet on level ground, or name them with feet=."
            ) from None
    standing, reasons = [], ""
    for k, key in enumerate(s.key_qpos):
        try:
            standing.append(legs_in_pose(PosedSystem(sys, np.array(key, float)), base, named))
        except NotStandingError as error:
            reasons = reasons or f" (in {s.names['keyframe'][k] or k!r}, {error})"
    at_zero = PosedSystem(sys, np.asarray(sys.qpos0, float))
    if not standing:
        with contextlib.suppress(NotStandingError):
            legs = legs_in_pose(at_zero, base, named)
            if len(legs.feet) == 2 or _is_stance(legs):
                return legs
        raise ArgumentError(
            f"This model has no keyframe in which it stands{reasons}. Give pose=, a state or a "
            "qpos in which it stands on two or four feet. The height of its base does not matter."
        )
    up = at_zero.rot[base][2]
    return min(
        standing,
        key=lambda x: abs(x.extension - _USUAL_EXTENSION[len(x.feet)]) - float(up @ x.axes[:, 2]),
    )


def _check_pose(sys: Parameters, qpos: np.ndarray) -> None:
    s, ranges, qpos0 = sys.structure, np.asarray(sys.jnt_range), np.asarray(sys.qpos0)
    for joint, (kind, adr) in enumerate(zip(s.jnt_type, s.jnt_qposadr, strict=True)):
        name = s.names["joint"][joint] or joint
        low, high = ranges[joint] + [-_RANGE_SLACK, _RANGE_SLACK]
        if kind in (JointType.FREE, JointType.BALL):
            if not qpos[adr + 3 * (kind == JointType.FREE) :][:4].any():
                raise ArgumentError(
                    f"pose has a quaternion of zeros for the joint {name!r}. Upright is 1 0 0 0."
                )
        elif s.jnt_limited[joint] and not low <= qpos[adr] <= high and qpos[adr] != qpos0[adr]:
            raise ArgumentError(
                f"pose has {qpos[adr]:.3g} for the joint {name!r}, whose range is "
                f"{ranges[joint, 0]:.3g} to {ranges[joint, 1]:.3g}. Give angles in radians, in the "
                "order of sys.names('joint')."
            )


def _is_stance(legs: Legs) -> bool:
    """Whether a quadruped's `qpos0` was meant for standing.

    Straight legs do not say which way the knees should point. And a URDF's knees may be bent only
    because their range excludes zero, which leaves the feet ahead of the body.
    """
    middle, extent = legs.stance.mean(0), np.ptp(legs.stance, axis=0)
    return legs.extension < _BENT and bool(np.all((np.abs(legs.com - middle) < extent / 4)[:2]))


def _named_feet(s: Structure, names: tuple[str, ...]) -> tuple[int, ...]:
    owners = {"site": s.site_bodyid, "body": np.arange(s.nbody), "geom": s.geom_bodyid}
    bodies = []
    for name in names:
        kind = next((kind for kind in owners if name and name in s.names[kind]), None)
        if kind is None:
            known = dict.fromkeys(known for kind in owners for known in s.names[kind])
            raise checks.unknown_name("site, body or geom", name, known)
        bodies.append(int(s.topology.carrier[owners[kind][s.index(kind, name)]]))
    if len(bodies) not in (2, 4):
        raise ArgumentError(f"feet must name two or four feet, not {len(bodies)}.")
    nested = s.topology.body_ancestors[np.ix_(bodies, bodies)].sum() > len(bodies)
    if nested or len(set(s.body_rootid[bodies])) > 1:
        raise ArgumentError(f"feet must each be on another leg of one robot, unlike {list(names)}.")
    return tuple(bodies)


def _base(s: Structure, feet: tuple[int, ...] | None) -> int:
    """The floating body that carries these feet, or else the most actuated joints."""
    bodies = np.unique(s.jnt_bodyid[floating_joints(s)])
    if feet is not None:
        bodies = bodies[bodies == s.body_rootid[feet[0]]]
    carries = (s.body_rootid[s.dof_bodyid] == bodies[:, None]) & ~floating_joints(s)[s.dof_jntid]
    if carries.sum(1).max(initial=0) < _LEAST_JOINTS:
        raise ArgumentError(
            "A robot that walks needs a floating base with two or four legs, and this model has "
            "none. If its base is fixed, give it a free joint, or load a URDF with "
            "floating_base=True and floor=True."
        )
    return int(bodies[np.argmax(carries @ (1 + s.nv * s.dof_actuators.any(1)))])


def _ground_pairs(s: Structure, base: int) -> np.ndarray:
    """(k, 2): each geom of the robot with each fixed geom that it may touch."""
    both = np.concatenate([s.contact_pairs[:, :2], s.contact_pairs[:, 1::-1]])
    own, other = s.geom_bodyid[both].T
    pairs: np.ndarray = both[(s.body_rootid[own] == base) & (s.topology.carrier[other] == 0)]
    if not len(pairs):
        raise ArgumentError(
            "This robot has no ground to walk on. Load a scene with a floor, or a URDF with "
            'floor=True, and leave out collisions="none".'
        )
    return pairs


def _common_ancestor(s: Structure, bodies: list[int]) -> int:
    return int(np.flatnonzero(s.topology.body_ancestors[bodies].all(0))[-1])


def _lowest_limbs(
    posed: PosedSystem, base: int, outlines: dict[int, Outline], floor: float, height: float
) -> list[int]:
    """The topmost body near the floor in each limb that reaches it."""
    s = posed.structure
    low = [g for g, shape in outlines.items() if shape.bottoms.min() < floor + _FOOT_BAND * height]
    limbs: list[int] = []
    for body in np.unique(s.topology.carrier[s.geom_bodyid[low]]).tolist():
        for k, limb in enumerate(limbs):
            fork = _common_ancestor(s, [body, limb])
            is_low = fork != base and posed.pos[fork, 2] < floor + _ANKLE_HEIGHT * height
            if fork == limb or is_low:
                limbs[k] = fork
                break
        else:
            limbs.append(body)
    if base in limbs:
        raise NotStandingError("its base is on the ground")
    if len(limbs) in (3, 5):  # legs come in pairs, and a tail does not
        mass = np.array([posed.mass @ posed.subtree(limb) for limb in limbs])
        paired = np.isclose(mass[:, None], mass, rtol=0.1, atol=0).sum(1) > 1
        limbs = np.array(limbs)[paired].tolist() if (~paired).sum() == 1 else limbs
    if len(limbs) not in (2, 4):
        raise NotStandingError(f"the ground is touched by {len(limbs)} of its limbs")
    return limbs


def _foot(posed: PosedSystem, limb: int, outlines: dict[int, Outline], height: float) -> _Foot:
    s, in_limb = posed.structure, posed.subtree(limb)
    shapes = {g: shape for g, shape in outlines.items() if in_limb[s.geom_bodyid[g]]}
    if not shapes:
        name = s.names["body"][limb] or limb
        raise ArgumentError(f"The foot on the body {name!r} has no geom that can touch the ground.")
    bottom = min(shape.bottoms.min() for shape in shapes.values())
    soles = {g: x.centers[x.bottoms < bottom + _SOLE_BAND * height] for g, x in shapes.items()}
    lowest = [g for g, x in shapes.items() if x.bottoms.min() < bottom + _SOLE_BAND * height / 4]
    body = _common_ancestor(s, s.geom_bodyid[lowest].tolist())
    return _Foot(int(s.topology.carrier[body]), np.concatenate([*soles.values()]), float(bottom))


def _heading(posed: PosedSystem, base: int, feet: list[_Foot], hips: np.ndarray) -> np.ndarray:
    """(3, 3): forward, left and up in the world.

    Forward is the base's first level axis, unless the legs are laid out along its other one. A
    biped's toes decide which way it faces along that axis.
    """
    rot = posed.rot[base]
    level = np.delete(rot.T, np.argmax(np.abs(rot[2])), 0)
    forward = level[0] * [1, 1, 0] / np.linalg.norm(level[0, :2])
    left = np.cross([0, 0, 1], forward)
    soles = np.array([foot.sole.mean(0) for foot in feet])
    along, across = (np.ptp(hips @ axis) + np.ptp(soles @ axis) for axis in (forward, left))
    if across > 1.25 * along if len(feet) == 4 else along > 2 * across:
        forward = left * np.sign(left @ level[1])
    if len(feet) == 2:
        sole, ankle = feet[0].sole @ forward, posed.pos[feet[0].body] @ forward
        heel, toe = ankle - sole.min(), sole.max() - ankle
        forward = -forward if heel > 1.5 * toe > 0 else forward
    return np.column_stack([forward, np.cross([0, 0, 1], forward), [0, 0, 1]])


def _halves(values: np.ndarray) -> np.ndarray:
    """1 for the larger half of the values, and -1 for the rest."""
    return np.where(np.argsort(np.argsort(-values, kind="stable")) < len(values) / 2, 1, -1)


def _extension(
    joints: np.ndarray, foot: np.ndarray, axes: np.ndarray, rotates: np.ndarray
) -> float:
    """For the hinge that shortens a leg most, seen along its axis, from the hinge above it."""
    ratios = [1.0]
    for k in np.flatnonzero(rotates)[1:]:
        across = np.eye(3) - np.outer(axes[k], axes[k])
        parallel = np.flatnonzero(np.abs(axes[:k] @ axes[k]) > 0.7)
        hip = joints[parallel[0] if len(parallel) else 0]
        thigh, shank = across @ (joints[k] - hip), across @ (foot - joints[k])
        lengths = np.linalg.norm([thigh, shank], axis=1)
        if lengths.min() > 0.25 * lengths.sum() and abs(axes[k, 2]) < 0.7:
            ratios.append(float(np.linalg.norm(thigh + shank) / lengths.sum()))
    return min(ratios)


def _ground_height(posed: PosedSystem, geoms: np.ndarray, soles: np.ndarray, top: float) -> float:
    """The mean height of the highest surface under each sole, of those below `top` if any are."""
    heights = np.array([[posed.top_of(g, sole) for g in geoms] for sole in soles])
    below = np.where(heights < top, heights, -np.inf).max(1)
    above = np.where(heights >= top, heights, np.inf).min(1)
    found = np.where(np.isfinite(below), below, above)
    if not np.isfinite(found).any():
        raise NotStandingError("there is no ground under its feet")
    return float(found[np.isfinite(found)].mean())


def _surfaces(
    posed: PosedSystem, geoms: np.ndarray, soles: np.ndarray, top: float
) -> dict[int, np.ndarray]:
    """A face of a round solid or a mesh is only a guess, so it counts only if a foot is on it."""
    flat = np.isin(posed.structure.geom_type, (GeomType.PLANE, GeomType.HFIELD, GeomType.BOX))
    known = [g for g in geoms if flat[g] or any(-np.inf < posed.top_of(g, x) < top for x in soles)]
    return {int(g): face for g in known if (face := posed.top_face(g)) is not None}


def legs_in_pose(posed: PosedSystem, base: int, named: tuple[int, ...] | None) -> Legs:
    """Raises `NotStandingError`. named: the feet's bodies, if they are known."""
    s, com = posed.structure, posed.center_of_mass(base)
    gravity = posed.field("gravity")
    if not -gravity[2] > np.linalg.norm(gravity[:2]):
        raise ArgumentError(f"Walking needs gravity along -z, but this model's is {gravity}.")
    own, fixed = map(np.unique, _ground_pairs(s, base).T)
    outlines = {int(g): posed.outline(g) for g in own}
    floor = min(shape.bottoms.min() for shape in outlines.values())
    height = com[2] - floor
    limbs = named or _lowest_limbs(posed, base, outlines, floor, height)
    feet = [_foot(posed, limb, outlines, height) for limb in limbs]
    bottoms = np.array([foot.bottom for foot in feet])
    if np.ptp(bottoms) > 2 * _FOOT_BAND * height or bottoms.min() > floor + height / 2:
        raise NotStandingError("not all of those feet are on the ground")

    moves = s.topology.moves[[foot.body for foot in feet]] > 0
    dofs = [np.flatnonzero(row & (moves.sum(0) == 1)) for row in moves]
    if min(map(len, dofs)) < 2:
        raise NotStandingError("what touches the ground has fewer than two joints of its own")
    hips = np.array([posed.anchor[leg[0]] for leg in dofs])
    heading = _heading(posed, base, feet, hips)
    low, high = (np.array([f(x.sole @ heading, 0) for x in feet]) for f in (np.min, np.max))
    points = (low + high) / 2 @ heading.T
    origin = np.append(posed.pos[base, :2], bottoms.mean())
    stance, hips, com = ((x - origin) @ heading for x in (points, hips, com))
    length = float(hips[:, 2].mean())
    reach = np.abs(stance - stance.mean(0)).max(0) + (high - low).max(0) / 2 + 0.2 * height
    if length < 0.3 * height or np.any((np.abs(com - stance.mean(0)) > reach)[:2]):
        raise NotStandingError("its body is not above its feet")

    side = _halves(stance[:, 1])
    end = _halves(stance[:, 0]) if len(feet) == 4 else np.zeros(2, int)
    if len(set(zip(side, end, strict=True))) < len(feet):  # the feet are a diamond
        side = _halves(stance[:, 1] - 0.1 * stance[:, 0])
        end = _halves(stance[:, 0] + 0.1 * stance[:, 1])
    order = np.arange(len(feet)) if named else np.lexsort((-side, -end))
    bodies = np.array([foot.body for foot in feet])
    ground = _ground_height(posed, fixed, points, posed.pos[base, 2])
    inertia, weight = posed.inertia_and_weight(base)
    floating = floating_joints(s)[s.dof_jntid]
    is_own = s.body_rootid[s.dof_bodyid] == base
    extensions = [
        _extension(posed.anchor[leg], point, posed.axis[leg], posed.rotates[leg])
        for leg, point in zip(dofs, points, strict=True)
    ]
    gear = posed.field("actuator_gear")
    on_joint = s.dof_actuators & np.isin(s.dof_jntid, s.topology.scalar)[:, None]
    return Legs(
        qpos=raised(posed, base, ground - origin[2]),
        base=base,
        parents=tuple(s.body_parentid[: bodies.max() + 1].tolist()),
        axes=posed.rot[base].T @ heading,
        feet=tuple(bodies[order].tolist()),
        points=np.einsum("nji,nj->ni", posed.rot[bodies], points - posed.pos[bodies])[order],
        foot_axes=(posed.rot[bodies].mT @ heading)[order],
        sole_size=(high - low)[order, :2] / 2,
        dofs=tuple(tuple(dofs[k].tolist()) for k in order),
        joint_dofs=tuple(np.flatnonzero(is_own & ~floating).tolist()),
        side=side[order],
        end=end[order],
        stance=stance[order],
        hips=hips[order],
        com=com,
        dof_axes=posed.axis @ heading,
        ground=ground,
        surfaces=_surfaces(posed, fixed, points, ground + _FOOT_BAND * height),
        height=float(posed.pos[base, 2] - origin[2]),
        length=length,
        extension=float(np.mean(extensions)),
        mass=float(posed.mass @ posed.subtree(base)),
        gravity=float(np.linalg.norm(gravity)),
        inertia=inertia,
        weight=weight,
        drag=np.stack([_drag(posed, bodies[k], points[k], dofs[k]) @ heading for k in order], 1),
        gear=np.copysign(np.linalg.norm(gear, axis=1), gear[:, 0]),
        actuator_dofs=np.where(on_joint.any(0), on_joint.argmax(0), -1),
    )


def _drag(posed: PosedSystem, foot: int, point: np.ndarray, dofs: np.ndarray) -> np.ndarray:
    """(nv, 3): the forces against a leg's damping, as its foot moves along each world axis."""
    s, gear = posed.structure, posed.field("actuator_gear")[:, 0]
    damping = posed.field("dof_damping")
    damping = damping + s.dof_actuators @ (gear**2 * posed.field("actuator_damping"))
    rates = np.zeros((s.nv, 3))
    rates[dofs] = np.linalg.pinv(posed.jacobian(foot, point)[3:, dofs], rcond=_SINGULAR)
    drag: np.ndarray = s.enabled(Disable.DAMPER) * damping[:, None] * rates
    return drag


def raised(posed: PosedSystem, base: int, rise: float) -> np.ndarray:
    """The pose, with the base moved up."""
    s, qpos = posed.structure, posed.qpos.copy()
    for dof in np.flatnonzero((s.dof_bodyid == base) & ~posed.rotates):
        joint = s.dof_jntid[dof]
        qpos[s.jnt_qposadr[joint] + dof - s.jnt_dofadr[joint]] += rise * posed.axis[dof, 2]
    return qpos
