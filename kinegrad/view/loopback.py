"""A viser server that only this machine can reach, and only its own page can talk to."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import rich
import viser

_HOST = "127.0.0.1"
_LOOPBACK_NAMES = (_HOST, "localhost", "::1")  # a tunnel such as ssh's may end at any of them

_console_lock = threading.Lock()  # guards rich's global console, which viser prints to


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    console = rich.get_console()
    with _console_lock:
        was_quiet, console.quiet = console.quiet, True
        try:
            yield
        finally:
            console.quiet = was_quiet


def _if_free(port: int) -> int:
    """`port`, or else 0, for which the operating system chooses one."""
    try:
        if port:
            socket.create_server((_HOST, port)).close()
    except OSError:
        return 0
    return port


def _is_own_page(headers: Any) -> bool:
    """Any page in a browser may open a websocket to loopback, but cannot forge its `Origin`.

    The name must be one of loopback too, since a site can make its own name resolve to 127.0.0.1.
    """
    origins = headers.get_all("Origin")
    if not origins:  # no browser, but a program on this machine
        return True
    is_same = origins == [f"http://{host}" for host in headers.get_all("Host")]
    return is_same and urlsplit(origins[0]).hostname in _LOOPBACK_NAMES


class LoopbackServer(viser.ViserServer):
    """It starts and stops in silence. If `port` is taken, it listens on another."""

    def __init__(self, port: int = 0) -> None:
        with _silence():
            super().__init__(host=_HOST, port=_if_free(port), verbose=False)
        self._websock_server.on_client_connect(self._refuse_other_pages)
        self._websock_server.disconnect_all_clients()  # any that came before the check did
        self.url = f"http://{_HOST}:{self.get_port()}"

    async def _refuse_other_pages(self, client: Any) -> None:
        """viser awaits this before it reads or sends a message. It has no public hook for that."""
        connection: Any = self._websock_server._live_connections[client.client_id]
        if not _is_own_page(connection.request.headers):
            connection.transport.abort()
            with contextlib.suppress(Exception):  # which says that the connection is closed
                while True:
                    await connection.recv()  # discards what has arrived already

    def request_share_url(self, verbose: bool = True) -> None:
        """A page may ask for a public tunnel, and gets none."""

    def close(self) -> None:
        with _silence():
            self.stop()
