"""Robots walk under `costs.walking` and `latency=0.02`, on C MuJoCo with another delay.

A delay that wanders swings from 10 to 30 ms with a period of 0.5 to 4 s. On odd seeds it is instead
drawn anew from that range for each control. A speed is the mean over an episode's second half.
"""

import mujoco
import numpy as np

from benchmarks.control import trials
from benchmarks.results import Outcome

CASE = "Walking with 20 ms declared and another true delay"
LATENCY, WANDER, FIXED = 0.02, 0.01, (0.014, 0.026)  # [s]
SECONDS, SPEED = 10.0, 0.4
_FALLEN_TILT, _FALLEN_HEIGHT = 0.6, 0.6  # [rad]; a share of the height at the start


def wandering(seed):
    rng = np.random.default_rng(seed)
    if seed % 2:
        return lambda _: LATENCY + WANDER * rng.uniform(-1, 1)
    period, phase = rng.uniform([0.5, 0], [4, 2 * np.pi])
    return lambda time: LATENCY + WANDER * np.sin(2 * np.pi * time / period + phase)


def speed(controller, system, model, seed, delay, seconds):
    """That of one episode from the first keyframe, or NaN if the robot falls."""
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    data.qvel = np.random.default_rng(seed).normal(0, 0.03, model.nv)
    lowest = _FALLEN_HEIGHT * data.qpos[2]

    def has_fallen(data):
        return data.qpos[2] < lowest or 1 - 2 * np.sum(data.qpos[4:6] ** 2) < np.cos(_FALLEN_TILT)

    def watch(data):
        return False if has_fallen(data) else None

    run = trials.run(controller, system, model, data, seconds, event=watch, delay=delay)
    half = len(run.time) // 2
    distance = np.linalg.norm(run.qpos[-1, :2] - run.qpos[half, :2])
    return np.nan if has_fallen(data) else distance / (run.time[-1] - run.time[half])


def run(path, seeds=trials.SEEDS, seconds=SECONDS):
    import kinegrad as kg
    from kinegrad import costs, mpc

    model, system = mujoco.MjModel.from_xml_path(str(path)), kg.load(path)
    controller = mpc.Controller(system, cost=costs.walking(system, SPEED), latency=LATENCY)
    speeds = [speed(controller, system, model, s, wandering(s), seconds) for s in seeds]
    fixed = [speed(controller, system, model, seeds[0], lambda _, d=d: d, seconds) for d in FIXED]
    upright = [x for x in speeds if np.isfinite(x)]
    cells = {
        "No fall at 10 to 30 ms": f"{len(upright)} of {len(speeds)}",
        f"Speed for {SPEED} m/s": f"{min(upright):.2f} to {max(upright):.2f}" if upright else "",
    }
    for delay, x in zip(FIXED, fixed, strict=True):
        cells[f"At {1e3 * delay:.0f} ms"] = f"{x:.2f}" if np.isfinite(x) else "falls"
    yield Outcome(CASE, path.parent.name, cells, bool(np.isnan(speeds + fixed).any()))
