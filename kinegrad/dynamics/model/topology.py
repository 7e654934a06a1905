"""The kinematic tree as constant NumPy tables: which body, joint or dof is above which."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from kinegrad.dynamics.model.enums import JointType


def _ancestors(parents: np.ndarray) -> np.ndarray:
    """[i, j] is 1 if j is i or its ancestor. Parents precede their children, and a root has -1.

    It is float32, because JAX remembers how it narrowed a float64 array when x64 is switched.
    """
    table = np.eye(len(parents), dtype=np.float32)
    for i, parent in enumerate(parents):
        if parent >= 0:
            table[i] += table[parent]
    return table


def span(starts: np.ndarray, width: int) -> np.ndarray:
    """(n, width): `width` consecutive indices from each of `starts` (n,)."""
    table: np.ndarray = starts[:, None] + np.arange(width)
    return table


class Topology:
    """Tables derived from MjModel's index arrays.

    Joints and coordinates:
        scalar, ball, free: the hinges and slides, the ball joints, and the free joints.
        is_hinge: for each of `scalar`.
        quat_joint, quat_qpos (n, 4), quat_dof (n, 3): the joints with a quaternion, and its places.
        flat_qpos, flat_dof: all other coordinates, which are lengths and angles.
        lone_free_dofs (n, 6): the dofs of the free joints that have no joint below them.

    Masks of the tree. A product with one is a sum over ancestors, or transposed, over subtrees:
        moves [body, dof]: the dof moves the body (Featherstone's support set).
        body_ancestors [i, j]: body j is body i or its ancestor.
        dof_ancestors [i, j]: dof j is dof i or its ancestor.
        same_branch [i, j]: either dof is an ancestor of the other, so M[i, j] can be nonzero.
        moves_axis [i, j]: dof j moves the axis of dof i.
        carrier (nbody,): the nearest body with a joint, at or above each. It is 0 for a fixed one.

    Kinematics composes *frames*: one for each joint, and one for each body that has no joint.
        frame_parent, levels: each frame's parent, and the frames at each depth.
        first_frame, body_frame (nbody,), joint_frame (njnt,): a body's first and last frame, and
            a joint's.
        to_origin, from_origin [frame, frame]: the frames whose offsets add up to a frame's origin,
            and those that lead from there to the frame. `smooth/kinematics.py` defines the origin.
    """

    def __init__(self, m: Mapping[str, np.ndarray]) -> None:
        kind, qadr, dadr = m["jnt_type"], m["jnt_qposadr"], m["jnt_dofadr"]
        self.scalar = np.flatnonzero(np.isin(kind, (JointType.SLIDE, JointType.HINGE)))
        self.ball, self.free = (np.flatnonzero(kind == k) for k in (JointType.BALL, JointType.FREE))
        self.is_hinge = kind[self.scalar] == JointType.HINGE

        self.quat_joint = np.concatenate([self.ball, self.free])
        self.quat_qpos = span(np.concatenate([qadr[self.ball], qadr[self.free] + 3]), 4)
        self.quat_dof = span(np.concatenate([dadr[self.ball], dadr[self.free] + 3]), 3)
        self.flat_qpos = np.concatenate([qadr[self.scalar], span(qadr[self.free], 3).ravel()])
        self.flat_dof = np.concatenate([dadr[self.scalar], span(dadr[self.free], 3).ravel()])

        parents = np.concatenate([[-1], m["body_parentid"][1:]])
        self.body_ancestors = _ancestors(parents)
        self.moves = self.body_ancestors[:, m["dof_bodyid"]]
        self.carrier = (self.moves * m["dof_bodyid"]).max(1, initial=0).astype(np.int32)
        self._dof_parents, free_dofs = m["dof_parentid"], span(dadr[self.free], 6)
        self.lone_free_dofs = free_dofs[~np.isin(free_dofs[:, -1], self._dof_parents)]
        self._number_frames(m)

    # These grow with the square of nv, and the step of a scene of many objects needs none of them.

    @cached_property
    def dof_ancestors(self) -> np.ndarray:
        return _ancestors(self._dof_parents)

    @cached_property
    def same_branch(self) -> np.ndarray:
        table: np.ndarray = self.dof_ancestors + self.dof_ancestors.T > 0
        return table

    @cached_property
    def moves_axis(self) -> np.ndarray:
        table = np.tril(self.dof_ancestors, -1)
        for dofs in self.quat_dof:
            table[np.ix_(dofs, dofs)] = 0
        return table

    def _number_frames(self, m: Mapping[str, np.ndarray]) -> None:
        """Number the frames level by level, with the world as frame 0."""
        body_parents, joint_bodies = m["body_parentid"], m["jnt_bodyid"]
        parents, depths, rotates = [-1], [0], [False]
        first, last = [0], [0]
        of_joint: list[int] = []
        for body in range(1, len(body_parents)):
            joints = np.flatnonzero(joint_bodies == body)
            parent = last[body_parents[body]]
            first.append(len(parents))
            of_joint += range(len(parents), len(parents) + len(joints))
            for kind in m["jnt_type"][joints] if len(joints) else [JointType.SLIDE]:
                parents.append(parent)
                depths.append(depths[parent] + 1)
                rotates.append(kind != JointType.SLIDE)
                parent = len(parents) - 1
            last.append(parent)

        order = np.argsort(depths, kind="stable")
        rank = np.argsort(order)
        self.frame_parent = np.where(order == 0, 0, rank[np.array(parents)[order]])
        self.levels = [np.flatnonzero(np.sort(depths) == d) for d in range(max(depths) + 1)]
        self.first_frame, self.body_frame = rank[first], rank[last]
        self.joint_frame = rank[np.array(of_joint, np.int64)]

        # A frame with no rotating joint above it is its own origin. Any other has its parent's.
        ancestors = _ancestors(np.concatenate([[-1], self.frame_parent[1:]]))
        can_swing = (ancestors - np.eye(len(ancestors))) @ np.array(rotates)[order] > 0
        self.from_origin, self.to_origin = ancestors * can_swing, ancestors * ~can_swing
