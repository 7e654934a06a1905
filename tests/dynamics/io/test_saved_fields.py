"""Every field of a saved or rebuilt MjModel is that of the original, or the call names it."""

import copy
import itertools
import pickle
import re
import shutil
import subprocess
import sys as interpreter

import jax
import mujoco
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import FILES, SHARED, exact, stepped
from random_models import random_model
from urdf_text import ARM, binary_stl, joint, link, mesh, pendulum, save

import kinegrad as kg
from kinegrad.dynamics.io import saving
from kinegrad.dynamics.io.loading import read_model
from kinegrad.dynamics.system import REPLACEABLE

ADDRESSES = ("name", "nname", "path", "npath", "mesh_pathadr", "hfield_pathadr", "tex_pathadr")
BOOKKEEPING = (*ADDRESSES, "signature", "nbuffer", "narena")
LOOKS = ("light", "nlight", "mat_", "nmat", "tex", "ntex", "geom_matid", "site_matid", "vis.")


def attributes(holder, prefix=""):
    for name in dir(holder):
        if name[0] != "_" and not callable(value := getattr(holder, name)):
            if isinstance(value, np.ndarray | int | float | bytes):
                yield prefix + name, np.asarray(value)
            else:
                yield from attributes(value, f"{prefix}{name}.")


def unequal(found, expected, but=(), tolerance=1e-10):
    """Unlike the library's own check, this takes in all that compiling computes."""

    def same(a, b):
        if a.shape != b.shape or a.dtype.kind != "f":
            return np.array_equal(a, b)
        return np.allclose(a, b, *[1e-6 if a.dtype == np.float32 else tolerance] * 2)

    pairs = zip(attributes(found), attributes(expected), strict=True)
    skipped = (*BOOKKEEPING, *but)
    return [name for (name, a), (_, b) in pairs if not name.startswith(skipped) and not same(a, b)]


def words(values):
    return " ".join(map(str, np.ravel(values)))


def compiled(world, rest=""):
    text = f"<mujoco><worldbody>{world}</worldbody>{rest}</mujoco>"
    return mujoco.MjModel.from_xml_string(text)


@pytest.fixture(params=["to_spec", "save"])
def again(request, tmp_path):
    """From a system to the MjModel that comes out."""
    if request.param == "to_spec":
        return lambda sys: kg.to_spec(sys).compile()
    return lambda sys: mujoco.MjModel.from_xml_path(str(saving.save(sys, tmp_path / "out.xml")))


CLOUD = np.random.default_rng(0).normal(size=(40, 3)) * [0.1, 0.07, 0.04] + [0.02, 0, 0.05]
BRICK = list(itertools.product((-0.12, 0.12), (-0.06, 0.06), (-0.03, 0.03)))
EVERYTHING = f"""<mujoco model="all"><size nuser_body="1" nuser_geom="2" nuserdata="3"/>
<option cone="elliptic" magnetic="1 2 3" iterations="7"><flag energy="enable"/></option>
<asset><mesh name="rock" vertex="{words(CLOUD)}" maxhullvert="7" inertia="convex"/>
  <mesh name="mirrored" vertex="{words(CLOUD)}" scale="-1 2 1" inertia="shell"/>
  <mesh name="pad" vertex="{words(BRICK)}"/>
  <hfield name="hill" nrow="2" ncol="3" size="1 1 .2 .1" elevation="0 1 2 5 3 4"/></asset>
<worldbody><geom name="ground" type="hfield" hfield="hill" euler="3 0 0"/>
  <site name="hook" pos="0 1 2"/><geom name="drum" size=".1" pos="0 .5 1.5" contype="0"/>
  <camera name="lens" sensorsize=".02 .01" focal=".03 .03" resolution="40 20"/>
  <body name="a" pos="0 0 1" simple="false" user="4" sleep="never"><freejoint/>
    <geom name="egg" type="ellipsoid" size=".1 .05 .02" fluidshape="ellipsoid" user="1 2"
      fluidcoef=".1 .2 .3 .4 .5" gap=".001" margin=".002"/>
    <site name="skin" type="mesh" mesh="pad" euler="10 20 30"/></body>
  <body name="b" pos="1 0 1" euler="5 6 7"><joint name="j" range="-20 30" ref="5" group="2"/>
    <geom name="stone" type="mesh" mesh="rock" pos=".1 0 0" euler="30 0 10"/>
    <camera name="eye" mode="targetbody" target="a" pos="0 0 1" fovy="30"/>
    <body name="c" pos="0 .3 0"><joint name="k" type="slide" springref=".1" stiffness="3"/>
      <geom type="mesh" mesh="mirrored"/><site name="tip"/></body></body>
  <body name="hand" mocap="true" pos="0 0 2"/></worldbody>
<contact><pair geom1="egg" geom2="stone" friction=".3 .4"/><exclude body1="a" body2="c"/></contact>
<tendon><spatial name="cable" stiffness="2" width=".01"><site site="hook"/><site site="tip"/>
  </spatial></tendon>
<equality><weld body1="hand" body2="a" anchor=".1 0 0" torquescale=".4" active="false"/>
  <weld body1="b" relpose=".1 .2 .3 0 1 0 0" active="false"/>
  <connect body1="a" body2="c" anchor="0 .1 0"/><joint joint1="j" joint2="k"/></equality>
<actuator><position joint="j" kp="9" dampratio=".7" inheritrange="1" lengthrange="0 1" nsample="2"/>
  </actuator>
<sensor><jointpos joint="j" delay=".01" nsample="6" interp="linear" noise=".1"/>
  <jointvel joint="k" interval=".02 -.004" nsample="2"/><touch site="skin"/>
  <framepos objtype="camera" objname="eye"/><framequat objtype="geom" objname="stone"/></sensor>
<custom><numeric name="gains" data="1 2" size="3"/><text name="note" data="words"/>
  <tuple name="feet"><element objtype="body" objname="c" prm="2"/></tuple></custom>
<keyframe><key name="rest"/><key name="go" ctrl=".1" time="2"/></keyframe></mujoco>"""
# Their rounding to float32 reaches the polygons' order, and the bounding boxes that hold them.
MESH_ROUNDING = {"but": ("mesh_poly", "mesh_normal", "mesh_facenormal"), "tolerance": 1e-6}


@pytest.mark.parametrize("source", ["file", "MjSpec", "MjModel"])
def test_every_field_is_kept(source, again, tmp_path):
    spec = mujoco.MjSpec.from_string(EVERYTHING)
    m = spec.compile()
    given = {"file": save(tmp_path / "in.xml", EVERYTHING), "MjSpec": spec, "MjModel": m}[source]
    assert unequal(again(kg.load(given)), m, **MESH_ROUNDING) == []


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_after(4)
def test_every_field_of_a_random_model_is_kept(seed, again):
    m = random_model(seed, coupled="spatial")
    assert unequal(again(kg.load(m)), m) == []


def test_every_field_of_a_urdf_is_kept(again, tmp_path):
    save(tmp_path / "m.stl", binary_stl())
    follower = link("c") + joint("a", "c", extra='<mimic joint="ab" offset=".3"/>')
    for text in (ARM, pendulum(mesh("m.stl"), extra=follower)):
        path, options = save(tmp_path / "r.urdf", text), {"floating_base": True, "floor": True}
        sys, m = kg.load(path, **options), read_model(path, **options)
        path.unlink()
        assert unequal(again(sys), m, ("eq_objtype", *MESH_ROUNDING["but"]), 1e-6) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["franka_emika_panda", "agility_cassie", "boston_dynamics_spot"])
def test_a_real_robot_moves_as_it_did(name, again):
    if not (path := SHARED / name / "scene.xml").exists():
        pytest.skip("the real robots' files are absent")
    models = again(kg.load(path)), mujoco.MjModel.from_xml_path(str(path))
    found, expected = (stepped(m, mujoco.MjData(m), 100).qpos for m in models)
    assert_allclose(found, expected, atol=1e-6)  # meshes are float32


@pytest.mark.parametrize("heights", [[0.05] * 4 + [0.1] + [0.06] * 4, [0.3] * 9, np.arange(9) / 9])
def test_terrain_heights_that_were_set_in_memory_are_kept(heights, again):
    world = """<geom type="hfield" hfield="h" euler="8 0 0"/>
        <body pos=".2 .1 1.2"><freejoint/><geom size=".1"/></body>"""
    m = compiled(world, '<asset><hfield name="h" nrow="3" ncol="3" size="1 1 1 .1"/></asset>')
    m.hfield_data[:] = heights
    mujoco.mj_setConst(m, mujoco.MjData(m))
    found, expected = (stepped(exact(x), mujoco.MjData(x), 300) for x in (again(kg.load(m)), m))
    assert expected.qpos[2] > 0
    assert_allclose(found.qpos, expected.qpos, atol=1e-5)  # heights are float32


def test_a_cameras_clipping_plane_does_not_block_rebuilding(again):
    m = compiled('<camera fovy="30"/>', '<visual><map znear=".02"/></visual>')
    assert again(kg.load(m)).cam_fovy == 30


def test_a_weld_that_was_set_in_memory_is_kept(again):
    box = '<body name="a" pos="0 0 1"><freejoint/><geom size=".1"/></body>'
    m = compiled(box, '<equality><weld body1="a"/></equality>')
    m.eq_data[0, 3:10] = 0.1, 0, -0.8, 0.8, 0.6, 0, 0
    assert_allclose(again(kg.load(m)).eq_data[0, :11], m.eq_data[0, :11], atol=1e-15)


def test_a_truncated_hull_with_ties_is_kept(again):
    angles = np.arange(24) * np.pi / 12
    rim = [(np.cos(a) / 10, np.sin(a) / 10, z) for a in angles for z in (0.02, 0.1)]
    asset = (
        f'<asset><mesh name="m" vertex="{words(rim)}" refquat="9 1 2 3" maxhullvert="9"/></asset>'
    )
    m = compiled('<body><freejoint/><geom type="mesh" mesh="m"/></body>', asset)

    def reach(m):
        d, corners = mujoco.MjData(m), m.mesh_graph[2 + m.mesh_graph[0] :][: m.mesh_graph[0]]
        mujoco.mj_kinematics(m, d)
        points = m.mesh_vert[corners] @ d.geom_xmat[0].reshape(3, 3).T + d.geom_xpos[0]
        return (points @ np.random.default_rng(0).normal(size=(3, 200))).max(0)

    assert_allclose(reach(again(kg.load(m))), reach(m), atol=1e-6)


PLAIN = """<mujoco><worldbody><light/><geom name="floor" type="plane" size="0 0 1"/>
  <site name="hook" pos="0 1 2"/><body name="hand" mocap="true" pos="0 0 2"/>
  <body name="a" pos="0 0 1"><joint name="j" range="-20 30" stiffness="1" springref="3"/>
    <geom name="egg" type="ellipsoid" size=".1 .05 .02" fluidshape="ellipsoid"/>
    <site name="s" pos=".1 0 0"/></body>
  <body name="b" pos="1 0 1"><joint name="k" type="slide" ref=".1" axis="1 2 3"/>
    <geom type="capsule" fromto="0 0 0 .1 .2 0" size=".03"/></body></worldbody>
<contact><pair geom1="egg" geom2="floor"/></contact>
<tendon><spatial stiffness="2" range="0 3"><site site="hook"/><site site="s"/></spatial>
  <fixed name="t"><joint joint="k" coef="2"/></fixed></tendon>
<equality><weld body1="hand" body2="a"/><connect body1="a" body2="b" anchor="0 .1 0"/>
  <joint joint1="j" joint2="k"/></equality>
<actuator><position joint="j" kp="9" dampratio=".7" inheritrange="1" delay=".01" nsample="5"/>
  <general cranksite="s" slidersite="hook" cranklength="3"/>
</actuator><sensor><jointpos joint="j" delay=".01" nsample="5"/></sensor>
<keyframe><key name="rest"/></keyframe></mujoco>"""


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLACEABLE)
def test_a_replaced_field_is_kept_as_mj_setconst_has_it(name, tmp_path):
    text = re.sub(r'<body (?=name="[ab]")', '<body simple="false" ', PLAIN)
    m = mujoco.MjModel.from_xml_string(text)
    holder = m.opt if hasattr(m.opt, name) else m
    old = np.array(getattr(holder, name))
    value = old * 0.9 if old.any() else old + 0.01 * (1 + np.arange(old.size).reshape(old.shape))
    if name.endswith(("quat", "axis")):
        value = old + 0.1
        value /= np.linalg.norm(value, axis=1, keepdims=True)
    if name.startswith("body"):
        value[0] = old[0]
    if name.endswith("solimp") or "solimp_" in name:
        value[:, 4] = 3
    if name.startswith(("actuator_armature", "actuator_damping")):  # a slider-crank has neither
        value[1] = 0
    if name == "geom_fluid":  # in MJCF the first column is a switch
        value[:, 0] = old[:, 0]
    if name == "eq_data":
        value[:, 6:10], value[1:, 10], value[:, 11] = old[:, 6:10], old[1:, 10], old[:, 11]
    setattr(holder, name, value[()])
    mujoco.mj_setConst(m, mujoco.MjData(m))
    sys = kg.load(save(tmp_path / "in.xml", text)).replace(**{name: value})
    saved = mujoco.MjModel.from_xml_path(str(saving.save(sys, tmp_path / "out.xml")))
    boxes = ("bvh_", "stat.")  # mj_setConst refits the tree of boxes, and compiling builds another
    if name == "tendon_armature":  # compiling also unmarks the world, which holds a tendon's site
        m.body_simple[0] = 0
    rebuilt = name == "wrap_prm"  # which an MjSpec does not let anyone edit
    assert unequal(saved, m, boxes + LOOKS * rebuilt) == []
    assert unequal(kg.to_spec(sys).compile(), m, boxes + LOOKS) == []


def test_a_body_stops_being_simple_when_its_centre_moves(again, tmp_path):
    sys = kg.load(save(tmp_path / "in.xml", PLAIN))
    moved = sys.replace(body_ipos=sys.body_ipos.at[2, 1].set(0.1))
    assert (sys.body_simple[2], again(moved).body_simple[2]) == (1, 0)
    for kept in (moved, moved.replace(body_ipos=sys.body_ipos)):
        assert_allclose(again(kept).body_invweight0, kept.body_invweight0, atol=1e-12)


def test_a_body_stops_being_simple_when_its_tendon_gains_armature(again):
    wheel = '<body><joint name="j" range="-9 9"/><geom size=".1"/></body>'
    m = compiled(wheel, '<tendon><fixed><joint joint="j" coef="2"/></fixed></tendon>')
    sys = kg.load(m).replace(tendon_armature=[0.3])
    saved = again(sys)
    assert (m.body_simple[1], saved.body_simple[1], saved.tendon_armature[0]) == (1, 0, 0.3)
    assert_allclose(saved.dof_invweight0, sys.dof_invweight0)


def test_float32_parameters_are_saved(again, tmp_path):
    with jax.enable_x64(False):
        sys = kg.load(save(tmp_path / "in.xml", PLAIN))
        sys = sys.replace(body_pos=sys.body_pos * 1.1, body_mass=sys.body_mass / 3)
        m = again(sys)
    for name in ("body_pos", "body_mass", "dof_invweight0"):
        assert_allclose(getattr(m, name), getattr(sys, name), 1e-5, 1e-6)
    assert_allclose(m.eq_data[:, :11], sys.eq_data[:, :11], 1e-5, 1e-6)


def test_a_free_body_starts_at_its_qpos0(again):
    sys = kg.load("quadrotor").replace(qpos0=[1, 2, 3, 0, 0.6, 0.8, 0])
    assert_array_equal(again(sys).qpos0, sys.qpos0)


EDITS = {
    "eq_data": lambda m: m.eq_data.__setitem__((1, 3), 0.5),
    "wrap_prm": lambda m: m.wrap_prm.__setitem__(0, 2.0),
    "dof_invweight0.*sys.replace": lambda m: m.body_mass.__imul__(2),
}


@pytest.mark.parametrize("message", EDITS)
def test_what_cannot_be_kept_is_refused_by_name(message, again):
    EDITS[message](m := mujoco.MjModel.from_xml_string(PLAIN))
    with pytest.raises(kg.ModelError, match=message):
        again(kg.load(m))


@pytest.mark.parametrize("setting", ["all", "world", "none"])
def test_explicit_pairs_follow_the_collisions_setting(setting, again):
    world = """<geom name="f" type="plane" size="0 0 1"/><body><freejoint/><geom name="a" size="1"/>
        <body><joint/><geom name="b" size="1"/></body></body>"""
    pairs = '<pair geom1="a" geom2="b" margin=".1"/><pair geom1="b" geom2="f" margin=".2"/>'
    m = again(kg.load(compiled(world, f"<contact>{pairs}</contact>"), collisions=setting))
    mujoco.mj_forward(m, d := mujoco.MjData(m))
    margins = {"all": [0, 0.1, 0.2], "world": [0, 0.2], "none": []}[setting]
    assert sorted(d.contact.includemargin) == margins


def scene(folder):
    """A model with an include, an attached model, and meshes and textures in files."""
    import matplotlib.image

    save(folder / "parts/meshes/m.stl", binary_stl())
    save(folder / "m.stl", binary_stl()[:84] + binary_stl(np.diag([0, 2, 1, 1])[:, 1:])[84:])
    matplotlib.image.imsave(folder / "t.png", np.arange(4).reshape(2, 2))
    shape = '<body name="b"><freejoint/><geom type="mesh" mesh="m"/></body>'
    assets = '<compiler meshdir="meshes"/><asset><mesh file="m.stl"/></asset>'
    save(folder / "parts/part.xml", f"<mujoco>{assets}<worldbody>{shape}</worldbody></mujoco>")
    save(folder / "body.xml", f"<mujoco><worldbody><light/>{shape}</worldbody></mujoco>")
    text = """<mujoco><include file="body.xml"/><asset><model name="part" file="parts/part.xml"/>
        <mesh file="m.stl"/><texture type="2d" file="t.png"/><texture name="sky" fileup="t.png"/>
        <hfield file="t.png" size="1 1 1 1"/></asset>
        <worldbody><attach model="part" body="b" prefix="p"/></worldbody></mujoco>"""
    return save(folder / "scene.xml", text)


@pytest.mark.parametrize("as_spec", [False, True])
@pytest.mark.parametrize("fate", ["deleted", "changed"])
def test_saving_needs_no_file_of_the_source(fate, as_spec, tmp_path):
    path = scene(tmp_path / "source")
    m = mujoco.MjModel.from_xml_path(str(path))
    sys = kg.load(mujoco.MjSpec.from_file(str(path)) if as_spec else path)
    if fate == "deleted":
        shutil.rmtree(path.parent)
    else:
        save(path.with_name("m.stl"), binary_stl())
        save(path, path.read_text().replace("<asset>", '<option cone="elliptic"/><asset>'))
    (tmp_path / "first").mkdir()
    saving.save(sys, tmp_path / "first/out.xml")
    moved = (tmp_path / "first").rename(tmp_path / "second")
    assert unequal(mujoco.MjModel.from_xml_path(str(moved / "out.xml")), m) == []


@pytest.mark.parametrize("name", ["robot.mjcf", "ROBOT.XML", "body"])
def test_the_source_may_have_any_suffix(name, tmp_path, monkeypatch):
    m = mujoco.MjModel.from_xml_path(str(path := scene(tmp_path / "source")))
    monkeypatch.chdir(tmp_path)
    sys = kg.load(path.rename(path.with_name(name)).relative_to(tmp_path))
    saved = saving.save(sys, tmp_path / "out.xml")
    assert unequal(mujoco.MjModel.from_xml_path(str(saved)), m) == []


def test_saving_over_a_saved_model_adds_no_assets(tmp_path):
    path = saving.save(kg.load(scene(tmp_path / "source")), tmp_path / "out.xml")
    before = sorted((tmp_path / "out_assets").iterdir())
    saving.save(kg.load(path), path)
    assert sorted((tmp_path / "out_assets").iterdir()) == before
    assert len(before) == 3


def test_a_spec_with_assets_in_memory_may_be_edited_after_loading(tmp_path):
    text = """<mujoco><compiler meshdir="gone"/><asset><mesh file="m.stl"/></asset>
        <worldbody><light/><body><joint/><geom type="mesh" mesh="m"/></body></worldbody></mujoco>"""
    spec = mujoco.MjSpec.from_string(text, assets={"m.stl": binary_stl()})
    sys, m = kg.load(spec), spec.compile()
    spec.meshes[0].scale, spec.option.iterations = [2, 2, 2], 3
    spec.assets["m.stl"] = b""
    saved = saving.save(sys, tmp_path / "out.xml")
    assert unequal(mujoco.MjModel.from_xml_path(str(saved)), m) == []


def test_a_spec_that_mjcf_cannot_say_is_rebuilt(again):
    spec = mujoco.MjSpec.from_string(PLAIN)
    kind = mujoco.mjtTexture.mjTEXTURE_2D
    spec.add_texture(name="t", type=kind, width=1, height=1, nchannel=3).data = b"abc"
    assert unequal(again(kg.load(spec)), spec.compile(), LOOKS) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_system_saves_the_same_file(duplicate, tmp_path):
    spec, urdf = mujoco.MjSpec.from_file(str(FILES["hopper"])), save(tmp_path / "r.urdf", ARM)
    for source in (spec, spec.compile(), FILES["hopper"], urdf):
        sys = kg.load(source)
        texts = {saving.save(x, tmp_path / "out.xml").read_text() for x in (sys, duplicate(sys))}
        assert len(texts) == 1


@pytest.mark.slow
def test_a_pickled_system_saves_in_another_process(tmp_path):
    path = scene(tmp_path / "source")
    m = mujoco.MjModel.from_xml_path(str(path))
    save(tmp_path / "sys.pickle", pickle.dumps(kg.load(mujoco.MjSpec.from_file(str(path)))))
    shutil.rmtree(path.parent)
    script = f"""import pathlib, pickle; from kinegrad.dynamics.io import saving
folder = pathlib.Path({str(tmp_path)!r})
saving.save(pickle.loads((folder / "sys.pickle").read_bytes()), folder / "out.xml")"""
    subprocess.run([interpreter.executable, "-c", script], check=True)
    assert unequal(mujoco.MjModel.from_xml_path(str(tmp_path / "out.xml")), m) == []
