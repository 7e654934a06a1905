"""The check of a command's output files, which comes before its long work."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from kinegrad import archives
from kinegrad.errors import ArgumentError

_EXAMPLES = {"--plot": "plot.png", "--replay": "run.html", "--report": "fit.html"}


def check(
    outputs: Mapping[str, Path | None], inputs: Iterable[str | Path] = (), example: str = "output"
) -> None:
    """Raise if a file could not be saved, or would replace an input or another output.

    outputs: by flag. example: a name to suggest for `--output`.
    """
    taken = {archives.real(Path(path)) for path in inputs}
    for flag, path in outputs.items():
        if path is None:
            continue
        archives.check_destination(path, _EXAMPLES.get(flag, example))
        target = archives.real(path)
        if target in taken:
            raise ArgumentError(f"'{path}' would be overwritten. Give another {flag}.")
        if not archives.is_stream(path) and not os.access(target.parent, os.W_OK):
            raise ArgumentError(
                f"Cannot save '{path}': its folder is not writable. Give another {flag}."
            )
        taken.add(target)
