import gc
import io
import os
import queue
import select
import sys
import threading
import types

import jax.numpy as jnp
import pytest
from rich.console import Console

from kinegrad.compiler import kernel, progress
from kinegrad.compiler.cpu import native
from kinegrad.compiler.executables import stored_jit

pty = pytest.importorskip("pty")
ERASE_LINE = "\x1b[2K"


class Terminal:
    def __init__(self):
        self._screen, keyboard = pty.openpty()
        self.file, self.text = open(keyboard, "w"), ""  # noqa: SIM115

    def read(self, until=None):
        """All that it has received, once that holds `until`."""
        while select.select([self._screen], [], [], 30 * bool(until and until not in self.text))[0]:
            self.text += os.read(self._screen, 4096).decode()
        assert not until or until in self.text
        return self.text

    def close(self):
        self.file.close()
        os.close(self._screen)


@pytest.fixture(autouse=True)
def _at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(progress, "_DELAY", 0.0)
    monkeypatch.setattr(progress, "_REFRESH", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("KINEGRAD_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KINEGRAD_PROGRESS", raising=False)


@pytest.fixture
def attach(monkeypatch):
    """Call this to put stderr on a terminal. A fixture cannot, since pytest then resets it."""
    terminal = Terminal()
    yield lambda: monkeypatch.setattr(sys, "stderr", terminal.file) or terminal
    terminal.close()


def slow_to_trace(wait):
    def my_filter(x):
        wait()
        return jnp.cos(3.25 * x)

    return kernel(my_filter)


def linger():
    threading.Event().wait(0.1)


def test_a_long_task_says_how_far_it_is_between_its_compiles(attach):
    terminal, steps = attach(), ["first half"]
    with progress.task(lambda: steps[-1]):
        terminal.read(until="s): first half")
        with progress.stage("tracing"):
            terminal.read(until="s): tracing")
        steps.append("second half")
        terminal.read(until="s): second half")
    assert terminal.read().endswith(ERASE_LINE)


def test_a_terminal_names_each_stage_and_is_then_cleared(attach, monkeypatch):
    terminal, source = attach(), native.source

    def slow_source(row, *args):
        if row.name == "my_filter":
            terminal.read(until="s): generating code for 'my filter'")
        return source(row, *args)

    monkeypatch.setattr(native, "source", slow_source)
    stored_jit(slow_to_trace(lambda: terminal.read(until="s): tracing 'my filter'")))(0.5)
    assert terminal.read().endswith(ERASE_LINE)
    assert sys.stderr is terminal.file


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_clears_the_line_and_resumes_the_collector(error, attach):
    terminal = attach()

    def fail():
        assert not gc.isenabled()
        terminal.read(until="compiling")
        print("a warning", file=sys.stderr)
        raise error

    with pytest.raises(error):
        slow_to_trace(fail)(0.5)
    assert f"{ERASE_LINE}a warning\r\n" in terminal.read()
    assert terminal.text.endswith(ERASE_LINE)
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        slow_to_trace(lambda: None)(0.5)
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("reason", ["short", "variable", "thread", "spinner"])
def test_a_terminal_is_left_alone(reason, attach, monkeypatch):
    terminal, run = attach(), slow_to_trace(linger)
    if reason == "short":
        monkeypatch.setattr(progress, "_DELAY", 1e6)
    if reason == "variable":
        monkeypatch.setenv("KINEGRAD_PROGRESS", "0")
    if reason == "thread":
        (thread := threading.Thread(target=run, args=(0.5,))).start()
        thread.join()
    elif reason == "spinner":
        with Console(stderr=True).status("busy", refresh_per_second=1):
            run(0.5)
    else:
        run(0.5)
    assert "kinegrad" not in terminal.read()
    assert bool(terminal.text) == (reason == "spinner")


def test_a_pipe_gets_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", pipe := io.StringIO())
    slow_to_trace(linger)(0.5)
    assert not pipe.getvalue()


def test_a_notebook_gets_one_output_that_ends_empty(monkeypatch):
    shown, outputs = queue.Queue(), []

    def display(data, raw, display_id):
        outputs.append(output := types.SimpleNamespace())
        output.update = lambda data, raw: (vars(output).update(data=data), shown.put(data))
        output.update(data, raw)
        return output

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))

    with progress.stage("generating code for", "step_kernel.tangent"):
        for _ in range(2):
            assert "code for the derivative of 'step'" in shown.get(timeout=30)["text/plain"]
    (output,) = outputs
    assert not any(output.data.values())
