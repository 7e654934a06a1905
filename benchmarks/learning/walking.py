"""Train `envs.walking` with noise, pushes and delay, and score the policy in C MuJoCo.

The plant is the unmodified model, and has noise, pushes and a delay of its own making.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import jax
import mujoco
import numpy as np

import kinegrad as kg
from benchmarks import host
from kinegrad import apg, envs

TARGETS = {"unitree_go1": (0.1, 5), "boston_dynamics_spot": (0.1, 5), "unitree_g1": (0.15, 3)}
FIRST_SEED, EPISODES = 1000, 20  # settings are tuned on seeds below 1,000
DELAY, PUSHES = (0.0, 0.02), envs.Pushes(0.3)
# On the up axis, the linear and the angular velocity, the joints' speeds and their angles.
NOISE = (0.02, 0.05, 0.1, 0.5, 0.01, 0.0, 0.0)
SETTLING = 1.0  # [s] at the start, which do not count towards the mean velocity


def episode(model, env, control, rng):
    """The error [m/s] of the mean velocity along the ground, or infinity after a fall."""
    start, data = env.reset(rng.integers(2**31)), mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = start.state.qpos, start.state.qvel, start.state.ctrl
    base, timestep = model.jnt_bodyid[0], model.opt.timestep
    late, velocities = round(rng.uniform(*DELAY) / timestep), []
    interval, duration = (round(x / env.dt) for x in (PUSHES.interval, PUSHES.duration))
    for k in range(env.episode_length):
        if k % interval == 0:
            onset, heading = k + rng.integers(interval - duration), rng.uniform(0, 2 * np.pi)
            force = rng.uniform(0, PUSHES.speed) * model.body_subtreemass[base] / PUSHES.duration
        direction = np.array([np.cos(heading), np.sin(heading)])
        data.xfrc_applied[base, :2] = (onset <= k < onset + duration) * force * direction
        state = env.sys.state(qpos=data.qpos, qvel=data.qvel, time=data.time)
        ctrl = control(state, start.task, rng.normal(0, env.observation_noise))
        for step in range(env.substeps + 1):
            if step == late:
                data.ctrl = ctrl
            if step < env.substeps:
                mujoco.mj_step(model, data)
        rotation = data.xmat[base].reshape(3, 3)
        if data.qpos[2] < start.state.qpos[2] / 2 or rotation[2, 2] < 0.5:
            return np.inf
        velocities.append((data.qvel[:3] @ rotation)[:2])
    mean = np.mean(velocities[round(SETTLING / env.dt) :], 0)
    return float(np.linalg.norm(mean - start.task[:2]))


def trial(path, seed):
    """The error in each episode, and the seconds from loading the model to the trained policy."""
    began = time.perf_counter()
    env = envs.walking(kg.load(path), action_delay=DELAY, observation_noise=NOISE, pushes=PUSHES)
    policy = apg.train(env, seed=seed).policy
    seconds = time.perf_counter() - began

    @jax.jit
    def control(state, command, noise):
        return env.ctrl(state, policy(env.observation(state, command) + noise))

    model, rng = mujoco.MjModel.from_xml_path(str(path)), np.random.default_rng(seed)
    return np.array([episode(model, env, control, rng) for _ in range(EPISODES)]), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("menagerie", type=Path)
    parser.add_argument("--only", choices=TARGETS, nargs="+", default=TARGETS)
    args = parser.parse_args()

    header = ("Robot", "Median error", "Target", "Seeds", "Falls", "Minutes")
    print(f"{host.describe_machine()}\n\n| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
    missed = False
    for name in args.only:
        target, seeds = TARGETS[name]
        runs = [trial(args.menagerie / name / "scene.xml", FIRST_SEED + k) for k in range(seeds)]
        worst = [errors.max() for errors, _ in runs]
        falls = sum(np.isinf(errors).sum() for errors, _ in runs)
        met = statistics.median(worst) <= target and not falls
        cells = (
            name,
            f"{statistics.median(worst):.3f}",
            f"{target}" + ", **missed**" * (not met),
            ", ".join(f"{x:.3f}" for x in worst),
            f"{falls} of {seeds * EPISODES}",
            f"{runs[0][1] / 60:.1f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
