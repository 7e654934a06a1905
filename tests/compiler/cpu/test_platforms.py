"""Link the runtime and kernels for other platforms, and run the linked code here.

`foreign/link.py` links in a child process, so that an abort fails one test. `foreign/run.c` then
runs what it linked: under qemu for AArch64, and directly for x86-64.
"""

import contextlib
import functools
import itertools
import pickle
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiler.cpu.test_targets import falling
from compiler.random_programs import random_program, random_rows

import kinegrad as kg
from kinegrad.compiler import kernel
from kinegrad.compiler.cpu import builds, machine, native, runtime
from kinegrad.compiler.cpu.machine import Target
from kinegrad.compiler.frontend.program import ArrayType
from kinegrad.compiler.frontend.row_function import RowFunction
from kinegrad.compiler.frontend.tracing import spec_of
from kinegrad.compiler.frontend.translation import to_program
from kinegrad.compiler.ir.graph import dtype_code
from kinegrad.compiler.ir.grid import lay_out
from kinegrad.compiler.passes.allocation import stored_dtype
from kinegrad.compiler.programs import driver
from kinegrad.compiler.rules.elementwise import _LIBRARY_FUNCTIONS

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)

FOREIGN = Path(__file__).parent / "foreign"
TARGETS = {
    "macos arm64": Target("arm64-apple-darwin23.0.0", "apple-m1", ""),
    "windows x86-64": Target("x86_64-pc-windows-msvc", "x86-64", "+avx2,+fma"),
    "linux aarch64": Target("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"),
    "macos x86-64": Target("x86_64-apple-darwin22.0.0", "x86-64", "+avx2,+fma"),
    "linux aarch64 with sve": Target("aarch64-unknown-linux-gnu", "neoverse-v1", "+sve,+lse"),
    "windows x86-64 with sse2": Target("x86_64-pc-windows-msvc", "x86-64", "+sse2"),
}


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


def stored(x):
    return np.asarray(x).astype(stored_dtype(dtype_code(x.dtype)))


@contextlib.contextmanager
def as_text():
    """New builds keep the text of their modules in place of object code."""
    with (
        mock.patch.object(machine, "assemble", lambda text, _: text),
        mock.patch.object(builds, "find", lambda *_: None),
        mock.patch.object(builds, "_builds", {}),
    ):
        yield


class Call:
    """`fn(shared, row)` for each of `rows`, as one kernel."""

    def __init__(self, fn, shared, rows):
        flat, tree = jax.tree.flatten((shared, rows))
        self.flat = [*map(jnp.asarray, flat)]
        self.axes = tuple((k >= len(jax.tree.leaves(shared)),) for k in range(len(flat)))
        pairs = zip(self.flat, self.axes, strict=True)
        specs = [spec_of(x[0] if batched else x) for x, (batched,) in pairs]
        jaxpr = jax.make_jaxpr(lambda *xs: fn(*tree.unflatten(xs)))(*specs)
        self.row, self.count = RowFunction(lambda: (jaxpr, None), specs), len(self.flat[-1])
        self.on_host = jax.tree.leaves(jax.vmap(kernel(fn), (None, 0))(shared, rows))
        self.float_bytes = max(y.dtype.itemsize for y in self.on_host)
        self.sources = {}

    def lanes(self, target):
        return target.lanes(self.float_bytes) if self.count > 1 else 1

    def modules(self, target):
        """The text and the symbols of each, in the order of loading. The last has the handler."""
        lanes = self.lanes(target)
        if (key := (lanes, target.vector_bytes, target.panel_vectors)) not in self.sources:
            layout = lay_out((self.count,), self.axes, [s.size for s in self.row.inputs], lanes)
            build = builds.Build(f"{id(self):020x}", target)
            with as_text():
                build.add(native.source(self.row, layout, lanes, build), ["handler"])
            self.sources[key] = [(file.wait(), file.symbols) for file in build.object_files()]
        return self.sources[key]

    def request(self):
        operands = [stored(x) for x in self.flat if x.size]
        header = words(self.count, len(operands), len(self.on_host))
        sizes = words(*(stored(y).nbytes for y in self.on_host))
        return header + b"".join(words(x.nbytes) + x.tobytes() for x in operands) + sizes


class ProgramCall(Call):
    """`fn(*args)` in float64, as one program."""

    def __init__(self, fn, *args):
        self.flat, self.count, self.float_bytes = [*map(jnp.asarray, args)], 2, 8
        self.program, self.on_host = to_program(jax.make_jaxpr(fn)(*args)), jax.jit(fn)(*args)

    def modules(self, target):
        given, results = (
            [ArrayType(x.shape, x.dtype) for x in xs] for xs in (self.flat, self.on_host)
        )
        build = builds.Build(f"{id(self):020x}", target)
        with (
            as_text(),
            mock.patch.object(machine, "host", lambda: target),
            mock.patch.object(native, "_load_runtime", lambda: None),
        ):
            driver.generate(self.program, given, [True] * len(given), results, build)
        return [(file.wait(), file.symbols) for file in build.object_files()]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    """Gives the command that runs linked code for a target."""

    @functools.cache
    def build(compiler, *flags):
        program = tmp_path_factory.mktemp("foreign") / "run"
        sources = [FOREIGN / "run.c", "-I", jax.ffi.include_dir(), "-lm", "-pthread"]
        subprocess.run([compiler, "-static", *flags, *sources, "-o", program], check=True)
        return program

    def command(target):
        is_arm = not target.triple.startswith("x86")
        compiler, *emulator = ["aarch64-linux-gnu-gcc", "qemu-aarch64"] if is_arm else ["gcc"]
        if not all(map(shutil.which, [compiler, *emulator])):
            pytest.skip(f"needs {' and '.join([compiler, *emulator])}")
        if not is_arm and not {*target.features.split(",")} <= {
            *machine.host().features.split(",")
        }:
            pytest.skip("this processor cannot run it")
        return [*emulator, build(compiler, *["-DWINDOWS"] * target.is_windows)]

    return command


def output_of(command, given):
    done = subprocess.run(command, input=given, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return done


def linked(target, calls):
    runtimes = [runtime.module(n) for n in {1, *(call.lanes(target) for call in calls)}]
    work = pickle.dumps((target, runtimes, [call.modules(target) for call in calls]))
    # With no limit on its stack, a process maps memory far from where the runner will have its own.
    unlimited = ["sh", "-c", 'ulimit -s "$(ulimit -Hs)"; exec "$@"', "sh"]
    return output_of([*unlimited, sys.executable, FOREIGN / "link.py", *kg.__path__], work).stdout


def check_against_host(target, calls, runner, tolerances):
    """Gives the lines that the runner logged."""
    given = linked(target, calls) + b"".join(call.request() for call in calls)
    done, offset = output_of(runner(target), given), 0
    for call in calls:
        for expected in map(stored, call.on_host):
            found = np.frombuffer(done.stdout, expected.dtype, expected.size, offset)
            tolerance, offset = tolerances[call.float_bytes], offset + expected.nbytes
            np.testing.assert_allclose(found.reshape(expected.shape), expected, *[tolerance] * 2)
    assert offset == len(done.stdout)
    return done.stderr.decode().splitlines()


def every_library_call(matrix, x):
    """Also a table, a dense product and integers. Its angles are too large for the polynomials."""
    binary = [jax.lax.atan2, jax.lax.nextafter, jax.lax.pow, jax.lax.rem]
    unary = [getattr(jax.lax, name) for name in _LIBRARY_FUNCTIONS]
    unary = [f for f in unary if f not in binary] + [jnp.floor, jnp.ceil, jnp.rint]
    values = [f(x[0] + (f is jax.lax.acosh)) for f in unary] + [f(x[0], x[1]) for f in binary]
    picked = jnp.asarray(np.linspace(1, 2, 50), x.dtype)[(50 * x[2]).astype(jnp.int32) // 2]
    product = matrix @ (matrix.T * x[3])
    return jnp.stack([*values, picked, jnp.sin(2.0**24 * x[4])]), product, x[0] < x[1]


@functools.cache
def library_calls():
    rng = np.random.default_rng(0)
    return [
        Call(every_library_call, rng.normal(size=(24, 24)).astype(t), rng.random((n, 5)).astype(t))
        for t, n in [(np.float64, 301), (np.float32, 301), (np.float64, 1)]
    ]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.slow_after(3)
def test_the_runtime_and_every_library_call_link_and_run(name, runner):
    log = check_against_host(TARGETS[name], library_calls(), runner, {8: 1e-12, 4: 2e-5})
    assert {"helper", "import malloc", "import erfc", "import erfcf", "import sin"} <= {*log}
    assert ("import madvise" in log) == TARGETS[name].is_linux


@pytest.mark.parametrize("name", [*TARGETS][:4])
@pytest.mark.slow_after(1)
def test_a_program_links_and_runs(name, runner):
    @kernel
    def orbit(x):
        return jax.lax.fori_loop(0, 300, lambda _, y: jnp.sin(y) / 2 + x, x)

    def fn(x, order):
        def turn(k, y):
            moved = jax.vmap(orbit)(y[order]) - jnp.exp(-y.max())
            return jax.lax.cond(k == 1, jnp.flip, lambda z: z * np.linspace(1, 2, len(z)), moved)

        y = jax.lax.fori_loop(0, 3, turn, x)
        return y, y.argmin()

    rng = np.random.default_rng(0)
    calls = [ProgramCall(fn, rng.random(301), rng.permutation(301))]
    assert "helper" in check_against_host(TARGETS[name], calls, runner, {8: 1e-12})


def test_a_large_stack_frame_finds_its_probe_on_windows(runner):
    def crowded(_, x):
        values = [*itertools.accumulate([x] * 180)]  # all of them live at once, in over 4 KiB
        return functools.reduce(lambda y, value: value / y, reversed(values))

    calls = [Call(crowded, (), np.linspace(1, 2, 9))]
    log = check_against_host(TARGETS["windows x86-64"], calls, runner, {8: 1e-12})
    assert "import __chkstk" in log


@functools.cache
def physics_calls():
    m, data = falling()
    assert 0 < sum(d.ncon > 0 for d in data) < len(data)

    def step_and_gradient(sys, state):
        def speed(qpos, qvel, ctrl):
            after = kg.step(sys, state.replace(qpos=qpos, qvel=qvel), ctrl)
            return jnp.sum(jnp.sin(after.qvel)), (after.qpos, after.qvel)

        return jax.grad(speed, (0, 1, 2), has_aux=True)(state.qpos, state.qvel, state.ctrl)

    def call(x64):
        with jax.enable_x64(x64):
            sys = kg.load(m)
            states = [kg.State.from_mujoco(sys, d) for d in data]
            return Call(step_and_gradient, sys, jax.tree.map(lambda *x: np.stack(x), *states))

    return [call(True), call(False)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TARGETS][:4])
def test_a_step_with_contact_and_its_gradient_equal_those_of_the_host(name, runner):
    # Fused multiplications round differently, and the contact's stiffness amplifies that.
    check_against_host(TARGETS[name], physics_calls(), runner, {8: 1e-9, 4: 2e-3})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["macos arm64", "linux aarch64 with sve"])
def test_random_programs_equal_those_of_the_host(name, runner):
    check_against_host(TARGETS[name], random_calls(), runner, {8: 1e-11, 4: 2e-4})


@functools.cache
def random_calls():
    def call(seed, dtype):
        program = random_program(rng := np.random.default_rng(seed))
        rows = random_rows(rng, 19, dtype), random_rows(rng, 19, dtype)
        return Call(lambda _, row: program(*row), (), rows)

    return [call(seed, dtype) for seed, dtype in enumerate([np.float64, np.float32] * 3)]
