"""The shape of the source tree: the direction of imports, the size of folders, and class names."""

import ast
import functools
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import kinegrad as kg

PACKAGE = Path(kg.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
FOLDERS = sorted({path.parent for path in FILES})
# In each package, a part may import only those that stand before it. Parts that are joined by a
# slash may not import each other. The parts that are not listed only need to form no cycle.
LAYERS = {
    "": "errors compiler numerics checks archives/pickling dynamics view envs "
    "control/learning/estimators export apg/constraints/costs/filters/mpc/sysid "
    "__init__/cli __main__",
    "compiler": "frontend ir rules passes cpu programs libraries self_check lowering primitive api",
    "dynamics": "model smooth collision constraint islands forward sensing simulation queries/io",
    "dynamics.collision": "shapes convex colliders narrow_phase detection",
    "control": "costs constraints solvers transcription sensitivity mpc",
    "learning": "policy shac training",
    "estimators": "logs identification/filtering",
}


def name_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imported_names(path):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in nodes(path):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imported_modules(path):
    for name in imported_names(path):
        package, *parts = name.split(".")
        if package == "kinegrad":
            for end in range(len(parts), -1, -1):
                found = PACKAGE.joinpath(*parts[:end])
                if (file := found / "__init__.py") in FILES or (
                    file := found.with_suffix(".py")
                ) in FILES:
                    yield name_of(file)
                    break


def imports_among_parts(folder):
    """For each file and folder directly inside `folder`, the others there that it imports."""
    prefix = folder.relative_to(PACKAGE).parts
    depth, graph = len(prefix), defaultdict(set)
    for path in folder.rglob("*.py"):
        own = name_of(path)[depth]
        graph[own] |= {m[depth] for m in imported_modules(path) if m[:depth] == prefix} - {own}
    return graph


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: ".".join(f.relative_to(PACKAGE).parts))
def test_a_folder_is_small_says_its_job_and_has_no_cycle_of_imports(folder):
    assert ast.get_docstring(nodes(folder / "__init__.py")[0])
    assert len([*folder.glob("[!_]*.py")]) <= 13
    graphlib.TopologicalSorter(imports_among_parts(folder)).prepare()


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_imports_only_those_below_it(package):
    layers = LAYERS[package].split()
    height = {name: k for k, names in enumerate(layers) for name in names.split("/")}
    graph = imports_among_parts(PACKAGE.joinpath(*package.split(".")))
    assert set(height) <= set(graph)
    upwards = [
        (part, other)
        for part in height
        for other in graph[part] & set(height)
        if height[other] >= height[part]
    ]
    assert upwards == []


def test_only_the_front_end_and_one_shim_touch_the_internals_of_jax():
    internal = re.compile(r"jax\.(_src|core|extend|interpreters|experimental)\b")
    for path in FILES:
        name = name_of(path)
        if name[:2] in (("compiler", "frontend"), ("numerics", "jax_shims")):
            continue
        attributes = [ast.unparse(n) for n in nodes(path) if isinstance(n, ast.Attribute)]
        assert not [*filter(internal.match, [*imported_names(path), *attributes])], path
        if name[0] != "compiler":
            assert ("compiler", "frontend") not in {m[:2] for m in imported_modules(path)}, path


def test_a_class_name_means_one_thing():
    homes = defaultdict(list)
    for path in FILES:
        for node in nodes(path):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(".".join(name_of(path)))
    assert len(homes.pop("Status")) == 2  # `mpc.Status` and `sysid.Status` are both public
    assert {name: found for name, found in homes.items() if len(found) > 1} == {}
