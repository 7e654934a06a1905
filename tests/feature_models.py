"""Small models that each use some of MuJoCo's rarer features."""

import mujoco
import numpy as np
from oracle import exact

# Every kind of wrap: round and through spheres and cylinders, with a side site and without.
MUSCLES = """<default><geom contype="0"/><joint damping=".05" armature=".01"/>
  </default><worldbody>
  <site name="a" pos="-.2 .02 .1"/><site name="b" pos="-.15 -.1 -.1"/>
  <geom name="drum" type="cylinder" size=".07 .1" euler="80 10 0"/>
  <site name="over" pos="0 0 .2"/><site name="in" pos=".01 0 0"/>
  <body><joint type="ball"/><geom size=".05" pos=".1 0 0"/><site name="c" pos=".25 .03 0"/>
    <geom name="ball" size=".06" pos=".04 .01 0"/><site name="under" pos="0 0 -.2"/>
    <site name="core" pos=".05 .01 0"/>
    <body pos=".3 0 0"><joint name="elbow" axis="0 1 0"/><geom size=".04" pos=".1 0 0"/>
      <geom name="knob" type="cylinder" size=".03 .1" euler="90 0 0"/>
      <site name="d" pos=".15 0 .01"/></body></body></worldbody>
  <tendon>
    <spatial name="0" stiffness="5" damping=".3"><site site="a"/><geom geom="drum" sidesite="over"/>
      <site site="c"/><geom geom="knob"/><site site="d"/></spatial>
    <spatial name="1" range="0 .4"><site site="b"/><geom geom="ball" sidesite="under"/>
      <site site="d"/><pulley divisor="2"/><site site="a"/><geom geom="ball"/><site site="c"/>
    </spatial>
    <spatial name="2" frictionloss=".2"><site site="a"/><geom geom="drum" sidesite="in"/>
      <site site="d"/></spatial>
    <spatial name="3"><site site="b"/><geom geom="ball" sidesite="core"/><site site="d"/></spatial>
  </tendon><actuator><muscle name="first" tendon="0" scale="20"/>
    <muscle tendon="1" force="9" tausmooth=".3"/>
    <muscle tendon="2" force="7" range=".4 1.8"/><muscle tendon="3" force="5" vmax=".5"/>
    <position cranksite="d" slidersite="over" cranklength=".6" kv=".5" gear="2"/>
    <motor cranksite="b" slidersite="c" cranklength=".3"/></actuator>
  <sensor><tendonpos tendon="1"/><tendonvel tendon="2"/><actuatorfrc actuator="first"/></sensor>
""".replace("<muscle", '<muscle lengthrange=".2 .9"')

FLUID = """<option density="900" viscosity=".2" wind=".3 0 .1"/>
  <default><geom contype="0" fluidshape="ellipsoid"/></default><worldbody>
  <body><freejoint/><geom type="ellipsoid" size=".2 .1 .03" euler="10 20 0"/>
    <geom type="capsule" size=".03 .1" pos=".1 .1 0" fluidcoef=".6 .3 1 .8 .7"/>
    <body pos=".3 0 0"><joint axis="0 1 0"/><geom type="box" size=".02 .008 .002" mass=".1"/>
      <geom type="cylinder" size=".05 .02" pos=".1 0 0"/></body>
    <body pos="-.3 0 0"><joint/><geom size=".05" fluidshape="none" pos="0 .1 0"/></body></body>
  <body pos="1 0 0"><freejoint/><geom type="box" size=".1 .2 .05"/></body></worldbody>"""

DELAYS = """<worldbody><body><joint name="j" axis="0 1 0" damping=".1"/>
    <site name="s" pos=".2 0 0"/>
  <geom size=".05" pos=".2 0 0"/></body></worldbody><actuator>
  <motor joint="j" delay=".005" nsample="3" ctrlrange="-1 1"/>
  <position joint="j" delay=".0047" nsample="4" interp="linear" timeconst=".02"/>
  <motor joint="j" delay=".0053" nsample="5" interp="cubic"/><motor joint="j" nsample="2"/>
  <motor joint="j" delay=".004" nsample="2"/></actuator>
  <sensor><jointpos joint="j" delay=".006" nsample="3"/><jointvel joint="j" nsample="2"/>
    <accelerometer site="s" delay=".003" nsample="3" interp="linear"/></sensor>"""

# Things that rest, slide and stick on a floor, with dry friction, adhesion and sensors.
TABLE = """<worldbody><geom name="floor" type="plane" size="2 2 1"/>
  <body name="block" pos="0 0 .049"><freejoint/>
    <site name="zone" type="box" size=".2 .06 .1" pos="0 .06 0"/>
    <geom name="block" type="box" size=".1 .08 .05" friction=".4" priority="1"/></body>
  <body name="arm" pos=".5 0 .039"><joint name="x" type="slide" axis="1 0 0" frictionloss="2"/>
    <joint type="slide" axis="0 1 0" damping="1"/><joint type="slide"/>
    <geom name="pad" size=".04" gap=".01"/><site name="wrist" euler="0 30 10"/>
    <body name="hand" pos="0 .2 0"><joint type="ball" frictionloss=".01"/>
    <site name="eye" pos="0 0 .3"/>
      <geom name="hand" type="capsule" size=".04 .05" euler="0 90 0" condim="4"/></body></body>
  <body name="roller" pos="-.5 0 .059"><freejoint/>
    <geom size=".06" condim="6" friction="1 .02 .01"/>
  </body></worldbody>"""
ADHESION = """<actuator><adhesion name="suck" body="arm" ctrlrange="0 1" gain="5"/>
  <adhesion body="block" ctrlrange="0 1" gain="20"/></actuator>"""
CONTACT_SENSORS = """<sensor><force site="wrist"/><torque site="wrist"/><torque site="eye"/>
  <touch site="zone"/><contact body1="block" num="5" data="found force dist pos normal tangent"/>
  <contact subtree1="arm" geom2="floor" num="2" reduce="maxforce"
    data="force torque linvel angvel"/>
  <contact geom2="pad" reduce="mindist" data="found dist normal"/><contact site="zone"/>
  <contact subtree1="arm" reduce="netforce" data="found force torque pos normal"/></sensor>"""

LOADS = """<default><geom contype="0"/></default><worldbody>
  <body name="a"><joint axis="0 1 0"/><geom size=".1" pos=".2 0 0"/>
    <site name="a" euler="10 20 30"/>
    <body name="b" pos=".4 0 0"><joint type="ball"/>
    <geom type="box" size=".1 .05 .02" pos=".1 0 0"/>
      <site name="b" pos="0 .1 0"/></body></body>
  <body name="c" pos="1 0 0"><freejoint/><geom size=".1"/><site name="c" pos=".1 0 0"/></body>
  </worldbody><equality><weld body1="b" body2="c" torquescale=".7" solref=".3 1"/>
    <connect body1="a" anchor=".1 .1 0" solref=".3 1"/></equality>
  <sensor><force site="a"/><torque site="a"/><force site="b"/><torque site="b"/><torque site="c"/>
  </sensor>"""

SHAPES = """<asset><mesh name="m" vertex="0 0 0 .6 0 0 0 .6 0 0 0 .6 .5 .5 .5"/>
  <hfield name="h" nrow="3" ncol="4" size=".6 .5 .3 .2" elevation="0 1 0 .5 .2 .7 1 0 .3 0 .6 1"/>
  </asset><default><geom contype="0"/></default><worldbody>
  <geom type="plane" size="3 2 1" pos="0 0 -1"/><geom size=".4" pos="1 0 0"/>
  <geom type="capsule" size=".3 .3" pos="-1 0 0" euler="30 0 0"/><geom size="2" rgba="1 1 1 0"/>
  <geom type="ellipsoid" size=".5 .3 .4" pos="0 1 0"/>
    <geom type="box" size=".5 .3 .4" pos="0 -1 0"/>
  <geom type="cylinder" size=".4 .2" pos="0 0 1" euler="0 40 0"/>
  <geom type="mesh" mesh="m" pos=".5 .5 .2"/><geom type="hfield" hfield="h" pos="-.3 -.2 -.6"/>
  <body><freejoint/><geom size=".1"/><site name="s"/></body></worldbody>
  <sensor><rangefinder site="s" data="dist dir origin point normal depth"/>
    <rangefinder site="s" cutoff=".7"/></sensor>"""


def compiled(*parts, **options):
    words = " ".join(f'{name}="{value}"' for name, value in options.items())
    return exact(
        mujoco.MjModel.from_xml_string(f"<mujoco>{''.join(parts)}<option {words}/></mujoco>")
    )


def shaken(m, seed, spread, speed=1.0):
    """A state near `qpos0`, with controls and activations between 0 and 1."""
    rng, d = np.random.default_rng(seed), mujoco.MjData(m)
    mujoco.mj_integratePos(m, d.qpos, rng.normal(size=m.nv), spread)
    d.qvel, d.ctrl, d.act = rng.normal(0, speed, m.nv), rng.random(m.nu), rng.random(m.na)
    return d
