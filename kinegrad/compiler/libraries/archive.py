"""Write object files as a static library, in the `ar` format of System V and GNU."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from kinegrad.compiler.cpu.builds import ObjectCode

MAGIC = b"!<arch>\n"


def _member(name: str, data: bytes) -> bytes:
    """With no date and no owner, so that equal code gives an equal file."""
    header = f"{name + '/':<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n"
    return header.encode() + data + b"\n" * (len(data) % 2)


def pack(files: Sequence[ObjectCode]) -> bytes:
    """The first member is the index, in which a linker finds the member that defines a symbol."""
    members = [_member(f"kinegrad{k}.o", code) for k, (_, code) in enumerate(files)]
    names = b"".join(symbol.encode() + b"\0" for symbols, _ in files for symbol in symbols)
    count = sum(len(symbols) for symbols, _ in files)
    offsets: list[int] = []
    start = len(MAGIC) + len(_member("", bytes(4 + 4 * count) + names))
    for (symbols, _), member in zip(files, members, strict=True):
        offsets += [start] * len(symbols)
        start += len(member)
    index = _member("", struct.pack(f">{1 + count}I", count, *offsets) + names)
    return b"".join([MAGIC, index, *members])
