"""Cut a scene of many objects into mechanisms, so that like ones share one loop.

A *mechanism* is a kinematic tree, or several that tendons, equalities or actuators join. Only
contact couples it to others. Mechanisms with the same tables form a *family*, however their
parameters and geoms differ. A family has a small `Structure` of its own, so any function of a model
runs on its members, and the size of the code depends on the number of families alone.

Each member also holds the world, and any other fixed body that it hangs from or refers to. The
*scenery* is one more family, whose only member has no dof and holds all fixed bodies.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kinegrad.dynamics.model.enums import EqType, ObjType, TrnType, WrapType
from kinegrad.dynamics.model.parameters import OPTIONS, Model
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.model.structure import SIZES, Structure
from kinegrad.numerics.arrays import map_leading, rows

T = TypeVar("T")
_Element = tuple[str, int]  # a kind, which is the prefix of its fields' names, and a number

# A scene is split if it has at least this many mechanisms and dofs, by either measure.
_MANY = ((4, 24), (2, 72))
_MANY_OBJECTS = 3  # or this many lone free bodies, since a dense factor for them is slower
_SIZE_OF_KIND = {
    **{kind: f"n{kind}" for kind in ("body", "jnt", "site", "tendon", "eq", "mocap")},
    **{"dof": "nv", "qpos": "nq", "actuator": "nu", "act": "na"},
}
_KINDS = (*_SIZE_OF_KIND, "wrap")
_KIND_OF_FIELD = {
    **dict.fromkeys((*OPTIONS, "pins_intact", "time", "flags")),  # all mechanisms share these
    **dict.fromkeys(("qvel", "qfrc_applied", "qacc_warmstart"), "dof"),
    **{"qpos0": "qpos", "ctrl": "actuator", "xfrc_applied": "body"},
}


class Family(NamedTuple):
    structure: Structure  # of one member. It has no geoms
    elements: Mapping[str, np.ndarray]  # by kind, (members, n): their numbers in the scene

    @property
    def size(self) -> int:
        """The number of members."""
        return len(self.elements["body"])


def _kind_of(field: str) -> str | None:
    return _KIND_OF_FIELD.get(field, field.partition("_")[0])


def _referents(s: Structure) -> dict[str, np.ndarray]:
    """For each table of numbers of elements, the kind that each entry refers to, or ""."""

    def kinds(types: np.ndarray, by_type: Mapping[Any, Any]) -> Any:
        return np.select([types == k for k in by_type], [*by_type.values()], "")

    attached = np.where(s.eq_objtype == ObjType.SITE, "site", "body")
    of_equality = {EqType.CONNECT: attached, EqType.WELD: attached}
    of_equality |= {EqType.JOINT: np.array("jnt"), EqType.TENDON: np.array("tendon")}
    of_actuator = {TrnType.JOINT: "jnt", TrnType.JOINTINPARENT: "jnt"}
    of_actuator |= {TrnType.TENDON: "tendon", TrnType.SITE: "site", TrnType.SLIDERCRANK: "site"}
    referents = {
        **dict.fromkeys(("body_parentid", "body_rootid", "site_bodyid"), "body"),
        **{"jnt_bodyid": "body", "jnt_qposadr": "qpos", "jnt_dofadr": "dof"},
        **{"dof_bodyid": "body", "dof_jntid": "jnt", "dof_parentid": "dof"},
        **{"body_mocapid": "mocap", "actuator_actadr": "act"},
        **dict.fromkeys(("eq_obj1id", "eq_obj2id"), kinds(s.eq_type, of_equality)),
        "actuator_trnid": kinds(s.actuator_trntype, of_actuator)[:, None],
        "wrap_objid": kinds(s.wrap_type, {WrapType.JOINT: "jnt", WrapType.SITE: "site"}),
    }
    return {name: np.where(s.tables[name] >= 0, kind, "") for name, kind in referents.items()}


def _references(s: Structure) -> dict[_Element, list[_Element]]:
    """The elements that each one needs."""
    needs: dict[_Element, list[_Element]] = defaultdict(list)
    for name, kinds in _referents(s).items():
        for at in zip(*np.nonzero(kinds), strict=True):
            needs[name.partition("_")[0], int(at[0])] += [(str(kinds[at]), int(s.tables[name][at]))]
    joints = np.searchsorted(s.jnt_qposadr, np.arange(s.nq), "right") - 1
    for kind, owner, owners in (("qpos", "jnt", joints), ("wrap", "tendon", s.wrap_tendon)):
        for k, number in enumerate(owners.tolist()):
            needs[owner, number].append((kind, k))
    return needs


def _reachable(start: Iterable[_Element], edges: Mapping[_Element, Any]) -> set[_Element]:
    found = set(start)
    unvisited = list(found)
    while unvisited:
        new = set(edges.get(unvisited.pop(), ())) - found
        found |= new
        unvisited += new
    return found


def _mechanisms(s: Structure) -> list[set[_Element]]:
    """The elements of the scenery, and then those of each mechanism."""
    needs, is_fixed = _references(s), s.topology.carrier == 0
    scenery = {("body", k) for k in np.flatnonzero(is_fixed).tolist()}
    shared = scenery | {("site", k) for k in np.flatnonzero(is_fixed[s.site_bodyid]).tolist()}
    joined = defaultdict(list)
    for element in needs.keys() - shared:
        for other in set(needs[element]) - shared:
            joined[element].append(other)
            joined[other].append(element)

    mechanisms, placed = [], set(shared)
    for dof in range(s.nv):
        if ("dof", dof) not in placed:
            placed |= (elements := _reachable([("dof", dof)], joined))
            mechanisms.append({x for x in elements if x[0] != "site"})  # most sites move nothing
    scenery |= needs.keys() - placed
    return [_reachable(elements, needs) for elements in (scenery, *mechanisms)]


def _tables_of(
    s: Structure, index: Mapping[str, np.ndarray], referents: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The tables of the elements in `index`, which are numbered from zero."""
    tables = {}
    for name, table in s.tables.items():
        own = index.get(name.partition("_")[0], slice(0))
        tables[name] = table = table[own]
        if name in referents and table.size:
            kinds, tables[name] = referents[name][own], np.full_like(table, -1)
            for kind in set(kinds.flat) - {""}:
                tables[name][kinds == kind] = np.searchsorted(index[kind], table[kinds == kind])
    # MuJoCo counts the simple dofs from each one on, into the next bodies. Only zero matters here.
    return tables | {"dof_simplenum": np.sign(tables["dof_simplenum"])}


def _family(s: Structure, tables: Any, members: list[dict[str, np.ndarray]]) -> Family:
    index = {kind: np.stack([member[kind] for member in members]) for kind in _KINDS}

    def common(name: str, pins: np.ndarray) -> np.ndarray:
        if (kind := _kind_of(name)) not in index:
            return pins if kind is None else pins[:0]
        each = pins[index[kind]]
        return np.where(np.all(each == each[0], 0), each[0], np.nan)

    sizes = {size: index[kind].shape[1] for kind, size in _SIZE_OF_KIND.items()}
    structure = dataclasses.replace(
        s,
        sizes=dict.fromkeys(SIZES, 0) | sizes,
        tables=tables,
        names={},
        pins={name: common(name, pins) for name, pins in s.pins.items()},
        contact_pairs=s.contact_pairs[:0],
        hulls={},
        max_contacts=0,
        softening=None,
        looks=None,
        speed_limits=(),
    )
    return Family(structure, index)


@functools.lru_cache(32)
def families(s: Structure) -> tuple[Family, ...]:
    """The scenery, and then the families that move."""
    referents, alike = _referents(s), dict[Any, Any]()
    for elements in _mechanisms(s):
        numbers: dict[str, list[int]] = {kind: [] for kind in _KINDS}
        for kind, number in sorted(elements):
            numbers[kind].append(number)
        index = {kind: np.array(x, np.int32) for kind, x in numbers.items()}
        tables = _tables_of(s, index, referents)
        signature = tuple(x.tobytes() for x in tables.values())
        alike.setdefault(signature, (tables, []))[1].append(index)
    return tuple(_family(s, *group) for group in alike.values())


def is_split(s: Structure) -> bool:
    """Whether the scene has so many mechanisms that the physics handles them one by one."""

    def are_many(count: int) -> bool:
        if min(count, len(s.topology.lone_free_dofs)) >= _MANY_OBJECTS:
            return True
        return any(count >= mechanisms and s.nv >= dofs for mechanisms, dofs in _MANY)

    if not are_many(int(np.count_nonzero(s.dof_parentid < 0))) or s.is_indivisible:
        return False
    return are_many(sum(family.size for family in families(s)[1:]))


def members(family: Family, whole: Model | State) -> Any:
    """Each member's part of a model or a state, stacked on a leading axis."""

    def part(name: str) -> Any:
        x, kind = getattr(whole, name), _kind_of(name)
        if name == "structure":
            return family.structure
        if kind is None:
            return jnp.broadcast_to(x, (family.size, *x.shape))
        return rows(x, family.elements.get(kind, np.zeros((family.size, 0))))

    return type(whole)(**{field.name: part(field.name) for field in dataclasses.fields(whole)})


def merge(count: int, parts: Iterable[tuple[np.ndarray, T]]) -> T:
    """Arrays of `count` rows, from `parts` that are each (row numbers, pytree of rows).

    A row number of `count` or more drops its row. Rows that no part has are zero.
    """
    indices, trees = zip(*parts, strict=True)

    def merged(*arrays: Array) -> Array:
        total = jnp.zeros((count, *arrays[0].shape[indices[0].ndim :]), arrays[0].dtype)
        for index, x in zip(indices, arrays, strict=True):
            if index.size:
                total = total.at[index].add(x, mode="drop", wrap_negative_indices=False)
        return total

    result: T = jax.tree.map(merged, *trees)
    return result


def gather(s: Structure, kind: str, parts: Iterable[tuple[Family, T]]) -> T:
    """The scene's arrays for one kind of element, from those of the members of families."""
    count = s.sizes[_SIZE_OF_KIND[kind]]

    def own(family: Family) -> np.ndarray:
        if kind != "body" or not family.structure.nv:
            return family.elements[kind]
        return np.where(family.structure.topology.carrier > 0, family.elements[kind], count)

    return merge(count, ((own(family), part) for family, part in parts))


def map_dofs(fn: Callable[..., T], model: Model, state: State, *others: tuple[str, Array]) -> T:
    """`fn(model, state, *arrays)` for each mechanism, where it gives arrays of shape (nv,).

    others: each of the scene's `arrays`, after the kind of element that its rows belong to.
    """

    def of_family(family: Family) -> tuple[Family, T]:
        arrays = (rows(x, family.elements[kind]) for kind, x in others)
        return family, map_leading(fn, members(family, model), members(family, state), *arrays)

    return gather(model.structure, "dof", map(of_family, families(model.structure)[1:]))
