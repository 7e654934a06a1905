"""Training with delay, noise, history and observations that only the critic sees."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import solve_discrete_are
from toy_tasks import DT, EFFORT, A, B, point_mass

import kinegrad as kg
from kinegrad import apg
from kinegrad.learning.shac import actor_loss
from kinegrad.learning.shac.rollout import short_horizon_rollout

SMALL = apg.SHAC(num_envs=8, horizon=4, hidden=(8,), critic_hidden=(8,), inputs=1)


def test_a_pending_action_gets_its_gradient_through_the_physics_and_the_critic():
    """The critic's inputs are x, v, twice v, the pending action and the delay."""
    env = point_mass(action_delay=DT, critic_observe=lambda sys, t: 2 * t.state.qvel)
    start = jax.vmap(env.reset)(np.arange(2))
    noise = 0.3 * np.random.default_rng(0).normal(size=(4, 2, 1))
    weights, gain = np.array([1.0, -2, 3, -4, 5]), np.array([[-0.3, -0.2]])
    settings = apg.SHAC(discount=0.9, trace=0.7, adjoint_clip=False).settings(env)

    def lambda_return(nudge, x, pending, noise):
        action = np.tanh(gain @ x + noise[0] + nudge)
        reward, x = -x @ x - EFFORT * 64 * pending @ pending, A @ x + B @ (8 * pending)
        later = weights @ np.r_[x, 2 * x[1], action, 1] ** 2
        if len(noise) > 1:
            later += 0.7 * (lambda_return(0, x, action, noise[1:]) - later)
        return reward + 0.9 * later

    def roll_out(noise):
        actor, critic = lambda x: x @ gain.T, lambda x: x**2 @ weights
        return short_horizon_rollout(env, settings, actor, critic, start, start, noise)

    gradients, (_, window) = jax.jit(lambda: actor_loss.action_gradients(roll_out, noise))()
    for k, n in np.ndindex(4, 2):
        given = np.array(window.obs[k, n, :2]), np.array(window.obs[k, n, 3:4]), noise[k:, n]
        expected = (lambda_return(1e-6, *given) - lambda_return(-1e-6, *given)) / 2e-6
        assert -gradients[k, n, 0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.long
def test_a_policy_that_sees_only_late_positions_nears_the_best_with_a_history():
    env = point_mass(
        observe=lambda sys, t: (t.state.qpos, t.action),
        critic_observe=lambda sys, t: t.state.qvel,
        action_delay=DT,
        history=3,
        observation_noise=(1e-3, 0),
    )
    # With the whole state, the best control is that of the regulator for the state a step ahead.
    p = solve_discrete_are(A, B, np.eye(2), EFFORT)
    gain = np.linalg.solve(EFFORT + B.T @ p @ B, B.T @ p @ A)
    seeing = env.replace(
        observe=lambda sys, t: (t.state.qpos, t.state.qvel, t.action),
        history=1,
        observation_noise=None,
    )
    best = apg.evaluate(seeing, lambda x: -gain @ (A @ x[:2] + B @ (8 * x[2:])) / 8, 50).returns
    method = apg.SHAC(noise=0.05)
    policy = apg.train(env, 400_000, method=method).policy
    assert (policy.observation_size, len(policy.normalizer.mean)) == (6, 6)
    assert apg.evaluate(env, policy, 50).returns.mean() > 1.3 * best.mean()
    blind = env.replace(history=1)
    policy = apg.train(blind, 400_000, method=method).policy
    assert apg.evaluate(blind, policy, 50).returns.mean() < 1.6 * best.mean()


@pytest.mark.slow
def test_a_run_with_all_options_resumes_and_its_policy_brings_its_history(tmp_path):
    env = point_mass(
        action_delay=(0, 0.25),
        observation_noise=(0.1, 0.2),
        history=3,
        pushes=0.5,
        critic_observe=lambda sys, t: t.evaluated.xfrc_applied[1],
    )
    options = {"method": SMALL, "checkpoint_dir": tmp_path / "run"}
    whole = apg.train(env, 320, method=SMALL).policy
    apg.train(env, 320, callback=lambda metrics: metrics["steps"] > 100, **options)
    policy = apg.load_policy(apg.train(env, 320, **options).policy.save(tmp_path / "a.policy"))
    s, memory = env.reset(0), policy.init()
    for _ in range(5):
        action, memory = policy.step(memory, s.obs[:2])
        np.testing.assert_allclose(action, whole(s.obs), rtol=1e-5)
        s = env.step(s, jnp.ones(1))
    for name, value in {"action_delay": (0, 0.3), "observation_noise": 0.2, "pushes": 1}.items():
        with pytest.raises(kg.FileError, match=f"from a run with {name}"):
            apg.train(env.replace(**{name: value}), 320, **options)
    longer = env.replace(observe=lambda sys, t: jnp.ones(6), observation_noise=None, history=1)
    with pytest.raises(kg.ArgumentError, match="history=3, but this environment has 1"):
        apg.evaluate(longer, policy)
