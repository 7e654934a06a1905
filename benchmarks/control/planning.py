"""An iteration of the controller against MuJoCo's Jacobians alone.

Go2 and H1 have the costs of their examples, at horizon 50, with 10 ms steps and no self-collision.
"""

import copy
import time

import go2_trot
import h1_push
import mujoco
import numpy as np
import plant

import kinegrad as kg
from benchmarks.harness import name_of
from benchmarks.results import Result
from benchmarks.workload import HORIZON
from kinegrad import costs, mpc


def build_controller(path):
    """The system, its controller, and the pose to start from."""
    budget = {"max_iterations": 1, "first_iterations": 15}
    if name_of(path) == "go2":
        system = kg.load(path, collisions="world").replace(timestep=0.01)
        cost, latency = costs.walking(system, (go2_trot.SPEED, 0.0)), go2_trot.LATENCY
        return system, mpc.Controller(system, HORIZON, cost=cost, latency=latency, **budget), "home"
    system, _ = h1_push.build(path)
    controller = mpc.Controller(system, HORIZON, **h1_push.balance_costs(system), **budget)
    return system, controller, h1_push.crouch(system)


def iteration(path):
    """Time one-iteration calls in closed loop, and MuJoCo's Jacobians at each plan's knots."""
    system, controller, pose = build_controller(path)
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

    class TimedController:
        reset, feedback = controller.reset, controller.feedback

        def __call__(self, state):
            began = time.perf_counter()
            ctrl = controller(state)
            times.append((time.perf_counter() - began, jacobians(controller.plan)))
            return ctrl

    controller.warmup()
    start = plant.start(model, np.random.default_rng(0), pose)
    latency = go2_trot.LATENCY if name_of(path) == "go2" else 0.0
    result = plant.run(TimedController(), system, model, start, 4.0, latency=latency)
    assert result.states.qpos[:, 2].min() > 0.7 * result.states.qpos[0, 2], "the robot fell"
    case = "An iteration at horizon 50, against MuJoCo's 50 Jacobians alone"
    return Result(case, name_of(path), *np.median(times[1:], axis=0), 6)


def run(path):
    yield iteration(path)
