"""Time kinegrad beside its peers, and write the tables and plots of docs/performance.md.

kinegrad runs on JAX's default device, and the peers that are not written in JAX on the CPU.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

if not __package__:  # run as a script, which leaves the repository's root off the path
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import host, page, results
from benchmarks.results import Provenance, Refusal

MENAGERIE = {
    "ur5e": "universal_robots_ur5e/ur5e.xml",
    "iiwa14": "kuka_iiwa_14/iiwa14.xml",
    "go2": "unitree_go2/scene.xml",
    "h1": "unitree_h1/scene.xml",
}
GYMNASIUM = ("walker2d", "ant", "humanoid")
QUADRUPEDS = ("unitree_go1", "unitree_go2", "boston_dynamics_spot", "anybotics_anymal_c")
BIPEDS = ("h1", "unitree_g1", "booster_t1", "berkeley_humanoid")
PILES = ("stacks", "heaps")


class Suite(NamedTuple):
    """A module whose `run(path)` yields the results for one model."""

    folder: str
    models: tuple[str, ...] | None  # None for every robot that has a `scene.xml`
    peers: tuple[str, ...] = ()  # the packages that only this suite needs
    one_core: bool = True
    uses_jax: bool = True  # in the process that calls `run`


SUITES = {
    "against_mujoco": Suite("dynamics", None),
    "terrain": Suite("dynamics", ("go2",)),
    "many_objects": Suite("dynamics", PILES),
    "first_control": Suite("control", None, one_core=False, uses_jax=False),
    "recovery": Suite("control", None, one_core=False),
    "flight": Suite("control", ("skydio_x2",), one_core=False),
    "walking": Suite("control", QUADRUPEDS, one_core=False),
    "bipeds": Suite("control", BIPEDS, one_core=False),
    "delays": Suite("control", ("go2", "h1", "unitree_g1"), one_core=False),
    "tasks": Suite("control", ("franka_emika_panda", "wonik_allegro"), one_core=False),
    "exported": Suite("control", ("go2",), one_core=False),
    # With contact, Crocoddyl would need a schedule of contacts.
    "against_crocoddyl": Suite("control", ("ur5e", "iiwa14"), ("crocoddyl",)),
    "planning": Suite("control", ("go2", "h1")),
    "against_mjx": Suite("dynamics", (*MENAGERIE, *GYMNASIUM), ("mujoco-mjx",)),
    "batches": Suite("dynamics", (*MENAGERIE, "walker2d", "humanoid"), one_core=False),
    "growth": Suite("dynamics", ("ur5e", "walker2d")),
}


def measure(suite, path):
    """Run one suite on one model, and print a line of JSON for each result. Needs a new process."""
    if SUITES[suite].one_core:
        host.use_one_core()
    if SUITES[suite].uses_jax:
        import jax

        jax.config.update("jax_enable_x64", True)
        host.forbid_fallback()
    module = importlib.import_module(f"benchmarks.{SUITES[suite].folder}.{suite}")
    for result in module.run(Path(path)):
        print(json.dumps(result._asdict()), flush=True)


def _python(code, *args, **env):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        cwd=Path(__file__).parent,
        env=host.environment(**env),
        stdout=subprocess.PIPE,
        text=True,
    )


def _device():
    """JAX's default device. Another process asks for it, since JAX would keep a GPU's memory."""
    code = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind)"
    return _python(code).stdout.strip().split(maxsplit=1)


def _folder_of(name):
    return MENAGERIE.get(name, name).split("/")[0]


def _path_of(name, menagerie):
    if name in GYMNASIUM:
        assets = metadata.distribution("gymnasium").locate_file("gymnasium/envs/mujoco/assets")
        return assets / f"{name}.xml"
    return Path(name) if name in PILES else menagerie / MENAGERIE.get(name, f"{name}/scene.xml")


def _chosen_runs(parser, args):
    """The suite, the model's name and its path, for each run that the arguments ask for."""
    menagerie = args.menagerie.resolve()
    robots = sorted(path.parent.name for path in menagerie.glob("*/scene.xml"))
    if not robots:
        parser.error(f"{menagerie} has no folder with a scene.xml")
    runs = [(suite, name) for suite in args.only for name in SUITES[suite].models or robots]
    if args.models:
        known = {_folder_of(name) for _, name in runs}
        if unknown := [name for name in args.models if _folder_of(name) not in known]:
            parser.error(f"no {', '.join(unknown)} here. Choose from: {', '.join(sorted(known))}")
        runs = [run for run in runs if _folder_of(run[1]) in map(_folder_of, args.models)]
    paths = {name: _path_of(name, menagerie) for _, name in runs}
    if missing := [str(p) for name, p in paths.items() if name not in PILES and not p.exists()]:
        parser.error(f"these models are missing: {', '.join(missing)}")
    return [(suite, name, paths[name]) for suite, name in runs]


def _measured(suite, path, cache):
    """The results of one run in a new process, and whether it finished."""
    worker = "import sys; from benchmarks import run; run.measure(*sys.argv[1:])"
    process = _python(worker, suite, path, KINEGRAD_CACHE_DIR=cache)
    lines = [line for line in process.stdout.splitlines() if line.startswith("{")]
    return [results.from_fields(json.loads(line)) for line in lines], process.returncode == 0


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("menagerie", type=Path, help="a folder laid out like MuJoCo Menagerie")
    parser.add_argument("--only", choices=SUITES, nargs="+", default=SUITES)
    parser.add_argument("--models", nargs="+", help="robots' folders, or other models' names")
    parser.add_argument("--write", action="store_true", help="store results and rewrite the page")
    parser.add_argument(
        "--resume",
        action="store_true",
        help="skip the runs that are stored for this version and machine",
    )
    return parser


def main():
    args = (parser := _parser()).parse_args()
    runs, (kind, device), version = _chosen_runs(parser, args), _device(), host.describe_version()
    stored, everything, crashed, refused = results.read(kind), [], [], set()
    with tempfile.TemporaryDirectory() as cache:  # empty, so that a first call compiles
        for suite, name, path in runs:
            if name in refused:
                continue
            machine = host.describe_machine(("jax", "llvmlite", "mujoco", *SUITES[suite].peers))
            provenance = Provenance(
                version, machine if kind == "cpu" else f"{device} and {machine}"
            )
            before, measured = stored.get(f"{suite} {name}", (None, []))
            if not (args.resume and before == provenance):
                measured, finished = _measured(suite, path, cache)
                if not finished:
                    crashed.append(f"{suite} {name}")
                elif args.write:
                    results.record(kind, provenance, f"{suite} {name}", measured)
            for result in measured:
                print(page.report(result), flush=True)
            everything += measured
            refused |= {r.model for r in measured if isinstance(r, Refusal)}
    if table := page.robot_table(everything):
        print(table)
    if args.write:
        page.write()
    if crashed:
        print(f"These runs failed: {', '.join(crashed)}")
    missed = [r.missed for r in everything] + [c.misses_median(everything) for c in results.CASES]
    return int(bool(crashed) or any(missed))


if __name__ == "__main__":
    sys.exit(main())
