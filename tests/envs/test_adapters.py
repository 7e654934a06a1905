"""The adapters, against the other frameworks' own checkers and against JAX's gradients."""

import warnings

import jax
import numpy as np
import pytest
from toy_tasks import A, B, point_mass

import kinegrad as kg
from kinegrad import envs

ENV = point_mass(terminate=lambda sys, t: t.state.qpos[0] > 3, episode_length=12)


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


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_vector_environment_resets_as_gymnasiums_own_does(mode):
    vector = pytest.importorskip("gymnasium.vector")
    ours = envs.GymnasiumVectorEnv(ENV, 3, mode)
    theirs = vector.SyncVectorEnv([lambda: envs.GymnasiumEnv(ENV)] * 3, autoreset_mode=mode)
    np.testing.assert_array_equal(*(env.reset(seed=[4, 5, 6])[0] for env in (ours, theirs)))
    actions, ended = np.float32([[1], [0], [0]]), np.zeros(3, bool)
    for _ in range(13):  # later episodes start from other draws
        (obs, *rest, info), (wanted, *expected, told) = (e.step(actions) for e in (ours, theirs))
        assert obs in ours.observation_space
        np.testing.assert_allclose(np.array(rest)[:, ~ended], np.array(expected)[:, ~ended])
        done = rest[1] | rest[2]
        restarted = done if mode == "SameStep" else rest[0] == 0
        assert np.abs(obs[restarted]).max(initial=0) <= 1
        for k in np.flatnonzero(done & ~ended) if mode == "SameStep" else ():
            np.testing.assert_allclose(info["final_obs"][k], told["final_obs"][k])
        np.testing.assert_allclose(obs[~ended & ~restarted], wanted[~ended & ~restarted])
        ended |= restarted
    assert ended.all()
    before = np.array(ours.env_state.obs)
    after, _ = ours.reset(options={"reset_mask": np.array([False, True, False])})
    assert (before != after).any(1).tolist() == [False, True, False]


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
