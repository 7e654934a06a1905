"""Rollouts on a height field against MuJoCo's C engine, at two sizes of cell."""

import mujoco
import numpy as np

from benchmarks.dynamics.against_mujoco import kinegrad_rollouts, mujoco_rollouts, time_rollouts
from benchmarks.harness import name_of
from benchmarks.results import Result
from benchmarks.workload import start_and_controls

CELLS, WIDTH, MAX_SLOPE = (0.15, 0.02), 3.0, 0.2  # [m]; [m]; rise over run


def on_terrain(path, cell):
    """The model, with random heights just below z = 0 in place of its plane."""
    spec, side, depth = (
        mujoco.MjSpec.from_file(str(path)),
        round(WIDTH / cell) + 1,
        MAX_SLOPE * cell,
    )
    heights, size = np.random.default_rng(0).random(side**2), [WIDTH / 2, WIDTH / 2, depth, 0.1]
    spec.add_hfield(name="rough", nrow=side, ncol=side, size=size, userdata=heights)
    (floor,) = (geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE)
    floor.type, floor.hfieldname, floor.pos = mujoco.mjtGeom.mjGEOM_HFIELD, "rough", [0, 0, -depth]
    return spec.compile()


def rollouts(path, cell, batch):
    m = on_terrain(path, cell)
    d, ctrls = start_and_controls(m, batch)
    qpos, ours, theirs, compiling = time_rollouts(kinegrad_rollouts(m, d, ctrls), m, d, ctrls)
    mujoco_bases = mujoco_rollouts(m, d, ctrls)()[:, -1, 1:4]
    # The contact points differ, so the motions are only alike.
    distance = np.median(np.linalg.norm(qpos[..., -1, :3] - mujoco_bases, axis=-1))
    assert distance < 0.01, distance
    case = "One rollout" if batch == 1 else f"{batch} rollouts"
    case += " on a height field, against `mujoco.rollout`"
    label = f"{name_of(path)}, {100 * cell:g} cm cells"
    note = f"the bases end {1000 * distance:.1f} mm apart"
    return Result(case, label, ours, theirs, 1, note, compiling)


def run(path):
    for cell in CELLS:
        for batch in (1, 64):
            yield rollouts(path, cell, batch)
