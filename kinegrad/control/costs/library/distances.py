"""Terms on the signed distances between geoms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from kinegrad.control.costs import references
from kinegrad.control.costs.arguments import Weight
from kinegrad.control.costs.geom_pairs import (
    Pairs,
    PairSelection,
    geom_pairs,
    named_pairs,
    separation_arguments,
)
from kinegrad.control.costs.references import Target
from kinegrad.control.costs.terms import Cost, least_squares
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.queries import distances
from kinegrad.dynamics.system import System


@jax.tree_util.register_static
@dataclass(frozen=True)
class _DistanceError:
    pair: tuple[str, str]

    def __call__(self, sys: System, state: State, ctrl: Array, target: Any) -> Array:
        gaps = distances.pair_distances(sys, state, geom_pairs(sys.structure, (self.pair,)))
        return gaps.min() - references.target_at(target, state.time)


def distance(first: str, second: str, target: Target = 0.0, weight: Weight = 1.0) -> Cost:
    """The signed distance [m] between two geoms, or else bodies, less the scalar `target`.

    With the default target it draws them into contact, which the gradient of contact forces cannot.
    """
    error = _DistanceError(named_pairs("first and second", (first, second))[0])
    length = references.as_target("target", target, ())
    return least_squares("distance", weight, error, length, "target")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _SeparationError:
    """How far [m] each pair is within the margin. Distances are capped there, which gives zero."""

    selection: PairSelection

    def __call__(self, sys: System, state: State, ctrl: Array, margin: Array) -> Array:
        return margin - distances.pair_distances(
            sys, state, self.selection.geoms(sys.structure), margin
        )


def separation(
    margin: ArrayLike, weight: Weight = 1.0, *, pairs: Pairs | None = None, ignore: Pairs = ()
) -> Cost:
    """For each pair of geoms, how far [m] they are within `margin` of each other, or else zero.

    pairs: of the names of geoms, or else of bodies. By default, all that can collide in the system.
    ignore: pairs to leave out, such as the two fingers of a gripper.
    """
    margin, selection = separation_arguments(margin, pairs, ignore)
    return least_squares("separation", weight, _SeparationError(selection), margin, "margin")
