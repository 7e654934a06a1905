"""Time to the first gradient of a rollout, in a new process with an empty cache.

The clock runs from the loaded model to the finished result, so it covers tracing and compiling.
"""

import os
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import HORIZON, Result, name_of, read_model, start_and_controls

REPEATS = 3


def kinegrad_loss(m, d):
    import kinegrad as kg

    system = kg.load(m)
    start = kg.State.from_mujoco(system, d)
    return lambda ctrls: jnp.sum(kg.rollout(system, start, ctrls).qpos[-1] ** 2)


def mjx_loss(m, d):
    from mujoco import mjx

    m.opt.iterations = 1  # MJX cannot differentiate more in reverse mode
    m.geom_contype[:], m.geom_conaffinity[:] = 0, 0
    model, start = mjx.put_model(m), mjx.put_data(m, d)

    def advance(data, ctrl):
        return mjx.step(model, data.replace(ctrl=ctrl)), None

    return lambda ctrls: jnp.sum(jax.lax.scan(advance, start, ctrls)[0].qpos ** 2)


def first_gradient(engine, path, steps):
    """Seconds, and the gradient's norm."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, engine, str(path), str(steps)]
        env = {**os.environ, "KINEGRAD_CACHE_DIR": cache, "JAX_ENABLE_COMPILATION_CACHE": "0"}
        output = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return tuple(map(float, output.stdout.split()[-2:]))


def run(path):
    rounds = [
        [first_gradient("kinegrad", path, n) for n in (HORIZON, 1000, 10)] for _ in range(REPEATS)
    ]
    ours, long, short = np.median(rounds, axis=0)[:, 0]
    theirs, their_norm = first_gradient("mjx", path, HORIZON)  # once: it takes over a minute
    norms = rounds[0][0][1], their_norm
    assert abs(norms[0] / norms[1] - 1) < 1e-4, f"the gradients differ: {norms}"
    yield Result(
        "Cold compile of a rollout's gradient, against MJX", name_of(path), ours, theirs, 5
    )
    case = "That compile at horizon 1,000, against horizon 10"
    yield Result(case, name_of(path), long, short, 1 / 1.2, f"{long / short:.2f} times as long")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    m = read_model(sys.argv[2])
    d, (ctrls,) = start_and_controls(m, 1, int(sys.argv[3]))
    loss = {"kinegrad": kinegrad_loss, "mjx": mjx_loss}[sys.argv[1]](m, d)
    started = time.perf_counter()
    gradient = jax.jit(jax.grad(loss))(ctrls).block_until_ready()
    print(time.perf_counter() - started, jnp.linalg.norm(gradient))
