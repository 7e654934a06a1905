"""A second process's first plan against the cold one, and an iteration against MuJoCo's Jacobians.

Go2 and H1 plan as in their examples, at horizon 50. The others plan to their default goal.
"""

import copy
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import mujoco
import numpy as np
from harness import HORIZON, name_of, read_model
from results import Result

import kinegrad as kg
from kinegrad import mpc

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import go2_trot
import h1_push
import plant


def controlled(path):
    """The system, its controller, and the pose to start from."""
    if name_of(path) == "go2":
        return *go2_trot.build(path), "home"
    system, _ = h1_push.build(path)
    budget = {"max_iterations": 1, "first_iterations": 15}
    controller = mpc.Controller(system, HORIZON, **h1_push.balancing(system), **budget)
    return system, controller, h1_push.crouch(system)


def first_plan(path):
    """Seconds from the loaded model to a plan, and that plan's cost."""
    if name_of(path) in ("go2", "h1"):
        system, controller, pose = controlled(path)
        began = time.perf_counter()
        controller(system.state(pose) if isinstance(pose, str) else system.state(qpos=pose))
        cost = controller.plan.cost
    else:
        system, began = kg.load(read_model(path)), time.perf_counter()
        cost = mpc.plan(system, system.state(), HORIZON, solver=mpc.ILQR(max_iterations=15)).cost
    return float(cost), time.perf_counter() - began


def iteration(path):
    """Calls with one iteration in closed loop, each beside differences at its plan's knots."""
    system, controller, pose = controlled(path)
    model = mujoco.MjModel.from_xml_path(str(path))
    theirs = copy.copy(model)
    theirs.opt.timestep = system.timestep
    theirs.geom_conaffinity[theirs.geom_bodyid > 0] = 0  # the planner has no self-collision either
    data, size = mujoco.MjData(theirs), 2 * model.nv
    a, b, times = np.zeros((size, size)), np.zeros((size, model.nu)), []

    def jacobians(plan):
        states, controls = plan.states, np.asarray(plan.controls)
        fields = (np.asarray(x)[:-1] for x in (states.qpos, states.qvel, states.qacc_warmstart))
        knots = [*zip(*fields, controls, strict=True)]
        began = time.perf_counter()
        for data.qpos, data.qvel, data.qacc_warmstart, data.ctrl in knots:
            mujoco.mjd_transitionFD(theirs, data, 1e-6, False, a, b, None, None)
        return time.perf_counter() - began

    class Timed:
        reset, feedback = controller.reset, controller.feedback

        def __call__(self, state):
            began = time.perf_counter()
            ctrl = controller(state)
            times.append((time.perf_counter() - began, jacobians(controller.plan)))
            return ctrl

    controller.warmup()
    start = plant.start(model, np.random.default_rng(0), pose)
    latency = go2_trot.LATENCY if name_of(path) == "go2" else 0.0
    ran = plant.run(Timed(), system, model, start, 4.0, latency=latency)
    assert ran.states.qpos[:, 2].min() > 0.7 * ran.states.qpos[0, 2], "the robot fell"
    case = "An iteration at horizon 50, against MuJoCo's 50 Jacobians alone"
    return Result(case, name_of(path), *np.median(times[1:], axis=0), 6)


def run(path):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(KINEGRAD_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        command = [sys.executable, "-W", "error::UserWarning", __file__, str(path)]
        (cost, cold), (same, warm) = (subprocess.check_output(command).split() for _ in range(2))
        assert cost == same and np.isfinite(float(cost))
        case = "A second process's first plan, against the cold one"
        yield Result(case, name_of(path), float(warm), float(cold), 3)
        if name_of(path) in ("go2", "h1"):
            yield iteration(path)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(*first_plan(Path(sys.argv[1])))
