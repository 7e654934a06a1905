"""A kernel's machine code: several object files, assembled on other cores while it is generated."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from kinegrad.compiler import cache, interpreter
from kinegrad.compiler.cpu import machine

T = TypeVar("T")
ObjectCode = tuple[list[str], bytes]  # an object file, after the symbols that others use

_MAX_THREADS = 7  # more would wait for the generator, which is Python
_builds: dict[str, Build] = {}


def spare_cores() -> int:
    """One for each core but that of the caller, who joins in once it has to wait."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) - 1, 1), _MAX_THREADS)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(spare_cores(), "kinegrad-llvm")


def in_background(job: Callable[[], T]) -> Callable[[], T]:
    """Start a job on a spare core. Call the result once, to wait for it."""
    try:
        future = _pool().submit(job)
    except RuntimeError:  # Python closes every pool when the main thread ends
        return job
    return lambda: job() if future.cancel() else future.result()


@dataclass(eq=False)
class _ObjectFile:
    symbols: list[str]  # those that later files and callers use
    code: Future[bytes] | bytes
    assemble: Callable[[], bytes] | None = None

    def take_over(self) -> None:
        """Assemble it in this thread, unless another has begun to."""
        code, assemble = self.code, self.assemble
        if isinstance(code, Future) and assemble and code.cancel():
            self.code = assemble()

    def wait(self) -> bytes:
        self.take_over()
        code = self.code
        self.code = done = code.result() if isinstance(code, Future) else code
        self.assemble = None
        return done


@dataclass(eq=False)
class Build:
    """The code of a kernel, a shared callee or a program. Each file may call those before it."""

    entry: str  # its name in the cache, which also makes its symbols unique
    target: machine.Target
    callees: list[Build] = field(default_factory=list)
    files: list[_ObjectFile] = field(default_factory=list)
    scratch_bytes: int = 0
    cost: int = 0  # a rough count of the instructions in one call
    is_stored: bool = False
    address: int | None = None  # of the last symbol, once it is loaded

    def symbol(self, name: str) -> str:
        return f"{name}_{self.entry[:20]}"

    @property
    def functions(self) -> tuple[str, str]:
        """A kernel's symbols: for the work that all rows share, and for one block of rows."""
        return self.symbol("prepare"), self.symbol("block")

    def entry_points(self, *symbols: str) -> list[str]:
        """Those of the last module. XLA calls its `handler`, which a library does not have."""
        return [*symbols] if self.target.library else [*symbols, "handler"]

    def add(self, text: str, symbols: list[str]) -> None:
        """Start to assemble a module."""
        assemble = functools.partial(machine.assemble, text, self.target)
        try:
            self.files.append(_ObjectFile(symbols, _pool().submit(assemble), assemble))
        except RuntimeError:  # Python closes every pool when the main thread ends
            self.files.append(_ObjectFile(symbols, assemble()))

    def object_files(self) -> Iterator[_ObjectFile]:
        """Those that are still to be loaded, with the callees' first."""
        for callee in self.callees:
            yield from callee.object_files()
        yield from self.files

    def _wait(self) -> list[ObjectCode]:
        for file in reversed([*self.object_files()]):  # the pool works from the other end
            file.take_over()
        return [(file.symbols, file.wait()) for file in self.files]

    def _store(self, files: list[ObjectCode]) -> None:
        if not self.is_stored:
            callees = [(callee.entry, callee.scratch_bytes) for callee in self.callees]
            cache.write(self.entry, pickle.dumps((callees, files, self.scratch_bytes, self.cost)))
            self.is_stored = True

    def code(self) -> dict[str, list[ObjectCode]]:
        """Wait for the code of a library, and store it. Gives the callees' too, by entry."""
        self._store(files := self._wait())
        return {k: x for callee in self.callees for k, x in callee.code().items()} | {
            self.entry: files
        }

    def load(self) -> int:
        """Wait for the code, store it, link it into this process, and give its entry point."""
        files = self._wait()
        for callee in self.callees:
            callee.load()
        with machine.LOCK:
            if self.address is None:
                self._store(files)
                addresses = [machine.load(code, symbols, export=True) for symbols, code in files]
                self.address, self.files = addresses[-1][-1], []
            return self.address


def find(entry: str, target: machine.Target) -> Build | None:
    """The build with this name, from this process or from the cache."""
    if entry not in _builds and (stored := cache.read(entry)):
        expected, files, scratch_bytes, cost = pickle.loads(stored)
        callees = [callee for name, _ in expected if (callee := find(name, target))]
        # A callee may have been evicted, or made anew. It must fit the frame that this code has.
        if [(callee.entry, callee.scratch_bytes) for callee in callees] == expected:
            objects = [_ObjectFile(*file) for file in files]
            build = Build(entry, target, callees, objects, scratch_bytes, cost, is_stored=True)
            _builds.setdefault(entry, build)
    return _builds.get(entry)


def obtain(entry: str, target: machine.Target, generate: Callable[[Build], object]) -> Build:
    """`find`, or else a new build, to which `generate` adds its modules.

    Stored code is loaded at once, so that XLA can still take over if it cannot be linked.
    """
    if build := find(entry, target):
        if build.is_stored and not target.library:
            build.load()
        return build
    build = Build(entry, target)
    interpreter.on_roomy_stack(lambda: generate(build))
    return _builds.setdefault(entry, build)
