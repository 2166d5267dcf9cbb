"""The entry point. It picks a command, and turns errors and signals into an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from .. import __version__
from .._errors import UserError
from .._subscribe.addresses import without_passwords
from .._text import printable

# Each command is a module with `configure(parser)` and `run(args)`. `run` returns the exit status.
# The module's docstring is the command's help text.
_COMMANDS = (
    "check",
    "demo",
    "sandbox",
    "patch",
    "tail",
    "relay",
    "record",
    "report",
    "explain",
    "plan",
    "top",
    "export",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else in `sys.argv`, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caller may have put any object there
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks
    if not {"sandbox", "demo"}.intersection(argv[:1]):  # vLLM's own processes keep their threads
        # Otherwise numpy starts a thread for each of the host's cores, which nothing here needs.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing every command takes longer than some commands run, so import only the one named.
    names_a_command = bool(argv) and argv[0] in _COMMANDS
    parser = _build_parser(argv[:1] if names_a_command else _COMMANDS)
    args, unrecognized = parser.parse_known_args(argv)
    if args.command == "sandbox":
        args.serve_flags = unrecognized
    elif unrecognized:
        parser.error(without_passwords(f"unrecognized arguments: {' '.join(unrecognized)}"))

    # Unwind as for Ctrl-C, so that child processes are stopped and files are closed.
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) is signal.SIG_DFL:  # leave a signal that nohup ignores
            signal.signal(signum, signal.default_int_handler)
    try:
        return int(_module(args.command).run(args))
    except UserError as error:
        print(without_passwords(f"vllm-kvevents {args.command}: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        # Send the rest to /dev/null, or Python's flush at exit would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:  # such as a folder that cannot be searched, or too long a name
        place = "" if error.filename is None else f"{printable(str(error.filename))[:300]}: "
        print(f"vllm-kvevents {args.command}: {place}{error.strerror or error}", file=sys.stderr)
        return 1


def _module(command: str) -> ModuleType:
    return import_module(f".{command}", __package__)


def _build_parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-kvevents", description="KV cache events from vLLM, with their origin."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in names:
        module = _module(name)
        summary = (module.__doc__ or "").splitlines()[0]
        command_parser = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False
        )
        module.configure(command_parser)
    return parser
