"""Time kinegrad beside its peers, on one core in float64, and print a Markdown table."""

import argparse
import importlib
import os
import platform
import re
import sys
import warnings
from importlib import metadata
from pathlib import Path

SUITES = ("against_mujoco", "against_crocoddyl", "against_mjx")
MENAGERIE = {
    "ur5e": "universal_robots_ur5e/ur5e.xml",
    "iiwa14": "kuka_iiwa_14/iiwa14.xml",
    "go2": "unitree_go2/scene.xml",
    "h1": "unitree_h1/scene.xml",
}
MODELS = (*MENAGERIE, "ant", "humanoid")


def describe_machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in ("jax", "mujoco", "llvmlite"))
    processor = named[1] if named else platform.machine()
    return f"{processor}; Python {platform.python_version()}, {versions}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("menagerie", type=Path, help="a folder laid out like MuJoCo Menagerie")
    parser.add_argument("--only", choices=SUITES, nargs="+", default=SUITES)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=MODELS)
    args = parser.parse_args()
    assets = metadata.distribution("gymnasium").locate_file("gymnasium/envs/mujoco/assets")
    paths = [
        args.menagerie / MENAGERIE[name] if name in MENAGERIE else assets / f"{name}.xml"
        for name in args.models
    ]
    if missing := [str(path) for path in paths if not path.exists()]:
        parser.error(f"these models are missing: {', '.join(missing)}")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before any library starts threads

    import jax
    from harness import table_row

    import kinegrad as kg

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", kg.KinegradWarning)  # a fall back to XLA is no result
    print(f"{describe_machine()}; {kg.compiler.backend()} back end\n")
    print("| Case | Model | kinegrad | Peer | Ratio | At least | Note |\n" + "|---" * 7 + "|")
    missed = False
    for suite in args.only:
        for path in paths:
            for result in importlib.import_module(suite).run(path):
                print(table_row(result), flush=True)
                missed |= result.missed
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
