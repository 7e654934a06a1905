"""A controller in closed loop with C MuJoCo on the unmodified model, and the time of its calls."""

import collections
import copy
import time
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco import rollout

from benchmarks.page import duration

SEEDS = range(1000, 1005)  # settings are tuned on seeds below 1,000
PERIOD = 0.02  # [s] between calls. `feedback` is applied once in between.
MEDIAN_CALL, SLOW_CALL = 2.5, 5.0  # the targets for the median and the p99, in MuJoCo rollouts
_ROLLOUT_INTERVAL = 10  # calls between two timings of MuJoCo


class Episode(NamedTuple):
    """One row for each control that was sent."""

    time: np.ndarray
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    top_speed: np.ndarray  # (nv,), over every step of the plant
    calls: np.ndarray  # [s] for each call but the first, which has a budget of its own
    rollouts: np.ndarray  # [s] for MuJoCo's rollouts of the horizon, if they were timed


def rollout_seconds(model, data, plan):
    """How long MuJoCo takes on one core to roll this plan's controls out from its first state."""
    controls = np.repeat(np.asarray(plan.controls), plan.substeps, 0)
    data, spec = copy.copy(data), mujoco.mjtState.mjSTATE_FULLPHYSICS
    data.qpos, data.qvel = (np.asarray(x)[0] for x in (plan.states.qpos, plan.states.qvel))
    start = np.empty(mujoco.mj_stateSize(model, spec))
    mujoco.mj_getState(model, data, start, spec)
    times = []
    for _ in range(2):  # the first warms the caches, as the calls before have for the controller
        began = time.perf_counter()
        rollout.rollout(model, data, start, controls)
        times.append(time.perf_counter() - began)
    return min(times)


def run(controller, sys, model, data, seconds, *, event=None, delay=None, timed=False):
    """Control `data` from its present state. The controller sees only positions and velocities.

    event: `event(data)` runs before each call. It may disturb the plant, and returns None, or a
        dictionary of changes such as a new `cost`, or False to end the episode.
    delay: `delay(time)` gives the seconds until a control that is sent then acts.
    timed: whether to time MuJoCo's rollouts too.
    """
    controller.reset()
    steps = max(1, round(PERIOD / 2 / model.opt.timestep))
    on_their_way, rows, calls, rollouts = collections.deque(), [], [], []
    top_speed = np.zeros(model.nv)
    for k in range(round(seconds / model.opt.timestep)):
        if k % steps == 0:
            replans = k % (2 * steps) == 0
            if (changes := event(data) if event and replans else None) is False:
                break
            measured = {name: getattr(data, name).copy() for name in ("qpos", "qvel", "act")}
            state = sys.state(**measured, time=data.time)
            began = time.perf_counter()
            ctrl = np.asarray(
                controller(state, **(changes or {})) if replans else controller.feedback(state)
            )
            if replans:
                calls.append(time.perf_counter() - began)
                if timed and len(calls) % _ROLLOUT_INTERVAL == 0:
                    rollouts.append(rollout_seconds(model, data, controller.plan))
            on_their_way.append((data.time + (delay(data.time) if delay else 0.0), ctrl))
            rows.append((data.time, measured["qpos"], measured["qvel"], ctrl))
        while on_their_way and on_their_way[0][0] < data.time + model.opt.timestep / 2:
            data.ctrl = on_their_way.popleft()[1]
        mujoco.mj_step(model, data)
        top_speed = np.maximum(top_speed, np.abs(data.qvel))
    columns = map(np.array, zip(*rows, strict=True))
    return Episode(*columns, top_speed, np.array(calls[1:]), np.array(rollouts))


def call_figures(episodes):
    """The cells of a table for the calls of timed episodes, and whether they miss a target."""
    calls = np.concatenate([episode.calls for episode in episodes])
    unit = np.median(np.concatenate([episode.rollouts for episode in episodes]))
    median, slow = np.percentile(calls, [50, 99])
    cells = {
        "Median call": duration(median),
        "In rollouts": f"{median / unit:.2f}",
        "p99 in rollouts": f"{slow / unit:.2f}",
    }
    return cells, bool(median > MEDIAN_CALL * unit or slow > SLOW_CALL * unit)
