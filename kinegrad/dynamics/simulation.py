"""The public functions `step`, `rollout` and `linearize`, which check and pack their arguments.

All of these are differentiable to any order in the system's parameters, the state and the
controls. Constraint forces are differentiated implicitly, at the solver's solution. The kernels
that do the work are in `stepping.py`.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kinegrad import checks
from kinegrad.dynamics import memory, stepping
from kinegrad.dynamics.collision.capacity import check_overflow, overflow_is_fatal
from kinegrad.dynamics.integrators import Solution
from kinegrad.dynamics.model.parameters import Parameters
from kinegrad.dynamics.model.state import FIELDS, State, checked, standardised
from kinegrad.dynamics.model.structure import Structure
from kinegrad.dynamics.packing import packed
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import equally_varying, is_tracer

T = TypeVar("T")

_CHANGING_FIELDS = (*stepping.MOTION_FIELDS, "ctrl")
_MAX_SHARED_SIZE = 1 << 16  # elements that are kept from one rollout for the next
_STEPS_THAT_ALWAYS_FIT = 200
_is_deleted = operator.methodcaller("is_deleted")


def check_system(sys: Any, *states: Any) -> None:
    """Raise unless `sys` is one `System`, and each of `states` is a `State`."""
    checks.check_type("sys", sys, System, "kinegrad.load(...)")
    checks.check_shape("sys.gravity", sys.gravity, (3,), "one system")
    for state in states:
        checks.check_type("state", state, State, "sys.state(...)")


def step(sys: System, state: State, ctrl: ArrayLike | None = None) -> State:
    """The state one time step later, as from `mj_step`, with the dtypes of `state`.

    ctrl: (nu,). By default `state.ctrl` is held.
    """
    control = None if ctrl is None else checks.as_array("ctrl", ctrl)
    changed, completion = _step(_packed(sys, state), state, control)
    next_state: State = completion.state(state, changed)
    return next_state


def rollout(sys: System, state: State, ctrls: ArrayLike) -> State:
    """The T + 1 states under `ctrls` (T, nu), stacked on a leading axis, starting with `state`.

    `ctrls[k]` leads from state k to state k + 1, and is the `ctrl` of the latter. Raises
    `ArgumentError` for more steps, or a larger batch under `vmap`, than fit in memory.
    """
    parameters, controls = _packed(sys, state), checks.as_array("ctrls", ctrls)
    if len(shape := controls.shape) == 2 and shape[0] > _STEPS_THAT_ALWAYS_FIT:
        memory.check_steps(sys.structure, shape[0])
    changed, completion = _rollout(parameters, state, controls)
    states: State = completion.trajectory(state, changed)
    return states


def linearize(sys: System, state: State, ctrl: ArrayLike | None = None) -> tuple[Array, Array]:
    """The exact Jacobians A (nx, nx) and B (nx, nu) of `step`, laid out as by `mjd_transitionFD`.

    ctrl: (nu,). By default, `state.ctrl`.

    The nx = 2 nv + na coordinates are changes of position, velocity and activation, with rotations
    [rad] in the axes of the child body. At a control limit, B is the derivative from inside the
    range. With a `Softening` for derivatives only, both are those of the softened model.
    """
    control = None if ctrl is None else checks.as_array("ctrl", ctrl)
    a, b = _linearize(_packed(sys, state), state, control)
    return a, b


def _packed(sys: System, state: State) -> Any:
    if type(sys) is not System or type(state) is not State:
        check_system(sys, state)
    return packed(sys)


def _with_control(sys: Parameters, state: State, ctrl: Array | None) -> State:
    checks.check_shape("sys.gravity", sys.gravity, (3,), "one system")
    state = checked(sys.structure, state)
    if ctrl is None:
        return state
    checks.check_shape("ctrl", ctrl, (sys.structure.nu,))
    return dataclasses.replace(state, ctrl=ctrl.astype(state.ctrl.dtype))


def _typed_like(state: State, original: State) -> State:
    """`state` in the dtypes of `original`, except that integer positions or times become floats."""

    def cast(x: Array, like: Any) -> Array:
        same_kind = jnp.issubdtype(x.dtype, jnp.floating) == jnp.issubdtype(
            like.dtype, jnp.floating
        )
        return x.astype(like.dtype) if same_kind else x

    typed: State = jax.tree.map(cast, state, original)
    return typed


def _without_empty(tree: T) -> T:
    """`tree` with constants for its empty arrays, so that no enclosing `jit` passes them to XLA."""
    pruned: T = jax.tree.map(lambda x: x if x.size else jnp.zeros(x.shape, x.dtype), tree)
    return pruned


# Most of an eager call on a small model is Python and JAX's dispatch: each array that leaves `jit`
# costs as much as a step of an arm, and so do a few Python calls. So `_step` and `_rollout` return
# only the fields that change, and whatever shapes and dtypes decide is done once, while tracing.


@jax.tree_util.register_static
class _Completion:
    """Makes a `State` of the fields that changed. `jit` returns the same one for equal types."""

    def __init__(self, s: Structure, changed: Collection[str]) -> None:
        self.structure, self.may_overflow = s, overflow_is_fatal(s)
        self.unchanged_fields = operator.attrgetter(*(k for k in FIELDS if k not in changed))
        # The last eager rollout's unchanged fields, and those fields repeated for each state.
        self.last: tuple[tuple[Array, ...], dict[str, Array]] = (), {}

    def state(self, start: State, changed: dict[str, Array]) -> State:
        state = object.__new__(State)  # five times as fast as a frozen dataclass's constructor
        vars(state).update(vars(start), **changed)
        if self.may_overflow:
            check_overflow(self.structure, state)
        return state

    def trajectory(self, start: State, changed: dict[str, Array]) -> State:
        """JAX's arrays are immutable, so rollouts that repeat the same ones share the results."""
        sources, times = self.unchanged_fields(start), changed["time"]
        last_sources, repeated = self.last
        if not (
            last_sources
            and type(times) is type(last_sources[0])  # no tracer
            and all(map(operator.is_, sources, last_sources))
            and not any(map(_is_deleted, repeated.values()))  # as by donation
        ):
            repeated = _repeated_fields(start, times)
            arrays = (times, *sources, *repeated.values())
            is_eager = all(isinstance(x, Array) and not is_tracer(x) for x in arrays)
            if is_eager and sum(x.size for x in repeated.values()) <= _MAX_SHARED_SIZE:
                self.last = sources, repeated
        return self.state(start, changed | repeated)


def _changing(state: State) -> dict[str, Array]:
    return {name: x for name in _CHANGING_FIELDS if (x := getattr(state, name)).size}


@jax.jit
def _step(
    sys: Parameters, original: State, ctrl: Array | None
) -> tuple[dict[str, Array], _Completion]:
    state = _with_control(sys, original, ctrl)
    motion = stepping.step_kernel(*_without_empty((sys, state)))[0]
    changed = _changing(_typed_like(dataclasses.replace(state, **motion), original))
    return equally_varying(changed), _Completion(sys.structure, changed)


@jax.jit
def _rollout(
    sys: Parameters, original: State, ctrls: Array
) -> tuple[dict[str, Array], _Completion]:
    state = _with_control(sys, original, None)
    nu = sys.structure.nu
    if ctrls.ndim != 2 or ctrls.shape[1] != nu:
        hint = " For a batch, use jax.vmap." if ctrls.ndim > 2 else ""
        raise ArgumentError(
            f"ctrls has shape {ctrls.shape}, but this model needs (steps, {nu}).{hint}"
        )
    memory.check_batches(sys.structure, len(ctrls), (sys, state, ctrls))
    fields = _trajectory(*_without_empty((sys, state, ctrls.astype(state.ctrl.dtype))))[0]
    changed = _changing(_typed_like(dataclasses.replace(state, **fields), original))
    return changed, _Completion(sys.structure, changed)


@stepping.replayed_kernel
def _trajectory(
    sys: Parameters, state: State, ctrls: Array, known: Solution | None = None
) -> tuple[dict[str, Array], Solution]:
    """The changing fields of all T + 1 states, so that XLA has nothing left to copy."""
    motions, solutions = stepping.simulate_rollout(sys, state, ctrls, known)
    return _prepended(state, motions | {"ctrl": ctrls}), solutions


def _prepended(first: State, later: dict[str, Array]) -> dict[str, Array]:
    return {name: jnp.concatenate([getattr(first, name)[None], x]) for name, x in later.items()}


def trajectory(first: State, later: dict[str, Array]) -> State:
    """A trajectory that starts at `first`. The fields that `later` lacks keep their first value."""
    count = len(later["time"]) + 1
    held = {name: jax.lax.broadcast(x, (count,)) for name, x in vars(first).items()}
    return State(**(held | _prepended(first, later)))


@jax.jit
def _repeated_fields(original: State, times: Array) -> dict[str, Array]:
    state = _typed_like(standardised(original), original)
    changing = _changing(state)
    return {k: memory.repeated(x, times) for k, x in vars(state).items() if k not in changing}


@jax.jit
def _linearize(sys: Parameters, original: State, ctrl: Array | None) -> tuple[Array, Array]:
    return stepping.jacobians_kernel(*_without_empty((sys, _with_control(sys, original, ctrl))))
