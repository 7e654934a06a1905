"""Write a system as MJCF, or as a `mujoco.MjSpec`, with the same physics.

A saved file is the MJCF as it was at load, edited to hold the system's values. If there was no
MJCF, or it cannot hold those values, the file is decompiled from the compiled model, as a spec
always is. Either result is then compiled and compared with the system, field by field.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from kinegrad import archives
from kinegrad.dynamics.collision.pairs import pair_table
from kinegrad.dynamics.io import decompiling, differences, mesh_assets
from kinegrad.dynamics.model import source
from kinegrad.dynamics.model.enums import EqType, GeomType, JointType, ObjType
from kinegrad.dynamics.model.parameters import FIELDS, holder_of
from kinegrad.dynamics.system import System
from kinegrad.errors import ModelError

_INVWEIGHTS = tuple(name for name in FIELDS if name.endswith("invweight0"))
_WRITTEN_FIELDS = tuple(name for name in FIELDS if name not in (*_INVWEIGHTS, "actuator_acc0"))
# Prefixes of the fields after whose change each body's inertia is written out explicitly.
_SHAPE_INERTIA = ("body_mass", "body_i", "geom_pos", "geom_quat", "geom_size")
_LISTED_FIELDS = 4
_HINTS = {
    "eq_data": "If the MjModel was edited, call mujoco.mj_setConst before loading it.",
    "body_simple": 'In the model that is loaded, give the changed body simple="false".',
}


def save(sys: System, path: Path, comment: str = "") -> Path:
    """Asset files go into the folder `<stem>_assets` beside `path`."""
    archives.check_destination(path, "model.xml")
    mjcf, folder = _origin(sys).mjcf, f"{path.stem}_assets"
    expected, text, files = _expected_model(sys), "", tuple[source.AssetFile, ...]()
    if mjcf and not (mjcf.files and archives.is_stream(path)):
        with contextlib.suppress(ValueError):
            spec = _edited_spec(source.parse(mjcf, folder), sys, expected)
            text, files = _checked_xml(sys, spec, expected, comment, ignored=[]), mjcf.files
    if not text:
        with _as_model_error("MJCF"):
            spec = _decompiled_spec(expected)
            text = _checked_xml(sys, spec, expected, comment, differences.VISUAL_FIELDS.split())
    _write_assets(path.parent / folder, files)
    with archives.atomic_write(path) as file:
        file.write(text.encode())
    return path


def to_spec(sys: System) -> Any:
    expected = _expected_model(sys)
    with _as_model_error("An MjSpec"):
        spec = _decompiled_spec(expected)
        ignored = _fix_after_compiling(sys, spec, expected)
        _check_round_trip(
            sys, spec.copy().compile(), expected, ignored + differences.VISUAL_FIELDS.split()
        )
    return spec


@contextlib.contextmanager
def _as_model_error(holder: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        reason = " ".join(str(error).removeprefix("Error:").split())
        raise ModelError(f"{holder} cannot hold this model: {reason}") from None


def _origin(sys: System) -> source.ModelSource:
    if sys.structure.looks is None or sys.structure.motion_softening:
        raise ModelError("MJCF cannot hold a softened model. Use sys.replace(softening=None).")
    if sys.impacts:
        raise ModelError("MJCF cannot hold continuous impacts. Use sys.replace(impacts=None).")
    return sys.structure.looks.origin


def _write_assets(folder: Path, files: Sequence[source.AssetFile]) -> None:
    """Each file's name holds a digest of its content, so an earlier model's assets survive."""
    for name, content in dict(files).items():
        if folder.exists() and not folder.is_dir():
            raise ModelError(f"The assets need the folder '{folder}', which is a file. Move it.")
        folder.mkdir(exist_ok=True)
        with archives.atomic_write(folder / name) as file:
            file.write(content)


def _field(m: Any, name: str) -> Any:
    return getattr(holder_of(m, name), name)


def _expected_model(sys: System) -> Any:
    """The loaded MjModel, with the system's values.

    A value that is unchanged in the system's precision keeps the float64 that was loaded.
    """
    m = copy.copy(_origin(sys).model)
    m.opt.timestep, m.opt.disableflags = sys.timestep, sys.disableflags
    m.opt.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{sys.integrator.upper()}")
    m.body_simple = sys.body_simple
    for name in _WRITTEN_FIELDS:
        current, loaded = np.asarray(getattr(sys, name)), np.asarray(_field(m, name))
        if (differs := current != loaded.astype(current.dtype)).any():
            setattr(holder_of(m, name), name, np.where(differs, current, loaded)[()])
    _align_unread_poses(m)
    return m


def _align_unread_poses(m: Any) -> None:
    """Set the poses of free bodies that the motion does not read to `qpos0`.

    MJCF gives a free body one pose, where MjModel has three. The motion reads only `qpos0`, and
    `qpos_spring` if there is a spring.
    """
    for k in np.flatnonzero(m.jnt_type == JointType.FREE):
        qpos_indices, body = m.jnt_qposadr[k] + np.arange(7), m.jnt_bodyid[k]
        m.qpos0[qpos_indices[3:]] /= np.linalg.norm(m.qpos0[qpos_indices[3:]])
        m.body_pos[body], m.body_quat[body] = np.split(m.qpos0[qpos_indices], [3])
        if not m.jnt_stiffness[k] and not m.jnt_stiffnesspoly[k].any():
            m.qpos_spring[qpos_indices] = m.qpos0[qpos_indices]


def _normalise_terrain(m: Any) -> None:
    """Stretch heights to run from 0 to 1, as compiling does, and keep the surface the same.

    The height field's size and the positions of its geoms compensate.
    """
    sensed = differences.sensed_frames(m, mujoco.mjtObj.mjOBJ_GEOM)
    for k in range(m.nhfield):
        heights = m.hfield_data[m.hfield_adr[k] :][: m.hfield_nrow[k] * m.hfield_ncol[k]]
        low, span = float(heights.min()), float(np.ptp(heights.astype(float)))
        rise = low * m.hfield_size[k, 2]
        heights[:] = (heights.astype(float) - low) / (span or 1.0)
        m.hfield_size[k, 2:] = m.hfield_size[k, 2] * (span or 1.0), m.hfield_size[k, 3] + rise
        for g in np.flatnonzero((m.geom_type == GeomType.HFIELD) & (m.geom_dataid == k)):
            if rise and g in sensed:
                raise ValueError(
                    "a sensor reads the frame of a terrain whose hfield_data does not start at 0. "
                    "Put the sensor on a site."
                )
            m.geom_pos[g] += rise * mesh_assets.rotation_matrix(m.geom_quat[g])[:, 2]
            m.geom_size[g, 2] = m.hfield_size[k, 2] / 4 + m.hfield_size[k, 3] / 2


def _decompiled_spec(expected: Any) -> Any:
    """This also changes `expected`, to the form that a spec compiles to."""
    _normalise_terrain(expected)
    return decompiling.decompile(expected)


def _edited_spec(spec: Any, sys: System, expected: Any) -> Any:
    """Edit the spec that was loaded, so that it holds the system's values."""
    loaded = _origin(sys).model
    changed = [
        n for n in _WRITTEN_FIELDS if not np.array_equal(_field(expected, n), _field(loaded, n))
    ]
    m = spec.compile()
    if any(name.startswith(_SHAPE_INERTIA) for name in changed):
        for body in spec.bodies[1:]:
            decompiling.set_inertia(body, m, body.id)
        spec.compiler.settotalmass = -1
        spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
    _write_uncopied(spec, expected, changed)
    # Compiling recomputes some fields from the first pass's changes, such as a tendon's rest
    # length. The second pass restores those.
    for _ in range(2):
        m = spec.compile()
        m.opt.timestep, m.opt.integrator = expected.opt.timestep, expected.opt.integrator
        for name in (*_WRITTEN_FIELDS, "key_qpos", "key_mpos", "key_mquat"):
            if name != "eq_data":
                setattr(holder_of(m, name), name, _field(expected, name))
        spec.copy_back(m)
    if "eq_data" in changed:
        for equality in spec.equalities:
            decompiling.set_equality_data(equality, expected, equality.id)
    return spec


def _write_uncopied(spec: Any, m: Any, changed: list[str]) -> None:
    """Write the changes that `MjSpec.copy_back` skips."""
    if "body_gravcomp" in changed:
        for body in spec.bodies[1:]:
            body.gravcomp = m.body_gravcomp[body.id]
    if "jnt_actfrcrange" in changed:
        for joint in spec.joints:
            joint.actfrcrange = m.jnt_actfrcrange[joint.id]
            joint.actfrclimited = int(m.jnt_actfrclimited[joint.id])
    for name in {"actuator_delay", "actuator_cranklength", "actuator_lengthrange"} & {*changed}:
        for actuator in spec.actuators:
            setattr(actuator, name.partition("_")[2], getattr(m, name)[actuator.id])
    if "sensor_delay" in changed:
        for sensor in spec.sensors:
            sensor.delay = m.sensor_delay[sensor.id]
    if "geom_fluid" in changed:
        for geom in spec.geoms:
            geom.fluid_ellipsoid, geom.fluid_coefs = (
                m.geom_fluid[geom.id, 0],
                m.geom_fluid[geom.id, 1:6],
            )
    if {"actuator_gainprm", "actuator_biasprm"} & {*changed}:  # only a servo inherits a range
        for actuator in (actuator for actuator in spec.actuators if actuator.inheritrange):
            actuator.inheritrange = 0
            actuator.ctrlrange = m.actuator_ctrlrange[actuator.id]
            actuator.actrange = m.actuator_actrange[actuator.id]


def _eq_data_tolerance(sys: System) -> float:
    return 1e-5 if sys.eq_data.dtype == np.float32 else 1e-11


def _fix_after_compiling(sys: System, spec: Any, expected: Any) -> list[str]:
    """Make the edits that only a trial compilation shows to be needed.

    Returns the fields that differ on purpose.
    """
    actual, bodies, equalities = spec.copy().compile(), spec.bodies, spec.equalities
    for k in np.flatnonzero((actual.body_simple > 0) & (expected.body_simple == 0)).tolist():
        bodies[k].simple = False
    # A body may no longer compile as simple. That is harmless if its invweight0 is unchanged.
    same_invweight = np.isclose(actual.body_invweight0, sys.body_invweight0, 1e-4, 1e-9).all(1)
    expected.body_simple[same_invweight & (actual.body_simple == 0)] = 0
    welds = (expected.eq_type == EqType.WELD) & (expected.eq_objtype != ObjType.SITE)
    differs = np.abs(actual.eq_data - expected.eq_data).max(1, initial=0) > _eq_data_tolerance(sys)
    for k in np.flatnonzero(welds & differs).tolist():  # the user set the pose, as for a grasp
        expected.eq_data[k, decompiling.WELD_FOLLOWS_QPOS0] = 0
        decompiling.set_equality_data(equalities[k], expected, k)
    if actual.narena < expected.narena:
        spec.memory = expected.narena
    return _exclude_unused_pairs(sys, spec, expected)


def _checked_xml(sys: System, spec: Any, expected: Any, comment: str, ignored: list[str]) -> str:
    ignored = ignored + _fix_after_compiling(sys, spec, expected)
    spec.compiler.savecompiled, spec.compiler.fusestatic = False, False
    spec.comment = "\n".join(filter(None, [spec.comment, comment.replace("--", "- -")]))
    text = str(spec.to_xml())
    _check_round_trip(
        sys, mujoco.MjModel.from_xml_string(text, dict(spec.assets)), expected, ignored
    )
    return text


def _collision_pairs(m: Any) -> set[tuple[int, ...]]:
    return {*map(tuple, pair_table(m, "all")[:, :2])}


def _exclude_unused_pairs(sys: System, spec: Any, m: Any) -> list[str]:
    """Exclude the pairs that `collisions=` dropped. Returns the fields that this changes."""
    used = {*map(tuple, sys.structure.contact_pairs[:, :2])}
    dropped = _collision_pairs(m) - used
    if dropped and not used:
        spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
        return ["opt.disableflags"]
    for pair, *geoms in zip(list(spec.pairs), m.pair_geom1, m.pair_geom2, strict=True):
        if dropped & {tuple(geoms), tuple(geoms[::-1])}:
            spec.delete(pair)
    bodies = spec.bodies
    for pair in sorted({tuple(sorted(m.geom_bodyid[list(geoms)])) for geoms in dropped}):
        for k in pair:
            bodies[k].name = bodies[k].name or f"body {k}"
        spec.add_exclude(bodyname1=bodies[pair[0]].name, bodyname2=bodies[pair[1]].name)
    return ["exclude_signature", "nexclude", "pair_*", "npair"] if dropped else []


def _contact_differences(sys: System, actual: Any, expected: Any) -> list[str]:
    """Compare the pairs that can touch, and the parameters of the explicit ones among them."""
    actual_pairs, expected_pairs = pair_table(actual, "all"), sys.structure.contact_pairs
    if not np.array_equal(actual_pairs[:, :3], expected_pairs[:, :3]):
        return ["the pairs of geoms that collide"]
    actual_rows, expected_rows = (
        table[table[:, 3] >= 0, 3] for table in (actual_pairs, expected_pairs)
    )
    return [
        name
        for name in dir(expected)
        if name.startswith("pair_") and name not in ("pair_geom1", "pair_geom2", "pair_signature")
        if not np.array_equal(
            getattr(actual, name)[actual_rows], getattr(expected, name)[expected_rows]
        )
    ]


def _stale_invweights(sys: System, actual: Any) -> list[str]:
    """The invweight0 fields that are still as loaded, although the masses have changed.

    They set how soft the constraints are, so they matter only in a model that has constraints.
    """
    m = _origin(sys).model
    has_friction = actual.dof_frictionloss.any() or actual.tendon_frictionloss.any()
    has_limits = actual.jnt_limited.any() or actual.tendon_limited.any()
    if not (has_friction or has_limits or actual.neq or len(sys.structure.contact_pairs)):
        return []
    return [
        name
        for name in _INVWEIGHTS
        if np.array_equal(
            current := np.asarray(getattr(sys, name)), getattr(m, name).astype(current.dtype)
        )
        and not np.allclose(current, getattr(actual, name), 1e-4, 1e-9)
    ]


def _check_round_trip(sys: System, actual: Any, expected: Any, ignored: list[str]) -> None:
    changed = differences.differences(actual, expected, ignored, _eq_data_tolerance(sys))
    if changed := changed or _contact_differences(sys, actual, expected):
        more = f" and {len(changed) - _LISTED_FIELDS} more" if len(changed) > _LISTED_FIELDS else ""
        hint = "".join(f" {_HINTS[name]}" for name in changed if name in _HINTS)
        raise ValueError(
            f"{', '.join(changed[:_LISTED_FIELDS])}{more} would change. "
            f"Give values that MJCF can express.{hint}"
        )
    if stale := _stale_invweights(sys, actual):
        raise ValueError(
            f"{', '.join(stale)} no longer fit the masses and placements. "
            "Bring them up to date with sys.replace(), with no arguments."
        )
