"""A store of bytes on disk. Whatever goes wrong with it costs only a recompile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from importlib import metadata
from pathlib import Path

MAX_BYTES = 1 << 30
_CHECKSUM_BYTES = 32


def directory() -> Path:
    """`KINEGRAD_CACHE_DIR`, or else `kinegrad` in the user's cache folder."""
    if chosen := os.environ.get("KINEGRAD_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kinegrad"


def name(*parts: object) -> str:
    """An entry's name: a hash of `parts`, this package's source and the versions it runs on."""
    return hashlib.sha256(repr((_installation(), parts)).encode()).hexdigest()[:40]


@functools.cache
def _installation() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [metadata.version(package) for package in ("jax", "jaxlib", "llvmlite")]
    return f"{digest.hexdigest()} {versions}"


def read(entry: str) -> bytes | None:
    """The bytes written under this name, or None if they are absent or damaged."""
    try:
        if not _is_private(directory()):
            return None
        stored = (directory() / f"{entry}.bin").read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(entry, payload) else None


def write(entry: str, payload: bytes) -> None:
    """Store bytes atomically, so that a reader sees all of them or none."""
    folder = directory()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            return
        _trim_once(folder)
        handle, partial = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(entry, payload) + payload)
            os.replace(partial, folder / f"{entry}.bin")
        finally:
            Path(partial).unlink(missing_ok=True)


def _checksum(entry: str, payload: bytes) -> bytes:
    return hashlib.sha256(entry.encode() + payload).digest()


def _is_private(folder: Path) -> bool:
    """Entries are executed, so a folder that another user could fill is not used."""
    if not hasattr(os, "geteuid"):
        return True
    info = folder.stat()
    shared = info.st_mode & stat.S_IWOTH or (
        info.st_mode & stat.S_IWGRP and info.st_gid != os.getegid()
    )
    return info.st_uid in (0, os.geteuid()) and not shared


@functools.cache
def _trim_once(folder: Path) -> None:
    """Delete the oldest entries beyond `MAX_BYTES`. Files of any other name are left alone."""
    with contextlib.suppress(OSError):
        entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 40 + ".bin")]
        total = 0
        for info, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += info.st_size
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)
