"""`Solver`: the interface of a trajectory optimiser, whose options are the leaves of a pytree."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax

from kinegrad import checks
from kinegrad.checks import Check
from kinegrad.control.solvers.problem import ControlProblem, Guess, Solution
from kinegrad.control.solvers.user_result import SolverResult, as_solution
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer

_AS_STATIC = 'dataclasses.field(default=..., metadata={"static": True})'


class Footprint(NamedTuple):
    """What a solver holds in memory at once, beyond one plan."""

    rollouts: int = 1
    floats_per_knot: int = 0


class Solver:
    """The base of all solvers. For your own, subclass it as a frozen dataclass, and write `solve`.

    The fields are the options. One must be `max_iterations`, which a `Controller` replaces with the
    budget of each call. Each is a leaf of a pytree: it holds numbers, `solve` sees it as a traced
    array, and a new value causes no recompile. For a size, a string or a function, declare the
    field with `metadata={"static": True}`. A new value of that causes a recompile.

    constraint_tolerance: the most by which a converged plan may violate a constraint. It is 1e-4,
        unless you make it a field.
    controller_iterations: a class attribute, which gives a `Controller` its default budget.
    """

    max_iterations: int
    constraint_tolerance: float = 1e-4
    controller_iterations: ClassVar[int] = 2

    # The rest is for the built-in solvers only.
    multiple_shooting: ClassVar[bool] = False  # it can start from states that have gaps
    bounds_forces: ClassVar[bool] = False  # it obeys limits on controls that move with the state
    differentiable: ClassVar[bool] = False  # it leaves the gains and duals that a derivative needs
    real_time: ClassVar[bool] = False  # it leaves to the next call of a controller what can wait

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, _flatten, cls._unflatten)

    def __post_init__(self) -> None:
        """Checks return plain Python numbers, so an option's type never causes a second trace."""
        for field in _fields(self):
            value = getattr(self, field.name)
            if _is_static(field) or not is_tracer(value):
                object.__setattr__(self, field.name, _check_of(field)(field.name, value))

    def solve(self, problem: ControlProblem, guess: Guess) -> SolverResult | Solution:
        """Improve `guess.controls` (horizon, nu), and return an `mpc.SolverResult`.

        It runs under `jit`, so loop with `jax.lax.while_loop`. The problem offers:

        evaluate(controls): the cost () and the p constraints (horizon + 1, p) of a rollout. It
            works under `grad` and `vmap`. The cost is NaN if the rollout diverges. Keeping the
            controls within `bounds()` is up to you.
        equalities: a NumPy array (p,) that says which constraints must be zero. The others must be
            at most zero.
        bounds(): the lowest and the highest control, (nu,) each, which may be infinite.
        control_scale(): a change of each control that is large for this model, (nu,).
        """
        raise NotImplementedError

    def with_budget(self, max_iterations: Any) -> Solver:
        """A copy with this `max_iterations`, which may be traced."""
        solver: Any = self
        copy: Solver = dataclasses.replace(solver, max_iterations=max_iterations)
        return copy

    def footprint(self, horizon: int, n: int, m: int) -> Footprint:
        """A lower bound, for n tangent coordinates of the state and m controls."""
        return Footprint()

    @classmethod
    def _unflatten(cls, static: Any, leaves: Any) -> Any:
        solver = object.__new__(cls)  # JAX passes placeholders, which would fail the checks
        names = [field.name for field in _fields(cls) if not _is_static(field)]
        for name, value in (*static, *zip(names, leaves, strict=True)):
            object.__setattr__(solver, name, value)
        return solver


def option(default: Any, check: Check, *, static: bool = False) -> Any:
    """A field of a built-in solver. Changing a static one causes a recompile."""
    return dataclasses.field(default=default, metadata={"check": check, "static": static})


def run_solver(solver: Solver, problem: ControlProblem, guess: Guess) -> Solution:
    """Call `solver.solve`, and check and complete the result of a user's solver."""
    result = solver.solve(problem, guess)
    if isinstance(result, Solution):
        return result
    return as_solution(type(solver).__name__, result, problem, guess, solver.constraint_tolerance)


def check_solver(solver: Any) -> None:
    choices = "mpc.ILQR(), Shooting(), MPPI(), CEM() or an instance of your own subclass"
    checks.check_type("solver", solver, Solver, choices)
    cls: Any = type(solver)
    _check_class(cls)


@functools.lru_cache(64)
def _check_class(cls: Any) -> None:
    name = cls.__name__
    if cls.solve is Solver.solve or not checks.accepts(cls.solve, 3):
        raise ArgumentError(f"{name} needs a method solve(self, problem, guess).")
    if not dataclasses.is_dataclass(cls):
        raise ArgumentError(f"{name} must be a dataclass. Add @dataclass(frozen=True) to it.")
    if not any(f.name == "max_iterations" and not _is_static(f) for f in _fields(cls)):
        raise ArgumentError(
            f"{name} needs a field max_iterations that is not static, because a Controller sets "
            "it in each call. Add `max_iterations: int = 100`."
        )


def _fields(solver: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(solver)


def _is_static(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("static"))


def _check_of(field: dataclasses.Field[Any]) -> Check:
    if "check" in field.metadata:
        check: Check = field.metadata["check"]
        return check
    if field.name == "max_iterations":
        return checks.positive_integer
    return _check_hashable if _is_static(field) else _check_numeric


def _check_hashable(name: str, value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"{name} is a static option, so it must be hashable, and {value!r:.60} is not. Use a "
            "tuple, or make it an ordinary field."
        ) from None
    return value


def _check_numeric(name: str, value: Any) -> Any:
    for leaf in jax.tree.leaves(value):
        try:
            jax.typeof(leaf)
        except TypeError:
            raise ArgumentError(
                f"{name} is traced, so it must hold numbers or arrays, not {leaf!r:.60}. Declare "
                f"it as {_AS_STATIC}."
            ) from None
    return value


def _flatten(solver: Solver) -> tuple[list[Any], tuple[tuple[str, Any], ...]]:
    options = [(f.name, getattr(solver, f.name), _is_static(f)) for f in _fields(solver)]
    leaves = [value for _, value, static in options if not static]
    return leaves, tuple((name, value) for name, value, static in options if static)
