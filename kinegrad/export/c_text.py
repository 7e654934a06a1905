"""Python's values as C source. Whatever a model calls its parts, they stay text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

_WIDTH = 100


def string(text: str) -> str:
    """A literal that is safe in a comment too: it has no `*`, no trigraph and no line break."""
    data = text.encode(errors="backslashreplace")
    plain = re.sub(rb"[^\w .,:/()\[\]+=-]", lambda match: b"\\%03o" % match[0][0], data)
    return f'"{plain.decode()}"'


def initializer(name: str, values: Iterable[Any]) -> str:
    """A macro for a list in braces. C has no empty one, so nothing is defined for no values."""
    items = [string(x) if isinstance(x, str) else repr(np.asarray(x).item()) for x in values]
    lines = [f"#define {name} {{"]
    for item in items:
        if len(lines[-1]) + len(item) + 4 > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {item},"
    return " \\\n".join(lines).removesuffix(",") + " }\n" if items else ""


def enumeration(members: dict[str, tuple[int, str]]) -> str:
    """members: the value and the comment of each."""
    last = [*members][-1]
    lines = [
        f"{comment(text, '    ')}    {name} = {value}{',' * (name != last)}"
        for name, (value, text) in members.items()
    ]
    return "\n".join(["enum {", *lines, "};\n"])


def comment(text: str, indent: str = "") -> str:
    """For our own words only."""
    lines = textwrap.wrap(
        text, _WIDTH - 3, initial_indent=f"{indent}/* ", subsequent_indent=f"{indent} * "
    )
    return "\n".join(lines) + " */\n"
