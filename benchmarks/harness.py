"""Models and timing, shared by the benchmarks."""

import statistics
import time
from pathlib import Path

import jax
import mujoco

LEGGED = ("go2", "h1", "walker2d", "ant", "humanoid")


def is_legged(path):
    return name_of(path) in LEGGED


def read_model(path):
    """An arm at its own settings with contacts off, or a legged robot with all collisions on."""
    m = mujoco.MjModel.from_xml_path(str(path))
    if is_legged(path):
        m.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # the Humanoid names PGS, which is slower
    else:
        m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    return m


def name_of(path):
    path = Path(path)
    return path.parent.name.removeprefix("unitree_") if path.stem == "scene" else path.stem


def timed(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def side_by_side(ours, theirs, seconds=2.0):
    """The median time of each function, in alternating bursts so that both see the same machine."""
    times = ([], [])
    jax.block_until_ready(ours()), theirs()
    deadline = time.perf_counter() + 3 * seconds
    for burst in range(10):
        if burst >= 3 and time.perf_counter() > deadline:  # single calls outlast a burst
            break
        for function, samples in zip((ours, theirs), times, strict=True):
            stop = time.perf_counter() + seconds / 20
            while (start := time.perf_counter()) < stop:
                function()
                samples.append(time.perf_counter() - start)
    return tuple(map(statistics.median, times))
