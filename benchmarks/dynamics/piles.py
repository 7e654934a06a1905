"""Scenes of free boxes that rest on each other, at MuJoCo's default options."""

import math

import mujoco
import numpy as np

BOXES_PER_PILE = {"stacks": 5, "heaps": 10}
SPACING = 1.0  # [m] between piles
SETTLING, SETTLING_DAMPING = 2.0, 15.0  # [s]; [1/s]


def _stacked(rng, count):
    """Boxes that lie flat on each other, each a little turned and off centre."""
    top = 0.0
    for _ in range(count):
        size, yaw = rng.uniform([0.05, 0.05, 0.03], [0.07, 0.07, 0.05]), rng.uniform(-0.5, 0.5)
        pos = [*rng.uniform(-0.008, 0.008, 2), top + size[2]]
        top += 2 * size[2]
        yield size, pos, [math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)]


def _heaped(rng, count):
    """Boxes in the air over a narrowing spiral, so that each falls across several others."""
    placed = []
    for k in range(count):
        size, yaw = rng.uniform([0.05, 0.04, 0.012], [0.08, 0.06, 0.025]), rng.uniform(0, np.pi)
        radius, angle = 0.05 * math.cbrt(count - k - 1) * rng.uniform(0.6, 1), 2.4 * k
        xy = radius * np.array([math.cos(angle), math.sin(angle)])
        below = (top for other, top in placed if np.linalg.norm(xy - other) < 0.2)
        bottom = max(below, default=0.0)
        placed.append((xy, bottom + 2 * size[2]))
        yield size, [*xy, bottom + size[2]], [math.cos(yaw), 0, 0, math.sin(yaw)]


def piles(count, kind, per_pile=None):
    """The model of `count` boxes on a plane, and its data once MuJoCo has let them settle.

    kind: "stacks" or "heaps". The piles stand on a square grid, and do not touch each other.
    per_pile: the number of boxes in each, if not that of `BOXES_PER_PILE`.
    """
    per_pile, place = per_pile or BOXES_PER_PILE[kind], {"stacks": _stacked, "heaps": _heaped}[kind]
    spec, rng = mujoco.MjSpec(), np.random.default_rng(0)
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    side = math.ceil(math.sqrt(count / per_pile))
    for pile, first in enumerate(range(0, count, per_pile)):
        origin = SPACING * np.array([*divmod(pile, side), 0])
        for size, pos, quat in place(rng, min(per_pile, count - first)):
            body = spec.worldbody.add_body(pos=origin + pos, quat=quat)
            body.add_freejoint()
            body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=size)
    m = spec.compile()
    d = mujoco.MjData(m)
    for rate in (SETTLING_DAMPING, 0.0):  # undamped, the falling boxes would scatter
        m.dof_damping[:] = rate * m.dof_M0
        mujoco.mj_step(m, d, round(SETTLING / m.opt.timestep))
    return m, d
