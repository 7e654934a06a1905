"""A command's output files. They are checked before its long work, and destroy no earlier file."""

from __future__ import annotations

import filecmp
import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from kinegrad import archives
from kinegrad.dynamics.model.state import State
from kinegrad.dynamics.system import System
from kinegrad.errors import ArgumentError
from kinegrad.view import playback


class OutputKind(NamedTuple):
    noun: str  # for error messages
    example: str  # a name with the right extension
    signature: bytes  # lower-case text in every such output, which tells it from the user's files


POLICY = OutputKind("a policy", "run.policy", b'"format": "kinegrad policy"')
MODEL = OutputKind("a fitted model", "model.xml", b"identified with kinegrad")
ONNX = OutputKind("an ONNX policy", "run.onnx", b"\x12\x08kinegrad")  # its producer's name
PAGE = OutputKind("an HTML page", "run.html", b"<!doctype html")
PLOT = OutputKind("a plot", "plot.png", b"matplotlib")
# Matplotlib writes no signature into these formats.
_PLOTS_WITHOUT_SIGNATURE = (".avif", ".gif", ".jpeg", ".jpg", ".svgz", ".tif", ".tiff", ".webp")
_SEARCHED_BYTES = 2**24  # how much of a file is searched for a signature


class Output(NamedTuple):
    """A file that a command may write. With neither `path` nor `default`, it writes none."""

    flag: str
    kind: OutputKind
    path: Path | None  # as the user gave it
    default: str | None = None


def choose(
    outputs: Iterable[Output], inputs: Iterable[str | Path], console: Console
) -> dict[str, Path]:
    """The path for each flag that has one. Default names share a number if one of them is taken.

    Raises if a file could not be saved, or would replace an input, another output or a file of
    another kind.

    inputs: the files and folders that the command needs, including those that it will create.
    """
    outputs, taken = [*outputs], [archives.real_path(Path(path)) for path in inputs]
    named = {x.flag: x.path.expanduser() for x in outputs if x.path}
    defaults = {x.flag: Path(x.default) for x in outputs if x.default and not x.path}
    numbered = _free_names(defaults)
    paths = named | numbered
    for flag, kind, *_ in outputs:
        if flag in paths:
            _check_output(flag, kind, paths[flag], taken)
            taken.append(archives.real_path(paths[flag]))
    if numbered != defaults:
        earlier = " and ".join(str(path) for path in defaults.values() if os.path.lexists(path))
        console.print(f"Leaving {earlier}, and saving {' and '.join(map(str, numbered.values()))}")
    return paths


def save(path: Path, write: Callable[[Path], object], console: Console) -> None:
    """Call `write(path)`. A file that it changes is kept beside it, as NAME.backupN.EXTENSION."""
    target = archives.real_path(path)
    if not _has_contents(target):
        write(path)
        return
    names = (target.with_stem(f"{target.stem}.backup{k}") for k in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    with target.open("rb") as earlier, archives.atomic_write(backup) as file:
        shutil.copyfileobj(earlier, file)
    shutil.copystat(target, backup)
    try:
        write(path)
    finally:
        if filecmp.cmp(target, backup, shallow=False):
            backup.unlink()
        else:
            console.print(f"Kept the earlier {path} as {backup.name}")


def save_replay(path: Path, sys: System, states: State, console: Console) -> None:
    save(path, playback.replay(sys, states).save, console)
    console.print(f"Saved {path}. Open it in a browser.")


def _free_names(defaults: dict[str, Path]) -> dict[str, Path]:
    paths, number = defaults, 1
    while any(map(os.path.lexists, paths.values())):
        number += 1
        paths = {flag: path.with_stem(f"{path.stem}-{number}") for flag, path in defaults.items()}
    return paths


def _check_output(flag: str, kind: OutputKind, path: Path, taken: list[Path]) -> None:
    target, advice = archives.real_path(path), f"Give another {flag}."
    if any(_is_same_file(target, other) for other in taken):
        raise ArgumentError(f"'{path}' would be overwritten. {advice}")
    if kind is PLOT:
        from kinegrad.view import plots  # matplotlib is slow to import

        plots.check_destination(path)
    else:
        archives.check_destination(path, kind.example)
    if not archives.is_stream(path) and not os.access(target.parent, os.W_OK):
        raise ArgumentError(f"Cannot save '{path}': its folder is not writable. {advice}")
    if _has_contents(target) and not _is_of_kind(target, kind):
        raise ArgumentError(
            f"'{path}' would be overwritten, and is not {kind.noun} from kinegrad. {advice}"
        )


def _is_same_file(first: Path, second: Path) -> bool:
    """This also sees through hard links, and file systems that ignore the case of names."""
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _has_contents(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_of_kind(path: Path, kind: OutputKind) -> bool:
    if kind is PLOT and path.suffix.lower() in _PLOTS_WITHOUT_SIGNATURE:
        return True
    with path.open("rb") as file:
        return kind.signature in file.read(_SEARCHED_BYTES).lower()
