"""The memory of rollouts: refuse those that cannot fit, and fill large batches quickly."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from kinegrad import checks
from kinegrad.compiler.api import library_kernel
from kinegrad.dynamics.model.structure import Structure
from kinegrad.numerics.jax_shims import is_eager

# Below this range, `malloc` reuses memory. Above it, a caller who reads only some rows of an array
# could run out of memory, since XLA stores all that a kernel returns.
_FILLED_BY_KERNEL = range(31 << 20, 1 << 30)  # bytes


def _float_bytes() -> int:
    return 8 if jax.config.read("jax_enable_x64") else 4


def _min_bytes_per_step(s: Structure) -> int:
    """A lower bound, since under `jit` the fields that nothing reads are never stored."""
    return max(s.sizes["nv"], 1) * _float_bytes()


def check_steps(s: Structure, steps: int) -> None:
    """Raise if the states of one rollout of this many steps cannot fit."""
    n = s.sizes
    floats = n["nq"] + 3 * n["nv"] + n["na"] + n["nu"] + 7 * n["nmocap"] + 6 * n["nbody"] + 1
    checks.check_fits(
        "steps", steps, floats * _float_bytes() if is_eager() else _min_bytes_per_step(s)
    )


def check_batches(s: Structure, steps: int, inputs: Any) -> None:
    """Check the size of each `vmap` over these inputs, when it is applied. Nothing is computed."""
    _check_when_batched(
        max(steps, 1) * _min_bytes_per_step(s), jax.lax.stop_gradient(jax.tree.leaves(inputs))
    )


def _check_when_batched(bytes_each: int, leaves: list[Any]) -> None:
    """Call a function that does nothing, whose batching rule checks the size of the batch."""

    def batched(size: int, _: Any, leaves: list[Any]) -> tuple[None, None]:
        checks.check_fits("batch size", size, max(bytes_each, 1))
        _check_when_batched(size * bytes_each, leaves)  # for the next `vmap` out
        return None, None

    probe: Any = custom_vmap(lambda _: None)
    probe.def_vmap(batched)
    probe(leaves)


def repeated(x: Array, times: Array) -> Array:
    """`x`, once for each of `times`.

    Writing a large batch of these is mostly page faults, so a kernel does it, in huge pages.
    """
    if not x.size:
        return jnp.zeros(times.shape + x.shape, x.dtype)
    rows: Array = _differentiably_repeated(x, jax.lax.stop_gradient(times))
    return rows


def _repeated_jvp(args: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, times = args
    return repeated(x, times), jax.lax.broadcast(tangents[0], times.shape)


@custom_vmap
def _repeated(x: Array, times: Array) -> Array:
    return jax.lax.broadcast(x, times.shape)


@_repeated.def_vmap
def _repeated_batch(size: int, batched: list[bool], x: Array, times: Array) -> tuple[Array, bool]:
    count, shape = times.shape[-1], x.shape[batched[0] :]
    if size * count * math.prod(shape) * x.dtype.itemsize not in _FILLED_BY_KERNEL:
        rows = jnp.expand_dims(x, x.ndim - len(shape))
        return jnp.broadcast_to(rows, (*x.shape[: batched[0]], count, *shape)), batched[0]
    fill = jax.vmap(jax.vmap(_copy_kernel, (None, 0)), (0 if batched[0] else None, 0))
    return fill(x, jnp.zeros((size, count, 0))), True


_differentiably_repeated = jax.custom_jvp(_repeated)  # `custom_vmap` has no reverse mode
_differentiably_repeated.defjvp(_repeated_jvp)


def _copy(x: Array, _: Array) -> Array:
    return x


# With a rule of its own, a kernel's result has the batch axes of every argument, read or not.
_copy_kernel = library_kernel(_copy, jvp=lambda args, result, tangents: tangents[0])
