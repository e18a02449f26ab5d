"""The `pyro-cl` command."""

import sys
from collections.abc import Sequence

from ..experiments.catalogue import listing
from .parser import parser

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(parser().parse_args(arguments))
    if options["command"] == "reproduce" and (options["name"] is None or "list" in options):
        print(listing())
        return 0
    try:
        from . import commands  # It imports torch, which `--help` should not wait for.

        return getattr(commands, options.pop("command"))(options)
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"pyro-cl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("pyro-cl: interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
