"""The public names, which must keep working."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

import kinegrad as kg
from kinegrad.control.solvers.history import History
from kinegrad.control.solvers.problem import ControlProblem, Guess
from kinegrad.envs.environment import EnvConfig
from kinegrad.estimators.identification.arms.base_parameters import Regressor

PINNED = Path(__file__).parent / "fixtures" / "interface.txt"
MODULES = (
    "apg",
    "compiler",
    "constraints",
    "costs",
    "envs",
    "export",
    "filters",
    "mpc",
    "sysid",
    "view",
)
# Members that other packages of kinegrad or JAX need, and that the manual does not offer.
INTERNAL = {"solve", "tree_flatten", "settings", "point", "changes_forces", "advance", "restart"}
INTERNAL |= {"footprint", "with_budget"}
INTERNAL_FIELDS = {
    "structure",
    "memory",
    "normalizer",
    "arguments",
    "fn",
    "violation_scale",
    "labels",
    "curvature_band",
}
# Users get these from the library, and never call their constructors.
RESULTS = {"Belief", "Constraint", "EnvState", "Fit", "Plan", "Policy", "State", "System"}
RESULTS |= {"Transition"}


def public():
    for module in (kg, *(importlib.import_module(f"kinegrad.{name}") for name in MODULES)):
        for name in module.__all__:
            if inspect.ismodule(x := getattr(module, name)):
                continue
            yield (path := f"{module.__name__}.{name}"), x
            for member in dir(x) if inspect.isclass(x) else ():
                attribute = inspect.getattr_static(x, member)
                is_member = isinstance(attribute, property | staticmethod) or inspect.isfunction(
                    attribute
                )
                if (
                    is_member
                    and (member[0] != "_" or member == "__call__")
                    and member not in INTERNAL
                ):
                    yield f"{path}.{member}", getattr(x, member)


def adapters():
    """With their own members only, as those that they inherit change with other packages."""
    for name in sorted(kg.envs._ADAPTERS):
        yield (path := f"kinegrad.envs.{name}"), (x := getattr(kg.envs, name))
        for member, attribute in vars(x).items() if inspect.isclass(x) else ():
            if (inspect.isfunction(attribute) or isinstance(attribute, staticmethod)) and member[
                0
            ] != "_":
                yield f"{path}.{member}", getattr(x, member)


def unexported():
    """What users meet without its name."""
    yield "the options of kinegrad.envs.Env", EnvConfig
    yield "the result of kinegrad.mpc.Plan.history", History
    yield "the method kinegrad.mpc.Solver.solve", kg.mpc.Solver.solve
    for member in ("bounds", "control_scale", "equalities", "evaluate"):
        yield f"its problem.{member}", getattr(ControlProblem, member)
    yield "its guess.controls", Guess.controls
    yield "the result of kinegrad.sysid.regressor", Regressor


def describe(x):
    if isinstance(x, property) or (inspect.isclass(x) and issubclass(x, Exception)):
        return ""
    if x.__name__ in RESULTS:
        fields = [f.name for f in dataclasses.fields(x) if f.repr and f.name[0] != "_"]
        return str([name for name in fields if name not in INTERNAL_FIELDS])
    if isinstance(x, enum.EnumType):
        return str({member.name: member.value for member in x})
    signature = inspect.signature(x)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def listing():
    return [path + describe(x) for path, x in (*public(), *adapters(), *unexported())]


def test_the_public_names_and_signatures_are_those_pinned():
    """Run this file to pin an addition. Nothing released may go, or change its meaning."""
    for package in ("gymnasium", "torchrl"):
        pytest.importorskip(package)
    assert listing() == PINNED.read_text().splitlines()


def test_every_public_name_has_a_docstring_of_its_own():
    def is_written(path, x):
        text = vars(x).get("__doc__") if inspect.isclass(x) else inspect.getdoc(x)
        return text and not text.startswith(path.rpartition(".")[2] + "(")

    assert [path for path, x in public() if not is_written(path, x)] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n")
