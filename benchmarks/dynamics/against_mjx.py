"""The gradient of a rollout against MJX: its run time, and the time to its first result.

The latter is counted from the loaded model, so it covers tracing and compiling. kinegrad's is
measured in a new process with an empty cache.
"""

import copy
import os
import re
import sys
import tempfile

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from benchmarks import host
from benchmarks.harness import is_legged, name_of, read_model, side_by_side, timed
from benchmarks.results import Result
from benchmarks.workload import HORIZON, start_and_controls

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


def cold_compile(path, steps, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        env = {"KINEGRAD_CACHE_DIR": cache or empty, "JAX_ENABLE_COMPILATION_CACHE": "0"}
        return float(host.run_module(__spec__.name, path, steps, **env).split()[-1])


def run(path):
    with tempfile.TemporaryDirectory() as cache:  # so that this process need not compile it again
        os.environ.update(KINEGRAD_CACHE_DIR=cache, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        yield from compare(path, cold_compile(path, HORIZON, cache))
    if not is_legged(path):
        rounds = [[cold_compile(path, n) for n in (1000, 10)] for _ in range(REPEATS)]
        long, short = np.median(rounds, axis=0)
        case = "That compile at horizon 1,000, against horizon 10"
        yield Result(case, name_of(path), long, short, 1 / 1.2, f"{long / short:.2f} times as long")


def compare(path, our_compile):
    m, name, legged = read_model(path), name_of(path), is_legged(path)
    d, (ctrls,) = start_and_controls(m, 1)
    ours, ctrls = jax.jit(jax.grad(kinegrad_loss(m, d))), jax.device_put(ctrls)
    try:
        theirs = jax.jit(jax.grad(mjx_loss(m, d)))
    except NotImplementedError as refusal:
        our_time = side_by_side(lambda: ours(ctrls).block_until_ready(), lambda: None)[0]
        shapes = " and ".join(re.findall(r"mjGEOM_(\w+)", str(refusal))).lower()
        their_compile, their_time, note = None, None, f"MJX refuses {shapes or refusal}"
    else:
        their_compile, note = timed(lambda: theirs(ctrls)), ""
        our_time, their_time = side_by_side(
            *(lambda f=f: f(ctrls).block_until_ready() for f in (ours, theirs))
        )
        if not legged:  # in contact, one iteration gives MJX another motion
            np.testing.assert_allclose(*(jnp.linalg.norm(f(ctrls)) for f in (ours, theirs)), 1e-4)
    case, target = "Gradient of one rollout, against MJX", 30 if legged else 50
    yield Result(case, name, our_time, their_time, target, note)
    case = "Cold compile of that gradient, against MJX"
    yield Result(case, name, our_compile, their_compile, 8, note)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    m = read_model(sys.argv[1])
    d, (ctrls,) = start_and_controls(m, 1, int(sys.argv[2]))
    gradient = jax.jit(jax.grad(kinegrad_loss(m, d)))
    print(timed(lambda: gradient(ctrls)))
