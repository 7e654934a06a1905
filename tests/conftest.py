import gc
import importlib
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import jax
import pytest

# Most of the suite's time goes on compiling, which these settings shorten. They leave the native
# kernels as users get them.
gc.set_threshold(100_000)
_OLDER_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _OLDER_EMITTERS)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)

_SLOW_SEEDS = 4  # of a test over random seeds, after its quick ones. The others are long.


def pytest_configure(config):
    """Start from an empty kernel cache, shared by the workers, unless one is named."""
    if "KINEGRAD_CACHE_DIR" not in os.environ:
        folder = os.environ["KINEGRAD_CACHE_DIR"] = tempfile.mkdtemp(prefix="kinegrad-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if limit := item.get_closest_marker("slow_after"):
            cases[item.function] += 1
            if cases[item.function] > limit.args[0]:
                item.add_marker("slow")
            if "seed" in item.fixturenames and cases[item.function] > limit.args[0] + _SLOW_SEEDS:
                item.add_marker("long")
        if item.get_closest_marker("long"):
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    yield
    jax.clear_caches()


@pytest.fixture
def use_xla(monkeypatch):
    """Call this to run every later kernel of the test on XLA."""

    def switch():
        monkeypatch.setenv("KINEGRAD_BACKEND", "xla")
        jax.clear_caches()

    yield switch
    jax.clear_caches()


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a module of `benchmarks/`, such as "dynamics.impacts"."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return lambda name: importlib.import_module(f"benchmarks.{name}")
