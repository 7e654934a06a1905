"""`live`: the threads of a live view, and the handle that the user holds."""

from __future__ import annotations

import atexit
import builtins
import collections
import contextlib
import inspect
import math
import numbers
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from kinegrad import checks
from kinegrad.dynamics.model.state import State, checked
from kinegrad.errors import ArgumentError
from kinegrad.numerics.jax_shims import is_tracer
from kinegrad.view.dashboard.plant import SimulatedPlant, default_start
from kinegrad.view.dashboard.snippet import tuned_values_call
from kinegrad.view.dashboard.subject import Subject

_FRAME_PERIOD = 0.04  # [s]
_REST = 9  # times as long as a frame took, so that drawing needs at most a tenth of the time
_CALLS_KEPT = 1024  # between two frames


class LiveView:
    """A page that is being served, from `live`. As a cell's result, a notebook shows it.

    url: its address, on 127.0.0.1. Use `close`, or a `with` block.
    """

    def __init__(self, controller: Subject, state: State, simulate: bool, port: int) -> None:
        from kinegrad.view.dashboard.page import LivePage  # viser and trimesh are slow to import

        self._controller, self._latest = controller, (state, controller)
        self._shape, self._x64 = state.qpos.shape, jax.config.read("jax_enable_x64")
        self._calls: collections.deque[tuple[float, int]] = collections.deque(maxlen=_CALLS_KEPT)
        self._closing, self._ended = threading.Event(), threading.Event()
        self._errors: list[Exception] = []
        self._lock, self._was_awaited = threading.Lock(), False
        self._plant = plant = SimulatedPlant(controller, state) if simulate else None
        self._page = LivePage(controller, state, plant, port, self._guarded)
        self.url = self._page.server.url
        self._threads = [self._start("drawing", self._draw)]
        if plant:
            self._threads.append(self._start("plant", lambda: plant.run(self._report_simulated)))
        atexit.register(self.close)

    @property
    def state(self) -> State:
        """The last state that was simulated or fed."""
        return self._latest[0]

    @property
    def code(self) -> str:
        """A call of `controller.tune` with every value that has been tuned, as Python to paste."""
        return tuned_values_call(self._controller)

    def feed(self, state: State) -> None:
        """Show this state of your own plant, with the controller's plan, call time and health.

        It only hands the state over, so call it in every cycle. The view's own simulation ends.
        """
        if not isinstance(state, State) or state.qpos.shape != self._shape:
            checks.check_type("state", state, State, "sys.state(qpos=..., qvel=...)")
            checks.check_shape("state.qpos", state.qpos, self._shape)
        if is_tracer(state.qpos):
            raise ArgumentError("feed needs the state's values. Call it outside jit and vmap.")
        if self._plant:
            with self._lock:
                self._plant.stop()
                self._plant = None
        self._report(state, self._controller)

    def wait(self, seconds: float | None = None) -> None:
        """Block until Ctrl-C, `close`, or the end of `seconds`. It raises any error of the view."""
        is_time = isinstance(seconds, numbers.Real) and float(seconds) >= 0
        if seconds is not None and not is_time:
            raise ArgumentError(f"seconds must be None or a number of at least 0, not {seconds!r}.")
        end, self._was_awaited = time.monotonic() + (math.inf if seconds is None else seconds), True
        with contextlib.suppress(KeyboardInterrupt):  # on Windows, only between two waits
            while (left := end - time.monotonic()) > 0 and not self._ended.wait(min(left, 0.2)):
                pass
        self._raise_error()

    def close(self) -> None:
        """End the threads and free the port. The controller keeps its tuned values.

        It raises any error of the view that `wait` has not.
        """
        with self._lock:
            was_closing = self._closing.is_set()
            self._closing.set()
            if self._plant:
                self._plant.stop()
        if not was_closing:
            atexit.unregister(self.close)
            for thread in self._threads:
                thread.join()
            self._page.server.close()
            self._ended.set()
        self._raise_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LiveView({'closed' if self._closing.is_set() else self.url})"

    def _repr_html_(self) -> str | None:
        if self._closing.is_set():
            return None
        style = "width:100%;height:600px;border:none"
        frame = f'<iframe src="{self.url}" allow="clipboard-write" style="{style}"></iframe>'
        return f'<div>{frame}<a href="{self.url}" target="_blank">{self.url}</a></div>'

    def _report(self, state: State, source: Subject) -> None:
        self._latest = state, source
        self._calls.append((source.call_time, source.health))

    def _report_simulated(self, state: State, twin: Subject) -> None:
        with self._lock:
            if self._plant:
                self._report(state, twin)

    def _draw(self) -> None:
        rest = 0.0
        while not self._closing.wait(rest):
            began, work = time.perf_counter(), time.thread_time()
            calls = [self._calls.popleft() for _ in range(len(self._calls))]
            self._page.update(*self._latest, calls, is_simulated=self._plant is not None)
            spare = _FRAME_PERIOD - (time.perf_counter() - began)
            rest = max(spare, min(_REST * (time.thread_time() - work), 1.0))

    def _start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            with self._guarded():
                work()

        thread = threading.Thread(target=run, name=f"kinegrad-live-{name}", daemon=True)
        thread.start()
        return thread

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """For all work in another thread. An error never reaches `feed`, whose loop must go on."""
        try:
            with jax.enable_x64(self._x64):  # the caller may have set it for its own thread only
                yield
        except Exception as error:
            print(f"The live view failed:\n{traceback.format_exc()}", end="", file=sys.stderr)
            self._errors.append(error)
            self._ended.set()
            self._page.show_error(error)

    def _raise_error(self) -> None:
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def _outlive_script(self) -> None:
        has_crashed = hasattr(sys, "last_value")
        if self._plant and not (self._ended.is_set() or self._was_awaited or has_crashed):
            print(f"The live view stays at {self.url} until Ctrl-C.", file=sys.stderr)
            self.wait()


def _is_script(caller: Any) -> bool:
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect or hasattr(builtins, "__IPYTHON__")
    return caller.f_globals.get("__name__") == "__main__" and not is_interactive


def live(
    controller: Subject, *, state: State | None = None, simulate: bool = True, port: int = 8080
) -> LiveView:
    """Serve a page on which to watch an `mpc.Controller` and tune it. See docs/tuning.md.

    It compiles what it needs, prints the page's address, and returns. A script that ends while
    the view simulates waits for Ctrl-C.

    state: where the plant starts. By default a walk's stance, the keyframe "home", or `qpos0`.
    simulate: whether to simulate the plant until the view is fed a state. A copy of the controller
        runs that plant, so yours is only ever tuned, and is free for your own loop.
    port: on 127.0.0.1. If it is taken, or 0, a free one is used.
    """
    if not hasattr(controller, "_probe_") or inspect.isclass(controller):
        raise ArgumentError(
            f"controller must be an mpc.Controller, not {type(controller).__name__}. To look at "
            "states, use view.replay(sys, states)."
        )
    if not isinstance(port, numbers.Integral) or not 0 <= port < 2**16:
        raise ArgumentError(f"port must be a whole number from 0 to 65535, not {port!r}.")
    if state is None:
        state = default_start(controller.sys, controller._probe_())
    state = checked(controller.sys.structure, state)
    if is_tracer(state.qpos) or not all(np.isfinite(x).all() for x in jax.tree.leaves(state)):
        raise ArgumentError("state must be finite, and not traced by jit or vmap.")
    view = LiveView(controller, state, bool(simulate), int(port))
    print(f"Live view: {view.url}", file=sys.stderr, flush=True)
    if _is_script(sys._getframe(1)):
        # `atexit` would be too late: by then Python has shut down the pools of threads.
        threading._register_atexit(view._outlive_script)
    return view
