"""A system in one pose, as NumPy arrays, for analyses that run once and should compile nothing."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from kinegrad.dynamics.model.enums import GeomType, JointType
from kinegrad.dynamics.model.parameters import Parameters

_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_RIM_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_RIMS = np.array([(np.cos(a), np.sin(a), z) for a in _RIM_ANGLES for z in (-1, 1)])


def rotation_matrix(quat: np.ndarray) -> np.ndarray:
    w, *v = quat / np.linalg.norm(quat)
    skew = np.cross(np.eye(3), v)
    matrix: np.ndarray = np.eye(3) + 2 * skew @ (w * np.eye(3) + skew)
    return matrix


class Outline(NamedTuple):
    """Spheres whose convex hull is a geom, or is close to it."""

    centers: np.ndarray  # (n, 3), in the world
    radius: float

    @property
    def bottoms(self) -> np.ndarray:
        return np.asarray(self.centers[:, 2] - self.radius)


class PosedSystem:
    """Forward kinematics at `qpos`, in world axes, with mocap bodies where the model puts them.

    pos, com (nbody, 3) and rot (nbody, 3, 3): as `xpos`, `xipos` and `xmat`.
    axis, anchor (nv, 3): each dof's direction, and a point on it. rotates (nv,): whether it turns.
    """

    def __init__(self, sys: Parameters, qpos: np.ndarray) -> None:
        s = self.structure = sys.structure
        self.sys, self.qpos = sys, qpos
        self.mass = self.field("body_mass")
        self.pos, self.rot = np.zeros((s.nbody, 3)), np.tile(np.eye(3), (s.nbody, 1, 1))
        self.axis, self.anchor = np.zeros((2, s.nv, 3))
        self.rotates = np.ones(s.nv, bool)
        body_pos, body_quat = self.field("body_pos"), self.field("body_quat")
        for body, parent in enumerate(s.body_parentid[1:], 1):
            self.pos[body] = self.pos[parent] + self.rot[parent] @ body_pos[body]
            self.rot[body] = self.rot[parent] @ rotation_matrix(body_quat[body])
            for joint in np.flatnonzero(s.jnt_bodyid == body).tolist():
                self._apply_joint(body, joint)
        self.com = self.pos + np.einsum("bij,bj->bi", self.rot, self.field("body_ipos"))

    def field(self, name: str) -> np.ndarray:
        return np.asarray(getattr(self.sys, name), float)

    def _apply_joint(self, body: int, joint: int) -> None:
        s = self.structure
        kind, adr, dof = s.jnt_type[joint], s.jnt_qposadr[joint], s.jnt_dofadr[joint]
        if kind == JointType.FREE:
            self.pos[body] = self.qpos[adr : adr + 3]
            self.rot[body] = rotation_matrix(self.qpos[adr + 3 : adr + 7])
            self.axis[dof : dof + 6] = np.vstack([np.eye(3), self.rot[body].T])
            self.anchor[dof : dof + 6], self.rotates[dof : dof + 3] = self.pos[body], False
            return
        pivot, axis = self.field("jnt_pos")[joint], self.field("jnt_axis")[joint]
        anchor, axis = self.pos[body] + self.rot[body] @ pivot, axis / np.linalg.norm(axis)
        change = self.qpos[adr] - self.field("qpos0")[adr]
        self.axis[dof], self.anchor[dof] = self.rot[body] @ axis, anchor
        if kind == JointType.SLIDE:
            self.pos[body] += change * self.axis[dof]
            self.rotates[dof] = False
            return
        if kind == JointType.BALL:
            self.rot[body] = self.rot[body] @ rotation_matrix(self.qpos[adr : adr + 4])
            self.axis[dof : dof + 3], self.anchor[dof : dof + 3] = self.rot[body].T, anchor
        else:
            quat = np.append(np.cos(change / 2), np.sin(change / 2) * axis)
            self.rot[body] = self.rot[body] @ rotation_matrix(quat)
        self.pos[body] = anchor - self.rot[body] @ pivot

    def subtree(self, root: int) -> np.ndarray:
        """(nbody,): whether each body is `root` or below it."""
        mask: np.ndarray = self.structure.topology.body_ancestors[:, root] > 0
        return mask

    def center_of_mass(self, root: int) -> np.ndarray:
        mass = self.mass * self.subtree(root)
        center: np.ndarray = mass @ self.com / mass.sum()
        return center

    def jacobian(self, body: int, point: np.ndarray) -> np.ndarray:
        """(6, nv): a body's angular velocity, and the velocity of a point of it, for each dof."""
        angular = self.axis * self.rotates[:, None]
        linear = np.where(self.rotates[:, None], np.cross(angular, point - self.anchor), self.axis)
        jacobian: np.ndarray = np.hstack([angular, linear]).T * self.structure.topology.moves[body]
        return jacobian

    def inertia_and_weight(self, root: int) -> tuple[np.ndarray, np.ndarray]:
        """(nv,) each: the mass matrix's diagonal, and the forces that bear a subtree's weight."""
        inertia, load = self.field("dof_armature").copy(), np.zeros(self.structure.nv)
        principal, iquat = self.field("body_inertia"), self.field("body_iquat")
        for body in np.flatnonzero(self.subtree(root)).tolist():
            angular, linear = np.split(self.jacobian(body, self.com[body]), 2)
            angular = (self.rot[body] @ rotation_matrix(iquat[body])).T @ angular
            inertia += principal[body] @ angular**2 + self.mass[body] * (linear**2).sum(0)
            load -= self.mass[body] * self.field("gravity") @ linear
        return inertia, load

    def geom_frame(self, geom: int) -> tuple[np.ndarray, np.ndarray]:
        """As `geom_xpos` and `geom_xmat`."""
        body = self.structure.geom_bodyid[geom]
        pos = self.pos[body] + self.rot[body] @ self.field("geom_pos")[geom]
        return pos, self.rot[body] @ rotation_matrix(self.field("geom_quat")[geom])

    def outline(self, geom: int) -> Outline:
        """That of a geom other than a plane or a height field."""
        s, size, (pos, rot) = self.structure, self.field("geom_size")[geom], self.geom_frame(geom)
        points, radius = np.zeros((1, 3)), 0.0
        match s.geom_type[geom]:
            case GeomType.SPHERE:
                radius = size[0]
            case GeomType.ELLIPSOID:
                radius = float(np.linalg.norm(size * rot[2]))
            case GeomType.CAPSULE:
                points, radius = np.outer([-1, 1], [0, 0, size[1]]), size[0]
            case GeomType.CYLINDER:
                points = _RIMS * size[[0, 0, 1]]
            case GeomType.BOX:
                points = _CORNERS * size
            case _:
                mesh = s.geom_dataid[geom]
                points = s.mesh_vert[s.mesh_vertadr[mesh] :][: s.mesh_vertnum[mesh]]
        return Outline(pos + points @ rot.T, radius)

    def top_face(self, geom: int) -> np.ndarray | None:
        """(3, 3): the map from (1, x, y) in the world to (z, u, v) on a geom's upper face.

        The face is where |u| and |v| are at most 1. A height field's is its plane of zero height,
        and a solid other than a box counts as its bounding box. A wall or a ceiling has none.
        """
        kind, (pos, rot) = self.structure.geom_type[geom], self.geom_frame(geom)
        size = self.field("geom_size")[geom]
        if kind == GeomType.PLANE:
            size = np.array([np.inf, np.inf, 0])
        elif kind == GeomType.HFIELD:
            size = self.structure.hfield_size[self.structure.geom_dataid[geom], :3] * [1, 1, 0]
        elif kind == GeomType.BOX:
            order = np.argsort(np.abs(rot[2]))
            rot, size = rot[:, order] * np.where(rot[2, order] < 0, -1, 1), size[order]
        else:
            centers, radius = self.outline(geom)
            low, high = centers.min(0) - radius, centers.max(0) + radius
            pos, rot, size = (low + high) / 2, np.eye(3), (high - low) / 2
        if rot[2, 2] < 0.5:
            return None
        center = pos + size[2] * rot[:, 2]
        height = np.append(center @ rot[:, 2], -rot[:2, 2]) / rot[2, 2]
        offset = np.vstack([np.eye(3)[1:], height]) - np.outer(center, [1, 0, 0])
        return np.vstack([height, rot[:, :2].T @ offset / size[:2, None]])

    def top_of(self, geom: int, point: np.ndarray) -> float:
        """The height of a geom at the x and y of `point`, or -inf if it is not there."""
        s, face = self.structure, self.top_face(geom)
        if face is None:
            return -np.inf
        height, *place = face @ [1, *point[:2]]
        if np.abs(place).max() > 1:
            return -np.inf
        if s.geom_type[geom] == GeomType.HFIELD:  # at the nearest node
            k = s.geom_dataid[geom]
            cells = np.array([s.hfield_ncol[k], s.hfield_nrow[k]]) - 1
            column, row = np.round(np.add(place, 1) / 2 * cells).astype(int)
            node = s.hfield_adr[k] + row * s.hfield_ncol[k] + column
            height += s.hfield_size[k, 2] * s.hfield_data[node]
        return float(height)
