"""The options of `Env` for real robots: delay, noise, history, pushes and the critic's view."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from toy_tasks import DT, POINT, point_mass

import kinegrad as kg
from kinegrad import envs

ACTIONS = np.random.default_rng(0).uniform(-1, 1, (8, 1))


def episode(env, actions, seed=0):
    """The first state, and those after each action."""
    start = env.reset(seed)
    return start, jax.lax.scan(lambda s, a: (env.step(s, a),) * 2, start, actions)[1]


def episodes(env, steps, count):
    run = jax.vmap(lambda seed: episode(env, np.zeros((steps, env.action_size)), seed))
    return jax.device_get(jax.jit(run)(np.arange(count)))


@pytest.mark.parametrize("late", [4, 1, 3, 6])
@pytest.mark.slow_after(2)
def test_a_delay_equals_mujoco_with_controls_that_come_that_many_steps_late(late):
    def reset(sys, key):
        return sys.state(ctrl=[3.0])

    env = point_mass(reset=reset, substeps=3, action_delay=late * DT)
    m = mujoco.MjModel.from_xml_string(POINT)
    d, expected = mujoco.MjData(m), []
    for ctrls in np.r_[[3.0] * late, np.repeat(8 * ACTIONS, 3)][:24].reshape(8, 3):
        for d.ctrl in ctrls:
            mujoco.mj_step(m, d)
        expected.append(np.r_[d.qpos, d.qvel, d.ctrl])
    s = episode(env, ACTIONS)[1]
    np.testing.assert_allclose(np.c_[s.obs, s.state.ctrl], expected, atol=1e-5)


def test_each_episode_draws_a_delay_and_an_action_has_its_effect_from_then_on():
    env = point_mass(substeps=2, action_delay=(0.05, 0.45))

    def speed(actions, seed):
        start, s = episode(env, actions, seed)
        return s.obs[-1, 1], start.pending.delay * env.dt

    gradients, delays = jax.jit(jax.vmap(jax.grad(speed, has_aux=True), (None, 0)))(
        ACTIONS, np.arange(64)
    )
    assert 0.05 <= delays.min() < 0.1 and 0.4 < delays.max() <= 0.45
    acting = np.clip(env.dt * np.arange(8, 0, -1) - delays[:, None], 0, env.dt)
    np.testing.assert_allclose(gradients[..., 0], 8 * acting, atol=1e-12)


def test_no_pending_action_or_past_observation_reaches_the_next_episode():
    env = point_mass(action_delay=2 * DT, history=3, episode_length=4)
    start, s = episode(env, np.ones((8, 1)))
    np.testing.assert_array_equal(s.state.ctrl[:, 0], [0, 0, 8, 0] * 2)
    frames = np.c_[s.state.qpos, s.state.qvel]
    np.testing.assert_array_equal(start.obs, np.tile(env.observation(start.state), 3))
    np.testing.assert_array_equal(s.obs[2], frames[[2, 1, 0]].ravel())
    np.testing.assert_array_equal(s.final_obs[3, 2:], frames[[2, 1]].ravel())
    np.testing.assert_array_equal(s.obs[4], frames[[4, 3, 3]].ravel())


@pytest.mark.parametrize(
    ("noise", "std"),
    [((0.1, [0, 2]), [0.1, 0, 2]), (0.3, [0.3] * 3), ([1, 2, 3], [1, 2, 3]), ((1, 2), [1, 2, 2])],
)
@pytest.mark.slow_after(1)
def test_noise_is_white_and_only_on_what_the_policy_sees(noise, std):
    def observe(sys, t):
        return t.state.qpos, t.state.act, jnp.append(t.state.qvel, jax.random.normal(t.key))

    env = point_mass(observe=observe, critic_observe=observe, observation_noise=noise, history=2)
    _, s = episodes(env, 30, 100)
    np.testing.assert_array_equal(s.critic_obs[..., :2], np.c_[s.state.qpos, s.state.qvel])
    np.testing.assert_array_equal(s.obs[:, 1:, 3:], s.obs[:, :-1, :3])
    errors = s.obs[..., :3] - s.critic_obs
    np.testing.assert_allclose(errors.std((0, 1)), std, rtol=0.05)
    series = errors[:, 1:, 0], errors[:, :-1, 0], errors[:, 1:, 2], s.critic_obs[:, 1:, 2]
    np.testing.assert_allclose(np.corrcoef(np.reshape(series, (4, -1))), np.eye(4), atol=0.07)
    assert env.observation(s.state[0, 0])[0] == s.state.qpos[0, 0, 0]


def test_the_critics_observation_ends_and_starts_with_the_episode():
    env = point_mass(critic_observe=lambda sys, t: 2 * t.state.qpos, episode_length=2)
    s = episode(env, ACTIONS)[1]
    np.testing.assert_array_equal(s.critic_obs[:, 0], 2 * s.obs[:, 0])
    np.testing.assert_array_equal(s.final_critic_obs[:, 0], 2 * s.final_obs[:, 0])
    assert (env.observation_size, env.critic_observation_size) == (2, 1)


PUCK = """<mujoco><option timestep=".01" gravity="0 0 0"/><worldbody>
    <body name="post"><geom size=".1" pos="0 0 -9"/></body>
    <body name="ball" pos="0 0 9"><freejoint/><geom size=".1" mass="50"/></body>
    <body name="puck"><freejoint/><geom size=".1" mass="2"/><body name="rotor"><joint name="j"/>
    <geom size=".1" mass="1"/></body></body></worldbody>
    <actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>"""


def puck(**options):
    sys = kg.load(mujoco.MjModel.from_xml_string(PUCK), collisions="none")
    return envs.Env(sys, reward=lambda sys, t: 0.0, substeps=2, **options)


def test_each_interval_has_one_push_that_changes_the_robots_speed_by_up_to_so_much():
    _, s = episodes(puck(pushes=envs.Pushes(0.5, interval=0.4, duration=0.06)), 60, 100)
    changes = np.diff(s.state.qvel[..., 6:9], axis=1, prepend=0).reshape(300, 20, 3)
    is_pushed = np.abs(changes).max(-1) > 1e-12
    assert np.all(is_pushed.sum(1) == 3) and len(np.unique(is_pushed.argmax(1))) == 18
    speeds = np.linalg.norm(changes.sum(1), axis=1)
    assert 0.49 < speeds.max() <= 0.5 and speeds.mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(changes.sum(1).mean(0), 0, atol=0.04)
    assert np.abs(changes[..., 2]).max() < 1e-12 and not s.state.qvel[..., :6].any()
    assert not s.state.xfrc_applied.any()


def test_a_push_adds_to_the_users_own_force_and_goes_to_the_tip_of_a_fixed_robot():
    def reset(sys, key):
        return sys.state(xfrc_applied=np.ones((2, 6)))

    env = point_mass(reset=reset, pushes=1.0, observe=lambda sys, t: t.evaluated.xfrc_applied[1, 0])
    s = episode(env, np.zeros((30, 1)))[1]
    assert np.all(s.state.xfrc_applied == 1) and np.sum(s.obs != 1) == 1
    assert s.state.qvel[-1, 0] == pytest.approx(DT * s.obs.sum())
    arm = envs.create("arm", pushes=1.0)
    assert arm.pushes.body == arm.sys.structure.jnt_bodyid[-1]


def test_an_observation_for_another_plant_takes_the_last_action():
    env = point_mass(observe=lambda sys, t: (t.state.qpos, t.action), history=4)
    np.testing.assert_array_equal(
        env.observation(env.sys.state(qpos=[2.0]), action=[0.5]), [2, 0.5]
    )


MISTAKES = {
    "a shortest and a longest": lambda: point_mass(action_delay=(0.02, 0.01)),
    "action_delay must be a time": lambda: point_mass(action_delay=-1),
    "Give it in seconds": lambda: point_mass(action_delay=20),
    "another action_delay": lambda: point_mass(action_delay=0.1).step(point_mass().reset(0), [0]),
    r"parts, whose sizes are \[1, 1\]": lambda: point_mass(observation_noise=[1, 2, 3]),
    "observation_noise must be at least 0": lambda: point_mass(observation_noise=(1, np.nan)),
    "history must be": lambda: point_mass(history=0),
    "speed of pushes must be at least 0": lambda: point_mass(pushes=-1),
    "does not fit in an interval": lambda: envs.Pushes(1, interval=0.1, duration=1),
    "No body called 'torso'": lambda: puck(pushes=envs.Pushes(1, body="torso")),
    "no joint moves it": lambda: puck(pushes=envs.Pushes(1, body="post")),
    "critic_observe must be a function": lambda: point_mass(critic_observe=1),
    "critic_observe must return an array": lambda: point_mass(critic_observe=lambda *_: {"x": 1}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_name_the_fix(message):
    with pytest.raises(kg.ArgumentError, match=message):
        MISTAKES[message]()
