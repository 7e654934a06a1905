"""Loading, refusing, and `replace`."""

import copy

import jax
import mujoco
import numpy as np
import pytest
from oracle import assert_state_equals, converged, stepped
from random_models import random_data, random_model

import kinegrad as kg
from kinegrad.dynamics.collision.pairs import enabled_pairs

ARM = """<worldbody><body name="upper"><joint name="a" {joint}/><geom size=".1" contype="0"/>
    <site name="s"/><body><joint name="b" axis="1 0 0"/><geom size=".1" pos="0 1 0" contype="0"/>
    </body></body></worldbody>"""


def spec(extra="", joint=""):
    return mujoco.MjSpec.from_string(f"<mujoco>{ARM.format(joint=joint)}{extra}</mujoco>")


def test_every_kind_of_source_gives_the_same_system(tmp_path):
    path = kg.builtin_models()["cartpole"]
    saved = tmp_path / "my röbot.xml"
    saved.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    expected, m = kg.load("cartpole"), mujoco.MjModel.from_xml_path(str(path))
    for source in (path, str(saved), m, mujoco.MjSpec.from_file(str(path))):
        jax.tree.map(np.testing.assert_array_equal, kg.load(source), expected)
    loaded = kg.load(m)
    m.body_mass[:], m.jnt_type[:] = 0, 0
    assert (loaded.body_mass[1], loaded.jnt_type[1]) == (1, 3), "the system shares m's memory"


# A chain of two geoms.
TENDON = """<default><geom contype="0" conaffinity="0"/></default><worldbody>
    <site name="v" pos="-1 0 0"/><site name="w" pos="1 0 0"/><site name="up" pos=".2 1 0"/>
    <geom name="g" type="cylinder" size=".1 1"/><geom name="h" type="cylinder" size=".1 1"
    pos=".4 0 0"/></worldbody><tendon><spatial name="t" {}><site site="v"/>
    <geom geom="g" sidesite="up"/><geom geom="h" sidesite="up"/><site site="w"/>
    </spatial></tendon>"""
PRIMAL = '<option noslip_iterations="3"><flag primalnoslip="enable"/></option>'
REFUSED = {
    'integrator="discrete"': spec('<option integrator="discrete"/>'),
    "flag sleep": spec('<option><flag sleep="enable"/></option>'),
    "flag primalnoslip": spec(PRIMAL, 'frictionloss="1"'),
    "tendon 't' has a spool": spec(TENDON.format('stiffness="1"')),
    "joint 'a' has a springyield": spec(joint='stiffness="1" springyield="1"'),
    "tendon 't' has .* a chain of geoms": spec(
        TENDON.format("") + '<actuator><motor tendon="t"/></actuator>'
    ),
    "the sdf geom 'nut' is not supported.*collisions=\"none\"": spec(
        '<asset><mesh name="m" builtin="sphere" params="1"/></asset>'
        '<worldbody><geom name="nut" type="sdf" mesh="m"/></worldbody>'
    ),
    "tendon 'rope' has .* a capstan": spec(
        '<worldbody><site name="v" pos="1 0 1"/><site name="w" pos="1 1 1"/></worldbody>'
        '<tendon><spatial name="rope" stiffness="1"><site site="s"/><site site="v" capstan=".3"/>'
        '<site site="w"/></spatial></tendon>'
    ),
    "actuator 'p' has dyntype=\"pid\"|actuator 'p' has gaintype=\"pid\"": spec(
        '<actuator><pid name="p" joint="a" kp="1" ki="1"/></actuator>'
    ),
    "actuator 'd' has .*dcmotor": spec(
        '<actuator><dcmotor name="d" joint="a" motorconst="1" resistance="1"/></actuator>'
    ),
    "flex 'cloth' is not supported": spec(
        '<worldbody><flexcomp name="cloth" type="grid" count="2 2 1" dim="2" spacing="1 1 1">'
        '<edge damping="1"/></flexcomp></worldbody>'
    ),
    "Contact with the flag primalnoslip": spec(
        PRIMAL + '<worldbody><geom type="plane" size="1 1 1"/></worldbody>'
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_unsupported_feature_is_refused_by_name(message):
    with pytest.raises(kg.UnsupportedError, match=message) as caught:
        kg.load(REFUSED[message])
    assert len(str(caught.value)) < 200


def test_what_cannot_change_the_motion_loads():
    harmless = """<option solver="PGS" iterations="1" noslip_iterations="3" wind="1 0 0">
        <flag energy="enable" override="enable" island="disable" sensor="disable"/></option>
        <equality><joint joint1="a" joint2="b" active="false"/></equality>
        <sensor><accelerometer site="s"/><tendonpos tendon="t"/></sensor>"""
    m = spec(harmless + TENDON.format("")).compile()
    sys, d = kg.load(m), random_data(m, 0)
    assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(m, d))


@pytest.mark.parametrize("seed", range(30))
def test_enabled_pairs_are_those_that_touch_when_all_geoms_overlap(seed):
    rng, s = np.random.default_rng(seed), mujoco.MjSpec()
    bodies = [s.worldbody]
    for k in range(6):
        parent = bodies[rng.integers(len(bodies))]
        mocap = parent is bodies[0] and rng.random() < 0.3
        bodies.append(parent.add_body(name=f"b{k}", mocap=mocap))
        if not mocap and rng.random() < 0.6:
            bodies[-1].add_joint()
    for k, body in enumerate(bodies):
        masks = {"contype": rng.integers(4), "conaffinity": rng.integers(4)}
        body.add_geom(name=f"g{k}", size=[1, 0, 0], pos=0.1 * rng.random(3), **masks)
    s.add_exclude(bodyname1="b4", bodyname2="b1")
    s.add_pair(geomname1="g5", geomname2="g3")
    s.option.disableflags = int(mujoco.mjtDisableBit.mjDSBL_FILTERPARENT) * (seed % 3 == 0)
    d = mujoco.MjData(m := s.compile())
    mujoco.mj_fwdPosition(m, d)
    moving = [
        (m.body_dofnum[m.body_weldid[m.geom_bodyid[pair]]] > 0).any() for pair in d.contact.geom
    ]
    touching = {tuple(sorted(pair)) for pair in d.contact.geom[np.array(moving, bool)]}
    assert set(map(tuple, enabled_pairs(m, "all"))) == touching


def test_collisions_world_leaves_out_pairs_within_a_robot():
    itself = '<contact><pair geom1="p" geom2="q"/></contact>'
    folded = spec(itself)
    for geom, name in zip(folded.geoms, "pq", strict=True):
        geom.name, geom.type, geom.size = name, mujoco.mjtGeom.mjGEOM_BOX, [0.1] * 3
    counts = [len(kg.load(folded, collisions=c).structure.contact_pairs) for c in ("world", "all")]
    assert counts == [0, 1]


BAD_FILES = {
    "not valid MJCF.*XML": "<mujoco><worldbody>",
    "not valid MJCF.*colour": '<mujoco><worldbody><geom colour="red"/></worldbody></mujoco>',
    "not valid MJCF.*gone.xml": '<mujoco><include file="gone.xml"/></mujoco>',
    "not valid MJCF": "",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_malformed_file_is_named(message, tmp_path):
    (path := tmp_path / "robot.xml").write_text(BAD_FILES[message])
    with pytest.raises(kg.ModelError, match=f"robot.xml.*{message}"):
        kg.load(path)


SYS = kg.load("cartpole")
BAD_CALLS = {
    "Cannot read 'cartpol': No such file.*one of: acrobot": lambda: kg.load("cartpol"),
    "Cannot read '.': Is a directory": lambda: kg.load("."),
    "Cannot load int": lambda: kg.load(3),
    "XML, not a path": lambda: kg.load("<mujoco/>"),
    "Choose from: all, world, none": lambda: kg.load("arm", collisions="off"),
    "No keyframe called 'home'. Choose from: goal": lambda: SYS.state("home"),
    "No state field called 'q'": lambda: SYS.state(q=[0, 0]),
    r"qpos has shape \(3,\), but this model needs \(2,\)": lambda: SYS.state(qpos=[0, 0, 0]),
    "qvel must be an array of real numbers": lambda: SYS.state().replace(qvel="fast"),
    r"ctrl has shape \(5, 1\).*use jax.vmap": lambda: kg.step(SYS, SYS.state(), np.ones((5, 1))),
    r"ctrls has shape \(30, 3\).*\(steps, 1\)": lambda: kg.rollout(
        SYS, SYS.state(), np.ones((30, 3))
    ),
    "state must be a State, not ndarray": lambda: kg.step(SYS, np.zeros(4), [0]),
    "sys must be a System, not State": lambda: kg.step(SYS.state(), SYS, [0]),
    "data must be a mujoco.MjData": lambda: kg.State.from_mujoco(SYS, None),
    "No site called 'tipp'. Choose from: tip": lambda: kg.site_position(SYS, SYS.state(), "tipp"),
    "No replaceable field called 'mass'.*body_mass": lambda: SYS.replace(mass=1),
    "jnt_type is fixed at load": lambda: SYS.replace(jnt_type=[3, 3]),
    "dof_invweight0 follows from": lambda: SYS.replace(dof_invweight0=[1, 1]),
    r"body_mass has shape \(2,\)": lambda: SYS.replace(body_mass=[1, 1]),
    "body_mass has a negative entry": lambda: SYS.replace(body_mass=[0, 1, -1]),
    "jnt_range has a row that is no range": lambda: SYS.replace(jnt_range=[[1, 0], [0, 1]]),
    "jnt_axis has a row of zeros": lambda: SYS.replace(jnt_axis=np.zeros((2, 3))),
    "needs the flag primalnoslip turned off": lambda: kg.load(spec(PRIMAL)).replace(
        dof_frictionloss=[1, 1]
    ),
    "gravity has a NaN": lambda: SYS.replace(gravity=[0, 0, np.nan]),
    "timestep must be a positive": lambda: SYS.replace(timestep=0),
    "timestep is static": lambda: jax.grad(lambda h: SYS.replace(timestep=h).gravity[0])(0.01),
    "Choose from: euler, implicit, implicitfast, rk4": lambda: SYS.replace(integrator="verlet"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError, match=message) as caught:
        BAD_CALLS[message]()
    assert isinstance(caught.value, kg.KinegradError)


def test_replace_equals_editing_the_model():
    m, rng = converged(random_model(10, coupled=True)), np.random.default_rng(0)
    edited, changes = copy.copy(m), {}
    for name in ("body_mass", "body_pos", "dof_armature", "dof_frictionloss", "jnt_stiffness"):
        getattr(edited, name)[1:] += rng.uniform(0, 0.3, getattr(m, name)[1:].shape)
        changes[name] = getattr(edited, name)
    edited.opt.timestep, edited.opt.integrator = 0.01, mujoco.mjtIntegrator.mjINT_RK4
    mujoco.mj_setConst(edited, mujoco.MjData(edited))
    sys, d = kg.load(m).replace(timestep=0.01, integrator="RK4", **changes), random_data(m, 0)
    assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(edited, d))


def test_replace_can_end_the_simplicity_of_a_body():
    xml = """<mujoco><worldbody><body><joint type="slide" axis="{}" range="-.1 .1" armature="2"/>
        <joint type="slide" range="-.1 .1"/><geom size=".1"/></body></worldbody></mujoco>"""
    aligned, m = (mujoco.MjModel.from_xml_string(xml.format(axis)) for axis in ("1 0 0", "3 0 4"))
    sys, d = kg.load(aligned).replace(jnt_axis=m.jnt_axis), random_data(converged(m), 0, spread=5)
    assert_state_equals(kg.step(sys, kg.State.from_mujoco(sys, d)), stepped(m, d))


def test_a_double_precision_system_runs_in_single_precision():
    state = SYS.state(qpos=[0.5, 0])
    with jax.enable_x64(False):
        np.testing.assert_allclose(kg.site_position(SYS, state, "tip"), [0.5, 0, 0.4], atol=1e-6)


def test_only_switching_on_a_zero_changes_the_structure_and_only_once():
    same = SYS.replace(
        body_mass=2 * SYS.body_mass, body_pos=2 * SYS.body_pos, body_quat=SYS.body_quat
    )
    rough = SYS.replace(dof_frictionloss=[1, 0])
    assert jax.tree.structure(same) == jax.tree.structure(SYS) != jax.tree.structure(rough)
    assert jax.tree.structure(rough.replace(dof_frictionloss=[0, 2])) == jax.tree.structure(rough)


def test_an_edit_behind_the_back_of_replace_is_never_silently_ignored():
    nudged = jax.tree.map(lambda x: x + 0.1 if x is SYS.jnt_stiffness else x, SYS)
    start = SYS.state(qpos=[1, 1])
    assert kg.step(nudged, start).flags == kg.Flag.DIVERGED
    expected = kg.step(SYS.replace(jnt_stiffness=[0.1, 0.1]), start)
    np.testing.assert_array_equal(kg.step(nudged.replace(), start).qvel, expected.qvel)


def test_a_keyframe_sets_every_field_that_mujoco_resets():
    xml = mujoco.MjSpec.from_string("""<mujoco><worldbody><body mocap="true" pos="1 2 3"/>
        <body><joint name="j"/><geom size="1"/></body></worldbody>
        <actuator><intvelocity joint="j"/></actuator><keyframe>
        <key name="k" time="2" qpos="3" qvel="4" act="5" ctrl="6" mpos="7 8 9" mquat="0 1 0 0"/>
        </keyframe></mujoco>""")
    sys, d = kg.load(xml), mujoco.MjData(m := xml.compile())
    jax.tree.map(np.testing.assert_array_equal, sys.state(), kg.State.from_mujoco(sys, d))
    mujoco.mj_resetDataKeyframe(m, d, 0)
    jax.tree.map(np.testing.assert_array_equal, sys.state("k"), kg.State.from_mujoco(sys, d))


def test_a_later_edit_of_the_loaded_model_does_not_reach_the_system():
    sys = kg.load(m := spec().compile())
    m.opt.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    assert kg.to_spec(sys).option.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL


@pytest.mark.parametrize("name", ["scene.xml", "part.xml"])
def test_mjcf_in_utf16_is_refused_by_name(name, tmp_path):
    texts = {"scene.xml": '<mujoco><include file="part.xml"/></mujoco>', "part.xml": "<mujoco/>"}
    for file, text in texts.items():
        (tmp_path / file).write_text(text, "utf-16" if file == name else "utf-8")
    with pytest.raises(kg.ModelError, match=f"{name} is in UTF-16.*Save it as UTF-8"):
        kg.load(tmp_path / "scene.xml")
