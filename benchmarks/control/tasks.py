"""A speed limit and three tasks of manipulation, under the default controller, on C MuJoCo.

The tasks are those of `examples/`, which say when a trial has passed.
"""

import allegro_turn
import mujoco
import numpy as np
import panda_pick
import push_block

import kinegrad as kg
from benchmarks.control import trials
from benchmarks.results import Outcome
from kinegrad import mpc

CASE = "Speed limits and manipulation"
MAX_SPEED, TOP_SPEED = 1.0, 1.05  # [rad/s]: the limit, and the most that the plant may reach
TRAVEL = np.array([1.5, 0.4, 1.0, 0.6, 1.5, 0.8, 1.5])  # [rad]: how far each joint may have to go
ARRIVED, SECONDS = 0.02, 3.0  # [rad], [s]
PUSH_SEEDS = range(trials.SEEDS.start, trials.SEEDS.start + 20)


def _row(model, task, passed, needed, result):
    cells = {"Task": task, "Passes": f"{sum(passed)} of {len(passed)}", "Worst result": result}
    return Outcome(CASE, model, cells, bool(sum(passed) < needed))


def _move(controller, system, model, seed):
    """The top speed on the way to a random goal, and the time over the least that is allowed."""
    data = mujoco.MjData(model)
    data.qpos = model.key("home").qpos
    rng, goal = np.random.default_rng(seed), data.qpos.copy()
    travel = TRAVEL * rng.uniform(0.5, 1, 7) * rng.choice([-1, 1], 7)
    goal[:7] += travel

    def until_there(data):
        if np.abs(data.qpos - goal).max() < ARRIVED:
            return False
        return None if data.time else {"goal": system.state(qpos=goal)}

    episode = trials.run(controller, system, model, data, SECONDS, event=until_there)
    seconds = data.time if until_there(data) is False else np.inf
    return episode.top_speed.max(), seconds * MAX_SPEED / np.abs(travel).max()


def limited_speed(path):
    system, model = kg.load(path), mujoco.MjModel.from_xml_path(str(path))
    controller = mpc.Controller(system, max_speed=MAX_SPEED)
    speeds, times = np.array([_move(controller, system, model, s) for s in trials.SEEDS]).T
    passed = (speeds < TOP_SPEED) & np.isfinite(times)
    result = f"{speeds.max():.3f} rad/s; {times.max():.2f} times the least time"
    return _row(path.parent.name, f"`max_speed={MAX_SPEED:g}`", passed, len(passed), result)


def example(module, path, model, seeds, may_fail, *shown):
    """shown: the figures of which to give the largest."""
    built = module.build(path)
    passed, figures = zip(*(module.trial(path, *built, seed)[:2] for seed in seeds), strict=True)
    result = "; ".join(f"{name}: {max(each[name] for each in figures):.2g}" for name in shown)
    return _row(model, f"`{module.__name__}`", passed, len(seeds) - may_fail, result)


def run(path):
    """The built-in arm has no folder among the robots, so its task runs with the Panda's."""
    name = path.parent.name
    if name == "wonik_allegro":
        yield example(allegro_turn, path, name, trials.SEEDS, 1, "final error [rad]")
        return
    yield limited_speed(path)
    yield example(panda_pick, path, name, trials.SEEDS, 0, "distance [m]")
    yield example(push_block, push_block.MODEL, "arm", PUSH_SEEDS, 1, "distance [m]", "angle [rad]")
