"""The child of a `SchedulerProcess`. It answers calls on the socket that its argument names."""

import os
import signal
import sys
from multiprocessing.connection import Connection

from vllm import envs

from ..._errors import UserError
from .schedulers import LocalSchedulers


def main() -> None:
    """Answer until the parent has gone, and then end all processes of this group."""
    connection = Connection(int(sys.argv[1]))
    envs.enable_envs_cache()  # as an engine does
    schedulers = LocalSchedulers()

    def send(answer: object) -> None:
        try:
            connection.send(answer)
        except OSError:
            os.killpg(0, signal.SIGKILL)

    while True:
        name, arguments = connection.recv()
        try:
            if name == "replay":
                send(schedulers.replay(arguments[0], arguments[1], send))
            else:
                send(schedulers.read_flags(*arguments))
        except UserError as error:
            send(error)


if __name__ == "__main__":
    main()
