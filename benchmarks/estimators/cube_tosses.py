"""Fit a cube's contact to 100 real tosses, and predict 100 others from their first rows.

python -m benchmarks.estimators.cube_tosses LOGS

LOGS holds cube_toss/, from ContactNets (DAIRLab/dair_pll). The predictions are C MuJoCo's, of the
saved model. Tosses 100 to 174 served to choose the parameters below, and are not scored.
"""

import sys
import tempfile
from pathlib import Path

import mujoco
import numpy as np

import kinegrad as kg
from kinegrad import sysid

RATE, WIDTH = 148.0, 0.1048  # [Hz], [m]
FITTED, SCORED = range(100), range(175, 275)
DRAKE, AIM = (13.5, 16.5), (12.5, 16.0)  # [% of the width], [°]
PARAMS = [
    sysid.param("geom_friction", "cube", columns=0),
    sysid.param("geom_solref", "cube"),
    sysid.param("geom_size", "cube"),
    sysid.param("body_inertia", "cube"),
]


def tosses(folder, numbers):
    with np.load(folder / "tosses.npz") as file:
        toss, qpos, qvel = file["toss"], file["qpos"], file["qvel"]
    rows = (np.flatnonzero(toss == k) for k in numbers)
    return [sysid.Log(np.arange(len(x)) / RATE, qpos[x], qvel[x]) for x in rows]


def score(model, logs):
    """The mean distance [% of the width] and angle [°], over time and then over tosses."""
    errors, steps = [], round(1 / RATE / model.opt.timestep)
    for log in logs:
        data, poses = mujoco.MjData(model), []
        data.qpos, data.qvel = log.qpos[0], log.qvel[0]
        for _ in log.time:
            poses.append(data.qpos.copy())
            mujoco.mj_step(model, data, steps)
        distance = np.linalg.norm((poses - log.qpos)[:, :3], axis=1)
        cosine = np.abs(np.sum((poses * log.qpos)[:, 3:], 1)).clip(max=1)
        errors.append((100 * distance.mean() / WIDTH, np.degrees(2 * np.arccos(cosine)).mean()))
    return np.mean(errors, 0), np.std(errors, 0) / np.sqrt(len(logs))


def saved(fit):
    with tempfile.TemporaryDirectory() as folder:
        return mujoco.MjModel.from_xml_path(str(fit.save_model(Path(folder, "cube.xml"))))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not (folder := Path(sys.argv[1], "cube_toss")).is_dir():
        sys.exit(__doc__)
    print(fit := sysid.fit(kg.load(folder / "cube.xml"), tosses(folder, FITTED), PARAMS))
    nominal = mujoco.MjModel.from_xml_path(str(folder / "cube.xml"))
    for name, model in (("nominal", nominal), ("fitted", saved(fit))):
        means, errors = score(model, tosses(folder, SCORED))
        print(f"{name}: {means[0]:.1f} ± {errors[0]:.1f} %, {means[1]:.1f} ± {errors[1]:.1f} °")
    print("Drake, as quoted: {} %, {} °. The aim: {} %, {} °.".format(*DRAKE, *AIM))
    sys.exit(int(np.any(means >= DRAKE) or fit.status == sysid.Status.POOR_FIT))
