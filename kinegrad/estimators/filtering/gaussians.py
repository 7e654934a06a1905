"""The linear algebra that the filters share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def root(covariance: Array) -> Array:
    """A lower Cholesky factor. It is scaled first, so that rounding and exact zeros do no harm."""
    std = jnp.sqrt(jnp.maximum(jnp.diag(covariance), 1e-30))
    jitter = 10 * len(std) * float(np.finfo(std.dtype).eps) * jnp.eye(len(std))
    unit = jnp.where(jnp.eye(len(std), dtype=bool), 1.0, covariance / std / std[:, None])
    return jnp.multiply(std[:, None], jnp.linalg.cholesky(unit + jitter))


def over(matrix: Array, covariance: Array) -> Array:
    """`matrix` times the inverse of `covariance`."""
    return jax.scipy.linalg.cho_solve((root(covariance), True), matrix.T).T


def linearized(function: Callable[[Array], tuple[Array, Any]], size: int) -> tuple[Array, Any]:
    """The Jacobian at zero of a function's first result, and its second result."""
    return jax.jacfwd(function, has_aux=True)(jnp.zeros(size))  # type: ignore[no-any-return]


def condition(
    covariance: Array, slope: Array, surprise: Array, noise: Any, outliers: float | None
) -> tuple[Array, Array, Array]:
    """The change of the mean, the covariance, and the mean squared surprise, after a measurement.

    surprise: of which `slope` explains a part, and NaN where it is missing.
    noise: the covariance of the rest. outliers: the deviations beyond which an entry counts less.
    """
    seen = jnp.isfinite(surprise) & jnp.isfinite(slope).all(1)
    slope, surprise = jnp.where(seen[:, None], slope, 0.0), jnp.where(seen, surprise, 0.0)
    noise = jnp.where(seen[:, None] & seen, noise, jnp.eye(len(seen)))
    spread = slope @ covariance @ slope.T + noise
    if outliers is not None:  # widened until the entry lies at that many deviations
        extra = jnp.diag(jax.nn.relu((surprise / outliers) ** 2 - jnp.diag(spread)))
        noise, spread = noise + extra, spread + extra
    solved = over(jnp.vstack([covariance @ slope.T, surprise]), spread)
    gain, kept = solved[:-1], jnp.eye(len(covariance)) - solved[:-1] @ slope
    covariance = symmetric(kept @ covariance @ kept.T + gain @ noise @ gain.T)
    return gain @ surprise, covariance, solved[-1] @ surprise / jnp.maximum(seen.sum(), 1)
