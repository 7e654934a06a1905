"""The processors that a library can be compiled for, and how it checks for their instructions."""

from __future__ import annotations

from kinegrad.compiler.cpu import machine
from kinegrad.compiler.cpu.machine import Target

# The bit of each extension in `__cpu_model`, which GCC's and Clang's runtimes both fill for
# `__builtin_cpu_supports`. A library uses no extension but these, so its check is complete.
_V2 = {"popcnt": 2, "sse3": 5, "ssse3": 6, "sse4.1": 7, "sse4.2": 8}
_V3 = _V2 | {"avx": 9, "avx2": 10, "fma": 14, "bmi": 16, "bmi2": 17}
_V4 = _V3 | {"avx512f": 15, "avx512vl": 20, "avx512bw": 21, "avx512dq": 22, "avx512cd": 23}
EXTENSIONS: dict[str, dict[str, int]] = {
    "x86_64_v2-linux-gnu": _V2,
    "x86_64-linux-gnu": _V3,
    "x86_64_v4-linux-gnu": _V4,
    "aarch64-linux-gnu": {},
}


def of_this_machine() -> str | None:
    """The fastest target that runs here, if any does."""
    host = machine.host()
    flags, family = host.features.split(","), host.triple.split("-")[0]
    suitable = [
        name
        for name, extensions in EXTENSIONS.items()
        if host.is_linux and name.startswith(family) and all(f"+{x}" in flags for x in extensions)
    ]
    return suitable[-1] if suitable else None


def target_of(name: str, library: str) -> Target:
    if name.startswith("aarch64"):
        return Target("aarch64-unknown-linux-gnu", "generic", "+neon", library)
    features = ",".join(f"+{x}" for x in EXTENSIONS[name])
    tuning = machine.host().cpu if name == of_this_machine() else "generic"
    return Target("x86_64-unknown-linux-gnu", "x86-64", features, library, tuning)


def baseline(target: Target) -> Target:
    """For the code that runs before the check."""
    return target._replace(features="") if target.triple.startswith("x86") else target


def check_function(name: str) -> str:
    """LLVM IR for `i1 @is_supported()`."""
    if not (mask := sum(1 << bit for bit in EXTENSIONS[name].values())):
        return "define internal i1 @is_supported() #0 { ret i1 true }"
    return f"""
@__cpu_model = external hidden global [4 x i32]
declare hidden void @__cpu_indicator_init()
define internal i1 @is_supported() #0 {{
  call void @__cpu_indicator_init()
  %features = load i32, ptr getelementptr (i32, ptr @__cpu_model, i64 3)
  %present = and i32 %features, {mask}
  %all = icmp eq i32 %present, {mask}
  ret i1 %all
}}"""
