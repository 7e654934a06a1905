"""What surrounds every stage of a compile: a status line, and a tuned interpreter.

The line appears on a terminal or in a notebook once a compile has lasted two seconds, and is gone
before the caller's code runs again. A long task, such as a fit, uses the same line between its
compiles. `KINEGRAD_PROGRESS=0` turns it off.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, Protocol

from kinegrad.compiler import interpreter

_DELAY = 2.0  # [s] of compiling, before the line appears
_REFRESH = 0.2  # [s]
# Under a user's `jit`, JAX works between our stages. A stage that follows another within this
# time [s] belongs to the same compile.
_LONGEST_GAP = 1.0


@contextlib.contextmanager
def stage(activity: str, name: str = "") -> Iterator[None]:
    """A stage of a compile, such as `stage("tracing", "step_kernel")`. Stages nest.

    name: that of the row function that it works on, if any.
    """
    with interpreter.tuned():
        if threading.current_thread() is threading.main_thread():
            with _report.showing(activity, name):
                yield
        else:  # the main thread goes on, and the terminal is its own
            yield


@contextlib.contextmanager
def task(describe: Callable[[], str]) -> Iterator[None]:
    """A long task, of which `describe` says how far it has come. Another thread calls that."""
    is_main = threading.current_thread() is threading.main_thread()
    with _report.describing(describe) if is_main else contextlib.nullcontext():
        yield


class _CompileReport:
    """The stages that the main thread is in, and how long their compile has lasted."""

    def __init__(self) -> None:
        self._stages: tuple[tuple[str, str], ...] = ()
        self._began = self._ended = -math.inf
        self._task: Callable[[], str] | None = None

    @contextlib.contextmanager
    def describing(self, task: Callable[[], str]) -> Iterator[None]:
        outer = self._task
        with contextlib.nullcontext() if outer or self._stages else self._compile():
            try:
                self._task = task
                yield
            finally:
                self._task = outer

    @contextlib.contextmanager
    def showing(self, activity: str, name: str) -> Iterator[None]:
        outer = self._stages
        with contextlib.nullcontext() if outer or self._task else self._compile():
            try:
                self._stages = (*outer, (activity, name))
                yield
            finally:
                self._stages = outer

    @contextlib.contextmanager
    def _compile(self) -> Iterator[None]:
        if monotonic() - self._ended > _LONGEST_GAP:
            self._began = monotonic()
        if (line := _open_line()) is None:
            yield
            return
        try:
            with _repeating(lambda: self._draw(line)):
                yield
        finally:
            with contextlib.suppress(Exception):  # as when the terminal has gone
                line.clear()
            self._ended = monotonic()

    def _draw(self, line: _StatusLine) -> None:
        stages, seconds = self._stages, monotonic() - self._began
        if stages and seconds >= _DELAY:
            # A kernel's outermost name is the one that its caller knows.
            activity, name = next((s for s in stages if s[1]), stages[-1])
            doing = f"{activity} {_in_words(name)}" if name else activity
            line.show(f"kinegrad is compiling ({seconds:.0f} s): {doing}")
        elif (describe := self._task) and seconds >= _DELAY:
            line.show(f"kinegrad is working ({seconds:.0f} s): {describe()}")


def _in_words(name: str) -> str:
    function, *derivatives = name.split(".")
    words = function.removesuffix("_kernel").replace("_", " ").strip()
    return "the derivative of " * bool(derivatives) + f"'{words}'"


@contextlib.contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` from a thread now and then, since XLA and LLVM keep the caller for seconds."""
    done, lock = threading.Event(), threading.Lock()

    def repeat() -> None:
        with contextlib.suppress(Exception):  # a broken display must not end a compile
            while not done.wait(_REFRESH):
                with lock:
                    if not done.is_set():
                        action()

    try:
        threading.Thread(target=repeat, name="kinegrad-progress", daemon=True).start()
        yield
    finally:
        done.set()
        with lock:
            pass


class _StatusLine(Protocol):
    def show(self, text: str) -> None: ...

    def clear(self) -> None: ...


def _open_line() -> _StatusLine | None:
    """Where the line would go, or None if nobody is watching or another display is running."""
    if os.environ.get("KINEGRAD_PROGRESS") == "0":
        return None
    with contextlib.suppress(Exception):  # `sys.stderr` may be anything, or closed
        ipython: Any = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            return _NotebookLine()
        # While one of rich's progress bars or spinners is live, it stands in for `sys.stderr`.
        if sys.stderr.isatty() and not hasattr(sys.stderr, "rich_proxied_file"):
            return None if os.environ.get("TERM") == "dumb" else _TerminalLine()
    return None


class _TerminalLine:
    """What is printed meanwhile, such as a warning, appears above it."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._live = Live(
            console=Console(file=sys.stderr),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )

    def show(self, text: str) -> None:
        from rich.text import Text

        if not self._live.is_started:
            self._live.start()
            self._live.console.show_cursor()  # which a process that is killed would leave hidden
        self._live.update(Text(text, "dim", no_wrap=True, overflow="ellipsis"), refresh=True)

    def clear(self) -> None:
        self._live.stop()


class _NotebookLine:
    """An output of the cell that is updated in place, which needs no widgets."""

    def __init__(self) -> None:
        self._display: Any = sys.modules["IPython.display"].display
        self._output: Any = None

    def show(self, text: str) -> None:
        if self._output is None:
            self._output = self._display({"text/plain": text}, raw=True, display_id=True)
        else:
            self._output.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        if self._output is not None:
            self._output.update({"text/plain": "", "text/html": ""}, raw=True)


_report = _CompileReport()
