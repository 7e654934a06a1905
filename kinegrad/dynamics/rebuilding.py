"""A `mujoco.MjSpec` from a compiled model. Cameras, lights and textures are left out."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.contact.colliders import Geom
from kinegrad.dynamics.structure import Equality, Transmission

_OBJ = mujoco.mjtObj
# The attributes to copy, by the prefix of their arrays. "a=b" reads the attribute a from array b.
_ATTRIBUTES = {
    "body": "pos quat gravcomp",
    "jnt": "type pos axis range limited margin actfrcrange actfrclimited actgravcomp "
    "solref_limit=solref solimp_limit=solimp",
    "dof": "armature frictionloss solref_friction=solref solimp_friction=solimp",
    "geom": "type pos quat size contype conaffinity condim priority friction solref solimp margin "
    "gap group rgba",
    "site": "type pos quat size group rgba",
    "pair": "condim=dim friction solref solreffriction solimp margin gap",
    "tendon": "range limited margin armature frictionloss actfrcrange actfrclimited "
    "springlength=lengthspring solref_limit=solref_lim solimp_limit=solimp_lim "
    "solref_friction=solref_fri solimp_friction=solimp_fri",
    "eq": "type active=active0 solref solimp",
    "actuator": "trntype dyntype gaintype biastype gear gainprm biasprm dynprm ctrlrange "
    "ctrllimited forcerange forcelimited actrange actlimited actearly armature group",
    "sensor": "type objtype reftype cutoff noise intprm dim datatype needstage",
    "key": "time qpos qvel act ctrl mpos mquat",
}


def _copy(element: Any, m: Any, prefix: str, k: int) -> Any:
    for entry in _ATTRIBUTES[prefix].split():
        attribute, _, array = entry.partition("=")
        value, old = getattr(m, f"{prefix}_{array or attribute}")[k], getattr(element, attribute)
        setattr(element, attribute, value if np.ndim(value) else type(old)(value.item()))
    return element


def _polynomial(m: Any, name: str, k: int) -> np.ndarray:
    return np.append(getattr(m, name)[k], getattr(m, f"{name}poly")[k])


def set_inertia(body: Any, m: Any, k: int) -> None:
    body.explicitinertial, body.mass, body.inertia = True, m.body_mass[k], m.body_inertia[k]
    body.ipos, body.iquat, body.fullinertia = m.body_ipos[k], m.body_iquat[k], [np.nan] + [0] * 5
    body.ialt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT


class _Builder:
    def __init__(self, m: Any) -> None:
        self.m, self.spec, self.elements = m, mujoco.MjSpec(), dict[tuple[int, int], Any]()

    def add(self, kind: Any, k: int, element: Any) -> Any:
        element.name = mujoco.mj_id2name(self.m, kind, k) or ""
        self.elements[int(kind), k] = element
        return element

    def name(self, kind: Any, k: int) -> str:
        """Of an element that another refers to, which must then have one."""
        if k < 0:
            return ""
        element = self.elements[int(_OBJ.mjOBJ_BODY if kind == _OBJ.mjOBJ_XBODY else kind), k]
        element.name = element.name or f"unnamed {k}"
        return str(element.name)

    def tree(self) -> None:
        m, bodies = self.m, [self.spec.worldbody]
        self.elements[int(_OBJ.mjOBJ_BODY), 0] = bodies[0]
        for k in range(1, m.nbody):
            body = bodies[m.body_parentid[k]].add_body(mocap=bool(m.body_mocapid[k] >= 0))
            set_inertia(_copy(self.add(_OBJ.mjOBJ_BODY, k, body), m, "body", k), m, k)
            bodies.append(body)
        for k, (dof, place) in enumerate(zip(m.jnt_dofadr, m.jnt_qposadr, strict=True)):
            joint = self.add(_OBJ.mjOBJ_JOINT, k, bodies[m.jnt_bodyid[k]].add_joint())
            _copy(_copy(joint, m, "jnt", k), m, "dof", dof)
            joint.stiffness = _polynomial(m, "jnt_stiffness", k)
            joint.damping = _polynomial(m, "dof_damping", dof)
            if joint.type in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE):
                joint.ref, joint.springref = m.qpos0[place], m.qpos_spring[place]
        for k in range(m.ngeom):
            geom = self.add(_OBJ.mjOBJ_GEOM, k, bodies[m.geom_bodyid[k]].add_geom())
            if _copy(geom, m, "geom", k).type == Geom.MESH:
                geom.meshname = self.name(_OBJ.mjOBJ_MESH, m.geom_dataid[k])
            elif geom.type == Geom.HFIELD:
                geom.hfieldname = self.name(_OBJ.mjOBJ_HFIELD, m.geom_dataid[k])
        for k in range(m.nsite):
            _copy(self.add(_OBJ.mjOBJ_SITE, k, bodies[m.site_bodyid[k]].add_site()), m, "site", k)

    def assets(self) -> None:
        m = self.m
        for k in range(m.nmesh):
            mesh = self.add(_OBJ.mjOBJ_MESH, k, self.spec.add_mesh())
            mesh.uservert = m.mesh_vert[m.mesh_vertadr[k] :][: m.mesh_vertnum[k]].ravel()
            mesh.userface = m.mesh_face[m.mesh_faceadr[k] :][: m.mesh_facenum[k]].ravel()
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL  # which any surface has
            self.name(_OBJ.mjOBJ_MESH, k)
        for k in range(m.nhfield):
            shape = {"nrow": m.hfield_nrow[k], "ncol": m.hfield_ncol[k], "size": m.hfield_size[k]}
            field = self.add(_OBJ.mjOBJ_HFIELD, k, self.spec.add_hfield(**shape))
            field.userdata = m.hfield_data[m.hfield_adr[k] :][: field.nrow * field.ncol]
            self.name(_OBJ.mjOBJ_HFIELD, k)

    def couplings(self) -> None:
        m, spec, name = self.m, self.spec, self.name
        for k, geoms in enumerate(zip(m.pair_geom1, m.pair_geom2, strict=True)):
            pair = _copy(self.add(_OBJ.mjOBJ_PAIR, k, spec.add_pair()), m, "pair", k)
            pair.geomname1, pair.geomname2 = (name(_OBJ.mjOBJ_GEOM, g) for g in geoms)
        for signature in m.exclude_signature:
            first, second = (name(_OBJ.mjOBJ_BODY, b) for b in divmod(int(signature), 1 << 16))
            spec.add_exclude(bodyname1=first, bodyname2=second)
        for k in range(m.ntendon):
            tendon = _copy(self.add(_OBJ.mjOBJ_TENDON, k, spec.add_tendon()), m, "tendon", k)
            tendon.stiffness = _polynomial(m, "tendon_stiffness", k)
            tendon.damping = _polynomial(m, "tendon_damping", k)
            for w in range(m.tendon_adr[k], m.tendon_adr[k] + m.tendon_num[k]):
                self.wrap(tendon, w)
        joined = {Equality.JOINT: _OBJ.mjOBJ_JOINT, Equality.TENDON: _OBJ.mjOBJ_TENDON}
        for k in range(m.neq):
            equality = _copy(self.add(_OBJ.mjOBJ_EQUALITY, k, spec.add_equality()), m, "eq", k)
            kind = equality.objtype = joined.get(m.eq_type[k]) or _OBJ(m.eq_objtype[k])
            equality.name1, equality.name2 = name(kind, m.eq_obj1id[k]), name(kind, m.eq_obj2id[k])
            equality.data = m.eq_data[k, : len(equality.data)]

    def wrap(self, tendon: Any, w: int) -> None:
        m, kinds, target = self.m, mujoco.mjtWrap, self.m.wrap_objid[w]
        if m.wrap_type[w] == kinds.mjWRAP_JOINT:
            tendon.wrap_joint(self.name(_OBJ.mjOBJ_JOINT, target), m.wrap_prm[w])
        elif m.wrap_type[w] == kinds.mjWRAP_SITE:
            tendon.wrap_site(self.name(_OBJ.mjOBJ_SITE, target))
        elif m.wrap_type[w] == kinds.mjWRAP_PULLEY:
            tendon.wrap_pulley(m.wrap_prm[w])
        else:
            side = self.name(_OBJ.mjOBJ_SITE, round(m.wrap_prm[w]))
            tendon.wrap_geom(self.name(_OBJ.mjOBJ_GEOM, target), side)

    def devices(self) -> None:
        m, spec = self.m, self.spec
        targets = {Transmission.TENDON: _OBJ.mjOBJ_TENDON, Transmission.SITE: _OBJ.mjOBJ_SITE}
        for k, (target, reference) in enumerate(m.actuator_trnid):
            motor = _copy(self.add(_OBJ.mjOBJ_ACTUATOR, k, spec.add_actuator()), m, "actuator", k)
            motor.damping = _polynomial(m, "actuator_damping", k)
            motor.target = self.name(targets.get(m.actuator_trntype[k], _OBJ.mjOBJ_JOINT), target)
            motor.refsite = self.name(_OBJ.mjOBJ_SITE, reference)
        for k in range(m.nsensor):
            ends = (
                (m.sensor_objtype[k], m.sensor_objid[k]),
                (m.sensor_reftype[k], m.sensor_refid[k]),
            )
            if all(kind != _OBJ.mjOBJ_CAMERA for kind, _ in ends):
                sensor = _copy(self.add(_OBJ.mjOBJ_SENSOR, k, spec.add_sensor()), m, "sensor", k)
                sensor.objname, sensor.refname = (self.name(*end) for end in ends)
        for k in range(m.nkey):
            _copy(self.add(_OBJ.mjOBJ_KEY, k, spec.add_key()), m, "key", k)


def spec_of(m: Any) -> Any:
    builder = _Builder(m)
    spec = builder.spec
    spec.modelname = bytes(m.names).partition(b"\0")[0].decode()
    spec.compiler.degree = False
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    for name in dir(spec.option):
        if not name.startswith("_") and hasattr(m.opt, name):
            setattr(spec.option, name, getattr(m.opt, name))
    builder.assets()
    builder.tree()
    builder.couplings()
    builder.devices()
    return spec
