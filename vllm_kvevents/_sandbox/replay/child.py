"""The child of a `VllmProcess`. The arguments name a class, and the socket on which calls arrive.

Standard input is a pipe that only the command holds open. The child and each worker exit when the
pipe closes, so no process outlives the command, however the command ends.
"""

import contextlib
import os
import pkgutil
import signal
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from ..._analysis.replay.schedulers import ReplayError
from ..._errors import UserError


def main() -> None:
    """Answer until the command has gone."""
    connection = Connection(int(sys.argv[2]))
    # The socket's closing tells the command that this process died. So workers close their copies.
    os.register_at_fork(after_in_child=connection.close)
    os.register_at_fork(after_in_child=_end_with_the_command)
    _end_with_the_command()
    with contextlib.suppress(OSError):  # if memory runs out, Linux kills a replay before an engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    _answer_calls(connection)


def _end_with_the_command() -> None:
    def wait_and_kill() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait_and_kill, daemon=True).start()


def _answer_calls(connection: Connection) -> None:
    from vllm import envs  # this takes seconds, in which the command may end

    callee = pkgutil.resolve_name(sys.argv[1])()
    envs.enable_envs_cache()  # as an engine does
    while True:
        name, arguments, wants_progress = connection.recv()
        if wants_progress:
            arguments += (connection.send,)
        try:
            connection.send(getattr(callee, name)(*arguments))
        except UserError as error:
            connection.send(error)
        except Exception as error:
            connection.send(
                ReplayError(f"the process that runs vLLM's scheduler failed: {error!r}")
            )


if __name__ == "__main__":
    main()
