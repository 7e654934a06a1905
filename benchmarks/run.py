"""Time kinegrad beside its peers, and write the tables and plots of docs/performance.md.

kinegrad runs on JAX's default device, and the peers that are not written in JAX on the CPU.
"""

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import page
import results

MENAGERIE = {
    "ur5e": "universal_robots_ur5e/ur5e.xml",
    "iiwa14": "kuka_iiwa_14/iiwa14.xml",
    "go2": "unitree_go2/scene.xml",
    "h1": "unitree_h1/scene.xml",
}
MODELS = (*MENAGERIE, "walker2d", "ant", "humanoid")
_NO_ANT = tuple(name for name in MODELS if name != "ant")
SUITES = {
    "against_mujoco": MODELS,
    "against_crocoddyl": ("ur5e", "iiwa14"),  # with contact it needs a schedule
    "planning": _NO_ANT,
    "against_mjx": MODELS,
    "batches": _NO_ANT,
    "growth": ("ur5e", "walker2d"),
    "terrain": ("go2",),
}


def describe_machine(packages=("jax", "mujoco", "llvmlite")):
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.MULTILINE))
    name = fields.get("model name", "A processor")
    if "cpu family" in fields:  # virtual machines give several generations the same name
        name += f", family {fields['cpu family']} model {fields['model']}"
    width = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in packages)
    return f"{name} ({width}); Python {platform.python_version()}, {versions}"


def measure(suite, path):
    """In a process of its own, which prints a line of JSON for each result."""
    if suite != "batches":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # before any thread starts
    import jax

    import kinegrad as kg

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("error", kg.KinegradWarning)  # a fall back to XLA is no result
    for result in importlib.import_module(suite).run(Path(path)):
        print(json.dumps(result._asdict()), flush=True)


def _python(code, *args, **env):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        cwd=Path(__file__).parent,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        text=True,
    )


def _device():
    """Asked in another process, as JAX would keep a GPU's memory."""
    code = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    return _python(code).stdout.strip().split(maxsplit=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("menagerie", type=Path, help="a folder laid out like MuJoCo Menagerie")
    parser.add_argument("--only", choices=SUITES, nargs="+", default=SUITES)
    parser.add_argument("--models", choices=MODELS, nargs="+", default=MODELS)
    parser.add_argument("--write", action="store_true", help="store results and rewrite the page")
    args = parser.parse_args()
    assets = metadata.distribution("gymnasium").locate_file("gymnasium/envs/mujoco/assets")
    paths = {
        name: args.menagerie / MENAGERIE[name] if name in MENAGERIE else assets / f"{name}.xml"
        for name in args.models
    }
    if missing := [str(path) for path in paths.values() if not path.exists()]:
        parser.error(f"these models are missing: {', '.join(missing)}")

    kind, device = _device()
    machine = describe_machine(("jax", "llvmlite", "mujoco", "mujoco-mjx", "crocoddyl"))
    machine = machine if kind == "cpu" else f"{device} and {machine}"
    print(machine)
    failed, worker = False, "import run, sys; run.measure(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as cache:  # empty, so that a first call compiles
        for suite, name in ((s, n) for s in args.only for n in SUITES[s] if n in paths):
            done = _python(worker, suite, paths[name].resolve(), KINEGRAD_CACHE_DIR=cache)
            lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
            found = [results.from_fields(json.loads(line)) for line in lines]
            for result in found:
                print(result.case, page.table_row(result), flush=True)
            failed |= done.returncode != 0 or any(result.missed for result in found)
            if args.write and done.returncode == 0:
                results.record(kind, machine, f"{suite} {name}", found)
    if args.write:
        page.write()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
