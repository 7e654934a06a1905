"""The commands, their exit statuses, and Ctrl-C."""

import json
import re
import signal
import subprocess
import sys

import pytest

import kinegrad as kg
from kinegrad.cli import comparison, main

SLIDER = """<mujoco><worldbody><geom type="plane" size="1 1 1" surfacevel="1 0 0 0 0 0"/>
    <body pos="0 0 1">
    <joint name="$x[/b]" type="slide"/><geom type="box" size=".1 .1 .1"/></body></worldbody>
    <actuator><motor joint="$x[/b]"/></actuator><keyframe><key qpos=".5"/></keyframe></mujoco>"""


def final_distances(output):
    return [float(x) for x in re.findall(r"at the start, ([\d.]+)", output)]


@pytest.mark.slow
def test_the_demo_reaches_both_targets_trots_and_saves_a_plot_and_a_replay(tmp_path):
    command = [sys.executable, "-m", "kinegrad", "demo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    assert len(re.findall(r"cost [\d.]+ in [\d.]+ ms", done.stdout)) == 2
    assert [distance < 0.01 for distance in final_distances(done.stdout)] == [True, True]
    assert (tmp_path / "kinegrad-demo.png").read_bytes().startswith(b"\x89PNG")
    assert float(re.search(r"speed +([\d.]+) m/s", done.stdout)[1]) == pytest.approx(0.5, rel=0.1)
    assert "__VISER_EMBED_DATA__" in (tmp_path / "kinegrad-demo.html").read_text()


def test_planning_for_a_file(tmp_path, capsys):
    (model := tmp_path / "slider.xml").write_text(SLIDER)
    words = ["plan", str(model), "--plot", str(tmp_path / "plot.svg")]
    assert main(words) == 1
    assert "--collisions none" in capsys.readouterr().err
    words += ["--collisions", "none", "--json"]
    assert main([*words, "--replay", str(tmp_path / "run.html")]) == 0
    assert (tmp_path / "run.html").exists()
    results, printed = capsys.readouterr()
    distance = json.loads(results)["runs"]["slider.xml"]["last_distance"]
    assert final_distances(printed) == [round(distance, 4)] and distance < 0.01
    assert "compiling" in printed
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_a_walk_reports_its_speeds(tmp_path, capsys):
    words = ["plan", "quadruped", "--walk", "0.4", "--turn", "-0.5", "--seconds", "1.5", "--json"]
    pose = ["--pose", *["0", "0.7", "-1.4"] * 4]
    assert main([*words, *pose, "--plot", str(tmp_path / "walk.svg")]) == 0
    run = json.loads(capsys.readouterr().out)["runs"]["quadruped"]
    assert [run["speed"], run["sidestep"], run["turn"]] == pytest.approx([0.4, 0, -0.5], abs=0.04)
    assert "<svg" in (tmp_path / "walk.svg").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--walk 0.5 --goal home", "A walk has no target"),
        ("--pose home", "Add --walk"),
        ("--walk 0.5 --pose 1 x", "one name or some numbers"),
        ("--turn 1 --pose 0 0 0 0 1 0 0" + " 0" * 12, "(--pose)"),
    ],
)
def test_a_walk_that_makes_no_sense_is_refused(words, message, capsys):
    assert main(["plan", "quadruped", *words.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("collisions", ["world", "none"])
@pytest.mark.slow_after(1)
def test_check_passes_on_a_sound_model(collisions, capsys):
    assert main(["check", "hopper", "--collisions", collisions, "--states", "40"]) == 0
    assert (", 0 in contact" in capsys.readouterr().out) == (collisions == "none")


def test_check_fails_if_the_physics_differs(monkeypatch, capsys):
    def heavier(m, **options):
        return (loaded := kg.load(m, **options)).replace(body_mass=1.1 * loaded.body_mass)

    monkeypatch.setattr(comparison, "load", heavier)
    assert main(["check", "cartpole", "--json"]) == 1
    results = json.loads(capsys.readouterr().out)
    assert min(results["step_error"], results["gradient_error"]) > 1e-4


def test_the_doctor_says_why_the_native_path_or_the_cache_is_off(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["backend"], found["reason"], found["cache"]["problem"]) == ("native", None, None)
    assert found["lanes"]["float32"] == 2 * found["lanes"]["float64"]
    tmp_path.chmod(0o777)
    monkeypatch.setenv("KINEGRAD_BACKEND", "xla")
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "because KINEGRAD_BACKEND is xla" in printed and "another user" in printed


def test_ctrl_c_while_compiling_ends_with_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path / "cache"))
    # A shell starts background jobs with this signal ignored.
    code = "import runpy, signal; signal.signal(2, signal.default_int_handler); "
    code += "runpy.run_module('kinegrad', run_name='__main__')"
    command = [sys.executable, "-c", code, "plan", "arm"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen(command, **pipes) as process:
        assert "compiling" in process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, "kinegrad: interrupted\n")


INTERRUPTIONS = {
    "while JAX is imported": """
        sys.addaudithook(lambda name, x: name == "import" and x[0] == "jax" and interrupt())""",
    "in a callback of the collector": """
        import gc, kinegrad.cli as cli
        cli.main = lambda: gc.callbacks.append(interrupt) or gc.collect()""",
    "while saving": """
        import pathlib, kinegrad.archives as archives, kinegrad.cli as cli
        def save():
            with archives.atomic_write(pathlib.Path("result")):
                interrupt()
        cli.main = save""",
}


@pytest.mark.parametrize("moment", INTERRUPTIONS)
def test_ctrl_c_is_clean_at_awkward_moments(moment, tmp_path):
    code = f"""if True:
        import signal, sys, _kinegrad_launcher
        signal.signal(2, signal.default_int_handler)
        interrupt = lambda *_: signal.raise_signal(2){INTERRUPTIONS[moment]}
        _kinegrad_launcher.main()"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, b"kinegrad: interrupted\n")
    assert not [*tmp_path.iterdir()]


def test_a_platform_that_jax_lacks_is_named(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "abacus")
    done = subprocess.run([sys.executable, "-m", "kinegrad", "doctor"], capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"JAX_PLATFORMS='abacus'" in done.stderr


def test_no_output_replaces_a_file_that_the_model_includes(tmp_path, capsys):
    (robot := tmp_path / "robot.xml").write_text(kg.builtin_models()["pendulum"].read_text())
    (scene := tmp_path / "scene.xml").write_text('<mujoco><include file="robot.xml"/></mujoco>')
    for words in (["plan", scene, "--replay"], ["identify", scene, "run.csv", "--output"]):
        assert main([*map(str, words), str(robot)]) == 1
        assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan missing.xml", "Cannot read 'missing.xml'"),
        ("plan arm --horizon 0", "--horizon must be a whole number of at least 1"),
        ("plan arm --goal rest", "No keyframe called 'rest'. Choose from: home, goal"),
        ("plan arm --reach tool 1 2 x", "--reach needs a name and three numbers"),
        ("plan arm --seconds -1", "--seconds must be a positive number"),
        ("plan cartpole --horizon 100000000000000", "the limit is --horizon="),
        ("demo --plot nowhere/a.png", "there is no folder 'nowhere'"),
        ("demo --replay nowhere/a.html", "there is no folder 'nowhere'"),
        ("demo --plot a.txt", "End its name in .png"),
        ("demo --plot a.png --replay a.png", "would be overwritten. Give another --replay"),
        ("eval a.policy --replay a.policy", "would be overwritten. Give another --replay"),
        ("identify arm a.csv --window 0", "--window must be above 0"),
    ],
)
def test_bad_input_gives_one_line_and_a_failing_exit(words, message, capsys):
    assert main(words.split()) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1


def test_an_error_in_the_users_task_gives_its_line(tmp_path, capsys):
    (file := tmp_path / "task.py").write_text("def env():\n    return missing\n")
    assert main(["train", f"{file}:env"]) == 1
    assert "task.py', line 2: NameError" in capsys.readouterr().err


def test_a_log_without_a_header_is_read_by_column_numbers(tmp_path, capsys):
    (log := tmp_path / "run.csv").write_text("0,1,2\n0.1,1,2\n0.2,1,2\n")
    assert main(["identify", "pendulum", str(log), "--time", "0", "--qpos", "1", "2"]) == 1
    printed, error = capsys.readouterr()
    assert "fitting 3 samples" in printed
    assert "qpos has 2 columns, but the model needs 1" in error and "NAME=COLUMN" in error
