"""Build exported libraries into C programs, or call them from Python through ctypes."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def tool(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def build(source, program, *folders, compiler="cc", flags=("-std=c99",)):
    """Link with nothing but what the manual says."""
    archives = [archive for folder in folders for archive in folder.glob("*.a")]
    includes = [f"-I{folder}" for folder in folders]
    command = [tool(compiler), *STRICT, *flags, *includes, source, *archives, "-lm", "-pthread"]
    subprocess.run([*command, "-o", program], check=True)
    return program


class Instance:
    """One made by `create`, in a shared library, as a plugin of ros2_control would hold it."""

    def __init__(self, folder, name="robot"):
        shared = folder.with_name(f"{folder.name}.so")
        whole = ["-Wl,--whole-archive", folder / f"lib{name}.a", "-Wl,--no-whole-archive"]
        if not shared.exists():
            flags = ["-shared", "-Wl,--no-undefined,-z,text,--fatal-warnings", "-lm", "-pthread"]
            subprocess.run([tool("cc"), *whole, *flags, "-o", shared], check=True)
        self.library, self.name = ctypes.CDLL(shared), name
        self.header = (folder / f"{name}.h").read_text()
        self.function("create").restype = ctypes.c_void_p
        self.pointer = ctypes.c_void_p(self.function("create")())
        assert self.pointer

    def __del__(self):
        if hasattr(self, "pointer"):
            self.function("destroy")(self.pointer)

    def function(self, suffix):
        return getattr(self.library, f"{self.name}_{suffix}")

    def constant(self, name):
        return int(re.search(rf"{self.name.upper()}_{name}(?: =)? (-?\d+)", self.header)[1])

    def call(self, suffix, *inputs, outputs=()):
        """The result, and then arrays of these lengths."""
        arrays = [np.array(x, float) for x in inputs] + [np.full(n, np.nan) for n in outputs]
        result = self.function(suffix)(self.pointer, *(x.ctypes for x in arrays))
        return result, *arrays[len(inputs) :]

    def struct(self, **fields):
        """The doubles of a state, laid out as the header says. Other fields are zero."""
        pattern = rf"^    double (\w+)(?:\[{self.name.upper()}_(\w+)(?: \* (\d))?\])?;"
        parts = {
            name: np.zeros((self.constant(length) if length else 1) * int(factor or 1))
            for name, length, factor in re.findall(pattern, self.header, re.MULTILINE)
        }
        for name, value in fields.items():
            parts[name][:] = np.ravel(value)
        return np.concatenate([*parts.values()])

    def control(self, suffix, state, **fields):
        vector = self.struct(time=state.time, qpos=state.qpos, qvel=state.qvel, **fields)
        count = 3 if suffix == "joint_targets" else 1
        return self.call(suffix, vector, outputs=[self.constant("NU")] * count)

    def set(self, name, values):
        values = np.array(values, float).ravel()
        return self.function("set")(self.pointer, name.encode(), values.ctypes, len(values))

    def get(self, name):
        values = np.full(self.function("value_size")(name.encode()), np.nan)
        assert self.function("get")(self.pointer, name.encode(), values.ctypes, len(values)) == 0
        return values
