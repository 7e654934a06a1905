"""Starts the `kinegrad` command, and ends it on Ctrl-C.

It lies outside the package so that it runs before JAX is imported. A `KeyboardInterrupt` would not
do: imports turn it into other errors, and Python drops one raised in a collector's callback.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

_SHOW_CURSOR = b"\x1b[?25h\n"  # which a progress bar hides


def main() -> int:
    unfinished: set[Path] = set()

    def stop(*_: object) -> None:
        for path in [*unfinished]:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError, RuntimeError):  # a write may be under way
            sys.stdout.flush()
        os.write(2, (_SHOW_CURSOR if os.isatty(2) else b"") + b"kinegrad: interrupted\n")
        os._exit(130)

    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a background job
        signal.signal(signal.SIGINT, stop)
    from kinegrad import archives, cli

    unfinished = archives.UNFINISHED
    return cli.main()
