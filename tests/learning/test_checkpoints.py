"""A checkpoint resumes for the model that it came from, in every version, and for no other."""

from pathlib import Path

import mujoco
import numpy as np
import pytest
from toy_tasks import TETHERED, tethered

import kinegrad as kg
from kinegrad import apg, envs
from kinegrad.learning import checkpoints
from kinegrad.learning.identity import first_difference, identity
from kinegrad.learning.shac.update import Trainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Every option is given, so that the stored checkpoints do not depend on the defaults.
METHOD = apg.BPTT(
    **{"num_envs": 2, "horizon": 4, "discount": 0.99, "learning_rate": 0.01, "hidden": (4,)},
    **{"normalize": True, "noise": 0.4, "short_episodes": 0, "entropy": 0, "softening": False},
    **{"adjoint_clip": 3, "gradient_clip": 1, "cooldown": 1, "optimizer": "adam"},
)
# Of the run that wrote the file of version 1 after its second update, and then went on.
REWARDS = [-0.0101413004270, -0.0101017950071, -0.0100855740060, -0.0101697465803]


def stored(version, folder):
    data = (FIXTURES / f"tethered_v{version}.checkpoint").read_bytes()
    (folder / "checkpoint.npz").write_bytes(data)
    return data


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_each_version_goes_on_as_its_own_run_did(version, tmp_path):
    stored(version, tmp_path)
    seen = []
    run = apg.train(tethered(), 32, method=METHOD, checkpoint_dir=tmp_path, callback=seen.append)
    assert len(seen) == 2
    np.testing.assert_allclose([row["reward"] for row in run.history], REWARDS, rtol=1e-6)


@pytest.mark.slow
def test_an_earlier_version_keeps_the_settings_that_were_defaults_then(tmp_path):
    stored(1, tmp_path)
    options = {"method": apg.BPTT(horizon=4), "checkpoint_dir": tmp_path}
    apg.train(tethered(), 32, callback=lambda metrics: True, **options)  # writes today's version
    run = apg.train(tethered(), 32, **options)
    np.testing.assert_allclose([row["reward"] for row in run.history], REWARDS, rtol=1e-6)


def test_earlier_versions_open_and_another_model_is_refused_and_leaves_the_file(tmp_path):
    env, options = tethered(), {"method": METHOD, "checkpoint_dir": tmp_path}
    for version in (1, 2):
        before = stored(version, tmp_path)
        assert apg.train(env, 8, **options).steps == 16
    text = TETHERED.replace('".01"/>', '".01"><flag gravity="disable"/></option>')
    with pytest.raises(kg.FileError, match="the model's disableflags = 0, not 128"):
        apg.train(env.replace(sys=kg.load(mujoco.MjSpec.from_string(text))), 32, **options)
    assert (tmp_path / "checkpoint.npz").read_bytes() == before


SCENE = """<mujoco><option/><asset><hfield name="h" nrow="2" ncol="2" size="1 1 1 1"
    elevation="0 1 1 1"/><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1 1 1 1 .9 .9 -.4"/></asset>
    <worldbody><geom type="hfield" hfield="h"/><body name="a" pos="0 0 3">
    <joint name="j" range="-9 9"/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>
    <geom type="mesh" mesh="m"/><geom size=".1"/></body></worldbody>
    <equality><joint joint1="j"/></equality>
    <actuator><motor joint="j" ctrlrange="-1 1"/></actuator></mujoco>"""


def described(old="", new="", collisions="all", task=None, **options):
    assert old in SCENE
    sys = kg.load(mujoco.MjSpec.from_string(SCENE.replace(old, new)), collisions=collisions)
    env = envs.Env(sys.replace(**options) if options else sys, reward=lambda *_: 0, **task or {})
    return identity(Trainer(env, METHOD.settings(env), None), 0)


@pytest.fixture(scope="module")
def original():
    return described()


OTHERS = {
    "integrator": {"old": "<option/>", "new": '<option integrator="RK4"/>'},
    "hfield_data": {"old": '"0 1 1 1"', "new": '"1 1 1 0"'},
    "hulls": {"old": '<mesh name="m"', "new": '<mesh name="m" maxhullvert="4"'},
    "contact_pairs": {"old": '<geom size=".1"', "new": '<geom size=".1" condim="6"'},
    "elliptic": {"old": "<option/>", "new": '<option cone="elliptic"/>'},
    "disableactuator": {"old": "<option/>", "new": '<option actuatorgroupdisable="0"/>'},
    "jnt_limited": {"old": 'range="-9 9"', "new": 'range="-9 9" limited="false"'},
    "jnt_type": {"old": '<joint name="j"', "new": '<joint name="j" type="slide"'},
    "eq_active0": {"old": 'joint1="j"', "new": 'joint1="j" active="false"'},
    "timestep": {"timestep": 0.001, "task": {"substeps": 2}},
    "softening": {"softening": kg.Softening()},
    "max_contacts": {"max_contacts": 2},
    "randomize": {"task": {"randomize": {"gravity": (1, 2)}}},
    "action_bounds": {"task": {"action_bounds": (0, 1)}},
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.slow_after(4)
def test_whatever_changes_the_physics_counts(name, original):
    other = described(**OTHERS[name])
    assert first_difference(original, other) and first_difference(other, original)
    key = f"the model's {name}" if f"the model's {name}" in other else name
    assert other[key] != original[key]


@pytest.mark.slow
def test_collisions_count_but_names_colours_and_more_room_for_contacts_do_not(original):
    assert first_difference(original, described(collisions="none"))
    assert not first_difference(original, described('name="a"', 'name="b"'))
    assert not first_difference(original, described("<geom size", '<geom rgba="1 0 0 1" size'))
    assert not first_difference(original, described(max_contacts=999))
    assert first_difference(
        described(max_contacts=2), described(max_contacts=3)
    )  # it may have dropped some


def test_a_run_from_before_sensors_had_delay_lines_opens_with_the_same_observation(tmp_path):
    sensor = '<sensor><jointpos joint="z" delay=".02" nsample="3"/></sensor></mujoco>'
    sys = kg.load(mujoco.MjSpec.from_string(TETHERED.replace("</mujoco>", sensor)))
    env = tethered().replace(sys=sys)
    assert (sys.na, env.observation_size) == (3, 4)
    stored(1, tmp_path)
    assert apg.train(env, 8, method=METHOD, checkpoint_dir=tmp_path).steps == 16
    stored(2, tmp_path)
    assert checkpoints.load(tmp_path, sys.structure).run["the model's na"] == 3
