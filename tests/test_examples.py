"""Each example, on one seed, with C MuJoCo as the plant. The benchmarks run five seeds."""

import importlib
import json
from pathlib import Path

import c_programs
import jax
import numpy as np
import pytest

import kinegrad as kg
from kinegrad import apg

ROOT = Path(__file__).parents[1]
MENAGERIE = ROOT.parent / "shared" / "models"
GO2 = "unitree_go2/scene.xml"
CONTROLLED = {
    "acrobot_swing_up": None,
    "quadrotor_flip": None,
    "cheetah_sprint": None,
    **dict.fromkeys(["push_block", "lift_cube", "rough_ground"]),
    "ur5e_obstacle": "universal_robots_ur5e/ur5e.xml",
    "go2_stand": GO2,
    "go2_trot": GO2,
    "go2_estimation": GO2,
    "h1_push": "unitree_h1/scene.xml",
}
LONG = ("go2_stand", "go2_estimation", "h1_push")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def robot(name):
    if not (MENAGERIE / name).exists():
        pytest.skip("needs MuJoCo Menagerie in ../shared/models")
    return MENAGERIE / name


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * (x in LONG)) for x in CONTROLLED]
)
@pytest.mark.slow_after(1)
def test_a_controller_does_its_task(name, example):
    module = example(name)
    path = robot(CONTROLLED[name]) if CONTROLLED[name] else module.MODEL
    passed, figures, _ = module.trial(path, *module.build(path), seed=0)
    assert passed, figures


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [GO2, pytest.param("unitree_h1/scene.xml", marks=pytest.mark.long)]
)
def test_a_robot_walks_from_the_driver_in_c(name, example, tmp_path):
    c_programs.tool("c++")
    driver, sys = example("c_driver"), kg.load(path := robot(name))
    controller = kg.mpc.Controller(sys, cost=kg.costs.walking(sys, 0.4))
    states = driver.run(driver.build(controller, tmp_path), path, sys, 8.0, "--patient")
    assert example("plant").final_speed(states, 4.0) == pytest.approx(0.4, rel=0.15)
    assert states.qpos[:, 2].min() > 0.75 * states.qpos[0, 2]


@pytest.mark.slow
def test_the_driver_in_c_measures_activations(example, tmp_path):
    c_programs.tool("c++")
    (path := tmp_path / "lift.xml").write_text("""<mujoco>
      <worldbody><body><joint name="z" type="slide"/><geom size="0.1" mass="1"/></body></worldbody>
      <actuator><general joint="z" dyntype="filter" dynprm="0.2" ctrlrange="-30 30"/></actuator>
    </mujoco>""")
    driver, sys = example("c_driver"), kg.load(path)
    program = driver.build(kg.mpc.Controller(sys, 30), tmp_path)
    assert abs(driver.run(program, path, sys, 2.0, "--patient").qpos[-1, 0]) < 1e-3


@pytest.mark.slow
def test_the_arm_avoids_its_obstacle_from_the_driver_in_c(example, tmp_path):
    c_programs.tool("c++")
    driver, task, path = (
        example("c_driver"),
        example("ur5e_obstacle"),
        robot(CONTROLLED["ur5e_obstacle"]),
    )
    sys, controller = task.build(path)
    states = driver.run(driver.build(controller, tmp_path), path, sys, 4.0, "--patient")
    assert -5e-3 < max(task.depths(path, states)) < 1e-3
    assert np.abs(states.qvel).max() < 1.05 * task.SPEED
    assert np.linalg.norm(kg.site_position(sys, states[-1], task.TOOL) - task.TARGET) < 0.01


@pytest.mark.slow
def test_the_panda_reaches_past_itself_and_a_table(example):
    module = example("panda_reach")
    sys = module.build(module.panda_file())
    passed, figures, _ = module.trial(sys)
    assert passed, figures


@pytest.mark.slow
def test_weights_are_recovered_from_a_demonstration(example):
    module = example("recover_weights")
    passed, figures = module.trial(module.MODEL, *module.build(module.MODEL), seed=0)
    assert passed, figures


@pytest.mark.long
def test_go2_learns_to_walk_in_mujoco(example):
    module, path = example("go2_policy"), robot(GO2)
    with jax.enable_x64(False):
        env = module.build(path)
        policy = apg.train(env, module.STEPS, devices=jax.devices()[:1]).policy
        passed, figures, _ = module.trial(path, env, policy, seed=0)
    assert passed, figures


def run_notebook(name):
    names = {"__name__": "__main__"}
    for cell in json.loads((ROOT / "examples" / f"{name}.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    return names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The logs take the joint")
def test_a_notebook_goes_from_a_bag_to_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_notebook("identify_from_bag")
    for field in ("dof_frictionloss", "dof_damping"):
        assert names["fit"].values[field] == pytest.approx(getattr(names["robot"], field), rel=0.01)
    assert "the sign of qpos[elbow] is flipped" in names["mistaken"].notes[1]
    assert "Torques" in (tmp_path / "arm.html").read_text()


@pytest.mark.parametrize("name", ["identify_cartpole", "identify_payload"])
@pytest.mark.slow
def test_a_notebook_ends_with_a_controller_that_does_better(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_notebook(name)
    assert names["errors"]["identified"] < names["errors"]["initial"] / 5
    assert {path.suffix for path in tmp_path.iterdir()} >= {".csv", ".html", ".xml"}


@pytest.mark.parametrize(
    ("name", "steps"), [("PPO", 6000), pytest.param("SAC", 2500, marks=pytest.mark.long)]
)
@pytest.mark.slow
def test_stable_baselines_learns_through_the_adapter(name, steps, example):
    algorithm = getattr(pytest.importorskip("stable_baselines3"), name)
    _, after = example("stable_baselines").returns(algorithm, steps)
    assert after > 45  # with no control the pole falls in about 25 steps
