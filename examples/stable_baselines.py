"""Stable-Baselines3's PPO and SAC learn a kinegrad task, through the Gymnasium adapter.

pip install stable-baselines3
python examples/stable_baselines.py
"""

import numpy as np
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from kinegrad import envs

TASK = "InvertedPendulum-v5"
STEPS = {PPO: 20_000, SAC: 8000}


def returns(algorithm, steps):
    """Before and after training."""
    env = Monitor(envs.GymnasiumEnv(TASK))
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [64, 64]})
    before = evaluate_policy(model, env, 5)[0]
    return np.array([before, evaluate_policy(model.learn(steps), env, 5)[0]])


if __name__ == "__main__":
    for algorithm, steps in STEPS.items():
        before, after = returns(algorithm, steps)
        print(f"{algorithm.__name__}: from {before:.0f} to {after:.0f} in {steps:,} steps")
