"""Importing, and the code in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text()
]


def test_importing_is_quiet_light_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import kinegrad
assert before.items() <= jax.config.values.items()
print(*{"mujoco", "llvmlite", "matplotlib", "rich"} & sys.modules.keys(), end="")
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
@pytest.mark.slow_after(1)
def test_the_code_in_the_manual_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), names := {"__name__": page.stem})
    if page.stem == "bounce":
        for row in names["table"]:
            assert " | ".join(f"{x:.2f}" for x in row) in page.read_text()
