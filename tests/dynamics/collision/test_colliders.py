"""The colliders on their own, against the geometry that qhull computes."""

import itertools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from random_models import tag
from scipy.spatial import ConvexHull, HalfspaceIntersection
from scipy.spatial.transform import Rotation
from shape_racks import pebble, prism

import kinegrad as kg
from kinegrad.compiler.api import kernel
from kinegrad.dynamics.collision.colliders.table import COLLIDERS
from kinegrad.dynamics.collision.convex.separation import separate
from kinegrad.dynamics.collision.shapes import hulls
from kinegrad.dynamics.collision.shapes.geometry import PlacedGeom
from kinegrad.dynamics.collision.shapes.hull_tables import convex_outlines
from kinegrad.dynamics.collision.shapes.support import shape_pair
from kinegrad.dynamics.model.enums import GeomType

MESHES = [pebble(30), pebble(40, seed=1), prism(37), prism(23, 0.12), pebble(3000) * [1, 1, 0.02]]
BOXES = np.array([[0.1, 0.07, 0.05], [0.06, 0.12, 0.04]])


@pytest.fixture(scope="module")
def model():
    assets = [tag("mesh", name=f"m{k}", vertex=np.ravel(x)) for k, x in enumerate(MESHES)]
    geoms = [tag("geom", type="mesh", mesh=f"m{k}") for k in range(len(MESHES))]
    geoms += [tag("geom", type="box", size=size) for size in BOXES]
    bodies = "".join(tag("body", tag("freejoint") + geom) for geom in geoms)
    xml = tag("mujoco", tag("asset", "".join(assets)) + tag("worldbody", bodies))
    m = mujoco.MjModel.from_xml_string(xml)
    return m, kg.load(m).structure


def vertices_of(m, geom):
    if geom >= len(MESHES):
        return (2 * np.indices((2, 2, 2)).reshape(3, -1).T - 1) * m.geom_size[geom]
    return m.mesh_vert[m.mesh_vertadr[geom] :][: m.mesh_vertnum[geom]].astype(float)


def collide(model, geoms, turns, places):
    """The points of two geoms in each pose (n, 2), and their vertices there."""
    (m, s), types = model, model[0].geom_type[geoms]
    collider = COLLIDERS[tuple(types)].for_model(s, types[None])
    rots = turns @ Rotation.from_quat(m.geom_quat[geoms], scalar_first=True).as_matrix()

    def points(pos, rot):
        sizes, numbers = jnp.asarray(m.geom_size[geoms]), jnp.int32(np.array(geoms))
        a, b = (PlacedGeom(pos[k], rot[k], sizes[k], numbers[k]) for k in range(2))
        distances, features = collider.candidates(s, a, b, jnp.zeros(()))
        return distances, jax.lax.map(lambda x: collider.rebuild(s, a, b, x)[:3], features)

    found, rebuilt = jax.device_get(jax.jit(jax.vmap(kernel(points)))(places, rots))
    np.testing.assert_allclose(rebuilt[0][found < 0], found[found < 0], atol=1e-7)
    for k, touches in enumerate(found < 0):
        corners = [places[k, j] + vertices_of(m, geoms[j]) @ rots[k, j].T for j in range(2)]
        yield *(x[k, touches] for x in rebuilt), corners


def test_a_cube_map_finds_the_highest_vertex_and_planes_bound_the_distance(model):
    (m, s), rng = model, np.random.default_rng(0)
    geoms = rng.integers(len(MESHES), size=4000, dtype=np.int32)
    # Half of the directions are near an axis, where cells meet and flat faces have long lists.
    directions = rng.normal(size=(4000, 3)) * 10.0 ** -rng.choice([0, 0, 0, 2, 9], (4000, 3))

    def query(geom, direction):
        highest = hulls.vertex(s, hulls.support_vertex(s, geom, direction))
        return highest, hulls.clearance(s, geom, 0.1 * direction)

    highest, bounds = jax.device_get(jax.jit(jax.vmap(kernel(query)))(geoms, directions))
    for geom in range(len(MESHES)):
        own, vertices = geoms == geom, vertices_of(m, geom)
        expected = (directions[own] @ vertices.T).max(1)
        np.testing.assert_allclose(np.sum(highest[own] * directions[own], 1), expected, 1e-12)
        planes = ConvexHull(vertices).equations
        heights = (0.1 * directions[own] @ planes[:, :3].T + planes[:, 3]).max(1)
        assert np.all(bounds[own] < heights + 1e-6)
        assert np.any(np.abs(bounds[own] - heights) < 1e-5) or geom == 4


def test_the_depth_of_two_meshes_is_the_least_over_all_directions(model):
    rng = np.random.default_rng(1)
    turns = Rotation.random(160, rng).as_matrix().reshape(80, 2, 3, 3)
    without_patches = model[0], kg.load(with_one_point(model[0])).structure
    depths = []
    for distance, _, normal, (a, b) in collide(
        without_patches, [0, 1], turns, 0.04 * rng.normal(size=(80, 2, 3))
    ):
        planes = ConvexHull((b[:, None] - a).reshape(-1, 3)).equations
        nearest = planes[planes[:, 3].argmax()]
        assert len(distance) == (nearest[3] < 0)
        if len(distance):
            np.testing.assert_allclose([*-normal[0], distance[0]], nearest, atol=1e-9)
            depths.append(-distance[0])
    assert np.ptp(depths) > 0.1


def test_a_sphere_at_the_centre_of_a_box_leaves_by_the_nearest_face(model):
    """GJK's second simplex is then a segment through the origin, which EPA cannot start from."""
    s, sizes = model[1], np.array([*itertools.permutations([0.125, 0.25, 0.1875])])
    types = frozenset([GeomType.BOX]), frozenset([GeomType.SPHERE])

    def depth(size):
        centred = PlacedGeom(jnp.zeros(3), jnp.eye(3), size, jnp.int32(len(MESHES)))
        return -separate(s, shape_pair(s, centred, centred, types)).gap

    np.testing.assert_allclose(jax.jit(jax.vmap(kernel(depth)))(sizes), 0.125, 1e-12)


def with_one_point(m):
    copy = m.__copy__()
    copy.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MULTICCD
    return copy


@pytest.mark.parametrize(("geoms", "height"), [([2, 3], 0.125), ([5, 6], 0.09)])
def test_a_patch_has_corners_of_the_overlap_of_two_faces(model, geoms, height):
    rng, places = np.random.default_rng(2), np.zeros((100, 2, 3))
    places[:, 1] = rng.uniform(-0.1, 0.1, (100, 3)) * rng.choice([0, 0.05, 1], (100, 1))
    places[:, 1, 2] = height - 1e-3
    turns = Rotation.from_rotvec(rng.uniform(0, 6, (200, 1)) * [0, 0, 1]).as_matrix()
    counts = set()
    for k, (distance, pos, _, both) in enumerate(
        collide(model, geoms, turns.reshape(100, 2, 3, 3), places)
    ):
        outlines = [ConvexHull(x[np.abs(x[:, 2] - height / 2) < 0.02, :2]) for x in both]
        sides = np.concatenate([outline.equations for outline in outlines])
        inside = places[k, 1, :2] * 0.53
        if np.max(sides[:, :2] @ inside + sides[:, 2]) > -1e-3:
            continue
        corners = HalfspaceIntersection(sides, inside).intersections
        np.testing.assert_allclose(distance, -1e-3, atol=1e-7)
        assert np.linalg.norm(pos[:, None, :2] - corners, axis=2).min(1).max() < 1e-5
        assert len(pos) == min(len(corners), COLLIDERS[tuple(model[0].geom_type[geoms])].max_points)
        assert ConvexHull(pos[:, :2]).volume > 0.45 * ConvexHull(corners).volume
        counts.add(len(corners))
    assert len(counts) > 3


def test_a_concave_face_loses_its_reflex_corners():
    points = [[0, 0], [2, 1], [3, 0.9], [6, 0], [6, 6], [0, 6]]
    tables = {
        "vert": np.pad(np.array(points), ((0, 0), (0, 1))),
        "normal": np.array([0, 0, 1]),
        "outline": np.arange(6),
        "outlineadr": np.array([0, 6]),
    }
    assert convex_outlines(tables).vertex.tolist() == [0, 3, 4, 5]
