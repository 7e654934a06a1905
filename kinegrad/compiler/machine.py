"""Turn LLVM text into machine code for this processor, and load it."""

from __future__ import annotations

import functools
import threading
from types import ModuleType
from typing import Any, NamedTuple

LOCK = threading.RLock()  # LLVM's context is not safe across threads


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        flags = self.features.split(",")
        return 64 if "+avx512f" in flags else 32 if "+avx2" in flags else 16

    @property
    def panel_vectors(self) -> int:
        """How much of a row of a product fits in registers, four rows at a time."""
        few_registers = self.triple.startswith("x86") and self.vector_bytes < 64
        return 2 if few_registers else 4

    def lanes(self, float_bytes: int) -> int:
        return self.vector_bytes // float_bytes


@functools.cache
def _llvm() -> ModuleType:
    import llvmlite.binding as llvm  # only the CPU back end needs it

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module: ModuleType = llvm
    return module


@functools.cache
def host() -> Target:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _target_machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(
        cpu=target.cpu, features=target.features, opt=1, reloc="pic", codemodel="small", jit=True
    )


def assemble(text: str, target: Target) -> bytes:
    """An object file. The graph is already simplified, so only the code generator runs."""
    # The loader reserves whole pages for what a file declares, and forgets its table of outside
    # functions. One writable word gives that table a page.
    text += "\n@spare_page = global i64 1\n"
    with LOCK, _llvm().parse_assembly(text) as module, _target_machine(target) as machine:
        module.verify()
        module.triple = target.triple
        return bytes(machine.emit_object(module))


def load(code: bytes, symbols: list[str], export: bool = False) -> list[int]:
    """The addresses of `symbols` in an object file. If exported, later files may call them."""
    with LOCK:
        llvm = _llvm()
        # llvmlite's memory manager keeps the sections together. LLVM's own may put them over 2 GB
        # apart in a large process, which 32-bit offsets cannot span, and then it aborts.
        empty, machine = llvm.parse_assembly(""), _target_machine(host())
        engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in symbols]
        engine.detach()  # never freed: XLA's threads may run this code until the process ends
        for name, address in zip(symbols, addresses, strict=True) if export else ():
            llvm.add_symbol(name, address)
        return addresses
