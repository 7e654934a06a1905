"""Check an environment's arguments, and what its functions return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad import checks
from kinegrad.dynamics.model.state import State, checked
from kinegrad.dynamics.system import System
from kinegrad.envs.records import Transition
from kinegrad.errors import ArgumentError

_TRANSITION_FUNCTIONS = (
    "observe",
    "critic_observe",
    "reward",
    "terminate",
    "update",
    "shaped_reward",
)
_REQUIRED = ("reset", "observe", "reward")
_MAX_EPISODE_LENGTH = 2**31 - 1  # steps are counted in an int32


def check_options(options: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in options.keys() - known:
        raise checks.unknown_name("argument of Env", name, known)
    if "reward" not in options:
        raise ArgumentError("An Env needs reward=, a function of (sys, transition).")
    for name in options.keys() & {"reset", *_TRANSITION_FUNCTIONS}:
        fn, argument = options[name], "key" if name == "reset" else "transition"
        if (fn is not None or name in _REQUIRED) and not (callable(fn) and checks.accepts(fn, 2)):
            raise ArgumentError(f"{name} must be a function of (sys, {argument}).")
    checks.check_type("training", options.get("training", {}), Mapping, "a dictionary of options")


def episode_length(value: Any) -> int:
    length = checks.positive_integer("episode_length", value)
    if length > _MAX_EPISODE_LENGTH:
        raise ArgumentError(
            f"episode_length={length:,} is too long to count. The limit is {_MAX_EPISODE_LENGTH:,}."
        )
    return length


def action_size(sys: System, size: int | None, action_to_ctrl: Callable[..., Any] | None) -> int:
    if not sys.nu:
        raise ArgumentError("This model has no actuators to act with. Add some to its file.")
    size = sys.nu if size is None else checks.positive_integer("action_size", size)
    checks.check_fits("action_size", size, 3 * 8)  # an action and its two bounds, in float64
    if action_to_ctrl is not None:
        fits = (checks.accepts(action_to_ctrl, count) for count in (1, 2, 3))
        if not callable(action_to_ctrl) or not any(fits):
            raise ArgumentError(
                "action_to_ctrl must be a function of (action), (sys, action) or "
                "(sys, state, action)."
            )
    elif size != sys.nu:
        raise ArgumentError(f"action_size is {size} but nu is {sys.nu}, so give action_to_ctrl=.")
    elif len(unlimited := np.flatnonzero(sys.actuator_ctrllimited == 0)):
        name = sys.names("actuator")[unlimited[0]] or unlimited[0]
        raise ArgumentError(
            f"Actuator '{name}' has no control range for actions to scale to. Give it a ctrlrange, "
            "or give action_to_ctrl=."
        )
    return int(size)


def action_bounds(bounds: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (np.broadcast_to(np.asarray(x, float), size) for x in bounds)
    except (TypeError, ValueError):
        low = high = np.zeros(1)
    if not np.all(np.isfinite(high - low) & (low < high)):
        raise ArgumentError(
            f"action_bounds must be a finite (low, high), each a number or {size} of them."
        )
    return low, high


def seed_of(key: Any) -> Any:
    """An episode's seed, two 32-bit words, from a typed JAX key, a raw one or an integer."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        checks.check_shape("key", key, (), "one environment")
        words = jax.random.key_data(key)
        return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
    words = checks.as_array("key", key)
    if not jnp.issubdtype(words.dtype, jnp.integer):
        raise ArgumentError("key must be a JAX key or an integer. Use jax.random.key(0).")
    if not words.ndim:
        return jax.random.key_data(jax.random.key(words, impl="threefry2x32"))
    checks.check_shape("key", words, (2,), "one environment")
    return words.astype(np.uint32)


def _strongly_typed(name: str, value: Any) -> Array:
    """An array without a weak type, which would change in a step and cause a second trace."""
    array = jnp.asarray(checks.as_array(name, value))
    return array.astype(array.dtype)


def reset_result(sys: System, result: Any) -> tuple[State, Any]:
    """The state and the task, from what `reset` returned."""
    result = (result, None) if isinstance(result, State) else result
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], State)):
        raise ArgumentError("reset must return (state, task), with a state from sys.state(...).")
    task = jax.tree.map(lambda x: _strongly_typed("Each leaf of task", x), result[1])
    return checked(sys.structure, result[0], "reset's state"), task


def update_result(new: Any, old: Any) -> Any:
    """What `update` returned, checked against the shapes of the old task and cast to its types."""

    def shapes(tree: Any) -> Any:
        return jax.tree.map(jnp.shape, tree)

    if shapes(new) != shapes(old):
        raise ArgumentError(f"update gave a task of shape {shapes(new)}, not {shapes(old)}.")
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), new, old)


def observation_parts(result: Any, name: str = "observe") -> list[Array]:
    """The vectors that make up an observation, from what `observe` returned."""
    parts = result if isinstance(result, tuple | list) else [result]
    if isinstance(result, Mapping) or not len(parts):
        raise ArgumentError(f"{name} must return an array, or a tuple of arrays to join.")
    return [jnp.ravel(checks.as_floats(f"{name}'s result", part)) for part in parts]


def observation_noise(value: Any, sizes: Sequence[int]) -> np.ndarray:
    """A standard deviation for each entry of an observation, whose parts have these `sizes`."""
    sizes = [size for size in sizes if size]
    by_part = isinstance(value, tuple | list) and len(value) == len(sizes)
    parts = zip(value, sizes, strict=True) if by_part else [(value, sum(sizes))]
    arrays = [(np.ravel(checks.as_array("observation_noise", x)), size) for x, size in parts]
    if any(len(x) not in (1, size) for x, size in arrays):
        raise ArgumentError(
            f"observation_noise must be one number, one for each of the {sum(sizes)} entries that "
            f"observe gives, or one for each of its parts, whose sizes are {sizes}."
        )
    std = np.concatenate([np.broadcast_to(x, size) for x, size in arrays], dtype=float)
    if not np.all((std >= 0) & (std < np.inf)):
        raise ArgumentError(f"observation_noise must be at least 0 and finite, not {value!r:.60}.")
    return std


def scalar_result(sys: System, transition: Transition, name: str, fn: Callable[..., Any]) -> Array:
    """Call the user's function `fn`, and check that it gives a scalar."""
    result = _strongly_typed(f"{name}'s result", fn(sys, transition))
    if result.size != 1:
        reduction = "jnp.any" if name == "terminate" else "jnp.sum"
        raise ArgumentError(
            f"{name} must return a scalar, not shape {result.shape}. Use {reduction}."
        )
    return result.reshape(())
