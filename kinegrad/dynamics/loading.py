"""From a file, a MuJoCo object or a built-in name to a `System`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kinegrad import checks
from kinegrad.dynamics.contact.pairs import COLLISIONS, default_max_contacts, pair_table
from kinegrad.dynamics.parameters import FIELDS, OPTIONS, find_pins
from kinegrad.dynamics.structure import SIZES, TABLES, Structure
from kinegrad.dynamics.system import System
from kinegrad.errors import ModelError, UnsupportedError

_MODELS = Path(__file__).parent / "models"
_LISTED_PROBLEMS = 4
_NAMED = {
    "body": "nbody",
    "joint": "njnt",
    "site": "nsite",
    "actuator": "nu",
    "keyframe": "nkey",
    "tendon": "ntendon",
    "equality": "neq",
}


def builtin_models() -> dict[str, Path]:
    """The name and the MJCF file of each built-in model."""
    return {path.stem: path for path in sorted(_MODELS.glob("*.xml"))}


def load(source: Any, *, collisions: str = "all") -> System:
    """Load an MJCF file, a `mujoco.MjModel`, a `mujoco.MjSpec` or a built-in model by name.

    collisions: "all", "world" (none within a robot) or "none".
    Raises `UnsupportedError` for any feature that would change the motion and is not simulated.
    """
    from kinegrad.dynamics import support  # imports MuJoCo, which only loading needs

    if collisions not in COLLISIONS:
        raise checks.unknown_name("collisions setting", collisions, COLLISIONS)
    m = read_model(source)
    if problems := support.unsupported_features(m, collisions):
        if len(problems) > _LISTED_PROBLEMS:
            problems[_LISTED_PROBLEMS:] = [f"There are {len(problems) - _LISTED_PROBLEMS} more."]
        raise UnsupportedError("\n".join(problems))

    values = {name: np.array(getattr(m.opt if name in OPTIONS else m, name)) for name in FIELDS}
    pairs = pair_table(m, collisions)
    structure = Structure(
        sizes={name: int(getattr(m, name)) for name in SIZES},
        tables={name: _frozen(getattr(m, name)) for name in TABLES},
        names={
            kind: tuple(getattr(m, kind)(k).name for k in range(getattr(m, size)))
            for kind, size in _NAMED.items()
        },
        pins=find_pins(values, has_contact=len(pairs) > 0),
        timestep=float(m.opt.timestep),
        integrator=support.integrator_name(m),
        disableflags=int(m.opt.disableflags),
        disableactuator=int(m.opt.disableactuator),
        contact_pairs=pairs,
        max_contacts=default_max_contacts(m),
        elliptic=bool(m.opt.cone),
        fricmix=int(m.opt.fricmix),
        noslip=bool(m.opt.noslip_iterations),
    )
    return System(structure, **jax.device_put(values))


def _frozen(table: np.ndarray) -> np.ndarray:
    copy = table.copy()
    copy.flags.writeable = False
    return copy


def read_model(source: Any) -> Any:
    """The `mujoco.MjModel` for anything that `load` takes."""
    import mujoco

    if isinstance(source, mujoco.MjModel):
        return source
    is_spec = isinstance(source, mujoco.MjSpec)
    path = None if is_spec else _find_file(source)
    try:
        return source.compile() if is_spec else mujoco.MjModel.from_xml_path(str(path))
    except (ValueError, mujoco.FatalError) as error:
        reason = " ".join(str(error).split())
        message = f"{path or 'The MjSpec'} is not valid MJCF: {reason}. Correct it and load again."
        raise ModelError(message) from None


def _find_file(source: Any) -> Path:
    names = ", ".join(builtin_models())
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"Cannot load {type(source).__name__}. Give an MJCF path, a mujoco.MjModel, "
            f"a mujoco.MjSpec, or one of: {names}."
        )
    if isinstance(source, str) and source.lstrip().startswith("<"):
        raise ModelError("This is XML, not a path. Load mujoco.MjSpec.from_string(text).")
    if source in builtin_models():
        return builtin_models()[str(source)]
    path = Path(source).expanduser()
    try:
        text = path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(
            f"Cannot read '{path}': {reason}. Give the path of an MJCF file, or one of: {names}."
        ) from None
    if re.search(rb"<robot\b", text) and not text.rstrip().endswith(b"</mujoco>"):
        raise UnsupportedError(
            f"'{path}' is a URDF, which is not supported. "
            "To use MuJoCo's own importer, load mujoco.MjSpec.from_file(path)."
        )
    return path
