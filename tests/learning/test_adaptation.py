"""The defaults that follow the task, against closed forms and tasks with a known best policy."""

import math
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm
from toy_tasks import best_policy, on_one_device, point_mass, tethered

import kinegrad as kg
from kinegrad import apg, envs
from kinegrad.learning import adam, plateau
from kinegrad.learning.shac import schedules, trust
from kinegrad.learning.training_task import training_env

SMALL = apg.SHAC(num_envs=16, hidden=(16,), critic_hidden=(32, 32))


@pytest.mark.parametrize(
    ("dt", "horizon", "num_envs", "discount"),
    [(0.002, 32, 32, 0.996), (0.01, 32, 32, 0.995), (0.02, 16, 64, 0.99), (0.1, 8, 64, 0.99)],
)
def test_the_window_and_the_discount_follow_the_time_step(dt, horizon, num_envs, discount):
    env = point_mass(episode_length=1000)
    env = env.replace(sys=env.sys.replace(timestep=dt))
    settings = apg.SHAC().settings(env)
    assert (settings["horizon"], settings["num_envs"]) == (horizon, num_envs)
    assert [schedules.discount(env, x) for x in (0, 1)] == pytest.approx([0.99, discount])
    assert schedules.discount(env.replace(episode_length=40), 1) == pytest.approx(0.95)


def test_the_likelihood_ratio_gradient_of_a_step_is_that_of_its_smoothed_form():
    """The chance that u + noise exceeds an edge at z standard deviations is 1 - Φ(z)."""
    std, z = np.array([0.5, 0.0]), 0.6
    noise = std * np.random.default_rng(0).normal(size=(1, 200_000, 2))
    rewards = 1.0 * (noise[..., 0] > z * std[0])
    found = trust.likelihood_ratio_gradients(rewards - rewards.mean(), noise, jnp.array(std))
    expected = [[-norm.pdf(z) / std[0], 0], [-z * norm.pdf(z), 0]]
    np.testing.assert_allclose(np.mean(found, (1, 2)), expected, rtol=0.03)


@pytest.mark.parametrize(
    ("slope", "return_variance", "lengthens", "has_weight"),
    [(10.0, 1.0, False, False), (0.0, 1.0, True, True), (0.0, 1e6, True, False)],
    ids=["chaotic", "flat", "foreseen"],
)
def test_trust_follows_what_the_gradient_explains(slope, return_variance, lengthens, has_weight):
    advantages = trust.Advantages(np.array([[1.0, -1.0]]), return_variance)

    def measure():
        explained = trust.explained(np.full((1, 2, 1), slope), np.array([0.5]), advantages)
        weight = trust.likelihood_ratio_weight(explained, advantages, 36)
        return explained, trust.next_log_span(1.0, explained, np.arange(16)), weight

    explained, log_span, weight = on_one_device(measure)
    assert explained == pytest.approx(0.5 * slope)
    assert (log_span > 1, weight > 0.1) == (lengthens, has_weight)
    assert on_one_device(trust.next_log_span, 1.0, explained, np.ones(16)) == 0


def test_soap_solves_a_regression_on_correlated_inputs_where_adam_stalls():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 4)) * [5, 1, 0.3, 0.07] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    truth = rng.normal(size=(4, 3))

    def error(optimizer):
        def step(k, state):
            gradient = x.T @ x @ (state.params - truth)
            return adam.step(state, gradient, 0.05 * (1 - k / 400))

        start = adam.init(jnp.zeros_like(truth), optimizer)
        return np.abs(jax.lax.fori_loop(0, 400, step, start).params - truth).max()

    assert error("soap") < 0.02 < 0.1 < error("adam")
    start = adam.init(jnp.ones((2, 2)), "soap")
    after = jax.jit(adam.step)(start, jnp.full((2, 2), jnp.nan), 0.1)
    jax.tree.map(np.testing.assert_array_equal, after, start)


def curve(function, steps=plateau.MAX_STEPS):
    return [{"steps": k, "evaluation": function(k / 1e6)} for k in range(0, steps, 100_000)]


@pytest.mark.parametrize(
    ("function", "cooling"),
    [
        (lambda m: min(m, 0.2) - 50, plateau.MIN_STEPS),
        (lambda m: 1e4 * min(m, 1.42), 2_100_000),
        (lambda m: min(m, 0.2) * (1 + math.sin(40 * m)), plateau.MIN_STEPS),
        (lambda m: m, None),
        (lambda m: 0, None),
    ],
    ids=["quick", "slow", "unsteady", "rising", "nothing found"],
)
def test_a_run_cools_down_once_a_third_of_it_has_brought_nothing(function, cooling):
    assert plateau.levelled_off_at(curve(function)) == cooling
    end = plateau.cooling_and_end(curve(function))[1]
    assert end == pytest.approx(1.5 * cooling if cooling else plateau.MAX_STEPS)


def test_training_drops_self_collisions_as_loading_does_and_the_slope_of_observed_forces():
    env = envs.Env(kg.load("quadruped"), reward=lambda *_: 0)
    reduced = training_env(env, apg.SHAC(self_collisions=False).settings(env), 1)
    expected = kg.load("quadruped", collisions="world").structure.contact_pairs
    np.testing.assert_array_equal(reduced.sys.structure.contact_pairs, expected)

    env = tethered(observe=lambda sys, t: (t.state.qvel[0], t.forces.actuator[0]))
    trained = training_env(env, apg.SHAC().settings(env), 2)
    whole, cut = (jax.jacfwd(lambda a, e=e: e.step(e.reset(0), a).obs) for e in (env, trained))
    (speed, force), action = whole(jnp.full(1, 0.5))[:, 0], jnp.full(1, 0.5)
    assert force == pytest.approx(80) and speed > 0
    np.testing.assert_allclose(cut(action)[:, 0], [speed, 0])


def shrink(monkeypatch, least, most):
    monkeypatch.setattr(plateau, "MIN_STEPS", least)
    monkeypatch.setattr(plateau, "MAX_STEPS", most)
    monkeypatch.setattr(plateau, "_EVALUATION_PERIOD", 4000)


@pytest.mark.slow
def test_with_no_steps_it_levels_off_at_the_regulator_and_resumes(monkeypatch, tmp_path):
    shrink(monkeypatch, 60_000, 200_000)
    env, options = point_mass(), {"method": SMALL, "checkpoint_dir": tmp_path}
    run = apg.train(env, **options)
    assert run.levelled_off and 90_000 <= run.steps < 200_000 and len(run.history) >= 50
    ours, best = (apg.evaluate(env, x, 50).returns.mean() for x in (run.policy, best_policy))
    assert ours / best - 1 < 0.03
    again = apg.train(env, callback=pytest.fail, **options)
    jax.tree.map(np.testing.assert_array_equal, again.policy, run.policy)


@pytest.mark.long
def test_the_best_policy_is_returned_and_a_rising_return_is_reported(monkeypatch, tmp_path):
    """The shaping leads away from the reward, so the first policy is the best."""
    shrink(monkeypatch, 60_000, 12_000)
    misled = point_mass(shaped_reward=lambda sys, t: t.action[0])
    options = {"method": SMALL, "checkpoint_dir": tmp_path}
    first = apg.train(misled, callback=lambda metrics: True, **options)
    with warnings.catch_warnings(action="ignore", category=kg.KinegradWarning):
        run = apg.train(misled, **options)
    assert run.history[-1]["evaluation"] < 10 * first.history[0]["evaluation"] < 0
    jax.tree.map(np.testing.assert_array_equal, run.policy, first.policy)
    with pytest.warns(kg.KinegradWarning, match="cap of 12,000 steps, .* still improving"):
        assert apg.train(point_mass(), method=SMALL).levelled_off is False


@pytest.mark.slow
def test_going_on_with_no_steps_does_not_lose_the_stored_policy(monkeypatch, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "point_mass_v1.checkpoint"
    (tmp_path / "checkpoint.npz").write_bytes(stored.read_bytes())
    shrink(monkeypatch, 60_000, 200_000)
    misled = point_mass(shaped_reward=lambda sys, t: 100 * t.action[0], training={"noise": 0.3})
    run = apg.train(misled, checkpoint_dir=tmp_path, callback=lambda metrics: True)
    before, after = (row["evaluation"] for row in run.history[-2:])
    ours, best = (apg.evaluate(misled, x, 50).returns.mean() for x in (run.policy, best_policy))
    assert before < 0 and math.isnan(after) and ours / best - 1 < 0.03


FLAT = {
    "in a band": {"reward": lambda sys, t: jnp.abs(t.state.qpos[0]) < 0.2},
    "survival": {
        "reward": lambda sys, t: 1.0,
        "terminate": lambda sys, t: jnp.abs(t.state.qpos[0]) > 1.3,
    },
}


@pytest.mark.parametrize("name", ["in a band", pytest.param("survival", marks=pytest.mark.long)])
@pytest.mark.slow
def test_a_reward_with_no_slope_is_learned(name):
    """The regulator, which aims for the same place, sets the bar."""
    env = point_mass(**FLAT[name])
    policies = apg.train(env, 100_000, method=SMALL).policy, best_policy, lambda obs: 0 * obs[:1]
    ours, regulator, idle = (apg.evaluate(env, x, 50).returns.mean() for x in policies)
    assert ours >= regulator > 1.5 * idle


def test_a_version_3_checkpoint_gives_its_best_policy(monkeypatch, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "point_mass_v3.checkpoint"
    (tmp_path / "checkpoint.npz").write_bytes(stored.read_bytes())
    shrink(monkeypatch, 60_000, 200_000)
    method = apg.SHAC(num_envs=16, hidden=(4,), critic_hidden=(16,))
    run = apg.train(point_mass(), method=method, checkpoint_dir=tmp_path, callback=pytest.fail)
    for obs in np.eye(2) / 2:
        assert run.policy(obs) == pytest.approx(best_policy(obs), rel=0.2)
