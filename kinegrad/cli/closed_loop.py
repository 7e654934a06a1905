"""Replan at every knot while a simulation runs under the latest plan's feedback."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import track

from kinegrad import mpc
from kinegrad.dynamics.simulation import step
from kinegrad.dynamics.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import KinegradError

_REPLANNING = mpc.ILQR(max_iterations=5)


@dataclass(frozen=True)
class Task:
    title: str
    sys: System
    start: State
    options: dict[str, Any]  # for `mpc.plan`
    distance: Callable[[State], Any]  # from the target, for each state of a trajectory
    unit: str


class Outcome(NamedTuple):
    first: mpc.Plan
    states: State
    compile_seconds: float
    first_seconds: float
    replan_seconds: list[float]


@jax.jit
def _follow_one_knot(sys: System, state: State, plan: mpc.Plan) -> tuple[State, State]:
    def advance(state: State, _: None) -> tuple[State, State]:
        following = step(sys, state, plan.control(state))
        return following, following

    return jax.lax.scan(advance, state, length=plan.substeps)


def _timed(make_plan: Callable[[], mpc.Plan]) -> tuple[mpc.Plan, float]:
    started = time.perf_counter()
    plan = jax.block_until_ready(make_plan())
    return plan, time.perf_counter() - started


def run(task: Task, seconds: float, console: Console) -> Outcome:
    def plan_from(state: State, **options: Any) -> mpc.Plan:
        return mpc.plan(task.sys, state, **task.options, **options)

    with console.status("Compiling (kernels are cached for next time)"):
        if not console.is_terminal:
            console.print(f"{task.title}: compiling")
        started = time.perf_counter()
        plan = plan_from(task.start, solver=_REPLANNING)
        state = _follow_one_knot(task.sys, task.start, plan)[0]
        jax.block_until_ready(plan_from(state, solver=_REPLANNING, warm_start=plan))
        compile_seconds = time.perf_counter() - started

    first, first_seconds = _timed(functools.partial(plan_from, task.start))
    plan, state, replan_seconds = first, task.start, []
    pieces = [jax.tree.map(lambda x: x[None], state)]
    knots = range(max(1, round(seconds / first.dt)))
    for _ in track(knots, "Closed loop", console=console, transient=console.is_terminal):
        state, piece = _follow_one_knot(task.sys, state, plan)
        if state.flags:
            raise KinegradError(
                f"The simulation diverged at {state.time:.3f} s. Give the model a shorter timestep."
            )
        plan, spent = _timed(
            functools.partial(plan_from, state, solver=_REPLANNING, warm_start=plan)
        )
        pieces.append(piece)
        replan_seconds.append(spent)
    states = jax.tree.map(lambda *parts: jnp.asarray(np.concatenate(parts)), *pieces)
    return Outcome(first, states, compile_seconds, first_seconds, replan_seconds)
