"""Every value of MuJoCo's options and types is simulated or refused, also one added later."""

import copy

import mujoco
import pytest

import kinegrad as kg
from kinegrad.dynamics.io import unsupported

MODEL = mujoco.MjModel.from_xml_string("""<mujoco><worldbody>
    <geom type="plane" size="1 1 1"/><site name="w" pos="0 0 1"/>
    <body><joint name="j" type="slide"/><geom size=".1"/><site name="s"/></body></worldbody>
    <tendon><spatial stiffness="1"><site site="w"/><site site="s"/></spatial></tendon>
    <equality><joint joint1="j"/></equality><actuator><motor joint="j"/></actuator></mujoco>""")

# By field: the enum, and the values that other tests compare with MuJoCo or that change nothing.
SUPPORTED = {
    "opt.integrator": ("Integrator", "EULER RK4 IMPLICIT IMPLICITFAST"),
    "opt.cone": ("Cone", "PYRAMIDAL ELLIPTIC"),
    "opt.solver": ("Solver", "PGS CG NEWTON"),
    "opt.jacobian": ("Jacobian", "DENSE SPARSE AUTO"),
    "opt.fricmix": ("FricMix", "MAX GEOMETRIC MIN"),
    "opt.solmix": ("SolMix", "AVERAGE SERIES"),
    "opt.disableflags": (
        "DisableBit",
        "CONSTRAINT EQUALITY FRICTIONLOSS LIMIT CONTACT SPRING DAMPER GRAVITY CLAMPCTRL WARMSTART "
        "FILTERPARENT ACTUATION REFSAFE SENSOR MIDPHASE EULERDAMP AUTORESET NATIVECCD ISLAND "
        "MULTICCD",
    ),
    "opt.enableflags": ("EnableBit", "ENERGY FWDINV INVDISCRETE PRIMALNOSLIP"),
    "geom_type": ("Geom", "PLANE HFIELD SPHERE CAPSULE ELLIPSOID CYLINDER BOX MESH"),
    "jnt_type": ("Joint", "FREE BALL SLIDE HINGE"),
    "eq_type": ("Eq", "CONNECT WELD JOINT TENDON"),
    "tendon_type": ("Tendon", "FIXED SPATIAL"),
    "wrap_type": ("Wrap", "JOINT PULLEY SITE SPHERE CYLINDER"),
    "actuator_trntype": ("Trn", "JOINT JOINTINPARENT SLIDERCRANK TENDON SITE BODY"),
    "actuator_dyntype": ("Dyn", "NONE INTEGRATOR FILTER FILTEREXACT MUSCLE"),
    "actuator_gaintype": ("Gain", "FIXED AFFINE MUSCLE"),
    "actuator_biastype": ("Bias", "NONE AFFINE MUSCLE"),
}


def having(field, value):
    m = copy.copy(MODEL)
    if field.startswith("opt."):
        setattr(m.opt, field[4:], value)
    else:
        getattr(m, field)[-1] = value
    return m


@pytest.mark.parametrize("field", SUPPORTED)
def test_each_value_of_an_enum_is_known_or_refused(field):
    enum, known = SUPPORTED[field]
    members = getattr(mujoco, f"mjt{enum}").__members__.items()
    values = {name.partition("_")[2]: int(value) for name, value in members if "_" in name}
    assert set(known.split()) <= set(values)
    top = max(value for value in values.values() if value < 100 or "flags" in field)
    values["a later one"] = 2 * top if "flags" in field else top + 1
    for word, value in values.items():
        if word not in known.split():
            with pytest.raises(kg.UnsupportedError, match="not supported"):
                kg.load(having(field, value))
        elif word != "MESH":  # which would need an asset
            assert not unsupported.unsupported_features(having(field, value), "all"), word


def test_an_option_that_is_added_later_is_refused_unless_it_has_its_default(monkeypatch):
    monkeypatch.setattr(
        unsupported, "_KNOWN_OPTIONS", unsupported._KNOWN_OPTIONS - {"sleep_tolerance"}
    )
    assert kg.load(MODEL).nv == 1
    with pytest.raises(kg.UnsupportedError, match="option sleep_tolerance"):
        kg.load(having("opt.sleep_tolerance", 0.5))


def test_a_plugin_is_refused_by_name():
    xml = """<mujoco><extension><plugin plugin="mujoco.pid"/></extension>
        <worldbody><body><joint name="j"/><geom size=".1"/></body></worldbody>
        <actuator><plugin name="servo" joint="j" plugin="mujoco.pid"/></actuator></mujoco>"""
    with pytest.raises(kg.UnsupportedError, match="actuator 'servo' has a plugin"):
        kg.load(mujoco.MjSpec.from_string(xml))
