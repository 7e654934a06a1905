"""The compilation cache: bytes on disk, by name. Any fault in it costs only a recompile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
import time
from importlib import import_module
from pathlib import Path

from kinegrad.compiler.hashing import content_hash

MAX_BYTES = 1 << 30
_CHECKSUM_BYTES = 32
_NAME_LENGTH = 40  # hexadecimal digits
_ABANDONED_SECONDS = 3600  # the age at which a partly written file is deleted
_bytes_since_eviction: dict[Path, int] = {}  # bytes written to each folder since its last eviction


def directory() -> Path:
    """`KINEGRAD_CACHE_DIR`, or else `kinegrad` in the user's cache folder."""
    if configured := os.environ.get("KINEGRAD_CACHE_DIR"):
        return Path(configured)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kinegrad"


def name(*parts: object) -> str:
    """An entry's name: a hash of `parts`, this package's source and the versions it runs on."""
    return content_hash(_installation(), *parts)[:_NAME_LENGTH]


def _source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        with contextlib.suppress(FileNotFoundError):  # an editor's lock is a dangling link
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken on import: after an upgrade, a running process must not store its code under the new name.
_SOURCE = _source_digest(Path(__file__).parents[1])


@functools.cache
def _installation() -> str:
    packages = ("jax", "jaxlib", "llvmlite", "mujoco", "numpy", "scipy")
    return f"{_SOURCE} {[import_module(package).__version__ for package in packages]}"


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
    with contextlib.suppress(OSError):
        if (folder := _private_directory()) is None:
            return
        _evict(folder, len(payload))
        handle, partial = tempfile.mkstemp(dir=folder, prefix="kinegrad-", suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(entry, payload) + payload)
            os.replace(partial, folder / f"{entry}.bin")
        finally:
            Path(partial).unlink(missing_ok=True)


def remove(entry: str) -> None:
    with contextlib.suppress(OSError):
        (directory() / f"{entry}.bin").unlink()


def _checksum(entry: str, payload: bytes) -> bytes:
    return hashlib.sha256(entry.encode() + payload).digest()


def _private_directory() -> Path | None:
    """The cache's folder, created if it is missing, or None if it is not private."""
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder if _is_private(folder) else None


def _is_private(folder: Path) -> bool:
    """Entries are executed, so a folder that another user could fill is not used."""
    if not hasattr(os, "geteuid"):
        return True
    info = folder.stat()
    shared = info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and _is_shared(folder))
    return info.st_uid in (0, os.geteuid()) and not shared


def _is_shared(folder: Path) -> bool:
    """Whether its group is any but the private one that bears its owner's name."""
    try:
        return folder.group() != folder.owner()
    except KeyError:
        return True


def problem() -> str | None:
    """Why nothing can be stored, or None if the cache works."""
    try:
        if (folder := _private_directory()) is None:
            return "not used, because another user can write to it"
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"test")
    except OSError as error:
        return f"cannot be written: {error.strerror}"
    return None


def entries(pattern: str = "[0-9a-f]" * _NAME_LENGTH + ".bin") -> list[tuple[os.stat_result, Path]]:
    """The cache's files, newest first. Files with other names are never listed or evicted."""
    files = []
    for path in directory().glob(pattern):
        with contextlib.suppress(OSError):  # another process may be evicting
            files.append((path.stat(), path))
    return sorted(files, key=lambda entry: -entry[0].st_mtime)


def _evict(folder: Path, size: int) -> None:
    """Evict the oldest entries: at the first write, and after each sixteenth of `MAX_BYTES`."""
    _bytes_since_eviction[folder] = _bytes_since_eviction.get(folder, MAX_BYTES) + size
    if _bytes_since_eviction[folder] < MAX_BYTES // 16:
        return
    _bytes_since_eviction[folder], total = 0, size
    for info, path in entries():
        total += info.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
    for info, path in entries("kinegrad-*.part"):  # left by a process that was killed
        if info.st_mtime < time.time() - _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
