"""MuJoCo's enumerations, with its values, so that the physics need not import MuJoCo.

Those of actuators list all of MuJoCo's types, and the tables in `smooth/` say which are simulated.
The others have only the members that kinegrad supports, and `load` refuses any other value.
"""

from __future__ import annotations

from enum import IntEnum, IntFlag


class GeomType(IntEnum):
    """mjtGeom."""

    PLANE = 0
    HFIELD = 1
    SPHERE = 2
    CAPSULE = 3
    ELLIPSOID = 4
    CYLINDER = 5
    BOX = 6
    MESH = 7


class JointType(IntEnum):
    """mjtJoint."""

    FREE = 0
    BALL = 1
    SLIDE = 2
    HINGE = 3


class Disable(IntFlag):
    """The members of mjtDisableBit that can change the motion."""

    CONSTRAINT = 1
    EQUALITY = 2
    FRICTIONLOSS = 4
    LIMIT = 8
    CONTACT = 16
    SPRING = 32
    DAMPER = 64
    GRAVITY = 128
    CLAMPCTRL = 256
    WARMSTART = 512
    FILTERPARENT = 1024
    ACTUATION = 2048
    REFSAFE = 4096
    EULERDAMP = 32768
    ISLAND = 262144  # which changes only when a noslip pass stops
    MULTICCD = 524288


class ObjType(IntEnum):
    """The members of mjtObj that sensors and equalities refer to."""

    BODY = 1  # its inertial frame
    XBODY = 2  # its own frame
    GEOM = 5
    SITE = 6
    CAMERA = 7


class TendonType(IntEnum):
    """mjtTendon."""

    FIXED = 0
    SPATIAL = 1


class WrapType(IntEnum):
    """mjtWrap: the kinds of entry in a tendon's path."""

    JOINT = 1
    PULLEY = 2
    SITE = 3
    SPHERE = 4
    CYLINDER = 5


class EqType(IntEnum):
    """mjtEq."""

    CONNECT = 0
    WELD = 1
    JOINT = 2
    TENDON = 3


class TrnType(IntEnum):
    """mjtTrn: an actuator's transmission."""

    JOINT = 0
    JOINTINPARENT = 1
    SLIDERCRANK = 2
    TENDON = 3
    SITE = 4
    BODY = 5
    SO3 = 6


class DynType(IntEnum):
    """mjtDyn: an actuator's activation dynamics."""

    NONE = 0
    INTEGRATOR = 1
    FILTER = 2
    FILTEREXACT = 3
    MUSCLE = 4
    DCMOTOR = 5
    PID = 6
    USER = 7


class GainType(IntEnum):
    """mjtGain."""

    FIXED = 0
    AFFINE = 1
    MUSCLE = 2
    DCMOTOR = 3
    SO3 = 4
    PID = 5
    USER = 6


class BiasType(IntEnum):
    """mjtBias."""

    NONE = 0
    AFFINE = 1
    MUSCLE = 2
    DCMOTOR = 3
    SO3 = 4
    USER = 5


class Sensor(IntEnum):
    """The members of mjtSensor that can be read."""

    TOUCH, ACCELEROMETER, VELOCIMETER, GYRO, FORCE, TORQUE = range(6)
    RANGEFINDER = 7
    JOINTPOS, JOINTVEL, TENDONPOS, TENDONVEL = range(9, 13)
    ACTUATORPOS, ACTUATORVEL, ACTUATORFRC, JOINTACTFRC = range(13, 17)
    BALLQUAT, BALLANGVEL = range(18, 20)
    FRAMEPOS, FRAMEQUAT, FRAMEXAXIS, FRAMEYAXIS, FRAMEZAXIS = range(26, 31)
    FRAMELINVEL, FRAMEANGVEL, FRAMELINACC, FRAMEANGACC = range(31, 35)
    SUBTREECOM, SUBTREELINVEL = range(35, 37)
    CONTACT = 42
