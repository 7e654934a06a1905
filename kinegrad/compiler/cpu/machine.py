"""Describe the host, compile LLVM IR to object code, and link that into this process."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Container
from types import ModuleType
from typing import Any, NamedTuple

from kinegrad.compiler.cpu.object_files import undefined_symbols
from kinegrad.compiler.errors import NotCompilableError

LOCK = threading.RLock()  # for loading, which uses LLVM's global context
_exported: dict[str, int] = {}
_loaded = 0
_GOT_ENTRY = 8  # bytes, which each call of the C library may need
_ADVICE = "declare i32 @madvise(ptr, i64, i32)"


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    library: str = ""  # the name of the static library that the code is for, if it is not loaded
    tuning: str = ""  # the processor to schedule for, if that is not `cpu`

    @property
    def is_linux(self) -> bool:
        return "linux" in self.triple

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bytes(self) -> int:
        flags = self.features.split(",")
        return 64 if "+avx512f" in flags else 32 if "+avx2" in flags else 16

    @property
    def panel_vectors(self) -> int:
        """The width of a matrix product's tile, in vectors, so that six rows fit in registers."""
        few_registers = self.triple.startswith("x86") and self.vector_bytes < 64
        return 2 if few_registers else 4

    def lanes(self, float_bytes: int) -> int:
        """The rows in one block: a full vector. Half as many make no kernel faster."""
        return self.vector_bytes // float_bytes

    def symbol(self, name: str) -> str:
        """Each library has its own runtime. Other symbols hold a hash that covers the target."""
        return f"{self.library}_{name}" if self.library and name.startswith("kinegrad_") else name


@functools.cache
def _llvm() -> ModuleType:
    import llvmlite.binding as llvm  # only the CPU back end needs it

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module: ModuleType = llvm
    return module


@functools.cache
def host() -> Target:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _target_machine(target: Target) -> Any:
    # LLVM's loader is made for ELF, which it takes on Windows too.
    family = _llvm().Target.from_triple(target.triple + ("-elf" if target.is_windows else ""))
    # A direct call reaches 128 MB on AArch64 and 2 GB on x86-64, and the C library may lie further
    # off. On Linux the loader adds stubs. Elsewhere the large model calls through a register.
    return family.create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=1,  # neither level 2 nor optimising for size makes kernels faster
        reloc="static" if target.is_windows else "pic",
        codemodel="small" if target.is_linux else "large",
        jit=True,
    )


def assemble(text: str, target: Target, public: Container[str] = ()) -> bytes:
    """Compile to an object file. The graph is already optimised, so only LLVM's back end runs.

    public: the functions that a static library shows to its users.
    """
    if not target.library:
        # The loader reserves whole pages for the sections that a file declares, but none for the
        # global offset table that it adds. One writable word reserves a page in which that fits.
        text += "\n@spare_page = global i64 1\n"
        if target.is_linux:  # a section with no symbol is reserved too, but never filled
            size = _GOT_ENTRY * text.count(" call ")
            text += f'@spare = private global [{size} x i8] zeroinitializer, section ".bss.spare"\n'
    if target.tuning:
        text = text.replace("attributes #0 = {", f'attributes #0 = {{ "tune-cpu"="{target.tuning}"')
    if target.is_windows:
        text = text.replace("@sched_yield(", "@SwitchToThread(")
    if not target.is_linux:  # only Linux takes advice on huge pages
        text = text.replace(_ADVICE, _ADVICE.replace("declare", "define internal") + "{ret i32 0}")
    llvm = _llvm()
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
        _target_machine(target) as machine,
    ):
        module.verify()
        module.triple = machine.triple
        for function in module.functions if target.library else ():
            if function.name not in public:
                function.name = target.symbol(function.name)
                if not function.is_declaration and function.linkage == llvm.Linkage.external:
                    function.visibility = "hidden"
        return _emit_object(machine, module)


def _emit_object(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, without the lock that llvmlite holds around every call into LLVM.

    LLVM lets threads work at once if each has a context and a target machine of its own.
    """
    ffi = _llvm().ffi
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(machine, module, 1, error)):
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def load(code: bytes, symbols: list[str], export: bool = False) -> list[int]:
    """The addresses of `symbols` in an object file. If exported, later files may call them.

    Raises `NotCompilableError` if it calls a function that this process lacks. Left to itself,
    LLVM's loader would crash.
    """
    global _loaded
    with LOCK:
        llvm, undefined = _llvm(), undefined_symbols(code)
        imports = llvm.parse_assembly("\n".join(f'declare void @"{name}"()' for name in undefined))
        # llvmlite's memory manager keeps the sections together. LLVM's own may put them over 2 GB
        # apart in a large process, which 32-bit offsets cannot span, and then it aborts.
        engine = llvm.create_mcjit_compiler(imports, _target_machine(host()), use_lmm=True)
        for name in undefined:
            engine.add_global_mapping(imports.get_function(name), address_of(name))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in symbols]
        engine.detach()  # never freed: XLA's threads may run this code until the process ends
        _loaded += 1
        if export:
            _exported.update(zip(symbols, addresses, strict=True))
        return addresses


def loaded_count() -> int:
    """How many object files this process has loaded."""
    return _loaded


def address_of(name: str) -> int:
    """The address of an exported function, or of the C library's. Raises `NotCompilableError`."""
    if address := _exported.get(name) or _library_address(name):
        return address
    raise NotCompilableError(f"this platform's C library has no function '{name}'")


def _library_address(name: str) -> int | None:
    _search_this_process()
    address: int | None = _llvm().address_of_symbol(name)
    return address


@functools.cache
def _search_this_process() -> None:
    """LLVM searches the libraries of this process once an engine has been created."""
    with LOCK:
        _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _target_machine(host())).close()
