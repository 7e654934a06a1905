"""The readings of a model's sensors, as `mj_forward` leaves them in `sensordata`."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics import forward
from kinegrad.dynamics.collision import capacity
from kinegrad.dynamics.constraint import contact_slots
from kinegrad.dynamics.derivatives import with_implicit_derivative
from kinegrad.dynamics.forward import Accelerations
from kinegrad.dynamics.model.enums import Disable, ObjType, Sensor
from kinegrad.dynamics.model.parameters import Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.sensing import contact_sensor, force_torque, rays, touch
from kinegrad.dynamics.sensing.selection import QUATERNIONS, SensorIds
from kinegrad.dynamics.smooth import delay_lines, kinematics, tendons
from kinegrad.dynamics.smooth.bodies import subtree_mean
from kinegrad.numerics import rotations
from kinegrad.numerics.arrays import clamp, halves
from kinegrad.numerics.linalg import matvec
from kinegrad.numerics.rotations import cross

_NEED_ACCELERATION = (
    *(Sensor.TOUCH, Sensor.FORCE, Sensor.TORQUE, Sensor.CONTACT),
    *(Sensor.ACCELEROMETER, Sensor.FRAMELINACC, Sensor.FRAMEANGACC),
)
_FIELD_PREFIXES: dict[int, str] = {
    ObjType.BODY: "body_i",
    ObjType.GEOM: "geom_",
    ObjType.SITE: "site_",
}


def readings(
    model: Model, state: State, chosen: SensorIds, solution: Accelerations | None = None
) -> Array:
    """The readings, end to end. Pass the `solution` of the dynamics at `state` if it is known."""
    parts = undelayed(model, state, chosen, solution)
    for at, k in enumerate(chosen):
        if model.structure.sensor_delayed[k]:
            delayed = delay_lines.read(model, state.act, "sensor", k)
            parts[at] = jnp.where(model.sensor_delay[k] > 0, delayed, parts[at])
    return jnp.concatenate([jnp.zeros(0), *parts])


def undelayed(
    model: Model, state: State, chosen: SensorIds, solution: Accelerations | None
) -> list[Array]:
    """What each sensor senses now."""
    if not np.isin(model.structure.sensor_type[list(chosen)], _NEED_ACCELERATION).any():
        solution = None
    elif solution is None:
        solution = forward.solution_at(*jax.lax.stop_gradient((model, state)))
    return list(_readings(model, state, chosen, solution)) if chosen else []


@library_kernel
def _readings(
    model: Model, state: State, chosen: SensorIds, solution: Accelerations | None
) -> list[Array]:
    s, reader, parts = model.structure, _SensorReader(model, state, solution), []
    for k in chosen:
        kind, cutoff = Sensor(s.sensor_type[k]), float(s.sensor_cutoff[k])
        reading = jnp.atleast_1d(reader.read(kind, k))
        if cutoff > 0 and kind != Sensor.CONTACT:
            reading = clamp(reading, -cutoff, cutoff)
        if kind in _NEED_ACCELERATION:
            reading = capacity.propagate_overflow(s, reader.soft_qacc, reading)
        parts.append(reading)
    return parts


class _SensorFrame(NamedTuple):
    body: int
    point: Array  # from the body's origin
    position: Array
    quat: Array
    rot: Array
    angular_velocity: Array
    velocity: Array


class _SensorReader:
    """The intermediate results that the sensors of one state share."""

    def __init__(self, model: Model, state: State, solution: Accelerations | None) -> None:
        self.model, self.state, self.s = model, state, model.structure
        self.configuration = forward.configuration_of(state)
        self.kin = kinematics.kinematics(model, self.configuration)
        self.twists = kinematics.body_twists(self.s, self.kin, state.qvel)
        if solution is not None:
            self.solution = with_implicit_derivative(model, state, solution)
            self.soft_qacc, _, self.keys = self.solution

    @cached_property
    def final(self) -> forward.FinalAccelerations:
        return forward.after_noslip(self.model, self.state, self.solution)

    @cached_property
    def loads(self) -> Array:
        model, state, (qacc, _, noslip) = self.model, self.state, self.final
        contacts = jnp.zeros((self.s.nbody, 6))
        if len(self.keys):
            given = self.kin, state.qvel, self.soft_qacc, self.keys, noslip
            contacts = contact_slots.wrenches(model, *given)
        return force_torque.body_loads(model, state, qacc, self.soft_qacc, contacts)

    @cached_property
    def accelerations(self) -> Array:
        return kinematics.spatial_accelerations(self.s, self.kin, self.state.qvel, self.final.qacc)

    def frame(self, kind: int, index: int) -> _SensorFrame:
        body, point, local_quat, local_rot = (
            index,
            jnp.zeros(3),
            jnp.array(rotations.IDENTITY),
            jnp.eye(3),
        )
        if kind != ObjType.XBODY:
            prefix = _FIELD_PREFIXES[kind]
            body = index if kind == ObjType.BODY else getattr(self.s, f"{prefix}bodyid")[index]
            point, local_quat, local_rot = (
                getattr(self.model, prefix + name)[index] for name in ("pos", "quat", "rot")
            )
        rot, quats = self.kin.rot[body], kinematics.body_quaternions(self.model, self.configuration)
        point = self.kin.pos[body] + matvec(rot, point)
        pose = (
            self.kin.origin[body] + point,
            rotations.multiply(quats[body], local_quat),
            rot @ local_rot,
        )
        return _SensorFrame(body, point, *pose, *kinematics.at_point(self.twists[body], point))

    def read(self, kind: Sensor, k: int) -> Array:
        s, model, state, index = self.s, self.model, self.state, int(self.s.sensor_objid[k])
        match kind:
            case Sensor.JOINTPOS | Sensor.BALLQUAT:
                position = state.qpos[s.jnt_qposadr[index] :][: s.sensor_dim[k]]
                return rotations.normalised(position) if kind in QUATERNIONS else position
            case Sensor.JOINTVEL | Sensor.BALLANGVEL:
                return state.qvel[s.jnt_dofadr[index] :][: s.sensor_dim[k]]
            case Sensor.JOINTACTFRC:
                return forward.actuator_forces(model, state, self.kin)[0].joint_force[
                    s.jnt_dofadr[index]
                ]
            case Sensor.TENDONPOS:
                return tendons.paths(model, self.configuration).length[index]
            case Sensor.TENDONVEL:
                return tendons.paths(model, self.configuration).moment[index] @ state.qvel
            case Sensor.ACTUATORVEL if not s.enabled(Disable.ACTUATION):
                return jnp.zeros(())
            case Sensor.ACTUATORPOS | Sensor.ACTUATORVEL:
                length, moment = forward.all_transmissions(model, state, self.kin)
                return length[index] if kind == Sensor.ACTUATORPOS else moment[index] @ state.qvel
            case Sensor.ACTUATORFRC:
                return forward.actuator_forces(model, state, self.kin)[0].force[index]
            case Sensor.SUBTREECOM | Sensor.SUBTREELINVEL:
                com_velocities = kinematics.at_point(self.twists, self.kin.com)[1]
                per_body = (
                    self.kin.origin + self.kin.com if kind == Sensor.SUBTREECOM else com_velocities
                )
                return subtree_mean(model, index, per_body)
            case Sensor.CONTACT:
                frame = (
                    self.frame(ObjType.SITE, index) if s.sensor_objtype[k] == ObjType.SITE else None
                )
                twists = self.twists, kinematics.body_twists(s, self.kin, self.soft_qacc)
                given = self.kin, twists, self.keys, self.final.contact_changes
                return contact_sensor.read(model, *given, k, frame and (frame.position, frame.rot))
        return self._read_frame(kind, k)

    def _read_frame(self, kind: Sensor, k: int) -> Array:
        """The reading of a sensor that is attached to a body, a geom or a site."""
        s, model, state, index = self.s, self.model, self.state, int(self.s.sensor_objid[k])
        frame = self.frame(s.sensor_objtype[k], index)
        if kind == Sensor.TOUCH:
            contacts = self.kin, state.qvel, self.soft_qacc, self.keys
            return touch.normal_force(model, *contacts, index, frame.position, frame.rot)
        if kind == Sensor.RANGEFINDER:
            return rays.rangefinder(model, self.kin, frame.position, frame.rot[:, 2], k)
        if kind in (Sensor.FORCE, Sensor.TORQUE):
            where = frame.body, frame.position
            wrench = force_torque.at_point(model, self.kin.origin, self.loads, *where)
            return matvec(frame.rot.T, halves(wrench)[kind == Sensor.FORCE])
        if kind in _NEED_ACCELERATION:
            angular, linear = kinematics.at_point(self.accelerations[frame.body], frame.point)
            linear += cross(frame.angular_velocity, frame.velocity) - model.gravity
            if kind == Sensor.ACCELEROMETER:
                return matvec(frame.rot.T, linear)
            return linear if kind == Sensor.FRAMELINACC else angular
        if kind in (Sensor.GYRO, Sensor.VELOCIMETER):
            return matvec(
                frame.rot.T, frame.angular_velocity if kind == Sensor.GYRO else frame.velocity
            )
        if s.sensor_refid[k] < 0:
            return _relative(kind, frame, self.frame(ObjType.XBODY, 0))
        return _relative(kind, frame, self.frame(s.sensor_reftype[k], s.sensor_refid[k]))


def _relative(kind: Sensor, frame: _SensorFrame, reference: _SensorFrame) -> Array:
    """The reading of a frame sensor, relative to the `reference` frame and in its axes."""
    offset = frame.position - reference.position
    match kind:
        case Sensor.FRAMEQUAT:
            return rotations.multiply(rotations.conjugate(reference.quat), frame.quat)
        case Sensor.FRAMEPOS:
            vector = offset
        case Sensor.FRAMELINVEL:
            vector = frame.velocity - reference.velocity + cross(offset, reference.angular_velocity)
        case Sensor.FRAMEANGVEL:
            vector = frame.angular_velocity - reference.angular_velocity
        case _:
            vector = frame.rot[:, kind - Sensor.FRAMEXAXIS]
    return matvec(reference.rot.T, vector)
