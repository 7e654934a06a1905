"""An exported controller against the Python one, on states that C MuJoCo produced."""

import copy
import platform
import re
import subprocess
from pathlib import Path

import c_programs
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from c_programs import Instance, tool

import kinegrad as kg
from kinegrad import constraints, costs, mpc
from kinegrad.mpc import Health

HERE = Path(__file__).parent
HOSTILE = 'cart */ #error "x"\n??/\\ é /* $name %s'
XML = """<mujoco><option timestep="0.01"/>
  <worldbody>
    <body name="marker" mocap="true" pos="0.2 0 0"/>
    <body><joint name="x" type="slide" axis="1 0 0" damping="0.1"/>
      <geom size="0.1" mass="1" contype="0"/>
      <body name="pole"><joint axis="0 1 0" damping="0.01"/><site name="tip" pos="0 0 0.5"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.5" size="0.02" mass="0.2" contype="0"/>
    </body></body>
  </worldbody>
  <equality><joint joint1="x" active="false" solref="0.5 1"/></equality>
  <actuator><motor joint="x" ctrlrange="-20 20"/></actuator>
</mujoco>"""


def beside_marker(sys, state, ctrl, params):
    """Its other parameter is NaN, which must not keep any value from being set."""
    return state.qpos[0] - state.mocap_pos[0, 0] - params["offset"]


def wall(sys, state, ctrl, place):
    return state.qpos[0] - place


@pytest.fixture(scope="module")
def model():
    spec = mujoco.MjSpec.from_string(XML)
    spec.actuators[0].name = HOSTILE
    return spec.compile()


@pytest.fixture(scope="module")
def original(model):
    cost = (
        costs.reach("tip", [0.2, 0, 0.5], 10.0)
        + costs.residual(beside_marker, {"offset": 0.05, "unknown": np.nan}, weight=2.0)
        + costs.joint_velocity(0.05)
        + costs.control_rate(1e-3)
        + costs.effort(1e-3)
    )
    limits = [constraints.inequality(wall, 0.6)]
    return mpc.Controller(kg.load(model), 20, cost=cost, constraints=limits, latency=0.015)


@pytest.fixture(scope="module")
def folder(original, tmp_path_factory):
    return kg.export.library(original, tmp_path_factory.mktemp("export") / "out")


@pytest.fixture
def controller(original):
    return copy.copy(original)


def recorded(controller, model, count=40, qpos=(0.0, 0.1)):
    """States and controls in closed loop, where replans and feedbacks alternate."""
    data, states, controls = mujoco.MjData(model), [], []
    data.qpos = qpos
    controller.reset()
    for k in range(count):
        states.append(controller.sys.state(qpos=data.qpos, qvel=data.qvel, time=data.time))
        data.ctrl = controller.feedback(states[-1]) if k % 2 else controller(states[-1])
        controls.append(data.ctrl.copy())
        mujoco.mj_step(model, data, round(0.01 / model.opt.timestep))
    controller.reset()
    return states, np.array(controls)


def assert_same(instance, controller, states, tolerance=1e-9, **fields):
    """Returns each call's health."""
    healths = []
    for k, state in enumerate(states):
        health, ctrl = instance.control("feedback" if k % 2 else "replan", state, **fields)
        state = state.replace(**fields)
        expected = controller.feedback(state) if k % 2 else controller(state)
        np.testing.assert_allclose(ctrl, expected, rtol=0, atol=tolerance)
        assert health == controller.health
        healths.append(health)
    return healths


def replayed(command, states):
    rows = np.array([np.r_[x.time, x.qpos, x.qvel] for x in states])
    process = subprocess.run(command, input=rows.tobytes(), capture_output=True, check=True)
    return np.frombuffer(process.stdout).reshape(len(rows), -1), process.stderr.decode()


def test_controls_equal_those_of_python_in_each_episode(folder, controller, model):
    instance = Instance(folder)
    for start in ([0.0, 0.1], [0.7, -0.2]):
        states, controls = recorded(controller, model, qpos=start)
        healths = assert_same(instance, controller, states)
        assert np.ptp(controls) > 1
        assert (Health.CONSTRAINT_VIOLATED in healths) == (start[0] > 0.6)
        instance.call("reset")


def test_joint_targets_equal_those_of_python(folder, controller, model):
    instance = Instance(folder)
    for k, state in enumerate(recorded(controller, model, 9)[0]):
        if k % 3 == 0:
            np.testing.assert_allclose(
                instance.control("replan", state)[1], controller(state), atol=1e-9
            )
        targets = instance.control("joint_targets", state)[1:]
        np.testing.assert_allclose(targets, controller.joint_targets(state), atol=1e-9)


def test_values_that_are_set_by_name_act_as_in_python(folder, controller, model):
    instance, (states, before) = Instance(folder), recorded(controller, model, 12)
    values = {
        "reach.target": [-0.1, 0, 0.5],
        "reach.weight": 3.0,
        "beside_marker.params.offset": -0.2,
        "constraints.wall.params": 0.4,
    }
    for name, value in controller.tunables.items():
        np.testing.assert_array_equal(instance.get(name), value.ravel())
    controller.tune(values)
    heavier = controller.sys.replace(body_mass=1.5 * controller.sys.body_mass)
    for name, value in (values | {"body_mass": heavier.body_mass, "eq_active": [1]}).items():
        assert instance.set(name, value) == 0
        np.testing.assert_array_equal(instance.get(name), np.ravel(value))
    controller(states[0], sys=heavier)
    controller.reset()
    instance.call("reset")
    assert_same(instance, controller, [x.replace(eq_active=[True]) for x in states])
    assert abs(controller.plan.controls[0] - before[-2]) > 0.1


def test_a_bad_value_is_refused_and_changes_nothing(folder):
    instance = Instance(folder)
    name_at = instance.function("value_name")
    name_at.restype = c_programs.ctypes.c_char_p
    names = [name.decode() for name in iter((name_at(k) for k in range(999)).__next__, None)]
    assert {"reach.weight", "gravity"} < set(names)
    assert name_at(-1) is None
    before = [instance.get(name) for name in names]
    for error, name, value in [
        ("UNKNOWN_NAME", "reach.wieght", 1),
        ("UNKNOWN_NAME", "dof_invweight0", [1, 1]),
        ("WRONG_SIZE", "reach.target", 1),
        ("WRONG_SIZE", "reach.weight", []),
        ("WRONG_SIZE", "gravity", np.zeros(10_000)),
        ("INVALID_VALUE", "reach.weight", -1),
        ("INVALID_VALUE", "reach.target", [0, np.inf, 0]),
        ("INVALID_VALUE", "beside_marker.params.offset", np.nan),
        ("INVALID_VALUE", "body_mass", [0, 0, -1, 1]),
        ("INVALID_VALUE", "actuator_ctrlrange", [1, -1]),
        ("INVALID_VALUE", "eq_active", [0.5]),
        ("FIXED_AT_EXPORT", "gravity", [1, 0, -9.81]),
        ("FIXED_AT_EXPORT", "jnt_axis", [1, 0, 0, 0, 1, 1]),
    ]:
        assert instance.set(name, value) == instance.constant(error), name
    for name, old in zip(names, before, strict=True):
        np.testing.assert_array_equal(instance.get(name), old)
    assert instance.function("replan")(instance.pointer, None, None) == instance.constant(
        "NULL_ARGUMENT"
    )
    assert instance.function("set")(None, b"gravity", None, 3) == instance.constant("NULL_ARGUMENT")
    instance.function("destroy")(None)


def test_other_fields_of_the_state_reach_the_plan(folder, controller, model):
    states = recorded(controller, model, 6)[0]
    forces = np.zeros((4, 6))
    forces[3, 0] = 0.5
    fields = {"mocap_pos": [[-0.3, 0, 0]], "qfrc_applied": [1.0, 0], "xfrc_applied": forces}
    assert_same(Instance(folder), controller, states, ctrl=[2.0], **fields)


@pytest.mark.parametrize("lost", [[0], [4, 5], range(4, 40)])
@pytest.mark.parametrize("field", ["qpos", "time"])
def test_a_lost_measurement_gives_the_control_and_the_health_of_python(
    folder, controller, model, lost, field
):
    states = recorded(controller, model, 44)[0]
    for k in lost:
        states[k] = states[k].replace(**{field: np.nan * getattr(states[k], field)})
    healths = assert_same(Instance(folder), controller, states)
    assert all(healths[k] & Health.BAD_MEASUREMENT for k in lost)
    assert not healths[-1]


def test_an_encoder_that_wraps_is_unwrapped(folder, controller):
    times = 0.01 * np.arange(20)
    angles = (3.0 + 2 * times + np.pi) % (2 * np.pi) - np.pi
    wrapped = [
        controller.sys.state(time=t, qpos=[0, angle], qvel=[0, 2])
        for t, angle in zip(times, angles, strict=True)
    ]
    assert_same(Instance(folder), controller, wrapped)
    assert controller.plan.states.qpos[0, 1] > np.pi


def test_a_clock_that_does_not_advance_is_flagged(folder, controller, model):
    instance, states = Instance(folder), recorded(controller, model, 6)[0]
    bad = instance.constant("BAD_CLOCK")
    calls = [("replan", 2, 0), ("replan", 2, bad), ("replan", 1, bad), ("replan", 3, 0)]
    calls += [("feedback", 5, 0), ("feedback", 5, 0), ("feedback", 4, bad), ("replan", 4, 0)]
    for function, k, expected in calls:
        health, ctrl = instance.control(function, states[k])
        assert health == expected
        assert abs(ctrl) <= 20


def test_a_feedback_from_before_the_last_replan_is_flagged(folder, controller):
    """As when the two threads count from different origins."""
    instance, state = Instance(folder), controller.sys.state(qpos=[0, 0.1])
    bad = instance.constant("BAD_CLOCK")
    calls = [("replan", 100, 0), ("feedback", 1, bad), ("feedback", 2, bad), ("feedback", 100, 0)]
    calls += [("replan", 100.02, 0), ("feedback", 100.01, bad), ("feedback", 100.03, 0)]
    for function, time, expected in calls:
        assert instance.control(function, state.replace(time=time))[0] == expected


def test_feedback_holds_the_pose_until_there_is_a_plan(folder, controller, model):
    instance, states = Instance(folder), recorded(controller, model, 4)[0]
    broken = states[0].replace(qpos=[np.nan, 0])
    for state, fault in ((broken, Health.BAD_MEASUREMENT), (states[1], 0), (states[3], 0)):
        health, qpos, qvel, torque = instance.control("joint_targets", state)
        assert health == Health.STALE_PLAN | fault
        np.testing.assert_allclose(
            [qpos, qvel], [0 * qpos if fault else states[1].qpos[:1], [0]], atol=1e-12
        )
        assert abs(torque) < 1
    assert_same(instance, controller, states)


def test_feedback_does_not_wait_for_a_replan_that_is_frozen(folder, tmp_path):
    program = c_programs.build(
        HERE / "frozen_replan.c", tmp_path / "run", folder, flags=["-std=c11"]
    )
    inside, health, spread = map(float, subprocess.check_output([program]).split())
    assert inside > 150
    assert health == 0
    assert spread < 1e-3


def test_the_example_builds_with_cmake(folder, tmp_path):
    tool("cc")
    subprocess.run([tool("cmake"), "-S", folder, "-B", tmp_path], check=True)
    subprocess.run([tool("cmake"), "--build", tmp_path], check=True)
    printed = subprocess.check_output([tmp_path / "robot_example"], text=True)
    assert printed.count("health 0") == 10


@pytest.mark.parametrize(("compiler", "flags"), [("cc", ["-std=c99"]), ("c++", ["-std=c++11"])])
def test_a_name_from_the_model_stays_text(folder, tmp_path, compiler, flags):
    source = tmp_path / ("names.c" if compiler == "cc" else "names.cpp")
    source.write_text("""#include <stdio.h>
        #include "robot.h"
        int main(void) {
            const char *names[] = ROBOT_ACTUATOR_NAMES;
            return fputs(names[0], stdout) < 0 || robot_value_size("gravity") != 3;
        }\n""")
    program = c_programs.build(source, tmp_path / "run", folder, compiler=compiler, flags=flags)
    assert subprocess.check_output([program]).decode() == HOSTILE


def test_it_has_no_global_state_and_shows_only_its_own_names(folder):
    symbols = subprocess.check_output([tool("nm"), folder / "librobot.a"], text=True)
    assert set(re.findall(r"^\S* +(\w) ", symbols, re.MULTILINE)) <= set("TtRrU")
    instance = Instance(folder)
    shown = subprocess.check_output(
        [tool("nm"), "-D", "--defined-only", instance.library._name], text=True
    )
    declared = re.findall(r"^\w[\w ]* \*?(robot_\w+)\(", instance.header, re.MULTILINE)
    assert sorted(shown.split()[2::3]) == sorted(declared)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for x86-64")
def test_create_fails_on_a_processor_that_lacks_the_instructions(folder, tmp_path):
    program = c_programs.build(HERE / "replay.c", tmp_path / "run", folder)
    assert (
        subprocess.run([tool("qemu-x86_64"), "-cpu", "core2duo", program, "only"]).returncode == 3
    )


@pytest.mark.slow
def test_valgrind_finds_no_error_no_leak_and_no_allocation_after_create(
    controller, model, tmp_path
):
    valgrind = [
        tool("valgrind"),
        "--leak-check=full",
        "--errors-for-leak-kinds=all",
        "--error-exitcode=9",
    ]
    # Valgrind has no AVX-512.
    out = kg.export.library(controller, tmp_path / "out", target=f"{platform.machine()}-linux-gnu")
    program, (states, controls) = (
        c_programs.build(HERE / "replay.c", tmp_path / "run", out),
        recorded(controller, model, 8),
    )
    rows, report = replayed([*valgrind, program], [*states, states[-1].replace(time=np.nan)])
    np.testing.assert_allclose(rows[:-1, 1:], controls, atol=1e-9)
    idle = subprocess.run([*valgrind, program, "only"], capture_output=True, check=True, text=True)
    usage = [re.search(r"total heap usage: .*", text)[0] for text in (report, idle.stderr)]
    assert usage[0] == usage[1]
    assert "All heap blocks were freed" in report


@pytest.mark.slow
@pytest.mark.parametrize("robot", ["cart", "quadruped"])
def test_the_aarch64_build_gives_the_same_controls(robot, controller, model, tmp_path):
    qemu, compiler, start = tool("qemu-aarch64"), tool("aarch64-linux-gnu-gcc"), (0.0, 0.1)
    if robot == "quadruped":
        model = mujoco.MjModel.from_xml_path(str(kg.builtin_models()[robot]))
        sys, start = kg.load(model), model.key("home").qpos
        controller = mpc.Controller(sys, 20, cost=costs.walking(sys))
    out = kg.export.library(controller, tmp_path / "out", target="aarch64-linux-gnu")
    program = c_programs.build(
        HERE / "replay.c", tmp_path / "run", out, compiler=compiler, flags=["-static"]
    )
    states, controls = recorded(controller, model, 20, start)
    rows = replayed([qemu, "-cpu", "cortex-a53", program], states)[0]
    assert not rows[:, 0].any()
    np.testing.assert_allclose(rows[:, 1:], controls, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_default_controller_in_float32_with_unix_time(tmp_path):
    model = mujoco.MjModel.from_xml_path(str(kg.builtin_models()["arm"]))
    with jax.enable_x64(False):
        controller = mpc.Controller(kg.load(model), 20, max_speed=1.0)
        instance = Instance(kg.export.library(controller, tmp_path / "out"))
        assert "computes in float32" in instance.header
        states = recorded(controller, model, 20, model.key("home").qpos)[0]
        values = {"effort.weight": 3.0, "goal.qpos": np.asarray(states[0].qpos) + 0.1}
        controller.tune(values)
        assert [instance.set(*item) for item in values.items()] == [0, 0]
        for k, state in enumerate(states):
            now, function = 1.8e9 + 0.01 * k, "feedback" if k % 2 else "replan"
            vector = instance.struct(time=now, qpos=state.qpos, qvel=state.qvel)
            health, ctrl = instance.call(function, vector, outputs=[model.nu])
            expected = (controller.feedback if k % 2 else controller)(state, time=now)
            # A feedback rounds its reference in another order, and the gains here reach 1e4.
            np.testing.assert_allclose(ctrl, expected, rtol=0, atol=2e-2 if k % 2 else 1e-6)
            assert health == controller.health


def test_what_cannot_be_exported_is_refused_by_name(controller, tmp_path):
    sys, out = controller.sys, tmp_path / "out"

    def spectrum(sys, state, ctrl, params):
        return jnp.abs(jnp.fft.fft(state.qpos + 2.0))

    for source, message in [
        (mpc.Controller(sys, solver=mpc.MPPI()), "solver MPPI"),
        (mpc.Controller(sys, time_budget=0.01), "time_budget"),
        (kg.filters.UKF(sys, ["qpos"], noise=0.1), "UKF"),
        (
            mpc.Controller(sys, 3, cost=costs.residual(spectrum) + costs.effort()),
            "'spectrum'.*complex",
        ),
    ]:
        with pytest.raises(kg.UnsupportedError, match=message):
            kg.export.library(source, out)
    for source, options, message in [
        (sys, {}, "not System"),
        (controller, {"name": "2f85"}, "C identifier"),
        (controller, {"name": "../go2"}, "C identifier"),
        (controller, {"name": "pthread"}, "taken"),
        (controller, {"target": "riscv64-linux-gnu"}, "aarch64-linux-gnu"),
    ]:
        with pytest.raises(kg.ArgumentError, match=message):
            kg.export.library(source, out, **options)
    assert not out.exists()
