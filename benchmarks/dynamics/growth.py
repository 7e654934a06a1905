"""Time and memory against horizon, batch and joint count, up to ten times the usual size."""

import ctypes
import re
import statistics
import time
from pathlib import Path

import jax
import mujoco
import numpy as np

import kinegrad as kg
from benchmarks.harness import is_legged, name_of, read_model, timed
from benchmarks.results import Growth
from benchmarks.workload import HORIZON, start_and_controls
from kinegrad import mpc


def _kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_megabytes(function):
    """The host's peak. Freed memory is first returned, or the call would reuse it uncounted."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, result = _kilobytes("VmRSS"), jax.block_until_ready(function())
    peak = _kilobytes("VmHWM")
    del result
    return (peak - before) / 1e3


def growth(case, axis, sizes, build, powers=(1, 1)):
    functions = [*map(build, sizes)]
    first, times = [*map(timed, functions)], [[] for _ in sizes]
    stop = time.perf_counter() + 2
    while len(times[0]) < 3 or time.perf_counter() < stop:  # in turns, as the machine may drift
        for function, samples in zip(functions, times, strict=True):
            samples.append(timed(function))
    seconds = [*map(statistics.median, times)]
    return Growth(case, axis, sizes, seconds, [*map(peak_megabytes, functions)], first, powers)


def gradient(sys, start, ctrls):
    def loss(ctrls):
        return kg.rollout(sys, start, ctrls).qpos[-1].sum()

    run, ctrls = jax.jit(jax.grad(loss)), jax.device_put(ctrls)
    return lambda: run(ctrls)


def chain(joints):
    """Hinges about x, y and z in turn, each with a motor, a damper and limits."""
    spec = mujoco.MjSpec()
    body = spec.worldbody
    for k in range(joints):
        body = body.add_body(pos=[0, 0, -0.1])
        limited = {"range": [-60, 60], "armature": 0.01, "damping": 0.1}
        body.add_joint(name=f"joint{k}", axis=np.eye(3)[k % 3], **limited)
        body.add_geom(size=[0.03, 0, 0], pos=[0.01, 0, -0.05], contype=0, conaffinity=0)
        spec.add_actuator(target=f"joint{k}", trntype=mujoco.mjtTrn.mjTRN_JOINT)
    return kg.load(spec)


def run(path):
    m, name = read_model(path), name_of(path)
    sys = kg.load(m)
    start = kg.State.from_mujoco(sys, start_and_controls(m, 1)[0])

    def batch(size):
        ctrls = jax.device_put(start_and_controls(m, size)[1])
        run = jax.jit(jax.vmap(kg.rollout, (None, None, 0)))
        return lambda: run(sys, start, ctrls)

    def long_gradient(steps):
        return gradient(sys, start, start_and_controls(m, 1, steps)[1][0])

    def plan(horizon):
        once = mpc.ILQR(max_iterations=1)
        return lambda: mpc.plan(sys, start, horizon, goal=sys.state(), substeps=1, solver=once)

    def chain_rollout(joints):
        sys, ctrls = chain(joints), jax.device_put(np.full((HORIZON, joints), 0.1))
        start = sys.state()
        return lambda: kg.rollout(sys, start, ctrls)

    def chain_gradient(joints):
        sys = chain(joints)
        return gradient(sys, sys.state(), np.full((HORIZON, joints), 0.1))

    yield growth(f"Rollouts of {name}", "batch", [1000, 3000, 10_000], batch)
    yield growth(f"A gradient on {name}", "horizon", [50, 150, 500], long_gradient)
    if not is_legged(path):
        yield growth(f"An iteration on {name}", "horizon", [50, 150, 500], plan)
        # A chain's mass matrix is dense, so factoring it is cubic, as in MuJoCo.
        yield growth("A rollout of a chain", "joints", [10, 30, 100], chain_rollout, (3, 2))
        yield growth("A gradient on a chain", "joints", [10, 30, 100], chain_gradient, (3, 2))
