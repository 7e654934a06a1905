"""The acrobot swings up with its elbow alone, and balances.

python examples/acrobot_swing_up.py
"""

import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import mpc

MODEL = kg.builtin_models()["acrobot"]


def build(path):
    sys = kg.load(path)
    return sys, mpc.Controller(sys, horizon=60, max_iterations=3, first_iterations=200)


def trial(path, sys, controller, seed):
    model = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    data.qpos, data.qvel = np.random.default_rng(seed).normal(0, 0.3, (2, 2))
    run = plant.run(controller, sys, model, data, 8.0, period=0.06)

    error = np.abs(run.states.qpos - [np.pi, 0]).max(1)
    figures = {
        "upright after [s]": run.states.time[error > 0.1][-1],
        "largest error in the last 2 s [rad]": error[run.states.time > 6].max(),
    }
    _, last_error = figures.values()
    return last_error < 0.01, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial, MODEL)
