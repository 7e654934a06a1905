"""Spare a compile the costs that CPython adds to deep, threaded code with many objects."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A thread that runs LLVM needs the GIL back after each of some twenty calls for one module.
_SWITCH_INTERVAL = 2e-4  # [s]
_COLLECTION_DELAY = 0.06  # [s] in which the caller can get from Python into native code
_FROZEN_BY_PYTHON = 2000  # objects: more than those that some versions freeze as they start


class _Settings:
    """Process-wide, so the first compile to begin changes them, and the last restores them."""

    def __init__(self) -> None:
        self._lock, self._users = threading.RLock(), 0
        self._collects, self._interval = False, 0.0
        self._unpaused = 0  # compiles beside which another thread has deadlines

    @contextlib.contextmanager
    def tuned(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._collects, self._interval = gc.isenabled(), sys.getswitchinterval()
            self._users += 1
        try:
            gc.disable()
            sys.setswitchinterval(min(self._interval, _SWITCH_INTERVAL))
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    sys.setswitchinterval(self._interval + 1e-7)  # it rounds down to microseconds
                    if self._collects:
                        gc.enable()

    @contextlib.contextmanager
    def without_pauses(self) -> Iterator[None]:
        with self.tuned():
            with self._lock:
                self._unpaused += 1
            try:
                yield
            finally:
                with self._lock:
                    self._unpaused -= 1
                _promote_all()

    def collect(self) -> None:
        if self._collects and not self._unpaused:
            gc.collect(1)


def _promote_all() -> None:
    """Move every object to the oldest generation unseen, or freeze it if the program does so."""
    freezes = gc.get_freeze_count() > _FROZEN_BY_PYTHON
    gc.freeze()
    if not freezes:
        gc.unfreeze()


_settings = _Settings()


def tuned() -> contextlib.AbstractContextManager[None]:
    """Hand the GIL over sooner, and pause the cyclic collector, which would rescan every object."""
    return _settings.tuned()


def without_pauses() -> contextlib.AbstractContextManager[None]:
    """`tuned`, for a compile beside a control loop. Its garbage waits for a full collection.

    Collecting it, during the compile or just after, would hold the GIL for tenths of a second.
    """
    return _settings.without_pauses()


@contextlib.contextmanager
def collecting_meanwhile() -> Iterator[None]:
    """Inside `tuned`, catch up on the collection of garbage while native code keeps the caller."""
    timer = threading.Timer(_COLLECTION_DELAY, _settings.collect)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def on_roomy_stack(fn: Callable[[], T]) -> T:
    """`fn()`, with room for a thousand frames in one block of memory.

    CPython keeps frames in blocks of 16 kB, and unmaps a block as soon as its first frame returns.
    A trace crosses their edges some 30,000 times. This function's own frame is just over half of
    512 kB, so it gets a block of that size, and leaves the rest to its callees.
    """
    return fn()


on_roomy_stack.__code__ = on_roomy_stack.__code__.replace(co_stacksize=2**15)
