"""Train the twins with their own shaping and settings, in float32, and score them in Gymnasium.

Each run is a process of its own. Seed 0 has both cores and an empty cache, and gives the minutes.
The other seeds run two at a time.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

from benchmarks import host

TARGETS = {  # return, and within how many steps
    "InvertedDoublePendulum-v5": (9000, 1e6),
    "HalfCheetah-v5": (6000, 4e6),
    "Hopper-v5": (3200, 2e6),
    "Walker2d-v5": (3500, 4e6),
    "Ant-v5": (3500, 4e6),
    "Humanoid-v5": None,
}
AGAINST_PPO, PPO_TIME_FACTOR = ("HalfCheetah-v5", "Hopper-v5"), 5
SEEDS, MAX_SECONDS = range(5), 20 * 60
EPISODES = range(1000, 1020)  # the settings were tuned on the seeds 0 to 4


def score(task, policy):
    import gymnasium

    envs = [gymnasium.make(task) for _ in EPISODES]
    obs = np.array([env.reset(seed=seed)[0] for env, seed in zip(envs, EPISODES, strict=True)])
    returns, running = np.zeros(len(envs)), np.ones(len(envs), bool)
    while running.any():
        actions = np.asarray(policy(obs))
        for k in np.flatnonzero(running):
            obs[k], reward, terminated, truncated, _ = envs[k].step(actions[k])
            returns[k] += reward
            running[k] = not (terminated or truncated)
    return returns.mean()


def shac(task, seed):
    from kinegrad import apg, envs

    env, began = envs.create(task), time.perf_counter()
    run = apg.train(env, seed=seed, callback=lambda _: time.perf_counter() - began > MAX_SECONDS)
    seconds, (first, *_, last) = time.perf_counter() - began, run.history
    rate = (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])
    return {"return": score(task, run.policy), "steps": run.steps, "seconds": seconds, "rate": rate}


def ppo(task, seconds):
    """On eight normalised environments, which is both faster and better than PPO's defaults."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # a second one slows networks this small
    env, end = VecNormalize(make_vec_env(task, 8, seed=0)), time.perf_counter() + seconds
    model = PPO("MlpPolicy", env, n_steps=256, batch_size=256, seed=0)
    model.learn(10**9, callback=lambda *_: time.perf_counter() < end)
    mean_return = score(
        task, lambda obs: model.predict(env.normalize_obs(obs), deterministic=True)[0]
    )
    steps = model.num_timesteps
    return {"return": mean_return, "steps": steps, "seconds": seconds, "rate": steps / seconds}


def spawn(cores, cache, *job):
    options = {"prefix": ("taskset", "-c", ",".join(map(str, cores))), "KINEGRAD_CACHE_DIR": cache}
    output = host.run_module(__spec__.name, "--job", json.dumps(job), **options)
    return json.loads(output.splitlines()[-1])


def rows(task, cores, cache, with_ppo):
    first, free = spawn(cores, cache, "shac", task, 0), SimpleQueue()
    for core in cores:
        free.put(core)

    def on_one_core(seed):
        result = spawn([core := free.get()], cache, "shac", task, seed)
        free.put(core)
        return result

    with ThreadPoolExecutor(len(cores)) as pool:
        runs = [first, *pool.map(on_one_core, SEEDS[1:] if TARGETS[task] else ())]
    returns = [run["return"] for run in runs]
    median, (target, max_steps) = statistics.median(returns), TARGETS[task] or (0, np.inf)
    met = median >= target and first["steps"] <= max_steps
    verdict = f"{target or ''}" + ", **missed**" * (not met)
    seeds = ", ".join(f"{x:.0f}" for x in returns)
    yield met, (task, f"{median:.0f}", verdict, seeds, *effort(first))
    if with_ppo and task in AGAINST_PPO:
        peer = spawn(cores, cache, "ppo", task, PPO_TIME_FACTOR * first["seconds"])
        verdict = "behind" if (behind := peer["return"] < median) else "**ahead**"
        yield behind, ("PPO on it", f"{peer['return']:.0f}", verdict, "one seed", *effort(peer))


def effort(run):
    return f"{run['steps'] / 1e6:.2f} M", f"{run['seconds'] / 60:.1f}", f"{run['rate']:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=TARGETS)
    parser.add_argument("--no-ppo", action="store_true")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        kind, *arguments = json.loads(args.job)
        return print(json.dumps({"shac": shac, "ppo": ppo}[kind](*arguments)))

    header = ("Task", "Median return", "Target", "Seeds", "Steps", "Minutes", "Steps a second")
    print(f"{host.describe_machine()}\n\n| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    missed, cores = False, sorted(os.sched_getaffinity(0))[-2:]
    for task in args.only:
        with tempfile.TemporaryDirectory() as cache:
            for met, cells in rows(task, cores, cache, not args.no_ppo):
                print(f"| {' | '.join(cells)} |", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
