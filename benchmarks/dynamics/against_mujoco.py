"""A robot's rollouts and Jacobians against MuJoCo's C engine. Our times include Python's call."""

import copy

import jax
import mujoco
import numpy as np
from mujoco import rollout

import kinegrad as kg
from benchmarks import results, workload
from benchmarks.harness import side_by_side, timed
from benchmarks.results import Refusal, Result

SECONDS = 1.0  # of timing, for each case
# Of the largest entry. Differences of 1e-6 through a converged solver are good to about this.
SAME_JACOBIANS = 1e-4


def mujoco_rollouts(m, d, ctrls, threads=0):
    """MuJoCo's fastest form: no checks, a warm start, and a result that is allocated once."""
    batch, steps = ctrls.shape[:2]
    first = np.tile(np.concatenate([[d.time], d.qpos, d.qvel, d.act]), (batch, 1))
    options = {
        "state": np.empty((batch, steps, first.shape[1])),
        "initial_warmstart": np.tile(d.qacc_warmstart, (batch, 1)),
        "nstep": steps,
        "skip_checks": True,
    }
    pool, models = rollout.Rollout(nthread=threads), [m] * batch
    datas = [copy.copy(d) for _ in range(max(threads, 1))]
    return lambda: pool.rollout(models, datas, first, ctrls, **options)[0]


def kinegrad_rollouts(m, d, ctrls):
    """An eager `rollout` for one sequence of controls, and a jitted `vmap` of it for several."""
    sys, single = kg.load(m), len(ctrls) == 1
    start, on_device = kg.State.from_mujoco(sys, d), jax.device_put(ctrls[0] if single else ctrls)
    run = kg.rollout if single else jax.jit(jax.vmap(kg.rollout, (None, None, 0)))
    return lambda: run(sys, start, on_device)


def time_rollouts(run, m, d, ctrls):
    """Our positions (batch, steps + 1, nq), and the times of ours, MuJoCo's and our first call."""
    compiling, states = timed(run), run()
    assert not np.any(np.asarray(states.flags)), "contacts were dropped, or the motion diverged"
    ours, theirs = side_by_side(
        lambda: run().qpos.block_until_ready(), mujoco_rollouts(m, d, ctrls), SECONDS
    )
    return np.asarray(states.qpos).reshape(len(ctrls), -1, m.nq), ours, theirs, compiling


def rollouts(case, name, run, m, d, ctrls, target):
    qpos, ours, theirs, compiling = time_rollouts(run, m, d, ctrls)
    difference, is_loose = workload.check_positions(m, d, ctrls, qpos)
    note = f"{difference:.0e}" + results.LOOSE * is_loose
    return Result(case, name, ours, theirs, target, note, compiling)


def check_jacobians(ours, theirs, same, nv):
    """Where the contact points differ, only the columns that leave them in place are compared."""
    errors = np.abs(ours - theirs).max((1, 2)) / np.abs(theirs).max((1, 2))
    changes = theirs - np.eye(*theirs.shape[1:])
    loose_errors, sizes = (
        np.linalg.norm(x[..., nv:], axis=(1, 2)) for x in (ours - theirs, changes)
    )
    passed = np.where(same, errors < SAME_JACOBIANS, loose_errors < workload.LOOSE_SHARE * sizes)
    # A difference may straddle a kink, where a contact, a limit or sliding begins.
    assert passed.mean() >= 0.7, f"they differ by {np.where(same, errors, loose_errors / sizes)}"


def jacobians(name, m, d, ctrls, trajectory):
    if m.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:  # which mjd_transitionFD refuses
        m = copy.copy(m)
        m.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
    at = jax.tree.map(lambda x: np.array(x)[:-1], trajectory)
    args = (kg.load(m), *jax.device_put((at, ctrls)))
    run, n, d = jax.jit(jax.vmap(kg.linearize, (None, 0, 0))), 2 * m.nv + m.na, copy.copy(d)
    a, b = np.empty((len(ctrls), n, n)), np.empty((len(ctrls), n, m.nu))
    knots = [*zip(at.qpos, at.qvel, at.act, at.qacc_warmstart, ctrls, a, b, strict=True)]

    def differences():
        for d.qpos, d.qvel, d.act, d.qacc_warmstart, d.ctrl, a_here, b_here in knots:
            mujoco.mjd_transitionFD(m, d, 1e-6, False, a_here, b_here, None, None)

    compiling = timed(lambda: run(*args))
    ours, theirs = side_by_side(lambda: run(*args)[0].block_until_ready(), differences, SECONDS)
    exact, same = workload.converged(m), []
    for d.qpos, d.qvel, d.act, d.qacc_warmstart, d.ctrl, a_here, b_here in knots:
        mujoco.mj_fwdPosition(exact, d)
        same.append(workload.has_same_points(m, d))
        mujoco.mjd_transitionFD(exact, d, 1e-6, True, a_here, b_here, None, None)
    check_jacobians(np.dstack(run(*args)), np.dstack([a, b]), same, m.nv)
    case = results.JACOBIANS
    return Result(case.title, name, ours, theirs, case.target, "", compiling)


def run(path):
    m, name = mujoco.MjModel.from_xml_path(str(path)), path.parent.name
    d, ctrls = workload.start_and_controls(m, 64)
    try:
        single = kinegrad_rollouts(m, d, ctrls[:1])
    except kg.UnsupportedError as refusal:
        yield Refusal(name, str(refusal))
        return
    one, many = results.ONE_ROLLOUT, results.MANY_ROLLOUTS
    yield rollouts(one.title, name, single, m, d, ctrls[:1], one.target)
    yield rollouts(many.title, name, kinegrad_rollouts(m, d, ctrls), m, d, ctrls, many.target)
    yield jacobians(name, m, d, ctrls[0], single())
