"""Varied models whose goal is in reach, as (MJCF or name, horizon)."""

import mujoco
import numpy as np
from oracle import ARMS, WITHOUT_CONTACT, converged, named_model


def mjcf(bodies, actuators, goal, options=""):
    return f"""<mujoco><compiler angle="radian"/><option {options}/>
        <worldbody>{bodies}</worldbody><actuator>{actuators}</actuator>
        <keyframe><key name="goal" qpos="{goal}"/></keyframe></mujoco>"""


def chain(links, mass, length, actuator, goal, joint="", options=""):
    """A level arm whose joints turn about z, y, y, ... `actuator` lacks only its joint."""
    bodies = ""
    for k in reversed(range(links)):
        bodies = f"""<body pos="{length * (k > 0)} 0 0">
            <joint name="j{k}" axis="{"0 1 0" if k else "0 0 1"}" {joint}/>
            <geom type="capsule" fromto="0 0 0 {length} 0 0" size="{length / 10}" mass="{mass}"/>
            {bodies}</body>"""
    actuators = "".join(f'<{actuator} joint="j{k}"/>' for k in range(links))
    return mjcf(bodies, actuators, goal, options)


def pendulum(mass, length, torque, options='timestep="0.02"'):
    """A bob that hangs at 0. `torque` is a fraction of the torque that holds it level."""
    most = torque * mass * 9.81 * length
    bodies = f"""<body><joint name="j" axis="0 1 0"/>
        <geom pos="0 0 {-length}" size="{length / 20}" mass="{mass}"/></body>"""
    return mjcf(bodies, f'<motor joint="j" ctrlrange="{-most} {most}"/>', np.pi, options)


CRANE = mjcf(
    """<body><joint name="trolley" type="slide" axis="1 0 0" damping="200"/>
    <geom size=".5" mass="2000"/><body><joint axis="0 1 0"/>
    <geom pos="0 0 -6" size="1" mass="8000"/></body></body>""",
    '<motor joint="trolley" gear="30000" ctrlrange="-1 1"/>',
    "5 0",
    'timestep="0.1"',
)
BALL = mjcf(
    '<body><joint name="j" type="ball"/><geom type="box" pos="0 0 -.2" size=".05 .1 .2"/></body>',
    "".join(f'<motor joint="j" gear="{gear}"/>' for gear in ("1 0 0", "0 1 0", "0 0 1")),
    "0.5 0.5 -0.5 0.5",
)
FAST = 'integrator="implicitfast"'
MODELS = {
    **{name: (name, 50) for name in (*WITHOUT_CONTACT, *ARMS)},
    "finger of grams": (chain(3, 0.002, 0.02, 'motor ctrlrange="-.005 .005"', "1 -.6 .8"), 50),
    "boom of tonnes": (chain(3, 2000, 3, "motor", ".6 -.5 .7", options='timestep="0.04"'), 50),
    "long chain": (chain(12, 1, 0.2, "motor", ".6 .5" + " 0" * 10, options='timestep=".01"'), 50),
    "crane": (CRANE, 80),
    "ball joint": (BALL, 50),
    "soft servos": (chain(3, 1, 0.3, 'position kp="30" kv="2"', "1 -.6 .8", options=FAST), 50),
    "velocity servos": (chain(3, 1, 0.3, 'velocity kv="20"', "1 -.6 .8", options=FAST), 50),
    "lagging motors": (
        chain(2, 1, 0.3, 'general dyntype="filterexact" dynprm=".05" gear="20"', "1 -.6"),
        50,
    ),
    "stiff dry friction": (
        chain(2, 1, 0.3, "motor", "-.8 .9", 'frictionloss="1" solimpfriction=".999 .9999 .001"'),
        50,
    ),
    "stiff, weak servos": (
        chain(
            2,
            1,
            0.3,
            'position kp="5000" kv="100" forcerange="-8 8"',
            "1 -.6",
            'armature=".01"',
            FAST,
        ),
        50,
    ),
    "dry friction": (
        chain(3, 1, 0.3, 'motor ctrlrange="-40 40"', "1 -.6 .8", 'frictionloss="2" range="-1.1 1"'),
        50,
    ),
}


def planning_model(source):
    is_xml = source.startswith("<")
    return converged(mujoco.MjModel.from_xml_string(source)) if is_xml else named_model(source)
