"""One model in which any two shapes can be brought together, so that one compile serves all."""

import functools

import mujoco
import numpy as np
from oracle import exact
from random_models import tag

KINDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh")
FLOOR = -64.0
SIZES = ([0.125, 0.25, 0.1875], [0.0625, 0.125, 0.09375])  # exact in binary, as are the places
PLACES = ([0, 2, 4, 8, 16, 32], [0, 1, 6, 11, 23, 44])  # along y on one body, and z on the other


def prism(sides, radius=0.125, half=0.0625):
    angles = 2 * np.pi * np.arange(sides) / sides
    return [[radius * np.cos(a), radius * np.sin(a), z] for a in angles for z in (-half, half)]


def pebble(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True) * [0.1, 0.15, 0.07]


@functools.cache
def racks(cone="pyramidal"):
    """A plane, and two free bodies that each carry one geom of every kind, far apart."""
    bodies, meshes = tag("geom", type="plane", size=[1, 1, 1], pos=[0, 0, FLOOR]), ""
    for k, vertices in enumerate([prism(4), pebble(40)]):
        meshes += tag("mesh", name=f"m{k}", vertex=np.ravel(vertices))
        parts = tag("freejoint") + tag("inertial", pos=[0, 0, 0], mass=2, diaginertia=[500] * 3)
        for kind, place in zip(KINDS, PLACES[k], strict=True):
            shape = {"mesh": f"m{k}"} if kind == "mesh" else {"size": SIZES[k]}
            parts += tag("geom", type=kind, pos=place * np.eye(3)[1 + k], **shape)
        bodies += tag("body", parts)
    option = tag(
        "option",
        tag("flag", multiccd="disable"),
        cone=cone,
        ccd_tolerance=1e-12,
        ccd_iterations=500,
    )
    xml = tag("mujoco", option + tag("asset", meshes) + tag("worldbody", bodies))
    return exact(mujoco.MjModel.from_xml_string(xml))


def geoms_of(first, second):
    return 1 + KINDS.index(first), 1 + len(KINDS) + KINDS.index(second)


def placed(m, geoms, positions, quats):
    """The qpos that puts these two geoms at these positions, with their bodies turned so."""
    qpos, offset = [], np.zeros(3)
    for geom, position, quat in zip(geoms, positions, quats, strict=True):
        quat = quat / np.linalg.norm(quat)
        mujoco.mju_rotVecQuat(offset, m.geom_pos[geom], quat)
        qpos += [*(position - offset), *quat]
    return np.array(qpos)


def distance(m, qpos, geoms):
    """MuJoCo's signed distance, midpoint and normal."""
    d, ends = mujoco.MjData(m), np.zeros(6)
    d.qpos = qpos
    mujoco.mj_kinematics(m, d)
    found = mujoco.mj_geomDistance(m, d, *geoms, 10, ends)
    return found, (ends[:3] + ends[3:]) / 2, (ends[3:] - ends[:3]) / (found or np.inf)


def touching(m, geoms, rng, depth):
    """A random pose in which the geoms overlap by about `depth`."""
    quats, apart = rng.normal(size=(2, 4)), rng.normal(size=3)
    apart *= 0.7 / np.linalg.norm(apart)
    gap, _, normal = distance(m, placed(m, geoms, [np.zeros(3), apart], quats), geoms)
    return placed(m, geoms, [np.zeros(3), apart - (gap + depth) * normal], quats)
