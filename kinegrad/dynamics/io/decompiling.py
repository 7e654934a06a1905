"""Decompile a `mujoco.MjModel` into a `mujoco.MjSpec`.

Lights, materials, textures and skins are left out.
"""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

from kinegrad.dynamics.io import mesh_assets
from kinegrad.dynamics.model.enums import EqType, GeomType, ObjType, TrnType

_OBJ = mujoco.mjtObj
# Columns of a weld's `eq_data`. The last is set if the relative pose is computed from `qpos0`.
_WELD_RELPOSE, WELD_FOLLOWS_QPOS0 = slice(3, 10), 11
# The attributes to copy, by the prefix of their arrays. "a=b" reads the attribute a from array b.
_ATTRIBUTES = {
    "body": "pos quat gravcomp userdata=user",
    "jnt": "type pos axis range limited margin actfrcrange actfrclimited actgravcomp "
    "solref_limit=solref solimp_limit=solimp group userdata=user",
    "dof": "armature frictionloss solref_friction=solref solimp_friction=solimp",
    "geom": "type pos quat size contype conaffinity condim priority friction solref solimp margin "
    "gap group rgba adhesion surfacevel castshadow userdata=user",
    "site": "type pos quat size group rgba userdata=user",
    "cam": "mode pos quat proj=projection fovy ipd resolution output sensor_size=sensorsize "
    "distortion userdata=user",
    "pair": "condim=dim friction solref solreffriction solimp margin gap adhesion",
    "tendon": "range limited margin armature frictionloss actfrcrange actfrclimited "
    "springlength=lengthspring solref_limit=solref_lim solimp_limit=solimp_lim "
    "solref_friction=solref_fri solimp_friction=solimp_fri tensionref group width rgba "
    "userdata=user",
    "eq": "type active=active0 solref solimp",
    "actuator": "trntype dyntype gaintype biastype gear gainprm biasprm dynprm ctrlrange "
    "ctrllimited forcerange forcelimited actrange actlimited actearly armature group "
    "lengthrange cranklength ctrlspec delay userdata=user",
    "sensor": "type objtype reftype cutoff noise intprm dim datatype needstage delay interval "
    "userdata=user",
    "key": "time qpos qvel act ctrl mpos mquat",
}


def _copy_attributes(element: Any, m: Any, prefix: str, k: int) -> Any:
    for entry in _ATTRIBUTES[prefix].split():
        attribute, _, array = entry.partition("=")
        value, old = getattr(m, f"{prefix}_{array or attribute}")[k], getattr(element, attribute)
        setattr(element, attribute, value if np.ndim(value) else type(old)(value.item()))
    return element


def _polynomial(m: Any, name: str, k: int) -> np.ndarray:
    """The linear coefficient of a stiffness or damping, followed by the higher ones."""
    return np.append(getattr(m, name)[k], getattr(m, f"{name}poly")[k])


def set_inertia(body: Any, m: Any, k: int) -> None:
    body.explicitinertial, body.mass, body.inertia = True, m.body_mass[k], m.body_inertia[k]
    body.ipos, body.iquat, body.fullinertia = m.body_ipos[k], m.body_iquat[k], [np.nan] + [0] * 5
    body.ialt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT


def set_equality_data(equality: Any, m: Any, k: int) -> None:
    """Copy `eq_data`. A weld whose pose follows `qpos0` gets none, so that it is computed again."""
    data = m.eq_data[k].copy()
    if m.eq_type[k] == EqType.WELD and m.eq_objtype[k] != ObjType.SITE and data[WELD_FOLLOWS_QPOS0]:
        data[_WELD_RELPOSE], data[WELD_FOLLOWS_QPOS0] = 0, 0
    equality.data = data


class _SpecBuilder:
    def __init__(self, m: Any) -> None:
        self.m, self.spec, self.elements = m, mujoco.MjSpec(), dict[tuple[int, int], Any]()

    def register(self, kind: Any, k: int, element: Any) -> Any:
        """Give a new element the name of element k of this kind, and remember it."""
        element.name = mujoco.mj_id2name(self.m, kind, k) or ""
        self.elements[int(kind), k] = element
        return element

    def name_of(self, kind: Any, k: int) -> str:
        """The name by which to refer to an element. One without a name is given one."""
        if k < 0:
            return ""
        kind = _OBJ.mjOBJ_BODY if kind == _OBJ.mjOBJ_XBODY else kind
        if (element := self.elements.get((int(kind), k))) is None:
            type_name = mujoco.mju_type2Str(int(kind))
            raise ValueError(f"a sensor or a custom tuple refers to a {type_name}. Remove it.")
        element.name = element.name or f"unnamed {k}"
        return str(element.name)

    def add_bodies_and_joints(self) -> None:
        m, bodies = self.m, [self.spec.worldbody]
        self.elements[int(_OBJ.mjOBJ_BODY), 0] = bodies[0]
        for k in range(1, m.nbody):
            body = bodies[m.body_parentid[k]].add_body(mocap=bool(m.body_mocapid[k] >= 0))
            set_inertia(
                _copy_attributes(self.register(_OBJ.mjOBJ_BODY, k, body), m, "body", k), m, k
            )
            bodies.append(body)
        bodies[0].userdata = m.body_user[0]
        for root, policy in zip(m.tree_bodyadr, m.tree_sleep_policy, strict=True):
            if policy >= mujoco.mjtSleepPolicy.mjSLEEP_NEVER.value:  # the lower ones are computed
                bodies[root].sleep = mujoco.mjtSleepPolicy(policy)
        for k, (dof, qposadr) in enumerate(zip(m.jnt_dofadr, m.jnt_qposadr, strict=True)):
            joint = self.register(_OBJ.mjOBJ_JOINT, k, bodies[m.jnt_bodyid[k]].add_joint())
            _copy_attributes(_copy_attributes(joint, m, "jnt", k), m, "dof", dof)
            joint.stiffness = _polynomial(m, "jnt_stiffness", k)
            joint.damping = _polynomial(m, "dof_damping", dof)
            if joint.type in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE):
                joint.ref, joint.springref = m.qpos0[qposadr], m.qpos_spring[qposadr]

    def add_geoms_sites_and_cameras(self) -> None:
        m = self.m
        bodies = [self.elements[int(_OBJ.mjOBJ_BODY), k] for k in range(m.nbody)]
        for k in range(m.ngeom):
            geom = self.register(_OBJ.mjOBJ_GEOM, k, bodies[m.geom_bodyid[k]].add_geom())
            if _copy_attributes(geom, m, "geom", k).type == GeomType.MESH:
                geom.meshname = self.name_of(_OBJ.mjOBJ_MESH, m.geom_dataid[k])
                mesh_assets.restore_geom_pose(geom, m, m.geom_dataid[k])
            elif geom.type == GeomType.HFIELD:
                geom.hfieldname = self.name_of(_OBJ.mjOBJ_HFIELD, m.geom_dataid[k])
            if m.geom_fluid[k, 0]:
                geom.fluid_ellipsoid, geom.fluid_coefs = m.geom_fluid[k, 0], m.geom_fluid[k, 1:6]
        for k in range(m.nsite):
            site = self.register(_OBJ.mjOBJ_SITE, k, bodies[m.site_bodyid[k]].add_site())
            _copy_attributes(site, m, "site", k).meshname = self.name_of(
                _OBJ.mjOBJ_MESH, m.site_dataid[k]
            )
        for k in range(m.ncam):
            camera = self.register(_OBJ.mjOBJ_CAMERA, k, bodies[m.cam_bodyid[k]].add_camera())
            _copy_attributes(camera, m, "cam", k).targetbody = self.name_of(
                _OBJ.mjOBJ_BODY, m.cam_targetbodyid[k]
            )
            if m.cam_sensorsize[k].any():
                camera.focal_length, camera.principal_length = np.split(m.cam_intrinsic[k], 2)
                camera.fovy = mujoco.MjSpec().worldbody.add_camera().fovy  # back to the default

    def add_assets(self) -> None:
        m = self.m
        for k in range(m.nmesh):
            self.register(_OBJ.mjOBJ_MESH, k, self.spec.add_mesh(**mesh_assets.attributes(m, k)))
            self.name_of(_OBJ.mjOBJ_MESH, k)
        for k in range(m.nhfield):
            shape = {"nrow": m.hfield_nrow[k], "ncol": m.hfield_ncol[k], "size": m.hfield_size[k]}
            field = self.register(_OBJ.mjOBJ_HFIELD, k, self.spec.add_hfield(**shape))
            field.userdata = m.hfield_data[m.hfield_adr[k] :][: field.nrow * field.ncol]
            self.name_of(_OBJ.mjOBJ_HFIELD, k)

    def add_contact_pairs(self) -> None:
        m, spec, name = self.m, self.spec, self.name_of
        for k, geoms in enumerate(zip(m.pair_geom1, m.pair_geom2, strict=True)):
            pair = _copy_attributes(
                self.register(_OBJ.mjOBJ_PAIR, k, spec.add_pair()), m, "pair", k
            )
            pair.geomname1, pair.geomname2 = (name(_OBJ.mjOBJ_GEOM, g) for g in geoms)
        for signature in m.exclude_signature:
            first, second = (name(_OBJ.mjOBJ_BODY, b) for b in divmod(int(signature), 1 << 16))
            spec.add_exclude(bodyname1=first, bodyname2=second)

    def add_tendons(self) -> None:
        m, spec = self.m, self.spec
        for k in range(m.ntendon):
            tendon = _copy_attributes(
                self.register(_OBJ.mjOBJ_TENDON, k, spec.add_tendon()), m, "tendon", k
            )
            tendon.stiffness = _polynomial(m, "tendon_stiffness", k)
            tendon.damping = _polynomial(m, "tendon_damping", k)
            for w in range(m.tendon_adr[k], m.tendon_adr[k] + m.tendon_num[k]):
                self.add_wrap(tendon, w)

    def add_equalities(self) -> None:
        m, spec, name = self.m, self.spec, self.name_of
        object_types = {EqType.JOINT: _OBJ.mjOBJ_JOINT, EqType.TENDON: _OBJ.mjOBJ_TENDON}
        for k in range(m.neq):
            equality = _copy_attributes(
                self.register(_OBJ.mjOBJ_EQUALITY, k, spec.add_equality()), m, "eq", k
            )
            equality.objtype = _OBJ(m.eq_objtype[k])
            kind = object_types.get(m.eq_type[k], equality.objtype)
            equality.name1, equality.name2 = name(kind, m.eq_obj1id[k]), name(kind, m.eq_obj2id[k])
            set_equality_data(equality, m, k)

    def add_wrap(self, tendon: Any, w: int) -> None:
        m, kinds, target = self.m, mujoco.mjtWrap, self.m.wrap_objid[w]
        if m.wrap_type[w] == kinds.mjWRAP_JOINT:
            tendon.wrap_joint(self.name_of(_OBJ.mjOBJ_JOINT, target), m.wrap_prm[w])
        elif m.wrap_type[w] == kinds.mjWRAP_SITE:
            tendon.wrap_site(self.name_of(_OBJ.mjOBJ_SITE, target)).capstan = m.wrap_capstan[w]
        elif m.wrap_type[w] == kinds.mjWRAP_PULLEY:
            tendon.wrap_pulley(m.wrap_prm[w])
        else:
            side = self.name_of(_OBJ.mjOBJ_SITE, round(m.wrap_prm[w]))
            tendon.wrap_geom(self.name_of(_OBJ.mjOBJ_GEOM, target), side).capstan = m.wrap_capstan[
                w
            ]

    def add_actuators(self) -> None:
        m, spec = self.m, self.spec
        targets = {TrnType.TENDON: _OBJ.mjOBJ_TENDON, TrnType.BODY: _OBJ.mjOBJ_BODY}
        targets |= dict.fromkeys((TrnType.SITE, TrnType.SLIDERCRANK), _OBJ.mjOBJ_SITE)
        for k, (target, reference) in enumerate(m.actuator_trnid):
            actuator = _copy_attributes(
                self.register(_OBJ.mjOBJ_ACTUATOR, k, spec.add_actuator()), m, "actuator", k
            )
            actuator.damping = _polynomial(m, "actuator_damping", k)
            actuator.target = self.name_of(
                targets.get(m.actuator_trntype[k], _OBJ.mjOBJ_JOINT), target
            )
            actuator.nsample, actuator.interp = m.actuator_history[k]
            role = "slidersite" if m.actuator_trntype[k] == TrnType.SLIDERCRANK else "refsite"
            setattr(actuator, role, self.name_of(_OBJ.mjOBJ_SITE, reference))

    def add_sensors_and_keyframes(self) -> None:
        m, spec = self.m, self.spec
        for k in range(m.nsensor):
            sensor = _copy_attributes(
                self.register(_OBJ.mjOBJ_SENSOR, k, spec.add_sensor()), m, "sensor", k
            )
            sensor.nsample, sensor.interp = m.sensor_history[k]
            sensor.objname = self.name_of(m.sensor_objtype[k], m.sensor_objid[k])
            sensor.refname = self.name_of(m.sensor_reftype[k], m.sensor_refid[k])
        for k in range(m.nkey):
            _copy_attributes(self.register(_OBJ.mjOBJ_KEY, k, spec.add_key()), m, "key", k)

    def add_custom_data(self) -> None:
        m, spec = self.m, self.spec
        for k, (start, size) in enumerate(zip(m.numeric_adr, m.numeric_size, strict=True)):
            numbers = spec.add_numeric(data=m.numeric_data[start : start + size], size=size)
            self.register(_OBJ.mjOBJ_NUMERIC, k, numbers)
        for k, start in enumerate(m.text_adr):
            text = bytes(m.text_data)[start:].partition(b"\0")[0].decode()
            self.register(_OBJ.mjOBJ_TEXT, k, spec.add_text(data=text))
        for k, (start, size) in enumerate(zip(m.tuple_adr, m.tuple_size, strict=True)):
            entries = slice(start, start + size)
            kinds, numbers = m.tuple_objtype[entries].tolist(), m.tuple_objprm[entries].tolist()
            names = list(map(self.name_of, kinds, m.tuple_objid[entries]))
            added = spec.add_tuple(objtype=kinds, objname=names, objprm=numbers)
            self.register(_OBJ.mjOBJ_TUPLE, k, added)


def decompile(m: Any) -> Any:
    """Raises `ValueError` for what a spec cannot hold."""
    if m.nplugin:
        raise ValueError("it has a plugin. Remove the plugin.")
    builder = _SpecBuilder(m)
    spec = builder.spec
    spec.modelname = bytes(m.names).partition(b"\0")[0].decode()
    spec.compiler.degree = False
    spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE
    spec.compiler.LRopt.mode = mujoco.mjtLRMode.mjLRMODE_NONE  # the ranges are copied
    for name in dir(spec.option):
        if not name.startswith("_") and hasattr(m.opt, name):
            setattr(spec.option, name, getattr(m.opt, name))
    for name in (name for name in dir(spec) if name.startswith("nuser")):
        if getattr(m, name):
            setattr(spec, name, getattr(m, name))
    builder.add_assets()
    builder.add_bodies_and_joints()
    builder.add_geoms_sites_and_cameras()
    builder.add_contact_pairs()
    builder.add_tendons()
    builder.add_equalities()
    builder.add_actuators()
    builder.add_sensors_and_keyframes()
    builder.add_custom_data()
    return spec
