"""A quadrotor flies 10 m on the default cost, with C MuJoCo as the plant.

The goal is level with the start, in a direction and with a heading that the seed chooses.
"""

import mujoco
import numpy as np

import kinegrad as kg
from benchmarks.control import trials
from benchmarks.results import Outcome
from kinegrad import mpc

CASE = "Flying 10 m with `mpc.Controller(sys, goal=goal)`"
DISTANCE, SECONDS = 10.0, 7.0  # [m], [s]
MAX_TILT, MAX_DROP, TOLERANCE = 0.8, 0.1, 0.05  # [rad], [m], [m]


def _flight(controller, system, model, seed):
    """The largest tilt and loss of height, the top speed, and the time of arrival."""
    direction, heading = np.random.default_rng(seed).uniform(-np.pi, np.pi, 2)
    data = mujoco.MjData(model)
    data.qpos = mpc.default_goal(system).qpos
    place = data.qpos[:3] + DISTANCE * np.array([np.cos(direction), np.sin(direction), 0])
    goal = system.state(qpos=[*place, np.cos(heading / 2), 0, 0, np.sin(heading / 2)])
    episode = trials.run(controller, system, model, data, SECONDS, event=lambda _: {"goal": goal})
    away = np.linalg.norm(episode.qpos[:, :3] - place, axis=1) > TOLERANCE
    return (
        2 * np.arcsin(np.linalg.norm(episode.qpos[:, 4:6], axis=1).max()),
        place[2] - episode.qpos[:, 2].min(),
        np.linalg.norm(episode.qvel[:, :3], axis=1).max(),
        np.inf if away[-1] else episode.time[away][-1],
    )


def run(path):
    system, model = kg.load(path), mujoco.MjModel.from_xml_path(str(path))
    controller = mpc.Controller(system)
    flights = [_flight(controller, system, model, seed) for seed in trials.SEEDS]
    tilt, drop, speed, arrival = np.max(flights, 0)
    cells = {
        "Largest tilt": f"{tilt:.2f} rad",
        "Height lost": f"{drop:.2f} m",
        "Top speed": f"{speed:.1f} m/s",
        "Latest arrival": f"{arrival:.1f} s",
    }
    missed = tilt > MAX_TILT or drop > MAX_DROP or arrival > SECONDS
    yield Outcome(CASE, path.parent.name, cells, bool(missed))
