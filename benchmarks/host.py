"""The machine, its cores and child processes.

Importing this loads only the standard library, so that a script can choose its cores before another
library starts threads.
"""

import gc
import os
import platform
import re
import subprocess
import sys
import warnings
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def describe_machine(packages=("jax", "mujoco", "llvmlite")):
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", info, re.MULTILINE))
    name = fields.get("model name", "A processor")
    if "cpu family" in fields:  # virtual machines give several generations the same name
        name += f", family {fields['cpu family']} model {fields['model']}"
    width = "AVX-512" if "avx512f" in info else "AVX2" if "avx2" in info else platform.machine()
    versions = ", ".join(f"{p} {metadata.version(p)}" for p in packages)
    return f"{name} ({width}); Python {platform.python_version()}, {versions}"


def describe_version():
    """The last commit that changed the package, or its version number outside a checkout."""

    def git(*args):
        command = ["git", *args, "--", "kinegrad"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)

    try:
        commit, changes = git("log", "-1", "--format=%h"), git("status", "--porcelain")
    except (OSError, subprocess.CalledProcessError):
        return f"version {metadata.version('kinegrad')}"
    return f"commit {commit.strip()}" + " with changes" * bool(changes)


def forbid_fallback():
    """Make it an error for a kernel to run on XLA on a CPU, so that no such time is recorded."""
    import kinegrad as kg

    if os.environ.get("KINEGRAD_BACKEND", "").lower() == "xla":
        sys.exit("KINEGRAD_BACKEND is xla, but the benchmarks time the native path.")
    warnings.filterwarnings("error", ".*XLA", kg.KinegradWarning)


def use_one_core():
    """Call this before importing JAX or NumPy, since only threads that start later inherit it."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def environment(**variables):
    """An environment with these variables, in which a child process can import this package."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return os.environ | variables | {"PYTHONPATH": path}


def run_module(module, *args, prefix=(), python_flags=(), **variables):
    """Run a benchmark's module in a new process, and return what it prints.

    prefix: the words before `python`, such as a call of `taskset`.
    variables: more environment variables.
    """
    command = [*prefix, sys.executable, *python_flags, "-m", module, *map(str, args)]
    return subprocess.check_output(command, env=environment(**variables), text=True)


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
