"""The `tdmer` command: argument parsing and printing."""

from tdmer.cli._app import main

__all__ = ["main"]
