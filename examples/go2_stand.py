"""Go2 stands on the default cost, although it is 10% heavier than its model and is pushed.

python examples/go2_stand.py mujoco_menagerie/unitree_go2/scene.xml
"""

import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import mpc


def build(path):
    sys = kg.load(path, collisions="world").replace(timestep=0.01)
    return sys, mpc.Controller(sys, horizon=50)


def trial(path, sys, controller, seed):
    rng = np.random.default_rng(seed)
    model = mujoco.MjModel.from_xml_path(str(path))
    model.body_mass *= 1.1
    model.body_inertia *= 1.1
    mujoco.mj_setConst(model, mujoco.MjData(model))
    force = rng.choice([-1, 1]) * rng.uniform(80, 100)
    push = plant.Push("base", np.array([0, force, 0]), rng.uniform(0.8, 1.2), 0.1)
    run = plant.run(controller, sys, model, plant.start(model, rng, "home"), 3.0, push=push)

    figures = {
        "push [N]": force,
        "lowest height [m]": run.states.qpos[:, 2].min(),
        "largest tilt [rad]": plant.tilt(sys, run.states, "base").max(),
        "final speed [m/s]": np.linalg.norm(run.states.qvel[-1, :3]),
    }
    _, height, tilt, speed = figures.values()
    return height > 0.24 and tilt < 0.2 and speed < 0.02, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial)
