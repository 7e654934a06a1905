"""Where each channel, argument and arena lies in the one allocation of a library's instance."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from kinegrad.compiler.libraries.interface import CFunction, Channel
from kinegrad.compiler.passes.allocation import ALIGNMENT

_INSTANCE_BYTES, CHANNEL_BYTES = 1024, 64  # of the headers in `instance.ll`
DOUBLE = 8  # bytes


class CompiledFunction(NamedTuple):
    run: str  # the symbol of its program
    reads: tuple[bool, ...]  # which of its arguments' leaves that is passed
    outputs: tuple[int, ...]  # their lengths
    arena_bytes: int
    scratch_bytes: int  # for each thread
    helpers: int


class ChannelPlace(NamedTuple):
    start: int
    slot_bytes: int
    offsets: list[int]  # of each leaf within a slot
    image: bytes  # the first slot at the start


class FunctionPlace(NamedTuple):
    """Arguments are copied here, so the caller's arrays may overlap and need no padding."""

    inputs: list[int]
    outputs: list[int]
    result: int
    arena: int


def _offsets(sizes: Iterable[int], start: int = 0) -> list[int]:
    """The start of each part, and the end of the last."""
    offsets = [start]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % ALIGNMENT)
    return offsets


class MemoryMap:
    """The scratch memory of helper threads follows `size`, at the end of the last arena."""

    def __init__(self, functions: Mapping[CFunction, CompiledFunction]) -> None:
        self.size = _INSTANCE_BYTES
        channels = dict.fromkeys(x for f in functions for x in (*f.keeps, *f.follows))
        self.channels = {channel: self._add_channel(channel) for channel in channels}
        assert sum(f.uses_threads for f in functions) <= 1
        in_order = sorted(functions, key=lambda f: f.uses_threads)
        self.functions = {f: self._add_function(f, functions[f]) for f in in_order}

    def _add_channel(self, channel: Channel) -> ChannelPlace:
        leaves: list[Any] = [np.asarray(x).tobytes() for x in jax.tree.leaves(channel.initial)]
        *offsets, size = _offsets(map(len, leaves))
        image = b"".join(x + bytes(-len(x) % ALIGNMENT) for x in leaves)
        start, self.size = self.size, self.size + CHANNEL_BYTES + 3 * size
        return ChannelPlace(start, size, offsets, image)

    def _add_function(self, f: CFunction, code: CompiledFunction) -> FunctionPlace:
        vectors = [DOUBLE * length for length in (*f.inputs, *code.outputs, 1)]
        sizes = [*vectors, code.arena_bytes + code.scratch_bytes]
        *arguments, result, arena, self.size = _offsets(sizes, self.size)
        return FunctionPlace(arguments[: len(f.inputs)], arguments[len(f.inputs) :], result, arena)
