"""Write a library's files to a folder, without destroying anything but an earlier export."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

from kinegrad import archives
from kinegrad.errors import ArgumentError

_STAMP = "kinegrad replaces this file only while it has this checksum:"
_OUR_MEMBER = b"kinegrad0.o/"  # in each archive of ours


def _stamped(name: str, text: bytes) -> bytes:
    stamp = f"{_STAMP} {hashlib.sha256(text).hexdigest()[:16]}"
    return text + (f"# {stamp}\n" if name.endswith(".txt") else f"/* {stamp} */\n").encode()


def _is_as_exported(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".a":
        return _OUR_MEMBER in path.read_bytes()
    lines = path.read_text("utf-8", "replace").encode().splitlines(keepends=True)
    return b"".join(lines) == _stamped(path.name, b"".join(lines[:-1]))


def check(folder: Path, name: str) -> None:
    """Raise unless the folder is missing, or holds at most an unedited export of this name."""
    if not folder.is_dir():
        if blocking := next((x for x in (folder, *folder.parents) if x.is_file()), None):
            raise ArgumentError(f"'{blocking}' is a file, but a library needs a folder.")
        return
    ours = {f"{name}.h", f"lib{name}.a", "example.c", "CMakeLists.txt"}
    others = sorted(x.name for x in folder.iterdir() if not (x.name in ours and _is_as_exported(x)))
    if others:
        raise ArgumentError(
            f"'{folder}' holds files that are not from an export of {name}, or were edited since: "
            f"{', '.join(others[:5])}. Choose an empty folder, or move them away."
        )


def write(folder: Path, name: str, library: bytes, sources: Mapping[str, str]) -> None:
    check(folder, name)
    folder.mkdir(parents=True, exist_ok=True)
    files = {file: _stamped(file, text.encode()) for file, text in sources.items()}
    for file, contents in ({f"lib{name}.a": library} | files).items():
        with archives.atomic_write(folder / file) as stream:
            stream.write(contents)
