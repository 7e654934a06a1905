"""A trained policy, and its file. docs/formats.md describes the format."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kinegrad import archives, checks
from kinegrad.archives import Location
from kinegrad.errors import ArgumentError, FileError
from kinegrad.learning.policy.networks import MLP, Network, as_network, parameter_shapes
from kinegrad.learning.policy.normalizer import RunningNormalizer
from kinegrad.numerics.precision import full_precision
from kinegrad.pickling import Picklable

_VERSION = 2
_MAX_WIDTH = 2**24  # a file that states a larger size is taken to be damaged


def squash(raw: Array, low: Any, high: Any) -> Array:
    """Map a raw action into its bounds with tanh."""
    return jnp.asarray((low + high) / 2 + (high - low) / 2 * jnp.tanh(raw))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Policy(Picklable):
    """A deterministic function from observations to actions, in float32. An immutable pytree.

    An observation is `history` frames, newest first, each of which is a result of `observe`. The
    policy normalises the leading entries of each, `len(normalizer.mean)` in all, applies `network`
    with `params`, and squashes the result into `bounds` (2, action_size) with tanh.
    task: the name of the environment that it was trained on, if that had one.
    """

    params: Any
    normalizer: RunningNormalizer
    bounds: Array
    network: Network = field(metadata={"static": True})
    observation_size: int = field(metadata={"static": True})
    task: str | None = field(metadata={"static": True})
    history: int = field(default=1, metadata={"static": True})

    @property
    def action_size(self) -> int:
        """The length of an action."""
        return self.bounds.shape[-1]

    @property
    def frame_size(self) -> int:
        """The length of what `step` takes, which is that of `env.observation(...)`."""
        return self.observation_size // self.history

    @property
    def inputs(self) -> int:
        """How many leading entries of each frame the network reads."""
        return self.normalizer.mean.shape[-1] // self.history

    def __repr__(self) -> str:
        sizes = f"observation_size={self.observation_size}, action_size={self.action_size}"
        history = f", history={self.history}" if self.history > 1 else ""
        return f"Policy(task={self.task!r}, {sizes}{history})"

    def __call__(self, obs: ArrayLike) -> Array:
        """Actions (..., action_size) for observations (..., observation_size)."""
        batch = checks.as_array("obs", obs)
        if self.history > 1 and batch.shape[-1:] == (self.frame_size,):
            raise ArgumentError(
                f"This policy reads the last {self.history} observations, and obs is one. Start "
                "with memory = policy.init(), and call action, memory = policy.step(memory, obs)."
            )
        checks.check_shape("obs", batch, (*batch.shape[:-1], self.observation_size), "this policy")
        action: Array = _act(self, batch.astype(np.float32))
        return action

    def init(self) -> np.ndarray:
        """The memory at the start of an episode, which is all zeros.

        Its first entry tells whether the episode has begun, and the others are the past inputs.
        """
        return np.zeros(1 + (self.history - 1) * self.inputs, np.float32)

    def step(self, memory: ArrayLike, obs: ArrayLike) -> tuple[Array, Array]:
        """The action and the next memory, from the present frame (..., frame_size) alone.

        As in an `Env`, an episode's first frame stands in for those before it.
        """
        memory, frame = checks.as_array("memory", memory), checks.as_array("obs", obs)
        for name, x, size in (
            ("memory", memory, len(self.init())),
            ("obs", frame, self.frame_size),
        ):
            checks.check_shape(name, x, (*x.shape[:-1], size), "this policy's step")
        result: tuple[Array, Array] = _step(self, memory.astype("f4"), frame.astype("f4"))
        return result

    def save(self, path: Location) -> Path:
        """Write one file for `load_policy`, and return its path. A failed save keeps an old one."""
        mlp = {"hidden": [*self.network.hidden]} if type(self.network) is MLP else {}
        header = {
            "task": self.task,
            "observation_size": self.observation_size,
            "history": self.history,
            "network": {
                "kind": "mlp" if mlp else "custom",
                "class": _class_name(self.network),
                **mlp,
            },
        }
        arrays = archives.flatten("weights", self.params) | self.normalizer._asdict()
        path = archives.as_path("path", path)
        archives.write(path, "policy", _VERSION, header, arrays | {"bounds": self.bounds})
        return path


def _class_name(network: Any) -> str:
    return type(getattr(network, "module", network)).__qualname__


@full_precision
def _action(policy: Policy, inputs: Array) -> Array:
    x = policy.normalizer.normalize(inputs)
    action = squash(policy.network.apply(policy.params, x).astype(x.dtype), *policy.bounds)
    return jnp.clip(action, *policy.bounds)  # rounding may overshoot


@jax.jit
def _act(policy: Policy, obs: Array) -> Array:
    def act(obs: Array) -> Array:
        return _action(policy, obs.reshape(policy.history, -1)[:, : policy.inputs].ravel())

    action: Array = jnp.vectorize(act, signature="(n)->(m)")(obs)
    return action


@jax.jit
def _step(policy: Policy, memory: Array, frame: Array) -> Any:
    def step(memory: Array, frame: Array) -> tuple[Array, Array]:
        newest = frame[: policy.inputs]
        first = jnp.concatenate([newest] * policy.history)
        inputs = jnp.where(memory[:1] > 0, jnp.concatenate([newest, memory[1:]]), first)
        remembered = jnp.concatenate([jnp.ones(1, "f4"), inputs[: -policy.inputs]])
        return _action(policy, inputs), remembered

    return jnp.vectorize(step, signature="(k),(n)->(m),(k)")(memory, frame)


def clear_compiled(network: Network) -> None:
    """Make policies read again the values that a user's network captures.

    `jit` recognises such a network by its identity, and so would keep using the old values.
    """
    if type(network) is not MLP:
        _act.clear_cache()  # type: ignore[attr-defined]
        _step.clear_cache()  # type: ignore[attr-defined]


def load_policy(path: Location, *, network: Any = None) -> Policy:
    """Read a file from `Policy.save`. Raises `FileError` if it is anything else.

    network: for a policy that was trained with a network of your own, that same network. The file
        holds its weights, but no code.
    """
    path = archives.as_path("path", path)
    header, arrays = archives.read(path, "policy", _VERSION)
    try:
        architecture, size, task = header["network"], header["observation_size"], header["task"]
        history = header["history"] if header["version"] > 1 else 1
        mean, variance, bounds = (arrays[k].astype("f4") for k in ("mean", "variance", "bounds"))
        (inputs,), (bound_rows, outputs) = np.shape(mean), np.shape(bounds)
        hidden = tuple(architecture["hidden"]) if architecture["kind"] == "mlp" else None
        valid = bound_rows == 2 and np.shape(variance) == (inputs,) and isinstance(task, str | None)
        valid &= all(
            type(n) is int and 0 < n < _MAX_WIDTH for n in (size, outputs, history, *(hidden or ()))
        )
        valid = valid and size % history == inputs % history == 0
        valid &= 0 < inputs <= size and all(np.isfinite(x).all() for x in arrays.values())
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise FileError(f"'{path}' is a damaged policy file: its parts do not fit together.")
    if network is not None:
        network = as_network(network, inputs, outputs)
    elif hidden is None:
        raise ArgumentError(
            f"'{path}' was trained with a network of your own, of class "
            f"{architecture.get('class')}. Build it again, and call "
            "load_policy(path, network=...)."
        )
    else:
        network = MLP(hidden, outputs)
    clear_compiled(network)
    failure = f"'{path}' does not fit the network"
    params = archives.unflatten("weights", parameter_shapes(network, inputs), arrays, failure)
    leaves = jax.tree.map(jnp.asarray, (params, RunningNormalizer(mean, variance), bounds))  # type: ignore[arg-type]
    return Policy(leaves[0], leaves[1], leaves[2], network, size, task, history)
