"""Plan a reach for MyoSim's arm, and time its Jacobians against MuJoCo's finite differences.

pip install --no-deps myo-sim  # which asks for an older MuJoCo, but runs with this one
taskset -c 0 python -m benchmarks.control.muscles
"""

import copy
import sys
import time
import timeit
import warnings

import jax
import mujoco
import myo_sim
import numpy as np

import kinegrad as kg
from benchmarks import host
from kinegrad import costs, mpc

TIP, KNOTS = "IFtip_r", 50
MOVE = np.array([0.0, -0.2, 0.25])  # [m], of the index finger's tip


def jacobians(model, arm, count):
    """Along a rollout: seconds for ours and for forward differences, and their mismatch."""
    data, datas, rng = mujoco.MjData(model), [], np.random.default_rng(0)
    for _ in range(count):
        data.ctrl = rng.uniform(0.05, 0.3, model.nu)
        mujoco.mj_step(model, data, 2)
        datas.append(copy.copy(data))
    states = jax.tree.map(
        lambda *x: jax.numpy.stack(x), *(kg.State.from_mujoco(arm, d) for d in datas)
    )
    size, linearize = 2 * model.nv + model.na, jax.jit(jax.vmap(kg.linearize, (None, 0)))
    a, b = np.zeros((count, size, size)), np.zeros((count, size, model.nu))

    def differences():
        for d, a_here, b_here in zip(datas, a, b, strict=True):
            for name in ("qpos", "qvel", "act", "ctrl", "qacc_warmstart"):
                setattr(data, name, getattr(d, name))
            mujoco.mjd_transitionFD(model, data, 1e-7, False, a_here, b_here, None, None)

    ours = np.asarray(linearize(arm, states)[0])
    runs = lambda: jax.block_until_ready(linearize(arm, states)), differences
    seconds = [min(timeit.repeat(run, number=1, repeat=10)) / count for run in runs]
    return *seconds, np.median(np.abs(ours - a).max((1, 2)) / np.abs(a).max((1, 2)))


def reach(model, arm):
    """The distance [m] that is left when MuJoCo plays the plan, and the seconds that it took."""
    start = arm.state()
    target = kg.site_position(arm, start, TIP) + MOVE
    final = costs.reach(TIP, target, 1000.0) + costs.joint_velocity(0.01)
    began, cost = time.perf_counter(), costs.effort(0.01) + costs.joint_velocity(1e-4)
    plan = mpc.plan(arm, start, horizon=KNOTS, cost=cost, final_cost=final)
    controls, seconds, data = (
        np.asarray(plan.controls),
        time.perf_counter() - began,
        mujoco.MjData(model),
    )
    for data.ctrl in controls:
        mujoco.mj_step(model, data, plan.substeps)
    mujoco.mj_kinematics(model, data)
    print(plan)
    return np.linalg.norm(data.site(TIP).xpos - target), seconds


if __name__ == "__main__":
    host.forbid_fallback()
    jax.config.update("jax_enable_x64", True)
    with warnings.catch_warnings(action="ignore"):
        model = myo_sim.load("myoarm")[0]
    arm = kg.load(copy.copy(model))
    for count in (1, KNOTS):
        ours, theirs, error = jacobians(model, arm, count)
        print(
            f"Jacobians at {count} states: {1e3 * ours:.2f} ms each against {1e3 * theirs:.1f} ms, "
            f"{theirs / ours:.1f} times as quick. They differ by {error:.1e}.",
            flush=True,
        )
    distance, seconds = reach(model, arm)
    print(
        f"The finger ends {1e3 * distance:.1f} mm from its target. The plan took {seconds:.0f} s."
    )
    sys.exit(int(theirs / ours < 10 or distance > 0.02))
