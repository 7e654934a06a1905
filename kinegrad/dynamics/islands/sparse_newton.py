"""Newton's method on each island in turn, so that one that has settled stops iterating.

The points of a pair are summed to one wrench and one 6 x 6 Hessian, before those are spread over
the blocks of its bodies. Every vector here is (ranks, 6), and is updated in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kinegrad.dynamics.constraint import friction_cones
from kinegrad.dynamics.constraint.line_search import step_length
from kinegrad.dynamics.islands import envelope
from kinegrad.dynamics.islands.blocks import WIDTH
from kinegrad.dynamics.islands.envelope import Envelope
from kinegrad.dynamics.islands.graph import Islands, IslandSpan, find_islands
from kinegrad.dynamics.islands.problem import (
    BodyContact,
    LineTerms,
    MechanismCost,
    SceneProblem,
    iterate_to_convergence,
    shift_twist,
    shift_wrench,
)
from kinegrad.numerics.arrays import add_at, put, take
from kinegrad.numerics.linalg import matmul, matvec, pack_lower, unpack_lower
from kinegrad.numerics.loops import for_range
from kinegrad.numerics.trees import member

T = TypeVar("T")


class _NewtonSystem(NamedTuple):
    gradient: Array
    hessian: Envelope


class _BodyPair(NamedTuple):
    bodies: Array
    first_slot: Array
    end_slot: Array


def _change_if(condition: Array, change: Callable[[T], T], value: T) -> T:
    changed: T = lax.cond(condition, change, lambda same: same, value)
    return changed


def _permuted(x: Array, index: Array) -> Array:
    return x.at[index[: len(x)]].get(mode="clip", wrap_negative_indices=False)


class _IslandCost(NamedTuple):
    """The terms of the cost that belong to a span of islands."""

    problem: SceneProblem
    islands: Islands
    span: IslandSpan

    def fold_mechanisms(self, add: Callable[[T, MechanismCost, Array, int], T], start: T) -> T:
        """Fold `add(total, cost, first rank, number of blocks)` over the mechanisms."""

        def add_if_member(total: T, rank: Array, blocks: np.ndarray, costs: MechanismCost) -> T:
            within, length = take(self.islands.order, rank) - blocks[0, 0], blocks.shape[1]
            index = lax.div(within, jnp.int32(length))
            is_head = (within >= 0) & (index < len(blocks)) & (index * length == within)
            return _change_if(is_head, lambda x: add(x, member(costs, index), rank, length), total)

        def visit(rank: Array, total: T) -> T:
            # A `switch` whose branches all write the same array would copy it.
            for group, costs in zip(self.problem.layout.groups, self.problem.costs, strict=True):
                total = add_if_member(total, rank, group.blocks, costs)
            return total

        return for_range(self.span.start, self.span.end, visit, start)

    def fold_pairs(self, add: Callable[[T, _BodyPair], T], start: T) -> T:
        def visit(k: Array, total: T) -> T:
            first, end = take(self.islands.pairs, k)
            return add(total, _BodyPair(take(self.problem.contacts.bodies, first), first, end))

        return for_range(self.span.first_pair, self.span.end_pair, visit, start)

    def fold_points(self, pair: _BodyPair, add: Callable[[T, BodyContact], T], start: T) -> T:
        def visit(slot: Array, total: T) -> T:
            return add(total, member(self.problem.contacts, slot))

        return for_range(pair.first_slot, pair.end_slot, visit, start)

    def head_rank(self, body: Array) -> Array:
        return take(self.islands.rank, take(self.problem.layout.body_head, body))

    def twist(self, x: Array, body: Array) -> Array:
        layout = self.problem.layout
        if layout.all_loose:
            return take(x, self.head_rank(body))

        def add(k: Array, total: Array) -> Array:
            block, twists = self.problem.support(body, k)
            return total + matvec(twists.T, take(x, take(self.islands.rank, block)))

        is_loose = take(layout.axes_row[layout.body_head] == 0, body)
        count = jnp.where(is_loose, 0, take(layout.support_size, body))
        return for_range(0, count, add, jnp.where(is_loose, take(x, self.head_rank(body)), 0.0))

    def relative_twist(self, x: Array, pair: _BodyPair) -> Array:
        first, second = (self.twist(x, body) for body in pair.bodies)
        return second - shift_twist(first, self.problem.offset(pair.bodies))

    def expand(self, x: Array, room: _NewtonSystem) -> tuple[_NewtonSystem, Array]:
        """The gradient and the Hessian at `x`, and the rough size of the cost."""
        s, islands = self.problem.structure, self.islands

        def set_mechanism(carry: Any, cost: MechanismCost, rank: Array, length: int) -> Any:
            (gradient, (diagonal, blocks)), total_size = carry
            own_gradient, hessian, size = cost.expand(_window(x, rank, length))
            for i in range(length):
                gradient = put(gradient, rank + i, own_gradient[i])
                diagonal = put(diagonal, rank + i, pack_lower(hessian[i, :, i]))
                for j in range(i + 1, length):
                    at = envelope.position(islands, rank + i, rank + j)
                    blocks = put(blocks, at, hessian[j, :, i].T)
            return _NewtonSystem(gradient, Envelope(diagonal, blocks)), total_size + size

        def add_pair(total: _NewtonSystem, pair: _BodyPair) -> _NewtonSystem:
            twist = self.relative_twist(x, pair)

            def add_point(sums: Any, contact: BodyContact) -> Any:
                basis = contact.basis()
                acceleration = matvec(basis, twist)
                force = friction_cones.force(s, contact.cone, acceleration)
                weighted = matmul(friction_cones.hessian(s, contact.cone, acceleration), basis)
                hessian = pack_lower(matmul(basis.T, weighted))
                return sums[0] + matvec(basis.T, force), sums[1] + hessian

            zeros = jnp.zeros(WIDTH), pack_lower(jnp.zeros((WIDTH, WIDTH)))
            wrench, hessian = self.fold_points(pair, add_point, zeros)
            return self._spread(total, pair, wrench, unpack_lower(hessian))

        room = _NewtonSystem(room.gradient, envelope.clear(islands, self.span, room.hessian))
        total, size = self.fold_mechanisms(set_mechanism, (room, jnp.zeros((), x.dtype)))
        return self.fold_pairs(add_pair, total), size

    def _spread(self, total: _NewtonSystem, pair: _BodyPair, *terms: Array) -> _NewtonSystem:
        """Add the wrench on a pair's second body, and the Hessian in the relative twist."""
        layout = self.problem.layout
        if layout.all_loose:
            return self._spread_over_loose(total, pair, *terms)
        first, second = (take(layout.axes_row[layout.body_head] == 0, x) for x in pair.bodies)
        total = _change_if(
            first & second, lambda x: self._spread_over_loose(x, pair, *terms), total
        )
        return _change_if(
            ~(first & second), lambda x: self._spread_over_any(x, pair, *terms), total
        )

    def _spread_over_loose(
        self, total: _NewtonSystem, pair: _BodyPair, wrench: Array, hessian: Array
    ) -> _NewtonSystem:
        first, second = map(self.head_rank, pair.bodies)
        offset = self.problem.offset(pair.bodies)

        def add_first(total: _NewtonSystem) -> _NewtonSystem:
            (gradient, (diagonal, blocks)), coupling = total, shift_wrench(hessian, offset)
            gradient = add_at(gradient, first, shift_wrench(wrench, offset))
            diagonal = add_at(diagonal, first, pack_lower(shift_wrench(coupling.T, offset)))
            ranks = jnp.minimum(first, second), jnp.maximum(first, second)
            block = -jnp.where(second < first, coupling, coupling.T)
            blocks = add_at(blocks, envelope.position(self.islands, *ranks), block)
            return _NewtonSystem(gradient, Envelope(diagonal, blocks))

        gradient, (diagonal, blocks) = _change_if(pair.bodies[0] > 0, add_first, total)
        diagonal = add_at(diagonal, second, pack_lower(hessian))
        return _NewtonSystem(add_at(gradient, second, -wrench), Envelope(diagonal, blocks))

    def _spread_over_any(
        self, total: _NewtonSystem, pair: _BodyPair, wrench: Array, hessian: Array
    ) -> _NewtonSystem:
        """A block that moves both bodies is visited twice, once for each."""
        first, second = (take(self.problem.layout.support_size, body) for body in pair.bodies)

        def support(k: Array) -> tuple[Array, Array]:
            side = k >= first
            block, twists = self.problem.relative_support(pair.bodies, side, k - side * first)
            return take(self.islands.rank, block), twists

        def add_row(i: Array, total: _NewtonSystem) -> _NewtonSystem:
            row, twists = support(i)
            weighted = matmul(twists, hessian)

            def add_block(j: Array, matrix: Envelope) -> Envelope:
                column, others = support(j)

                def add(matrix: Envelope) -> Envelope:
                    block = matmul(weighted, others.T)
                    at = envelope.position(self.islands, row, column)
                    return Envelope(
                        _change_if(
                            row == column,
                            lambda x: add_at(x, row, pack_lower(block)),
                            matrix.diagonal,
                        ),
                        _change_if(row < column, lambda x: add_at(x, at, block), matrix.blocks),
                    )

                return _change_if(row <= column, add, matrix)

            gradient = add_at(total.gradient, row, -matvec(twists, wrench))
            return _NewtonSystem(gradient, for_range(0, first + second, add_block, total.hessian))

        return for_range(0, first + second, add_row, total)

    def along(self, x: Array, ascent: Array, alpha: Array) -> LineTerms:
        """The cost's derivatives in `alpha`, at `x - alpha * ascent`."""
        s = self.problem.structure

        def add_mechanism(total: Any, cost: MechanismCost, rank: Array, length: int) -> Any:
            own = cost.along(s, _window(x, rank, length), -_window(ascent, rank, length), alpha)
            return total[0] + own[0], total[1] + own[1], total[2] | own[2]

        def add_pair(total: Any, pair: _BodyPair) -> Any:
            twists = self.relative_twist(x, pair), -self.relative_twist(ascent, pair)

            def add_point(total: Any, contact: BodyContact) -> Any:
                before, rate = (matvec(contact.basis(), twist) for twist in twists)
                after = before + alpha * rate
                force, hessian = friction_cones.directional_terms(s, contact.cone, after, rate)
                nonlinear = friction_cones.is_nonlinear(s, contact.cone, before, after)
                return total[0] - force, total[1] + hessian, total[2] | nonlinear

            return self.fold_points(pair, add_point, total)

        zeros = jnp.zeros_like(alpha), jnp.zeros_like(alpha), jnp.array(False)
        return self.fold_pairs(add_pair, self.fold_mechanisms(add_mechanism, zeros))


def _window(x: Array, start: Array, length: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False)


def _prepare(problem: SceneProblem, x: Array) -> tuple[Islands, Array, _NewtonSystem]:
    """The islands, `x` by rank, and room for an expansion."""
    islands = find_islands(problem.layout, problem.contacts.bodies, problem.filled)
    room = _NewtonSystem(jnp.zeros_like(x), envelope.allocate(problem.layout.fixed))
    return islands, _permuted(x, islands.order), room


def minimize(problem: SceneProblem, guess: Array) -> Array:
    """(blocks, 6): the constrained acceleration."""
    islands, guess, room = _prepare(problem, guess)

    def solve_island(island: Array, carry: Any) -> Any:
        span = islands.span(island, island + 1)
        cost = _IslandCost(problem, islands, span)

        def iterate(carry: tuple[Array, _NewtonSystem]) -> tuple[Any, Array]:
            x, room = carry
            (gradient, hessian), size = cost.expand(x, room)
            factor = envelope.factorize(islands, span, hessian)
            ascent, decrement = envelope.solve(islands, span, factor, gradient)
            line = functools.partial(cost.along, x, ascent)
            alpha, nonlinear = step_length(line, decrement, size)

            def advance(rank: Array, x: Array) -> Array:
                return add_at(x, rank, -alpha * take(ascent, rank))

            moved = for_range(span.start, span.end, advance, x)
            return (moved, _NewtonSystem(ascent, factor)), nonlinear

        return iterate_to_convergence(iterate, carry)

    return _permuted(for_range(0, islands.number, solve_island, (guess, room))[0], islands.rank)


def hessian_solver(problem: SceneProblem, x: Array) -> Callable[[Array], Array]:
    """Factor the Hessian at `x`, and return the function that solves with it."""
    islands, x, room = _prepare(problem, x)
    span = islands.span(jnp.int32(0), islands.number)
    (_, hessian), _ = _IslandCost(problem, islands, span).expand(x, room)
    factor = envelope.factorize(islands, span, hessian)

    def solve(b: Array) -> Array:
        solved, _ = envelope.solve(islands, span, factor, _permuted(b, islands.order))
        return _permuted(solved, islands.rank)

    return solve
