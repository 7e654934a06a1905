"""The Panda picks a cube from a random place, and sets it down at another.

python examples/panda_pick.py mujoco_menagerie/franka_emika_panda/scene.xml
"""

import bench_top
import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import costs, mpc

HALF, CARRY = 0.02, 0.12  # [m]: half the cube's side, and the height at which it is carried
OPEN, CLOSED = 255, 0  # the gripper's controls
# Over the cube, round it, gripped, lifted, over the target, down, released, clear of it.
TIMES = np.array([1.0, 1.6, 2.0, 2.4, 3.2, 3.8, 4.3, 4.7])


def scene(path):
    spec = mujoco.MjSpec.from_file(str(path))
    spec.body("hand").add_site(name="tool", pos=[0, 0, 0.103], quat=[1, 0, 0, -1])
    cube = spec.worldbody.add_body(name="cube", pos=[0.5, 0, HALF])
    cube.add_freejoint()
    cube.add_geom(type=bench_top.BOX, size=[HALF] * 3, mass=0.05, rgba=[0.2, 0.5, 0.9, 1])
    return spec


def pick_cost(sys, start, target):
    """The cube goes from one pose (x, y, angle) to the other."""
    home = sys.state("home")
    x, y, angles = np.array([start] * 4 + [target] * 4).T
    tool = np.column_stack([x, y, [CARRY, HALF, HALF, CARRY, CARRY, HALF, HALF, CARRY]])
    path = costs.reference([0, *TIMES], [kg.site_position(sys, home, "tool"), *tool])
    turn = costs.reference([0, *TIMES], bench_top.pointing_down(np.r_[0, angles]))
    grip = np.outer([OPEN, CLOSED, CLOSED, OPEN], np.arange(sys.nu) == 7)
    grip = costs.reference([TIMES[1], TIMES[1] + 0.2, TIMES[5] + 0.2, TIMES[6]], grip)
    return (
        costs.reach("tool", path, 1000.0)
        + costs.orientation("tool", turn, 100.0)
        + costs.reach("cube", costs.reference(TIMES[2:6], tool[2:6]), [1000.0, 1000.0, 0.0])
        + costs.effort([0.0] * 7 + [1.0], reference=grip)
        + costs.posture(home, 0.01, joints=range(7))
        + costs.joint_velocity(0.5, joints=range(7))
    )


def build(path):
    sys = kg.load(scene(path))
    return sys, mpc.Controller(sys, cost=pick_cost(sys, np.zeros(3), np.zeros(3)))


def trial(path, sys, controller, seed):
    rng, model = np.random.default_rng(seed), scene(path).compile()
    start, target = np.array([0.5, 0, 0]) + rng.uniform(-1, 1, (2, 3)) * [0.12, 0.25, np.pi / 4]
    data = mujoco.MjData(model)
    data.qpos = *model.key("home").qpos[:9], *start[:2], HALF, *bench_top.yaw_quaternion(start[2])
    cost = pick_cost(sys, start, target)
    run = plant.run(controller, sys, model, data, TIMES[-1], cost=cost)

    figures = {
        "lift [m]": run.states.qpos[:, 11].max() - HALF,
        "distance [m]": np.linalg.norm(data.qpos[9:12] - [*target[:2], HALF]),
    }
    lift, distance = figures.values()
    return lift > 0.05 and distance < 0.005, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial)
