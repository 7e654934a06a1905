"""The scene of the manipulation examples: the built-in arm at a table, with a free box."""

import mujoco
import numpy as np

import kinegrad as kg

BOX = mujoco.mjtGeom.mjGEOM_BOX
DOWN = [0.0, 0.0, 1.0, 0.0]  # the tool's quaternion when it points at the table


def scene(path, half_size, mass, friction):
    """The spec, and the arm's last body, to mount a tool on. The table's top is at z = 0."""
    spec = mujoco.MjSpec.from_file(str(path))
    spec.option.timestep, spec.option.cone = 0.002, mujoco.mjtCone.mjCONE_ELLIPTIC
    for key in list(spec.keys):
        spec.delete(key)
    solid = {"type": BOX, "contype": 1, "conaffinity": 1, "friction": [friction, 0, 0]}
    spec.worldbody.add_geom(name="table", pos=[0.4, 0, -0.05], size=[0.6, 0.5, 0.05], **solid)
    box = spec.worldbody.add_body(name="box", pos=[0.5, 0, half_size[2]])
    box.add_freejoint()
    box.add_geom(name="box", size=half_size, mass=mass, rgba=[0.2, 0.5, 0.9, 1], **solid)
    return spec, spec.body("link7")


def hover_configuration(sys, point):
    """The arm's angles (7,) that hold the tool at `point`, pointing down.

    This is inverse kinematics, by half steps of the Gauss-Newton method.
    """
    model = kg.to_spec(sys).compile()
    data, jacobian, rotation_error = mujoco.MjData(model), np.zeros((6, model.nv)), np.zeros(3)
    data.qpos[:7] = 0, 0.6, 0, 1.7, 0, 0.8, 0
    for _ in range(30):
        mujoco.mj_forward(model, data)
        mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], model.site("tool").id)
        mujoco.mju_subQuat(rotation_error, DOWN, data.body("link7").xquat)
        error = np.r_[
            point - data.site("tool").xpos, data.site("tool").xmat.reshape(3, 3) @ rotation_error
        ]
        data.qpos[:7] += 0.5 * np.linalg.pinv(jacobian[:, :7]) @ error
    return data.qpos[:7].copy()


def yaw_quaternion(angle):
    return np.stack([np.cos(angle / 2), 0 * angle, 0 * angle, np.sin(angle / 2)], -1)


def pointing_down(angle):
    """`DOWN`, turned about the vertical."""
    return np.stack([0 * angle, -np.sin(angle / 2), np.cos(angle / 2), 0 * angle], -1)
