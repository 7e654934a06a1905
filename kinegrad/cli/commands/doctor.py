"""`kinegrad doctor`: show the versions, the devices, the CPU back end and the kernel cache."""

from __future__ import annotations

import argparse
import platform
from importlib import metadata
from typing import Any

import jax
from rich.console import Console

from kinegrad.compiler import cache, lowering, self_check
from kinegrad.compiler.cpu import machine

_PACKAGES = ("kinegrad", "jax", "jaxlib", "llvmlite", "mujoco", "numpy")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="show versions, devices, the back end and the cache",
        description="Show the versions, the devices, the CPU back end and the kernel cache. If "
        "native kernels or the cache are not in use, say why.",
    )
    parser.set_defaults(run=run)


def run(_: argparse.Namespace, console: Console) -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {p: metadata.version(p) for p in _PACKAGES}
    devices = [f"{device.platform}:{device.id} ({device.device_kind})" for device in jax.devices()]
    self_check.forget()  # so that the self-check runs again, in place of its stored verdict
    reason = lowering.why_not_native()
    if reason:
        lanes, backend = None, f"xla, because {reason}"
    else:
        host = machine.host()
        double, single = host.lanes(8), host.lanes(4)  # by the bytes in a float
        lanes = {"float64": double, "float32": single}
        backend = f"native, for {host.cpu}: {double} lanes of float64, {single} of float32"
    sizes, problem = [info.st_size for info, _ in cache.entries()], cache.problem()
    usage = f"{len(sizes)} entries, {sum(sizes) >> 20} of {cache.MAX_BYTES >> 20} MiB"
    console.print(
        f"versions       {', '.join(f'{name} {number}' for name, number in versions.items())}\n"
        f"devices        {', '.join(devices)}\n"
        f"CPU back end   {backend}\n"
        f"cache          {cache.directory()}: {problem or usage}"
    )
    contents = {"folder": cache.directory(), "entries": len(sizes), "bytes": sum(sizes)}
    return {
        "versions": versions,
        "devices": devices,
        "backend": "xla" if reason else "native",
        "reason": reason,
        "lanes": lanes,
        "cache": contents | {"problem": problem},
    }
