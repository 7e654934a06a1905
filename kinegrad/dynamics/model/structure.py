"""Everything about a model that is static: changing any of it causes a recompile."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from kinegrad.checks import unknown_name
from kinegrad.dynamics.model.appearance import Appearance
from kinegrad.dynamics.model.enums import Disable, EqType, TendonType, TrnType, WrapType
from kinegrad.dynamics.model.softening import ContinuousImpacts, Softening
from kinegrad.dynamics.model.topology import Topology

INTEGRATORS = ("euler", "implicit", "implicitfast", "rk4")
SIZES = (
    "nq",
    "nv",
    "nu",
    "na",
    "nbody",
    "njnt",
    "nsite",
    "nmocap",
    "nkey",
    "ntendon",
    "neq",
    "ngeom",
    "nsensor",
)
TABLES = (
    *("body_parentid", "body_mocapid", "site_bodyid", "dof_bodyid", "dof_jntid", "dof_parentid"),
    *("jnt_type", "jnt_bodyid", "jnt_qposadr", "jnt_dofadr", "jnt_limited", "jnt_actfrclimited"),
    *("jnt_actgravcomp", "actuator_trntype", "actuator_trnid", "actuator_dyntype"),
    *("actuator_gaintype", "actuator_biastype", "actuator_actadr", "actuator_actearly"),
    *("actuator_ctrllimited", "actuator_forcelimited", "actuator_actlimited", "actuator_group"),
    *("key_time", "key_qpos", "key_qvel", "key_act", "key_ctrl", "key_mpos", "key_mquat"),
    *("body_simple", "dof_simplenum", "tendon_type", "tendon_num", "wrap_objid", "tendon_limited"),
    *("tendon_actfrclimited", "eq_type", "eq_objtype", "eq_obj1id", "eq_obj2id", "eq_active0"),
    *("geom_type", "geom_bodyid", "geom_priority", "body_rootid", "site_type", "site_size"),
    *("sensor_type", "sensor_objtype", "sensor_objid", "sensor_reftype", "sensor_refid"),
    *("sensor_dim", "sensor_cutoff", "sensor_noise", "sensor_history"),
    *("geom_dataid", "hfield_size", "hfield_nrow", "hfield_ncol", "hfield_adr", "hfield_data"),
    *("mesh_vert", "mesh_vertadr", "mesh_vertnum", "wrap_type", "wrap_capstan"),
    *("geom_gap", "pair_gap", "pair_geom1", "pair_geom2", "sensor_intprm", "sensor_interval"),
    *("actuator_history", "actuator_historyadr", "sensor_historyadr"),
    *("site_dataid", "mesh_face", "mesh_faceadr", "mesh_facenum", "mesh_pos", "mesh_quat"),
)
# Those that `io/derived_tables.py` adds.
DERIVED_TABLES = (
    *("wrap_sideid", "wrap_may_enter", "geom_ellipsoid", "geom_visible"),
    *("actuator_delayed", "sensor_delayed", "sensor_readable"),
)


def simulated_tendons(m: Any) -> np.ndarray:
    """(ntendon,), for an MjModel or a `Structure`: those with no spool, chain or capstan."""
    unsupported = ~np.isin(m.wrap_type, list(WrapType)) | (m.wrap_capstan != 0)
    round_geom = np.isin(m.wrap_type, (WrapType.SPHERE, WrapType.CYLINDER))
    unsupported[1:] |= round_geom[1:] & round_geom[:-1]
    owners = np.repeat(np.arange(m.ntendon), m.tendon_num)[unsupported]
    known = np.isin(m.tendon_type, list(TendonType))
    plain: np.ndarray = ~np.isin(np.arange(m.ntendon), owners) & known
    return plain


class DelayLine(NamedTuple):
    """Where in `State.act` an element keeps its last samples."""

    start: int
    stop: int
    samples: int


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """The static part of a system. MjModel's sizes and tables are attributes, under its names."""

    sizes: Mapping[str, int]
    tables: Mapping[str, np.ndarray]
    names: Mapping[str, tuple[str, ...]]  # by kind of element
    pins: Mapping[str, np.ndarray]  # by parameter: its constant entries, and NaN for the others
    timestep: float
    integrator: str
    disableflags: int
    disableactuator: int
    contact_pairs: np.ndarray  # from `pair_table`
    hulls: Mapping[str, np.ndarray]  # from `hull_tables`
    max_contacts: int
    softening: Softening | None
    elliptic: bool  # the friction cone, which is otherwise pyramidal
    fricmix: int  # mjtFricMix
    solmix: int  # mjtSolMix
    noslip: bool  # whether the model asks for MuJoCo's noslip solver
    noslip_sweeps: int = 0  # 0 also if it asks for the primal one, which is not supported
    noslip_tolerance: float = 0.0  # on the fall in cost over a sweep, per unit of inertia
    total_inertia: float = 0.0  # the trace of the mass matrix as loaded, if there are sweeps
    impacts: ContinuousImpacts | None = None
    drops_contacts: bool = False  # whether an overflow keeps the deepest contacts and goes on
    looks: Appearance | None = None  # left out of the digest, so that it never causes a recompile
    speed_limits: tuple[float, ...] = ()  # one for each dof, or none. Only planners read them.

    def __getattr__(self, name: str) -> Any:
        if name in SIZES or name in TABLES or name in DERIVED_TABLES:
            return self.sizes[name] if name in SIZES else self.tables[name]
        raise AttributeError(name)

    @cached_property
    def digest(self) -> str:
        options = (self.timestep, self.integrator, self.disableflags, self.disableactuator)
        mixing = (self.fricmix, self.solmix)
        capacity = (self.max_contacts, self.drops_contacts)
        noslip = (self.noslip, self.noslip_sweeps, self.noslip_tolerance, self.total_inertia)
        contact = (capacity, self.softening, self.impacts, self.elliptic, mixing, noslip)
        plain = (self.sizes, self.names, options, contact, *self.speed_limits)
        digest = hashlib.sha256(repr(plain).encode())
        digest.update(self.contact_pairs.tobytes())
        for name, array in sorted({**self.tables, **self.pins, **self.hulls}.items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()[:32]

    def __repr__(self) -> str:
        return f"Structure({self.digest})"

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self.digest == other.digest

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.tables)

    @property
    def substeps(self) -> int:
        return self.impacts.substeps if self.impacts else 1

    @property
    def substep(self) -> float:
        """[s]: the integrator's step, which is `timestep` unless impacts are continuous."""
        return self.timestep / self.substeps

    @property
    def has_stages(self) -> bool:
        """Whether a step evaluates the dynamics more than once."""
        return self.integrator == "rk4" or self.substeps > 1

    @property
    def activation_count(self) -> int:
        """MuJoCo's `na`. Ours also counts the `delay_lines`."""
        return int(np.count_nonzero(self.actuator_actadr >= 0))

    @cached_property
    def delay_lines(self) -> Mapping[tuple[str, int], DelayLine]:
        """By the kind of element, "actuator" or "sensor", and its number."""
        lines, start = {}, self.activation_count
        for kind in ("actuator", "sensor"):
            for k in np.flatnonzero(self.tables[f"{kind}_delayed"]).tolist():
                samples = int(self.tables[f"{kind}_history"][k, 0])
                stop = start + samples * (int(self.sensor_dim[k]) if kind == "sensor" else 1)
                lines[kind, k], start = DelayLine(start, stop, samples), stop
        return lines

    @property
    def sensor_lines_start(self) -> int:
        """Where the lines of sensors start in `act`. Only what precedes them affects the motion."""
        starts = (line.start for (kind, _), line in self.delay_lines.items() if kind == "sensor")
        return next(starts, self.na)

    @cached_property
    def is_indivisible(self) -> bool:
        """Whether it uses a feature that `mechanisms.py` cannot hand to one mechanism at a time."""
        wraps = np.isin(self.wrap_type, (WrapType.SPHERE, WrapType.CYLINDER)).any()
        adheres = np.any(self.actuator_trntype == TrnType.BODY)
        noslip = self.noslip_sweeps and (len(self.contact_pairs) or self.may_have_dry_friction)
        return bool(wraps or adheres or noslip or self.geom_ellipsoid.any() or self.delay_lines)

    @property
    def may_have_dry_friction(self) -> bool:
        return any(np.any(self.pins.get(f"{x}_frictionloss", 1) != 0) for x in ("dof", "tendon"))

    @property
    def max_speed(self) -> np.ndarray:
        """(nv,) [m/s, rad/s]: each dof's speed limit, or infinity."""
        return np.array(self.speed_limits or (np.inf,) * self.nv, float)

    @property
    def dof_actuators(self) -> np.ndarray:
        """[dof, actuator]: whether the actuator sits on that dof's joint."""
        on_joint = np.isin(self.actuator_trntype, (TrnType.JOINT, TrnType.JOINTINPARENT))
        table: np.ndarray = (self.dof_jntid[:, None] == self.actuator_trnid[:, 0]) & on_joint
        return table

    @property
    def tendon_actuators(self) -> np.ndarray:
        """[tendon, actuator]: whether the actuator sits on that tendon."""
        on_tendon = self.actuator_trntype == TrnType.TENDON
        tendons = np.where(on_tendon, self.actuator_trnid[:, 0], -1)
        table: np.ndarray = np.arange(self.ntendon)[:, None] == tendons
        return table

    @property
    def is_fixed_tendon(self) -> np.ndarray:
        fixed: np.ndarray = self.tendon_type == TendonType.FIXED
        return fixed

    @property
    def wrap_tendon(self) -> np.ndarray:
        """The tendon that each entry of a path belongs to."""
        return np.repeat(np.arange(self.ntendon), self.tendon_num)

    @property
    def is_simulated_tendon(self) -> np.ndarray:
        return simulated_tendons(self)

    @property
    def must_stay_inactive(self) -> np.ndarray:
        """(neq,): the equalities of unsupported tendons, which may never be active."""
        wrapped = np.flatnonzero(~self.is_simulated_tendon)
        inactive: np.ndarray = np.isin(self.eq_obj1id, wrapped) | np.isin(self.eq_obj2id, wrapped)
        inactive &= self.eq_type == EqType.TENDON
        inactive &= self.enabled(Disable.CONSTRAINT | Disable.EQUALITY)
        return inactive

    @property
    def motion_softening(self) -> Softening | None:
        """The softening, if the motion itself follows it."""
        return self.softening if self.softening and not self.softening.derivatives_only else None

    @property
    def derivative_softening(self) -> Softening | None:
        """The softening, if derivatives are taken at forces other than those of the motion."""
        soft = self.softening
        return soft if soft and soft.derivatives_only and soft.changes_forces else None

    def enabled(self, flags: Disable) -> bool:
        """Whether none of these flags is set."""
        return not self.disableflags & flags

    def index(self, kind: str, name: str | int) -> int:
        """The number of the element, of a kind in `names`, that has this name or number."""
        names = self.names[kind]
        if isinstance(name, int | np.integer) and 0 <= name < len(names):
            return int(name)
        if not isinstance(name, str) or not name or name not in names:
            raise unknown_name(kind, name, names)
        return names.index(name)
