"""1,024 rollouts: two cores against one, and float32 against float64."""

import os
from pathlib import Path

import jax
import numpy as np

import kinegrad as kg
from benchmarks.dynamics.against_mujoco import mujoco_rollouts
from benchmarks.harness import name_of, read_model, side_by_side
from benchmarks.results import Result
from benchmarks.workload import start_and_controls

BATCH = 1024
CORES = sorted(os.sched_getaffinity(0))


def on_cores(count, function):
    """`function`, with every thread of this process kept to so many cores."""

    def pinned():
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), CORES[:count])
        return function()

    return pinned


def rollouts(m, d, ctrls, x64):
    with jax.enable_x64(x64):
        sys, ctrls = kg.load(m), jax.device_put(ctrls)
        start, run = kg.State.from_mujoco(sys, d), jax.jit(jax.vmap(kg.rollout, (None, None, 0)))

    def final_positions():
        with jax.enable_x64(x64):
            return run(sys, start, ctrls).qpos.block_until_ready()

    return final_positions


def run(path):
    m, name = read_model(path), name_of(path)
    d, ctrls = start_and_controls(m, BATCH)
    double, single = (rollouts(m, d, ctrls, x64) for x64 in (True, False))
    assert single().dtype == np.float32
    difference = np.median(np.abs(double() - single()).max((1, 2)))
    assert difference < 1e-2, difference
    if jax.default_backend() == "cpu" and len(CORES) > 1:
        two, one = side_by_side(on_cores(2, double), on_cores(1, double))
        # Two virtual cores may be the threads of one real core. This shows what they can give.
        peers = [on_cores(n, mujoco_rollouts(m, d, ctrls[:32], threads=2)) for n in (2, 1)]
        fast, slow = side_by_side(*peers, seconds=1.0)
        note = f"MuJoCo gains {slow / fast:.2f}"
        yield Result("Two cores against one, 1,024 rollouts", name, two, one, 1.7, note)
    times = side_by_side(on_cores(1, single), on_cores(1, double))
    note = f"positions differ by {difference:.0e} in the median rollout"
    yield Result("Float32 against float64, 1,024 rollouts", name, *times, 1.6, note)
