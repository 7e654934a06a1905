"""Rollouts and Jacobians against MuJoCo's C engine. Our times include the call from Python."""

import jax
import mujoco
import numpy as np
from harness import HORIZON, Result, name_of, read_model, side_by_side, start_and_controls
from mujoco import rollout

import kinegrad as kg


def rollouts(path, batch, target):
    m = read_model(path)
    sys, (d, ctrls) = kg.load(m), start_and_controls(m, batch)
    start, on_device = (
        kg.State.from_mujoco(sys, d),
        jax.device_put(ctrls if batch > 1 else ctrls[0]),
    )
    run = kg.rollout if batch == 1 else jax.jit(jax.vmap(kg.rollout, (None, None, 0)))

    # MuJoCo's fastest form: no checks, and a result that is allocated once.
    first = np.tile(np.concatenate([[d.time], d.qpos, d.qvel, d.act]), (batch, 1))
    states, models = np.empty((batch, HORIZON, first.shape[1])), [m] * batch
    pool, options = rollout.Rollout(nthread=0), {"nstep": HORIZON, "skip_checks": True}
    ours, theirs = side_by_side(
        lambda: run(sys, start, on_device).qpos.block_until_ready(),
        lambda: pool.rollout(models, [d], first, ctrls, state=states, **options),
    )
    found = run(sys, start, on_device).qpos[..., 1:, :].reshape(batch, HORIZON, m.nq)
    np.testing.assert_allclose(found, states[..., 1 : 1 + m.nq], rtol=0, atol=1e-9)
    case = "One rollout" if batch == 1 else f"{batch} rollouts"
    return Result(f"{case}, against `mujoco.rollout`", name_of(path), ours, theirs, target)


def jacobians(path):
    m = read_model(path)
    sys, (d, (ctrls,)) = kg.load(m), start_and_controls(m, 1)
    states = kg.rollout(sys, kg.State.from_mujoco(sys, d), ctrls)[:-1]
    run, on_device = jax.jit(jax.vmap(kg.linearize, (None, 0, 0))), jax.device_put(ctrls)
    n, known = 2 * m.nv + m.na, jax.device_get(states)
    a, b = np.empty((HORIZON, n, n)), np.empty((HORIZON, n, m.nu))

    def differences():
        for k in range(HORIZON):
            d.qpos, d.qvel, d.ctrl = known.qpos[k], known.qvel[k], ctrls[k]
            mujoco.mjd_transitionFD(m, d, 1e-6, False, a[k], b[k], None, None)

    ours, theirs = side_by_side(
        lambda: run(sys, states, on_device)[0].block_until_ready(), differences
    )
    for found, expected in zip(run(sys, states, on_device), (a, b), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)  # forward differences
    return Result(
        "Jacobians along a rollout, against `mjd_transitionFD`", name_of(path), ours, theirs, 6
    )


def run(path):
    yield rollouts(path, 1, target=2)
    yield rollouts(path, 64, target=8)
    yield jacobians(path)
