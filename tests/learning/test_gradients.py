"""The gradient of a window, against the same recursion on a linear system in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_tasks import EFFORT, A, B, on_one_device, point_mass

from kinegrad import apg
from kinegrad.learning.policy.normalizer import RunningNormalizer
from kinegrad.learning.shac import actor_loss, adjoints, critic_loss
from kinegrad.learning.shac.rollout import ShortRollout, short_horizon_rollout

GAIN, VALUE = np.array([[-0.3, -0.2]]), np.array([[-9.0, 1], [1, -3]])
STEPS, COUNT = 6, 5


def value(x):
    return jnp.sum(x @ VALUE * x, -1)


def lambda_return(nudge, x, noise, left, discount, trace):
    """From `x`, with `nudge` on the first action, in an episode that has `left` steps to go."""
    force = 8 * np.tanh(GAIN @ x + noise[0] + nudge)
    reward, x = -x @ x - EFFORT * force @ force, A @ x + B @ force
    if x[0] > 1:
        return reward
    later = float(value(x))
    if len(noise) > 1 and left > 1:
        later += trace * (lambda_return(0, x, noise[1:], left - 1, discount, trace) - later)
    return reward + discount * later


@pytest.mark.parametrize(("discount", "trace"), [(1.0, 1.0), (0.9, 0.7)])
def test_each_action_gets_the_gradient_of_its_lambda_return(discount, trace):
    env = point_mass(terminate=lambda sys, t: t.state.qpos[0] > 1, episode_length=10)
    start = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), COUNT))
    leaving = start.state.replace(
        qpos=start.state.qpos.at[0].set(0.5), qvel=start.state.qvel.at[0].set(4.0)
    )
    obs = jnp.hstack([leaving.qpos, leaving.qvel])
    start = start.replace(state=leaving, obs=obs, steps=jnp.int32([0, 0, 7, 0, 9]))
    noise = 0.1 * np.random.default_rng(0).normal(size=(STEPS, COUNT, 1))
    settings = apg.SHAC(discount=discount, trace=trace, adjoint_clip=False).settings(env)
    fresh = jax.vmap(env.restart)(start)

    def roll_out(noise):
        return short_horizon_rollout(
            env, settings, lambda x: x @ GAIN.T, value, start, fresh, noise
        )

    loss_gradients, (_, window) = jax.jit(lambda: actor_loss.action_gradients(roll_out, noise))()
    return_gradients = -loss_gradients
    assert window.terminated[:, 0].any() and window.done[2, 2] and not window.terminated[2, 2]

    for n in range(COUNT):
        left = 10 - int(start.steps[n])
        for k in range(STEPS):
            given = (np.array(window.obs[k, n]), noise[k:, n], left, discount, trace)
            expected = (lambda_return(1e-6, *given) - lambda_return(-1e-6, *given)) / 2e-6
            assert return_gradients[k, n, 0] == pytest.approx(expected, rel=1e-5, abs=1e-7)
            left = 10 if window.done[k, n] else left - 1


def test_an_outlying_adjoint_is_cut_and_the_critic_fills_in():
    future, value_gradient = np.array([[1.0], [1], [1], [16]]), np.full((4, 1), 5.0)

    def pull():
        vjp = jax.vjp(
            lambda x: adjoints.mix_adjoints(0.5, 2.0, x, (), np.ones(4)), jnp.zeros((4, 1))
        )
        return vjp[1](((future, ()), value_gradient))[0]

    # The typical size is 2, so a quarter of the last one is kept.
    np.testing.assert_allclose(on_one_device(pull)[:, 0], 0.5 * np.array([1, 1, 1, 4 + 0.75 * 5]))


def test_running_moments_equal_those_of_all_samples():
    samples = np.random.default_rng(0).normal([3, -40], [0.1, 5], (3, 4, 8, 2))
    found = RunningNormalizer.identity(2)
    for k, batch in enumerate(samples):
        found = on_one_device(found.update, jnp.array(batch), jnp.array(1 / (k + 1)))
    np.testing.assert_allclose(found, [samples.mean((0, 1, 2)), samples.var((0, 1, 2))], rtol=1e-4)


def test_the_critics_targets_stop_at_the_end_of_an_episode():
    done, guesses = np.array([False, True, False]), np.array([10.0, 20, 30])
    window = ShortRollout(*[None] * 3, np.ones(3), None, done, None, None, guesses)
    expected = [1 + 0.5 * (0.95 * 11 + 0.05 * 10), 11, 16]
    np.testing.assert_allclose(critic_loss.td_lambda_targets(window, 0.5, 0.01), expected)
