"""An arm with a flat paddle moves up to a block, and pushes it to a target pose.

python examples/push_block.py
"""

import bench_top
import mujoco
import numpy as np
import plant
from scipy.interpolate import CubicHermiteSpline

import kinegrad as kg
from kinegrad import costs, mpc

MODEL = kg.builtin_models()["arm"]
HALF_SIZE, PADDLE = np.array([0.04, 0.05, 0.025]), np.array([0.005, 0.04, 0.015])
START, APPROACH, PUSH = np.array([0.33, 0.0, 0.08]), 1.0, 3.0  # [m], [s], [s]


def scene(path):
    spec, hand = bench_top.scene(path, HALF_SIZE, mass=0.3, friction=0.3)
    shape = {"type": bench_top.BOX, "size": PADDLE, "pos": [0, 0, 0.08], "mass": 0.05}
    hand.add_geom(name="paddle", contype=1, conaffinity=1, friction=[1, 0, 0], **shape)
    return spec


def push_cost(start, target):
    """The block follows a curve from one pose (x, y, angle) to the other, facing along it.

    Contact has no gradient across the least gap, so a paddle that followed the block would stop
    whenever they parted. It follows the place where the block's back face should be.
    """
    poses, times = np.array([start, target]), np.linspace(0, 1, 30)
    headings = np.column_stack([np.cos(poses[:, 2]), np.sin(poses[:, 2])])
    curve = CubicHermiteSpline(
        [0, 1], poses[:, :2], np.linalg.norm((target - start)[:2]) * headings
    )
    progress, times = np.r_[0, times**2 * (3 - 2 * times)], np.r_[0, APPROACH + PUSH * times]
    angles = np.arctan2(*curve(progress, 1).T[::-1])
    block = np.column_stack([curve(progress), np.full(len(times), HALF_SIZE[2])])
    behind = HALF_SIZE[0] + PADDLE[0] + 0.06 * (times == 0)
    paddle = block - (behind * np.array([np.cos(angles), np.sin(angles), 0 * angles])).T
    return (
        costs.reach("box", costs.reference(times, block), [3000.0, 3000.0, 0.0])
        + costs.orientation("box", costs.reference(times, bench_top.yaw_quaternion(angles)), 30.0)
        + costs.reach("tool", costs.reference(times, paddle), 3000.0)
        + costs.orientation("tool", costs.reference(times, bench_top.pointing_down(angles)), 100.0)
        + costs.joint_velocity(0.5)
        + costs.control_rate(0.01)
    )


def build(path):
    sys = kg.load(scene(path))
    return sys, mpc.Controller(sys, cost=push_cost(np.zeros(3), np.ones(3)))


def trial(path, sys, controller, seed):
    rng, model = np.random.default_rng(seed), scene(path).compile()
    start = np.array([0.44, 0, 0]) + rng.uniform(-1, 1, 3) * [0.01, 0.04, 0.2]
    target = np.array([0.64, 0, 0]) + rng.uniform(-1, 1, 3) * [0.02, 0.05, 0.3]
    data = mujoco.MjData(model)
    data.qpos = (
        *bench_top.hover_configuration(sys, START),
        *start[:2],
        HALF_SIZE[2],
        *bench_top.yaw_quaternion(start[2]),
    )
    cost = push_cost(start, target)
    run = plant.run(controller, sys, model, data, APPROACH + PUSH + 0.5, cost=cost)

    x, y, _, w, _, _, z = data.qpos[7:]
    figures = {
        "first gap [m]": float(kg.geom_distance(sys, run.states[0], "paddle", "box")),
        "distance [m]": np.hypot(x - target[0], y - target[1]),
        "angle [rad]": abs(2 * np.arctan2(z, w) - target[2]),
    }
    gap, distance, angle = figures.values()
    return gap > 0.02 and distance < 0.02 and angle < 0.1, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial, MODEL)
