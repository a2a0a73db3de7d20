"""`fusedact check`, `fusedact bench` and `fusedact tune`."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from fusedact.cli import bench, check, tune
from fusedact.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusedact", description="Fused matmul and convolution for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fusedact {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in (("check", check), ("bench", bench), ("tune", tune)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, RuntimeError, ArithmeticError, OSError, MemoryError, ImportError) as error:
        print(f"fusedact: {str(error) or type(error).__name__}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("fusedact: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT  # what a shell reports for a command that Ctrl-C ended
