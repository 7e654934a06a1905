"""Link modules for another platform with kinegrad's loader, and write out the memory it filled.

Reads a pickled target, runtime modules and kernels from stdin. Writes what `run.c` reads first.
"""

import ctypes
import mmap
import pickle
import struct
import sys
import types
from pathlib import Path

import llvmlite.binding as llvm

# Empty packages, since importing JAX would take longer than all the rest.
for package, folder in (("kinegrad", "."), ("kinegrad.compiler", "compiler")):
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [str(Path(sys.argv[1], folder))]

from kinegrad.compiler.cpu import machine  # noqa: E402

DISTANCE = 8 << 30  # to the C library, beyond the reach of any direct call
SLOT = 16  # bytes for a jump to each of its functions


def words(*values):
    return struct.pack(f"<{len(values)}Q", *values)


def sized(data):
    return words(len(data)) + data


def start_of_mapping(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in line.split()[0].split("-"))
        if start <= address < end:
            return start
    raise LookupError(address)


def main():
    target, runtimes, kernels = pickle.load(sys.stdin.buffer)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    nearby = mmap.mmap(-1, mmap.PAGESIZE)
    library = ctypes.addressof(ctypes.c_char.from_buffer(nearby)) + DISTANCE
    slots, images = {}, []
    machine.host = lambda: target
    machine._library_address = lambda name: library + SLOT * slots.setdefault(name, len(slots))

    def load(text, symbols):
        code = machine.assemble(text, target)
        *_, last, spare = machine.load(code, [*symbols, "spare_page"], export=True)
        start, end = start_of_mapping(last), (spare | (mmap.PAGESIZE - 1)) + 1
        images.append(words(start) + sized(ctypes.string_at(start, end - start)))
        return last

    for text, symbols in runtimes:
        load(text, symbols)
    handlers = [[load(*module) for module in modules][-1] for modules in kernels]
    names = [sized(name.encode()) for name in slots]
    parts = [words(library, len(names)), *names, words(len(images)), *images]
    sys.stdout.buffer.write(b"".join([*parts, words(len(handlers), *handlers)]))


main()
