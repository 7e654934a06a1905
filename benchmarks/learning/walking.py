"""`envs.walking` with noise, pushes and delay, and the score of its policy in C MuJoCo.

The plant is the unmodified model, and has noise, pushes and a delay of its own making.
"""

import jax
import mujoco
import numpy as np

import kinegrad as kg
from kinegrad import envs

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


def task(path):
    return envs.walking(kg.load(path), action_delay=DELAY, observation_noise=NOISE, pushes=PUSHES)


def errors(path, env, policy, seeds):
    """That of one episode for each seed."""

    @jax.jit
    def control(state, command, noise):
        return env.ctrl(state, policy(env.observation(state, command) + noise))

    model = mujoco.MjModel.from_xml_path(str(path))
    return [episode(model, env, control, np.random.default_rng(seed)) for seed in seeds]
