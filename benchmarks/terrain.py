"""Rollouts on a height field against MuJoCo's C engine, at two sizes of cell."""

import jax
import mujoco
import numpy as np
from against_mujoco import mujoco_rollouts
from harness import name_of, side_by_side, start_and_controls, timed
from results import Result

import kinegrad as kg

CELLS, WIDTH, STEEPEST = (0.15, 0.02), 3.0, 0.2  # [m]; [m]; rise over run


def on_terrain(path, cell):
    """The model, with random heights just below z = 0 in place of its plane."""
    spec, side, depth = mujoco.MjSpec.from_file(str(path)), round(WIDTH / cell) + 1, STEEPEST * cell
    heights, size = np.random.default_rng(0).random(side**2), [WIDTH / 2, WIDTH / 2, depth, 0.1]
    spec.add_hfield(name="rough", nrow=side, ncol=side, size=size, userdata=heights)
    (floor,) = (geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE)
    floor.type, floor.hfieldname, floor.pos = mujoco.mjtGeom.mjGEOM_HFIELD, "rough", [0, 0, -depth]
    return spec.compile()


def rollouts(path, cell, batch):
    m = on_terrain(path, cell)
    sys, (d, ctrls) = kg.load(m), start_and_controls(m, batch)
    given = sys, kg.State.from_mujoco(sys, d), jax.device_put(ctrls if batch > 1 else ctrls[0])
    run = kg.rollout if batch == 1 else jax.jit(jax.vmap(kg.rollout, (None, None, 0)))
    compiling, peer = timed(lambda: run(*given)), mujoco_rollouts(m, d, ctrls)
    ours, theirs = side_by_side(lambda: run(*given).qpos.block_until_ready(), peer)
    found = run(*given)
    assert not found.flags.any(), "contacts were dropped, or the motion diverged"
    # The contact points differ, so the motions are only alike.
    apart = np.median(np.linalg.norm(found.qpos[..., -1, :3] - peer()[:, -1, 1:4], axis=-1))
    assert apart < 0.01, apart
    case = "One rollout" if batch == 1 else f"{batch} rollouts"
    case += " on a height field, against `mujoco.rollout`"
    label = f"{name_of(path)}, {100 * cell:g} cm cells"
    note = f"the bases end {1000 * apart:.1f} mm apart"
    return Result(case, label, ours, theirs, 1, note, compiling)


def run(path):
    for cell in CELLS:
        for batch in (1, 64):
            yield rollouts(path, cell, batch)
