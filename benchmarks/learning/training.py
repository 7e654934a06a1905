"""Train each task with `apg.train(env)` in float32, and score it in its original simulator.

Each run is a process of its own on one core, and two run at a time. The first runs of a task start
with an empty cache. The minutes include building the task, compiling and evaluating.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import gymnasium
import numpy as np

from benchmarks import host
from benchmarks.learning import control_suite, walking
from kinegrad import apg, envs

TARGETS = {  # the return or the error [m/s], the most minutes, and the number of seeds
    "cartpole-swingup": (840, 1, 5),
    "finger-spin": (850, 3, 5),
    "walker-walk": (900, 3, 5),
    "HalfCheetah-v5": (9000, 5, 5),
    "Hopper-v5": (3200, 5, 5),
    "Walker2d-v5": (4500, 5, 5),
    "Ant-v5": (5000, 5, 5),
    "Humanoid-v5": (5500, 20, 3),
    "unitree_go1": (0.1, 5, 5),
    "boston_dynamics_spot": (0.1, 5, 5),
    "unitree_g1": (0.15, 20, 3),
}
ROBOTS = [*TARGETS][-3:]
AGAINST_PEERS = ("walker-walk", "HalfCheetah-v5")
FIRST_SEED = 1000  # the method was tuned on lower ones
EPISODES = range(2000, 2020)  # their seeds


def original(task):
    return control_suite.Original(task) if task in control_suite.TASKS else gymnasium.make(task)


def mean_return(task, policy):
    plants = [original(task) for _ in EPISODES]
    obs = np.array([x.reset(seed=seed)[0] for x, seed in zip(plants, EPISODES, strict=True)])
    returns, running = np.zeros(len(plants)), np.ones(len(plants), bool)
    while running.any():
        actions = np.asarray(policy(obs))
        for k in np.flatnonzero(running):
            obs[k], reward, terminated, truncated, _ = plants[k].step(actions[k])
            returns[k] += reward
            running[k] = not (terminated or truncated)
    return returns.mean()


def shac(task, seed, menagerie):
    """A robot's score is the error of its worst episode, which is infinite after a fall."""
    began, path = time.perf_counter(), Path(menagerie, task, "scene.xml")
    if task in ROBOTS:
        env = walking.task(path)
    else:
        env = control_suite.TASKS[task]() if task in control_suite.TASKS else envs.create(task)
    run = apg.train(env, seed=seed)
    effort = {"steps": run.steps, "seconds": time.perf_counter() - began}
    if task not in ROBOTS:
        return {"score": mean_return(task, run.policy), **effort}
    errors = walking.errors(path, env, run.policy, EPISODES)
    return {"score": max(errors), "falls": int(np.isinf(errors).sum()), **effort}


def peer(task, name, seconds):
    """PPO has eight normalised environments, which is both faster and better than its defaults."""
    import torch
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    end, is_ppo = time.perf_counter() + seconds, name == "PPO"
    env = make_vec_env(lambda: original(task), 8 if is_ppo else 1, seed=FIRST_SEED)
    env = VecNormalize(env, norm_obs=is_ppo, norm_reward=is_ppo)
    build, options = (PPO, {"n_steps": 256, "batch_size": 256}) if is_ppo else (SAC, {})
    model = build("MlpPolicy", env, seed=FIRST_SEED, **options)
    model.learn(10**9, callback=lambda *_: time.perf_counter() < end)
    score = mean_return(task, lambda x: model.predict(env.normalize_obs(x), deterministic=True)[0])
    return {"score": score, "steps": model.num_timesteps, "seconds": seconds}


def row(title, runs, target=None, minutes=None):
    """Whether these runs meet the targets, and the table's line. It gives the slowest's minutes."""
    median, steps = (statistics.median(run[name] for run in runs) for name in ("score", "steps"))
    slowest, walks = max(run["seconds"] for run in runs) / 60, "falls" in runs[0]
    falls, form = sum(run.get("falls", 0) for run in runs), ".3f" if walks else ",.0f"
    good = target is None or (median <= target and not falls if walks else median >= target)
    quick = minutes is None or slowest <= minutes

    def beside(figure, limit, met):
        return figure if limit is None else f"{figure} ({limit:,}{', **missed**' * (not met)})"

    cells = (
        title,
        beside(f"{median:{form}}" + f" m/s, {falls} falls" * walks, target, good),
        "; ".join(f"{run['score']:{form}}" for run in runs),
        f"{steps / 1e6:.2f} M",
        beside(f"{slowest:.1f}", minutes, quick),
    )
    return good and quick, f"| {' | '.join(cells)} |"


def main():
    others = [name for name in (*control_suite.TASKS, *envs.names()) if "-" in name]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("menagerie", type=Path, help="for the walking robots")
    parser.add_argument("--only", choices={*TARGETS, *others}, nargs="+", default=TARGETS)
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of 1000 and up")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    host.forbid_fallback()
    if args.job:
        kind, *arguments = json.loads(args.job)
        return print(json.dumps({"shac": shac, "peer": peer}[kind](*arguments)))

    cores, free = sorted(os.sched_getaffinity(0))[-2:], SimpleQueue()
    for core in cores:
        free.put(core)

    def on_one_core(*job):
        core, words = free.get(), (str(args.menagerie), "--job", json.dumps(job))
        try:
            options = {"prefix": ("taskset", "-c", str(core)), "KINEGRAD_CACHE_DIR": cache}
            return json.loads(host.run_module(__spec__.name, *words, **options).splitlines()[-1])
        finally:
            free.put(core)

    def start(task):
        seeds = args.seeds or FIRST_SEED + np.arange(TARGETS[task][2] if task in TARGETS else 1)
        return [pool.submit(on_one_core, "shac", task, int(k), str(args.menagerie)) for k in seeds]

    header = ("Task", "Median (target)", "Each seed", "Steps", "Minutes (at most)")
    print(f"{host.describe_machine()}\n\n| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    missed, peers = False, {}
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(cores)) as pool:
        for task, futures in {task: start(task) for task in args.only}.items():
            runs = [future.result() for future in futures]
            met, line = row(task, runs, *TARGETS.get(task, ())[:2])
            print(line, flush=True)
            missed |= not met
            for name in ("SAC", "PPO") if task in AGAINST_PEERS and not args.no_peers else ():
                job = "peer", task, name, max(run["seconds"] for run in runs)
                peers[f"{task}, by Stable-Baselines3's {name}"] = pool.submit(on_one_core, *job)
        for title, future in peers.items():
            print(row(title, [future.result()])[1], flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
