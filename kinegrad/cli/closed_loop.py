"""Closed-loop MPC in simulation, with its report and its plot, for `plan` and `demo`.

The controller replans at every knot. Between knots, the simulation runs under the latest plan's
feedback.
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.progress import track

from kinegrad import checks, mpc
from kinegrad.cli import outputs
from kinegrad.cli.scenarios import Scenario
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.simulation import step
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError, KinegradError

_BUDGET: dict[str, Any] = {"first_iterations": mpc.ILQR().max_iterations, "max_iterations": 5}
_DEFAULT_DURATION = 3  # in horizons


class ClosedLoopResult(NamedTuple):
    first_plan: mpc.Plan
    states: State  # one for each step of the simulation, and the start
    compile_seconds: float
    first_plan_seconds: float
    replan_seconds: list[float]

    def describe_setup(self, scenario: Scenario) -> str:
        knots = f"{scenario.options['horizon']} knots of {1e3 * self.first_plan.dt:g} ms"
        return f"{scenario.title}: {knots}\n  compiling    {self.compile_seconds:.1f} s"

    def describe_first_plan(self) -> str:
        plan = self.first_plan
        status = mpc.Status(int(plan.status)).name.lower().replace("_", " ")
        return (
            f"  first plan   cost {plan.cost:.4g} in {1e3 * self.first_plan_seconds:.1f} ms "
            f"({plan.iterations} iterations, {status})"
        )

    def describe_replanning(self) -> str:
        median = statistics.median(self.replan_seconds)
        return f"  replanning   {1e3 * median:.2f} ms (median of {len(self.replan_seconds)})"

    def metrics(self) -> dict[str, Any]:
        return {
            "cost": self.first_plan.cost,
            "status": mpc.Status(int(self.first_plan.status)).name,
            "iterations": self.first_plan.iterations,
            "compile_seconds": self.compile_seconds,
            "first_plan_seconds": self.first_plan_seconds,
            "replan_seconds": statistics.median(self.replan_seconds),
        }


@jax.jit
def _follow_one_knot(sys: System, state: State, plan: mpc.Plan) -> tuple[State, State]:
    """The state at the next knot, and the states after each step on the way to it."""

    def advance(state: State, _: None) -> tuple[State, State]:
        next_state = step(sys, state, plan.control(state))
        return next_state, next_state

    return jax.lax.scan(advance, state, length=plan.substeps)


def controller_for(scenario: Scenario) -> mpc.Controller:
    return mpc.Controller(scenario.sys, **(_BUDGET | scenario.options))


def simulate(scenario: Scenario, seconds: float, console: Console) -> ClosedLoopResult:
    controller = controller_for(scenario)
    with console.status("Compiling (kernels are cached for next time)"):
        if not console.is_terminal:
            console.print(f"{scenario.title}: compiling")
        started = time.perf_counter()
        controller.warmup()
        compile_seconds = time.perf_counter() - started

    def replan(state: State) -> tuple[mpc.Plan, float]:
        started = time.perf_counter()
        controller(state)
        if controller.plan is None or controller.status == mpc.Status.NON_FINITE:
            raise KinegradError(
                f"Planning diverged at {state.time:.3f} s. Give the model a shorter timestep."
            )
        return controller.plan, time.perf_counter() - started

    first_plan, first_plan_seconds = replan(scenario.start)
    plan, state, replan_seconds = first_plan, scenario.start, []
    segments = [jax.tree.map(lambda x: x[None], state)]
    knots = range(max(1, round(seconds / first_plan.dt)))
    for _ in track(knots, "Closed loop", console=console, transient=console.is_terminal):
        state, segment = _follow_one_knot(scenario.sys, state, plan)
        plan, elapsed = replan(state)
        segments.append(segment)
        replan_seconds.append(elapsed)
    states = jax.tree.map(lambda *leaves: jnp.asarray(np.concatenate(leaves)), *segments)
    return ClosedLoopResult(first_plan, states, compile_seconds, first_plan_seconds, replan_seconds)


def check_duration(scenario: Scenario, seconds: float | None) -> None:
    """Raise unless the trajectory fits in memory. Joining its segments holds each step twice."""
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"--seconds must be a positive number, not {seconds}.")
    step_bytes = 2 * sum(x.nbytes for x in jax.tree.leaves(scenario.start))
    horizon, substeps = scenario.options["horizon"], scenario.options["substeps"]
    if seconds is not None:
        checks.check_fits("--seconds", int(seconds), math.ceil(step_bytes / scenario.sys.timestep))
        checks.check_fits("--substeps", substeps, step_bytes)
    elif substeps > horizon:
        checks.check_fits("--substeps", substeps, _DEFAULT_DURATION * horizon * step_bytes)
    else:
        checks.check_fits("--horizon", horizon, _DEFAULT_DURATION * substeps * step_bytes)


def add_plot_argument(parser: argparse.ArgumentParser, default: str) -> None:
    meaning = f"the motion, as PNG, SVG or PDF; default: {default}"
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help=meaning)


def drive_to_targets(
    scenarios: Sequence[Scenario], seconds: float | None, plot: Path, console: Console
) -> tuple[dict[str, Any], list[State]]:
    """Simulate each scenario, print how near its target it ends, and save one plot of them all.

    Returns the metrics by title, and the trajectories in order.
    """
    from kinegrad.view import plots  # matplotlib is slow to import

    for scenario in scenarios:
        check_duration(scenario, seconds)
    motions, metrics = {}, {}
    for scenario in scenarios:
        span = scenario.options["horizon"] * scenario.options["substeps"] * scenario.sys.timestep
        result = simulate(scenario, seconds or _DEFAULT_DURATION * span, console)
        distance = scenario.distance(result.states)
        console.print(
            f"{result.describe_setup(scenario)}\n"
            f"{result.describe_first_plan()}\n"
            f"{result.describe_replanning()}\n"
            f"  distance     {distance[0]:.3f} at the start, {distance[-1]:.4f} {scenario.unit} "
            f"after {result.states.time[-1] - scenario.start.time:.3g} s"
        )
        motions[scenario.title] = (scenario.sys, result.states, distance)
        metrics[scenario.title] = result.metrics() | {
            "first_distance": distance[0],
            "last_distance": distance[-1],
            "unit": scenario.unit,
        }
    outputs.save(plot, lambda path: plots.save_motions(path, motions), console)
    console.print(f"Saved {plot}")
    return metrics, [states for _, states, _ in motions.values()]
