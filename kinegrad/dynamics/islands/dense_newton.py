"""Newton's method on the whole scene at once, for XLA: a dense factor, and no loop over slots."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.constraint import friction_cones
from kinegrad.dynamics.constraint.line_search import step_length
from kinegrad.dynamics.islands.blocks import WIDTH
from kinegrad.dynamics.islands.problem import (
    BodyContact,
    LineTerms,
    MechanismCost,
    SceneProblem,
    iterate_to_convergence,
)
from kinegrad.numerics.arrays import map_leading, rows
from kinegrad.numerics.linalg import matmul, matvec, spd_solve


class _SceneCost(NamedTuple):
    problem: SceneProblem
    blocks: Array  # (slots, n): those that move each contact's bodies
    jacobians: Array  # (slots, dimension, 6 n). That of an empty slot is zero

    def at_contacts(self, x: Array) -> Array:
        return matvec(self.jacobians, x[self.blocks].reshape(len(self.blocks), -1))

    def over_cones(self, fn: Callable[..., Any], *args: Array) -> Any:
        cones = self.problem.contacts.cone
        return jax.vmap(functools.partial(fn, self.problem.structure))(cones, *args)

    def expand(self, x: Array) -> tuple[Array, Array, Array]:
        """The gradient (blocks, 6), the Hessian (6 blocks, 6 blocks) and the size of the cost."""
        accelerations, layout = self.at_contacts(x), self.problem.layout
        forces = matvec(self.jacobians.mT, self.over_cones(friction_cones.force, accelerations))
        weighted = matmul(self.over_cones(friction_cones.hessian, accelerations), self.jacobians)
        terms, size = [(self.blocks, -forces, matmul(self.jacobians.mT, weighted))], jnp.zeros(())
        for group, costs in zip(layout.groups, self.problem.costs, strict=True):
            gradients, hessians, sizes = map_leading(MechanismCost.expand, costs, x[group.blocks])
            terms.append((jnp.asarray(group.blocks), gradients, hessians))
            size += sizes.sum()

        gradient = jnp.zeros_like(x)
        hessian = jnp.zeros((len(x), len(x), WIDTH, WIDTH)).at[-1, -1].set(jnp.eye(WIDTH))
        for blocks, gradients, hessians in terms:
            count, length = blocks.shape
            gradient = gradient.at[blocks].add(gradients.reshape(count, length, WIDTH))
            hessians = hessians.reshape(count, length, WIDTH, length, WIDTH).swapaxes(2, 3)
            hessian = hessian.at[blocks[:, :, None], blocks[:, None]].add(hessians)
        return gradient, hessian.swapaxes(1, 2).reshape(x.size, x.size), size

    def along(self, x: Array, direction: Array, alpha: Array) -> LineTerms:
        s, before, rate = self.problem.structure, self.at_contacts(x), self.at_contacts(direction)
        after = before + alpha * rate
        force, hessian = self.over_cones(friction_cones.directional_terms, after, rate)
        terms = [(-force, hessian, self.over_cones(friction_cones.is_nonlinear, before, after))]
        for (_, blocks, _), costs in zip(
            self.problem.layout.groups, self.problem.costs, strict=True
        ):
            line = rows(x, blocks), rows(direction, blocks), jnp.full(len(blocks), alpha)
            terms.append(map_leading(lambda cost, *line: cost.along(s, *line), costs, *line))
        d1, d2, nonlinear = map(jnp.concatenate, zip(*terms, strict=True))
        return d1.sum(), d2.sum(), nonlinear.any()


def _scene_cost(problem: SceneProblem) -> _SceneCost:
    sides, places = np.indices((2, problem.layout.support.shape[1]), np.int32).reshape(2, -1)

    def jacobian(contact: BodyContact) -> tuple[Array, Array]:
        support = functools.partial(problem.relative_support, contact.bodies)
        blocks, twists = jax.vmap(support)(jnp.asarray(sides == 1), jnp.asarray(places))
        return blocks, matmul(contact.basis(), twists.reshape(-1, 6).T)

    return _SceneCost(problem, *jax.vmap(jacobian)(problem.contacts))


def _solve(hessian: Array, b: Array) -> Array:
    return spd_solve(hessian, b.ravel()).reshape(b.shape)


def minimize(problem: SceneProblem, guess: Array) -> Array:
    """(blocks, 6): the constrained acceleration."""
    cost = _scene_cost(problem)

    def iterate(x: Array) -> tuple[Array, Array]:
        gradient, hessian, size = cost.expand(x)
        direction = -_solve(hessian, gradient)
        line = functools.partial(cost.along, x, direction)
        alpha, nonlinear = step_length(line, -jnp.sum(direction * gradient), size)
        return x + alpha * direction, nonlinear

    return iterate_to_convergence(iterate, guess)


def hessian_solver(problem: SceneProblem, x: Array) -> Callable[[Array], Array]:
    """The function that solves with the Hessian at `x`."""
    return functools.partial(_solve, _scene_cost(problem).expand(x)[1])
