"""Find an MJCF file that includes or attaches itself. On some of those MuJoCo's parser crashes."""

from __future__ import annotations

import html
import os
import re
from pathlib import Path

from kinegrad.errors import ModelError

# Not an XML parser, since MuJoCo's accepts files that those refuse.
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)
_LINK = re.compile(rb"""<(include|model)\s(?:[^<>]*?\s)?file\s*=\s*(["'])(.*?)\2""")


def refuse_cycles(path: Path) -> None:
    def visit(file: Path, folder: Path, above: list[Path]) -> None:
        """`folder` is that of the model which `file` is part of."""
        if file.resolve() in above:
            names = " -> ".join(p.name for p in [*above, file])
            raise ModelError(f"{path} includes itself: {names}. Remove one of these links.")
        for tag, _, raw in _LINK.findall(_COMMENT.sub(b"", file.read_bytes())):
            name = html.unescape(os.fsdecode(raw)).replace("\\", "/")
            places = [place / name for place in (folder, file.parent)]
            found = [p for p in places if os.path.isfile(p) and os.access(p, os.R_OK)]
            if found:  # MuJoCo names one that is missing
                own = found[0].parent if tag == b"model" else folder
                visit(found[0], own, [*above, file.resolve()])

    visit(path, path.parent, [])
