"""The motion that the benchmarks simulate, and its check against MuJoCo. Both follow the model."""

import copy

import mujoco
import numpy as np

HORIZON = 50
MAX_WAIT = 1.0  # [s] for a robot or its object to land, and again for a grasp
MAX_SPEED = 2.0  # [m/s, rad/s] after a landing, since a crash is no typical motion
# Where all contact points are MuJoCo's, so are the positions, to this tolerance [m, rad].
SAME_POSITIONS = 1e-6
# Elsewhere they may differ by this share of the distance moved, and by this much more [m, rad].
LOOSE_SHARE, LOOSE_POSITIONS = 0.02, 1e-4

_GEOM = mujoco.mjtGeom
_PRIMITIVES = ("SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX")
_SAME_POINTS = {
    (int(getattr(_GEOM, f"mjGEOM_{first}")), int(getattr(_GEOM, f"mjGEOM_{second}")))
    for first, others in {
        "PLANE": _PRIMITIVES,
        "SPHERE": ("SPHERE", "CAPSULE", "CYLINDER", "BOX"),
        "CAPSULE": ("CAPSULE",),
    }.items()
    for second in others
}


def _is_servo(m):
    return (m.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE) & (m.actuator_biasprm[:, 1] != 0)


def _step_until(m, d, condition, ctrl_rate=0.0):
    """Whether `condition(d)` came true in time, while the controls moved at this rate."""
    for _ in range(round(MAX_WAIT / m.opt.timestep)):
        d.ctrl += ctrl_rate * m.opt.timestep
        mujoco.mj_step(m, d)
        if condition(d):
            return True
    return False


def _has_landed(m, d):
    first, second = m.body_rootid[m.geom_bodyid[d.contact.geom]].T
    return (first != second).any() and np.abs(d.qvel).max() < MAX_SPEED


def _grasped(m, d):
    """`d`, once its servos have closed until two links touch a loose object, if they can."""
    joints = np.bincount(m.body_rootid[m.jnt_bodyid], minlength=m.nbody)
    free = m.jnt_bodyid[m.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    objects = free[joints[free] == 1]
    closing = np.ptp(m.actuator_ctrlrange, axis=1) * _is_servo(m) / MAX_WAIT

    def is_held(d):
        bodies = m.geom_bodyid[d.contact.geom]
        is_object = np.isin(m.body_rootid[bodies], objects)
        links = m.body_weldid[bodies[is_object[:, ::-1] & ~is_object]]
        return len(set(links) - {0}) >= 2

    closed = copy.copy(d)
    return (
        closed if len(objects) and closing.any() and _step_until(m, closed, is_held, closing) else d
    )


def start(m):
    """The first keyframe or the default pose, simulated until something lands or is grasped."""
    d = mujoco.MjData(m)
    if m.nkey:
        mujoco.mj_resetDataKeyframe(m, d, 0)
    else:  # the servos hold the pose
        mujoco.mj_forward(m, d)
        servo = _is_servo(m)
        gain, bias = m.actuator_gainprm[servo, 0], m.actuator_biasprm[servo]
        d.ctrl[servo] = -(bias[:, 0] + bias[:, 1] * d.actuator_length[servo]) / gain
    _step_until(m, d, lambda d: _has_landed(m, d))
    return _grasped(m, d)


def start_and_controls(m, batch, steps=HORIZON):
    """`start`, and random controls (batch, steps, nu) around its own.

    A servo's setpoint takes a random walk. Any other control jumps every 10 steps, by up to a tenth
    of its range to either side.
    """
    d, rng = start(m), np.random.default_rng(0)
    half_range = np.where(m.actuator_ctrllimited, np.ptp(m.actuator_ctrlrange, axis=1) / 2, 1.0)
    walk = 0.002 * np.maximum(half_range, 1) * rng.normal(size=(batch, steps, m.nu)).cumsum(1)
    jumps = 0.2 * half_range * rng.uniform(-1, 1, (batch, -(-steps // 10), m.nu))
    return d, d.ctrl + np.where(_is_servo(m), walk, jumps.repeat(10, 1)[:, :steps])


def converged(m):
    """A copy that solves as far as kinegrad does, for checking that the answers are the same."""
    m = copy.copy(m)
    m.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    m.opt.tolerance, m.opt.iterations, m.opt.ls_iterations = 1e-14, 200, 200
    m.opt.ccd_tolerance, m.opt.ccd_iterations = 1e-12, 1000  # for convex shapes
    return m


def has_same_points(m, d):
    """Whether kinegrad finds the same points as MuJoCo for all the shapes that touch in `d`."""
    return {*map(tuple, np.sort(m.geom_type[d.contact.geom]).tolist())} <= _SAME_POINTS


def check_positions(m, d, ctrls, qpos):
    """Raise unless `qpos` (batch, knots + 1, nq) follows MuJoCo from `d` under `ctrls`.

    The knots are evenly spaced over the steps. Returns the median rollout's largest difference, and
    whether any rollout had the looser check.
    """
    m, qpos = converged(m), np.asarray(qpos)
    stride = ctrls.shape[1] // (qpos.shape[1] - 1)
    expected, same = np.empty((*ctrls.shape[:2], m.nq)), np.ones(len(ctrls), bool)
    data = copy.copy(d)
    for k, controls in enumerate(ctrls):
        mujoco.mj_copyData(data, m, d)
        for t, data.ctrl in enumerate(controls):
            mujoco.mj_step(m, data)
            expected[k, t], same[k] = data.qpos, same[k] and has_same_points(m, data)
    errors = np.abs(qpos[:, 1:] - expected[:, stride - 1 :: stride]).max((1, 2))
    moved = np.abs(expected - d.qpos).max((1, 2))
    passed = errors < np.where(same, SAME_POSITIONS, LOOSE_SHARE * moved + LOOSE_POSITIONS)
    # Rounding may decide in which step a contact begins, and a few motions then part.
    assert passed.mean() >= 0.9, f"positions differ by {errors}, having moved by {moved}"
    return float(np.median(errors)), not same.all()
