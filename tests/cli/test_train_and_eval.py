"""`kinegrad train` and `kinegrad eval`, and the built-in tasks behind them."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import kinegrad as kg
from kinegrad import envs
from kinegrad.cli import main

TESTS = Path(__file__).parents[1]
STORED = TESTS / "fixtures" / "point_mass_v1.policy"


def returns(capsys):
    return float(re.search(r"return +(\S+) ±", capsys.readouterr().out)[1])


@pytest.mark.parametrize("flags", [["--steps", "2e5"], pytest.param([], marks=pytest.mark.long)])
@pytest.mark.slow
def test_the_pendulum_learns_to_swing_up_with_its_defaults(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "pendulum", *flags]) == 0
    assert returns(capsys) > 130  # of 150, for standing upright from the start
    assert main(["eval", "pendulum.policy", "--seed", "1", "--replay", "run.html"]) == 0
    assert returns(capsys) > 130
    assert {p.name for p in tmp_path.iterdir()} == {"pendulum.png", "pendulum.policy", "run.html"}


@pytest.mark.long
def test_a_robot_is_trained_to_walk_from_its_file_and_scored_with_its_history(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    task = [str(kg.builtin_models()["quadruped"]), "--walk", "--action-delay", "0", "0.02"]
    assert main(["train", *task, "--history", "2", "--pushes", "0.3", "--steps", "1e6"]) == 0
    assert returns(capsys) > 300  # of 400. Standing still earns about 200.
    assert main(["eval", "walk.policy", "--task", *task, "--seed", "1"]) == 0
    assert returns(capsys) > 300


def test_a_task_from_the_users_file(capsys):
    assert (
        main(["eval", str(STORED), "--task", f"{TESTS / 'toy_tasks.py'}:point_mass", "--json"]) == 0
    )
    assert -15 < np.mean(json.loads(capsys.readouterr().out)["returns"]) < 0


@pytest.mark.parametrize("name", [name for name in envs.names() if not name.endswith("-v5")])
@pytest.mark.slow_after(2)
def test_a_built_in_task_starts_at_random_and_in_good_health(name):
    env = envs.create(name)
    starts = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 2))
    assert np.any(starts.obs[0] != starts.obs[1])
    s = env.step(jax.tree.map(lambda x: x[0], starts), np.zeros(env.action_size))
    assert not s.done and s.reward <= 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train pendulun", "No task called 'pendulun'. Choose from: pendulum"),
        ("train robot.xml", "need --walk"),
        ("train pendulum --floor", "need --walk"),
        ("train pendulum --walk", "needs a floating base"),
        ("train pendulum --action-delay 20", "Give it in seconds"),
        ("train task.py", "as in task.py:env"),
        ("train task.py:env", "There is no file 'task.py'"),
        ("train pendulum --output nowhere/a", "there is no folder 'nowhere'"),
        ("eval missing.policy", "Cannot read 'missing.policy'"),
        ("eval {stored}", "Give --task"),
        ("eval {stored} --task pendulum", "The policy has 2 observations"),
    ],
)
def test_bad_input_gives_one_line(words, message, capsys):
    assert main([word.format(stored=STORED) for word in words.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
