"""The gradient of a rollout against MJX: its run time, and the time to its first result.

That clock runs from the loaded model, so it covers tracing and compiling. kinegrad's runs in a new
process with an empty cache.
"""

import copy
import os
import re
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from harness import (
    HORIZON,
    Result,
    is_legged,
    name_of,
    read_model,
    side_by_side,
    start_and_controls,
)

REPEATS = 3


def kinegrad_loss(m, d):
    import kinegrad as kg

    system = kg.load(m)
    start = kg.State.from_mujoco(system, d)
    return lambda ctrls: jnp.sum(kg.rollout(system, start, ctrls).qpos[-1] ** 2)


def mjx_loss(m, d):
    from mujoco import mjx

    m = copy.copy(m)
    m.opt.iterations = 1  # MJX cannot differentiate more in reverse mode
    if m.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_CONTACT):
        m.geom_contype[:], m.geom_conaffinity[:] = 0, 0
    model, start = mjx.put_model(m), mjx.put_data(m, d)

    def advance(data, ctrl):
        after = mjx.step(model, data.replace(ctrl=ctrl))  # which widens some integers under x64
        return jax.tree.map(lambda x, like: x.astype(like.dtype), after, data), None

    return lambda ctrls: jnp.sum(jax.lax.scan(advance, start, ctrls)[0].qpos ** 2)


def first_result(gradient, ctrls):
    started = time.perf_counter()
    gradient(ctrls).block_until_ready()
    return time.perf_counter() - started


def cold_compile(path, steps):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, str(path), str(steps)]
        env = {**os.environ, "KINEGRAD_CACHE_DIR": cache, "JAX_ENABLE_COMPILATION_CACHE": "0"}
        output = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return float(output.stdout.split()[-1])


def run(path):
    m, name, legged = read_model(path), name_of(path), is_legged(path)
    d, (ctrls,) = start_and_controls(m, 1)
    horizons = [HORIZON] if legged else [HORIZON, 1000, 10]
    rounds = [[cold_compile(path, n) for n in horizons] for _ in range(REPEATS)]
    our_compile, *by_horizon = np.median(rounds, axis=0)
    ours, ctrls = jax.jit(jax.grad(kinegrad_loss(m, d))), jax.device_put(ctrls)
    try:
        theirs = jax.jit(jax.grad(mjx_loss(m, d)))
    except NotImplementedError as refusal:
        our_time = side_by_side(lambda: ours(ctrls).block_until_ready(), lambda: None)[0]
        shapes = " and ".join(re.findall(r"mjGEOM_(\w+)", str(refusal))).lower()
        their_compile, their_time, note = None, None, f"MJX refuses {shapes or refusal}"
    else:
        their_compile, note = first_result(theirs, ctrls), ""  # once: it takes about a minute
        our_time, their_time = side_by_side(
            *(lambda f=f: f(ctrls).block_until_ready() for f in (ours, theirs))
        )
        if not legged:  # in contact, one iteration gives MJX another motion
            np.testing.assert_allclose(*(jnp.linalg.norm(f(ctrls)) for f in (ours, theirs)), 1e-4)
    yield Result("Gradient of one rollout, against MJX", name, our_time, their_time, 15, note)
    case = "Cold compile of that gradient"
    yield Result(case, name, our_compile, their_compile, 4 if legged else 5, note)
    if by_horizon:
        long, short = by_horizon
        case = "That compile at horizon 1,000, against horizon 10"
        yield Result(case, name, long, short, 1 / 1.2, f"{long / short:.2f} times as long")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    m = read_model(sys.argv[1])
    d, (ctrls,) = start_and_controls(m, 1, int(sys.argv[2]))
    print(first_result(jax.jit(jax.grad(kinegrad_loss(m, d))), ctrls))
