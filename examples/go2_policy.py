"""Train Go2 to follow a commanded velocity, then run the policy in C MuJoCo.

python examples/go2_policy.py mujoco_menagerie/unitree_go2/scene.xml
"""

import argparse

import jax
import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import apg, envs

COMMANDS = [[0.8, 0, 0], [0.4, 0, 0.6], [-0.3, 0.2, 0], [0, 0, 0]]  # forward, left, turn
SECONDS = 4.0  # for each
STEPS = 1_000_000  # of training. More would follow the commands a little more closely.


def build(path):
    sys = kg.load(path, collisions="world").replace(timestep=0.01)
    randomize = {"body_mass": (0.85, 1.15), "geom_friction": (0.7, 1.2)}
    return envs.walking(sys, ["FR", "FL", "RR", "RL"], [0, 0.5, 0.5, 0], randomize=randomize)


def trial(path, env, policy, seed):
    """The plant is the unmodified model, with all its collisions and its own time step."""

    @jax.jit
    def control(state, command):
        return env.ctrl(state, policy(env.observation(state, command)))

    model = mujoco.MjModel.from_xml_path(str(path))
    data, states, errors = plant.start(model, np.random.default_rng(seed), "home"), [], []
    for command in np.array(COMMANDS):
        velocities = []
        for _ in range(round(SECONDS / env.dt)):
            states.append(kg.State.from_mujoco(env.sys, data))
            data.ctrl = control(states[-1], command)
            mujoco.mj_step(model, data, round(env.dt / model.opt.timestep))
            local = data.qvel[:3] @ data.body("base").xmat.reshape(3, 3)
            velocities.append([*local[:2], data.qvel[5]])
        errors.append(np.abs(np.mean(velocities[len(velocities) // 2 :], 0) - command))

    figures = {
        "largest error of speed [m/s]": np.max(errors, 0)[:2].max(),
        "of turning [rad/s]": np.max(errors, 0)[2],
        "lowest height [m]": min(state.qpos[2] for state in states),
    }
    speed, turning, height = figures.values()
    return speed < 0.1 and turning < 0.15 and height > 0.2, figures, states


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="Go2's scene")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", metavar="HTML", help="save the motion as a page")
    args = parser.parse_args()

    env = build(args.model)  # in float32, which trains twice as fast
    run = apg.train(env, STEPS, seed=args.seed)
    print(f"Trained for {run.history[-1]['seconds']:.0f} s. Saved {run.policy.save('go2.policy')}")
    passed, figures, states = trial(args.model, env, run.policy, args.seed)
    print(plant.summary(passed, figures))
    if args.replay:
        kg.view.replay(env.sys, states).save(args.replay)
    raise SystemExit(not passed)
