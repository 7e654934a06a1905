"""The state of a simulation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.model.parameters import Parameters, check_precision
from kinegrad.dynamics.model.structure import Structure
from kinegrad.errors import ArgumentError, UnsupportedError
from kinegrad.numerics.jax_shims import is_tracer


class Flag(IntFlag):
    """The bits of `State.flags`. Once set, a bit stays set in later steps.

    DIVERGED: a position or velocity is not finite, or their norm is beyond 1e10.
    CONTACT_OVERFLOW: more points touched than `max_contacts`. The state is then NaN, unless that
        was set by `replace`, in which case the shallowest were dropped.
    """

    DIVERGED = 1
    CONTACT_OVERFLOW = 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class State:
    """MjData's fields of the same names. Build one with `System.state` and `replace`.

    qpos (nq,) [m, rad, quaternions]; qvel (nv,) [m/s, rad/s]; act (na,); time () [s].
    After the activations, `act` holds the last samples of any delayed actuators and sensors.
    A free joint's linear velocity is in world axes, and every angular one in its body's axes.
    ctrl (nu,): the control applied last. qacc_warmstart (nv,): the last step's acceleration.
    mocap_pos (nmocap, 3) [m] and mocap_quat (nmocap, 4): poses of mocap bodies in the world.
    qfrc_applied (nv,) [N, N m]. xfrc_applied (nbody, 6): force [N], then torque [N m], on each
    body's centre of mass, in world axes. flags (): an int32 of `Flag` bits.
    eq_active (neq,): a bool for each equality constraint. Switching one causes no recompile.

    In a trajectory every field has a leading axis, and `states[k]` is one state.
    """

    qpos: Array
    qvel: Array
    act: Array
    time: Array
    ctrl: Array
    mocap_pos: Array
    mocap_quat: Array
    qfrc_applied: Array
    xfrc_applied: Array
    qacc_warmstart: Array
    flags: Array
    eq_active: Array

    def replace(self, **changes: Any) -> State:
        """A copy with these fields changed. They take the dtypes of the fields they replace."""
        for name, value in changes.items():
            if name not in FIELDS:
                raise checks.unknown_name("state field", name, FIELDS)
            old = getattr(self, name)
            if isinstance(old, jax.Array | np.ndarray):  # not a tree of vmap axes
                changes[name] = jnp.asarray(_as_field(name, value), old.dtype)
        return dataclasses.replace(self, **changes)

    def __getitem__(self, index: Any) -> State:
        leading = self.qpos.shape[:-1]
        if not leading:
            raise TypeError("Only a trajectory or a batch of states can be indexed.")
        if isinstance(index, int | np.integer | np.ndarray):  # JAX would clamp it
            for k in np.ravel(index):
                if not -leading[0] <= k < leading[0]:
                    raise IndexError(f"There is no state {k} among {leading[0]}.")
        state: State = jax.tree.map(lambda x: x[index], self)
        return state

    @staticmethod
    def from_mujoco(sys: Parameters, data: Any) -> State:
        """A copy of the state in a `mujoco.MjData` of the same model.

        Raises `UnsupportedError` if it holds a part of `mjtState` that a `State` has no place for.
        """
        missing = [name for name in FIELDS if name != "flags" and not hasattr(data, name)]
        if missing:
            raise ArgumentError(f"data must be a mujoco.MjData, not {type(data).__name__}.")
        # This imports MuJoCo, which the caller has loaded already.
        from kinegrad.dynamics.model.mujoco_state import delay_lines, unsupported_state

        if problems := unsupported_state(data):
            raise UnsupportedError("\n".join(problems))
        values = {name: np.array(getattr(data, name)) for name in FIELDS if name != "flags"}
        values["act"] = np.concatenate([values["act"], *delay_lines(sys.structure, data)])
        return build_state(sys, values)


FIELDS = tuple(f.name for f in dataclasses.fields(State))
DISCRETE_DTYPES: dict[str, Any] = {"flags": np.dtype(np.int32), "eq_active": np.dtype(bool)}


@functools.lru_cache(32)
def field_shapes(s: Structure) -> Mapping[str, tuple[int, ...]]:
    shapes = [(s.nq,), (s.nv,), (s.na,), (), (s.nu,), (s.nmocap, 3), (s.nmocap, 4)]
    return dict(zip(FIELDS, [*shapes, (s.nv,), (s.nbody, 6), (s.nv,), (), (s.neq,)], strict=True))


def _as_field(name: str, value: Any) -> Any:
    array = checks.as_array(name, value)
    if name == "eq_active" and not is_tracer(array) and not np.isin(array, (0, 1)).all():
        raise ArgumentError(f"eq_active must hold True or False for each equality, not {array}.")
    return array


def _check_eq_active(s: Structure, eq_active: Any) -> None:
    if not is_tracer(eq_active):
        for k in np.flatnonzero(np.logical_and(eq_active, s.must_stay_inactive)):
            raise UnsupportedError(
                f"The equality '{s.names['equality'][k] or k}' cannot be active, because a tendon "
                "of it has a spool, a chain of geoms or a capstan. Lead it through plain sites."
            )


def build_state(sys: Parameters, values: dict[str, Any]) -> State:
    """The model at `qpos0` and at rest, except for the fields in `values`."""
    s, shapes = sys.structure, field_shapes(sys.structure)
    for name in values:
        if name not in shapes:
            raise checks.unknown_name("state field", name, FIELDS)
        values[name] = _as_field(name, values[name])
        if name == "act" and s.delay_lines and values[name].shape == (s.activation_count,):
            values[name] = jnp.pad(values[name], (0, s.na - s.activation_count))
        checks.check_shape(name, values[name], shapes[name])
    if "eq_active" in values:
        _check_eq_active(sys.structure, values["eq_active"])
    check_precision(sys)
    # Each argument of `jit` takes time, and a control loop builds a state in every cycle.
    state: State = _build_state(sys.structure, sys.qpos0, sys.body_pos, sys.body_quat, values)
    return state


@functools.partial(jax.jit, static_argnums=0)
def _build_state(
    s: Structure, qpos0: Array, body_pos: Array, body_quat: Array, values: dict[str, Any]
) -> State:
    mocap = np.flatnonzero(s.body_mocapid >= 0)
    fields: dict[str, Any] = {name: np.zeros(shape) for name, shape in field_shapes(s).items()}
    fields.update(qpos=qpos0, mocap_pos=body_pos[mocap], mocap_quat=body_quat[mocap])
    fields["eq_active"] = s.eq_active0
    return standardised(State(**{**fields, **values}))


def standardised(state: State) -> State:
    """`state` in the default float type, which is the one that the physics runs in."""
    typed = {k: jnp.asarray(getattr(state, k), DISCRETE_DTYPES.get(k, float)) for k in FIELDS}
    return State(**{name: x.astype(x.dtype) for name, x in typed.items()})  # none is weakly typed


def checked(s: Structure, state: State, name: str = "state") -> State:
    """`state`, standardised, if it is one state of this model. It costs nothing under `jit`."""
    checks.check_type(name, state, State, "sys.state(...)")
    for field, shape in field_shapes(s).items():
        checks.check_shape(f"{name}.{field}", jnp.asarray(getattr(state, field)), shape)
    return standardised(state)
