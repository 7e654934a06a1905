"""Models, timing and the table, shared by the benchmarks."""

import statistics
import time
from pathlib import Path
from typing import NamedTuple

import jax
import mujoco
import numpy as np

HORIZON = 50


class Result(NamedTuple):
    case: str
    model: str
    ours: float  # s
    theirs: float  # s
    target: float  # the least acceptable theirs / ours
    note: str = ""

    @property
    def ratio(self):
        return self.theirs / self.ours


def read_model(path):
    """The model at its own settings, with contacts off."""
    m = mujoco.MjModel.from_xml_path(str(path))
    m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    return m


def name_of(path):
    return Path(path).stem


def start_and_controls(m, batch, steps=HORIZON):
    """The first keyframe, and smooth random moves of the controls around it."""
    d = mujoco.MjData(m)
    if m.nkey:
        mujoco.mj_resetDataKeyframe(m, d, 0)
    moves = np.random.default_rng(0).normal(size=(batch, steps, m.nu))
    return d, d.ctrl + 0.002 * moves.cumsum(1)


def side_by_side(ours, theirs, seconds=2.0):
    """The median time of each function, in alternating bursts so that both see the same machine."""
    times = ([], [])
    jax.block_until_ready(ours()), theirs()
    for _ in range(10):
        for function, found in zip((ours, theirs), times, strict=True):
            stop = time.perf_counter() + seconds / 20
            while (start := time.perf_counter()) < stop:
                function()
                found.append(time.perf_counter() - start)
    return tuple(map(statistics.median, times))


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def table_row(r):
    verdict = f"{r.target:.3g}" + ("" if r.ratio >= r.target else ", **missed**")
    cells = (
        r.case,
        r.model,
        duration(r.ours),
        duration(r.theirs),
        f"{r.ratio:.3g}",
        verdict,
        r.note,
    )
    return f"| {' | '.join(cells)} |"
