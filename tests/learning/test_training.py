"""Training finds the LQR law, repeats, survives faults, and is the same on several devices."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_tasks import best_policy, point_mass, reset, reward

import kinegrad as kg
from kinegrad import apg

ENV = point_mass()
SMALL = {"num_envs": 16, "hidden": (16,), "learning_rate": 0.01, "noise": 0.05}
# Every option is given, so that the stored checkpoint does not depend on the defaults.
CRITIC = {"critic_hidden": (32, 32), "critic_learning_rate": 3e-3, "critic_steps": 8, "trace": 0.9}
CLIPS = {"adjoint_clip": 3.0, "gradient_clip": 1.0, "softening": False, "normalize": True}
PLAIN = {"cooldown": 1, "optimizer": "adam", "likelihood_ratio": 0}
METHOD = apg.SHAC(
    **SMALL, **CRITIC, **CLIPS, **PLAIN, horizon=8, discount=0.99, entropy=0, short_episodes=0.25
)
STEPS = 150 * 16 * 8


def train(**changes):
    options = {"env": ENV, "steps": STEPS, "method": METHOD, "devices": jax.devices()[:1]}
    return apg.train(**options | changes)


@pytest.fixture(scope="module")
def run():
    return train()


def shortfall(policy):
    ours, best = (apg.evaluate(ENV, x, 50).returns.mean() for x in (policy, best_policy))
    return ours / best - 1


def assert_same_weights(first, second, tolerance=0.0):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


def test_shac_nears_the_regulator_and_reports_whole_episodes(run, tmp_path):
    assert -1e-3 < shortfall(run.policy) < 0.03
    assert (run.steps, run.dropped, len(run.history)) == (STEPS, 0, 50)
    assert {row["episode_length"] for row in run.history if row["return"] < 0} == {40}
    curve = run.plot(tmp_path / "curve.png").axes[0].lines[0].get_ydata()
    assert curve[-1] == run.history[-1]["return"] > curve[0]


class Affine(nn.Module):
    @nn.compact
    def __call__(self, x):
        return 0.1 * nn.Dense(1)(x)


def nnx_linear():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind JAX
    return nnx.Linear(2, 1, rngs=nnx.Rngs(0))


def test_training_does_not_import_nnx():
    script = "import sys; from kinegrad import apg; sys.exit('flax.nnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("build", [Affine, nnx_linear])
@pytest.mark.slow_after(1)
def test_bptt_trains_the_users_network_which_is_needed_to_reload_it(build, tmp_path):
    network = build()
    method = apg.BPTT(**SMALL | {"learning_rate": 0.1}, horizon=40, discount=1.0)
    policy = train(steps=100 * 16 * 40, method=method, network=network).policy
    assert -1e-3 < shortfall(policy) < 0.02
    path, obs = policy.save(tmp_path / "own.policy"), np.array([0.3, -0.2])
    np.testing.assert_array_equal(apg.load_policy(path, network=network)(obs), policy(obs))
    with pytest.raises(kg.ArgumentError, match=f"of class {type(network).__name__}. Build it"):
        apg.load_policy(path)
    with pytest.raises(kg.FileError, match="does not fit the network"):
        apg.load_policy(path, network=nn.Sequential([nn.Dense(3), nn.Dense(1)]))


@pytest.mark.slow
def test_gradients_that_are_not_finite_are_dropped_and_counted_and_shaping_is_not_reported():
    def flawed(sys, t):
        """In one episode of ten, a square root of zero."""
        return reward(sys, t) + 100 + jnp.sqrt((t.task > 0.1) + 0 * t.action[0])

    env = point_mass(
        reset=lambda sys, key: (reset(sys, key)[0], jax.random.uniform(jax.random.fold_in(key, 9))),
        shaped_reward=flawed,
    )
    found = train(env=env, method=apg.BPTT(**SMALL, horizon=20, entropy=0.01), steps=50_000)
    assert 0.05 < found.dropped / (found.steps / 20) < 0.25
    assert shortfall(found.policy) < 0.1 and -30 < found.history[-1]["return"] < 0


def test_a_callback_stops_training_with_numpys_true():
    method = apg.BPTT(num_envs=4, horizon=4)
    found = train(method=method, steps=640, callback=lambda m: np.float64(m["steps"]) > 20)
    assert found.steps == 32


SCRIPT = """
import os, signal, sys
import jax
jax.config.update("jax_enable_x64", True)
folder, *cluster = sys.argv[1:]
if cluster:
    address, rank = cluster
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
from test_training import train

def kill(metrics):
    if metrics["steps"] > 5000:
        os.kill(os.getpid(), signal.SIGKILL)

options = {"devices": None, "steps": 1280} if cluster else {"callback": kill}
train(checkpoint_dir=folder, **options).policy.save(f"{folder}/{jax.process_index()}.policy")
"""


def launch(*args):
    folders = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    env = os.environ | {"PYTHONPATH": folders, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *map(str, args)], env=env)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_and_a_bad_checkpoint_is_refused(run, tmp_path):
    assert launch(tmp_path).wait() == -signal.SIGKILL
    (tmp_path / ".checkpoint.npz.0.partial").write_bytes(b"left by a kill during a save")
    seen = []
    resumed = train(checkpoint_dir=tmp_path, callback=seen.append)
    assert 5000 < seen[0]["steps"] < 6000
    assert_same_weights(resumed.policy, run.policy)
    assert [row["reward"] for row in resumed.history] == [row["reward"] for row in run.history]
    assert_same_weights(train(checkpoint_dir=tmp_path, callback=pytest.fail).policy, run.policy)

    (path,) = tmp_path.iterdir()
    with pytest.raises(kg.FileError, match="from a run with seed = 0, not 1"):
        train(checkpoint_dir=tmp_path, seed=1)
    path.write_bytes(damaged := path.read_bytes()[:-100])
    with pytest.raises(kg.FileError, match="truncated or damaged"):
        train(checkpoint_dir=tmp_path)
    assert path.read_bytes() == damaged
    run.policy.save(path)
    with pytest.raises(kg.FileError, match="is a kinegrad policy file, not a checkpoint"):
        train(checkpoint_dir=tmp_path)


def test_a_version_1_checkpoint_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "point_mass_v1.checkpoint"
    (tmp_path / "checkpoint.npz").write_bytes(stored.read_bytes())
    resumed = train(checkpoint_dir=tmp_path, callback=lambda metrics: True)
    assert [row["steps"] for row in resumed.history[-2:]] == [48 * 384, 49 * 384]
    assert shortfall(resumed.policy) < 0.03


@pytest.mark.slow
def test_two_processes_on_loopback_equal_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [launch(tmp_path, address, rank) for rank in range(2)]
    try:
        alone = train(steps=1280).policy
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (apg.load_policy(tmp_path / f"{rank}.policy") for rank in range(2))
    assert_same_weights(first, second)
    assert_same_weights(first, alone, 1e-4)
    assert_same_weights(train(steps=1280, checkpoint_dir=tmp_path).policy, first)


MISTAKES = {
    "env must be an Env": lambda: train(env="pendulum"),
    "method must be a Method": lambda: train(method=apg.SHAC),
    "steps must be a whole number": lambda: train(steps=0),
    "discount must lie between 0 and 1": lambda: apg.SHAC(discount=1.5),
    "No optimizer called 'sgd'": lambda: apg.SHAC(optimizer="sgd"),
    "hidden must list": lambda: apg.BPTT(hidden=64),
    "softening must be a Softening": lambda: apg.SHAC(softening=True),
    "No training option called 'gamma'": lambda: train(env=point_mass(training={"gamma": 1})),
    "inputs is 3, but an observation has 2": lambda: train(method=apg.SHAC(inputs=3)),
    "an instance of a flax module": lambda: train(network=Affine),
    r"The network gives \(4,\)": lambda: train(network=nn.Dense(4)),
    "3 environments do not divide among 2": lambda: train(
        method=apg.SHAC(num_envs=3), devices=jax.devices()
    ),
    "is a file. Name a folder": lambda: train(checkpoint_dir=__file__),
    r"action has shape \(2,\)": lambda: apg.evaluate(ENV, lambda obs: obs),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_fix(message):
    with pytest.raises(kg.ArgumentError, match=message):
        MISTAKES[message]()
