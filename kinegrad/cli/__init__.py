"""The `kinegrad` command."""

from kinegrad.cli.commands import main

__all__ = ["main"]
