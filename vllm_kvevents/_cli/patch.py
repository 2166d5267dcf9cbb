"""Put the labelling into vLLM's own source, so that it needs no plugin."""

import argparse
import sys
from pathlib import Path

from .._engine.releases import untested
from .._errors import UserError
from .._patch import patcher, tree
from .._patch.patcher import State

# The states that need the user to act. `patch status` exits with 1 for these.
_ADVICE = {
    State.PARTLY_APPLIED: "`patch apply` completes it, and `patch revert` removes it.",
    State.OUTDATED: "`patch apply` updates it, and `patch revert` removes it.",
    State.EDITED: "`patch apply` and `patch revert` will not overwrite these edits:",
}


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `patch`."""
    parser.add_argument(
        "action",
        choices=_ACTIONS,
        help="`diff` prints the patch for `git apply`. It and `status` change nothing",
    )
    parser.add_argument(
        "--vllm-root",
        type=Path,
        metavar="PATH",
        help="a vLLM checkout, or a vllm package's folder (default: the installed vLLM)",
    )


def run(args: argparse.Namespace) -> int:
    """Run the action on the chosen vLLM. An error of the file system becomes a `UserError`."""
    try:
        package = tree.find_package(args.vllm_root)
        return _ACTIONS[args.action](package)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(str(error)) from None


def _apply(package: Path) -> int:
    changed = patcher.apply(package)
    _warn_if_untested(package)
    print(f"Patched {package}." if changed else f"{package} is already patched.")
    return 0


def _revert(package: Path) -> int:
    if patcher.revert(package):
        print(f"Removed the patch from {package}. Any edit outside its marked lines is kept.")
    else:
        print(f"{package} is not patched.")
    return 0


def _status(package: Path) -> int:
    state, edited_places = patcher.status(package)
    print(f"{state}: {package} (vLLM {tree.version_of(package) or 'of unknown version'})")
    if state not in _ADVICE:
        return 0
    print(_ADVICE[state], *edited_places, sep="\n  ")
    return 1


def _diff(package: Path) -> int:
    sys.stdout.buffer.write(patcher.diff(package))
    sys.stdout.buffer.flush()
    _warn_if_untested(package)
    return 0


def _warn_if_untested(package: Path) -> None:
    note = untested(tree.version_of(package) or "a tree that does not say which release it is")
    if note is not None:
        print(f"The patch fits. {note}", file=sys.stderr)


_ACTIONS = {"apply": _apply, "revert": _revert, "status": _status, "diff": _diff}
