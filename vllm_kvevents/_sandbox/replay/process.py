"""`Schedulers` in a child process, which starts at its first use. Imports nothing from vLLM.

vLLM takes seconds to import, keeps global state and logs to standard output. The child sees no GPU
and loads no plugin, whatever the caller's process has.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self

from ..._analysis.plan.on_scheduler import Served, Tried
from ..._analysis.plan.setups import Setup
from ..._analysis.plan.workload import Workload
from ..._cache.layout import EngineDescription
from ..._engine.releases import OLDEST_FOR_SANDBOX, is_older
from ..._errors import UserError
from .. import launch

_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_PLUGINS": ""}


class SchedulerProcess:
    """A context manager, which ends the child and all that it has forked."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._connection: Connection | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    def release(self) -> str:
        """The version that is installed, or a `UserError` that says how to get one."""
        from importlib import metadata  # slow to import, and most plans never ask

        try:
            version = metadata.version("vllm")
        except metadata.PackageNotFoundError:
            version = None
        if version is None or is_older(version, OLDEST_FOR_SANDBOX):
            found = f"{version} is too old" if version else "it is not installed"
            raise UserError(
                f"{found}. Run this where vLLM {OLDEST_FOR_SANDBOX} or later is, such as in your "
                "servers' image, or `pip install vllm`. It needs no GPU and no model"
            )
        return version

    def read_flags(self, text: str, engine: EngineDescription, block_size: int) -> Tried:
        """Parse flags for this engine, or raise a `UserError` that names one."""
        tried: Tried = self._call("read_flags", (text, engine, block_size), lambda done: None)
        return tried

    def replay(
        self, workload: Workload, setups: Sequence[Setup], progress: Callable[[float], None]
    ) -> list[Served]:
        """Serve the workload under each setup."""
        served: list[Served] = self._call("replay", (workload, setups), progress)
        return served

    def _call(self, name: str, arguments: object, progress: Callable[[float], None]) -> Any:
        connection = self._connection or self._start()
        try:
            connection.send((name, arguments))
            while isinstance(answer := connection.recv(), float):
                progress(answer)
        except (EOFError, OSError):
            self._log.seek(0)
            last_lines = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            cause = last_lines[0] if last_lines else "it may have run out of memory"
            raise UserError(f"the process that runs vLLM's scheduler ended: {cause}") from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    def _start(self) -> Connection:
        self._log = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory())  # torch makes folders
        ours, theirs = socket.socketpair()
        self._connection = self._stack.enter_context(Connection(ours.detach()))
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())],
                env=launch.environment("full", {**os.environ, **_VARIABLES, "TMPDIR": scratch}),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._stack.callback(_end, child)
        return self._connection


def _end(child: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
