"""One reaching problem, solved by `mpc.plan` and by Crocoddyl's FDDP.

Crocoddyl has neither servos nor soft joint limits, so on both sides the arm's actuators become
unbounded torque motors and its limits go. Both integrate by semi-implicit Euler in steps of 10 ms,
start from the torques that hold the pose, and minimise the same sum.
"""

import crocoddyl
import mujoco
import numpy as np
import pinocchio

import kinegrad as kg
from benchmarks.harness import name_of, side_by_side, timed
from benchmarks.page import duration
from benchmarks.results import Result
from benchmarks.workload import HORIZON
from kinegrad import costs, mpc

DT, OFFSET = 0.01, np.array([0.15, 0.2, -0.15])
REACH, FINAL_REACH, POSTURE, EFFORT = 10.0, 1000.0, 0.01, 1e-4


def torque_driven(path):
    spec = mujoco.MjSpec.from_file(str(path))
    for actuator in spec.actuators:
        actuator.set_to_motor()
        actuator.ctrllimited = actuator.forcelimited = mujoco.mjtLimited.mjLIMITED_FALSE
    m = spec.compile()
    m.opt.timestep, m.opt.integrator = DT, mujoco.mjtIntegrator.mjINT_EULER
    m.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
    m.dof_damping[:], m.dof_armature[:] = 0, 0
    return m


def placement(pos, quat):
    return pinocchio.SE3(pinocchio.Quaternion(*quat).toRotationMatrix(), np.array(pos))


def pinocchio_twin(m):
    """The same chain of hinges, and the number of a frame at its last site."""
    model, carriers = pinocchio.Model(), {0: (0, pinocchio.SE3.Identity())}
    aligned = {
        (1, 0, 0): pinocchio.JointModelRX,
        (0, 1, 0): pinocchio.JointModelRY,
        (0, 0, 1): pinocchio.JointModelRZ,
    }
    for body in range(1, m.nbody):
        joint, pose = carriers[m.body_parentid[body]]
        pose = pose * placement(m.body_pos[body], m.body_quat[body])
        if m.body_jntnum[body]:
            kind = aligned[tuple(m.jnt_axis[m.body_jntadr[body]])]
            joint, pose = model.addJoint(joint, kind(), pose, f"j{body}"), pinocchio.SE3.Identity()
        inertia = pinocchio.Inertia(m.body_mass[body], np.zeros(3), np.diag(m.body_inertia[body]))
        centre = pose * placement(m.body_ipos[body], m.body_iquat[body])
        model.appendBodyToJoint(joint, inertia, centre)
        carriers[body] = joint, pose
    joint, pose = carriers[m.site_bodyid[-1]]
    pose = pose * placement(m.site_pos[-1], m.site_quat[-1])
    return model, model.addFrame(pinocchio.Frame("tool", joint, pose, pinocchio.OP_FRAME))


def crocoddyl_problem(m, x0, target):
    model, tool = pinocchio_twin(m)
    state = crocoddyl.StateMultibody(model)
    residuals = {
        "reach": crocoddyl.ResidualModelFrameTranslation(state, tool, target),
        "posture": crocoddyl.ResidualModelState(state, x0),
        "effort": crocoddyl.ResidualModelControl(state),
    }

    def knot(**weights):
        total = crocoddyl.CostModelSum(state)
        for name, weight in weights.items():
            total.addCost(name, crocoddyl.CostModelResidual(state, residuals[name]), weight)
        actuation = crocoddyl.ActuationModelFull(state)
        dynamics = crocoddyl.DifferentialActionModelFreeFwdDynamics(state, actuation, total)
        return crocoddyl.IntegratedActionModelEuler(dynamics, DT)

    # Crocoddyl multiplies running costs by the time step.
    running = knot(reach=REACH / DT, posture=POSTURE / DT, effort=EFFORT / DT)
    return crocoddyl.ShootingProblem(
        x0, [running] * HORIZON, knot(reach=FINAL_REACH, posture=POSTURE)
    )


def run(path):
    m = torque_driven(path)
    sys, tool = kg.load(m), m.site(m.nsite - 1).name
    start = sys.state(qpos=m.key_qpos[0])
    target = np.asarray(kg.site_position(sys, start, tool)) + OFFSET
    posture = costs.state(start, POSTURE)
    cost = costs.reach(tool, target, REACH) + posture + costs.effort(EFFORT)
    final_cost = costs.reach(tool, target, FINAL_REACH) + posture

    def plan():
        result = mpc.plan(sys, start, horizon=HORIZON, cost=cost, final_cost=final_cost)
        result.cost.block_until_ready()
        return result

    compiling = timed(lambda: plan().cost)
    x0 = np.concatenate([start.qpos, start.qvel])
    problem = crocoddyl_problem(m, x0, target)
    solver, states = crocoddyl.SolverFDDP(problem), [x0] * (HORIZON + 1)
    hold = problem.quasiStatic(states[:-1])
    solver.th_stop = mpc.ILQR().tolerance * float(plan().cost)  # the same expected decrease
    ours, theirs = side_by_side(plan, lambda: solver.solve(states, hold, 200, True), seconds=4)

    np.testing.assert_allclose(plan().cost, solver.cost, rtol=1e-4)
    counts = int(plan().iterations), solver.iter + 1  # its counter starts at 0
    note = f"whole call {duration(ours)} against {duration(theirs)}, "
    note += f"in {counts[0]} and {counts[1]} iterations"
    case = "`mpc.plan` over its iterations, against Crocoddyl's FDDP"
    yield Result(case, name_of(path), ours / counts[0], theirs / counts[1], 6, note, compiling)
