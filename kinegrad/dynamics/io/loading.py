"""From a file, a MuJoCo object or a built-in name to a `System`."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kinegrad import checks
from kinegrad.dynamics.collision.capacity import default_max_contacts
from kinegrad.dynamics.collision.pairs import COLLISIONS, pair_table
from kinegrad.dynamics.collision.shapes.hull_tables import hull_tables
from kinegrad.dynamics.io import size_limits, speed_limits
from kinegrad.dynamics.io.includes import model_files
from kinegrad.dynamics.model import appearance
from kinegrad.dynamics.model.parameters import FIELDS, find_pins, holder_of
from kinegrad.dynamics.model.source import ModelSource, mjcf_of, read_spec
from kinegrad.dynamics.model.structure import SIZES, TABLES, Structure
from kinegrad.dynamics.simulation import check_system
from kinegrad.dynamics.system import System
from kinegrad.errors import ModelError, UnsupportedError

_MODELS = Path(__file__).parent / "builtin_models"
_LISTED_PROBLEMS = 4
_NAMED_KINDS = {
    "body": "nbody",
    "joint": "njnt",
    "site": "nsite",
    "geom": "ngeom",
    "actuator": "nu",
    "keyframe": "nkey",
    "tendon": "ntendon",
    "equality": "neq",
    "sensor": "nsensor",
}


def builtin_models() -> dict[str, Path]:
    """The name and the MJCF file of each built-in model."""
    return {path.stem: path for path in sorted(_MODELS.glob("*.xml"))}


def load(
    source: Any,
    *,
    collisions: str = "all",
    floating_base: bool = False,
    floor: bool = False,
    package_dirs: Sequence[str | os.PathLike[str]] | None = None,
    actuated: Sequence[str] | None = None,
    armature: float | None = None,
) -> System:
    """Load an MJCF or URDF file, a `mujoco.MjModel`, a `mujoco.MjSpec` or a built-in model.

    collisions: "all", "world" (none within a robot) or "none".
    Raises `UnsupportedError` for any feature that would change the motion and is not simulated,
    and for a model of over 1,000 objects or with a mechanism of over 400 dofs.

    These apply only to a URDF:
    floating_base: give the base link a free joint.
    floor: add a plane at z = 0.
    package_dirs: folders that are, or hold, the packages that mesh paths name.
    actuated: the joints that get a motor, in the order of `ctrl`. By default, every revolute,
        continuous and prismatic joint that mimics no other.
    armature [kg m² or kg]: the inertia of each motor at its joint, which a URDF cannot state.
    """
    # These import MuJoCo, which only loading needs.
    from kinegrad.dynamics.io import derived_tables, unsupported, urdf

    m = read_model(
        source,
        collisions=collisions,
        floating_base=floating_base,
        floor=floor,
        package_dirs=package_dirs,
        actuated=actuated,
        armature=armature,
    )
    size_limits.check_counts(m, collisions)
    if problems := unsupported.unsupported_features(m, collisions):
        if len(problems) > _LISTED_PROBLEMS:
            problems[_LISTED_PROBLEMS:] = [f"There are {len(problems) - _LISTED_PROBLEMS} more."]
        raise UnsupportedError("\n".join(problems))

    values = {name: np.array(getattr(holder_of(m, name), name)) for name in FIELDS}
    pairs = pair_table(m, collisions)
    leaves = jax.device_put(values)
    is_urdf = isinstance(source, str | os.PathLike) and urdf.is_urdf(_find_file(source))
    visuals = urdf.read_visuals(_find_file(source), m, package_dirs) if is_urdf else ()
    tables = {name: getattr(m, name) for name in TABLES} | derived_tables.derived_tables(m)
    sweeps = 0 if unsupported.has_primal_noslip(m) else int(m.opt.noslip_iterations)
    structure = Structure(
        sizes={name: int(getattr(m, name)) for name in SIZES},
        tables={name: _read_only(table) for name, table in tables.items()},
        names={
            kind: tuple(getattr(m, kind)(k).name for k in range(getattr(m, size)))
            for kind, size in _NAMED_KINDS.items()
        },
        pins=find_pins(values, has_contact=len(pairs) > 0),
        timestep=float(m.opt.timestep),
        integrator=unsupported.integrator_name(m),
        disableflags=int(m.opt.disableflags),
        disableactuator=int(m.opt.disableactuator),
        contact_pairs=pairs,
        hulls=hull_tables(m, np.unique(pairs[:, :2])),
        max_contacts=0,
        softening=None,
        elliptic=bool(m.opt.cone),
        fricmix=int(m.opt.fricmix),
        solmix=int(m.opt.solmix),
        noslip=bool(m.opt.noslip_iterations),
        noslip_sweeps=sweeps,
        noslip_tolerance=m.opt.noslip_tolerance if sweeps else 0.0,
        total_inertia=m.stat.meaninertia * max(m.nv, 1) if sweeps else 0.0,
        looks=appearance.of_model(m, visuals, leaves, _model_source(source, m, is_urdf)),
        speed_limits=speed_limits.read_speed_limits(m),
    )
    size_limits.check_mechanisms(structure)
    na = max((line.stop for line in structure.delay_lines.values()), default=m.na)
    sizes, slots = {**structure.sizes, "na": na}, default_max_contacts(structure)
    structure = dataclasses.replace(structure, sizes=sizes, max_contacts=slots)
    return System(structure, **leaves)


def to_spec(sys: System) -> Any:
    """A `mujoco.MjSpec` of the system as it is now, to add a scene to and load again.

    It holds the physics, the shapes of geoms and the cameras. It lacks lights, materials, textures
    and the visual shapes of a URDF. Raises `ModelError` for a field that a spec cannot hold.
    """
    from kinegrad.dynamics.io import saving

    check_system(sys)
    return saving.to_spec(sys)


def _model_source(source: Any, m: Any, is_urdf: bool) -> ModelSource:
    if source is m:  # copy it, because the caller may go on editing it
        return ModelSource(copy.copy(m), None)
    if is_urdf:
        return ModelSource(m, None)
    if isinstance(source, str | os.PathLike):
        source = read_spec(_find_file(source))
    return ModelSource(m, mjcf_of(source, m))


def _read_only(table: np.ndarray) -> np.ndarray:
    frozen = table.copy()
    frozen.flags.writeable = False
    return frozen


def read_model(source: Any, *, collisions: str = "all", **urdf_options: Any) -> Any:
    """The `mujoco.MjModel` that `load` builds its system from, for the same arguments.

    `collisions` disables no pair in it: "none" only leaves out a URDF's collision meshes.
    """
    import mujoco

    from kinegrad.dynamics.io import urdf

    if collisions not in COLLISIONS:
        raise checks.unknown_name("collisions setting", collisions, COLLISIONS)
    options = urdf.UrdfOptions(**urdf_options)
    path = None if isinstance(source, mujoco.MjSpec | mujoco.MjModel) else _find_file(source)
    if path and urdf.first_tag(path) == "sdf":
        raise ModelError(
            f"{path}: The top element is <sdf>, so this is an SDF file (Gazebo's SDFormat), which "
            "kinegrad does not read. Give the robot's URDF or MJCF, or convert the file to one."
        )
    if path and urdf.is_urdf(path):
        return urdf.read_urdf(path, options, meshes=collisions != "none")
    options.check_unused()
    return source if isinstance(source, mujoco.MjModel) else _compile_mjcf(source, path)


def _compile_mjcf(spec: Any, path: Path | None) -> Any:
    """Compile the file at `path` or, if there is none, the `mujoco.MjSpec`."""
    import mujoco

    for file in model_files(path) if path else ():  # `model_files` raises on a cycle
        if 0 in file.read_bytes()[:4]:
            raise ModelError(f"{file} is in UTF-16, which MuJoCo cannot read. Save it as UTF-8.")
    try:
        m = mujoco.MjModel.from_xml_path(str(path)) if path else spec.compile()
        bytes(m.names).decode()
        return m
    except UnicodeDecodeError:
        raise ModelError(f"{path} has a name that is not in UTF-8. Save it as UTF-8.") from None
    except (ValueError, mujoco.FatalError) as error:
        reason = " ".join(str(error).split())
        message = f"{path or 'The MjSpec'} is not valid MJCF: {reason}. Correct it and load again."
        raise ModelError(message) from None


def _find_file(source: Any) -> Path:
    names = ", ".join(builtin_models())
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"Cannot load {type(source).__name__}. Give an MJCF or URDF path, a mujoco.MjModel, "
            f"a mujoco.MjSpec, or one of: {names}."
        )
    if isinstance(source, str) and source.lstrip().startswith("<"):
        raise ModelError(
            "This is XML, not a path. Save it to a file or, if it is MJCF, load "
            "mujoco.MjSpec.from_string(text)."
        )
    if source in builtin_models():
        return builtin_models()[str(source)]
    path = Path(source).expanduser()
    try:
        path.open("rb").close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(
            f"Cannot read '{path}': {reason}. Give an MJCF or URDF file, or one of: {names}."
        ) from None
    return path
