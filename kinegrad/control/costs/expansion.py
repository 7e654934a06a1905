"""The quadratic expansion of a cost in tangent coordinates, and what a cost depends on.

Least-squares terms get the Gauss-Newton Hessian JᵀWJ (Nocedal and Wright 2006, section 10.3).
Scalar terms get their exact Hessian, with the corrections of `nonsmooth`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.compiler import kernel
from kinegrad.compiler.api import reads
from kinegrad.control.costs import nonsmooth
from kinegrad.control.costs.terms import Cost, LeastSquaresTerm, Term
from kinegrad.dynamics.model import manifold
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import UnsupportedError
from kinegrad.numerics.arrays import cat
from kinegrad.numerics.linalg import symmetric

# The name of the control that is applied at a knot. The state's field "ctrl" is the previous one.
CONTROL = "control"


@kernel
def evaluate(cost: Cost, sys: System, state: State, ctrl: Array) -> Array:
    return cost(sys, state, ctrl)


def read_by(term: Term, sys: System, state: State) -> set[str]:
    """The fields of the state that the term may read, and `CONTROL` if it may read that."""
    _, _, fields, control = reads(evaluate, term, sys, state, state.ctrl)
    return {name for name, read in {**vars(fields), CONTROL: control}.items() if read}


def refuse_acceleration(term: Term, sys: System, state: State, kind: str = "cost") -> None:
    """Raise if the term has a derivative in `qacc_warmstart`, which has no tangent coordinates.

    kind: what the error calls the term.
    """

    def derivative(tangent: Array) -> Any:
        def value(qacc: Array) -> Array:
            return evaluate(term, sys, dataclasses.replace(state, qacc_warmstart=qacc), state.ctrl)

        return jax.jvp(value, (state.qacc_warmstart,), (tangent,))[1]

    if reads(derivative, state.qacc_warmstart)[0]:
        raise UnsupportedError(
            f"The {kind} {term.name} reads state.qacc_warmstart. For the acceleration, use "
            "kinegrad.step(sys, state, ctrl).qacc_warmstart."
        )


def _block_sizes(sys: System, names: tuple[str, ...]) -> dict[str, int]:
    sizes = {"qpos": sys.nv, "qvel": sys.nv, "act": sys.na, "ctrl": sys.nu, CONTROL: sys.nu}
    return {name: sizes[name] for name in names}


@jax.tree_util.register_static
class TangentBlocks(tuple[str, ...]):
    """The names of the blocks of a tangent vector, in order."""


def _perturbed(
    sys: System, state: State, ctrl: Array, sizes: dict[str, int], tangent: Array
) -> tuple[State, Any]:
    """The state and the control, moved along the blocks of a tangent vector."""
    blocks = dict(zip(sizes, jnp.split(tangent, np.cumsum([*sizes.values()])[:-1]), strict=True))
    changes = {
        name: getattr(state, name) + blocks[name] for name in blocks.keys() - {CONTROL, "qpos"}
    }
    if "qpos" in blocks:
        changes["qpos"] = manifold.move_position(sys.structure, state.qpos, blocks["qpos"])
    return dataclasses.replace(state, **changes), ctrl + blocks.get(CONTROL, 0.0)


def _gauss_newton(
    terms: list[Any], sys: System, state: State, ctrl: Array, sizes: dict[str, int]
) -> tuple[Array, Array]:
    """JᵀWr and JᵀWJ of least-squares terms."""

    def residuals(tangent: Array) -> Array:
        moved = _perturbed(sys, state, ctrl, sizes, tangent)
        return cat(*(term.residual(sys, *moved) for term in terms))

    zero = jnp.zeros(sum(sizes.values()))
    parts = zip(*(term.reweighted(sys, state, ctrl) for term in terms), strict=True)
    residual, weight = map(jnp.concatenate, parts)
    jacobian_t = jax.jacfwd(residuals)(zero).T
    return jacobian_t @ (weight * residual), (jacobian_t * weight) @ jacobian_t.T


def _exact_expansion(
    terms: list[Any], sys: System, state: State, ctrl: Array, sizes: dict[str, int]
) -> tuple[Array, Array]:
    """The gradient and Hessian of scalar terms. The control's block, if any, is the last."""

    def value(tangent: Array) -> Any:
        return sum(t.value(sys, *_perturbed(sys, state, ctrl, sizes, tangent)) for t in terms)

    zero = jnp.zeros(sum(sizes.values()))
    gradient, hessian = nonsmooth.finite_expansion(jax.grad(value), zero)
    if CONTROL not in sizes:
        return gradient, hessian
    control_gradient = jax.grad(lambda u: sum(term.value(sys, state, u) for term in terms))
    corrections = nonsmooth.l1_correction(control_gradient, ctrl)
    to_gradient, to_diagonal = (jnp.pad(x, (len(zero) - len(ctrl), 0)) for x in corrections)
    return gradient + to_gradient, hessian + jnp.diag(to_diagonal)


@kernel
def expand(
    cost: Cost, sys: System, state: State, ctrl: Array, coordinates: TangentBlocks
) -> tuple[Array, Array]:
    """The gradient and Hessian of a cost, in these coordinates.

    Terms of one kind that read the same blocks are differentiated together, and only along those
    blocks.
    """
    sizes = _block_sizes(sys, coordinates)
    block_of = np.repeat([*sizes], [*sizes.values()])
    gradient, hessian = jnp.zeros(len(block_of)), jnp.zeros((len(block_of), len(block_of)))
    groups: dict[tuple[tuple[str, ...], bool], list[Term]] = {}
    for term in cost.terms:
        read = read_by(term, sys, state)
        blocks = tuple(name for name, size in sizes.items() if size and name in read)
        groups.setdefault((blocks, isinstance(term, LeastSquaresTerm)), []).append(term)
    for (blocks, is_least_squares), terms in groups.items():
        if blocks:
            expansion = _gauss_newton if is_least_squares else _exact_expansion
            group_gradient, group_hessian = expansion(
                terms, sys, state, ctrl, _block_sizes(sys, blocks)
            )
            selection = np.eye(len(block_of))[:, np.isin(block_of, blocks)]
            gradient += selection @ group_gradient
            hessian += selection @ group_hessian @ selection.T
    return gradient, symmetric(hessian)
