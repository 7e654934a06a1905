"""Write a system as MJCF, with every number exact.

The changes go into the MJCF that was loaded. Without one, or if it cannot hold them, the file is
rebuilt from the compiled model. Either way it is loaded and compared before it is saved.
"""

from __future__ import annotations

import contextlib
import copy
import os
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from kinegrad import archives
from kinegrad.dynamics import rebuilding, support
from kinegrad.dynamics.constants import DERIVED
from kinegrad.dynamics.contact.pairs import pair_table
from kinegrad.dynamics.looks import Origin
from kinegrad.dynamics.parameters import FIELDS, holder_of
from kinegrad.dynamics.system import System
from kinegrad.errors import ModelError

_WRITTEN = tuple(name for name in FIELDS if name not in DERIVED or name == "eq_data")
_SHAPE_INERTIA = ("body_mass", "body_i", "geom_pos", "geom_quat", "geom_size")  # prefixes


def _origin(sys: System) -> Origin:
    if sys.structure.looks is None or sys.structure.motion_softening:
        raise ModelError("MJCF cannot hold a softened model. Use sys.replace(softening=None).")
    return sys.structure.looks.origin


def save(sys: System, path: Path, comment: str = "") -> Path:
    archives.check_destination(path, "model.xml")
    loaded, source = _origin(sys)
    wanted, text = copy.copy(loaded), None
    changed = _apply(sys, wanted)
    if source is not None:
        with contextlib.suppress(ValueError):
            text = _finished(sys, _edited(source, sys, changed, path.parent), wanted, comment)
    try:
        text = text or _finished(sys, rebuilding.spec_of(wanted), wanted, comment)
    except ValueError as error:
        raise ModelError(f"MJCF cannot hold this model: {' '.join(str(error).split())}") from None
    with archives.replacing(path) as file:
        file.write(text.encode())
    return path


def to_spec(sys: System) -> Any:
    wanted = copy.copy(_origin(sys).model)
    _apply(sys, wanted)
    spec = rebuilding.spec_of(wanted)
    _exclude_unused_pairs(sys, spec, wanted)
    return spec


def _field(m: Any, name: str) -> Any:
    return getattr(holder_of(m, name), name)


def _apply(sys: System, m: Any) -> list[str]:
    """Give `m` the system's options and parameters, and name those that were different."""
    m.opt.timestep, m.opt.disableflags = sys.timestep, sys.disableflags
    m.opt.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{sys.integrator.upper()}")
    changed = []
    for name in _WRITTEN:
        ours, theirs = np.asarray(getattr(sys, name)), np.asarray(_field(m, name))
        if (differs := ours != theirs.astype(ours.dtype)).any():
            changed.append(name)
            setattr(holder_of(m, name), name, np.where(differs, ours, theirs)[()])
    return changed


def _edited(source: Any, sys: System, changed: list[str], folder: Path) -> Any:
    spec = mujoco.MjSpec.from_file(str(source)) if isinstance(source, Path) else source.copy()
    m = spec.compile()
    if any(name.startswith(_SHAPE_INERTIA) for name in changed):
        for body in spec.bodies[1:]:
            rebuilding.set_inertia(body, m, body.id)
        spec.compiler.settotalmass = -1
        spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO
        m = spec.compile()
    _apply(sys, m)
    spec.copy_back(m)
    for kind, assets in (("meshdir", [*spec.meshes, *spec.hfields]), ("texturedir", spec.textures)):
        if any(asset.file for asset in assets):
            home = Path(spec.modelfiledir, getattr(spec, kind)).resolve()
            near = home.is_relative_to(folder.resolve())
            setattr(spec, kind, os.path.relpath(home, folder.resolve()) if near else str(home))
    spec.modelfiledir = f"{folder.resolve()}{os.sep}"
    return spec


def _finished(sys: System, spec: Any, wanted: Any, comment: str) -> str:
    _exclude_unused_pairs(sys, spec, wanted)
    spec.compiler.savecompiled, spec.compiler.fusestatic = False, False
    spec.comment = "\n".join(filter(None, [spec.comment, comment.replace("--", "- -")]))
    text = str(spec.to_xml())
    again = mujoco.MjSpec.from_string(text)
    again.modelfiledir = spec.modelfiledir
    _compare(again.compile(), wanted)
    return text


def _exclude_unused_pairs(sys: System, spec: Any, m: Any) -> None:
    """Make the file say what `collisions=` did at load."""
    kept = {*map(tuple, sys.structure.contact_pairs[:, :2])}
    dropped = {*map(tuple, pair_table(m, "all")[:, :2])} - kept
    if dropped and not kept:
        spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
        return
    for pair, *geoms in zip(list(spec.pairs), m.pair_geom1, m.pair_geom2, strict=True):
        if dropped & {tuple(geoms), tuple(geoms[::-1])}:
            spec.delete(pair)
    bodies = spec.bodies
    for pair in sorted({tuple(sorted(m.geom_bodyid[list(geoms)])) for geoms in dropped}):
        for k in pair:
            bodies[k].name = bodies[k].name or f"body {k}"
        spec.add_exclude(bodyname1=bodies[pair[0]].name, bodyname2=bodies[pair[1]].name)


def _compare(found: Any, wanted: Any) -> None:
    for name in _WRITTEN:
        if name.startswith(("pair_", "eq_data")):
            continue
        a, b = (np.array(_field(m, name), ndmin=1) for m in (found, wanted))
        if a.shape == b.shape and name.endswith(("quat", "axis")):
            b *= np.sign(np.sum(a * b, -1, keepdims=True)) / np.linalg.norm(b, axis=-1)[:, None]
        if a.shape == b.shape and name in ("geom_pos", "geom_quat", "geom_size"):
            # MuJoCo finds the frame of a mesh again, from its vertices.
            a, b = (x[wanted.geom_dataid < 0] for x in (a, b))
        if a.shape != b.shape or not np.allclose(a, b, 1e-9, 1e-12):
            raise ValueError(f"{name} would not keep its values. Leave it out of the changes.")
    if support.integrator_name(found) != support.integrator_name(wanted):
        raise ValueError("its integrator would change.")
