"""Go2 trots at 0.5 m/s, with 20 ms of latency and 3 kg on its back that its model lacks.

python examples/go2_trot.py mujoco_menagerie/unitree_go2/scene.xml
"""

import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import costs, mpc

SPEED, LATENCY, PAYLOAD = 0.5, 0.02, 3.0


def build(path):
    sys = kg.load(path)
    return sys, mpc.Controller(sys, cost=costs.walking(sys, (SPEED, 0.0)), latency=LATENCY)


def trial(path, sys, controller, seed):
    rng = np.random.default_rng(seed)
    model = mujoco.MjModel.from_xml_path(str(path))
    model.body("base").mass += PAYLOAD
    mujoco.mj_setConst(model, mujoco.MjData(model))
    push = plant.Push("base", np.array([0, rng.uniform(-50, 50), 0]), rng.uniform(2, 6), 0.1)
    data = plant.start(model, rng, "home")
    run = plant.run(controller, sys, model, data, 10.0, latency=LATENCY, push=push)

    figures = {
        "speed [m/s]": plant.final_speed(run.states),
        "lowest height [m]": run.states.qpos[:, 2].min(),
        "largest tilt [rad]": plant.tilt(sys, run.states, "base").max(),
    }
    speed, height, tilt = figures.values()
    return abs(speed - SPEED) < 0.1 * SPEED and height > 0.2 and tilt < 0.3, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial)
