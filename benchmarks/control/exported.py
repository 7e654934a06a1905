"""A walking controller as a C library, against Python on the same recorded states.

The states are 2 ms apart. Every tenth is given to a replan, and the others to feedback, on one
thread. The release has no walking cost, and its feedback does not depend on the cost.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mujoco
import numpy as np

from benchmarks import host
from benchmarks.control import first_control
from benchmarks.page import duration
from benchmarks.results import RELEASE, Outcome, Result

STATES, INTERVAL, ROUNDS = 1500, 10, 5
MAX_START, MAX_MEGABYTES = 0.1, 30
_FOLLOWS = np.arange(STATES) % INTERVAL > 0


def _record(controller, system, model):
    """Rows of time, qpos and qvel, with C MuJoCo as the plant."""
    data, rows = mujoco.MjData(model), []
    mujoco.mj_resetDataKeyframe(model, data, 0)
    for follows in _FOLLOWS:
        rows.append(np.r_[data.time, data.qpos, data.qvel])
        state = system.state(time=data.time, qpos=data.qpos, qvel=data.qvel)
        data.ctrl = controller.feedback(state) if follows else controller(state)
        mujoco.mj_step(model, data, round(0.002 / model.opt.timestep))
    return np.array(rows)


def _replay(controller, system, rows):
    """The seconds that each call took, and its control."""
    controller.reset()
    seconds, controls = [], []
    for k, row in enumerate(rows):
        state = system.state(time=row[0], qpos=row[1 : 1 + system.nq], qvel=row[1 + system.nq :])
        began = time.perf_counter()
        controls.append(
            np.asarray(controller.feedback(state) if k % INTERVAL else controller(state))
        )
        seconds.append(time.perf_counter() - began)
    return np.array(seconds), np.array(controls)


def _print_release_feedback(path, recording):
    """This runs under the release."""
    import jax

    import kinegrad as kg

    jax.config.update("jax_enable_x64", True)
    system = kg.load(path)
    rows = np.fromfile(recording).reshape(-1, 1 + system.nq + system.nv)
    print(np.median(_replay(kg.mpc.Controller(system), system, rows)[0][_FOLLOWS]))


def _release_feedback(path, recording):
    code = f"import sys, {__name__} as suite; suite._print_release_feedback(*sys.argv[1:])"
    search = os.pathsep.join([first_control.release().name, str(host.ROOT)])
    command = [sys.executable, "-P", "-c", code, path, recording]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": search}))


def run(path):
    import kinegrad as kg

    name, system, model = path.parent.name, kg.load(path), mujoco.MjModel.from_xml_path(str(path))
    controller = kg.mpc.Controller(system, cost=kg.costs.walking(system, 0.5))
    rows = _record(controller, system, model)

    with tempfile.TemporaryDirectory() as folder:
        out, program, recording = (Path(folder, x) for x in ("out", "replay", "states"))
        kg.export.library(controller, out, name="go2")
        files = [Path(__file__).with_suffix(".c"), out / "libgo2.a"]
        subprocess.run(
            ["cc", "-O2", "-I", out, *files, "-lm", "-pthread", "-o", program], check=True
        )
        rows.tofile(recording)
        in_c, in_python, starts, megabytes = [], [], [], []
        for _ in range(ROUNDS):
            launched = time.monotonic()
            *lines, peak = subprocess.check_output([program, recording], text=True).splitlines()
            began, ended, health, *controls = np.loadtxt(lines).T
            seconds, expected = _replay(controller, system, rows)
            difference = np.abs(np.transpose(controls) - expected).max()
            assert not health.any() and difference < 1e-9
            in_c.append(ended - began)
            in_python.append(seconds)
            starts.append(ended[0] - launched)
            megabytes.append(int(peak) * 1024 / 1e6)
        release = _release_feedback(path, recording)

    times = np.array([in_c, in_python])
    replans, feedbacks = (np.median(times[..., x], (1, 2)) for x in (~_FOLLOWS, _FOLLOWS))
    yield Result(
        f"`feedback` in C, against Python's in `{RELEASE}`", name, feedbacks[0], release, 50
    )
    yield Result("A replan in C, against Python's", name, *replans, 1)
    cells = {
        "First control": duration(max(starts)),
        "Peak memory": f"{max(megabytes):.1f} MB",
        "Difference from Python": f"{difference:.1g}",
    }
    missed = bool(max(starts) > MAX_START or max(megabytes) > MAX_MEGABYTES)
    yield Outcome("A C program with an exported controller", name, cells, missed)
