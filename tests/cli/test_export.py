"""`kinegrad export`."""

import json
import subprocess
from pathlib import Path

import c_programs
import numpy as np
import onnxruntime
import pytest

from kinegrad import apg
from kinegrad.cli import main

POLICY = str(Path(__file__).parents[1] / "fixtures" / "point_mass_v1.policy")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "in_header"),
    [
        ([POLICY], "arm_act("),
        (["mine.py:policy"], "arm_act("),
        (["pendulum", "--ekf", "qpos", "--noise", "0.01"], "arm_update("),
        (
            ["arm", "--reach", "tool", "0.3", "0.2", "0.5", "--horizon", "9", "--latency", "0.02"],
            '"reach.target"',
        ),
    ],
)
@pytest.mark.slow_after(2)
def test_it_writes_a_library_whose_example_runs(words, in_header, capsys):
    Path("mine.py").write_text(f"import kinegrad as kg\npolicy = kg.apg.load_policy({POLICY!r})")
    assert main(["export", words[0], "out", *words[1:], "--name", "arm", "--json"]) == 0
    assert "out/libarm.a" in json.loads(capsys.readouterr().out)["files"]
    assert in_header in Path("out/arm.h").read_text()
    program = c_programs.build("out/example.c", Path("run").resolve(), Path("out"))
    assert all(
        "health 0" in line for line in subprocess.check_output([program], text=True).splitlines()
    )


def test_it_writes_onnx_and_keeps_an_earlier_file():
    policy = apg.load_policy(POLICY)
    assert [main(["export", POLICY, "walk.onnx"]) for _ in range(2)] == [0, 0]
    obs = np.ones((1, policy.observation_size), np.float32)
    action = onnxruntime.InferenceSession("walk.onnx").run(None, {"obs": obs})[0]
    np.testing.assert_allclose(action, policy(obs), atol=1e-5)
    Path("other.onnx").write_text("someone else's")
    assert main(["export", POLICY, "other.onnx"]) == 1
    assert Path("other.onnx").read_text() == "someone else's"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([POLICY, "out", "--walk", "0.5"], "--walk does not apply"),
        (["pendulum", "out", "--noise", "0.1"], "--noise does not apply"),
        (["pendulum", "out.onnx"], "policy"),
        (["pendulum", "out", "--target", "mips"], "aarch64-linux-gnu"),
        (["missing.policy", "out"], "Cannot read"),
    ],
)
def test_bad_input_is_explained(words, message, capsys):
    assert main(["export", *words]) == 1
    assert message in capsys.readouterr().err
    assert not [*Path().iterdir()]
