"""From `load` to a default controller's first control, against an earlier release.

Each time is that of a new process on all cores, first with an empty cache and then with the one
that it left. This module imports kinegrad only in those processes.
"""

import compileall
import functools
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from benchmarks import host, results
from benchmarks.results import RELEASE, Refusal, Result

CHECKED_KNOTS = 5


@functools.cache
def release():
    """A temporary folder with the release's package."""
    folder = tempfile.TemporaryDirectory()
    archive = subprocess.check_output(["git", "archive", RELEASE, "kinegrad"], cwd=host.ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder.name, filter="data")
    compileall.compile_dir(folder.name, quiet=1)
    return folder


def _check_plan(path, plan):
    """The first knots of the plan must be MuJoCo's motion under its controls."""
    import mujoco
    import numpy as np

    from benchmarks.workload import check_positions

    m = mujoco.MjModel.from_xml_path(path)
    d = mujoco.MjData(m)
    if m.nkey:
        mujoco.mj_resetDataKeyframe(m, d, 0)
    ctrls = np.asarray(plan.controls)[:CHECKED_KNOTS].repeat(plan.substeps, 0)
    check_positions(m, d, ctrls[None], np.asarray(plan.states.qpos)[None, : CHECKED_KNOTS + 1])


def _first_control(path, source):
    """This runs under both versions, so it uses only what both have."""
    import jax
    import numpy as np

    import kinegrad as kg

    assert Path(kg.__file__).parents[1].samefile(source)
    jax.config.update("jax_enable_x64", True)
    if is_ours := host.ROOT.samefile(source):
        host.forbid_fallback()
    began = time.perf_counter()
    try:
        system = kg.load(path)
    except kg.UnsupportedError as refusal:
        return {"refusal": str(refusal)}
    controller = kg.mpc.Controller(system)
    ctrl = np.asarray(controller(system.state(0 if system.nkey else None)))
    seconds = time.perf_counter() - began
    if is_ours:
        _check_plan(path, controller.plan)
    return {"seconds": seconds, "ctrl": ctrl.tolist()}


def _cold_and_warm(path, source):
    """What `_first_control` returns in two processes, or only in one if it refuses the model."""
    command = [sys.executable, "-P", "-m", __spec__.name, path, source]
    with tempfile.TemporaryDirectory() as cache:
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [source, host.ROOT])),
            "KINEGRAD_CACHE_DIR": cache,
            "JAX_ENABLE_COMPILATION_CACHE": "0",
        }
        outputs = []
        while len(outputs) < 2 and not any("refusal" in output for output in outputs):
            printed = subprocess.check_output(command, env=os.environ | variables, text=True)
            outputs.append(json.loads(printed.splitlines()[-1]))
    return outputs


def _release_seconds(path):
    try:
        outputs = _cold_and_warm(path, release().name)
    except subprocess.CalledProcessError as error:
        if error.cmd[0] == "git":
            raise
        return None, None
    return [output["seconds"] for output in outputs] if len(outputs) == 2 else (None, None)


def run(path):
    name, outputs = path.parent.name, _cold_and_warm(path, host.ROOT)
    if "refusal" in outputs[0]:
        yield Refusal(name, outputs[0]["refusal"])
        return
    assert outputs[0]["ctrl"] == outputs[1]["ctrl"], "the cache changed the control"
    cases = results.COLD_START, results.WARM_START
    for case, ours, seconds in zip(cases, outputs, _release_seconds(path), strict=True):
        yield Result(case.title, name, ours["seconds"], seconds, case.target)


if __name__ == "__main__":
    print(json.dumps(_first_control(*sys.argv[1:])))
