"""The pose that a biped walks in, and the statics of standing on either leg."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np

from kinegrad.dynamics.legged.crouching import crouched
from kinegrad.dynamics.legged.legs import Legs
from kinegrad.dynamics.legged.posed_system import PosedSystem
from kinegrad.dynamics.model.enums import BiasType, DynType, EqType, GainType, ObjType, TrnType
from kinegrad.dynamics.system import System
from kinegrad.errors import KinegradWarning

_MAX_EXTENSION = 0.92  # a straighter leg has no reach to spare for a stride
_MIN_WIDTH, _MAX_WIDTH = 0.3, 0.42  # between the feet, in heights of the centre of mass
_LIMIT_MARGIN = 0.05  # of a joint's range
_ANKLE_HEIGHT = 0.25  # of a leg's length, at most
_HOPELESS_LOAD = 3.0  # times a joint's strength. A planner can work round a smaller excess.


@dataclass(frozen=True, eq=False)
class BipedStance(Legs):
    """`Legs`, with what walking on two of them needs besides."""

    footprints: np.ndarray  # (2, 2): where each foot's point belongs, from the centre of mass
    single_support: np.ndarray  # (2, nv): the actuators' joint forces while one foot stands alone
    in_leg: np.ndarray  # (nv,): whether a dof is at or below a hip
    free_inertia: np.ndarray  # (nv,): that which a joint's force meets while all others are free
    slack: np.ndarray  # (2, nv): how far each dof may move down and up before it nears a limit

    @property
    def pendulum_time(self) -> float:
        """The time constant [s] of the linear inverted pendulum."""
        return float(np.sqrt(self.com[2] / self.gravity))


def stance(sys: System, legs: Legs) -> BipedStance:
    """The robot with its knees bent."""
    s = sys.structure
    if legs.extension > _MAX_EXTENSION and not s.eq_active0.any():  # the IK would open a loop
        legs = crouched(sys, legs, legs.length * (1 - _MAX_EXTENSION / legs.extension))
    posed = PosedSystem(sys, legs.qpos)
    heading = posed.rot[legs.base] @ legs.axes
    feet = list(legs.feet)
    levers = np.einsum("nij,nj->ni", posed.rot[feet], legs.points)

    # The weight belongs between the ankle, which then needs no torque, and the middle of the sole.
    reach = legs.sole_size[:, 0]
    ahead = np.clip(levers @ heading[:, 0], -reach, reach) / 2
    width = np.clip(np.ptp(legs.stance[:, 1]), _MIN_WIDTH * legs.com[2], _MAX_WIDTH * legs.com[2])
    width = max(width, 3 * legs.sole_size[:, 1].max())
    footprints = np.column_stack([ahead, legs.side * width / 2])

    centers = posed.pos[feet] + levers - np.outer(ahead, heading[:, 0])
    centers[:, 2] = legs.ground
    # The ground's force points from there to the centre of mass.
    offsets = np.column_stack([legs.com[0] - legs.stance[:, 0] + ahead, -footprints[:, 1]])
    leans = offsets / legs.com[2] @ heading[:, :2].T + heading[:, 2]
    loads = [
        _actuated_load(posed, legs, legs.mass * legs.gravity * lean, foot, center)
        for foot, center, lean in zip(feet, centers, leans, strict=True)
    ]
    _warn_if_too_weak(posed, legs, np.array(loads))
    hips = [s.dof_bodyid[leg[0]] for leg in legs.dofs]
    return BipedStance(
        **vars(legs),
        footprints=footprints,
        single_support=np.array(loads),
        in_leg=s.topology.body_ancestors[s.dof_bodyid][:, hips].any(1),
        free_inertia=1 / posed.field("dof_invweight0"),
        slack=_slack(posed),
    )


def _actuated_load(
    posed: PosedSystem, legs: Legs, force: np.ndarray, foot: int, point: np.ndarray
) -> np.ndarray:
    """(nv,): the joint forces that bear gravity and this force of the ground on a foot.

    Closed chains carry the load of passive joints to the actuated ones. Springs bear their own.
    """
    s = posed.structure
    load = legs.weight - force @ posed.jacobian(foot, point)[3:]
    closures = _loop_closures(posed)
    passive = np.isin(np.arange(s.nv), legs.joint_dofs) & ~s.dof_actuators.any(1)
    passive &= posed.field("jnt_stiffness")[s.dof_jntid] == 0
    if len(closures) and passive.any():
        load -= np.linalg.lstsq(closures[:, passive].T, load[passive], rcond=1e-3)[0] @ closures
    return np.asarray(load)


def _loop_closures(posed: PosedSystem) -> np.ndarray:
    """(k, nv): the Jacobian of the `connect` equalities between bodies."""
    s, anchors = posed.structure, posed.field("eq_data")
    jacobians = [np.zeros((0, s.nv))]
    for k in np.flatnonzero(s.eq_active0 & (s.eq_type == EqType.CONNECT)):
        first, second = s.eq_obj1id[k], s.eq_obj2id[k]
        anchor = anchors[k, :3]
        if s.eq_objtype[k] == ObjType.SITE:
            anchor, (first, second) = posed.field("site_pos")[first], s.site_bodyid[[first, second]]
        point = posed.pos[first] + posed.rot[first] @ anchor
        jacobians.append((posed.jacobian(first, point) - posed.jacobian(second, point))[3:])
    return np.concatenate(jacobians)


def _strength(posed: PosedSystem) -> np.ndarray:
    """(2, nv): the lowest and highest joint force that a joint's own actuators can exert at rest.

    It is infinite where another transmission, a spring or an unusual actuator may help.
    """
    s, unlimited = posed.structure, np.array([[-np.inf], [np.inf]])

    def limits(name: str, limited: np.ndarray) -> np.ndarray:
        return np.where(limited, posed.field(name).T, unlimited)

    strength = np.zeros((2, s.nv))
    controls = limits("actuator_ctrlrange", s.actuator_ctrllimited)
    forces = limits("actuator_forcerange", s.actuator_forcelimited)
    gears, gains, biases = (posed.field(f"actuator_{x}") for x in ("gear", "gainprm", "biasprm"))
    is_plain = (s.actuator_gaintype == GainType.FIXED) & (s.actuator_biastype <= BiasType.AFFINE)
    is_plain &= (s.actuator_dyntype != DynType.INTEGRATOR) & (gears[:, 0] * gains[:, 0] != 0)
    for k, dofs in enumerate(map(np.flatnonzero, s.dof_actuators.T)):
        if not is_plain[k] or len(dofs) != 1 or s.actuator_trntype[k] != TrnType.JOINT:
            strength[:, dofs] = unlimited
            continue
        length = gears[k, 0] * posed.qpos[s.jnt_qposadr[s.dof_jntid[dofs[0]]]]
        bias = (s.actuator_biastype[k] == BiasType.AFFINE) * (biases[k, :2] @ [1, length])
        force = np.clip(gains[k, 0] * controls[:, k] + bias, *forces[:, k])
        strength[:, dofs[0]] += np.sort(gears[k, 0] * force)
    strength = np.clip(strength, *limits("jnt_actfrcrange", s.jnt_actfrclimited)[:, s.dof_jntid])
    strength += np.outer([-1, 1], posed.field("dof_frictionloss"))
    is_helped = ~s.dof_actuators.any(1) | (posed.field("jnt_stiffness")[s.dof_jntid] > 0)
    return np.where(is_helped, unlimited, strength)


def _warn_if_too_weak(posed: PosedSystem, legs: Legs, loads: np.ndarray) -> None:
    s, (lowest, highest) = posed.structure, _strength(posed)
    for leg, load in zip(legs.dofs, loads, strict=True):
        available = np.where(load > 0, highest, -lowest)
        # An ankle needs no torque if the weight is right above it.
        is_ankle = posed.anchor[:, 2] - legs.ground < _ANKLE_HEIGHT * legs.length
        for dof in leg:
            if not is_ankle[dof] and abs(load[dof]) > _HOPELESS_LOAD * available[dof]:
                joint = s.dof_jntid[dof]
                message = (
                    f"This robot is too weak to walk. To stand on one leg, the joint "
                    f"{s.names['joint'][joint] or int(joint)!r} needs {abs(load[dof]):.3g} N m, "
                    f"but can bear {available[dof]:.3g}. Check its actuator's gain, ctrlrange and "
                    "force limits."
                )
                warnings.warn(message, KinegradWarning, stacklevel=6)
                return


def _slack(posed: PosedSystem) -> np.ndarray:
    s = posed.structure
    joints = s.topology.scalar[s.jnt_limited[s.topology.scalar].astype(bool)]
    low, high = posed.field("jnt_range")[joints].T - posed.qpos[s.jnt_qposadr[joints]]
    margin = _LIMIT_MARGIN * (high - low)
    slack = np.outer([-np.inf, np.inf], np.ones(s.nv))
    slack[:, s.jnt_dofadr[joints]] = np.minimum(low + margin, 0), np.maximum(high - margin, 0)
    return slack
