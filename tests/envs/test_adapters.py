"""The adapters, against the other frameworks' own checkers and against JAX's gradients."""

import copy
import pickle
import warnings

import jax
import numpy as np
import pytest
from toy_tasks import A, B, point_mass

import kinegrad as kg
from kinegrad import envs

ENV = point_mass(terminate=lambda sys, t: t.state.qpos[0] > 3, episode_length=12)
REAL = ENV.replace(
    action_delay=(0.0, 0.15),
    observation_noise=0.1,
    history=2,
    pushes=0.2,
    critic_observe=lambda sys, t: t.state.qvel,
)


def test_gymnasiums_checker_passes():
    checker = pytest.importorskip("gymnasium.utils.env_checker")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        checker.check_env(env := envs.GymnasiumEnv(ENV))
    assert all("infinity" in str(w.message) or "spec" in str(w.message) for w in said)
    obs, _ = env.reset(seed=0)
    steps = [env.step(np.zeros(1, np.float32)) for _ in range(12)]
    np.testing.assert_allclose(steps[-1][0], np.linalg.matrix_power(A, 12) @ obs)
    assert [step[3] for step in steps] == [False] * 11 + [True]


def assert_same(found, wanted):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], [*wanted.values()]
    if isinstance(wanted, list | tuple) or getattr(wanted, "dtype", None) == np.dtype(object):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif wanted is None:
        assert found is None
    else:
        np.testing.assert_allclose(found, wanted, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("mode", "env"),
    [(mode, env) for env in (ENV, REAL) for mode in ("SameStep", "NextStep", "Disabled")],
)
@pytest.mark.slow_after(1)
def test_the_vector_environment_equals_gymnasiums_own(mode, env):
    vector = pytest.importorskip("gymnasium.vector")
    ours = envs.GymnasiumVectorEnv(env, 3, mode)
    theirs = vector.SyncVectorEnv([lambda: envs.GymnasiumEnv(env)] * 3, autoreset_mode=mode)
    rng, endings = np.random.default_rng(0), np.zeros(3, int)

    def reset(seed=None, mask=None):
        options = {} if mask is None else {"reset_mask": np.array(mask)}
        assert_same(*(env.reset(seed=seed, options=dict(options)) for env in (ours, theirs)))
        assert ours.np_random_seed == theirs.np_random_seed

    some = [False, True, True]
    for given in [(7,), (None,), ([4, 4, 9],), ([None, 1, None],), (20, some), (None, some), (3,)]:
        reset(*given)
        for k in range(27):
            actions = np.float32([[1], [0], [0]]) * (given != (3,))  # or all end together
            actions[2] = np.nan if k == 4 and given != (3,) else rng.uniform(-0.01, 0.01)
            found, wanted = (env.step(actions) for env in (ours, theirs))
            assert_same(found, wanted)
            assert found[0] in ours.observation_space
            endings += [found[2].sum(), found[3].sum(), np.isnan(actions).sum()]
            if mode == "Disabled" and (done := found[2] | found[3]).any():
                reset(mask=done)
    assert endings.all()


def test_the_vector_environment_refuses_bad_seeds_and_masks_and_starts_at_random():
    errors = pytest.importorskip("gymnasium.error")
    env = envs.GymnasiumVectorEnv(ENV, 3)
    with pytest.raises(kg.ArgumentError, match="2 seeds for 3"):
        env.reset(seed=[1, 2])
    with pytest.raises(kg.ArgumentError, match="must hold booleans"):
        env.reset(options={"reset_mask": np.array([0, 1, 2])})
    with pytest.raises(errors.ResetNeeded):
        env.reset(options={"reset_mask": np.array([True, False, True])})
    assert len(np.unique(env.reset()[0])) == 6


@pytest.mark.parametrize("batch", [(), (1,), (11,), (2, 3)])
@pytest.mark.slow_after(1)
def test_torch_backpropagates_through_steps(batch):
    torch = pytest.importorskip("torch")
    bridge = envs.TorchEnv(point_mass())
    s = start = bridge.reset(0, batch)
    actions = torch.linspace(-0.5, 0.5, 3 * int(np.prod(batch))).reshape(3, *batch, 1)
    actions.requires_grad_()
    total, expected, x = 0, 0, start.obs
    for action in actions:
        s, force = bridge.step(s, action), 8 * action.double()
        total += s.reward.sum() + s.obs.sum()
        expected -= (x**2).sum() + 0.1 * (force**2).sum()
        x = x @ torch.tensor(A.T) + force @ torch.tensor(B.T)
        expected += x.sum()
    assert (s.reward.shape, s.done.dtype) == (batch, torch.bool)
    torch.testing.assert_close(*(torch.autograd.grad(y, actions) for y in (total, expected)))
    assert s.obs.requires_grad and not bridge.detach(s).obs.requires_grad


def test_any_function_crosses_and_a_tensor_that_cannot_be_moved_is_named():
    torch = pytest.importorskip("torch")
    sys = kg.load("pendulum")

    def swing(mass, qpos):
        return kg.step(sys.replace(body_mass=mass), sys.state(qpos=qpos), [1.0]).qvel

    given = (torch.tensor(x, dtype=float, requires_grad=True) for x in ([0, 1.3], [0.4]))
    assert torch.autograd.gradcheck(envs.to_torch(swing), tuple(given))
    bridge = envs.TorchEnv(ENV)
    with pytest.raises(kg.ArgumentError, match="action is on the device 'meta'"):
        bridge.step(bridge.reset(), torch.zeros(1, device="meta"))
    with pytest.raises(kg.ArgumentError, match=r"this batch needs \(4, 1\)"):
        bridge.step(bridge.reset(batch=4), torch.zeros(1))
    with jax.enable_x64(False):
        assert envs.to_torch(lambda x: 2 * x)(torch.ones(2, dtype=float)).dtype == torch.float32


@pytest.mark.parametrize("batch", [(), (3,)])
def test_torchrl_checks_the_specs_resets_some_and_backpropagates(batch):
    torch, utils = pytest.importorskip("torch"), pytest.importorskip("torchrl.envs.utils")
    env = envs.TorchRLEnv(ENV, batch)
    utils.check_env_specs(env)
    push = torch.tensor([[1.0], [0.1], [0.0]] if batch else [0.1], requires_grad=True)
    env.set_seed(0)
    steps = env.rollout(14, lambda obs: push * 1, break_when_any_done=False)
    before, after, done = steps["observation"], steps["next", "observation"], steps["next", "done"]
    jumped = (before[..., 1:, :] != after[..., :-1, :]).any(-1)
    assert torch.equal(jumped, done[..., :-1, 0]) and done.any(-2).all()
    assert steps["next", "truncated"].any() and steps["next", "terminated"].any() == bool(batch)
    after[..., 4, 1].sum().backward()
    torch.testing.assert_close(push.grad, torch.full_like(push, 5 * 8 * B[1, 0]))


def test_torchrl_carries_the_options_for_real_robots():
    torch, utils = pytest.importorskip("torch"), pytest.importorskip("torchrl.envs.utils")
    env = envs.TorchRLEnv(REAL.replace(action_delay=0.15), 2)
    utils.check_env_specs(env)
    push = torch.zeros(2, 1, requires_grad=True)
    steps = env.rollout(4, lambda obs, critic_obs: push * 1)
    assert steps["observation"].shape == (2, 4, 4)
    steps["next", "critic_observation"][:, -1].sum().backward()
    torch.testing.assert_close(push.grad, torch.full_like(push, (4 - 1.5) * 8 * B[1, 0]))


def test_torchrl_steps_only_those_that_it_is_asked_to():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("torchrl")
    env = envs.TorchRLEnv(ENV, 3)
    env.set_seed(0)
    data, push = env.reset(), torch.ones(3, 1, requires_grad=True)
    x = data["observation"].numpy().astype(float)
    for mask in np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 1, 1]], bool):
        data["_step"] = torch.tensor(mask)
        data["action"] = 0.1 * push + torch.tensor(np.where(mask, 0, np.nan))[:, None].float()
        after = env.step(data)["next"]
        reward = np.where(mask, -(x**2).sum(1) - 0.1 * 0.8**2, 0)
        x = np.where(mask[:, None], x @ A.T + 0.8 * B.T, x)
        np.testing.assert_allclose(after["observation"].detach(), x, atol=1e-6)
        np.testing.assert_allclose(after["reward"].detach()[:, 0], reward, atol=1e-6)
        data = after.exclude("reward")
    data["observation"][:, 1].sum().backward()
    np.testing.assert_allclose(push.grad[:, 0], 0.8 * B[1, 0] * np.array([2, 2, 3]), rtol=1e-6)

    data["_reset"] = torch.tensor([[False], [True], [False]])
    moved = (env.reset(data)["observation"].detach().numpy() - x) ** 2 > 1e-10
    assert moved.any(1).tolist() == [False, True, False]


@pytest.mark.slow
def test_adapters_in_use_can_be_copied():
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("torchrl")
    single, vector = envs.GymnasiumEnv(ENV), envs.GymnasiumVectorEnv(ENV, 2)
    batch = envs.TorchRLEnv(ENV, 2)
    single.reset(seed=0), vector.reset(seed=0)
    data = batch.reset().set("action", torch.ones(2, 1, requires_grad=True))
    uses = {
        single: lambda env: (env.step(np.ones(1))[0], env.reset()[0]),
        vector: lambda env: (env.step(np.ones((2, 1)))[0], env.reset()[0]),
        batch: lambda env: env.step(data.copy())["next", "observation"].detach().numpy(),
    }
    for env, use in uses.items():
        use(env)
        copies = copy.deepcopy(env), pickle.loads(pickle.dumps(env))
        assert_same([*map(use, copies)], [use(env)] * 2)
