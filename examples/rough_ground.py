"""The built-in quadruped trots across 3 m of a rough height field.

python examples/rough_ground.py
"""

import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import costs, mpc

MODEL = kg.builtin_models()["quadruped"]
SPEED, ROUGHNESS, CELL = 0.5, 0.06, 0.15  # [m/s]; [m], from the lowest to the highest; [m]
ROUGH = (0.6, 3.6)  # [m], along x


def scene(path):
    """Level ground at z = 0, with random heights in between."""
    x, y = CELL * np.arange(-6, 35), CELL * np.arange(-10, 11)
    heights = np.random.default_rng(0).random((len(y), len(x)))
    heights[:, (x < ROUGH[0]) | (x > ROUGH[1])] = 0.5
    spec, size = mujoco.MjSpec.from_file(str(path)), [np.ptp(x) / 2, np.ptp(y) / 2, ROUGHNESS, 0.1]
    spec.add_hfield(name="rough", nrow=len(y), ncol=len(x), size=size, userdata=heights.ravel())
    floor = spec.geom("floor")
    floor.type, floor.hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, "rough"
    floor.pos = [x.mean(), 0, -ROUGHNESS / 2]
    return spec


def build(path):
    sys = kg.load(scene(path))
    return sys, mpc.Controller(sys, cost=costs.walking(sys, (SPEED, 0.0)))


def trial(path, sys, controller, seed):
    rng, model = np.random.default_rng(seed), scene(path).compile()
    data = plant.start(model, rng, "home")
    data.qpos[:2] = rng.uniform(-0.3, 0.2), rng.uniform(-0.8, 0.8)
    run = plant.run(controller, sys, model, data, 10.0)

    figures = {
        "reached x [m]": data.qpos[0],
        "lowest height [m]": run.states.qpos[:, 2].min(),
        "largest tilt [rad]": plant.tilt(sys, run.states, "torso").max(),
    }
    reached, height, tilt = figures.values()
    return reached > ROUGH[1] + 0.3 and height > 0.2 and tilt < 0.4, figures, run


if __name__ == "__main__":
    plant.main(__doc__, build, trial, MODEL)
