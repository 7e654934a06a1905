"""Adam (Kingma and Ba 2015), which may run in the eigenbasis of each weight matrix's gradients.

That is SOAP (Vyas et al. 2024, "SOAP: Improving and Stabilizing Shampoo using Adam"). A robot's
observations are strongly correlated, and plain Adam is slow along the directions in which they
vary little. Either form skips any step that is not finite.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from kinegrad.numerics.arrays import pick

# The moments decay faster than usual, since the gradient's scale changes as fast as the policy.
_ADAM = optax.scale_by_adam(b1=0.7, b2=0.95, eps=1e-12)
_GRAM_DECAY = 0.98
_PERIOD = 30  # steps between eigendecompositions. SOAP's rate also rises over the first so many.
_MAX_SIDE = 512  # a larger matrix takes plain steps, since its decomposition would dominate
_FLOOR = 1e-8  # of the mean second moment, under which a direction holds only rounding errors


class Eigenbasis(NamedTuple):
    """Of a matrix with the gradients G. Each field holds one array for each side of the matrix."""

    grams: tuple[Array, Array]  # decaying sums of G Gᵀ and of Gᵀ G
    vectors: tuple[Array, Array]  # their eigenvectors, as of the last decomposition


class AdamState(NamedTuple):
    """Parameters with their optimiser's state. Checkpoints store the fields under these names."""

    params: Any
    steps: Array
    mean: Any  # the first moment of the gradient
    square: Any  # its second moment
    bases: list[Eigenbasis | None] | None  # for SOAP: that of each leaf's moments


def init(params: Any, optimizer: str) -> AdamState:
    def basis(x: Array) -> Eigenbasis | None:
        if x.ndim != 2 or max(x.shape) > _MAX_SIDE:
            return None
        left, right = (jnp.eye(n, dtype=x.dtype) for n in x.shape)
        return Eigenbasis((0 * left, 0 * right), (left, right))

    bases = [*map(basis, jax.tree.leaves(params))] if optimizer == "soap" else None
    count, mean, square = _ADAM.init(params)
    return AdamState(params, count, mean, square, bases)


def step(state: AdamState, gradient: Any, learning_rate: Array) -> AdamState:
    """One step of descent, or none if the second moment would not be finite."""
    if state.bases is None:
        direction, after = _adam(state, gradient)
    else:
        direction, after = _soap(state, gradient)
        learning_rate *= jnp.minimum(after.steps / _PERIOD, 1)
    params = jax.tree.map(
        lambda x, d: x - (learning_rate * d).astype(x.dtype), state.params, direction
    )
    finite = jnp.isfinite(sum(x.sum() for x in jax.tree.leaves(after.square)))
    after = pick(finite, after._replace(params=params), state)
    if state.bases is None:
        return after
    refreshed: AdamState = jax.lax.cond(after.steps % _PERIOD == 2, _refresh, lambda x: x, after)
    return refreshed


def _adam(state: AdamState, gradient: Any) -> tuple[Any, AdamState]:
    moments = optax.ScaleByAdamState(state.steps, state.mean, state.square)
    direction, (steps, mean, square) = _ADAM.update(gradient, moments)
    return direction, state._replace(steps=steps, mean=mean, square=square)


def _soap(state: AdamState, gradient: Any) -> tuple[Any, AdamState]:
    def rotate(x: Array, basis: Eigenbasis | None) -> Array:
        return basis.vectors[0].T @ x @ basis.vectors[1] if basis else x

    def rotate_back(x: Array, square: Array, basis: Eigenbasis | None) -> Array:
        if basis is None:
            return x
        x = jnp.where(square > _FLOOR * square.mean(), x, 0)
        return basis.vectors[0] @ x @ basis.vectors[1].T

    def accumulate(g: Array, basis: Eigenbasis) -> Eigenbasis:
        left, right = (_GRAM_DECAY * gram for gram in basis.grams)
        return basis._replace(grams=(left + g @ g.T, right + g.T @ g))

    leaves, bases = jax.tree.leaves(gradient), state.bases or []
    direction, after = _adam(state, _like(state, map(rotate, leaves, bases)))
    direction = map(rotate_back, *map(jax.tree.leaves, (direction, after.square)), bases)
    bases = [basis and accumulate(g, basis) for g, basis in zip(leaves, bases, strict=True)]
    return _like(state, direction), after._replace(bases=bases)


def _refresh(state: AdamState) -> AdamState:
    """Decompose again, and carry the moments over as those of uncorrelated entries."""

    def of_leaf(mean: Array, square: Array, basis: Eigenbasis | None) -> tuple[Any, ...]:
        if basis is None:
            return mean, square, None
        left, right = (jnp.linalg.eigh(gram)[1] for gram in basis.grams)
        rows, columns = left.T @ basis.vectors[0], basis.vectors[1].T @ right
        moments = rows @ mean @ columns, rows**2 @ square @ columns**2
        return *moments, basis._replace(vectors=(left, right))

    leaves = map(of_leaf, *map(jax.tree.leaves, (state.mean, state.square)), state.bases or [])
    mean, square, bases = zip(*leaves, strict=True)
    return state._replace(mean=_like(state, mean), square=_like(state, square), bases=[*bases])


def _like(state: AdamState, leaves: Iterable[Array]) -> Any:
    """A pytree with the structure of the parameters."""
    return jax.tree.unflatten(jax.tree.structure(state.params), leaves)
